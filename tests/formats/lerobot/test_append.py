"""Adding to a dataset in place gives what a full merge gives, and copies none of the dataset's video."""

import errno
import itertools
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from support.helpers import (
    REPO,
    VERSIONS,
    assert_holds,
    contents,
    dataset_in,
    editing,
    numbers_of,
    read_lines,
    read_meta,
    stored_episodes,
    stored_rows,
    stored_tasks,
)
from support.oracles import assert_lerobot_sees, converted_by_lerobot, lerobot_reads, run_oracle

import robonb as rb
from robonb.demo.numbered import CAMERA, numbered_dataset
from robonb.formats.lerobot.read.metadata import read_episode_stats

BIG, TODAY = numbers_of([12, 20, 16]), numbers_of([9, 7], 5000)


def written(root, version, **settings):
    """A dataset as robonb writes it."""
    return rb.write_dataset(numbered_dataset(root.with_name(f"raw_{root.name}"), **settings), root, version).path


def recorded_today(folder, **settings):
    return numbered_dataset(folder / "today", [9, 7], ["wipe", "pick"], first=5000, **settings)


def inodes(root, pattern="videos/**/*.mp4"):
    return {(path.relative_to(root), path.stat().st_ino) for path in root.glob(pattern)}


def without_pointers(entries):
    pointers = ("data/", "videos/")
    return [{key: value for key, value in entry.items() if not key.startswith(pointers)} for entry in entries]


def assert_reads_alike(appended, merged):
    assert stored_rows(appended).equals(stored_rows(merged))
    assert stored_tasks(appended) == stored_tasks(merged)
    assert without_pointers(stored_episodes(appended)) == without_pointers(stored_episodes(merged))
    for name in ("info", "stats"):
        assert read_meta(appended, name) == read_meta(merged, name)
    if read_meta(merged)["codebase_version"] == "v2.1":
        assert read_lines(appended / "meta/episodes_stats.jsonl") == read_lines(merged / "meta/episodes_stats.jsonl")
    for ours, theirs in zip(rb.open_dataset(appended), rb.open_dataset(merged), strict=True):
        assert all((ours.frames(camera) == theirs.frames(camera)).all() for camera in theirs.cameras)


def drawn_day(draw, root, first, info):
    lengths = [draw.randint(1, 9) for _ in range(draw.randint(1, 4))]
    tasks = draw.sample(["pick", "place", "wipe", "pour"], draw.randint(1, 3))
    if draw.random() < 0.4:
        info = info | {"splits": {"train": "0:1", "val": f"1:{len(lengths)}"}, "discarded_episode_indices": [0]}
    numbered_dataset(root, lengths, tasks, first, info=info)
    with editing(root / "meta/episodes.jsonl") as entries:
        for entry in entries:
            entry |= draw.choice([{}, {"success": True}, {"rating": 3}, {"rating": "good"}])
    return root, numbers_of(lengths, first)


@pytest.mark.parametrize("seed", range(6))
def test_appends_equal_full_merges(tmp_path, seed):
    draw, version = random.Random(seed), VERSIONS[seed % 2]
    info = {"chunks_size": draw.choice([2, 1000])} | draw.choice([{}, {"video_files_size_in_mb": 0.008}])
    big, numbers = drawn_day(draw, tmp_path / "monday", 0, {"chunks_size": 1000})
    if seed:
        big = rb.write_dataset(rb.open_dataset(big).with_info(**info), tmp_path / "big", version).path
    for day in (1, 2):
        today, added = drawn_day(draw, tmp_path / f"day{day}", 5000 * day, {})
        if draw.random() < 0.5:
            today = rb.write_dataset(today, tmp_path / f"packed{day}", "v3.0").path
        merged = rb.convert([big, today], tmp_path / f"merged{day}").output_path
        videos, tables, before = inodes(big), inodes(big, "data/*/*"), contents(today)
        result = rb.convert([big, today], in_place=True)
        numbers += added
        assert_holds(big, numbers)
        assert_reads_alike(big, merged)
        assert videos < inodes(big) and (tables < inodes(big, "data/*/*")) == (seed > 0 or day > 1)
        assert contents(today) == before and not result.parts[""].removed_path
        assert all(path.stat().st_nlink == 1 for path in big.rglob("*.*") if path.is_file())
    assert not rb.check(big).errors


