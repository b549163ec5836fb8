"""Runs in the oracle: the peers' side of the frame benchmarks. Prints frames per CPU second."""

import json
import random
import sys
import time
from pathlib import Path

import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.datasets.video_utils import decode_video_frames
from torchcodec.decoders import VideoDecoder


def reference(path, ids):
    frames = decode_video_frames(path, [frame / 30 for frame in ids], 1e-4, backend="pyav")
    return torch.nn.functional.interpolate(frames, (256, 256), mode="bilinear", align_corners=False) * 2 - 1


def torchcodec(path, ids):
    frames = VideoDecoder(path, seek_mode="approximate").get_frames_at(ids).data
    return torch.nn.functional.interpolate(frames, (256, 256), mode="bilinear", align_corners=False) / 127.5 - 1


def main(side, root, count):
    torch.set_num_threads(1)
    if side.startswith("lerobot"):
        dataset = LeRobotDataset(
            "local/x", root=root, video_backend="torchcodec", return_uint8=not side.endswith(("float", "batches"))
        )
    else:
        segments = json.loads(Path(root, "segments.json").read_text())

    def work(seed):
        if side == "lerobot in order":
            episode = dataset.meta.episodes[seed]
            return len(
                [dataset[at]["index"] for at in range(episode["dataset_from_index"], episode["dataset_to_index"])]
            )
        if side.startswith("lerobot"):
            drawn = random.Random(seed).sample(range(len(dataset)), int(count))
            if side == "lerobot batches":
                return sum(map(len, torch.utils.data.DataLoader(dataset, 32, sampler=drawn, collate_fn=list)))
            return len([dataset[at]["index"] for at in drawn])
        chosen = segments if seed else segments[:2]
        return sum(len({"reference": reference, "torchcodec": torchcodec}[side](*segment)) for segment in chosen)

    work(0)
    start = time.process_time()
    print(work(1) / (time.process_time() - start))


main(*sys.argv[1:])
