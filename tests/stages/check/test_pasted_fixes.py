"""Every call in a check's report runs as it is shown, says what it did, and leaves room for the others."""

import html
import os
import re

import numpy as np
import pytest
from support.helpers import CAMERA, table_path, video_path

import robonb as rb
from robonb.demo.numbered import numbered_dataset


def calls_in(result):
    """What a user copies from the page. Each begins with the import that a new kernel lacks."""
    cells = [html.unescape(call) for call in re.findall(r"<code[^>]*>(.*?)</code>", result._repr_html_())]
    assert all(cell.startswith("import robonb as rb; ") for cell in cells)
    return [cell.partition("; ")[2] for cell in cells]


def with_several_faults(root):
    """An error, a warning that costs an episode, a wrong total, and no modality.json."""
    forces = [{"force": np.array([1, value, 3], np.float32)} for value in (2, 2, np.nan, 2)]
    numbered_dataset(root, [3] * 4, columns=forces, info={"total_frames": 99})
    video_path(root, 1).unlink()
    return root


@pytest.mark.parametrize("is_view", [False, True], ids=["path", "view"])
def test_all_fixes_run_one_after_another(tmp_path, monkeypatch, is_view):
    monkeypatch.chdir(tmp_path)
    root = with_several_faults(tmp_path / "周一's <$set>")
    names = {"rb": rb}
    if is_view:
        names["ds"] = rb.open_dataset(root).relabel("pour")
    result = rb.check(names.get("ds", root))
    calls = calls_in(result)
    offered = {result.fix, *(one.fix for one in [*result.findings, *result.verdicts.values()])}
    assert set(calls) == offered - {None} and len(calls) >= 5 and all(call in result.summary() for call in calls)

    written = {call: eval(call, names) for call in calls}
    assert len({os.fspath(one) for one in written.values()}) == len(calls)
    for one in written.values():
        assert repr(one).startswith("Wrote ") and os.fspath(one) in repr(one).splitlines()[0]
    for finding in result.findings:
        assert finding.code not in {one.code for one in rb.check(written[finding.fix]).findings}
    for trainer, verdict in result.verdicts.items():
        assert rb.check(written[verdict.fix]).verdicts[trainer].ok


def test_the_fix_for_groot_writes_modality_json_as_part_of_the_dataset(tmp_path):
    call = rb.check(numbered_dataset(tmp_path / "in", [3])).verdicts["Isaac-GR00T"].fix
    written = rb.open_dataset(eval(call, {"rb": rb}))
    assert "with_info" in call and written.name == "in_groot"
    assert written.modality["video"] == {"top": {"original_key": CAMERA}}


def test_fixes_for_views_of_two_datasets_do_not_collide(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    views = [rb.open_dataset(numbered_dataset(tmp_path / day, [3, 3], cameras=[]))[1:] for day in ("a", "b")]
    calls = [rb.check(view).verdicts["lerobot v3.0"].fix for view in views]
    written = [eval(call, {"rb": rb, "ds": view}).path.name for call, view in zip(calls, views, strict=True)]
    assert written == ["a_view_v30", "b_view_v30"]


def test_a_fix_for_a_read_only_place_writes_to_the_working_directory(tmp_path, monkeypatch):
    root = numbered_dataset(tmp_path / "archive/in", [3], cameras=[])
    monkeypatch.chdir(tmp_path)
    with monkeypatch.context() as patch:  # permissions do not bind a test that runs as root
        patch.setattr(os, "access", lambda path, mode: path != root.parent)
        call = rb.check(root).verdicts["lerobot v3.0"].fix
    assert eval(call, {"rb": rb}).output_path == tmp_path / "in_v30"


def test_a_report_begins_with_the_cause_or_says_that_there_is_none(tmp_path):
    root = numbered_dataset(tmp_path / "in", [3, 3], cameras=[])
    sound = rb.check(rb.convert(root))
    assert "Nothing wrong was found" in sound.summary() and "Nothing wrong was found" in sound._repr_html_()
    table_path(root, 1).unlink()
    assert rb.check(root).summary().splitlines()[1] == "error     Files are missing (missing-file)"


@pytest.mark.full
def test_a_fix_for_a_private_bucket_has_the_checks_credentials(tmp_path, monkeypatch):
    from support.s3 import s3_server

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with s3_server() as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        url = server.upload(numbered_dataset(tmp_path / "source/monday", [3], cameras=[]), "monday", "private")
        (tmp_path / "key.json").write_text(server.credentials())
        call = rb.check(url, credentials="key.json").verdicts["lerobot v3.0"].fix
        assert call.endswith("key.json')") and eval(call, {"rb": rb}).output_path == tmp_path / "monday_v30"
