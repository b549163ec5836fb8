"""Merging recordings that differ, and comparing two datasets."""

import json
import pickle

import numpy as np
import pytest
import yaml
from support.helpers import (
    REAL_DATA,
    VERSIONS,
    add_column,
    assert_holds,
    editing,
    encoded,
    read_meta,
    stored_rows,
    table_path,
)

import robonb as rb
from robonb.demo.numbered import CAMERA, numbered_dataset, paint_number, read_numbers

JOINTS = ["pan", "lift", "elbow", "wrist", "gripper"]
STATE = "observation.state"
ARM_IN_DEGREES = np.array([180 / np.pi] * 4 + [1])
MODALITY = {"state": {"arm": {"start": 0, "end": 4}, "gripper": {"start": 4, "end": 5}}}


def motion(seed, frames=40):
    """An arm in radians, and a gripper from 0 to 1."""
    random = np.random.default_rng(seed)
    waves = np.sin(np.arange(frames)[:, None] / random.uniform(4, 7, 5) + random.uniform(0, 6, 5))
    return waves * [*random.uniform(0.4, 0.9, 4), 0.5] + [0.3, -1, 1, 0, 0.5]


def day(root, change=lambda values: values, names=JOINTS, modality=None, more=(), episodes=2, seed=0, **settings):
    columns = []
    for episode in range(episodes):
        values = change(motion(10 * seed + episode)).astype(np.float32)
        columns.append({STATE: values, "action": values, **dict(more)})
    numbered_dataset(root, [40] * episodes, columns=columns, **({"cameras": []} | settings))
    with editing(root / "meta/info.json") as info:
        info["features"][STATE]["names"] = info["features"]["action"]["names"] = names
    if modality:
        (root / "meta/modality.json").write_text(json.dumps(modality))
    return rb.open_dataset(root)


def refusal(*parts):
    with pytest.raises(rb.MergeError) as caught:
        rb.concat(parts)
    return caught.value


def notes_of(dataset):
    return "\n".join(note.text for note in dataset.notes)


def after_the_python(error, parts):
    views = dict(zip("abc", parts, strict=False))
    scope = {"rb": rb, **views}
    exec("\n".join(error.table["python"]), scope)
    return [scope[name] for name in views]


def after_the_entries(error, parts):
    views = list(parts)
    for entry in yaml.safe_load(str(error).partition("`edits` file:\n")[2].partition("\n\n")[0]):
        only = np.atleast_1d(entry.pop("only", [view.name for view in views]))
        [(method, arguments)] = entry.items()
        if method == "map_frames":
            arguments = {"transform": rb.Resize(**arguments["resize"]), "cameras": arguments["cameras"]}
        elif method in ("rename", "drop_columns"):
            arguments = {"names": arguments}
        views = [getattr(view, method)(**arguments) if view.name in only else view for view in views]
    return views


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"info": {"script_config": {"rate": 25, "model": "a"}}}, "script_config.rate: 50 in a/data; 25 in b/data"),
        ({"info": {}}, "script_config: .* in a/data; absent in b/data"),
        ({"fps": 20}, "fps: 30 in a/data; 20 in b/data"),
        ({"cameras": [CAMERA, "wrist"]}, "camera wrist: absent in a/data"),
        ({"columns": [{"force": np.zeros((3, 4))}]}, "joints of force: 2 joints in a/data; 4 joints in"),
        ({"columns": [{"force": np.zeros((3, 2), np.int64)}]}, r"force: float64 \[2\] in a/data; int64 \[2\] in"),
        ({"modality": 9}, "modality.state.arm.end: 2 in a/data; 9 in b/data"),
    ],
)
def test_a_mismatch_names_the_field(tmp_path, change, field):
    same = {"info": {"script_config": {"model": "a", "rate": 50}}, "columns": [{"force": np.zeros((3, 2))}]}
    parts = []
    for name, settings in [("a", dict(same)), ("b", same | change | {"first": 1000})]:
        end = settings.pop("modality", 2)
        root = numbered_dataset(tmp_path / name / "data", [3], **settings)
        (root / "meta/modality.json").write_text(f'{{"state": {{"arm": {{"start": 0, "end": {end}}}}}}}')
        parts.append(rb.open_dataset(root))
    with pytest.raises(rb.MergeError, match=field) as caught:
        rb.clean(tmp_path / "*/data", tmp_path / "out")
    assert len(rb.concat(after_the_python(caught.value, parts))) == 2


