"""The docstrings of the dataset model name every argument, and their examples run."""

import doctest
import inspect
import re

import numpy as np
import pytest

import robonb as rb
from robonb.demo.numbered import numbered_dataset

DOCUMENTED = {name: getattr(rb, name) for name in ("Dataset", "Episode", "stale_frames", "stale_mask", "idle_frames")}
for kind in (rb.Dataset, rb.Episode):
    for name, member in vars(kind).items():
        if inspect.isfunction(member) and not name.startswith("_"):
            DOCUMENTED[f"{kind.__name__}.{name}"] = member


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("docstrings")


@pytest.fixture(scope="module")
def ds(folder):
    """A dataset with all the names that the examples use."""
    joints = np.random.default_rng(0).random((50, 5), np.float32)
    columns = {"observation.state": joints, "action": joints, "observation.effort": joints}
    cameras = [f"observation.images.{name}" for name in ("top", "wrist")]
    root = numbered_dataset(folder / "recordings/monday", [50] * 4, ["demo"], cameras=cameras, columns=[columns] * 4)
    return rb.open_dataset(root).name_joints("action", ["pan", "lift", "elbow", "wrist", "gripper"])


@pytest.mark.parametrize("name", DOCUMENTED)
def test_every_argument_is_documented(name):
    section = inspect.getdoc(DOCUMENTED[name]).partition("Args:\n")[2].partition("\n\n")[0]
    parameters = [one for one in inspect.signature(DOCUMENTED[name]).parameters if one != "self"]
    assert re.findall(r"(?m)^    \**(\w+): ", section) == parameters


@pytest.mark.parametrize("name", DOCUMENTED)
def test_the_examples_run(name, ds, folder, monkeypatch):
    monkeypatch.chdir(folder)
    examples = doctest.DocTestParser().get_examples(DOCUMENTED[name].__doc__)
    assert examples
    if name == "Dataset.rename":
        ds = ds.rename({"top": "cam_high"})
    scope = {"rb": rb, "ds": ds, "ep": ds[0]}
    for example in examples:
        if example.want:
            assert repr(eval(example.source, scope)) == example.want.strip()
        else:
            exec(example.source, scope)
