"""Timing a command, and the folder in which benchmarks keep their generated inputs."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

REPO = Path(__file__).parents[2]
TABLE = REPO / "docs/performance.md"
WORK = Path(os.environ.get("ROBONB_BENCH_DIR", Path(tempfile.gettempdir()) / "robonb-bench"))


@dataclass(frozen=True)
class Cost:
    wall: float
    megabytes: float  # the peak of the largest process


def measure(*command):
    start, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile() as log:
        process = psutil.Popen(list(map(str, command)), stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        while process.poll() is None:
            with suppress(psutil.Error, subprocess.TimeoutExpired):
                peak = max(peak, *(one.memory_info().rss for one in [process, *process.children()]))
                process.wait(0.05)
        wall = time.perf_counter() - start
        log.seek(0)
        assert process.returncode == 0, log.read().decode()
    return Cost(wall, peak / 1e6)


def job(name, **parameters):
    """The command that runs a job notebook."""
    given = [part for pair in parameters.items() for part in ("-p", *pair)]
    return [Path(sys.executable).with_name("papermill"), REPO / f"nbs/{name}.ipynb", WORK / "report.ipynb", *given]


def row(case, ours, baseline="", ratio=None):
    """Print a result, and put it into the table of the docs in place of the case's last one."""
    times = f"{float(f'{ratio:.3g}'):,g}x" if ratio else ""
    line = f"| {case} | {ours} | {baseline} | {times} |"
    print(line, flush=True)
    lines = TABLE.read_text().splitlines()
    rows = [at for at, text in enumerate(lines) if text.startswith("|")]
    if same := [at for at in rows if lines[at].startswith(f"| {case} |")]:
        lines[same[0]] = line
    else:
        lines.insert(rows[-1] + 1, line)
    TABLE.write_text("\n".join(lines) + "\n")


def timed_here(work):
    """Wall and CPU seconds of a call, its child processes included."""
    before, start = os.times(), time.perf_counter()
    work()
    return time.perf_counter() - start, sum(os.times()[:4]) - sum(before[:4])


def peak_megabytes():
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1000


def in_fresh_process(module, *arguments):
    """The numbers on the last line that a benchmark's module prints."""
    done = subprocess.run(
        [sys.executable, "-m", f"benchmarks.{module}", *map(str, arguments)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return list(map(float, done.stdout.splitlines()[-1].split()))
