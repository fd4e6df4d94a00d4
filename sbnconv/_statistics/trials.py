"""Runs a model with one kind of statistics after another, to see which serve it."""

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from sbnconv import _progress
from sbnconv._caller import option
from sbnconv._errors import CannotRun, SbnconvError
from sbnconv._inputs import Samples
from sbnconv._layers import Layer
from sbnconv._report import Finding
from sbnconv._runtime import rows_of
from sbnconv._runtime.drift import MIN_SAMPLES, Array, Moments, drift, pooled
from sbnconv._runtime.torch_runner import TorchRunner
from sbnconv._runtime.user_traceback import explain
from sbnconv._runtime.watch import (
    Watcher,
    eps_of,
    layers_with_statistics,
    set_statistics,
    statistics_of,
    watching,
)
from sbnconv._source import Source
from sbnconv._statistics.effect import Answers, Comparison, Pair, compare
from sbnconv._statistics.estimate import Estimate, LayerCall, Workload, estimate
from sbnconv._statistics.memory import free_memory
from sbnconv._text import listing
from sbnconv._user_code import import_user_code

# The samples are shuffled, so the first of them stand for all. These bound each trial.
_MAX_SAMPLES, _MAX_VALUES = 10_000, 1 << 23
# Of memory, for each value that is kept: there are four trials, and comparing makes copies.
_BYTES_PER_VALUE = 128
_SAMPLES_FOR_DEPENDENCE = 512
# Statistics of each batch's own must change this share of the predictions to be what a model needs.
_MIN_DEPENDENT = 0.03
# Statistics that are this near to a layer's input were gathered from its like.
_CLOSE_FIT = 0.15
# Any part of the training data, once normalised, has a mean square within this factor of 1.
_MAX_SIZE_FACTOR = 10

Metric = Callable[[torch.nn.Module], Any]


class Statistics(NamedTuple):
    running_mean: Array
    running_var: Array


