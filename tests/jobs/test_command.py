"""`robonb JOB`, `robonb init` and what they say."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.helpers import REPO, assert_holds, contents, video_path, with_dropouts

import robonb as rb
from robonb.cli import main
from robonb.core.manifest import write_manifest
from robonb.demo.numbered import numbered_dataset
from robonb.launch.catalogue import JOBS, settings_line

EVERY_JOB = [pytest.param(name, marks=[pytest.mark.extras] if job.extras else []) for name, job in JOBS.items()]


@pytest.fixture
def robonb(tmp_path, monkeypatch, capsys):
    """Runs a command in this process, and gives its exit code and all that it printed."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        try:
            main(line.split())
            code = 0
        except SystemExit as exit:
            code = exit.code
        printed = "".join(capsys.readouterr())
        return (1, printed + code) if isinstance(code, str) else (code, printed)

    return run


def test_the_installed_command_ends_with_one_error_line(tmp_path):
    def run(*words):
        command = [Path(sys.executable).with_name("robonb"), *words]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert run("--version").stdout.strip() == rb.__version__
    failed = run("check", "absent")
    assert failed.returncode == 1 and re.fullmatch(r"ParameterError: There is no folder .*absent\.\n", failed.stderr)


def test_clean_takes_values_as_they_are_typed(robonb, tmp_path):
    _, kept = with_dropouts(tmp_path / "2024_01_05")
    code, printed = robonb("clean 2024_01_05 --output-path 007 --format 3.0 --in_place false --num-workers 2")
    assert code == 0 and "output_path='007'" in printed and "in_place" not in printed
    assert_holds(tmp_path / "007", kept)
    assert rb.open_dataset("007").format == "v3.0"


@pytest.mark.parametrize("flag", ["--dry-run", "--dry_run true", "--dry-run True", "--dry-run=true"])
def test_a_dry_run_writes_nothing(robonb, tmp_path, flag):
    numbered_dataset(tmp_path / "in")
    assert robonb(f"convert {flag} in")[0] == 0 and [path.name for path in tmp_path.iterdir()] == ["in"]


def test_a_second_path_is_an_input_and_never_the_output(robonb, tmp_path):
    numbered_dataset(tmp_path / "monday", [4])
    before = contents(numbered_dataset(tmp_path / "tuesday", [5, 6]))
    assert robonb("convert monday tuesday --overwrite")[0] == 1
    assert robonb("convert monday tuesday --output-path week --relabel lift")[0] == 0
    assert contents(tmp_path / "tuesday") == before and list(map(len, rb.open_dataset("week"))) == [4, 5, 6]
    assert robonb("check monday tuesday") == (
        1,
        "ParameterError: check takes one input, but got monday, tuesday. Give other paths by name.",
    )


@pytest.mark.parametrize(
    ("options", "code", "cause"),
    [
        ("--dryrun", 2, "Did you mean --dry-run?"),
        ("--stride 1.5 --actions last", 1, "stride: it must be a whole number"),
        ("--seed 1.5 --val-fraction 0.5", 1, "seed: "),
        ("--trim-idle middle", 1, "trim_idle: "),
        ("--episodes 7", 1, "7"),
        ("out", 1, "give it as --output-path"),
        ("--output-path", 2, "--output-path"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(robonb, tmp_path, options, code, cause):
    numbered_dataset(tmp_path / "in")
    got, printed = robonb(f"convert in {options}")
    assert got == code and cause in printed and len(printed.splitlines()) == 1
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_check_and_explore_report_damage(robonb, tmp_path):
    root = numbered_dataset(tmp_path / "in")
    assert robonb("check in --deep")[0] == 0
    video_path(root, 1).write_bytes(b"")
    code, printed = robonb("check in --json-path found.json")
    assert code == 1 and printed.splitlines()[-1].startswith("CheckError: ") and (tmp_path / "found.json").exists()
    assert "Profiled 3 of 3 episodes: 1 damaged." in robonb("explore in")[1]


@pytest.mark.extras
def test_sizes_and_dictionaries_can_be_typed(robonb, tmp_path):
    numbered_dataset(tmp_path / "in", [40])
    code, printed = robonb("samples in --output-dir out --num-samples 1 --dataset-kwargs {'chunk_length':4}")
    assert code == 0 and list(tmp_path.glob("out/**/*.mp4")), printed
    for typed, shape in (("32", (3, 32, 32)), ("32,48", (3, 32, 48))):
        assert shape in [getattr(value, "shape", None) for value in rb.FrameDataset("in", size=typed)[0].values()]


@pytest.mark.parametrize("name", EVERY_JOB)
def test_help_names_every_option(robonb, name):
    code, printed = robonb(f"{name} --help")
    parameters = set(inspect.signature(JOBS[name].function()).parameters) - {"executor", "episode", "signals"}
    assert code == 0 and not [one for one in parameters if f"--{one.replace('_', '-')}" not in printed]


def test_a_summary_shows_no_secret_of_a_url():
    line = settings_line(rb.convert, {"edits": "https://me:secret@host/edits.yaml?signature=secret"})
    assert line.endswith("edits='https://host/edits.yaml'")


@pytest.mark.parametrize(
    ("name", "extras"), [("oxe", "rlds,models"), ("droid", "rlds"), ("latents", "models"), ("samples", "torch")]
)
def test_a_job_names_its_extra(tmp_path, name, extras):
    script = f"""
import sys
from robonb.core import extras
sys.modules.update(dict.fromkeys(package for packages in extras._PACKAGES.values() for package in packages))
import robonb as rb
from robonb import cli, jobs
function = cli.JOBS["{name}"].function_name.partition(":")[2]
for start in (lambda: getattr(rb, function), lambda: jobs.Job("{name}").arguments({{}})):
    try:
        start()
    except rb.RobonbError as error:
        print(error)
cli.main(["{name}"])
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    lines = (done.stdout + done.stderr).splitlines()
    assert len(lines) == 3 and all(line.endswith(f"Run: pip install 'robonb[{extras}]'") for line in lines), lines


def test_update_replaces_notebooks_and_loses_no_edit(robonb, tmp_path):
    assert robonb("init")[0] == 0
    folder = tmp_path / "nbs"
    (folder / "check.ipynb").write_text("an older robonb's")
    write_manifest(folder, [path.name for path in folder.glob("*.ipynb")])
    for path in (folder / "clean.ipynb", folder / "mine.ipynb", tmp_path / "settings.ini"):
        path.write_text("edited")
    assert "--update" in robonb("init")[1] and (folder / "check.ipynb").read_text() == "an older robonb's"

    code, printed = robonb("init --update")
    [aside] = tmp_path.glob("nbs.removed-*")
    assert code == 0 and f"{aside}: clean.ipynb" in printed
    assert {path.name: path.read_text() for path in aside.iterdir()} == {"clean.ipynb": "edited"}
    assert all((folder / path.name).read_bytes() == path.read_bytes() for path in REPO.glob("nbs/*.ipynb"))
    assert (folder / "mine.ipynb").read_text() == (tmp_path / "settings.ini").read_text() == "edited"
    assert "Replaced" not in robonb("init --update")[1]
