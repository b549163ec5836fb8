import pickle
from itertools import islice

import numpy as np
import psutil
import pytest
import torch
from support.cameras import with_depth_camera, with_image_camera
from support.helpers import CODECS, REAL_DATA, VERSIONS, dataset_in
from support.oracles import lerobot_reads
from support.rlds_data import numbered_rlds

import robonb as rb
from robonb.demo.numbered import CAMERA, numbered_dataset, read_numbers
from robonb.media.index import VideoIndex


def shown(pictures):
    return read_numbers(pictures.reshape(-1, *pictures.shape[-3:]).permute(0, 2, 3, 1).numpy())


@pytest.mark.parametrize("offsets", [[0], [0, -3], [2, -1, 5], [-20, 0]])
@pytest.mark.parametrize("codec", CODECS)
def test_runs_of_consecutive_items_show_their_own_frames(tmp_path, monkeypatch, codec, offsets):
    monkeypatch.setattr("robonb.stages.loading.frames._PLAYED_FRAMES", 12)
    monkeypatch.setattr("robonb.stages.loading.frames._LONGEST_HISTORY", 8)
    stored = rb.open_dataset(numbered_dataset(tmp_path / "in", [40, 14], **CODECS[codec]))
    view = stored.drop_frames(lambda episode: episode["frame_index"] % 11 == 4)
    times = [offset / 30 for offset in offsets]
    frames = rb.FrameDataset(view, {CAMERA: times, "action": times}, return_uint8=True)
    starts = np.random.default_rng(0).integers(len(frames), size=8)
    for index in [*range(len(frames)), *(at % len(frames) for start in starts for at in range(start, start + 5))]:
        item = frames[index]
        assert shown(item[CAMERA]) == item["action"][:, 0].tolist()
        item[CAMERA].zero_()  # an augmentation in place must not reach a later item
    assert pickle.loads(pickle.dumps(frames))[index + 1 - len(frames)]["index"] == (index + 1) % len(frames)


def test_a_float_picture_stays_intact_while_any_part_of_it_is_kept(tmp_path):
    frames = rb.FrameDataset(root := numbered_dataset(tmp_path / "in", [30]))
    greens = [frames[index][CAMERA][1] for index in range(30)]
    stored = torch.from_numpy(rb.open_dataset(root)[0].frames("top")[..., 1])
    torch.testing.assert_close(torch.stack(greens), stored / 255)


def test_items_in_order_decode_a_gop_about_once(tmp_path, monkeypatch):
    frames, packets, read = rb.FrameDataset(numbered_dataset(tmp_path / "in", [100])), [], VideoIndex.read
    monkeypatch.setattr(VideoIndex, "read", lambda index, wanted: packets.extend(wanted) or read(index, wanted))
    assert len(list(frames)) == 100 and len(packets) <= 110


@pytest.mark.parametrize("codec", CODECS)
def test_random_items_show_their_own_frames(tmp_path, codec):
    sources = [
        dataset_in(version, tmp_path / version, first=5000 * at, lengths=[25, 14], **CODECS[codec])
        for at, version in enumerate(VERSIONS)
    ]
    frames = rb.FrameDataset(rb.concat(map(rb.open_dataset, sources)), return_uint8=True)
    for index in np.random.default_rng(0).permutation(len(frames)):
        item = frames[index]
        assert shown(item[CAMERA]) == [item["action"][0]] and item["index"] == index


def test_a_view_gives_the_items_of_the_dataset_that_it_would_become(tmp_path):
    view = rb.open_dataset(numbered_dataset(tmp_path / "in")).select([2, 1]).relabel({"place": "put down"})
    view = view.drop_frames(lambda episode: episode["frame_index"] % 7 == 3).resample(2, actions="last")
    deltas = {"action": [0, 1 / 15, 2 / 15], CAMERA: [-2 / 15, 0]}
    direct = rb.FrameDataset(view, deltas, return_uint8=True)
    written = rb.FrameDataset(rb.write_dataset(view, tmp_path / "out", "v3.0"), deltas, return_uint8=True)
    for ours, theirs in zip(direct, written, strict=True):
        assert shown(ours.pop(CAMERA)) == shown(theirs.pop(CAMERA)) and ours.pop("task") == theirs.pop("task")
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert direct[0][f"{CAMERA}_is_pad"].tolist() == [True, False] and direct[-1]["action_is_pad"].tolist() == [
        False,
        True,
        True,
    ]


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_serve_every_format(tmp_path, start):
    rlds = rb.open_dataset(numbered_rlds(tmp_path), fps=10).drop_frames(lambda episode: episode["is_first"])
    parts = [
        rb.FrameDataset(one, return_uint8=True)
        for one in (numbered_dataset(tmp_path / "a"), with_image_camera(tmp_path / "b", 9), rlds)
    ]
    expected = [
        (item["task"], [item["action"][0]]) for part in parts for item in part
    ]  # so that workers inherit used decoders
    loader = torch.utils.data.DataLoader(
        torch.utils.data.ConcatDataset(parts), None, num_workers=2, multiprocessing_context=start
    )
    found = [
        (item["task"], shown(next(value for value in item.values() if getattr(value, "ndim", 0) == 3)))
        for item in loader
    ]
    assert found == expected and len(found) == 48 + 9 + 9


