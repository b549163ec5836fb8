"""Every job that writes, on small inputs: how to run it, and what of its output must always come out the same."""

from functools import partial
from pathlib import Path

import torch

import robonb as rb
from robonb.core.manifest import MANIFEST, unchanged_files
from robonb.demo.wan import tiny_wan
from support.helpers import contents, with_dropouts
from support.rlds_data import numbered_droid
from support.tiny_models import tiny_sentence_model

NAMES = ["clean", "to_lerobot", "to_rlds", "droid", "oxe", "latents", "samples"]


def make_inputs(folder):
    with_dropouts(folder / "recording")
    numbered_droid(folder / "tfds", [30, 25, 35, 28])
    tiny_sentence_model(folder / "text_model")
    tiny_wan(folder / "wan")
    return folder


def job(name, inputs, output, **options):
    recording, tfds, cache = (
        inputs / "recording",
        inputs / "tfds",
        {"cache_dir": output.with_name(f"{output.name}-cache")},
    )
    calls = {
        "clean": lambda: partial(rb.clean, recording, output),
        "to_lerobot": lambda: partial(rb.convert, tfds / "droid", output, "v3.0", **cache),
        "to_rlds": lambda: partial(rb.convert, recording, output / "robot/1.0.0", "rlds"),
        "droid": lambda: partial(rb.prepare_droid, tfds, output_dir=output, batch_size=1024, image_size=8, **cache),
        "oxe": lambda: partial(
            rb.export_oxe, tfds, "oxe_droid", output, text_model=inputs / "text_model", max_frames=4, **cache
        ),
        "latents": lambda: partial(rb.encode_latents, recording, output, model=inputs / "wan", height=32, width=32),
        "samples": lambda: partial(rb.export_samples, dataset_path=recording, output_dir=output, sample_stride=15),
    }
    return calls[name]()(**options)


def outcome(output):
    """A digest by file. Latents depend on their batch in the last bit, and `datasets` records a random fingerprint."""
    found = {name: digest for name, digest in contents(output).items() if not name.endswith(("lock", "state.json"))}
    for name in [name for name in found if name.endswith(MANIFEST)]:  # it holds checksums of those two
        found[name] = tuple(sorted(unchanged_files(Path(output, name).parent)))
    latents = {name: torch.load(Path(output, name))["latent"].float() for name in found if name.endswith(".pth")}
    return {name: digest for name, digest in found.items() if name not in latents}, latents


def assert_same_outcome(output, expected):
    (files, latents), (expected_files, expected_latents) = outcome(output), outcome(expected)
    assert files and not files.items() ^ expected_files.items(), sorted(files.items() ^ expected_files.items())
    torch.testing.assert_close(latents, expected_latents, rtol=2**-7, atol=1e-3)
