"""rb.Loader: every way of getting pictures gives the same samples, and one seed gives one stream."""

import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
from collections import Counter
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
from support.cameras import with_depth_camera, with_image_camera
from support.helpers import CODECS, VERSIONS, dataset_in, video_path, x264

import robonb as rb
from robonb.cli import main
from robonb.demo.numbered import CAMERA, numbered_dataset, read_numbers, write_numbered_video
from robonb.media.index import VideoIndex
from robonb.stages.loading import buffer
from robonb.stages.loading.buffer import BufferPlan, FrameOrder

WAYS = {"uniform": {}, "cache": {"cache": True}, "buffer": {"shuffle_buffer_size": 120}}
every_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    return tmp_path / "home/robonb"


@pytest.fixture(scope="module")
def long_gops(tmp_path_factory):
    return numbered_dataset(tmp_path_factory.mktemp("in") / "long", [150, 41, 200, 1, 97], **x264("keyint=25"))


@pytest.fixture
def decoded(monkeypatch):
    """The packets that are read for decoding."""
    packets, read = [], VideoIndex.read
    monkeypatch.setattr(VideoIndex, "read", lambda index, wanted: packets.extend(wanted) or read(index, wanted))
    return packets


def numbers(batches):
    """The frame number of each sample, which its picture must show too."""
    found = []
    for batch in batches:
        own = batch["action"].reshape(len(batch["action"]), -1)[:, 0].astype(int).tolist()
        assert read_numbers(batch[CAMERA]) == own
        found += own
    return found


def all_numbers(view):
    return sorted(int(number) for episode in view for number in episode["action"][:, 0])


@every_way
@pytest.mark.parametrize("codec", ["h264", "h264-one-gop", "av1-gop-2", "hevc-open-gop"])
def test_samples_are_the_views_own_frames_and_chunks(tmp_path, codec, way):
    stored = rb.open_dataset(numbered_dataset(tmp_path / "in", [90, 14, 70], **CODECS[codec]))
    view = stored.drop_frames(lambda episode: episode["frame_index"] % 11 == 4).map_frames(rb.Flip("vertical"))
    deltas = {"action": [0, 1 / 30, 5 / 30], "top": [0, -3 / 30, 2 / 30]}
    whole = [episode.frames("top", size=(32, 40)) for episode in view]
    seen = []
    for batch in rb.Loader(view, 13, size=(32, 40), delta_timestamps=deltas, **way).one_pass():
        assert batch[CAMERA].dtype == np.uint8 and batch[CAMERA].shape[1:] == (3, 32, 40, 3)
        for at, (episode, frame) in enumerate(zip(batch["episode_index"], batch["frame_index"], strict=True)):
            for name, offsets, values in (
                ("action", [0, 1, 5], view[episode]["action"]),
                (CAMERA, [0, -3, 2], whole[episode]),
            ):
                wanted = frame + np.array(offsets)
                assert np.array_equal(batch[name][at], values[wanted.clip(0, len(values) - 1)])
                assert batch[f"{name}_is_pad"][at].tolist() == [not 0 <= one < len(values) for one in wanted]
            assert batch["task"][at] == view[episode].task
        seen += batch["index"].tolist()
    assert sorted(seen) == list(range(view.total_frames)) != seen


@every_way
@pytest.mark.parametrize("make", [with_image_camera, with_depth_camera])
def test_images_and_depth(tmp_path, make, way):
    [episode] = dataset = rb.open_dataset(make(tmp_path / "in", 9))
    [batch] = rb.Loader(dataset, 20, size=24, **way).one_pass()
    for camera in dataset.cameras:
        assert np.array_equal(batch[camera], episode.frames(camera, batch["frame_index"], size=24))


@every_way
def test_one_seed_gives_one_stream_and_resumes_anywhere(long_gops, way):
    def loader(**more):
        return rb.Loader(long_gops, 37, **way, **more)

    stream = numbers(islice(loader(num_workers=1), 30))  # over two epochs
    assert stream == numbers(islice(loader(num_workers=5), 30)) != numbers(islice(loader(seed=1), 30))
    assert sorted(stream[:489]) == sorted(stream[489:978]) == all_numbers(rb.open_dataset(long_gops))
    assert stream[:489] != stream[489:978]
    for taken in (1, 7, 13, 14):
        first, resumed = loader(), loader(num_workers=2)
        list(islice(first, taken))
        resumed.load_state_dict(first.state_dict())
        for one in (first, resumed, pickle.loads(pickle.dumps(resumed))):
            assert numbers(islice(one, 9)) == stream[37 * taken :][: 37 * 9]
    with pytest.raises(rb.ParameterError, match="another seed"):
        loader(seed=1).load_state_dict(first.state_dict())


