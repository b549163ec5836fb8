"""What people try first works, and anything else is refused with the right call."""

import numpy as np
import pandas as pd
import pytest
from support.helpers import read_meta

import robonb as rb
from robonb.demo.numbered import CAMERA, numbered_dataset


@pytest.fixture(scope="module")
def ds(tmp_path_factory):
    return rb.open_dataset(numbered_dataset(tmp_path_factory.mktemp("calls") / "in", [6, 8, 7]))


def lengths(dataset):
    return [len(episode) for episode in dataset]


def test_what_people_try_first(ds):
    table = ds.episodes
    for chosen in ([0, 2], np.array([0, -1]), [True, False, True], slice(None, None, 2), table.task == "pick"):
        assert lengths(ds[chosen]) == [6, 7]
    assert lengths(ds[table.query("length > 6")]) == lengths(ds[table.index[1:]]) == [8, 7]
    assert lengths(rb.concat([ds[1][5:], ds[:1], ds.origins[0].root])) == [3, 6, 6, 8, 7]
    assert lengths(ds.drop_frames({2: range(3), -3: slice(-2, None), 1: 0})) == [4, 7, 4]
    assert ds[1][ds[1]["frame_index"] > 5].rows.tolist() == [6, 7]
    assert ds[0].frames("top", 2, 24).shape == (1, 24, 24, 3)
    assert ds[0].table(pd.Index(["action"])).column_names == ds[0].table("action").column_names == ["action"]
    assert ds.annotate({"take": range(3), "long": table.length > 6}).episodes.query("long")["take"].tolist() == [1, 2]
    assert ds.annotate(pd.DataFrame({"grade": [4]}, index=[2]))[2].metadata == {"grade": 4}
    assert ds.with_column("copy", lambda episode: episode.to_pandas().action)[0]["copy"].shape == (6, 2)
    assert ds.rename({"top": "front"}).cameras == ["observation.images.front"]


def test_the_calls_of_the_first_release_work_by_position(ds, tmp_path):
    assert ds.indexed(4) is ds.indexed(4, None, "local") is ds.indexed() is ds
    assert ds[1].frames(CAMERA, [0, 3], (32, 48)).shape == (2, 32, 48, 3)
    assert ds.resample(2, "last")[0]["action"][:, 0].tolist() == [1, 3, 5]
    assert ds.resample(2, ["sum", "first"], "action")[0]["action"][:, 0].tolist() == [1, 5, 9]
    assert list(map(len, ds.split(0.3, 1))) == [2, 1] and ds.select_cameras([]).cameras == []
    assert lengths(ds.drop_frames(lambda episode: rb.idle_frames(episode, "start"))) == [6, 8, 7]
    result = rb.write_dataset(ds.select([0]).relabel("lift"), tmp_path / "out", "v3.0", size=(32, None))
    assert read_meta(result.path)["features"][CAMERA]["shape"] == [32, 48, 3]


def test_an_episode_without_frames_takes_every_edit(ds):
    view = rb.concat([ds[0][:0], ds[1]]).select_joints("action", [1]).scale("action", 2).resample(2, "sum")
    view = view.with_column("word", lambda episode: ["go"] * len(episode)).map_frames(rb.Flip()).relabel("lift")
    view = view.with_column("count", lambda episode: list(range(len(episode))))
    assert [len(episode.to_pandas()) for episode in view] == [len(episode.frames("top")) for episode in view] == [0, 4]
    assert view.features["count"]["dtype"] == "int64"


