import json

import numpy as np
import pytest
import torch
from support.helpers import decode_all, with_dropouts
from support.jobs import run_job

from robonb.demo.numbered import CAMERA, read_numbers
from robonb.demo.wan import tiny_wan


@pytest.mark.full
def test_raw_recordings_become_latents_and_samples_by_papermill_alone(tmp_path):
    kept = with_dropouts(tmp_path / "raw/monday")[1] + with_dropouts(tmp_path / "raw/tuesday", first=5000)[1]
    (tmp_path / "segments.csv").write_text("episode_index,start_frame,end_frame,action_text\n3,5,30,over the cut\n")
    steps = {
        "clean": {"dataset_path": "raw/*", "output_path": "cleaned"},
        "check": {"dataset_path": "cleaned", "deep": True},
        "convert": {"dataset_path": "cleaned", "output_path": "packed", "format": "v3.0"},
        "latents": {
            "dataset_path": "packed",
            "output_path": "lingbot",
            "segments": "segments.csv",
            "model": tiny_wan(tmp_path / "wan"),
        },
        "samples": {"dataset_path": "lingbot", "output_dir": "samples", "sample_stride": 5, "num_samples": 2},
    }
    for name, parameters in steps.items():
        code, shown, _ = run_job(name, tmp_path, *(part for pair in parameters.items() for part in ("-p", *pair)))
        assert code == 0, shown

    latent = torch.load(tmp_path / f"lingbot/latents/chunk-000/{CAMERA}/episode_000003_5_30.pth")
    frames = decode_all(tmp_path / f"lingbot/videos/chunk-000/{CAMERA}/episode_000003.mp4")[0]
    assert read_numbers(frames[latent["frame_ids"]]) == kept[3][5:30:3] and latent["latent"].shape == (3 * 16 * 16, 48)
    sample = tmp_path / "samples/lingbot/policy/5"
    assert read_numbers(decode_all(sample / "video.mp4")[0][:, :64, :96]) == kept[0][5:22]
    assert np.load(sample / "action_recorded.npy")[:, 0].tolist() == kept[0][5:21]
    assert '"description": "pick."' in json.loads((sample / "sample_args.json").read_text())["prompt"]
