"""Damaged and home-made variants of one numbered dataset, each with the codes that a check must give."""

import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import robonb as rb
from robonb.demo.numbered import numbered_dataset, write_numbered_video
from support.damaged_sets import (
    LENGTHS,
    NUMBERS,
    READABLE,
    VIDEO,
    episodes_with,
    episodes_without,
    feature_with,
    info_with,
    leave_as_pngs,
    lines_with,
    one_table_with,
    shift_window,
    tables_with,
)
from support.helpers import CAMERA, CODECS, VERSIONS, editing, read_meta, table_path, video_path

PACKED, EPISODES = "data/chunk-000/file-000.parquet", "meta/episodes/chunk-000/file-000.parquet"
PACKED_VIDEO = f"{VIDEO}chunk-000/file-000.mp4"


def sound_datasets(folder):
    """The same episodes as robonb writes them in each version."""
    columns = [{"gripper": np.linspace(0, 1, length, dtype=np.float32)} for length in LENGTHS]
    raw = rb.open_dataset(numbered_dataset(folder / "raw", LENGTHS, columns=columns))
    return {version: rb.write_dataset(raw, folder / version, version).path for version in VERSIONS}


def variant(sound, version, kind, root):
    shutil.copytree(sound[version], root)
    CASES[version][kind][0](root)
    return root


def codes(result):
    return {finding.code for finding in result.findings if finding.severity != "info"}


def column_with(name, change):
    return tables_with(lambda columns: columns.update({name: change(columns[name].to_numpy())}))


def info_without(key):
    def change(root):
        with editing(root / "meta/info.json") as info:
            del info[key]

    return change


def stats_with(edit):
    def change(root):
        if (root / "meta/episodes_stats.jsonl").exists():
            with editing(root / "meta/episodes_stats.jsonl") as lines:
                for line in lines:
                    edit(line["stats"])
        with editing(root / "meta/stats.json") as stats:
            edit(stats)

    return change


def without(name):
    return lambda root: (root / name).unlink()


def rewrite(name, change):
    return lambda root: (root / name).write_bytes(change((root / name).read_bytes()))


def rows_of(name, rows):
    return lambda root: pq.write_table(pq.read_table(root / name).take(rows), root / name)


def copied(name, to):
    return lambda root: shutil.copy(root / name, root / to)


def refilmed(episode, numbers, **settings):
    return lambda root: write_numbered_video(video_path(root, episode), numbers, **settings)


def windows_moved(frames):
    edges = (np.cumsum([0, *LENGTHS]) + frames) / 30
    return episodes_with(**{f"{VIDEO}from_timestamp": edges[:-1], f"{VIDEO}to_timestamp": edges[1:]})


def with_nan(actions):
    actions = np.stack(actions)
    actions[actions[:, 0] == 1003, 1] = np.nan
    return pa.FixedSizeListArray.from_arrays(actions.ravel(), 2)


def list_metadata(root):
    described = '{"info": {"features": {"action": {"feature": {"dtype": "float32", "_type": "Value"}, '
    described += '"length": 2, "_type": "List"}}}}'
    for path in root.glob("data/*/*.parquet"):
        pq.write_table(pq.read_table(path).replace_schema_metadata({"huggingface": described}), path)


def delete_episode_by_hand(root):
    table_path(root, 1).unlink()
    video_path(root, 1).unlink()
    for name in ("episodes", "episodes_stats"):
        with editing(root / f"meta/{name}.jsonl") as lines:
            del lines[1]


def add_empty_episode(root):
    with editing(root / "meta/episodes.jsonl") as lines:
        lines.append({"episode_index": 3, "tasks": [], "length": 0})
    info_with(total_episodes=4)(root)


def wrong_length(root):
    with editing(root / "meta/episodes.jsonl") as lines:
        lines[0]["length"] = 9


def remove_rows_only(root):
    rows_of(table_path(root, 0), [0, 1, 2, 5, 6])(root)
    with editing(root / "meta/episodes.jsonl") as lines:
        lines[0]["length"] = 5


def annotation_without_text(root):
    name = "annotation.human.validity"
    tables_with(lambda columns: columns.update({name: (columns["episode_index"].to_numpy() == 1) * 7}))(root)
    feature_with(name, dtype="int64", shape=[1], names=None)(root)


def files_out_of_order(root):
    rows = pq.read_table(root / PACKED)
    pq.write_table(rows[7:], root / PACKED)
    pq.write_table(rows[:7], root / "data/chunk-000/file-001.parquet")
    episodes_with(**{"data/file_index": [1, 0, 0]})(root)


