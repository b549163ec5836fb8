import shutil

import numpy as np
import pandas as pd
import pytest
from support.helpers import (
    CAMERA,
    CODECS,
    POSE,
    VERSIONS,
    assert_holds,
    contents,
    dataset_in,
    editing,
    numbers_of,
    packets,
    read_lines,
    read_meta,
    stored_rows,
    table_path,
    video_path,
    with_dropouts,
)

import robonb as rb
from robonb.demo.numbered import numbered_dataset
from robonb.viz.reports.clean import frames_around_cuts, timeline


def posed(root, *episodes, modes=None, **settings):
    columns = [{POSE: np.array(poses, np.float32)} for poses in episodes]
    for column, mode in zip(columns, modes or [], strict=False):
        column["teleop.stream_mode"] = np.array(mode, np.int32)
    return numbered_dataset(root, list(map(len, episodes)), columns=columns, **settings)


@pytest.mark.parametrize("version", VERSIONS)
def test_cleaning_writes_a_sibling_and_leaves_the_source(tmp_path, version):
    root, kept = with_dropouts(tmp_path / "monday", cameras=[CAMERA, "observation.images.wrist"])
    before = contents(root)
    result = rb.clean(root, format=version)
    assert_holds(tmp_path / "monday_cleaned", kept, ["pick", "place", "pick"])
    assert contents(root) == before and sorted(path.name for path in tmp_path.iterdir()) == ["monday", "monday_cleaned"]
    assert result.episodes["reencoded"][1] == 0 and result.notes == []


def test_untouched_videos_are_copied_unless_reencode_is_set(tmp_path):
    root, kept = with_dropouts(tmp_path / "in")
    assert video_path(rb.clean(root).output_path, 1).read_bytes() == video_path(root, 1).read_bytes()
    result = rb.clean(root, tmp_path / "again", reencode=True)
    assert not set(packets(video_path(root, 1))) & set(packets(video_path(result.output_path, 1)))
    assert result.episodes["reencoded"].tolist() == list(map(len, kept))
    assert_holds(result, kept)


def test_counters(tmp_path):
    episodes = [1, 2, 2, 2, 0, 3], [0, 0, 0], [1, 0, 0, 4], [1, 2]
    result = rb.clean(posed(tmp_path / "in", *episodes, info={"discarded_episode_indices": [2]}))
    assert result.counters == {
        "total_episodes": 4, "episodes_discarded": 1, "episodes_dropped": 1, "episodes_broken": 0,
        "episodes_with_stale": 2, "episodes_written": 2, "total_frames": 11, "frames_removed": 6, "zero_frames": 4,
        "frozen_leadin_frames": 2, "idle_frames": 0, "planner_frames_kept": 0, "frames_written": 5,
    }  # fmt: skip
    info = read_meta(result)
    assert (info["splits"], info["total_videos"], info["total_chunks"]) == ({"train": "0:2"}, 2, 1)
    assert info["discarded_episode_indices"] == []
    lines = read_lines(result.output_path / "meta/provenance.jsonl")
    assert [(line["source"], line["source_episode"]) for line in lines] == [("in", 0), ("in", 3)]
    assert lines[0]["frames"] == [[0, 2], [5, 6]] and str(tmp_path) not in str(lines)


@pytest.mark.parametrize(("keep", "kept"), [(True, [[0, 1, 2, 3, 4, 7], [1000, 1001]]), (False, [[4, 7]])])
def test_planner_rows_are_valid_data(tmp_path, keep, kept):
    root = posed(tmp_path / "in", [1, 1, 0, 0, 2, 2, 0, 3], [0, 0], modes=[[1, 1, 2, 3, 1, 1, 1, 1], [5, 5]])
    assert_holds(rb.clean(root, keep_planner_frames=keep), kept)


def test_kept_discarded_episodes_keep_their_flags(tmp_path):
    root = posed(tmp_path / "in", [0, 0], [1, 2], [3, 4], info={"discarded_episode_indices": [2]})
    assert read_meta(rb.clean(root, remove_discarded=False))["discarded_episode_indices"] == [1]


