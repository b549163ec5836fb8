import logging.handlers
import os
import re
import uuid
from contextlib import nullcontext
from types import SimpleNamespace

import av
import datasets
import numpy as np
import pytest
import transformers
from huggingface_hub.utils import _http as hub_http
from support.colour_bars import assert_shows_bars, colour_bars
from support.helpers import contents, decode_all, read_lines
from support.jobs import last_line, run_job, shown_as
from support.rlds_data import BRIDGE, SCHEMAS, F, numbered_droid, numbered_rlds, random_value, schema_features
from support.tiny_models import tiny_sentence_model

import robonb as rb
from robonb.demo.droid import droid_features, write_tfds
from robonb.demo.numbered import numbered_dataset, paint_number, read_numbers
from robonb.formats.rlds.known import KNOWN, Known
from robonb.stages.oxe import clips, exporter
from robonb.stages.oxe.table import load_text_model

COLUMNS = (
    "id task lang_vector data_source frames is_robot quality_label preference_group_id preference_rank partial_success"
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_sentence_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def export(tmp_path, model):
    def run(path, name="oxe_robot", **options):
        return rb.export_oxe(path, name, tmp_path / "out", **{"text_model": model, "shortest_edge_size": 64} | options)

    return run


def filmed(root, episodes, name="robot", cameras=("image",), metadata=None):
    """Each episode is its task, its pictures by camera and perhaps its metadata."""
    observation = {camera: F.Image(shape=(64, 96, 3), encoding_format="jpeg") for camera in cameras}
    features = F.FeaturesDict(
        {"steps": F.Dataset({"observation": observation, "language_instruction": F.Text()}), **(metadata or {})}
    )
    examples = [
        {
            "steps": {
                "observation": dict(zip(cameras, films, strict=True)),
                "language_instruction": [task] * len(films[0]),
            },
            **dict(*facts),
        }
        for task, films, *facts in episodes
    ]
    return write_tfds(root / name / "1.0.0", name, features, {"train": examples})


LIT, DARK = paint_number(77), np.zeros((64, 96, 3), np.uint8)


def test_paths_frames_and_columns_are_robometers(tmp_path, export):
    numbered_rlds(tmp_path, {"train": [154, 3], "val": [5]})
    rows = export(tmp_path, "OXE_Robot")
    assert rows.column_names == COLUMNS.split() and rows["task"][:] == ["pick 0", "pick 1"]
    assert rows["frames"][:] == [f"oxe_robot/shard_0000/episode_00000{at}/clip@image.mp4" for at in (0, 1)]
    assert [rows[0][name] for name in COLUMNS.split()[3:] if name != "frames"] == [
        "OXE_Robot",
        True,
        "successful",
        None,
        None,
        None,
    ]
    assert [rows.features[name].dtype for name in COLUMNS.split()[-3:]] == ["string", "int32", "float32"]
    pictures, times = decode_all(clip := tmp_path / "out" / rows[0]["frames"])
    assert read_numbers(pictures) == np.linspace(0, 153, 64).astype(int).tolist() and np.allclose(np.diff(times), 0.1)
    with av.open(str(clip)) as video:
        assert (video.streams[0].profile, video.streams[0].format.name) == ("High", "yuv420p")
    assert clip.read_bytes().index(b"moov") < clip.read_bytes().index(b"mdat")

    (tmp_path / "out/README.md").write_text((tmp_path / "out/README.md").read_text() + "\nMy own words.\n")
    held_out = export(tmp_path, "oxe_robot_eval", max_frames=-1, fps=5)
    assert read_numbers(decode_all(tmp_path / "out" / held_out[0]["frames"])[0]) == list(range(2000, 2005))
    for name, table in {"oxe_robot": rows, "oxe_robot_eval": held_out}.items():
        from_card = datasets.load_dataset(str(tmp_path / "out"), name=name, split="train", cache_dir=tmp_path / "hf")
        assert from_card[:] == datasets.load_from_disk(tmp_path / "out" / name)[:] == table[:]
    ids = [*rows["id"], *held_out["id"]]
    assert len(set(map(uuid.UUID, ids))) == 3 and "My own words." in (tmp_path / "out/README.md").read_text()
    assert export(tmp_path, "OXE_Robot", overwrite=True, num_workers=0)[:] == rows[:]


@pytest.mark.parametrize("encoding", ["jpeg", "png"])
@pytest.mark.parametrize(
    ("stored", "size"), [((180, 320), (240, 426)), ((171, 213), (240, 298)), ((480, 640), (240, 320))]
)
def test_sizes_colours_and_levels(tmp_path, export, encoding, stored, size):
    rows = export(
        colour_bars(tmp_path, "fmb" if stored[0] == 171 else "robot", encoding, stored, stored[0] == 171),
        shortest_edge_size=240,
    )
    picture = decode_all(tmp_path / "out" / rows[0]["frames"])[0][0]
    assert picture.shape[:2] == size
    assert_shows_bars(picture, 4)


@pytest.mark.parametrize("width", [128, 130, 131])
def test_center_crop_keeps_the_middle_square(tmp_path, export, width):
    picture = np.zeros((64, width, 3), np.uint8)
    picture[:, (width - 64) // 2 :][:, :64] = 200
    features = F.FeaturesDict(
        {"steps": F.Dataset({"image": F.Image(shape=picture.shape, encoding_format="jpeg"), "instruction": F.Text()})}
    )
    root = write_tfds(
        tmp_path / "robot/1.0.0", "robot", features, {"train": [{"steps": [{"image": picture, "instruction": "go"}]}]}
    )
    [found] = decode_all(tmp_path / "out" / export(root, center_crop=True, shortest_edge_size=32)[0]["frames"])[0]
    assert found.shape == (32, 32, 3) and found.min() > 185


def test_every_skip_is_counted_and_the_limit_is_exact(tmp_path, export, capsys):
    good, absent, late, dying = [LIT] * 4, [DARK] * 4, [DARK, LIT, LIT, LIT], [LIT, DARK, DARK, DARK]
    episodes = [
        ("a", [good, absent]),
        (" ", [good, good]),
        ("b", [[], []]),
        ("c", [dying, late]),
        *[("d", [good, good])] * 3,
    ]
    root, output = filmed(tmp_path, episodes, cameras=("front", "side")), tmp_path / "out/oxe_robot"
    everything = [path.partition("episode_00000")[2] for path in export(root)["frames"]]
    assert everything[:3] == ["0/clip@front.mp4", "3/clip@side.mp4", "4/clip@front.mp4"] and len(everything) == 8
    skipped = [(0, "side", "black camera"), (1, None, "no task"), (2, None, "no steps"), (3, "front", "black camera")]
    assert [tuple(line.values()) for line in read_lines(output / "skipped.jsonl")] == skipped
    assert "Skipped 2 clips: black camera" in capsys.readouterr().out
    for limit in (7, 1, 2, 3, 99):
        rows = export(root, max_trajectories=limit, overwrite=True)
        assert [path.partition("episode_00000")[2] for path in rows["frames"]] == everything[:limit]
        assert sorted(output.rglob("*.mp4")) == [output.parent / path for path in rows["frames"]]


def test_an_empty_export_has_the_whole_schema_and_says_that_it_is_empty(tmp_path, export):
    rows = export(filmed(tmp_path, [("", [[LIT]])]))
    assert len(rows) == 0 and rows.column_names == COLUMNS.split()
    assert rows.summary().startswith("Wrote no clips") and "Skipped 1 episode: no task" in rows.summary()
    assert "hf upload" not in rows.summary()


@pytest.mark.parametrize(
    ("limit", "exported", "rest"),
    [(1, 1, "3 episodes: the limit of 1 clip was reached"), (None, 3, "1 episode: past Robometer's cap")],
)
def test_the_summary_accounts_for_every_episode(tmp_path, export, monkeypatch, capsys, limit, exported, rest):
    monkeypatch.setitem(KNOWN, "robot", Known(most_episodes=5))
    root = filmed(tmp_path, [("", [[LIT]]), ("a", [[DARK]]), *[("b", [[LIT]])] * 4])
    rows = export(root, max_trajectories=limit)
    summary = rows.summary()
    assert isinstance(rows, datasets.Dataset) and capsys.readouterr().out == f"{summary}\n"
    assert f"of {exported} episode" in summary and "The source has 6 episodes" in summary and rest in summary
    assert exported + sum(map(int, re.findall(r"Skipped (\d+) episode", summary))) == 6


@pytest.mark.parametrize("limit", [None, 2])
def test_the_bar_ends_full_whatever_is_skipped(tmp_path, export, monkeypatch, limit):
    totals, steps = [], []
    monkeypatch.setattr(
        exporter, "progress_bar", lambda _, total, unit: totals.append(total) or nullcontext(steps.append)
    )
    export(filmed(tmp_path, [("", [[LIT]]), ("a", [[DARK]]), *[("b", [[LIT]])] * 2]), max_trajectories=limit)
    assert totals == [sum(steps)] and min(steps) >= 0


def test_libraries_are_quiet_and_keep_their_settings(tmp_path, export, capsys, caplog):
    root = numbered_rlds(tmp_path, [2])
    capsys.readouterr(), caplog.clear()
    export(root)
    assert capsys.readouterr().err == "" and caplog.messages == []
    assert datasets.is_progress_bar_enabled() and transformers.utils.logging.is_progress_bar_enabled()


def test_only_the_hubs_advice_to_log_in_is_dropped(monkeypatch):
    def load(source):
        for text in ("You are sending unauthenticated requests to the HF Hub.", "This model is deprecated."):
            headers = SimpleNamespace(get_list=lambda name, text=text: [f"{uuid.uuid4()}; {text}"])
            hub_http._warn_on_warning_headers(SimpleNamespace(headers=headers))

    warned = logging.handlers.BufferingHandler(10)
    monkeypatch.setattr(hub_http.logger, "handlers", [warned])
    monkeypatch.setattr("sentence_transformers.SentenceTransformer", load)
    load_text_model("owner/model")
    assert [record.getMessage() for record in warned.buffer] == ["This model is deprecated."]


def test_known_failures_are_labelled(tmp_path, export):
    texts = [["", "second wording", ""]]
    rows = export(
        numbered_droid(tmp_path, [2, 2], outcomes=["success", "failure"], texts=texts).parents[1], "oxe_droid"
    )
    assert rows["quality_label"][:] == ["successful"] * 3 + ["failure"] * 3 and rows[0]["task"] == "second wording"
    aspects = {"aspects": dict.fromkeys(("success", "has_aspects"), F.Scalar(np.bool_))}
    cases = [
        ("go", [[LIT]], {"aspects": {"success": success, "has_aspects": has}}) for has in (0, 1) for success in (0, 1)
    ]
    labels = export(filmed(tmp_path, cases, metadata=aspects))["quality_label"][:]
    assert labels == ["successful", "successful", "failure", "successful"]


def test_lerobot_datasets_are_exported_from_their_schema(tmp_path, export):
    cameras = ["observation.images.top", "observation.images.left_wrist"]
    numbered_dataset(tmp_path / "mine", cameras=cameras, info={"discarded_episode_indices": [0]})
    rows = export(tmp_path, "oxe_mine", max_frames=4)
    assert [path.rpartition("_00000")[2] for path in rows["frames"]] == ["1/clip@top.mp4", "2/clip@top.mp4"]
    assert read_numbers(decode_all(tmp_path / "out" / rows[0]["frames"])[0]) == [1000, 1006, 1012, 1019]
    assert len(export(tmp_path / "mine", "wrists", cameras="left_wrist,top")) == 4


def test_a_stopped_run_goes_on_and_other_settings_never_mix(tmp_path, export, monkeypatch):
    root, made, encode = numbered_rlds(tmp_path, [3] * 6), [], clips.encode

    def encode_or_stop(*given, **options):
        made.append(given[1])
        encode(*given, **options)
        if len(made) == 4:
            raise KeyboardInterrupt

    monkeypatch.setattr(clips, "encode", encode_or_stop)
    with pytest.raises(KeyboardInterrupt):
        export(root, num_workers=1)
    os.truncate(min((tmp_path / "out").rglob("*.mp4")), 900)
    assert len(export(root)) == 6 and len(made) == 8
    (tmp_path / "out/oxe_robot/notes.txt").write_text("mine")
    before = contents(tmp_path / "out")
    for options in ({"max_frames": 2}, {"max_trajectories": 1}, {"bgr": True}):
        with pytest.raises(rb.OutputError, match=f"{next(iter(options))} was .*overwrite"):
            export(root, **options)
    with pytest.raises(rb.OutputError, match="source was"):
        export(numbered_rlds(tmp_path / "other", [4] * 6))
    assert contents(tmp_path / "out") == before
    rows = export(root, max_frames=2, overwrite=True)
    assert (
        len(decode_all(tmp_path / "out" / rows[5]["frames"])[0]) == 2
        and (tmp_path / "out/oxe_robot/notes.txt").exists()
    )


def test_damage_stops_the_export_unless_it_is_to_be_skipped(tmp_path, export):
    root = numbered_rlds(tmp_path, [3] * 4)
    (root / "robot-train.tfrecord-00001").unlink()
    assert len(export(root, "first_two", max_trajectories=2)) == 2
    with pytest.raises(rb.DamagedError, match=r"episode 2.*skip_broken"):
        export(root)
    assert len(export(root, skip_broken=True)) == 2
    assert [line["reason"] for line in read_lines(tmp_path / "out/oxe_robot/skipped.jsonl")] == ["damaged"] * 2


def test_the_cap_counts_episodes_and_the_smaller_limit_wins(tmp_path, export, monkeypatch):
    monkeypatch.setitem(KNOWN, "robot", Known(most_episodes=3))
    root = numbered_rlds(tmp_path, [2] * 5)
    assert [len(export(root, max_trajectories=limit, overwrite=True)) for limit in (-1, 2, 4)] == [3, 2, 3]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("oxe_robot_eval", {}, "train, val, test. Name one as split"),
        ("oxe_robbot", {}, "It holds: robot/1.0.0"),
        ("../robot", {}, "letters and digits"),
        ("oxe_robot", {"version": "2.0.0"}, "no TFDS dataset robot/2.0.0"),
        ("oxe_robot", {"max_trajectories": 0}, "from 1 up"),
        ("oxe_robot", {"text_model": "./nowhere"}, "no model folder"),
    ],
)
def test_bad_requests_are_refused(tmp_path, export, name, options, message):
    numbered_rlds(tmp_path, {"train": [1], "val": [1], "test": [1]})
    with pytest.raises(rb.ParameterError, match=message):
        export(tmp_path, name, **options)
    assert not (tmp_path / "out").exists()


