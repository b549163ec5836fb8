import gc
import subprocess
import sys
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest
from support.helpers import VERSIONS, packets, video_path
from support.oracles import assert_lerobot_sees, lerobot_reads

import robonb as rb
from robonb.data.history import first_repeat
from robonb.demo.numbered import CAMERA, paint_number, read_numbers
from robonb.demo.recorder import record_video
from robonb.formats.destination import default_output

RLDS = pytest.param("rlds", marks=[pytest.mark.extras, pytest.mark.full])


def frames(length, first=0):
    return np.stack([paint_number(first + number) for number in range(length)])


def simple(length=6, **changes):
    episode = {"action": np.ones((length, 2), np.float32), "top": frames(length), "task": "go"} | changes
    return {key: value for key, value in episode.items() if value is not ...}


def recorded(folder, depth="uint16"):
    """Episodes with a value of every kind. The recorder uses one video file for all."""
    for number, length in enumerate([6, 9]):
        record_video(folder / "take.mp4", frames(length, 500 + 100 * number))
        yield {
            "observation.state": np.arange(3.0 * length, dtype=np.float32).reshape(length, 3) + number,
            "action": np.arange(2.0 * length).reshape(length, 2),
            "gripped": [row > 2 for row in range(length)],
            "phase": ["early"] * 3 + ["late"] * (length - 3),
            "top": frames(length, 100 * number),
            "wrist": str(folder / "take.mp4"),
            "depth": (frames(length)[..., :1].astype(np.uint16) * 20).astype(depth),
            "task": "reach" if number else ["lift"] * 2 + ["reach"] * 4,
            "success": np.bool_(number),
        }


def row_tasks(episode):
    return [episode.label("task", number) for number in episode["task_index"]]


@pytest.mark.parametrize("depth", ["uint16", "float32"])
@pytest.mark.parametrize("version", [*VERSIONS, RLDS])
def test_every_writer_stores_what_was_given(tmp_path, version, depth):
    dataset = rb.from_episodes(recorded(tmp_path, depth), 30)
    assert dataset.cameras == [CAMERA, "observation.images.wrist", "observation.images.depth"]
    result = rb.write_dataset(dataset, tmp_path / "out/1.0.0", version)
    written = rb.open_dataset(result.path)
    assert written.fps == 30 and not [note for note in result.remarks if "file" in note.code]
    for number, (given, episode) in enumerate(zip(recorded(tmp_path, depth), written, strict=True)):
        for name in ("observation.state", "action", "gripped", "phase"):
            assert np.array_equal(episode[name], given[name])
        assert read_numbers(episode.frames("top")) == read_numbers(given["top"])
        assert read_numbers(episode.frames("wrist")) == [500 + 100 * number + row for row in range(len(episode))]
        assert np.array_equal(episode.frames("depth"), given["depth"])
        assert row_tasks(episode) == np.broadcast_to(given["task"], len(episode)).tolist()
        assert [value for key, value in episode.metadata.items() if key.endswith("success")] == [bool(number)]
    stored = b"".join(path.read_bytes() for path in result.path.rglob("*") if path.is_file())
    assert b"from_episodes" in stored and bytes(tmp_path.parent) not in stored  # the cache is in there too


def test_a_videos_packets_are_copied_beside_frames_of_the_same_camera(tmp_path):
    record_video(tmp_path / "take.mp4", frames(6, 50))
    dataset = rb.from_episodes([simple(top=tmp_path / "take.mp4"), simple()], 30)
    root = rb.write_dataset(dataset, tmp_path / "out").path
    assert packets(video_path(root, 0)) == packets(tmp_path / "take.mp4")
    assert [read_numbers(episode.frames("top", [5])) for episode in rb.open_dataset(root)] == [[55], [5]]
    assert rb.concat([root, rb.from_episodes([simple()], 30)]).total_frames == 18


@pytest.mark.full
@pytest.mark.parametrize("version", VERSIONS)
def test_lerobot_reads_the_result(tmp_path, version):
    dataset = rb.from_episodes(recorded(tmp_path), 30)
    [found] = lerobot_reads(version, [rb.write_dataset(dataset, tmp_path / "out", version).path])
    assert_lerobot_sees(found, dataset, tolerance=5)


def test_it_is_shown_and_profiled_here_and_on_workers(tmp_path):
    dataset = rb.from_episodes(recorded(tmp_path), 30)
    assert "2 episodes, 15 frames" in rb.show(dataset).html.text and "damage" not in rb.show(dataset).html.text
    assert "<video" in rb.show(dataset[1]).html.markup
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        table = rb.profile(dataset, executor=pool)
        rb.write_dataset(dataset, tmp_path / "out", executor=pool)
    assert table.equals(rb.profile(dataset)) and table[["ok", "success"]].values.tolist() == [[1, 0], [1, 1]]
    assert read_numbers(rb.open_dataset(tmp_path / "out")[1].frames("top", [8])) == [108]


@pytest.mark.extras
def test_a_trainer_gets_its_frames(tmp_path):
    items = rb.FrameDataset(rb.from_episodes(recorded(tmp_path), 30), {"top": [0, 1 / 30]}, return_uint8=True)
    assert read_numbers(items[7][CAMERA].permute(0, 2, 3, 1).numpy()) == [101, 102]
    assert (len(items), items[1]["task"], items[7]["task"], items[7]["index"]) == (15, "lift", "reach", 7)


