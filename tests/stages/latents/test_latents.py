import html
import shutil
import warnings

import diffusers
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from diffusers import AutoencoderKLWan
from support.helpers import REAL_DATA, contents, dataset_in, editing, read_lines
from support.jobs import last_line, run_job, shown_as
from support.latent_files import as_the_trainer_reads
from support.oracles import assert_lerobot_sees, lerobot_reads
from support.rlds_data import numbered_droid
from support.segment_files import with_segments

import robonb as rb
from robonb.core.manifest import MANIFEST, unchanged_files
from robonb.demo.numbered import CAMERA, numbered_dataset
from robonb.demo.wan import tiny_wan
from robonb.stages.latents import models, pipeline

WRIST = "observation.images.wrist"
NUMBERS = ["latent_num_frames", "latent_height", "latent_width", "video_num_frames", "video_height", "video_width"]
NUMBERS += ["start_frame", "end_frame", "fps", "ori_fps"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_wan(tmp_path_factory.mktemp("wan"))


@pytest.fixture
def encode(model):
    return lambda *paths, **options: rb.encode_latents(*paths, **{"model": model, "height": 32, "width": 32} | options)


@pytest.mark.parametrize("target_fps", [30, 10])
def test_every_length_from_5_to_100_trains(tmp_path, encode, target_fps):
    root, stride = numbered_dataset(tmp_path / "in", [107]), 30 // target_fps
    typed = [{"episode_index": 0, "start_frame": 7, "end_frame": 7 + length} for length in range(5, 101)]
    result = encode(root, segments=typed, target_fps=target_fps)
    samples = as_the_trainer_reads(root, [CAMERA], result.action_per_frame)
    assert [end - start for _, start, end in samples] == list(range(4 * stride + 1, 101))
    assert len(result.skipped) == 4 * stride - 4 and (result.stride, result.fps) == (stride, target_fps)
    for (
        _,
        stored,
        actions,
    ) in samples.values():  # the actions of a latent frame are those that lead up to its last frame
        assert actions[4 * stride :: 4 * stride, 0].tolist() == stored["frame_ids"][:-1:4]


WAN21 = {
    "z_dim": 16,
    "is_residual": False,
    "patch_size": None,
    "in_channels": 3,
    "out_channels": 3,
    "scale_factor_spatial": 8,
}


@pytest.mark.parametrize(("config", "factor"), [({}, 16), (WAN21, 8)])
def test_batched_encoding_equals_the_libraries_one_at_a_time(tmp_path, monkeypatch, config, factor):
    model, batches, run = tiny_wan(tmp_path / "wan", **config), [], models.VideoEncoder.encode

    def counting(self, pieces):
        [frames] = pieces
        batches.append(len(frames))
        return run(self, [frames])

    monkeypatch.setattr(models.VideoEncoder, "encode", counting)
    tasks = ["Lift  it &amp;amp; turn", "a" * 600, "x"]
    root = numbered_dataset(
        tmp_path / "in", [21, 17, 18, 6], tasks, cameras=[CAMERA, WRIST], info={"chunks_size": 1000}
    )
    sizes = {CAMERA: (64, 96), WRIST: (64, 32)}
    rb.encode_latents(
        root, model=model, cameras={"top": sizes[CAMERA], "wrist": sizes[WRIST]}, target_fps=30, dtype="float32"
    )
    samples, vae = as_the_trainer_reads(root, list(sizes), 4), AutoencoderKLWan.from_pretrained(model, subfolder="vae")
    mean, std = (torch.tensor(vae.config[f"latents_{name}"]).view(-1, 1, 1, 1) for name in ("mean", "std"))
    text_encoder = transformers.UMT5EncoderModel.from_pretrained(model / "text_encoder")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model / "tokenizer")

    def text_emb(text):
        tokens = tokenizer(
            [" ".join(html.unescape(html.unescape(text)).split())],
            padding="max_length",
            max_length=512,
            truncation=True,
            return_tensors="pt",
        )
        return (
            text_encoder(tokens.input_ids, tokens.attention_mask).last_hidden_state * tokens.attention_mask[..., None]
        )[0].bfloat16()

    assert sorted(batches) == [1, 1, 3, 3] and len(samples) == 4
    for at, (camera, size) in enumerate(sizes.items()):
        for meta, video in rb.SegmentDataset(root, camera, 30, *size):
            latents, stored, _ = samples[meta["episode_index"], 0, meta["end_frame"]]
            expected = (vae.encode(video).latent_dist.mean[0] - mean) / std
            assert expected.shape[1:] == (meta["latent_frame_count"], size[0] // factor, size[1] // factor)
            torch.testing.assert_close(latents[at], expected.bfloat16(), rtol=2**-7, atol=1e-4)
            torch.testing.assert_close(stored["text_emb"], text_emb(meta["action_text"]), rtol=2**-7, atol=1e-4)
    torch.testing.assert_close(torch.load(root / "empty_emb.pt"), text_emb(""), rtol=2**-7, atol=1e-4)
    assert stored.keys() == {*NUMBERS, "latent", "text_emb", "frame_ids", "text", "robonb"}
    assert all(type(stored[key]) is int for key in NUMBERS)
    assert stored["latent"].untyped_storage().nbytes() == stored["latent"].numel() * 2


def test_in_place_only_adds_and_follows_the_chunk_size(tmp_path, encode):
    raw = with_segments(numbered_dataset(tmp_path / "raw", [20, 30, 20]), {1: [(2, 30, "stored")]})
    with editing(raw / "meta/info.json") as info:
        info |= {
            "chunks_size": 2,
            "data_path": info["data_path"].replace("{episode_chunk:03d}", "000"),
            "video_path": info["video_path"].replace("{episode_chunk:03d}", "000"),
        }
    root = rb.convert(raw, tmp_path / "in").output_path
    before, result = contents(root), encode(root)
    assert list(as_the_trainer_reads(root, [CAMERA], 12)) == [(0, 0, 20), (1, 2, 30), (2, 0, 20)]
    changed = {name for name, digest in before.items() if contents(root)[name] != digest}
    assert changed == {"meta/episodes.jsonl", MANIFEST} and unchanged_files(root) == before.keys()
    assert (
        "action_config for 2 episodes" in result.summary()
        and (root / "latents/chunk-001").exists()
        and not rb.check(root).findings
    )


def test_v30_gets_files_in_place_and_is_told_what_lingbot_needs(tmp_path, encode):
    root = dataset_in("v3.0", tmp_path / "in", lengths=[20])
    before, result = contents(root), encode(root)
    assert contents(root).items() > before.items() and "only v2.1" in result.summary()
    assert (root / f"latents/chunk-000/{CAMERA}/episode_000000_0_20.pth").exists()


def test_what_cannot_be_done_in_place_goes_to_an_output(tmp_path, encode):
    root = with_segments(numbered_dataset(tmp_path / "in", [40, 40]), {0: [(0, 40, "stored")]})
    unsound = shutil.copytree(root, tmp_path / "unsound")
    with editing(unsound / "meta/info.json") as info:
        info["total_episodes"] = 3
    view = rb.open_dataset(root)[::-1].drop_frames(lambda episode: episode["frame_index"] < 10)
    typed = [{"episode_index": 0, "start_frame": 5, "end_frame": 25, "action_text": "typed"}]
    cases = {
        "a view": (view, {}, [(0, 0, 30), (1, 0, 30)], CAMERA),
        "differ from its stored": (root, {"segments": typed}, [(0, 5, 25)], CAMERA),
        "lerobot cannot read": (unsound, {}, [(0, 0, 40), (1, 0, 40)], CAMERA),
        "RLDS": (
            numbered_droid(tmp_path, [14]),
            {"cameras": "wrist_image_left", "target_fps": 5},
            [(0, 0, 14)],
            "observation.images.wrist_image_left",
        ),
    }
    before = contents(root)
    for at, (reason, (source, options, expected, camera)) in enumerate(cases.items()):
        with pytest.raises(rb.ParameterError, match=f"{reason}.*output_path"):
            encode(source, **options)
        result = encode(source, tmp_path / str(at), **options)
        assert list(as_the_trainer_reads(result.path, [camera], 12)) == expected and rb.check(result).ok
        assert encode(source, tmp_path / str(at), **options).written == 0
    assert contents(root) == before
    with pytest.raises(rb.OutputError, match="overwrite"):
        encode(view.relabel("another task"), tmp_path / "0")


def test_a_rerun_keeps_only_files_whose_settings_match(tmp_path, encode):
    root = numbered_dataset(tmp_path / "in", [20, 30, 40, 10])
    first, second, third = (file.path for file in encode(root, target_fps=15).files[:3])
    first.write_bytes(first.read_bytes()[:500])
    second.unlink()
    with_segments(root, {0: [(0, 20, "a new text")]})
    assert encode(root, target_fps=15).written == 3 and torch.load(third)["text"] == "a new text"
    skipping = rb.SegmentDataset(root, "top", 15, 32, 32, skip_existing=True)
    assert (
        len(skipping) == 0
        and skipping.skipped_keys[2, 0, 40] == 5
        and len(rb.SegmentDataset(root, "top", 15, 64, 32, skip_existing=True)) == 4
    )
    before, other = contents(root), tiny_wan(tmp_path / "other", seed=1)
    for options, reason in [
        ({"height": 64}, "another height"),
        ({"target_fps": 10}, "another stride"),
        ({"model": other}, "other models"),
    ]:
        with pytest.raises(rb.OutputError, match=f"{reason}.*overwrite"):
            encode(root, **{"target_fps": 15} | options)
    assert contents(root) == before
    assert encode(root, overwrite=True).written == 3 and len(as_the_trainer_reads(root, [CAMERA], 12)) == 3
    torch.save({"latent": torch.zeros(1)}, first)
    with pytest.raises(rb.OutputError, match="another tool"):
        encode(root)


def test_earlier_work_is_neither_lost_nor_mixed_in(tmp_path, encode):
    root = numbered_dataset(tmp_path / "in", [20], cameras=[CAMERA, WRIST])
    [file], before = encode(root, cameras="top").files, contents(root)
    with pytest.raises(rb.OutputError, match=r"another stride\. Encode that camera too"):
        encode(root, cameras="wrist", target_fps=30, overwrite=True)
    with pytest.raises(rb.ParameterError, match="Cannot load"):
        encode(root, cameras="top", text_model=tmp_path, overwrite=True)
    with pytest.raises(rb.OutputError, match="other models"):
        encode(root, cameras="top", dtype="bfloat16")
    assert contents(root) == before
    taller = encode(root, cameras="wrist", height=64)
    assert taller.written == 1 and "{'wrist': [64, 32], 'top': [32, 32]}. LingBot-VA cannot join" in taller.summary()
    torch.save({"frame_ids": np.arange(5)}, file.path)
    with pytest.raises(rb.OutputError, match="another tool"):
        encode(root, cameras="top")
    shutil.rmtree(root / "latents")
    for camera in (CAMERA, WRIST):
        assert (
            encode(rb.open_dataset(root).select_cameras(camera), tmp_path / "out", overwrite=True).files[0].camera
            == camera
        )


def test_each_text_is_encoded_once_and_a_batch_that_does_not_fit_is_halved(tmp_path, encode, monkeypatch):
    texts, embed, run = [], pipeline.embed_texts, models.VideoEncoder.encode
    monkeypatch.setattr(pipeline, "embed_texts", lambda *given: texts.extend(given[1]) or embed(*given))

    def small_device(self, pieces):
        [frames] = pieces
        if len(frames) > 2:
            raise torch.OutOfMemoryError
        return run(self, [frames])

    whole = [torch.load(file.path)["latent"] for file in encode(numbered_dataset(tmp_path / "a", [20] * 5)).files]
    assert sorted(texts) == ["", "pick", "place"]
    monkeypatch.setattr(models.VideoEncoder, "encode", small_device)
    halved = [torch.load(file.path)["latent"] for file in encode(numbered_dataset(tmp_path / "b", [20] * 5)).files]
    torch.testing.assert_close(halved, whole, rtol=2**-7, atol=1e-4)


@pytest.mark.parametrize("frames_in_memory", [4, 9, 16])
def test_a_clip_too_long_for_memory_is_encoded_in_pieces(tmp_path, encode, monkeypatch, frames_in_memory):
    [whole] = encode(numbered_dataset(tmp_path / "a", [100])).files
    sizes, run = [], models.VideoEncoder.encode
    monkeypatch.setattr(pipeline, "HOST_BYTES", frames_in_memory * 3 * whole.size[0] * whole.size[1])
    monkeypatch.setattr(
        models.VideoEncoder, "encode", lambda self, pieces: run(self, (sizes.append(p.shape[1]) or p for p in pieces))
    )
    [pieced] = encode(numbered_dataset(tmp_path / "b", [100])).files
    assert sum(sizes) == 33 and max(sizes) <= frames_in_memory + 1
    assert torch.equal(torch.load(pieced.path)["latent"], torch.load(whole.path)["latent"])


def test_a_successful_run_writes_nothing_to_stderr(tmp_path, capfd, caplog, monkeypatch):
    for library in (diffusers, transformers):  # their own handlers hold the stderr of an earlier test
        monkeypatch.setattr(library.utils.logging.get_logger(), "propagate", True)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", UserWarning)
        warnings.simplefilter("always", FutureWarning)
        result = rb.encode_latents(numbered_dataset(tmp_path / "in"), model=tiny_wan(tmp_path / "wan"), size=32)
        result.reconstructions()
    shown = [str(one.message) for one in warned if issubclass(one.category, UserWarning | FutureWarning)]
    assert (capfd.readouterr().err, caplog.messages, shown) == ("", [], [])
    assert all(library.utils.logging.is_progress_bar_enabled() for library in (diffusers, transformers))


def test_random_weights_never_stand_in(tmp_path, encode, model):
    root, broken = numbered_dataset(tmp_path / "in"), shutil.copytree(model, tmp_path / "broken")
    weights = safetensors.torch.load_file(path := next(broken.glob("vae/*.safetensors")))
    safetensors.torch.save_file({key: value.clone() for key, value in weights.items() if "conv_in" not in key}, path)
    for wrong, message in [(tmp_path / "absent", "no model folder"), (tmp_path, "Cannot load"), (broken, "lacks")]:
        with pytest.raises(rb.ParameterError, match=message):
            encode(root, model=wrong)
    assert not list(root.rglob("*.pth")) and "action_config" not in read_lines(root / "meta/episodes.jsonl")[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"width": 100}, "multiples of 32"),
        ({"target_fps": 1}, "No segment has the 121 frames"),
        ({"device": "gpu"}, "device"),
        ({"cameras": "side"}, "Unknown camera"),
    ],
)
def test_bad_requests_change_nothing(tmp_path, encode, options, message):
    before = contents(root := numbered_dataset(tmp_path / "in"))
    with pytest.raises(rb.ParameterError, match=message):
        encode(root, **options)
    assert contents(root) == before