REFUSED = {
    "ds['action']": "ds[0]['action']",
    "ds[3]": "There is no episode 3",
    "ds + ds": "rb.concat([a, b])",
    "rb.concat(ds[0], ds[1])": "rb.concat([",
    "ds[0][3]": "ep['action'][3]",
    "ds[0][::2]": "ds.resample(2",
    "ds[0][[3, 1]]": "stay in order",
    "ds[0][['action', 'index']]": "ep.table(['action', 'index'])",
    "ds[0]['top']": "frames('top')",
    "ds[0].table(5)": "ep.table(['action'])",
    "ds[0].frames(0)": "ep.frames(",
    "ds[0].frames('top', [6])": "There is no frame 6",
    "ds.drop_frames([1, 2])": "ds.drop_frames({2: range(45)})",
    "ds.drop_frames(lambda episode, frame: True)": "must take one argument",
    "ds.drop_frames({0: range(45)})": "There is no frame 44",
    "ds.split_at_gaps(5)": ".split_at_gaps()",
    "ds.resample(2)": "how action combines",
    "ds.resample(2, 1)": "actions=",
    "ds.resample(fps=60, actions='last')": "only lowers",
    "ds.rename('top', 'front')": "ds.rename({",
    "ds.rename({'action': 'observation.state'})": "Two features",
    "ds.drop_columns('timestamp')": "kept by robonb",
    "ds.shift([], 1)": "ds.shift('top', 2)",
    "ds.shift('top', 0.5)": "ds.shift(",
    "ds.scale('action', 0)": "other than 0",
    "ds.with_column('one', 1)": "ds.with_column(",
    "ds.with_column('one', lambda episode: 1)": "for each frame",
    "ds.with_column('annotation.human.validity', lambda episode: [7] * len(episode))": "stand for tasks",
    "ds.map_frames(rb.Flip)": "Call Flip",
    "ds.map_frames(rb.Crop(0, 0, 65, 8))": "reaches past",
    "ds.map_frames(lambda pictures: pictures / 255)": "uint8",
    "ds.map_frames(lambda picture: picture[::2, ::2])": "[n, H, W, 3]",
    "ds.map_frames(lambda picture: picture[::-1])": "rb.Flip('vertical')",
    "rb.Crop(0, 0, 8)": "rb.Crop(top=",
    "rb.Rotate()": "rb.Rotate(90)",
    "rb.Resize(size=8)": "Unknown parameter 'size'",
    "ds.relabel(['a', 'b', 'c'])": "ds.relabel({",
    "ds.relabel(lambda episode: None)": "ds.relabel({",
    "ds.annotate({0: {'good': True}})": "ds.annotate({'success'",
    "ds.annotate({'good': [True]})": "1 values for 3 episodes",
    "ds.annotate({'split': ''})": "such as 'val'",
    "ds.annotate({'action_config': {0: [{'start': 1}]}})": "start_frame",
    "ds.with_info(fps=10)": "ds.resample",
}


@pytest.mark.parametrize("call", REFUSED)
def test_a_wrong_call_says_what_to_do(ds, call):
    with pytest.raises(rb.ParameterError) as refusal:
        eval(call, {"ds": ds, "rb": rb})
    assert REFUSED[call] in str(refusal.value)


def odd_values(ds):
    numbers = [None, 0, -1, 99, 10**30, 1.5, float("nan"), True, ..., slice("a", 2), slice(0, 2, 0)]
    texts = ["", "top", "action", b"top"]
    lists = [[], [None], [[0], [1, 2]], ["action", 0], {0, "a"}, np.array(1), np.array([0, 1]), np.array(["a", "b"])]
    tables = [{}, {"action": 0}, {None: "a"}, {0: "a", "b": 1}, ds.episodes, ds.episodes.task, ds.episodes.index]
    return [*numbers, *texts, *lists, *tables, ds, ds[0], lambda: 0, lambda one: None, dict]


def right_calls(ds):
    return [
        (ds.__getitem__, 0),
        (ds.drop_frames, {0: [1]}),
        (lambda frames: ds.drop_frames({0: frames}), [1]),
        (ds.split, 0.3, 0),
        (ds.resample, 2, "last", None),
        (lambda fps: ds.resample(fps=fps, actions="last"), 10),
        (ds.shift, "top", 1),
        (ds.rename, {"top": "front"}),
        (ds.drop_columns, "action"),
        (ds.select_cameras, "top"),
        (ds.select_joints, "action", [0]),
        (ds.scale, "action", 2, None),
        (ds.with_column, "copy", lambda episode: episode["action"], None),
        (lambda value: ds.with_column("same", lambda episode: [value] * len(episode)), 0),
        (ds.map_frames, rb.Flip(), None),
        (ds.relabel, "lift"),
        (ds.annotate, {"good": True}),
        (lambda key, values: ds.annotate({str(key): values}), "discarded", True),
        (lambda modality: ds.with_info(modality=modality), None),
        (ds.indexed, 1, None),
        (ds[0].__getitem__, "action"),
        (ds[0].__contains__, "action"),
        (ds[0].table, None),
        (ds[0].camera, "top"),
        (ds[0].frames, "top", None, None),
        (rb.Crop, 0, 0, 8, 8),
        (rb.Resize, 8, 8),
        (rb.Rotate, 90),
        (rb.Flip, 0),
    ]


def read_all_of(result):
    if isinstance(result, rb.Dataset):
        assert len(result.episodes) == len(result)
        result = next(iter(result), None)
    if isinstance(result, rb.Episode):
        assert {len(result.table()), *(len(result.frames(camera)) for camera in result.cameras)} == {len(result)}


def test_no_odd_argument_gives_a_raw_error(ds):
    raw = []
    for function, *arguments in right_calls(ds):
        read_all_of(function(*arguments))
        for at in range(len(arguments)):
            for value in odd_values(ds):
                try:
                    read_all_of(function(*arguments[:at], value, *arguments[at + 1 :]))
                except rb.ParameterError:
                    continue
                except Exception as error:
                    raw.append(f"{function.__name__}, argument {at}, {value!r:.30}: {error!r:.80}")
    assert not raw, "\n".join(raw)
