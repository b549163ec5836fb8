"""Datasets as home-made writers and interrupted recorders leave them."""

import shutil

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import (
    CAMERA,
    VERSIONS,
    assert_holds,
    contents,
    dataset_in,
    editing,
    editing_episodes,
    numbers_of,
    read_lines,
    read_meta,
    table_path,
    video_path,
)
from PIL import Image

import robonb as rb
from robonb.demo.numbered import numbered_dataset, paint_number, read_numbers, write_numbered_video

LENGTHS, TASKS = [7, 11, 13], ["pick", "place", "pick"]
NUMBERS, VIDEO = numbers_of(LENGTHS), f"videos/{CAMERA}/"


def rewritten(root, version=None, **options):
    return rb.write_dataset(rb.open_dataset(root), root.with_name("out"), version, **options)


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


@pytest.mark.parametrize(("version", "kind"), [(version, kind) for version in VERSIONS for kind in READABLE[version]])
def test_what_has_one_meaning_is_read_and_written_sound(tmp_path, version, kind):
    root = dataset_in(version, tmp_path / "in", lengths=LENGTHS)
    READABLE[version][kind](root)
    result = rewritten(root)
    assert_holds(result, NUMBERS, TASKS)
    assert result.format == version and not rb.open_dataset(result).notes
    features = read_meta(result)["features"]
    assert set(features) == {CAMERA, "action", "observation.state", *BOOKKEEPING}
    assert (features["action"]["shape"], features[CAMERA]["shape"]) == ([2], [64, 96, 3])
    assert features[CAMERA]["info"]["video.codec"] == "h264" and type(read_meta(result)["fps"]) is int


@pytest.mark.parametrize(
    ("stated", "discarded", "is_kept_aside"),
    [("1, 2", [1, 2], False), ([2.0, "episode_000000"], [0, 2], False), ([1, None], [1], True), (2, [], True)],
)
def test_an_odd_list_of_discarded_episodes_is_read_as_far_as_it_is_clear(tmp_path, stated, discarded, is_kept_aside):
    root = numbered_dataset(tmp_path / "in", [2] * 3, cameras=[], info={"discarded_episode_indices": stated})
    info = read_meta(rewritten(root))
    assert info.get("discarded_episode_indices", []) == discarded
    assert info.get("unread_discarded_episode_indices") == (stated if is_kept_aside else None)


def test_what_cannot_be_understood_survives_a_rewrite_in_place(tmp_path):
    root = numbered_dataset(tmp_path / "in", LENGTHS, info={"splits": {"train": "80%"}})
    copied = {"meta/modality.json": '{"video": ["top"', "meta/subtasks.parquet": "oops"}
    for name, text in (copied | {"meta/provenance.jsonl": '{"episode_index": 0, "by": "me"}\nno JSON'}).items():
        (root / name).write_text(text)
    rb.write_dataset(rb.open_dataset(root).drop_frames({0: [0]}), in_place=True)
    assert_holds(root, [NUMBERS[0][1:], *NUMBERS[1:]])
    assert {name: (root / name).read_text() for name in copied} == copied
    assert read_meta(root)["unread_splits"] == {"train": "80%"}
    first, second, _ = read_lines(root / "meta/provenance.jsonl")
    assert first["earlier"] == [{"by": "me"}] and second["earlier"][0]["unread_lines"] == ["no JSON"]


def test_a_video_that_is_a_few_frames_short_keeps_the_rows_that_have_a_frame(tmp_path):
    root = numbered_dataset(tmp_path / "in", LENGTHS)
    write_numbered_video(video_path(root, 1), NUMBERS[1][:-2])
    dataset, kept = rb.open_dataset(root), [NUMBERS[0], NUMBERS[1][:-2], NUMBERS[2]]
    assert read_numbers(dataset[1].frames("top", [0, 8])) == [1000, 1008]
    for attempt in (lambda: dataset[1].frames("top"), lambda: rewritten(root)):
        with pytest.raises(rb.DamagedError, match="9 frames for 11 rows"):
            attempt()
    assert_holds(rewritten(root, "v3.0", skip_broken=True), kept)
    assert_holds(rb.write_dataset(dataset.drop_frames({1: [9, 10]}), tmp_path / "cut"), kept)


