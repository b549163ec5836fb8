"""Merging, deleting, splitting, converting and trimming beside lerobot 0.7.1, on ten copies of the G1 set."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from benchmarks.measure import WORK, row
from support.helpers import REAL_DATA
from support.oracles import converted_by_lerobot, run_oracle

import robonb as rb

SETS, SCRIPT = WORK / "g1", Path(__file__).with_name("edit_jobs.py")


def prepare():
    """The ten copies and their merge, all in v3.0 as lerobot writes it, and the same episodes in v2.1."""
    if (SETS / "v2.1").exists():
        return SETS
    shutil.rmtree(SETS, ignore_errors=True)
    source = REAL_DATA / "v21_g1_av1_subset"
    converted_by_lerobot(shutil.copytree(source, SETS / "single", copy_function=shutil.copyfile))
    for number in range(10):
        shutil.copytree(SETS / "single", SETS / f"copy-{number}")
    run_oracle("v3.0", SCRIPT, "lerobot", "merge", SETS, SETS / "v3.0")
    rb.write_dataset(rb.concat([rb.open_dataset(source)] * 10), SETS / "v2.1")
    return SETS


def timed(side, job):
    shutil.rmtree(SETS / "out", ignore_errors=True)
    (SETS / "out").mkdir()
    arguments = [SCRIPT, side, job, SETS, SETS / "out/result"]
    if (side, job) == ("lerobot", "v2.1 to v3.0"):
        shutil.copytree(SETS / "v2.1", arguments[-1])
    os.sync()
    if side == "lerobot":
        printed = run_oracle("v3.0", *arguments)
    else:
        printed = subprocess.check_output([sys.executable, *arguments], text=True)
    return list(map(float, printed.split()[-2:]))


def compare(job, repeats=5):
    runs = [[timed(side, job) for side in ("robonb", "lerobot")] for _ in range(repeats)]
    (wall, cpu), (their_wall, their_cpu) = np.median(runs, axis=0)
    row(f"Edit: {job}", f"{wall:.2f} s", f"{their_wall:.2f} s; {their_cpu / cpu:.1f}x in CPU time", their_wall / wall)


if __name__ == "__main__":
    prepare()
    for job in sys.argv[1:] or ["merge", "delete", "split", "v2.1 to v3.0", "trim"]:
        compare(job, 1 if job == "trim" else 5)
