"""Latents, read as LingBot-VA reads them."""

import numpy as np
import torch

from support.helpers import read_lines, read_meta, stored_rows


def as_the_trainer_reads(root, cameras, action_per_frame):
    """Each sample by LingBot-VA's rules, from the files alone: its episode and range, latents, text and actions."""
    info, rows, samples = read_meta(root), stored_rows(root), {}
    assert info["codebase_version"] == "v2.1" and torch.load(root / "empty_emb.pt", weights_only=True).shape[0] == 512
    actions, owners = np.array(rows["action"].to_pylist()), np.array(rows["episode_index"])
    for episode in read_lines(root / "meta/episodes.jsonl"):
        for segment in episode["action_config"]:
            number, start, end = episode["episode_index"], segment["start_frame"], segment["end_frame"]
            name = f"episode_{number:06d}_{start}_{end}.pth"
            paths = [root / f"latents/chunk-{number // info['chunks_size']:03d}" / camera / name for camera in cameras]
            if not all(path.exists() for path in paths):
                continue
            files = [torch.load(path, weights_only=True) for path in paths]
            grids = [
                one["latent"].view(one["latent_num_frames"], one["latent_height"], one["latent_width"], -1)
                for one in files
            ]
            ids = files[0]["frame_ids"]
            assert all(one["frame_ids"] == ids for one in files) and 4 * (ids[1] - ids[0]) == action_per_frame
            own = actions[owners == number][ids[0] : end]
            padded, needed = (
                np.concatenate([np.zeros((action_per_frame, own.shape[1])), own]),
                action_per_frame * len(grids[0]),
            )
            assert len(padded) >= needed and files[0]["text"] == segment["action_text"]
            samples[number, start, end] = [grid.permute(3, 0, 1, 2) for grid in grids], files[0], padded[:needed]
    return samples
