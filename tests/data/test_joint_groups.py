import pytest
from support.helpers import read_meta

import robonb as rb
from robonb.demo.numbered import CAMERA, numbered_dataset

EDITS = """
- name_joints: {column: action, names: [elbow, gripper]}
- with_info:
    modality:
      state: {all: {start: 0, end: 2}}
      action: {arm: [elbow], hand: {joints: [gripper], absolute: true}}
      video: {front: {original_key: observation.images.top}}
      annotation: {human.task_description: {original_key: task_index}}
"""


def test_an_edits_file_sets_groups_by_range_and_by_name(tmp_path):
    (tmp_path / "edits.yaml").write_text(EDITS)
    output = rb.convert(numbered_dataset(tmp_path / "in", [4]), edits=tmp_path / "edits.yaml").output_path
    modality = read_meta(output, "modality")
    assert modality["state"] == {"all": {"start": 0, "end": 2}}
    assert modality["action"] == {"arm": {"start": 0, "end": 1}, "hand": {"start": 1, "end": 2, "absolute": True}}
    assert not rb.check(output).findings


def test_groups_that_do_not_fit_the_data_are_refused(tmp_path):
    dataset = rb.open_dataset(numbered_dataset(tmp_path / "in", [4])).name_joints("action", ["elbow", "gripper"])
    for modality, message in [
        ({"action": {"arm": {"start": 0, "end": 3}}}, "from 0 to 2"),
        ({"action": {"arm": {"start": False, "end": True}}}, "from 0 to 2"),
        ({"action": {"arm": ["gripper", "elbow"]}}, "side by side"),
        ({"action": {"arm": ["wrist"]}}, "wrist"),
        ({"action": {"arm": [0, 1]}}, "names of joints"),
        ({"action": {"arm": {"joints": ["elbow"], "end": 2}}}, "either joints"),
        ({"state": {"arm": {"start": 0, "end": 2, "original_key": CAMERA}}}, "numeric column"),
        ({"video": {"top": {"original_key": "action"}}}, "camera"),
        ({"annotation": {"task": {"original_key": CAMERA}}}, "column"),
        ({"actions": {"arm": {"start": 0, "end": 2}}}, "section"),
    ]:
        with pytest.raises(rb.ParameterError, match=message):
            dataset.with_info(modality=modality)
    assert dataset.with_info(modality={"touch": {"pad": {}}}).modality == {"touch": {"pad": {}}}
