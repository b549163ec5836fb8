"""Idle frames: waiting goes, and motion stays."""

import numpy as np
import pytest
from support.helpers import CAMERA, CODECS, POSE, REAL_DATA, assert_holds, editing, read_meta, stored_episodes

import robonb as rb
from robonb.data.idle import busiest_joint, idle_mask
from robonb.data.stillness import Tolerance
from robonb.demo.numbered import numbered_dataset

WRIST = "observation.images.wrist"
STATE = "observation.state"
FRAMES = np.arange(300)


def waiting_robot(root, **settings):
    """12 idle frames at the start, middle and end; an episode that is idle throughout; a joint that only jitters."""
    joint, random = np.r_[[0] * 12, 1:13, [13] * 12, 14:26, [26] * 12] * 100.0, np.random.default_rng(0)
    states = [
        np.stack([signal, np.zeros(60)], 1) + random.normal(0, [1, 0.001], (60, 2)) for signal in (joint, joint * 0)
    ]
    root = numbered_dataset(
        root, [60, 60], columns=[{"observation.state": state, "target": state} for state in states], **settings
    )
    with editing(root / "meta/episodes.jsonl") as lines:
        lines[0]["action_config"] = [{"start_frame": 12, "end_frame": 48, "action_text": "pick"}]
    return root


@pytest.mark.parametrize("codec", ["h264", "av1-gop-2"])
@pytest.mark.parametrize(
    ("where", "kept"),
    [("start", np.r_[8:60]), ("end", np.r_[:52]), ("both", np.r_[8:52]), ("all", np.r_[8:28, 32:52])],
)
def test_trimming_idle_frames(tmp_path, codec, where, kept):
    root = waiting_robot(tmp_path / "in", cameras=[CAMERA, WRIST], **CODECS[codec])
    result = rb.clean(root, trim_idle=where, action_keys="target")
    assert_holds(result, [kept.tolist()])
    assert (result.counters["idle_frames"], result.counters["episodes_dropped"]) == (120 - len(kept), 1)
    [span] = stored_episodes(result)[0]["action_config"]
    assert kept[[span["start_frame"], span["end_frame"]]].tolist() == [12, 48]
    assert read_meta(result, "stats")["frame_index"]["max"] == [len(kept) - 1]


def test_idle_frames_stay_by_default_and_a_steady_velocity_is_not_idle(tmp_path):
    assert rb.clean(waiting_robot(tmp_path / "a"), trim_idle="off").counters["frames_removed"] == 0
    columns = {"observation.state": np.arange(40.0), "velocity": np.ones(40), POSE: np.ones(40)}
    root = numbered_dataset(tmp_path / "b", [40], cameras=[], columns=[columns])
    assert rb.clean(root, trim_idle="all", action_keys="velocity").counters["frames_removed"] == 0


@pytest.mark.parametrize("kind", ["one glitch", "slow ramp", "state under another name"])
def test_motion_is_not_taken_for_idleness(tmp_path, kind):
    signals = [np.arange(900.0) if kind == "slow ramp" else np.sin(np.arange(900) / 9) for _ in range(3)]
    signals[0][300] += 999 * (kind == "one glitch")
    root = numbered_dataset(
        tmp_path / "in",
        [900] * 3,
        cameras=[],
        columns=[{"observation.state": x, "action": np.ones(900)} for x in signals],
    )
    if kind == "state under another name":
        for path in root.glob("data/*/*"):
            with editing(path) as columns:
                columns["observation.position"] = columns.pop("observation.state")
    for episode in rb.open_dataset(root):
        assert not rb.idle_frames(episode, "all")[40:-40].any()


@pytest.mark.parametrize("tight", [1, 0.5])
def test_no_idle_cut_hides_a_movement(tight):
    random, tolerance = np.random.default_rng(0), Tolerance(np.full(2, tight), np.ones(2))
    for _ in range(300):
        speeds = np.repeat(random.choice([0, 0, 0.02, 0.3, 5], (6, 2)), random.integers(1, 40, 6), axis=0)
        signals, margin = np.cumsum(speeds, axis=0), int(random.integers(0, 4))
        idle = idle_mask(signals, tolerance, "all", margin, shortest_pause=5)
        kept = np.flatnonzero(~idle)
        for before, after in zip([0, *kept], [*kept, len(signals) - 1], strict=True):
            assert not idle[before : after + 1].any() or np.ptp(signals[before : after + 1], axis=0).max() <= 1
        ends = [idle_mask(signals, tolerance, where, margin) for where in ("start", "end", "both")]
        assert ((ends[0] | ends[1]) == ends[2]).all() and not (ends[2] & ~idle).any()


