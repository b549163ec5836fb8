"""What survives `write_dataset`, and what it recomputes."""

import json
import pickle
import subprocess
import sys
from concurrent.futures import Executor

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from loky import get_reusable_executor
from support.helpers import (
    CAMERA,
    CODECS,
    SPLICED,
    VERSIONS,
    add_column,
    assert_holds,
    contents,
    dataset_in,
    decode_all,
    editing,
    encoded,
    numbers_of,
    packets,
    read_lines,
    read_meta,
    stored_episodes,
    stored_rows,
    table_path,
    video_path,
    with_dropouts,
    without,
)

import robonb as rb
from robonb.core.errors import DamagedError
from robonb.data.statistics import columns as stats_module
from robonb.demo.numbered import numbered_dataset, paint_number, read_numbers
from robonb.demo.recorder import record_video
from robonb.media import decode as decode_module


@pytest.mark.parametrize("codec", CODECS)
def test_a_round_trip_through_both_versions_keeps_rows_and_pixels(tmp_path, codec):
    source = numbered_dataset(tmp_path / "in", [7, 11, 13, 25], **CODECS[codec])
    packed = rb.write_dataset(rb.open_dataset(source), tmp_path / "packed", "v3.0")
    back = rb.write_dataset(rb.open_dataset(packed), tmp_path / "back", "v2.1")
    for result in (packed, back):
        assert_holds(result, numbers_of([7, 11, 13, 25]), ["pick", "place"] * 2)
    is_safe = codec in SPLICED or codec == "mpeg4"  # the others are re-encoded, once, so that lerobot can seek them
    assert any(packed.reencoded_frames) != is_safe and not any(back.reencoded_frames)
    assert is_safe or "would misread after a seek" in str(packed)
    assert stored_rows(back).to_pydict() == stored_rows(source).to_pydict()
    for at in range(4):
        before, after = (decode_all(video_path(root, at))[0].astype(int) for root in (source, back.path))
        assert np.abs(before - after).mean() <= (0 if is_safe else 2)


def test_random_views_hold_the_right_frames(tmp_path):
    random = np.random.default_rng(0)
    sources = [
        rb.open_dataset(dataset_in(version, tmp_path / codec, first=10_000 * at, **CODECS[codec]))
        for at, (version, codec) in enumerate([("v2.1", "h264"), ("v3.0", "h264-baseline"), ("v3.0", "av1-gop-2")])
    ]
    for trial in range(12):
        view = rb.concat(sources).select(random.integers(0, 9, 5))
        for _ in range(trial % 3):
            view = view.drop_frames(lambda episode: random.random(len(episode)) < random.choice([0, 0.1, 0.6]))
        numbers = [episode["action"][:, 0].astype(int).tolist() for episode in view]
        assert [read_numbers(episode.frames("top")) for episode in view] == numbers
        result = rb.write_dataset(view, tmp_path / str(trial), VERSIONS[trial % 2])
        assert_holds(result, numbers, [episode.task for episode in view])


def test_files_roll_over_per_camera_and_a_merge_can_be_merged(tmp_path):
    caps = {"video_files_size_in_mb": 0.03, "data_files_size_in_mb": 0.007, "chunks_size": 2}
    parts = []
    for at in range(3):
        root = numbered_dataset(tmp_path / str(at), [20, 20], first=2000 * at, cameras=[CAMERA, "big"])
        for episode in range(2):
            numbers = range(2000 * at + 1000 * episode, 2000 * at + 1000 * episode + 20)
            record_video(video_path(root, episode, "big"), map(paint_number, numbers), options={"qp": "1"})
        with editing(root / "meta/info.json") as info:
            info |= caps
        parts.append(rb.open_dataset(root))
    first = rb.write_dataset(rb.concat(parts[:2]), tmp_path / "first", "v3.0")
    second = rb.write_dataset(rb.concat([rb.open_dataset(first), parts[2]]), tmp_path / "second")
    assert_holds(second, numbers_of([20] * 6))
    files = {
        folder: len(list(second.path.glob(f"{folder}/*/*"))) for folder in ("data", "videos/big", f"videos/{CAMERA}")
    }
    assert files["videos/big"] > files[f"videos/{CAMERA}"] and files["data"] > 1
    for one in stored_episodes(second):
        path = second.path / f"data/chunk-{one['data/chunk_index']:03d}/file-{one['data/file_index']:03d}.parquet"
        assert one["episode_index"] in pq.read_table(path)["episode_index"].to_pylist()


