"""A Jupyter-first workspace for robot-learning data."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Arrow's own allocator holds on to what the codecs could reuse, which adds about 50 MB to a job's peak.
os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")

# Names load on first use, so that `import robonb` costs nothing.
_EXPORTS = {
    "core.errors": ["DamagedError", "MergeError", "OutputError", "ParameterError", "RobonbError"],
    "core.stores": ["RemoteError"],
    "data.dataset": ["Dataset"],
    "data.episode": ["Episode"],
    "data.idle": ["idle_frames"],
    "data.stale": ["stale_frames", "stale_mask"],
    "formats.arrays": ["from_episodes"],
    "formats.io": ["concat", "open_dataset", "write_dataset"],
    "media.transforms": ["Crop", "Flip", "Resize", "Rotate", "SwapRedBlue"],
    "stages.check.job": ["check"],
    "stages.clean.job": ["clean"],
    "stages.compare": ["compare"],
    "stages.convert": ["convert"],
    "stages.droid.loader": ["DroidLoader"],
    "stages.droid.prepare": ["prepare_droid"],
    "stages.droid.sources": ["DroidActionSpace", "RldsSource"],
    "stages.loading.frames": ["FrameDataset"],
    "stages.latents.dataset": ["SegmentDataset", "collate_segments"],
    "stages.latents.encode": ["encode_latents"],
    "stages.loading.loader": ["Loader"],
    "stages.norm_stats.job": ["norm_stats"],
    "stages.oxe.export": ["export_oxe"],
    "stages.profile": ["profile"],
    "stages.samples.evaluate": ["eval_samples"],
    "stages.samples.export": ["export_samples"],
    "stages.samples.windows": ["ActionWindows"],
    "viz.show": ["show"],
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}
# What to install for a name, where its first missing package would not tell.
_EXTRAS = {
    "encode_latents": "models",
    "export_oxe": "rlds,models",
    **dict.fromkeys(["ActionWindows", "eval_samples", "export_samples"], "torch"),
}

if TYPE_CHECKING:
    from .core.errors import DamagedError as DamagedError
    from .core.errors import MergeError as MergeError
    from .core.errors import OutputError as OutputError
    from .core.errors import ParameterError as ParameterError
    from .core.errors import RobonbError as RobonbError
    from .core.stores import RemoteError as RemoteError
    from .data.dataset import Dataset as Dataset
    from .data.episode import Episode as Episode
    from .data.idle import idle_frames as idle_frames
    from .data.stale import stale_frames as stale_frames
    from .data.stale import stale_mask as stale_mask
    from .formats.arrays import from_episodes as from_episodes
    from .formats.io import concat as concat
    from .formats.io import open_dataset as open_dataset
    from .formats.io import write_dataset as write_dataset
    from .media.transforms import Crop as Crop
    from .media.transforms import Flip as Flip
    from .media.transforms import Resize as Resize
    from .media.transforms import Rotate as Rotate
    from .media.transforms import SwapRedBlue as SwapRedBlue
    from .stages.check.job import check as check
    from .stages.clean.job import clean as clean
    from .stages.compare import compare as compare
    from .stages.convert import convert as convert
    from .stages.droid.loader import DroidLoader as DroidLoader
    from .stages.droid.prepare import prepare_droid as prepare_droid
    from .stages.droid.sources import DroidActionSpace as DroidActionSpace
    from .stages.droid.sources import RldsSource as RldsSource
    from .stages.loading.frames import FrameDataset as FrameDataset
    from .stages.latents.dataset import SegmentDataset as SegmentDataset
    from .stages.latents.dataset import collate_segments as collate_segments
    from .stages.latents.encode import encode_latents as encode_latents
    from .stages.loading.loader import Loader as Loader
    from .stages.norm_stats.job import norm_stats as norm_stats
    from .stages.oxe.export import export_oxe as export_oxe
    from .stages.profile import profile as profile
    from .stages.samples.evaluate import eval_samples as eval_samples
    from .stages.samples.export import export_samples as export_samples
    from .stages.samples.windows import ActionWindows as ActionWindows
    from .viz.show import show as show


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'robonb' has no attribute {name!r}")
    with import_module(".core.extras", __name__).naming_extras(_EXTRAS.get(name, "")):
        return getattr(import_module(f".{_MODULE_OF[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted(_MODULE_OF)