@dataclass(frozen=True)
class Trials:
    """The ways to run a model, given what its layers received. Each runs once, and on every rank.

    Attributes:
        kept: The layers that go on with their running statistics.
    """

    work: Workload
    found: Estimate
    kept: Collection[Layer] = ()

    @cached_property
    def statistics(self) -> dict[Layer, Statistics]:
        """What recalibrating would store."""
        changing = ((layer, each) for layer, each in self.found.moments.items() if layer not in self.kept)
        return {layer: Statistics(each.mean, each.unbiased_variance) for layer, each in changing}

    @cached_property
    def as_stored(self) -> list[Answers]:
        return self._answers("Running the model as it is")

    @cached_property
    def recalibrated(self) -> list[Answers]:
        with _with_statistics(self.work.runner, self.statistics):
            return self._answers("Running it with new statistics")

    def compare(self, before: list[Answers], after: list[Answers]) -> Comparison:
        shared = min(len(before), len(after))
        gathered = self.work.ranks.gather((before[:shared], after[:shared]))
        before, after = (list(itertools.chain(*side)) for side in zip(*gathered, strict=True))
        classes = max(self.work.ranks.gather(len(self.work.samples.store.class_names)))
        has_labels = self.work.samples.store.has_labels
        result = compare(before, after, classes)
        may_be_a_part = any(self.work.ranks.gather(all(map(self._may_be_training_data, self.statistics))))
        return replace(
            result, has_labels=has_labels, may_lack_classes=result.may_lack_classes and may_be_a_part
        )

    def batch_dependence(self) -> Finding | None:
        """Find out whether the model needs each batch's own statistics, so that no stored ones can serve."""
        samples = sum(self.work.ranks.gather(self.work.samples.used))
        if samples < MIN_SAMPLES:
            return None
        repeated = (self.found.layers[call.layer] for call in self.found.calls if call.number == 2)
        if (shared := [layer for layer in repeated if layer in self.statistics]) and (
            gap := self._advantage(self._by_call(), is_as_trained=True)
        ):
            return _finding(
                shared,
                f"{listing(layer.name for layer in shared)} is used more than once in a pass, on inputs that "
                f"differ. With each use's own statistics, as in training, {gap}.",
                "Give each use a layer of its own, and train or fine-tune the model again.",
            )
        values = [pooled(parts).count for call, parts in self.found.calls.items() if not self._is_kept(call)]
        if not values or min(values) < 2 * samples:  # Training refuses a single value for each channel.
            return None
        answers, fits = self._by_sample()
        if gap := self._advantage(answers, is_as_trained=fits):
            return _finding(
                list(self.statistics),
                f"It was probably trained on batches of one. With each sample's own statistics, {gap}.",
                "Replace the layers by InstanceNorm with affine=True, and keep their weights and biases.",
            )
        return None

    def _advantage(self, own: list[Answers], *, is_as_trained: bool) -> Comparison | None:
        """Compare with the running statistics, if `own` beats both those and recalibrated ones."""
        comparisons = [self.compare(other, own) for other in (self.as_stored, self.recalibrated)]
        for each in comparisons:
            is_large = each.matters and (each.changed is None or each.changed >= _MIN_DEPENDENT)
            if each.is_judged:
                is_better = each.verdict == "better"
            else:
                is_better = each.hint == "better" or (is_as_trained and each.hint != "worse")
            if not (is_large and is_better and each.output_change is not None):
                return None
        return comparisons[0]

    @cached_property
    def _bounds(self) -> tuple[int, int]:
        """The size of a batch and the most values to keep, for what the estimate has left of the memory."""
        work = self.work
        free, host = (free_memory(device, work.ranks.size) for device in (work.device, torch.device("cpu")))
        size = min(work.batch_size(free // 2), _SAMPLES_FOR_DEPENDENCE)
        return size, min(_MAX_VALUES, max(host // _BYTES_PER_VALUE, _MAX_VALUES // 32))

    def _may_be_training_data(self, layer: Layer) -> bool:
        """Tell whether what the layer received could be a part of what its statistics were gathered from."""
        seen, (mean, variance), eps = self.found.moments[layer], statistics_of(layer), eps_of(layer)
        with np.errstate(all="ignore"):
            size = np.median((seen.variance + (seen.mean - mean) ** 2 + eps) / (variance + eps))
        return bool((variance != 1).any() and 1 / _MAX_SIZE_FACTOR < size < _MAX_SIZE_FACTOR)

    def _is_kept(self, call: LayerCall) -> bool:
        return self.found.layers[call.layer] in self.kept

    def _by_call(self) -> list[Answers]:
        """Normalise each use of a layer by the whole set's statistics for that use."""
        numbers = {layer: number for number, layer in enumerate(self.found.layers)}
        known = {call: pooled(parts) for call, parts in self.found.calls.items()}
        calls: Counter[Layer] = Counter()

        def normalise(layer: Layer, _: torch.Tensor) -> None:
            calls[layer] += 1
            if moments := known.get(LayerCall(numbers[layer], calls[layer])):
                set_statistics(layer, moments.mean, moments.variance)

        return self._answers("Trying each use's statistics", normalise, lambda _: calls.clear())

    def _by_sample(self) -> tuple[list[Answers], bool]:
        """Normalise each sample by itself, and tell whether the running statistics were gathered so."""
        seen: dict[Layer, list[Moments]] = {}
        sizes = [1]

        def normalise(layer: Layer, x: torch.Tensor) -> torch.Tensor:
            rows = sizes[-1] if len(x) % sizes[-1] == 0 else 1
            grouped = x.reshape(rows, len(x) // rows, x.shape[1], -1).float()
            mean = grouped.mean((1, 3), keepdim=True)
            variance = (centred := grouped - mean).square().mean((1, 3), keepdim=True)
            averages = (each.mean(0).flatten().cpu().double().numpy() for each in (mean, variance))
            seen.setdefault(layer, []).append(Moments(x.numel() // x.shape[1], *averages))
            set_statistics(layer, np.zeros(x.shape[1]), np.full(x.shape[1], 1 - eps_of(layer)))
            return (centred * (variance + eps_of(layer)).rsqrt()).reshape(x.shape).to(x.dtype)

        answers = self._answers("Trying each sample's statistics", normalise, sizes.append)
        alone, together = (
            np.mean([sum(drift(each, *statistics_of(layer))) for layer, each in moments.items()] or [np.nan])
            for moments in (
                {layer: pooled(parts) for layer, parts in seen.items()},
                {layer: self.found.moments[layer] for layer in self.statistics},
            )
        )
        return answers, any(self.work.ranks.gather(bool(alone < min(_CLOSE_FIT, 0.8 * together))))

    def _answers(
        self, task: str, watcher: Watcher | None = None, on_batch: Callable[[int], object] = lambda _: None
    ) -> list[Answers]:
        """Run the first batches, which are the same in every trial. `on_batch` is told each one's size."""
        work, runner = self.work, self.work.runner
        most = min(len(work.samples), _SAMPLES_FOR_DEPENDENCE if watcher else _MAX_SAMPLES)
        answers: list[Answers] = []
        samples = values = 0
        size, most_values = self._bounds
        with (
            work.ranks.failing_together(),
            _progress.task(task, most) as advance,
            work.sparing_memory(),
            runner.opened(),
            watching(runner.module, list(self.statistics) if watcher else [], watcher or (lambda *_: None)),
        ):
            for batch, labels in work.batches(size):
                on_batch(rows := 1 if work.samples.is_unbatched else rows_of(batch))
                try:
                    outputs = runner.run(batch)
                except CannotRun as error:
                    raise work.cannot_run(error) from error
                if work.samples.is_unbatched:
                    outputs = {name: each[None] for name, each in outputs.items()}
                answers.append(Answers.of(outputs, labels, rows))
                samples, values = samples + rows, values + answers[-1].values.size
                advance(rows)
                if samples >= most or values >= most_values:
                    break
        return answers


def batch_dependence(runner: TorchRunner, samples: Samples) -> Finding | None:
    """Give the `batch-dependent` finding if no running statistics can serve the model on these samples.

    It takes about four passes over at most a few hundred of them, and leaves the model as it was.
    """
    with runner.opened():
        layers = layers_with_statistics(runner.module)
        held = runner.held_in_eval([layer.module for layer in layers])
        layers = [layer for layer in layers if not (layer.is_frozen or layer.module in held)]
        if not layers or len(samples) < MIN_SAMPLES:
            return None
        work = Workload(runner, samples.subset(_SAMPLES_FOR_DEPENDENCE))
        return Trials(work, estimate(work, layers)).batch_dependence()


def load_metric(source: Source) -> Metric | None:
    """Import the function that `--metric` names."""
    if source.metric is None or callable(source.metric):
        return source.metric
    code, _, name = source.metric.rpartition(":")
    flag = option("--metric", "metric=")
    metric: Metric | None = getattr(import_user_code(code.rstrip(":"), flag), name, None)
    if not callable(metric):
        raise SbnconvError(f"{flag}: {code} has no function called {name}. Check the name.")
    return metric


def run_metric(metric: Metric, runner: TorchRunner, statistics: Mapping[Layer, Statistics]) -> Pair:
    """Call the user's metric with the running statistics and with these, from one random state."""

    def value(own: Mapping[Layer, Statistics]) -> float:
        with _with_statistics(runner, own), torch.no_grad():
            try:
                result = metric(runner.module)
            except (Exception, SystemExit) as error:
                raise SbnconvError(f"the metric failed: {explain(error)}.") from error
        try:
            return float(None if isinstance(result, str) else result)  # type: ignore[arg-type]
        except (TypeError, ValueError, RuntimeError):
            kind = type(result).__name__
            raise SbnconvError(f"the metric returned a {kind}. It must return one number.") from None

    with _progress.task("Calling the metric"):
        values = Pair(value({}), value(statistics))
    if np.isnan(values).all():
        raise SbnconvError(
            "the metric returned NaN both before and after, so it cannot tell which is better."
        )
    return values


@contextmanager
def _with_statistics(runner: TorchRunner, statistics: Mapping[Layer, Statistics]) -> Iterator[None]:
    with runner.opened():
        for layer, values in statistics.items():
            set_statistics(layer, *values)
        yield


def _finding(layers: list[Layer], cause: str, remedy: str) -> Finding:
    message = f"The model needs each batch's own statistics, so no running statistics can serve it. {cause}"
    return Finding("batch-dependent", "warning", [layer.name for layer in layers], message, remedy)
