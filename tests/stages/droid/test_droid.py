import enum
import functools
import http.server
import json
import os
import pickle
import re
import subprocess
import sys
import threading
from collections import Counter
from itertools import islice, pairwise
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from support import droid_reference
from support.jobs import last_line, run_job, shown_as
from support.rlds_data import numbered_droid, numbered_rlds

import robonb as rb
from robonb.demo.droid import droid_demo
from robonb.demo.numbered import read_numbers
from robonb.stages.droid import batches
from robonb.stages.droid.filters import non_idle_ranges
from robonb.stages.loading.order import mixture

LENGTHS = [20, 5, 30, 12, 1, 18]
OUTCOMES = ["success", "success", "failure", "success", "success", "success"]
TEXTS = [["a", "b", "c"], ["", "only", ""], ["x", "y", "z"], ["", "", ""], ["p", " ", "q"]]


def key(episode, outcome="success"):
    return f"gs://lab/{outcome}/{episode}/recordings/MP4--gs://lab/{outcome}/{episode}/trajectory.h5"


RANGES = {
    key(0): [[2, 6], [15, 25]],
    key(1): [],
    key(2, "failure"): [[0, 9]],
    key(3): [[4, 8], [0, 6]],
    key(4): [[0, 1]],
}


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("droid")
    numbered_droid(folder, LENGTHS, outcomes=OUTCOMES, texts=TEXTS)
    numbered_droid(folder, [7, 9], "other", first=10, outcomes=["success", "unsuccessful"])
    (folder / "ranges.json").write_text(json.dumps(RANGES))
    return folder


def places(stream):
    """The episode and step of each sample."""
    ids = [step_id.decode() for batch in stream for step_id in batch["step_id"]]
    return [(int(one.split("/")[4]), int(one.rpartition("--")[2])) for one in ids]


def leaves(batch):
    return {name: values for name, values in (batch | batch["observation"]).items() if name != "observation"}


def assert_same(first, second):
    for one, other in zip(first, second, strict=True):
        np.testing.assert_equal(one, other)


@pytest.mark.parametrize("window", [None, 10])
@pytest.mark.parametrize(
    ("action", "ranges"), [("joint_position", None), ("joint_position", RANGES), ("joint_velocity", None)]
)
def test_one_pass_equals_the_reference_pipeline(data_dir, action, ranges, window):
    expected = {}
    for choice in [(0, 0), (1, 1), (1, 2)]:
        pipeline = droid_reference.steps(data_dir / "droid/1.0.1", 16, action, ranges, choice)
        for step in pipeline.map(droid_reference.decoded).as_numpy_iterator():
            expected.setdefault(step["step_id"], []).append(leaves(step))
    source = rb.RldsSource("droid", "1.0.1", 1.0, ranges and data_dir / "ranges.json")
    loader = rb.DroidLoader(data_dir, 7, [source], action_space=action, shuffle_buffer_size=window)
    passed = list(loader.one_pass())
    assert sorted(step_id for batch in passed for step_id in batch["step_id"]) == sorted(expected)
    assert len(loader) == len(expected) == (18 if ranges else 56)
    for batch in passed:
        for row, (episode, step) in enumerate(places([batch])):
            ours = {name: values[row] for name, values in leaves(batch).items()}
            choices = expected[ours["step_id"]]
            actions = choices[0]["actions"].copy()
            if action == "joint_velocity":  # the reference goes on moving after the end
                actions[LENGTHS[episode] - step :, :7] = 0
            np.testing.assert_array_equal(ours["actions"], actions, strict=True)
            for name in ("wrist_image", "joint_position", "gripper_position"):
                np.testing.assert_array_equal(ours[name], choices[0][name], strict=True)
            assert any(np.array_equal(ours["image"], choice["image"]) for choice in choices)
            assert ours["prompt"] in ([one["prompt"] for one in choices if one["prompt"].strip()] or [b""])