def test_a_folder_of_someone_else_is_left_alone(tmp_path, export):
    (tmp_path / "out/oxe_robot").mkdir(parents=True)
    (tmp_path / "out/oxe_robot/state.json").write_text("{}")
    with pytest.raises(rb.OutputError, match="never replaced"):
        export(numbered_rlds(tmp_path), overwrite=True)
    assert list(contents(tmp_path / "out")) == ["oxe_robot/state.json"]


FROM_THE_PAGES = {  # datasets whose schema is not among the real ones
    "furniture_bench_dataset_converted_externally_to_rlds": (["image", "wrist_image"], (224, 224, 3)),
    "toto": (["image"], (480, 640, 3)),
    "bridge_v2": (["image_0", "image_1", "image_2", "image_3"], (256, 256, 3)),
}


def real_features(name):
    if folder := next((SCHEMAS / name).glob("*.*.*"), None):
        return schema_features(folder)
    if name == "droid":
        return droid_features()
    cameras, shape = FROM_THE_PAGES[name]
    observation = {camera: F.Image(shape=shape, encoding_format="jpeg") for camera in cameras}
    observation["natural_language_instruction"] = F.Text()
    return F.FeaturesDict({"steps": F.Dataset({"observation": observation, "language_instruction": F.Text()})})


