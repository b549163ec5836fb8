"""Publishing is stopped at each of its steps. Whatever the user did in between, the next run loses none of it."""

import os
from contextlib import suppress
from itertools import count

import pytest

from robonb.core.collection import collection
from robonb.core.manifest import MANIFEST, unchanged_files

OLD, NEW = ["a/kept", "a/edited", "b/obsolete", "b/edited"], ["a/kept", "a/edited", "c/taken", "c/new"]


class Killed(BaseException):
    pass


def run(folder, names, text):
    with collection(folder, "job", settings={"text": text}, overwrite=True) as files:
        for name in names:
            (files.work / name).parent.mkdir(exist_ok=True)
            (files.work / name).write_text(text)
        files.publish(names, files.published(lambda name: name in OLD), {})
    return files


def texts(folder, pattern):
    return sorted(path.read_text() for path in folder.glob(pattern) if path.is_file())


@pytest.mark.parametrize("edit_after_kill", [False, True])
def test_publishing_can_be_stopped_anywhere(tmp_path, monkeypatch, edit_after_kill):
    seconds = count()
    monkeypatch.setattr("time.strftime", lambda _: f"20270101-{next(seconds):06d}")
    for stop_at in count():
        folder, steps = tmp_path / str(stop_at) / "out", count()
        run(folder, OLD, "old")
        (folder / "c").mkdir()
        mine = ["a/edited", "b/edited", "c/taken"]
        for name in [*mine, "a/notes"]:
            (folder / name).write_text(name)

        def dying(function, steps=steps, stop_at=stop_at):
            def call(*arguments, **options):
                if next(steps) >= stop_at:
                    raise Killed
                return function(*arguments, **options)

            return call

        finished = False
        with suppress(Killed), monkeypatch.context() as patch:
            for name in ("rename", "replace", "unlink", "rmdir"):
                patch.setattr(os, name, dying(getattr(os, name)))
            finished = bool(run(folder, NEW, "new"))
        if edit_after_kill:
            (folder / "a/kept").write_text("late")
            later = (folder / "a/kept").stat().st_mtime_ns + 10**9  # the file clock moves in ticks
            os.utime(folder / "a/kept", ns=(later, later))
            mine.append("late")
        run(folder, NEW, "newer")
        assert texts(folder.parent, "out.removed-*/*/*") == sorted(mine)
        assert texts(folder, "*/*") == ["a/notes"] + ["newer"] * 4
        assert unchanged_files(folder) == {*NEW, MANIFEST, "robonb.json"}
        assert sorted(os.listdir(folder)) == [".lock", MANIFEST, "a", "c", "robonb.json"]
        if finished:
            break
    assert stop_at > 10


def test_a_link_in_the_way_is_moved_and_not_followed(tmp_path):
    run(tmp_path / "out", ["a/kept"], "old")
    (tmp_path / "elsewhere").write_text("new")
    (tmp_path / "out/a/kept").unlink()
    (tmp_path / "out/a/kept").symlink_to(tmp_path / "elsewhere")
    aside = run(tmp_path / "out", ["a/kept"], "new").aside
    assert (aside.path / "a/kept").is_symlink() and (tmp_path / "elsewhere").read_text() == "new"
