"""The `edits` parameter: what people type gives the right view, or an error with its line."""

import numpy as np
import pytest
from support.helpers import CAMERA, editing

import robonb as rb
from robonb.core.context import LOCAL
from robonb.data.dataset import is_as_stored
from robonb.demo.numbered import numbered_dataset
from robonb.stages.edits.methods import METHODS
from robonb.stages.edits.steps import apply_steps, read_steps

STATE = "observation.state"


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    folder = tmp_path_factory.mktemp("days")
    monday = numbered_dataset(folder / "monday", [12, 20, 16])
    with editing(monday / "meta/info.json") as info:
        info["features"]["action"]["names"] = info["features"][STATE]["names"] = ["elbow", "gripper"]
    other = {"cameras": ["observation.images.cam_high"], "columns": [{"effort": np.ones(6)}], "tasks": ["demo"]}
    return [rb.open_dataset(monday), rb.open_dataset(numbered_dataset(folder / "2024_01_05", [6], **other))]


@pytest.fixture
def edited(tmp_path):
    def apply(text, *datasets):
        (tmp_path / "edits.yaml").write_bytes(text.encode())
        return apply_steps(read_steps(tmp_path / "edits.yaml", LOCAL), datasets)

    return apply


def shown(view):
    episodes = [(one.table().to_pydict(), one.task, dict(one.metadata), one.discarded) for one in view]
    return view.description, episodes, [view[0].frames(name, [0]).tolist() for name in view.cameras]


def delta(episode):
    return episode["action"] - episode[STATE]


SAME_AS = {
    "select: 2, 0-1": lambda ds: ds[[2, 0, 1]],
    "select: {episodes: [0, -1]}": lambda ds: ds[[0, 2]],
    "select: 1:3": lambda ds: ds[1:3],
    "drop_frames: {1: 0-4}": lambda ds: ds.drop_frames({1: range(5)}),
    "drop_frames: {01: [010, 1:3]}": lambda ds: ds.drop_frames({1: [10, 1, 2]}),
    "drop_frames: {0-1: 3}\n- split_at_gaps": lambda ds: ds.drop_frames({0: 3, 1: 3}).split_at_gaps(),
    "resample: {fps: 25, actions: last}": lambda ds: ds.resample(fps=25, actions="last"),
    "resample: {stride: 2, actions: {action: [sum, last]}}": lambda ds: ds.resample(2, ["sum", "last"]),
    "shift: {names: top, by: 010}": lambda ds: ds.shift("top", 10),
    "rename: {top: front}": lambda ds: ds.rename({"top": "front"}),
    "rename:\n    names:\n      top: front": lambda ds: ds.rename({"top": "front"}),
    "drop_columns: [observation.state]": lambda ds: ds.drop_columns(STATE),
    "select_cameras: []": lambda ds: ds.select_cameras([]),
    "select_joints: {column: action, joints: [gripper, 0]}": lambda ds: ds.select_joints("action", [1, 0]),
    "scale: {columns: [action], by: degrees_to_radians, joints: [elbow]}": lambda ds: ds.scale(
        "action", np.pi / 180, 0
    ),
    "scale: {columns: action, by: 1e-3, joints: 0-1}": lambda ds: ds.scale("action", 0.001),
    "with_column: {name: delta, difference: [action, observation.state]}": lambda ds: ds.with_column(
        "delta", delta, ["elbow", "gripper"]
    ),
    "map_frames: {resize: {height: 32, width: 40}, cameras: top}": lambda ds: ds.map_frames(rb.Resize(32, 40)),
    "map_frames: {resize: 32}": lambda ds: ds.map_frames(rb.Resize(32, 32)),
    "map_frames: {crop: {top: 2, left: 4, height: 8, width: 6}}": lambda ds: ds.map_frames(rb.Crop(2, 4, 8, 6)),
    "map_frames: {rotate: -90}": lambda ds: ds.map_frames(rb.Rotate(-90)),
    "map_frames: {flip: {axis: vertical}}": lambda ds: ds.map_frames(rb.Flip("vertical")),
    "map_frames: {swap_red_blue: true}": lambda ds: ds.map_frames(rb.SwapRedBlue()),
    "map_frames: swap_red_blue": lambda ds: ds.map_frames(rb.SwapRedBlue()),
    "relabel: {pick: 'no', 1: put it down}": lambda ds: ds.relabel({"pick": "no", 1: "put it down"}),
    "name_joints: {column: action, names: [x, y]}": lambda ds: ds.name_joints("action", ["x", "y"]),
    "relabel: fold": lambda ds: ds.relabel("fold"),
    "annotate: {success: {0: True, 1-2: false}}": lambda ds: ds.annotate({"success": [True, False, False]}),
    "with_info: {serial: 007, day: 2024-01-05}": lambda ds: ds.with_info(serial="007", day="2024-01-05"),
}


