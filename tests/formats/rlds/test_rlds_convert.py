import json
import os

import numpy as np
import pytest
import tensorflow_datasets as tfds
from support.colour_bars import assert_shows_bars, colour_bars
from support.helpers import (
    CODECS,
    REAL_DATA,
    VERSIONS,
    assert_holds,
    contents,
    editing,
    numbers_of,
    read_lines,
    read_meta,
)
from support.jobs import last_line, run_job
from support.oracles import assert_lerobot_sees, lerobot_reads
from support.rlds_data import (
    BRIDGE,
    SCHEMAS,
    F,
    numbered_droid,
    numbered_rlds,
    random_rlds,
    schema_features,
    tfds_episodes,
)
from support.rlds_features import PLAIN, RARE, as_bytes, assert_equals_tfds, features_of, tensor

import robonb as rb
from robonb.demo.numbered import numbered_dataset, read_numbers
from robonb.demo.recorder import PlannedEpisode
from robonb.demo.teleop import record_teleop, teleop_columns
from robonb.formats.lerobot.write.videos import EncodeTask
from robonb.formats.rlds.write.shard import ShardTask


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("encoding", ["jpeg", "png"])
def test_rlds_becomes_a_sound_lerobot_dataset(tmp_path, version, encoding):
    root = numbered_rlds(tmp_path, [5, 3, 4], encoding=encoding)
    before, result = contents(root), rb.convert(root.parent, format=version, fps=10)
    assert result.output_path == tmp_path / "robot_converted" and contents(root) == before
    assert_holds(result, numbers_of([5, 3, 4]), ["pick 0", "pick 1", "pick 0"])
    written = rb.open_dataset(result)
    assert written.cameras == ["observation.images.image"] and written.fps == 10
    assert written.episodes["episode_metadata.file_path"].tolist() == ["take_0", "take_1", "take_2"]
    assert not [finding for finding in rb.check(result, deep=True).findings if finding.severity != "info"]


def test_the_rate_is_never_guessed(tmp_path):
    with pytest.raises(rb.ParameterError, match="fps="):
        rb.convert(numbered_rlds(tmp_path), tmp_path / "out", "v3.0")
    assert rb.open_dataset(rb.convert(numbered_rlds(tmp_path, name="viola"), tmp_path / "out", "v3.0")).fps == 20


@pytest.mark.parametrize(("codec", "size"), [(None, (64, 96)), (None, (65, 97)), ("av1", (65, 97)), ("hevc", (64, 96))])
@pytest.mark.parametrize("encoding", ["jpeg", "png"])
def test_colours_levels_and_size_survive(tmp_path, encoding, codec, size):
    source = rb.open_dataset(colour_bars(tmp_path, encoding=encoding, size=size), fps=10)
    picture = rb.open_dataset(rb.write_dataset(source, tmp_path / "out", "v3.0", codec=codec))[0].frames("image")[1]
    assert picture.shape[:2] == size
    assert_shows_bars(picture, 4)


@pytest.mark.parametrize(
    ("name", "encoding", "swapped"),
    [
        ("utaustin_mutex", "png", True),
        ("utaustin_mutex", "jpeg", False),
        ("fmb", "jpeg", True),
        ("viola", "png", False),
    ],
)
def test_bgr_is_swapped_once_and_everywhere(tmp_path, name, encoding, swapped):
    root = colour_bars(tmp_path, name, encoding, swapped=swapped)
    assert_shows_bars(rb.open_dataset(root)[0].frames("image")[0])
    assert_shows_bars(rb.open_dataset(root, bgr=not swapped)[0].frames("image")[0][..., ::-1])
    assert_shows_bars(rb.open_dataset(rb.convert(root, tmp_path / "out", "v2.1"))[0].frames("image")[0], 4)
    copy = rb.convert(root, tmp_path / "copy" / name / "1.0.0").output_path
    assert_shows_bars(rb.open_dataset(copy)[0].frames("image")[0])
    assert_shows_bars(next(tfds_episodes(copy))[1][0]["observation.image"])


