"""The four jobs that write collections, run again: after a failure, a user's edit, or a change to their source."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support.helpers import contents, editing, read_lines
from support.latent_files import as_the_trainer_reads
from support.writing_jobs import job, make_inputs

import robonb as rb
from robonb.core.manifest import unchanged_files, write_manifest
from robonb.demo.numbered import CAMERA, numbered_dataset
from robonb.stages.latents import pipeline, update
from robonb.stages.oxe import export as oxe_export
from robonb.stages.samples import export as samples_export
from robonb.stages.sources import source_key


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return make_inputs(tmp_path_factory.mktemp("inputs"))


@pytest.fixture
def encode(inputs):
    usual = {"model": inputs / "wan", "height": 32, "width": 32}
    return lambda *paths, **options: rb.encode_latents(*paths, **usual | options)


def visible(folder):
    return {name: digest for name, digest in contents(folder).items() if ".partial/" not in name}


def set_aside(folder):
    return sorted(path for path in folder.glob("**/*.removed-*/**/*") if path.is_file())


def correct_task(root):
    for path in (root / "meta/tasks.jsonl", root / "meta/episodes.jsonl"):
        path.write_text(path.read_text().replace("pick", "fold"))


OTHER_SETTINGS = {
    "droid": {"min_non_idle_len": 12, "filter_last_n_in_ranges": 2},
    "oxe": {"shortest_edge_size": 32},
    "latents": {"height": 64},
    "samples": {"dataset_kwargs": {"chunk_length": 4}},
}
A_FILE = {"droid": "*ranges.json", "oxe": "*.mp4", "latents": "*.pth", "samples": "action.npy"}


@pytest.mark.full
@pytest.mark.parametrize("name", OTHER_SETTINGS)
def test_overwrite_deletes_only_our_unchanged_files(inputs, tmp_path, capsys, name):
    job(name, inputs, output := tmp_path / "out")
    edited = min(output.rglob(A_FILE[name]))
    edited.write_bytes(b"corrected by hand")
    (notes := edited.with_name("notes.txt")).write_text("mine")
    result = job(name, inputs, output, overwrite=True, **OTHER_SETTINGS[name])
    [moved] = set_aside(tmp_path)
    assert moved.read_bytes() == b"corrected by hand" != edited.read_bytes() and notes.read_text() == "mine"
    summary = capsys.readouterr().out if name == "oxe" else result.summary()
    assert "Moved 1 file aside" in summary and edited.name in summary and ".removed-" in summary


@pytest.mark.full
@pytest.mark.parametrize("name", OTHER_SETTINGS)
def test_a_failed_rerun_leaves_the_earlier_output_whole(inputs, tmp_path, monkeypatch, name):
    job(name, inputs, output := tmp_path / "out")
    before, options = contents(output), OTHER_SETTINGS[name]

    def fail(*arguments):
        raise rb.RobonbError("the last step failed")

    def fail_second(self, *tensors, save=pipeline.LatentFile.save, saved=[]):  # noqa: B006
        saved.append(fail() if saved else save(self, *tensors))

    with monkeypatch.context() as patch, pytest.raises(rb.RobonbError, match=r"keeps no step|last step"):
        patch.setattr(oxe_export, "save_table", fail)
        patch.setattr(samples_export, "write_jsonl", fail)
        patch.setattr(pipeline.LatentFile, "save", fail_second)
        job(name, inputs, output, overwrite=True, **{"min_non_idle_len": 1000} if name == "droid" else options)
    assert visible(output) == before
    result = job(name, inputs, output, overwrite=True, **options)
    assert getattr(result, "written", None) == {"latents": 2, "samples": 0}.get(name)
    assert visible(output) == contents(output) != before and not set_aside(tmp_path)


@pytest.mark.full
def test_droid_shares_its_folder_and_its_loader_names_the_published_dictionary(inputs, tmp_path):
    (output := tmp_path / "assets").mkdir()
    (output / "norm_stats.json").write_text("openpi's own")
    (output / "empty").mkdir()
    with pytest.raises(rb.OutputError, match="overwrite"):
        job("droid", inputs, output)
    report = job("droid", inputs, output, overwrite=True)
    assert [path.read_text() for path in set_aside(tmp_path)] == ["openpi's own"] and (output / "empty").exists()
    [dictionary] = output.glob("*ranges.json")
    assert str(dictionary) in report.summary()
    assert len(pickle.loads(pickle.dumps(report.loader))) == len(report.loader)
    job("droid", inputs, output, overwrite=True, datasets=[{"name": "droid", "filter_dict_path": dictionary}])
    assert dictionary.exists()


def test_samples_that_were_set_aside_are_not_scored(inputs, tmp_path):
    result = job("samples", inputs, tmp_path)
    shutil.copytree(tmp_path / "recording", tmp_path / "recording.removed-20270101-120000")
    assert len(rb.export_samples(None, tmp_path, model_mode="vision", generated_dir=tmp_path).table) == result.written


@pytest.mark.parametrize("file", ["tasks.jsonl", "episodes.jsonl", "info.json", "modality.json"])
def test_the_key_follows_each_metadata_file(tmp_path, file):
    root = numbered_dataset(tmp_path / "in")
    (root / "meta/modality.json").write_text("{}")
    before = source_key(rb.open_dataset(root))
    with editing(root / "meta" / file) as content:
        (content[0] if isinstance(content, list) else content)["task" if file == "tasks.jsonl" else "annotation"] = (
            "fold" if file == "tasks.jsonl" else {}
        )
    assert source_key(rb.open_dataset(root)).metadata != before.metadata


def test_a_corrected_task_reaches_samples_and_clips(inputs, tmp_path, encode):
    root = numbered_dataset(tmp_path / "in", [20, 20])

    def samples(**options):
        return rb.export_samples(dataset_path=root, output_dir=tmp_path / "samples", num_samples=1, **options)

    def clips(**options):
        return rb.export_oxe(root, "in", tmp_path / "clips", text_model=inputs / "text_model", **options)

    assert samples().written == 3 and clips()["task"][0] == "pick"
    encode(root)  # its action_config changes no sample and no clip
    assert samples().written == 0 and len(clips()) == 2
    correct_task(root)
    for export in (samples, clips):
        with pytest.raises(rb.OutputError, match=r"source_metadata was .*overwrite"):
            export()
    assert '"fold."' in samples(overwrite=True).table["prompt"][0] and clips(overwrite=True)["task"][0] == "fold"


def test_an_outdated_copy_stays_until_its_successor_is_encoded(tmp_path, encode):
    root, output = numbered_dataset(tmp_path / "in", [20, 20]), tmp_path / "out"
    encode(root, output)
    (output / "notes.txt").write_text("mine")
    before = contents(output)
    correct_task(root)
    with pytest.raises(rb.OutputError, match="overwrite"):
        encode(root, output)
    with pytest.raises(rb.ParameterError, match="Cannot load"):
        encode(root, output, overwrite=True, text_model=tmp_path)
    assert contents(output) == before
    result = encode(root, output, overwrite=True)
    assert [stored["text"] for _, stored, _ in as_the_trainer_reads(output, [CAMERA], 12).values()] == ["fold", "place"]
    assert result.written == 1 and result.path == output and result.reconstructions()[CAMERA][0].shape[0] == 5
    moved = {path.name for path in set_aside(tmp_path)}
    assert "notes.txt" in moved and not [name for name in moved if name.endswith(".pth")]
    assert ".removed-" in result.summary() and not list(tmp_path.glob(".*")) and encode(root, output).written == 0


def test_a_stopped_camera_goes_on_after_another_was_encoded(tmp_path, encode, monkeypatch):
    root = numbered_dataset(tmp_path / "in", [20, 20], cameras=[CAMERA, "observation.images.wrist"])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(update, "_place_empty_embedding", lambda *_: 1 / 0)
        encode(root, cameras="top")
    assert encode(root, cameras="wrist").written == 2 and encode(root).written == 0
    assert len(as_the_trainer_reads(root, [CAMERA], 12)) == 2 and not list(root.rglob("*.partial"))


def test_action_config_keeps_the_files_mode_and_its_proof(tmp_path, encode):
    root = numbered_dataset(tmp_path / "in", [20])
    (root / "meta/episodes.jsonl").chmod(0o640)
    write_manifest(root, ["meta/episodes.jsonl"])
    (root / "empty_emb.pt").write_text("from another tool")
    encode(root)
    assert (root / "meta/episodes.jsonl").stat().st_mode & 0o777 == 0o640
    assert "meta/episodes.jsonl" in unchanged_files(root)
    assert [path.read_text() for path in set_aside(root)] == ["from another tool"]


@pytest.fixture
def with_discarded(tmp_path):
    return numbered_dataset(tmp_path / "in", [20] * 4, info={"discarded_episode_indices": [0, 3]})


@pytest.mark.parametrize("in_place", [True, False])
def test_the_trainer_gets_no_latents_of_discarded_episodes(with_discarded, tmp_path, encode, in_place):
    paths = [with_discarded] if in_place else [with_discarded, tmp_path / "out"]

    def trained_on(result):
        return {
            key[0]: actions[-1, 0] // 1000
            for key, (*_, actions) in as_the_trainer_reads(result.path, [CAMERA], 12).items()
        }

    result = encode(*paths)
    assert trained_on(result) == {1: 1, 2: 2} and "Left out 2 discarded episodes" in result.summary()
    assert trained_on(encode(*paths, remove_discarded=False)) == {0: 0, 1: 1, 2: 2, 3: 3}
    assert trained_on(result := encode(*paths)) == {1: 1, 2: 2} and result.written == 0
    assert [path.name for path in set_aside(tmp_path)] == ["episode_000000_0_20.pth", "episode_000003_0_20.pth"]


def test_loaders_samples_and_clips_leave_out_discarded_episodes(with_discarded, inputs, tmp_path, capsys):
    for options, expected in [({}, [1, 2]), ({"remove_discarded": False}, [0, 1, 2, 3])]:
        segments = rb.SegmentDataset(with_discarded, "top", 10, 32, 32, **options)
        assert [meta["episode_index"] for meta, _ in segments] == expected
        windows = rb.ActionWindows(with_discarded, **options)
        assert [item["episode_index"] for item in windows][::4] == expected
        actions = np.concatenate([1000 * episode + np.arange(20) for episode in expected])
        assert windows.normaliser.q99[0] == pytest.approx(np.quantile(actions, 0.99))
        output = tmp_path / str(len(expected))
        result = rb.export_samples(dataset_path=with_discarded, output_dir=output, sample_stride=4, **options)
        assert [
            np.load(path)[0, 0] // 1000
            for path in sorted(output.glob("in/policy/*/action_recorded.npy"), key=lambda path: int(path.parent.name))
        ] == expected
        rows = rb.export_oxe(with_discarded, "clips", output, text_model=inputs / "text_model", **options)
        assert [int(Path(name).parent.name[-6:]) for name in rows["frames"]] == expected
        assert len(read_lines(output / "clips/skipped.jsonl")) == 4 - len(expected)
        for summary in (repr(segments), result.summary(), capsys.readouterr().out):
            assert ("discarded" in summary.replace(str(tmp_path), "")) == (not options)


def test_discarding_moves_no_episode_to_the_other_side_of_a_split(tmp_path):
    root = numbered_dataset(tmp_path / "in", [18] * 8)

    def held_out():
        return {one.episode_index for one in rb.ActionWindows(root, split="val", val_fraction=0.5).dataset}

    before = held_out()
    with editing(root / "meta/info.json") as info:
        info["discarded_episode_indices"] = sorted(before)[:2]
    assert held_out() == set(sorted(before)[2:])


def test_a_dataset_that_is_all_discarded_is_named_as_such(tmp_path, encode):
    root = numbered_dataset(tmp_path / "in", [20], info={"discarded_episode_indices": [0]})
    for refused in (encode, rb.ActionWindows):
        with pytest.raises(rb.ParameterError, match=r"discarded.*remove_discarded=False"):
            refused(root)


def windows_config(tmp_path, lines):
    root = numbered_dataset(tmp_path / "in", [20] * 4)
    (path := tmp_path / "train.yaml").write_text(
        f"dataloader_train:\n  dataset: {{_target_: robonb.ActionWindows, root: {root}, {lines}}}"
    )
    return path


def test_quoted_values_in_a_config_mean_what_they_say(tmp_path):
    plain = "val_fraction: 0.5, seed: 3, chunk_length: 8, max_action_dim: 4, resolution: 256, remove_discarded: false"
    quoted = ", ".join("{}: '{}'".format(*pair.split(": ")) for pair in plain.split(", "))
    expected = list(rb.eval_samples(windows_config(tmp_path / "a", plain), model_mode="policy"))
    found = list(rb.eval_samples(windows_config(tmp_path / "b", quoted), model_mode="policy"))
    assert len(found) == len(expected) == 24
    for (arguments, batch), (expected_arguments, expected_batch) in zip(found, expected, strict=True):
        assert arguments == expected_arguments and torch.equal(batch["action"], expected_batch["action"])


@pytest.mark.parametrize(
    ("lines", "key"),
    [
        ("val_fraction: '0,5'", "val_fraction"),
        ("val_fraction: 50%", "val_fraction"),
        ("val_fraction: [0.5]", "val_fraction"),
        ("val_fraction: 0.5, seed: one", "seed"),
        ("val_fraction: 0.5, fps: 30 Hz", "fps"),
        ("val_fraction: 0.5, chunk_length: '8.5'", "chunk_length"),
        ("val_fraction: 0.5, stats: {root: 2024}", "root"),
        ("val_fraction: 0.5, stats: {root: a, fraction: 1}", "fraction"),
    ],
)
def test_a_value_that_makes_no_sense_is_named(tmp_path, lines, key):
    with pytest.raises(rb.ParameterError, match=key):
        rb.eval_samples(windows_config(tmp_path, lines))
