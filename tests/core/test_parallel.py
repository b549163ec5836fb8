import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import robonb as rb
from robonb.core.errors import ParameterError
from robonb.core.parallel import parallel_map
from robonb.core.settings import default_workers
from robonb.demo.numbered import numbered_dataset


def test_work_in_flight_is_bounded():
    finished, ahead, lock = [], [], threading.Lock()

    class Watching(ThreadPoolExecutor):
        def submit(self, function, item):
            ahead.append(item - len(finished))
            return super().submit(function, item)

    def work(item):
        time.sleep(0.001)
        with lock:
            finished.append(item)
        return -item

    with Watching(8) as executor:
        assert parallel_map(work, range(200), workers=3, executor=executor) == [-item for item in range(200)]
    assert max(ahead) == 5


def test_workers_come_from_the_nearest_settings_file(tmp_path, monkeypatch):
    (folder := tmp_path / "nbs").mkdir()
    monkeypatch.chdir(folder)
    (folder / "settings.ini").write_text("some other program's file")
    (tmp_path / "settings.ini").write_bytes(b"\xef\xbb\xbf[robonb]\r\n\r\nWorkers = 37  # all of them\r\n")
    assert default_workers() == 37
    (tmp_path / "settings.ini").write_text("[robonb]\nworkers = many")
    with pytest.raises(ParameterError, match="not 'many'"):
        default_workers()


def test_the_error_is_that_of_the_first_item_however_slow_it_is():
    second_has_failed = threading.Event()

    def fail(number):
        if number == 0:
            second_has_failed.wait(5)
            time.sleep(0.05)
        second_has_failed.set()
        raise ValueError(f"item {number}")

    with pytest.raises(ValueError, match="item 0"):
        parallel_map(fail, range(4), workers=2)


def test_a_dataset_takes_local_as_its_cluster(tmp_path):
    dataset = rb.open_dataset(numbered_dataset(tmp_path / "in"))
    assert dataset.indexed(cluster="local") is dataset


@pytest.mark.extras
def test_the_settings_cluster_builds_an_index_but_is_not_needed_to_look(tmp_path, monkeypatch):
    dataset = rb.open_dataset(numbered_dataset(tmp_path / "in", [3, 4]))
    (tmp_path / "settings.ini").write_text("[robonb]\ncluster = nonsense://x\n")
    monkeypatch.chdir(tmp_path)
    assert dataset.indexed(cluster="local") is dataset and dataset.total_frames == 7
    with pytest.raises(ParameterError, match="no Dask scheduler at nonsense://x"):
        dataset.indexed()
