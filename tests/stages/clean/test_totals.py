"""Frames in are frames out plus each reason: in the summary, the counters and the tables alike."""

import itertools
import re
import shutil

import numpy as np
import pytest
from support.helpers import POSE, table_path, video_path

import robonb as rb
from robonb.demo.numbered import numbered_dataset, paint_number
from robonb.demo.recorder import record_video

MOTION = np.r_[[0] * 12, 1:19].astype(np.float32)
LIVE = np.arange(1, 31, dtype=np.float32)
DROPOUT = np.r_[1:19, [18] * 3, [0] * 4, 26:31].astype(np.float32)
POSES = [DROPOUT, LIVE, LIVE * 0, DROPOUT, LIVE, LIVE]  # episode 3 is discarded, and 5 is damaged
OPTIONS = {
    "select": {"exclude_episodes": 4},
    "edit": {"edits": [{"drop_frames": {0: "28-29"}}, {"shift": {"names": "action", "by": 1}}]},
    "trim": {"trim_idle": "both", "idle_margin": 0, "split_at_gaps": True},
    "stride": {"stride": 3, "actions": "last"},
}
COMBINATIONS = [names for count in range(5) for names in itertools.combinations(OPTIONS, count)]
REASONS = {
    "idle": "frames removed as idle",
    "zero": "frames with a zero pose",
    "frozen": "frames with a frozen pose",
    "skipped_by_stride": "frames skipped by the stride",
    "without_video": "frames without readable video",
}


def recording(root, **settings):
    columns = [{POSE: poses, "action": MOTION, "observation.state": MOTION} for poses in POSES]
    numbered_dataset(root, [30] * 6, columns=columns, info={"discarded_episode_indices": [3]}, **settings)
    table_path(root, 5).unlink()
    return root


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return recording(tmp_path_factory.mktemp("totals") / "in", cameras=[])


def assert_summary_agrees(result, counts):
    line = re.search(r"Frames: (\d+) given, (\d+) written, (\d+) left out\n((?:  .*\n)+)", result.summary())
    stated = {f"frames {words}": int(count) for count, words in re.findall(r"(\d+) ([a-z ]+)", line[4])}
    assert int(line[3]) == sum(stated.values())
    assert {"frames given": int(line[1]), "frames written": int(line[2]), **stated} == counts
    assert sum(map(int, re.findall(r"\((\d+) frames\) as", result.summary()))) == counts["frames written"]


def assert_cleaning_agrees(result, counts):
    table, counters = result.episodes, result.counters
    parts = table.reindex(columns=["kept", "left_out_with_episode", *REASONS], fill_value=0)
    assert parts.sum(axis=1).equals(table["frames"]) and (parts >= 0).all(axis=None)
    assert parts["kept"].sum() == counters["frames_written"] == counts["frames written"]
    assert {words: parts[name].sum() for name, words in REASONS.items()} == {
        words: counts.get(words, 0) for words in REASONS.values()
    }
    whole = counts.get("frames in discarded episodes", 0) + counts.get("frames in damaged episodes", 0)
    assert parts["left_out_with_episode"].sum() == whole and counters["total_frames"] == table["frames"].sum() - whole
    removed = [counters[name] for name in ("idle_frames", "zero_frames", "frozen_leadin_frames")]
    assert removed == parts[["idle", "zero", "frozen"]].sum().tolist() and sum(removed) == counters["frames_removed"]
    assert f"Stale frames: {sum(removed[1:])} of 180" in result.summary()


def assert_totals_agree(result):
    counts = result.frame_counts
    given, *parts = counts.values()
    assert given == sum(parts) == 180 and min(parts) > 0
    assert result.overview.groupby("side")["frames"].sum().to_dict() == {"before": 180, "after": parts[0]}
    assert sum(rb.open_dataset(part).total_frames for part in result.parts.values()) == parts[0]
    assert_summary_agrees(result, counts)
    if hasattr(result, "counters"):
        assert_cleaning_agrees(result, counts)
    else:
        assert result.episodes["frames"].sum() == parts[0]


@pytest.mark.parametrize("job", [rb.clean, rb.convert], ids=["clean", "convert"])
@pytest.mark.parametrize("names", COMBINATIONS, ids=lambda names: "+".join(names) or "plain")
def test_totals_agree(root, tmp_path, job, names):
    options = {name: value for one in names for name, value in OPTIONS[one].items()}
    assert_totals_agree(job(root, tmp_path / "out", skip_broken=True, **options))


@pytest.mark.parametrize(
    "options",
    [
        {"val_fraction": 0.4},
        {"remove_discarded": False, "remove_stale_smpl": False},
        {"edits": [{"resample": {"stride": 2, "actions": "last"}}, {"select": "0-3"}]},
        {"edits": [{"drop_frames": {1: "10-11"}}, "split_at_gaps"]},
        {"in_place": True, **OPTIONS["edit"], **OPTIONS["stride"], **OPTIONS["select"]},
        pytest.param({"format": "rlds", "trim_idle": "start"}, marks=[pytest.mark.extras, pytest.mark.full]),
    ],
    ids=lambda options: "+".join(options),
)
def test_totals_agree_with_other_options(root, tmp_path, options):
    assert_totals_agree(rb.clean(shutil.copytree(root, tmp_path / "in"), skip_broken=True, **options))


def test_each_reason_gets_its_own_frames(tmp_path):
    root = recording(tmp_path / "in")
    record_video(video_path(root, 1), [paint_number(1000 + row) for row in range(29)])
    result = rb.clean(root, skip_broken=True, exclude_episodes=4, edits=[{"drop_frames": {0: "28-29"}}])
    assert result.frame_counts == {
        "frames given": 180,
        "frames written": 21 + 29,
        "frames in episodes that were not selected": 30,
        "frames removed by edits": 2,
        "frames in discarded episodes": 30,
        "frames in damaged episodes": 30,
        "frames with a zero pose": 4 + 30,
        "frames with a frozen pose": 3,
        "frames without readable video": 1,
    }
    assert_totals_agree(result)
