"""Ctrl-C and failures stop tasks, none outlives its map, and a shortage is not damage."""

import errno
import os
import resource
import signal
import threading
import time
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from fractions import Fraction
from functools import partial
from itertools import repeat

import av
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import robonb as rb
from robonb.core.parallel import parallel_map, parallel_stream
from robonb.core.stopping import Stopped, StopSignal, stop_if_asked
from robonb.core.storage import ResourceError, diagnose, reading, walk_files
from robonb.demo.numbered import numbered_dataset, write_numbered_video
from robonb.media.decode import decode
from robonb.media.encode import encode, piece_options
from robonb.media.index import VideoFormat, index_video
from robonb.media.join import packet_bytes

LONG = 20  # seconds that a task lasts if nothing stops it


def wait_until(condition):
    limit = time.monotonic() + LONG
    while not condition():
        assert time.monotonic() < limit
        time.sleep(0.005)


def work(folder, role):
    """`fail` raises once another task is under way. The others leave a mark when they begin and when they end."""
    if role == "fail":
        wait_until(lambda: list(folder.glob("began-*")))
        raise ValueError("the first item failed")
    (folder / f"began-{role}").touch()
    try:
        limit = time.monotonic() + (0.5 if role == "deaf" else LONG)
        while time.monotonic() < limit:
            time.sleep(0.01)
            if role != "deaf":
                stop_if_asked()
    finally:
        (folder / f"ended-{role}").touch()


def assert_all_ended(folder):
    marks = sorted(path.name for path in folder.iterdir())
    assert marks and len(list(folder.glob("began-*"))) == len(list(folder.glob("ended-*")))
    time.sleep(0.2)
    assert sorted(path.name for path in folder.iterdir()) == marks


class Lying(Executor):
    """Like Dask's executor, it never marks a future as running."""

    def submit(self, function, item):
        def run():
            try:
                future.set_result(function(item))
            except BaseException as error:
                future.set_exception(error)

        future = Future()
        threading.Thread(target=run).start()
        return future


@pytest.fixture(
    scope="module",
    params=["own", "threads", "lying", *(pytest.param(name, marks=pytest.mark.full) for name in ("processes", "dask"))],
)
def executor(request):
    if request.param == "dask":
        from distributed import Client, LocalCluster

        local = LocalCluster(n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address="127.0.0.1:0")
        with local, Client(local, set_as_default=False) as client:
            pool = client.get_executor(pure=False)
            pool.submit(wait_until, partial(bool, 1)).result()  # the worker imports this file
            yield pool
    elif request.param == "processes":
        from loky import ProcessPoolExecutor

        with ProcessPoolExecutor(2) as pool:
            yield pool
    elif request.param == "threads":
        with ThreadPoolExecutor(2) as pool:
            yield pool
    else:
        yield Lying() if request.param == "lying" else None


@pytest.mark.parametrize("second", ["deaf", "long"])
def test_no_task_outlives_a_failed_map(executor, tmp_path, second):
    start = time.monotonic()
    with pytest.raises(ValueError, match="first item"):
        parallel_map(partial(work, tmp_path), ["fail", second, *"abcdef"], workers=2, executor=executor)
    assert time.monotonic() - start < LONG / 2
    assert_all_ended(tmp_path)


