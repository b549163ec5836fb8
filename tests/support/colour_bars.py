"""Pictures in which swapped colours show."""

import numpy as np

from robonb.demo.droid import write_tfds
from support.rlds_data import F

COLOURS = np.uint8([[0, 0, 0], [255, 255, 255], [128, 128, 128], [200, 30, 30], [30, 200, 30], [30, 30, 200]])


def colour_bars(root, name="robot", encoding="png", size=(64, 96), swapped=False):
    picture = np.repeat(COLOURS[None, np.arange(size[1]) * 6 // size[1], :: -1 if swapped else 1], size[0], axis=0)
    features = {
        "observation": {"image": F.Image(shape=(*size, 3), encoding_format=encoding)},
        "language_instruction": F.Text(),
    }
    steps = [{"observation": {"image": picture}, "language_instruction": "look"}] * 4
    return write_tfds(
        root / name / "1.0.0", name, F.FeaturesDict({"steps": F.Dataset(features)}), {"train": [{"steps": steps}]}
    )


def assert_shows_bars(picture, tolerance=3):
    middles = picture[len(picture) // 2, (np.arange(6) * 2 + 1) * picture.shape[1] // 12]
    assert np.abs(middles.astype(int) - COLOURS).max() <= tolerance, middles
