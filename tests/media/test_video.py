import os
import struct
import subprocess
import sys
from dataclasses import replace
from fractions import Fraction

import av
import numpy as np
import pytest
from support.helpers import CODECS, SPLICED, decode_all, packets

from robonb.core.errors import DamagedError, OutputError
from robonb.demo.numbered import paint_number, read_numbers, write_numbered_video
from robonb.demo.recorder import record_video
from robonb.media import splice as splice_module
from robonb.media.decode import read_frames
from robonb.media.index import index_video
from robonb.media.join import join
from robonb.media.splice import splice

FPS, LENGTH = Fraction(30), 70


def clip(tmp_path, codec="h264"):
    write_numbered_video(tmp_path / "source.mp4", range(LENGTH), **CODECS[codec])
    return index_video(tmp_path / "source.mp4")


def seek_and_read(path, frame):
    """One frame the way a player gets it: seek in a freshly opened file, then decode forwards."""
    with av.open(str(path)) as container:
        stream = container.streams.video[0]
        container.seek(int(frame / FPS / stream.time_base), stream=stream)
        found = next(one for one in container.decode(stream) if round(one.time * FPS) >= frame)
        return read_numbers(found.to_ndarray(format="rgb24")[None])[0]


def random_mask(random, length):
    if random.random() < 0.25:
        keep = random.random(length) < random.random()
    else:
        keep = np.ones(length, bool)
        for start in random.integers(-3, length, random.integers(1, 5)):
            keep[max(start, 0) : start + random.integers(1, 15)] = False
    keep[random.integers(length)] = True
    return np.flatnonzero(keep)


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("threads", [1, 0])
def test_frames_are_addressed_by_number(tmp_path, codec, threads):
    index, random = clip(tmp_path, codec), np.random.default_rng(1)
    everything = decode_all(index.path)[0]
    for wanted in [*([frame] for frame in range(LENGTH)), *(random.integers(0, LENGTH, 6) for _ in range(15))]:
        assert np.array_equal(read_frames(index, wanted, threads=threads), everything[wanted])


@pytest.mark.parametrize("codec", CODECS)
def test_random_cuts_keep_the_right_frames_also_when_cut_again(tmp_path, codec):
    source, random = clip(tmp_path, codec), np.random.default_rng(list(CODECS).index(codec))
    pictures = decode_all(source.path)[0].astype(int)
    for trial in range(6):
        index, numbers = source, np.arange(LENGTH)
        for generation in range(2):
            kept, path = random_mask(random, len(numbers)), tmp_path / f"{trial}-{generation}.mp4"
            copied, fault = splice(index, kept, path, FPS)
            numbers, (found, times) = numbers[kept], decode_all(path)
            assert fault is None and (codec in SPLICED or generation or not copied)
            assert read_numbers(found) == numbers.tolist() and np.allclose(times, np.arange(len(kept)) / 30)
            assert np.abs(found - pictures[numbers]).mean() < 3
            assert generation or (found == pictures[numbers]).all(axis=(1, 2, 3)).sum() >= copied
            for frame in random.integers(0, len(kept), 4).tolist():
                assert seek_and_read(path, frame) == numbers[frame]
            index = index_video(path)
            assert index.format == source.format


@pytest.mark.parametrize(("codec", "least"), [("h264", 57), ("av1-gop-2", 65)])
def test_only_the_rest_of_a_cut_gop_is_reencoded(tmp_path, codec, least):
    source, kept = clip(tmp_path, codec), np.r_[0:27, 31:LENGTH]
    assert splice(source, kept, tmp_path / "cut.mp4", FPS)[0] >= least
    assert packets(tmp_path / "cut.mp4")[-1] == packets(source.path)[-1]
    assert splice(source, kept, tmp_path / "all.mp4", FPS, reencode=True)[0] == 0


def test_a_splice_that_fails_verification_is_reencoded(tmp_path, monkeypatch):
    source, kept = clip(tmp_path, "h264-8-b-frames"), np.r_[0:23, 27:LENGTH]
    monkeypatch.setattr(splice_module, "copy_mask", lambda index, frames: np.ones(len(frames), bool))
    copied, fault = splice(source, kept, tmp_path / "cut.mp4", FPS)
    assert copied == 0 and fault
    assert read_numbers(decode_all(tmp_path / "cut.mp4")[0]) == kept.tolist()


@pytest.mark.parametrize("codec", SPLICED)
def test_a_changed_byte_deep_in_a_copied_stretch_is_caught(tmp_path, monkeypatch, codec):
    write_numbered_video(tmp_path / "in.mp4", range(60), **CODECS[codec])
    join, attempts = splice_module.join, []

    def join_with_a_flipped_bit(stretches, path, *rest, **options):
        join(stretches, path, *rest, **options)
        attempts.append(path)
        if len(attempts) == 1:
            index, data = index_video(path), bytearray(path.read_bytes())
            data[index.offsets[7] + index.sizes[7] - 1] ^= 1
            path.write_bytes(data)

    monkeypatch.setattr(splice_module, "join", join_with_a_flipped_bit)
    copied, fault = splice(index_video(tmp_path / "in.mp4"), np.arange(50), tmp_path / "out.mp4", Fraction(30))
    assert copied == 0 and "packets from frame 0 on differ" in fault