def test_recordings_without_poses_are_not_judged(tmp_path):
    unused, live = posed(tmp_path / "unused", [0, 0], [0, 0, 0]), posed(tmp_path / "live", [1, 2], [0], first=5000)
    result = rb.clean([unused, live], tmp_path / "out")
    assert_holds(result, [*numbers_of([2, 3]), [5000, 5001]])
    assert result.notes == [f"Nothing in unused was judged stale: {POSE} is zero throughout, so no tracker was in use"]
    result = rb.clean(live, pose_column="teleop.pose")
    assert result.counters["frames_written"] == 3 and f"no column teleop.pose (it has {POSE})" in result.notes[0]
    assert rb.clean(live, tmp_path / "off", remove_stale_smpl="false").counters["frames_written"] == 3


def test_nothing_left_is_an_error(tmp_path):
    root = posed(tmp_path / "in", [1, 2], [0, 0], info={"discarded_episode_indices": [0]})
    with pytest.raises(rb.RobonbError, match="1 discarded, 1 with no frame left"):
        rb.clean(root)
    assert list(tmp_path.iterdir()) == [root]


def test_a_dry_run_writes_nothing_and_still_reports(tmp_path):
    root, _ = with_dropouts(tmp_path / "in")
    before = contents(tmp_path)
    dry = rb.clean(root, dry_run=True)
    assert contents(tmp_path) == before and list(tmp_path.iterdir()) == [root]
    real = rb.clean(root)
    assert dry.summary().startswith("Would write 3 episodes") and dry.counters == real.counters
    assert timeline(dry).image == timeline(real).image
    pictures = [np.asarray(frames_around_cuts(result).image, int) for result in (dry, real)]
    assert np.abs(pictures[0] - pictures[1]).mean() < 1


@pytest.mark.parametrize("version", VERSIONS)
def test_in_place_renumbers_and_sets_aside_only_what_nobody_asked_to_remove(tmp_path, version):
    root, kept = with_dropouts(tmp_path / "in", info={"discarded_episode_indices": [1]})
    (link := tmp_path / "link").symlink_to(root)
    for name in ["README.md", ".git/HEAD", "meta/relative_stats.json"]:
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text("{}")
    opened_before = rb.open_dataset(root)
    result = rb.clean(link, in_place=True, format=version)
    assert_holds(link, [kept[0], kept[2]])
    assert link.is_symlink() and (root / "README.md").exists()
    assert set(contents(result.written.removed_path)) == {".git/HEAD", "meta/relative_stats.json"}
    with pytest.raises(rb.RobonbError, match="Open it again"):
        opened_before[1]["action"]
    assert rb.clean(root, in_place=True).written.removed_path is None
    assert_holds(root, [kept[0], kept[2]])
    assert read_lines(root / "meta/provenance.jsonl")[1]["earlier"][0]["frames"] == [[4, 35]]


@pytest.mark.parametrize("version", VERSIONS)
def test_a_merge_joins_tasks_by_text_across_versions_and_codecs(tmp_path, version):
    one, kept = with_dropouts(tmp_path / "a/data", tasks=["pour"])
    two = dataset_in(
        "v3.0",
        tmp_path / "b/data",
        first=5000,
        lengths=[9, 9],
        tasks=["stir", "pour"],
        columns=[{POSE: np.ones((9, 3), np.float32)}] * 2,
        **CODECS["av1-gop-2"],
    )
    result = rb.clean([one, two], tmp_path / "out", format=version)
    assert_holds(result, kept + numbers_of([9, 9], 5000), ["pour"] * 3 + ["stir", "pour"])
    assert read_meta(result, "stats")["task_index"]["max"] == [1]
    assert read_meta(result, "stats")["episode_index"]["max"] == [4]
    assert {episode.camera(CAMERA).index.format.codec for episode in rb.open_dataset(result)} == {"h264"}
    assert result.notes == [f"Clips in av1 are re-encoded as h264 ({CAMERA})"]


