"""A small recording with some of everything that an edit must carry along, and its model."""

import json

import numpy as np
import pyarrow as pa
from PIL import Image

from robonb.demo.numbered import numbered_dataset
from robonb.demo.recorder import record_video
from support.helpers import add_column, editing, encoded, video_path
from support.view_model import Model, PlannedEpisode

HEIGHT, WIDTH = 48, 64
JOINTS = ["pan", "lift", "elbow", "grip"]
TASKS = ["pick", "place", "wipe"]
CAMERAS = {"top": "colour", "photo": "colour", "range": "depth", "millimetres": "depth"}
METRES = np.exp(np.linspace(np.log(3.51), np.log(13.5), 4096)) - 3.5  # what lerobot's depth codes stand for


def colours(number, camera):
    """A smooth picture that is far from that of any other frame, and from itself when turned."""
    coarse = np.random.default_rng([number, len(camera)]).integers(30, 226, (3, 4, 3), np.uint8)
    return np.asarray(Image.fromarray(coarse).resize((WIDTH, HEIGHT), Image.Resampling.BILINEAR))


def codes(number):
    """Noise of three depths, so that any blend shows."""
    return np.random.default_rng(number).choice(np.array([500, 2000, 3500], np.uint16), (HEIGHT, WIDTH))


def _row(number, task, step):
    row = {"task": task, "prompt": task, "step": step, "stretch": 0}
    row["action"] = [number, number % 7, -number / 4, number % 2]
    row["observation.state"] = [number / 2, number % 5, number + 0.25, 1]
    row["observation.effort"] = [number % 3, 2 * number, 5, number % 4]
    row |= {camera: colours(number, camera) for camera in ("top", "photo")}
    return row | {"range": METRES[codes(number)][..., None], "millimetres": codes(number + 1)[..., None]}


def _take(episode, length, first):
    rows = []
    for at in range(length):
        task = TASKS[2] if episode == 1 and at >= length // 2 else TASKS[episode % 2]
        rows.append(_row(first + 1000 * episode + at, task, f"step {at // 5}"))
    return PlannedEpisode(rows, succeeded=episode != 2, facts={"operator": f"number {episode}"})


def _columns(take):
    columns = {name: np.float32([row[name] for row in take.rows]) for name in take.rows[0] if "obs" in name}
    columns["action"] = np.float32([row["action"] for row in take.rows])
    outcome = {name: np.array(values) for name, values in take.outcome().items()}
    return columns | outcome | {"next.reward": np.float32(outcome["next.reward"])}


def _add_cameras(root, model, numbers):
    rows = {row["action"][0]: row for row in model.rows}
    for episode, shown in enumerate(numbers):
        pictures = [colours(number, "top") for number in shown]
        record_video(video_path(root, episode), pictures, 30, "libx264", {"g": "4", "crf": "12", "sc_threshold": "0"})
        lossless = {"x265-params": "lossless=1:log-level=none:keyint=4:open-gop=0", "preset": "ultrafast"}
        path = video_path(root, episode, "observation.images.range")
        record_video(path, list(map(codes, shown)), 30, "libx265", lossless, "gray12le")
    depth = {"shape": [HEIGHT, WIDTH, 1], "info": {"is_depth_map": True}}
    photo = {"dtype": "image", "shape": [HEIGHT, WIDTH, 3]}
    add_column(root, "observation.images.photo", photo, lambda shown: encoded([rows[n]["photo"] for n in shown], "png"))
    add_column(
        root,
        "observation.images.millimetres",
        {"dtype": "image", **depth},
        lambda shown: encoded([rows[number]["millimetres"][..., 0] for number in shown], "png"),
    )
    with editing(root / "meta/info.json") as info:
        info["features"]["observation.images.top"] = {"dtype": "video", "shape": [HEIGHT, WIDTH, 3], "names": None}
        info["features"]["observation.images.range"] = {"dtype": "video", "names": None, **depth}


def _add_meaning(root, model):
    tasks = {row["action"][0]: row["task"] for row in model.rows}
    add_column(root, "prompt", {"dtype": "string", "shape": [1]}, lambda shown: pa.array([tasks[n] for n in shown]))
    add_column(
        root, "task_index", {"dtype": "int64", "shape": [1]}, lambda shown: [TASKS.index(tasks[n]) for n in shown]
    )
    with editing(root / "meta/tasks.jsonl") as lines:
        lines[:] = [{"task_index": at, "task": task} for at, task in enumerate(TASKS)]
    with editing(root / "meta/episodes.jsonl") as lines:
        for line, take in zip(lines, model.takes, strict=True):
            spans = [{"start_frame": start, "end_frame": end, "action_text": text} for start, end, text in take.spans()]
            line |= {"tasks": list(dict.fromkeys(row["task"] for row in take.rows)), "action_config": spans}
            line |= take.facts
    with editing(root / "meta/info.json") as info:
        info |= {"robot_type": model.robot_type, "total_tasks": len(TASKS)}
        for name in model.joints:
            info["features"][name]["names"] = JOINTS
    parts = {"arm": {"start": 0, "end": 3}, "hand": {"start": 3, "end": 4}}
    modality = {"state": parts, "action": parts, "video": {"top": {"original_key": "observation.images.top"}}}
    (root / "meta/modality.json").write_text(json.dumps(modality))
    (root / "meta/episodes_stats.jsonl").unlink(missing_ok=True)


def rich_dataset(root, lengths=(13, 16, 11), first=0):
    """Writes it in v2.1, and gives its model. Episode 1 has two tasks, and episode 2 fails."""
    takes = [_take(episode, length, first) for episode, length in enumerate(lengths)]
    entries = {}
    for section, column in (("state", "observation.state"), ("action", "action")):
        entries |= {f"{section}.arm": (column, JOINTS[:3]), f"{section}.hand": (column, JOINTS[3:])}
    joints = dict.fromkeys(["action", "observation.state", "observation.effort"], JOINTS)
    model = Model(takes, joints, dict(CAMERAS), entries, exact={"photo"})
    videos = ["observation.images.top", "observation.images.range"]
    numbered_dataset(root, lengths, first=first, cameras=videos, columns=list(map(_columns, takes)))
    _add_cameras(root, model, [[row["action"][0] for row in take.rows] for take in takes])
    _add_meaning(root, model)
    return model