def test_a_clip_without_headers_on_its_keyframes_is_never_accepted(tmp_path, monkeypatch):
    source = clip(tmp_path)

    def join_bare(stretches, *rest, **options):
        join([(replace(index, missing_headers={}), packets) for index, packets in stretches], *rest, **options)

    monkeypatch.setattr(splice_module, "join", join_bare)
    with pytest.raises(OutputError, match="cannot stand alone"):
        splice(source, np.arange(5, LENGTH), tmp_path / "cut.mp4", FPS)
    assert not (tmp_path / "cut.mp4").exists()


def test_frames_hidden_by_an_edit_list_are_not_counted(tmp_path):
    source = clip(tmp_path)
    with av.open(str(source.path)) as old, av.open(str(tmp_path / "trimmed.mp4"), "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0], opaque=True)
        for packet in (packet for packet in old.demux(video=0) if packet.size):
            packet.pts, packet.dts = packet.pts - 5 * packet.duration, packet.dts - 5 * packet.duration
            packet.stream = stream
            new.mux(packet)
    trimmed = index_video(tmp_path / "trimmed.mp4")
    assert len(trimmed) == LENGTH - 5 and read_numbers(read_frames(trimmed, [0, 20])) == [5, 25]
    splice(trimmed, np.arange(3, 40), tmp_path / "cut.mp4", FPS)
    assert read_numbers(decode_all(tmp_path / "cut.mp4")[0]) == list(range(8, 45))


@pytest.mark.parametrize("fps", [Fraction(30), Fraction(30000, 1001)])
def test_400_joined_clips_stay_on_the_grid(tmp_path, fps):
    write_numbered_video(tmp_path / "short.mp4", range(7), fps=float(fps))
    join([(index_video(tmp_path / "short.mp4"), range(7))] * 400, tmp_path / "long.mp4", fps)
    with av.open(str(tmp_path / "long.mp4")) as container:
        stream = container.streams.video[0]
        times = sorted(packet.pts * stream.time_base for packet in container.demux(stream) if packet.size)
        assert times == [frame / fps for frame in range(2800)] and stream.average_rate == fps


def test_a_rotation_tag_survives_a_cut_at_the_start(tmp_path):
    data = bytearray(clip(tmp_path).path.read_bytes())
    at = data.index(b"tkhd") + 44
    data[at : at + 20] = struct.pack(">5i", -0x10000, 0, 0, 0, -0x10000)
    (tmp_path / "turned.mp4").write_bytes(data)
    splice(index_video(tmp_path / "turned.mp4"), np.arange(3, 30), tmp_path / "cut.mp4", FPS)
    with av.open(str(tmp_path / "cut.mp4")) as container:
        assert abs(next(container.decode(video=0)).rotation) == 180


def test_an_odd_size_is_kept(tmp_path):
    record_video(tmp_path / "odd.mp4", (paint_number(number, 49, 65) for number in range(5)), **CODECS["av1-gop-2"])
    splice(index_video(tmp_path / "odd.mp4"), np.array([1, 2, 4]), tmp_path / "cut.mp4", FPS)
    pictures = decode_all(tmp_path / "cut.mp4")[0]
    assert pictures.shape == (3, 49, 65, 3) and read_numbers(pictures) == [1, 2, 4]


@pytest.mark.parametrize("codec", ["h264", "av1-gop-17"])
def test_damaged_packets_are_an_error(tmp_path, codec):
    source = clip(tmp_path, codec)
    data, packet = bytearray(source.path.read_bytes()), source.seekable[1]
    data[source.offsets[packet] + 20 : source.offsets[packet + 1]] = bytes(int(source.sizes[packet]) - 20)
    (tmp_path / "bad.mp4").write_bytes(data)
    with pytest.raises(DamagedError, match=r"bad\.mp4"):
        read_frames(index_video(tmp_path / "bad.mp4"), range(LENGTH))


def test_the_shortest_hevc_clips_are_recorded_whatever_fresh_memory_holds(tmp_path):
    script = f"""
from pathlib import Path
from robonb.demo.numbered import write_numbered_video
for length in (1, 2, 3):
    write_numbered_video(Path({str(tmp_path)!r}) / f"{{length}}.mp4", range(length), encoder="libx265")
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"MALLOC_PERTURB_": "165"}, check=True)
    assert [len(index_video(tmp_path / f"{length}.mp4")) for length in (1, 2, 3)] == [1, 2, 3]
