"""rb.check: causes, fixes, reports, and datasets that are broken at random."""

import copy
import json
import os
import random
import re
import shutil
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.check_cases import CASES, EVERY_CASE, codes, sound_datasets, variant
from support.damaged_sets import LENGTHS, REFUSED
from support.helpers import (
    CAMERA,
    CODECS,
    REPO,
    VERSIONS,
    add_column,
    contents,
    dataset_in,
    editing,
    encoded,
    table_path,
    video_path,
)
from support.jobs import last_line, run_job, shown_as

import robonb as rb
from robonb.core.storage import ResourceError
from robonb.demo.numbered import numbered_dataset, paint_number
from robonb.demo.teleop import teleop_demo
from robonb.formats.check_codes import KINDS
from robonb.media import index


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return sound_datasets(tmp_path_factory.mktemp("sound"))


def run(call, **names):
    return eval(call, {"rb": rb, **names})


def codes_of_raw(result):
    """The demo recorder, like the real one that it imitates, stores no statistics of cameras."""
    return codes(result) - {"no-camera-stats"}


NO_CALL_HELPS = {("v2.1", "no tasks"), ("v3.0", "no footer")}
NO_CALL_HELPS |= {(version, kind) for version in VERSIONS for kind in ("broken modality", "other rate declared")}


@pytest.mark.parametrize(("version", "kind"), EVERY_CASE)
def test_each_cause_is_named_once_and_its_fix_works(sound, tmp_path, version, kind):
    root = variant(sound, version, kind, tmp_path / 'it\'s a "set"')
    before, result = contents(root), rb.check(root)
    assert codes(result) == set(CASES[version][kind][1].split()), result
    assert contents(root) == before
    if (version, kind) in NO_CALL_HELPS:
        assert result.fix is None and result.findings[0].advice
    elif codes(result):
        assert result.findings[0].fix == result.fix
        fixed = rb.check(run(result.fix), deep=True)
        assert not codes(fixed) and fixed.verdicts[f"lerobot {version}"].ok, fixed


@pytest.mark.parametrize(("version", "damage", "cause"), REFUSED, ids=[cause for *_, cause in REFUSED])
def test_what_the_writer_refuses_is_one_error(tmp_path, version, damage, cause):
    root = dataset_in(version, tmp_path / "in", lengths=LENGTHS)
    damage(root)
    result = rb.check(root)
    errors = [one for one in result.errors if one.code != "camera-axes"]  # one case also declares a camera without them
    assert len(errors) == 1 and "unexpected-error" not in codes(result), result
    assert not any(verdict.ok for verdict in result.verdicts.values())
    assert result.fix is None or not codes(rb.check(run(result.fix)))


def test_many_episodes_with_one_cause_are_one_finding(tmp_path):
    root = numbered_dataset(tmp_path / "in", [2] * 40)
    for episode in range(1, 40):
        for path in (table_path, video_path):
            path(root, episode).write_text("version https://git-lfs.github.com/spec/v1")
    result = rb.check(root)
    (finding,) = result.errors
    assert codes_of_raw(result) == {"lfs-pointer"}
    assert finding.episodes == tuple(range(1, 40)) and len(finding.files) == 78
    assert "git lfs pull" in finding.advice and "39 episodes" in finding.advice and "episodes 1-39" in finding.place


def test_a_raw_recording_lacks_only_camera_statistics(tmp_path):
    result = rb.check(teleop_demo(tmp_path / "demo"))
    groot, lerobot = result.verdicts["Isaac-GR00T"], result.verdicts["lerobot v2.1"]
    assert codes(result) == {"no-camera-stats"} and result.ok and not lerobot.ok
    assert groot.ok and "Its trainer will complete meta/stats.json" in groot.advice
    for written in (run(lerobot.fix), rb.clean(result.path).output_path):
        checked = rb.check(written)
        assert not codes(checked) and checked.verdicts["lerobot v2.1"].ok and not checked.verdicts["Isaac-GR00T"].advice


def test_a_camera_that_is_damaged_everywhere_is_left_out_by_name(tmp_path):
    root = numbered_dataset(tmp_path / "in", [3, 3], cameras=[CAMERA, "wrist"])
    for episode in range(2):
        video_path(root, episode, "wrist").write_bytes(b"")
    result = rb.check(root)
    assert "leaves out the camera wrist" in result.errors[0].advice and "episode" not in result.errors[0].advice
    fixed = rb.open_dataset(run(result.fix))
    assert fixed.cameras == [CAMERA] and len(fixed) == 2
    run(result.verdicts["Isaac-GR00T"].fix)
    assert rb.check(tmp_path / "in_groot").verdicts["Isaac-GR00T"].ok


