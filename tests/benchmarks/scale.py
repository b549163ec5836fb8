"""Each job on tiny pictures at one size and at ten times that, to show what grows faster than the work."""

import shutil
import sys
from pathlib import Path

from benchmarks.measure import WORK, in_fresh_process, peak_megabytes, row, timed_here

import robonb as rb

HOUR = 108_000
JOBS = {
    "clean": lambda root, out: rb.clean(root, out, trim_idle="both"),
    "check": lambda root, out: rb.check(root),
    "convert": lambda root, out: rb.convert(root, out, "v3.0"),
    "to RLDS": lambda root, out: rb.convert(root, out, "rlds"),
    "from RLDS": lambda root, out: rb.convert(
        root.with_name("rlds"), out, "v3.0", cache_dir=out.with_name("scale-cache")
    ),
    "samples": lambda root, out: rb.export_samples(
        dataset_path=root, output_dir=out, sample_stride=500, dataset_kwargs={"chunk_length": 4}
    ),
}


def inputs(episodes, length):
    """The same episodes as LeRobot v2.1, and as RLDS with a shard for every five."""
    from benchmarks.rlds_inputs import generated

    from robonb.demo.numbered import numbered_dataset
    from robonb.formats.rlds import write

    def make(folder):
        seed = rb.open_dataset(numbered_dataset(folder / "seed", [length], options={"preset": "ultrafast", "g": "30"}))
        rb.write_dataset(rb.concat([seed] * episodes), folder / "lerobot")
        write.SHARD_BYTES = 5 * 2000 * length
        rb.convert(folder / "lerobot", folder / "rlds", "rlds")

    return generated(f"scale-{episodes}x{length}", make) / "lerobot"


def main(shapes):
    for case, sizes in shapes.items():
        roots = [inputs(*size) for size in sizes]
        for job in JOBS:
            costs = []
            for root in roots:
                for name in ("ours", "scale-cache"):
                    shutil.rmtree(WORK / name, ignore_errors=True)
                wall, _, memory = in_fresh_process("scale", job, root)
                costs.append(f"{wall:.1f} s, {memory:.0f} MB")
            row(f"Scale: {job}, {case}", *reversed(costs))


if __name__ == "__main__":
    if sys.argv[1:]:
        print(*timed_here(lambda: JOBS[sys.argv[1]](Path(sys.argv[2]), WORK / "ours")), peak_megabytes())
    else:
        main({"10,000 episodes": [(1000, 10), (10_000, 10)], "an hour-long episode": [(1, HOUR // 10), (1, HOUR)]})
