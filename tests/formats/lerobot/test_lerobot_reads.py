"""Our output, read by lerobot 0.3.3 (v2.1) and 0.7.1 (v3.0)."""

import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.helpers import (
    CAMERA,
    CODECS,
    POSE,
    REAL_DATA,
    REPO,
    VERSIONS,
    dataset_in,
    editing,
    read_meta,
    with_dropouts,
)
from support.oracles import as_pictures, assert_lerobot_sees, converted_by_lerobot, lerobot_reads, run_oracle

import robonb as rb
from robonb.demo.numbered import read_numbers
from robonb.demo.teleop import teleop_demo

pytestmark = pytest.mark.full
REAL_SETS = ["v20_gr00t_gr1_sim", "v21_cr5_av1", "v21_g1_av1_subset", "v21_image_dtype", "v30_image_dtype"]


def assert_numbered(found, numbers, tasks):
    assert "error" not in found, found["error"]
    items = [found["items"][row] for row in range(found["length"])]
    wanted = [number for episode in numbers for number in episode]
    assert read_numbers(as_pictures(items, CAMERA)) == [item["action"][0] for item in items] == wanted
    assert [item["task"] for item in items] == [task for task, one in zip(tasks, numbers, strict=True) for _ in one]


@pytest.mark.parametrize("backend", ["torchcodec", "pyav"])
@pytest.mark.parametrize("version", VERSIONS)
def test_every_frame_of_cleaned_and_merged_datasets(tmp_path, version, backend):
    random, sources, expected = np.random.default_rng(0), {}, {}
    for at, (codec, settings) in enumerate(CODECS.items()):
        starts = random.integers(1, 30, 2)
        # lerobot's decoders misread these streams after a seek even unedited, so in them every episode is cut.
        untouched = (0, 2 * any(word in codec for word in ("open", "refresh", "hevc", "4-b-frames")))
        dropouts = [(starts[0], starts[0] + 9), untouched, (0, starts[1])]
        sources[codec], kept = with_dropouts(
            tmp_path / codec, [50, 20, 45], dropouts, first=3000 * at, tasks=[codec, "shared"], **settings
        )
        expected[rb.clean(sources[codec], format=version).output_path] = kept, [codec, "shared", codec]
    for at, names in enumerate(
        [["h264-baseline", "h264", "h264-8-b-frames", "h264-full-range"], ["av1-gop-2", "av1-gop-17", "mpeg4"]]
    ):
        parts = [expected[tmp_path / f"{name}_cleaned"] for name in names]
        merged = rb.clean([sources[name] for name in names], tmp_path / f"merged{at}", format=version)
        expected[merged.output_path] = [[item for part in parts for item in part[side]] for side in (0, 1)]
    for found, (root, (numbers, tasks)) in zip(
        lerobot_reads(version, expected, backend), expected.items(), strict=True
    ):
        print(root.name)
        assert_numbered(found, numbers, tasks)


def test_lerobots_converter_packs_spliced_clips_and_we_cut_its_output(tmp_path):
    root, kept = with_dropouts(tmp_path / "in", [40, 30, 10], [(10, 17), (0, 0), (0, 4)])
    cleaned = rb.clean(root).output_path
    view = converted_by_lerobot(cleaned).drop_frames(lambda episode: episode["frame_index"] == 2)
    again = rb.write_dataset(view, tmp_path / "again")
    first, second = lerobot_reads("v3.0", [cleaned, again])
    assert_numbered(first, kept, ["pick", "place", "pick"])
    assert_numbered(second, [episode[:2] + episode[3:] for episode in kept], ["pick", "place", "pick"])


@pytest.mark.parametrize("version", VERSIONS)
def test_real_datasets_cleaned_and_cut(tmp_path, version):
    views = {}
    for source in [*(REAL_DATA / name for name in REAL_SETS), teleop_demo(tmp_path / "demo")]:
        result, dataset = rb.clean(source, tmp_path / f"{source.name}-clean", format=version), rb.open_dataset(source)
        kept = [episode for episode in dataset if not episode.recording.discarded]
        views[result.output_path] = dataset.select([episode in kept for episode in dataset]).drop_frames(
            rb.stale_frames
        )
        cut = dataset.drop_frames(lambda episode: episode["frame_index"] % 60 < 3)
        views[rb.write_dataset(cut, tmp_path / f"{source.name}-cut", version).path] = cut
    for found, view in zip(lerobot_reads(version, views, most=25), views.values(), strict=True):
        assert_lerobot_sees(found, view)
        assert all(np.shape(found["stats"][camera]["mean"]) == (3, 1, 1) for camera in view.cameras)


