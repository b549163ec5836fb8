import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.helpers import contents, editing
from support.jobs import run_job, shown_as
from support.rlds_data import BRIDGE, SCHEMAS, F, numbered_rlds, random_rlds, schema_features
from support.rlds_features import PLAIN, RARE, assert_equals_tfds, features_of, tensor

import robonb as rb
from robonb.demo.droid import write_tfds
from robonb.demo.numbered import read_numbers
from robonb.formats.rlds.read import index, values


def test_plain_values_equal_tfds_and_come_from_the_index(tmp_path, monkeypatch):
    monkeypatch.setattr(values, "tensorflow_on_cpu", None)
    assert_equals_tfds(random_rlds(tmp_path, features_of(PLAIN), [3, 1, 0, 20, 2]))


@pytest.mark.parametrize("steps", [RARE, {"zlib": RARE["zlib"]}, {"action": tensor(np.float32, 2)}], ids=list("abc"))
def test_rare_encodings_and_datasets_without_cameras_equal_tfds(tmp_path, steps):
    assert_equals_tfds(random_rlds(tmp_path, features_of(steps), [3, 1, 4]))


def test_array_record_equals_the_same_data_in_tfrecord(tmp_path):
    features = features_of(PLAIN | RARE)
    root = random_rlds(tmp_path / "a", features, file_format="array_record")
    assert_equals_tfds(root, stored_like=random_rlds(tmp_path / "b", features))


@pytest.mark.full
@pytest.mark.parametrize("split", ["train", "val"])
def test_bridge_equals_tfds(split):
    assert_equals_tfds(BRIDGE / "1.0.0", split)
    assert rb.check(BRIDGE, deep=True).ok


@pytest.mark.full
@pytest.mark.parametrize("part", range(4))
def test_every_real_schema_equals_tfds(tmp_path, monkeypatch, part):
    folders, left_to_tfds, through_tfds = sorted(SCHEMAS.rglob("features.json")), set(), index.other_values
    monkeypatch.setattr(index, "other_values", lambda *given: left_to_tfds.add(given[2]) or through_tfds(*given))
    assert len(folders) >= 63
    for at, path in enumerate(folders[part::4]):
        features = schema_features(path.parent)
        root = random_rlds(tmp_path / str(at), features, [2, 1, 1])
        if "steps" not in features:
            with pytest.raises(rb.DamagedError, match="without `steps`"):
                rb.open_dataset(root)
            continue
        assert_equals_tfds(root)
        assert rb.show(rb.open_dataset(root)).picture and rb.show(rb.open_dataset(root)[0]).picture
    assert all(-1 in leaf.shape for leaf in left_to_tfds)


@pytest.fixture(scope="module")
def two_splits(tmp_path_factory):
    return numbered_rlds(tmp_path_factory.mktemp("rlds"), {"train": [5, 3, 4, 2, 6], "val": [2, 3]})


@pytest.mark.parametrize(
    ("split", "held", "numbered"),
    [
        (None, [0, 1, 2, 3, 4], [0, 1, 2, 3, 4]),
        ("val", [5, 6], [0, 1]),
        ("train[1:4]", [1, 2, 3], [1, 2, 3]),
        ("train[60%:]", [3, 4], [3, 4]),
        ("train[:1]+val", [0, 5, 6], [0, 5, 6]),
        ("all", list(range(7)), list(range(7))),
        ("train[2:2]", [], []),
    ],
)
def test_splits_and_slices(two_splits, split, held, numbered):
    dataset = rb.open_dataset(two_splits.parent, split)
    assert [read_numbers(episode.frames("image", [1])) for episode in dataset] == [[1000 * at + 1] for at in held]
    assert [episode.episode_index for episode in dataset] == numbered
    assert [episode.task for episode in dataset] == [f"pick {at % 2}" for at in held]
    assert bool(dataset.notes) == (split is None)


@pytest.mark.parametrize("split", ["test", "train[a:b]", "train[:101%]", ""])
def test_a_wrong_split_is_refused(two_splits, split):
    with pytest.raises(rb.ParameterError, match="split"):
        rb.open_dataset(two_splits, split)


