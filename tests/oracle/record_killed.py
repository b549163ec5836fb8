"""Runs in an oracle environment: records numbered episodes with lerobot's own writer, and dies without finishing."""

import os
import sys
from pathlib import Path

import lerobot
import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset

CAMERA, IS_OLD = "observation.images.top", lerobot.__version__ == "0.3.3"
FEATURES = {
    "action": {"dtype": "float32", "shape": (2,), "names": None},
    "next.done": {"dtype": "bool", "shape": (1,), "names": None},
    "observation.grid": {"dtype": "float32", "shape": (2, 3), "names": None},
    "note": {"dtype": "string", "shape": (1,), "names": None},
    CAMERA: {"dtype": "video", "shape": (64, 96, 3), "names": ["height", "width", "channels"]},
}


def record(dataset, episodes):
    """Frame i of episode e has the action [e, i], and the grey level 40 e + 4 i."""
    for episode in episodes:
        for row in range(8):
            frame = {"action": np.float32([episode, row]), CAMERA: np.full((64, 96, 3), 40 * episode + 4 * row, "u1")}
            frame |= {"next.done": np.array([row == 7]), "observation.grid": np.full((2, 3), row, "f4"), "note": "a"}
            if IS_OLD:
                dataset.add_frame(frame, task=f"task {episode % 2}")
            else:
                dataset.add_frame(frame | {"task": f"task {episode % 2}"})
        dataset.save_episode()
    return dataset


def create(root, **options):
    return LeRobotDataset.create("local/test", 30, root=root, features=FEATURES, **options)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    unfinished = [record(create(folder / "batched", batch_encoding_size=2 if IS_OLD else 5), range(3))]
    if not IS_OLD:
        unfinished.append(record(create(folder / "killed"), range(3)))
        record(create(folder / "resumed"), range(2)).finalize()
        unfinished.append(record(LeRobotDataset.resume("local/test", root=folder / "resumed"), range(2, 4)))
    saving = record(create(folder / "saving"), range(2))
    module = sys.modules["lerobot.datasets.lerobot_dataset" if IS_OLD else "lerobot.datasets.dataset_writer"]
    module.encode_video_frames = lambda *arguments, **options: os._exit(0)
    record(saving, [2])
    sys.exit("The recorder should have died while it encoded.")
