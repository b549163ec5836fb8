import ast
import base64
import inspect
import io
import json
import re
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import av
import nbformat
import numpy as np
import pytest
from support.cameras import with_depth_camera, with_image_camera
from support.helpers import (
    CODECS,
    REAL_DATA,
    REPO,
    VERSIONS,
    contents,
    dataset_in,
    editing,
    table_path,
    video_path,
    x264,
)
from support.jobs import last_line, run_job, shown_as

import robonb as rb
from robonb.demo.numbered import CAMERA, numbered_dataset, paint_number, read_numbers
from robonb.demo.recorder import PlannedEpisode, record, record_video
from robonb.demo.teleop import record_teleop, teleop_columns
from robonb.media.transformed import Transformed
from robonb.media.transforms import UserFunction
from robonb.stages.explore import start_tour
from robonb.viz import overview, player, preview
from robonb.viz.signals import find_panels

HOSTILE = "</script><b onclick='x'>$\\oops$"


def played(shown):
    """The pictures and times of a player's video, and what its script is told."""
    markup = shown.html.markup
    video = base64.b64decode(re.search(r'data:video/mp4;base64,([^"]+)', markup)[1])
    with av.open(io.BytesIO(video)) as container:
        assert container.streams.video[0].codec_context.name == "h264"
        frames = [(frame.to_ndarray(format="rgb24"), frame.time) for frame in container.decode(video=0)]
    clock = json.loads(re.search(r"data-clock='([^']+)'", markup)[1])
    return np.stack([picture for picture, _ in frames]), np.array([time for _, time in frames]), clock