def test_droid_gets_openpis_state_and_action_also_in_a_view(tmp_path):
    source = rb.open_dataset(numbered_droid(tmp_path, [9, 6], texts=[["", "second", ""], ["", "", ""]]))
    view = source.drop_frames(lambda episode: episode["frame_index"] == 0).resample(2, actions="last")
    result = rb.write_dataset(view, tmp_path / "out", "v2.1")
    episode, stored = rb.open_dataset(result)[0], source[0]
    for name, group, rows in (
        ("observation.state", "observation", [1, 3, 5, 7]),
        ("action", "action_dict", [2, 4, 6, 8]),
    ):
        joined = np.hstack([stored[f"{group}.joint_position"], stored[f"{group}.gripper_position"]])
        np.testing.assert_array_equal(episode[name], joined[rows].astype(np.float32), strict=True)
    assert np.array_equal(episode["action.original"], stored["action"][2::2]) and episode.fps == 7.5
    assert read_numbers(episode.frames("wrist_image_left")[:, :64, :96]) == [5, 11, 17, 23] and episode.task == "second"
    assert [np.flatnonzero(episode[flag]).tolist() for flag in ("is_first", "is_last", "is_terminal")] == [
        [0],
        [3],
        [3],
    ]
    assert any("empty task" in note for note in result.notes) and rb.check(result).ok


def test_a_mapping_is_suggested_and_then_followed(tmp_path):
    steps = {
        "action": {"gripper": tensor(np.float32), "move": tensor(np.float32, 3)},
        "observation": {"pose": tensor(np.float32, 2)},
    }
    root = random_rlds(tmp_path, features_of(steps))
    notes = "\n".join(rb.convert(root, tmp_path / "plain", "v3.0", fps=5).notes)
    assert "action_keys='action.move,action.gripper'" in notes and "state_keys='observation.pose'" in notes
    mapped = rb.convert(
        root, tmp_path / "out", "v3.0", fps=5, action_keys="action.move,action.gripper", state_keys="observation.pose"
    )
    episode, stored = rb.open_dataset(mapped)[0], rb.open_dataset(root)[0]
    assert np.array_equal(episode["action"], np.column_stack([stored["action.move"], stored["action.gripper"]]))
    assert np.array_equal(episode["observation.state"], stored["observation.pose"]) and "no action" not in str(mapped)
    with pytest.raises(rb.ParameterError, match=r"Did you mean 'action\.move'"):
        rb.convert(root, tmp_path / "typo", "v3.0", fps=5, action_keys="action.mvoe")


def assert_keeps_every_feature(written, source):
    for episode, stored in zip(written, source, strict=True):
        for name in set(stored.columns) - {"task_index"}:
            found, values = episode[name], stored[name]
            if found.dtype == object and stored.features[name] != episode.features[name]:
                assert list(map(json.loads, found)) == values.tolist()
            else:
                np.testing.assert_array_equal(found.reshape(values.shape), values, name, strict=True)
        for camera in stored.cameras:
            frames, pictures = (
                episode.frames(camera.replace("observation.", "observation.images.")),
                stored.frames(camera),
            )
            assert frames.shape == pictures.shape
            tolerance = 25 if pictures.shape[3] == 3 else 1.5 * (pictures.dtype == np.uint8)  # blocks of random colours
            assert np.abs(frames.astype(float) - pictures).mean() <= tolerance, camera


@pytest.mark.parametrize("version", VERSIONS)
def test_every_kind_of_feature_is_kept(tmp_path, version):
    source = rb.open_dataset(
        random_rlds(tmp_path, features_of(PLAIN | RARE | {"map": tensor(np.float32, 70, 70)})), fps=10
    )
    written = rb.open_dataset(result := rb.write_dataset(source, tmp_path / "out", version))
    assert_keeps_every_feature(written, source)
    assert written[1].recording.metadata == source[1].recording.metadata and rb.check(result, deep=True).ok


