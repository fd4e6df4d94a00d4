"""Chooses how a file becomes a live model."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from sbnconv import _progress
from sbnconv._architectures import Record, Shape, config_beside, read_record, recognise
from sbnconv._checkpoint import Checkpoint, File, corrupt, count_devices, tensors_in
from sbnconv._data import DataOptions, Normalization
from sbnconv._errors import SbnconvError, describe, naming
from sbnconv._layers import Contents, find_layers
from sbnconv._load import hub
from sbnconv._load.choosing import Chooser
from sbnconv._load.evidence import Evidence
from sbnconv._load.fitting import Fit, Fitter
from sbnconv._load.libraries import library_model
from sbnconv._load.pickled import load_pickled
from sbnconv._load.specs import constructors_for, names_one_constructor
from sbnconv._load.state_dict import FileWeights
from sbnconv._load_options import AUTO, CONFIG, LoadOptions
from sbnconv._log import quiet
from sbnconv._report import Architecture
from sbnconv._source import InputSpec
from sbnconv._text import listing


@dataclass
class LoadedModel:
    """A live model, and what was learnt while loading it.

    Attributes:
        module: An nn.Module, a ScriptModule or an ExportedProgram, on the CPU.
        contents: The checkpoint that it came from, as it was read.
        notes: Sentences for the report.
        input_shape: One sample's, with its batch axis, if the model's config gives it.
        normalization: How its images were scaled, if the config gives that.
        architecture: How it was built, unless the file or transformers did that.
        file_keys: If it was built, each tensor's key among the file's weights, by the model's key.
    """

    module: Any
    contents: Contents
    notes: list[str] = field(default_factory=list)
    input_shape: Shape | None = None
    normalization: Normalization | None = None
    architecture: Architecture | None = None
    file_keys: dict[str, str] = field(default_factory=dict)

    @property
    def format(self) -> str:
        return self.contents.checkpoint.format.name

    @property
    def devices(self) -> dict[str, int]:
        """How many of the file's tensors were saved on each."""
        return count_devices(self.contents.checkpoint.root)


def load_model(
    source: Path | Contents,
    options: LoadOptions,
    *,
    data: DataOptions | None = None,
    inputs: Sequence[InputSpec] = (),
) -> LoadedModel:
    """The model in a checkpoint, or one that is named or recognised, with the checkpoint's weights.

    Args:
        source: A file or folder, or one that is open already. Its tree is not changed.
        options: How to build the model, which weights to take, and whether the file's code may run.
        data: Real inputs, on which the running statistics can testify better than on made-up ones.
        inputs: `--input`, for the size of those inputs.
    """
    path = source if isinstance(source, Path) else source.path
    with naming(path), _progress.task("Loading the model"):
        contents = Contents(source, options.key) if isinstance(source, Path) else source
        is_program = contents.checkpoint.format.program is not None
        if (is_program or contents.weights.kind == "model") and not options.builds_model(path):
            if is_program:
                return LoadedModel(_load_program(contents.checkpoint, trust=options.trust), contents)
            return _unpickle(contents, options)
        if options.model in (None, AUTO) and (config := _transformers_config(contents)):
            _require_intact(contents.checkpoint)
            module, config_input = hub.load_transformers(_main_file(contents), config, options.model_args)
            return LoadedModel(module, contents, [], config_input.shape, config_input.normalization)
        chooser = _chooser(contents, options, Evidence(data, inputs))
        fit, is_assumed = _choose(chooser, options)
        fit.mismatch.raise_if_any(fit.candidate.spec)
        chooser.check_statistics(fit, is_assumed=is_assumed)
        return LoadedModel(
            fit.module,
            contents,
            fit.notes,
            input_shape=fit.input.shape,
            normalization=fit.input.normalization,
            architecture=fit.architecture,
            file_keys=fit.file_keys,
        )


def try_fit(contents: Contents, options: LoadOptions) -> Fit:
    """Build the model of `options.model`, load the weights into it, and say what does not fit.

    A constructor that is named in full is judged just as it is named, since the question is then whether
    that call would load this file. The mismatch's remedy gives the arguments that would make it fit.

    Raises:
        UnloadableWeights: The model was built, but the tensors cannot be read or given to it.
        SbnconvError: The file has no single set of weights, or no model can be built or chosen.
    """
    assert options.model is not None
    chooser = _chooser(contents, options, Evidence())
    if not names_one_constructor(options.model):
        return _choose(chooser, options)[0]
    (constructor,) = constructors_for(options.model, Record())
    if constructor.required(options.model_args):
        return chooser.built_by(constructor)
    literal = replace(
        chooser.fitter, weights=FileWeights(contents.weights, trust=options.trust, keeps_prefix=True)
    )
    fit = literal.fit_as_given(constructor, options.model_args)
    if fit.mismatch.misshapen:
        with suppress(SbnconvError):
            if not (solved := chooser.built_by(constructor)).mismatch:
                fit.mismatch = replace(fit.mismatch, fitting_flags=solved.candidate.flags)
    return fit


def _chooser(contents: Contents, options: LoadOptions, evidence: Evidence) -> Chooser:
    weights = FileWeights(contents.weights, trust=options.trust)
    fitter = Fitter(weights, read_record(contents), options.model_args, options.trust)
    return Chooser(contents, recognise(contents, contents.weights), fitter, evidence)


def _choose(chooser: Chooser, options: LoadOptions) -> tuple[Fit, bool]:
    """The model, and whether it is assumed rather than named by the user or by a folder's config."""
    if options.model not in (None, AUTO):
        return chooser.named(str(options.model)), False
    folder = chooser.contents.path
    if (folder / CONFIG).is_file():
        config = hub.read_config(folder)
        if hub.is_timm(config):
            hub.check_timm_config(config, options.model_args)
            return chooser.built_by(
                library_model("timm", config["architecture"], chooser.fitter.record)
            ), False
        if chooser.found is None:
            raise SbnconvError(
                f"its {CONFIG} is neither timm's nor transformers'. Say how to build it with --model."
            )
    return chooser.recognised(), True


def _transformers_config(contents: Contents) -> dict[str, Any] | None:
    """The config of a transformers folder, if the checkpoint is one, or is the weights in one."""
    if (contents.path / CONFIG).is_file():
        config = hub.read_config(contents.path)
    elif hub.is_transformers_file(contents.path) and contents.key is None:
        config = config_beside(contents)
    else:
        return None
    return config if hub.is_transformers(config) else None


def _main_file(contents: Contents) -> Path:
    data = contents.checkpoint.data
    return data.path if contents.path.is_dir() and isinstance(data, File) else contents.path


def _unpickle(contents: Contents, options: LoadOptions) -> LoadedModel:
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
