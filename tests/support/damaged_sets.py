"""Datasets as home-made writers and interrupted recorders leave them."""

import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from robonb.demo.numbered import paint_number, write_numbered_video
from support.helpers import (
    CAMERA,
    editing,
    editing_episodes,
    numbers_of,
    table_path,
    video_path,
)

LENGTHS, TASKS = [7, 11, 13], ["pick", "place", "pick"]
NUMBERS, VIDEO = numbers_of(LENGTHS), f"videos/{CAMERA}/"


def info_with(**changes):
    def change(root):
        with editing(root / "meta/info.json") as info:
            info |= changes

    return change


def feature_with(name, **changes):
    def change(root):
        with editing(root / "meta/info.json") as info:
            info["features"][name] = info["features"].get(name, {}) | changes

    return change


def tables_with(edit):
    def change(root):
        for path in root.glob("data/*/*.parquet"):
            with editing(path) as columns:
                edit(columns)

    return change


def episodes_without(*parts):
    def change(root):
        with editing_episodes(root) as columns:
            for name in [name for name in columns if any(part in name for part in parts)]:
                del columns[name]

    return change


def undeclare(root):
    with editing(root / "meta/info.json") as info:
        del info["features"]["index"], info["features"]["observation.state"]


def own_placeholders(root):
    for at in range(3):
        table_path(root, at).rename(root / f"data/ep{at}.parquet")
    info_with(
        data_path="data/ep{episode_id}.parquet", video_path="videos/chunk-{chunk:03d}/{camera}/episode_{ep:06d}.mp4"
    )(root)


def number_with_gaps(root):
    for path in (table_path, video_path):
        path(root, 2).rename(path(root, 7))
    with editing(root / "meta/episodes.jsonl") as lines:
        lines[2]["episode_index"] = 7
        lines.reverse()


def saved_on_windows(root):
    for path in root.glob("meta/*.json*"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b" \r\n\r\n"))


def tasks_as(**columns):
    return lambda root: pq.write_table(pa.table(columns), root / "meta/tasks.parquet")


def point_at_the_wrong_file(root):
    rows = pq.read_table(root / "data/chunk-000/file-000.parquet")
    pq.write_table(rows[:7], root / "data/chunk-000/file-000.parquet")
    pq.write_table(rows[7:], root / "data/chunk-000/file-001.parquet")


def window_ends(move):
    def change(root):
        with editing_episodes(root) as columns:
            columns[f"{VIDEO}to_timestamp"] = move(columns[f"{VIDEO}to_timestamp"].to_numpy())

    return change


def episodes_with(**changes):
    def change(root):
        with editing_episodes(root) as columns:
            columns |= changes

    return change


def lines_with(name, edit):
    def change(root):
        with editing(root / f"meta/{name}.jsonl") as lines:
            edit(lines)

    return change


def text_in(name, text):
    return lambda root: (root / name).write_text(text)


def one_text_for_two_tasks(root):
    """As a merger leaves it that appends the tables of tasks, and renumbers nothing."""
    lines_with("tasks", lambda lines: lines[1].update(task_index=0))(root)
    tables_with(lambda columns: columns.update(task_index=columns["task_index"].to_numpy() * 0))(root)


def one_table_in_float64(root):
    with editing(table_path(root, 1)) as columns:
        columns["action"] = (np.array(columns["action"].to_pylist()) * (1 + 1e-12)).tolist()


BOOKKEEPING = ("timestamp", "frame_index", "episode_index", "index", "task_index")
EITHER = {
    "wrong totals": info_with(total_frames=5, total_episodes=100, splits={"train": "0:100"}),
    "fps as a float": info_with(fps=30.0),
    "wrong shape": feature_with("action", shape=[7]),
    "wrong dtype": feature_with("action", dtype="float64"),
    "wrong codec and size": feature_with(CAMERA, shape=[480, 640, 3], info={"video.codec": "av1"}),
    "video declared as image": feature_with(CAMERA, dtype="image"),
    "camera without files": feature_with("observation.images.spare", dtype="video", shape=[8, 8, 3]),
    "feature without a column": feature_with("reward", dtype="float32", shape=[1]),
    "undeclared columns": undeclare,
    "no bookkeeping": tables_with(lambda columns: [columns.pop(name) for name in BOOKKEEPING]),
    "scalars as lists": tables_with(lambda c: c.update({n: [[v] for v in c[n].to_pylist()] for n in BOOKKEEPING})),
    "pandas leftovers": tables_with(lambda c: c.update(__index_level_0__=c["index"], action=c["action"].to_pylist())),
    "saved on windows": saved_on_windows,
    "video with a column": tables_with(lambda c: c.update({CAMERA: ['{"path": "a.mp4"}'] * len(c["index"])})),
    "broken provenance": text_in("meta/provenance.jsonl", '{"episode_index": 0, "frames": 3}\n{oops\n[]'),
    "broken subtasks": text_in("meta/subtasks.parquet", "oops"),
    "discarded as text": info_with(discarded_episode_indices=" "),
    "odd discarded list": info_with(discarded_episode_indices={"bad": [1]}),
    "odd splits": info_with(splits={"train": "80%"}),
}
READABLE = {
    "v2.1": EITHER
    | {
        "own placeholders": own_placeholders,
        "one table in float64": one_table_in_float64,
        "episode listed twice": lines_with("episodes", lambda lines: lines.insert(1, lines[1] | {"length": 4})),
        "unused task without text": lines_with("tasks", lambda lines: lines.append({"task_index": 2, "task": None})),
        "two tasks of one number": one_text_for_two_tasks,
        "gaps in numbering": number_with_gaps,
        "labelled v3.0": info_with(codebase_version="v3.0"),
        "v3.0 templates": info_with(data_path="data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"),
        "v2.0": lambda root: [(root / "meta/episodes_stats.jsonl").unlink(), info_with(codebase_version="v2.0")(root)],
        "surplus frames": lambda root: write_numbered_video(video_path(root, 0), range(10)),
        "mislabelled rate": lambda root: write_numbered_video(video_path(root, 0), range(7), fps=25),
        "double rate": lambda root: write_numbered_video(video_path(root, 0), np.repeat(range(7), 2), fps=60),
    },
    "v3.0": EITHER
    | {
        "labelled v2.1": info_with(codebase_version="v2.1"),
        "unnamed task index": tasks_as(task_index=[0, 1], __index_level_0__=["pick", "place"]),
        "plain reversed tasks": tasks_as(task=["place", "pick"], task_index=[1, 0]),
        "tasks without text": tasks_as(task_index=[0, 1]),
        "windows end at the last frame": window_ends(lambda ends: ends - 1 / 30),
        "windows end with the file": window_ends(lambda ends: ends * 0 + ends[-1]),
        "windows end at zero": window_ends(lambda ends: ends * 0),
        "lengths off by one": episodes_with(length=[6, 10, 0]),
        "no episode numbers": episodes_without("episode_index"),
        "stray episodes table": text_in("meta/episodes/backup.parquet", "oops"),
        "wrong data pointer": point_at_the_wrong_file,
        "no time columns": episodes_without("_timestamp"),
        "no file columns": episodes_without("chunk_index", "file_index"),
        "bare episodes table": episodes_without("/", "dataset_"),
    },
}


