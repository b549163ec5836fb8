"""Runs in an oracle environment: what `make_dataset` gives a trainer from each dataset, in chunks of three actions."""

import importlib.machinery
import pickle
import sys
from types import ModuleType, SimpleNamespace

import lerobot
from torch.utils.data import default_collate

if lerobot.__version__ == "0.3.3":
    # Its factory imports these for a type hint and for a video preview, and they need packages that the oracle lacks.
    for name in ("lerobot.configs.train", "imageio"):
        module = sys.modules[name] = ModuleType(name)
        module.__spec__, module.TrainPipelineConfig = importlib.machinery.ModuleSpec(name, None), object
    from lerobot.datasets.utils import dataset_to_policy_features
else:
    from lerobot.utils.feature_utils import dataset_to_policy_features

from lerobot.configs.default import DatasetConfig
from lerobot.datasets.factory import make_dataset


def plain(value):
    if not hasattr(value, "numpy"):
        return value
    return value.numpy() / 255 if value.numpy().dtype == "uint8" and value.ndim == 4 else value.numpy()


def read(root, most):
    policy = SimpleNamespace(reward_delta_indices=None, action_delta_indices=[0, 1, 2], observation_delta_indices=None)
    chosen = DatasetConfig(repo_id="local/test", root=root)
    config = SimpleNamespace(dataset=chosen, policy=policy, trainable_config=policy, rename_map={}, tolerance_s=1e-4)
    dataset = make_dataset(config)
    rows = range(len(dataset))[:: -max(1, len(dataset) // most)]
    batch = default_collate([dataset[row] for row in rows][::-1])
    return {
        "batch": {key: plain(value) for key, value in batch.items()},
        "shapes": {key: tuple(one.shape) for key, one in dataset_to_policy_features(dataset.meta.features).items()},
        "action_stats": dataset.meta.stats["action"],
    }


def attempt(root, most):
    try:
        return read(root, most)
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"[:300]}


if __name__ == "__main__":
    output, most, *roots = sys.argv[1:]
    with open(output, "wb") as file:
        pickle.dump([attempt(root, int(most)) for root in roots], file)
