import functools
import json
import random
import shutil
import time

import numpy as np
import pytest
import torch
import yaml
from support import own_data
from support.helpers import contents, dataset_in, decode_all
from support.jobs import last_line, run_job, shown_as
from support.rlds_data import numbered_rlds

import robonb as rb
from robonb.demo.numbered import numbered_dataset, read_numbers
from robonb.stages.samples.canvas import CANVASES, canvas_for, fit_to_canvas, resolution_of
from robonb.stages.samples.files import picture_files

MODES = ["forward_dynamics", "inverse_dynamics", "policy"]


def node(kind="Clips", **settings):
    return {"_target_": f"support.own_data.{kind}" if "." not in kind else kind, **settings}


def loader(key="action_data", outer=None, **entries):
    listed = [{"name": name, "dataset": dataset} for name, dataset in entries.items()]
    wrapper = node("Mixture", list_of_datasets=listed, cfg_dropout_rate=0.1, **outer or {})
    return {"dataloaders": {key: {"dataloader": {"dataset": wrapper}}}}


@pytest.fixture
def config(tmp_path):
    def write(train, val=None):
        sections = [{"dataset": one} if one and "_target_" in one else one for one in (train, val)]
        (tmp_path / "config.yaml").write_text(
            yaml.safe_dump(dict(zip(("dataloader_train", "dataloader_val"), sections, strict=True)))
        )
        return tmp_path / "config.yaml"

    return write


def numbers(samples):
    return [batch["number"].item() for _, batch in samples]


def settings_of(samples):
    return next(iter(samples))[1]["settings"][0]


def test_names_order_and_contents_are_the_references(config):
    path = config(loader(bridge=node("WithMode", root="/data", split="train", shuffle=True), droid=node()))
    own_data.READS.clear()
    samples = rb.eval_samples(
        path,
        dataset="bridge",
        dataset_split="full",
        sample_stride=4,
        num_samples=2,
        sample_overrides={"steps": 30, "seed": None},
    )
    assert len(samples) == 6 and not own_data.READS
    pairs = list(samples)
    assert [arguments.name for arguments, _ in pairs] == [f"bridge/{mode}/{at}" for mode in MODES for at in (0, 4)]
    arguments, batch = pairs[3]
    assert arguments == {
        "name": "bridge/inverse_dynamics/4",
        "prompt": json.dumps(batch["ai_caption"][0]),
        "resolution": "256",
        "raw_action_dim": 7,
        "steps": 30,
    }
    assert batch["video"].shape == (1, 3, 5, 384, 512) and batch["seen_mode"] == batch["mode"] == ["inverse_dynamics"]
    assert batch["settings"] == [{"root": "/data", "split": "full", "shuffle": False, "cfg_dropout_rate": 0}]


@pytest.mark.parametrize(
    "dataset",
    [loader(a=node("WithMode")), node("Transforming"), node("Stream", promised=3)],
    ids=["wrapped", "own", "stream"],
)
def test_one_name_is_always_one_sample(config, dataset):
    samples, state = rb.eval_samples(config(dataset)), random.getstate()
    first, ahead = iter(samples), iter(samples)
    for _ in range(3):
        next(ahead)
    for (_, one), (_, other) in zip(first, ahead, strict=False):  # the same index in two modes, taken in turns
        captions = [batch["ai_caption"][0] for batch in (one, other)]
        assert len({caption["text"] if isinstance(caption, dict) else caption for caption in captions}) == 1
        assert one["seen_mode"] == one["mode"] != other["mode"] == other["seen_mode"] and one["video"].shape[-1] in (
            64,
            512,
        )
    assert numbers(samples) == [7, 8, 9] * 3 and random.getstate() == state
    assert [arguments for arguments, _ in samples] == [arguments for arguments, _ in rb.eval_samples(config(dataset))]