@contextmanager
def interrupted_when(condition):
    """Ctrl-C arrives once `condition` holds, and must end the block within a second."""
    sent = []

    def press():
        wait_until(condition)
        sent.append(time.monotonic())
        os.kill(os.getpid(), signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    (thread := threading.Thread(target=press)).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
        assert time.monotonic() - sent[0] < 1
    finally:
        thread.join()
        signal.signal(signal.SIGINT, previous)


def test_ctrl_c_ends_every_task(executor, tmp_path):
    with interrupted_when(lambda: len(list(tmp_path.iterdir())) >= 2):
        parallel_map(partial(work, tmp_path), "abcdefgh", workers=2, executor=executor)
    assert_all_ended(tmp_path)


def test_ctrl_c_reaches_maps_and_streams_inside_a_task(tmp_path):
    def outer(kind):
        if kind == "map":
            return parallel_map(partial(work, tmp_path), "ab", workers=2)
        return list(parallel_stream(partial(work, tmp_path), "cd", workers=2, ahead=2))

    with interrupted_when(lambda: len(list(tmp_path.iterdir())) == 4):
        parallel_map(outer, ["map", "stream"], workers=2)
    assert_all_ended(tmp_path)


def test_ctrl_c_ends_an_encoder(tmp_path):
    def encode_a_long_clip(codec):
        frames = repeat(av.VideoFrame(320, 240, "yuv420p"), 200_000)
        encode(frames, tmp_path / f"{codec}.mp4", VideoFormat(codec, 320, 240), Fraction(30), piece_options(codec))

    with interrupted_when(lambda: len(list(tmp_path.iterdir())) == 2):
        parallel_map(encode_a_long_clip, ["av1", "h264"], workers=2)


@pytest.mark.parametrize("loop", [decode, packet_bytes])
def test_decoding_and_copying_stop_midway(tmp_path, loop):
    write_numbered_video(tmp_path / "in.mp4", range(30), options={"g": "5"})
    stop = StopSignal()

    def consume(index):
        for _ in loop(index, range(30)):
            stop.stop_after(-1)

    with pytest.raises(Stopped):
        stop.run(consume, 0, index_video(tmp_path / "in.mp4"))


def test_an_earlier_item_is_not_stopped_by_a_later_failure():
    third_has_stopped = threading.Event()

    def task(number):
        if number == 1:
            wait_until(lambda: started)
            raise ValueError("item 1")
        if number == 2:
            started.append(number)
            try:
                wait_until(stop_if_asked)
            finally:
                third_has_stopped.set()
        assert third_has_stopped.wait(LONG / 2)
        stop_if_asked()
        raise ValueError("item 0")

    started = []
    with pytest.raises(ValueError, match="item 0"):
        parallel_map(task, range(3), workers=3)


@contextmanager
def no_more_files():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_too_many_open_files_is_not_damage_in_any_library(tmp_path):
    root = numbered_dataset(tmp_path / "in", [3])
    video, table = next(root.rglob("*.mp4")), next(root.rglob("*.parquet"))

    def read_table(opener):
        with reading(table, pa.ArrowException):
            opener(str(table))

    for read in [
        partial(index_video, video),
        partial(read_table, pq.ParquetFile),
        partial(read_table, pa.memory_map),
        partial(diagnose, table, ValueError("its cause cannot be looked up")),
        lambda: list(walk_files(root)),
    ]:
        with pytest.raises(ResourceError, match="ulimit -n"), no_more_files():
            read()


@pytest.mark.parametrize(
    "error",
    [
        av.error.MemoryError(errno.ENOMEM, "Cannot allocate memory"),
        av.error.OSError(errno.ENFILE, "Too many open files in system"),
        pa.ArrowMemoryError("malloc of size 64 failed"),
        OSError(f"Memory mapping file failed: {os.strerror(errno.ENOMEM)}"),
        pa.ArrowException(f"Unknown error: Failed to launch worker thread: {os.strerror(errno.EAGAIN)}"),
        MemoryError(),
    ],
)
def test_a_shortage_never_makes_skip_broken_drop_an_episode(tmp_path, monkeypatch, error):
    root, real_open = numbered_dataset(tmp_path / "in", [3, 3]), av.open

    def failing_open(file, *rest, **options):
        if "episode_000001" not in file:
            return real_open(file, *rest, **options)
        with reading(root / "meta/info.json", av.FFmpegError, pa.ArrowException):
            raise error

    monkeypatch.setattr(av, "open", failing_open)
    with pytest.raises(ResourceError, match="fewer workers"):
        rb.clean(root, tmp_path / "out", skip_broken=True)
    assert not (tmp_path / "out").exists()
