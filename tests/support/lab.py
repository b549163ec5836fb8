"""JupyterLab on loopback, in headless Chromium."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import nbformat
from playwright.sync_api import sync_playwright

from robonb.core.storage import write_json
from support.helpers import REPO

NO_NEWS = "config/lab/user-settings/@jupyterlab/apputils-extension/notification.jupyterlab-settings"


def outputs_of(page, kind):
    """The outputs of one kind, from the notebook's model, since the page holds only the cells that are in view."""
    cells = page.evaluate("jupyterapp.shell.currentWidget.model.toJSON().cells")
    return [output for cell in cells for output in cell.get("outputs", []) if output["output_type"] == kind]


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

    def run(self, notebook, folder=".", may_fail=False):
        name = f"{folder}/{secrets.token_hex(4)}.ipynb".removeprefix("./")
        nbformat.write(notebook, self.folder / name)
        page = self.open(name)
        page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells').then(() => null, () => null)")
        assert may_fail or not outputs_of(page, "error")
        return page


@contextmanager
def running_lab(folder, home):
    token = secrets.token_hex()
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


def job_notebook(name, typed=""):
    """A job's notebook, with some lines typed at the end of its parameters cell."""
    notebook = nbformat.read(REPO / f"nbs/{name}.ipynb", 4)
    [parameters] = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", [])]
    parameters.source += f"\n{typed}"
    return notebook