def test_groots_advice_on_matrices_and_its_fix_for_images_work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    root = numbered_dataset(tmp_path / "in", [3], cameras=[])
    feature = {"dtype": "image", "shape": [64, 96, 3], "names": ["height", "width", "channel"]}
    add_column(root, CAMERA, feature, lambda numbers: encoded([paint_number(one) for one in numbers], "PNG"))
    view = rb.open_dataset(root).with_column("grid", lambda episode: np.zeros((len(episode), 2, 2), "f4"))
    verdict = rb.check(view).verdicts["Isaac-GR00T"]
    assert verdict.fix is None and "several axes: grid" in verdict.reasons[-1]
    view = run(re.search(r"ds\.drop_columns\(.*?\)", verdict.advice)[0], ds=view)
    run(rb.check(view).verdicts["Isaac-GR00T"].fix, ds=view)
    assert rb.check("in_view_groot").verdicts["Isaac-GR00T"].ok


def test_a_stored_dataset_is_checked_where_it_lies(sound, tmp_path):
    root = variant(sound, "v2.1", "stray table", tmp_path / "in")
    assert rb.check(rb.open_dataset(root)).to_dict() == rb.check(root).to_dict()


@pytest.mark.parametrize(
    ("kind", "found"),
    [
        ("stray table", {}),
        ("nan in action", {"non-finite": (0, 2)}),
        ("missing video", {"missing-file": (0, 2)}),
        ("short video", {"short-video": (0, 2)}),
    ],
)
def test_a_view_is_checked_as_it_would_be_written(sound, tmp_path, monkeypatch, kind, found):
    monkeypatch.chdir(tmp_path)
    dataset = rb.open_dataset(variant(sound, "v2.1", kind, tmp_path / "in"))
    view = rb.concat([dataset[1], dataset[2][3:], dataset[1]])
    result = rb.check(view, cache_dir=tmp_path / "cache")
    assert {one.code: one.episodes for one in result.findings} == found and result.total_episodes == 3
    assert result.verdicts["lerobot v2.1"].ok == (not found) and not list((tmp_path / "cache").glob("check-*"))
    fixed = rb.check(run(result.verdicts["lerobot v3.0"].fix, ds=view))
    assert fixed.verdicts["lerobot v3.0"].ok and not fixed.findings


def test_data_from_arrays_is_checked_as_it_would_be_written(tmp_path):
    actions = np.float32([[[0, 1], [1, 1]], [[2, 1], [np.nan, 1]]])
    result = rb.check(rb.from_episodes([{"action": one} for one in actions], 10, "pick", cache_dir=tmp_path))
    assert [(one.code, one.episodes) for one in result.findings] == [("non-finite", (1,))]


def test_a_view_of_which_nothing_can_be_written_is_a_finding(sound, tmp_path):
    result = rb.check(rb.open_dataset(variant(sound, "v2.1", "missing video", tmp_path / "in"))[1])
    assert codes(result) == {"no-episodes"} and "the file is missing" in result.errors[0].detail


@pytest.mark.parametrize("shortage", [MemoryError(), ResourceError("too many open files")])
def test_a_shortage_of_the_machine_is_no_finding(sound, monkeypatch, shortage):
    monkeypatch.setattr("robonb.formats.lerobot.check.episode.check_video", Mock(side_effect=shortage))
    with pytest.raises((MemoryError, ResourceError)):
        rb.check(sound["v2.1"])


@pytest.mark.parametrize(("trainer", "name"), [("lerobot v2.1", "in_v21"), ("Isaac-GR00T", "in_groot")])
def test_a_verdicts_fix_makes_a_dataset_ready(sound, tmp_path, trainer, name):
    root = variant(sound, "v3.0", "nan in action", tmp_path / "in")
    (tmp_path / name).mkdir()  # a name that is taken is not suggested
    run(rb.check(root).verdicts[trainer].fix)
    fixed = rb.check(tmp_path / f"{name}_2")
    assert fixed.verdicts[trainer].ok and not fixed.findings and fixed.total_episodes == 2


@pytest.mark.parametrize("codec", ["h264-open-gop", "hevc-closed-gop", "mpeg4-b-frames"])
def test_streams_that_lerobot_misreads_are_fixed_by_any_rewrite(tmp_path, codec):
    result = rb.check(numbered_dataset(tmp_path / "in", [30], **CODECS[codec]))
    assert codes_of_raw(result) == {"unsafe-seek"} and not result.verdicts["lerobot v2.1"].ok
    assert "reencode" not in result.fix and not rb.check(run(result.fix), deep=True).findings


