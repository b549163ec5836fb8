"""A mixture of two RLDS datasets at 224x224 with 16 actions, beside tf.data tuned to decode last."""

import io
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import simplejpeg
from benchmarks.measure import WORK, in_fresh_process, peak_megabytes, row, timed_here
from benchmarks.rlds_inputs import footage, generated

import robonb as rb

SIZES = {"square": (256, 256), "wide": (256, 320)}  # as in Bridge and RT-1
WEIGHTS, BATCH, CHUNK, BATCHES = [0.6, 0.4], 256, 16, 30


def write(folder):
    import tensorflow_datasets as tfds

    from robonb.demo.droid import write_tfds

    random, features = np.random.default_rng(0), tfds.features
    for name, size in SIZES.items():
        jpegs = [simplejpeg.encode_jpeg(frame, 92, colorsubsampling="420") for frame in footage("droid", *size)]
        vector = features.Tensor(shape=(7,), dtype=np.float32)
        observation = {"image": features.Image(shape=(*size, 3), encoding_format="jpeg"), "state": vector}
        steps = {"observation": observation, "action": vector, "language_instruction": features.Text()}
        episodes = []
        for start in random.integers(len(jpegs) - 50, size=200):
            rows = []
            for jpeg in jpegs[start : start + 50]:
                seen = {"image": io.BytesIO(jpeg), "state": random.random(7, np.float32)}
                rows.append({"observation": seen, "action": random.random(7, np.float32), "language_instruction": "go"})
            episodes.append({"steps": rows})
        schema = features.FeaturesDict({"steps": features.Dataset(steps)})
        write_tfds(folder / name / "1.0.0", name, schema, {"train": episodes}, 50)


def ours(folder):
    datasets = [rb.open_dataset(folder / name, fps=10, cache_dir=WORK / "cache") for name in SIZES]
    return iter(rb.Loader(datasets, BATCH, WEIGHTS, 224, {"action": [step / 10 for step in range(CHUNK)]}))


def tuned(folder):
    import tensorflow as tf
    import tensorflow_datasets as tfds

    def steps_of(episode):
        steps = episode["steps"]
        length = tf.shape(steps["action"])[0]
        rows = tf.range(length)[:, None] + tf.range(CHUNK)
        chunks = {"action": tf.gather(steps["action"], tf.minimum(rows, length - 1)), "action_is_pad": rows >= length}
        return tf.data.Dataset.from_tensor_slices(steps | chunks)

    def decode(step):
        picture = tf.image.resize(
            tf.io.decode_jpeg(step["observation"]["image"], 3, dct_method="INTEGER_FAST"), (224, 224)
        )
        return step | {"observation": step["observation"] | {"image": tf.cast(picture, tf.uint8)}}

    parts = []
    for name in SIZES:
        builder = tfds.builder_from_directory(folder / name / "1.0.0")
        episodes = builder.as_dataset("train", shuffle_files=True, decoders={"steps": tfds.decode.SkipDecoding()})
        parts.append(episodes.repeat().flat_map(steps_of))
    mixed = tf.data.Dataset.sample_from_datasets(parts, WEIGHTS).shuffle(10_000)
    return mixed.map(decode, tf.data.AUTOTUNE, deterministic=False).batch(BATCH).prefetch(2).as_numpy_iterator()


def measure(side, folder):
    batches = {"ours": ours, "tuned": tuned}[side](folder)
    list(map(len, islice(batches, 8)))
    wall, cpu = timed_here(lambda: list(map(len, islice(batches, BATCHES))))
    return BATCH * BATCHES / wall, BATCH * BATCHES / cpu, peak_megabytes()


def main():
    folder = generated("loader-rlds", write)
    runs = [[in_fresh_process("loader_rlds", side, folder) for side in ("ours", "tuned")] for _ in range(3)]
    sides = np.median(runs, axis=0)
    texts = [f"{cpu:,.0f}/CPU s, {wall:,.0f}/s, {megabytes:.0f} MB" for wall, cpu, megabytes in sides]
    row("Loader, an RLDS mixture, beside tuned tf.data", *texts, sides[0, 1] / sides[1, 1])


if __name__ == "__main__":
    print(*measure(sys.argv[1], Path(sys.argv[2]))) if sys.argv[1:] else main()
