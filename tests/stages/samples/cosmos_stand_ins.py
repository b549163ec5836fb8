"""Stand-ins for the parts of NVIDIA/cosmos-framework that meet a sample. They refuse what Cosmos refuses."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
import torch

DEFAULT_VIEWPOINT_TEMPLATES = {"wrist_view": "The sentence that Cosmos has for a wrist camera."}


class OmniSampleOverrides(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")

    name: str | None = None
    output_dir: Path | None = None
    num_outputs: pydantic.PositiveInt | None = None
    seed: int | None = None
    prompt: str | None = None
    resolution: Literal["256", "480", "704", "720", "768", "1080"] | None = None
    raw_action_dim: int | None = None
    num_steps: pydantic.PositiveInt | None = None
    guidance: Annotated[float, pydantic.Field(ge=0, le=7)] | None = None


@dataclass
class SequencePlan:
    has_text: bool
    has_vision: bool = False
    condition_frame_indexes_vision: list[int] = field(default_factory=list)
    has_action: bool = False
    condition_frame_indexes_action: list[int] = field(default_factory=list)
    action_start_frame_offset: int = 1


@dataclass(frozen=True)
class ActionProcessingRecord:
    raw_action_dim: int
    action_normalizer: Any


def infer(arguments, batch, max_action_dim=64):
    """Read a sample as the inference does. The model is perfect: it predicts the actions that it was shown."""
    if arguments.num_outputs != 1 and arguments.output_dir is None:
        raise ValueError("Several outputs need an output_dir")
    for _ in range(arguments.num_outputs):
        arguments.model_copy(deep=True).model_dump_json()
    if not all(isinstance(batch[key], torch.Tensor) for key in ("video", "action", "domain_id")):
        raise ValueError("Video, action and domain must be tensors")
    [caption], [plan], [record] = (batch[key] for key in ("ai_caption", "sequence_plan", "action_processing_record"))
    if not isinstance(caption, str):
        raise TypeError("The tokenizer takes text")
    given = (plan.condition_frame_indexes_vision, plan.condition_frame_indexes_action)
    if not isinstance(record, ActionProcessingRecord):
        raise TypeError("Not a record")
    if batch["action"].shape[-1] != max_action_dim:
        raise RuntimeError("The model's action layer has another width")
    actions = batch["action"][0, :, : record.raw_action_dim]
    if record.action_normalizer is not None:
        actions = record.action_normalizer.denormalize_action(actions)
    return given, actions


class RawWindows(torch.utils.data.Dataset):
    def __init__(self, is_augmented=False):
        self._mode = "wam"
        self.is_augmented = is_augmented

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return {
            "video": torch.full((3, 5, 300, 400), index, dtype=torch.uint8),
            "action": torch.full((4, 7), float(index)),
            "domain_id": torch.tensor(5),
            "mode": self._mode,
            "is_augmented": self.is_augmented,
        }


@dataclass
class Pipeline:
    max_action_dim: int
    text_tokenizer: Any = "a large model"

    def __call__(self, item, resolution):
        assert self.text_tokenizer is None
        given_actions = [0, 1, 2, 3] if item["mode"] == "forward_dynamics" else []
        return item | {
            "action": torch.nn.functional.pad(item["action"], (0, self.max_action_dim - 7)),
            "raw_action_dim": torch.tensor(7),
            "ai_caption": {"actions": [{"description": "Öffne."}]},
            "sequence_plan": SequencePlan(True, True, [0], True, given_actions),
            "action_processing_record": ActionProcessingRecord(7, None),
            "told_resolution": resolution,
        }


class Transformed(torch.utils.data.Dataset):
    """As in the shipped recipes, the dataset and its transform are private."""

    def __init__(self, dataset, transform, resolution):
        self._dataset, self._transform, self._resolution = dataset, transform, resolution

    def __len__(self):
        return len(self._dataset)

    def __getitem__(self, index):
        return self._transform(self._dataset[index], self._resolution)


@dataclass
class Shuffled(torch.utils.data.IterableDataset):
    _dataset: Any

    def __len__(self):
        return len(self._dataset)

    def __iter__(self):
        while True:
            yield from (self._dataset[index] for index in (2, 0, 1))


def shipped_dataset(root, resolution="256", max_action_dim=32, iterable_shuffle=False, use_image_augmentation=False):
    dataset = Transformed(RawWindows(use_image_augmentation), Pipeline(max_action_dim), resolution)
    return Shuffled(dataset) if iterable_shuffle else dataset


class Wrapper(torch.utils.data.IterableDataset):
    """Leaves its transform to the caller."""

    def __init__(self, list_of_datasets, max_action_dim=32, resolution=None):
        self.dataset, self.transform = list_of_datasets[0]["dataset"], Pipeline(max_action_dim)

    def __iter__(self):
        raise NotImplementedError("Only training draws from the wrapper")
