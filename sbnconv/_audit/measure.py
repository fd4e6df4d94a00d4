"""Runs a live model on real inputs as training would, and compares. Importing this imports torch."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import torch

from sbnconv import _progress
from sbnconv._audit.drift import FEWEST_SAMPLES, LayerDrift, Statistics, assess
from sbnconv._audit.facts import USUAL_EPS, OutputGap
from sbnconv._audit.scaling import Rescaling, Response, fitting_rescaling
from sbnconv._data import Array, Batch, Moments, Samples, pooled
from sbnconv._layers import Layer
from sbnconv._run import (
    StopForward,
    measure_layers,
    moments_of,
    preserved_state,
    run_batch,
    set_statistics,
    statistics_of,
    watching,
)
from sbnconv._torch_compat import pytree

_logger = logging.getLogger(__name__)

# The samples are dealt into this many shares, whose scatter shows the sampling noise.
_SHARES = 16


@dataclass
class Measurement:
    # The layers that ran, in that order. None where nothing could be compared.
    drifts: dict[Layer, LayerDrift | None]
    # Those in which a fault begins, once any `rescaling` is made.
    stale: list[Layer] = field(default_factory=list)
    # What the first layer shows the data to need.
    rescaling: Rescaling | None = None
    gap: OutputGap | None = None


def measure(
    model: torch.nn.Module, layers: list[Layer], frozen: Collection[Layer], samples: Samples, batch_size: int
) -> Measurement:
    """Set what `layers` receive beside their running statistics. The model is left as it was.

    Each layer normalises by the data's own statistics, as in training. So a fault shows in the layer where
    it begins, and those after it receive what they were trained on.

    Args:
        frozen: The layers that keep to their running statistics, and are not expected to fit the data.
    """
    run = _Run(model, layers, frozen, samples, batch_size)
    result = Measurement(run.drifts())
    result.stale = run.stale(result.drifts)
    first, drift = next(iter(result.drifts.items()), (None, None))
    if first is not None and drift is not None and drift.is_excessive:
        _explain_by_scaling(run, first, result)
    if result.stale or result.rescaling:
        result.gap = run.output_gap()
    for layer, each in result.drifts.items():
        _logger.debug("%s: %s", layer.name, each)
    return result


def _explain_by_scaling(run: "_Run", first: Layer, result: Measurement) -> None:
    running = run.statistics[first]
    if not running.mean.any() and (running.variance == 1).all():  # It has never seen the training data.
        return
    batch = run.samples.first(run.batch_size)
    x = next(iter(batch.values()))
    rescaling = fitting_rescaling(x, partial(run.probe, first, batch), running, run.samples.normalization)
    _logger.debug("The scaling that fits %s: %s", first.name, rescaling)
    if rescaling is None:
        return
    others = [layer for layer in result.stale if layer is not first]
    if others:
        others = [layer for layer in run.stale(run.drifts(rescaling)) if layer is not first]
    # A small change of scale is also what averaging or pruning leaves, and then other layers show it too.
    if rescaling.is_usual or rescaling.is_large or not (others or first in run.frozen):
        result.rescaling, result.stale = rescaling, others


class _Run:
    def __init__(
        self,
        model: torch.nn.Module,
        layers: list[Layer],
        frozen: Collection[Layer],
        samples: Samples,
        batch_size: int,
    ) -> None:
        self.model, self.layers, self.frozen = model, layers, frozen
        self.samples, self.batch_size = samples, batch_size
        self.statistics = {layer: Statistics(*statistics_of(layer), _eps(layer)) for layer in layers}

    def drifts(self, rescaling: Rescaling | None = None) -> dict[Layer, LayerDrift | None]:
        received: dict[Layer, _Shares] = {}
        # By layer and call, since training normalises each call of a shared layer on its own.
        so_far: dict[tuple[Layer, int], Moments] = {}
        calls: Counter[Layer] = Counter()

        def record(layer: Layer, x: torch.Tensor) -> None:
            moments = received.setdefault(layer, _Shares()).add(x)
            calls[layer] += 1
            if layer not in self.frozen:
                # All the batches so far, so that small ones add no noise to the layers after this.
                call = (layer, calls[layer])
                so_far[call] = moments = pooled([so_far[call], moments]) if call in so_far else moments
                set_statistics(layer, moments.mean, moments.variance)

        with (
            _progress.task("Running the model", len(self.samples)) as advance,
            preserved_state(self.model),
            watching(self.model, self.layers, record),
        ):
            for batch in self.samples.batches(self.batch_size):
                calls.clear()
                x = next(iter(batch.values()))
                run_batch(self.model, _with_first(batch, rescaling.apply(x)) if rescaling else batch)
                advance(len(x) if x.ndim else 1)
        return {
            layer: assess(shares.parts, self.statistics[layer], self.samples.used, depth)
            for depth, (layer, shares) in enumerate(received.items())
        }

    def stale(self, drifts: dict[Layer, LayerDrift | None]) -> list[Layer]:
        if self.samples.used < FEWEST_SAMPLES:
            return []
        excessive = (layer for layer, drift in drifts.items() if drift and drift.is_excessive)
        return [layer for layer in excessive if layer not in self.frozen]

    def probe(self, layer: Layer, batch: Batch, x: Array) -> Response | None:
        """What `layer` receives when `x` is the batch's first input."""
        shares = _Shares()

        def record(_: Layer, received: torch.Tensor) -> None:
            shares.add(received)
            raise StopForward

        with preserved_state(self.model), watching(self.model, [layer], record), suppress(StopForward):
            run_batch(self.model, _with_first(batch, x))
        drift = assess(shares.parts, self.statistics[layer], len(x)) if shares.parts else None
        return Response(pooled(shares.parts), drift) if drift else None

    def output_gap(self) -> OutputGap | None:
        """Between train mode and eval on one batch, without dropout. None if no output can be compared."""
        batch = self.samples.first(self.batch_size)
        trained, evaluated = (
            self._outputs(batch, lambda layer: layer not in self.frozen),
            self._outputs(batch),
        )
        gaps = []
        for ours, theirs in zip(trained, evaluated, strict=False):
            if ours.shape == theirs.shape and ours.numel() > 1 and (spread := float(ours.std())) > 0:
                errors = (ours - theirs).abs()
                gaps.append(OutputGap(float(errors.max()), float(errors.square().mean().sqrt()) / spread))
        finite = (gap for gap in gaps if math.isfinite(gap.relative))
        return max(finite, key=lambda gap: gap.relative, default=None)

    def _outputs(
        self, batch: Batch, batch_statistics: Callable[[Layer], bool] | bool = False
    ) -> list[torch.Tensor]:
        results: list[object] = []
        measure_layers(
            self.model,
            [batch],
            layers=self.layers,
            batch_statistics=batch_statistics,
            on_output=results.append,
        )
        leaves: Iterable[object] = pytree.tree_leaves(results)
        return [
            each.float() for each in leaves if isinstance(each, torch.Tensor) and each.is_floating_point()
        ]


class _Shares:
    """The moments of a layer's input, kept apart for a few shares of the samples."""

    def __init__(self) -> None:
        self.parts: list[Moments] = []
        self._dealt = 0

    def add(self, x: torch.Tensor) -> Moments:
        """Deal out one input, and return its own moments."""
        pieces = [moments_of(piece) for piece in x.tensor_split(min(len(x), _SHARES))]
        for piece in pieces:
            if self._dealt < _SHARES:
                self.parts.append(piece)
            else:
                share = self._dealt % _SHARES
                self.parts[share] = pooled([self.parts[share], piece])
            self._dealt += 1
        return pooled(pieces)


def _with_first(batch: Batch, x: Array) -> Batch:
    return batch | {next(iter(batch)): x}


def _eps(layer: Layer) -> float:
    eps = layer.attributes.get("eps")
    return float(eps) if isinstance(eps, float) and eps > 0 else USUAL_EPS
