"""Samples as Cosmos takes them, held against stand-ins of its classes."""

import json
import sys

import numpy as np
import pytest
import torch
import yaml
from cosmos_stand_ins import ActionProcessingRecord, OmniSampleOverrides, SequencePlan, infer

import robonb as rb
from robonb.demo.numbered import numbered_dataset
from robonb.stages.samples.canvas import CANVASES, aspect_ratio
from robonb.stages.samples.captions import action_caption


@pytest.fixture
def cosmos(request, tmp_path, monkeypatch):
    """The stand-ins, importable under Cosmos's names."""
    actions = getattr(request, "param", "data/generator/action/utils")
    modules = {
        "inference/args": "OmniSampleOverrides",
        "data/generator/sequence_packing": "SequencePlan",
        f"{actions}/action_processing": "ActionProcessingRecord",
        f"{actions}/viewpoint_utils": "DEFAULT_VIEWPOINT_TEMPLATES",
    }
    for module, name in modules.items():
        path = tmp_path / f"site/cosmos_framework/{module}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"from cosmos_stand_ins import {name}")
    monkeypatch.syspath_prepend(tmp_path / "site")
    yield
    for name in [name for name in sys.modules if name.startswith("cosmos_framework")]:
        del sys.modules[name]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return numbered_dataset(tmp_path_factory.mktemp("data") / "arm", [18, 17])


def windows(root, settings=None, **options):
    settings = {"domain_id": 7, "viewpoint": "wrist_view"} | (settings or {})
    return rb.eval_samples(dataset_path=root, dataset_kwargs=settings, **{"max_action_dim": 64} | options)


def config_with(tmp_path, train):
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({"dataloader_train": train, "dataloader_val": None}))
    return tmp_path / "config.yaml"


