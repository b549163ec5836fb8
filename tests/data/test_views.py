"""What a view shows is what is written, and an edit touches nothing else."""

import copy
import json
import multiprocessing
import pickle
import threading
from concurrent.futures import ProcessPoolExecutor

import av
import numpy as np
import pytest
from support.helpers import (
    VERSIONS,
    add_column,
    editing,
    encoded,
    packets,
    read_lines,
    read_meta,
    table_path,
    video_path,
)
from support.rich_data import rich_dataset

import robonb as rb
from robonb.data.columns import from_numpy, to_numpy, with_columns
from robonb.data.episode import MAX_EDITS
from robonb.demo.numbered import CAMERA, numbered_dataset, paint_number, read_numbers
from robonb.demo.recorder import record_video
from robonb.media.transformed import Transformed
from robonb.media.transforms import UserFunction

WRIST = "observation.images.wrist"
EVERY_FORMAT = [*VERSIONS, pytest.param("rlds", marks=pytest.mark.extras)]


@pytest.fixture(scope="module")
def rich(tmp_path_factory):
    rich_dataset(root := tmp_path_factory.mktemp("rich") / "monday")
    return rb.open_dataset(root)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return rb.open_dataset(numbered_dataset(tmp_path_factory.mktemp("plain") / "in", cameras=[CAMERA, WRIST]))


def rewritten(view, folder, format="v3.0", **options):
    return rb.open_dataset(rb.write_dataset(view, folder / "out", format, **options))


def all_packets(root, camera):
    return [packet for path in sorted(root.glob(f"videos/**/{camera}/**/*.mp4")) for packet in packets(path)]


def assert_copied(root, camera, source, stored_camera):
    """Joining may put a clip's parameter sets in front of a packet."""
    written, stored = all_packets(root, camera), all_packets(source.origins[0].root, stored_camera)
    assert len(written) == len(stored) == source.total_frames and all(map(bytes.endswith, written, stored))


def negative(pictures):
    return 255 - pictures


class Altered(rb.Episode):
    def camera(self, name):
        return Transformed(super().camera(name), UserFunction("negative", negative))

    def table(self, columns=None):
        table = super().table(columns)
        if "action" not in table.column_names:
            return table
        return with_columns(table, {"action": from_numpy(-to_numpy(table["action"]))})


def altered(dataset):
    return rb.concat([Altered(episode.recording, episode.description) for episode in dataset])


def assert_altered(episode, numbers):
    assert (-episode["action"][:, 0]).tolist() == read_numbers(255 - episode.frames("top")) == list(numbers)


@pytest.mark.parametrize("format", EVERY_FORMAT)
def test_a_subclass_of_episode_is_written_as_it_shows_itself(plain, tmp_path, format):
    assert_altered(rewritten(altered(plain), tmp_path / "whole", format)[1], range(1000, 1020))
    view = altered(plain).drop_frames({1: range(15)}).rename({"wrist": "hand"}).relabel("lift")
    assert_altered(rewritten(view, tmp_path / "edited", format)[1], range(1015, 1020))


def test_edits_and_subclasses_travel_to_other_processes(plain, tmp_path):
    view = altered(plain).with_column("twice", lambda episode: 2 * episode["action"]).map_frames(negative, "wrist")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        episode = rewritten(view.drop_frames({1: range(15)}), tmp_path, executor=pool)[1]
    assert_altered(episode, range(1015, 1020))
    assert (episode["twice"][:, 0] / -2).tolist() == read_numbers(episode.frames("wrist")) == list(range(1015, 1020))


def test_a_lambda_travels_to_a_worker(plain):
    sent = pickle.loads(pickle.dumps(plain.map_frames(lambda pictures: 255 - pictures)[0]))
    assert np.array_equal(sent.frames("top"), 255 - plain[0].frames("top"))


def test_a_function_that_cannot_travel_is_named(plain):
    lock = threading.Lock()
    with pytest.raises(rb.ParameterError, match="map_frames cannot go to another process"):
        pickle.dumps(plain.map_frames(lambda pictures: lock and pictures)[0])


def test_the_damage_of_a_short_video_travels_back_from_another_process(tmp_path):
    root = numbered_dataset(tmp_path / "in", [12])
    record_video(video_path(root, 0), map(paint_number, range(10)), 30)
    with pytest.raises(rb.DamagedError) as damage:
        rb.open_dataset(root)[0].frames("top")
    assert str(pickle.loads(pickle.dumps(damage.value))) == str(damage.value)


