"""The clean job, as a whole papermill process, beside the usual method."""

import functools
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import av
import nbformat
import numpy as np
from benchmarks.measure import WORK, job, measure, row
from nbformat.v4 import new_code_cell, new_notebook
from support.helpers import REAL_DATA, read_lines, video_path

from robonb.demo.recorder import PlannedEpisode, record_video
from robonb.demo.teleop import CAMERA, FPS, record_teleop, teleop_columns

WIDE = {CAMERA: "v21_cr5_av1/videos/*/*/*.mp4", "observation.images.side": "v20_gr00t_gr1_sim/videos/*/*/*.mp4"}
FOOTAGE = ["footage/so101_*.mp4", "v21_g1_av1_subset/videos/*/*/*.mp4", "footage/droid_*.mp4"]


def pictures(pattern, first, length, width=640, height=480):
    """Real frames, played forwards and backwards so that no scene cut adds a keyframe."""
    files = sorted(REAL_DATA.glob(pattern))
    with av.open(str(files[first % len(files)])) as container:
        frames = list(container.decode(video=0))
    order = [*range(len(frames)), *range(len(frames) - 2, 0, -1)]
    for at in range(first, first + length):
        yield frames[order[at % len(order)]].to_ndarray(width=width, height=height, format="rgb24")


def place_dropouts(random, length, count, start=0, longest=100):
    edges = np.linspace(start + 2, length, count + 1).astype(int)
    sizes = random.integers(10, longest + 1, count)
    starts = [random.integers(low, high - size - 1) for low, high, size in zip(edges, edges[1:], sizes, strict=False)]
    return [range(first, first + size) for first, size in zip(starts, sizes, strict=True)]


def long_episodes(random, episode):
    return 1500, place_dropouts(random, 1500, episode % 3)


def short_episodes(random, episode):
    trimmed = int(random.integers(5, 30))
    return 400, [range(trimmed), *place_dropouts(random, 400, 3, trimmed, longest=40)]


def one_episode(random, episode):
    return short_episodes(random, episode)


def two_cameras_at_720p(random, episode):
    return 500, place_dropouts(random, 500, episode % 3)


def films(shape, episode, length):
    """By camera, a function that writes the episode's video. The 30 episodes of a shape share 6 videos."""
    if shape is two_cameras_at_720p:
        frames = {camera: pictures(pattern, episode, length, 1280, 720) for camera, pattern in WIDE.items()}
        return {camera: functools.partial(record_video, pictures=own, fps=FPS) for camera, own in frames.items()}
    clip = episode // 3 % 6
    if not (video := WORK / f"clip-{length}-{clip}.mp4").exists():
        record_video(video, pictures(FOOTAGE[clip % 3], 53 * clip, length), FPS)
    return {CAMERA: functools.partial(shutil.copyfile, video)}


def recording(shape):
    root, random, takes = WORK / shape.__name__, np.random.default_rng(0), []
    if (root / "meta/info.json").exists():
        return root
    for episode in range({one_episode: 1, two_cameras_at_720p: 6}.get(shape, 30)):
        length, dropouts = shape(random, episode)
        takes.append(
            PlannedEpisode("tidy the table", teleop_columns(length, episode, dropouts), films(shape, episode, length))
        )
    return record_teleop(root, takes)


def worst_psnr(source, output, provenance):
    worst = np.inf
    for line in provenance:
        kept = {at for start, end in line["frames"] for at in range(start, end)}
        paths = [video_path(root, line["episode_index"], CAMERA) for root in (source, output)]
        if paths[0].read_bytes() == paths[1].read_bytes():
            continue
        with av.open(str(paths[0])) as old, av.open(str(paths[1])) as new:
            wanted = (frame for at, frame in enumerate(old.decode(video=0)) if at in kept)
            for before, after in zip(wanted, new.decode(video=0), strict=True):
                error = np.square(before.to_ndarray().astype(np.float32) - after.to_ndarray()).mean()
                worst = min(worst, 10 * np.log10(255**2 / max(error, 1e-9)))
    return worst


def video_megabytes(root):
    return sum(path.stat().st_size for path in root.glob("videos/**/*.mp4")) / 1e6


def median_cost(output, *command):
    costs = []
    for _ in range(3):
        shutil.rmtree(output, ignore_errors=True)
        costs.append(measure(*command))
    return replace(sorted(costs, key=lambda one: one.wall)[1], megabytes=max(one.megabytes for one in costs))


def compare(shape):
    source, ours, theirs = recording(shape), WORK / "ours", WORK / "theirs"
    imported = median_cost(ours, sys.executable, "-c", "import sys, robonb; robonb.clean(*sys.argv[1:])", source, ours)
    command = median_cost(ours, Path(sys.executable).with_name("robonb"), "clean", source, "--output-path", ours)
    cost = median_cost(ours, *job("clean", dataset_path=source, output_path=ours))
    shutil.rmtree(theirs, ignore_errors=True)
    baseline = measure(sys.executable, Path(__file__).with_name("clean_baseline.py"), source, theirs)
    provenance, sides = read_lines(ours / "meta/provenance.jsonl"), []
    for root, spent in ((ours, cost), (theirs, baseline)):
        video = f"{worst_psnr(source, root, provenance):.1f} dB in {video_megabytes(root):.3g} MB"
        sides.append(f"{spent.wall:.1f} s, {spent.megabytes:.0f} MB, {video}")
    case = f"Clean, {shape.__name__.replace('_', ' ')}"
    row(case, *sides, baseline.wall / cost.wall)
    for way, spent in (("by import", imported), ("by command", command)):
        row(f"{case}, {way}", f"{spent.wall:.1f} s", f"{baseline.wall:.1f} s", baseline.wall / spent.wall)


def empty_job():
    nbformat.write(new_notebook(cells=[new_code_cell("pass")]), path := WORK / "empty.ipynb")
    cost = median_cost(WORK / "ours", job("clean")[0], path, WORK / "report.ipynb", "-k", "python3", "-l", "python")
    row("papermill on an empty notebook", f"{cost.wall:.1f} s")


if __name__ == "__main__":
    empty_job()
    for shape in (long_episodes, short_episodes, one_episode, two_cameras_at_720p):
        if shape.__name__ in sys.argv[1:] or not sys.argv[1:]:
            compare(shape)