def test_a_short_window_never_takes_the_next_episodes_frames(tmp_path):
    root = dataset_in("v3.0", tmp_path / "in", lengths=LENGTHS)
    write_numbered_video(next(root.rglob("*.mp4")), [*NUMBERS[0], *NUMBERS[1][:-1], *NUMBERS[2]])
    edges = np.array([0, 7, 17, 30]) / 30
    episodes_with(**{f"{VIDEO}from_timestamp": edges[:-1], f"{VIDEO}to_timestamp": edges[1:]})(root)
    assert_holds(rewritten(root, skip_broken=True), [NUMBERS[0], NUMBERS[1][:-1], NUMBERS[2]])


def test_a_frame_that_is_missing_mid_episode_is_not_taken_for_a_short_end(tmp_path):
    root = dataset_in("v3.0", tmp_path / "in", lengths=[40, 200])
    numbers = [number for episode in numbers_of([40, 200]) for number in episode]
    with av.open(str(next(root.rglob("*.mp4"))), "w") as file:
        stream = file.add_stream("h264", 30, width=96, height=64, options={"bf": "0"})
        for at in (at for at in range(240) if at != 10):
            frame = av.VideoFrame.from_ndarray(paint_number(numbers[at]), "rgb24")
            frame.pts = at
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    assert_holds(rewritten(root, skip_broken=True), [numbers[40:]])


def leave_as_pngs(root, episode=2, frames=None):
    video_path(root, episode).write_bytes(b"")
    write_pngs(root, episode, frames)


def write_pngs(root, episode, frames=None):
    folder = root / f"images/{CAMERA}/episode_{episode:06d}"
    folder.mkdir(parents=True)
    for at, number in enumerate(NUMBERS[episode][:frames]):
        Image.fromarray(paint_number(number)).save(folder / f"frame_{at:06d}.png")


def test_frames_that_are_still_pngs_are_encoded_and_then_set_aside(tmp_path):
    root = numbered_dataset(tmp_path / "in", LENGTHS)
    leave_as_pngs(root, 1)
    leave_as_pngs(root, 2, frames=12)
    result = rb.write_dataset(rb.open_dataset(root), in_place=True, skip_broken=True)
    assert_holds(root, [*NUMBERS[:2], NUMBERS[2][:12]])
    assert len(list(result.removed_path.rglob("*.png"))) == 23


def test_slower_video_is_paired_by_time(tmp_path):
    root = numbered_dataset(tmp_path / "in", [9])
    write_numbered_video(video_path(root, 0), [0, 3, 6], fps=10)
    assert read_numbers(rb.open_dataset(rewritten(root))[0].frames("top")) == [0, 0, 3, 3, 3, 6, 6, 6, 6]


@pytest.mark.parametrize(("frames", "rate"), [(305, 30.5), (295, 29.5)])
def test_video_at_nearly_the_same_rate_is_paired_by_time(tmp_path, frames, rate):
    root = numbered_dataset(tmp_path / "in", [300])
    write_numbered_video(video_path(root, 0), range(frames), fps=rate)
    assert read_numbers(rb.open_dataset(root)[0].frames("top", [0, 180, -1])) == [0, round(6 * rate), frames - 1]


def test_a_measured_rate_becomes_one_that_video_can_have(tmp_path):
    result = rewritten(numbered_dataset(tmp_path / "in", LENGTHS, fps=30.0004), "v3.0")
    assert read_meta(result)["fps"] == 30
    assert_holds(result, NUMBERS)


def test_odd_columns_and_task_keys(tmp_path):
    root = numbered_dataset(tmp_path / "in", [3], cameras=[])
    tables_with(lambda columns: columns.update(blob=[b"x"] * 3, none=[[]] * 3, words=[["a", "b"]] * 3))(root)
    with editing(root / "meta/tasks.jsonl") as lines:
        lines[0]["difficulty"] = 2
    packed = rewritten(root, "v3.0")
    assert set(read_meta(packed)["features"]) == {"action", "observation.state", *BOOKKEEPING}
    assert all(name in packed.notes[-1] for name in ("blob", "none", "words"))
    back = rb.write_dataset(rb.open_dataset(packed), tmp_path / "back", "v2.1")
    assert read_lines(back.path / "meta/tasks.jsonl") == [{"task_index": 0, "task": "pick", "difficulty": 2}]