def ramp(start, stop):
    return np.clip((FRAMES - start) / (stop - start), 0, 1)


def robot(root, *episodes, actions=None):
    """A 30 fps dataset. Each episode is a list of joints, which are also its actions unless others are given."""
    columns = [{STATE: np.stack(joints, axis=1), "action": np.stack(actions or joints, axis=1)} for joints in episodes]
    return rb.open_dataset(numbered_dataset(root / "in", [300] * len(episodes), cameras=[], columns=columns, fps=30))


def kept(episode, where="all"):
    """The first and last frame that stay. Nothing between them may go."""
    rows = np.flatnonzero(~rb.idle_frames(episode, where))
    assert len(rows) == rows[-1] - rows[0] + 1
    return rows[0], rows[-1]


def tremor(seed, size):
    """Smooth wandering with this standard deviation, like that of an operator's hand."""
    wander = np.convolve(np.random.default_rng(seed).normal(size=308), np.hanning(9), "valid")
    return wander * size / wander.std()


@pytest.mark.parametrize("at", [1, 30, 298])
@pytest.mark.parametrize(
    ("reach", "rest", "tick"), [(1, -1.6, 0.0007), (1, 0, 0.0015), (90, 90, 0.088), (900, 2048, 1)]
)
def test_a_tick_of_a_locked_joint_is_not_motion(tmp_path, reach, rest, tick, at):
    [episode] = robot(tmp_path, [reach * ramp(100, 130), rest + tick * (at <= FRAMES)])
    assert kept(episode) == (97, 133)


def test_a_joint_that_only_flickers_is_not_motion(tmp_path):
    flicker = 0.088 * (np.random.default_rng(0).random(300) < 0.2)
    [episode] = robot(tmp_path, [90 * ramp(100, 130), flicker])
    assert kept(episode) == (97, 133)


SMALL_TASKS = {
    "closes by 4 cm": 0.04 * ramp(130, 250),
    "presses by 2 mm": 0.002 * ramp(130, 250),
    "closes in steps": 0.0013 * np.ceil(30 * ramp(130, 250)),
    "closes under noise": 0.01 * ramp(130, 250) + np.random.default_rng(0).normal(0, 0.0001, 300),
    "scrubs": 0.01 * np.sin(ramp(20, 250) * 40 * np.pi),
    "switches from 0 to 1": 1.0 * (FRAMES >= 250),
    "switches by 4 cm": 0.04 * (FRAMES >= 250),
    "switches for two frames": 1.0 * np.isin(FRAMES, [248, 249]),
}


@pytest.mark.parametrize("reach", [1, 400], ids=["radians", "millimetres"])
@pytest.mark.parametrize("task", SMALL_TASKS)
def test_a_small_joint_that_does_the_task_is_motion(tmp_path, task, reach):
    arm = reach * ramp(100, 130)
    [episode] = robot(tmp_path, [arm, -arm, arm / 2, SMALL_TASKS[task]])
    assert 240 <= kept(episode, "both")[1] <= 253
    if "switches" not in task:
        assert not rb.idle_frames(episode, "all")[100:140].any()


@pytest.mark.parametrize("task", ["closes by 4 cm", "presses by 2 mm", "scrubs", "switches by 4 cm"])
def test_the_tremor_of_an_arm_does_not_hide_a_small_joint(tmp_path, task):
    arm = [ramp(100, 130) + tremor(seed, 0.01) for seed in range(3)]
    [episode] = robot(tmp_path, [*arm, SMALL_TASKS[task]])
    assert 240 <= kept(episode, "both")[1] <= 253


@pytest.mark.parametrize("seed", range(5))
def test_a_trembling_wait_goes_and_the_slow_approach_after_it_stays(tmp_path, seed):
    approach = 0.2 * ramp(60, 180) + 0.8 * ramp(180, 240)
    episodes = [[approach + tremor([seed, at], 0.004), tremor([seed, at, 1], 0.008)] for at in range(4)]
    for episode in robot(tmp_path, *episodes):
        first, last = kept(episode, "both")
        assert 45 <= first <= 90 and 236 <= last <= 250  # by frame 90 the approach has covered 5% of the range


def test_a_small_joint_that_never_rests_is_not_tremor(tmp_path):
    [episode] = robot(tmp_path, [ramp(100, 130), 0.02 * np.sin(FRAMES / 5)])
    assert not rb.idle_frames(episode, "all").any()