@pytest.fixture
def scanned(monkeypatch):
    names, scan = [], index.scan
    monkeypatch.setattr(index, "scan", lambda shard: names.append(shard.path.name[-1]) or scan(shard))
    return names


def test_a_shard_is_indexed_once_when_first_touched_and_again_when_it_changes(tmp_path, scanned):
    root = numbered_rlds(tmp_path / "a", [5, 3, 4, 2, 6])
    before, dataset = contents(root), rb.open_dataset(root)
    assert len(dataset) == 5 and "5 episodes" in repr(dataset) and "5 episodes" in dataset._repr_html_()
    assert dataset.fps is None and dataset.select([4, 0]).cameras == ["observation.image"] and not scanned
    assert len(dataset[2]) == 4 and len(rb.open_dataset(root)[3]) == 2 and scanned == ["1"]
    assert dataset.episodes["length"].tolist() == [5, 3, 4, 2, 6] and sorted(scanned) == ["0", "1", "2"]
    assert contents(root) == before

    shard = "robot-train.tfrecord-00001"
    shutil.copy(numbered_rlds(tmp_path / "b", [1, 1, 7, 8]) / shard, root / shard)
    with pytest.raises(rb.DamagedError, match="changed after it was opened"):
        dataset[2].frames("image")
    with pytest.raises(rb.DamagedError, match="changed after it was opened"):
        dataset[2]["action"]
    assert rb.open_dataset(root).episodes["length"].tolist() == [5, 3, 7, 8, 6] and scanned[3:] == ["1"]


def test_the_episodes_of_a_shard_share_one_memory_map(tmp_path):
    dataset = rb.open_dataset(
        random_rlds(tmp_path, features_of({"reward": tensor(np.float32)}), [1] * 200, shard_length=100),
        cache_dir=tmp_path,
    )
    assert dataset.total_frames == 200 and Path("/proc/self/maps").read_text().count(f"{tmp_path}/rlds") == 2


def test_an_open_image_size_may_differ_between_episodes(tmp_path):
    features = F.FeaturesDict({"steps": F.Dataset({"image": F.Image(shape=(None, None, 3))})})
    episodes = [{"steps": [{"image": np.zeros((side, side, 3), np.uint8)}]} for side in (32, 48)]
    dataset = rb.open_dataset(root := write_tfds(tmp_path / "1.0.0", "robot", features, {"train": episodes}))
    assert [episode.frames("image").shape[1] for episode in dataset] == [32, 48] and rb.check(root, deep=True).ok


def test_readers_that_start_together_index_each_shard_once(tmp_path, scanned):
    root = numbered_rlds(tmp_path, [2] * 12)
    with ThreadPoolExecutor(6) as pool:
        totals = set(pool.map(lambda _: rb.open_dataset(root).total_frames, range(6)))
    assert totals == {24} and sorted(scanned) == list("012345")


