"""Exporting all three modes of the G1 set beside a plain loop through lerobot 0.7.1. Imports are not timed."""

import shutil
import sys
from pathlib import Path

import numpy as np
from benchmarks.edit import prepare
from benchmarks.measure import WORK, in_fresh_process, row, timed_here
from support.oracles import run_oracle

import robonb as rb

STRIDE = 75


def main():
    root, script = prepare() / "single", Path(__file__).with_name("samples_plain.py")
    for resolution in ("256", "480"):
        windows, runs = rb.ActionWindows(root, resolution=resolution, max_action_dim=64), []
        for _ in range(3):
            for name in ("ours", "theirs"):
                shutil.rmtree(WORK / name, ignore_errors=True)
            theirs = run_oracle(
                "v3.0", script, root, WORK / "theirs", windows.camera, STRIDE, *windows.canvas, *windows.content
            )
            runs.append([*in_fresh_process("samples", root, resolution), *map(float, theirs.split()[-2:])])
        ours, theirs = (
            {path.relative_to(WORK / side) for path in (WORK / side).glob("*/*/*/*")} for side in ("ours", "theirs")
        )
        assert ours == theirs
        wall, _, their_wall, _ = np.median(runs, axis=0)
        row(
            f"{len(ours) // 7} samples at resolution {resolution}",
            f"{wall:.1f} s",
            f"{their_wall:.1f} s",
            their_wall / wall,
        )


if __name__ == "__main__":
    if sys.argv[1:]:
        export, kwargs = rb.export_samples, {"resolution": sys.argv[2], "max_action_dim": 64}
        options = {"dataset_path": sys.argv[1], "sample_name": "g1", "sample_stride": STRIDE, "dataset_kwargs": kwargs}
        print(*timed_here(lambda: export(output_dir=WORK / "ours", **options)))
    else:
        main()