@pytest.fixture(scope="module")
def three_days(tmp_path_factory):
    root = tmp_path_factory.mktemp("days")
    reverse = {"state": {"gripper": {"start": 0, "end": 1}, "arm": {"start": 1, "end": 5}}}
    monday = day(root / "monday", cameras=[CAMERA], modality=MODALITY, info={"script_config": {"mode": "yes"}})
    tuesday = day(
        root / "2024_01_05",
        lambda values: (values * ARM_IN_DEGREES)[:, ::-1],
        JOINTS[::-1],
        reverse,
        seed=1,
        cameras=["observation.images.cam_high"],
        more={"effort: raw": np.ones((40, 2))},
    )
    wednesday = day(
        root / "wednesday",
        lambda values: np.c_[values[:, :1], values],
        ["base", *JOINTS],
        {"state": {"all": {"start": 0, "end": 6}}},
        seed=2,
        fps=25,
        cameras=[CAMERA, "observation.images.wrist"],
    )
    return monday, tuesday, wednesday.map_frames(rb.Resize(32, 48))


@pytest.mark.parametrize("follow", [after_the_python, after_the_entries])
@pytest.mark.parametrize("order", [(0, 1, 2), (1, 2, 0), (2, 0, 1), (1, 0)])
def test_following_every_edit_makes_the_merge_succeed(three_days, follow, order):
    parts = [three_days[at] for at in order]
    merged = rb.concat(follow(refusal(*parts), parts))
    assert len(merged) == 2 * len(parts) and len(merged.cameras) == 1 and merged.fps == min(p.fps for p in parts)
    names = merged.features[STATE]["names"]
    unit = ARM_IN_DEGREES if order[0] == 1 else 1  # the first input keeps its own
    for position, seed in enumerate(order):
        first_row = merged[2 * position][STATE][0, [names.index(joint) for joint in JOINTS]]
        assert np.allclose(first_row / unit, motion(10 * seed)[0], atol=1e-5)
    assert "range" not in notes_of(merged)


def test_all_differences_are_refused_together(three_days, tmp_path):
    error = refusal(*three_days)
    assert set(error.table.query("blocks_merge")["what"]) == {
        *("the name of camera top", "the size of camera top", "camera wrist", "column effort: raw", "fps"),
        *(f"the {aspect} of {column}" for aspect in ("joints", "unit") for column in (STATE, "action")),
        *("script_config", "modality.state.arm", "modality.state.gripper", "modality.state.all"),
    }
    assert "- rename: {cam_high: top}\n  only: '2024_01_05'" in str(error)
    assert "- map_frames: {resize: {height: 32, width: 48}, cameras: top}" in str(error)
    assert str(error).splitlines()[-1].startswith("Cannot merge monday, 2024_01_05, wednesday: they differ in the name")
    assert repr(pickle.loads(pickle.dumps(error)).table) == repr(error.table)
    written = rb.write_dataset(rb.concat(after_the_entries(error, three_days)), tmp_path / "out")
    assert rb.open_dataset(written).episodes["length"].tolist() == [33] * 4 + [40] * 2


@pytest.mark.parametrize("follow", [after_the_python, after_the_entries])
def test_other_joint_names_are_refused_with_their_edit(tmp_path, follow):
    parts = day(tmp_path / "a"), day(tmp_path / "b", names=[f"{joint}.pos" for joint in JOINTS])
    assert rb.concat(follow(refusal(*parts), parts)).features["action"]["names"] == JOINTS


@pytest.mark.parametrize(
    ("ours", "theirs", "method"),
    [
        (["left_wrist", "right_wrist"], ["cam_right_wrist", "cam_left_wrist"], "rename"),
        (["top", "wrist"], ["hand_camera", "front"], "rename"),
        (["top"], ["wrist"], "drop_columns"),
        (["top", "side"], ["one", "two"], "drop_columns"),
    ],
)
def test_a_rename_is_suggested_only_where_it_is_plain(three_days, ours, theirs, method):
    def with_cameras(names):
        view = three_days[2].select_cameras(["top", "wrist"][: len(names)])
        return view.rename(dict(zip(view.cameras, names, strict=True)))

    parts = with_cameras(ours), with_cameras(theirs)
    error = refusal(*parts)
    assert all(f".{method}(" in edit for edit in error.table.query("blocks_merge")["python"])
    assert not any("left" in edit and "right" in edit for edit in error.table["python"])
    assert len(rb.concat(after_the_python(error, parts)).cameras) == (len(ours) if method == "rename" else 0)