@pytest.mark.parametrize("version", VERSIONS)
def test_an_append_is_made_once_and_the_dataset_is_never_replaced_afterwards(tmp_path, version):
    big, today = written(tmp_path / "big", version), recorded_today(tmp_path)
    view, lines, before = rb.open_dataset(today), read_lines(big / "meta/provenance.jsonl"), contents(big)
    dry = rb.convert([big, today], in_place=True, dry_run=True)
    assert contents(big) == before and rb.convert([big, today], in_place=True).notes == dry.notes
    assert read_lines(big / "meta/provenance.jsonl")[:3] == lines
    with pytest.raises(rb.RobonbError, match=r"both hold frames|already"):
        rb.convert([big, today], in_place=True)
    with pytest.raises(rb.OutputError, match="never replaced"):
        rb.convert(today, big, overwrite=True)
    assert_holds(big, BIG + TODAY)
    assert_holds(rb.write_dataset(view, tmp_path / "copy").path, TODAY)


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("has_links", [True, False])
def test_modes_and_other_files_survive(tmp_path, monkeypatch, version, has_links):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    big, today = written(tmp_path / "big", version), recorded_today(tmp_path)
    (big / "README.md").write_text("ours")
    private = [big / "README.md", big / "meta/info.json", min(big.rglob("*.mp4")), min(big.glob("data/*/*"))]
    for path in private:
        path.chmod(0o600)
    modes, videos = {path: path.stat().st_mode for path in today.rglob("*")}, inodes(big)
    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    rb.convert([big, today], in_place=True)
    assert_holds(big, BIG + TODAY)
    assert (videos < inodes(big)) == has_links and (big / "README.md").read_text() == "ours"
    assert {path.stat().st_mode & 0o777 for path in private} == {0o600}
    assert {path: path.stat().st_mode for path in modes} == modes


@pytest.mark.parametrize("version", VERSIONS)
def test_added_episodes_take_the_datasets_codec(tmp_path, version):
    big = written(tmp_path / "big", version, lengths=[5], encoder="mpeg4")
    videos = inodes(big)
    rb.convert([big, recorded_today(tmp_path)], in_place=True)
    assert_holds(big, [list(range(5)), *TODAY])
    assert videos < inodes(big) and read_meta(big)["features"][CAMERA]["info"]["video.codec"] == "mpeg4"


@pytest.mark.parametrize("version", VERSIONS)
def test_a_dataset_that_was_changed_by_hand_is_mended(tmp_path, version):
    big, today = written(tmp_path / "big", version), recorded_today(tmp_path)
    with editing(min(big.glob("data/*/*"))) as columns:
        columns["index"] = [0] * len(columns["index"])
    videos, merged = inodes(big), rb.convert([big, today], tmp_path / "merged").output_path
    rb.convert([big, today], in_place=True)
    assert_holds(big, BIG + TODAY)
    assert_reads_alike(big, merged)
    assert videos < inodes(big)


@pytest.mark.parametrize("version", VERSIONS)
def test_an_added_episode_without_a_finite_value_borrows_statistics_as_in_a_merge(tmp_path, version):
    big = written(tmp_path / "big", version, lengths=[4], columns=[{"force": np.arange(4.0)}])
    today = numbered_dataset(tmp_path / "today", [3], first=5000, columns=[{"force": np.full(3, np.nan)}])
    merged = rb.convert([big, today], tmp_path / "merged").output_path
    rb.convert([big, today], in_place=True)
    assert dict(read_episode_stats(big, version, ["force"]))[1]["force"]["mean"] == [1.5]
    assert read_meta(big, "stats") == read_meta(merged, "stats")


def test_a_kept_file_that_is_copied_wrongly_stops_the_swap(tmp_path, monkeypatch):
    big, today = written(tmp_path / "big", "v2.1"), recorded_today(tmp_path)
    before = contents(big)
    monkeypatch.setattr(os, "link", lambda source, target: shutil.copyfile(max(Path(source).parent.iterdir()), target))
    with pytest.raises(rb.OutputError, match="differs from"):
        rb.convert([big, today], in_place=True)
    assert contents(big) == before


@pytest.mark.parametrize("version", VERSIONS)
def test_edits_in_the_same_run_reach_the_first_input(tmp_path, version):
    big = written(tmp_path / "big", version)
    rb.convert([big, recorded_today(tmp_path)], in_place=True, relabel="tidy")
    assert_holds(big, BIG + TODAY, ["tidy"] * 5)


@pytest.mark.parametrize("version", VERSIONS)
def test_damage_in_either_input_changes_nothing(tmp_path, version):
    big, today = written(tmp_path / "big", version), recorded_today(tmp_path)
    for path in today.rglob("*.mp4"):
        path.write_bytes(path.read_bytes()[:200])
    before = contents(big)
    with pytest.raises(rb.DamagedError):
        rb.convert([big, today], in_place=True)
    assert contents(big) == before
    assert len(rb.convert([big, today], in_place=True, skip_broken=True).parts[""].skipped) == 2
    assert_holds(big, BIG)
    max(big.rglob("*.mp4")).unlink()
    before = contents(big)
    with pytest.raises(rb.DamagedError):
        rb.convert([big, numbered_dataset(tmp_path / "sound", first=9000)], in_place=True)
    assert contents(big) == before