def test_a_merge_remaps_annotation_columns(tmp_path):
    for name, tasks in [("a", ["pour", "valid"]), ("b", ["valid", "stir"])]:
        valid = np.full(3, tasks.index("valid"))
        columns = {"annotation.human.validity": valid, "verdict": valid, "annotation.human.success": valid}
        root = numbered_dataset(tmp_path / name, [3, 3], tasks, columns=[columns] * 2)
        (root / "meta/modality.json").write_text('{"annotation": {"verdict": {"original_key": "verdict"}}}')
    result = rb.clean(tmp_path / "*", tmp_path / "out")
    rows = stored_rows(result).to_pydict()
    assert rows["annotation.human.validity"] == rows["verdict"] == [1] * 12
    assert rows["annotation.human.success"] == [1] * 6 + [0] * 6 and "annotation.human.success" in result.notes[-1]


def test_harmless_differences_do_not_block_a_merge(tmp_path):
    one, two = numbered_dataset(tmp_path / "a", [3]), numbered_dataset(tmp_path / "b", [3], first=1000, fps=30.0)
    with editing(two / "meta/info.json") as info:
        info["features"]["action"]["fps"] = 30
        info["features"][CAMERA]["video_info"] = info["features"][CAMERA].pop("info")
        info["features"][CAMERA] |= {"shape": [3, 64, 96], "names": ["channels", "height", "width"]}
    (one / "README.md").write_text("one")
    (two / "README.md").write_text("two")
    result = rb.clean([one, two], tmp_path / "out", remove_stale_smpl=False)
    assert_holds(result, numbers_of([3, 3]))
    assert (result.output_path / "README.md").read_text() == "one" and "README.md" in result.notes[0]


