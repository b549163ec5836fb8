"""What a dataset says about itself is true after a rewrite, or is left out and named."""

import json

import numpy as np
import pytest
from support.helpers import VERSIONS, add_column, editing, encoded, read_lines, read_meta, table_path
from support.oracles import run_oracle

import robonb as rb
from robonb.demo.numbered import numbered_dataset

ABOUT_EPISODES = {
    "meta/bad_episodes.txt": "2\n",
    "meta/exclude.json": "[2]",
    "meta/val.yaml": "# held out\n- 2\n",
    "meta/held_out.txt": "\ufeff1\r\n2\r\n",
    "meta/quality.json": '{"bad_episodes": [2]}',
    "meta/split.json": '{"train": [0, 1], "val": [2]}',
    "notes.md": "Episode 2 drops the cube.",
}
ABOUT_OTHER_THINGS = {
    "calibration.json": '{"matrix": [[600, 0, 320], [0, 600, 240], [0, 0, 1]]}',
    "intrinsics.txt": "600.5 0 320\n0 600.5 240\n",
    "motors.json": '{"ids": [1, 2, 3]}',
    "recorder.yaml": "num_episodes: 50\nepisode_time_s: 60\n",
    "LICENSE": "MIT, 2026",
}


def test_files_that_list_episodes_stay_only_while_the_numbers_do(tmp_path):
    root = numbered_dataset(tmp_path / "in")
    for name, text in (ABOUT_EPISODES | ABOUT_OTHER_THINGS).items():
        (root / name).write_text(text)
    copy = rb.write_dataset(root, tmp_path / "copy", "v3.0").path
    assert all((copy / name).exists() for name in ABOUT_EPISODES | ABOUT_OTHER_THINGS)
    result = rb.write_dataset(rb.open_dataset(root)[1:], tmp_path / "out")
    assert {name for name in ABOUT_EPISODES | ABOUT_OTHER_THINGS if (result.path / name).exists()} == {
        *ABOUT_OTHER_THINGS
    }
    assert {note.place for note in result.remarks} == {f"in/{name}" for name in ABOUT_EPISODES}


def test_lists_of_episodes_in_info_are_renumbered_over_all_inputs(tmp_path):
    shared = {"max_episode_steps": 400, "setup": {"table": "oak", "episode_seeds": [5, 6, 7]}}
    first = numbered_dataset(tmp_path / "a", info={"failed_episode_indices": [2], **shared})
    second = numbered_dataset(tmp_path / "b", first=5000, info={"failed_episode_indices": [0]})
    result = rb.write_dataset(rb.concat([rb.open_dataset(first)[1:], second]), tmp_path / "out")
    info = read_meta(result)
    assert (info["failed_episode_indices"], info["max_episode_steps"], info["setup"]) == ([1, 2], 400, {"table": "oak"})
    assert "setup.episode_seeds" in str(result)


@pytest.mark.extras
def test_a_list_of_episodes_holds_through_rlds(tmp_path):
    root = numbered_dataset(tmp_path / "in", info={"failed_episodes": [2], "discarded_episode_indices": [0]})
    back = rb.write_dataset(rb.write_dataset(root, tmp_path / "rlds/1.0.0", "rlds"), tmp_path / "back", "v2.1")
    assert (read_meta(back)["failed_episodes"], read_meta(back)["discarded_episode_indices"]) == ([1], [])


def test_a_mask_path_goes_with_its_masks(tmp_path):
    root = numbered_dataset(tmp_path / "in", [4], info={"mask_path": "masks/episode_{episode_index:06d}_masks.npz"})
    (root / "meta/modality.json").write_text('{"mask": {"arm": {}}}')
    assert "mask_path" not in read_meta(rb.write_dataset(root, tmp_path / "none"))
    (root / "masks").mkdir()
    (root / "masks/episode_000000_masks.npz").write_text("a mask for each frame")
    copy = rb.write_dataset(root, tmp_path / "copy").path
    assert "mask_path" in read_meta(copy) and (copy / "masks/episode_000000_masks.npz").exists()
    cut = rb.write_dataset(rb.open_dataset(root)[0][1:], in_place=True)
    assert "mask_path" not in read_meta(cut) and read_meta(cut, "modality") == {} and "mask_path" in str(cut)
    assert "mask_path" in read_meta(cut.removed_path) and (cut.removed_path / "masks").exists()


