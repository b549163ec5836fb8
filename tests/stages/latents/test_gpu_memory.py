"""The job on a simulated GPU. Its tensors stay on the CPU, but they count against the card's memory."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch.multiprocessing.reductions import StorageWeakRef

import robonb as rb
from robonb.demo.numbered import numbered_dataset
from robonb.demo.wan import tiny_wan
from robonb.stages.latents import encode, models, pipeline

SMALL, LARGE = 8e6, 1e8  # bytes; the text encoder of `model` fits only on the large card
FULL = {
    "cuda": lambda: torch.OutOfMemoryError("CUDA out of memory."),
    "mps": lambda: RuntimeError("MPS backend out of memory"),
}


class Card:
    def __init__(self, monkeypatch, kind, capacity):
        self.kind, self.capacity = kind, capacity
        self.tensors = {}  # the bytes of each storage that was moved here
        self.reserved = 0  # like PyTorch's cache, it shrinks only when it is emptied
        self.refusals = 0
        self.non_blocking = []
        self.real_to = torch.Tensor.to
        monkeypatch.setattr(torch.Tensor, "to", lambda *given, **named: self.move(*given, **named))
        monkeypatch.setattr(getattr(torch, kind), "empty_cache", self.empty_cache)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (capacity - self.reserved, capacity))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda at: SimpleNamespace(uuid=f"test-{id(self)}"))
        for module in (encode, pipeline):
            monkeypatch.setattr(module, "checked_device", lambda device: device or kind)

    def used(self):
        return sum(size for storage, size in self.tensors.items() if not storage.expired())

    def empty_cache(self):
        self.reserved = self.used()

    def move(self, tensor, *given, **named):
        options = {key: value for key, value in named.items() if key != "copy"}
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*given, **options)
        if device is None:
            return self.real_to(tensor, *given, **named)
        is_here = StorageWeakRef(tensor.untyped_storage()) in self.tensors
        if device.type != self.kind:
            return self.real_to(tensor, device, dtype, copy=is_here)
        self.non_blocking.append(non_blocking)
        if is_here:
            return self.real_to(tensor, "cpu", dtype)
        moved = self.real_to(tensor, "cpu", dtype, copy=True)
        if self.used() + moved.nbytes > self.capacity:
            self.refusals += 1
            raise FULL[self.kind]()
        self.tensors[StorageWeakRef(moved.untyped_storage())] = moved.nbytes
        self.reserved = max(self.reserved, self.used())
        return moved


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tiny_wan(tmp_path_factory.mktemp("wan"))
    config = transformers.UMT5Config.from_pretrained(folder / "text_encoder", d_ff=2**15)
    transformers.UMT5EncoderModel(config).save_pretrained(folder / "text_encoder")  # 13 MB, more than the VAE
    return folder


@pytest.fixture(scope="module")
def run(tmp_path_factory, model):
    def latents_and_texts(device, **options):
        root = numbered_dataset(tmp_path_factory.mktemp("run") / "in", [13, 13])
        result = rb.encode_latents(root, model=model, size=32, dtype="float32", device=device, **options)
        stored = [torch.load(file.path) for file in result.files]
        return [torch.load(root / "empty_emb.pt"), *(one[key] for one in stored for key in ("latent", "text_emb"))]

    return latents_and_texts


@pytest.fixture(scope="module")
def on_the_cpu(run):
    return run("cpu")


def before_each_call(monkeypatch, owner, name, action):
    real = getattr(owner, name)

    def watched(*given, **named):
        action()
        return real(*given, **named)

    monkeypatch.setattr(owner, name, watched)


@pytest.mark.parametrize(("kind", "capacity"), [("cuda", SMALL), ("mps", SMALL), ("cuda", LARGE)])
def test_texts_go_to_the_cpu_only_if_the_weights_do_not_fit(run, on_the_cpu, monkeypatch, kind, capacity):
    card, at_texts, at_vae = Card(monkeypatch, kind, capacity), [], []
    before_each_call(monkeypatch, transformers.UMT5EncoderModel, "forward", lambda: at_texts.append(card.reserved))
    before_each_call(monkeypatch, pipeline, "VideoEncoder", lambda: at_vae.append(card.reserved))
    torch.testing.assert_close(run(kind), on_the_cpu, rtol=2**-7, atol=1e-4)
    if capacity == SMALL:
        assert card.refusals == 1 and at_texts == [0]
    else:
        assert card.refusals == 0 and at_texts[0] > SMALL
    assert at_vae == [0] and card.reserved == 0
    assert card.non_blocking and not any(card.non_blocking)


@pytest.mark.parametrize(
    "error", [FULL["cuda"], lambda: RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate")]
)
def test_the_remaining_texts_go_to_the_cpu_if_a_batch_does_not_fit(run, on_the_cpu, monkeypatch, error):
    card, was_on_card = Card(monkeypatch, "cuda", LARGE), []

    def fail_second():
        was_on_card.append(card.reserved > 0)
        if len(was_on_card) == 2:
            raise error()

    monkeypatch.setattr(models, "_TEXTS_PER_BATCH", 1)
    before_each_call(monkeypatch, transformers.UMT5EncoderModel, "forward", fail_second)
    torch.testing.assert_close(run("cuda"), on_the_cpu, rtol=2**-7, atol=1e-4)
    assert was_on_card == [True, True, False, False]


def test_a_card_too_small_for_the_vae_is_named_and_freed(run, monkeypatch):
    card = Card(monkeypatch, "cuda", 1e5)
    with pytest.raises(rb.RobonbError, match="VAE does not fit on cuda"):
        run("cuda")
    assert card.reserved == 0


@pytest.mark.parametrize(
    "failing",
    [None, (transformers.UMT5EncoderModel, "forward"), (models, "patchify"), (pipeline.LatentFile, "save")],
    ids=["nothing", "texts", "vae", "saving"],
)
def test_a_worker_frees_the_card_before_its_lock_whatever_fails(run, monkeypatch, failing):
    card, at_release, claim = Card(monkeypatch, "cuda", LARGE), [], pipeline.claim_one_of

    @contextmanager
    def watched_claim(names):
        with claim(names) as position:
            try:
                yield position
            finally:
                at_release.append(card.reserved)

    def fail():
        raise RuntimeError("not about memory")

    monkeypatch.setattr(pipeline, "claim_one_of", watched_claim)
    outcome = nullcontext()
    if failing:
        before_each_call(monkeypatch, *failing, fail)
        outcome = pytest.raises(Exception, match="not about memory")
    with ThreadPoolExecutor(1) as executor, outcome:
        run("cuda", executor=executor)
    assert card.tensors and set(at_release) == {0}