def test_a_list_file_as_people_save_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for at, name in enumerate(["z", "day 2", "周三"]):
        numbered_dataset(tmp_path / name, [3], first=1000 * at)
    (tmp_path / "list.txt").write_bytes('\ufeff# week 1\r\n\r\n  "day 2" \r\n\t周三/\r\n'.encode())
    assert_holds(rb.clean("z", "out", dataset_list="list.txt"), numbers_of([3, 3, 3]))
    (tmp_path / "list.txt").write_text("z", "utf-16")
    with pytest.raises(rb.ParameterError, match="save it as UTF-8"):
        rb.clean(dataset_list="list.txt")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dataset_path": ""}, "dataset_path: the path is an empty string"),
        ({"dataset_path": "a", "output_path": " "}, "output_path: the path is an empty string"),
        ({"dataset_path": 2024}, "use `-r`"),
        ({"dataset_path": ["a", 2024]}, "use `-r`"),
        ({"output_path": "out"}, "Give a dataset_path"),
        ({"dataset_path": "nothing*"}, "No folder matches"),
        ({"dataset_path": "nothing"}, "does not exist"),
        ({"dataset_path": "."}, "datasets inside it: a, a_cleaned, b"),
        ({"dataset_path": "ftp://server/a"}, "ftp:// is not supported"),
        ({"dataset_path": "a", "inplace": True}, "Did you mean 'in_place'"),
        ({"dataset_path": "a", "in_place": "maybe"}, "in_place: "),
        ({"dataset_path": "b", "num_workers": 0}, "num_workers: "),
        ({"dataset_path": "b", "format": "v2.0"}, "format must be"),
        ({"dataset_path": ["a", "b"]}, "Several inputs need an output_path"),
        ({"dataset_path": ["a", "b"], "in_place": True}, "in_place takes one input"),
        ({"dataset_path": "a", "output_path": "out", "in_place": True}, "not both"),
        ({"dataset_path": ["a", "b/../a"], "output_path": "out"}, "more than once"),
        ({"dataset_path": "a*", "output_path": "out"}, "a_cleaned both hold frames of episode 0 of a"),
        ({"dataset_path": "a"}, "Set overwrite=True"),
        ({"dataset_path": "a", "output_path": "a", "overwrite": True}, "Set in_place=True"),
        ({"dataset_path": "a", "output_path": "a/new/out"}, "inside the input"),
        ({"dataset_path": "a", "output_path": ".", "overwrite": True}, "holds, the input"),
        ({"dataset_path": "a", "output_path": "b", "overwrite": True}, "never replaced"),
        ({"dataset_path": "a", "output_path": "b/meta/info.json", "overwrite": True}, "never replaced"),
    ],
)
def test_refusals_change_nothing(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    numbered_dataset(tmp_path / "b", [2], cameras=[])
    rb.clean(numbered_dataset(tmp_path / "a", [2], cameras=[]))
    before, folders = contents(tmp_path), set(tmp_path.rglob("*"))
    with pytest.raises(rb.RobonbError, match=message):
        rb.clean(**arguments)
    assert contents(tmp_path) == before and set(tmp_path.rglob("*")) == folders


def test_overwrite_replaces_an_earlier_output_whole(tmp_path):
    root, kept = with_dropouts(tmp_path / "in")
    rb.clean(root)
    assert_holds(rb.clean(root, overwrite=True, format=3.0), kept)
    assert len(list(tmp_path.iterdir())) == 2 and not (tmp_path / "in_cleaned/meta/tasks.jsonl").exists()


def test_overwrite_spares_what_robonb_did_not_write(tmp_path):
    root, _ = with_dropouts(tmp_path / "in")
    (root / "README.md").write_text("carried")
    output = rb.clean(root).output_path
    added = contents(numbered_dataset(output / "tuesday", [2]))
    assert contents(rb.clean(root, overwrite=True).written.removed_path / "tuesday") == added
    assert len(contents(tmp_path)) == len(contents(root)) + len(contents(output)) + len(added)
    rb.clean(root, in_place=True)
    with pytest.raises(rb.OutputError, match="never replaced"):
        rb.clean(output, root, overwrite=True)


def test_in_place_deletes_nothing_behind_a_link(tmp_path):
    root, kept = with_dropouts(tmp_path / "in")
    (root / "videos").rename(tmp_path / "elsewhere")
    (root / "videos").symlink_to(tmp_path / "elsewhere")
    (root / "meta/subtasks.parquet").write_bytes(table := subtask_table())
    before = contents(tmp_path / "elsewhere")
    assert_holds(rb.clean(root, in_place=True), kept)
    assert contents(tmp_path / "elsewhere") == before and (root / "meta/subtasks.parquet").read_bytes() == table


def subtask_table():
    return pd.DataFrame({"subtask_index": [0]}, ["reach"]).to_parquet()


def truncate(path):
    path.write_bytes(path.read_bytes()[:-8])


def scramble_frames(path):
    data = bytearray(path.read_bytes())
    start, end = data.index(b"mdat") + 4, data.index(b"moov") - 4
    data[start:end] = bytes(end - start)
    path.write_bytes(data)


DAMAGE = {
    "missing table": (lambda root: table_path(root, 2).unlink(), r"2\.parquet \(episode 2\): the file is missing"),
    "no footer": (lambda root: truncate(table_path(root, 2)), r"\(episode 2\): the parquet file has no footer"),
    "wrong length": (lambda root: shutil.copy(table_path(root, 1), table_path(root, 2)), "30 rows, but .* says 35"),
    "missing video": (lambda root: video_path(root, 2).unlink(), rf"\(episode 2, camera {CAMERA}\): .* missing"),
    "empty video": (lambda root: video_path(root, 2).write_bytes(b""), "the file is empty"),
    "short video": (lambda root: shutil.copy(video_path(root, 1), video_path(root, 2)), "30 frames for 35 rows"),
    "scrambled video": (lambda root: scramble_frames(video_path(root, 2)), rf"\(episode 2, camera {CAMERA}\)"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_named_and_can_be_skipped(tmp_path, kind):
    root, kept = with_dropouts(tmp_path / "in", [40, 30, 35, 8], [(10, 17), (0, 0), (0, 4), (0, 2)])
    DAMAGE[kind][0](root)
    before = contents(root)
    with pytest.raises(rb.DamagedError, match=DAMAGE[kind][1]):
        rb.clean(root, in_place=True)
    assert contents(root) == before
    result = rb.clean(root, in_place=True, skip_broken=True)
    assert_holds(root, [kept[0], kept[1], kept[3]])
    assert result.episodes["outcome"].tolist() == ["cut", "kept", "broken", "cut"]
    assert result.counters["total_frames"] == 78 and result.notes[0].startswith("Skipped")
    aside = {name: digest for name, digest in before.items() if "000002" in name or name.startswith("meta/")}
    assert contents(result.written.removed_path) == aside
