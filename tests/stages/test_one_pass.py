"""What clean and convert share: the order of their stages, their inputs, writing in place, and their reports."""

import numpy as np
import pytest
from support.helpers import CAMERA, POSE, assert_holds, contents, editing, numbers_of, table_path, with_dropouts
from support.jobs import run_job, shown_as

import robonb as rb
from robonb.demo.numbered import numbered_dataset, read_numbers
from robonb.viz.reports.clean import frames_around_cuts, timeline
from robonb.viz.reports.convert import edited_cameras

STATE = "observation.state"
both_jobs = pytest.mark.parametrize("job", [rb.clean, rb.convert], ids=["clean", "convert"])


def rows_only(root, lengths, **settings):
    return numbered_dataset(root, lengths, cameras=[], **settings)


@both_jobs
def test_one_pass_selects_trims_and_converts(tmp_path, job):
    target = np.r_[[0.0] * 20, 1:21]
    root = numbered_dataset(tmp_path / "in", [40] * 4, columns=[{STATE: target, "target": target}] * 4)
    options = {"trim_idle": "start", "idle_margin": 0, "action_keys": "target", "format": "v3.0", "height": 32}
    edits = [{"drop_frames": {3: "30-39"}}, {"select": "1-3"}]
    result = job(root, exclude_episodes=2, edits=edits, relabel={3: "pour"}, **options)
    assert_holds(result, [list(range(1019, 1040)), list(range(3019, 3030))], ["place", "pour"])
    assert "Idle frames: 38\n" in result.summary() and "not selected: in episodes 0, 2" in result.summary()
    assert result.overview[["episodes", "frames", "cameras"]].values.tolist() == [
        [4, 160, "top 96x64"],
        [2, 32, "top 48x32"],
    ]


def test_the_summary_names_the_joint_that_kept_the_robot_busy(tmp_path):
    root = rows_only(tmp_path / "in", [40], columns=[{STATE: np.zeros(40), "target": np.arange(40.0)}])
    summary = rb.clean(root, trim_idle="both", action_keys="target", in_place=True).summary()
    assert "Idle frames: 0 (the robot was kept busy by target)" in summary
    assert "Idle" not in rb.clean(root).summary()


@pytest.mark.parametrize(
    ("edits", "options", "kept"),
    [
        ([{"resample": {"stride": 2, "actions": "first"}}], {}, [0, 4, 6]),
        ([{"drop_columns": POSE}], {}, [0, 1, 2, 4, 5, 6, 7]),
        ([{"rename": {POSE: "pose"}}], {"pose_column": "pose"}, [0, 1, 2, 4, 5, 6, 7]),
        ([{"drop_frames": {0: "6-7"}}], {"stride": 2, "actions": "first"}, [0, 2, 4]),
    ],
)
def test_no_edit_hides_a_dropout(tmp_path, edits, options, kept):
    result = rb.clean(with_dropouts(tmp_path / "in", [8], [(3, 4)])[0], edits=edits, **options)
    assert_holds(result, [kept])
    assert len(result.cuts) == 1 and frames_around_cuts(result).image.width


def test_the_job_and_the_detector_judge_a_cleaned_merge_alike(tmp_path):
    tracked = with_dropouts(tmp_path / "a", [4, 4], [(2, 3), (0, 4)], cameras=[])[0]
    untracked = with_dropouts(tmp_path / "b", [3], [(0, 3)], cameras=[], first=5000)[0]
    kept = [[0, 1, 3], [5000, 5001, 5002]]
    assert_holds(week := rb.clean([tracked, untracked], tmp_path / "week"), kept)
    assert_holds(rb.clean(week), kept)
    assert list(map(len, rb.concat([tracked, untracked]).drop_frames(rb.stale_frames))) == [3, 3]


def test_cameras_and_size_make_inputs_agree(tmp_path):
    one = numbered_dataset(tmp_path / "a", [4], cameras=[CAMERA, "observation.images.wrist"])
    two = rb.write_dataset(numbered_dataset(tmp_path / "raw", [4], first=1000), tmp_path / "b", size=(32, 48))
    assert_holds(rb.convert([one, two], tmp_path / "out", cameras="top", height=32), numbers_of([4, 4]))


@both_jobs
def test_inputs_may_be_paths_datasets_views_and_episodes(tmp_path, job):
    monday = rb.open_dataset(rows_only(tmp_path / "a", [3, 3, 3]))
    tuesday = rows_only(tmp_path / "b", [2], first=5000)
    result = job([monday[2][1:], tuesday, monday[:2]], tmp_path / "out")
    assert_holds(result, [[2001, 2002], [5000, 5001], *numbers_of([3, 3])])
    assert_holds(job(monday[1:], exclude_episodes=1), [[2000, 2001, 2002]])
    twice = job(rb.concat([monday[0], monday[0]]), tmp_path / "twice")
    assert [[written.number for written in outputs] for outputs in twice.outputs.values()] == [[0], [1]]