@pytest.mark.full
@pytest.mark.parametrize("name", KNOWN)
def test_each_known_dataset_is_exported(tmp_path, export, name):
    features, known, random = real_features(name), KNOWN[name], np.random.default_rng(0)
    examples = [random_value(features, random, 3) for _ in range(2)]
    for at, step in ((at, step) for at, example in enumerate(examples) for step in example["steps"]):
        place, key = (
            (step["observation"], known.instruction.partition(".")[2])
            if "." in known.instruction
            else (step, known.instruction)
        )
        assert key in place
        place[key] = (
            np.int32([*"pousse le cube à".encode(), *[0] * 495]) if name == "language_table" else "pousse le cube à"
        )
        for camera in known.cameras:
            step["observation"][camera][:] = 200, 100, 30
        if name == "bc_z":
            step["observation"]["episode_success"] = np.float32(at)
    write_tfds(tmp_path / name / "0.1.0", name, features, {"train": examples})
    rows = export(tmp_path, f"oxe_{name}", shortest_edge_size=240)
    assert [path.partition("@")[2] for path in rows["frames"]] == [f"{camera}.mp4" for camera in known.cameras] * 2
    assert set(rows["task"]) == {"pousse le cube à"} and (
        name != "bc_z" or rows["quality_label"][:] == ["failure", "successful"]
    )
    pictures = decode_all(tmp_path / "out" / rows[0]["frames"])[0]
    is_swapped = (features["steps"]["observation"][known.cameras[0]].encoding_format or "png") in known.bgr_in
    assert (
        pictures.shape[:2] == (3, 240)
        and np.abs(pictures - np.array([200, 100, 30])[:: -1 if is_swapped else 1]).max() <= 4
    )


