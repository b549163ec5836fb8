"""Runs in lerobot's environment: the manual's ACT example, as it stands."""

import re

import numpy as np
import torch
from lerobot.datasets.sampler import EpisodeAwareSampler
from lerobot.policies.act.configuration_act import ACTConfig
from lerobot.policies.factory import make_policy, make_pre_post_processors
from support.helpers import REPO

import robonb as rb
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


def test_lerobots_own_factories_take_a_frame_dataset(tmp_path):
    view = rb.open_dataset(teleop_demo(tmp_path / "my_set"))[:2].rename({"action.wbc": "action"})
    frames = rb.FrameDataset(view, {"action": [0, 1 / view.fps]}, size=(48, 64), cache=True)
    config = ACTConfig(chunk_size=2, n_action_steps=2, dim_model=64, pretrained_backbone_weights=None, device="cpu")
    policy = make_policy(config, ds_meta=frames.meta)
    preprocess, _ = make_pre_post_processors(config, dataset_stats=frames.meta.stats)
    bounds = frames.meta.episodes["dataset_from_index"], frames.meta.episodes["dataset_to_index"]
    sampler = EpisodeAwareSampler(*bounds, drop_n_last_frames=1, shuffle=True)
    assert config.input_features[view.cameras[0]].shape == (3, 48, 64) and len(sampler) == len(frames) - 2

    loader = rb.Loader(view, 4, size=(48, 64), delta_timestamps={"action": [0, 1 / view.fps]}, cache=True)
    for batches in (torch.utils.data.DataLoader(frames, 4, sampler=sampler), loader.to_torch()):
        loss, _ = policy(preprocess(next(iter(batches))))
        assert torch.isfinite(loss)
