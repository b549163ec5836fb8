"""Runs in the oracle: ports pickled DROID episodes with lerobot's streaming writer, and prints wall and CPU seconds."""

import io
import os
import pickle
import sys
import time

import numpy as np
from lerobot.configs.video import RGBEncoderConfig
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from PIL import Image

source, output, codec, preset, crf = sys.argv[1:]
with open(source, "rb") as file:
    features, episodes = pickle.load(file)
cameras = [name for name, feature in features.items() if feature["dtype"] == "video"]
encoder = RGBEncoderConfig(vcodec=codec, preset=int(preset) if preset.isdigit() else preset, crf=int(crf), g=2)

before, start = os.times(), time.perf_counter()
options = {"rgb_encoder": encoder, "streaming_encoding": True, "encoder_drop_on_full": False}
dataset = LeRobotDataset.create("local/droid", 15, features, output, **options)
for task, columns in episodes:
    for values in zip(*columns.values(), strict=True):
        frame = dict(zip(columns, values, strict=True))
        dataset.add_frame(
            frame | {name: np.asarray(Image.open(io.BytesIO(frame[name]))) for name in cameras} | {"task": task}
        )
    dataset.save_episode()
dataset.finalize()
print(time.perf_counter() - start, sum(os.times()[:4]) - sum(before[:4]))
