import json
import tracemalloc

import numpy as np
import pytest
from support.helpers import VERSIONS, contents
from support.openpi_stats import assert_same_stats, through_lerobot

import robonb as rb
from robonb.data.statistics.streamed import FirstPass, SecondPass
from robonb.demo.numbered import numbered_dataset

JOINTS = ["pan", "lift", "gripper"]


def arm(root, lengths=(12, 3, 20), **settings):
    random = np.random.default_rng(0)
    columns = [
        {name: random.normal(1, 2, (length, 3)).astype(np.float32) for name in ("observation.state", "action")}
        for length in lengths
    ]
    dataset = rb.open_dataset(numbered_dataset(root, lengths, columns=columns, **settings))
    return dataset.name_joints("action", JOINTS).name_joints("observation.state", JOINTS)


def sample_by_sample(episodes, chunk, mask):
    seen = {"state": [], "actions": []}
    for episode in episodes:
        actions = episode["action"]
        for frame, state in enumerate(episode["observation.state"]):
            seen["state"].append(state)
            for step in range(chunk):
                seen["actions"].append(actions[min(frame + step, len(episode) - 1)] - state * np.array(mask))
    stats = {}
    for key, rows in seen.items():
        values = np.array(rows, np.float64)
        q01, q99 = np.quantile(values, [0.01, 0.99], axis=0)
        stats[key] = {"mean": values.mean(0), "std": values.std(0), "q01": q01, "q99": q99}
    return stats


def stored(result):
    return json.loads(result.path.read_text())["norm_stats"]


@pytest.mark.full
@pytest.mark.parametrize("version", VERSIONS)
def test_the_values_are_those_that_openpi_gets_from_lerobot(tmp_path, version):
    view = arm(tmp_path / "in").drop_frames({0: [4, 5]}).scale("action", 0.5)
    result = rb.norm_stats(view, tmp_path / "assets", action_chunk_size=8, delta_joints=["pan", "lift"])
    written = rb.write_dataset(view, tmp_path / "out", version).path
    assert_same_stats(stored(result), through_lerobot(version, written, 8, [True, True, False])["norm_stats"])


@pytest.mark.parametrize("joints", [None, "lift", [1], slice(1, 2), (False, True, False)])
def test_chunks_and_deltas_of_the_kept_episodes_need_no_video(tmp_path, joints, monkeypatch):
    monkeypatch.setattr("robonb.stages.norm_stats.job._BLOCK_VALUES", 100)
    view = arm(tmp_path / "in", [12, 3, 9, 20], info={"discarded_episode_indices": [2]})
    for video in (tmp_path / "in").rglob("*.mp4"):
        video.unlink()
    result = rb.norm_stats(view, tmp_path / "assets", action_chunk_size=5, delta_joints=joints)
    mask = (False, joints is not None, False)
    assert result.delta_mask == mask and "Left out 1 discarded episode" in result.summary()
    assert_same_stats(stored(result), sample_by_sample(view[[0, 1, 3]], 5, mask))
    assert rb.norm_stats(view, tmp_path / "all", remove_discarded=False).frames == 44


def test_columns_are_found_or_named(tmp_path):
    view = arm(tmp_path / "in", cameras=[])
    expected = rb.norm_stats(view, tmp_path / "a").norm_stats
    assert (
        rb.norm_stats(view.rename({"action": "actions", "observation.state": "state"}), tmp_path / "b").norm_stats
        == expected
    )
    other = view.rename({"observation.state": "qpos"})
    with pytest.raises(rb.ParameterError, match="Give state_keys, from: qpos"):
        rb.norm_stats(other, tmp_path / "c")
    joined = rb.norm_stats(other, tmp_path / "c", state_keys="qpos", action_keys="action,qpos").norm_stats
    assert joined["state"] == expected["state"] and joined["actions"]["q99"][:3] == expected["actions"]["q99"]


