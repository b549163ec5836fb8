"""Views that relabel, resample, trim and split, and the convert job."""

import numpy as np
import pytest
from support.helpers import (
    CAMERA,
    CODECS,
    VERSIONS,
    add_column,
    assert_holds,
    contents,
    dataset_in,
    editing,
    encoded,
    numbers_of,
    packets,
    read_lines,
    read_meta,
    stored_episodes,
    stored_rows,
    stored_tasks,
    video_path,
    with_dropouts,
    without,
)
from support.jobs import last_line, run_job

import robonb as rb
from robonb.demo.numbered import numbered_dataset, paint_number, read_numbers

WRIST = "observation.images.wrist"


@pytest.mark.parametrize("version", VERSIONS)
def test_converting_either_way_keeps_the_extras_and_the_source(tmp_path, version):
    root = dataset_in(next(other for other in VERSIONS if other != version), tmp_path / "in")
    (root / "meta/modality.json").write_text('{"video": {"top": {}}}')
    before, result = contents(root), rb.convert(root, format=version)
    assert_holds(tmp_path / "in_converted", numbers_of([12, 20, 16]), ["pick", "place", "pick"])
    assert read_meta(result)["codebase_version"] == version and read_meta(result, "modality") == {"video": {"top": {}}}
    assert contents(root) == before and not result.episodes["reencoded"].any()


@pytest.mark.parametrize(
    ("choice", "kept"),
    [
        ({"episodes": 3}, [3]),
        ({"episodes": [4, 0]}, [4, 0]),
        ({"episodes": "[1, 2]"}, [1, 2]),
        ({"episodes": " 0 - 2;4 "}, [0, 1, 2, 4]),
        ({"episodes": "0:5", "exclude_episodes": "1-3"}, [0, 4]),
        ({"exclude_episodes": 0}, [1, 2, 3, 4]),
    ],
)
def test_episodes_as_they_are_typed(tmp_path, choice, kept):
    result = rb.convert(numbered_dataset(tmp_path / "in", [2] * 5, cameras=[]), **choice)
    assert_holds(result, [numbers_of([2] * 5)[at] for at in kept])


def test_choosing_cameras(tmp_path):
    root = numbered_dataset(tmp_path / "in", cameras=[CAMERA, WRIST])
    add_column(
        root, "photo", {"dtype": "image", "shape": [64, 96, 3]}, lambda ns: encoded(list(map(paint_number, ns)), "png")
    )
    (root / "meta/modality.json").write_text(
        '{"video": {"top": {}, "hand": {"original_key": "observation.images.wrist"}}}'
    )
    video_path(root, 1).unlink()
    result = rb.convert(root, cameras="wrist")
    assert_holds(result, numbers_of([12, 20, 16]))
    assert rb.open_dataset(result).cameras == [WRIST] and "photo" not in stored_rows(result).column_names
    assert list(read_meta(result, "modality")["video"]) == ["hand"] and result.notes == []


def test_relabelling(tmp_path):
    root = numbered_dataset(tmp_path / "in", [2, 2, 2], cameras=[])
    with editing(root / "meta/episodes.jsonl") as lines:
        lines[0]["action_config"] = [{"start_frame": 0, "end_frame": 2, "action_text": "pick"}]
    dataset = rb.open_dataset(root)
    views = {
        ("place", "pick", "place"): dataset.relabel({"pick": "place", "place": "pick"}),
        ("c", "place", "c"): dataset.relabel({"pick": "b"}).relabel({"b": "c"}),
        ("x", "x", "x"): dataset.relabel("x"),
        ("pick", "place", "last"): dataset.relabel({-1: "last"}),
        ("pick 0", "place 1", "pick 2"): dataset.relabel(lambda episode: f"{episode.task} {episode.episode_index}"),
    }
    for at, (tasks, view) in enumerate(views.items()):
        assert tuple(episode.task for episode in view) == tuple(view.episodes["task"]) == tasks
        result = rb.write_dataset(view, tmp_path / str(at), VERSIONS[at % 2])
        assert_holds(result, numbers_of([2, 2, 2]), tasks)
        assert sorted(stored_tasks(result)) == sorted(set(tasks))
        assert [one["tasks"] for one in stored_episodes(result)] == [[task] for task in tasks]
        assert stored_episodes(result)[0]["action_config"][0]["action_text"] == tasks[0]


