"""openpi's statistics, beside a pass through lerobot 0.7.1's loader, in CPU seconds."""

import tempfile
import time
from functools import partial

import numpy as np
from benchmarks.measure import row
from benchmarks.rlds_inputs import footage, generated
from support.openpi_stats import assert_same_stats, through_lerobot

import robonb as rb
from robonb.demo.recorder import PlannedEpisode, record, record_video

EPISODES, LENGTH, CHUNK = 10, 300, 50
AV1 = {"encoder": "libsvtav1", "options": {"g": "2", "crf": "30", "preset": "12"}}


def write_input(folder):
    """Every episode shows the same clip, which is encoded once."""
    folder.mkdir(parents=True)
    clip, random = folder / "clip.mp4", np.random.default_rng(0)
    record_video(clip, footage("so101", 480, 640)[:LENGTH], **AV1)
    takes = []
    for _ in range(EPISODES):
        state = random.normal(0, 0.02, (LENGTH, 6)).cumsum(0).astype(np.float32)
        columns = {"observation.state": state, "action": np.roll(state, -1, 0)}
        takes.append(PlannedEpisode("play chess", columns, {"observation.images.wrist": partial(copy, clip)}))
    rb.convert(record(folder / "v2.1", takes, 30), folder / "v3.0", "v3.0")


def copy(clip, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(clip.read_bytes())


def main():
    root, norm_stats = generated("norm-stats", write_input) / "v3.0", rb.norm_stats
    with tempfile.TemporaryDirectory() as output:
        start = time.process_time()
        result = norm_stats(root, output, action_chunk_size=CHUNK, delta_joints=range(5))
        seconds = time.process_time() - start
    baseline = through_lerobot("v3.0", root, CHUNK, result.delta_mask)
    assert_same_stats(result.norm_stats, baseline["norm_stats"])
    other = baseline["cpu_seconds"]
    row("Statistics for openpi", f"{seconds:.2f} CPU s", f"{other:.1f} CPU s", other / seconds)


if __name__ == "__main__":
    main()
