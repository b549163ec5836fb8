"""Fixtures' building blocks, and a reader that shares no code with robonb's."""

import hashlib
import io
import json
import os
from contextlib import contextmanager
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

import robonb as rb
from robonb.demo.numbered import CAMERA, numbered_dataset, read_numbers

REPO = Path(__file__).parents[2]
REAL_DATA = Path(os.environ.get("ROBONB_TEST_DATA", REPO.parent / "shared/data"))
POSE = "teleop.smpl_pose"
VERSIONS = ["v2.1", "v3.0"]


def x264(params, **more):
    return {"options": {"x264-params": f"scenecut=0:{params}"}, **more}


def x265(params):
    return {"encoder": "libx265", "options": {"x265-params": f"log-level=none:scenecut=0:{params}"}}


# Those that can be spliced come first.
SPLICED = {
    "h264": x264("keyint=12"),
    "h264-one-gop": x264("keyint=250"),
    "h264-8-b-frames": x264("keyint=20:bframes=8:b-adapt=0"),
    "h264-baseline": {"options": {"profile": "baseline", "g": "7", "sc_threshold": "0"}},
    "h264-all-intra": x264("keyint=1"),
    "h264-full-range": x264("keyint=12", pix_fmt="yuvj420p"),
    "h264-444": x264("keyint=12", pix_fmt="yuv444p"),
    "h264-10-bit": x264("keyint=12", pix_fmt="yuv420p10le"),
    "av1-gop-2": {"encoder": "libsvtav1", "options": {"g": "2", "preset": "12"}},
    "av1-gop-17": {"encoder": "libsvtav1", "options": {"g": "17", "preset": "12"}},
}
CODECS = SPLICED | {
    "h264-open-gop": x264("keyint=10:open-gop=1:bframes=3:b-adapt=0"),
    "h264-intra-refresh": x264("keyint=10:intra-refresh=1:bframes=0"),
    "hevc-open-gop": x265("keyint=10:b-adapt=0"),
    "hevc-closed-gop": x265("keyint=10:open-gop=0"),
    "mpeg4": {"encoder": "mpeg4", "options": {"g": "12"}},
    "mpeg4-b-frames": {"encoder": "mpeg4", "options": {"g": "12", "bf": "2"}},
}


def table_path(root, episode):
    return root / f"data/chunk-000/episode_{episode:06d}.parquet"


def video_path(root, episode, camera=CAMERA):
    return root / f"videos/chunk-000/{camera}/episode_{episode:06d}.mp4"


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def read_meta(root, name="info"):
    return json.loads((Path(root) / f"meta/{name}.json").read_text())


@contextmanager
def editing(path):
    """The content of a JSON, JSONL or parquet file as Python objects, saved afterwards."""
    if path.suffix == ".json":
        yield (content := json.loads(path.read_text()))
        path.write_text(json.dumps(content))
    elif path.suffix == ".jsonl":
        yield (content := read_lines(path))
        path.write_text("".join(json.dumps(line) + "\n" for line in content))
    else:
        table = pq.read_table(path)
        yield (content := {name: table[name] for name in table.column_names})
        pq.write_table(pa.table(content), path)


def editing_episodes(root):
    return editing(root / "meta/episodes/chunk-000/file-000.parquet")


def without(rows):
    return lambda episode: np.isin(episode["frame_index"], rows)


def add_column(root, name, feature, column_for):
    for path in sorted(root.glob("data/*/*.parquet")):
        with editing(path) as columns:
            columns[name] = column_for([int(action[0]) for action in columns["action"].to_pylist()])
    with editing(root / "meta/info.json") as info:
        info["features"][name] = {"names": None} | feature


def encoded(pictures, kind):
    buffers = [io.BytesIO() for _ in pictures]
    for picture, buffer in zip(pictures, buffers, strict=True):
        Image.fromarray(picture).save(buffer, kind)
    return pa.array([{"bytes": buffer.getvalue(), "path": "frame"} for buffer in buffers])


def contents(root):
    return {str(p.relative_to(root)): hashlib.sha1(p.read_bytes()).hexdigest() for p in root.rglob("*") if p.is_file()}


