"""The latents job beside a plain loop over `vae.encode`, with Wan 2.2's full architecture and random weights.

It needs a GPU. `python -m benchmarks.latents tiny` only tries the code, with a tiny model on the CPU.
"""

import shutil
import sys
import threading

import numpy as np
import torch
from benchmarks.frames import CAMERA, inputs
from benchmarks.measure import WORK, row, timed_here
from benchmarks.rlds_inputs import generated
from diffusers import AutoencoderKLWan

import robonb as rb
from robonb.demo.wan import tiny_wan


def plain_loop(root, model, typed, device, dtype):
    """Decode, resize in floats, encode and save, one segment after the other. It leaves out the text."""
    vae = AutoencoderKLWan.from_pretrained(model, subfolder="vae", torch_dtype=dtype).to(device)
    for at, one in enumerate(rb.SegmentDataset(root, CAMERA, segments=typed).segments):
        frames = torch.from_numpy(one.episode.frames(CAMERA, one.ids)).permute(0, 3, 1, 2) / 255
        video = torch.nn.functional.interpolate(frames, (256, 256), mode="bilinear") * 2 - 1
        with torch.inference_mode():
            latent = vae.encode(video.permute(1, 0, 2, 3)[None].to(device, dtype)).latent_dist.mean
        torch.save(latent.cpu(), root / f"plain_{at}.pth")


def with_busy_share(work):
    samples, done = [], threading.Event()

    def watch():
        while torch.cuda.is_available() and not done.wait(0.1):
            samples.append(torch.cuda.utilization())  # needs nvidia-ml-py

    threading.Thread(target=watch, daemon=True).start()
    wall, _ = timed_here(work)
    done.set()
    return wall, np.mean(samples or [np.nan])


def main(is_tiny):
    if not is_tiny and not torch.cuda.is_available():
        return print("latents: not measured, since there is no GPU")
    full = {} if is_tiny else {"base_dim": 160, "decoder_base_dim": 256, "num_res_blocks": 2}
    model = generated(f"wan-{'tiny' if is_tiny else 'full'}", lambda folder: tiny_wan(folder, **full))
    shutil.rmtree(root := WORK / "latents", ignore_errors=True)
    shutil.copytree(inputs("av1") / "v2.1", root)
    starts = range(0, 1 if is_tiny else 260, 5)
    typed = [
        {"episode_index": at, "start_frame": start, "end_frame": start + 120 + 20 * at}
        for at in range(6)
        for start in starts
    ]
    device, dtype = ("cpu", torch.float32) if is_tiny else ("cuda", torch.bfloat16)
    plain_loop(root, model, typed[:2], device, dtype)  # so that neither side pays for starting the device
    plain = with_busy_share(lambda: plain_loop(root, model, typed, device, dtype))
    job = with_busy_share(lambda: rb.encode_latents(root, model=model, segments=typed, device=device))
    sides = [f"{wall:.1f} s, GPU {busy:.0f}% busy" for wall, busy in (job, plain)]
    (print if is_tiny else row)("Latents on a GPU", *sides, plain[0] / job[0])


if __name__ == "__main__":
    main(sys.argv[1:] == ["tiny"])
