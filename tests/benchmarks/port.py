"""RLDS to LeRobot v3.0 beside lerobot 0.7.1's streaming writer, which gets its JPEGs from memory."""

import pickle
import shutil
import sys
import threading
import time
from pathlib import Path

import cv2
import numpy as np
from benchmarks.measure import WORK, in_fresh_process, peak_megabytes, row, timed_here
from benchmarks.oxe import exactly_decoded
from benchmarks.rlds_inputs import droid_data
from support.oracles import run_oracle

import robonb as rb
from robonb.data.columns import BOOKKEEPING
from robonb.data.combine import joined, usual_keys
from robonb.formats.lerobot.write import videos, writer  # noqa: F401  (imports are not timed)
from robonb.formats.rlds.as_lerobot import as_lerobot

SETTINGS = {"h264": ("h264", "ultrafast", 23), "av1": ("libsvtav1", "12", 30)}
DROID_STEPS = 27_630_375


def pickled(shaped, path):
    features = {
        name: item | {"shape": tuple(item["shape"])}
        for name, item in shaped.features.items()
        if name not in BOOKKEEPING
    }

    def column(episode, name):
        if name in episode.cameras:
            return list(episode.camera(name).files())
        return (
            episode[name].tolist() if features[name]["dtype"] == "string" else episode[name].reshape(len(episode), -1)
        )

    path.write_bytes(
        pickle.dumps((features, [(one.task, {name: column(one, name) for name in features}) for one in shaped]))
    )


def quality(shaped, root):
    written, camera = rb.open_dataset(root), shaped.cameras[0]
    pairs = zip(written[::4], shaped[::4], strict=True)
    scores = [
        score for new, old in pairs for score in map(cv2.PSNR, new.frames(camera), exactly_decoded(old.camera(camera)))
    ]
    return f"{np.mean(scores):.2f} dB in {sum(path.stat().st_size for path in root.rglob('*.mp4')) / 1e6:.1f} MB"


def clock_all_but_the_encoder():
    """A list that gets the CPU seconds of each Python thread, less those in which it was encoding."""
    seconds, run, encode = [], threading.Thread.run, videos.encode

    def clocked(sign, function, *arguments):
        start = time.thread_time()
        result = function(*arguments)
        seconds.append(sign * (time.thread_time() - start))
        return result

    def clocked_encode(frames, *rest):  # the encoder pulls its frames, whose decoding is not its time
        clocked(-1, encode, iter(lambda: clocked(1, next, frames, None), None), *rest)

    threading.Thread.run = lambda thread: clocked(1, run, thread)
    videos.encode = clocked_encode
    return seconds


def main():
    root = droid_data(24, shard_length=6) / "droid"
    stored = rb.open_dataset(root, cache_dir=WORK / "cache")
    shaped = joined(as_lerobot(stored), *usual_keys(stored))
    pickled(shaped, WORK / "droid.pickle")
    for codec, settings in SETTINGS.items():
        runs = []
        for _ in range(3 if codec == "h264" else 1):
            for name in ("ours", "theirs", "fresh-cache"):
                shutil.rmtree(WORK / name, ignore_errors=True)
            theirs = run_oracle(
                "v3.0", Path(__file__).with_name("port_lerobot.py"), WORK / "droid.pickle", WORK / "theirs", *settings
            )
            runs.append([*in_fresh_process("port", root, codec), *map(float, theirs.split()[-2:])])
        wall, cpu, memory, share, their_wall, their_cpu = np.median(runs, axis=0)
        each = 1000 / shaped.total_frames
        ours = f"{wall:.1f} s ({cpu * each:.1f} CPU ms a step), {memory:.0f} MB, {quality(shaped, WORK / 'ours')}"
        theirs = f"{their_wall:.1f} s ({their_cpu * each:.1f} CPU ms), {quality(shaped, WORK / 'theirs')}"
        row(f"RLDS to LeRobot, {codec}", ours, theirs, their_wall / wall)
        row(f"All of DROID to LeRobot, {codec}: a projection", f"{cpu * each * DROID_STEPS / 3.6e6:.0f} CPU hours")
    row("RLDS to LeRobot, av1: the encoder's share of CPU time", f"{share:.0%}")


if __name__ == "__main__":
    if sys.argv[1:]:
        source, codec = sys.argv[1:]
        options = dict(
            zip(("preset", "crf"), SETTINGS[codec][1:], strict=True), codec=codec, cache_dir=WORK / "fresh-cache"
        )
        others, start = clock_all_but_the_encoder(), time.thread_time()
        wall, cpu = timed_here(lambda: rb.convert(source, WORK / "ours", "v3.0", **options))
        print(wall, cpu, peak_megabytes(), 1 - (sum(others) + time.thread_time() - start) / cpu)
    else:
        main()
