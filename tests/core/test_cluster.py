import json
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
from distributed import Client
from loky import ProcessPoolExecutor
from support.jobs import last_line, run_job
from support.writing_jobs import NAMES, assert_same_outcome, job, make_inputs

import robonb as rb

pytestmark = pytest.mark.full

# Loaded by a worker. It kills its own process when that is about to name its second finished file.
FATAL = """
import os, sys
renames = []
def die_at_second_file(event, arguments):
    if event == "os.rename" and "killed-" in str(arguments[1]) and not renames.append(1) and len(renames) == 2:
        os.kill(os.getpid(), 9)
sys.addaudithook(die_at_second_file)
"""


@contextmanager
def running(*arguments):
    command = [Path(sys.executable).with_name("dask"), *map(str, arguments), "--host", "127.0.0.1", "--no-dashboard"]
    process = subprocess.Popen([*command, "--dashboard-address", "127.0.0.1:0"], stderr=subprocess.DEVNULL)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return make_inputs(tmp_path_factory.mktemp("inputs"))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    file = tmp_path_factory.mktemp("dask") / "scheduler.json"
    with (
        running("scheduler", "--port", 0, "--scheduler-file", file),
        Client(scheduler_file=str(file), set_as_default=False) as client,
    ):
        address = json.loads(file.read_text())["address"]
        with running("worker", address, "--nthreads", 1, "--no-nanny"):
            client.wait_for_workers(1, 60)
            yield address, client


def test_every_job_gives_a_local_runs_output_though_a_worker_is_killed(inputs, cluster, tmp_path):
    address, client = cluster
    [survivor] = client.nthreads()
    (tmp_path / "fatal.py").write_text(FATAL)

    def wait_for_death(process):
        limit = time.time() + 60
        while time.time() < limit and psutil.Process(process).status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.05)

    for name in NAMES:
        job(name, inputs, tmp_path / f"local-{name}")
        with running("worker", address, "--nthreads", 4, "--no-nanny", "--preload", tmp_path / "fatal.py") as doomed:
            client.wait_for_workers(2, 60)
            busy = client.submit(wait_for_death, doomed.pid, workers=[survivor])  # so that the other gets the work
            job(name, inputs, tmp_path / f"killed-{name}", cluster=address)
            busy.result()
            assert doomed.wait(10) == -9, name
        while len(client.nthreads()) > 1:
            time.sleep(0.05)
        assert_same_outcome(tmp_path / f"killed-{name}", tmp_path / f"local-{name}")


def test_a_job_finds_its_cluster_in_the_settings_and_passes_on_a_workers_error(inputs, cluster, tmp_path):
    address, client = cluster
    (tmp_path / "settings.ini").write_text(f"[robonb]\ncluster = {address}\n")
    done = [sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())]
    code, shown, _ = run_job("clean", tmp_path, "-p", "dataset_path", inputs / "recording", "-p", "output_path", "out")
    done.append(sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values()))
    assert code == 0 and "Wrote 3 episodes" in shown and done[1] > done[0]
    video = next(tmp_path.glob("out/**/episode_000001.mp4"))
    video.write_bytes((stored := video.read_bytes())[:-3000] + bytes(min(3000, len(stored))))
    code, shown, _ = run_job("convert", tmp_path, "-p", "dataset_path", "out", "-p", "reencode", "True")
    assert code == 1 and "episode 1" in last_line(shown)


def test_a_cluster_that_is_not_there_is_named(inputs, tmp_path):
    with pytest.raises(rb.ParameterError, match="no Dask scheduler at nonsense://x"):
        rb.clean(inputs / "recording", tmp_path / "out", cluster="nonsense://x")


def test_checking_profiling_and_indexing_take_any_executor(inputs, cluster, tmp_path):
    with ProcessPoolExecutor(2) as pool:
        for path in (inputs / "recording", inputs / "tfds/droid"):
            assert rb.check(path, deep=True, executor=pool).to_dict() == rb.check(path, deep=True).to_dict()
            assert rb.profile(path, executor=pool).equals(rb.profile(path))
    rb.open_dataset(inputs / "tfds/droid", cache_dir=tmp_path).indexed(cluster=cluster[0])
    assert len(list(tmp_path.glob("rlds/*/*/index/lock"))) == 2
