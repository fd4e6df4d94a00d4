"""Chooses how a file becomes a live model."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from sbnconv import _progress
from sbnconv._checkpoint import Checkpoint, corrupt, count_devices, tensors_in
from sbnconv._errors import SbnconvError, describe, naming
from sbnconv._layers import Contents, find_layers, unwrap
from sbnconv._load import hub
from sbnconv._load.mismatch import Mismatch, Shape
from sbnconv._load.pickled import load_pickled
from sbnconv._load.specs import build_model
from sbnconv._load.state_dict import load_weights
from sbnconv._load_options import CONFIG, LoadOptions
from sbnconv._log import quiet
from sbnconv._text import listing


@dataclass
class LoadedModel:
    """A live model, and what was learnt while loading it.

    Attributes:
        module: An nn.Module, a ScriptModule or an ExportedProgram, on the CPU.
        contents: The checkpoint that it came from, as it was read.
        notes: Sentences for the report.
        input_shape: One sample's, with its batch axis, if the model's config gives it.
    """

    module: Any
    contents: Contents
    notes: list[str] = field(default_factory=list)
    input_shape: Shape | None = None

    @property
    def format(self) -> str:
        return self.contents.checkpoint.format.name

    @property
    def devices(self) -> dict[str, int]:
        """How many of the file's tensors were saved on each."""
        return count_devices(self.contents.checkpoint.root)


def load_model(source: Path | Contents, options: LoadOptions) -> LoadedModel:
    """The model in a checkpoint, or the one that `options` names with the checkpoint's weights.

    Args:
        source: A file or folder, or one that is open already. Its tree is not changed.
        options: How to build the model, which weights to take, and whether the file's code may run.
    """
    path = source if isinstance(source, Path) else source.path
    with naming(path), _progress.task("Loading the model"):
        contents = Contents(source, options.key) if isinstance(source, Path) else source
        if options.builds_model(path):
            return _build(contents, options)
        if contents.checkpoint.format.program:
            return LoadedModel(_load_program(contents.checkpoint, trust=options.trust), contents)
        return _unpickle(contents, options)


def check_fit(contents: Contents, options: LoadOptions) -> Mismatch:
    """Build the model that `options.model` names, load the weights into it, and return what does not fit.

    Raises:
        UnloadableWeights: The model was built, but the tensors cannot be read or given to it.
        SbnconvError: The file has no single set of weights, or the model cannot be built.
    """
    assert options.model is not None
    weights = contents.weights
    model, _ = build_model(options.model, options.model_args)
    return load_weights(unwrap(model), weights, [])


def _build(contents: Contents, options: LoadOptions) -> LoadedModel:
    weights = contents.weights
    if options.model:
        model, shape = build_model(options.model, options.model_args)
    elif hub.is_timm(config := hub.read_config(contents.path)):
        model, shape = hub.build_timm(config, options.model_args)
    else:
        _require_intact(contents.checkpoint)
        model, shape = hub.load_transformers(contents.path, config, options.model_args)
        return LoadedModel(model, contents, input_shape=shape)
    loaded = LoadedModel(unwrap(model), contents, input_shape=shape)
    load_weights(loaded.module, weights, loaded.notes).raise_if_any(options.model or f"the model in {CONFIG}")
    return loaded


def _unpickle(contents: Contents, options: LoadOptions) -> LoadedModel:
    if contents.weights.kind != "model":
        message = (
            "it holds weights but not the model that they belong to. Say how to build that: --model "
            "torchvision:resnet50, --model timm:resnet18 or --model my_models.py:build."
        )
        if (contents.path.parent / CONFIG).is_file():
            message += f" Or pass the folder {contents.path.parent}, which has a {CONFIG}."
        raise SbnconvError(message)
    notes = []
    families = (layer.family for layer in find_layers({"": contents.weights.node}))
    if packages := sorted({family.package for family in families if family and family.package}):
        notes.append(f"Layers from {listing(packages)} were loaded as the bundled ones, equal in eval.")
    model, _ = load_pickled(contents.weights.node, trust=options.trust)
    return LoadedModel(model, contents, notes)


def _load_program(checkpoint: Checkpoint, *, trust: bool) -> Any:
    if not trust:
        raise SbnconvError(
            f"it is a {checkpoint.format.program} program, and loading it runs the code inside. "
            "Pass --trust if you trust the file, or --model to take only its tensors."
        )
    _require_intact(checkpoint)
    assert checkpoint.data is not None
    try:
        with quiet(), checkpoint.data.stream() as file:
            if checkpoint.format.loader == "torch.jit.load":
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