def open_files_in(folder):
    return [file.path for file in psutil.Process().open_files() if file.path.startswith(str(folder))]


def test_a_mixture_of_datasets_keeps_one_video_open(tmp_path):
    dataset = rb.open_dataset(numbered_dataset(tmp_path / "in", [40]))
    mixture = [rb.FrameDataset(dataset) for _ in range(5)]
    assert [frames[at]["action"][0] for frames in mixture for at in range(3)] == [0, 1, 2] * 5
    assert len(open_files_in(tmp_path / "in/videos")) == 1
    mixture.clear()
    assert not open_files_in(tmp_path / "in/videos")


def test_a_mixture_of_datasets_shares_its_spare_memory(tmp_path):
    dataset = rb.open_dataset(numbered_dataset(tmp_path / "in", [3]))
    mixture = [rb.FrameDataset(dataset) for _ in range(5)]
    assert len({frames[0][CAMERA].data_ptr() for frames in mixture}) == 1


def test_files_and_memory_are_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr("robonb.stages.loading.rows.KEPT_BYTES", 2000)
    frames = rb.FrameDataset(numbered_dataset(tmp_path / "in", [3] * 40), size=(32, 48))
    frames[0]  # from now on the thread keeps its last table open
    before = psutil.Process().num_fds()
    assert all(item[CAMERA].shape == (3, 32, 48) and 0.5 < item[CAMERA].max() <= 1 for item in frames)
    assert not open_files_in(tmp_path / "in/videos") and len(open_files_in(tmp_path)) <= 1  # the last table
    assert psutil.Process().num_fds() <= before and len(frames._rows._loaded) < 10
    assert pickle.loads(pickle.dumps(frames))[7]["action"][0] == 2001


def test_depth_is_float_in_its_stored_unit(tmp_path):
    dataset = rb.open_dataset(with_depth_camera(tmp_path / "in", 5))
    assert np.array_equal(rb.FrameDataset(dataset)[3]["depth"][0], dataset[0].frames("depth", [3])[0, ..., 0])


@pytest.mark.parametrize(
    ("deltas", "message"), [({"action": [0.05]}, "multiples of 1/30"), ({"actions": [0]}, "Did you mean")]
)
def test_bad_deltas_are_refused(tmp_path, deltas, message):
    with pytest.raises(rb.ParameterError, match=message):
        rb.FrameDataset(numbered_dataset(tmp_path / "in"), deltas)


@pytest.mark.parametrize("options", [{}, {"cache": True}, {"shuffle_buffer_size": 40}], ids=str)
@pytest.mark.parametrize(
    ("workers", "start"), [(0, None), (2, "fork"), pytest.param(2, "spawn", marks=pytest.mark.full)]
)
def test_a_loaders_torch_batches_are_the_collated_items(tmp_path, options, workers, start):
    root, deltas = numbered_dataset(tmp_path / "in", [50, 45]), {"action": [0, 1 / 30], "top": [-1 / 30, 0]}
    loader, frames = (
        rb.Loader(root, 10, size=32, delta_timestamps=deltas, **options),
        rb.FrameDataset(root, deltas, size=32),
    )
    expected = [batch["index"].tolist() for batch in islice(loader.stream(images=False), 13)]
    next(iter(loader))
    batches = torch.utils.data.DataLoader(loader.to_torch(), None, num_workers=workers, multiprocessing_context=start)
    for batch, indexes in zip(islice(batches, 12), expected[1:], strict=True):
        collated = torch.utils.data.default_collate([frames[index] for index in indexes])
        assert batch.pop("task") == collated.pop("task")
        torch.testing.assert_close(batch, collated, rtol=0, atol=0)
    assert loader.state_dict(batches_used=12)["position"] == 130


