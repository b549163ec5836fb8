import json

import numpy as np
import pytest
from support.helpers import read_meta

import robonb as rb
from robonb.demo.numbered import CAMERA, numbered_dataset, paint_number

WRIST = "observation.images.wrist"
TEMPLATE = "masks/chunk-{episode_chunk:03d}/{mask_key}/episode_{episode_index:06d}_masks.npz"
ENTRIES = {"arm": {"original_key": CAMERA}, "wrist": {}}


def path_of(root, number, key):
    """As Isaac-GR00T's loader finds it."""
    info = read_meta(root)
    chunk = number // info["chunks_size"]
    return root / info["mask_path"].format(episode_chunk=chunk, episode_index=number, mask_key=key, video_key=key)


def masked(root, lengths=(6, 8), first=0, entries=ENTRIES, template=TEMPLATE):
    """Each mask marks the bright pixels of its picture, and so shows the frame's number."""
    numbered_dataset(root, lengths, first=first, cameras=[CAMERA, WRIST], info={"mask_path": template})
    (root / "meta/modality.json").write_text(json.dumps({"mask": entries}))
    for number, length in enumerate(lengths):
        masks = np.stack([paint_number(first + 1000 * number + at)[..., 1] > 128 for at in range(length)])
        for name, entry in entries.items():
            path = path_of(root, number, entry.get("original_key", name))
            path.parent.mkdir(parents=True, exist_ok=True)
            (np.save if template.endswith(".npy") else np.savez_compressed)(path, masks)
    return rb.open_dataset(root)


def assert_masks_fit(result, cameras):
    """`cameras` has the camera of each entry that must be there."""
    entries = read_meta(result.path, "modality")["mask"]
    assert entries.keys() == cameras.keys()
    written = rb.open_dataset(result)
    for name, camera in cameras.items():
        for number, episode in enumerate(written):
            path = path_of(result.path, number, entries[name].get("original_key", name))
            masks = np.load(path) if path.suffix == ".npy" else np.load(path)["arr_0"]
            green = episode.frames(camera)[..., 1]
            assert masks.shape == green.shape and masks.dtype == bool
            wrong = np.where(masks, green < 60, green > 200)
            assert wrong.mean(axis=(1, 2)).max() < 0.004  # one wrong bit of a number is 0.03
    assert len(list(result.path.glob("masks/**/*.np?"))) == len(cameras) * len(written)


EDITS = {
    "renumbered": lambda ds: ds[::-1].with_info(chunks_size=1),
    "one episode, relabelled": lambda ds: ds[1:].relabel("fold"),
    "cut": lambda ds: ds.drop_frames({1: [0, 3]}).split_at_gaps(),
    "resampled": lambda ds: ds.resample(fps=20, actions="last"),
    "one camera shifted": lambda ds: ds.drop_frames({0: [0]}).shift("top", 2),
    "moved": lambda ds: ds.map_frames(rb.Crop(0, 12, 48, 72), "top").map_frames(rb.Rotate(90)).map_frames(rb.Flip()),
    "resized": lambda ds: ds.map_frames(rb.SwapRedBlue()).map_frames(rb.Resize(height=32), "wrist"),
}


@pytest.mark.parametrize("edit", EDITS)
def test_masks_follow_their_pictures(tmp_path, edit):
    result = rb.write_dataset(EDITS[edit](masked(tmp_path / "in")), tmp_path / "out")
    assert_masks_fit(result, {"arm": "top", "wrist": "wrist"})
    assert "mask" not in str(result.notes).lower()


def test_masks_follow_a_rename_a_merge_and_an_append(tmp_path):
    monday = masked(tmp_path / "a")
    tuesday = masked(tmp_path / "b", [5], first=7000, template="masks/{video_key}_{episode_index}.npy")
    view = rb.concat([tuesday, monday]).rename({"top": "front"})
    assert_masks_fit(rb.write_dataset(view, tmp_path / "out", "v3.0"), {"arm": "front", "wrist": "wrist"})
    [appended] = rb.convert([monday, tuesday], in_place=True).parts.values()
    assert_masks_fit(appended, {"arm": "top", "wrist": "wrist"})


