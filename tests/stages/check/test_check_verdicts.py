"""The lerobot verdicts, held against `make_dataset` of lerobot 0.3.3 (v2.1) and 0.7.1 (v3.0)."""

import multiprocessing
import pickle
import shutil
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from support.check_cases import CASES, EVERY_CASE, PACKED, codes, rewrite, sound_datasets, variant
from support.damaged_sets import NUMBERS, TASKS
from support.helpers import CAMERA, REAL_DATA, REPO, VERSIONS, contents, editing
from support.oracles import converted_by_lerobot, run_oracle

import robonb as rb
from robonb.demo.numbered import read_numbers

pytestmark = pytest.mark.full
SOUND_SETS = ["v21_g1_av1_subset", "v21_image_dtype", "v30_image_dtype"]
REAL_SETS = [*SOUND_SETS, "v20_gr00t_gr1_sim", "v21_cr5_av1"]


def trainer_views(version, roots, folder, most=1000):
    run_oracle(version, REPO / "tests/oracle/train_view.py", folder / "views.pickle", most, *roots)
    return pickle.loads((folder / "views.pickle").read_bytes())


def fault_in(view):
    """What is wrong with a trainer's view of the numbered episodes; empty if nothing is."""
    if "error" in view:
        return view["error"]
    batch, last = view["batch"], [len(episode) - 1 for episode in NUMBERS]
    chunks = [
        [one[min(at + step, end)] for step in range(3)]
        for one, end in zip(NUMBERS, last, strict=True)
        for at in range(end + 1)
    ]
    if isinstance(batch.get(CAMERA), list):
        return "texts in place of frames"
    pictures = batch.get(CAMERA, np.zeros((1, 3, 64, 96))).transpose(0, 2, 3, 1) * 255
    right = {
        "frames": read_numbers(pictures) == [chunk[0] for chunk in chunks],
        "action chunks": batch["action"][..., 0].tolist() == chunks
        and np.allclose(batch["action"][..., 1], np.sin(np.array(chunks) / 5), atol=1e-5),
        "tasks": list(batch["task"]) == [task for task, one in zip(TASKS, NUMBERS, strict=True) for _ in one],
        "policy shapes": view["shapes"]["action"] == (2,) and view["shapes"][CAMERA][0] == 3,
        "statistics": all(np.isfinite(value).all() for value in view["action_stats"].values()),
    }
    return ", ".join(name for name, holds in right.items() if not holds)


@pytest.fixture(scope="module")
def variants(tmp_path_factory):
    """Each variant's folder, and what the lerobot of its version makes of it."""
    folder, found = tmp_path_factory.mktemp("variants"), {}
    sound = sound_datasets(folder)
    for version in VERSIONS:
        roots = [variant(sound, version, kind, folder / f"{version}-{at}") for at, kind in enumerate(CASES[version])]
        for kind, root, view in zip(CASES[version], roots, trainer_views(version, roots, folder), strict=True):
            found[version, kind] = root, fault_in(view)
    return found


@pytest.mark.parametrize(("version", "kind"), EVERY_CASE)
def test_the_verdict_on_a_variant_is_lerobots(variants, version, kind):
    root, fault = variants[version, kind]
    result = rb.check(root)
    assert result.verdicts[f"lerobot {version}"].ok == (not fault), fault or "lerobot reads it correctly"
    assert result.ok == (not fault or codes(result) == {"no-camera-stats"})  # an option does without


@pytest.mark.parametrize("version", VERSIONS)
def test_the_verdicts_on_real_datasets_are_lerobots_and_their_fixes_work(tmp_path, version):
    roots = [shutil.copytree(REAL_DATA / name, tmp_path / name) for name in REAL_SETS]
    verdicts = [rb.check(root).verdicts[f"lerobot {version}"] for root in roots]
    fixed = [eval(verdict.fix, {"rb": rb}).output_path for verdict in verdicts if not verdict.ok]
    views = trainer_views(version, roots + fixed, tmp_path, most=10)
    assert ["error" not in view for view in views] == [verdict.ok for verdict in verdicts] + [True] * len(fixed)
    assert not any(codes(rb.check(root)) for root in fixed)


