"""Appending, arrays, facts and carried files, used together."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.helpers import add_column, contents, encoded, read_meta

import robonb as rb
from robonb.demo.numbered import numbered_dataset


def takes(seed, count=1, **more):
    """Episodes with the columns of a numbered dataset."""
    random = np.random.default_rng(seed)
    columns = (
        {name: random.random((5, 2), np.float32) for name in ("observation.state", "action")} for _ in range(count)
    )
    return rb.from_episodes([one | more for one in columns], fps=30, task="pick")


def rows_only(root, lengths=(5, 5), **settings):
    return numbered_dataset(root, lengths, cameras=[], **settings)


@pytest.mark.parametrize("camera", ["observation.images.top", "observation.image"])
def test_appended_arrays_leave_the_first_inputs_images_as_they_are(tmp_path, camera):
    noise, big = np.random.default_rng(0).integers(0, 255, (5, 16, 16, 3), np.uint8), rows_only(tmp_path / "big")
    add_column(big, camera, {"dtype": "image", "shape": [16, 16, 3]}, lambda numbers: encoded(noise, "PNG"))
    assert "Added: 1 episode, after the 2 of big" in str(rb.convert([big, takes(0, **{camera: noise})], in_place=True))
    assert [np.array_equal(episode.frames(camera), noise) for episode in rb.open_dataset(big)] == [True] * 3


def test_arrays_are_known_by_their_content(tmp_path):
    draws = [[episode.episode_index for episode in takes(0, 10).split(0.3)[1]] for _ in range(3)]
    assert draws[0] == draws[1] == draws[2]
    big = rows_only(tmp_path / "big")
    rb.convert([big, takes(0)], in_place=True)
    with pytest.raises(rb.RobonbError, match=r"same command|both hold frames"):
        rb.convert([big, takes(0)], in_place=True)
    rb.convert([big, takes(1)], in_place=True)
    assert len(rb.open_dataset(big)) == 4


def test_a_renamed_recording_is_not_added_twice(tmp_path):
    big, today = rows_only(tmp_path / "big"), rows_only(tmp_path / "today", first=5000)
    rb.convert([big, today], in_place=True)
    rb.convert([big, rows_only(tmp_path / "more", first=9000)], in_place=True)
    with pytest.raises(rb.ParameterError, match="both hold frames"):
        rb.convert([big, today.rename(tmp_path / "monday")], in_place=True)


def test_a_first_input_that_is_shrunk_to_fit_is_set_aside(tmp_path):
    big, today = numbered_dataset(tmp_path / "big", [5]), numbered_dataset(tmp_path / "today", [5], first=5000)
    before, small = contents(big), rb.write_dataset(today, tmp_path / "small", size=(32, 48))
    edits = [{"map_frames": {"resize": {"height": 32, "width": 48}}, "only": "big"}]
    result = rb.convert([big, small], edits=edits, in_place=True)
    assert contents(result.parts[""].removed_path) == before and "Edits of big: map_frames" in str(result)


def test_another_inputs_scores_do_not_cost_a_file_of_that_name(tmp_path):
    big, today = rows_only(tmp_path / "big"), rows_only(tmp_path / "today", [5], first=5000)
    for root in (big, today):
        (root / "scores").mkdir()
    pq.write_table(pa.table({"grade": ["A", "B"]}), big / "scores/quality.parquet")
    scores = pa.table({"index": range(5), "episode_index": [0] * 5, "frame_index": range(5), "score": [0.1] * 5})
    pq.write_table(scores.replace_schema_metadata({"lerobot.scores.dataset": "{}"}), today / "scores/quality.parquet")
    removed = rb.convert([big, today], in_place=True).parts[""].removed_path
    assert pq.read_schema(removed / "scores/quality.parquet").names == ["grade"]


def test_facts_of_mixed_types_come_back_from_v3_as_they_were(tmp_path):
    view = rb.open_dataset(rows_only(tmp_path / "in")).annotate({"success": [False, 1], "grade": ["A", 2]})
    once = rb.write_dataset(view, tmp_path / "once", "v3.0")
    twice = rb.open_dataset(rb.write_dataset(once, tmp_path / "twice"))
    assert [episode.metadata for episode in twice] == [{"success": False, "grade": "A"}, {"success": True, "grade": 2}]


def test_a_mask_path_goes_whenever_its_masks_do(tmp_path):
    root = rows_only(tmp_path / "in", [4], info={"mask_path": "masks/episode_{episode_index:06d}.npz"})
    (root / "masks").mkdir()
    (root / "masks/episode_000000.npz").write_text("masks")
    kept = rb.convert(root, tmp_path / "kept", relabel="fold").output_path
    assert "mask_path" in read_meta(kept) and (kept / "masks/episode_000000.npz").read_text() == "masks"
    output = rb.convert(root, edits=[{"drop_frames": {0: 0}}]).output_path  # this file cannot be cut
    assert "mask_path" not in read_meta(output) and not (output / "masks").exists()


def test_an_input_that_loses_all_its_episodes_blames_no_others(tmp_path):
    gone = rows_only(tmp_path / "a", info={"discarded_episode_indices": [0, 1], "failed_episodes": [0, 1]})
    result = rb.clean([gone, rows_only(tmp_path / "b", first=5000)], tmp_path / "out")
    assert read_meta(result)["failed_episodes"] == []


def test_a_validation_set_is_never_only_discarded_episodes(tmp_path):
    dataset = rb.open_dataset(rows_only(tmp_path / "in", [3] * 5, info={"discarded_episode_indices": [0, 1, 2]}))
    for seed in range(10):
        train, val = dataset.split(0.2, seed)
        assert [sum(not episode.discarded for episode in side) for side in (train, val)] == [1, 1]


@pytest.mark.parametrize(
    "mix", [lambda x: np.abs(x - x.mean(0)).astype(np.uint8), lambda x: np.minimum.accumulate(x[::-1])]
)
def test_a_function_that_mixes_pictures_is_refused(tmp_path, mix):
    with pytest.raises(rb.ParameterError, match="each of them on its own"):
        rb.open_dataset(numbered_dataset(tmp_path / "in", [3])).map_frames(mix)
