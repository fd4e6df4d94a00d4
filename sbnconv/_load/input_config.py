"""The input that a model's library, or its folder, says that it was trained on."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from sbnconv._architectures import Candidate, Shape
from sbnconv._data import Normalization
from sbnconv._load import torchvision_models

# The length of the clips that torchvision's video models were trained on.
_FRAMES = 16


@dataclass(frozen=True)
class InputConfig:
    """`shape` is of one sample, with its batch axis. Either is None where nothing is recorded."""

    shape: Shape | None = None
    normalization: Normalization | None = None


def input_config(model: torch.nn.Module, built_as: Candidate) -> InputConfig:
    if built_as.library == "torchvision":
        return _of_torchvision(model, built_as)
    return _of_timm(model, built_as.arguments)


def normalization(mean: object, std: object, channels: int) -> Normalization | None:
    """From a config's lists, if they suit this many channels."""
    try:
        means, stds = (tuple(float(number) for number in side) for side in (mean, std))  # type: ignore[attr-defined]
    except (TypeError, ValueError):
        return None
    is_usable = {len(means), len(stds)} <= {1, channels} and min(stds) > 0
    return Normalization(means, stds) if is_usable else None


def _of_timm(model: torch.nn.Module, arguments: Mapping[str, Any]) -> InputConfig:
    """Also for the user's own function, where it returns one of timm's models."""
    config = getattr(model, "pretrained_cfg", None)
    if not isinstance(config, dict) or "input_size" not in config:
        return InputConfig()
    channels, *size = config["input_size"]
    channels = arguments.get("in_chans") or getattr(model, "in_chans", channels)
    given = arguments.get("img_size")
    if isinstance(given, int):
        size = [given, given]
    elif isinstance(given, list | tuple):
        size = list(given)
    return InputConfig((1, channels, *size), normalization(config.get("mean"), config.get("std"), channels))


def _of_torchvision(model: Any, built_as: Candidate) -> InputConfig:
    task = torchvision_models.task_of(built_as.name)
    if task == "detection":  # They normalise for themselves, and most take any size.
        fixed = model.transform.fixed_size
        return InputConfig((1, 3, *fixed) if fixed else None, Normalization((0.0,), (1.0,)))
    preset = torchvision_models.preset_of(built_as.name)
    size = getattr(preset, "crop_size", None) or getattr(preset, "resize_size", None)
    if size is None:
        return InputConfig()
    given: Any = built_as.arguments.get("in_chans")
    channels = given or 3
    height, width = size[0], size[-1]
    shape = (1, channels, _FRAMES, height, width) if task == "video" else (1, channels, height, width)
    return InputConfig(shape, normalization(preset.mean, preset.std, channels))
