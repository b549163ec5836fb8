"""Runs in the v3.0 oracle: records depth, a matrix and scores with lerobot's own writer."""

import sys

import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.datasets.scores import add_scores, load_scores

if __name__ == "__main__":
    command, root = sys.argv[1:]
    if command == "scores":
        scores = load_scores(LeRobotDataset("local/test", root=root), "reward")
        print([(row["index"], row["value"]) for row in scores.to_list()])
        sys.exit()
    axes, depth = ["height", "width", "channels"], {"shape": (64, 96, 1), "info": {"is_depth_map": True}}
    features = {
        "observation.images.top": {"dtype": "video", "shape": (64, 96, 3), "names": axes},
        "observation.images.depth": {"dtype": "video", "names": axes, **depth},
        "observation.images.range": {"dtype": "image", "names": axes, **depth},
        "observation.grid": {"dtype": "float32", "shape": (2, 7), "names": None},
        "action": {"dtype": "float32", "shape": (2,), "names": None},
    }
    dataset = LeRobotDataset.create("local/test", 10, features, root)
    for episode in range(2):
        for number in range(10 * episode, 10 * episode + 10):
            millimetres = (500 + 100 * number + np.arange(96) + np.zeros((64, 1))).astype(np.uint16)[..., None]
            values = np.full((64, 96, 3), 12 * number, np.uint8), millimetres, millimetres
            values += np.full((2, 7), number, np.float32), np.full(2, number, np.float32)
            dataset.add_frame(dict(zip(features, values, strict=True), task=f"task {episode}"))
        dataset.save_episode()
    dataset.finalize()
    dataset = LeRobotDataset("local/test", root=root)
    add_scores(dataset, "reward", lambda episode: ([1, 5], {"value": [10 * episode + 1, 10 * episode + 5]}), info={})