@pytest.mark.extras
def test_droid_gets_what_its_own_job_measures(tmp_path):
    from robonb.demo.droid import droid_demo

    root = droid_demo(lengths=[30, 20])
    job = rb.prepare_droid(root, output_dir=tmp_path / "job", batch_size=10, success_only=False, filter_idle=False)
    result = rb.norm_stats(root, tmp_path / "any", action_chunk_size=16, delta_joints=range(7))
    for key, stats in job.norm_stats.items():
        for name, values in stats.items():
            np.testing.assert_allclose(result.norm_stats[key][name], values, atol=1e-6)


def test_what_would_give_wrong_statistics_is_refused(tmp_path):
    view, output = arm(tmp_path / "in", cameras=[]), tmp_path / "assets"
    with_nan = view.with_column("action", lambda episode: episode["action"] * [1, np.nan, 1][episode.episode_index])
    for dataset, joints, message in [
        (view, "elbow", "elbow"),
        (view.select_joints("action", [1, 0, 2]), "pan", "joint 1 of the action, but joint 0 of the state"),
        (view.select_joints("observation.state", [0]), "lift", "the state has only 1"),
        (view.annotate({"discarded": True}), None, "no frame to measure"),
        (with_nan, None, "episode 1.*NaN"),
    ]:
        with pytest.raises(rb.RobonbError, match=message):
            rb.norm_stats(dataset, output, delta_joints=joints)
    assert not (output / "norm_stats.json").exists()


def test_earlier_statistics_and_the_source_are_protected(tmp_path):
    view, output = arm(tmp_path / "in", cameras=[]), tmp_path / "assets"
    before = contents(tmp_path / "in")
    output.mkdir()
    (output / "norm_stats.json").write_text("of a trained model")
    for folder, message in [(output, "overwrite=True"), (tmp_path / "in/meta", "inside the input")]:
        with pytest.raises(rb.OutputError, match=message):
            rb.norm_stats(view, folder)
    assert "Moved 1 file aside" in rb.norm_stats(view, output, overwrite=True).summary()
    assert rb.norm_stats(view[:1], output, overwrite=True).frames == 12
    assert [path.read_text() for path in tmp_path.glob("assets.removed-*/*")] == ["of a trained model"]
    assert contents(tmp_path / "in") == before


def test_memory_does_not_grow_with_the_frames(tmp_path):
    view, peaks = arm(tmp_path / "in", [4000], cameras=[]), []
    rb.norm_stats(view, tmp_path / "warm")
    for copies in (1, 20):
        tracemalloc.start()
        rb.norm_stats(view[[0] * copies], tmp_path / str(copies), delta_joints="pan")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 4e6  # all values of one joint would take 16 MB


@pytest.mark.parametrize("count", [1, 2, 101, 5000])
def test_two_passes_give_exact_quantiles(count):
    noise = np.random.default_rng(count).normal(0, 1, count)
    values = np.float32([noise, 1000 + noise / 100, noise * 1e30, noise * 1e-42, noise.round(), noise * 0, -abs(noise)])
    blocks = np.array_split(values, min(count, 3), axis=1)
    first = FirstPass(len(values))
    for block in blocks:
        first.add(block)
    second = SecondPass(first, ["q01", "q50", "q99"])
    for block in blocks:
        second.add(block)
    wide = values.astype(np.float64)
    found = [second.stats()[name] for name in ("q01", "q50", "q99", "std")]
    np.testing.assert_allclose(found, [*np.quantile(wide, [0.01, 0.5, 0.99], axis=1), wide.std(1)], rtol=1e-9)


@pytest.mark.parametrize(
    ("mask", "whole"), [([], [False, False]), ([False, False], [False, False]), ([True], [True, False])]
)
def test_every_mask_that_openpi_takes_is_taken(tmp_path, mask, whole):
    root = numbered_dataset(tmp_path / "in", cameras=[])
    assert list(rb.norm_stats(root, tmp_path / "out", delta_joints=mask).delta_mask) == whole
