"""Cameras of other kinds than colour video."""

import numpy as np

from robonb.demo.numbered import numbered_dataset, paint_number
from robonb.demo.recorder import record_video
from support.helpers import add_column, editing, encoded, video_path


def with_image_camera(root, length):
    """One episode whose only camera is numbered PNG images."""
    numbered_dataset(root, [length], cameras=[])
    feature = {"dtype": "image", "shape": [64, 96, 3]}
    add_column(root, "photo", feature, lambda numbers: encoded(list(map(paint_number, numbers)), "png"))
    return root


def with_depth_camera(root, length):
    """One episode whose only camera is 12-bit HEVC depth, with the frame's number in near and far blocks."""
    numbered_dataset(root, [length], cameras=["depth"])
    codes = [paint_number(number)[..., 1].astype(np.uint16) * 16 for number in range(length)]
    options = {"x265-params": "lossless=1:log-level=none"}
    record_video(video_path(root, 0, "depth"), codes, 30, "libx265", options, "gray12le")
    with editing(root / "meta/info.json") as info:
        info["features"]["depth"] |= {"shape": [64, 96, 1], "info": {"is_depth_map": True}}
    return root