@pytest.mark.parametrize("name", SOUND_SETS)
def test_sound_real_datasets_have_no_findings(name):
    assert not rb.check(REAL_DATA / name, deep=True).findings


def test_nvidias_demo_is_ready_for_groot_alone():
    verdicts = rb.check(REAL_DATA / "v20_gr00t_gr1_sim").verdicts
    assert [name for name, verdict in verdicts.items() if verdict.ok] == ["Isaac-GR00T"]


def test_what_lerobot_records_and_converts_is_sound(tmp_path):
    run_oracle("v3.0", REPO / "tests/oracle/record.py", "record", tmp_path / "recorded")
    converted = shutil.copytree(REAL_DATA / "v21_g1_av1_subset", tmp_path / "g1", copy_function=shutil.copyfile)
    converted_by_lerobot(converted)
    for result in (rb.check(tmp_path / "recorded", deep=True), rb.check(converted)):
        assert not codes(result) and result.verdicts["lerobot v3.0"].ok, result


@pytest.fixture(scope="module", params=VERSIONS)
def killed(request, tmp_path_factory):
    """A folder of recordings that lerobot's own recorder left when it died, and their version."""
    folder = tmp_path_factory.mktemp("killed")
    run_oracle(request.param, REPO / "tests/oracle/record_killed.py", folder)
    return folder, request.param


def assert_recorded(root, episodes):
    dataset = rb.open_dataset(root)
    assert [episode.task for episode in dataset] == [f"task {number % 2}" for number in episodes]
    for number, episode in zip(episodes, dataset, strict=True):
        assert episode["action"].tolist() == [[number, row] for row in range(8)]
        assert episode["next.done"].tolist() == [False] * 7 + [True] and episode["observation.grid"][5, 1, 2] == 5
        assert np.abs(episode.frames("top").mean((1, 2, 3)) - 40 * number - 4 * np.arange(8)).max() < 2


def test_every_saved_episode_of_a_killed_recording_is_recovered(killed, tmp_path):
    (folder, version), fixed = killed, []
    for root in sorted(folder.iterdir()):
        before, result = contents(root), rb.check(root, deep=True)
        assert codes(result) and codes(result) <= {"interrupted-recording", "unencoded-frames"}, result
        fixed.append(rb.convert(root, tmp_path / root.name).output_path)
        assert_recorded(fixed[-1], range(4 if root.name == "resumed" else 3))
        assert not codes(rb.check(fixed[-1])) and contents(root) == before
    assert [view.get("error") for view in trainer_views(version, fixed, tmp_path)] == [None] * len(fixed)


@pytest.mark.parametrize("killed", ["v3.0"], indirect=True)
def test_other_processes_read_recovered_rows_and_frames(killed, tmp_path):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert_recorded(rb.convert(killed[0] / "saving", tmp_path / "out", executor=pool), range(3))
        assert rb.check(killed[0] / "saving", executor=pool).to_dict() == rb.check(killed[0] / "saving").to_dict()


@pytest.mark.parametrize("killed", ["v3.0"], indirect=True)
def test_rows_that_were_cut_off_cost_their_episode_and_are_set_aside(killed, tmp_path):
    root = shutil.copytree(killed[0] / "killed", tmp_path / "in")
    rewrite(PACKED, lambda data: data[:-50])(root)
    rows, lost = (root / PACKED).read_bytes(), {one.code: one.episodes for one in rb.check(root).errors}
    assert lost == {"interrupted-recording": (0, 1), "lost-episodes": (2,)}
    result = rb.write_dataset(root, in_place=True)
    assert_recorded(root, range(2))
    assert (result.removed_path / PACKED).read_bytes() == rows and "1 episode could not (2)" in str(result)


@pytest.mark.parametrize("killed", ["v3.0"], indirect=True)
def test_rows_that_do_not_fit_their_description_are_not_recovered(killed, tmp_path):
    root = shutil.copytree(killed[0] / "killed", tmp_path / "in")
    with editing(root / "meta/stats.json") as stats:
        stats["action"]["min"] = [50, 50]
    with pytest.raises(rb.DamagedError, match=r"interrupted.*3 episodes could not"):
        rb.open_dataset(root)