def test_rlds_to_rlds_keeps_values_schema_and_image_files(tmp_path):
    root = random_rlds(tmp_path, features_of(PLAIN | RARE), {"train": [3, 1], "val": [2]})
    copy = rb.convert(root, split="all").output_path
    assert (
        copy == tmp_path / "robot_converted/1.0.0" and "a/b" in tfds.builder_from_directory(copy).info.features["steps"]
    )
    for split in ("train", "val"):
        assert_equals_tfds(copy, split)
        for (metadata, steps), (stored_metadata, stored) in zip(
            tfds_episodes(copy, split), tfds_episodes(root, split), strict=True
        ):
            np.testing.assert_equal(metadata, stored_metadata)
            assert all(
                as_bytes(step[name]) == as_bytes(old[name])
                for step, old in zip(steps, stored, strict=True)
                for name in old
            )


@pytest.mark.parametrize("codec", ["h264", "av1-gop-2"])
def test_lerobot_becomes_rlds_with_flags_at_the_new_ends(tmp_path, codec):
    columns = [{"clock": 1.7e9 + np.arange(n) / 30, "next.done": np.arange(n) == n - 1} for n in (12, 9)]
    source = rb.open_dataset(numbered_dataset(tmp_path / "in", [12, 9], columns=columns, **CODECS[codec]))
    view = (
        source.drop_frames(lambda episode: np.isin(episode["frame_index"], [0, 5, 6]))
        .split_at_gaps()
        .relabel({"pick": "lift"})
    )
    result = rb.write_dataset(view, tmp_path / "data/my_robot/1.0.0", "rlds")
    episodes = [steps for _, steps in tfds_episodes(result.path)]
    numbers = [[1, 2, 3, 4], [7, 8, 9, 10, 11], [1001, 1002, 1003, 1004], [1007, 1008]]
    assert [[step["action"][0] for step in steps] for steps in episodes] == numbers
    assert [read_numbers(np.stack([step["observation.top"] for step in steps])) for steps in episodes] == numbers
    for steps, is_final, task in zip(episodes, [False, True] * 2, [b"lift"] * 2 + [b"place"] * 2, strict=True):
        flags = [[at for at, step in enumerate(steps) if step[name]] for name in ("is_first", "is_last", "is_terminal")]
        assert (
            flags == [[0], [len(steps) - 1], [len(steps) - 1] * is_final] and steps[1]["language_instruction"] == task
        )
    assert episodes[0][0]["clock"] == 1.7e9 + 1 / 30
    assert read_lines(result.path / "provenance.jsonl")[1]["frames"] == [[7, 12]] and not rb.check(result).findings
    back = rb.convert(result, tmp_path / "back", "v2.1")
    assert_holds(back, numbers, ["lift", "lift", "place", "place"])
    assert read_meta(back.output_path)["fps"] == 30 and len(rb.open_dataset(back)[0].recording.history()) == 2


def test_the_way_back_restores_what_rlds_has_no_place_for(tmp_path):
    source = rb.open_dataset(record_teleop(tmp_path / "in", [PlannedEpisode("wave", teleop_columns(4, 0, []), {})]))
    back = rb.open_dataset(
        rb.convert(rb.convert(rb.write_dataset(source, tmp_path / "a", "rlds"), tmp_path / "b"), tmp_path / "c", "v2.1")
    )
    assert back.info["robot_type"] == source.info["robot_type"] and back.modality["state"] == source.modality["state"]
    assert back.features["observation.state"]["names"] == source.features["observation.state"]["names"]
    rb.convert(
        rb.convert(numbered_droid(tmp_path, [3]), tmp_path / "lerobot", "v3.0"), tmp_path / "back/droid/1.0.1", "rlds"
    )
    batches = [next(iter(rb.DroidLoader(folder, 3, shuffle=False))) for folder in (tmp_path, tmp_path / "back")]
    np.testing.assert_array_equal(batches[0]["actions"], batches[1]["actions"])


