"""What is written by default can be sought, holds no removed picture, and keeps its colours."""

import itertools
import struct
import subprocess
from dataclasses import replace
from fractions import Fraction

import av
import numpy as np
import pytest
from support.helpers import CODECS, REPO, SPLICED, assert_holds, decode_all, numbers_of, packets, without, x265
from support.oracles import assert_lerobot_sees, lerobot_reads, run_oracle

import robonb as rb
from robonb.core.errors import OutputError
from robonb.demo.numbered import numbered_dataset, read_numbers, write_numbered_video
from robonb.demo.recorder import record_video
from robonb.media import join as join_module
from robonb.media.decode import read_frames
from robonb.media.encode import convert_frames, planes_of
from robonb.media.index import VideoFormat, index_video
from robonb.media.join import join
from robonb.media.mp4 import describe_track
from robonb.media.scale import Scaler
from robonb.media.splice import splice, stands_alone

FPS = Fraction(30)
UNSAFE = ["h264-open-gop", "h264-intra-refresh", "hevc-open-gop", "hevc-closed-gop", "mpeg4-b-frames"]
LONG_AV1 = {"encoder": "libsvtav1", "options": {"g": "64", "preset": "12"}}


def clip(path, numbers, settings):
    write_numbered_video(path, numbers, **settings)
    return index_video(path)


def whole(*indexes):
    return [(index, range(len(index))) for index in indexes]


@pytest.mark.parametrize("codec", CODECS)
def test_only_clips_that_seek_safely_are_copied_and_the_rest_come_out_safe(tmp_path, codec):
    source = clip(tmp_path / "in.mp4", range(30), CODECS[codec])
    assert source.seeks_safely == stands_alone(source, range(30)) == (codec not in UNSAFE)
    splice(source, np.arange(30), tmp_path / "out.mp4", FPS)
    assert stands_alone(index_video(tmp_path / "out.mp4"), range(30))
    assert read_numbers(decode_all(tmp_path / "out.mp4")[0]) == list(range(30))


def test_depth_with_b_frames_becomes_safe_without_loss(tmp_path):
    codes = (np.random.default_rng(0).integers(0, 4000, (64, 96)) + np.arange(12)[:, None, None]).astype(np.uint16)
    record_video(tmp_path / "in.mp4", codes, pix_fmt="gray12le", **x265("lossless=1:b-adapt=0"))
    source = index_video(tmp_path / "in.mp4")
    splice(source, np.arange(12), tmp_path / "out.mp4", FPS, lossless=True)
    written = index_video(tmp_path / "out.mp4")
    assert written.seeks_safely and not source.seeks_safely
    assert np.array_equal(read_frames(written, range(12), raw=True)[..., 0], codes)


@pytest.mark.parametrize("lengths", [(30, 30), (2, 30), (30, 1)])
def test_mpeg4_with_b_frames_is_packed_beside_a_cut_clip_without_losing_a_frame(tmp_path, lengths):
    dataset = rb.open_dataset(numbered_dataset(tmp_path / "in", lengths, **CODECS["mpeg4-b-frames"]))
    cut = dataset.drop_frames(lambda episode: without([5])(episode) & (episode.episode_index == 1))
    expected = [[number for number in episode if number != 1005] for episode in numbers_of(lengths)]
    assert_holds(rb.write_dataset(cut, tmp_path / "out", "v3.0").path, expected)


@pytest.mark.full
def test_lerobot_reads_unsafe_sources_once_they_are_written(tmp_path):
    sources = [rb.open_dataset(numbered_dataset(tmp_path / codec, [30], **CODECS[codec])) for codec in UNSAFE]
    roots = [rb.write_dataset(source, tmp_path / f"out{at}").path for at, source in enumerate(sources)]
    for backend in ("pyav", "torchcodec"):
        for found, source in zip(lerobot_reads("v2.1", roots, backend), sources, strict=True):
            assert_lerobot_sees(found, source)


