"""The tables and pictures of the jobs' reports."""

import re
import shutil
import warnings

import numpy as np
import pandas as pd
import pytest
from support.helpers import editing, with_dropouts

import robonb as rb
from robonb.demo.numbered import numbered_dataset, read_numbers
from robonb.viz.reports import sheets
from robonb.viz.reports.clean import frames_around_cuts, timeline
from robonb.viz.reports.convert import edited_cameras
from robonb.viz.tables import counters, table


def page_of(shown):
    return shown._repr_html_() if hasattr(shown, "_repr_html_") else shown._repr_mimebundle_()["text/html"]


def words_on(shown):
    return re.sub(r"<[^>]*>", " ", page_of(shown).replace("<wbr>", ""))


@pytest.fixture(scope="module")
def cleaned(tmp_path_factory):
    root, _ = with_dropouts(tmp_path_factory.mktemp("reports") / "in", info={"discarded_episode_indices": [1]})
    return rb.clean(root)


def test_reports_use_words_and_put_the_reason_first(cleaned):
    for shown in (table(cleaned.episodes), counters(cleaned.counters), counters(cleaned.frame_counts)):
        assert "_" not in words_on(shown)
    headings, _, discarded, _ = (line.split(" | ") for line in table(cleaned.episodes).text.splitlines()[:4])
    assert (headings[0], discarded[0]) == ("outcome", "discarded")


@pytest.mark.parametrize("rows", [1, 3])
def test_a_wide_table_loses_columns_but_no_value(rows):
    frame = pd.DataFrame({"name": list("abc")[:rows]} | {f"c{at}": f"value{at}x" for at in range(30)})
    shown = table(frame.assign(status="missing"))
    assert shown.markup.count("<th ") <= 13 and shown.text.startswith("status | name")
    assert all(f"value{at}x" in words_on(shown) for at in range(30))


@pytest.mark.parametrize("in_place", [False, True])
def test_a_cut_shows_its_own_frames_between_those_that_stay(tmp_path, in_place):
    root, _ = with_dropouts(tmp_path / "in", [20, 20, 20, 3], [(8, 15), (0, 5), (19, 20), (0, 3)])
    groups = frames_around_cuts(rb.clean(root, in_place=in_place)).groups
    numbers = [read_numbers(np.stack([one.frame for one in group.frames])) for group in groups]
    assert numbers == [[7, 8, 11, 14, 15], [1000, 1002, 1004, 1005], [2018, 2019], [3000, 3001, 3002]]
    assert [one.marked for one in groups[0].frames] == [False, True, True, True, False]
    assert [one.caption for one in groups[2].frames] == ["kept: frame 18", "removed: frame 19"]
    assert groups[0].title == "Zero pose: 7 frames (0.23 s) removed from in episode 0"


def test_removed_frames_are_never_taken_from_a_source_that_changed_since(tmp_path):
    root, _ = with_dropouts(tmp_path / "in", [20], [(8, 12)])
    result = rb.clean(root)
    rb.clean(root, in_place=True)
    [group] = frames_around_cuts(result).groups
    assert not any(one.marked for one in group.frames) and "can no longer be read" in group.title


def test_the_timeline_draws_nothing_green(tmp_path):
    motion = np.r_[[0.0] * 20, 1:21]
    root = numbered_dataset(
        tmp_path / "in", [40], cameras=[], columns=[{"action": motion, "observation.state": motion}]
    )
    red, green, blue = np.asarray(timeline(rb.clean(root, trim_idle="start", dry_run=True)).image, int).T
    assert (red > green + 80).sum() > 1000 and not (green > np.maximum(red, blue) + 10).any()


def test_names_in_chinese_are_drawn_by_the_browser(tmp_path):
    root, _ = with_dropouts(tmp_path / "周一", [12], [(4, 6)], cameras=["observation.images.顶部"], tasks=["拿起杯子"])
    with editing(root / "meta/info.json") as info:
        info["features"]["action"]["names"] = ["肩", "<b>肘"]
    result = rb.clean(root, height=32)
    batch = {"observation": dict.fromkeys(["image", "wrist_image"], np.zeros((1, 8, 8, 3), np.uint8))}
    batch |= {"step_id": [b"a--3"], "prompt": ["拿起杯子".encode()]}
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # matplotlib warns of each character that its font lacks
        assert "周一 0" in words_on(timeline(result)) and "周一 episode 0" in words_on(frames_around_cuts(result))
        assert "顶部" in words_on(edited_cameras(result)) and "step 3: 拿起杯子" in words_on(sheets.batch_sheet(batch))
        player = rb.show(rb.open_dataset(root)[0])
    assert {"顶部", "肩", "<b>肘"} <= {label.text for label in player.picture.labels}
    assert "&lt;b&gt;肘" in words_on(player.html) and "<b>肘" not in player.html.markup


def test_an_empty_result_says_so(tmp_path):
    root = numbered_dataset(tmp_path / "in", [3], cameras=[])
    result = rb.clean(root)
    blind = rb.clean(with_dropouts(tmp_path / "blind", cameras=[])[0])
    sentences = [
        (table(result.cuts), "There are none."),
        (table(pd.DataFrame(), empty="No segment was skipped."), "No segment was skipped."),
        (frames_around_cuts(result), "No frames were cut"),
        (frames_around_cuts(blind), "no camera"),
        (edited_cameras(result), "No camera's"),
        (sheets.reconstruction_sheet({}), "nothing to reconstruct"),
        (sheets.batch_sheet({"step_id": []}), "no samples"),
        (sheets.stats_table({}), "No statistics"),
        (sheets.task_counts([]), "No clip"),
        (sheets.clip_sheet([], tmp_path), "No clip"),
        (rb.show(rb.open_dataset(root)[:0]).html, "no episode to show"),
    ]
    for shown, sentence in sentences:
        assert sentence in repr(shown) and not re.search("<table|<img", page_of(shown))


@pytest.mark.extras
@pytest.mark.full
def test_scores_without_a_scored_video_say_so(tmp_path):
    from robonb.stages.samples.score import Scores
    from robonb.viz.reports.samples import result_picture

    rows = pd.DataFrame({"name": ["a/policy/0"], "status": ["missing"], "psnr": [np.nan]})
    assert "No video could be scored" in repr(result_picture(Scores(rows, tmp_path, tmp_path)))


@pytest.mark.full
def test_the_widest_reports_fit_a_page_of_900_pixels(tmp_path):
    from playwright.sync_api import sync_playwright

    root, _ = with_dropouts(tmp_path / "2027-01-04_kitchen_left_arm_teleoperation", tasks=["pick up the cup " * 9])
    result = rb.clean(root)
    headings = [*result.episodes, "output", "skipped_by_stride", "without_video", "left_out_with_episode"]
    widest = pd.DataFrame(dict.fromkeys(headings, (1234, 0)))
    widest = widest.assign(outcome=["discarded", "cut"], source=[root.name, "b"], task=result.episodes["task"][0])
    shown = [table(widest), table(result.episodes), table(result.overview), frames_around_cuts(result), rb.check(root)]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 900, "height": 900})
        page.set_content(f'<!doctype html><body style="margin:0;font:13px sans-serif">{"".join(map(page_of, shown))}')
        edges = page.evaluate(
            "[...document.querySelectorAll('table, img')].map(one => one.getBoundingClientRect().right)"
        )
        browser.close()
    assert len(edges) > 4 and max(edges) <= 900