@pytest.mark.parametrize(
    ("train", "val", "split", "expected"),
    [
        (node(split="train"), None, "val", range(7, 10)),
        (node(), None, "val", range(7, 10)),
        (node(), node(), "val", range(7, 10)),
        (node(), node(split="train"), "val", range(7, 10)),
        (node("Flagged"), None, "val", range(7, 10)),
        (node("Flagged", is_val=False), None, "full", range(10)),
        (node("Sharded", split="train"), None, "train", range(7)),
        (node("Unsplit", root="/a"), node("Unsplit", root="/b"), "val", range(10)),
        (node(root="/a"), node(root="/b", split="val"), "full", range(10)),
        (node(root="/a", caption="random"), node(root="/a"), "val", range(7, 10)),
        (node("Unsplit", root=["/a", "/b"]), node("Unsplit", root=["/x/../a"]), "val", None),
        (node("Unsplit", root="/a"), None, "val", None),
        (node("Unsplit", root="/a"), node("Unsplit", root="/a/"), "val", None),
        (
            loader(x=node("Unsplit", root="/a"), y=node("Unsplit", root="/b")),
            loader(z=node("Unsplit", root="/b")),
            "val",
            None,
        ),
    ],
)
def test_val_is_never_training_data(config, train, val, split, expected):
    if expected is None:
        with pytest.raises(rb.ParameterError, match="declares no validation data"):
            rb.eval_samples(config(train, val), dataset_split=split)
    else:
        assert numbers(rb.eval_samples(config(train, val), dataset_split=split, model_mode="wam")) == list(expected)


def test_overrides_reach_the_dataset_however_it_is_nested(config, tmp_path):
    inner = node(root=["/a/", "s3://b"], dataset_name="old", credential_path="old")
    nested = node("Mixture", list_of_datasets={"name": "one", "dataset": inner})
    for dataset in (inner, nested, loader(one=inner)):
        options = {"dataset_name_override": "new", "gcs_credentials": "key.json", "dataset_kwargs": {"extra": 1}}
        found = settings_of(rb.eval_samples(config(dataset), gcs_path_map={"/a": str(tmp_path)}, **options))
        assert (
            found.items()
            >= {
                "root": [str(tmp_path), "s3://b"],
                "dataset_name": "new",
                "credential_path": "key.json",
                "extra": 1,
            }.items()
        )
    options |= {"dataset_kwargs": "{'credential_path': 'mine'}", "gcs_root_override": ["gs://no", "gs://no"]}
    found = settings_of(rb.eval_samples(config(inner), root_override=["/x", "/y"], **options))
    assert (found["root"], found["credential_path"]) == (["/x", "/y"], "mine")
    assert settings_of(rb.eval_samples(config(node(root="/a")), root_override="", gcs_root_override=""))["root"] == "/a"


def test_resolution_and_labels(config):
    train = loader(outer={"resolution": "480"}, a=node(), b=node())
    train["dataloaders"]["action_data"]["dataloader"]["dataset"]["list_of_datasets"][1]["resolution"] = 720
    found = [
        next(iter(rb.eval_samples(config(train), dataset=name, sample_name=label)))[0]
        for name, label in (("a", ""), ("action_data/b", "../x"))
    ]
    assert [(one.name, one.resolution) for one in found] == [
        ("a/forward_dynamics/0", "480"),
        ("__x/forward_dynamics/0", "720"),
    ]
    assert rb.eval_samples(config(loader(only=node())), model_mode=" Policy,vision").names[::3] == [
        "only/policy/0",
        "only/vision/0",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset": ""}, "several. Give dataset, from: a/a, a/b"),
        ({"dataset": "a"}, "'a' is ambiguous"),
        ({"dataset": "c"}, "there is no 'c'"),
        ({"num_sample": 1}, "Did you mean 'num_samples'"),
        ({"num_samples": 0}, "from 1 up"),
        ({"sample_stride": -1}, "from 1 up"),
        ({"model_mode": "polcy"}, "Did you mean 'policy'"),
        ({"dataset_split": "test"}, "Unknown dataset_split"),
        ({"sample_overrides": {"name": "all"}}, "cannot set name"),
        ({"dataset_kwargs": {"split": "train"}}, "for dataset_split to decide"),
        ({"gcs_path_map": {"/other": "gs://x"}}, "no entry for /b"),
        ({"root_override": ["/x", "/y"]}, "has 1 roots"),
        ({"dataset_name_override": "x"}, "needs a dataset with"),
        ({"val_fraction": 0.1}, "is for rb.ActionWindows"),
        ({"dataset_kwargs": {"_target_": "support.own_data.Absent"}}, "Cannot build"),
    ],
)
def test_bad_options_are_refused(config, options, message):
    with pytest.raises(rb.ParameterError, match=message):
        rb.eval_samples(config(loader("a", a=node(), b=node(root="/b"))), **{"dataset": "b"} | options)


