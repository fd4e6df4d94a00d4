"""Runs models that fit the weights, on real or made-up inputs, to tell them apart."""

import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from sbnconv import _progress
from sbnconv._architectures import Shape
from sbnconv._data import Array, Batch, DataOptions, natural
from sbnconv._errors import SbnconvError
from sbnconv._load import witness
from sbnconv._load.fitting import Fit
from sbnconv._log import quiet
from sbnconv._run import (
    guessed_inputs,
    input_float_dtype,
    layers_with_statistics,
    measure_layers,
    open_model_data,
    parameter_names,
)
from sbnconv._source import InputSpec
from sbnconv._torch_compat import pytree

logger = logging.getLogger(__name__)

# Of real data: at most this many samples, and about this many numbers.
_MOST_SAMPLES, _MOST_VALUES = 64, 2_000_000
_MADE_UP_SAMPLES = 4
# By the number of spatial axes: the longest side that is worth its time, and the smaller ones to try.
_SIDES = {1: (1024, 128), 2: (128, 64, 32), 3: (32, 16)}
_MOST_GUESSES = 12


@dataclass(frozen=True)
class Testimony:
    """What the running statistics say of one model. Both are empty if they cannot tell."""

    contradiction: witness.Contradiction | None = None
    is_unexplained: bool = False