def test_reading_needs_neither_tensorflow_nor_torch_nor_the_network(two_splits):
    script = f"""
import sys
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and sys.exit(event))
import robonb as rb
episode = rb.open_dataset({str(two_splits)!r})[0]
assert episode.frames("image").shape == (5, 64, 96, 3) and len(episode.to_pandas()) == 5
assert not {{"tensorflow", "torch"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_missing_extra_is_named(two_splits):
    script = f"import sys; sys.modules['simplejpeg'] = None; import robonb; robonb.open_dataset({str(two_splits)!r})"
    assert (
        "robonb[rlds]"
        in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr.splitlines()[-1]
    )


def test_views_and_pictures_without_a_rate(two_splits):
    dataset = rb.open_dataset(two_splits)
    view = dataset.select(dataset.episodes.query("length > 4")).drop_frames(lambda episode: episode["is_first"])
    view = view.resample(2, actions="last").relabel({"pick 0": "lift"})
    assert [read_numbers(episode.frames("image")) for episode in view] == [[1, 3], [4001, 4003, 4005]]
    assert view[1]["action"][:, 0].tolist() == [4002, 4004, 4005] and view[1].task == "lift" and view.fps is None
    assert "20 frames" in rb.show(dataset).html.text and "stores no rate" in rb.show(view[0]).html.text
    assert rb.profile(dataset)["ok"].tolist() == [True] * 5
    with pytest.raises(rb.ParameterError, match="fps="):
        rb.idle_frames(dataset[0])
    assert not rb.idle_frames(rb.open_dataset(two_splits, fps=10)[0]).any()


def test_a_first_look_at_a_large_dataset_reads_only_its_first_shard(tmp_path, scanned, monkeypatch):
    monkeypatch.setattr("robonb.data.lazy.QUICK_BYTES", 100)
    dataset = rb.open_dataset(numbered_rlds(tmp_path, [4] * 8), fps=10)
    assert "2 episodes from the first shards, of 8" in rb.show(dataset).html.text
    assert len(rb.idle_frames(dataset[1])) == 4 and scanned == ["0"]


def test_the_task_is_the_first_instruction_that_holds_text(tmp_path):
    fields = {"language_instruction": ["", "", "", ""], "language_instruction_2": [" ", "open", "", "close"]}
    features = F.FeaturesDict({"steps": F.Dataset(dict.fromkeys(fields, F.Text()))})

    episode = rb.open_dataset(write_tfds(tmp_path / "1.0.0", "robot", features, {"train": [{"steps": fields}]}))[0]
    assert [episode.label("task", number) for number in episode["task_index"].tolist()] == ["open"] * 3 + ["close"]


def test_a_description_can_neither_run_code_nor_lead_out_of_its_folder(tmp_path):
    root = numbered_rlds(tmp_path, [2])
    stored = (root / "features.json").read_text()
    (root / "features.json").write_text(stored.replace("tensorflow_datasets.core.features.text_feature.Text", "this.s"))
    with pytest.raises(rb.DamagedError, match="not TFDS's"):
        rb.open_dataset(root)
    assert "this" not in sys.modules
    (root / "features.json").write_text(stored)
    with editing(root / "dataset_info.json") as info:
        info["splits"][0]["filepathTemplate"] = "../{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_INDEX}"
    with pytest.raises(rb.DamagedError, match="leads out"):
        rb.open_dataset(root)
    with editing(root / "dataset_info.json") as info:
        info["splits"][0] |= {"shardLengths": [str(10**15)], "filepathTemplate": "{SPLIT}-{SHARD_INDEX}"}
    with pytest.raises(rb.DamagedError, match="limit"):
        rb.open_dataset(root)


def test_check_names_damage_even_after_indexing(tmp_path):
    root = numbered_rlds(tmp_path, [3] * 10)
    assert rb.open_dataset(root).total_frames == 30 and not rb.check(root.parent, deep=True).findings
    shards = sorted(root.glob("*tfrecord*"))
    times, rotten = shards[0].stat(), bytearray(shards[0].read_bytes())
    rotten[200] ^= 1
    shards[0].write_bytes(rotten)
    os.utime(shards[0], ns=(times.st_atime_ns, times.st_mtime_ns))
    os.truncate(shards[1], shards[1].stat().st_size - 5)
    shards[2].unlink()
    shards[3].write_text("version https://git-lfs.github.com/spec/v1\n")
    result = rb.check(root, json_path=tmp_path / "found.json")
    assert {one.code: (one.episodes, one.files) for one in result.findings} == {
        "bad-checksum": ((0,), (shards[0].name,)),
        "truncated-shard": ((3,), (shards[1].name,)),
        "missing-file": ((4, 5), (shards[2].name,)),
        "lfs-pointer": ((6, 7), (shards[3].name,)),
    }
    assert not result.verdicts["TFDS"].ok and not json.loads((tmp_path / "found.json").read_text())["ok"]
    dataset = rb.open_dataset(root)
    with pytest.raises(rb.DamagedError, match=r"episode 0.*offset 0.*checksum"):
        dataset[0]["action"]
    assert read_numbers(dataset[1].frames("image")) == [1000, 1001, 1002] and "damage" in rb.show(dataset).html.text


def test_the_explore_job_on_rlds(two_splits, tmp_path):
    code, shown, outputs = run_job("explore", tmp_path, "-p", "dataset_path", two_splits.parent, "-p", "split", "val")
    assert code == 0 and "Profiled 2 of 2 episodes" in shown and len(shown_as(outputs, "image/jpeg")) == 4