def test_a_stream_that_falls_short_is_an_error(config):
    with pytest.raises(rb.RobonbError, match="ended after 3 samples"):
        list(rb.eval_samples(config(node("Stream", promised=5))))
    with pytest.raises(rb.ParameterError, match="give num_samples"):
        rb.eval_samples(config(node("Stream")))
    assert numbers(rb.eval_samples(config(node("Stream")), num_samples=2, sample_stride=2, model_mode="policy")) == [
        7,
        9,
    ]


CLEAN = """data: /data/a
model: ${missing}
dataloader_train:
  dataset:
    _target_: support.own_data.Clips
    root: ${data}
dataloader_val: null
"""
SAVED = {
    "windows.yaml": "\ufeff" + CLEAN.replace("\n", "  \r\n\r\n"),
    "marked.YML": "# a run\n---\n" + CLEAN.replace("dataloader_val: null\n", ""),
    "anchors.yaml": "base: &base {_target_: support.own_data.Clips}\n"
    "dataloader_train: {dataset: {<<: *base, root: /data/a}}",
    "tabs.json": "\ufeff" + json.dumps(yaml.safe_load(CLEAN), indent="\t"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name].encode())
    assert settings_of(rb.eval_samples(tmp_path / name))["root"] == "/data/a"


HOSTILE = {
    "aliases.yaml": "a0: &a0 [x, x]\n" + "".join(f"a{at}: &a{at} [*a{at - 1}, *a{at - 1}]\n" for at in range(1, 60)),
    "merges.yaml": "a0: &a0 {x: 1}\n"
    + "".join(f"a{at}: &a{at} {{<<: [*a{at - 1}, *a{at - 1}]}}\n" for at in range(1, 60)),
    "circle.yaml": "dataloader_train: &a {dataset: *a}",
    "deep.yaml": "a: " + "[" * 500_000,
    "deep.json": "[" * 500_000,
    "itself.yaml": "dataloader_train: {dataset: {root: '${dataloader_train}'}}",
    "doubling.yaml": "a0: x\n"
    + "".join(f"a{at}: ${{a{at - 1}}}${{.a{at - 1}}}\n" for at in range(1, 35))
    + CLEAN.replace("{data}", "{a34}"),
    "large.yaml": CLEAN + "#" * 3_000_000,
    "broken.yaml": CLEAN + "  oops: [",
    "twice.yaml": CLEAN + CLEAN,
    "empty.yaml": "",
    "list.json": "[1]",
}


@pytest.mark.parametrize("name", HOSTILE)
def test_a_damaged_or_endless_config_is_refused_at_once(tmp_path, name):
    (tmp_path / name).write_text(HOSTILE[name])
    rb.eval_samples  # noqa: B018
    start = time.process_time()
    with pytest.raises(rb.ParameterError, match=f"config .*{name}"):
        rb.eval_samples(tmp_path / name)
    assert time.process_time() - start < 10  # or else it would take years


