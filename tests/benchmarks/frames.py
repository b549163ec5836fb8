"""Segments and random samples of real footage, beside lerobot 0.7.1 and torchcodec, in frames per CPU second."""

import json
import random
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
from benchmarks.measure import in_fresh_process, row
from benchmarks.rlds_inputs import footage, generated
from support.oracles import run_oracle
from torch.utils.data import DataLoader

import robonb as rb
from robonb.demo.recorder import PlannedEpisode, record, record_video
from robonb.media.decode import decode

CAMERA, EPISODES, LENGTH = "observation.images.wrist", 6, 500
CODECS = {  # and the number of random samples
    "av1": ({"encoder": "libsvtav1", "options": {"g": "2", "crf": "30", "preset": "12"}}, 600),
    "h264": ({"options": {"g": "250", "sc_threshold": "0"}}, 40),
}


def inputs(codec):
    """The same episodes in v2.1, which has a file for each segment, and in v3.0 for lerobot."""

    def write(folder):
        frames, actions = footage("so101", 480, 640), np.zeros((LENGTH, 6), np.float32)
        films = [
            partial(record_video, pictures=frames[50 * at :][:LENGTH], **CODECS[codec][0]) for at in range(EPISODES)
        ]
        takes = [
            PlannedEpisode("play chess", {"action": actions, "observation.state": actions}, {CAMERA: film})
            for film in films
        ]
        rb.convert(record(folder / "v2.1", takes, 30), folder / "v3.0", "v3.0")

    folder = generated(f"frames-{codec}", write)
    segments = [
        (str(one.episode.camera(CAMERA).path), one.ids) for one in rb.SegmentDataset(folder / "v2.1", CAMERA).segments
    ]
    (folder / "segments.json").write_text(json.dumps(segments))
    return folder


def ours(side, folder, count):
    if side in ("segments", "decoding"):
        dataset = rb.SegmentDataset(folder / "v2.1", CAMERA)
    else:
        dataset = rb.FrameDataset(folder / "v3.0", return_uint8=side not in ("float", "batches"))

    def work(seed):
        if side == "segments":
            return sum(meta["valid_frame_count"] for meta, _ in dataset)
        if side == "decoding":
            return sum(1 for one in dataset.segments for _ in decode(one.episode.camera(CAMERA).index, one.ids))
        chosen = (
            range(seed * LENGTH, (seed + 1) * LENGTH)
            if side == "in order"
            else random.Random(seed).sample(range(len(dataset)), count)
        )
        if side == "random decoding":  # all episodes are in one file
            index = dataset.dataset[0].camera(CAMERA).index
            return sum(1 for at in chosen for _ in decode(index, [at]))
        if side == "batches":
            return sum(map(len, DataLoader(dataset, 32, sampler=chosen, collate_fn=list)))
        return len([dataset[at]["index"] for at in chosen])

    work(0)  # neither side pays for the first touch of its memory
    start = time.process_time()
    return work(1) / (time.process_time() - start)


def main():
    for codec, (_, count) in CODECS.items():
        folder, script = inputs(codec), Path(__file__).with_name("frames_peers.py")
        runs = []
        for _ in range(3):
            runs.append(
                {
                    side: in_fresh_process("frames", side, folder, count)[0]
                    for side in ("segments", "decoding", "float", "batches", "uint8", "random decoding", "in order")
                }
            )
            for side in (
                "reference",
                "torchcodec",
                "lerobot float",
                "lerobot batches",
                "lerobot uint8",
                "lerobot in order",
            ):
                root = folder / "v3.0" if side.startswith("lerobot") else folder
                runs[-1][side] = float(run_oracle("v3.0", script, side, root, count).split()[-1])
        found = {side: np.median([run[side] for run in runs]) for side in runs[0]}
        for own, other, case in [
            ("segments", "reference", "Segments of {}, beside PyAV and a float resize"),
            ("segments", "torchcodec", "Segments of {}, beside torchcodec"),
            ("segments", "decoding", "Segments of {}, beside decoding alone"),
            ("float", "lerobot float", "Random frames of {} as float"),
            ("batches", "lerobot batches", "Random frames of {} as float, in batches of 32"),
            ("uint8", "lerobot uint8", "Random frames of {} as uint8"),
            ("uint8", "random decoding", "Random frames of {}, beside decoding alone"),
            ("in order", "lerobot in order", "Frames of {} in order"),
        ]:
            row(case.format(codec), f"{found[own]:.0f}/CPU s", f"{found[other]:.0f}/CPU s", found[own] / found[other])


if __name__ == "__main__":
    print(ours(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))) if sys.argv[1:] else main()