@pytest.mark.full
def test_dav1d_finds_no_picture_of_a_removed_frame(tmp_path):
    def every_picture(path):
        with av.open(str(path)) as mp4, av.open(str(tmp_path / "raw.ivf"), "w") as raw:
            stream = raw.add_stream_from_template(mp4.streams.video[0], opaque=True)
            for packet in (packet for packet in mp4.demux(video=0) if packet.size):
                packet.stream = stream
                raw.mux(packet)
        command = [REPO / ".oracles/v2.1/bin/dav1d", "-q", "-i", "raw.ivf", "--outputinvisible", "1", "-o", "all.y4m"]
        subprocess.run(command, cwd=tmp_path, check=True)
        return set(read_numbers(decode_all(tmp_path / "all.y4m")[0]))

    source = clip(tmp_path / "in.mp4", range(100), LONG_AV1)
    join([(source, range(20))], tmp_path / "plain.mp4", FPS)
    assert every_picture(tmp_path / "plain.mp4") > set(range(20))
    for kept in [*(np.arange(end) for end in range(1, 100, 7)), np.r_[0:20, 25:70, 90:100]]:
        splice(source, kept, tmp_path / f"{len(kept)}.mp4", FPS)
        assert every_picture(tmp_path / f"{len(kept)}.mp4") == set(kept.tolist())


def test_av1_is_copied_up_to_the_last_point_that_hides_nothing(tmp_path):
    source = clip(tmp_path / "long.mp4", range(64), LONG_AV1)
    copied = [splice(source, np.arange(end), tmp_path / f"{end}.mp4", FPS)[0] for end in (5, 33, 36, 64)]
    assert copied == [1, 33, 33, 64]
    short = clip(tmp_path / "short.mp4", range(20), CODECS["av1-gop-2"])
    assert splice(short, np.r_[0:7, 10:15], tmp_path / "cut.mp4", FPS) == (12, None)


@pytest.mark.parametrize(("start", "length"), [(0, 12), (0, 20), (12, 24), (5, 31)])
def test_packets_that_an_edit_list_hides_are_left_behind(tmp_path, start, length):
    root = numbered_dataset(tmp_path / "in", [length], first=start)
    [path] = root.rglob("*.mp4")
    settings = {"options": {"g": "6", "bf": "0", "sc_threshold": "0"}}
    join(whole(clip(tmp_path / "long.mp4", range(36), settings)), path, FPS)
    data = bytearray(path.read_bytes())
    struct.pack_into(">Qq", data, data.index(b"elst") + 12, length * 512, start * 512)
    path.write_bytes(data)
    output = rb.write_dataset(rb.open_dataset(root), tmp_path / "out").path
    assert_holds(output, numbers_of([length], start))
    with av.open(str(next(output.rglob("*.mp4"))), options={"ignore_editlist": "1"}) as container:
        assert len(list(container.decode(video=0))) == length


@pytest.mark.parametrize("family", ["h264", "av1", "hevc", "mpeg4"])
def test_clips_of_any_two_encoder_settings_share_a_file(tmp_path, family):
    settings = {
        "h264": [CODECS[name] for name in ("h264", "h264-8-b-frames", "h264-baseline")],
        "av1": [SPLICED["av1-gop-2"], LONG_AV1],
        "hevc": [x265("bframes=0:open-gop=0:keyint=5"), x265("bframes=0:open-gop=0:ctu=16")],
        "mpeg4": [CODECS["mpeg4"], {"encoder": "mpeg4", "options": {"mpeg_quant": "1"}}],
    }[family]
    spans = [(range(100 * at, 100 * at + length), one) for at, one in enumerate(settings) for length in (1, 25)]
    clips = {clip(tmp_path / f"{at}.mp4", *span): span[0] for at, span in enumerate(spans)}
    for at, (first, second) in enumerate(itertools.permutations(clips, 2)):
        assert first.pack_kind == second.pack_kind
        join(whole(first, second), tmp_path / f"both{at}.mp4", FPS)
        assert read_numbers(decode_all(tmp_path / f"both{at}.mp4")[0]) == [*clips[first], *clips[second]]