def test_a_second_iteration_never_repeats_an_epochs_batches(tmp_path):
    loader = rb.Loader(numbered_dataset(tmp_path / "in"), 2)
    expected = [batch["index"].tolist() for batch in islice(loader.stream(images=False), 20)]
    plain = torch.utils.data.DataLoader(loader.to_torch(), None)
    assert [batch["index"].tolist() for _ in range(2) for batch in islice(plain, 10)] == expected
    with_workers = torch.utils.data.DataLoader(loader.to_torch(), None, num_workers=2)
    next(iter(with_workers))
    assert [batch["index"].tolist() for batch in islice(with_workers, 20)] == expected
    with pytest.raises(rb.ParameterError, match="would repeat batches"):
        next(iter(with_workers))


def test_texts_at_several_times_can_be_collated(tmp_path):
    view = rb.open_dataset(numbered_dataset(tmp_path / "in", [3])).with_column("word", lambda episode: ["a", "b", "c"])
    batch = next(iter(torch.utils.data.DataLoader(rb.FrameDataset(view, {"word": [0, 1 / 30]}), 2)))
    assert list(map(list, batch["word"])) == [["a", "b"], ["b", "c"]]


def test_cached_items_are_the_decoded_ones_and_transforms_are_not_cached(tmp_path):
    root, deltas = numbered_dataset(tmp_path / "in"), {"top": [0, 1 / 30]}
    plain = rb.FrameDataset(root, deltas, size=40)
    cached = rb.FrameDataset(root, deltas, size=40, cache=True, image_transforms=lambda pictures: pictures.neg_())
    for ours, theirs in zip([*cached, *pickle.loads(pickle.dumps(plain))], [*plain, *plain], strict=True):
        assert torch.equal(ours[CAMERA].abs(), theirs[CAMERA])
    assert cached[3][CAMERA].max() <= 0 and cached[3][CAMERA].max() <= 0 and cached[3][CAMERA].min() < -0.5


@pytest.mark.parametrize("size", [(48, 80), (20, 30), (64, 96)])
def test_resized_jpegs_are_the_same_in_every_way(tmp_path, size):
    dataset = rb.open_dataset(numbered_rlds(tmp_path), fps=10)
    [camera] = dataset.cameras
    plain, cached = (rb.FrameDataset(dataset, size=size, return_uint8=True, cache=cache) for cache in (False, True))
    [batch] = rb.Loader(dataset, 20, size=size, shuffle_buffer_size=5).one_pass()
    stored = np.concatenate([episode.frames(camera, size=size) for episode in dataset]).astype(float)
    for picture, index in zip(batch[camera], batch["index"], strict=True):
        assert all(np.array_equal(picture, frames[index][camera].permute(1, 2, 0)) for frames in (plain, cached))
        assert np.abs(picture - stored[index]).mean() < 8


def test_it_describes_itself_as_lerobots_dataset_does(tmp_path):
    view = rb.open_dataset(numbered_dataset(tmp_path / "in")).annotate({"discarded": {0: True}})
    frames = rb.FrameDataset(view, size=(32, 48))
    assert (frames.fps, frames.num_frames, frames.num_episodes, frames.meta.camera_keys) == (30, 36, 2, [CAMERA])
    assert frames.features[CAMERA]["shape"] == (32, 48, 3) and view.features[CAMERA]["shape"][0] == 64
    assert frames.episode_data_index["to"].tolist() == frames.meta.episodes["dataset_to_index"] == [20, 36]
    actions = np.stack([item["action"] for item in frames])
    np.testing.assert_allclose(frames.stats["action"]["mean"], actions.mean(axis=0), rtol=1e-6)


@pytest.mark.full
@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("with_deltas", [False, True])
def test_items_equal_lerobots(tmp_path, version, with_deltas):
    sources = [REAL_DATA / "v21_g1_av1_subset", REAL_DATA / "v21_image_dtype", numbered_dataset(tmp_path / "h264")]
    for at, source in enumerate(map(rb.open_dataset, sources)):
        root, step = rb.write_dataset(source[:2], tmp_path / str(at), version), 1 / source.fps
        deltas = {"action": [0, step, 9 * step], source.cameras[0]: [-4 * step, 0]} if with_deltas else None
        [found], frames = lerobot_reads(version, [root], most=48, deltas=deltas), rb.FrameDataset(root, deltas)
        assert found["length"] == len(frames)
        for index, theirs in found["items"].items():
            ours = frames[index]
            assert ours.keys() == theirs.keys() and ours.pop("task") == theirs["task"]
            for key, value in ours.items():
                torch.testing.assert_close(
                    value, torch.from_numpy(theirs[key]), rtol=0, atol=1e-6, msg=lambda text, key=key: f"{key}: {text}"
                )