@every_way
def test_ranks_share_out_an_epoch(long_gops, way):
    shares = [numbers(rb.Loader(long_gops, 50, rank=rank, world_size=3, **way).one_pass()) for rank in range(3)]
    assert sorted(np.concatenate(shares)) == all_numbers(rb.open_dataset(long_gops))
    assert list(map(len, shares)) == [163] * 3


@pytest.mark.parametrize("seed", range(40))
def test_any_plan_gives_each_frame_once_and_bounds_the_wait(seed):
    random = np.random.default_rng(seed)
    lengths, ranks = random.integers(1, 300, random.integers(3, 30)), int(random.integers(1, 4))
    plan = BufferPlan(*map(int, random.integers(1, [200, 9, 300])))
    taken = []
    for rank in range(ranks):
        order = FrameOrder(lengths, (seed,), rank, ranks)
        order.plan = plan
        [(_, epoch, _)] = order.epochs_at(np.arange(1))
        taken += epoch.numbers.tolist()
        for run in range(len(epoch.edges) - 1):
            own = epoch.still_due(run, 0)
            assert sorted(epoch.numbers[epoch.runs == run]) == list(range(own[0], own[-1] + 1))
            assert len(set(np.cumsum(lengths).searchsorted(own, side="right"))) == 1  # in one episode
        # A run decodes up to the furthest frame that was asked for, and holds those that were not.
        furthest, first = {}, epoch.line[epoch.edges[:-1]]
        decoded_count = 0
        for place, (run, number) in enumerate(zip(epoch.runs.tolist(), epoch.numbers.tolist(), strict=True)):
            reached = furthest.get(run, first[run] - 1)
            furthest[run] = max(reached, number)
            decoded_count += furthest[run] - reached
            assert decoded_count - place <= plan.wait + 2 * plan.lanes + 1
    assert sorted(taken) == list(range(lengths.sum()))


def test_the_buffer_decodes_each_frame_about_once_and_keeps_nothing(long_gops, decoded, cache, monkeypatch):
    runs, make = [], buffer.RunPictures.__init__
    monkeypatch.setattr(buffer.RunPictures, "__init__", lambda run, *rest: runs.append(run) or make(run, *rest))
    loader = rb.Loader(long_gops, 32, shuffle_buffer_size=60)
    decoded.clear()
    assert len(numbers(loader.one_pass())) == 489 <= len(decoded) < 1.4 * 489
    assert runs and not any(run._held for run in runs) and not cache.exists()


def test_a_state_fits_a_copy_of_the_dataset_and_no_other_frames(tmp_path):
    dataset = rb.open_dataset(numbered_dataset(tmp_path / "in", [10, 10, 10]))
    state = rb.Loader(dataset[:2], 4).state_dict(batches_used=np.int64(3))
    copy = rb.Loader(rb.open_dataset(shutil.copytree(tmp_path / "in", tmp_path / "copy"))[:2], 4)
    copy.load_state_dict(json.loads(json.dumps(state)))
    assert copy.position == 12
    with pytest.raises(rb.ParameterError, match="another seed"):
        rb.Loader(dataset[1:], 4).load_state_dict(state)


def test_a_mixture_shares_the_open_decoders(long_gops, monkeypatch):
    monkeypatch.setattr(buffer, "MOST_DECODERS", 10)
    loader = rb.Loader([long_gops] * 5, 8, shuffle_buffer_size=5000)
    assert [one.order.plan.lanes for one in loader._ingredients] == [2] * 5


def test_a_dataset_that_is_rewritten_meanwhile_is_not_called_damaged(tmp_path):
    loader = rb.Loader(root := numbered_dataset(tmp_path / "in"), 8)
    list(loader.one_pass())
    rb.write_dataset(rb.open_dataset(root).drop_frames({0: range(3)}), in_place=True)
    with pytest.raises(rb.RobonbError, match="was rewritten"):
        list(loader.one_pass())