def test_resampling_keeps_the_distance_that_delta_actions_cover(tmp_path):
    random = np.random.default_rng(0)
    columns = {"delta": random.normal(size=(40, 2)), "next.reward": np.eye(40)[8], "next.success": np.arange(40) == 38}
    dataset = rb.open_dataset(numbered_dataset(tmp_path / "in", [40], columns=[columns], fps=60))
    for trial in range(12):
        gone = random.choice([0, 3, 4, 17, 18, 25, 39], 3)
        view, kept = dataset.drop_frames(without(gone)), np.setdiff1d(np.arange(40), gone)
        for stride in (strides := random.integers(1, 4, 2)):
            view = view.resample(stride, {"action": "first", "delta": ["sum", "last"]})
        result = rb.write_dataset(view, tmp_path / str(trial), VERSIONS[trial % 2])
        [episode], rows = rb.open_dataset(result), view[0].rows
        assert_holds(result, [rows.tolist()])
        groups = np.split(kept, np.searchsorted(kept, rows[1:]))
        assert all(np.ptp(group) == len(group) - 1 < dataset.fps / view.fps for group in groups)
        assert np.allclose(
            episode["delta"], [[columns["delta"][group, 0].sum(), columns["delta"][group[-1], 1]] for group in groups]
        )
        assert episode["next.reward"].sum() == episode["next.success"].sum() == 1
        assert np.isclose(episode.fps, 60 / strides.prod())
        assert np.isclose(episode.camera("top").index.rate, episode.fps)
        [line] = read_lines(result.path / "meta/provenance.jsonl")
        assert [row for span in line["frames"] for row in range(*span, line.get("stride", 1))] == rows.tolist()


def test_splitting_at_gaps_moves_annotations_into_the_pieces(tmp_path):
    root, kept = with_dropouts(tmp_path / "in")
    with editing(root / "meta/episodes.jsonl") as lines:
        lines[0]["sub_tasks"] = [{"start": 5, "end": 20, "text": "lift"}]
    result = rb.clean(root, split_at_gaps=True)
    assert_holds(result, [kept[0][:10], kept[0][10:], kept[1], kept[2]], ["pick", "pick", "place", "pick"])
    spans = [(span["start"], span["end"]) for one in stored_episodes(result)[:2] for span in one["sub_tasks"]]
    assert spans == [(5, 10), (0, 3)] and result.episodes["kept"].tolist() == [33, 30, 31]


def test_a_validation_split_is_seeded_and_keeps_pieces_together(tmp_path):
    root = numbered_dataset(tmp_path / "in", [5] * 10, cameras=[])
    pieces = rb.open_dataset(root).drop_frames(without([2])).split_at_gaps()
    held_out = [frozenset(pieces.split(0.3, seed)[1].episodes["episode_index"]) for seed in (0, 0, 1, 2)]
    train, val = pieces.split(0.3)
    assert held_out[0] == held_out[1] and len(set(held_out)) > 1 and (len(train), len(val)) == (14, 6)
    assert not held_out[0] & set(train.episodes["episode_index"])
    result = rb.convert(root, val_fraction=0.3)
    assert_holds(result.output_path / "val", [numbers_of([5] * 10)[at] for at in sorted(held_out[0])])
    assert read_meta(result.output_path / "val")["splits"] == {"val": "0:3"}


def test_the_parts_of_a_split_are_replaced_together_or_not_at_all(tmp_path):
    root = numbered_dataset(tmp_path / "in", [5] * 6)
    output = rb.convert(root, val_fraction=0.3).output_path
    before = contents(output)
    with pytest.raises(rb.OutputError, match="overwrite=True"):
        rb.convert(root, val_fraction=0.3, seed=1)
    held_out = rb.open_dataset(root).split(0.3, seed=1)[1][0].episode_index
    with editing(root / f"data/chunk-000/episode_00000{held_out}.parquet") as columns:
        del columns["action"]
    with pytest.raises(rb.DamagedError):
        rb.convert(root, val_fraction=0.3, seed=1, overwrite=True)
    assert contents(output) == before
    result = rb.convert(root, val_fraction=0.3, seed=1, overwrite=True, skip_broken=True)
    assert len(result.episodes) == 5 and sorted(path.name for path in tmp_path.iterdir()) == ["in", "in_converted"]