@pytest.mark.parametrize("codec", ["h264", "av1-gop-2"])
@pytest.mark.parametrize("version", VERSIONS)
def test_only_a_deep_check_finds_a_corrupt_frame(tmp_path, version, codec):
    root = dataset_in(version, tmp_path / "in", lengths=[20, 20], **CODECS[codec])
    clip = rb.open_dataset(root)[1].camera(CAMERA)
    with open(clip.path, "r+b") as file:
        file.seek(clip.index.offsets[clip.packets[12]])
        file.write(b"\xff" * clip.index.sizes[clip.packets[12]])
    assert rb.check(root).ok
    result = rb.check(root, deep=True)
    assert [(one.code, one.episodes, one.keys) for one in result.errors] == [("corrupt-video", (1,), (CAMERA,))]
    assert not rb.check(run(result.fix), deep=True).findings


def test_only_a_deep_check_finds_a_corrupt_image(tmp_path):
    from PIL import Image

    root = numbered_dataset(tmp_path / "in", [3, 3], cameras=[])
    Image.fromarray(paint_number(0)).save(tmp_path / "frame.png")
    whole = (tmp_path / "frame.png").read_bytes()
    for episode, last in enumerate([whole, whole[:200]]):
        with editing(table_path(root, episode)) as columns:
            columns[CAMERA] = [{"bytes": data, "path": "frame.png"} for data in (whole, whole, last)]
    with editing(root / "meta/info.json") as info:
        info["features"][CAMERA] = {"dtype": "image", "shape": [64, 96, 3], "names": ["height", "width", "channel"]}
    assert codes_of_raw(rb.check(root)) == {"unmarked-images"}
    result = rb.check(root, deep=True)
    assert (result.errors[0].code, result.errors[0].detail) == ("corrupt-image", "frame 2 cannot be decoded")
    assert not rb.check(run(result.fix), deep=True).findings
    with editing(table_path(root, 1)) as columns:
        columns[CAMERA] = [7, 8, 9]
    assert "column-mismatch" in codes(rb.check(root))


def test_float32_cannot_time_a_very_long_episode(tmp_path):
    result = rb.check(numbered_dataset(tmp_path / "in", [70_000], cameras=[]))
    assert codes(result) == {"coarse-timestamps"} and result.fix is None


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("codec", ["av1-gop-2", "av1-gop-17"])
def test_the_quick_av1_index_equals_the_scanned_one(tmp_path, monkeypatch, version, codec):
    path = next(dataset_in(version, tmp_path / "in", **CODECS[codec]).rglob("*.mp4"))
    with monkeypatch.context() as patch:
        patch.setattr(index, "_scan", None)
        quick = index.index_video(path)
    monkeypatch.setattr(index, "_read_av1_table", lambda *arguments: None)
    scanned = index.index_video(shutil.copy(path, tmp_path / "copy.mp4"))
    assert all(np.array_equal(value, vars(scanned)[name]) for name, value in vars(quick).items() if name != "path")


def test_a_plain_check_imports_nothing_heavy(sound):
    script = "import robonb, sys; [robonb.check(path)._repr_html_() for path in sys.argv[1:]]; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script, *sound.values()], text=True, cwd=REPO).split()
    assert "pyarrow" in loaded and not {"pandas", "pydantic", "matplotlib"} & set(loaded)


def test_text_from_the_dataset_stays_text(tmp_path):
    root = numbered_dataset(tmp_path / "<i>set")
    with editing(root / "meta/info.json") as info:
        info["features"]["<script>\x1b[2J\ud800"] = {"dtype": "float32", "shape": [1]}
    result = rb.check(root, json_path=tmp_path / "new/result.json")
    page, saved = result._repr_html_().encode(), json.loads((tmp_path / "new/result.json").read_text())
    assert b"&lt;script&gt;" in page and b"<script>" not in page and b"<i>" not in page
    assert b"\x1b" not in result.summary().encode()
    assert saved["ok"] and saved["findings"][0]["code"] == "absent-feature"
    assert not saved["verdicts"]["Isaac-GR00T"]["ok"]


def test_wrong_arguments_raise_and_a_wrong_folder_is_a_finding(sound):
    root = sound["v2.1"]
    wrong = {
        "no folder": [root / "x"],
        "empty": [""],
        "deep": [root, "maybe"],
        "inside": [root, False, root / "a.json"],
    }
    for cause, arguments in wrong.items():
        with pytest.raises(rb.ParameterError, match=cause):
            rb.check(*arguments)
    result = rb.check(root.parent)
    assert codes(result) == {"not-a-dataset"} and "v2.1, v3.0" in result.findings[0].detail
    assert not any(verdict.ok or verdict.fix for verdict in result.verdicts.values())