def leave_as_pngs(root, episode=2, frames=None):
    video_path(root, episode).write_bytes(b"")
    write_pngs(root, episode, frames)


def write_pngs(root, episode, frames=None):
    folder = root / f"images/{CAMERA}/episode_{episode:06d}"
    folder.mkdir(parents=True)
    for at, number in enumerate(NUMBERS[episode][:frames]):
        Image.fromarray(paint_number(number)).save(folder / f"frame_{at:06d}.png")


def shift_window(root):
    with editing_episodes(root) as columns:
        for side in ("from", "to"):
            columns[f"{VIDEO}{side}_timestamp"] = columns[f"{VIDEO}{side}_timestamp"].to_numpy() + np.array([0, 0.1, 0])


def one_table_with(**changes):
    def change(root):
        with editing(table_path(root, 1)) as columns:
            columns |= changes

    return change


def drifting_rows_and_long_video(root):
    write_numbered_video(video_path(root, 1), range(20))
    one_table_with(timestamp=np.arange(11, dtype=np.float32) / 17.3)(root)


def needed_camera_is_absent(root):
    feature_with("observation.images.spare", dtype="video", shape=[8, 8, 3])(root)
    (root / "meta/modality.json").write_text('{"video": {"spare": {}}}')


REFUSED = [
    ("v2.1", lambda root: shutil.rmtree(root / "videos"), "episode 0, camera .*missing"),
    ("v2.1", needed_camera_is_absent, "camera observation.images.spare.*missing"),
    ("v2.1", lambda root: (root / "meta/tasks.jsonl").unlink(), "tasks.jsonl: the file is missing"),
    ("v2.1", lambda root: (root / "meta/episodes.jsonl").write_text("\n{oops"), "line 2"),
    ("v2.1", lambda root: (root / "meta/info.json").write_text("[" * 100_000), "info.json: the file is damaged"),
    ("v2.1", info_with(data_path="../{episode_index}.parquet"), "leads out of the dataset"),
    ("v2.1", info_with(data_path="/etc/{episode_index}"), "leads out of the dataset"),
    ("v2.1", info_with(data_path="{episode_index:999999999d}"), "is unknown"),
    ("v2.1", info_with(data_path="data/{colour}.parquet"), "meaning of {colour}"),
    ("v2.1", info_with(fps=0), "fps must be a positive number"),
    ("v2.1", one_table_with(task_index=[5] * 11), "episode 1.*task 5"),
    ("v2.1", one_table_with(action=[[1.0]] * 11), r"episode 1.*action has rows of \[1\]"),
    ("v2.1", one_table_with(action=[[1e200, 0.2]] * 11), "episode 1.*float32 cannot hold"),
    ("v2.1", one_table_with(extra=[0] * 11), "episode 1.*other episodes lack: extra"),
    ("v2.1", lambda root: write_numbered_video(video_path(root, 2), range(9)), "9 frames for 13 rows"),
    ("v2.1", drifting_rows_and_long_video, "timestamps do not say"),
    ("v2.1", lambda root: write_numbered_video(video_path(root, 0), range(40), fps=60), "60 fps against 30"),
    ("v2.1", lambda root: video_path(root, 1).write_text("version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
    ("v2.1", info_with(fps=20), "run at 30 fps, but info.json says 20"),
    ("v2.1", one_table_with(frame_index=np.arange(11)[::-1], timestamp=np.arange(11)[::-1] / 30), "not in the order"),
    ("v3.0", shift_window, "overlaps another episode's"),
    ("v3.0", info_with(storage_format="lance"), "stored as Lance"),
]