def test_the_batch_is_what_openpi_expects(data_dir):
    space = enum.Enum("DroidActionSpace", "JOINT_POSITION JOINT_VELOCITY").JOINT_VELOCITY
    theirs = SimpleNamespace(name="droid", version="1.0.1", weight=1.0, filter_dict_path=None)
    loader = rb.DroidLoader(
        data_dir=data_dir, batch_size=4, datasets=(theirs,), action_chunk_size=10, action_space=space
    )
    kept = list(islice(loader, 12))
    assert list(kept[0]) == ["actions", "observation", "prompt", "step_id"] and loader.action_space.name == space.name
    assert {name: (values.shape, values.dtype.name) for name, values in leaves(kept[0]).items()} == {
        "actions": ((4, 10, 8), "float64"),
        **dict.fromkeys(("image", "wrist_image"), ((4, 180, 320, 3), "uint8")),
        "joint_position": ((4, 7), "float64"),
        "gripper_position": ((4, 1), "float64"),
        **dict.fromkeys(("prompt", "step_id"), ((4,), "object")),
    }
    arrays = [values for batch in kept for values in leaves(batch).values()]
    assert all(values.flags.writeable for values in arrays) and type(kept[0]["prompt"][0]) is bytes
    assert not any(np.shares_memory(one, other) for at, one in enumerate(arrays) for other in arrays[:at])


def test_a_kept_part_of_a_batch_is_never_overwritten(data_dir):
    import torch

    stream = islice(rb.DroidLoader(data_dir, 32), 20)
    kept = [(places([batch])[3], torch.from_numpy(batch["observation"]["wrist_image"][3:4])) for batch in stream]
    assert all(read_numbers(part.numpy()[:, :64, :96]) == [1000 * at + 3 * step + 2] for (at, step), part in kept)


@pytest.mark.parametrize("window", [None, 10])
def test_camera_and_prompt_are_drawn_once_per_episode_and_epoch(data_dir, window):
    cameras, prompts = Counter(), {}
    for epoch in islice(rb.DroidLoader(data_dir, 56, shuffle_buffer_size=window), 30):
        shown = read_numbers(epoch["observation"]["image"][:, :64, :96])
        drawn = {
            (at, number - 1000 * at - 3 * step, prompt)
            for (at, step), number, prompt in zip(places([epoch]), shown, epoch["prompt"], strict=True)
        }
        assert len(drawn) == 5 and len(set(places([epoch]))) == 56
        for episode, camera, prompt in drawn:
            cameras[camera] += 1
            prompts.setdefault(episode, set()).add(prompt)
    assert cameras.keys() == {0, 1} and min(cameras.values()) > 50
    assert [prompts[at] for at in (0, 1, 3, 4)] == [{b"a", b"b", b"c"}, {b"only"}, {b""}, {b"p", b"q"}]


def test_without_shuffling_all_is_in_stored_order(data_dir):
    loader = rb.DroidLoader(data_dir, 28, shuffle=False, seed=5)
    taken = list(islice(loader, 4))
    assert places(taken) == 2 * [(at, step) for at in (0, 1, 3, 4, 5) for step in range(LENGTHS[at])]
    assert set(taken[2]["prompt"][:20]) == {b"a"} and read_numbers(taken[2]["observation"]["image"][:2, :64, :96]) == [
        0,
        3,
    ]


@pytest.mark.parametrize("window", [None, 10])
def test_a_seed_gives_one_stream_with_any_threads_and_across_a_resume(data_dir, window):
    make = functools.partial(rb.DroidLoader, data_dir, 20, "droid, other", shuffle_buffer_size=window, seed=3)
    whole, first = list(islice(make(num_parallel_calls=1), 8)), make(num_parallel_calls=5)
    assert_same(islice(first, 3), whole[:3])
    resumed = make()
    resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert_same(islice(pickle.loads(pickle.dumps(resumed)), 5), whole[3:])
    assert_same(islice(first, 5), whole[3:])
    assert places(islice(make(seed=4), 3)) != places(whole[:3])
    with pytest.raises(rb.ParameterError, match="another seed"):
        make(seed=4).load_state_dict(first.state_dict())