def test_the_manual_lists_every_code():
    manual = (REPO / "docs/check.md").read_text()
    assert [code for code in KINDS if f"`{code}`" not in manual] == []


ODD_VALUES = [
    None,
    True,
    -1,
    0,
    3,
    2.5,
    2**52,
    10**400,
    float("nan"),
    float("inf"),
    "",
    "x",
    "video",
    "image",
    "{",
    "\0",
]
ODD_VALUES += ["language", "string", [], [0], [[1]], ["a"], [None], [2**40, 2**40], {}, {"a": 1}, {"a": {"b": []}}]


def slots(value):
    """Every container and key in nested JSON."""
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from slots(value[key])


def mutate_json(path, chance):
    with editing(path) as content:
        container, key = chance.choice(list(slots(content)))
        container[key] = copy.deepcopy(chance.choice(ODD_VALUES))
        if chance.random() < 0.2:
            del container[key]


def mutate_table(path, chance):
    table = pq.read_table(path)
    name = chance.choice([name for name in table.column_names if not name.startswith("stats/") or "action/m" in name])
    values, odd = (
        table[name].to_pylist(),
        chance.choice([value for value in ODD_VALUES if value not in (10**400, {}, {"a": {"b": []}})]),
    )
    values[chance.randrange(len(values))] = odd
    try:
        column = pa.array(values if chance.random() < 0.5 else [odd] * len(values))
    except (pa.ArrowException, TypeError):
        column = pa.array([odd] * len(values))
    table = table.set_column(table.column_names.index(name), name, column)
    pq.write_table(
        chance.choice([table] * 6 + [table.drop_columns(name), table[:0], table.append_column(name, column)]), path
    )


def mutate_bytes(path, chance):
    data = bytearray(path.read_bytes())
    for _ in range(chance.choice([1, 3, 20])):
        data[chance.randrange(len(data))] = chance.randrange(256)
    path.write_bytes(data[: chance.randrange(len(data))] if chance.random() < 0.15 else data)


@pytest.mark.parametrize("seed", range(int(os.environ.get("ROBONB_FUZZ_SEEDS", 4))))
@pytest.mark.parametrize("version", VERSIONS)
def test_no_mutation_makes_a_check_trip(sound, tmp_path, version, seed):
    chance, source, tripped, noticed = random.Random(seed), shutil.copytree(sound[version], tmp_path / "in"), [], 0
    modality = {"state": {"arm": {"start": 0, "end": 2}}, "video": {"top": {"original_key": CAMERA}}}
    (source / "meta/modality.json").write_text(
        json.dumps(modality | {"annotation": {"a": {"original_key": "task_index"}}})
    )
    names = [*sorted(contents(source)), *["meta/info.json"] * 6]
    for attempt in range(60):
        root = shutil.copytree(source, tmp_path / str(attempt))
        path = root / chance.choice(names)
        by_value = {".json": mutate_json, ".jsonl": mutate_json, ".parquet": mutate_table}.get(path.suffix)
        (by_value if by_value and chance.random() < 0.7 else mutate_bytes)(path, chance)
        result = rb.check(root, deep=True, json_path=tmp_path / "result.json")
        assert result.summary().encode() and result._repr_html_().encode()
        tripped += [(str(path), finding.detail) for finding in result.findings if finding.code == "unexpected-error"]
        noticed += bool(codes(result))
    assert not tripped and noticed > 15


@pytest.mark.full
def test_the_job_leaves_its_report_and_then_fails(sound, tmp_path):
    root = variant(sound, "v2.1", "missing video", tmp_path / "in")
    code, shown, outputs = run_job(
        "check", tmp_path, "-p", "dataset_path", root, "-p", "json_path", "a.json", "-p", "deep", "true"
    )
    assert code and last_line(shown).endswith("has 1 error: missing-file.") and "skip_broken=True" in shown
    assert (
        "missing-file" in shown_as(outputs, "text/html")[-1] and json.loads((tmp_path / "a.json").read_text())["deep"]
    )


@pytest.mark.full
def test_the_job_checks_the_demo_when_given_nothing(tmp_path):
    code, shown, _ = run_job("check", tmp_path)
    assert code == 0 and "generated demo" in shown and "0 errors, 1 warning" in shown
