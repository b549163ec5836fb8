"""One editing job, timed without its imports. Runs as robonb, or in the v3.0 oracle as lerobot."""

import os
import sys
import time
from pathlib import Path

DELETED, TRIMMED = list(range(5, 60, 10)), 15  # episodes; frames at each end


def robonb_jobs(work, output):
    import pandas  # noqa: F401  pyarrow would import it inside the timed part

    import robonb as rb
    import robonb.formats.lerobot.write

    convert = rb.convert

    def trim():
        def ends(episode):
            return (episode["frame_index"] < TRIMMED) | (episode["frame_index"] >= len(episode) - TRIMMED)

        rb.write_dataset(rb.open_dataset(work / "v3.0").drop_frames(ends), output)

    return {
        "merge": lambda: convert(work / "copy-*", output),
        "delete": lambda: convert(work / "v3.0", output, exclude_episodes=DELETED),
        "split": lambda: convert(work / "v3.0", output, val_fraction=0.2),
        "v2.1 to v3.0": lambda: convert(work / "v2.1", output, "v3.0"),
        "trim": trim,
    }


def lerobot_jobs(work, output):
    from lerobot.datasets.dataset_tools import delete_episodes, merge_datasets, split_dataset
    from lerobot.datasets.lerobot_dataset import LeRobotDataset
    from lerobot.scripts.convert_dataset_v21_to_v30 import convert_dataset

    def opened(root):
        return LeRobotDataset("local/bench", root=root)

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
        "merge": lambda: merge_datasets([opened(root) for root in sorted(work.glob("copy-*"))], "local/all", output),
        "delete": lambda: delete_episodes(opened(work / "v3.0"), DELETED, output),
        "split": lambda: split_dataset(opened(work / "v3.0"), {"train": 0.8, "val": 0.2}, output),
        "v2.1 to v3.0": lambda: convert_dataset("local/bench", root=output, push_to_hub=False),  # works in place
        "trim": trim,
    }


if __name__ == "__main__":
    side, name, work, output = sys.argv[1:]
    job = {"robonb": robonb_jobs, "lerobot": lerobot_jobs}[side](Path(work), Path(output))[name]
    wall, cpu = time.perf_counter(), sum(os.times()[:4])
    job()
    print(time.perf_counter() - wall, sum(os.times()[:4]) - cpu)
