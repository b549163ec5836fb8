"""The commands at the end of the summary, pasted into a shell, against a Hub on this machine."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub.utils import validate_repo_id
from local_hub import local_hub
from support.tiny_models import tiny_sentence_model

import robonb as rb
from robonb.demo.numbered import numbered_dataset
from robonb.stages.oxe.route import repository_name, route_to_robometer
from robonb.stages.oxe.table import PARQUET

HERE = Path(__file__).parent
ODD_NAME = 'Monday\'s "clips" $(touch ran) `touch ran` *\n数据'


def paste(commands, folder, hub_url, **variables):
    (folder / "bin").mkdir(parents=True)
    stand_in = shlex.join([sys.executable, str(HERE / "robometer_stand_in.py")])
    (folder / "bin/uv").write_text(f'#!/bin/sh\nexec {stand_in} "$@"\n')
    (folder / "bin/uv").chmod(0o755)
    switches = ["HF_HUB_DISABLE_XET", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_UPDATE_CHECK"]
    environment = dict.fromkeys(switches, "1") | {
        "PATH": os.pathsep.join([str(folder / "bin"), str(Path(sys.executable).parent), os.defpath]),
        "HOME": str(folder),
        "TMPDIR": str(folder),
        "HF_ENDPOINT": hub_url,
        "HF_TOKEN": "for-the-test",
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "HTTPS_PROXY": hub_url,  # so no request can leave the machine
    }
    return subprocess.run(
        ["bash", "-ec", commands], cwd=folder, env=environment | variables, capture_output=True, text=True, timeout=200
    )


@pytest.mark.full
@pytest.mark.parametrize(
    ("folder", "name", "role"), [("my data/robometer", "OXE_Toy", "train"), (ODD_NAME, "oxe_toy_eval", "eval")]
)
def test_the_pasted_commands_reach_every_clip(tmp_path, folder, name, role):
    source, output = rb.open_dataset(numbered_dataset(tmp_path / "in", [5, 7])), tmp_path / folder
    options = {"text_model": tiny_sentence_model(tmp_path / "model"), "shortest_edge_size": 64}
    rb.export_oxe(source[:1], "oxe_another", output, **options)
    rows = rb.export_oxe(source, name, output, split="train", **options)
    (output / "private").mkdir()
    (output / "private" / PARQUET).write_text("mine")
    commands = rows.summary().partition("paste this in Robometer's folder:\n")[2]
    with local_hub() as hub:
        done = paste(commands, tmp_path / "shell", hub.url, HF_USER="someone")
    assert done.returncode == 0, done.stderr
    assert hub.created["type"] == "dataset" and (hub.created.get("private") or hub.created["visibility"] == "private")
    assert sorted(hub.files) == ["README.md", f"oxe_another/{PARQUET}", f"{name.lower()}/{PARQUET}"]
    found = json.loads((tmp_path / "shell/processed_datasets/found.json").read_text())
    assert found == {rows[0]["id"]: [role, 5], rows[1]["id"]: [role, 7]} and not list(tmp_path.rglob("ran"))


def test_nothing_is_sent_without_a_user(tmp_path):
    commands = route_to_robometer(tmp_path, "oxe_toy", ["oxe_toy"]).partition("\n")[2]
    with local_hub() as hub:
        done = paste(commands, tmp_path / "shell", hub.url)
    assert done.returncode != 0 and "HF_USER" in done.stderr and hub.repository is None


@pytest.mark.parametrize("name", [ODD_NAME, "", "数据", "a--b..c", ".hidden-", "clips.git", "x" * 95 + "-long"])
def test_any_folder_gives_a_name_that_the_hub_takes(name):
    validate_repo_id(f"someone/{repository_name(Path('/') / name)}")


def test_the_manual_shows_the_summarys_commands():
    commands = route_to_robometer(Path("/data/robometer"), "oxe_viola", ["oxe_viola"]).partition("\n")[2]
    assert commands in (HERE.parents[2] / "docs/oxe.md").read_text()
