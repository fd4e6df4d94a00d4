"""Opens real inputs for a live model."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from sbnconv._data import Batch, DataOptions, ModelInputs, Normalization, Samples, open_data
from sbnconv._errors import CannotRun
from sbnconv._run.arguments import parameter_names
from sbnconv._run.batches import input_float_dtype
from sbnconv._run.guess import guessed_inputs
from sbnconv._run.shadows import unshadowed
from sbnconv._run.statistics import measure_layers
from sbnconv._source import InputSpec

_IMAGE_SIZE = 224


def open_model_data(
    model: torch.nn.Module,
    options: DataOptions,
    *,
    specs: Sequence[InputSpec] = (),
    input_shape: Sequence[int] | None = None,
    configured: Any = None,
    limit: int | None = None,
    limit_bytes: int | None = None,
) -> Samples:
    """Samples on which `model` is known to run, in its types, with images at its size and scaling.

    The model is left as it was. The result is empty if a loader gave no batch.

    Args:
        specs: `--input`, which gives the size of images, and how many entries of a tuple are inputs.
        input_shape: The input in the model's config.
        configured: The scaling of pixels in the model's config.
        limit: The most samples to use.
        limit_bytes: The most to read from a loader.

    Raises:
        SbnconvError: The data cannot be read, or the model does not run on it.
    """
    inputs = _model_inputs(model, specs)
    with unshadowed(model):
        shapes = _image_shapes(model, specs[0].shape if specs else input_shape)
    failure = None
    read = partial(
        open_data,
        options,
        limit=limit,
        limit_bytes=limit_bytes,
        configured=configured and Normalization(configured.mean, configured.std),
    )
    for samples in _readings(options, inputs, shapes, read):
        if not len(samples):
            return samples
        try:
            measure_layers(model, [samples.first(2)], layers=[])
        except CannotRun as error:
            failure = failure or error
            continue
        return samples.with_best_normalization(partial(first_layer_misfit, model))
    assert failure is not None
    raise failure


def first_layer_misfit(model: torch.nn.Module, batch: Batch) -> float:
    """How far the first BatchNorm's input is from its statistics. NaN if it has none that were trained."""
    for seen in measure_layers(model, [batch], most_calls=1):
        if seen.running_mean.any() or (seen.running_var != 1).any():
            return sum(seen.drift)
    return math.nan


def _readings(
    options: DataOptions,
    inputs: ModelInputs,
    shapes: list[tuple[int, int, int]],
    read: Callable[[ModelInputs], Samples],
) -> Iterator[Samples]:
    """The ways to read the data, the likeliest first."""
    samples = read(replace(inputs, image_shape=shapes[0] if shapes else None))
    yield samples
    if options.is_images:
        yield from (read(replace(inputs, image_shape=shape)) for shape in shapes[1:])
        return
    name, first = next(iter(samples.first().items()))
    if first.dtype.kind in "iu":  # Counts or pixel values, for a model that takes floats.
        inputs = replace(samples.inputs, dtypes={name: inputs.float_dtype, **inputs.dtypes})
        yield (samples := replace(samples, inputs=inputs))
    if shapes and first.ndim in (3, 4):
        yield replace(samples, rearranges=True)


def _model_inputs(model: torch.nn.Module, specs: Sequence[InputSpec]) -> ModelInputs:
    names = parameter_names(model) or [f"input_{index}" for index in range(max(len(specs), 1))]
    required = max(len(specs), 1)
    with suppress(TypeError, ValueError):  # TorchScript has no signature.
        parameters = inspect.signature(model.forward).parameters
        required = max(
            required, sum(name in names and each.default is each.empty for name, each in parameters.items())
        )
        if names[0] in parameters:  # Made-up names go by position, so none can follow them.
            names += [name for name, each in parameters.items() if each.kind == each.KEYWORD_ONLY]
    dtypes = {
        spec.name if spec.name in names else name: np.dtype(spec.dtype)
        for name, spec in zip(names, specs, strict=False)
        if spec.dtype and spec.dtype != "bfloat16"
    }
    return ModelInputs(names, required, dtypes, input_float_dtype(model))


def _image_shapes(model: torch.nn.Module, given: Sequence[int | str] | None) -> list[tuple[int, int, int]]:
    """Channels, height and width: those given, with any open size guessed, or else each guess in turn."""
    guesses = [spec.shape for spec in guessed_inputs(model) if len(spec.shape) == 4]
    if given is None:
        return [(int(shape[1]), int(shape[2]), int(shape[3])) for shape in guesses]
    if len(given) != 4:
        return []
    shapes = []
    for guess in guesses or [(1, 3, _IMAGE_SIZE, _IMAGE_SIZE)]:
        _, channels, height, width = (
            size if isinstance(size, int) and size > 0 else int(other)
            for size, other in zip(given, guess, strict=True)
        )
        shapes.append((channels, height, width))
    return list(dict.fromkeys(shapes))