def test_hydra_experiments(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "config.yaml").write_text("defaults: [_self_, {experiment: null}]\n" + CLEAN)
    for name in "bc":
        (tmp_path / f"experiment/{name}.yaml").write_text(f"# @package _global_\ndata: /data/{name}\n")
    assert settings_of(rb.eval_samples(tmp_path / "config.yaml", experiment="b"))["root"] == "/data/b"
    assert (
        settings_of(rb.eval_samples(tmp_path / "config.yaml", experiment="b", dataset_experiment="c"))["root"]
        == "/data/c"
    )
    with pytest.raises(rb.ParameterError, match=r"experiment/d.*b c"):
        rb.eval_samples(tmp_path / "config.yaml", experiment="d")
    assert (
        settings_of(rb.eval_samples(shutil.copy(tmp_path / "config.yaml", tmp_path / "run.yml"), experiment="c"))[
            "root"
        ]
        == "/data/c"
    )
    (tmp_path / "beside.py").write_text("from support.own_data import Clips")
    (tmp_path / "register.py").write_text(f"""
from hydra.core.config_store import ConfigStore
ConfigStore.instance().store("mine", {{"data": "/data/py"}}, group="experiment", package="_global_")
def make_config():
    return {yaml.safe_load(CLEAN.replace("support.own_data", "beside"))}
""")
    assert settings_of(rb.eval_samples(tmp_path / "register.py", experiment="mine"))["root"] == "/data/py"


@pytest.mark.parametrize("kind", ["v2.1", "v3.0", "rlds"])
def test_windows_stay_inside_their_episodes(tmp_path, kind):
    root = (
        numbered_rlds(tmp_path, [7, 4, 5]) if kind == "rlds" else dataset_in(kind, tmp_path / "in", lengths=[7, 4, 5])
    )
    windows = rb.ActionWindows(root, 4, **{"fps": 30} if kind == "rlds" else {}, max_action_dim=5)
    everything = np.concatenate([episode["action"] for episode in rb.open_dataset(root)])
    low, high = np.quantile(everything, [0.01, 0.99], axis=0)
    for item, first in zip(windows, [0, 1, 2, 2000], strict=True):
        assert read_numbers(item["video"].permute(1, 2, 3, 0)[:, :64, :96].numpy()) == list(range(first, first + 5))
        assert (
            item["image_size"].tolist() == [192, 320, 64, 96]
            and item["action"].shape == (4, 5)
            and not item["action"][:, 2:].any()
        )
        np.testing.assert_allclose(
            item["action"][:, 0], 2 * (np.arange(first, first + 4) - low[0]) / (high[0] - low[0]) - 1, atol=1e-6
        )
    with pytest.raises(rb.ParameterError, match="Raise max_action_dim"):
        rb.ActionWindows(rb.open_dataset(root, **{"fps": 30} if kind == "rlds" else {}), 4, max_action_dim=1)


def test_windows_are_normalised_with_the_training_data(tmp_path, config):
    root = numbered_dataset(tmp_path / "in", [18] * 6)
    rb.convert(root, tmp_path / "parts", val_fraction=0.34)
    train, val = (node("robonb.ActionWindows", root=str(tmp_path / "parts" / name)) for name in ("train", "val"))
    expected = np.quantile(
        np.concatenate([episode["action"] for episode in rb.open_dataset(train["root"])]), 0.99, axis=0
    )
    held_out = [episode["action"][0, 0] for episode in rb.open_dataset(val["root"])]
    ways = [
        rb.eval_samples(dataset_path=root, val_fraction=0.34),
        rb.eval_samples(config(node("robonb.ActionWindows", root=str(root), val_fraction=0.34))),
        rb.eval_samples(config(train, val)),
        rb.eval_samples(dataset_path=val["root"], dataset_kwargs={"stats": f"{train['root']}/meta/stats.json"}),
        rb.eval_samples(
            dataset_path=rb.convert([train["root"], val["root"]], tmp_path / "declared"), dataset_split="val"
        ),
    ]
    for samples in ways:
        batches = [batch for _, batch in samples]
        assert [batch["action_recorded"][0, 0, 0] for batch in batches[:4:2]] == held_out and len(batches) == 12
        np.testing.assert_allclose(batches[0]["action_processing_record"][0]["q99"], expected, rtol=1e-6)
        assert any(
            word in batches[0]["action_processing_record"][0]["source"]
            for word in ("4 training episodes", "stats.json")
        )
    for options, message in [
        ({"dataset_path": val["root"]}, "Give stats"),
        ({"config_file": config(train, train)}, "declares no val"),
    ]:
        with pytest.raises(rb.ParameterError, match=message):
            rb.eval_samples(**options)


