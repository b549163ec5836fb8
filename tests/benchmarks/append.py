"""Adding 10 episodes of the G1 set to 1,000 in place, beside robonb's own merge of the two into a new folder."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
from benchmarks.measure import WORK, in_fresh_process, row, timed_here
from support.helpers import REAL_DATA

import robonb as rb

SETS = WORK / "append"


def prepare(version, episodes=1000):
    """The large set as robonb writes it, and today's episodes as a recording of their own."""
    folder, source = SETS / version, rb.open_dataset(REAL_DATA / "v21_g1_av1_subset")
    if not (folder / "big").exists():
        shutil.rmtree(folder, ignore_errors=True)
        rb.write_dataset(source[np.arange(10) % len(source)].scale("action", 0.9), folder / "today", version)
        (folder / "today/meta/provenance.jsonl").unlink()  # or it would be refused as a copy
        rb.write_dataset(source[np.arange(episodes) % len(source)], folder / "big", version)
    return folder


def timed(job, folder):
    for name in ("work", "merged"):
        shutil.rmtree(folder / name, ignore_errors=True)
    shutil.copytree(folder / "big", folder / "work", copy_function=os.link)
    os.sync()
    return in_fresh_process("append", job, folder)


def run(job, folder):
    import pandas  # noqa: F401  pyarrow would import it inside the timed part
    from pydantic import TypeAdapter  # noqa: F401  and robonb this

    import robonb.formats.lerobot.write.writer  # noqa: F401

    convert, inputs = rb.convert, [folder / "work", folder / "today"]
    options = {"append": {"in_place": True}, "merge": {"output_path": folder / "merged"}}[job]
    print(*timed_here(lambda: convert(inputs, **options)))


def main():
    for version in ("v2.1", "v3.0"):
        folder = prepare(version)
        runs = [[timed(job, folder) for job in ("merge", "append")] for _ in range(3)]
        (merge_wall, merge_cpu), (wall, cpu) = np.median(runs, axis=0)
        baseline = f"{merge_wall:.2f} s; {merge_cpu / cpu:.1f}x in CPU time"
        row(f"Append 10 episodes to 1,000, {version}", f"{wall:.2f} s", baseline, merge_wall / wall)


if __name__ == "__main__":
    if sys.argv[1:]:
        run(sys.argv[1], Path(sys.argv[2]))
    else:
        main()