@pytest.mark.parametrize("version", VERSIONS)
def test_differences_that_lose_nothing_are_settled(tmp_path, version):
    reverse = {"state": {"gripper": {"start": 0, "end": 1}, "arm": {"start": 1, "end": 5}}}
    narrow = {"force": np.full(40, 0.5, np.float32), "count": np.full(40, 7, np.int32)}
    wide = {"count": np.full(40, 2**40), "force": np.full(40, 0.1), "timestamp": np.arange(40) / 30}
    merged = rb.concat(
        [
            day(tmp_path / "unnamed", names=None, more=narrow),
            day(tmp_path / "named", modality=MODALITY, more=narrow),
            day(tmp_path / "reversed", lambda values: values[:, ::-1], JOINTS[::-1], reverse, more=wide),
        ]
    )
    assert all(one.table().schema == merged[0].table().schema for one in merged)
    result = rb.write_dataset(merged, tmp_path / "out", version)
    rows = stored_rows(result).to_pydict()
    assert rows["action"][:80] == rows["action"][80:160] == rows["action"][160:]
    assert rows["count"] == [7] * 160 + [2**40] * 80 and rows["force"] == [0.5] * 160 + [0.1] * 80
    assert read_meta(result)["features"]["action"]["names"] == JOINTS and read_meta(result, "modality") == MODALITY
    for subject in ["joint order of action", "joint names of action", "type of force", "type of count", "the columns"]:
        assert subject in "\n".join(result.notes)


@pytest.mark.parametrize("first", ["image", "video"])
def test_images_beside_video_follow_the_first_input(tmp_path, first):
    roots = {"video": numbered_dataset(tmp_path / "a", [4]), "image": numbered_dataset(tmp_path / "b", [4], cameras=[])}
    feature = {"dtype": "image", "shape": [3, 64, 96], "names": ["channels", "height", "width"]}
    add_column(roots["image"], CAMERA, feature, lambda numbers: encoded(list(map(paint_number, numbers)), "PNG"))
    result = rb.write_dataset(rb.concat([roots.pop(first), *roots.values()]), tmp_path / "out")
    written = rb.open_dataset(result)
    assert written.features[CAMERA]["dtype"] == first and f"stores all its frames as {first}" in str(result.notes)
    assert [read_numbers(episode.frames("top")) for episode in written] == [[0, 1, 2, 3]] * 2


@pytest.fixture(scope="module")
def radians(tmp_path_factory):
    return day(tmp_path_factory.mktemp("radians") / "radians", episodes=6)


@pytest.fixture(scope="module")
def degrees(tmp_path_factory):
    return day(tmp_path_factory.mktemp("degrees") / "degrees", lambda values: values * ARM_IN_DEGREES, seed=3)


def test_degrees_are_refused_by_the_view_and_not_by_what_is_stored(radians, degrees):
    assert "57 times apart in pan, lift, elbow, wrist." in str(refusal(radians, degrees))
    assert "radians in radians; degrees in degrees" in str(refusal(radians[0][:2], degrees[1][:2]))
    assert "the unit of action" in str(refusal(radians, radians.scale("action", "radians_to_degrees")))
    assert "the unit of action" in str(refusal(radians, degrees.scale(STATE, "degrees_to_radians", range(4))))
    assert "range of action" in notes_of(rb.concat([radians, degrees.scale([STATE, "action"], 1)]))


def test_a_gripper_in_percent_is_reported_and_not_taken_for_degrees(radians, tmp_path):
    parts = radians, day(tmp_path / "b", lambda values: values * ARM_IN_DEGREES * [1, 1, 1, 1, 100], names=None)
    error = refusal(*parts)
    assert "joints=[0, 1, 2, 3])" in str(error)
    assert "That is gripper, in a sample" in notes_of(rb.concat(after_the_python(error, parts)))


