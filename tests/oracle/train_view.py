"""Runs in an oracle environment: what a trainer would get from each dataset, with action chunks of three steps."""

import json
import pickle
import sys
from pathlib import Path

from lerobot.datasets.lerobot_dataset import LeRobotDataset
from torch.utils.data import default_collate

try:
    from lerobot.utils.feature_utils import dataset_to_policy_features
except ImportError:
    from lerobot.datasets.utils import dataset_to_policy_features


def read(root, most):
    fps = json.loads(Path(root, "meta/info.json").read_text("utf-8-sig"))["fps"]
    dataset = LeRobotDataset("local/test", root=root, delta_timestamps={"action": [0, 1 / fps, 2 / fps]})
    rows = range(len(dataset))[:: -max(1, len(dataset) // most)]
    batch = default_collate([dataset[row] for row in rows][::-1])
    return {
        "batch": {key: value.numpy() if hasattr(value, "numpy") else value for key, value in batch.items()},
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