_READ_AROUND = {
    "wrong totals": "wrong-total",
    "fps as a float": "",
    "wrong shape": "wrong-shape",
    "wrong dtype": "",
    "wrong codec and size": "wrong-codec wrong-size",
    "video declared as image": "wrong-dtype",
    "camera without files": "absent-camera",
    "feature without a column": "absent-feature",
    "undeclared columns": "undeclared-column",
    "no bookkeeping": "missing-column",
    "scalars as lists": "scalar-as-list",
    "pandas leftovers": "undeclared-column",
    "saved on windows": "loose-json",
    "video with a column": "video-column",
    "broken provenance": "",
    "broken subtasks": "",
    "odd discarded list": "unread-key",
    "odd splits": "unread-key",
    "one table in float64": "",
    "episode listed twice": "repeated-episode",
    "unused task without text": "unsure-task wrong-total",
    "two tasks of one number": "unsure-task",
    "tasks without text": "unsure-task task-table",
    "windows end at the last frame": "wrong-window-end",
    "windows end with the file": "wrong-window-end",
    "windows end at zero": "wrong-window-end",
    "lengths off by one": "wrong-length",
    "no episode numbers": "",
    "stray episodes table": "",
    "own placeholders": "wrong-template",
    "gaps in numbering": "numbering-gap",
    "labelled v3.0": "wrong-version",
    "v3.0 templates": "wrong-template",
    "v2.0": "no-camera-stats",
    "surplus frames": "surplus-frames",
    "mislabelled rate": "video-off-grid",
    "double rate": "other-rate",
    "labelled v2.1": "wrong-version",
    "unnamed task index": "task-table",
    "plain reversed tasks": "task-table",
    "wrong data pointer": "wrong-pointer",
    "no time columns": "missing-key",
    "no file columns": "missing-key",
    "bare episodes table": "missing-key",
}
_EITHER = {
    "sound": (lambda root: None, ""),
    "too few frames counted": (info_with(total_frames=20), "wrong-total"),
    "too few episodes counted": (info_with(total_episodes=2), "wrong-total"),
    "too many tasks counted": (info_with(total_tasks=7), "wrong-total"),
    "no total of frames": (info_without("total_frames"), "wrong-total"),
    "no version": (info_without("codebase_version"), "wrong-version"),
    "no data path": (info_without("data_path"), "missing-key"),
    "no video path": (info_without("video_path"), "missing-key"),
    "no robot type": (info_without("robot_type"), ""),
    "wrong split": (info_with(splits={"train": "0:50"}), "wrong-splits"),
    "camera without axis names": (feature_with(CAMERA, names=None), "camera-axes"),
    "camera with rgb axis": (feature_with(CAMERA, names=["height", "width", "rgb"]), "camera-axes"),
    "camera channels first": (feature_with(CAMERA, shape=[3, 64, 96], names=["channels", "height", "width"]), ""),
    "floats declared as integers": (feature_with("action", dtype="int64"), "wrong-dtype"),
    "gripper as a list": (column_with("gripper", lambda values: [[one] for one in values]), "scalar-as-list"),
    "times as lists": (column_with("timestamp", lambda values: [[one] for one in values]), "scalar-as-list"),
    "label without v": (
        lambda root: info_with(codebase_version=read_meta(root)["codebase_version"][1:])(root),
        "wrong-version",
    ),
    "labelled v1.6": (info_with(codebase_version="v1.6"), "wrong-version"),
    "no total of episodes": (info_without("total_episodes"), "wrong-total"),
    "no total of tasks": (info_without("total_tasks"), "wrong-total"),
    "no splits": (info_without("splits"), ""),
    "other rate declared": (info_with(fps=15), "wrong-fps"),
    "image camera without a column": (
        feature_with("observation.images.x", dtype="image", shape=[8, 8, 3]),
        "absent-camera",
    ),
    "action with an extra axis": (
        column_with("action", lambda rows: [[row.tolist()] for row in rows]),
        "wrong-nesting",
    ),
    "jitter": (column_with("timestamp", lambda times: times * np.float32(1.01)), "timestamps"),
    "late start": (column_with("timestamp", lambda times: times + np.float32(1 / 30)), "timestamps"),
    "frames from one": (column_with("frame_index", lambda values: values + 1), "wrong-frame-index"),
    "index from five": (column_with("index", lambda values: values + 5), "wrong-index"),
    "no index": (tables_with(lambda columns: columns.pop("index")), "missing-column"),
    "unknown task": (column_with("task_index", lambda values: values * 5), "unknown-task"),
    "nan in action": (column_with("action", with_nan), "non-finite"),
    "stale statistics": (stats_with(lambda stats: stats["action"].update(max=[5e4, 1])), "stale-stats"),
    "stale index statistics": (stats_with(lambda stats: stats["index"].update(max=[900])), ""),
    "nan statistics": (stats_with(lambda stats: stats["action"].update(std=[np.nan, 1])), "bad-stats"),
    "no action statistics": (stats_with(lambda stats: stats.pop("action")), "missing-stats"),
    "annotation without text": (annotation_without_text, "unknown-annotation"),
    "broken modality": (lambda root: (root / "meta/modality.json").write_text('{"video": ["top"]}'), "bad-modality"),
}
_V21 = {
    "missing video": (lambda root: video_path(root, 1).unlink(), "missing-file"),
    "missing table": (lambda root: table_path(root, 1).unlink(), "missing-file"),
    "empty video": (lambda root: video_path(root, 1).write_bytes(b""), "empty-file"),
    "lfs table": (
        lambda root: table_path(root, 0).write_text("version https://git-lfs.github.com/spec"),
        "lfs-pointer",
    ),
    "no footer": (rewrite("data/chunk-000/episode_000002.parquet", lambda data: data[:-8]), "no-parquet-footer"),
    "short video": (refilmed(1, NUMBERS[1][:-2]), "short-video"),
    "half a video": (refilmed(1, NUMBERS[1][:5]), "frame-count"),
    "frames still as pngs": (leave_as_pngs, "unencoded-frames"),
    "no camera statistics": (stats_with(lambda stats: stats.pop(CAMERA, 0)), "no-camera-stats"),
    "camera statistics of one episode": (
        lines_with("episodes_stats", lambda lines: [line["stats"].pop(CAMERA) for line in lines[1:]]),
        "",
    ),
    "another codec": (refilmed(1, NUMBERS[1], **CODECS["av1-gop-2"]), "mixed-codecs"),
    "wrong length": (wrong_length, "length-mismatch"),
    "episode deleted by hand": (delete_episode_by_hand, "numbering-gap"),
    "rows removed by hand": (remove_rows_only, "skipped-frames"),
    "wrong episode number": (one_table_with(episode_index=[0] * 11), "wrong-episode-index"),
    "extra column": (one_table_with(extra=[0] * 11), "column-mismatch"),
    "stray table": (copied("data/chunk-000/episode_000000.parquet", "data/chunk-000/backup.parquet"), "stray-file"),
    "stray video": (lambda root: shutil.copy(video_path(root, 0), video_path(root, 9)), "stray-file"),
    "list metadata": (list_metadata, "list-metadata"),
    "no episode statistics": (without("meta/episodes_stats.jsonl"), "missing-stats"),
    "no stats.json": (without("meta/stats.json"), ""),
    "no tasks": (without("meta/tasks.jsonl"), "missing-file"),
    "flat camera statistics": (stats_with(lambda stats: stats.get(CAMERA, {}).update(mean=[0.5] * 3)), "bad-stats"),
    "statistics without count": (stats_with(lambda stats: stats["action"].pop("count", 0)), "bad-stats"),
    "marked tasks": (rewrite("meta/tasks.jsonl", lambda data: b"\xef\xbb\xbf" + data), "loose-json"),
    "task not listed": (rewrite("meta/episodes.jsonl", lambda data: data.replace(b"place", b"pick")), "task-list"),
    "empty last episode": (add_empty_episode, "empty-episode"),
    "blank line": (rewrite("meta/episodes.jsonl", lambda data: data + b"\n"), "loose-json"),
}
_V30 = {
    "missing video": (without(PACKED_VIDEO), "missing-file"),
    "no footer": (rewrite(PACKED, lambda data: data[:-8]), "no-parquet-footer"),
    "one window shifted": (shift_window, "window-overlap"),
    "all windows shifted": (windows_moved(3), "window-shifted"),
    "windows between frames": (windows_moved(0.2), "window-shifted"),
    "wrong row ranges": (episodes_with(dataset_from_index=[0] * 3, dataset_to_index=LENGTHS), "wrong-row-range"),
    "pointer to no file": (episodes_with(**{"data/file_index": [0, 4, 0]}), "wrong-pointer"),
    "episodes out of order": (rows_of(EPISODES, [1, 0, 2]), "episode-order"),
    "episode not listed": (rows_of(EPISODES, [0, 2]), "numbering-gap unlisted-rows"),
    "files out of order": (files_out_of_order, "row-order"),
    "tasks out of order": (rows_of("meta/tasks.parquet", [1, 0]), "task-order"),
    "stray table first": (
        lambda root: pq.write_table(pq.read_table(root / PACKED)[7:], root / "data/chunk-000/a.parquet"),
        "stray-file",
    ),
    "stray table last": (copied(PACKED, "data/chunk-000/old.parquet"), "stray-file"),
    "no end times": (episodes_without("to_timestamp"), "missing-key"),
    "no data pointers": (episodes_without("data/"), "missing-key"),
    "no lengths": (episodes_without("length"), "missing-key"),
    "no episode statistics": (episodes_without("stats/"), ""),
    "last episode not listed": (rows_of(EPISODES, [0, 1]), "unlisted-rows wrong-total"),
    "own data placeholders": (info_with(data_path="data/chunk-{chunk:03d}/file-{part:03d}.parquet"), "wrong-template"),
    "list metadata": (list_metadata, ""),
    "no stats.json": (without("meta/stats.json"), "missing-stats"),
    "no camera statistics": (stats_with(lambda stats: stats.pop(CAMERA)), ""),
}
CASES = {
    version: {kind: (change, _READ_AROUND[kind]) for kind, change in READABLE[version].items() if kind in _READ_AROUND}
    | _EITHER
    | own
    | {"no chunk size": (info_without("chunks_size"), "missing-key" * (version == "v2.1"))}
    for version, own in zip(VERSIONS, (_V21, _V30), strict=True)
}
EVERY_CASE = [(version, kind) for version in VERSIONS for kind in CASES[version]]