def test_windows_that_are_trained_on_are_no_validation_data(tmp_path, config):
    first, second = (str(numbered_dataset(tmp_path / name, [17] * 10, first=at)) for at, name in enumerate("ab"))
    windows = functools.partial(node, "robonb.ActionWindows")
    drawn = windows(root=first, val_fraction=0.2)
    for train, val, options in [
        (drawn | {"split": "full"}, None, {}),
        (drawn | {"seed": 3}, drawn, {}),
        (drawn, None, {"val_fraction": 0.5}),
        (windows(root=first), windows(root=second), {"root_override": first}),
        (windows(root=[first, second]), windows(root=f"{first}/../a", cache_dir="elsewhere"), {}),
    ]:
        with pytest.raises(rb.ParameterError, match=r"trains on episode|declares no val"):
            rb.eval_samples(config(train, val), **options)
    moved = {"/cluster/a": first, "/cluster/b": second}
    path = config(windows(root="/cluster/a", val_fraction=0.5), windows(root="/cluster/b"))
    samples = rb.eval_samples(path, gcs_path_map=moved, model_mode="policy")
    assert (
        len(samples) == 10
        and "5 training episodes of a" in next(iter(samples))[1]["action_processing_record"][0]["source"]
    )


def test_any_video_fits_its_canvas():
    generator = np.random.default_rng(0)
    for height, width in generator.integers(8, 900, (25, 2)).tolist():
        canvas, content = canvas_for(height, width, resolution := str(generator.choice(["256", "480"])))
        assert (
            canvas in CANVASES[resolution]
            and content[0] <= min(height, canvas[0])
            and content[1] <= min(width, canvas[1])
        )
        assert content == (height, width) or content[0] == canvas[0] or content[1] == canvas[1]
        picture = generator.integers(80, 160, (1, height, width, 3), np.uint8)
        planes = torch.from_numpy(picture).permute(0, 3, 1, 2).float()
        shrunk = torch.nn.functional.interpolate(planes, content, mode="bicubic", antialias=True)
        pads = [0, canvas[1] - content[1], 0, canvas[0] - content[0]]
        padded = torch.nn.functional.pad(
            shrunk, pads, "reflect" if pads[1] < content[1] and pads[3] < content[0] else "replicate"
        )
        assert np.abs(fit_to_canvas(picture, canvas, content) - padded.permute(0, 2, 3, 1).numpy()).max() < 2
    assert [resolution_of(*size) for size in [(256, 999), (257, 300), (961, 961), (880, 1184)]] == [
        "256",
        "480",
        "768",
        "768",
    ]


