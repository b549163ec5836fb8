"""An episode's outcome, its tasks and its being discarded survive every edit and format."""

import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
from support.helpers import VERSIONS, add_column, editing
from support.rich_data import rich_dataset

import robonb as rb
from robonb.data.spans import remap_persistent
from robonb.demo.numbered import numbered_dataset

EVERY_FORMAT = [*VERSIONS, pytest.param("rlds", marks=pytest.mark.extras)]
TEXT = {"dtype": "string", "shape": [1]}
# How an episode of ten frames loses its end, and the lengths of what is left.
CUTS = {
    "slice": (lambda dataset: rb.concat([dataset[0][:6]]), [6]),
    "one frame left": (lambda dataset: dataset.drop_frames({0: range(1, 10)}), [1]),
    "twice": (lambda dataset: dataset.drop_frames({0: [9]}).drop_frames({0: [7, 8]}), [7]),
    "pieces": (lambda dataset: dataset.drop_frames({0: [3, 8, 9]}).split_at_gaps(), [3, 4]),
    "shift": (lambda dataset: dataset.shift("action", 2), [8]),
    "shift back": (lambda dataset: dataset.shift("action", -2), [8]),
    "stride": (lambda dataset: dataset.resample(4, "last"), [3]),
    "fps": (lambda dataset: dataset.drop_frames({0: [9]}).resample(fps=12, actions="last"), [4]),
}


def rewritten(view, folder, format):
    return rb.open_dataset(rb.write_dataset(view, folder / "out", format))


def at_the_end(length, value=True, otherwise=False):
    return [otherwise] * (length - 1) + [value]


def with_columns(root, **columns):
    named = {name.replace("next_", "next."): np.array(values) for name, values in columns.items()}
    return rb.open_dataset(numbered_dataset(root, [10], cameras=[], columns=[named]))


@pytest.mark.parametrize("cut", CUTS)
def test_the_outcome_moves_to_the_last_row_that_stays(tmp_path, cut):
    edit, lengths = CUTS[cut]
    ending = at_the_end(10)
    view = edit(with_columns(tmp_path / "in", next_done=ending, next_success=ending, next_reward=np.float32(ending)))
    for dataset in (view, rewritten(view, tmp_path, "v3.0")):
        assert [episode["next.done"].tolist() for episode in dataset] == list(map(at_the_end, lengths))
        for name in ("next.success", "next.reward"):
            assert np.concatenate([episode[name] for episode in dataset]).tolist() == at_the_end(sum(lengths))


@pytest.mark.extras
@pytest.mark.parametrize("cut", CUTS)
def test_tfds_finds_the_ends_of_a_cut_episode(tmp_path, cut):
    from support.rlds_data import numbered_rlds, tfds_episodes

    edit, lengths = CUTS[cut]
    view = edit(rb.open_dataset(numbered_rlds(tmp_path, [10]), fps=30))
    episodes = [steps for _, steps in tfds_episodes(rb.write_dataset(view, tmp_path / "out").path)]
    for name, wanted in (("is_last", 1), ("is_first", -1)):
        written, shown = [[step[name] for step in steps] for steps in episodes], [one[name].tolist() for one in view]
        assert written == shown == [at_the_end(length)[::wanted] for length in lengths]
    assert [step["is_terminal"] for steps in episodes for step in steps] == at_the_end(sum(lengths))


@pytest.mark.extras
def test_an_instruction_that_is_not_the_task_is_kept_in_rlds(tmp_path):
    from support.rlds_data import tfds_episodes

    view = with_columns(tmp_path / "in").with_column("language_instruction", lambda one: ["lift it"] * len(one))
    result = rb.write_dataset(view, tmp_path / "out", "rlds")
    [(_, [step, *_])] = tfds_episodes(result.path)
    assert (step["language_instruction"], step["language_instruction_original"]) == (b"pick", b"lift it")
    assert "language_instruction_original" in str(result)


def test_a_reward_for_each_step_stays_with_its_step_and_a_failure_stays_one(tmp_path):
    dense, penalty = np.arange(10, dtype=np.float32), np.float32(at_the_end(10, 0, -1))
    episode = with_columns(tmp_path / "in", next_reward=dense, reward=penalty, next_success=[False] * 10)[0][:4]
    assert episode["next.reward"].tolist() == [0, 1, 2, 3] and episode["reward"].tolist() == [-1, -1, -1, 0]
    assert not episode["next.success"].any()


@pytest.fixture(scope="module")
def rich(tmp_path_factory):
    rich_dataset(root := tmp_path_factory.mktemp("rich") / "monday")
    return rb.open_dataset(root).select_cameras("top")


def row_tasks(episode):
    return [episode.label("task", number) for number in episode["task_index"]]