def test_repeated_frames_are_judged_after_the_selection(tmp_path):
    monday = rows_only(tmp_path / "monday", [3, 3])
    copy = rb.convert(monday, episodes=1)
    with pytest.raises(rb.ParameterError, match="both hold frames of episode 1 of monday"):
        rb.convert([monday, copy], tmp_path / "out")
    result = rb.convert([monday, copy], tmp_path / "out", edits=[{"select": 0, "only": "monday"}])
    assert_holds(result, numbers_of([3, 3]))


@both_jobs
def test_the_same_command_never_edits_twice(tmp_path, job):
    root = rows_only(tmp_path / "in", [2] * 4)
    job(root, in_place=True, exclude_episodes="1")
    before = contents(root)
    for given in (root, rb.open_dataset(root)):
        with pytest.raises(rb.OutputError, match="same command had already"):
            job(given, in_place=True, exclude_episodes=[1], num_workers=1, skip_broken=True)
    assert contents(root) == before
    assert_holds(job(root, in_place=True, exclude_episodes=1, overwrite=True), [[0, 1], [3000, 3001]])
    job(root, in_place=True, edits=[{"rename": {STATE: "state"}}])
    with pytest.raises(rb.OutputError, match="same command had already"):
        job(root, in_place=True, edits="- rename: {observation.state: state}")


def test_adding_to_the_first_input(tmp_path):
    big = numbered_dataset(tmp_path / "big", [3, 3])
    days = [
        numbered_dataset(tmp_path / f"day{at}", [3], first=1000 * at, cameras=["observation.images.cam"])
        for at in (2, 3)
    ]
    edits = [{"rename": {"cam": "top"}}]
    for given in (tmp_path / "*", rb.concat([big, rb.open_dataset(days[0]).rename({"cam": "top"})])):
        with pytest.raises(rb.ParameterError, match="name that one itself"):
            rb.convert(given, in_place=True, edits=edits)
    with pytest.raises(rb.ParameterError, match=r"rb.convert\(\[big, cleaned\], in_place=True\)"):
        rb.clean([big, days[0]], in_place=True)
    for day in days:
        rb.convert([big, day], in_place=True, edits=edits)
    for day in days:
        with pytest.raises(rb.RobonbError, match=r"both hold frames|same command had already"):
            rb.convert([big, day], in_place=True, edits=edits)
    assert_holds(big, numbers_of([3] * 4))


@both_jobs
@pytest.mark.parametrize("damage", ["no rows", "wrong length"])
def test_a_damaged_episode_stops_no_edit_and_moves_no_position(tmp_path, job, damage):
    root = rows_only(tmp_path / "in", [6, 6, 6])
    if damage == "no rows":
        table_path(root, 0).write_bytes(b"")
    else:
        with editing(root / "meta/episodes.jsonl") as lines:
            lines[0]["length"] = 10**9
    edits = """
    - with_column: {name: delta, difference: [action, observation.state]}
    - shift: {names: delta, by: 1}
    - drop_frames: {0: 3, 2: 0-1}
    - relabel: {1: pour}
    """
    options = {"edits": edits, "stride": 2, "actions": "first", "split_at_gaps": True}
    with pytest.raises(rb.DamagedError, match="episode 0"):
        job(root, **options)
    result = job(root, **options, skip_broken=True)
    assert_holds(result, [[1000, 1002, 1004], [2002, 2004]], ["pour", "pick"])
    assert "damaged: in episode 0" in result.summary() and len(result.episodes) and timeline(result).image.width


def test_action_keys_join_only_for_convert_and_only_when_they_serve_nothing_else(tmp_path):
    root = rows_only(tmp_path / "in", [8], columns=[{"target": np.arange(8.0)}])

    def action_width(job, **options):
        return rb.open_dataset(job(root, action_keys="target", overwrite=True, **options)).features["action"]["shape"]

    assert action_width(rb.convert) == [1]
    for job in (rb.clean, rb.convert):
        assert action_width(job, trim_idle="end") == [2]
        assert action_width(job, stride=2, actions={"action": "last", "target": "sum"}) == [2]
    with pytest.raises(rb.ParameterError, match="use convert"):
        action_width(rb.clean)


