"""Finds what each layer would receive if all the samples were one batch in training.

Pooling small batches does not give that, as each layer then sees its predecessors' small-batch outputs. So
the batches run in lockstep: all wait at a layer until its input has been measured in every one of them, on
every rank. That is one pass, whatever the depth. Waiting activations that do not fit in memory go to disk.
Where batches cannot take turns, as when a model keeps activations on `self`, they restart for each layer.
"""

import itertools
import logging
import math
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from sbnconv import _progress
from sbnconv._caller import option
from sbnconv._errors import CannotRun, SbnconvError
from sbnconv._inputs import Labelled, Samples
from sbnconv._layers import Layer
from sbnconv._log import quiet
from sbnconv._runtime import Batch
from sbnconv._runtime.drift import Array, Moments, pooled
from sbnconv._runtime.torch_runner import TorchRunner, leading_weight
from sbnconv._runtime.watch import StopForward, moments_of, set_statistics, watching
from sbnconv._scratch import temporary_folder
from sbnconv._statistics.coroutine import MIN_SPILLED_BYTES, STACK_BYTES, Coroutine, mapped
from sbnconv._statistics.memory import free_memory, is_shortage, unfragmented
from sbnconv._statistics.ranks import Ranks
from sbnconv._text import byte_size, count

_logger = logging.getLogger(__name__)

# A forward pass holds about this many tensors as large as its largest.
_LIVE_ACTIVATIONS = 4
# The working memory of one batch. On a CPU larger ones are slower, as they miss the caches.
_MAX_BATCH_BYTES = {"cpu": 512 << 20}
_MAX_ACCELERATOR_BATCH_BYTES = 2 << 30
_MIN_THREADS, _MAX_THREADS = 64, 2048
_KINDS_COMPARED = 8
_MAX_PASSES = 6
# In standard deviations. Only rounding tells a batch in lockstep from the same batch alone.
_ROUNDING = 2e-3

# A layer, and its input.
_Arrival = tuple[Layer, torch.Tensor]


class LayerCall(NamedTuple):
    """One use of a layer in a forward pass. Training normalises each use on its own."""

    layer: int
    number: int