def test_the_callers_arrays_can_be_used_again():
    episode = simple(task=..., discarded=True, split="val")
    [stored] = rb.from_episodes([episode], 12.5, "wave")
    episode["action"][:], episode["top"][:] = 0, 0
    assert stored["action"].all() and read_numbers(stored.frames("top")) == list(range(6))
    assert (stored.task, stored.fps, stored.discarded, stored.split, stored.metadata) == ("wave", 12.5, True, "val", {})


def test_memory_does_not_grow_with_the_generator():
    tracemalloc.start()
    dataset = rb.from_episodes(({"top": np.ones((20, 128, 128, 3), np.uint8)} for _ in range(40)), 30, "go")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert dataset.total_frames == 800 and peak < 5 * 20 * 128 * 128 * 3


def test_the_folder_goes_with_the_last_view_or_after_a_failure(tmp_path):
    episode = rb.from_episodes([simple()], 30, cache_dir=tmp_path)[0][2:]
    with pytest.raises(rb.ParameterError):
        rb.from_episodes([simple(), {}], 30, cache_dir=tmp_path)
    gc.collect()
    assert read_numbers(episode.frames("top", [0])) == [2] and len(list(tmp_path.glob("*/*"))) == 1
    del episode
    gc.collect()
    assert not list(tmp_path.glob("*/*"))


def test_what_a_killed_process_left_is_removed(tmp_path):
    call = f"robonb.from_episodes([{{'action': [1.0]}}], 30, 'go', cache_dir={str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", f"import os, robonb; kept = {call}; os._exit(0)"], check=True)
    [left] = tmp_path.glob("*/*")
    rb.from_episodes([simple()], 30, cache_dir=tmp_path)
    assert not left.exists()


def test_two_datasets_are_different_recordings(tmp_path):
    first, second = (rb.from_episodes([simple(action=np.full((6, 2), value))], 30) for value in (1.0, 2.0))
    copy = rb.open_dataset(rb.write_dataset(first, tmp_path / "out").path)
    assert first[0].key != second[0].key and not first_repeat([first, second]) and not first_repeat([copy, second])
    assert first_repeat([first, copy])


def test_nothing_is_written_into_the_temporary_folder():
    dataset = rb.from_episodes([simple()], 30)
    with pytest.raises(rb.ParameterError, match="output_path"):
        default_output(dataset.origins[0], "converted", "v2.1")
    with pytest.raises(rb.ParameterError, match="output_path"):
        rb.write_dataset(dataset, in_place=True)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("action", ..., "missing here, but float32"),
        ("extra", np.ones(6), "missing in episode 0"),
        ("action", np.ones((6, 3), np.float32), r"float32 \[3\] here, but float32 \[2\]"),
        ("action", np.ones((6, 2), int), "int64"),
        ("action", [[1, 2], [3]], "rows of one shape"),
        ("action", np.ones((0, 2)), "empty"),
        ("action", [1, "two"], "numbers, texts"),
        ("observation", {"state": np.ones(6)}, "keys with dots"),
        ("timestamp", np.arange(6), "recorded_timestamp"),
        ("../up", np.ones(6), "words and dots"),
        ("discarded", "no", "True or False"),
        ("top", frames(5), "5 frames, but action has 6"),
        ("top", frames(6)[:, :32], r"\[32, 96, 3\] here"),
        ("top", frames(6).transpose(0, 3, 1, 2), "channels first"),
        ("top", frames(6) / 255, "float64 .* Frames are uint8"),
        (CAMERA, frames(6), "another key"),
        ("observation.images.grey", frames(6)[..., 0], "Frames are uint8"),
        ("task", ..., "missing"),
        ("task", " ", "not empty"),
        ("task", 3, "a text"),
        ("task", ["go"] * 5, "5 texts for 6 frames"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_value_is_refused_with_its_episode_and_key(key, value, message):
    with pytest.raises(rb.ParameterError, match=f"Episode 1, key '(observation.images.)?{key}': .*{message}"):
        rb.from_episodes([simple(), simple(**{key: value})], 30)


@pytest.mark.parametrize(("length", "fps", "message"), [(7, 30, "7 frames"), (6, 25, "25 fps"), (0, 30, "not an MP4")])
def test_a_video_that_does_not_fit_is_refused(tmp_path, length, fps, message):
    if length:
        record_video(tmp_path / "take.mp4", frames(length), fps)
    with pytest.raises(rb.ParameterError, match=f"Episode 0, key 'top': .*{message}"):
        rb.from_episodes([simple(top=tmp_path / "take.mp4")], 30)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((simple(), 30), "a list or a generator"),
        (([], 30), "no episode"),
        (([[1]], 30), "Episode 0 is a list"),
        (([{"success": True}], 30, "go"), "Episode 0 has no frames"),
        (([simple()], 0), "above 0"),
        (([simple()],), "fps.*For example"),
    ],
)
def test_a_wrong_call_is_refused(arguments, message):
    with pytest.raises(rb.ParameterError, match=message):
        rb.from_episodes(*arguments)
