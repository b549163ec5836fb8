"""One editing job, timed without its imports. Runs as robonb, or in the v3.0 oracle as lerobot."""

import os
import sys
import time
from pathlib import Path

DELETED, TRIMMED = list(range(5, 60, 10)), 15  # episodes; frames at each end
CAMERA, STATE = "observation.images.cam_high", "observation.state"
LEFT, SIDE = 80, 480  # of the crop
PRESET, CRF, GOP = "ultrafast", 23, 2  # of x264, on both sides


def robonb_jobs(work, output):
    import pandas  # noqa: F401  pyarrow would import it inside the timed part
    from pydantic import TypeAdapter  # noqa: F401  and robonb this

    import robonb as rb
    import robonb.formats.lerobot.write.writer

    convert = rb.convert

    def trim():
        def ends(episode):
            return (episode["frame_index"] < TRIMMED) | (episode["frame_index"] >= len(episode) - TRIMMED)

        rb.write_dataset(rb.open_dataset(work / "v3.0").drop_frames(ends), output)

    def edit(change, source="v3.0", **options):
        return lambda: rb.write_dataset(change(rb.open_dataset(work / source)), output, **options)

    x264 = {"codec": "h264", "preset": PRESET, "crf": CRF, "gop": GOP}
    return {
        "add a column": edit(lambda dataset: dataset.with_column("delta", lambda one: one["action"] - one[STATE])),
        "remove a column": edit(lambda dataset: dataset.drop_columns(STATE)),
        "rename a column": edit(lambda dataset: dataset.rename({STATE: "observation.joints"})),
        "images to video": edit(lambda dataset: dataset, "images", **x264),
        "crop": edit(lambda dataset: dataset.map_frames(rb.Crop(0, LEFT, SIDE, SIDE)), **x264),
        "merge": lambda: convert(work / "copy-*", output),
        "delete": lambda: convert(work / "v3.0", output, exclude_episodes=DELETED),
        "split": lambda: convert(work / "v3.0", output, val_fraction=0.2),
        "v2.1 to v3.0": lambda: convert(work / "v2.1", output, "v3.0"),
        "trim": trim,
    }


def lerobot_jobs(work, output):
    import numpy as np
    from lerobot.configs.video import RGBEncoderConfig
    from lerobot.datasets import dataset_tools as tools
    from lerobot.datasets.lerobot_dataset import LeRobotDataset
    from lerobot.scripts.convert_dataset_v21_to_v30 import convert_dataset

    x264 = RGBEncoderConfig(vcodec="h264", preset=PRESET, crf=CRF, g=GOP)

    def opened(root, **options):
        return LeRobotDataset("local/bench", root=root, **options)

    def column(source, name):
        return np.stack(source.hf_dataset.data[name].to_numpy())

    def add():
        source = opened(work / "v3.0")
        delta = column(source, "action") - column(source, STATE)
        tools.add_features(source, {"delta": (delta, source.features["action"])}, output)

    def rename():
        source = opened(work / "v3.0")
        tools.modify_features(
            source, {"observation.joints": (column(source, STATE), source.features[STATE])}, STATE, output
        )

    def crop():
        source = opened(work / "v3.0", return_uint8=True)
        features = {name: source.features[name] for name in (STATE, "action")}
        features[CAMERA] = {"dtype": "video", "shape": (SIDE, SIDE, 3), "names": ["height", "width", "channels"]}
        options = {"rgb_encoder": x264, "streaming_encoding": True, "encoder_drop_on_full": False}
        target = LeRobotDataset.create("local/cropped", source.fps, features, output, **options)
        for episode in source.meta.episodes:
            for row in range(episode["dataset_from_index"], episode["dataset_to_index"]):
                item = source[row]
                picture = item[CAMERA][:, :SIDE, LEFT : LEFT + SIDE].permute(1, 2, 0)
                target.add_frame({name: item[name] for name in (STATE, "action", "task")} | {CAMERA: picture})
            target.save_episode()
        target.finalize()

    def trim():
        source = opened(work / "v3.0")
        features = {name: item for name, item in source.features.items() if name.startswith(("observation", "action"))}
        target = LeRobotDataset.create("local/trimmed", source.fps, features, output)
        for episode in source.meta.episodes:
            for row in range(episode["dataset_from_index"] + TRIMMED, episode["dataset_to_index"] - TRIMMED):
                item = source[row]
                frame = {name: item[name].permute(1, 2, 0) if item[name].ndim == 3 else item[name] for name in features}
                target.add_frame(frame | {"task": item["task"]})
            target.save_episode()
        target.finalize()

    return {
        "add a column": add,
        "remove a column": lambda: tools.remove_feature(opened(work / "v3.0"), STATE, output),
        "rename a column": rename,
        "images to video": lambda: tools.convert_image_to_video_dataset(
            opened(work / "images"), output, rgb_encoder=x264
        ),
        "crop": crop,
        "merge": lambda: tools.merge_datasets(
            [opened(root) for root in sorted(work.glob("copy-*"))], "local/all", output
        ),
        "delete": lambda: tools.delete_episodes(opened(work / "v3.0"), DELETED, output),
        "split": lambda: tools.split_dataset(opened(work / "v3.0"), {"train": 0.8, "val": 0.2}, output),
        "v2.1 to v3.0": lambda: convert_dataset("local/bench", root=output, push_to_hub=False),  # works in place
        "trim": trim,
    }


if __name__ == "__main__":
    side, name, work, output = sys.argv[1:]
    job = {"robonb": robonb_jobs, "lerobot": lerobot_jobs}[side](Path(work), Path(output))[name]
    wall, cpu = time.perf_counter(), sum(os.times()[:4])
    job()
    print(time.perf_counter() - wall, sum(os.times()[:4]) - cpu)