def test_packed_videos_stay_short_enough_for_float32_times(tmp_path):
    source = numbered_dataset(tmp_path / "in", [40] * 4, fps=0.1)
    result = rb.write_dataset(rb.open_dataset(source), tmp_path / "out", "v3.0")
    assert [one[f"videos/{CAMERA}/to_timestamp"] for one in stored_episodes(result)] == [400, 800, 400, 800]


def test_limited_and_full_range_clips_never_share_a_file(tmp_path):
    names = ["h264", "h264-full-range", "av1-gop-2"]
    parts = [
        rb.open_dataset(numbered_dataset(tmp_path / name, [size], **CODECS[name]))
        for name, size in zip(names, [9, 20, 8], strict=True)
    ]
    result = rb.write_dataset(rb.concat(parts), tmp_path / "out", "v3.0")
    for episode in rb.open_dataset(result):
        assert np.abs(episode.frames("top", [3]).astype(int) - paint_number(3)).mean() < 4


def test_only_cut_clips_and_a_few_keyframes_are_decoded(tmp_path, monkeypatch):
    root, _ = with_dropouts(tmp_path / "in", [150, 30], [(0, 0), (3, 9)])
    decoded, original = [], decode_module._decode_packets

    def counting(decoder, index, wanted, *rest):
        decoded.extend([index.path] * len(wanted))
        return original(decoder, index, wanted, *rest)

    monkeypatch.setattr(decode_module, "_decode_packets", counting)
    first = rb.clean(root)
    assert decoded.count(video_path(root, 0)) == 8
    decoded.clear()
    rb.write_dataset(rb.open_dataset(first), tmp_path / "again", "v3.0")
    assert decoded == []


@pytest.mark.parametrize("version", VERSIONS)
def test_statistics_match_numpy(tmp_path, version, monkeypatch):
    monkeypatch.setattr(stats_module, "_BLOCK_BYTES", 4000)
    random, lengths = np.random.default_rng(0), [900, 100, 7]
    signals = [
        (1e4 + 40 * at + random.normal(0, 0.01, (size, 5))).astype(np.float32) for at, size in enumerate(lengths)
    ]
    signals[1][3, 2], signals[1][4, 2] = np.nan, np.inf
    root = numbered_dataset(tmp_path / "in", lengths, cameras=[], columns=[{"force": rows} for rows in signals])
    result = rb.write_dataset(rb.open_dataset(root).drop_frames(without([0])), tmp_path / "out", version)
    kept = [np.where(np.isfinite(rows[1:]), rows[1:].astype(float), np.nan) for rows in signals]
    stats, values = read_meta(result, "stats")["force"], np.concatenate(kept)
    for name in ("min", "max", "mean", "std"):
        assert np.allclose(stats[name], getattr(np, f"nan{name}")(values, axis=0), rtol=1e-12)
    assert np.allclose([stats["q01"], stats["q99"]], np.nanquantile(values, [0.01, 0.99], axis=0), rtol=1e-12)
    if version == "v2.1":
        assert all(
            set(one) == {"min", "max", "mean", "std", "q01", "q99"} for one in read_meta(result, "stats").values()
        )
        spread = read_lines(result.path / "meta/episodes_stats.jsonl")[0]["stats"]["force"]["std"]
    else:
        spread = stored_episodes(result)[0]["stats/force/std"]
    assert np.allclose(spread, kept[0].std(axis=0), rtol=1e-9) and "NaN or infinity in force" in result.notes[0]


def test_camera_statistics_are_kept_unless_bad_or_cut(tmp_path):
    root = numbered_dataset(tmp_path / "in")
    good = {name: [[[value]]] * 3 for name, value in {"min": 0.0, "max": 1.0, "mean": 0.25, "std": 0.2}.items()}
    with editing(root / "meta/episodes_stats.jsonl") as lines:
        for line, std in zip(lines, [0.2, 0.0, 0.2], strict=True):
            line["stats"][CAMERA] = good | {"count": [100], "std": [[[std]]] * 3}
    view = rb.open_dataset(root).drop_frames(lambda episode: episode["action"][:, 0] == 2003)
    written = read_lines(rb.write_dataset(view, tmp_path / "out").path / "meta/episodes_stats.jsonl")
    assert written[0]["stats"][CAMERA] == good | {"count": [100]}
    for line, episode in list(zip(written, view, strict=True))[1:]:
        assert np.allclose(
            np.ravel(line["stats"][CAMERA]["std"]), episode.frames("top").std((0, 1, 2)) / 255, atol=0.04
        )


