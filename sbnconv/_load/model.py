"""Chooses how a file becomes a live model."""

import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from sbnconv import _progress
from sbnconv._checkpoint import (
    Checkpoint,
    count_devices,
    find_weight_sets,
    read_checkpoint,
    select_one,
    tensors_in,
)
from sbnconv._checkpoint.formats.torch_zip import corrupt
from sbnconv._errors import SbnconvError, describe, naming
from sbnconv._layers import find_layers, unwrap
from sbnconv._load import hub
from sbnconv._load.options import CONFIG, LoadOptions
from sbnconv._load.pickled import load_pickled
from sbnconv._load.specs import build_model
from sbnconv._load.weights import load_weights
from sbnconv._text import listing

_PROGRAMS = {"torchscript": "TorchScript", "pt2": "exported"}


@dataclass
class LoadedModel:
    """`module` is on the CPU: an nn.Module, a ScriptModule or an ExportedProgram."""

    module: Any
    format: str
    devices: dict[str, int]
    notes: list[str] = field(default_factory=list)
    input_shape: tuple[int, ...] | None = None


def load_model(path: Path, options: LoadOptions) -> LoadedModel:
    with naming(path), _progress.task("Loading the model"):
        checkpoint = read_checkpoint(path)
        loaded = LoadedModel(None, checkpoint.format, count_devices(checkpoint.root))
        if options.builds_model(path):
            _build(loaded, path, checkpoint, options)
        elif checkpoint.format in _PROGRAMS:
            loaded.module = _load_program(path, checkpoint, trust=options.trust)
        else:
            _unpickle(loaded, path, checkpoint, options)
        return loaded


def _build(loaded: LoadedModel, path: Path, checkpoint: Checkpoint, options: LoadOptions) -> None:
    weights = select_one(find_weight_sets(checkpoint.root), options.key)
    if options.model:
        model, loaded.input_shape = build_model(options.model, options.model_args)
    elif hub.is_timm(config := hub.read_config(path)):
        model, loaded.input_shape = hub.build_timm(config, options.model_args)
    else:
        _require_intact(checkpoint)
        loaded.module, loaded.input_shape = hub.load_transformers(path, config, options.model_args)
        return
    loaded.module = unwrap(model)
    load_weights(loaded.module, weights, loaded.notes).raise_if_any(options.model or f"the model in {CONFIG}")


def _unpickle(loaded: LoadedModel, path: Path, checkpoint: Checkpoint, options: LoadOptions) -> None:
    weights = select_one(find_weight_sets(checkpoint.root), options.key)
    if weights.kind != "model":
        folder = (
            f" Or pass the folder {path.parent}, which has a {CONFIG}." * (path.parent / CONFIG).is_file()
        )
        raise SbnconvError(
            "it holds weights but not the model that they belong to. Say how to build that: --model "
            f"torchvision:resnet50, --model timm:resnet18 or --model my_models.py:build.{folder}"
        )
    families = (layer.family for layer in find_layers({"": weights.node}))
    if packages := sorted({family.package for family in families if family and family.package}):
        loaded.notes.append(
            f"Layers from {listing(packages)} were loaded as the bundled ones, equal in eval."
        )
    loaded.module, _ = load_pickled(weights.node, trust=options.trust)


def _load_program(path: Path, checkpoint: Checkpoint, *, trust: bool) -> Any:
    if not trust:
        raise SbnconvError(
            f"it is a {_PROGRAMS[checkpoint.format]} program, and loading it runs the code inside. "
            "Pass --trust if you trust the file, or --model to take only its tensors."
        )
    _require_intact(checkpoint)
    try:
        with warnings.catch_warnings(), path.open("rb") as file:
            warnings.simplefilter("ignore")
            if checkpoint.format == "torchscript":
                return torch.jit.load(file, map_location="cpu")
            return torch.export.load(file)
    except Exception as error:
        raise SbnconvError(
            f"this torch cannot load the program ({describe(error)}). "
            "Use the version that saved it, or --model."
        ) from error


def _require_intact(checkpoint: Checkpoint) -> None:
    """For files that another library loads: none of them looks at checksums."""
    for _, tensor in tensors_in(checkpoint.root):
        if tensor.view and not tensor.view.storage.data.intact():
            raise corrupt(checkpoint.root, tensor.view.storage.data)