@pytest.mark.parametrize(
    "still",
    [
        lambda values: values * 0,
        lambda values: values + 45,  # it sways by 1/57 of the usual motion
        lambda values: np.random.default_rng(0).normal(0, 0.45, values.shape),  # noise, at its home of zeros
    ],
)
def test_a_robot_that_stood_still_is_not_refused(radians, degrees, tmp_path, still):
    resting = day(tmp_path / "still", still)
    assert "range of action" in notes_of(rb.concat([degrees, resting]))
    assert len(rb.concat([resting, degrees])) == 4
    if not resting[0]["action"].any():
        assert "the unit of action" in str(refusal(resting, degrees, radians))


def test_a_quiet_day_in_radians_is_not_refused(radians, tmp_path):
    assert "range of action" in notes_of(rb.concat([radians, day(tmp_path / "quiet", lambda values: values / 57)]))


@pytest.mark.parametrize("follow", [after_the_python, after_the_entries])
def test_a_refusal_says_each_thing_once(radians, degrees, tmp_path, follow):
    parts = radians, degrees, day(tmp_path / "more", lambda values: values * ARM_IN_DEGREES, seed=4)
    error = refusal(*parts)
    assert error.table.query("blocks_merge")["what"].tolist() == [f"the unit of {STATE}", "the unit of action"]
    assert str(error).count("57 times apart") == str(error).count("radians in radians; degrees in degrees, more") == 1
    assert str(error).count("- scale:") == str(error).count("only: [degrees, more]") == 2
    assert max(np.abs(episode["action"]).max() for episode in rb.concat(follow(error, parts))) < 2


def test_a_job_follows_an_entry_for_several_inputs(radians, degrees, tmp_path):
    parts = [radians, degrees, day(tmp_path / "more", lambda values: values * ARM_IN_DEGREES, seed=4)]
    (tmp_path / "edits.yaml").write_text("\n".join(refusal(*parts).table["edits"]))
    roots = [part.origins[0].root for part in parts]
    written = rb.open_dataset(rb.convert(roots, tmp_path / "out", edits=tmp_path / "edits.yaml"))
    assert len(written) == 10 and max(np.abs(episode["action"]).max() for episode in written) < 2


def test_ranges_share_one_note(radians, tmp_path):
    parts = radians, day(tmp_path / "milli", lambda values: values * 1000)
    [note] = rb.concat(parts).notes
    assert note.text.startswith("Inputs differ in the range of action") and f"also differ in {STATE}" in note.text
    assert {"the range of action", f"the range of {STATE}"} <= set(rb.compare(*parts)["what"])


@pytest.mark.parametrize(("frames", "is_reported"), [(100, False), (1000, True)])
def test_a_resting_joint_is_reported_only_in_a_long_sample(tmp_path, frames, is_reported):
    moving, resting = motion(0, frames), motion(1, frames)
    resting[:, 0] = np.random.default_rng(0).normal(0, 0.001, frames)
    parts = [
        numbered_dataset(tmp_path / name, [frames], cameras=[], columns=[{"action": action}])
        for name, action in [("moving", moving), ("resting", resting)]
    ]
    assert ("range of action" in notes_of(rb.concat(parts))) == is_reported


def test_damage_does_not_stop_the_comparison(radians, tmp_path):
    def with_gaps(values):
        values[3], values[5] = np.nan, np.inf
        return values * ARM_IN_DEGREES

    day(tmp_path / "b", with_gaps, episodes=6)
    for episode in (2, 3, 5):
        table_path(tmp_path / "b", episode).write_bytes(b"broken")
    damaged = rb.open_dataset(tmp_path / "b")
    assert "the unit of action" in str(refusal(radians, damaged))
    assert len(rb.concat([radians, damaged[2:4], damaged[:0]])) == 8


def test_pieces_of_one_dataset_are_joined_without_reading(radians, degrees, monkeypatch):
    pieces = [radians[at % 6][at % 30 :] for at in range(300)]
    other = radians.scale("action", 2)
    mixed = rb.concat([radians[0][5:], other[1], radians[2], other[3][9:]])
    assert mixed.episodes[["episode_index", "length"]].values.tolist() == [[0, 35], [1, 40], [2, 40], [3, 31]]
    monkeypatch.setattr(type(radians[0].recording), "read", None)
    assert list(rb.concat(pieces)) == pieces