def test_clips_that_cannot_share_a_file_are_refused(tmp_path):
    reordered = clip(tmp_path / "b.mp4", range(10), CODECS["mpeg4-b-frames"])
    with pytest.raises(OutputError, match="loses frames where two clips meet at frame 10"):
        join(whole(reordered, clip(tmp_path / "p.mp4", range(10), CODECS["mpeg4"])), tmp_path / "mpeg4.mp4", FPS)


@pytest.mark.ffv1
def test_ffv1_clips_with_other_headers_are_refused(tmp_path):
    options = [{"level": "3", "coder": "0"}, {"level": "3", "coder": "1"}]
    ffv1 = [clip(tmp_path / f"{one['coder']}.mp4", range(5), {"encoder": "ffv1", "options": one}) for one in options]
    assert ffv1[0].pack_kind != ffv1[1].pack_kind
    with pytest.raises(OutputError, match="failed verification"):
        join(whole(*ffv1), tmp_path / "ffv1.mp4", FPS)


def test_a_packed_file_is_read_back(tmp_path, monkeypatch):
    first = clip(tmp_path / "a.mp4", range(24), CODECS["h264"])
    second = clip(tmp_path / "b.mp4", range(24), CODECS["h264-baseline"])
    with pytest.raises(OutputError, match="frame 24 cannot stand alone"):
        join([*whole(first), (second, range(3, 24))], tmp_path / "mid-gop.mp4", FPS)
    with pytest.raises(OutputError, match="failed verification"):
        join(whole(first, replace(second, missing_headers={})), tmp_path / "bare.mp4", FPS)
    header = join_module.mp4_header
    with monkeypatch.context() as patch, pytest.raises(OutputError, match="packet 0 differs"):
        patch.setattr(join_module, "mp4_header", lambda **facts: header(**facts) + b"\0")
        join(whole(first, first), tmp_path / "shifted.mp4", FPS)
    with monkeypatch.context() as patch, pytest.raises(OutputError, match="off the time grid"):
        patch.setattr(join_module, "mp4_header", lambda **facts: header(**facts | {"fps": FPS / 2}))
        join(whole(first, first), tmp_path / "slow.mp4", FPS)


def test_h264_is_labelled_avc3_only_where_its_headers_change(tmp_path):
    def label(name):
        return describe_track(tmp_path / name)[0][4:8]

    source = clip(tmp_path / "in.mp4", range(36), CODECS["h264"])
    splice(source, np.r_[0:12, 24:36], tmp_path / "copied.mp4", FPS)
    splice(source, np.arange(5, 36), tmp_path / "spliced.mp4", FPS)
    splice(source, np.arange(5, 36), tmp_path / "encoded.mp4", FPS, reencode=True)
    join(whole(source, source), tmp_path / "alike.mp4", FPS)
    join(whole(source, index_video(tmp_path / "encoded.mp4")), tmp_path / "mixed.mp4", FPS)
    join([(index_video(tmp_path / "mixed.mp4"), range(36, 67))], tmp_path / "lifted.mp4", FPS)
    assert {label(name) for name in ("copied.mp4", "encoded.mp4", "alike.mp4")} == {b"avc1"}
    assert {label(name) for name in ("spliced.mp4", "mixed.mp4", "lifted.mp4")} == {b"avc3"}
    assert packets(tmp_path / "lifted.mp4") == packets(tmp_path / "encoded.mp4")


@pytest.mark.full
def test_torchcodec_and_opencv_seek_in_avc3(tmp_path):
    import cv2

    kept, path = np.r_[3:27, 31:45, 47:66], tmp_path / "cut.mp4"
    splice(clip(tmp_path / "in.mp4", range(70), CODECS["h264"]), kept, path, FPS)
    assert describe_track(path)[0][4:8] == b"avc3"
    order = np.random.default_rng(0).permutation(len(kept)).tolist()
    capture = cv2.VideoCapture(str(path))
    pictures = [capture.set(cv2.CAP_PROP_POS_FRAMES, frame) and capture.read()[1] for frame in order]
    assert read_numbers(np.stack(pictures)) == kept[order].tolist()
    script = f"""
import numpy as np
from torchcodec.decoders import VideoDecoder
decoders = [VideoDecoder({str(path)!r}, seek_mode=mode, dimension_order="NHWC") for mode in ("exact", "approximate")]
np.save({str(tmp_path / "seen.npy")!r}, [decoder[frame].numpy() for decoder in decoders for frame in {order}])
"""
    run_oracle("v3.0", "-c", script)
    assert read_numbers(np.load(tmp_path / "seen.npy")) == 2 * kept[order].tolist()


