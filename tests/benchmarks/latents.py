"""The latents job beside a plain loop over `vae.encode`, with Wan 2.2's full architecture and random weights.

The targets are twice the loop's speed, and a GPU that is 90% busy. It needs a GPU and `nvidia-smi`.
`python -m benchmarks.latents tiny` only tries the code, with a tiny model on the CPU.
"""

import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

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


def busy_percent():
    """From the driver's own tool, since `torch.cuda.utilization` needs a package that robonb does not install."""
    gpu = f"--id=GPU-{torch.cuda.get_device_properties(0).uuid}"
    query = ["nvidia-smi", gpu, "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
    return float(subprocess.check_output(query))


def timed_and_watched(work, device):
    """The seconds that the work takes, and those in words with how busy the GPU was."""
    if device == "cpu":
        wall, _ = timed_here(work)
        return wall, f"{wall:.1f} s, no GPU"
    done = threading.Event()

    def watch():
        samples = [busy_percent()]
        while not done.wait(0.25):
            samples.append(busy_percent())
        return np.mean(samples)

    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(watch)
        try:
            wall, _ = timed_here(work)
        finally:
            done.set()
    return wall, f"{wall:.1f} s, GPU {busy.result():.0f}% busy"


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
    plain_wall, plain = timed_and_watched(lambda: plain_loop(root, model, typed, device, dtype), device)
    wall, ours = timed_and_watched(lambda: rb.encode_latents(root, model=model, segments=typed, device=device), device)
    (print if is_tiny else row)("Latents on a GPU", ours, plain, plain_wall / wall)


if __name__ == "__main__":
    main(sys.argv[1:] == ["tiny"])