def test_a_subclass_has_its_own_statistics_and_reuses_no_file(tmp_path):
    source = rewritten(rb.open_dataset(numbered_dataset(tmp_path / "in")), tmp_path)
    before, view = np.array(source.stats()[CAMERA]["mean"]), altered(source)
    written = read_meta(rb.write_dataset(view, tmp_path / "altered").path, "stats")
    for stats in (view.stats(), written):
        np.testing.assert_allclose(stats[CAMERA]["mean"], 1 - before, atol=0.02)
    assert view[0].key == view[0].key != altered(source)[0].key


def test_a_subclass_cannot_show_what_no_writer_would_see():
    with pytest.raises(rb.ParameterError, match="Override camera or table"):
        type("Dimmed", (rb.Episode,), {"frames": lambda self, camera: None})


@pytest.mark.parametrize("version", VERSIONS)
def test_edits_of_columns_copy_every_packet(plain, tmp_path, version):
    view = plain.rename({"wrist": "hand", "observation.state": "state"}).select_joints("action", [1]).scale("action", 2)
    view = view.with_column("reach", lambda episode: episode["state"][:, 0]).drop_columns("state").relabel("lift")
    root = rb.write_dataset(view.annotate({"good": True}).with_info(robot_type="arm"), tmp_path / "out", version).path
    assert_copied(root, CAMERA, plain, CAMERA)
    assert_copied(root, "observation.images.hand", plain, WRIST)


@pytest.mark.parametrize("version", VERSIONS)
def test_an_edit_of_one_camera_leaves_the_others_packets_alone(plain, tmp_path, version):
    root = rb.write_dataset(plain.map_frames(rb.Crop(0, 0, 32, 48), "wrist"), tmp_path / "out", version).path
    assert_copied(root, CAMERA, plain, CAMERA)
    feature = read_meta(root)["features"][WRIST]
    assert (feature["shape"], feature["info"]["video.height"], feature["info"]["video.width"]) == ([32, 48, 3], 32, 48)


def test_names_modality_statistics_and_provenance_follow(rich, tmp_path):
    view = rich.select_cameras("top").rename({"top": "front", "observation.state": "observation.joints"})
    view = view.select_joints("action", ["grip", "pan", "lift"]).scale("action", 10, "pan").drop_frames({0: range(3)})
    root = rb.write_dataset(view.map_frames(rb.Rotate(90)), tmp_path / "out", "v3.0").path
    modality, stats = read_meta(root, "modality"), read_meta(root, "stats")
    assert read_meta(root)["features"]["action"]["names"] == ["grip", "pan", "lift"]
    assert modality["action"] == {"arm": {"start": 1, "end": 3}, "hand": {"start": 0, "end": 1}}
    assert modality["state"]["hand"] == {"start": 3, "end": 4, "original_key": "observation.joints"}
    assert modality["video"] == {"front": {"original_key": "observation.images.front"}}
    assert (stats["action"]["min"][1], stats["action"]["max"][1]) == (30, 20100)
    assert not {"observation.state", CAMERA} & stats.keys() and "observation.images.front" in stats
    [step] = rb.open_dataset(root)[0].recording.history()
    assert (step["source"], step["source_episode"], step["frames"]) == ("monday", 0, [[3, 13]])
    assert all(word in json.dumps(step) for word in ("rename", "select_joints", "scale", "Rotate(degrees=90)"))


def test_an_entry_of_modality_that_no_longer_fits_is_left_out_and_named(rich):
    view = rich.select_joints("action", ["lift", "pan", "grip"])
    assert view.modality["action"] == {"hand": {"start": 2, "end": 3}}
    assert [note.code for note in view.notes if "action.arm" in repr(note)] == ["stale-metadata"]


def with_other_depths(root):
    """Depth as floats, and as a video and as images with three channels."""
    numbered_dataset(root, [4], cameras=["tinted"])
    noise = np.random.default_rng(0).choice([40, 200], (4, 64, 96))
    grey = np.uint8(noise)[..., None].repeat(3, 3)
    record_video(video_path(root, 0, "tinted"), grey, 30, "libx264", {"qp": "0"}, "yuv444p")
    depth = {"dtype": "image", "info": {"is_depth_map": True}}
    add_column(root, "floats", depth | {"shape": [64, 96, 1]}, lambda _: encoded(np.float32(noise / 7), "tiff"))
    add_column(root, "three", depth | {"shape": [64, 96, 3]}, lambda _: encoded(grey, "png"))
    with editing(root / "meta/info.json") as info:
        info["features"]["tinted"]["info"] = {"is_depth_map": True}
    return rb.open_dataset(root)


