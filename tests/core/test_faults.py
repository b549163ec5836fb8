"""Killed jobs, full disks and two writers: nothing is lost, and a rerun finishes."""

import errno
import itertools
import multiprocessing
import os
import resource
import shutil
import signal
import sys
from pathlib import Path

import pytest
from support.helpers import assert_holds, contents, video_path, with_dropouts

import robonb as rb
from robonb.core.staging import staging
from robonb.demo.numbered import write_numbered_video
from robonb.formats.lerobot.write import videos as write_videos
from robonb.formats.lerobot.write import writer as write

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["robonb.stages.clean.job", "pandas", "test_faults"])
MODES = {"new": {}, "in place": {"in_place": True}, "overwrite as v3.0": {"overwrite": True, "format": "v3.0"}}
FINISHED, REFUSED = 0, 3


def clean_until(root, options, step, fault):
    """Clean in this process, with a fault at its `step`th change to the file system."""
    steps = itertools.count()

    def watch(event, arguments):
        writes = event == "open" and isinstance(arguments[1], str) and "w" in arguments[1]
        takes_room = writes or event in ("os.mkdir", "os.rename")
        if (takes_room or event in ("os.remove", "os.rmdir")) and (now := next(steps)) >= step:
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if takes_room and fault == "full":
                raise OSError(errno.ENOSPC, f"No space left on device at step {now}")

    if fault == "size limit":  # fails real writes halfway, inside FFmpeg and Arrow too
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (step * 150, step * 150))
    else:
        sys.addaudithook(watch)
    try:
        rb.clean(root, num_workers=1, **options)
    except rb.OutputError:
        os._exit(REFUSED)
    os._exit(FINISHED)


def interrupt_at_each(steps, tmp_path, mode, fault):
    model, kept = with_dropouts(tmp_path / "model/in", [14, 6], [(3, 7), (0, 0)])
    (model / "README.md").write_text("kept")
    (model / "data/chunk-000/episode_000009.parquet").write_text("stray")
    original, options = contents(model), MODES[mode]
    if "overwrite" in options:
        rb.clean(model)
    for step in steps:
        root = shutil.copytree(model.parent, tmp_path / str(step)) / "in"
        output = root if mode == "in place" else root.with_name("in_cleaned")
        process = PROCESSES.Process(target=clean_until, args=(root, options, step, fault))
        process.start()
        process.join()
        if process.exitcode == FINISHED:
            assert_holds(output, kept)
            return step
        assert process.exitcode == (-signal.SIGKILL if fault == "kill" else REFUSED)
        rb.open_dataset(root)
        if contents(root) != original:
            assert mode == "in place"
            assert_holds(root, kept)
        if finished := output != root and output.exists():
            assert_holds(output, kept)
        try:
            rb.clean(root, **options)
        except rb.OutputError as error:  # only the last tidying up was left
            assert finished and "already holds a finished dataset" in str(error)
            assert not contents(root.with_name(".in_cleaned.partial")).keys() - {"lock"}
        else:
            assert not list(root.parent.glob(".*"))
        assert_holds(output, kept)
        assert (output / "README.md").read_text() == "kept"
        assert [path.read_text() for path in root.parent.rglob("episode_000009.parquet")] == ["stray"]
        shutil.rmtree(root.parent)


@pytest.mark.parametrize("fault", ["kill", "full", "size limit"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("stride", [13, pytest.param(1, marks=pytest.mark.full)])
def test_an_interrupted_job_loses_nothing(tmp_path, mode, fault, stride):
    stride *= 1 + 4 * (fault == "size limit")
    assert interrupt_at_each(range(0, 2000, stride), tmp_path, mode, fault) > 20


def test_a_rerun_reuses_finished_clips_unless_their_source_changed(tmp_path, monkeypatch):
    root, kept = with_dropouts(tmp_path / "in")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(write, "write_meta", lambda *arguments: 1 / 0)
        rb.clean(root)
    write_numbered_video(video_path(root, 2), range(2000, 2035))
    spliced, splice = [], write_videos.splice
    monkeypatch.setattr(write_videos, "splice", lambda index, *rest: spliced.append(index.path) or splice(index, *rest))
    assert_holds(rb.clean(root), kept)
    assert spliced == [video_path(root, 2)]


@pytest.mark.parametrize("dying", ["rename", "unlink"])
def test_an_edit_in_place_is_not_made_twice_after_an_interrupted_swap(tmp_path, monkeypatch, dying):
    root, _ = with_dropouts(tmp_path / "monday")
    original = getattr(Path, dying)

    def die_in_the_swap(path, *arguments, **options):
        if (tmp_path / ".monday.partial/old").exists():
            raise KeyboardInterrupt
        return original(path, *arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, dying, die_in_the_swap)
        rb.convert(root, in_place=True, exclude_episodes=0)
    assert len(rb.convert(tmp_path / "*day", tmp_path / "week", dry_run=True).episodes) == 2
    with pytest.raises(rb.OutputError, match="had already rewritten"):
        rb.convert(root, in_place=True, exclude_episodes=0)
    assert len(rb.open_dataset(root)) == 2 and list(tmp_path.iterdir()) == [root]


def test_a_second_writer_is_refused(tmp_path):
    root, kept = with_dropouts(tmp_path / "in")
    with staging(tmp_path / "in_cleaned"), pytest.raises(rb.OutputError, match="Another process is writing"):
        rb.clean(root)
    assert_holds(rb.clean(root), kept)