def test_joint_names_that_do_not_fit_are_not_passed_on(tmp_path):
    root = numbered_dataset(tmp_path / "in")
    with editing(root / "meta/info.json") as info:
        info["features"]["action"]["names"] = ["shoulder", "elbow", "gripper"]
        info["features"]["observation.state"]["names"] = ["state"]
    result = rb.write_dataset(root, tmp_path / "out")
    features = read_meta(result)["features"]
    assert features["action"]["names"] is None and features["observation.state"]["names"] == ["state"]
    assert "Joint names that do not fit" in str(result)


def test_a_card_keeps_its_credits_and_describes_the_new_dataset(tmp_path):
    root = numbered_dataset(tmp_path / "in")
    front = (
        "---\nlicense: mit\ndataset_info:\n  splits:\n  - name: train\n    num_examples: 48\ntags:\n- LeRobot\n---\n"
    )
    card = f"{front}Three episodes.\n```json\n{json.dumps(read_meta(root))}\n```\nCite us.\n"
    (root / "README.md").write_text(card)
    assert (rb.write_dataset(root, tmp_path / "copy").path / "README.md").read_text() == card
    once = rb.write_dataset(rb.open_dataset(root)[1:], tmp_path / "once")
    twice = rb.write_dataset(rb.open_dataset(once)[1:], tmp_path / "twice", "v3.0")
    text = (twice.path / "README.md").read_text()
    assert text.startswith("---\nlicense: mit\ntags:\n- LeRobot\n---\n") and text.endswith("Cite us.\n")
    assert text.count("It now has") == 1 and "It now has 1 episode and 16 frames" in text
    assert json.loads(text.split("```")[1].removeprefix("json")) == read_meta(twice)
    assert (root / "README.md").read_text() == card


def test_digits_that_a_rewrite_rounds_away_are_named_and_set_aside(tmp_path):
    root = numbered_dataset(tmp_path / "in", [4] * 3, columns=[{"clock": np.zeros(4, np.float32)}] * 3)
    with editing(table_path(root, 1)) as columns:
        columns["clock"] = 1.7e9 + np.arange(4) / 30
    stored = table_path(root, 1).read_bytes()
    result = rb.write_dataset(root, in_place=True)
    assert "clock is rounded to float32" in str(result) and table_path(result.removed_path, 1).read_bytes() == stored


def test_a_new_modality_does_not_lose_one_that_could_not_be_read(tmp_path):
    root = numbered_dataset(tmp_path / "in")
    (root / "meta/modality.json").write_text('{"state": ')
    modality = {"state": {"arm": {"start": 0, "end": 2}}}
    rb.write_dataset(rb.open_dataset(root).with_info(modality=modality), in_place=True)
    assert read_meta(root, "modality") == modality and (root / "meta/modality.json.unread").read_text() == '{"state": '


def with_a_dead_sensor(root):
    forces = [np.c_[np.full(4, np.nan), np.ones(4)], np.c_[np.arange(14, 18), np.ones(4)]]
    return numbered_dataset(root, [4, 4], columns=[{"observation.force": force.astype(np.float32)} for force in forces])


@pytest.mark.parametrize("version", VERSIONS)
def test_an_episode_of_nan_does_not_spoil_the_statistics(tmp_path, version):
    output = rb.write_dataset(with_a_dead_sensor(tmp_path / "in"), tmp_path / "out", version).path
    assert read_meta(output, "stats")["observation.force"]["mean"] == [15.5, 1]
    assert np.isnan(rb.open_dataset(output)[0]["observation.force"][:, 0]).all()
    if version == "v2.1":
        lines = read_lines(output / "meta/episodes_stats.jsonl")
        assert [line["stats"]["observation.force"]["mean"] for line in lines] == [[15.5, 1], [15.5, 1]]


@pytest.mark.full
def test_lerobot_pools_the_statistics_of_a_dead_sensor_and_of_depth(tmp_path):
    root = with_a_dead_sensor(tmp_path / "in")
    depth = {"dtype": "image", "shape": [8, 8, 1], "names": ["height", "width", "channels"]}
    pictures = lambda numbers: encoded([np.full((8, 8), 1000, np.uint16) for _ in numbers], "PNG")  # noqa: E731
    add_column(root, "observation.images.depth", depth, pictures)
    output = rb.write_dataset(root, tmp_path / "out").path
    code = (
        "from lerobot.datasets.lerobot_dataset import LeRobotDatasetMetadata as Metadata;"
        f"stats = Metadata('local/test', root={str(output)!r}).stats;"
        "print(stats['observation.force']['mean'][0], stats['observation.images.depth']['mean'].ravel()[0])"
    )
    assert run_oracle("v2.1", "-c", code).split()[-2:] == ["15.5", "1000.0"]