def test_a_stale_first_state_does_not_end_the_wait(tmp_path):
    arm = ramp(100, 130)
    [episode] = robot(tmp_path / "stale", [np.r_[0.7, arm[1:]]], actions=[arm])
    assert kept(episode) == (97, 133)
    [episode] = robot(tmp_path / "commanded", [np.r_[0.7, arm[1:]]])
    assert kept(episode, "both") == (0, 133)


def test_a_gripper_without_a_sensor_gets_half_a_second(tmp_path):
    arm = ramp(100, 130)
    [episode] = robot(tmp_path, [arm], actions=[arm, 1.0 * (FRAMES >= 200)])
    assert np.flatnonzero(~rb.idle_frames(episode, "all")).tolist() == [*range(97, 134), *range(196, 215)]


def test_the_busiest_joint_is_named_for_each_end(tmp_path):
    early, late, rest = ramp(0, 20), ramp(280, 299), np.zeros(300)
    root = robot(tmp_path, [early, late], [early, late], [late, early], [rest, rest], actions=[rest]).origins[0].root
    assert busiest_joint(list(rb.open_dataset(root)), "start") == f"{STATE}: joint 0"
    with editing(root / "meta/info.json") as info:
        info["features"][STATE]["names"] = {"motors": ["elbow", "wrist"]}
    episodes = list(rb.open_dataset(root))
    assert [busiest_joint(episodes, where) for where in ("start", "end")] == [f"{STATE}: elbow", f"{STATE}: wrist"]
    assert busiest_joint(episodes[3:]) is None and busiest_joint([]) is None


def test_a_joint_without_values_keeps_the_robot_busy_and_is_named(tmp_path):
    arm = ramp(100, 130)
    [episode] = robot(tmp_path, [arm, np.full(300, np.nan)], actions=[arm])
    assert not rb.idle_frames(episode, "all").any()
    assert busiest_joint([episode]) == f"{STATE}: joint 1"


@pytest.mark.parametrize(
    ("option", "message"),
    [({"where": "middle"}, "middle"), ({"threshold": 2}, "threshold"), ({"margin": -1}, "margin")],
)
def test_bad_options_are_refused(tmp_path, option, message):
    with pytest.raises(rb.ParameterError, match=message):
        rb.idle_frames(robot(tmp_path, [ramp(100, 130)])[0], **option)


@pytest.mark.full
def test_the_cr5_waits_until_its_first_command():
    """Its first state is the last one of the episode before, and its gripper has no sensor."""
    dataset = rb.open_dataset(REAL_DATA / "v21_cr5_av1")
    assert [kept(episode, "both") for episode in dataset] == [(21, 69), (24, 140), (41, 64), (30, 68), (0, 22)]
    for episode in dataset:
        idle, action = rb.idle_frames(episode, "all"), episode["action"]
        assert np.abs(action[idle, :6]).max() < 0.02
        for switch in np.flatnonzero(np.diff(action[:, 6])):
            assert not idle[switch : switch + 6].any()


@pytest.mark.full
@pytest.mark.parametrize(("name", "trimmed"), [("v21_g1_av1_subset", 6), ("v21_g1_rows_100", 90)])
def test_the_g1_loses_its_trembling_start_and_none_of_its_reach(name, trimmed):
    """The right arm reaches by about 1 rad, after a wait of nearly a second."""
    starts = []
    for episode in rb.open_dataset(REAL_DATA / name):
        idle, arm = rb.idle_frames(episode, "all"), episode["action"][:, 7:14]
        rows = np.flatnonzero(~idle)
        starts.append(rows[0])
        for before, after in zip([0, *rows], [*rows, len(idle) - 1], strict=True):
            if idle[before : after + 1].any():
                assert np.ptp(arm[before : after + 1], axis=0).max() < 0.05
    assert np.count_nonzero(starts) >= trimmed and np.median(starts) >= 12


@pytest.mark.full
@pytest.mark.parametrize(("name", "fps"), [("v20_gr00t_gr1_sim", None), ("rlds_bridge_octo/bridge_dataset", 5)])
def test_robots_that_never_wait_lose_nothing(name, fps):
    episodes = list(rb.open_dataset(REAL_DATA / name, fps=fps))
    assert not any(rb.idle_frames(episode, "all").any() for episode in episodes)
    assert busiest_joint(episodes, "all").startswith("action: ")