@pytest.mark.parametrize("cosmos", ["data/generator/action/utils", "data/generator/action"], indirect=True)
def test_cosmos_takes_windows_and_gets_the_recorded_actions_back(cosmos, root, tmp_path):
    plain = windows(root, sample_stride=2, sample_overrides={"guidance": 3})
    samples = plain.as_cosmos(tmp_path / "generated")
    pairs = list(samples)
    assert len(samples) == 6 and [arguments.name for arguments, _ in samples] == plain.names
    given = [([0], list(range(16))), ([0, 1, 2, 3, 4], []), ([0], [])]
    for number, (arguments, batch) in enumerate(pairs):
        recorded = rb.open_dataset(root)[number % 2]["action"][:16]
        plan, predicted = infer(arguments, batch)
        assert plan == given[number // 2] and isinstance(batch["sequence_plan"][0], SequencePlan)
        np.testing.assert_allclose(predicted, recorded, atol=1e-3)
        np.testing.assert_array_equal(batch["action_raw"][0], recorded)
        scale = batch["action_processing_record"][0].action_normalizer
        torch.testing.assert_close(scale.normalize_action(batch["action_raw"]), batch["action"][..., :2])
        assert isinstance(arguments, OmniSampleOverrides) and (arguments.guidance, arguments.raw_action_dim) == (3, 2)
        assert arguments.output_dir == tmp_path / "generated" / arguments.name
        assert batch["ai_caption"] == [arguments.prompt]
        assert json.loads(arguments.prompt)["cinematography"]["framing"].startswith("The sentence that Cosmos has")


def test_each_of_the_three_plain_parts_is_refused(cosmos, root):
    samples = windows(root)
    plain_arguments, plain_batch = next(iter(samples))
    arguments, batch = next(iter(samples.as_cosmos()))
    infer(arguments, batch)
    with pytest.raises(AttributeError, match="num_outputs"):
        infer(plain_arguments, batch)
    for key, error in {"sequence_plan": AttributeError, "action_processing_record": TypeError}.items():
        with pytest.raises(error):
            infer(arguments, batch | {key: plain_batch[key]})


def test_no_two_samples_share_an_output_folder(cosmos, root, tmp_path):
    samples = windows(root, num_samples=1, sample_overrides={"output_dir": str(tmp_path)})
    assert [one.output_dir for one, _ in samples.as_cosmos()] == [tmp_path / name for name in samples.names]


@pytest.mark.parametrize(
    ("settings", "overrides", "message"),
    [
        ({}, {"steps": 30}, "Did you mean 'num_steps'"),
        ({}, {"guidance": 8}, "Cosmos refuses.*guidance"),
        ({"domain_id": 0}, {}, "Give your robot's domain_id"),
    ],
)
def test_what_cosmos_cannot_use_is_refused_before_any_sample(cosmos, root, settings, overrides, message):
    samples = windows(root, settings, sample_overrides=overrides)
    with pytest.raises(rb.ParameterError, match=message):
        samples.as_cosmos()


def test_without_cosmos_the_error_names_it(root, monkeypatch):
    monkeypatch.setitem(sys.modules, "cosmos_framework", None)
    with pytest.raises(rb.RobonbError, match="environment of NVIDIA/cosmos-framework"):
        windows(root).as_cosmos()


def test_a_caption_is_the_text_that_cosmos_makes(root):
    assert action_caption(' Öffne "it" ', "from above", 17, 10, (480, 832)) == (
        '{"cinematography": {"framing": "from above"}, '
        '"actions": [{"time": "0:00-0:02", "description": "\\u00d6ffne \\"it\\"."}], '
        '"duration": "1s", "fps": 10.0, "resolution": {"H": 480, "W": 832}, "aspect_ratio": "16,9"}'
    )
    long = json.loads(action_caption("Go!", "", 65, 1, (256, 256)))
    assert long["actions"] == [{"time": "0:00-1:05", "description": "Go!"}] and "cinematography" not in long
    assert action_caption(" ", "ego_view", 17, 10, (256, 256)) == ""
    arguments, batch = next(iter(windows(root)))
    assert batch["ai_caption"] == [arguments.prompt] == [action_caption("pick", "wrist_view", 17, 30, (192, 320))]
    assert batch["task"] == ["pick"]


def test_every_canvas_has_its_name():
    for resolution, canvases in CANVASES.items():
        extra = ["2,3"] if resolution == "480" else []
        assert list(map(aspect_ratio, canvases)) == ["1,1", "4,3", "16,9", "3,4", "9,16", *extra]


@pytest.mark.parametrize(("resolution", "canvas"), [(704, (832, 1088)), ("1080", (1248, 1664))])
def test_the_large_resolutions(cosmos, root, resolution, canvas):
    arguments, batch = next(iter(windows(root, {"resolution": resolution, "chunk_length": 1}).as_cosmos()))
    assert arguments.resolution == str(resolution) and batch["video"].shape[-2:] == canvas


@pytest.mark.parametrize("outer_key", ["", "action"])
def test_a_shipped_config_gives_ordered_samples_in_their_own_modes(cosmos, tmp_path, outer_key):
    node = {"_target_": "cosmos_stand_ins.shipped_dataset", "root": "/data", "resolution": "480"}
    node |= {"iterable_shuffle": True, "use_image_augmentation": True}
    members = {"libero": {"ratio": 1, "dataset": node}, "droid": {"ratio": 2, "dataset": node}, "unused": None}
    train = {"_target_": "absent.Packing", "dataloader": {"_target_": "absent.Loader", "datasets": members}}
    path = config_with(tmp_path, {"dataloaders": {outer_key: train}} if outer_key else train)
    with pytest.raises(rb.ParameterError, match=r"several.*droid, .*libero"):
        rb.eval_samples(path, dataset_split="train")
    with pytest.raises(rb.ParameterError, match="declares no validation data"):
        rb.eval_samples(path, dataset="libero")
    options = {"dataset_split": "train", "model_mode": "forward_dynamics,wam", "max_action_dim": 64}
    pairs = list(rb.eval_samples(path, dataset="libero", **options).as_cosmos())
    assert [arguments.name for arguments, _ in pairs[2:4]] == ["libero/forward_dynamics/2", "libero/wam/0"]
    results = [infer(*pair) for pair in pairs]
    assert [int(actions[0, 0]) for _, actions in results] == [0, 1, 2] * 2
    assert [len(given[1]) for given, _ in results] == [4, 4, 4, 0, 0, 0]
    arguments, batch = pairs[0]
    assert batch["action_processing_record"] == [ActionProcessingRecord(7, None)] and not batch["is_augmented"]
    assert (arguments.resolution, arguments.prompt) == ("480", '{"actions": [{"description": "\\u00d6ffne."}]}')


@pytest.mark.parametrize(("configured", "expected"), [(None, "480"), ("256", "256")])
def test_a_wrappers_transform_is_told_the_resolution_and_the_width(cosmos, tmp_path, configured, expected):
    entry = {"name": "bridge", "dataset": {"_target_": "cosmos_stand_ins.RawWindows"}}
    node = {"_target_": "cosmos_stand_ins.Wrapper", "list_of_datasets": [entry], "resolution": configured}
    samples = rb.eval_samples(config_with(tmp_path, {"dataset": node}), dataset_split="train", max_action_dim=48)
    arguments, batch = next(iter(samples.as_cosmos()))
    infer(arguments, batch, max_action_dim=48)
    assert batch["told_resolution"] == [arguments.resolution] == [expected]


def test_max_action_dim_is_a_parameter_of_the_job(root, tmp_path):
    options = {"dataset_path": root, "output_dir": tmp_path / "out", "num_samples": 1, "model_mode": "policy"}
    with pytest.raises(rb.ParameterError, match="Raise max_action_dim"):
        rb.export_samples(max_action_dim=1, **options)
    rb.export_samples(max_action_dim="64", **options)
    assert np.load(tmp_path / "out/arm/policy/0/action.npy").shape == (16, 64)
    assert rb.export_samples(dataset_kwargs={"max_action_dim": 64}, **options).written == 0
    with pytest.raises(rb.OutputError, match="overwrite"):
        rb.export_samples(max_action_dim=48, **options)
    with pytest.raises(rb.ParameterError, match="Give it once"):
        rb.export_samples(max_action_dim=64, dataset_kwargs={"max_action_dim": 32}, **options)
    path = config_with(tmp_path, {"dataset": {"_target_": "cosmos_stand_ins.RawWindows"}})
    with pytest.raises(rb.ParameterError, match="This one takes none"):
        rb.eval_samples(path, dataset_split="train", max_action_dim=64)