def test_rlds_keeps_its_credits_and_merges_and_cleans(tmp_path):
    steps = F.Dataset({"action": tensor(np.float32, 2)})
    roots = [random_rlds(tmp_path / key, F.FeaturesDict({"steps": steps, key: F.Text()})) for key in "ab"]
    (roots[0] / "metadata.json").write_text('{"calibration": [1, 2]}')
    with editing(roots[0] / "dataset_info.json") as info:
        info["citation"] = "@misc{robot}"
    merged = tfds.builder_from_directory(rb.convert(roots, tmp_path / "merged").output_path).info
    assert (merged.citation, merged.metadata["calibration"], merged.splits["train"].num_examples) == (
        "@misc{robot}",
        [1, 2],
        6,
    )
    for version in ("v3.0", "rlds"):
        assert "Wrote 3 episodes" in rb.clean(roots[0], tmp_path / version, format=version, fps=5).summary()


def test_a_validation_split_is_a_split_of_rlds(tmp_path):
    result = rb.convert(
        numbered_dataset(tmp_path / "in", [4] * 5), tmp_path / "data/robot/1.0.0", "RLDS", val_fraction=0.4, height=32
    )
    builder = tfds.builder("robot", data_dir=tmp_path / "data")  # as Octo finds it
    assert {name: split.num_examples for name, split in builder.info.splits.items()} == {"train": 3, "val": 2}
    assert next(tfds_episodes(result.output_path, "val"))[1][0]["observation.top"].shape == (32, 48, 3)


def test_rlds_outputs_are_protected_like_any(tmp_path):
    root, source = numbered_rlds(tmp_path), numbered_dataset(tmp_path / "in")
    for arguments, message in [((root, root.parent), "holds"), ((source, root, "rlds"), "never replaced")]:
        with pytest.raises(rb.OutputError, match=message):
            rb.convert(*arguments, overwrite=True)
    for path, options in [(root, {}), (root, {"format": "v2.1", "fps": 5}), (source, {"format": "rlds"})]:
        with pytest.raises(rb.ParameterError, match="in place"):
            rb.convert(path, in_place=True, **options)
    rb.convert(source, tmp_path / "out", "rlds")
    with pytest.raises(rb.OutputError, match="overwrite"):
        rb.convert(root, tmp_path / "out")
    assert rb.open_dataset(rb.convert(root, tmp_path / "out", episodes=1, overwrite=True)).total_frames == 3
    assert not list(tmp_path.glob("out.removed*"))


@pytest.mark.parametrize("version", ["v3.0", "rlds"])
def test_damaged_and_empty_episodes(tmp_path, version):
    root = numbered_rlds(tmp_path, [3, 4, 0, 5, 2, 6])
    shard = root / "robot-train.tfrecord-00002"
    os.truncate(shard, shard.stat().st_size - 10)
    with pytest.raises(rb.DamagedError, match=r"episode 5.*skip_broken"):
        rb.convert(root, tmp_path / "out", version, fps=5)
    result = rb.convert(root, tmp_path / "out", version, fps=5, skip_broken=True)
    assert [episode["action"][0, 0] for episode in rb.open_dataset(result)] == [0, 1000, 3000, 4000]
    assert sum("Skipped" in note for note in result.notes) == 2
    assert rb.check(eval(rb.check(root).fix)).ok


@pytest.mark.parametrize("version", ["v3.0", "rlds"])
def test_a_stopped_conversion_goes_on(tmp_path, monkeypatch, version):
    task, root, runs = EncodeTask if version != "rlds" else ShardTask, numbered_rlds(tmp_path, [3] * 6), []
    monkeypatch.setattr("robonb.formats.rlds.write.writer.SHARD_BYTES", 1000)
    run = task.run

    def run_or_stop(self, path):
        runs.append(self)
        if len(runs) == 4:
            raise KeyboardInterrupt
        return run(self, path)

    monkeypatch.setattr(task, "run", run_or_stop)
    with pytest.raises(KeyboardInterrupt):
        rb.convert(root, tmp_path / "out", version, fps=5, num_workers=1)
    assert not (tmp_path / "out").exists()
    written = rb.open_dataset(rb.convert(root, tmp_path / "out", version, fps=5))
    assert len(runs) == 7 and [read_numbers(episode.frames("image")) for episode in written] == numbers_of([3] * 6)


