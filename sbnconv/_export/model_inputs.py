"""Chooses the example inputs that a torch model is traced with, and which of their axes stay open."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from sbnconv._caller import option
from sbnconv._data import BATCH, Examples, Samples
from sbnconv._errors import CannotRun, SbnconvError
from sbnconv._progress import task
from sbnconv._run import Arguments, TorchRunner, example_tensors, guessed_inputs, parameter_names
from sbnconv._source import Call, InputSpec, batch_axis_name, default_axis_name, usual_sizes
from sbnconv._text import listing

DynamicAxes = Mapping[str, Mapping[int, str] | Sequence[int]]

# For an open axis at which the usual size fails: a short sequence, an image, a second of sound.
_OTHER_SIZES = (16, 64, 256, 1024, 16000)
_MOST_GUESSED_ELEMENTS = 2**22


@dataclass(frozen=True)
class ExportInputs:
    """A model, and the call that it is exported for.

    Attributes:
        original: Runs the model.
        examples: Their open axes are those that the user asked for.
        batch_name: What the user calls the axis that `examples` calls `BATCH`.
        samples: The real inputs behind `examples.data`.
    """

    original: TorchRunner
    examples: Examples
    batch_name: str = BATCH
    samples: Samples | None = None

    @property
    def specs(self) -> list[InputSpec]:
        """The example's shapes and types."""
        pairs = zip(self.examples.names, self.examples.arrays, strict=True)
        return [InputSpec(array.shape, name, array.dtype.name) for name, array in pairs]

    def with_axes_of(self, specs: Sequence[InputSpec]) -> "ExportInputs":
        """With the open axes of `specs`, of which there is one for each input, in order."""
        batch = batch_axis_name(specs)
        axes = [
            {axis: BATCH if name == batch else name for axis, name in spec.dynamic_axes.items()}
            for spec in specs
        ]
        return replace(self, examples=replace(self.examples, axes=axes), batch_name=batch or BATCH)

    def does_not_run(self, cause: object) -> SbnconvError:
        return SbnconvError(
            f"the model does not run on {listing(map(str, self.specs), 8)}: {cause}. Give the inputs that it "
            f"takes, {option('with --input', 'as example_inputs')}."
        )


def inputs_from_call(module: torch.nn.Module, call: Call, names: Sequence[str] = ()) -> ExportInputs:
    """The tensors of `call` are real values. They go by `names`, or else by the model's parameters."""
    arguments = Arguments.of(module, call)
    if not arguments.names:
        raise SbnconvError("the example inputs hold no tensor. Pass a tensor, or a tuple or dict of them.")
    if all(array.size == 0 for array in arguments.arrays):
        raise SbnconvError(
            "the example inputs are empty, so nothing could be verified. Pass one sample or more."
        )
    arguments = replace(arguments, names=list(names or arguments.names))
    examples = Examples(arguments.arrays, names=arguments.names, is_given=True)
    return ExportInputs(TorchRunner(module, arguments), examples)


def inputs_from_specs(
    module: torch.nn.Module, specs: Sequence[InputSpec], configured: Sequence[int] | None = None
) -> ExportInputs:
    """For `--input`. An open axis gets the size in the `configured` shape, or one that the model runs at."""
    if not any(spec.dynamic_axes for spec in specs):
        return _placeholders(module, specs, {})
    failure = None
    with task("Choosing sizes for the open axes"):
        for sizes in _likely_sizes(module, specs, configured):
            inputs = _placeholders(module, specs, sizes)
            if (error := _error_on(inputs)) is None:
                return inputs
            failure = failure or inputs.does_not_run(error)
    assert failure is not None
    raise failure


def guess_input(module: torch.nn.Module) -> InputSpec:
    """The first likely input that the model runs on."""
    failure = ""
    with task("Guessing the input"):
        for single in guessed_inputs(module):
            # A BatchNorm without running statistics may need two samples.
            for spec in (single, replace(single, shape=(2, *single.shape[1:]))):
                if (error := _error_on(_placeholders(module, [spec], {}))) is None:
                    return spec
                failure = failure or f" With {spec} it gives {error}."
    raise SbnconvError(
        f"the model's input could not be guessed.{failure} Pass --input for each input, "
        "as in --input 1x3x224x224."
    )


