import ast
import re

import numpy as np
import pytest
import torch
from support.helpers import contents
from support.latent_files import as_the_trainer_reads

import robonb as rb
from robonb.demo.numbered import numbered_dataset
from robonb.demo.wan import tiny_wan

TOP, LEFT, RIGHT = (f"observation.images.{name}" for name in ("top", "left", "right"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_wan(tmp_path_factory.mktemp("wan"))


@pytest.fixture
def root(tmp_path):
    return numbered_dataset(tmp_path / "in", [13], cameras=[TOP, LEFT, RIGHT])


def joined_by_the_summary(result):
    """The one sample's latents, joined as LingBot-VA does when it is configured as the summary says."""
    cameras = [file.camera for file in result.files]
    t_shape = re.search(r"robotwin_tshape', and put (\S+) first", result.summary())
    if t_shape:
        cameras.sort(key=lambda camera: camera != t_shape[1])
    [(grids, _, _)] = as_the_trainer_reads(result.path, cameras, 12).values()
    if t_shape:
        return torch.cat([torch.cat(grids[1:], dim=3), grids[0]], dim=2)
    return torch.cat(grids, dim=3)


@pytest.mark.parametrize(
    ("cameras", "grids"),
    [
        ({"top": (64, 64), "left": (32, 32)}, [(4, 8)]),
        ({"top": (64, 64), "left": (32, 32), "right": (32, 64)}, [(4, 12), (6, 4)]),
        ({"left": None, "top": (96, 32), "right": None}, [(6, 6), (12, 4)]),
    ],
)
def test_sizes_that_fit_no_layout_are_refused_with_sizes_that_do(tmp_path, root, model, cameras, grids):
    before = contents(tmp_path)
    for output in (None, tmp_path / "out"):
        with pytest.raises(rb.ParameterError, match="cannot join") as refusal:
            rb.encode_latents(root, output, model=tmp_path / "never opened", cameras=cameras, size=32)
    assert contents(tmp_path) == before
    offers = [ast.literal_eval(offer) for offer in re.findall(r"cameras=(\{.*?\})", str(refusal.value))]
    for offer, grid in zip(offers, grids, strict=True):
        result = rb.encode_latents(root, model=model, cameras=offer, overwrite=True)
        assert joined_by_the_summary(result).shape == (48, 2, *grid)


def test_different_widths_train_but_are_reported(root, model):
    result = rb.encode_latents(root, model=model, cameras={"top": (32, 64), "left": (32, 32)})
    assert joined_by_the_summary(result).shape == (48, 2, 2, 6) and "differ in width" in result.summary()


def test_a_t_shape_can_be_encoded_one_camera_at_a_time(root, model):
    assert "LingBot-VA" not in rb.encode_latents(root, model=model, cameras="top", size=64).summary()
    assert "cannot join" in rb.encode_latents(root, model=model, cameras="left", size=32).summary()
    assert f"put {TOP} first" in rb.encode_latents(root, model=model, cameras="right", size=32).summary()


def test_an_action_wider_than_30_is_reported(tmp_path, model):
    parts = {"arms": np.zeros((13, 30), np.float32), "grip": np.zeros((13, 1), np.float32)}
    dataset = rb.open_dataset(numbered_dataset(tmp_path / "in", [13], columns=[parts])).drop_columns("action")
    fitting = rb.encode_latents(dataset, tmp_path / "a", model=model, size=32, action_keys=["arms"])
    wide = rb.encode_latents(dataset, tmp_path / "b", model=model, size=32, action_keys=["arms", "grip"])
    in_place = rb.encode_latents(wide.path, model=model, size=32)
    assert "dimensions" not in fitting.summary()
    assert "action has 31 dimensions" in wide.summary() and "action has 31 dimensions" in in_place.summary()
