"""robonb's own reading of an MP4 file's tables, held against FFmpeg's."""

import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from support.helpers import CODECS, decode_all

from robonb.core.errors import DamagedError
from robonb.demo.numbered import read_numbers, write_numbered_video
from robonb.media import index as index_module
from robonb.media import mp4
from robonb.media.decode import read_frames
from robonb.media.index import index_video
from robonb.media.mp4 import listed_extradata, packet_table
from robonb.media.splice import splice


def remuxed(folder, codec, hidden=0, sound=False, **options):
    """40 numbered frames, of which an edit list hides the first few."""
    write_numbered_video(folder / "source.mp4", range(40), **CODECS[codec])
    with av.open(str(folder / "source.mp4")) as old, av.open(str(folder / "clip.mp4"), "w", options=options) as new:
        stream = new.add_stream_from_template(old.streams.video[0], opaque=True)
        audio = new.add_stream("aac", 8000, layout="mono") if sound else None
        for number, packet in enumerate(packet for packet in old.demux(video=0) if packet.size):
            packet.pts, packet.dts = packet.pts - hidden * packet.duration, packet.dts - hidden * packet.duration
            packet.stream = stream
            new.mux(packet)
            if sound:
                silence = av.AudioFrame.from_ndarray(np.zeros((1, 267), np.float32), "fltp", "mono")
                silence.sample_rate, silence.pts = 8000, 267 * number
                new.mux(audio.encode(silence))
    return folder / "clip.mp4"


@pytest.mark.parametrize("sound", [False, True])
@pytest.mark.parametrize("codec", ["h264", "av1-gop-17", "mpeg4"])
def test_the_table_lists_ffmpegs_packets(tmp_path, codec, sound):
    path = remuxed(tmp_path, codec, sound=sound)
    table = packet_table(path)
    with av.open(str(path)) as container:
        packets = [(one.pos, one.size, one.is_keyframe) for one in container.demux(video=0) if one.size]
        extradata = container.streams.video[0].codec_context.extradata
    assert list(zip(table.offsets, table.sizes, table.keyframe, strict=True)) == packets
    assert listed_extradata(path) == [b"" if codec.startswith("av1") else extradata]


def test_plain_av1_is_indexed_without_reading_its_packets(tmp_path, monkeypatch):
    monkeypatch.setattr(index_module, "_scan", None)
    index = index_video(remuxed(tmp_path, "av1-gop-17"))
    assert len(index) == 40 and index.on_grid(Fraction(30))


@pytest.mark.parametrize("codec", ["h264", "av1-gop-17"])
@pytest.mark.parametrize("how", [{"hidden": 5}, {"hidden": 30}, {"movflags": "frag_keyframe+empty_moov"}])
def test_trimmed_and_fragmented_files_show_the_right_frames(tmp_path, codec, how):
    index = index_video(remuxed(tmp_path, codec, **how))
    assert read_numbers(read_frames(index, range(len(index)))) == list(range(how.get("hidden", 0), 40))


@pytest.mark.parametrize("codec", ["h264", "av1-gop-17"])
@pytest.mark.parametrize("into_packet", [0, 1])
def test_a_file_that_is_cut_short_is_an_error(tmp_path, codec, into_packet):
    path = remuxed(tmp_path, codec, movflags="faststart")
    (tmp_path / "short.mp4").write_bytes(path.read_bytes()[: index_video(path).offsets[30] + into_packet])
    with pytest.raises(DamagedError, match="it holds 30 of 40 frames"):
        index_video(tmp_path / "short.mp4")


def test_each_packet_gets_the_headers_of_its_own_description(tmp_path):
    clips = []
    for at, options in enumerate([{"bf": "0"}, {"bf": "0", "profile": "baseline"}]):
        write_numbered_video(tmp_path / f"{at}.mp4", range(10 * at, 10 * at + 10), options=options)
        clips.append(index_video(tmp_path / f"{at}.mp4"))
    data = [clip.path.read_bytes()[clip.offsets[0] :][: clip.sizes.sum()] for clip in clips]
    descriptions, geometries = zip(*(mp4.describe_track(clip.path) for clip in clips), strict=True)
    front = mp4._box(b"ftyp", b"isom\0\0\2\0isom")
    tables = [
        mp4._box(b"stsd", struct.pack(">II", 0, 2), *descriptions),
        mp4._table(b"stts", [[20, 512]]),
        mp4._table(b"stss", [1, 11]),
        mp4._table(b"stsc", [[1, 10, 1], [2, 10, 2]]),
        mp4._table(b"stsz", np.concatenate([clip.sizes for clip in clips]), front=bytes(4)),
        mp4._table(b"stco", [len(front) + 8, len(front) + 8 + len(data[0])]),
    ]
    movie = mp4._movie_box(b"".join(tables), geometries[0], 15360, duration=20 * 512, lead=0)
    (tmp_path / "glued.mp4").write_bytes(front + mp4._box(b"mdat", *data) + movie)
    assert read_numbers(decode_all(tmp_path / "glued.mp4")[0]) == list(range(20))

    glued = index_video(tmp_path / "glued.mp4")
    assert [packet for packet, _ in glued.header_changes] == [0, 10]
    assert read_numbers(read_frames(glued, [15, 3])) == [15, 3]
    splice(glued, np.arange(5, 20), tmp_path / "cut.mp4", Fraction(30))
    assert read_numbers(decode_all(tmp_path / "cut.mp4")[0]) == list(range(5, 20))
