"""Runs in the oracle: a plain loop that reads each mode's windows through lerobot, and writes the same files."""

import json
import os
import sys
import time
from pathlib import Path

import av
import numpy as np
import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from PIL import Image

root, output, camera, stride, *sizes = sys.argv[1:]
canvas, content = tuple(map(int, sizes[:2])), tuple(map(int, sizes[2:]))
before, start = os.times(), time.perf_counter()
fps = json.loads(Path(root, "meta/info.json").read_text())["fps"]
deltas = {camera: [at / fps for at in range(17)], "action": [at / fps for at in range(16)]}
dataset = LeRobotDataset("local/x", root=root, delta_timestamps=deltas, video_backend="torchcodec", return_uint8=True)
low, high = np.quantile(dataset.hf_dataset.with_format("numpy")["action"][:], [0.01, 0.99], axis=0)
rows = [row for one in dataset.meta.episodes for row in range(one["dataset_from_index"], one["dataset_to_index"] - 16)]
for mode in ("forward_dynamics", "inverse_dynamics", "policy"):
    for index in range(0, len(rows), int(stride)):
        item, folder = dataset[rows[index]], Path(output, "g1", mode, str(index))
        folder.mkdir(parents=True)
        video = item[camera]
        if video.shape[2:] != content:
            video = torch.nn.functional.interpolate(video, content, mode="bicubic", antialias=True)
        pads = [(0, 0), (0, canvas[0] - content[0]), (0, canvas[1] - content[1]), (0, 0)]
        frames = np.pad(video.permute(0, 2, 3, 1).numpy(), pads, "reflect")
        with av.open(str(folder / "video.mp4"), "w") as container:
            stream = container.add_stream("libx264rgb", fps, {"qp": "0", "preset": "ultrafast"})
            stream.height, stream.width, stream.pix_fmt = *canvas, "rgb24"
            for picture in frames:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
            container.mux(stream.encode(None))
        Image.fromarray(frames[0]).save(folder / "first_frame.png", compress_level=1)
        actions = (2 * (item["action"].numpy() - low) / np.maximum(high - low, 1e-8) - 1).astype(np.float32)
        arrays = {"action_raw": actions, "action": np.pad(actions, [(0, 0), (0, 64 - actions.shape[1])])}
        for name, values in (arrays | {"action_recorded": item["action"].numpy()}).items():
            np.save(folder / f"{name}.npy", values)
        (folder / "conditioning.json").write_text(json.dumps({"mode": mode, "image_size": [*canvas, *content]}))
        (folder / "sample_args.json").write_text(json.dumps({"name": f"g1/{mode}/{index}", "prompt": item["task"]}))
print(time.perf_counter() - start, sum(os.times()[:4]) - sum(before[:4]))
