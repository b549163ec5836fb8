"""TFDS features of every kind, and a comparison with what TFDS reads."""

import numpy as np

import robonb as rb
from support.rlds_data import F, tfds_episodes


def as_bytes(value):
    if isinstance(value, np.ndarray):
        return as_bytes(value.tolist())
    return (
        [as_bytes(one) for one in value]
        if isinstance(value, list)
        else value.encode()
        if isinstance(value, str)
        else value
    )


def assert_equals_tfds(root, split="train", stored_like=None):
    dataset, expected = rb.open_dataset(root, split, bgr=False), list(tfds_episodes(stored_like or root, split))
    assert len(dataset) == len(expected) > 0
    for episode, (metadata, steps) in zip(dataset, expected, strict=True):
        assert len(episode) == len(steps) and episode.recording.metadata.keys() == metadata.keys()
        for name, value in episode.recording.metadata.items():
            assert isinstance(value, bytes) or as_bytes(value) == as_bytes(metadata[name]), name
        for name in steps[0] if steps else ():
            stored = f"steps.{name}" if f"steps.{name}" in episode.features else name
            ours, theirs = (
                episode.frames(stored) if stored in episode.cameras else episode[stored],
                [step[name] for step in steps],
            )
            if ours.dtype == object:
                assert as_bytes(ours) == as_bytes(theirs), name
            else:
                np.testing.assert_array_equal(ours, np.array(theirs), name, strict=True)


def tensor(dtype, *shape, **options):
    return F.Tensor(shape=shape, dtype=dtype, **options)


PLAIN = {
    **{
        f"as_{dtype}": tensor(np.dtype(dtype).type, 3)
        for dtype in ["bool", "int8", "uint8", "int32", "uint32", "int64", "uint64"]
    },
    **{"half": tensor(np.float16, 2, 3), "double": tensor(np.float64, 1), "reward": F.Scalar(np.float32)},
    **{"label": F.ClassLabel(num_classes=5), "text": F.Text(), "texts": tensor(np.str_, 2), "a/b": tensor(np.int32)},
    "timestamp": F.Scalar(np.float32),
    "observation": {
        "jpeg": F.Image(shape=(33, 47, 3), encoding_format="jpeg"),
        "png": F.Image(shape=(20, 24, 3)),
        "grey": F.Image(shape=(20, 24, 1), encoding_format="jpeg"),
        "millimetres": F.Image(shape=(20, 24, 1), dtype=np.uint16),
        "metres": F.Image(shape=(20, 24, 1), dtype=np.float32),
    },
}
RARE = {
    "zlib": tensor(np.float64, 2, 2, encoding="zlib"),
    "bytes": tensor(np.int16, 3, encoding="bytes"),
    "cloud": tensor(np.float32, None, None, encoding="zlib"),
    "names": F.Sequence(F.Text()),
    "boxes": F.Sequence({"corner": tensor(np.float32, 2)}),
    "rgba": F.Image(shape=(4, 4, 4)),
}


def features_of(steps):
    return F.FeaturesDict(
        {"steps": F.Dataset(steps), "meta": {"id": tensor(np.int64), "pose": tensor(np.float32, 2, 2)}}
    )
