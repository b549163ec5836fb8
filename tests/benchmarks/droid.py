"""The DROID loader beside openpi's order of work, tf.data tuned to decode last, and bare libjpeg-turbo."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

BATCH, BUFFER, WARM_UP, TIMED, ROUNDS = 256, 20_000, 10, 80, 3
DROID_EPISODES, DROID_SHARDS = 95_658, 2048


def tf_data(data_dir, decode_last, size=None):
    from support import droid_reference as reference

    steps, auto = reference.steps(f"{data_dir}/droid/1.0.1", repeat=True), reference.tf.data.AUTOTUNE
    if decode_last:
        steps = steps.shuffle(BUFFER).map(lambda step: reference.decoded(step, size), auto, deterministic=False)
    else:
        steps = steps.map(reference.decoded, auto).shuffle(BUFFER)
    return steps.batch(BATCH).prefetch(2).as_numpy_iterator()


def bare(data_dir):
    """Nothing but decoding, from memory into one batch that is used again and again."""
    import numpy as np
    import simplejpeg
    from benchmarks.rlds_inputs import droid_jpegs

    jpegs, threads, random = droid_jpegs(), len(os.sched_getaffinity(0)), np.random.default_rng(0)
    parts = np.array_split(np.zeros((2 * BATCH, 180, 320, 3), np.uint8), 32)

    def fill(part):
        for at, out in zip(random.integers(len(jpegs), size=len(part)).tolist(), part, strict=True):
            simplejpeg.decode_jpeg(jpegs[at], fastdct=True, buffer=out)

    with ThreadPoolExecutor(threads) as pool:
        while True:
            yield list(pool.map(fill, parts))


def ours(data_dir, **options):
    import robonb as rb

    ranges = Path(data_dir, "ranges.json")
    source = rb.RldsSource("droid", "1.0.1", 1.0, ranges if ranges.exists() else None)
    return iter(rb.DroidLoader(data_dir, BATCH, [source], cache_dir=Path(data_dir, "cache"), **options))


SIDES = {
    "reference": lambda folder: tf_data(folder, decode_last=False),
    "bare": bare,
    "robonb": ours,
    "tuned": lambda folder: tf_data(folder, decode_last=True),
    "robonb, window": lambda folder: ours(folder, shuffle_buffer_size=BUFFER),
    "tuned, 224": lambda folder: tf_data(folder, decode_last=True, size=224),
    "robonb, 224": lambda folder: ours(folder, image_size=224),
}


def memory(kind):
    return int(Path("/proc/self/status").read_text().partition(f"{kind}:")[2].split()[0]) / 1000


def run_side(name, data_dir, warm_up, timed):
    start = time.perf_counter()
    batches = SIDES[name](data_dir)
    next(batches)
    first, private = time.perf_counter() - start, memory("RssAnon")
    started = memory("VmHWM")
    for _ in islice(batches, int(warm_up)):
        pass
    start = time.perf_counter()
    for _ in islice(batches, int(timed)):
        private = max(private, memory("RssAnon"))
    rate = int(timed) * BATCH / (time.perf_counter() - start)
    print(json.dumps({"rate": rate, "first": first, "private": private, "started": started}), flush=True)
    os._exit(0)  # TensorFlow takes long to free its buffer


def measured(name, data_dir, warm_up=WARM_UP, timed=TIMED):
    command = [sys.executable, "-m", "benchmarks.droid", name, str(data_dir), str(warm_up), str(timed)]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def forget(folder):
    """Drop a folder's files from the page cache."""
    os.sync()
    for path in (path for path in folder.rglob("*") if path.is_file()):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def full_size(small, data_dir):
    """An index of DROID's size, with a filter dictionary. Every shard is a link to the same real one."""
    import pyarrow as pa

    from robonb.core.storage import file_stamp
    from robonb.formats.rlds.read.origin import RldsOrigin
    from robonb.stages.droid.steps import shard_steps

    source = RldsOrigin(small / "droid/1.0.1", small / "cache")
    model, root = source.shard_runs[0].shard, data_dir / "droid/1.0.1"
    root.mkdir(parents=True)
    shutil.copy(source.root / "features.json", root)
    info = json.loads((source.root / "dataset_info.json").read_text())
    info["splits"][0]["shardLengths"] = [str((DROID_EPISODES + at) // DROID_SHARDS) for at in range(DROID_SHARDS)]
    (root / "dataset_info.json").write_text(json.dumps(info))
    table, ranges = shard_steps(model), {}
    for at, run in enumerate(RldsOrigin(root, data_dir / "cache").shard_runs):
        run.shard.path.symlink_to(model.path)
        part = table.slice(0, run.shard.count)
        keys = [key.replace("LAB", f"L{at}") for key in part["key"].cast(pa.string()).to_pylist()]
        part = part.set_column(1, "key", pa.array(keys, pa.binary()))
        run.shard.cached_table("droid", file_stamp(model.path), lambda part=part: part)
        ranges |= {key: [[0, 90], [95, 200], [204, 279]] for key in keys}
    (data_dir / "ranges.json").write_text(json.dumps(ranges, indent=2))


def main():
    from benchmarks.measure import WORK, row
    from benchmarks.rlds_inputs import droid_data

    data_dir = droid_data()
    shutil.rmtree(data_dir / "cache", ignore_errors=True)
    gigabytes = sum(path.stat().st_size for path in data_dir.rglob("*tfrecord*")) / 1e9
    row(f"DROID, indexing {gigabytes:.1f} GB and a first batch", f"{measured('robonb', data_dir, 0, 1)['first']:.1f} s")
    runs = [{name: measured(name, data_dir) for name in SIDES} for _ in range(ROUNDS)]
    found = {name: {key: statistics.median(run[name][key] for run in runs) for key in runs[0][name]} for name in SIDES}
    shown = {
        name: f"{one['rate']:,.0f}/s, {one['private']:,.0f} MB, first in {one['first']:.1f} s"
        for name, one in found.items()
    }
    for own, other, case in [
        ("robonb", "reference", "beside openpi's order"),
        ("robonb", "tuned", "beside tuned tf.data"),
        ("robonb", "bare", "beside bare decoding"),
        ("robonb, 224", "tuned, 224", "at 224x224, beside tuned tf.data"),
        ("robonb, window", "tuned", "with a window, beside tuned tf.data"),
    ]:
        row(f"DROID samples {case}", shown[own], shown[other], found[own]["rate"] / found[other]["rate"])
    shutil.rmtree(WORK / "droid-full", ignore_errors=True)
    full_size(data_dir, WORK / "droid-full")
    one = measured("robonb", WORK / "droid-full")
    shutil.rmtree(WORK / "droid-full")
    memory = max(one["started"], one["private"])
    row(
        "DROID samples from an index of full size",
        f"{one['rate']:,.0f}/s, {memory:.0f} MB, first in {one['first']:.1f} s",
    )
    forget(data_dir)
    row("DROID samples with a cold page cache", f"{measured('robonb', data_dir, 0, 20)['rate']:,.0f}/s")


if __name__ == "__main__":
    run_side(*sys.argv[1:]) if sys.argv[1:] else main()