@pytest.mark.parametrize("version", VERSIONS)
def test_images_depth_matrices_and_text_survive_a_cut_and_a_merge(tmp_path, version):
    root = numbered_dataset(tmp_path / "in", [6, 5], cameras=["depth"])
    codes = np.random.default_rng(0).integers(0, 4096, (6, 64, 96)).astype(np.uint16)
    for at, length in enumerate([6, 5]):
        lossless = {"x265-params": "lossless=1:log-level=none"}
        record_video(video_path(root, at, "depth"), codes[:length], 30, "libx265", lossless, "gray12le")
    with editing(root / "meta/info.json") as info:
        info["features"]["depth"] |= {"shape": [64, 96, 1], "info": {"is_depth_map": True, "depth_unit": "mm"}}
    add_column(
        root,
        "photo",
        {"dtype": "image", "shape": [64, 96, 3]},
        lambda ns: encoded([paint_number(n) for n in ns], "png"),
    )
    tiff = {"dtype": "image", "shape": [8, 8, 1], "info": {"is_depth_map": True}}
    add_column(root, "range", tiff, lambda ns: encoded([np.full((8, 8), n + 300, np.uint16) for n in ns], "tiff"))
    add_column(root, "grid", {"dtype": "float64", "shape": [2, 3]}, lambda ns: [[[n * 1.0] * 3] * 2 for n in ns])
    add_column(root, "comment", {"dtype": "string", "shape": [1]}, lambda ns: [f"#{n}" for n in ns])
    view = rb.concat([rb.open_dataset(root).drop_frames(without([0, 3])), rb.open_dataset(root)])
    result = rb.write_dataset(view, tmp_path / "out", version)
    for before, after in zip(view, rb.open_dataset(result), strict=True):
        numbers = after["action"][:, 0].astype(int).tolist()
        assert np.array_equal(after.frames("depth"), before.frames("depth")) and after.frames("depth").max() > 9000
        assert read_numbers(after.frames("photo")) == numbers == (after.frames("range")[:, 0, 0, 0] - 300).tolist()
        assert after["grid"].shape[1:] == (2, 3) and after["comment"].tolist() == [f"#{n}" for n in numbers]
    schema = stored_rows(result).schema
    described = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
    assert [described[name]["_type"] for name in ("photo", "grid", "action")] == ["Image", "Array2D", "Sequence"]
    assert (schema.field("action").type.list_size, schema.field("timestamp").type) == (2, pa.float32())
    assert np.shape(read_meta(result, "stats")["grid"]["mean"]) == ((2, 3) if version == "v2.1" else (3,))


@pytest.mark.parametrize("version", VERSIONS)
def test_annotations_point_at_the_same_frames(tmp_path, version):
    root = numbered_dataset(tmp_path / "in", [20, 10], cameras=[], fps=10, info={"lab": {"room": 4}})
    add_column(root, "next.done", {"dtype": "bool", "shape": [1]}, lambda ns: [n == ns[-1] for n in ns])
    with editing(root / "meta/episodes.jsonl") as lines:
        lines[0] |= {
            "operator": "left seat",
            "action_config": [
                {"start_frame": a, "end_frame": b, "action_text": str(a)} for a, b in [(0, 6), (6, 8), (8, 20)]
            ],
            "sub_tasks": [{"start": 10, "end": 15, "text": "lift"}],
            "dense_subtask_names": ["a", "gone", "b"],
            "dense_subtask_start_frames": [0, 5, 9],
            "dense_subtask_end_frames": [4, 8, 20],
            "dense_subtask_start_times": [0, 0.5, 0.9],
            "dense_subtask_end_times": [0.4, 0.8, 2.0],
        }
    stored = rb.write_dataset(rb.open_dataset(root), tmp_path / "stored", version)
    result = rb.write_dataset(rb.open_dataset(stored).drop_frames(without([5, 6, 7, 8, 19])), tmp_path / "out")
    first = stored_episodes(result)[0]
    assert [tuple(one.values()) for one in first["action_config"]] == [(0, 5, "0"), (5, 15, "8")]
    assert first["sub_tasks"] == [{"start": 6, "end": 11, "text": "lift"}] and first["operator"] == "left seat"
    sarm = [
        first[f"dense_subtask_{name}"] for name in ("names", "start_frames", "end_frames", "start_times", "end_times")
    ]
    assert sarm == [["a", "b"], [0, 5], [4, 14], [0, 0.5], [0.4, 1.4]]
    assert np.flatnonzero(rb.open_dataset(result)[0]["next.done"]).tolist() == [14]
    assert read_meta(result)["lab"] == {"room": 4} and len(result.notes) == 2


