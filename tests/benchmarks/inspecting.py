"""Checking beside robovet 0.2.2, opening 10,000 episodes, and showing. Each is a fresh process, imports included."""

import shutil
import subprocess
import sys
import time
import venv

import numpy as np
from benchmarks.edit import prepare
from benchmarks.measure import WORK, row
from helpers import REAL_DATA

import robonb as rb
from robonb.demo.numbered import numbered_dataset


def robovet():
    if not (program := WORK / "robovet/bin/robovet").exists():
        venv.create(WORK / "robovet", with_pip=True)
        subprocess.run([WORK / "robovet/bin/pip", "install", "-q", "robovet[video]==0.2.2"], check=True)
    return program


def many_episodes(version):
    root = WORK / f"many-{version}"
    if not root.exists():
        shutil.rmtree(WORK / "seed", ignore_errors=True)
        seed = rb.open_dataset(numbered_dataset(WORK / "seed", [10] * 4, cameras=["top", "left", "right"]))
        rb.write_dataset(rb.concat([seed] * 2500), root, version)
    return root


def python(code, path):
    return [sys.executable, "-c", f"import sys, robonb as rb; path = sys.argv[1]; {code}", path]


def medians(*commands):
    def seconds(command):
        start = time.perf_counter()
        done = subprocess.run(command, capture_output=True)
        assert b"Traceback" not in done.stderr and (done.stdout or not done.returncode), done.stderr.decode()
        return time.perf_counter() - start

    return np.median([[seconds(command) for command in commands] for _ in range(9)], axis=0)


if __name__ == "__main__":
    for version in ("v2.1", "v3.0"):
        root = prepare() / version
        ours, theirs = medians(python("assert rb.check(path).ok", root), [robovet(), "doctor", root])
        row(f"Check, {version}", f"{ours:.2f} s", f"{theirs:.2f} s", theirs / ours)
        [ours] = medians(python("assert len(rb.open_dataset(path).episodes) == 10_000", many_episodes(version)))
        row(f"Open 10,000 episodes, {version}", f"{ours:.2f} s")
    for call in ("rb.show(dataset)", "rb.show(dataset[0])", "rb.profile(dataset)"):
        [ours] = medians(python(f"dataset = rb.open_dataset(path); {call}", REAL_DATA / "v21_g1_av1_subset"))
        row(f"`{call}`", f"{ours:.2f} s")