def test_pieces_that_an_earlier_job_made_stay_on_one_side(tmp_path):
    pieces = rb.clean(with_dropouts(tmp_path / "in", [9] * 6, [(4, 5)] * 6, cameras=[])[0], split_at_gaps=True)
    for seed in range(5):
        sides = [
            {episode["action"][0, 0] // 1000 for episode in side} for side in rb.open_dataset(pieces).split(0.3, seed)
        ]
        assert not sides[0] & sides[1]


def test_relabelling_does_not_get_in_the_way_of_skipping(tmp_path):
    root = numbered_dataset(tmp_path / "in", [2, 2], cameras=[])
    (root / "data/chunk-000/episode_000001.parquet").write_bytes(b"")
    assert_holds(rb.convert(root, relabel="x", skip_broken=True), [[0, 1]], ["x"])
    assert_holds(
        rb.convert(root, tmp_path / "b", relabel='{"pick": "y"}', exclude_episodes=np.array([1])), [[0, 1]], ["y"]
    )


def test_no_action_column_is_sampled_without_a_rule(tmp_path):
    dataset = rb.open_dataset(
        numbered_dataset(tmp_path / "in", [4], cameras=[], columns=[{"action.delta": np.ones(4)}])
    )
    assert dataset.resample(2, "sum")[0]["action.delta"].tolist() == [2, 2]
    with pytest.raises(rb.ParameterError, match="how action combines"):
        dataset.resample(2, "sum", action_keys="action.delta")


def test_a_mask_from_a_sorted_table_selects_by_its_index(tmp_path):
    dataset = rb.open_dataset(numbered_dataset(tmp_path / "in", cameras=[]))
    assert list(map(len, dataset.select(dataset.episodes.sort_values("length").length > 17))) == [20]


@pytest.mark.parametrize("source", ["av1-gop-2", "h264-full-range", "h264-10-bit", "h264-444", "mpeg4"])
@pytest.mark.parametrize("codec", ["h264", "av1", "hevc"])
def test_transcoding_and_resizing_keep_frames_and_levels(tmp_path, source, codec):
    root = numbered_dataset(tmp_path / "in", [9], **CODECS[source])
    add_column(
        root, "photo", {"dtype": "image", "shape": [64, 96, 3]}, lambda ns: encoded(list(map(paint_number, ns)), "png")
    )
    result = rb.convert(root, codec=codec, height=128)
    assert_holds(result, numbers_of([9]))
    before, after = rb.open_dataset(root), rb.open_dataset(result)
    assert not after.notes and read_meta(result)["features"][CAMERA]["info"]["video.codec"] == codec
    assert after[0].camera(CAMERA).index.format.pix_fmt in ("yuv420p", "yuvj420p")
    assert_holds(rb.convert(root, tmp_path / "same size", codec=codec), numbers_of([9]))
    for camera in (CAMERA, "photo"):
        pictures = after[0].frames(camera)
        assert pictures.shape == (9, 128, 192, 3) and read_numbers(pictures) == list(range(9))
        assert np.abs(pictures[:, 1::2, 1::2].astype(int) - before[0].frames(camera)).mean() < 5
        assert abs(pictures.std() - before[0].frames(camera).std()) < 4


def test_a_clip_already_in_the_codec_is_copied(tmp_path):
    root = numbered_dataset(tmp_path / "in")
    assert packets(video_path(rb.convert(root, codec="H.264", width=96).output_path, 0)) == packets(video_path(root, 0))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"episodes": "2-5"}, "numbered 0 to 2"),
        ({"episodes": "0-999999999"}, "numbered 0 to 2"),
        ({"exclude_episodes": [False, False, True]}, "'False' is not an episode number"),
        ({"exclude_episodes": ""}, "empty string"),
        ({"relabel": "{pick: lift}"}, "looks like a dictionary"),
        ({"episodes": "first"}, "not an episode number"),
        ({"exclude_episodes": "0-2"}, "No episode is left"),
        ({"cameras": "top,side"}, "Unknown camera 'side'"),
        ({"relabel": {"pik": "lift"}}, "Did you mean 'pick'"),
        ({"relabel": ""}, "not empty"),
        ({"stride": 2}, "Say with `actions`"),
        ({"stride": 2, "actions": "add"}, "Unknown rule 'add'"),
        ({"stride": 2, "actions": "sum,sum,last"}, "2 dimensions, but 3 rules"),
        ({"val_fraction": 20}, "between 0 and 1"),
        ({"val_fraction": 0.2, "in_place": True}, "cannot work in place"),
        ({"actions": "last"}, "actions has no effect without stride"),
        ({"seed": 1}, "seed has no effect without val_fraction"),
        ({"idle_margin": 1}, "idle_margin has no effect without trim_idle"),
        ({"split_at_gaps": True}, "split_at_gaps has no effect"),
        ({"episodes": "2-1"}, "not an episode number"),
        ({"fps": 10}, "fps is for RLDS"),
        ({"codec": "vp8"}, "Unknown codec"),
        ({"height": 100_000}, "from 1 to 8192"),
    ],
)
def test_bad_edits_are_explained(tmp_path, arguments, message):
    root = numbered_dataset(tmp_path / "in")
    with pytest.raises(rb.RobonbError, match=message):
        rb.convert(root, **arguments)
    assert not (tmp_path / "in_converted").exists()


def test_convert_from_a_terminal(tmp_path):
    numbered_dataset(tmp_path / "in")
    edits = ["-p", "episodes", "1-2", "-p", "stride", "2", "-p", "actions", "first,mean", "-y", "relabel: {2: lift}"]
    code, shown, _ = run_job("convert", tmp_path, "-p", "dataset_path", "in", "-p", "format", "v3.0", *edits)
    assert code == 0 and "Wrote 2 episodes (18 frames) as LeRobot v3.0" in shown
    assert_holds(
        tmp_path / "in_converted", [numbers[::2] for numbers in numbers_of([12, 20, 16])[1:]], ["place", "lift"]
    )
    code, shown, _ = run_job("convert", tmp_path, "-p", "dataset_path", "in")
    assert code == 1 and "overwrite=True" in last_line(shown)
