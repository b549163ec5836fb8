import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from support.cameras import with_image_camera
from support.helpers import REAL_DATA, VERSIONS, dataset_in, decode_all, table_path, video_path
from support.rlds_data import numbered_rlds
from support.segment_files import with_segments

import robonb as rb
from robonb.demo.numbered import numbered_dataset, read_numbers
from robonb.stages.latents.segments import Segment, find_segments


def shown(video):
    pictures = torch.nn.functional.interpolate(video[0].permute(1, 0, 2, 3), (64, 96))
    return read_numbers(((pictures.permute(0, 2, 3, 1) + 1) * 127.5).round().byte().numpy())


def reference_pixels(pictures, size):
    floats = torch.from_numpy(pictures).permute(0, 3, 1, 2) / 255
    return (torch.nn.functional.interpolate(floats, size, mode="bilinear", align_corners=False) * 2 - 1).permute(
        1, 0, 2, 3
    )


@pytest.mark.parametrize("kind", [*VERSIONS, "rlds", "images"])
def test_items_and_batches_on_every_format(tmp_path, kind):
    if kind == "rlds":
        dataset = rb.open_dataset(numbered_rlds(tmp_path, [10, 30, 4]), fps=30)
    else:
        dataset = rb.open_dataset(
            with_image_camera(tmp_path / "in", 30)
            if kind == "images"
            else dataset_in(kind, tmp_path / "in", lengths=[10, 30, 4])
        )
    segments = rb.SegmentDataset(dataset, dataset.cameras[0], target_fps=15, height=64, width=128)
    (meta, video), episode = segments[0], int(kind != "images")
    assert meta == {
        **{"episode_index": episode, "start_frame": 0, "end_frame": 30, "action_text": dataset[episode].task},
        **{"sampled_ids": list(range(0, 25, 2)), "valid_frame_count": 13, "latent_frame_count": 4},
        "relative_timestamps": pytest.approx(np.arange(0, 25, 2) / 30),
    }
    assert video.shape == (1, 3, 13, 64, 128) and shown(video) == [
        1000 * episode + frame for frame in meta["sampled_ids"]
    ]
    if kind != "images":
        metas, batch = rb.collate_segments(list(segments))
        assert [meta["valid_frame_count"] for meta in metas] == [13, 5] and segments.too_short == [(2, 0, 4)]
        assert torch.equal(batch[1, :, :5], segments[1][1][0]) and not batch[1, :, 5:].any()


@pytest.mark.parametrize("size", [(256, 256), (32, 64), (128, 160)])
@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.full)])
def test_pixels_are_the_references(tmp_path, size, real):
    root = REAL_DATA / "v21_g1_av1_subset" if real else numbered_dataset(tmp_path / "in", [40])
    camera = rb.open_dataset(root).cameras[0]
    meta, video = rb.SegmentDataset(
        root, camera, 10, *size, segments=[{"episode_index": 0, "start_frame": 3, "end_frame": 40}]
    )[0]
    pictures = decode_all(video_path(root, 0, camera))[0][meta["sampled_ids"]]
    assert (video[0] - reference_pixels(pictures, size)).abs().max() / 2 <= 2 / 255


def test_ids_are_even_unless_the_references_are_asked_for(tmp_path):
    root, random = numbered_dataset(tmp_path / "in", [120], fps=50), np.random.default_rng(0)
    ranges = {tuple(sorted(random.choice(121, 2, replace=False).tolist())) for _ in range(150)}
    typed = [{"episode_index": 0, "start_frame": start, "end_frame": end} for start, end in ranges]
    for target, stride in [(15, 3), (20, 2), (100 / 7, 4), (10, 5), (200, 1)]:
        for append in (False, True):
            found = rb.SegmentDataset(root, "top", target, segments=typed, append_last_frame=append)
            assert len(found) + len(found.too_short) == len(ranges)
            for one in found.segments:
                ids = sorted({*range(*one.key[1:], stride), *[one.key[2] - 1] * append})
                assert one.ids == ids[: len(one.ids)] and len(one.ids) % 4 == 1 and 0 <= len(ids) - len(one.ids) < 4
            assert [len(one.ids) for one in found.segments] == sorted(
                (len(one.ids) for one in found.segments), reverse=True
            )


