"""Checking beside robovet 0.2.2, opening 10,000 episodes, and showing. Each runs in a fresh process."""

import shutil
import subprocess
import sys
import time
import venv

import numpy as np
from benchmarks.edit import prepare
from benchmarks.measure import WORK, in_fresh_process, job, measure, row, timed_here
from support.helpers import REAL_DATA

import robonb as rb
from robonb.demo.numbered import numbered_dataset

SETS = {
    "G1": REAL_DATA / "v21_g1_av1_subset",
    "GR1": REAL_DATA / "v20_gr00t_gr1_sim",
    "CR5": REAL_DATA / "v21_cr5_av1",
    "Bridge": REAL_DATA / "rlds_bridge_octo/bridge_dataset",
}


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


def beside(case, ours, theirs):
    ours, theirs = medians(ours, theirs)
    row(case, f"{ours:.2f} s", f"{theirs:.2f} s", theirs / ours)


def main():
    for version in ("v2.1", "v3.0"):
        root = prepare() / version
        beside(f"Check, {version}", python("assert rb.check(path).ok", root), [robovet(), "doctor", root])
    beside(
        "Check, five short episodes", python("print(rb.check(path))", SETS["CR5"]), [robovet(), "doctor", SETS["CR5"]]
    )
    for version in ("v2.1", "v3.0"):
        [ours] = medians(python("assert len(rb.open_dataset(path).episodes) == 10_000", many_episodes(version)))
        row(f"Open 10,000 episodes, {version}", f"{ours:.2f} s")
    for name in ("G1", "GR1"):
        runs = [
            [*in_fresh_process("inspecting", SETS[name]), *in_fresh_process("show_baseline", SETS[name])]
            for _ in range(5)
        ]
        ours, theirs = np.median(runs, axis=0)
        row(f"Show an episode of {name}", f"{ours:.2f} s", f"{theirs:.2f} s", theirs / ours)
    for case, call in {"Show": "rb.show(path)", "Profile": "rb.profile(path)"}.items():
        row(f"{case} the G1 set", "{:.2f} s".format(*medians(python(call, SETS["G1"]))))
    for name, root in SETS.items():
        seconds = np.median([measure(*job("explore", dataset_path=root)).wall for _ in range(3)])
        row(
            f"Explore job, {name}",
            f"{seconds:.1f} s, a report of {(WORK / 'report.ipynb').stat().st_size / 1e6:.1f} MB",
        )


if __name__ == "__main__":
    if sys.argv[1:]:
        show, open_dataset = rb.show, rb.open_dataset  # as in a running kernel, imports are not timed
        print(timed_here(lambda: show(open_dataset(sys.argv[1])[0]))[0])
    else:
        main()
