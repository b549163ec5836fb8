"""Datasets as a training framework would have them, to be named in configs."""

import random
from pathlib import Path

import numpy as np
import torch

READS = []


class Clips(torch.utils.data.Dataset):
    """Ten samples. Each shows its number, which says what split it is from."""

    def __init__(self, root="", split="train", shuffle=False, **settings):
        self.root, self.settings = root, {"root": root, "split": split, "shuffle": shuffle, **settings}
        self.numbers = {"train": range(7), "val": range(7, 10), "full": range(10)}[split]

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, index):
        READS.append(index)
        return {
            "video": torch.full((3, 5, 48, 64), self.numbers[index], dtype=torch.uint8),
            "action": torch.zeros(4, 7),
            "ai_caption": f"wording {random.random()} {np.random.rand()} {torch.rand(1).item()}",
            "number": self.numbers[index],
            "settings": self.settings,
            "seen_mode": getattr(self, "_mode", None),
        }


class WithMode(Clips):
    _mode = "training"


class Unsplit(Clips):
    def __init__(self, root):
        super().__init__(root, "full")


class Flagged(Clips):
    def __init__(self, is_val=False):
        super().__init__("", "val" if is_val else "train")


class Sharded(Clips):
    _all_shard_roots = ("somewhere",)

    def __init__(self, split):
        super().__init__("", split)
        self.numbers, self.waiting = [], self.numbers

    def _register_sources(self):
        self.numbers = self.waiting


class Files(Clips):
    """A sample for each video file, which it reads as plain files."""

    def __init__(self, root, credential_path=None):
        super().__init__(root)
        self.numbers = [len(path.read_bytes()) % 256 for path in sorted(Path(root).rglob("*.mp4"))]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, split, promised=None):
        self.clips, self.promised = WithMode("", split), promised
        self.datasets = [self.clips]

    def __len__(self):
        return self.promised

    def __iter__(self):
        return map(self.clips.__getitem__, range(len(self.clips)))


class Transform:
    text_tokenizer = "a large model"

    def __call__(self, item):
        assert self.text_tokenizer is None and item["mode"] != "vision"
        video = item["video"].repeat(1, 1, 8, 8)
        return item | {
            "video": video,
            "ai_caption": {"text": item["ai_caption"], "mode": item["mode"]},
            "raw_action_dim": 7,
        }


class Mixture(torch.utils.data.IterableDataset):
    """Draws at random for training, and holds what it draws from."""

    def __init__(self, list_of_datasets, cfg_dropout_rate=0, resolution=None):
        [entry] = list_of_datasets if isinstance(list_of_datasets, list) else [list_of_datasets]
        entry["dataset"].settings["cfg_dropout_rate"] = cfg_dropout_rate
        self.dataset, self.transform = entry["dataset"], Transform()

    def __iter__(self):
        return iter(lambda: self.transform(random.choice(self.dataset)), None)

    def __len__(self):
        return 10**9


class Transforming(WithMode):
    """Applies its own transform, as torch datasets usually do."""

    def __init__(self, split):
        super().__init__("", split)
        self.transform = Transform()

    def __getitem__(self, index):
        return self.transform(super().__getitem__(index) | {"mode": self._mode})
