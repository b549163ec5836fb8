"""Runs the named benchmarks, or all. Each writes its rows into the table in docs/performance.md."""

import subprocess
import sys

for name in sys.argv[1:] or [
    "clean",
    "edit",
    "columns",
    "pixels",
    "append",
    "inspecting",
    "droid",
    "norm_stats",
    "oxe",
    "port",
    "frames",
    "loader",
    "loader_rlds",
    "latents",
    "samples",
    "scale",
]:
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
