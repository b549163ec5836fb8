"""The explore notebook in JupyterLab, in headless Chromium."""

import io
import re
import time

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect
from support.cameras import with_depth_camera, with_image_camera
from support.helpers import CODECS
from support.jobs import run_job
from support.lab import job_notebook, notebook_of, running_lab

from robonb.demo.numbered import numbered_dataset, read_numbers
from robonb.viz.signals import LEFT, RIGHT

pytestmark = pytest.mark.full
HOSTILE = "</script><img src=x onerror=\"document.title='ran'\"> $a$"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with running_lab(tmp_path_factory.mktemp("lab"), tmp_path_factory.mktemp("home")) as lab:
        yield lab


def numbers_on_screen(player, cameras=1):
    """The number that each camera shows, read from a screenshot once the video has arrived at its time."""
    video = player.locator("video")
    video.scroll_into_view_if_needed()
    player.page.wait_for_function("video => video.readyState >= 2 && !video.seeking", arg=video.element_handle())
    player.page.wait_for_timeout(300)
    pixels = np.asarray(Image.open(io.BytesIO(video.screenshot())).convert("RGB"))
    return [read_numbers(tile[None])[0] for tile in np.array_split(pixels, cameras)]


def comes_to_show(player, numbers):
    """A frame is painted a moment after its seek has ended, so the screen is given time to catch up."""
    deadline = time.monotonic() + 10
    while (shown := numbers_on_screen(player, len(numbers))) != numbers:
        assert time.monotonic() < deadline, f"{shown} is shown, not {numbers}, at: {player.inner_text()}"
    return True


def point_at(player, frame, length):
    plots = player.locator(".robonb-plots")
    plots.hover()  # waits until the notebook has stopped scrolling and laying out
    box = plots.bounding_box()
    return box["x"] + box["width"] * (LEFT + (RIGHT - LEFT) * (frame + 0.5) / length), box["y"] + box["height"] / 2


def cursor_frame(player, length):
    plots, cursor = (player.locator(f".robonb-{name}").bounding_box() for name in ("plots", "cursor"))
    return int(length * ((cursor["x"] + cursor["width"] / 2 - plots["x"]) / plots["width"] - LEFT) / (RIGHT - LEFT))


def test_the_tour_plays_follows_and_seeks(lab, tmp_path):
    root = numbered_dataset(tmp_path / "in", [100, 150], [HOSTILE], cameras=["left", "right"])
    page = lab.run(job_notebook("explore", f"dataset_path, episode = {str(root)!r}, 1"))
    expect(page.locator(".robonb-cursor")).to_have_count(3)
    player, trimmed, _ = page.locator(".robonb-player").all()
    assert comes_to_show(player, [1000, 1000])

    for speed in ("1x", "0.25x", "4x", "16x"):
        player.locator(".robonb-speed").select_option(speed)
        readout = player.locator(".robonb-readout")
        before = readout.inner_text()
        player.get_by_role("button", name="Play").click()
        expect(readout).not_to_have_text(before)  # moves while playing
        player.get_by_role("button", name="Pause").click()
        expect(player.get_by_role("button", name="Play")).to_be_visible()
        numbers_on_screen(player, 2)
        named = int(re.match(r"frame (\d+),", readout.inner_text())[1])
        assert comes_to_show(player, [1000 + named] * 2) and cursor_frame(player, 150) == named

    for frame in (149, 0, 77):
        page.mouse.click(*point_at(player, frame, 150))
        assert comes_to_show(player, [1000 + frame] * 2) and cursor_frame(player, 150) == frame
    player.get_by_role("button", name="+1").click()
    assert comes_to_show(player, [1078, 1078])

    page.mouse.move(*point_at(trimmed, 60, 100))
    page.mouse.down()
    expect(trimmed.locator(".robonb-readout")).to_have_text("frame 60, 2.00 s")
    page.mouse.move(*point_at(trimmed, 19, 100), steps=5)
    page.mouse.up()
    expect(trimmed.locator(".robonb-readout")).to_have_text("frame 19, 0.63 s, left out")
    assert comes_to_show(trimmed, [19, 19]) and cursor_frame(player, 150) == 78

    assert HOSTILE in page.locator(".jp-Notebook").inner_text() and page.title() != "ran"
    assert not lab.foreign_requests and not [stack for stack in lab.script_errors if "static/lab" not in stack]


def test_cameras_that_browsers_cannot_play(lab, tmp_path):
    roots = [numbered_dataset(tmp_path / name, [40], **CODECS[name]) for name in ("hevc-open-gop", "mpeg4-b-frames")]
    roots += [with_image_camera(tmp_path / "images", 40), with_depth_camera(tmp_path / "depth", 40)]
    calls = [f"rb.show(rb.open_dataset({str(root)!r})[0])" for root in roots]
    page = lab.run(notebook_of("import robonb as rb", "\n".join(calls[:2]), ", ".join(calls[2:])))
    expect(page.locator(".robonb-cursor")).to_have_count(4)
    for player in page.locator(".robonb-player").all():
        page.mouse.click(*point_at(player, 23, 40))
        assert comes_to_show(player, [23])


def test_a_long_episode_names_the_frame_it_shows(lab, tmp_path):
    root = numbered_dataset(tmp_path / "in", [5000], fps=30000 / 1001, options={"preset": "ultrafast"})
    shows = "rb.show(ep)\nrb.show(ep, frames=range(4000, 4100))"
    page = lab.run(notebook_of(f"import robonb as rb\nep = rb.open_dataset({str(root)!r})[0]", shows))
    expect(page.locator(".robonb-cursor")).to_have_count(2)
    whole, part = page.locator(".robonb-player").all()
    page.mouse.click(*point_at(whole, 4321, 5000))
    [shown] = numbers_on_screen(whole)
    assert abs(shown - 4321) < 15  # a pixel is about ten frames wide
    expect(whole.locator(".robonb-readout")).to_contain_text(f"frame {shown},")
    page.mouse.click(*point_at(part, 33, 100))
    assert comes_to_show(part, [4033])


def test_an_untrusted_report_keeps_its_pictures_and_video(lab):
    root = numbered_dataset(lab.folder / "in", [40], [HOSTILE])
    assert run_job("explore", lab.folder, "-p", "dataset_path", root)[0] == 0
    page = lab.open("report.ipynb")
    player = page.locator(".robonb-player").first
    expect(player.locator("img")).to_have_js_property("naturalWidth", 1020)
    expect(player.locator("video")).to_have_js_property("controls", True)
    assert comes_to_show(player, [0]) and not page.locator(".robonb-cursor").count()
    video, plots = (player.locator(name).bounding_box() for name in ("video", "img"))
    assert video["x"] + video["width"] <= plots["x"]