def test_idle_frames_in_real_recordings():
    """The CR5 rests for most of each episode, under encoder jitter; the GR1 never stops."""
    resting, busy = (rb.open_dataset(REAL_DATA / name) for name in ("v21_cr5_av1", "v20_gr00t_gr1_sim"))
    idle = rb.idle_frames(resting[0], "all")
    assert idle.sum() > 40 and not idle[23:42].any()
    assert not any(rb.idle_frames(episode, "all").any() for episode in busy)


def test_lerobot_cannot_read_two_of_the_real_datasets_as_they_are(tmp_path):
    roots = [shutil.copytree(REAL_DATA / name, tmp_path / name) for name in REAL_SETS[:3]]
    assert ["error" in found for found in lerobot_reads("v2.1", roots, most=3)] == [True, True, False]


def test_depth_matrices_and_scores_recorded_by_lerobot(tmp_path):
    script, source = REPO / "tests/oracle/record.py", tmp_path / "in"
    run_oracle("v3.0", script, "record", source)
    dataset = rb.open_dataset(source)
    view = rb.concat([dataset.select([1]).drop_frames(lambda episode: episode["frame_index"] < 3), dataset[:1]])
    result = rb.write_dataset(view, tmp_path / "out")
    before, after = lerobot_reads("v3.0", [source, result])
    assert_lerobot_sees(after, view)
    assert not dataset.notes and read_meta(result)["features"] == read_meta(source)["features"]
    for camera in ("observation.images.depth", "observation.images.range"):
        theirs = np.stack([after["items"][row][camera] for row in range(17)])
        assert np.array_equal(theirs, [before["items"][row][camera] for row in [*range(13, 20), *range(10)]])
        assert np.allclose(theirs[:7, 0], view[0].frames(camera)[..., 0], atol=1)
        assert np.allclose(after["stats"][camera]["mean"], theirs.mean(), rtol=0.05)
    assert run_oracle("v3.0", script, "scores", result.path).strip() == "[(2, 15), (8, 1), (12, 5)]"
    older = rb.write_dataset(view, tmp_path / "old", "v2.1", reencode=True)  # lerobot records depth with open GOPs
    assert_lerobot_sees(lerobot_reads("v2.1", [older], "pyav")[0], view)


def test_language_columns_follow_their_frames(tmp_path):
    root = dataset_in("v3.0", tmp_path / "in", lengths=[10], fps=10, columns=[{POSE: np.r_[1:4, 0, 0, 0, 5:9] * 1.0}])
    message = {"role": "assistant", "style": "subtask", "camera": None, "tool_calls": None}
    plan = [
        message | {"content": text, "timestamp": time} for text, time in [("reach", 0.0), ("wait", 0.3), ("grasp", 0.7)]
    ]
    plan[1:2] = [plan[1], plan[1] | {"content": "hover", "timestamp": 0.5}]
    event = message | {"style": "interjection", "content": "stop", "tool_calls": ['{"name": "say"}']}
    with editing(root / "data/chunk-000/file-000.parquet") as columns, editing(root / "meta/info.json") as info:
        columns["language_persistent"] = pa.array([plan] * 10)
        columns["language_events"] = pa.array([[event] * (row in (4, 8)) for row in range(10)])
        for name in ("language_persistent", "language_events"):
            info["features"][name] = {"dtype": "language", "shape": [1], "names": None}
    result = rb.clean(root)
    [found] = lerobot_reads("v3.0", [result])
    said = [(one["content"], round(one["timestamp"], 3)) for one in found["items"][6]["language_persistent"]]
    assert said == [("reach", 0), ("hover", 0.3), ("grasp", 0.4)] and "Language messages" in result.notes[0]
    assert [row for row in range(7) if found["items"][row]["language_events"]] == [5]
    older = rb.clean(root, tmp_path / "older", format="v2.1")
    assert "error" not in lerobot_reads("v2.1", [older])[0] and "cannot load in v2.1" in older.notes[0]
    assert "language_events" in pq.read_schema(root / "data/chunk-000/file-000.parquet").names


@pytest.mark.parametrize("version", VERSIONS)
def test_chains_of_edits_on_real_data(tmp_path, version):
    views = {}
    for name, stride, pixels in [("v21_g1_av1_subset", 4, {"codec": "h264"}), ("v30_image_dtype", 2, {})]:
        view = rb.open_dataset(REAL_DATA / name)[:2].drop_frames(lambda episode: episode["frame_index"] % 100 == 4)
        view = view.split_at_gaps().resample(stride, "mean").relabel({0: "wave"})
        views[rb.write_dataset(view, tmp_path / name, version, **pixels).path] = view
    for found, view in zip(lerobot_reads(version, views, most=40), views.values(), strict=True):
        assert_lerobot_sees(found, view)
