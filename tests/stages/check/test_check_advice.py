"""For every code that a check can give: its fix works, and so does its advice when it is followed."""

import os
import re
import shutil

import av
import numpy as np
import pyarrow.parquet as pq
import pytest
from support.check_cases import CASES, EPISODES, PACKED, refilmed, rewrite, rows_of, sound_datasets, stats_with
from support.damaged_sets import (
    NUMBERS,
    VIDEO,
    episodes_with,
    episodes_without,
    feature_with,
    info_with,
    lines_with,
    text_in,
    write_pngs,
)
from support.helpers import CAMERA, CODECS, add_column, encoded, video_path

import robonb as rb
from robonb.demo.numbered import numbered_dataset, paint_number
from robonb.demo.recorder import record_video
from robonb.formats.check_codes import KINDS

pytestmark = pytest.mark.full
TABLE = "data/chunk-000/episode_000001.parquet"


def together(*changes):
    return lambda root: [change(root) for change in changes]


def corrupt_packet(root):
    clip = rb.open_dataset(root)[1].camera(CAMERA)
    with open(clip.path, "r+b") as file:
        file.seek(clip.index.offsets[clip.packets[5]])
        file.write(b"\xff" * clip.index.sizes[clip.packets[5]])


def with_images(last_size=(64, 96)):
    def pictures(numbers):
        return encoded([np.zeros((*(last_size if one == 1010 else (64, 96)), 3), "u1") for one in numbers], "PNG")

    feature = {"dtype": "image", "shape": [64, 96, 3], "names": ["height", "width", "channel"]}
    return lambda root: add_column(root, "observation.images.side", feature, pictures)


def truncated_video(root):
    path = video_path(root, 1)
    whole = path.rename(root.with_name("whole.mp4"))
    with av.open(str(whole)) as source, av.open(str(path), "w", options={"movflags": "faststart"}) as copy:
        stream = copy.add_stream_from_template(source.streams.video[0])
        for packet in (packet for packet in source.demux(video=0) if packet.size):
            packet.stream = stream
            copy.mux(packet)
    os.truncate(path, path.stat().st_size - 100)


def reordered_depth(root):
    for episode, numbers in enumerate(NUMBERS):
        codes = (np.full((64, 96), 1000 + at, np.uint16) for at in range(len(numbers)))
        record_video(video_path(root, episode), codes, pix_fmt="gray12le", **CODECS["hevc-closed-gop"])
    feature_with(CAMERA, shape=[64, 96, 1], info={"is_depth_map": True})(root)


def last_episode_unlisted(cut):
    """The last episode in a file of its own, as a recorder leaves it that was resumed and then died."""

    def change(root):
        rows, last = pq.read_table(root / PACKED), root / "data/chunk-000/file-001.parquet"
        pq.write_table(rows[:18], root / PACKED)
        pq.write_table(rows[18:], last)
        data = last.read_bytes()
        last.write_bytes(data[: -8 - int.from_bytes(data[-8:-4], "little") - cut])
        rows_of(EPISODES, [0, 1])(root)
        write_pngs(root, 2)

    return change


def very_long(root):
    shutil.rmtree(root)
    numbered_dataset(root, [70_000], cameras=[])


def leftover(root):
    (root / "tmpab12").mkdir()
    (root / "tmpab12/clip.mp4").write_text("half")


def in_last_shard(change):
    return lambda root: rewrite(max(root.glob("*tfrecord*")).name, change)(root)


def last_record(edit):
    """Changes the content of the last record, and gives it a right checksum."""

    def change(data):
        start = 0
        while (following := start + 16 + int.from_bytes(data[start : start + 8], "little")) < len(data):
            start = following
        return data[:start] + framed(edit(data[start + 12 : -4]))

    return in_last_shard(change)


