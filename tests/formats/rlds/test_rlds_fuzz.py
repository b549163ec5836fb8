"""Damaged shards give an error with shard and offset, or else exactly what protobuf reads from them."""

import re
import struct
import tracemalloc

import numpy as np
import pytest
from google.protobuf.message import DecodeError
from support.rlds_data import numbered_rlds
from tensorflow_datasets.proto import tf_example_pb2

import robonb as rb
from robonb.formats.rlds.read import records
from robonb.formats.rlds.read.records import RecordError, frame_record, locate_features, locate_items, reader_of


def read_all(root, cache):
    """For each episode its contents, or its error."""
    found = []
    for episode in rb.open_dataset(root, cache_dir=cache):
        try:
            found.append((episode.table().to_pydict(), episode.frames("image").tobytes(), episode.recording.metadata))
        except rb.DamagedError as error:
            assert re.search(r"tfrecord-00000.*at offset [\d,]+", str(error)), error
            found.append(error)
    return found


def mutated(data, random):
    data, at, kind = bytearray(data), int(random.integers(len(data))), random.integers(5)
    if kind == 0:
        data[at] ^= 1 << random.integers(8)
    elif kind == 1:
        data[at : at + 6] = b"\xff" * 6
    elif kind == 2:
        del data[at:]
    elif kind == 3:
        del data[at : at + random.integers(1, 30)]
    else:
        data[at:at] = random.bytes(random.integers(1, 30))
    return bytes(data)


@pytest.fixture
def root(tmp_path):
    return numbered_rlds(tmp_path, [2, 1, 2], encoding="png", shard_length=3)


def test_damaged_bytes_never_give_wrong_data(root, tmp_path):
    shard, random = next(root.glob("*tfrecord*")), np.random.default_rng(0)
    stored, sound, codes = shard.read_bytes(), read_all(root, tmp_path / "cache"), set()
    for trial in range(120):
        shard.write_bytes(mutated(stored[:12], random) + stored[12:] if trial % 6 == 0 else mutated(stored, random))
        found = read_all(root, tmp_path / f"cache{trial}")
        assert found != sound
        assert all(one == right or isinstance(one, rb.DamagedError) for one, right in zip(found, sound, strict=True))
        codes |= {one.code for one in found if isinstance(one, rb.DamagedError)}
    assert codes >= {"bad-checksum", "truncated-shard"}


def test_damage_behind_a_right_checksum_gives_only_clear_errors(root, tmp_path):
    shard, random = next(root.glob("*tfrecord*")), np.random.default_rng(1)
    stored, codes = shard.read_bytes(), set()
    size = int.from_bytes(stored[:8], "little")
    for trial in range(150):
        shard.write_bytes(b"".join(frame_record(mutated(stored[12 : 12 + size], random))) + stored[16 + size :])
        first, *others = read_all(root, tmp_path / f"cache{trial}")
        assert not any(isinstance(one, Exception) for one in others)
        codes.add(getattr(first, "code", None))
    assert codes >= {"bad-record", "corrupt-image"}


def test_what_is_located_is_what_protobuf_reads():
    random, accepted = np.random.default_rng(2), 0
    for _ in range(5000):
        example = tf_example_pb2.Example()
        for key in "abc":
            items = [random.bytes(random.choice([0, 1, 5, 130])) for _ in range(random.integers(4))]
            example.features.feature[key].bytes_list.value.extend(items)
        payload = mutated(example.SerializeToString(), random)
        read = reader_of(payload)
        try:
            ours = {
                key: [read(*item) for item in locate_items(read, span)]
                for key, span in locate_features(read, len(payload)).items()
            }
            parsed = tf_example_pb2.Example.FromString(payload).features.feature
        except RecordError:
            continue
        except DecodeError:  # protobuf also wants keys in UTF-8; ours are matched as bytes
            assert not all(key.isascii() for key in ours)
            continue
        assert ours == {key.encode(): list(value.bytes_list.value) for key, value in parsed.items()}
        accepted += 1
    assert accepted > 500


@pytest.mark.parametrize("length", [2**31, 2**40, 2**64 - 1])
def test_a_huge_length_with_a_right_checksum_allocates_nothing(root, tmp_path, length):
    header = struct.pack("<Q", length)
    with open(next(root.glob("*tfrecord*")), "wb") as shard:
        shard.write(header + records._masked(records.google_crc32c.value(header)))
        shard.truncate(2**32)  # sparse
    dataset = rb.open_dataset(root)
    tracemalloc.start()
    with pytest.raises(rb.DamagedError, match=r"at offset 0, .*(2 GiB|ends inside)"):
        len(dataset[0])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6


def test_a_list_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(records, "MAX_ITEMS", 100)
    example = tf_example_pb2.Example(
        features={"feature": {"a": {"bytes_list": {"value": [b""] * 101}}}}
    ).SerializeToString()
    with pytest.raises(RecordError, match="limit"):
        locate_items(reader_of(example), locate_features(reader_of(example), len(example))[b"a"])


def test_a_shard_with_more_episodes_than_listed_is_refused(root):
    shard = next(root.glob("*tfrecord*"))
    shard.write_bytes(shard.read_bytes() * 2)
    with pytest.raises(rb.DamagedError, match="more than the 3 episodes"):
        len(rb.open_dataset(root)[0])


@pytest.mark.parametrize("seed", range(20))
def test_protobuf_reads_the_examples_that_are_written_in_pieces(seed):
    random = np.random.default_rng(seed)
    sizes = [0, 1, 125, 126, 127, 128, 16_383, 16_384, 2**21]  # around each length of a varint
    lists = {
        f"steps/kamera_ä{key}": [random.bytes(size) for size in random.choice(sizes, random.integers(4))]
        for key in range(random.integers(1, 4))
    }
    pieces = records.example_of({key: records.bytes_feature(items) for key, items in lists.items()})
    record = b"".join(frame_record(*pieces))
    records.verify_payload(reader_of(record[records.HEADER :]), records.payload_size(reader_of(record), len(record)))
    found = tf_example_pb2.Example.FromString(b"".join(pieces)).features.feature
    assert {key: list(found[key].bytes_list.value) for key in found} == lists
