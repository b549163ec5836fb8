"""Only what is provably robonb's is deleted, and nothing is done twice."""

import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from support.helpers import (
    CAMERA,
    VERSIONS,
    add_column,
    assert_holds,
    contents,
    editing,
    numbers_of,
    table_path,
    video_path,
)

import robonb as rb
from robonb.core import tasks
from robonb.core.manifest import MANIFEST
from robonb.demo.numbered import numbered_dataset
from robonb.formats.lerobot.write import writer as write

FORMATS = [*VERSIONS, pytest.param("rlds", marks=pytest.mark.extras)]


def names_in(folder):
    return sorted(contents(folder))


@pytest.mark.parametrize("format", FORMATS)
def test_overwriting_deletes_only_unchanged_files_of_ours(tmp_path, format):
    source = numbered_dataset(tmp_path / "in")
    output = rb.write_dataset(source, tmp_path / "out", format).path
    assert rb.write_dataset(source, output, format, overwrite=True).removed_path is None

    corrected = "metadata.json" if format == "rlds" else "meta/stats.json"
    (output / corrected).write_text((output / corrected).read_text() + " ")
    (output / "meta").mkdir(exist_ok=True)
    (output / "meta/modality.json").write_text("{}")
    dry = rb.write_dataset(source, output, format, dry_run=True)
    assert "needs overwrite=True" in str(dry) and "meta/modality.json" in str(dry) and corrected in str(dry)
    result = rb.write_dataset(source, output, format, overwrite=True)
    assert names_in(result.removed_path) == sorted([corrected, "meta/modality.json"])


def test_a_large_file_that_changed_in_its_middle_is_not_ours(tmp_path):
    noise = {"noise": np.random.default_rng(0).random((50, 2000))}
    source = numbered_dataset(tmp_path / "in", [50], columns=[noise])
    output = rb.write_dataset(source, tmp_path / "out").path
    with open(table_path(output, 0), "r+b") as file:
        file.seek(300_000)
        file.write(b"changed")
    later = (output / MANIFEST).stat().st_mtime_ns + 10**9
    os.utime(table_path(output, 0), ns=(later, later))
    removed = rb.write_dataset(source, output, overwrite=True).removed_path
    assert names_in(removed) == ["data/chunk-000/episode_000000.parquet"]


def record_again(root):
    shutil.rmtree(root)
    numbered_dataset(root, first=5000, tasks=["new", "newer"])


def correct_a_task(root):
    with editing(root / "meta/tasks.jsonl") as tasks:
        tasks[0]["task"] = "corrected by hand"


