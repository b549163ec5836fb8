"""The job notebooks, edited and run by a person in JupyterLab."""

import pytest
from playwright.sync_api import expect
from support.helpers import assert_holds, with_dropouts
from support.lab import job_notebook, outputs_of, running_lab

from robonb.cli import main

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with running_lab(tmp_path_factory.mktemp("lab"), tmp_path_factory.mktemp("home")) as lab:
        main(["init", str(lab.folder)])
        yield lab


def test_paths_go_from_the_root_and_the_summary_is_in_sight(lab):
    _, kept = with_dropouts(lab.folder / "my_set")
    page = lab.run(job_notebook("clean", 'dataset_path = "my_set"\noutput_path = "out"\ncrf = 20'), "nbs")
    assert_holds(lab.folder / "out", kept)
    summaries = page.locator(".jp-OutputArea-output", has_text="dataset_path='my_set', output_path='out', crf=20")
    cells = page.evaluate("jupyterapp.shell.currentWidget.model.toJSON().cells")
    assert "crf=20" in cells[-1]["outputs"][0]["data"]["text/plain"]
    page.evaluate("jupyterapp.shell.currentWidget.content.scrollToItem(0)")
    expect(summaries.first).to_be_in_viewport(timeout=30_000)
    assert not (lab.folder / "nbs/out").exists()


def test_a_misspelt_parameter_writes_nothing(lab):
    with_dropouts(lab.folder / "other")
    page = lab.run(job_notebook("clean", 'dataset_path = "other"\ndryrun = True'), "nbs", may_fail=True)
    [error] = outputs_of(page, "error")
    assert error["traceback"] == ["ParameterError: Unknown parameter 'dryrun'. Did you mean 'dry_run'?"]
    assert not list(lab.folder.rglob("other_cleaned"))


@pytest.mark.parametrize("name", ["clean", "droid", "oxe", "latents", "samples"])
def test_a_demo_shows_nothing_red_and_finishes_its_bars(lab, name):
    streams = outputs_of(lab.run(job_notebook(name), "nbs"), "stream")
    assert not [stream["text"] for stream in streams if stream["name"] == "stderr"]
    lines = [line.split("\r")[-1] for stream in streams for line in stream["text"].split("\n")]
    assert all("100%|" in line for line in lines if "%|" in line)