def test_a_merge_keeps_precision_that_one_input_did_not_declare(tmp_path):
    roots = [
        numbered_dataset(tmp_path / name, [2], columns=[{"force": np.full(2, 0.1, name)}])
        for name in ("float32", "float64")
    ]
    feature_with("force", dtype="float32")(roots[1])
    merged = rb.open_dataset(rb.convert(roots, tmp_path / "out"))
    assert [episode["force"][0] for episode in merged] == [np.float32(0.1), 0.1] and not merged.notes


def test_rows_removed_without_their_frames_find_them_by_timestamp(tmp_path):
    root, kept = numbered_dataset(tmp_path / "in", [10]), [0, 1, 2, 6, 7, 9]
    pq.write_table(pq.read_table(table_path(root, 0)).take(kept), table_path(root, 0))
    with editing(root / "meta/episodes.jsonl") as lines:
        lines[0]["length"] = 6
    assert_holds(rewritten(root), [kept])


def test_jittered_timestamps_go_on_the_grid_and_into_provenance(tmp_path):
    recorded = np.append(np.arange(9) / 30, 0.32).astype(np.float32)
    result = rewritten(numbered_dataset(tmp_path / "in", [10], columns=[{"timestamp": recorded}]))
    assert_holds(result, numbers_of([10]))
    assert np.array_equal(np.float32(read_lines(result.path / "meta/provenance.jsonl")[0]["timestamps"]), recorded)
    assert "Timestamps are put on the frame grid" in result.notes[0]


def test_surplus_frames_in_a_packed_window_are_reported_and_set_aside(tmp_path):
    root = dataset_in("v3.0", tmp_path / "in", lengths=[8, 6])
    with editing_episodes(root) as columns:
        columns["length"] = [5, 6]
    rows = pq.read_table(root / "data/chunk-000/file-000.parquet")
    pq.write_table(rows.take([*range(5), *range(8, 14)]), root / "data/chunk-000/file-000.parquet")
    before = contents(root)
    result = rb.write_dataset(rb.open_dataset(root), in_place=True)
    assert_holds(root, numbers_of([5, 6]))
    assert "after an episode's last row" in str(result) and contents(result.removed_path) == before


def test_unlisted_rows_are_never_deleted(tmp_path):
    root = dataset_in("v3.0", tmp_path / "in", lengths=LENGTHS)
    path = root / "meta/episodes/chunk-000/file-000.parquet"
    pq.write_table(pq.read_table(path)[:2], path)
    before = contents(root)
    result = rb.write_dataset(rb.open_dataset(root), in_place=True)
    assert_holds(root, NUMBERS[:2])
    assert contents(result.removed_path) == before


def test_an_interrupted_v30_recording_offers_its_intact_episodes(tmp_path):
    root = dataset_in("v3.0", tmp_path / "in", lengths=LENGTHS, info={"data_files_size_in_mb": 0.001})
    last = root / "data/chunk-000/file-002.parquet"
    last.write_bytes(last.read_bytes()[:-8])
    with pytest.raises(rb.DamagedError, match=r"file-002.parquet \(episode 2\): .* no footer.*skip_broken"):
        rewritten(root)
    assert_holds(rewritten(root, skip_broken=True), NUMBERS[:2])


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


@pytest.mark.parametrize(("version", "damage", "cause"), REFUSED, ids=[cause for *_, cause in REFUSED])
def test_what_is_uncertain_is_refused_with_its_cause(tmp_path, version, damage, cause):
    root = dataset_in(version, tmp_path / "in", lengths=LENGTHS)
    damage(root)
    with pytest.raises(rb.DamagedError, match=cause):
        rewritten(root)
    assert not (tmp_path / "out").exists()