CHANGES = {
    "recorded again": record_again,
    "a task": correct_a_task,
    "a new modality.json": lambda root: (root / "meta/modality.json").write_text("{}"),
    "a table": lambda root: shutil.copyfile(table_path(root.with_name("other"), 1), table_path(root, 1)),
    "an older video moved in": lambda root: video_path(root.with_name("other"), 1).replace(video_path(root, 1)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_source_that_changed_after_opening_is_neither_read_nor_replaced(tmp_path, change):
    numbered_dataset(tmp_path / "other", first=5000)
    dataset = rb.open_dataset(root := numbered_dataset(tmp_path / "in"))
    time.sleep(0.02)  # file times are coarser than the clock
    CHANGES[change](root)
    changed = contents(root)
    with pytest.raises(rb.RobonbError, match="Open it again"):
        dataset[1]["action"], dataset[1].frames("top")
    for options in ({"output_path": tmp_path / "out"}, {"in_place": True}, {"in_place": True, "skip_broken": True}):
        with pytest.raises(rb.RobonbError, match="Open it again"):
            rb.write_dataset(dataset[:1], **options)
    assert contents(root) == changed and not (tmp_path / "out").exists()


def test_a_backup_by_hard_links_is_no_change(tmp_path):
    dataset = rb.open_dataset(root := numbered_dataset(tmp_path / "in"))
    time.sleep(0.02)
    shutil.copytree(root, tmp_path / "backup", copy_function=os.link)
    assert_holds(rb.write_dataset(dataset, tmp_path / "out"), numbers_of([12, 20, 16]))


def test_staged_work_is_not_reused_after_the_metadata_changed(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    root = numbered_dataset(tmp_path / "in", [5, 5])
    add_column(root, "instruction", {"dtype": "string", "shape": [1]}, lambda numbers: ["do it"] * len(numbers))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(write, "move_in", interrupt)
        rb.write_dataset(rb.open_dataset(root).relabel({"pick": "fold"}), tmp_path / "out")
    assert list(tmp_path.glob(".out.partial/work/*.parquet"))
    with editing(root / "meta/tasks.jsonl") as tasks:
        tasks[0]["task"], tasks[1]["task"] = "place", "pick"
    written = rb.open_dataset(rb.write_dataset(rb.open_dataset(root).relabel({"pick": "fold"}), tmp_path / "out"))
    assert [episode["instruction"][0] for episode in written] == ["do it", "fold"]


@pytest.mark.parametrize("format", VERSIONS)
def test_modes_survive_an_edit_in_place(tmp_path, format):
    root = numbered_dataset(tmp_path / "in")
    modes = {"run.sh": 0o755, "consent.txt": 0o600, "meta/info.json": 0o640, "videos": 0o700}
    for name in ("run.sh", "consent.txt"):
        (root / name).write_text("text")
    for name, mode in modes.items():
        (root / name).chmod(mode)
    for table in root.glob("data/*/*"):
        table.chmod(0o600)
    rb.write_dataset(rb.open_dataset(root)[1:], format=format, in_place=True)
    assert {name: (root / name).stat().st_mode & 0o777 for name in modes} == modes
    assert {table.stat().st_mode & 0o777 for table in root.glob("data/*/*")} == {0o600}
    assert (rb.write_dataset(root, tmp_path / "copy").path / "consent.txt").stat().st_mode & 0o777 == 0o600


def truncate(path):
    content = path.read_bytes()
    path.unlink()  # it may be a link to the source's file
    path.write_bytes(content[:-200])


@pytest.mark.parametrize("harm", [os.unlink, truncate])
@pytest.mark.parametrize("suffix", [".parquet", ".mp4"])
@pytest.mark.parametrize("format", VERSIONS)
def test_a_harmed_staged_file_is_never_published(tmp_path, monkeypatch, format, suffix, harm):
    def move_in_and_harm(files, root):
        tasks.move_in(files, root)
        harm(root / [name for name in files if name.suffix == suffix][-1])

    root = numbered_dataset(tmp_path / "in")
    before = contents(root)
    monkeypatch.setattr(write, "move_in", move_in_and_harm)
    with pytest.raises(rb.OutputError, match="does not read back"):
        rb.write_dataset(rb.open_dataset(root)[1:], format=format, in_place=True)
    assert contents(root) == before


@pytest.mark.extras
@pytest.mark.parametrize("harm", [os.unlink, truncate])
def test_a_harmed_staged_shard_is_never_published(tmp_path, monkeypatch, harm):
    from robonb.formats.rlds.write import writer as write_rlds

    def move_in_and_harm(files, root):
        tasks.move_in(files, root)
        harm(root / next(iter(files)))

    monkeypatch.setattr(write_rlds, "move_in", move_in_and_harm)
    with pytest.raises(rb.OutputError, match="does not read back"):
        rb.write_dataset(numbered_dataset(tmp_path / "in"), tmp_path / "out", "rlds")
    assert not (tmp_path / "out").exists()


def killed_at(event, ending, call):
    """Run a call in a process that dies just before it would do `event` to a path with that ending."""
    hook = f"lambda event, a: event == {event!r} and str(a[0]).endswith({ending!r}) and os.kill(os.getpid(), 9)"
    code = f"import os, sys, robonb as rb; sys.addaudithook({hook}); {call}"
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL


LATE = [("shutil.rmtree", "/work"), ("os.rmdir", ".partial"), ("os.remove", "set/.robonb-unfinished")]


@pytest.mark.parametrize(("event", "ending"), LATE)
def test_a_script_that_was_killed_late_does_not_edit_twice(tmp_path, event, ending):
    root = numbered_dataset(tmp_path / "set")
    killed_at(event, ending, f"rb.write_dataset(rb.open_dataset({str(root)!r})[1:], in_place=True)")
    for overwrite in (False, False, True):
        with pytest.raises(rb.OutputError, match="already rewritten"):
            rb.write_dataset(rb.open_dataset(root)[1:], in_place=True, overwrite=overwrite)
    assert_holds(root, numbers_of([12, 20, 16])[1:])


@pytest.mark.parametrize("edit", [{"exclude_episodes": 0}, {"exclude_episodes": 0, "overwrite": True}, {"crf": 35}])
def test_the_same_command_never_edits_twice(tmp_path, edit):
    root = numbered_dataset(tmp_path / "set")
    rb.convert(root, in_place=True, **edit)
    once = contents(root)
    with pytest.raises(rb.OutputError, match="same command") as refusal:
        rb.convert(root, in_place=True, **edit)
    assert contents(root) == once
    rb.convert(root, in_place=True, **edit | {"overwrite": "overwrite=True" in str(refusal.value)})
    assert contents(root) != once


def test_an_older_file_copied_over_one_that_was_read_is_noticed(tmp_path):
    other, root = numbered_dataset(tmp_path / "other", first=5000), numbered_dataset(tmp_path / "in")
    view = rb.open_dataset(root).drop_frames(lambda episode: episode["action"][:, 0] % 2 == 0)
    shutil.copy2(table_path(other, 1), table_path(root, 1))
    with pytest.raises(rb.RobonbError, match="Open it again"):
        rb.write_dataset(view, in_place=True)


def test_what_a_killed_run_left_is_replaced_only_by_the_same_job(tmp_path):
    first, second = numbered_dataset(tmp_path / "a"), numbered_dataset(tmp_path / "b", [3], first=5000)
    killed_at(*LATE[0], f"rb.write_dataset({str(first)!r}, {str(tmp_path / 'set')!r})")
    with pytest.raises(rb.OutputError, match="overwrite=True"):
        rb.write_dataset(second, tmp_path / "set")
    assert rb.write_dataset(first, tmp_path / "set").removed_path is None
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b", "set"]


def test_in_place_the_originals_of_clips_that_were_encoded_unasked_move_aside(tmp_path):
    root = numbered_dataset(tmp_path / "in", [12, 12], encoder="mpeg4", options={"bf": "2"})
    before = contents(root)
    result = rb.write_dataset(root, in_place=True)
    assert CAMERA in result.notes[0] and contents(result.removed_path) == before
