"""The Robometer export beside the reference method: TFDS decodes whole episodes, and a pool pipes them to ffmpeg."""

import io
import multiprocessing
import os
import shutil
import subprocess
import sys
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
from benchmarks.measure import WORK, in_fresh_process, peak_megabytes, row, timed_here
from PIL import Image

FFMPEG = Path(__file__).parents[2] / ".oracles/v3.0/bin/ffmpeg"
CAMERAS = {
    "droid": ["exterior_image_1_left", "exterior_image_2_left", "wrist_image_left"],
    "toto": ["image"],
    "bridge_dataset": ["image_0"],
}
CASES = {"droid": "DROID's JPEGs", "toto": "640x480 PNGs", "bridge_dataset": "25 short episodes of Bridge"}


def shrunk(frames):
    chosen = frames[np.linspace(0, len(frames) - 1, min(64, len(frames))).astype(int)]
    height, width = (int(side * 240 / min(frames.shape[1:3])) for side in frames.shape[1:3])
    size = width + width % 2, height + height % 2
    return np.stack([cv2.resize(frame, size, interpolation=cv2.INTER_AREA) for frame in chosen])


def reference_clip(frames, path):
    small = shrunk(frames)
    path.parent.mkdir(parents=True, exist_ok=True)
    source = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", f"{small.shape[2]}x{small.shape[1]}", "-r", "10", "-i", "-"]
    target = ["-an", "-c:v", "libx264", "-profile:v", "high", "-pix_fmt", "yuv420p", "-movflags", "+faststart"]
    subprocess.run([FFMPEG, "-y", "-v", "error", *source, *target, path], input=small.tobytes(), check=True)


def reference(data_dir, name, output):
    import tensorflow_datasets as tfds

    from robonb.core.extras import tensorflow

    def work():
        builder, config = (
            tfds.builder_from_directory(next((data_dir / name).iterdir())),
            tfds.ReadConfig(interleave_cycle_length=1),
        )
        episodes = enumerate(tfds.as_numpy(builder.as_dataset("train", read_config=config)))
        with multiprocessing.get_context("spawn").Pool(len(os.sched_getaffinity(0))) as pool:
            while batch := [(at, list(episode["steps"])) for at, episode in islice(episodes, 8)]:
                clips = [
                    (
                        np.stack([step["observation"][key] for step in steps]),
                        output / f"oxe_{name}/shard_0000/episode_{at:06d}/clip@{key}.mp4",
                    )
                    for at, steps in batch
                    if steps[0].get("language_instruction") != b""
                    for key in CAMERAS[name]
                ]
                pool.starmap(reference_clip, clips)
            pool.close()
            pool.join()

    tensorflow()
    return timed_here(work)


def ours(data_dir, name, output):
    from robonb.stages.oxe import export

    model = export.load_text_model("sentence-transformers/all-MiniLM-L6-v2")
    export.load_text_model = lambda name: model
    import robonb.formats.rlds.read.dataset  # noqa: F401

    return timed_here(
        lambda: export.export_oxe(data_dir, f"oxe_{name}", output, cameras=CAMERAS[name], cache_dir=output / "cache")
    )


def exactly_decoded(camera):
    """TensorFlow's quick JPEG transform adds noise of its own, so it is no measure of quality."""
    return np.stack([Image.open(io.BytesIO(data)) for data in camera.files()])


def quality(data_dir, name, output):
    """The mean PSNR of all frames against the resized source, and the megabytes of all clips."""
    from support.helpers import decode_all

    import robonb as rb

    scores = []
    for episode in rb.open_dataset(data_dir / name, cache_dir=WORK / "cache")[::4]:
        for key in CAMERAS[name] if episode.task else ():
            clip = decode_all(output / f"oxe_{name}/shard_0000/episode_{episode.episode_index:06d}/clip@{key}.mp4")[0]
            scores += list(map(cv2.PSNR, clip, shrunk(exactly_decoded(episode.camera(key)))))
    return np.mean(scores), sum(path.stat().st_size for path in output.rglob("*.mp4")) / 1e6


def main():
    from benchmarks.rlds_inputs import droid_data, png_data
    from support.helpers import REAL_DATA

    data_dirs = droid_data(24, shard_length=6), png_data(), REAL_DATA / "rlds_bridge_octo"
    for (name, case), data_dir in zip(CASES.items(), data_dirs, strict=True):
        runs = {"reference": [], "ours": []}
        for side in ["ours", "reference", "ours"] * 2 + ["ours"]:
            shutil.rmtree(WORK / side, ignore_errors=True)
            runs[side].append(in_fresh_process("oxe", side, data_dir, name, WORK / side))
        found = {
            side: (*np.median(figures, axis=0), *quality(data_dir, name, WORK / side)) for side, figures in runs.items()
        }
        shown = {
            side: f"{wall:.1f} s ({cpu:.1f} CPU s), {peak:,.0f} MB, {psnr:.1f} dB in {size:.2f} MB"
            for side, (wall, cpu, peak, psnr, size) in found.items()
        }
        row(f"Robometer clips, {case}", shown["ours"], shown["reference"], found["reference"][0] / found["ours"][0])


if __name__ == "__main__":
    if sys.argv[1:]:
        side, data_dir, name, output = sys.argv[1:]
        print(*{"reference": reference, "ours": ours}[side](Path(data_dir), name, Path(output)), peak_megabytes())
    else:
        main()
