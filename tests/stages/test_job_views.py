"""The jobs that make training files show each edit of a view, and never reuse the work of another view."""

import pickle
import shutil

import numpy as np
import pytest
import torch
from support.helpers import assert_holds, decode_all, read_lines, stored_rows
from support.rlds_data import numbered_droid
from support.tiny_models import tiny_sentence_model

import robonb as rb
from robonb.core.staging import UNFINISHED
from robonb.core.stopping import Stopped, StopSignal
from robonb.demo.numbered import CAMERA, numbered_dataset, read_numbers
from robonb.demo.wan import tiny_wan
from robonb.formats.rlds.read.index import scan
from robonb.stages.latents import models, pipeline
from robonb.stages.sources import source_key

WRIST, FRONT = "observation.images.wrist", "observation.images.front"
# The rows that `with_every_edit` keeps of an episode of 30 frames. Their pictures are 2 frames later.
ROWS = [4 + int(1.5 * step + 0.5) for step in range(16)]


@pytest.fixture(scope="module")
def text_model(tmp_path_factory):
    return tiny_sentence_model(tmp_path_factory.mktemp("text"))


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    return tiny_wan(tmp_path_factory.mktemp("wan"))


@pytest.fixture
def root(tmp_path):
    return numbered_dataset(tmp_path / "in", [30, 30, 30], cameras=[CAMERA, WRIST])


def with_every_edit(root, flip="horizontal"):
    view = rb.open_dataset(root).drop_frames({at: range(4) for at in range(3)})
    view = view.rename({"top": "front"}).map_frames(rb.Flip(flip), cameras="front").shift("front", 2)
    view = view.with_column("action", lambda episode: episode["action"] + 1).scale("action", 2)
    view = view.resample(fps=20, actions="first").relabel({"pick": "fold"})
    return view.annotate({"discarded": {1: True}, "success": {2: False}})


def shown(episode):
    return [1000 * episode + row + 2 for row in ROWS]


def actions(episode):
    return [2 * (1000 * episode + row + 1) for row in ROWS]


def mirrored_numbers(pictures):
    return read_numbers(pictures[:, :, ::-1])


def test_clips_show_a_view(root, tmp_path, text_model):
    def export(view, **options):
        options |= {"text_model": text_model, "shortest_edge_size": 64, "cameras": "front"}
        return rb.export_oxe(view, "oxe_toy", tmp_path / "out", **options)

    def clips(rows):
        return [decode_all(tmp_path / "out" / name)[0] for name in rows["frames"]]

    rows = export(with_every_edit(root))
    assert rows["task"][:] == ["fold"] * 2 and rows["quality_label"][:] == ["successful", "failure"]
    assert list(map(mirrored_numbers, clips(rows))) == [shown(0), shown(2)]
    clip = tmp_path / "out" / rows[0]["frames"]
    written_at = clip.stat().st_mtime_ns
    export(with_every_edit(shutil.copytree(root, tmp_path / "moved")))
    assert clip.name == "clip@front.mp4" and clip.stat().st_mtime_ns == written_at
    with pytest.raises(rb.OutputError, match="overwrite"):
        export(with_every_edit(root, "vertical"))
    rows = export(with_every_edit(root, "vertical"), overwrite=True)
    assert read_numbers(clips(rows)[0][:, ::-1]) == shown(0)


def test_episodes_of_one_number_get_clips_of_their_own(tmp_path, text_model):
    monday, tuesday = (numbered_dataset(tmp_path / str(first), [6], first=first) for first in (0, 500))
    pieces = rb.concat([monday, tuesday]).drop_frames({0: [2]}).split_at_gaps()
    rows = rb.export_oxe(pieces, "oxe_toy", tmp_path / "out", text_model=text_model, shortest_edge_size=64)
    clips = [read_numbers(decode_all(tmp_path / "out" / name)[0]) for name in rows["frames"]]
    assert clips == [[0, 1], [3, 4, 5], list(range(500, 506))] and len(set(rows["id"])) == 3