@dataclass(frozen=True)
class Evidence:
    """`data` is `--data`, and `inputs` is `--input`. Without either, inputs are made up."""

    data: DataOptions | None = None
    inputs: Sequence[InputSpec] = ()

    @property
    def has_data(self) -> bool:
        """An iterator can be read only once, and the job needs it."""
        return self.data is not None and not isinstance(self.data.source, Iterator)

    def testimony(self, fit: Fit) -> Testimony:
        if not _has_trained_statistics(fit.module):
            return Testimony()
        with _progress.task("Checking the running statistics"):
            for module, batches in self._trials(fit):
                if (reading := witness.read(module, batches[0])) is not None:
                    logger.debug("%s gives %s", fit.candidate, reading)
                    return Testimony(witness.contradiction(module, batches, reading), reading.is_unexplained)
        return Testimony()

    def clear_winner(self, fits: Sequence[Fit]) -> Fit | None:
        """The one that explains the running statistics clearly best, if there is one."""
        if not _has_trained_statistics(fits[0].module):
            return None
        with _progress.task("Comparing the models that fit"):
            real = [self._real(fit) for fit in fits]
            on_real_data = None not in real
            readings = []
            for fit, batch in zip(fits, real, strict=True):
                trials = [(fit.module, [batch])] if batch and on_real_data else self._made_up(fit)
                found = (witness.read(module, batches[0]) for module, batches in trials)
                readings.append(next(filter(None, found), None))
                logger.debug("%s gives %s", fit.candidate, readings[-1])
        place = witness.clear_winner(readings, on_real_data=on_real_data)
        return None if place is None else fits[place]

    def compute_the_same(self, first: Fit, second: Fit) -> bool:
        """By their outputs. Two that cannot be run are the same only if class and settings are."""
        real = [batch] if (batch := self._real(first)) else []
        made_up = (_batch(first.module, shape, 2) for shape in self._shapes(first))
        for batch in itertools.chain(real, made_up):
            if (ours := _outputs(first.module, batch)) is not None:
                renamed = dict(zip(parameter_names(second.module) or batch, batch.values(), strict=False))
                return _are_equal(ours, _outputs(second.module, renamed))
        return _settings(first.module) == _settings(second.module)

    def _trials(self, fit: Fit) -> Iterator[tuple[torch.nn.Module, list[Batch]]]:
        """What to run and on what, until one runs."""
        if batch := self._real(fit):
            yield fit.module, [batch]
        else:
            yield from self._made_up(fit)

    def _real(self, fit: Fit) -> Batch | None:
        if self.data is None or not self.has_data:
            return None
        config = fit.input
        try:
            with quiet():
                samples = open_model_data(
                    fit.module,
                    self.data,
                    specs=self.inputs,
                    input_shape=config.shape,
                    configured=config.normalization,
                    limit=_MOST_SAMPLES,
                )
                values = sum(array.size for array in samples.first().values())
                return samples.first(max(_MOST_VALUES // max(values, 1), 2))
        except SbnconvError as error:  # The job opens the data too, and reports this.
            logger.debug("The data cannot be used: %s", error)
            return None

    def _made_up(self, fit: Fit) -> Iterator[tuple[torch.nn.Module, list[Batch]]]:
        module = fit.module
        if type(module).__module__.startswith("torchvision.models.detection."):
            module = module.get_submodule("backbone")  # the detector would enlarge each image
        shapes = [shape for shape in self._shapes(fit) if len(shape) - 2 in _SIDES][:2]
        for shape in shapes:
            sides = _SIDES[len(shape) - 2]
            smaller = dict.fromkeys((*shape[:2], *(min(size, side) for size in shape[2:])) for side in sides)
            smooth = [_batch(module, each, _MADE_UP_SAMPLES) for each in smaller]
            grainy = [_batch(module, each, _MADE_UP_SAMPLES, _grain) for each in list(smaller)[-2:]]
            yield module, smooth + grainy
            if shape not in smaller and np.prod(shape) < _MOST_VALUES:  # It may take only one size.
                yield module, [_batch(module, shape, 2)]

    def _shapes(self, fit: Fit) -> list[Shape]:
        """Those that the model's one input of floats may have, the likeliest first."""
        specs = [spec for spec in self.inputs[:1] if not spec.dynamic_axes.keys() - {0}]
        if not specs and fit.input.shape:
            return [fit.input.shape]
        specs = specs or list(itertools.islice(guessed_inputs(fit.module), _MOST_GUESSES))
        floats = (spec for spec in specs if "float" in (spec.dtype or "float") and len(spec.shape) > 1)
        return [(1, *map(int, spec.shape[1:])) for spec in floats]


def _has_trained_statistics(model: torch.nn.Module) -> bool:
    tensors = (*model.parameters(), *model.buffers())
    if any(tensor.is_meta or torch.nn.parameter.is_lazy(tensor) for tensor in tensors):
        return False
    return any(layer.tensors["running_mean"].any() for layer in layers_with_statistics(model))


def _grain(shape: Shape, random: np.random.Generator) -> Array:
    return random.standard_normal(shape)


def _batch(
    model: torch.nn.Module,
    shape: Shape,
    samples: int,
    draw: Callable[[Shape, np.random.Generator], Array] = natural,
) -> Batch:
    values = draw((samples, *shape[1:]), np.random.default_rng(0))
    name = next(iter(parameter_names(model)), "input")
    return {name: values.astype(input_float_dtype(model))}


def _outputs(model: torch.nn.Module, batch: Batch) -> list[torch.Tensor] | None:
    results: list[object] = []
    try:
        with quiet():
            measure_layers(model, [batch], layers=[], on_output=results.append)
    except SbnconvError:
        return None
    return [leaf for leaf in pytree.tree_leaves(results) if torch.is_tensor(leaf)] or None


def _are_equal(ours: list[torch.Tensor], theirs: list[torch.Tensor] | None) -> bool:
    if theirs is None or [each.shape for each in ours] != [each.shape for each in theirs]:
        return False
    pairs = ((first.double(), second.double()) for first, second in zip(ours, theirs, strict=True))
    return all((first - second).norm() <= 1e-5 * first.norm() for first, second in pairs)


def _settings(model: torch.nn.Module) -> list[object]:
    """Each module's class, and its plain attributes as text."""
    return [
        (
            type(module),
            {name: repr(value) for name, value in vars(module).items() if not name.startswith("_")},
        )
        for module in model.modules()
    ]
