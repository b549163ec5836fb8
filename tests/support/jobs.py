"""Running a job notebook as a user does: papermill, in a terminal."""

import ast
import os
import pty
import re
import subprocess
import sys
import termios
from contextlib import suppress
from pathlib import Path

import nbformat

from support.helpers import REPO


def run_job(name, folder, *options):
    """The exit code, what the terminal showed, and the report's outputs."""
    scripts = Path(sys.executable).parent
    command = [scripts / "papermill", REPO / f"nbs/{name}.ipynb", *map(str, options), "report.ipynb"]
    environment = os.environ | {"PATH": f"{scripts}{os.pathsep}{os.environ['PATH']}", "TMPDIR": str(folder)}
    del environment["PYTEST_CURRENT_TEST"]  # ipykernel treats its output differently when it sees this
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (40, 120))
    process = subprocess.Popen(command, cwd=folder, env=environment, stdin=terminal, stdout=terminal, stderr=terminal)
    os.close(terminal)
    shown = b""
    with suppress(OSError):  # how a terminal says that it was closed
        while chunk := os.read(screen, 4096):
            shown += chunk
    os.close(screen)
    code = process.wait()
    cells = nbformat.read(folder / "report.ipynb", 4).cells
    return code, shown.decode(), [output for cell in cells for output in cell.get("outputs", [])]


def shown_as(outputs, media_type):
    return [output["data"][media_type] for output in outputs if media_type in output.get("data", {})]


def last_line(shown):
    return re.sub(r"\x1b\[[\d;]*m", "", shown).strip().splitlines()[-1]  # Python 3.13 colours its tracebacks


def run_cells(name, **parameters):
    """Run a job notebook in this process, which is far quicker. Returns its variables and all that it showed."""
    shown = []
    namespace = {"display": lambda *values: shown.extend(values)}
    for cell in nbformat.read(REPO / f"nbs/{name}.ipynb", 4).cells:
        if cell.cell_type != "code":
            continue
        body = ast.parse(cell.source).body
        last = body.pop() if isinstance(body[-1], ast.Expr) else None
        exec(compile(ast.Module(body, []), name, "exec"), namespace)
        if last:
            shown.append(eval(compile(ast.Expression(last.value), name, "eval"), namespace))
        if "parameters" in cell.metadata.get("tags", []):
            assert parameters.keys() <= namespace.keys()
            namespace |= parameters
    shown = [value for value in shown if value is not None]
    for value in shown:  # as a notebook renders them, but without hiding an error
        for method in ("_repr_mimebundle_", "_repr_html_", "__repr__"):
            getattr(value, method, str)()
    return namespace, shown
