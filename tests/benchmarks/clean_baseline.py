"""The usual way to clean a recording: pandas for rows; decode each affected video to RGB; re-encode with x264."""

import json
import shutil
import sys
from pathlib import Path

import av
import numpy as np
import pandas as pd


def rows_to_keep(poses):
    zero = ~poses.any(axis=1)
    repeats = np.append(True, (poses[1:] == poses[:-1]).all(axis=1))
    stale = zero.copy()
    for row in range(len(poses) - 2, -1, -1):
        stale[row] |= stale[row + 1] and repeats[row]
    return np.flatnonzero(~stale)


def reencode(source, target, kept, fps):
    with av.open(str(source)) as container:
        pictures = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    with av.open(str(target), "w") as container:
        stream = container.add_stream("h264", fps)
        stream.height, stream.width = pictures[0].shape[:2]
        for row in kept:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pictures[row], "rgb24")))
        container.mux(stream.encode())


def main(source, target):
    shutil.copytree(source / "meta", target / "meta")
    fps, written = json.loads((source / "meta/info.json").read_text())["fps"], 0
    for path in sorted(source.glob("data/*/*.parquet")):
        table = pd.read_parquet(path)
        kept = rows_to_keep(np.stack(table["teleop.smpl_pose"]).astype(np.float32))
        frames = np.arange(len(kept))
        cut = table.iloc[kept].assign(frame_index=frames, index=frames + written, timestamp=frames / fps)
        written += len(kept)
        for old in [path, *source.glob(f"videos/*/*/{path.stem}.mp4")]:
            (new := target / old.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
            if old == path:
                cut.to_parquet(new, index=False)
            elif len(kept) == len(table):
                shutil.copyfile(old, new)
            else:
                reencode(old, new, kept, fps)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