def test_an_export_reads_each_window_once_and_resumes(config, tmp_path):
    path, output = config(loader(bridge=node())), tmp_path / "out"
    own_data.READS.clear()
    assert rb.export_samples(path, output).written == 9 and sorted(own_data.READS) == [0, 1, 2]
    folder, before = output / "bridge/inverse_dynamics/2", contents(output)
    assert json.loads((folder / "sample_args.json").read_text()) == list(rb.eval_samples(path))[5][0]
    assert (decode_all(folder / "video.mp4")[0] == 9).all() and np.load(folder / "action.npy").shape == (4, 7)
    assert [
        json.loads((output / f"bridge/{mode}/0/conditioning.json").read_text())["given_frames"] for mode in MODES
    ] == [[0], [0, 1, 2, 3, 4], [0]]
    (folder / "sample_args.json").unlink()
    result = rb.export_samples(path, output)
    assert result.written == 3 and contents(output) == before
    assert result.summary().splitlines() == [
        f"Wrote 3 samples to {output / 'bridge'}, and kept 6 of an earlier run",
        "- 9 samples in all: 3 windows in 3 modes (forward dynamics, inverse dynamics, policy)",
    ]
    assert rb.export_samples(path, output).summary().startswith("Wrote nothing new")
    with pytest.raises(rb.OutputError, match="overwrite"):
        rb.export_samples(path, output, dataset_split="train")
    rb.export_samples(path, output, model_mode="policy", num_samples=1, overwrite=True)
    assert [path.parent for path in output.rglob("*.mp4")] == [output / "bridge/policy/0"]


def test_scores_leave_out_what_was_given_and_name_what_is_missing(tmp_path):
    truth, generated = tmp_path / "truth", tmp_path / "generated"
    rb.export_samples(
        dataset_path=numbered_dataset(tmp_path / "arm", [10]), output_dir=truth, dataset_kwargs={"chunk_length": 4}
    )

    def generate(name, change, file=".mp4"):
        frames = change(decode_all(truth / name / "video.mp4")[0])
        (path := generated / f"{name}{file}").parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(picture_files(np.ascontiguousarray(frames), 30)["video.mp4"])

    def wrong_where_it_is_free(frames):
        frames[0], frames[:, 64:] = 0, 255
        return frames

    nothing = rb.export_samples(output_dir=truth, model_mode="vision", generated_dir=truth)
    assert nothing.summary().startswith("Scored none of 18 samples")
    generate("arm/policy/0", wrong_where_it_is_free)
    generate("arm/policy/1", lambda frames: (frames ^ 4)[:, :64, :96], "/vision.mp4")
    generate("arm/policy/2", lambda frames: frames[1:])
    (generated / "arm/policy/3.mp4").write_bytes(b"not a video")
    scores = rb.export_samples(output_dir=truth, model_mode="vision", generated_dir=generated)
    table = scores.table.set_index("name")
    assert table.loc["arm/policy/0", ["psnr", "ssim"]].tolist() == [np.inf, 1] and table.loc[
        "arm/policy/1", "psnr"
    ] == pytest.approx(20 * np.log10(255 / 4))
    assert table["status"].tolist()[-5:] == ["scored", "another length or size", "unreadable", "missing", "missing"]
    assert len(scores.missing) == 8 and "missing (8): arm/forward_dynamics/0" in scores.summary()
    assert "arm, policy: mean PSNR" in scores.summary() and "over 2 samples" in scores.summary()


@pytest.mark.full
def test_the_job_from_a_terminal(tmp_path):
    code, shown, outputs = run_job("samples", tmp_path)
    assert (
        code == 0 and "generated demo" in shown and "5 training episodes" in shown and shown_as(outputs, "image/jpeg")
    )
    assert not [one.text for one in outputs if one.get("name") == "stderr"]
    output = next(tmp_path.glob("robonb-demo-*/output"))
    shutil.copy(output / "teleop/policy/0/video.mp4", output / "teleop/policy/0/mine.mp4")
    code, shown, outputs = run_job(
        "samples", tmp_path, "-p", "model_mode", "vision", "-p", "output_dir", output, "-p", "generated_dir", output
    )
    assert code == 0 and "Scored 1 of" in shown and "SSIM 1.0000" in shown and shown_as(outputs, "image/jpeg")
    code, shown, _ = run_job(
        "samples", tmp_path, "-p", "dataset_path", output, "-p", "output_dir", "x", "-p", "stride", "2"
    )
    assert code == 1 and "Unknown parameter 'stride'" in last_line(shown)