@pytest.mark.parametrize("options", [{}, {"shuffle_buffer_size": 10}, {"shuffle": False}])
def test_ranks_share_out_each_epoch(data_dir, options):
    loaders = [rb.DroidLoader(data_dir, 1, rank=rank, world_size=3, **options) for rank in range(3)]
    streams = [places(islice(loader.stream(images=False), 2 * len(loader))) for loader in loaders]
    assert list(map(len, loaders)) == [18, 19, 19]
    for epoch in (0, 1):
        assert len({place for one in streams for place in one[epoch * len(one) // 2 :][: len(one) // 2]}) == 56


def test_a_window_reads_each_episode_once_and_lets_it_go(tmp_path, monkeypatch):
    numbered_droid(tmp_path, [8] * 30)
    alive, counts, make = set(), [], batches.HeldImages.jpeg

    def jpeg(held, camera, step):
        counts.append(camera not in held._cameras)
        alive.add(id(held))
        return make(held, camera, step)

    monkeypatch.setattr(batches.HeldImages, "jpeg", jpeg)
    monkeypatch.setattr(batches.HeldImages, "__del__", lambda held: alive.discard(id(held)), raising=False)
    loader = rb.DroidLoader(tmp_path, 4, shuffle_buffer_size=24, num_parallel_calls=1)
    peaks = [len(alive) for _ in loader.one_pass()]
    assert sum(counts) == 60 and 3 <= max(peaks) <= 9


def test_weights_need_not_sum_to_one(data_dir):
    sources = [{"name": "droid", "weight": 7}, {"name": "other", "weight": 3}]
    for batch in islice(rb.DroidLoader(data_dir, 50, sources).stream(images=False), 5):
        episodes = Counter(episode for episode, _ in places([batch]))
        assert episodes[10] == 15 and 11 not in episodes  # `unsuccessful` is no success


def test_a_mixture_is_the_same_however_it_is_cut_into_batches():
    random = np.random.default_rng(0)
    for _ in range(200):
        weights = random.choice([1, 1, 2, 3, 0.01, 7], random.integers(1, 6))
        weights, start = weights / weights.sum(), int(random.choice([0, 10**11]))
        cuts = np.unique([0, *random.integers(300, size=5), 300])
        whole = mixture(weights, start, 300)
        parts = [mixture(weights, start + first, end - first) for first, end in pairwise(cuts)]
        np.testing.assert_array_equal(np.concatenate(parts, axis=1), whole)
        for source, weight in enumerate(weights):
            own = whole[1][whole[0] == source]
            assert (np.diff(own) == 1).all() and abs(len(own) - 300 * weight) < len(weights)


def test_idle_ranges_follow_openpis_rule():
    random = np.random.default_rng(0)
    for _ in range(200):
        speeds = np.cumsum(np.repeat(random.choice([0, 5e-4, 0.1], 12), random.integers(1, 25, 12)))[:, None] * np.ones(
            7
        )
        text = "m" + "".join(
            "i" if abs(after - before) < 1e-3 else "m"
            for before, after in zip(speeds[:, 0], speeds[1:, 0], strict=False)
        )
        left = re.sub("i{7,}", lambda run: " " * len(run[0]), text)
        assert non_idle_ranges(speeds) == [[run.start(), run.end() - 10] for run in re.finditer(r"\S{16,}", left)]


def test_image_size_pads_as_openpi_does(tmp_path):
    data_dir = droid_demo(tmp_path, [20]).parents[1]
    full, small = (next(iter(rb.DroidLoader(data_dir, 4, image_size=size)))["observation"] for size in (None, 224))
    for name in ("image", "wrist_image"):
        expected = np.zeros((4, 224, 224, 3))
        expected[:, 49:175] = [Image.fromarray(image).resize((224, 126), Image.BILINEAR) for image in full[name]]
        assert not small[name][:, :49].any() and not small[name][:, 175:].any()
        assert np.abs(small[name] - expected)[:, 49:175].mean() < 1
    wide = next(iter(rb.DroidLoader(data_dir, 4, image_size=(90, 200))))["observation"]["image"]
    assert not wide[:, :, :20].any() and not wide[:, :, 180:].any() and wide[:, :, 20:180].any(axis=3).all()


@pytest.mark.parametrize("workers", [0, 2])
def test_torch_serves_the_same_stream(data_dir, workers):
    from torch.utils.data import DataLoader

    next(iter(loader := rb.DroidLoader(data_dir, 5)))
    served = DataLoader(
        loader.to_torch(), None, num_workers=workers, multiprocessing_context="spawn" if workers else None
    )
    for theirs, ours in zip(islice(served, 5), loader.stream(5), strict=False):
        np.testing.assert_equal({name: np.asarray(values) for name, values in leaves(theirs).items()}, leaves(ours))
    with pytest.raises(rb.ParameterError, match="batches_used"):
        loader.state_dict()
    assert loader.state_dict(batches_used=5)["position"] == 30


def test_tf_data_serves_the_same_stream(data_dir):
    loader = rb.DroidLoader(data_dir, 5)
    assert_same(list(loader.to_tf().take(12).as_numpy_iterator()), islice(loader, 12))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"action_space": None}, "Unknown action_space"),
        ({"datasets": "droid/2.0.0"}, "It holds: droid/1.0.1, other/1.0.1"),
        ({"datasets": [{"name": "droid", "weight": 0}]}, "above 0"),
        ({"datasets": [{"name": "droid", "wieght": 1}]}, "Did you mean 'weight'"),
        ({"datasets": []}, "empty"),
        ({"rank": 2, "world_size": 2}, "rank must be below"),
        ({"world_size": 57}, "56 steps for 57 ranks"),
        ({"max_loaded_steps_per_episode": 3}, "Unknown parameter"),
    ],
)
def test_bad_arguments_are_refused(data_dir, options, message):
    with pytest.raises(rb.ParameterError, match=message):
        rb.DroidLoader(data_dir, 4, **options)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"elsewhere": [[0, 5]]}', "5 are not in the filter dictionary"),
        ('{"a": [0, 5]}', "list of .start, end."),
        ("[", "damaged"),
    ],
)
def test_a_dictionary_that_keeps_nothing_is_an_error_and_no_hang(data_dir, tmp_path, text, message):
    (tmp_path / "ranges.json").write_text(text)
    with pytest.raises(rb.ParameterError, match=message):
        rb.DroidLoader(data_dir, 4, rb.RldsSource("droid", filter_dict_path=tmp_path / "ranges.json"))


