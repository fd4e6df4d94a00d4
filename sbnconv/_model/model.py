"""`Model`: a live model, loaded once, with what was learnt while loading it. Loading runs no data."""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from sbnconv import _progress
from sbnconv._checkpoint import count_devices, read_array
from sbnconv._errors import naming
from sbnconv._layers import Contents, Layer, find_layers, prefix_remover, unwrap
from sbnconv._model.recognition.keys import Shape, densenet_key
from sbnconv._question import Unknown
from sbnconv._report import Architecture, FileReport, Note, Report
from sbnconv._source import InputConfig, Source, as_call
from sbnconv._text import count, join_path, listing

if TYPE_CHECKING:
    from sbnconv._runtime.torch_runner import TorchRunner


@dataclass
class Mismatch:
    """The keys that do not fit. It is false if there are none.

    Attributes:
        missing: The model's keys that the file lacks.
        unexpected: The file's keys that the model lacks.
        misshapen: The file's shape and the model's, by the file's key.
        path: Where the weights are in the file.
        cause: Why they differ and what to do, if that is known.
        suspects: The arguments that could be the cause.
    """

    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    misshapen: dict[str, tuple[Shape, Shape]] = field(default_factory=dict)
    path: str = ""
    cause: str = ""
    suspects: list[Unknown] = field(default_factory=list)

    @classmethod
    def between(cls, saved: Mapping[str, Shape], own: Mapping[str, Shape | None]) -> "Mismatch":
        """Compare a file's shapes with a model's, in which a lazy tensor has None."""
        wrong = {k: (saved[k], v) for k, v in own.items() if v is not None and saved.get(k, v) != v}
        return cls([key for key in own if key not in saved], [key for key in saved if key not in own], wrong)

    def __bool__(self) -> bool:
        return bool(self.missing or self.unexpected or self.misshapen)

    @property
    def keys(self) -> list[str]:
        """Every key that does not fit, as a path in the file."""
        return [join_path(self.path, key) for key in (*self.missing, *self.unexpected, *self.misshapen)]

    @property
    def summary(self) -> str:
        shapes = [f"{key} is {list(has)}, not {list(wants)}" for key, (has, wants) in self.misshapen.items()]
        groups = {"missing": self.missing, "unexpected": self.unexpected, "misshapen": shapes}
        return "; ".join(
            f"{count(len(keys), f'{label} key')} ({listing(keys, 2)})"
            for label, keys in groups.items()
            if keys
        )

    @property
    def remedy(self) -> str:
        return self.cause or "Check that this is the model that was trained, with the same arguments."