def dataset_in(version, root, **settings):
    """A numbered dataset in either version."""
    if version == "v2.1":
        return numbered_dataset(root, **settings)
    raw = numbered_dataset(root.with_name(f"raw_{root.name}"), **settings)
    return rb.write_dataset(rb.open_dataset(raw), root, version).path


def with_dropouts(root, lengths=(40, 30, 35), dropouts=((10, 17), (0, 0), (0, 4)), **settings):
    """A numbered recording with zero poses in the given span of each episode, and the numbers that should survive."""
    columns, kept = [], []
    for episode, (length, (start, end)) in enumerate(zip(lengths, dropouts, strict=True)):
        poses = np.arange(1, 3 * length + 1, dtype=np.float32).reshape(length, 3)
        poses[start:end] = 0
        columns.append({POSE: poses})
        first = settings.get("first", 0) + 1000 * episode
        kept.append([first + row for row in range(length) if not start <= row < end])
    return numbered_dataset(root, lengths, columns=columns, **(x264("keyint=12") | settings)), kept


def decode_all(path):
    with av.open(str(path)) as container:
        frames = list(container.decode(video=0))
        return np.stack([frame.to_ndarray(format="rgb24") for frame in frames]), [frame.time for frame in frames]


def packets(path):
    with av.open(str(path)) as container:
        return [bytes(packet) for packet in container.demux(video=0) if packet.size]


def stored_episodes(root):
    if read_meta(root)["codebase_version"] == "v3.0":
        return pq.read_table(Path(root) / "meta/episodes/chunk-000/file-000.parquet").to_pylist()
    return read_lines(Path(root) / "meta/episodes.jsonl")


def stored_tasks(root):
    if read_meta(root)["codebase_version"] == "v3.0":
        return list(pq.read_table(Path(root) / "meta/tasks.parquet").to_pandas().index)
    return [line["task"] for line in read_lines(Path(root) / "meta/tasks.jsonl")]


def stored_rows(root):
    """Every table under data/ in path order, as lerobot loads them."""
    return pa.concat_tables(pq.read_table(path) for path in sorted(Path(root).glob("data/*/*.parquet")))


def assert_holds(root, numbers, tasks=None):
    """Rows, frames, times and metadata agree, and hold exactly these numbers in each episode."""
    root, info = Path(root), read_meta(root)
    rows, episodes, fps = stored_rows(root).to_pydict(), stored_episodes(root), info["fps"]
    frames = [frame for episode in numbers for frame in range(len(episode))]
    assert [action[0] for action in rows["action"]] == [number for episode in numbers for number in episode]
    assert rows["episode_index"] == [at for at, episode in enumerate(numbers) for _ in episode]
    assert rows["frame_index"] == frames and rows["index"] == list(range(len(frames)))
    assert np.allclose(rows["timestamp"], np.array(frames) / fps, atol=1e-5)
    assert [(one["episode_index"], one["length"]) for one in episodes] == list(enumerate(map(len, numbers)))
    assert (info["total_episodes"], info["total_frames"]) == (len(numbers), len(frames))
    assert info["total_tasks"] == len(texts := stored_tasks(root))
    if tasks:
        wanted = [task for task, episode in zip(tasks, numbers, strict=True) for _ in episode]
        assert [texts[number] for number in rows["task_index"]] == wanted
    decoded = {}
    for camera in (name for name, feature in info["features"].items() if feature["dtype"] == "video"):
        for at, (one, wanted) in enumerate(zip(episodes, numbers, strict=True)):
            place = {key.rpartition("/")[2]: value for key, value in one.items() if key.startswith(f"videos/{camera}/")}
            chunk = at // info["chunks_size"]
            path = root / info["video_path"].format(video_key=camera, episode_index=at, episode_chunk=chunk, **place)
            if path not in decoded:
                pictures, times = decode_all(path)
                assert np.allclose(times, np.arange(len(times)) / fps, atol=1e-6)
                decoded[path] = read_numbers(pictures)
            window = slice(*(round(place[f"{side}_timestamp"] * fps) if place else None for side in ("from", "to")))
            assert decoded[path][window] == list(wanted)
    assert set(decoded) == set(root.glob("videos/**/*.mp4"))


def numbers_of(lengths, first=0):
    return [list(range(first + 1000 * at, first + 1000 * at + length)) for at, length in enumerate(lengths)]
