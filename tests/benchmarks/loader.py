"""Shuffled training batches at 224x224 with 16 actions, beside lerobot 0.7.1 with torchcodec."""

import os
import shutil
import sys
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
from benchmarks.measure import WORK, in_fresh_process, peak_megabytes, row, timed_here
from benchmarks.rlds_inputs import footage, generated
from support.oracles import run_oracle

import robonb as rb
from robonb.demo.recorder import PlannedEpisode, record, record_video

EPISODES, LENGTH, CLIPS, BATCH = 24, 500, 6, 64
CODECS = {
    "AV1": {"encoder": "libsvtav1", "options": {"g": "2", "crf": "30", "preset": "12"}},
    "H.264": {"options": {"g": "250", "sc_threshold": "0"}},
}
BUFFERS = {1: 4000, 3: 1500}  # by the number of cameras: 600 to 700 MB of pictures
CACHE = WORK / "picture-cache"
SETTINGS = {"size": 224, "delta_timestamps": {"action": [step / 30 for step in range(16)]}, "cache_dir": CACHE}


def inputs(codec, cameras, episodes=EPISODES):
    """A v3.0 dataset whose episodes take turns at a few clips of real footage."""

    def film(folder):
        frames = footage("so101", 480, 640)
        for clip in range(CLIPS):
            record_video(folder / f"{clip}.mp4", frames[50 * clip :][:LENGTH], **CODECS[codec])

    clips = generated(f"loader-clips-{codec}", film)

    def write(folder):
        random, takes = np.random.default_rng(0), []
        for episode in range(episodes):
            columns = {name: random.random((LENGTH, 6), np.float32) for name in ("action", "observation.state")}
            videos = [clips / f"{(episode + camera) % CLIPS}.mp4" for camera in range(cameras)]
            films = {f"observation.images.{at}": partial(shutil.copyfile, video) for at, video in enumerate(videos)}
            takes.append(PlannedEpisode("play chess", columns, films))
        rb.convert(record(folder / "v2.1", takes, 30), folder / "v3.0", "v3.0")
        shutil.rmtree(folder / "v2.1")

    return generated(f"loader-{codec}-{cameras}-{episodes}", write) / "v3.0"


def drain(batches):
    for _ in batches:
        pass


def drop_from_page_cache():
    for path in CACHE.glob("pictures/*/*/*"):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def ours(side, root, cameras):
    """Samples per second and per CPU second, and the peak memory. Each side takes as many samples as one epoch has."""
    count = EPISODES * LENGTH
    if side == "streamed":
        loader = rb.Loader(root, BATCH, shuffle_buffer_size=BUFFERS[cameras], **SETTINGS)
        spent = timed_here(lambda: drain(islice(loader, count // BATCH + 1)))
    elif side == "first epoch":
        shutil.rmtree(CACHE, ignore_errors=True)
        spent = timed_here(lambda: drain(rb.Loader(root, BATCH, cache=True, **SETTINGS).one_pass()))
    elif side == "items":
        import torch

        torch.set_num_threads(1)
        frames = rb.FrameDataset(root, cache=True, return_uint8=True, **SETTINGS)
        drain(islice(torch.utils.data.DataLoader(frames, BATCH, shuffle=True), 8))
        spent = timed_here(lambda: drain(torch.utils.data.DataLoader(frames, BATCH, shuffle=True)))
    else:
        loader = rb.Loader(root, BATCH, cache=True, **SETTINGS)
        drain(islice(loader, 8))  # as on lerobot's side, the first batches are not timed
        if side == "cold":
            drop_from_page_cache()
        spent = timed_here(lambda: drain(loader.one_pass()))
    return count / spent[0], count / spent[1], peak_megabytes()


def episodes_per_batch(root, **options):
    batches = islice(rb.Loader(root, BATCH, **SETTINGS, **options).stream(images=False), 1000)
    return np.mean([len(set(batch["episode_index"].tolist())) for batch in batches])


def compare(codec, cameras):
    root, case = inputs(codec, cameras), f"Loader, {codec}, {cameras} camera{'s' * (cameras > 1)}"
    batch_size = {"AV1": 48, "H.264": 6}[codec] // cameras
    script = Path(__file__).with_name("loader_lerobot.py")
    per_cpu, per_second = (
        float(run_oracle("v3.0", script, root, batch_size, 24, workers).split()[-1]) for workers in (0, 2)
    )
    titles = {"streamed": "streamed", "first epoch": "first epoch with its fill", "cached": "cached"}
    titles |= {"items": "cached `FrameDataset`", "cold": "cached, read from disk"}
    for side, title in titles.items():
        wall, cpu, megabytes = in_fresh_process("loader", side, root, cameras)
        own = f"{cpu:,.0f}/CPU s, {wall:,.0f}/s, {megabytes:.0f} MB"
        row(f"{case}, {title}", own, f"{per_cpu:,.0f}/CPU s, {per_second:,.0f}/s", cpu / per_cpu)
    shutil.rmtree(CACHE)


def at_ten_times_the_data(codec, cameras):
    root, case = inputs(codec, cameras, 10 * EPISODES), f"Loader, {codec}, {cameras} camera{'s' * (cameras > 1)}"
    mixed, uniform = episodes_per_batch(root, shuffle_buffer_size=BUFFERS[cameras]), episodes_per_batch(root)
    row(f"{case}, episodes in a streamed batch", f"{mixed:.0f}", f"{uniform:.0f} if uniform", mixed / uniform)
    if cameras == 1:
        _, cpu, megabytes = in_fresh_process("loader", "streamed", root, cameras)
        row(f"{case}, streamed from ten times the data", f"{cpu:,.0f}/CPU s, {megabytes:.0f} MB")


def main():
    for codec in CODECS:
        for cameras in BUFFERS:
            compare(codec, cameras)
            at_ten_times_the_data(codec, cameras)


if __name__ == "__main__":
    print(*ours(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))) if sys.argv[1:] else main()