# Colour is judged by the formulas of the standards, so that no converter checks itself.
RED_AND_BLUE = {1: (0.2126, 0.0722), 2: (0.299, 0.114), 5: (0.299, 0.114), 6: (0.299, 0.114), 9: (0.2627, 0.0593)}
PALETTE = np.random.default_rng(0).integers(20, 235, (8, 8, 3))
YUV = [
    ("yuv420p", 2, 1),
    ("yuv420p", 1, 1),
    ("yuv420p", 6, 1),
    ("yuv444p", 9, 1),
    ("yuv420p", 1, 2),
    ("yuvj420p", 5, 2),
]


def painted(pix_fmt, matrix, levels):
    picture = PALETTE.repeat(32, 0).repeat(32, 1)
    if pix_fmt == "rgb24":
        return av.VideoFrame.from_ndarray(picture.astype(np.uint8), pix_fmt)
    red, blue = RED_AND_BLUE[matrix]
    y = picture @ [red, 1 - red - blue, blue]
    u, v = (picture[..., 2] - y) / (2 - 2 * blue), (picture[..., 0] - y) / (2 - 2 * red)
    if levels == 1:
        y, u, v = 16 + y * 219 / 255, u * 224 / 255, v * 224 / 255
    frame = av.VideoFrame(256, 256, pix_fmt)
    frame.colorspace, frame.color_range = matrix, levels
    for plane, values in zip(planes_of(frame), (y, u + 128, v + 128), strict=True):
        plane[:] = values[:: 256 // len(plane), :: 256 // len(plane)].round()
    return frame


def palette_of(frame, matrix, levels):
    deep = frame.format.components[0].bits > 8
    planes = [
        np.frombuffer(one, "u2" if deep else "u1").reshape(one.height, -1)[:, : one.width] for one in frame.planes
    ]
    middles = [[(2 * np.arange(8) + 1) * side // 16 for side in plane.shape] for plane in planes]
    y, u, v = (plane[np.ix_(*middle)] / (4 if deep else 1) for plane, middle in zip(planes, middles, strict=True))
    u, v = u - 128, v - 128
    if levels == 1:
        y, u, v = (y - 16) * 255 / 219, u * 255 / 224, v * 255 / 224
    red, blue = RED_AND_BLUE[matrix]
    r, b = y + v * (2 - 2 * red), y + u * (2 - 2 * blue)
    return np.stack([r, (y - red * r - blue * b) / (1 - red - blue), b], -1)


@pytest.mark.parametrize("source", [("rgb24", 0, 0), *YUV])
def test_conversion_neither_darkens_nor_tints(source):
    targets = [*YUV, ("yuv420p10le", 1, 1)]
    for (pix_fmt, matrix, levels), size in itertools.product(targets, [(256, 256), (161, 129)]):
        [frame] = convert_frames([painted(*source)], VideoFormat("h264", *size, pix_fmt, levels, matrix))
        error = palette_of(frame, matrix, levels) - PALETTE
        assert frame.format.name == pix_fmt and (frame.width, frame.height) == size
        assert np.abs(error.mean((0, 1))).max() < 0.5 and np.abs(error).max() < 3.5, (pix_fmt, matrix, levels, size)


@pytest.mark.parametrize("source", YUV)
def test_rgb_pictures_follow_the_frames_tags(source):
    for size in [(256, 256), (128, 128)]:
        picture = Scaler()(painted(*source), "rgb24", size).to_ndarray()
        middles = (2 * np.arange(8) + 1) * size[0] // 16
        assert np.abs(picture[np.ix_(middles, middles)] - PALETTE).max() < 4.5