@pytest.mark.full
def test_bridge_with_the_real_text_model(tmp_path):
    from sentence_transformers import SentenceTransformer

    rows, source = rb.export_oxe(BRIDGE, "oxe_bridge_v2_eval", tmp_path), rb.open_dataset(BRIDGE, "val")
    lit = [(one, camera) for one in source for camera in one.cameras[:3] if one.task and one.frames(camera).any()]
    assert rows["task"][:] == [episode.task for episode, _ in lit] and len(lit) > 10
    vectors = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2").encode(rows["task"][:])
    np.testing.assert_allclose(rows["lang_vector"][:], vectors, atol=1e-5)
    assert vectors.shape[1] == 384 and np.allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-4)
    for row, (episode, camera) in zip(rows, lit, strict=True):
        difference = decode_all(tmp_path / row["frames"])[0].mean(axis=(0, 1, 2)) - episode.frames(camera).mean(
            axis=(0, 1, 2)
        )
        assert np.abs(difference).max() < 2.5


@pytest.mark.full
def test_the_job_from_a_terminal(tmp_path):
    code, shown, outputs = run_job("oxe", tmp_path)
    assert code == 0 and "Wrote 15 clips of 5 episodes" in shown and "Skipped 1 episode: no task" in shown
    assert shown.count("\nexport ROBOMETER_DATASET_PATH=") == 1
    assert not [one.text for one in outputs if one.get("name") == "stderr"]
    assert len(shown_as(outputs, "image/jpeg")) == 1 and "failure" in shown_as(outputs, "text/html")[0]
    code, shown, _ = run_job("oxe", tmp_path, "-p", "dataset_path", BRIDGE)
    assert code == 1 and "output_dir" in last_line(shown)