def test_compare_shows_what_a_job_changed(tmp_path):
    source = numbered_dataset(tmp_path / "monday", info={"robot_type": "<b>arm</b>"})
    view = rb.open_dataset(source)[:2].relabel("fold").resample(2, "last").with_info(robot_type="so101")
    table = rb.compare(source, rb.convert(source, tmp_path / "v3", format="v3.0"))
    assert "format" in table["what"].tolist() and not table["blocks_merge"].any()
    table = rb.compare(source, rb.write_dataset(view, tmp_path / "out"))
    rows = {row.what: (row.a, row.b, row.blocks_merge) for row in table.itertuples()}
    assert rows["episodes"] == ("3", "2", False) and rows["frames"] == ("48", "16", False)
    assert rows["fps"] == ("30", "15", True) and rows["tasks"][1] == "1 task with 'fold'"
    assert "x fps: 30 in monday; 15 in out" in repr(table) and table.query("blocks_merge")["what"].tolist() == ["fps"]
    assert "episodes: 3 in monday (a); 2 in monday (b)" in repr(rb.compare(source, view))
    assert "&lt;b&gt;arm" in table._repr_html_() and "<b>arm" not in table._repr_html_()
    same = rb.compare(source, rb.open_dataset(source))
    assert same.empty and repr(same).startswith("No differences") and "No differences" in same._repr_html_()
    with pytest.raises(rb.ParameterError, match="Give a dataset"):
        rb.compare(source, 3)


def test_compare_names_another_codec(tmp_path):
    table = rb.compare(numbered_dataset(tmp_path / "a", [3]), numbered_dataset(tmp_path / "b", [3], encoder="mpeg4"))
    assert table[["what", "a", "b"]].values.tolist() == [["the codec of camera top", "h264", "mpeg4"]]


def test_episodes_show_their_recording(tmp_path):
    parts = [day(tmp_path / name, seed=seed) for seed, name in enumerate(["a/data", "b/data", "extra"])]
    table = rb.concat(parts).episodes
    assert table["source"].tolist() == ["data"] * 4 + ["extra"] * 2
    assert table["recording"].tolist() == ["a/data"] * 2 + ["b/data"] * 2 + ["extra"] * 2
    week = rb.write_dataset(rb.concat(parts)[1:], tmp_path / "week")
    again = rb.open_dataset(rb.write_dataset(rb.open_dataset(week), tmp_path / "again", "v3.0")).episodes
    assert set(again["source"]) == {"again"} and again["episode_index"].tolist() == [0, 1, 2, 3, 4]
    assert again["recording"].factorize()[0].tolist() == [0, 1, 1, 2, 2] and again["recording"][4] == "extra"
    assert again["recording"][0].startswith("data (") and again["recording_episode"].tolist() == [1, 0, 1, 0, 1]
    for damaged in ["{broken", '{"episode_index": 0, "earlier": 5}', '{"episode_index": 0, "earlier": [5]}']:
        (week.path / "meta/provenance.jsonl").write_text(damaged)
        assert set(rb.open_dataset(week).episodes["recording"]) == {"week"}


@pytest.mark.full
@pytest.mark.extras
@pytest.mark.parametrize("order", [1, -1])
def test_rlds_merges_with_lerobot(tmp_path, order):
    rlds = rb.write_dataset(numbered_dataset(tmp_path / "a", [6], first=1000), tmp_path / "rlds", "rlds")
    parts = [rb.open_dataset(numbered_dataset(tmp_path / "b", [4])), rb.open_dataset(rlds)[0][2:]][::order]
    parts = [rb.concat([part]) for part in parts]
    result = rb.write_dataset(rb.concat(after_the_python(refusal(*parts), parts)), tmp_path / "out", "v2.1")
    assert_holds(result, [[0, 1, 2, 3], [1002, 1003, 1004, 1005]][::order])


@pytest.mark.full
@pytest.mark.parametrize("name", ["v20_gr00t_gr1_sim", "v21_cr5_av1", "v21_g1_av1_subset", "v21_g1_rows_100"])
def test_real_episodes_raise_no_false_alarm(name):
    dataset = rb.open_dataset(REAL_DATA / name)
    for at in range(1, min(len(dataset), 8)):
        assert not rb.compare(dataset[at - 1], dataset[at])["blocks_merge"].any()
    in_degrees = dataset.scale([STATE, "action"], "radians_to_degrees")
    error = refusal(dataset[: len(dataset) // 2], in_degrees[len(dataset) // 2 :])
    assert error.table.query("blocks_merge")["what"].sort_values().tolist() == [
        "the unit of action",
        f"the unit of {STATE}",
    ]
