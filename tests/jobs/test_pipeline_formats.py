"""Every job notebook over every format that it reads and writes."""

import numpy as np
import pytest
from support.helpers import assert_holds, numbers_of, with_dropouts
from support.jobs import run_cells, run_job, shown_as
from support.rlds_data import numbered_rlds
from support.tiny_models import tiny_sentence_model

import robonb as rb
from robonb.demo.droid import droid_demo
from robonb.demo.numbered import numbered_dataset, read_numbers
from robonb.demo.wan import tiny_wan
from robonb.viz.pictures import Picture

pytestmark = pytest.mark.full
FORMATS = ["v2.1", "v3.0", "rlds"]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """One recording with a dropout in each format, and the frames that cleaning keeps."""
    folder = tmp_path_factory.mktemp("sources")
    root, kept = with_dropouts(folder / "raw", [24, 20], [(10, 13), (0, 0)])
    return {version: str(rb.write_dataset(root, folder / f"in_{version}", version).path) for version in FORMATS}, kept


def pictured(path):
    dataset = rb.open_dataset(path)
    numbers = [episode["action"][:, 0].tolist() for episode in dataset]
    assert [read_numbers(episode.frames(dataset.cameras[0])) for episode in dataset] == numbers
    return numbers


@pytest.mark.parametrize("output", FORMATS)
@pytest.mark.parametrize("source", FORMATS)
@pytest.mark.parametrize("job", ["clean", "convert"])
def test_clean_and_convert_between_all_formats(tmp_path, sources, job, source, output):
    paths, kept = sources
    _, shown = run_cells(job, dataset_path=paths[source], output_path=str(tmp_path / "out"), format=output, height=32)
    assert pictured(tmp_path / "out") == (kept if job == "clean" else numbers_of([24, 20]))
    assert sum(isinstance(value, Picture) for value in shown) == (2 if job == "clean" else 1)


def test_clean_writes_rlds_from_a_terminal(tmp_path):
    _, kept = with_dropouts(tmp_path / "in")
    code, shown, outputs = run_job("clean", tmp_path, "-p", "dataset_path", "in", "-p", "format", "rlds")
    assert code == 0, shown
    assert pictured(tmp_path / "in_cleaned") == kept and len(shown_as(outputs, "image/jpeg")) == 1


@pytest.mark.parametrize("output", FORMATS)
def test_rlds_and_lerobot_inputs_merge(tmp_path, output):
    steps = numbered_rlds(tmp_path / "steps", [5, 3])
    recording = numbered_dataset(tmp_path / "monday", [4], first=2000, fps=10)
    own = rb.open_dataset(steps).features.keys() - rb.open_dataset(recording).features.keys() - {"observation.image"}
    edits = [{"rename": {"observation.image": "observation.images.top"}}, {"drop_columns": sorted(own)}]
    result = rb.convert([steps, recording], tmp_path / "out", output, fps=10, edits=edits)
    assert pictured(result) == numbers_of([5, 3, 4])


def test_rlds_cannot_keep_discarded_episodes_as_discarded(tmp_path):
    root = numbered_dataset(tmp_path / "in", [2, 2], cameras=[], info={"discarded_episode_indices": [0]})
    with pytest.raises(rb.ParameterError, match="remove_discarded=False cannot keep"):
        rb.clean(root, format="rlds", remove_discarded=False)
    assert "discarded: in episode 0" in rb.convert(root, format="rlds").summary()
    result = rb.clean(root, format="rlds", remove_discarded=False, edits=[{"annotate": {"discarded": False}}])
    assert_holds(rb.convert(result, format="v2.1"), numbers_of([2, 2]))


@pytest.mark.parametrize("source", FORMATS)
def test_check_and_explore_read_every_format(sources, source):
    path = sources[0][source]
    variables, shown = run_cells("check", dataset_path=path)
    assert variables["result"] in shown
    variables, _ = run_cells("explore", dataset_path=path)
    assert variables["profile"]["length"].tolist() == [24, 20]


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    return str(tiny_wan(tmp_path_factory.mktemp("models") / "wan"))


@pytest.mark.parametrize("source", FORMATS)
def test_latents_and_samples_read_every_format(tmp_path, sources, wan, source):
    path = sources[0][source]
    options = {"output_path": str(tmp_path / "latents"), "model": wan, "height": 32, "width": 32}
    assert run_cells("latents", dataset_path=path, **options)[0]["result"].written == 2
    run_cells("samples", dataset_path=path, output_dir=str(tmp_path / "samples"), model_mode="policy", num_samples=1)
    [recorded] = tmp_path.glob("samples/*/policy/0/action_recorded.npy")
    assert np.load(recorded)[:, 0].tolist() == list(range(16))


@pytest.mark.parametrize("source", FORMATS)
def test_oxe_reads_every_format(tmp_path, sources, source):
    model = str(tiny_sentence_model(tmp_path / "model"))
    options = {"output_dir": str(tmp_path / "out"), "text_model": model, "shortest_edge_size": 64}
    variables, shown = run_cells("oxe", dataset_path=sources[0][source], dataset_name="oxe_robot", **options)
    assert sorted(variables["rows"]["task"]) == ["pick", "place"] and isinstance(shown[-2], Picture)


def test_droid_reads_the_one_format_that_it_takes(tmp_path):
    data_dir = str(droid_demo(tmp_path / "data").parents[1])
    _, shown = run_cells("droid", data_dir=data_dir, output_dir=str(tmp_path / "out"), batch_size=4)
    assert list(tmp_path.glob("out/**/norm_stats.json")) and any(isinstance(value, Picture) for value in shown)
