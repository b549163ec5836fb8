import ast
import inspect
import json
import re
from contextlib import nullcontext, suppress

import nbformat
import pytest
from support.helpers import REPO, assert_holds, contents, read_lines, read_meta, with_dropouts
from support.jobs import last_line, run_job, shown_as

import robonb as rb
from robonb.launch.typed_names import refuse_misspelt

JOBS = {"check": "check", "clean": "clean", "convert": "convert", "droid": "prepare_droid", "oxe": "export_oxe"}
JOBS |= {"latents": "encode_latents", "samples": "export_samples"}
RUN = "result = rb.clean(**job.arguments(globals()))"


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.extras] * (JOBS[name] != name)) for name in JOBS]
)
def test_a_jobs_parameters_are_its_functions(name):
    cells = json.loads((REPO / f"nbs/{name}.ipynb").read_text())["cells"]
    [cell] = [cell for cell in cells if "parameters" in cell["metadata"].get("tags", [])]
    offered = {node.target.id: ast.literal_eval(node.value) for node in ast.parse("".join(cell["source"])).body}
    taken = inspect.signature(getattr(rb, JOBS[name])).parameters.values()
    assert offered == {
        one.name: None if one.default is one.empty else one.default for one in taken if one.name != "executor"
    }


def test_job_notebooks_import_only_what_is_documented():
    manual = (REPO / "docs/jobs.md").read_text()
    for path in REPO.glob("nbs/*.ipynb"):
        cells = [cell["source"] for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code"]
        code = "\n".join("".join(lines) for lines in cells)
        assert re.findall(r"(?m)^ *(?:from|import) robonb.*", code) == [
            "import robonb as rb",
            "from robonb import jobs",
        ]
        assert not [
            name
            for name in re.findall(r"\bjobs\.(\w+)", code)
            if f"`{name}" not in manual and f"jobs.{name}" not in manual
        ]


@pytest.mark.parametrize(
    ("later_cells", "refused"),
    [
        (["day = 'monday'\ndataset_path = f'in/{day}'"], None),
        (["dryrun = True"], "dryrun"),
        (["DRY_RUN: bool = True"], "DRY_RUN"),
        (["dataset_path, nowrite = 'in', True"], "nowrite"),
        (["dryrun = True", RUN], "dryrun"),  # running the job's cell again is no way around it
        (["nowrite = True", RUN], "nowrite"),
        (["dryrun = True", RUN, "del dryrun"], None),
        ([RUN, "lengths = [1]", "not python ("], None),
        ([RUN, "dryrun = True"], "dryrun"),
    ],
)
def test_a_name_that_is_set_for_nothing_is_refused(later_cells, refused):
    [parameters] = [cell for cell in nbformat.read(REPO / "nbs/clean.ipynb", 4).cells if cell.metadata.get("tags")]
    kernel = {"In": ["earlier = 1", parameters.source, *later_cells, RUN], "earlier": 1}
    exec("from typing import Optional, Union", kernel)
    for cell in kernel["In"]:
        with suppress(NameError, SyntaxError):
            exec(cell, kernel)
    with pytest.raises(rb.ParameterError, match=f"Unknown parameter '{refused}'") if refused else nullcontext():
        refuse_misspelt(kernel, inspect.signature(rb.clean).parameters)


def test_every_link_to_a_notebook_or_a_page_leads_somewhere():
    pages = [*REPO.glob("*.md"), *REPO.glob("docs/*.md"), *REPO.glob("nbs/**/*.ipynb")]
    pages = [page for page in pages if ".ipynb_checkpoints" not in page.parts]
    links = [(page, link) for page in pages for link in re.findall(r"\]\(([\w./]+\.(?:ipynb|md))", page.read_text())]
    assert links and not [(page.name, link) for page, link in links if not (page.parent / link).exists()]


def test_notebooks_are_committed_without_outputs():
    notebooks = [path for path in REPO.glob("nbs/**/*.ipynb") if ".ipynb_checkpoints" not in path.parts]
    cells = [(path.name, cell) for path in notebooks for cell in json.loads(path.read_text())["cells"]]
    assert cells and not [name for name, cell in cells if cell.get("outputs")]


def test_clean_from_a_terminal(tmp_path):
    root, kept = with_dropouts(tmp_path / "recordings/$monday_$", tasks=["<script>alert(1)</script>"])
    before = contents(root)
    code, shown, outputs = run_job(
        "clean",
        tmp_path,
        "-p",
        "dataset_path",
        "recordings/$monday_$",
        "-p",
        "in_place",
        "false",
        "-p",
        "format",
        "3.0",
    )
    assert code == 0 and "Wrote 3 episodes (94 frames) as LeRobot v3.0" in shown and "Stale frames: 11 of 105" in shown
    assert "robonb's defaults: dataset_path='recordings/$monday_$', format=3.0" in shown
    assert_holds(f"{root}_cleaned", kept)
    assert contents(root) == before
    markup = "".join(shown_as(outputs, "text/html"))
    assert "frames with a zero pose" in markup and "&lt;script&gt;" in markup and "<script>" not in markup
    assert len(shown_as(outputs, "image/png")) == len(shown_as(outputs, "image/jpeg")) == 1


@pytest.mark.parametrize(
    ("options", "line"),
    [
        (["-p", "dataset_path", "in", "-p", "dryrun", "True"], "Unknown parameter 'dryrun'. Did you mean 'dry_run'?"),
        (["-p", "datset_path", "in"], "Did you mean 'dataset_path'?"),
        (["-p", "dataset_path", ""], "dataset_path: the path is an empty string."),
        (["-p", "dataset_path", "2024_01_05"], "use `-r` in place of `-p`."),
    ],
)
def test_a_bad_parameter_ends_in_one_line_before_any_work(tmp_path, options, line):
    with_dropouts(tmp_path / "in")
    code, shown, _ = run_job("clean", tmp_path, *options)
    assert code == 1 and last_line(shown).startswith("ParameterError: ") and last_line(shown).endswith(line)
    assert not [*tmp_path.glob("*_cleaned"), *tmp_path.glob("robonb-demo*")]


def test_the_demo_gives_what_isaac_groot_needs(tmp_path):
    code, shown, outputs = run_job("clean", tmp_path)
    assert "Recording: 100%" in shown and not [output for output in outputs if output.get("name") == "stderr"]
    assert code == 0 and "generated demo" in shown and "1 discarded, 1 with no frame left" in shown
    [root] = tmp_path.glob("robonb-demo-*/teleop_cleaned")
    info, stats, modality = (read_meta(root, name) for name in ("info", "stats", "modality"))
    assert [line["length"] for line in read_lines(root / "meta/episodes.jsonl")] == [300, 275, 325, 245]
    for name, feature in info["features"].items():
        if "float" in feature["dtype"]:
            assert {len(stats[name][key]) for key in ("mean", "std", "min", "max", "q01", "q99")} == set(
                feature["shape"]
            )
    assert (
        modality == read_meta(root.with_name("teleop"), "modality") and info["script_config"]["control_frequency"] == 50
    )
