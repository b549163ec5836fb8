"""What Octo and OpenVLA need: a dataset that TFDS finds by name, with one action tensor."""

import numpy as np
import pytest
import tensorflow_datasets as tfds

import robonb as rb
from robonb.demo.numbered import numbered_dataset
from robonb.demo.recorder import PlannedEpisode
from robonb.demo.teleop import record_teleop, teleop_columns


def actions_by_name(data_dir, name):
    """As dlimp reads them, with the steps left undecoded."""
    builder = tfds.builder(name, data_dir=data_dir)
    episodes = builder.as_dataset(split="train", decoders={"steps": tfds.decode.SkipDecoding()})
    return next(iter(episodes))["steps"]["action"].numpy()


@pytest.fixture
def groot(tmp_path):
    return rb.open_dataset(record_teleop(tmp_path / "G1-Wave", [PlannedEpisode("wave", teleop_columns(4, 0), {})]))


def test_a_groot_recording_gets_one_action_and_comes_back_whole(groot, tmp_path):
    result = rb.convert(groot, format="rlds")
    assert result.output_path == tmp_path / "g1_wave_converted/1.0.0"
    assert "action is joined from action.motion_token" in result.summary()
    parts = [groot[0][entry["original_key"]].reshape(4, -1) for entry in groot.modality["action"].values()]
    np.testing.assert_array_equal(actions_by_name(tmp_path, "g1_wave_converted"), np.hstack(parts).astype(np.float32))
    again = rb.convert(result, tmp_path / "again/1.0.0")
    back = rb.open_dataset(rb.convert(again, tmp_path / "back", "v2.1"))
    assert back.modality["action"] == groot.modality["action"] and "joined_action" not in back.info
    assert back.features.keys() - groot.features.keys() == {
        "is_first",
        "is_last",
        "is_terminal",
        "language_instruction",
    }
    for name in groot[0].columns:
        expected = groot[0][name].astype(np.float32) if name == "observation.state" else groot[0][name]
        np.testing.assert_array_equal(back[0][name].ravel(), expected.ravel(), name)


def test_an_action_that_was_chosen_or_edited_stays_on_the_way_back(groot, tmp_path):
    chosen = rb.convert(groot, tmp_path / "chosen/1.0.0", "rlds", action_keys="action.wbc")
    back = rb.open_dataset(rb.convert(chosen, tmp_path / "a", "v2.1"))[0]
    np.testing.assert_array_equal(back["action"], back["action.wbc"].astype(np.float32))
    scaled = rb.open_dataset(rb.convert(groot, format="rlds")).scale("action", 2)
    back = rb.open_dataset(rb.convert(rb.convert(scaled, tmp_path / "scaled"), tmp_path / "b", "v2.1"))[0]
    np.testing.assert_array_equal(back["action"], scaled[0]["action"])
    np.testing.assert_array_equal(back["action.wbc"], groot[0]["action.wbc"])


def test_an_edit_of_a_part_reaches_the_joined_action(groot, tmp_path):
    stored = rb.open_dataset(rb.convert(groot, format="rlds"))
    edited = stored.scale("action_motion_token", 2)
    rb.write_dataset(edited, tmp_path / "twice/1.0.0", "rlds")
    expected, width = stored[0]["action"], stored[0]["action_motion_token"].shape[1]
    expected[:, :width] *= 2
    assert expected[:, :width].any()
    np.testing.assert_array_equal(actions_by_name(tmp_path, "twice"), expected)
    assert "action" not in rb.open_dataset(rb.write_dataset(edited, tmp_path / "back", "v2.1")).features


@pytest.mark.parametrize("name", ["actions", "action.arm"])
def test_actions_under_another_name_become_action(tmp_path, name):
    view = rb.open_dataset(numbered_dataset(tmp_path / "in", [3], cameras=[])).rename({"action": name})
    rb.write_dataset(view, tmp_path / "my__set/1.0.0", "rlds")
    np.testing.assert_array_equal(actions_by_name(tmp_path, "my__set"), view[0][name])


@pytest.mark.parametrize("output", ["My-Set/1.0.0", "MySet/1.0.0", "2024/1.0.0", "my.set"])
def test_a_name_that_tfds_refuses_is_refused_before_any_row_is_read(tmp_path, output):
    root = numbered_dataset(tmp_path / "in", [3], cameras=[])
    next(root.rglob("*.parquet")).write_text("damaged")
    with pytest.raises(rb.ParameterError, match=r"TFDS cannot load .* Write to .*/(my_?set|robot_2024)/1\.0\.0"):
        rb.convert(root, tmp_path / output, "rlds", trim_idle="both")
    assert [path.name for path in tmp_path.iterdir()] == ["in"]