@pytest.mark.parametrize("version", VERSIONS)
def test_edits_and_merges_keep_segments_on_their_frames(tmp_path, version):
    first = with_segments(
        numbered_dataset(tmp_path / "a", [40]), {0: [(0, 10, "reach"), (10, 30, "lift"), (30, 33, "gone")]}
    )
    merged = rb.concat([rb.open_dataset(numbered_dataset(tmp_path / "b", [9], first=5000)), rb.open_dataset(first)])
    view = merged.drop_frames(lambda episode: np.isin(episode["action"][:, 0], [0, 1, 12, 30, 31, 32]))
    for dataset in (view, rb.open_dataset(rb.write_dataset(view, tmp_path / "out", version))):
        found = {meta["action_text"]: shown(video) for meta, video in rb.SegmentDataset(dataset, "top", 30, 64, 96)}
        assert found == {"lift": [10, 11, *range(13, 28)], "pick": list(range(5000, 5009)), "reach": [2, 3, 4, 5, 6]}


CLEAN = 'episode_index,start_frame,end_frame,action_text\n0,0,9,"lift, then turn"\n1,2,20,\n'
LINES = [
    {"episode_index": 0, "start_frame": 0, "end_frame": 9, "action_text": "lift, then turn"},
    {"episode_index": 1, "start_frame": 2, "end_frame": 20},
]
SAVED = {
    "clean": CLEAN,
    "excel": "\ufeff" + CLEAN.replace("\n", "\r\n") + ",,,\r\n",
    "old mac": CLEAN.replace("\n", "\r"),
    "semicolons": "Episode Index;Start Frame;End Frame;Action Text;\n\n0;0;9,0;lift, then turn;\n1;2;20;;\n",
    "separator hint": "sep=,\r\n" + CLEAN,
    "tabs": "action_text\tEND_FRAME\tstart_frame\tepisode_index\nlift, then turn \t9.0\t0\t0\n\t20\t2\t1",
    "spaces": ' episode_index , start_frame, end_frame, action_text\n 0, 0, 9, "lift, then turn"\n1, 2, 20\n',
    "jsonl": "\ufeff" + "\r\n\r\n".join(map(json.dumps, LINES)),
    "json": json.dumps(LINES, indent=2),
    "episodes": "\n".join(json.dumps({"episode_index": one["episode_index"], "action_config": [one]}) for one in LINES),
}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return rb.open_dataset(numbered_dataset(tmp_path_factory.mktemp("segments") / "in"))


@pytest.mark.parametrize("name", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, dataset, name):
    (tmp_path / "segments.txt").write_bytes(SAVED[name].encode())
    assert find_segments(dataset, tmp_path / "segments.txt") == [
        [Segment(0, 9, "lift, then turn")],
        [Segment(2, 20, "place")],
        [],
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace('"', ""), "line 2 has more cells"),
        ("Monday\n" + CLEAN, r"header \(Monday\); the first row must name the columns"),
        (CLEAN.replace('turn"', "turn"), "Cannot read"),
        (CLEAN.replace("2,20", "2,21"), "episode 1, frames 2 to 21: the episode has 20 frames"),
        (CLEAN.replace("2,20", "2,2"), "episode 1, frames 2 to 2: it is empty"),
        (CLEAN.replace("2,20", "2.5,20"), "line 3: start_frame must be a whole number"),
        (CLEAN.replace("1,2", "7,2"), "episode 7, but there is no such"),
        (CLEAN + "0,0,9,other\n", "two texts"),
        (CLEAN.replace("end_frame", "stop"), "has no end_frame"),
        (CLEAN.replace("action_text", "caption"), "no action_text, but it has caption"),
        (CLEAN.splitlines()[0], "empty"),
        ('{"episode_index": 0}\n{oops', "line 2"),
        ("[" * 100_000, "Cannot read"),
    ],
    ids=range(13),
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, dataset, text, message):
    (tmp_path / "segments.csv").write_text(text)
    with pytest.raises(rb.ParameterError, match=message):
        find_segments(dataset, tmp_path / "segments.csv")


def test_the_references_checks(tmp_path):
    root = numbered_dataset(tmp_path / "in")
    with pytest.raises(rb.ParameterError, match="multiples of 32"):
        rb.SegmentDataset(root, "top", height=240)
    table = pq.read_table(path := table_path(root, 1))
    pq.write_table(table.slice(1), path)
    with pytest.raises(rb.DamagedError, match=r"episode 1.*19 rows"):
        rb.SegmentDataset(root, "top")
    for name in ("frame_index", "timestamp"):
        pq.write_table(table.set_column(table.column_names.index(name), name, table[name].take([0, *range(19)])), path)
        with pytest.raises(rb.DamagedError, match=r"episode 1.*timestamps do not increase"):
            rb.SegmentDataset(root, "top")