def test_masks_under_a_cameras_last_part_follow_its_new_name(tmp_path):
    view = masked(tmp_path / "in", entries={"top": {}, "wrist": {}}).map_frames(rb.Resize(32, 48), cameras="top")
    swapped = rb.write_dataset(view.rename({"top": "wrist", "wrist": "top"}), tmp_path / "swapped")
    assert_masks_fit(swapped, {"top": "wrist", "wrist": "top"})
    flipped = rb.open_dataset(swapped).map_frames(rb.Flip("vertical"), cameras="top")
    assert_masks_fit(rb.write_dataset(flipped, tmp_path / "flipped"), {"top": "wrist", "wrist": "top"})


def test_a_kind_that_only_the_last_episode_lacks_is_named(tmp_path):
    dataset = masked(tmp_path / "in")
    path_of(tmp_path / "in", 1, "wrist").unlink()
    result = rb.write_dataset(dataset.drop_frames({0: [0]}), tmp_path / "out")
    assert "Masks are left out, since some episodes have none (wrist)" in repr(result)


def test_a_cut_in_place_leaves_nothing_behind(tmp_path):
    result = rb.write_dataset(masked(tmp_path / "in")[1][2:], in_place=True)
    assert_masks_fit(result, {"arm": "top", "wrist": "wrist"})
    assert result.removed_path is None


def test_masks_that_cannot_follow_are_named_and_not_lost(tmp_path):
    dataset = masked(tmp_path / "in", entries={**ENTRIES, "cube": {}})
    view = dataset.map_frames(lambda pictures: pictures[:, ::-1], "top")
    result = rb.write_dataset(view, in_place=True)
    assert_masks_fit(result, {"wrist": "wrist"})
    assert "a function changed their pictures" in str(result) and "mask.cube" in str(result)
    assert len(list(result.removed_path.rglob("*.npz"))) == 4


def test_a_key_without_a_camera_follows_only_what_all_cameras_do(tmp_path):
    dataset = masked(tmp_path / "in", entries={"cube": {}})
    assert_masks_fit(rb.write_dataset(dataset.map_frames(rb.Flip()), tmp_path / "all"), {"cube": "top"})
    result = rb.write_dataset(dataset.shift("top", 1), tmp_path / "one")
    assert "edited differently" in str(result) and "mask_path" not in read_meta(result.path)


@pytest.mark.parametrize(
    ("masks", "reason"),
    [(None, "some episodes have none"), ((5, 64, 96), "5 masks for 6 frames"), ((6, 8, 8), "size of their pictures")],
)
def test_masks_that_do_not_fit_are_left_out_of_an_edit_but_not_of_a_copy(tmp_path, masks, reason):
    masked(tmp_path / "in")
    path = path_of(tmp_path / "in", 0, CAMERA)
    path.unlink()
    if masks:
        np.savez(path, np.zeros(masks, bool))
    dataset = rb.open_dataset(tmp_path / "in")
    result = rb.write_dataset(dataset.map_frames(rb.Flip()), tmp_path / "out")
    assert_masks_fit(result, {"wrist": "wrist"})
    assert reason in str(result)
    copy = rb.write_dataset(dataset, tmp_path / "copy")
    assert read_meta(copy.path, "modality")["mask"] == ENTRIES and path_of(copy.path, 1, CAMERA).exists()


def test_masks_that_end_early_are_damage(tmp_path):
    masked(tmp_path / "in", template="masks/{mask_key}/{episode_index}.npy")
    path = path_of(tmp_path / "in", 0, "wrist")
    path.write_bytes(path.read_bytes()[:-10])
    view = rb.open_dataset(tmp_path / "in").drop_frames({0: [0]})
    with pytest.raises(rb.DamagedError, match=r"0\.npy \(episode 0\)"):
        rb.write_dataset(view, tmp_path / "out")
    result = rb.write_dataset(view, tmp_path / "out", skip_broken=True)
    assert len(result.episodes) == 1
    assert_masks_fit(result, {"arm": "top", "wrist": "wrist"})


def test_masks_outside_the_dataset_are_not_followed(tmp_path):
    masked(tmp_path / "in", entries={"wrist": {}})
    path = path_of(tmp_path / "in", 1, "wrist")
    path.symlink_to(path.rename(tmp_path / "private.npz"))
    result = rb.write_dataset(rb.open_dataset(tmp_path / "in")[1:], tmp_path / "out")
    assert not list(result.path.rglob("*.npz"))