@pytest.mark.full
def test_lerobot_opens_real_data_with_latents(tmp_path, encode):
    sources = [
        rb.open_dataset(REAL_DATA / name)[:2] for name in ("v21_g1_av1_subset", "v21_cr5_av1", "v30_image_dtype")
    ]
    results = [encode(source, tmp_path / str(at), target_fps=source.fps / 2) for at, source in enumerate(sources)]
    for found, source, result in zip(lerobot_reads("v2.1", results, most=20), sources, results, strict=True):
        assert_lerobot_sees(found, source)
        assert len(as_the_trainer_reads(result.path, source.cameras, 8)) == 2 - len(result.skipped) > 0


@pytest.mark.full
def test_the_job_from_a_terminal(tmp_path, model):
    code, shown, outputs = run_job("latents", tmp_path, "-p", "height", "64", "-p", "width", "64")
    assert (
        code == 0 and "random weights" in shown and "action_per_frame = 20" in shown and shown_as(outputs, "image/jpeg")
    )
    samples = as_the_trainer_reads(next(tmp_path.glob("robonb-demo-*/output")), ["observation.images.ego_view"], 20)
    assert [episode for episode, _, _ in samples] == [0, 1, 3, 4, 5]  # the demo's operator discarded one
    numbered_dataset(tmp_path / "in")
    code, shown, _ = run_job("latents", tmp_path, "-p", "dataset_path", "in", "-p", "model", "./nowhere")
    assert code == 1 and "no model folder" in last_line(shown)