@dataclass
class Model:
    """A model and what is known about it.

    Attributes:
        module: An nn.Module without its wrappers, a ScriptModule or an ExportedProgram.
        contents: The file that it came from, under the key that was taken. None for a live model.
        example: A Python caller's example inputs.
        spec: What built it, as `--model` names that. Empty if the file or transformers did.
        arguments: Those that it was built with.
        alternatives: Other models with the same keys and shapes.
        config: What its config, or its library, says about its input.
        notes: Remarks for the report.
        unknowns: What was only proposed. A job that writes anything must ask for these first.
        mismatch: The keys that did not fit. If there are any, the model's outputs mean nothing.
        wrapper: The path under which the file holds it, in a module that was left out. Usually "".
        metadata: What its library's own tools expect to find in an ONNX file.
        prepare_for_onnx: Makes the module return what those tools expect.
    """

    module: Any
    contents: Contents | None = None
    example: object = None
    spec: str = ""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    alternatives: list[str] = field(default_factory=list)
    config: InputConfig = field(default_factory=InputConfig)
    notes: list[Note] = field(default_factory=list)
    unknowns: list[Unknown] = field(default_factory=list)
    mismatch: Mismatch = field(default_factory=Mismatch)
    wrapper: str = ""
    metadata: Mapping[str, str] = field(default_factory=dict)
    prepare_for_onnx: Callable[[], None] = lambda: None

    @property
    def architecture(self) -> Architecture | None:
        arguments = {name: _as_json(value) for name, value in self.arguments.items()}
        return Architecture(self.spec, arguments, self.alternatives) if self.spec else None

    @cached_property
    def runner(self) -> "TorchRunner":
        import torch

        from sbnconv._runtime.torch_runner import TorchRunner

        module = self.module if isinstance(self.module, torch.nn.Module) else self.module.module()
        example = None if self.example is None else as_call(self.example)
        return TorchRunner(module, example, is_owned=self.contents is not None)

    @cached_property
    def layers(self) -> list[Layer]:
        """Its BatchNorm layers, with the tensors that they held when this was first read."""
        return find_layers({"": self.runner.module})

    @cached_property
    def saved(self) -> dict[Layer, list[Layer]]:
        """For each of `layers`, the file's layers that it came from: several, if it has several names."""
        if self.contents is None:
            return {layer: [] for layer in self.layers}
        root = self.contents.weights.name
        in_file = [k for k in self.contents.layers if k.places[0].root == root and k.has_statistics]
        by_name: dict[str, list[Layer]] = defaultdict(list)
        for each, names in _bare_names(in_file).items():
            for name in names:
                by_name[name.removeprefix(f"{self.wrapper}.")].append(each)
        saved = {}
        for layer, names in _bare_names(self.layers).items():
            own = [each for name in names for each in by_name[name]]
            if not own and layer.has_statistics:  # The model has renamed its keys on loading.
                alike = [each for each in in_file if _have_same_statistics(layer, each)]
                own = alike if len(alike) == 1 else []
            saved[layer] = list(dict.fromkeys(own))
        return saved

    def report(self, command: str) -> Report:
        """Start a job's report with what is known of the input."""
        file, devices = FileReport(None, "module"), {}
        if self.contents is not None:
            file = FileReport(str(self.contents.path), self.contents.checkpoint.format.name)
            devices = count_devices(self.contents.checkpoint.root)
        return Report(
            command=command, input=file, devices=devices, architecture=self.architecture, notes=[*self.notes]
        )


def load_model(source: Source, contents: Contents | None = None, *, strict: bool = True) -> Model:
    """Load the model in a checkpoint, or build one and give it the checkpoint's weights.

    Args:
        source: What the user said. A live module is taken as it is.
        contents: The file, if it is open already. Its tree is not changed, and its key counts.
        strict: If the weights do not fit, raise, or put the arguments that may be why among the unknowns.

    Raises:
        Question: Something is lacking without which no model can be built.
        SbnconvError: The model cannot be built, or the tensors cannot be read or given to it.
    """
    if source.path is None:
        return Model(unwrap(source.target), example=source.example)
    with naming(source.path), _progress.task("Loading the model"):
        contents = contents or Contents(source.path, source.key)
        import torch

        from sbnconv._model.loading import load_file

        # Constructors draw from the caller's generator, and may seed it.
        with torch.random.fork_rng(devices=[]):
            return load_file(source, contents, strict=strict)


def _as_json(value: object) -> object:
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError, RecursionError):
        return repr(value)


def _bare_names(layers: list[Layer]) -> dict[Layer, list[str]]:
    remove = prefix_remover([f"{place.path}.weight" for layer in layers for place in layer.places])
    return {layer: [densenet_key(remove(f"{each.path}.weight")) for each in layer.places] for layer in layers}


def _have_same_statistics(live: Layer, saved: Layer) -> bool:
    import numpy as np

    def are_equal(role: str) -> bool:
        values, stored = live.tensors[role].detach().cpu().double().numpy(), read_array(saved.tensors[role])
        return stored is not None and np.array_equal(values.ravel(), stored.ravel(), equal_nan=True)

    return live.channels == saved.channels and are_equal("running_mean") and are_equal("running_var")
