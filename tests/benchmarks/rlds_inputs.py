"""RLDS datasets of real footage, generated once."""

import shutil
from functools import cache

import av
import numpy as np
import simplejpeg
import tensorflow_datasets as tfds
from benchmarks.measure import WORK
from support.helpers import REAL_DATA

from robonb.core.extras import tensorflow
from robonb.demo.droid import droid_episode, droid_features, write_tfds


def footage(name, height, width):
    with av.open(str(next((REAL_DATA / "footage").glob(f"{name}_*.mp4")))) as video:
        return [
            np.ascontiguousarray(frame.to_ndarray(format="rgb24", width=width, height=height))
            for frame in video.decode()
        ]


def generated(folder, write):
    """`WORK / folder`, which `write` fills if it is missing."""
    if not (WORK / folder).exists():
        shutil.rmtree(WORK / "partial", ignore_errors=True)
        write(WORK / "partial")
        (WORK / "partial").rename(WORK / folder)
    return WORK / folder


@cache
def droid_jpegs():
    """About 20 kB each."""
    return [simplejpeg.encode_jpeg(frame, 92, colorsubsampling="420") for frame in footage("droid", 180, 320)]


def droid_data(episodes=94, length=289, shard_length=47):
    """A TFDS data folder with DROID's average episode and shard. Each camera plays the footage from its own start."""

    def episode(number):
        jpegs, random = droid_jpegs(), np.random.default_rng(number)
        starts = random.integers(len(jpegs) - length, size=3)
        folder = f"gs://xembodiment_data/r2d2/r2d2-data-full/LAB/success/2023-07-07/Fri_Jul__7_{number:08d}_2023"
        joints = np.cumsum(random.normal(0, 0.01, (length, 7)), axis=0)
        texts = [f"Put the marker in cup {number % 20}", "Move the marker", ""]
        return droid_episode(
            folder, joints, random.random(length), texts, lambda step: [jpegs[start + step] for start in starts]
        )

    def write(folder):
        write_tfds(
            folder / "droid/1.0.1",
            "droid_101",
            droid_features(),
            {"train": map(episode, range(episodes))},
            shard_length,
        )

    return generated(f"droid-{episodes}x{length}", write)


def png_data(episodes=12, length=400):
    """Like toto: long episodes of one 640x480 PNG camera."""

    def write(folder):
        files = [tensorflow().io.encode_png(frame).numpy() for frame in footage("so101", 480, 640)]  # as TFDS does
        image, text = tfds.features.Image(shape=(480, 640, 3)), tfds.features.Text()
        steps = tfds.features.Dataset({"observation": {"image": image, "natural_language_instruction": text}})
        takes = (
            {
                "steps": [
                    {"observation": {"image": data, "natural_language_instruction": "play chess"}}
                    for data in files[30 * at :][:length]
                ]
            }
            for at in range(episodes)
        )
        write_tfds(folder / "toto/0.1.0", "toto", tfds.features.FeaturesDict({"steps": steps}), {"train": takes}, 3)

    return generated(f"png-{episodes}x{length}", write)
