"""The usual way to look at an episode: decode it, encode it for the browser with x264, and plot with pandas."""

import base64
import io
import json
import sys
import time
from pathlib import Path

import av
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

root, start = Path(sys.argv[1]), time.perf_counter()
fps = round(json.loads((root / "meta/info.json").read_text())["fps"])
for path in root.glob("videos/*/*/episode_000000.mp4"):
    with av.open(str(path)) as container:
        pictures = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    with av.open(video := io.BytesIO(), "w", format="mp4") as container:
        stream = container.add_stream("h264", fps)
        stream.height, stream.width = pictures[0].shape[:2]
        for picture in pictures:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
        container.mux(stream.encode())
    base64.b64encode(video.getvalue())
table = pd.read_parquet(next(root.glob("data/*/episode_000000.parquet")))
figure, panels = plt.subplots(2, figsize=(10, 6))
for axes, column in zip(panels, ("observation.state", "action"), strict=True):
    pd.DataFrame(np.stack(table[column])).plot(ax=axes, title=column, legend=False)
figure.savefig(io.BytesIO())
print(time.perf_counter() - start)