@pytest.mark.parametrize("format", EVERY_FORMAT)
def test_relabelling_keeps_several_tasks_apart(rich, tmp_path, format):
    view = rich.relabel(lambda episode: episode.task.upper()).relabel({"WIPE": "PLACE", "PLACE": "WIPE"})
    for episode in (view[1], rewritten(view, tmp_path, format)[1]):
        assert row_tasks(episode) == episode["prompt"].tolist() == ["WIPE"] * 8 + ["PLACE"] * 8
        assert episode.tasks == ["WIPE", "PLACE"]


def test_relabelling_reaches_what_repeats_the_instruction_and_nothing_else(tmp_path):
    root = numbered_dataset(tmp_path / "in", [2, 2], cameras=[])
    texts = {"language_instruction_2": "grab it", "language_instruction_3": "", "goal": "pick", "operator": "Kim"}
    for name, text in texts.items():
        add_column(root, name, TEXT, lambda numbers, text=text: pa.array([text] * len(numbers), pa.large_string()))
    add_column(root, "language_embedding", {"dtype": "float32", "shape": [1]}, np.float32)
    with editing(root / "meta/episodes.jsonl") as lines:
        lines[0]["action_config"] = [{"start_frame": 0, "end_frame": 2, "action_text": "pick"}]
    result = rb.write_dataset(rb.open_dataset(root).relabel({0: "lift"}), tmp_path / "out")
    first, second = rb.open_dataset(result)
    assert [first[name][0] for name in texts] == ["lift", "", "lift", "Kim"]
    assert [second[name][0] for name in texts] == list(texts.values())
    assert first.spans["action_config"][0].content["action_text"] == "lift"
    assert "language_embedding" not in first and "language_embedding" in str(result.notes)


def test_a_new_task_also_replaces_one_whose_rows_were_cut(rich):
    assert rich.drop_frames({1: range(8)}).relabel("lift").episodes.tasks.tolist() == [["lift"]] * 3


def test_a_text_that_was_relabelled_away_is_unknown(rich):
    with pytest.raises(rb.ParameterError, match="Unknown task 'pick'"):
        rich.relabel({"pick": "lift"}).relabel({"pick": "raise"})


def test_relabelling_twice_takes_memory_in_proportion(tmp_path):
    def bytes_per_episode(count):
        tasks = [f"task {at}" for at in range(count)]
        dataset = rb.open_dataset(numbered_dataset(tmp_path / str(count), [1] * count, tasks, cameras=[]))
        tracemalloc.start()
        try:
            view = dataset.relabel({task: task.upper() for task in tasks}).relabel({"TASK 0": "lift"})
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert (view[0].task, view[-1].task) == ("lift", tasks[-1].upper())
        return peak / count

    bytes_per_episode(2)  # imports
    assert bytes_per_episode(400) < 1.5 * bytes_per_episode(50)


def test_a_message_whose_frames_were_all_cut_goes():
    texts = [("reach", 0.0), ("wait", 0.2), ("grasp", 0.4), ("lift", 0.9)]
    said = [
        {"role": "user", "style": "subtask", "camera": None, "content": text, "timestamp": at} for text, at in texts
    ]
    column = remap_persistent(pa.array([said] * 4), np.array([0, 0.1, 0.4, 0.5]), fps=10)
    assert [(message["content"], message["timestamp"]) for message in column[0].as_py()] == [
        ("reach", 0),
        ("grasp", 0.2),
    ]


@pytest.fixture
def second_discarded(tmp_path):
    root = numbered_dataset(tmp_path / "in", [4, 5, 6], info={"discarded_episode_indices": [1]})
    return rb.open_dataset(root)[[1, 2, 0]].drop_frames({0: [2]}).split_at_gaps()


@pytest.mark.parametrize("version", VERSIONS)
def test_discarded_stays_discarded_and_is_not_measured(second_discarded, tmp_path, version):
    for dataset in (second_discarded, rewritten(second_discarded, tmp_path, version)):
        assert dataset.episodes.discarded.tolist() == [True, True, False, False]
        assert dataset.stats()["action"]["count"] == [10]
        assert dataset.stats()["action"]["mean"][0] == pytest.approx((6 * 2002.5 + 4 * 1.5) / 10)
        assert dataset.stats(remove_discarded=False)["action"]["count"] == [14]
    restored = rewritten(dataset.annotate({"discarded": {1: False}}), tmp_path / "again", version)
    assert restored.episodes.discarded.tolist() == [True, False, False, False]


@pytest.mark.extras
def test_discarded_episodes_are_not_trained_on(second_discarded, tmp_path):
    kept = [*range(2000, 2006), *range(4)]
    assert [item["action"][0] for item in rb.FrameDataset(second_discarded)] == kept
    assert len(rb.FrameDataset(second_discarded, remove_discarded=False)) == 14
    result = rb.write_dataset(second_discarded, tmp_path / "out", "rlds")
    assert [number for episode in rb.open_dataset(result) for number in episode["action"][:, 0]] == kept
    assert "Discarded episodes are left out" in str(result.notes)
