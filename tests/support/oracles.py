"""The real lerobot readers, each in the environment that `make oracles` builds."""

import json
import os
import pickle
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import robonb as rb
from support.helpers import REPO


def run_oracle(version, *arguments):
    with tempfile.TemporaryDirectory() as home:
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": home}
        command = [REPO / ".oracles" / version / "bin/python", *map(str, arguments)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def lerobot_reads(version, roots, backend="torchcodec", most=10**6, deltas=None):
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "items.pickle"
        run_oracle(
            version, REPO / "tests/oracle/read.py", output, backend, most, json.dumps(deltas), *map(os.fspath, roots)
        )
        return pickle.loads(output.read_bytes())


def as_pictures(items, camera):
    return (np.stack([item[camera] for item in items]).transpose(0, 2, 3, 1) * 255).round().astype(np.uint8)


def assert_lerobot_sees(found, view, tolerance=3):
    """lerobot's items are the rows, tasks and pictures of `view`, numbered afresh."""
    assert "error" not in found, found["error"]
    assert found["length"] == view.total_frames
    first = 0
    for number, episode in enumerate(view):
        frames = [frame for frame in range(len(episode)) if first + frame in found["items"]]
        items = [found["items"][first + frame] for frame in frames]
        numbering = [(item["episode_index"], item["frame_index"], item["index"]) for item in items]
        assert numbering == [(number, frame, first + frame) for frame in frames]
        first += len(episode)
        if not frames:
            continue
        assert [item["task"] for item in items] == [episode.label("task", at) for at in episode["task_index"][frames]]
        for name in episode.columns:
            if name != "timestamp" and episode.features[name]["dtype"].startswith("float"):
                assert np.allclose([item[name] for item in items], episode[name][frames], rtol=1e-6)
        for camera in (camera for camera in episode.cameras if 3 in episode.features[camera]["shape"]):
            difference = np.abs(as_pictures(items, camera).astype(int) - episode.frames(camera, frames))
            assert difference.mean(axis=(1, 2, 3)).max() < tolerance


def converted_by_lerobot(root):
    """A v2.1 dataset turned into v3.0, in place, by lerobot's own converter."""
    module = "lerobot.scripts.convert_dataset_v21_to_v30"
    run_oracle("v3.0", "-m", module, "--repo-id", "local/test", "--root", root, "--push-to-hub", "false")
    return rb.open_dataset(root)