def test_a_dataset_displays_from_its_metadata_alone(tmp_path):
    root = numbered_dataset(tmp_path / "in")
    script = f"""
import shutil, sys, robonb
ds = robonb.open_dataset({str(root)!r})
shutil.rmtree({str(root)!r})
assert "3 episodes, 48 frames" in ds._repr_html_() and "place" in ds[1]._repr_html_()
assert "matplotlib" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_names_stay_text(tmp_path):
    root = numbered_dataset(
        tmp_path / "<b x>", tasks=[HOSTILE], cameras=["<b y>$\\oops$"], info={"robot_type": HOSTILE}
    )
    with editing(root / "meta/info.json") as info:
        info["features"]["action"]["names"] = [HOSTILE, "b"]
    (root / "meta/modality.json").write_text(json.dumps({"state": {HOSTILE: {"start": 0, "end": 1}}}))
    dataset = rb.open_dataset(root)
    for item in (dataset, dataset[0]):
        for markup in (item._repr_html_(), rb.show(item).html.markup):
            assert "&lt;/script&gt;&lt;b onclick" in markup and "<b " not in markup and "$\\" not in markup


@pytest.mark.parametrize("codec", ["h264-full-range", "h264-10-bit", "av1-gop-2", "hevc-open-gop", "mpeg4-b-frames"])
def test_the_preview_keeps_frames_and_colours(tmp_path, codec):
    episode = rb.open_dataset(dataset_in("v3.0", tmp_path / "in", lengths=[7, 15], **CODECS[codec]))[1]
    pictures, times, _ = played(rb.show(episode))
    assert read_numbers(pictures) == list(range(1000, 1015)) and np.allclose(times, np.arange(15) / 30)
    assert np.abs(pictures - episode.frames("top", size=pictures.shape[1:3]).astype(float)).mean() < 6


@pytest.mark.parametrize("make", [with_image_camera, with_depth_camera])
@pytest.mark.parametrize("length", [1, 70])
def test_images_and_depth_play(tmp_path, make, length):
    dataset = rb.open_dataset(make(tmp_path / "in", length))
    assert read_numbers(played(rb.show(dataset[0]))[0]) == list(range(length))
    assert rb.profile(dataset)["ok"].all() and rb.show(dataset).picture.photographic


def test_cameras_of_different_shapes_share_one_video(tmp_path):
    sizes = {"wide": (48, 128), "tall": (128, 64), "usual": (64, 96)}
    films = {
        name: lambda path, size=size: record_video(path, [paint_number(size[1] + row, *size) for row in range(5)])
        for name, size in sizes.items()
    }
    episode = rb.open_dataset(record(tmp_path / "in", [PlannedEpisode("look", {"action": np.arange(5.0)}, films)], 30))[
        0
    ]
    pictures, _, _ = played(rb.show(episode))
    for tile in preview.make_preview(episode, range(5)).tiles:
        (height, width), stored = tile.size, sizes[tile.camera]
        assert read_numbers(pictures[:, tile.top :, tile.left :][:, :height, :width]) == list(stored[1] + np.arange(5))
        assert height / width == pytest.approx(stored[0] / stored[1], rel=0.02)


def test_a_view_that_only_cuts_plays_the_stored_episode_with_its_cuts(tmp_path):
    dataset = rb.open_dataset(numbered_dataset(tmp_path / "in", [30]))
    view = dataset.drop_frames({0: [0, 1]}).relabel("wave").drop_frames({0: range(8, 12)}).annotate({"success": False})
    shown = rb.show(view[0])
    pictures, _, clock = played(shown)
    assert read_numbers(pictures) == list(range(30)) and clock["cuts"] == [[0, 2], [10, 14]]
    assert "wave" in shown.html.text and "success: False" in shown.html.text
    assert "6 of the 30 frames" in rb.show(view).html.markup and "relabel, annotate" in view._repr_html_()


def test_cuts_after_another_edit_are_played_and_cuts_before_it_are_lines(tmp_path):
    dataset = rb.open_dataset(numbered_dataset(tmp_path / "in", [30]))
    view = dataset.drop_frames({0: range(10, 20)}).resample(fps=15, actions="last").drop_frames({0: [0]})
    shown = rb.show(view[0])
    pictures, times, clock = played(shown)
    assert read_numbers(pictures) == [0, 2, 4, 6, 8, 20, 22, 24, 26, 28] and clock["cuts"] == [[0, 1]]
    assert np.allclose(times, np.arange(10) / 15) and "Red lines" in shown.html.text
    reds, greens = np.asarray(shown.picture.image, float)[200:].mean(axis=0).T[:2]
    assert np.argmax(reds - greens) / len(reds) == pytest.approx((player.LEFT + player.RIGHT) / 2, abs=0.005)


def inverted(pictures):
    return 255 - pictures


class Inverted(rb.Episode):
    def camera(self, name):
        return Transformed(super().camera(name), UserFunction("inverted", inverted))


PICTURE_EDITS = {
    "crop": lambda ds: ds.map_frames(rb.Crop(8, 16, 32, 64))[0],
    "odd crop": lambda ds: ds.map_frames(rb.Crop(7, 15, 33, 61))[0],
    "function after a cut": lambda ds: ds.drop_frames({0: [3]}).map_frames(inverted)[0],
    "turn and resize": lambda ds: ds.map_frames(rb.Rotate(90)).map_frames(rb.Resize(48))[0],
    "shift and rename": lambda ds: ds.shift("top", 3).rename({"top": "front"})[0],
    "subclass": lambda ds: Inverted(ds[0].recording, ds.description, ds[0][2:].edit, ds[0]),
}


@pytest.mark.parametrize("edit", PICTURE_EDITS)
def test_the_player_and_the_overview_show_a_views_own_pictures(tmp_path, edit):
    episode = PICTURE_EDITS[edit](rb.open_dataset(numbered_dataset(tmp_path / "in", [12])))
    [camera], [tile] = episode.cameras, preview.make_preview(episode, range(1)).tiles
    pictures = played(rb.show(episode))[0][:, : tile.size[0], : tile.size[1]]
    assert np.abs(pictures - episode.frames(camera, size=tile.size).astype(float)).mean(axis=(1, 2, 3)).max() < 8
    sheet = np.asarray(overview.contact_sheet(rb.concat([episode]), camera.split(".")[-1], []).image, float)
    full_height, full_width = episode.features[camera]["shape"][:2]
    height = (len(sheet) - 24) // 3 - 3
    own = episode.frames(camera, size=(height, round(height * full_width / full_height)))
    assert np.abs(own - sheet[-height:, : own.shape[2]]).mean(axis=(1, 2, 3)).min() < 5


def test_plots_and_ranges_are_of_a_views_own_values(tmp_path):
    columns = {"action": np.arange(10.0), "next.done": np.arange(10) == 9}
    dataset = rb.open_dataset(record(tmp_path / "in", [PlannedEpisode("go", columns)], 10))
    view = dataset.scale("action", 2).rename({"action": "action.arm"}).shift("action.arm", 1)
    view = view.with_column("action.twice", lambda episode: 2 * episode["action.arm"]).drop_frames({0: [7, 8]})
    values = player.plotted_values(view[0], ["action.twice", "next.done"], range(9))
    assert values["action.twice"][:, 0].tolist() == list(range(4, 40, 4))
    assert values["next.done"][:7, 0].tolist() == view[0]["next.done"].tolist() == [False] * 6 + [True]
    assert [panel.title for panel in find_panels(view[0])[1]] == ["action.arm", "action.twice"]
    assert overview.joint_tables(view, [])["action.twice"].values.tolist() == [["[0]", 4, 28, ""]]


def test_a_short_video_is_named_and_the_other_camera_plays(tmp_path):
    root = numbered_dataset(tmp_path / "in", [12], cameras=["good", "bad"])
    record_video(video_path(root, 0, "bad"), [paint_number(number) for number in range(5)])
    view = rb.open_dataset(root).map_frames(rb.SwapRedBlue(), "bad")
    shown = rb.show(view[0])
    assert read_numbers(played(shown)[0]) == list(range(12)) and "camera bad" in shown.html.text
    assert "camera bad" in rb.profile(view).loc[0, "damage"] and "camera bad" in rb.show(view).html.text


def test_the_profile_is_of_the_view(tmp_path):
    dataset = rb.open_dataset(numbered_dataset(tmp_path / "in", [12]))
    view = dataset.map_frames(np.zeros_like).rename({"top": "front"}).annotate({"success": False})
    [row] = rb.profile(view.with_column("force", lambda episode: np.full(12, np.nan))[0]).itertuples()
    assert (row.black_cameras, row.nan_columns, row.success) == ("observation.images.front", "force", False)


def test_idle_seconds_of_a_computed_action_are_the_same_on_workers(tmp_path):
    sweep = np.r_[[0] * 21, 1:20, [20] * 11] * 1.0
    dataset = rb.open_dataset(
        record(tmp_path / "in", [PlannedEpisode("go", {"arm": sweep / by}) for by in (1, 1, 1000)], 10)
    )
    view = dataset.with_column("action", lambda episode: episode["arm"])
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        there = rb.profile(view, None, 0.02, 1, pool)
    assert there["idle_start"].tolist() == [2, 2, 5.1] and there.equals(rb.profile(view))


@pytest.mark.parametrize(("frames_to_decode", "step"), [(1000, 3), (100, 20), (8, 40)])
def test_a_long_episode_is_thinned_and_keeps_its_clock(tmp_path, monkeypatch, frames_to_decode, step):
    monkeypatch.setattr(preview, "MOST_FRAMES", 100)
    monkeypatch.setattr(preview, "MOST_PIXELS", frames_to_decode * 64 * 96)
    shown = rb.show(rb.open_dataset(numbered_dataset(tmp_path / "in", [300], **x264("keyint=20")))[0])
    pictures, times, clock = played(shown)
    assert read_numbers(pictures) == clock["frames"] == np.round(times * 30).tolist() == list(range(0, 300, step))
    assert f"holds {len(pictures)} of 300 frames" in shown.html.markup


def test_footage_that_does_not_compress_stays_within_the_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(preview, "MOST_BYTES", 200_000)
    root = numbered_dataset(tmp_path / "in", [90])
    record_video(video_path(root, 0), np.random.default_rng(0).integers(0, 256, (90, 64, 96, 3), np.uint8))
    assert 100_000 < len(preview.make_preview(rb.open_dataset(root)[0], range(90)).video) < 210_000


def test_damage_is_named_and_the_rest_is_shown(tmp_path):
    root = numbered_dataset(tmp_path / "in", cameras=["good", "bad"])
    video_path(root, 1, "bad").write_bytes(b"")
    table_path(root, 2).write_bytes(b"")
    dataset = rb.open_dataset(root)
    for position, file in ((1, "episode_000001.mp4"), (2, "episode_000002.parquet")):
        shown = rb.show(dataset[position])
        assert file in shown.html.text and file in rb.show(dataset).html.text
        assert len(played(shown)[0]) == len(dataset[position])
        assert file in rb.profile(dataset).loc[position, "damage"]
    assert rb.profile(root)["ok"].tolist() == [True, False, False]


def test_a_camera_that_fails_midway_does_not_stop_the_others(tmp_path):
    root = numbered_dataset(tmp_path / "in", [40], cameras=["good", "bad"], **x264("keyint=10"))
    index = rb.open_dataset(root)[0].camera("bad").index
    with open(index.path, "r+b") as file:
        file.seek(index.offsets[20])
        file.write(b"\xff" * int(index.sizes[20:30].sum()))
    shown = rb.show(rb.open_dataset(root)[0])
    pictures = played(shown)[0]
    assert read_numbers(pictures[:, : pictures.shape[1] // 2]) == list(range(40)) and "camera bad" in shown.html.text


def test_groot_recordings_get_their_joints_from_modality_json(tmp_path):
    dataset = rb.open_dataset(record_teleop(tmp_path / "in", [PlannedEpisode("walk", teleop_columns(20, 0))]))
    assert overview.joint_tables(dataset, [])["observation.state"]["joint"][12] == "waist [12]"
    [panel], others = find_panels(dataset[0], ["left_arm"])
    assert (panel.action.column, list(panel.action.joints), others) == ("action.wbc", list(range(15, 22)), [])
    shown = rb.show(dataset[0])
    assert "<video" not in shown.html.markup and "Not plotted: motion_token" in shown.html.text


def test_the_overview_of_many_episodes_says_that_it_sampled(tmp_path, monkeypatch):
    monkeypatch.setattr(overview, "MOST_READ", 2)
    root = numbered_dataset(tmp_path / "in", cameras=[])
    table_path(root, 1).unlink()
    text = rb.show(root).html.text
    assert "from 2 evenly spaced episodes of 3" in text and "damage" not in text


def test_an_empty_view_and_a_saved_page(tmp_path):
    empty = rb.open_dataset(numbered_dataset(tmp_path / "in")).select([])
    rb.show(empty).save(tmp_path / "page.html")
    assert "3 of 3 stored episodes" in (tmp_path / "page.html").read_text() and rb.profile(empty).query("ok").empty


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"signals": "acton"}, "Did you mean 'action'"),
        ({"frames": range(50, 60)}, "12 played"),
        ({"frames": slice(0.5, 2)}, "range"),
        ({"signals": 3}, "rb.show"),
        ({"signal": "action"}, "signals"),
        ({"frames": 3}, "range"),
    ],
)
def test_bad_options_are_refused(tmp_path, options, message):
    with pytest.raises(rb.ParameterError, match=message):
        rb.show(rb.open_dataset(numbered_dataset(tmp_path / "in"))[0], **options)


@pytest.mark.parametrize("column", ["action", "observation.state", "qpos"])
def test_idle_seconds_with_and_without_an_action_column(tmp_path, column):
    motions = [np.r_[[0] * 21, 1:20, [20] * 11], np.r_[0:21], np.zeros(30)]
    takes = [PlannedEpisode("go", {column: motion * 1.0}) for motion in motions]
    table = rb.profile(record(tmp_path / "in", takes, 10))
    assert table[["idle_start", "idle_end"]].values.tolist() == [[2, 1], [0, 0], [3, 3]]


@pytest.mark.parametrize("version", VERSIONS)
def test_duplicates_are_found_across_a_merge(tmp_path, version):
    first, copy = numbered_dataset(tmp_path / "a"), dataset_in(version, tmp_path / "b", tasks=["renamed"])
    merged = rb.concat([rb.open_dataset(first), rb.open_dataset(copy)[1:]])
    table = rb.profile(merged)
    assert table["duplicate_of"].fillna(-1).tolist() == [-1, -1, -1, 1, 2]
    assert len(merged.select(table.query("ok"))) == 3


def test_placeholder_signals_are_not_duplicates(tmp_path):
    assert rb.profile(record(tmp_path / "in", [PlannedEpisode("film", {"action": np.zeros(9)})] * 2, 10))["ok"].all()


@pytest.mark.parametrize("codec", ["h264", "h264-one-gop", "av1-gop-2", "hevc-closed-gop"])
def test_black_and_frozen_cameras(tmp_path, codec):
    moving = np.stack([paint_number(number) for number in range(96)])
    noise = np.random.default_rng(0).normal(0, 5, (96, 64, 96, 1))
    films = [moving, moving[5] + noise, moving[[5] * 96], moving[np.minimum(range(96), 10)], moving / 50 + noise / 3]
    root = numbered_dataset(tmp_path / "in", [96] * len(films))
    for at, film in enumerate(films):
        record_video(video_path(root, at), np.clip(film, 0, 255).astype(np.uint8), **CODECS[codec])
    table = rb.profile(root)
    assert table["frozen_cameras"].tolist() == ["", "", CAMERA, CAMERA, ""]
    assert table["black_cameras"].tolist() == ["", "", "", "", CAMERA]


@pytest.mark.full
@pytest.mark.parametrize("name", ["v20_gr00t_gr1_sim", "v21_cr5_av1", "v21_g1_av1_subset", "v30_image_dtype"])
def test_real_datasets_show_and_raise_no_alarm(name):
    dataset = rb.open_dataset(REAL_DATA / name)
    assert rb.profile(dataset)["ok"].all() and "damage" not in rb.show(dataset).html.text
    assert len(played(rb.show(dataset[1]))[0]) == len(dataset[1])


def test_the_jobs_parameters_are_its_functions():
    cells = nbformat.read(REPO / "nbs/explore.ipynb", 4).cells
    [source] = [cell.source for cell in cells if "parameters" in cell.metadata.get("tags", [])]
    assert [node.target.id for node in ast.parse(source).body] == list(inspect.signature(start_tour).parameters)


def test_explore_from_a_terminal(tmp_path):
    root = numbered_dataset(tmp_path / "data/in", tasks=[HOSTILE])
    video_path(root, 0).write_bytes(b"")
    before = contents(root.parent)
    code, shown, outputs = run_job("explore", tmp_path, "-p", "dataset_path", root, "-p", "episode", "2")
    assert code == 0 and "Profiled 3 of 3 episodes: 1 damaged." in shown and contents(root.parent) == before
    markup = "".join(shown_as(outputs, "text/html"))
    assert "Episode 2 of in" in markup and markup.count("<video") == 3 and "<b onclick" not in markup
    assert len(shown_as(outputs, "image/jpeg")) == 4 and "reviewed: True" in markup


def test_a_missing_episode_ends_the_job_in_one_line(tmp_path):
    root = numbered_dataset(tmp_path / "in")
    code, shown, _ = run_job("explore", tmp_path, "-p", "dataset_path", root, "-p", "episode", "3")
    assert code == 1 and last_line(shown) == "ParameterError: There is no episode 3: there are 3, counted from 0."


@pytest.mark.full
def test_explore_runs_on_the_demo(tmp_path):
    code, shown, outputs = run_job("explore", tmp_path)
    assert code == 0 and "generated demo" in shown and "no NaNs, dead cameras, duplicates or damage" in shown
    assert not [output for output in outputs if output.get("name") == "stderr"]