def test_filters_are_optional_and_counted(data_dir):
    assert len(rb.DroidLoader(data_dir, 4, success_only=False)) == sum(LENGTHS)
    loader = rb.DroidLoader(
        data_dir, 4, rb.RldsSource("droid", filter_dict_path=data_dir / "ranges.json"), require_prompt=True
    )
    assert list(vars(loader.coverage[0]).values()) == [6, 86, 0, 1, 1, 1, 1, 2, 10]


def test_a_dictionary_is_fetched_from_a_url_once(data_dir):
    server = http.server.HTTPServer(
        ("127.0.0.1", 0), functools.partial(http.server.SimpleHTTPRequestHandler, directory=data_dir)
    )
    threading.Thread(target=server.serve_forever).start()
    url = f"http://127.0.0.1:{server.server_port}"
    source = rb.RldsSource("droid", filter_dict_path=f"{url}/ranges.json")
    try:
        assert len(rb.DroidLoader(data_dir, 4, source)) == 18
        with pytest.raises(rb.RemoteError, match=r"absent.json: there is no such"):
            rb.DroidLoader(data_dir, 4, rb.RldsSource("droid", filter_dict_path=f"{url}/absent.json?token=secret"))
    finally:
        server.shutdown()
        server.server_close()
    assert len(rb.DroidLoader(data_dir, 4, source)) == 18


def test_other_schemas_and_damaged_shards_are_named(tmp_path):
    numbered_rlds(tmp_path)
    with pytest.raises(rb.ParameterError, match="does not have DROID's schema"):
        rb.DroidLoader(tmp_path, 4, "robot")
    shard = numbered_droid(tmp_path, [3, 3, 3]) / "droid_101-train.tfrecord-00001"
    loader = rb.DroidLoader(tmp_path, 9)
    os.truncate(shard, 1000)
    with pytest.raises(rb.DamagedError, match=r"00001.*changed"):
        next(iter(loader))
    with pytest.raises(rb.DamagedError, match=r"00001 .episode 2.*ends inside a record.*skip_broken"):
        rb.DroidLoader(tmp_path, 4)
    for damage in (lambda: None, shard.unlink):
        damage()
        salvaged = rb.DroidLoader(tmp_path, 6, skip_broken=True)
        assert salvaged.coverage[0].damaged == 1 and {episode for episode, _ in places(salvaged.one_pass())} == {0, 1}


def test_ranks_build_the_index_together(data_dir, tmp_path):
    script = f"import robonb as rb; print(len(rb.DroidLoader({str(data_dir)!r}, 4, cache_dir={str(tmp_path)!r})))"
    ranks = [subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) for _ in range(3)]
    assert [int(rank.communicate()[0]) for rank in ranks] == [56] * 3
    assert len([path for path in tmp_path.rglob("*") if path.is_file() and path.name != "lock"]) == 6