def test_a_view_of_droid_keeps_its_cameras_and_takes_a_corrected_outcome(tmp_path, text_model):
    droid = rb.open_dataset(numbered_droid(tmp_path, [3, 3]))
    view = droid.annotate({"success": [False, True], "episode_metadata.file_path": "a/failure/b"})
    view = view.rename({"wrist_image_left": "hand"})
    options = {"text_model": text_model, "shortest_edge_size": 64}
    rows = rb.export_oxe(view, "oxe_droid", tmp_path / "out", **options)
    assert rows["quality_label"][:] == ["failure"] * 3 + ["successful"] * 3 and "hand" in rows[2]["frames"]
    with pytest.raises(rb.ParameterError, match="one split beside train"):
        rb.export_oxe(view, "oxe_droid_eval", tmp_path / "out", **options)
    with pytest.raises(rb.ParameterError, match="for a path"):
        rb.export_oxe(view, "oxe_droid", tmp_path / "out", bgr=True, **options)


def test_samples_show_a_view(root, tmp_path):
    def export(view, **options):
        options |= {"model_mode": "policy", "dataset_kwargs": {"chunk_length": 15, "camera": "front"}}
        return rb.export_samples(dataset_path=view, output_dir=tmp_path / "out", **options)

    result = export(with_every_edit(root))
    assert result.written == 2 and all('"description": "fold."' in prompt for prompt in result.table["prompt"])
    for index, episode in enumerate([0, 2]):
        folder = tmp_path / f"out/in/policy/{index}"
        assert mirrored_numbers(decode_all(folder / "video.mp4")[0][:, :64, :96]) == shown(episode)
        assert np.load(folder / "action_recorded.npy")[:, 0].tolist() == actions(episode)[:15]
    _, batch = next(iter(pickle.loads(pickle.dumps(result.samples))))  # as a worker gets them
    assert batch["conditioning_fps"].item() == 20 and batch["action_recorded"][0, 0, 0] == actions(0)[0]
    assert export(with_every_edit(root)).written == 0
    with pytest.raises(rb.OutputError, match="overwrite"):
        export(with_every_edit(root, "vertical"))
    with pytest.raises(rb.ParameterError, match="another root"):
        export(with_every_edit(root), root_override=root)


def test_windows_take_an_episode_and_the_statistics_of_a_view(root):
    dataset = rb.open_dataset(root)
    windows = rb.ActionWindows(dataset[2][10:], 4, stats=dataset[:1].scale("action", 2))
    assert len(windows) == 16 and windows[0]["action_recorded"][:, 0].tolist() == [2010, 2011, 2012, 2013]
    assert windows.normaliser.q99[0] == pytest.approx(2 * np.percentile(np.arange(30), 99))


def test_segments_and_latents_show_a_view(root, tmp_path, wan, monkeypatch):
    def encode(view, **options):
        options |= {"model": wan, "target_fps": 20, "cameras": "front", "size": 64}
        return rb.encode_latents(view, tmp_path / "out", **options)

    segments = rb.SegmentDataset(with_every_edit(root), "front", 20, size=64)
    for (meta, video), episode in zip(segments, [0, 2], strict=True):
        pictures = (video[0].permute(1, 2, 3, 0).numpy() + 1) * 127.5
        assert mirrored_numbers(pictures) == shown(episode)[:13] and meta["action_text"] == "fold"

    seen, run = [], models.VideoEncoder.encode

    def watching(self, pieces):
        [frames] = pieces
        seen.extend(mirrored_numbers(clip.numpy()) for clip in frames)
        return run(self, [frames])

    monkeypatch.setattr(models.VideoEncoder, "encode", watching)
    result = encode(with_every_edit(root))
    stored = torch.load(result.files[0].path)
    assert seen == [shown(0)[:13], shown(2)[:13]] and (stored["text"], stored["ori_fps"]) == ("fold", 20)
    assert [row[0] for row in stored_rows(result.path)["action"].to_pylist()] == actions(0) + actions(1) + actions(2)
    assert result.files[0].camera == FRONT and read_lines(result.path / "meta/episodes.jsonl")[2]["success"] is False
    (result.path / UNFINISHED).write_text("")  # as a run leaves it that is killed just after writing the copy
    assert encode(with_every_edit(root)).written == 0
    with pytest.raises(rb.OutputError, match="overwrite"):
        encode(with_every_edit(root, "vertical"))
    assert encode(with_every_edit(root, "vertical"), overwrite=True).written == 2


