"""Datasets as home-made writers and interrupted recorders leave them."""

import av
import numpy as np
import pyarrow.parquet as pq
import pytest
from support.damaged_sets import (
    BOOKKEEPING,
    LENGTHS,
    NUMBERS,
    READABLE,
    REFUSED,
    TASKS,
    VIDEO,
    episodes_with,
    feature_with,
    leave_as_pngs,
    tables_with,
)
from support.helpers import (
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

import robonb as rb
from robonb.demo.numbered import numbered_dataset, paint_number, read_numbers, write_numbered_video


def rewritten(root, version=None, **options):
    return rb.write_dataset(rb.open_dataset(root), root.with_name("out"), version, **options)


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


@pytest.mark.parametrize(("version", "damage", "cause"), REFUSED, ids=[cause for *_, cause in REFUSED])
def test_what_is_uncertain_is_refused_with_its_cause(tmp_path, version, damage, cause):
    root = dataset_in(version, tmp_path / "in", lengths=LENGTHS)
    damage(root)
    with pytest.raises(rb.DamagedError, match=cause):
        rewritten(root)
    assert not (tmp_path / "out").exists()
