"""Runs in an oracle environment: reads datasets through lerobot in random order, and pickles what it got."""

import json
import pickle
import random
import sys

from lerobot.datasets.lerobot_dataset import LeRobotDataset


def plain(value):
    if not hasattr(value, "numpy"):
        return value
    return value.numpy()


def read(root, backend, most, deltas):
    dataset = LeRobotDataset("local/test", root=root, video_backend=backend, delta_timestamps=deltas)
    rows = random.Random(0).sample(range(len(dataset)), min(most, len(dataset)))
    items = {row: {key: plain(value) for key, value in dataset[row].items()} for row in rows}
    return {"length": len(dataset), "items": items, "stats": dataset.meta.stats}


def attempt(*job):
    try:
        return read(*job)
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"[:500]}


if __name__ == "__main__":
    output, backend, most, deltas, *roots = sys.argv[1:]
    with open(output, "wb") as file:
        pickle.dump([attempt(root, backend, int(most), json.loads(deltas)) for root in roots], file)