def test_lanes_mix_episodes_and_moments():
    order = FrameOrder(np.full(200, 500), (0,))
    order.plan = BufferPlan(run_length=500, lanes=50, wait=1500)
    batches = order.make_epoch(np.random.default_rng(0)).numbers[: 64 * 1500].reshape(-1, 64)
    assert np.mean([len(set(batch // 500)) for batch in batches]) > 32  # a uniform shuffle has 55
    assert np.mean([np.std(batch % 500) for batch in batches]) > 120  # and 144


@every_way
@pytest.mark.extras
def test_a_mixture_of_formats_and_rates(tmp_path, way):
    from support.rlds_data import numbered_rlds

    rlds = rb.open_dataset(numbered_rlds(tmp_path, [9, 12]), fps=10).rename({"image": CAMERA})
    rlds = rlds.drop_columns([name for name in rlds.features if name.startswith(("is_", "language"))])
    others = [dataset_in(version, tmp_path / version, first=5000 * at + 5000) for at, version in enumerate(VERSIONS)]
    loader = rb.Loader([rlds, *others], 20, [2, 1, 1], delta_timestamps={"action": [0, 0.1]}, **way)
    for batch in islice(loader, 8):
        assert (np.array(numbers([batch])) // 5000).tolist() == batch["dataset_index"].tolist()
        assert Counter(batch["dataset_index"].tolist()) == {0: 10, 1: 5, 2: 5}
        steps = np.diff(batch["action"][..., 0])[:, 0]
        whole = ~batch["action_is_pad"][:, 1]
        assert steps[whole].tolist() == np.where(batch["dataset_index"] == 0, 1, 3)[whole].tolist()


def test_datasets_that_do_not_fit_are_refused_with_the_edit(tmp_path):
    dataset = rb.open_dataset(numbered_dataset(tmp_path / "in")).name_joints("action", ["pan", "lift"])
    small = dataset.map_frames(rb.Resize(32, 48))
    for other, cause in [
        (dataset.rename({"top": "high"}), "(?s)absent in b.*rename"),
        (small, r"(?s)uint8 \[64, 96, 3\] in a, and uint8 \[32, 48, 3\] in b.*Resize"),
        (dataset.select_joints("action", ["pan"]), r"action is float32 \[2\] in a"),
        (dataset.select_joints("action", ["lift", "pan"]), "same joints in another order"),
    ]:
        with pytest.raises(rb.MergeError, match=cause):
            rb.Loader([dataset, other], 4)
    assert next(iter(rb.Loader([dataset, small], 4, size=16)))[CAMERA].shape == (4, 16, 16, 3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"weights": [1, 2]}, "weights must be 1 number"),
        ({"weights": [0]}, "above 0"),
        ({"weights": "many"}, "weights"),
        ({"rank": 2, "world_size": 2}, "below world_size"),
        ({"world_size": 1000}, "too few for 1,000 ranks"),
        ({"cache": True, "shuffle_buffer_size": 9}, "not both"),
        ({"size": 10**6}, "size"),
        ({"delta_timestamps": {"action": [0.05]}}, "multiples of 1/30"),
    ],
)
def test_bad_options_are_refused(long_gops, options, cause):
    with pytest.raises(rb.ParameterError, match=cause):
        rb.Loader(long_gops, 4, **options)


def test_discarded_episodes_are_left_out(long_gops):
    view = rb.open_dataset(long_gops).annotate({"discarded": {0: True, 2: True}})
    assert sorted(numbers(rb.Loader(view, 64).one_pass())) == all_numbers(view[[1, 3, 4]])
    with pytest.raises(rb.ParameterError, match="0 frames to train on"):
        rb.Loader(view[0], 4)


@every_way
def test_a_damaged_frame_is_an_error_that_names_it(tmp_path, way):
    root = numbered_dataset(tmp_path / "in", [40, 40], **x264("keyint=10"))
    index = rb.open_dataset(root)[1].camera("top").index
    with open(video_path(root, 1), "r+b") as video:
        video.seek(index.offsets[20] + 5)
        video.write(bytes(int(index.sizes[20]) - 5))
    with pytest.raises(rb.DamagedError, match=r"episode 1, camera .*top.*frame 2\d of the episode"):
        numbers(rb.Loader(root, 8, **way).one_pass())


def test_it_says_what_the_options_would_gain_and_needs_no_torch(long_gops, cache):
    script = "import sys, robonb as rb; next(iter(rb.Loader(sys.argv[1], 4))); assert 'torch' not in sys.modules"
    [line] = subprocess.check_output([sys.executable, "-c", script, long_gops], text=True).splitlines()
    assert "cache=True would be about" in line and "9.01 MB on disk; shuffle_buffer_size=" in line
    assert not cache.exists()


def test_the_cache_serves_other_selections_and_no_other_pixels(tmp_path, decoded):
    cameras = [CAMERA, "observation.images.wrist"]
    dataset = rb.open_dataset(numbered_dataset(tmp_path / "in", cameras=cameras))
    rb.Loader(dataset, 8, cache=True)
    same = dataset[[2, 0]].relabel("lift").with_column("extra", lambda episode: episode["action"])
    loader = rb.Loader(same.drop_columns("wrist"), 8, cache=True)
    decoded.clear()
    assert sorted(numbers(loader.one_pass())) == all_numbers(same) and not decoded

    flipped = dataset.map_frames(rb.Flip("vertical"), cameras="top")
    swapped = dataset.rename({"top": "wrist", "wrist": "top"}).map_frames(rb.Flip("vertical"), cameras="top")
    functions = [dataset.map_frames(lambda pictures, by=by: pictures // by) for by in (2, 3)]
    shifted = [one.shift("top", 2) for one in (dataset, dataset.rename({"top": "wrist", "wrist": "top"}))]
    for view in [flipped, swapped, *shifted, dataset.shift("wrist", 2), dataset[1][3:], *functions]:
        plain, cached = (list(rb.Loader(view, 64, cache=cache).one_pass()) for cache in (False, True))
        assert all(np.array_equal(plain[0][camera], cached[0][camera]) for camera in cameras)


def test_pictures_of_a_function_go_with_their_loader(long_gops, cache):
    loader = rb.Loader(rb.open_dataset(long_gops)[1:2].map_frames(lambda pictures: pictures), 8, cache=True)
    assert len(numbers(pickle.loads(pickle.dumps(loader)).one_pass())) == 41 and list(cache.glob("*/*/*"))
    del loader
    assert not list(cache.glob("*/*"))


def test_a_changed_video_is_never_served_stale_and_its_old_file_goes(tmp_path, cache):
    root = numbered_dataset(tmp_path / "in", [10])
    rb.Loader(root, 10, cache=True)
    write_numbered_video(video_path(root, 0), range(500, 510))
    [batch] = rb.Loader(root, 10, cache=True).one_pass()
    assert read_numbers(batch[CAMERA]) == (500 + batch["frame_index"]).tolist()
    assert len([path for path in cache.glob("pictures/*/*/*") if path.name != "lock"]) == 1


def test_a_killed_fill_goes_on_and_a_cleared_cache_is_filled_again(long_gops, cache, capsys):
    script = f"""
import itertools, os, signal, robonb as rb
from robonb.stages.loading.pictures import TrainingCamera
decode, calls = TrainingCamera.decode, itertools.count()
def dying(*arguments):
    is_last = next(calls) == 3
    for picture in decode(*arguments):
        yield picture
        if is_last:
            os.kill(os.getpid(), signal.SIGKILL)
TrainingCamera.decode = dying
rb.Loader({str(long_gops)!r}, 8, cache=True, num_workers=1)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    finished = {path: path.stat().st_ino for path in cache.glob("pictures/*/*/[0-9a-f]*")}
    loader = rb.Loader(long_gops, 64, cache=True)
    assert len(finished) == 3 and all(path.stat().st_ino == inode for path, inode in finished.items())
    assert len(numbers(loader.one_pass())) == 489 and not list(cache.glob("pictures/*/*/.*"))

    os.truncate(next(iter(finished)), 100)
    assert len(numbers(loader.one_pass())) == 489
    (cache / "pictures/mine").mkdir()
    capsys.readouterr()
    main(["cache"])
    assert "pictures: decoded" in capsys.readouterr().out
    main(["cache", "pictures", "--clear"])
    assert [path.name for path in cache.glob("pictures/*")] == ["mine"] and len(numbers(loader.one_pass())) == 489


def test_ranks_that_start_together_decode_each_picture_once(long_gops, tmp_path):
    script = f"""
import robonb as rb
from robonb.stages.loading.pictures import TrainingCamera
decode = TrainingCamera.decode
TrainingCamera.decode = lambda *arguments: print("decoded", flush=True) or decode(*arguments)
rb.Loader({str(long_gops)!r}, 8, cache=True)
"""
    ranks = [subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) for _ in range(2)]
    assert sum(rank.communicate()[0].count("decoded") for rank in ranks) == 5
    assert [rank.returncode for rank in ranks] == [0, 0]


def test_a_cache_that_does_not_fit_is_refused(long_gops, cache, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=2**30 + 5_000_000))
    with pytest.raises(rb.OutputError, match=r"needs 9\.01 MB"):
        rb.Loader(long_gops, 8, cache=True)
    assert not cache.exists() and rb.Loader(long_gops, 8, size=32, cache=True)