@pytest.mark.parametrize("action", ["joint_position", "joint_velocity"])
def test_prepare_writes_the_dictionary_and_openpis_statistics(tmp_path, action):
    root = droid_demo(tmp_path, [120, 100, 60, 50])
    report = rb.prepare_droid(root.parent, output_dir=tmp_path / "assets", batch_size=50, action_space=action)
    ranges = json.loads((tmp_path / "assets/droid_1.0.1_nonidle_ranges.json").read_text())
    assert list(ranges.values()) == [
        non_idle_ranges(episode["action_dict.joint_velocity"]) for episode in rb.open_dataset(root)
    ]
    states, chunks = [], []
    for step in droid_reference.steps(root, 16, action, ranges).as_numpy_iterator():
        states.append(np.append(step["observation"]["joint_position"], step["observation"]["gripper_position"]))
        chunks.append(step["actions"] - np.append(states[-1][:7], 0) * (action == "joint_position"))
    stored = json.loads((tmp_path / "assets/norm_stats.json").read_text())["norm_stats"]
    for name, values in {"state": np.array(states), "actions": np.concatenate(chunks)}.items():
        expected = [values.mean(0), values.std(0), *np.quantile(values, [0.01, 0.99], axis=0)]
        np.testing.assert_allclose([stored[name][part] for part in ("mean", "std", "q01", "q99")], expected, atol=1e-6)
    assert report.coverage["kept_steps"].tolist() == [len(states)]
    with pytest.raises(rb.OutputError, match="overwrite"):
        rb.prepare_droid(root.parent, output_dir=tmp_path / "assets")


LAST_REPORT_LINES = {
    False: [
        "- Left out 15 steps of the kept episodes: outside the ranges of the filter dictionary",
        "- Kept 1 episode without an instruction; require_prompt=True leaves out such episodes",
    ],
    True: [
        "- Left out 1 episode (12 steps): no instruction",
        "- Left out 11 steps of the kept episodes: outside the ranges of the filter dictionary",
    ],
}


@pytest.mark.parametrize("require_prompt", [False, True])
def test_the_report_accounts_for_every_episode_and_step(data_dir, tmp_path, require_prompt):
    source = rb.RldsSource("droid", filter_dict_path=data_dir / "ranges.json")
    report = rb.prepare_droid(data_dir, source, tmp_path, require_prompt=require_prompt)
    assert report.summary().splitlines()[:6] == [
        "droid: 10 of 86 steps kept, in 2 of 6 episodes"
        if require_prompt
        else "droid: 18 of 86 steps kept, in 3 of 6 episodes",
        "- Left out 1 episode (30 steps): not successful",
        "- Left out 1 episode (18 steps): not in the filter dictionary",
        "- Left out 1 episode (5 steps): no step to keep",
        *LAST_REPORT_LINES[require_prompt],
    ]
    counts = report.tally[["Episodes", "Steps"]].to_numpy()
    assert counts[:-1].sum(axis=0).tolist() == counts[-1].tolist() == [len(LENGTHS), sum(LENGTHS)]


def test_the_job_from_a_terminal(data_dir, tmp_path):
    mixed = "datasets: [{name: droid, weight: 3}, {name: other, version: 1.0.1}]"
    code, shown, outputs = run_job(
        "droid",
        tmp_path,
        "-p",
        "data_dir",
        data_dir,
        "-y",
        mixed,
        "-p",
        "filter_idle",
        "false",
        "-p",
        "image_size",
        "224",
    )
    assert code == 0 and "56 of 86 steps kept" in shown and "75% of each batch" in shown
    assert len(shown_as(outputs, "image/jpeg")) == 1 and (tmp_path / "droid_assets/norm_stats.json").exists()
    code, shown, _ = run_job("droid", tmp_path, "-p", "data_dir", "nowhere")
    assert code == 1 and "has no TFDS dataset droid" in last_line(shown)


@pytest.mark.full
def test_the_job_runs_on_its_demo(tmp_path):
    code, shown, _ = run_job("droid", tmp_path)
    assert code == 0 and "generated demo" in shown and "1 episode (110 steps): not successful" in shown
