"""A bar ends at its total, also when work is reused or done by someone else."""

from contextlib import contextmanager
from dataclasses import dataclass

import pytest

from robonb.core import mirror, parallel
from robonb.core.errors import DamagedError
from robonb.core.storage import walk_files
from robonb.core.stores import Store
from robonb.core.tasks import Runner

FILES = {"lab/day/a.bin": b"a" * 25, "lab/day/b.bin": b"b" * 5}


@pytest.fixture
def bars(monkeypatch):
    """How far each bar with a label got, and its total."""
    ended = []

    @contextmanager
    def counting_bar(label, total, unit):
        amounts = []
        yield amounts.append
        if label:
            ended.append((sum(amounts), total))

    monkeypatch.setattr(mirror, "progress_bar", counting_bar)
    monkeypatch.setattr(parallel, "progress_bar", counting_bar)
    return ended


class Bucket:
    def invalidate_cache(self):
        pass

    def info(self, key):
        return {"type": "file", "size": len(FILES[key]), "ETag": "1"}

    def find(self, prefix, detail):
        return {key: self.info(key) for key in FILES}

    def cat_file(self, key, start, end):
        return FILES[key][start:end]


@pytest.fixture
def placeholders(tmp_path, monkeypatch):
    monkeypatch.setattr(Store, "connect", lambda store: Bucket())
    monkeypatch.setattr(mirror, "BLOCK_BYTES", 10)
    root = mirror.mirror_of(Store("s3"), "lab/day", tmp_path)
    return [root / name for name in walk_files(root)]


def test_a_download_counts_what_an_earlier_run_fetched(bars, placeholders):
    partial = mirror.Mirror.holding(placeholders[0]).partial(placeholders[0])
    partial.parent.mkdir()
    partial.write_bytes(b"a" * 7)
    mirror.download(placeholders)
    assert bars == [(30, 30)]
    assert [path.read_bytes() for path in placeholders] == list(FILES.values())


def test_a_download_counts_what_another_process_fetches_meanwhile(bars, placeholders, monkeypatch):
    monkeypatch.setattr(mirror, "announce", lambda text: mirror.download(placeholders[1:], quietly=True))
    mirror.download(placeholders)
    assert bars == [(5, 5), (30, 30)]


def test_a_map_advances_its_own_bar_and_its_callers(bars):
    reported = []
    parallel.parallel_map(len, ["ab", "cde"], label="Counting", weight=len, on_done=reported.append)
    assert bars == [(5, 5)] and sum(reported) == 5


@dataclass(frozen=True)
class Write:
    frames: int
    suffix = ".txt"
    inputs = ()

    def run(self, path):
        if self.frames == 4:
            raise DamagedError("empty-file", path, "the file is empty")
        path.write_text("done")


def test_reused_repeated_and_damaged_tasks_fill_the_bar(bars, tmp_path):
    runner = Runner(tmp_path, keep_going=True)
    runner.run([Write(1)], "Writing")
    runner.run([Write(1), Write(2), Write(2), Write(4)], "Writing")
    assert bars == [(1, 1), (7, 7)]