def with_dynamic_axes(inputs: ExportInputs, dynamic_axes: DynamicAxes) -> ExportInputs:
    """As `torch.onnx.export` takes them. Entries for outputs are ignored: their sizes follow."""
    if not isinstance(dynamic_axes, Mapping):
        raise SbnconvError('dynamic_axes must be a dict, as in {"x": {2: "height", 3: "width"}}.')
    names = inputs.examples.names
    if unknown := [name for name in dynamic_axes if name not in names]:
        if (error := _error_on(inputs)) is not None:
            raise inputs.does_not_run(error)
        if unknown := [name for name in unknown if name not in inputs.original.output_names]:
            raise SbnconvError(
                f"dynamic_axes names {unknown[0]!r}, but the model's inputs are {listing(names, 8)}."
            )
    specs, sizes = [], dict[str, int]()
    for spec in inputs.specs:
        shape = list(spec.shape)
        for axis, name in _named_axes(spec, dynamic_axes.get(str(spec.name), {})).items():
            size, shape[axis] = int(spec.shape[axis]), name
            if sizes.setdefault(name, size) != size:
                raise SbnconvError(
                    f"dynamic_axes calls two axes {name!r}, but their sizes in the example are {sizes[name]} "
                    f"and {size}. Give them different names."
                )
        specs.append(replace(spec, shape=tuple(shape)))
    return inputs.with_axes_of(specs)


def in_model_order(specs: Sequence[InputSpec], names: Sequence[str]) -> list[InputSpec | None]:
    """For each of the inputs `names`, its spec: by name, and the others in order."""
    named = {spec.name: spec for spec in specs if spec.name in names}
    others = (spec for spec in specs if spec.name not in named)
    return [named.get(name) or next(others, None) for name in names]


def _named_axes(spec: InputSpec, axes: Mapping[int, str] | Sequence[int]) -> dict[int, str]:
    ndim, named = len(spec.shape), {}
    for axis in [axes] if isinstance(axes, int) else axes:
        if not isinstance(axis, int) or not -ndim <= axis < ndim:
            raise SbnconvError(f"dynamic_axes has axis {axis!r} for {spec.name}, which has {ndim} axes.")
        name = axes[axis] if isinstance(axes, Mapping) else default_axis_name(str(spec.name), axis % ndim)
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w*", name):
            raise SbnconvError(f'dynamic_axes calls an axis {name!r}. Use one word, such as "height".')
        named[axis % ndim] = name
    return named


def _placeholders(
    module: torch.nn.Module, specs: Sequence[InputSpec], sizes: Mapping[str, int]
) -> ExportInputs:
    args, kwargs = example_tensors(module, [spec.at(sizes) for spec in specs])
    parameters = parameter_names(module)
    if args or kwargs.keys() & set(parameters) or len(kwargs) > len(parameters):
        inputs = inputs_from_call(module, (args, kwargs))
    else:  # None of the names is the model's, so they are what the graph's inputs are to be called.
        inputs = inputs_from_call(module, (tuple(kwargs.values()), {}), list(kwargs))
    inputs = replace(inputs, examples=replace(inputs.examples, is_given=False))
    ordered = in_model_order(specs, inputs.examples.names)
    return inputs.with_axes_of([spec or own for spec, own in zip(ordered, inputs.specs, strict=True)])


def _error_on(inputs: ExportInputs) -> CannotRun | None:
    arrays = inputs.examples.arrays
    if not inputs.examples.is_given:  # As a length, 0 may be refused.
        arrays = [array if array.dtype.kind == "f" else np.ones_like(array) for array in arrays]
    try:
        inputs.original.run([arrays])
    except CannotRun as error:
        return error
    return None


def _likely_sizes(
    module: torch.nn.Module, specs: Sequence[InputSpec], configured: Sequence[int] | None
) -> Iterator[dict[str, int]]:
    usual, batch, first = usual_sizes(specs), batch_axis_name(specs), specs[0]

    def like(shape: Sequence[int | str] | None) -> list[dict[str, int]]:
        if shape is None or len(shape) != len(first.shape):
            return []
        return [usual | {name: int(shape[axis]) for axis, name in first.dynamic_axes.items()}]

    guesses = [sizes for guess in guessed_inputs(module) for sizes in like(guess.shape)]
    guesses += [usual | {name: size for name in usual if name != batch} for size in _OTHER_SIZES]
    tried: list[dict[str, int]] = []
    for sizes in (*like(configured), usual, *guesses):
        is_small = all(np.prod(spec.shape_at(sizes), dtype=float) <= _MOST_GUESSED_ELEMENTS for spec in specs)
        if sizes not in tried and (is_small or not tried):
            tried.append(sizes)
            yield sizes
            if batch:  # A BatchNorm without running statistics may need two samples.
                yield sizes | {batch: 2}