@both_jobs
def test_a_dry_run_says_what_the_real_run_would_though_the_output_exists(tmp_path, job):
    root, _ = with_dropouts(tmp_path / "in", info={"discarded_episode_indices": [1]})
    options = {"edits": [{"map_frames": {"flip": "vertical"}}], "val_fraction": 0.5}
    real = job(root, **options)
    before, dry = contents(tmp_path), job(root, **options, dry_run=True)
    *same, more = dry.summary().replace("Would write", "Wrote").splitlines()
    assert same == real.summary().splitlines() and "needs overwrite=True" in more and contents(tmp_path) == before
    assert dry.overview.equals(real.overview) and edited_cameras(dry).image == edited_cameras(real).image


def test_the_report_has_both_frames_after_a_write_in_place(tmp_path):
    root = numbered_dataset(tmp_path / "in", [9], cameras=[CAMERA, "observation.images.wrist"])
    result = rb.convert(root, in_place=True, edits=[{"map_frames": {"rotate": 180, "cameras": "wrist"}}])
    [sample] = result.record.camera_samples
    assert read_numbers(np.stack([sample.pictures[0], sample.pictures[1][::-1, ::-1]])) == [4, 4]
    assert result.overview["frames"].tolist() == [9, 9]


WEEK = """
- rename: {cam_high: top}
- drop_columns: [observation.effort]
- resample: {fps: 25, actions: first}
- select_joints: {column: observation.state, joints: [shoulder, elbow]}
- scale: {columns: [observation.state], by: degrees_to_radians}
  only: wednesday
- map_frames: {resize: {height: 64, width: 96}, cameras: top}
"""


def test_three_days_that_differ_become_one_set_with_one_command(tmp_path):
    angles = np.stack([np.linspace(0, 1, 12), np.linspace(-2, 0, 12)], 1).astype(np.float32)
    tuesday = {"cameras": ["observation.images.cam_high"], "fps": 50, "first": 1000}
    days = {
        "monday": ({"fps": 25}, {STATE: angles}, ["shoulder", "elbow"]),
        "tuesday": (tuesday, {STATE: angles[:, ::-1], "observation.effort": angles}, ["elbow", "shoulder"]),
        "raw": ({"fps": 25, "first": 2000}, {STATE: np.degrees(angles)}, ["shoulder", "elbow"]),
    }
    for name, (settings, columns, joints) in days.items():
        with editing(numbered_dataset(tmp_path / name, [12], columns=[columns], **settings) / "meta/info.json") as info:
            info["features"][STATE]["names"] = joints
    rb.write_dataset(tmp_path / "raw", tmp_path / "wednesday", "v3.0", size=(128, 192))
    (tmp_path / "week.yaml").write_text(WEEK)

    parameters = ["-p", "dataset_path", "*day", "-p", "output_path", "week", "-p", "edits", "week.yaml"]
    code, shown, outputs = run_job("convert", tmp_path, *parameters)
    assert code == 0, shown
    assert_holds(tmp_path / "week", [list(range(12)), list(range(1000, 1012, 2)), list(range(2000, 2012))])
    week = rb.open_dataset(tmp_path / "week")
    assert np.allclose(np.concatenate([one[STATE] for one in week]), np.concatenate([angles, angles[::2], angles]))
    assert (week.fps, week.cameras, week[2].frames("top").shape) == (25, [CAMERA], (12, 64, 96, 3))
    assert "top 192x128" in "".join(shown_as(outputs, "text/html")) and len(shown_as(outputs, "image/jpeg")) == 1


def test_the_edits_that_a_refusal_suggests_work_when_pasted(tmp_path):
    one = numbered_dataset(tmp_path / "a/data", [4], info={"script_config": {"rate": 50, "mode": "off", "gain": 1e-7}})
    other = {"cameras": ["observation.images.cam_top"], "fps": 60, "columns": [{"effort": np.ones(4)}]}
    raw = numbered_dataset(tmp_path / "raw", [4], first=1000, info={"script_config": {"rate": 25}}, **other)
    two = rb.write_dataset(raw, tmp_path / "b/data", size=(128, 192))
    with pytest.raises(rb.MergeError) as refusal:
        rb.convert([one, two], tmp_path / "out")
    (tmp_path / "edits.yaml").write_text(str(refusal.value).partition("`edits` file:\n")[2].partition("\n\n")[0])
    result = rb.convert([one, two], tmp_path / "out", edits=tmp_path / "edits.yaml")
    assert list(map(len, rb.open_dataset(result))) == [4, 2] and rb.open_dataset(result).fps == 30


def test_an_episode_whose_poses_cannot_be_read_is_never_written_unjudged(tmp_path):
    root, kept = with_dropouts(tmp_path / "in")
    with editing(table_path(root, 2)) as columns:
        del columns[POSE]
    result = rb.clean(root, edits=[{"drop_columns": POSE}], skip_broken=True)
    assert_holds(result, kept[:2])
    assert result.notes[0].endswith(f"(episode 2): column {POSE} is missing")