def test_an_edit_in_place_links_the_videos_that_stay_whole(tmp_path):
    root = numbered_dataset(tmp_path / "set")
    last = max(root.rglob("*.mp4"))
    last.chmod(0o640)
    inode = last.stat().st_ino
    rb.write_dataset(rb.open_dataset(root)[[2, 0, 0]], in_place=True)
    assert_holds(root, [BIG[2], BIG[0], BIG[0]])
    status = min(root.rglob("*.mp4")).stat()
    assert (status.st_ino, status.st_mode & 0o777) == (inode, 0o640)
    assert all(path.stat().st_nlink == 1 for path in root.rglob("*.mp4"))


def test_a_packed_file_is_linked_only_if_it_stays_whole_and_within_the_limits(tmp_path):
    root = dataset_in("v3.0", tmp_path / "set")
    videos = inodes(root)
    rb.write_dataset(rb.open_dataset(root).drop_columns("observation.state"), in_place=True)
    assert inodes(root) == videos and "observation.state" not in pq.read_schema(min(root.glob("data/*/*"))).names
    rb.write_dataset(rb.open_dataset(root)[[1, 0, 2]], in_place=True)
    assert_holds(root, [BIG[1], BIG[0], BIG[2]])
    rb.write_dataset(rb.open_dataset(root)[:2], in_place=True)
    assert_holds(root, [BIG[1], BIG[0]])
    rb.write_dataset(rb.open_dataset(root).with_info(video_files_size_in_mb=0.001), in_place=True)
    assert len(inodes(root)) == 2


def test_videos_that_lie_elsewhere_or_have_a_future_date_are_copied(tmp_path):
    root = numbered_dataset(tmp_path / "set")
    first, second, _ = sorted(root.rglob("*.mp4"))
    first.symlink_to(first.rename(tmp_path / "outside.mp4"))
    os.utime(second, (time.time() + 3600,) * 2)
    rb.convert([root, recorded_today(tmp_path)], in_place=True)
    assert_holds(root, BIG + TODAY)
    assert not first.is_symlink() and (tmp_path / "outside.mp4").stat().st_nlink == 1


def kill_at_every_step(folder):
    """Runs in a process of its own, which has started no thread, and so can fork."""
    import pandas  # noqa: F401
    from support.killed_jobs import FINISHED, ended, start  # it needs the extras

    import robonb.formats.lerobot.write.writer  # noqa: F401

    def append(big):
        try:
            rb.convert([big, f"{folder}/today"], in_place=True)
        except rb.ParameterError as error:
            assert "both hold frames" in str(error)

    assert rb.convert and threading.active_count() == 1
    for step in itertools.count(1, 3):
        big = shutil.copytree(f"{folder}/big", f"{folder}/killed-{step}")
        code = ended(start(lambda big=big: append(big), kill_at=step))
        assert code in (FINISHED, -signal.SIGKILL) and ended(start(lambda big=big: append(big))) in (FINISHED, 3)
        if code == FINISHED:
            return


@pytest.mark.full
def test_a_kill_at_any_step_loses_nothing_and_a_rerun_adds_once(tmp_path):
    written(tmp_path / "big", "v3.0"), recorded_today(tmp_path)
    done = subprocess.run([sys.executable, __file__, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    killed = list(tmp_path.glob("killed-*"))
    assert len(killed) > 10
    for big in killed:
        assert_holds(big, BIG + TODAY)


@pytest.mark.full
def test_lerobot_reads_what_was_appended_twice(tmp_path):
    older, converted = numbered_dataset(tmp_path / "older"), numbered_dataset(tmp_path / "converted")
    recorded = tmp_path / "recorded"
    converted_by_lerobot(converted)
    run_oracle("v3.0", REPO / "tests/oracle/record.py", "record", recorded)
    days = [numbered_dataset(tmp_path / f"day{day}", [9, 7], ["wipe"], first=5000 * day) for day in (1, 2)]
    takes = []
    for day in (1, 2):
        view = rb.open_dataset(recorded).scale("action", day + 1).relabel(f"day {day}")
        takes.append(rb.write_dataset(view, tmp_path / f"take{day}").path)
        (takes[-1] / "meta/provenance.jsonl").unlink()  # or it would be known as a copy
    expected = {}
    for big, added in {older: days, converted: days, recorded: takes}.items():
        expected[big] = rb.concat([shutil.copytree(big, f"{big}_before"), *added])
        videos = inodes(big, f"videos/**/{CAMERA}/**/*.mp4")
        for today in added:
            rb.convert([big, today], in_place=True)
        assert videos and videos < inodes(big) and not rb.check(big).errors
    for version, roots in {"v2.1": [older], "v3.0": [converted, recorded]}.items():
        for root, found in zip(roots, lerobot_reads(version, roots), strict=True):
            assert_lerobot_sees(found, expected[root])


if __name__ == "__main__":
    kill_at_every_step(sys.argv[1])