def test_the_convert_job_on_rlds(tmp_path):
    numbered_rlds(tmp_path)
    code, shown, _ = run_job("convert", tmp_path, "-p", "dataset_path", "robot", "-p", "format", "3.0")
    assert code == 1 and "fps=" in last_line(shown)
    code, shown, _ = run_job(
        "convert", tmp_path, "-p", "dataset_path", "robot", "-p", "format", "3.0", "-p", "fps", "10"
    )
    assert code == 0 and "Wrote 3 episodes (12 frames) as LeRobot v3.0" in shown


@pytest.mark.full
@pytest.mark.parametrize("version", VERSIONS)
def test_bridge_goes_to_lerobot_and_back(tmp_path, version):
    source, result = rb.open_dataset(BRIDGE), rb.convert(BRIDGE, tmp_path / "lerobot", version)
    written = rb.open_dataset(result)
    others = [numbered_droid(tmp_path, [4, 3]), random_rlds(tmp_path, features_of(PLAIN | RARE))]
    others = [rb.convert(root, tmp_path / f"other{at}", version, fps=15) for at, root in enumerate(others)]
    for found, path in zip(lerobot_reads(version, [result, *others]), [result, *others], strict=True):
        assert_lerobot_sees(found, rb.open_dataset(path))
    assert_keeps_every_feature(written, source)
    back = rb.convert(result, tmp_path / "back", "rlds").output_path
    for (metadata, steps), (stored_metadata, stored), episode in zip(
        tfds_episodes(back), tfds_episodes(BRIDGE / "1.0.0"), source, strict=True
    ):
        assert (
            as_bytes([*metadata.values()]) == as_bytes([stored_metadata[key] for key in metadata])
            and len(metadata) == 7
        )
        for name in set(stored[0]) - {"is_last", "is_terminal"}:
            ours, theirs = (np.array([step[name] for step in side]) for side in (steps, stored))
            if name in episode.cameras:
                difference = ours.astype(float) - theirs
                assert np.abs(difference.mean(axis=(0, 1, 2))).max() < 2 and np.abs(difference).mean() < 6
            else:
                np.testing.assert_array_equal(ours, theirs, name)


@pytest.mark.full
@pytest.mark.parametrize("name", ["v21_g1_av1_subset", "v20_gr00t_gr1_sim", "v30_image_dtype"])
def test_real_lerobot_datasets_load_in_tfds(tmp_path, name):
    source = rb.open_dataset(REAL_DATA / name)[:2]
    for (_, steps), episode in zip(
        tfds_episodes(rb.write_dataset(source, tmp_path / "out", "rlds").path), source, strict=True
    ):
        np.testing.assert_allclose([step["action"] for step in steps], episode["action"], rtol=1e-6)
        camera = episode.cameras[0]
        difference = steps[-1][camera.replace(".images.", ".")].astype(float) - episode.frames(camera, [-1])[0]
        assert np.abs(difference).mean() < 2.5 and steps[0]["language_instruction"] == episode.task.encode()


@pytest.mark.full
@pytest.mark.parametrize("part", range(4))
def test_every_real_schema_converts(tmp_path, part):
    for at, path in enumerate(sorted(SCHEMAS.rglob("features.json"))[part::4]):
        if "steps" in (features := schema_features(path.parent)):
            root = random_rlds(tmp_path / str(at), features, [2, 1])
            result = rb.convert(root, tmp_path / f"{at}/lerobot", VERSIONS[at % 2], fps=10)
            assert rb.check(result).ok, path
            assert rb.open_dataset(rb.convert(root, tmp_path / f"{at}/rlds")).total_frames == 3
            assert rb.open_dataset(rb.convert(result, tmp_path / f"{at}/back", "rlds")).total_frames == 3