@pytest.mark.parametrize("format", EVERY_FORMAT)
def test_depth_is_never_interpolated(rich, tmp_path, format):
    sources = [rich[:1].select_cameras(["range", "millimetres"]), with_other_depths(tmp_path / "in")]
    for at, source in enumerate(sources):
        view = source.map_frames(rb.Resize(38, 50)).map_frames(rb.Flip())
        written = rewritten(view, tmp_path / str(at), format)
        for camera in (name.rpartition(".")[2] for name in source.cameras):
            depths, slack = np.unique(source[0].frames(camera)), 8 if camera == "tinted" else 0
            shown = [source[0].frames(camera, size=(21, 33)), view[0].frames(camera, size=(21, 33))]
            for pictures in (*shown, view[0].frames(camera)):
                assert np.isin(pictures, depths).all(), camera
            if not (camera == "tinted" and format == "rlds"):  # that becomes JPEG
                np.testing.assert_allclose(written[0].frames(camera), view[0].frames(camera), atol=slack, rtol=0)


def test_codec_turns_colour_images_into_video_and_leaves_depth_exact(rich, tmp_path):
    written = rewritten(rich[:1], tmp_path, codec="h264", crf=35)
    photo = written.features["observation.images.photo"]
    assert (photo["dtype"], photo["info"]["video.codec"]) == ("video", "h264")
    assert np.abs(written[0].frames("photo").astype(int) - rich[0].frames("photo")).mean() < 15
    for camera in ("range", "millimetres"):
        assert np.array_equal(written[0].frames(camera), rich[0].frames(camera))


@pytest.mark.parametrize("kind", ["video", "image", pytest.param("rlds", marks=pytest.mark.extras)])
def test_crf_gop_and_preset_reach_the_encoder(tmp_path, kind):
    root = numbered_dataset(tmp_path / "in", [12], cameras=[CAMERA] if kind != "image" else [])
    if kind == "image":
        feature = {"dtype": "image", "shape": [64, 96, 3]}
        add_column(root, CAMERA, feature, lambda numbers: encoded(list(map(paint_number, numbers)), "png"))
    if kind == "rlds":
        root = rb.write_dataset(root, tmp_path / "rlds", "rlds").path
    codec = "h264" if kind == "image" else None
    result = rb.write_dataset(root, tmp_path / "out", "v2.1", codec=codec, crf=31, gop=5, preset="ultrafast")
    path = video_path(result.path, 0)
    with av.open(str(path)) as container:
        keyframes = [packet.is_keyframe for packet in container.demux(video=0) if packet.size]
    assert np.flatnonzero(keyframes).tolist() == [0, 5, 10]
    assert b"crf=31.0" in path.read_bytes() and b"subme=0" in path.read_bytes()  # x264 signs its work


def test_a_function_gets_a_few_pictures_at_a_time_and_may_change_them(plain):
    counts = []

    def blank_the_bottom(pictures):
        counts.append(len(pictures))
        pictures[:, 32:] = 0
        return pictures

    pictures = plain.map_frames(blank_the_bottom, "top")[1].frames("top")
    assert read_numbers(pictures) == list(range(1000, 1020)) and not pictures[:, 32:].any()
    assert max(counts) <= 8 and plain[1].frames("top")[:, 32:].any()