def framed(record):
    import google_crc32c

    def checksum(data):
        crc = google_crc32c.value(data)
        return (((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32).to_bytes(4, "little")

    size = len(record).to_bytes(8, "little")
    return size + checksum(size) + record + checksum(record)


def with_features(edit):
    def change(record):
        from tensorflow_datasets.proto import tf_example_pb2

        example = tf_example_pb2.Example.FromString(record)
        edit(example.features.feature)
        return example.SerializeToString()

    return last_record(change)


def no_last_step(features):
    features["steps/is_last"].int64_list.value[-1] = 0


def no_instruction(features):
    texts = features["steps/language_instruction"].bytes_list.value
    texts[:] = [b""] * len(texts)


# test_check.py runs the fix of each of these variants.
IN_VARIANTS = {
    code: (version, change) for version in CASES for change, found in CASES[version].values() for code in found.split()
}
OTHERS = {
    "not-a-dataset": ("v2.1", lambda root: shutil.copytree(root.rename(root.with_name("moved")), root / "inner")),
    "unsupported-format": ("v3.0", info_with(storage_format="lance")),
    "unreadable-file": ("v2.1", text_in(TABLE, "oops")),
    "too-large": ("v2.1", lambda root: os.truncate(root / "meta/info.json", 2**27)),
    "bad-metadata": ("v2.1", info_with(fps=0)),
    "bad-template": ("v2.1", info_with(data_path="data/{colour}.parquet")),
    "path-escapes": ("v2.1", info_with(data_path="../{episode_index}.parquet")),
    "no-episodes": ("v2.1", text_in("meta/episodes.jsonl", "")),
    "episode-not-found": ("v3.0", rows_of(PACKED, list(range(18)))),
    "shuffled-rows": ("v2.1", rows_of(TABLE, np.arange(11)[::-1])),
    "unknown-task": ("v2.1", lines_with("tasks", list.pop)),
    "frame-size": ("v2.1", lambda root: record_video(video_path(root, 1), [paint_number(0)[:32]] * 11)),
    "window-unknown": (
        "v3.0",
        together(
            episodes_without("_timestamp"),
            episodes_with(**{f"{VIDEO}from_timestamp": [0, 7 / 30, None]}),
            rows_of(EPISODES, [0, 2]),
        ),
    ),
    "truncated-video": ("v2.1", truncated_video),
    "corrupt-video": ("v2.1", corrupt_packet),
    "corrupt-image": ("images", with_images(last_size=(8, 8))),
    "unmarked-images": ("v2.1", with_images()),
    "interrupted-recording": ("v3.0", last_episode_unlisted(cut=0)),
    "lost-episodes": ("v3.0", last_episode_unlisted(cut=20)),
    "other-precision": ("v2.1", feature_with("action", dtype="float64")),
    "coarse-timestamps": ("v2.1", very_long),
    "unsafe-seek": ("v2.1", refilmed(1, NUMBERS[1], **CODECS["hevc-closed-gop"])),
    "depth-seek": ("v2.1", reordered_depth),
    "camera-stats": ("v3.0", stats_with(lambda stats: stats.pop(CAMERA))),
    "leftover": ("v2.1", leftover),
    "discarded-episodes": ("v2.1", info_with(discarded_episode_indices=[1])),
    "truncated-shard": ("rlds", in_last_shard(lambda data: data[:-5])),
    "bad-checksum": ("rlds", in_last_shard(lambda data: data[:-1] + bytes([data[-1] ^ 1]))),
    "bad-record": ("rlds", last_record(lambda record: b"\xff" * 9)),
    "step-flags": ("rlds", with_features(no_last_step)),
    "no-task": ("rlds", with_features(no_instruction)),
}
SHOWN_BY = IN_VARIANTS | OTHERS


def restored(only=None):
    """Takes the files that a finding names from the sound dataset; with `only`, the whole of that folder."""

    def follow(root, finding, sound):
        for name in finding.files if only is None else [only]:
            if (sound / name).is_dir():
                shutil.rmtree(root / name)
            (shutil.copytree if (sound / name).is_dir() else shutil.copy)(sound / name, root / name)
        return root

    return follow


def sort_rows(root, finding, sound):
    for name in finding.files:
        pq.write_table(pq.read_table(root / name).sort_by("frame_index"), root / name)
    return root


def add_texts(root, finding, sound):
    number = int(re.search(r"task (\d+)", finding.detail)[1])
    if (root / "meta/tasks.jsonl").exists():
        lines_with("tasks", lambda lines: lines.append({"task_index": number, "task": "added"}))(root)
    else:
        tasks = pq.read_table(root / "meta/tasks.parquet").to_pandas()
        for missing in range(len(tasks), number + 1):
            tasks.loc[f"added {missing}"] = missing
        tasks.to_parquet(root / "meta/tasks.parquet")
    return root


def correct_rate(root, finding, sound):
    info_with(fps=float(re.search(r"run at (\S+)", finding.detail)[1]))(root)
    return root


def shorter_episodes(root, finding, sound):
    episode = rb.open_dataset(root)[0]
    return rb.concat([episode[start : start + 30_000] for start in range(0, len(episode), 30_000)])


def without_nan(root, finding, sound):
    return rb.open_dataset(root).drop_frames(lambda episode: ~np.isfinite(episode[finding.keys[0]]).all(axis=1))


FOLLOWING = {  # by the first words of the advice
    "Give the folder": lambda root, finding, sound: root / finding.detail.rpartition(": ")[2],
    "Export it as": restored("."),
    "Record": restored("."),
    "Copy or download the file again": restored(),
    "Run `git lfs pull`": restored(),
    "Correct the metadata by hand": restored("meta"),
    "Sort them by frame_index": sort_rows,
    "Add the text": add_texts,
    "Correct fps": correct_rate,
    "Cut them into shorter episodes": shorter_episodes,
    "Or remove rows with drop_frames": without_nan,
    "rb.clean removes them": lambda root, finding, sound: rb.clean(root, root.with_name("cleaned")).output_path,
    "Give them one with relabel": lambda root, finding, sound: rb.open_dataset(root).relabel("pick"),
}


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    datasets = sound_datasets(folder := tmp_path_factory.mktemp("sound"))
    with_images()(source := shutil.copytree(datasets["v2.1"], folder / "unmarked"))
    return datasets | {"images": rb.write_dataset(source, folder / "images", "v3.0").path}


def test_every_code_has_a_case():
    assert KINDS.keys() - SHOWN_BY.keys() == {"unexpected-error"}  # a bug has no case; the fuzz test looks for them


def cases():
    for code, (version, _) in SHOWN_BY.items():
        if code in OTHERS or KINDS[code].advice:
            yield pytest.param(code, marks=[pytest.mark.extras] * (version == "rlds"))


@pytest.mark.parametrize("code", list(cases()))
def test_the_fix_and_the_advice_each_remove_their_finding(sound, tmp_path, code):
    version, damage = SHOWN_BY[code]
    if version not in sound:
        sound[version] = rb.write_dataset(sound["v2.1"], sound["v2.1"].with_name("robot"), version).path
    damage(root := shutil.copytree(sound[version], tmp_path / "in"))
    (finding,) = (one for one in rb.check(root, deep=True).findings if one.code == code)
    outcomes = [eval(finding.fix, {"rb": rb})] if finding.fix else []
    if advice := KINDS[code].advice:
        assert advice in finding.advice
        (follow,) = (follow for start, follow in FOLLOWING.items() if advice.startswith(start))
        outcomes.append(follow(root, finding, sound[version]))
    assert outcomes
    for outcome in outcomes:
        result = rb.check(outcome, deep=True)
        assert code not in {one.code for one in result.findings} and result.ok, result


@pytest.mark.extras
def test_the_way_from_rlds_without_a_rate_to_lerobot_works(tmp_path, monkeypatch):
    from support.rlds_data import numbered_rlds

    monkeypatch.chdir(tmp_path)
    root = numbered_rlds(tmp_path / "in")
    verdict = rb.check(root).verdicts["lerobot v2.1"]
    assert verdict.fix is None
    by_advice = eval(verdict.advice[verdict.advice.index("rb.") :], {"rb": rb, "RATE": 5})
    dataset = rb.open_dataset(root, fps=5)
    by_fix = eval(rb.check(dataset).verdicts["lerobot v2.1"].fix, {"rb": rb, "ds": dataset})
    assert all(rb.check(written).verdicts["lerobot v2.1"].ok for written in (by_advice, by_fix))
