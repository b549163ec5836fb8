"""Runs in lerobot's environment: the manual's ACT example, as it stands."""

import re

import numpy as np
import torch
from support.helpers import REPO

from robonb.demo.teleop import teleop_demo


def test_the_manuals_act_example_learns(tmp_path, monkeypatch):
    blocks = re.findall(r"(?s)```python\n(.*?)```", (REPO / "docs/trainers.md").read_text())
    [example] = [block for block in blocks if "ACTPolicy" in block]
    teleop_demo(tmp_path / "my_set")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "downloads"))
    names = {}
    exec(example, names)

    losses = names["losses"]
    print(np.round(losses, 3))
    assert len(losses) == 20 and np.mean(losses[-5:]) < 0.8 * np.mean(losses[:5])
    assert not (tmp_path / "downloads").exists()

    # lerobot's processors pass a column unchanged if they find no statistics for it.
    view, frames = names["view"], names["frames"]
    batch = torch.utils.data.default_collate([frames[at] for at in range(0, len(frames), 20)])
    normalised = names["preprocess"](batch)
    for name in ("observation.state", "action", *view.cameras):
        mean, std = (torch.tensor(np.array(view.stats()[name][key]), dtype=torch.float32) for key in ("mean", "std"))
        assert torch.allclose(normalised[name], (batch[name] - mean) / (std + 1e-8), atol=1e-4)
        assert not torch.allclose(normalised[name], batch[name])