def test_resampling_breaks_every_tie_the_same_way(tmp_path):
    dataset = rb.open_dataset(numbered_dataset(tmp_path / "in", [300], fps=50, cameras=[]))
    for fps in (12, 24, 28, 36, 44, 48):
        nearest = [(100 * tick + fps) // (2 * fps) for tick in range(6 * fps)]
        assert dataset.resample(fps=fps, actions="first")[0].rows.tolist() == nearest


def test_an_episode_pickles_small_whatever_the_size_of_its_dataset(tmp_path):
    def size(count):
        root = numbered_dataset(
            tmp_path / f"{count:04}", [3] * count, [f"task {at}" for at in range(count)], cameras=[]
        )
        view = rb.open_dataset(root).with_column("twice", lambda episode: 2 * episode["action"]).with_info(lab="x")
        view = view.relabel(lambda episode: episode.task.upper()).annotate({"good": True}).drop_frames({0: [1]})
        sent = pickle.dumps(rb.concat([view, view.with_info(lab="y")])[0])
        assert (pickle.loads(sent).task, pickle.loads(sent)["twice"][:, 0].tolist()) == ("TASK 0", [0, 4])
        return len(sent)

    assert size(200) < size(2) + 50 < 6000


def test_views_share_no_mutable_state(rich):
    view, given, facts = rich[:2], np.zeros((13, 2), np.float32), {"marks": {0: [1]}}
    made = view[:1].with_column("zeros", lambda episode: given).annotate(facts)
    changes = [
        lambda: view.info.update(robot_type="other"),
        lambda: view.features["action"]["names"].append("more"),
        lambda: view[0].features.pop("action"),
        lambda: view.modality["state"]["arm"].update(end=1),
        lambda: view[0].metadata["action_config"].clear(),
        lambda: view[0].spans["action_config"][0].content.update(action_text=""),
    ]
    for change in changes:
        with pytest.raises(rb.ParameterError, match="Make a view"):
            change()
    for values in (given, made[0]["zeros"], view[0]["action"], view[0].rows, view[0].frames("photo")):
        values += 1
    for values in (view[0].tasks, view.cameras, view.episodes.tasks[0], facts["marks"][0], copy.deepcopy(view.info)):
        values.clear()
    fresh = rb.open_dataset(rich.origins[0].root)
    assert rich.description == fresh.description and rich[0].tasks == fresh[0].tasks == ["pick"]
    assert rich[0].table() == fresh[0].table() and np.array_equal(rich[0].frames("photo"), fresh[0].frames("photo"))
    assert not made[0]["zeros"].any() and made[0].metadata["marks"] == [1]


LINKS = {
    "scale": lambda view, at: view.scale(["action", "observation.state"][at % 2], -1),
    "relabel": lambda view, at: view.relabel({view[0].tasks[0]: f"task {at}"}),
    "cut": lambda view, at: view.drop_frames({0: [0]}),
    "shift": lambda view, at: view.shift("top", 1),
    "flip": lambda view, at: view.map_frames(rb.Flip()),
}


@pytest.mark.parametrize("kind", LINKS)
def test_the_longest_chain_is_read_once_pickled_and_written(tmp_path, monkeypatch, kind):
    root = numbered_dataset(tmp_path / "in", [MAX_EDITS + 4 if kind in ("cut", "shift") else 4])
    add_column(root, "prompt", {"dtype": "string", "shape": [1]}, lambda numbers: ["pick"] * len(numbers))
    view = rb.open_dataset(root)
    for at in range(MAX_EDITS):
        view = LINKS[kind](view, at)
    with pytest.raises(rb.ParameterError, match=f"up to {MAX_EDITS} edits"):
        view.scale("action", 2)
    episode, reads = pickle.loads(pickle.dumps(view[0])), []
    read = episode.recording.read
    with monkeypatch.context() as patch:
        patch.setattr(episode.recording, "read", lambda columns: reads.append(columns) or read(columns))
        table = episode.table()
    assert len(reads) <= 3
    written = rewritten(view, tmp_path)[0]
    assert written.table(["action", "prompt"]).to_pydict() == table.select(["action", "prompt"]).to_pydict()
    assert read_numbers(written.frames("top")) == read_numbers(episode.frames("top"))


def record_again(root):
    with editing(table_path(root, 0)) as columns:
        columns["action"] = columns["observation.state"]


def film_again(root):
    record_video(video_path(root, 0), map(paint_number, range(500, 512)), 30)


def retype_a_task(root):
    with editing(root / "meta/tasks.jsonl") as lines:
        lines[0]["task"] = "drop"


@pytest.mark.parametrize("change", [record_again, film_again, retype_a_task])
def test_a_source_that_changed_after_opening_is_noticed(tmp_path, change):
    view = rb.open_dataset(root := numbered_dataset(tmp_path / "in", [12])).drop_frames({0: [3]})
    view[0].table(), view[0].frames("top")
    change(root)
    with pytest.raises(rb.RobonbError, match="after it was opened"):
        view[0].table(), view[0].frames("top")
    with pytest.raises(rb.RobonbError, match="after it was opened"):
        rb.write_dataset(view, tmp_path / "out")
    assert not (tmp_path / "out").exists() and read_lines(root / "meta/episodes.jsonl")[0]["length"] == 12


def test_a_wrong_length_in_the_metadata_costs_no_memory(tmp_path):
    root = numbered_dataset(tmp_path / "in", [12], cameras=[])
    with editing(root / "meta/episodes.jsonl") as lines:
        lines[0]["length"] = 10**13
    dataset = rb.open_dataset(root)
    uses = [
        lambda: dataset[0][5:],
        lambda: dataset[0].rows,
        lambda: dataset.drop_frames({0: [1]}),
        lambda: dataset.resample(2, "last").total_frames,
        lambda: dataset.shift("action", 1),
        dataset.split_at_gaps,
        dataset.stats,
    ]
    for use in uses:
        with pytest.raises(rb.DamagedError, match="12"):
            use()
