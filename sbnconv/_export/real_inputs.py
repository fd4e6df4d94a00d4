"""Fits `--data`, or Python's `data=`, to the call that a torch model is exported for."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from sbnconv._caller import option
from sbnconv._data import Arrays, Batch, DataOptions, Examples, ModelInputs, Samples, open_data
from sbnconv._errors import CannotRun, SbnconvError
from sbnconv._export.model_inputs import ExportInputs, in_model_order, inputs_from_call
from sbnconv._run import first_layer_misfit, open_model_data, parameter_names
from sbnconv._source import InputSpec
from sbnconv._text import listing

# The check takes a few batches, so a loader need not be read to its end.
_MOST_SAMPLES = 64
_BATCH_SIZE = 3
_MOST_COLOURS = 4


def inputs_from_data(
    module: torch.nn.Module,
    data: DataOptions,
    specs: Sequence[InputSpec],
    input_shape: Sequence[int] | None,
    normalization: object,
) -> ExportInputs:
    """The data gives the shapes and types. `specs` may name inputs, set the batch size and open axes.

    `input_shape` and `normalization` are from the model's config.
    """
    samples = open_model_data(
        module, data, specs=specs, input_shape=input_shape, configured=normalization, limit=_MOST_SAMPLES
    )
    batch = samples.first()
    ordered = in_model_order(specs, list(batch))
    if unmatched := [spec for spec in specs if spec not in ordered]:
        raise SbnconvError(f"the data has {listing(batch, 8)}, but nothing for --input {unmatched[0]}.")
    names, tensors, shapes = [], {}, []
    for (name, array), spec in zip(batch.items(), ordered, strict=True):
        names.append((spec and spec.name) or name)
        tensors[name] = torch.tensor(_fitted(array, spec) if spec else array)
        shapes.append(spec or InputSpec(array.shape))
    by_position = list(batch) == (parameter_names(module) or list(batch))[: len(batch)]
    call = (tuple(tensors.values()), {}) if by_position else ((), tensors)
    return _with_samples(inputs_from_call(module, call, names).with_axes_of(shapes), samples)


def with_data(inputs: ExportInputs, data: DataOptions) -> ExportInputs:
    """For a call whose shapes and types are settled."""
    examples = inputs.examples
    dtypes = {name: array.dtype for name, array in zip(examples.names, examples.arrays, strict=True)}
    first = examples.arrays[0]
    image_shape = None
    if first.ndim in (3, 4) and first.shape[-3] <= _MOST_COLOURS:
        image_shape = (first.shape[-3], first.shape[-2], first.shape[-1])
    model_inputs = ModelInputs(examples.names, len(examples.names), dtypes, image_shape=image_shape)

    def misfit(batch: Batch) -> float:
        try:
            return first_layer_misfit(inputs.original.module, batch)
        except CannotRun:  # The call has arguments that the data lacks.
            return math.nan

    samples = open_data(data, model_inputs, limit=_MOST_SAMPLES).with_best_normalization(misfit)
    return _with_samples(inputs, samples)


@dataclass(frozen=True)
class _FittingBatches:
    """The batches that the graph could take, but for their size."""

    samples: Samples
    examples: Examples

    def __iter__(self) -> Iterator[Arrays]:
        for batch in self.samples.batches(max(self.examples.batch_size, _BATCH_SIZE)):
            arrays = list(batch.values())
            calls = [arrays]
            if arrays[0].ndim == self.examples.arrays[0].ndim + 1:  # The example has no batch axis.
                calls = [list(map(np.asarray, rows)) for rows in zip(*arrays, strict=False)]
            yield from filter(self._fits, calls)

    def _fits(self, arrays: Arrays) -> bool:
        if [array.ndim for array in arrays] != [array.ndim for array in self.examples.arrays]:
            return False
        shapes = self.examples.shapes_at(self.examples.sizes_of(arrays))
        return all(array.shape[1:] == shape[1:] for array, shape in zip(arrays, shapes, strict=True))


def _with_samples(inputs: ExportInputs, samples: Samples) -> ExportInputs:
    batches = _FittingBatches(samples, inputs.examples)
    if next(iter(batches), None) is None:
        found = (str(InputSpec(array.shape, name)) for name, array in samples.first().items())
        wanted = map(str, inputs.specs)
        raise SbnconvError(
            f"the data has {listing(found, 8)}, but the graph will take {listing(wanted, 8)}. "
            f"Give data of that size, or leave those axes open with {option('--input', 'dynamic_axes')}."
        )
    return replace(inputs, examples=replace(inputs.examples, data=batches), samples=samples)


def _fitted(array: np.ndarray, spec: InputSpec) -> np.ndarray:
    """`array`, with as many rows as `spec` has."""
    fits = array.ndim == len(spec.shape) and all(
        isinstance(wanted, str) or wanted == size
        for wanted, size in zip(spec.shape[1:], array.shape[1:], strict=True)
    )
    if not fits:
        raise SbnconvError(
            f"--input {spec} does not fit the data, in which a batch of one is {InputSpec(array.shape)}. "
            "Correct it, or leave it out."
        )
    if spec.shape and isinstance(spec.shape[0], int):
        return array.take(range(spec.shape[0]), axis=0, mode="wrap")
    return array
