"""Runs in an oracle: takes every sample from lerobot's loader as openpi does, and prints their statistics as JSON."""

import json
import sys
import time

import numpy as np
import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset, LeRobotDatasetMetadata


def main(root, horizon, mask):
    torch.set_num_threads(1)
    start = time.process_time()
    fps = LeRobotDatasetMetadata("local/test", root=root).fps
    times = {"action": [step / fps for step in range(horizon)]}
    dataset = LeRobotDataset("local/test", root=root, video_backend="torchcodec", delta_timestamps=times)
    seen = {"state": [], "actions": []}
    for batch in torch.utils.data.DataLoader(dataset, 32):
        state, actions = batch["observation.state"].numpy(), batch["action"].numpy()
        seen["state"].append(state)
        seen["actions"].append((actions - (state * np.array(mask))[:, None]).reshape(-1, len(mask)))
    stats = {}
    for key, parts in seen.items():
        values = np.concatenate(parts).astype(np.float64)
        q01, q99 = np.quantile(values, [0.01, 0.99], axis=0).tolist()
        stats[key] = {"mean": values.mean(0).tolist(), "std": values.std(0).tolist(), "q01": q01, "q99": q99}
    print(json.dumps({"norm_stats": stats, "cpu_seconds": time.process_time() - start}))


main(sys.argv[1], int(sys.argv[2]), json.loads(sys.argv[3]))
