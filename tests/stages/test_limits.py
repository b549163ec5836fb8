"""Input past each stated limit is refused by name, in a process that has little memory and time to spend."""

import json
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support.rlds_data import numbered_droid

import robonb as rb
from robonb.demo.numbered import numbered_dataset

pytestmark = pytest.mark.full
SPARE_BYTES, SPARE_SECONDS = 400 * 2**20, 10


def grown(path, size=8 * 2**30):
    """A sparse file, which takes no room."""
    path.touch()
    os.truncate(path, size)
    return path


def written(path, text):
    path.write_text(text)
    return path


def huge_info(here):
    grown(here / "lerobot/meta/info.json")
    rb.open_dataset(here / "lerobot")


def deep_info(here):
    written(here / "lerobot/meta/info.json", '{"a":' * 10**6)
    rb.open_dataset(here / "lerobot")


def endless_line(here):
    grown(here / "lerobot/meta/episodes.jsonl")
    rb.open_dataset(here / "lerobot")


def too_many_episodes(here):
    path = next(here.rglob("dataset_info.json"))
    info = json.loads(path.read_text())
    info["splits"][0]["shardLengths"][0] = str(10**12)
    written(path, json.dumps(info))
    rb.open_dataset(path.parent)


def alias_bomb(here):
    lines = ["a0: &a0 [x, x]", *(f"a{at}: &a{at} [*a{at - 1}, *a{at - 1}]" for at in range(1, 60))]
    rb.eval_samples(written(here / "config.yaml", "\n".join(lines)))


def interpolation_bomb(here):
    lines = ["a0: xx", *(f"a{at}: ${{a{at - 1}}}${{a{at - 1}}}" for at in range(1, 30))]
    lines.append("dataloader_train: {dataset: {_target_: robonb.ActionWindows, dataset_path: '${a29}'}}")
    rb.eval_samples(written(here / "config.yaml", "\n".join(lines)))


def huge_filter(here):
    rb.DroidLoader(here / "tfds", 2, [rb.RldsSource("droid", "1.0.1", 1.0, str(grown(here / "filter.json")))])


CASES = [
    (huge_info, "limit of 64 MiB"),
    (deep_info, "nest|recursion"),
    (endless_line, "limit of 64 MiB"),
    (lambda here: rb.clean(dataset_list=grown(here / "list.txt"), output_path=here / "out"), "limit of 64 MiB"),
    (lambda here: rb.SegmentDataset(here / "lerobot", "top", segments=grown(here / "a.csv")), "limit of 64 MiB"),
    (lambda here: rb.convert(here / "lerobot", here / "out", height=10**5), "8192"),
    (too_many_episodes, "limit of 10,000,000 episodes"),
    (huge_filter, "limit of 256 MiB"),
    (lambda here: rb.eval_samples(grown(here / "config.yaml")), "limit of 2 MiB"),
    (lambda here: rb.eval_samples(written(here / "config.yaml", "a: " + "[" * 10**6)), "nest"),
    (lambda here: rb.eval_samples(written(here / "config.yaml", "a: " + "[" * 41 + "]" * 41)), "more than 40 deep"),
    (alias_bomb, "50,000 values"),
    (interpolation_bomb, "50,000 values"),
]


def refuse_each(folder):
    assert [getattr(rb, public) for public in dir(rb)]
    numbered_dataset(folder / "inputs/lerobot")
    numbered_droid(folder / "inputs/tfds", [30, 25])
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + SPARE_BYTES,) * 2)
    with pytest.raises(MemoryError):
        bytearray(2 * SPARE_BYTES)
    for number, (case, message) in enumerate(CASES):
        here = shutil.copytree(folder / "inputs", folder / str(number))
        resource.setrlimit(resource.RLIMIT_CPU, (int(sum(os.times()[:2])) + SPARE_SECONDS, resource.RLIM_INFINITY))
        with pytest.raises(rb.RobonbError, match=message):
            case(here)


def test_refusals_take_little_memory_and_time(tmp_path):
    subprocess.run([sys.executable, __file__, tmp_path], check=True)


if __name__ == "__main__":
    refuse_each(Path(sys.argv[1]))
