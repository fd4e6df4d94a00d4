"""Lets the running statistics testify about a model that was given someone's weights.

Keys cannot show an activation, but a layer's running mean can: it is the mean of what the layers before it
gave. Mere distance from it proves nothing, since the data may be other than it was in training. So a model
is contradicted only where another activation explains the statistics clearly better.
"""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from sbnconv._data import Batch
from sbnconv._errors import CannotRun
from sbnconv._log import quiet
from sbnconv._run import LayerInput, layers_with_statistics, measure_layers

logger = logging.getLogger(__name__)

Activation = Callable[[torch.Tensor], torch.Tensor]

_ACTIVATIONS: dict[str, Activation] = {
    "ReLU": functional.relu,
    "SiLU": functional.silu,
    "GELU": functional.gelu,
    "Hardswish": functional.hardswish,
    "Mish": functional.mish,
    "LeakyReLU(0.1)": partial(functional.leaky_relu, negative_slope=0.1),
    "LeakyReLU(0.2)": partial(functional.leaky_relu, negative_slope=0.2),
    "ELU": functional.elu,
    "Tanh": torch.tanh,
}
_REPLACED = {"relu", "relu6", "hardtanh", "leaky_relu", "gelu", "silu", "hardswish", "mish", "elu"}

# Early layers depend least on what the images showed, and cost the least to reach.
_LAYERS = 12
# Shares of `Reading.signal`: what a healthy model leaves unexplained at best, and at worst.
_HEALTHY, _PLAUSIBLE = 0.15, 0.4
# One drift is clearly less than another when it is under this share of it, and less by this much.
_CLEAR_SHARE, _CLEAR_GAP = 0.65, 0.03
# What is left of the initial statistics when they count as settled.
_SETTLED = 0.05


@dataclass(frozen=True)
class Reading:
    """How the first layers' inputs compare with their statistics, averaged over the layers.

    Attributes:
        mean: The drift of the means, in running standard deviations.
        variance: The drift of the variances, as the logarithm of their ratio.
        signal: How far the running means are from zero: the drift of a model that explains nothing.
    """

    mean: float
    variance: float
    signal: float

    @property
    def is_healthy(self) -> bool:
        return self.mean < _HEALTHY * self.signal

    @property
    def is_plausible(self) -> bool:
        return self.mean < _PLAUSIBLE * self.signal

    @property
    def is_unexplained(self) -> bool:
        return self.mean > self.signal


@dataclass(frozen=True)
class Contradiction:
    """The model's own drift, and the smaller one that `activation` gives in place of its activations."""

    activation: str
    own: float
    better: float

    def __str__(self) -> str:
        return (
            f"they fit clearly better with another activation, such as {self.activation} (the means are "
            f"{self.better:.2f} standard deviations off, against {self.own:.2f})"
        )


def read(model: torch.nn.Module, batch: Batch, activation: Activation | None = None) -> Reading | None:
    """None if the model does not run on `batch`, or its statistics have nothing to say."""
    calls = min(len(layers_with_statistics(model)), _LAYERS)
    try:
        with quiet(), OtherActivation(activation) if activation else nullcontext():
            # With the batch's own statistics, neither the input's scale nor an error carries on.
            seen = measure_layers(model, [batch], batch_statistics=True, most_calls=calls)
    except CannotRun as error:
        logger.debug("%s", error)
        return None
    later = seen[1:]  # the first layer tells only about the input
    if not later or not _have_settled(seen):
        return None
    mean, variance = np.mean([each.drift for each in later], axis=0)
    reading = Reading(float(mean), float(variance), float(np.mean([_signal(each) for each in later])))
    return reading if reading.signal > 0 and math.isfinite(mean + variance) else None


def contradiction(model: torch.nn.Module, batches: Sequence[Batch], first: Reading) -> Contradiction | None:
    """Another activation that clearly explains the statistics better, if there is one.

    Args:
        model: It is left as it was.
        batches: The batch that gave `first`, then others of another size or grain. Padding lowers the means
            on small inputs much as a softer activation would, so each side gets the batch that suits it best.
        first: The model's reading on the first batch.
    """
    if first.is_healthy:
        return None
    readings = [first, *(read(model, batch) or first for batch in batches[1:])]
    own = min(readings, key=lambda each: each.mean)
    if own.is_healthy:
        return None
    # The variances depend more on the input than on the activation, so they show the likeliest input.
    likeliest = min(range(len(batches)), key=lambda place: readings[place].variance)
    rivals = {name: read(model, batches[likeliest], activation) for name, activation in _ACTIVATIONS.items()}
    logger.debug("With its own activations: %s. With others: %s", readings, rivals)
    bar = readings[likeliest].mean - _CLEAR_GAP / 2
    better = {name: each for name, each in rivals.items() if each and each.mean < bar}
    if not better:
        return None
    name = min(better, key=lambda name: better[name].mean)
    others = (read(model, batch, _ACTIVATIONS[name]) for batch in batches if batch is not batches[likeliest])
    best = min((better[name], *filter(None, others)), key=lambda each: each.mean)
    if best.is_plausible and _is_clearly_less(best.mean, own.mean):
        return Contradiction(name, own.mean, best.mean)
    return None


def clear_winner(readings: Sequence[Reading | None], *, on_real_data: bool) -> int | None:
    """Which of several models explains the statistics clearly better than each other one, if any does."""

    def beats(winner: Reading, loser: Reading) -> bool:
        # Made-up images have variances of their own, so only their means count.
        by_variance = on_real_data and _is_clearly_less(winner.variance, loser.variance)
        return _is_clearly_less(winner.mean, loser.mean) or (by_variance and winner.mean <= loser.mean)

    known = [each for each in readings if each is not None]
    if len(known) < len(readings):
        return None
    for place, reading in enumerate(known):
        if reading.is_plausible and all(beats(reading, other) for other in known if other is not reading):
            return place
    return None


def _is_clearly_less(first: float, second: float) -> bool:
    return first < _CLEAR_SHARE * second and second - first > _CLEAR_GAP


def _signal(seen: LayerInput) -> float:
    with np.errstate(all="ignore"):
        live = seen.running_var > 1e-4
        ratios = np.abs(seen.running_mean) / np.sqrt(seen.running_var + 1e-5)
        return float(np.median(ratios[live] if live.any() else ratios))


def _have_settled(seen: Sequence[LayerInput]) -> bool:
    """After a few steps the means are still on their way from zero, and a softer activation would fit."""
    for each in seen:
        steps = int(each.layer.tensors.get("num_batches_tracked", 0))
        momentum = each.layer.attributes.get("momentum")
        initial = (1 - momentum) ** steps if steps > 0 and isinstance(momentum, float) else 0
        # A variance below what is left of the initial 1 shows that they did not get here that way.
        if initial < _SETTLED or each.running_var.min() < 0.99 * initial:
            return True
    return False


class OtherActivation(TorchFunctionMode):
    """Runs `activation` in place of any other, whether a module calls it or a forward does."""

    def __init__(self, activation: Activation) -> None:
        super().__init__()
        self._activation = activation

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name.removesuffix("_") not in _REPLACED or not args:
            return func(*args, **kwargs)
        result = self._activation(args[0])
        return args[0].copy_(result) if name.endswith("_") or kwargs.get("inplace") else result
