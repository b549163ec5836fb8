"""Runs in the oracle: lerobot's side of the loader benchmark. Prints samples per CPU second, or per second."""

import sys
import time
from itertools import islice

import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from torchvision.transforms import v2


def main(root, batch_size, batches, workers):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dataset = LeRobotDataset(
        "local/x",
        root=root,
        delta_timestamps={"action": [step / 30 for step in range(16)]},
        image_transforms=v2.Resize((224, 224)),
        video_backend="torchcodec",
        return_uint8=True,
    )
    stream = iter(
        torch.utils.data.DataLoader(
            dataset, batch_size, shuffle=True, num_workers=workers, prefetch_factor=1 if workers else None
        )
    )
    list(islice(stream, max(1, 2 * workers)))  # every decoder is open before the clock starts
    clock = time.perf_counter if workers else time.process_time
    start = clock()
    print(sum(len(batch["index"]) for batch in islice(stream, batches)) / (clock() - start))


main(sys.argv[1], *map(int, sys.argv[2:]))