@dataclass(frozen=True)
class Workload:
    """A model whose runner is open, the samples to run it on, and the ranks that do likewise.

    Attributes:
        rescale: Is applied to each batch's first input.
    """

    runner: TorchRunner
    samples: Samples
    ranks: Ranks = field(default_factory=Ranks)
    rescale: Callable[[Array], Array] | None = None

    @property
    def device(self) -> torch.device:
        return leading_weight(self.runner.module).device

    @cached_property
    def bytes_per_sample(self) -> int:
        """The size of the model's largest activation, for the largest kind of sample."""
        samples = self.samples
        rows = (samples.rows or 2) if samples.is_divisible else len(samples)
        groups = (group[:rows] for group in samples.groups()[:_KINDS_COMPARED])
        batches = [(each.batch, len(group)) for group in groups for each in samples.read(group)]
        if not batches:
            return 1
        batch, rows = max(batches, key=lambda pair: _nbytes(pair[0]) / pair[1])
        sizes = [_nbytes(batch)]

        def record(_module: object, _args: object, output: object) -> None:
            if isinstance(output, torch.Tensor) and output.layout == torch.strided:
                sizes.append(output.nbytes)

        with self.runner.opened(), ExitStack() as stack, suppress(CannotRun):  # The real run will say why.
            for module in self.runner.module.modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    stack.enter_context(module.register_forward_hook(record))
            with quiet(), watching(self.runner.module, [], lambda *_: None):
                self.runner.result(batch)
        return max(max(sizes) // rows, 1)

    @cached_property
    def memory(self) -> int:
        return free_memory(self.device, self.ranks.size)

    @property
    def bytes_as_one_batch(self) -> int:
        return len(self.samples) * self.bytes_per_sample * _LIVE_ACTIVATIONS

    def sparing_memory(self) -> AbstractContextManager[None]:
        """Trade speed for memory within the block, if the set does not fit."""
        fits = self.device.type != "cpu" or self.bytes_as_one_batch <= self.memory // 2
        return nullcontext() if fits else unfragmented()

    def batch_size(self, memory: int | None = None) -> int:
        """Choose how many samples to run at once, within a quarter of `memory`."""
        most = _MAX_BATCH_BYTES.get(self.device.type, _MAX_ACCELERATOR_BATCH_BYTES)
        most = max(most, self.bytes_as_one_batch // (_MAX_THREADS // 4))
        room = min(most, (self.memory if memory is None else memory) // 4)
        return max(room // (self.bytes_per_sample * _LIVE_ACTIVATIONS), 1)

    def batches(self, size: int) -> Iterator[Labelled]:
        for batch, labels in self.samples.labelled_batches(size):
            name, first = next(iter(batch.items()))
            yield Labelled(batch | {name: self.rescale(first)} if self.rescale else batch, labels)

    def cannot_run(self, error: Exception) -> CannotRun:
        """Word the model's failure for the user."""
        if is_shortage(error):
            return CannotRun(
                f"there is not enough memory to run the model on {self.device}, where "
                f"{byte_size(self.memory)} is free. Raise the limit, or use smaller inputs or batches."
            )
        return CannotRun(f"the model does not run on the data: {error}.")


@dataclass(frozen=True)
class Estimate:
    """What `layers` received.

    Attributes:
        calls: The moments of disjoint shares of the samples, for each call in the order in which they ran.
    """

    layers: Sequence[Layer]
    calls: dict[LayerCall, list[Moments]]

    @cached_property
    def shares(self) -> dict[Layer, list[Moments]]:
        """For each layer that ran, over all its calls."""
        shares: dict[Layer, list[Moments]] = {}
        for call, parts in self.calls.items():
            layer = self.layers[call.layer]
            shares[layer] = _added(shares.get(layer, []), parts)
        return shares

    @cached_property
    def moments(self) -> dict[Layer, Moments]:
        return {layer: pooled(parts) for layer, parts in self.shares.items()}


def estimate(
    work: Workload, layers: Sequence[Layer], frozen: Collection[Layer] = (), shares: int = 1
) -> Estimate:
    """Measure each layer's input while the layers before it normalise by the whole set's statistics.

    Every rank gets the same result. The model is left as it was.

    Args:
        frozen: Those of `layers` that are measured, but go on with their running statistics.
        shares: Into how many parts to deal the samples, whose scatter shows the sampling noise.

    Raises:
        SbnconvError: The model does not run on the data, or memory and disk cannot hold its activations.
    """
    # The same attempts follow any failure, so that all ranks take the same next step.
    attempts = [(work.memory, True), (work.memory // 4, True), (work.memory // 16, False)]
    # The orders in which batches are known to reach the calls, where that depends on the data.
    paths: set[tuple[LayerCall, ...]] = set()
    for passes in itertools.count(1):
        memory, in_lockstep = attempts[0]
        attempt = _Pass(work, layers, frozen, shares, memory, in_lockstep, paths)
        try:
            with work.ranks.failing_together():
                paths = paths.union(*work.ranks.gather(attempt.run()))
        except CannotRun as error:
            _logger.debug("An attempt within %s failed: %s", byte_size(memory), error)
            if not (attempts := attempts[1:]):
                raise
        else:
            if not attempt.had_latecomers or paths == attempt.paths or passes >= _MAX_PASSES:
                break
    return Estimate(layers, attempt.calls)


# What this thread does on reaching a layer. One that computes for a coroutine does nothing.
_at_layer: ContextVar[Callable[[_Arrival], None]] = ContextVar("at_layer", default=lambda _: None)


@dataclass(eq=False)
class _Lane:
    """One batch on its way through the model."""

    batch: Batch
    # Without one it starts again for each layer.
    coroutine: Coroutine[_Arrival] | None = None
    # The calls that it has reached. It waits at the last, unless it has ended.
    path: list[LayerCall] = field(default_factory=list)
    calls: Counter[Layer] = field(default_factory=Counter)
    # What it brought to each call, while it may be one of those that are checked.
    received: list[Moments] | None = field(default_factory=list)
    # Of the activations that it holds in memory while it waits.
    nbytes: int = 0


@dataclass
class _Pass:
    """Takes all the batches through the model. A third of `memory` is for those that wait."""

    work: Workload
    layers: Sequence[Layer]
    frozen: Collection[Layer]
    shares: int
    memory: int
    in_lockstep: bool
    paths: set[tuple[LayerCall, ...]]

    def __post_init__(self) -> None:
        self.calls: dict[LayerCall, list[Moments]] = {}
        # Some batch reached a call after the others had gone on from it.
        self.had_latecomers = False
        self._numbers = {layer: number for number, layer in enumerate(self.layers)}
        self._known: dict[LayerCall, Moments] = {}
        # This rank's lanes that wait at each call, and the moments that they have brought.
        self._waiting: dict[LayerCall, list[_Lane]] = {}
        self._brought: dict[LayerCall, list[Moments]] = {}
        self._room = self.memory // 3
        self._stack = ExitStack()

    def run(self) -> set[tuple[LayerCall, ...]]:
        """Fill in `calls`, and return the paths that the batches took."""
        runner = self.work.runner
        try:
            with quiet(), self.work.sparing_memory(), runner.opened(), self._stack as stack:
                if "torch._dynamo" in sys.modules:  # Each forward sets this too, but they end in any order.
                    stack.enter_context(torch.compiler.set_stance("force_eager"))
                self._watch = stack.enter_context(
                    watching(runner.module, self.layers, lambda *arrival: _at_layer.get()(arrival))
                )
                lanes = self._run_lanes()
                if self.in_lockstep and len(lanes) > 1:
                    self._check(lanes[0])
                    self._check(lanes[-1])
        except (CannotRun, MemoryError, RuntimeError) as error:
            is_own = error is not self.work.ranks.shared_error
            if is_own and (isinstance(error, CannotRun) or is_shortage(error)):
                raise self.work.cannot_run(error) from error
            raise
        return {tuple(lane.path) for lane in lanes}

    def _run_lanes(self) -> list[_Lane]:
        samples, size = self.work.samples, self.work.batch_size(self.memory)
        parts = [samples]
        if samples.is_divisible and not samples.rows and len(samples) > max(size, 4):
            # The first and the last batch run again as a check, so they are small.
            parts = [replace(samples, numbers=numbers) for numbers in np.split(samples.numbers, [2, -2])]
        rows = (samples.rows or size) if samples.is_divisible else max(len(samples), 1)
        batches = sum(math.ceil(len(group) / rows) for part in parts for group in part.groups())
        self.in_lockstep &= batches <= min(_MAX_THREADS, max(self._room // STACK_BYTES, _MIN_THREADS))
        self._room -= batches * STACK_BYTES * self.in_lockstep
        _logger.debug("Running %s in %s", count(len(samples), "sample"), count(batches, "batch", "batches"))
        lanes: list[_Lane] = []
        task = "Measuring the layers" if self.in_lockstep else "Measuring the layers, with a pass for each"
        with _progress.task(task, batches * len(self.layers)) as self._progress:
            for batch, _ in (
                each for part in parts for each in replace(self.work, samples=part).batches(size)
            ):
                if len(lanes) > 1:
                    lanes[-1].received = None
                lanes.append(self._start(batch))
            while brought := _merged(self.work.ranks.gather(self._brought)):
                call = self._earliest(brought)
                self.had_latecomers |= call in self.calls
                self.calls[call] = _added(self.calls.get(call, []), brought[call])
                self._known[call] = pooled(self.calls[call])
                self._brought.pop(call, None)
                # Backwards, which finds the latest files still cached, and ends the model's own `with` blocks
                # in the order that undoes them.
                for lane in reversed(self._waiting.pop(call, [])):
                    self._advance(lane)
        return lanes

    def _start(self, batch: Batch) -> _Lane:
        if (size := _nbytes(batch)) > self._room and size >= MIN_SPILLED_BYTES:
            batch = {
                name: mapped(x, self._folder).numpy().view(x.dtype).reshape(x.shape) if x.size else x
                for name, x in batch.items()
            }
        else:
            self._room -= size

        def forward(suspend: Callable[[_Arrival], None]) -> None:
            _at_layer.set(suspend)
            with self._watch:
                self.work.runner.result(batch)

        lane = _Lane(batch)
        if self.in_lockstep:
            lane.coroutine = self._stack.enter_context(closing(Coroutine(forward, self.work.device)))
        self._advance(lane)
        return lane

    def _advance(self, lane: _Lane) -> None:
        """Run a lane up to its next layer, and let it wait there."""
        self._room, lane.nbytes = self._room + lane.nbytes, 0
        if lane.coroutine is not None and lane.path:
            self._normalise(lane.path[-1])
        arrival = self._replay(lane) if lane.coroutine is None else lane.coroutine.resume()
        if arrival is None:
            return
        layer, x = arrival
        lane.calls[layer] += 1
        lane.path.append(call := LayerCall(self._numbers[layer], lane.calls[layer]))
        parts = [moments_of(part) for part in x.tensor_split(min(len(x), self.shares))]
        waiting = self._waiting.setdefault(call, [])
        self._brought[call] = _added(self._brought.get(call, []), parts, self.shares)
        waiting.append(lane)
        if lane.received is not None:
            lane.received.append(pooled(parts))
        if lane.coroutine is not None and (size := lane.coroutine.nbytes) > self._room:
            lane.coroutine.spill(self._folder)
        elif lane.coroutine is not None:
            self._room, lane.nbytes = self._room - size, size
        self._progress(1)

    def _replay(self, lane: _Lane, see: Callable[[torch.Tensor], None] = lambda _: None) -> _Arrival | None:
        """Run a lane's batch alone from the start, up to the first layer beyond its path."""
        passed, beyond = iter(lane.path), []

        def at_layer(arrival: _Arrival) -> None:
            if (call := next(passed, None)) is None:
                beyond.append(arrival)
                raise StopForward
            see(arrival[1])
            self._normalise(call)

        token = _at_layer.set(at_layer)
        try:
            with suppress(StopForward):
                self.work.runner.result(lane.batch)
        finally:
            _at_layer.reset(token)
        return beyond.pop() if beyond else None

    def _check(self, lane: _Lane) -> None:
        """Make sure that a batch was not disturbed by the others, as by what a model keeps on `self`."""
        alone: list[Moments] = []
        if self.had_latecomers or lane.received is None:  # The statistics have changed since it passed.
            return
        if self._replay(lane, lambda x: alone.append(moments_of(x))) or len(alone) != len(lane.path):
            raise CannotRun("its path differs from one run to the next")
        for call, ours, theirs in zip(lane.path, lane.received, alone, strict=True):
            spread = np.sqrt(self._known[call].variance) + _ROUNDING * np.abs(self._known[call].mean)
            if ours.count != theirs.count or ours.mean.shape != theirs.mean.shape:
                raise CannotRun("its sizes differ from one run to the next")
            gaps = np.abs(ours.mean - theirs.mean) + np.abs(np.sqrt(ours.variance) - np.sqrt(theirs.variance))
            if (gaps > _ROUNDING * spread).any():
                raise CannotRun(
                    f"the input of {self.layers[call.layer].name} differs from one run to the next"
                )

    def _normalise(self, call: LayerCall) -> None:
        if (layer := self.layers[call.layer]) not in self.frozen:
            set_statistics(layer, self._known[call].mean, self._known[call].variance)

    def _earliest(self, calls: Collection[LayerCall]) -> LayerCall:
        """Choose a call to which none of the other waiting batches is known to come later."""
        later: set[LayerCall] = set()
        for path in self.paths if len(calls) > 1 else ():
            later.update([call for call in path if call in calls][1:])
        return min(calls, key=lambda call: (call in later, call))

    @cached_property
    def _folder(self) -> Path:
        folder = self._stack.enter_context(temporary_folder())
        each, free = self.work.bytes_per_sample, shutil.disk_usage(folder).free
        if self.in_lockstep and (samples := len(self.work.samples)) * each > free + self.memory:
            raise SbnconvError(
                f"the activations of {count(samples, 'sample')} take at least {byte_size(samples * each)}, "
                f"and {tempfile.gettempdir()} has {byte_size(free)} free. "
                f"Pass {option('--samples ', 'samples=')}{max(free // (_LIVE_ACTIVATIONS * each), 1)}, "
                "or set TMPDIR to a larger folder."
            )
        return folder


def _added(shares: list[Moments], parts: list[Moments], most: int | None = None) -> list[Moments]:
    """Deal `parts` onto the smallest of `shares`, of which there may be `most`."""
    most = most or max(len(shares), len(parts))
    new = parts[: most - len(shares)]
    shares = sorted([*shares, *new], key=lambda share: share.count)
    for index, part in enumerate(parts[len(new) :]):
        shares[index] = pooled([shares[index], part])
    return shares


def _merged(tables: Iterable[Mapping[LayerCall, list[Moments]]]) -> dict[LayerCall, list[Moments]]:
    merged: dict[LayerCall, list[Moments]] = {}
    for call, parts in itertools.chain.from_iterable(table.items() for table in tables):
        merged[call] = _added(merged.get(call, []), parts)
    return merged


def _nbytes(batch: Batch) -> int:
    return sum(array.nbytes for array in batch.values())
