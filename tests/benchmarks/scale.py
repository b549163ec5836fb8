"""Each job on tiny pictures at one size and at ten times that, to show what grows faster than the work."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
from benchmarks.measure import WORK, in_fresh_process, peak_megabytes, row, timed_here

import robonb as rb

HOUR, EPISODES_PER_SHARD = 108_000, 5
SHAPES = {"10,000 episodes": [(1000, 10), (10_000, 10)], "an hour-long episode": [(1, HOUR // 10), (1, HOUR)]}
CACHE, MODELS = WORK / "scale-cache", WORK / "scale-models"
JOBS = {
    "clean": lambda root, out: rb.clean(root / "lerobot", out, trim_idle="both"),
    "check": lambda root, out: rb.check(root / "lerobot"),
    "explore": lambda root, out: (rb.show(dataset := rb.open_dataset(root / "lerobot")), rb.show(dataset[0])),
    "convert": lambda root, out: rb.convert(root / "lerobot", out, "v3.0"),
    "to RLDS": lambda root, out: rb.convert(root / "lerobot", out, "rlds"),
    "from RLDS": lambda root, out: rb.convert(root / "rlds", out, "v3.0", cache_dir=CACHE),
    "oxe": lambda root, out: rb.export_oxe(
        root / "rlds", "oxe_scale", out, shortest_edge_size=64, text_model=MODELS / "text", cache_dir=CACHE
    ),
    "droid": lambda root, out: rb.prepare_droid(
        root, output_dir=out, min_non_idle_len=1, filter_last_n_in_ranges=0, cache_dir=CACHE
    ),
    "latents": lambda root, out: rb.encode_latents(
        root / "lerobot", out, model=MODELS / "wan", height=32, width=32, target_fps=15
    ),
    "samples": lambda root, out: rb.export_samples(
        dataset_path=root / "lerobot", output_dir=out, sample_stride=100, dataset_kwargs={"chunk_length": 4}
    ),
}


def write_lerobot(root, episodes, length):
    from robonb.demo.numbered import numbered_dataset

    seed = numbered_dataset(root.with_name("seed"), [length], options={"preset": "ultrafast", "g": "30"})
    rb.write_dataset(rb.concat([rb.open_dataset(seed)] * episodes), root)


def write_droid(root, episodes, length):
    import simplejpeg

    from robonb.demo.droid import droid_episode, droid_features, write_tfds

    jpegs = [simplejpeg.encode_jpeg(np.zeros((180, 320, 3), np.uint8), colorsubsampling="420")] * 3
    joints = np.random.default_rng(0).normal(size=(length, 7))
    episode = droid_episode("lab/success", joints, joints[:, 0], ["lift"] * 3, lambda step: jpegs)
    write_tfds(root, "droid_101", droid_features(), {"train": [episode] * episodes}, episodes)


def repeat_shard(root, count):
    """Make a TFDS folder of one shard into one of `count` equal shards."""
    [shard] = root.glob("*.tfrecord-*")
    info = json.loads((root / "dataset_info.json").read_text())
    split = info["splits"][0]
    split |= {
        "shardLengths": split["shardLengths"] * count,
        "filepathTemplate": "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}",
    }
    (root / "dataset_info.json").write_text(json.dumps(info))
    first = shard.rename(root / "first")
    for at in range(count):
        shutil.copyfile(first, root / f"{shard.name.partition('.')[0]}.tfrecord-{at:05d}-of-{count:05d}")
    first.unlink()
    (root / "provenance.jsonl").write_text("")


def inputs(episodes, length):
    """Episodes as LeRobot v2.1, as RLDS, and in DROID's schema."""
    from benchmarks.rlds_inputs import generated

    def make(folder):
        each = min(episodes, EPISODES_PER_SHARD)
        write_lerobot(folder / "lerobot", episodes, length)
        rb.write_dataset(rb.open_dataset(folder / "lerobot")[:each], folder / "rlds", "rlds")
        write_droid(folder / "droid/1.0.1", each, length if episodes > 1 else length // 2)  # an hour at its 15 fps
        for root in (folder / "rlds", folder / "droid/1.0.1"):
            repeat_shard(root, episodes // each)

    return generated(f"scaled-{episodes}x{length}", make)


def main():
    from benchmarks.rlds_inputs import generated
    from support.tiny_models import tiny_sentence_model

    from robonb.demo.wan import tiny_wan

    generated(MODELS.name, lambda folder: (tiny_wan(folder / "wan"), tiny_sentence_model(folder / "text")))
    for case, sizes in SHAPES.items():
        roots = [inputs(*size) for size in sizes]
        for job in JOBS:
            costs = []
            for root in roots:
                for folder in (WORK / "ours", CACHE):
                    shutil.rmtree(folder, ignore_errors=True)
                wall, _, memory = in_fresh_process("scale", job, root)
                costs.append(f"{wall:.1f} s, {memory:,.0f} MB")
            row(f"Scale: {job}, {case}", *reversed(costs))


if __name__ == "__main__":
    if sys.argv[1:]:
        print(*timed_here(lambda: JOBS[sys.argv[1]](Path(sys.argv[2]), WORK / "ours")), peak_megabytes())
    else:
        main()
