"""The explore notebook in JupyterLab, in headless Chromium."""

import io
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from support.cameras import with_depth_camera, with_image_camera
from support.helpers import CODECS, REPO
from support.jobs import run_job

from robonb.core.storage import write_json
from robonb.demo.numbered import numbered_dataset, read_numbers
from robonb.viz.signals import LEFT, RIGHT

pytestmark = pytest.mark.full
HOSTILE = "</script><img src=x onerror=\"document.title='ran'\"> $a$"
NO_NEWS = "config/lab/user-settings/@jupyterlab/apputils-extension/notification.jupyterlab-settings"


class Lab:
    """A JupyterLab server on a folder, and a browser."""

    def __init__(self, folder, address, token, browser):
        self.folder, self.address, self.token, self.browser = folder, address, token, browser
        self.foreign_requests, self.script_errors = [], []

    def open(self, name):
        page = self.browser.new_page(viewport={"width": 1400, "height": 1200})
        page.route(lambda url: not url.startswith(self.address), self._refuse)
        page.on("pageerror", lambda error: self.script_errors.append(error.stack))
        page.goto(f"{self.address}doc/workspaces/{secrets.token_hex(4)}/tree/{name}?token={self.token}")
        page.wait_for_selector(".jp-Notebook .jp-Cell", timeout=60_000)
        page.wait_for_function("jupyterapp.shell.currentWidget?.sessionContext?.kernelDisplayStatus === 'idle'")
        return page

    def _refuse(self, route):
        self.foreign_requests.append(route.request.url)
        route.abort()

    def run(self, notebook):
        name = f"{secrets.token_hex(4)}.ipynb"
        nbformat.write(notebook, self.folder / name)
        page = self.open(name)
        page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells').then(() => null)")
        assert not page.locator("[data-mime-type='application/vnd.jupyter.error']").all_inner_texts()
        return page


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder, home, token = tmp_path_factory.mktemp("lab"), tmp_path_factory.mktemp("home"), secrets.token_hex()
    write_json(home / NO_NEWS, {"fetchNews": "false", "checkForUpdates": False})
    scripts = Path(sys.executable).parent
    environment = os.environ | {
        f"JUPYTER_{name.upper()}_DIR": str(home / name) for name in ("config", "data", "runtime")
    }
    environment |= {"PATH": f"{scripts}{os.pathsep}{os.environ['PATH']}", "JUPYTER_TOKEN": token, "TMPDIR": str(home)}
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--expose-app-in-browser"]
    options += ["--LabApp.extension_manager=readonly"]  # the default one asks PyPI
    with open(home / "log", "w") as log:
        server = subprocess.Popen([scripts / "jupyter-lab", *options], cwd=folder, env=environment, stderr=log)
    try:
        deadline = time.monotonic() + 60
        while not list(home.glob("runtime/jpserver-*-open.html")):
            assert server.poll() is None and time.monotonic() < deadline, (home / "log").read_text()
            time.sleep(0.1)
        address = json.loads(next(home.glob("runtime/jpserver-*.json")).read_text())["url"]
        assert shutil.which("chromium"), "These tests need Chromium: apt-get install chromium"
        with sync_playwright() as playwright:
            quiet = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
            yield Lab(folder, address, token, browser)
            browser.close()
    finally:
        server.terminate()
        server.wait(30)


def notebook_of(*sources):
    notebook = nbformat.read(REPO / "nbs/explore.ipynb", 4)
    notebook.cells = [nbformat.v4.new_code_cell(source) for source in sources]
    return notebook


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
    notebook = nbformat.read(REPO / "nbs/explore.ipynb", 4)
    [parameters] = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", [])]
    parameters.source += f"\ndataset_path, episode = {str(root)!r}, 1"
    page = lab.run(notebook)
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
