"""What release 464c6c6 stored still opens whole, and can be replaced with nothing lost."""

import json
import shutil

import numpy as np
import pytest
from support.helpers import REAL_DATA, contents, decode_all, editing

import robonb as rb
from robonb.core.manifest import MANIFEST

pytestmark = pytest.mark.full
STORED, CAMERA = REAL_DATA / "stored_464c6c6", "observation.images.ego_view"
# A row's number is its first action value: 100 for each recorded episode, plus its frame.
RECORDED = [np.arange(40) + first for first in (0, 100, 200)]
CLEANED = [np.r_[0:10, 15:40], np.r_[200:212, 217:240]]
HALVED = [np.r_[0:10:2, 15:40:2], np.r_[200:212:2, 217:240:2]]


@pytest.fixture
def stored(tmp_path):
    copy = shutil.copytree(STORED, tmp_path / "stored", copy_function=shutil.copyfile)
    for folder in [copy, *copy.rglob("*/")]:  # the original may be read-only
        folder.chmod(0o755)
    return copy


def assert_shows(pictures, numbers):
    """Each picture is nearest to the recorded frame of its number, among those of its episode."""
    episode, frames = divmod(np.asarray(numbers), 100)
    recorded = decode_all(STORED / f"recording/videos/chunk-000/{CAMERA}/episode_{episode[0]:06d}.mp4")[0]

    def coarse(frames):
        ys, xs = (
            ((np.arange(count) + 0.5) / count * side).astype(int)
            for count, side in zip((4, 48), frames.shape[1:3], strict=True)
        )
        return frames[:, ys][:, :, xs].astype(float).reshape(len(frames), -1)

    distances = np.abs(coarse(pictures)[:, None] - coarse(recorded)).mean(axis=2)
    assert distances.argmin(axis=1).tolist() == frames.tolist()


@pytest.mark.parametrize(
    ("name", "format", "fps", "numbers"),
    [
        ("recording", "v2.1", 10, RECORDED),
        ("cleaned_v21", "v2.1", 10, CLEANED),
        ("latents_v21", "v2.1", 10, CLEANED),
        ("converted_v30", "v3.0", 5, HALVED),
        ("rlds/toy", "rlds", 10, CLEANED),
    ],
)
def test_each_dataset_opens_whole(stored, name, format, fps, numbers):
    dataset = rb.open_dataset(stored / name)
    assert (dataset.format, dataset.fps) == (format, fps) and rb.check(stored / name, deep=True).ok
    assert dataset.episodes["discarded"].tolist() == ([False, True, False] if name == "recording" else [False] * 2)
    for episode, expected in zip(dataset, numbers, strict=True):
        last_of_pair = np.minimum(expected + 1, expected[-1] // 100 * 100 + 39)
        assert episode["action"][:, 0].tolist() == (last_of_pair if fps == 5 else expected).tolist()
        assert episode.task == "pick" and episode["teleop.smpl_pose"].shape == (len(expected), 3)
        assert_shows(episode.frames("ego_view"), expected)


def test_latents_samples_and_clips_open_whole(stored):
    import datasets

    segments = rb.SegmentDataset(stored / "latents_v21", "ego_view", 5, 32, 32, skip_existing=True)
    assert len(segments) == 0 and segments.skipped_keys == {(0, 0, 35): 5, (1, 0, 35): 5}

    rows = datasets.load_from_disk(stored / "robometer/oxe_toy")
    assert rows["task"][:] == ["pick"] * 2 and np.shape(rows["lang_vector"][:]) == (2, 384)
    for name, numbers in zip(rows["frames"], CLEANED, strict=True):
        assert_shows(decode_all(stored / "robometer" / name)[0], numbers)

    sample = stored / "samples/cleaned_v21/policy/0"
    assert np.load(sample / "action_recorded.npy")[:, 0].tolist() == CLEANED[0][:16].tolist()
    assert json.loads((sample / "sample_args.json").read_text())["prompt"].startswith("pick.")
    (stored / "generated/cleaned_v21/policy").mkdir(parents=True)
    shutil.copy(sample / "video.mp4", stored / "generated/cleaned_v21/policy/0.mp4")
    scores = rb.export_samples(None, stored / "samples", model_mode="vision", generated_dir=stored / "generated")
    assert not scores.missing and scores.table["ssim"].tolist() == [pytest.approx(1)]


def replace_output(name, stored):
    """Write something else over a stored output, and return how many episodes, clips or samples it now has."""
    from support.tiny_models import tiny_sentence_model

    from robonb.demo.wan import tiny_wan

    source, output = stored / "recording", stored / name
    if name == "robometer":
        model = tiny_sentence_model(stored.parent / "model")
        return len(rb.export_oxe(source, "oxe_toy", output, max_trajectories=1, text_model=model, overwrite=True))
    if name == "samples":
        options = {"sample_name": "cleaned_v21", "model_mode": "policy", "num_samples": 1}
        return rb.export_samples(dataset_path=source, output_dir=output, overwrite=True, **options).written
    first = rb.open_dataset(source)[:1]
    if name == "latents_v21":
        return rb.encode_latents(first, output, model=tiny_wan(), height=32, width=32, overwrite=True).written
    format = rb.open_dataset(output).format
    return len(rb.open_dataset(rb.write_dataset(first, output, format, overwrite=True)))


@pytest.mark.parametrize(
    "name", ["cleaned_v21", "converted_v30", "rlds/toy/1.0.0", "latents_v21", "robometer", "samples"]
)
def test_each_output_can_be_replaced_and_nothing_is_lost(stored, name):
    folder = {"robometer": "robometer/oxe_toy", "samples": "samples/cleaned_v21"}.get(name, name)
    (stored / folder / "notes.txt").write_text("mine")
    before = contents(stored)
    assert replace_output(name, stored) == 1
    after = set(contents(stored).values())
    lost = [file for file, digest in before.items() if digest not in after and not file.endswith("robonb.json")]
    assert not lost


@pytest.mark.parametrize("source", ["cleaned_v21", "rlds/toy"])
def test_a_stopped_export_of_clips_goes_on(stored, source):
    """Clips of RLDS are kept. Those of LeRobot depend on metadata that was not recorded, and are made again."""
    from support.tiny_models import tiny_sentence_model

    folder, model = stored / "robometer/oxe_toy", tiny_sentence_model(stored / "model")
    if source != "cleaned_v21":  # the stored export is of LeRobot, so this one is given the same form
        rb.export_oxe(stored / source, "oxe_toy", folder.parent, text_model=model, overwrite=True)
        (folder / MANIFEST).unlink()
    with editing(folder / "robonb.json") as record:
        del record["outcome"]
        record["settings"].pop("source_metadata", None)
    first, second = sorted(folder.rglob("*.mp4"))
    second.unlink()
    before = first.stat().st_mtime_ns
    assert len(rb.export_oxe(stored / source, "oxe_toy", folder.parent, text_model=model)) == 2
    assert (first.stat().st_mtime_ns == before) == (source == "rlds/toy")
    for clip, numbers in zip((first, second), CLEANED, strict=True):
        assert_shows(decode_all(clip)[0], numbers)