def test_each_spelling_is_the_method_it_names(days, edited):
    assert {text.partition(":")[0] for text in SAME_AS} | {"split_at_gaps"} == set(METHODS)
    for text, method in SAME_AS.items():
        [view] = edited(f"\ufeff# a comment\n- {text}\n".replace("\n", "\r\n"), days[0])
        assert shown(view) == shown(method(days[0])), text


def test_a_name_is_edited_in_the_inputs_that_have_it(days, edited):
    text = """
    - rename: {cam_high: top}
    - drop_columns: [effort]
    - relabel: {demo: pour}
    - resample: {fps: 30, actions: last}
    - map_frames: {resize: {height: 64}}
    - select_joints: {column: action, joints: 0-1}
    - select: 0
      only: 2024_01_05
    """
    monday, other = edited(text, *days)
    assert is_as_stored(monday) and other.features.keys() == monday.features.keys() and other[0].task == "pour"
    monday, other = edited(f"- select: 1\n  only: [{days[0].origins[0].root}]", *days)
    assert monday[0].episode_index == 1 and other is days[1]


BOMB = "a: &a0 [x, x, x, x, x, x, x, x, x]" + "".join(f", b{n}: &a{n + 1} [{f'*a{n}, ' * 9}]" for n in range(12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("- renam: {a: b}", "Did you mean 'rename'"),
        ("- __class__: x", "Unknown method"),
        ("- rename: {cam_hgih: top}", "Did you mean 'cam_high'"),
        ("- rename: {cam_high: top}\n  only: monday", "for monday: Unknown column 'cam_high'"),
        ("- rename: {cam_high: top}\n  only: mnoday", "Did you mean 'monday'"),
        ("- rename: {cam_high: top}\n  only:", "`only` takes"),
        ("- rename: {cam_high: top}\n  olny: monday", "neither `only` nor indented"),
        ("- with_info:\n    only: monday", "`only` is not an argument"),
        ("- rename:\n  cam_high: top", "neither `only` nor indented"),
        ("- rename: {cam_high: top, cam_high: side}", "given twice"),
        ("- rename: [cam_high, top]", "For example: `- rename: {cam_high: top}`"),
        ("- rename", "For example: `- rename"),
        ("- rename:\t{cam_high: top}", "no tab"),
        ("- rename:\xa0{cam_high: top}\n  only: monday", "no-break space"),
        ("- rename: {cam_high: top}}", "not YAML"),
        ("- relabel: {dmeo: pour}", "Did you mean 'demo'"),
        ("- relabel: {demo: pour, then stir}", "has no value"),
        ("- resample: {rate: 25}", "Unknown argument 'rate'"),
        ("- resample: {fps: 25}", "Say with `actions`"),
        ("- select: 1", "for 2024_01_05: There is no episode 1"),
        ("- select: 0-999999999", "There is no episode"),
        ("- select: [true, false]", "not a position"),
        ("- drop_frames: {0:0-4}", "Put a space after a colon"),
        ("- drop_frames: {0: 0-4, 7-8}", "has no value"),
        ("- drop_frames: {0: 1, 00: 2}", "Episode 0 is given twice"),
        ("- drop_frames: {0: 1.5}", "not a position"),
        ("- annotate: {success: no}", "Write true or false"),
        ("- map_frames: {crop: {top: 0}}", "missing a required argument"),
        ("- map_frames: {resize: 32, rotate: 90}", "write an edit for each"),
        ("- map_frames: {blur: 3}", "Unknown transform"),
        ("- with_column: {name: d, fn: 'lambda e: 1'}", "Unknown argument 'fn'"),
        ("- with_column: {name: d, difference: [action, effort]}", "has the shape"),
        ("- with_column: {name: index, difference: [action, action]}", "kept by robonb"),
        ("- relabel: !!python/object/apply:os.getcwd []", "tags such as"),
        ("- relabel: a\x00b", "control character"),
        ("- with_info: &loop {a: *loop}", "nested more than"),
        (f"- with_info: {{{BOMB}}}", "aliases written out"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_an_error_with_its_line(days, edited, text, message):
    with pytest.raises(rb.ParameterError, match=r"^edits.yaml, line 3\b") as caught:
        edited(f"- with_info: {{robot_type: so101}}\n\n{text}\n", *days)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ("missing.yaml", "Cannot read the edits"),
        ("[" * 600, "nested more than"),
        ("- " + "x" * 10**6, "too long"),
        ({"rename": {"a": "b"}}, "or a list"),
        ([{"select": 0}, {"drop_frames": rb.stale_frames}], "entry 2: .* make a view"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_edits_that_cannot_be_read_stop_a_job_before_it_opens_anything(edits, message):
    with pytest.raises(rb.ParameterError, match=message):
        rb.convert("no such folder", edits=edits)


def test_a_difference_of_joints_in_another_order_is_refused(days):
    swapped = days[0].select_joints("action", [1, 0]).drop_columns(CAMERA)
    with pytest.raises(rb.ParameterError, match="different orders"):
        rb.convert(swapped, edits=[{"with_column": {"name": "delta", "difference": ["action", STATE]}}])