def test_stored_latents_do_not_stand_for_edited_frames(root, wan):
    rb.encode_latents(rb.open_dataset(root).select_cameras("top"), model=wan, size=32)
    dataset = rb.open_dataset(root)
    assert_holds(root, [range(first, first + 30) for first in (0, 1000, 2000)])

    def due(view):
        return len(rb.SegmentDataset(view, "top", size=32, skip_existing=True))

    assert due(dataset.scale("action", 2)) == due(dataset.map_frames(rb.Flip(), cameras="wrist")) == 0
    assert due(dataset.map_frames(rb.Flip())) == due(dataset.rename({"top": "wrist", "wrist": "top"})) == 3
    for view in (dataset.scale("action", 2), dataset.annotate({"discarded": {0: True}}), dataset.with_info(a=1)):
        with pytest.raises(rb.ParameterError, match=r"it is a view.*output_path"):
            rb.encode_latents(view, model=wan, size=32)
    with pytest.raises(rb.ParameterError, match="either size"):
        rb.SegmentDataset(root, "top", height=64, size=32)


def test_each_edit_has_a_key_of_its_own_that_a_copy_shares(root, tmp_path):
    def keys(dataset):
        views = [
            dataset,
            dataset[1:],
            dataset.rename({"top": "front"}),
            dataset.map_frames(rb.Flip()),
            dataset.scale("action", 2),
            dataset.scale("action", 3),
            dataset.with_column("action", lambda episode: episode["action"] + 1),
            dataset.with_column("action", lambda episode: episode["action"] + 2),
            dataset.shift("top", 1),
            dataset.resample(fps=20, actions="last"),
            dataset.resample(fps=20, actions="first"),
            dataset.annotate({"success": True}),
            dataset.annotate({"success": False}),
            dataset.relabel("fold"),
            dataset.drop_frames({0: [3]}),
        ]
        return [source_key(view).metadata for view in views]

    found = keys(rb.open_dataset(root))
    assert len(set(found)) == len(found) and keys(rb.open_dataset(shutil.copytree(root, tmp_path / "copy"))) == found
    droid = numbered_droid(tmp_path, [3])
    assert source_key(rb.open_dataset(droid)) != source_key(rb.open_dataset(droid, bgr=True))


def test_droid_takes_an_open_dataset_and_a_view_once_it_is_written(tmp_path):
    droid = rb.open_dataset(numbered_droid(tmp_path, [20, 30]))
    assert len(pickle.loads(pickle.dumps(rb.DroidLoader(droid, 4)))) == 50
    view = droid.drop_frames({0: range(5)})
    with pytest.raises(rb.ParameterError, match="must be written first"):
        rb.prepare_droid(view, output_dir=tmp_path / "assets")
    rb.write_dataset(view, tmp_path / "tfds/droid/1.0.0", "rlds")
    assert len(rb.DroidLoader(tmp_path / "tfds", 4)) == 45


def test_long_loops_stop_on_request(tmp_path, wan):
    shard = rb.open_dataset(numbered_droid(tmp_path, [3]))[0].recording.shard
    encoder = models.VideoEncoder(models.Models.of(wan), "cpu")
    frames = torch.zeros(1, 5, 32, 32, 3, dtype=torch.uint8)
    for work in (lambda: scan(shard), lambda: encoder.encode([frames]), pipeline.claim_one_of(["a-gpu"]).__enter__):
        signal = StopSignal()

        def once_begun(work, signal=signal):
            signal.stop_after(-1)
            work()

        with pytest.raises(Stopped):
            signal.run(once_begun, 0, work)
