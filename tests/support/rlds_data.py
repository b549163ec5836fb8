"""RLDS datasets written by TFDS from any schema, and TFDS's own reading of them."""

import json

import numpy as np
import simplejpeg
import tensorflow_datasets as tfds

from robonb.core.extras import tensorflow
from robonb.demo.droid import droid_episode, droid_features, write_tfds
from robonb.demo.numbered import paint_number
from robonb.formats.rlds.read.images import encode_image
from support.helpers import REAL_DATA

SCHEMAS = REAL_DATA / "rlds_schemas"
BRIDGE = REAL_DATA / "rlds_bridge_octo/bridge_dataset"
F = tfds.features


def write_with_tensorflow(root, name, features, splits, shard_length=2, file_format="tfrecord"):
    """Write with TFDS's own writer, so that the reader is tested on files that robonb did not frame."""
    tensorflow()
    root.mkdir(parents=True)
    identity = tfds.core.DatasetIdentity(name, tfds.core.Version(root.name), str(root), name)
    info = tfds.core.DatasetInfo(builder=identity, features=features)
    writer = tfds.core.SequentialWriter(info, shard_length, file_format=file_format)
    writer.initialize_splits(list(splits))
    for split, examples in splits.items():
        writer.add_examples({split: examples})
    writer.close_all()
    return root


def schema_features(folder):
    return F.FeatureConnector.from_json(json.loads((folder / "features.json").read_text()))


def random_value(feature, random, length):
    """A value for a TFDS feature. `length` is that of the outermost sequence."""
    if isinstance(feature, F.FeaturesDict):
        return {name: random_value(feature[name], random, length) for name in feature.keys()}  # noqa: SIM118
    if isinstance(feature, F.Sequence):
        count = length if (stored := feature.to_json_content().length) < 0 else stored
        return [random_value(feature.feature, random, int(random.integers(4))) for _ in range(count)]
    if isinstance(feature, F.ClassLabel):
        return int(random.integers(feature.num_classes))
    shape = [int(random.integers(1, 4)) if size is None else size for size in feature.shape]
    dtype = np.dtype(feature.np_dtype)
    if dtype.kind in "OSU":
        texts = random.choice(["", "pick it up", "öffne die Tür"], shape).astype(object)
        return texts if shape else texts.item()
    if dtype.kind == "f":
        return random.normal(size=shape).astype(dtype)
    if dtype.kind == "b":
        return random.random(shape) < np.float64(0.5)
    if isinstance(feature, F.Image):  # blocks, which compress quickly
        coarse = random.integers(np.iinfo(dtype).max, size=(shape[0] // 16 + 1, shape[1] // 16 + 1, shape[2]))
        return coarse.repeat(16, 0).repeat(16, 1)[: shape[0], : shape[1]].astype(dtype)
    return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def random_rlds(root, features, lengths=(3, 1, 2), seed=0, name="robot", **options):
    random = np.random.default_rng(seed)
    splits = lengths if isinstance(lengths, dict) else {"train": lengths}
    episodes = {split: [random_value(features, random, length) for length in part] for split, part in splits.items()}
    return write_with_tensorflow(root / name / "1.0.0", name, features, episodes, **options)


def numbered_rlds(root, lengths=(5, 3, 4), name="robot", encoding="jpeg", task="pick {}", **options):
    """Step t of episode e holds 1000 e + t in its action and in its picture. Numbers run on through the splits."""
    steps = {
        "observation": {
            "image": F.Image(shape=(64, 96, 3), encoding_format=encoding),
            "state": F.Tensor(shape=(2,), dtype=np.float32),
        },
        "action": F.Tensor(shape=(2,), dtype=np.float32),
        "language_instruction": F.Text(),
        **dict.fromkeys(("is_first", "is_last", "is_terminal"), F.Scalar(np.bool_)),
    }
    features = F.FeaturesDict({"steps": F.Dataset(steps), "episode_metadata": {"file_path": F.Text()}})
    splits, episode = {}, 0
    for split, part in (lengths if isinstance(lengths, dict) else {"train": lengths}).items():
        splits[split] = []
        for length in part:
            rows = [
                {
                    "observation": {
                        "image": encode_image(paint_number(1000 * episode + at), encoding),
                        "state": np.float32([at, 1]),
                    },
                    "action": np.float32([1000 * episode + at, 0]),
                    "language_instruction": task.format(episode % 2),
                    **{"is_first": at == 0, "is_last": at == length - 1, "is_terminal": at == length - 1},
                }
                for at in range(length)
            ]
            splits[split].append({"steps": rows, "episode_metadata": {"file_path": f"take_{episode}"}})
            episode += 1
    return write_tfds(root / name / "1.0.0", name, features, splits, **options)


def numbered_droid(data_dir, lengths, name="droid", outcomes=(), texts=(), first=0, **options):
    """DROID's schema. Camera c at step t of episode e shows 1000 e + 3 t + c in its top left corner."""

    def episode(at, length):
        def jpegs(step):
            pictures = np.zeros((3, 180, 320, 3), np.uint8)
            pictures[:, :64, :96] = [paint_number(1000 * (first + at) + 3 * step + camera) for camera in range(3)]
            return [simplejpeg.encode_jpeg(picture, 90, colorsubsampling="420") for picture in pictures]

        random = np.random.default_rng(first + at)
        folder = f"gs://lab/{dict(enumerate(outcomes)).get(at, 'success')}/{first + at}"
        instructions = dict(enumerate(texts)).get(at, [f"task {at} {field}" for field in "abc"])
        return droid_episode(folder, random.normal(size=(length, 7)), random.random(length), instructions, jpegs)

    episodes = (episode(at, length) for at, length in enumerate(lengths))
    return write_tfds(data_dir / name / "1.0.1", "droid_101", droid_features(), {"train": episodes}, **options)


def _flat(tree, prefix=""):
    if not isinstance(tree, dict):
        ragged = isinstance(tree, tensorflow().RaggedTensor)
        return {prefix[:-1].replace("/", "."): tree.to_list() if ragged else np.asarray(tree)}
    return {key: value for name, part in tree.items() for key, value in _flat(part, f"{prefix}{name}.").items()}


def tfds_episodes(root, split="train"):
    """Each episode in shard order, as its metadata and a list of steps, with keys joined by dots."""
    tensorflow()
    in_order = tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)
    for episode in tfds.builder_from_directory(root).as_dataset(split, read_config=in_order):
        steps = [_flat(step) for step in episode.pop("steps")]
        yield _flat(episode), steps