def test_a_deep_image_that_is_not_declared_as_depth(tmp_path):
    root = numbered_dataset(tmp_path / "in", [4, 4], cameras=[], columns=[{"next.done": np.arange(4) // 3}] * 2)
    add_column(
        root,
        "range",
        {"dtype": "image", "shape": [8, 8, 3]},
        lambda ns: encoded([np.full((8, 8), 700, np.uint16) for _ in ns], "png"),
    )
    with editing(root / "meta/episodes_stats.jsonl") as lines:
        lines[1]["stats"]["range"] = dict.fromkeys(["min", "max", "mean"], [[[1.0]]] * 3) | {
            "std": [[[0.0]]] * 3,
            "count": [4],
        }
    view = rb.open_dataset(root).drop_frames(lambda episode: episode["index"] == 3)
    result = rb.write_dataset(view, tmp_path / "out", "v3.0")
    assert read_meta(result, "stats")["range"]["mean"] == [[[700]]]
    assert stored_rows(result)["next.done"].to_pylist() == [0, 0, 1, 0, 0, 0, 1]


def test_audio_is_kept_in_copied_files_and_named_where_it_is_lost(tmp_path):
    root = numbered_dataset(tmp_path / "in", [9, 9])
    for at in range(2):
        with av.open(str(video_path(root, at))) as silent, av.open(str(tmp_path / "loud.mp4"), "w") as loud:
            picture, sound = loud.add_stream_from_template(silent.streams.video[0]), loud.add_stream("aac", 8000)
            for packet in (packet for packet in silent.demux(video=0) if packet.size):
                packet.stream = picture
                loud.mux(packet)
            samples = av.AudioFrame.from_ndarray(np.zeros((2, 2400), np.float32), "fltp", "stereo")
            samples.sample_rate = 8000
            loud.mux([*sound.encode(samples), *sound.encode()])
        (tmp_path / "loud.mp4").replace(video_path(root, at))
    before = contents(root)
    view = rb.open_dataset(root).drop_frames(lambda episode: episode["index"] == 12)
    result = rb.write_dataset(view, in_place=True)
    assert_holds(root, [range(9), [1000, 1001, 1002, *range(1004, 1009)]])
    assert result.notes[0] == "Audio is left out of videos that are cut, encoded or packed (in episode 1)"
    for folder, at in [(root, 0), (result.removed_path, 1)]:
        name = str(video_path(folder, at).relative_to(folder))
        assert contents(folder)[name] == before[name]


def test_subtasks_are_joined_by_text(tmp_path):
    parts = []
    for name, texts in [("a", ["reach", "lift"]), ("b", ["lift", "drop"])]:
        root = numbered_dataset(tmp_path / name, [2], cameras=[], columns=[{"subtask_index": np.arange(2)}])
        pq.write_table(pa.table({"subtask_index": [0, 1], "__index_level_0__": texts}), root / "meta/subtasks.parquet")
        parts.append(rb.open_dataset(root))
    result = rb.write_dataset(rb.concat(parts), tmp_path / "out", "v3.0")
    texts = pq.read_table(result.path / "meta/subtasks.parquet").to_pandas().index
    assert [texts[at] for at in stored_rows(result)["subtask_index"].to_pylist()] == ["reach", "lift", "lift", "drop"]


def test_validation_episodes_stay_validation_episodes(tmp_path):
    dataset = rb.open_dataset(
        numbered_dataset(tmp_path / "in", cameras=[], info={"splits": {"train": "0:2", "val": "2:3"}})
    )
    assert read_meta(rb.write_dataset(dataset[1:], tmp_path / "cut"))["splits"] == {"train": "0:1", "val": "1:2"}
    merged = rb.write_dataset(rb.concat([dataset, dataset]), tmp_path / "merged", "v3.0")
    assert rb.open_dataset(merged).episodes["split"].tolist() == ["train", "train", "val"] * 2


def test_other_files_are_carried_or_named(tmp_path):
    root = numbered_dataset(tmp_path / "in")
    kept = {"README.md": "episode_index", ".gitattributes": "", "meta/calibration/cam0.json": "{}"}
    stale = {
        "meta/relative_stats.json": "{}",
        "latents/chunk-000/a.pth": "",
        "meta/ratings.csv": "episode_index,stars",
        "audio/episode_000001.wav": "",
        "meta/labels.csv": "episode,success",
        "meta/success.json": '{"0": true}',
        **{f"labels/traj{at}.h5": "" for at in range(3)},
        "meta/temporal_proportions_dense.json": "{}",
    }
    junk = {
        ".cache/x": "",
        "images/top/frame.png": "",
        "tmpab12/x.mp4": "",
        "data/chunk-000/episode_000009.parquet": "",
    }
    for name, text in (kept | stale | junk).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    (tmp_path / "secret").write_text("key")
    (root / "notes").symlink_to(tmp_path / "secret")
    others = {*kept, *stale, *junk, "notes"}
    assert set(contents(rb.write_dataset(rb.open_dataset(root), tmp_path / "same").path)) & others == {*kept, *stale}
    result = rb.write_dataset(rb.open_dataset(root).drop_frames(without([0])), tmp_path / "cut")
    assert set(contents(result.path)) & others == set(kept)
    named = " ".join(note.place for note in result.remarks)
    assert all(f"in/{name.split('/')[0]}" in named for name in others - set(kept))


def test_tasks_run_in_other_processes_and_are_small(tmp_path):
    root, kept = with_dropouts(tmp_path / "in")
    executor, sizes = get_reusable_executor(2), []

    class Measuring(Executor):
        def submit(self, *job):
            sizes.append(len(pickle.dumps(job)))
            return executor.submit(*job)

    result = rb.clean(root, tmp_path / "processes", format="v3.0", executor=Measuring())
    assert contents(result.output_path) == contents(rb.clean(root, format="v3.0").output_path)
    assert_holds(result, kept)
    assert 0 < max(sizes) < 4000
    error = pickle.loads(pickle.dumps(DamagedError("empty-file", table_path(root, 0), "empty", episode=3)))
    assert (error.code, error.episode) == ("empty-file", 3)


def test_a_script_needs_no_main_guard_and_loads_no_heavy_library(tmp_path):
    root, kept = with_dropouts(tmp_path / "in")
    (tmp_path / "script.py").write_text(
        "import sys, robonb as rb\n"
        "assert 'numpy' not in sys.modules\n"
        "rb.clean(sys.argv[1], num_workers=3)\n"
        "assert not {'torch', 'tensorflow', 'matplotlib'} & set(sys.modules)\n"
    )
    subprocess.run([sys.executable, tmp_path / "script.py", root], check=True)
    assert_holds(tmp_path / "in_cleaned", kept)
    assert packets(video_path(root, 1)) == packets(video_path(tmp_path / "in_cleaned", 1))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda ds: ds.select([3]), "no episode 3"),
        (lambda ds: ds.select([True, False]), "does not fit 3 episodes"),
        (lambda ds: ds.select(ds.episodes.query("length > 12").reset_index(drop=True)), "keep its index"),
        (lambda ds: ds.drop_frames(lambda episode: [0, 1]), "one boolean per frame"),
        (lambda ds: ds[0]["actions"], "Did you mean 'action'"),
        (lambda ds: ds[0].frames("wrist"), "Unknown camera"),
        (lambda ds: ds[0].frames("top", [12]), "no frame 12"),
        (lambda ds: rb.write_dataset(ds, in_place="false"), "Give an output_path"),
        (lambda ds: rb.write_dataset(ds, in_place="perhaps"), "in_place: Input should be a valid boolean"),
    ],
)
def test_misuse_is_explained(tmp_path, edit, message):
    with pytest.raises(rb.ParameterError, match=message):
        edit(rb.open_dataset(numbered_dataset(tmp_path / "in")))
