"""Finds what each layer would receive if all the samples were one batch in training.

Averaging small batches does not give that, because each layer then sees its predecessors' small-batch
outputs. So the samples run as one batch, or in a few large shuffled ones, or else layer by layer.
"""

import itertools
import logging
import math
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from sbnconv import _progress
from sbnconv._data import Batch, Moments, Samples, pooled
from sbnconv._errors import CannotRun
from sbnconv._layers import Layer
from sbnconv._recalibrate.ranks import Ranks
from sbnconv._run import StopForward, leading_weight, moments_of, run_batch, set_statistics, watching
from sbnconv._text import count

logger = logging.getLogger(__name__)

K = TypeVar("K")

# For one batch of several. A set that can run as a single batch may take more, since that is exact.
_MEMORY = 2 << 30
_MOST_MEMORY = 8 << 30
# A forward pass holds about this many tensors as large as its largest.
_LIVE_ACTIVATIONS = 4
# Below this, a batch's own statistics are too rough a stand-in for the whole set's.
_SMALLEST_BATCH = 16
# Where a container finds its limit, under cgroups v2 and v1.
_MEMORY_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


class Estimate(NamedTuple):
    # For the layers that ran, over every time that they did.
    moments: dict[Layer, Moments]
    # How the samples were run, to complete "... from 70 samples, ".
    method: str


class _Share(NamedTuple):
    """One rank's samples."""

    size: int
    batches: int
    shapes: int


def estimate(model: torch.nn.Module, layers: Sequence[Layer], samples: Samples, ranks: Ranks) -> Estimate:
    """Every rank gets the same result. It leaves its marks on `model`, so call it in `preserved_state`."""
    batches = _batches_that_fit(model, samples, _spare_memory(model, ranks))
    shares = ranks.gather(_Share(len(samples), len(batches), len(samples.groups)))
    total, rounds = sum(share.size for share in shares), max(share.batches for share in shares)
    logger.debug("%s need %s", count(total, "sample"), count(rounds, "batch", "batches"))
    if rounds > 1 and (total < _SMALLEST_BATCH * rounds or any(share.shapes > 1 for share in shares)):
        return Estimate(_layer_by_layer(model, layers, samples, batches, ranks), "layer by layer")
    own = list(itertools.chain.from_iterable(batches))
    moments = _in_rounds(model, layers, samples, [own[start::rounds] for start in range(rounds)], ranks)
    if rounds <= 1:
        return Estimate(moments, "as one batch")
    return Estimate(moments, f"in {rounds:,} shuffled batches of about {total // rounds:,}")


def _in_rounds(
    model: torch.nn.Module, layers: Sequence[Layer], samples: Samples, batches: list[list[int]], ranks: Ranks
) -> dict[Layer, Moments]:
    """In each round every rank runs one batch, and each layer normalises by those of all the ranks."""
    numbers = {layer: number for number, layer in enumerate(layers)}
    totals: dict[int, Moments] = {}

    def exchange(own: dict[int, Moments]) -> dict[int, Moments]:
        found = _pool_by_key(ranks.gather(own))
        totals.update(_pool_by_key([{key: totals[key] for key in found if key in totals}, found]))
        return found

    def normalise_by_all_ranks(layer: Layer, x: torch.Tensor) -> None:
        moments = exchange({numbers[layer]: moments_of(x)})[numbers[layer]]
        set_statistics(layer, moments.mean, moments.variance)
        advance(1)

    steps = len(batches) * len(layers)
    with _progress.task("Recalibrating", steps) as advance, watching(model, layers, normalise_by_all_ranks):
        for batch in map(samples.read, batches):
            if batch is not None:
                run_batch(model, batch)
            while exchange({}):  # Other ranks may have samples, or layers, still to run.
                pass
    return {layers[number]: moments for number, moments in totals.items()}


def _layer_by_layer(
    model: torch.nn.Module, layers: Sequence[Layer], samples: Samples, batches: list[list[int]], ranks: Ranks
) -> dict[Layer, Moments]:
    """Exact for any batches, at the cost of a pass for each layer, which ends at that layer."""
    numbers = {layer: number for number, layer in enumerate(layers)}
    # By the layer's number, and by which call of that layer it is: a shared layer normalises each apart.
    known: dict[tuple[int, int], Moments] = {}
    parts: dict[tuple[int, int], Moments] = {}
    calls: Counter[Layer] = Counter()

    def normalise_or_stop(layer: Layer, x: torch.Tensor) -> None:
        calls[layer] += 1
        key = numbers[layer], calls[layer]
        if key not in known:
            parts.update(_pool_by_key([parts, {key: moments_of(x)}]))
            raise StopForward
        set_statistics(layer, known[key].mean, known[key].variance)

    with _progress.task("Recalibrating", len(layers)) as advance, watching(model, layers, normalise_or_stop):
        while True:
            parts.clear()
            for batch in filter(None, map(samples.read, batches)):
                calls.clear()
                with suppress(StopForward):
                    run_batch(model, batch)
            found = _pool_by_key(ranks.gather(parts))
            if not found:
                break
            # Batches that stopped at different layers may meet again, at the later of them.
            earliest = min(found)
            known[earliest] = found[earliest]
            advance(1)
    return _pool_by_key([{layers[number]: moments} for (number, _), moments in known.items()])


def _pool_by_key(tables: Sequence[dict[K, Moments]]) -> dict[K, Moments]:
    parts: dict[K, list[Moments]] = {}
    for key, moments in itertools.chain.from_iterable(table.items() for table in tables):
        parts.setdefault(key, []).append(moments)
    return {key: pooled(each) for key, each in parts.items()}


def _batches_that_fit(model: torch.nn.Module, samples: Samples, spare: int) -> list[list[int]]:
    """The numbers of the samples, in as few batches as the memory allows."""
    growth = None
    batches: list[list[int]] = []
    for group in samples.groups:
        sample = next(filter(None, (samples.read([number]) for number in group)), None)
        if sample is None:
            continue
        size = sum(array.nbytes for array in sample.values())
        growth = growth or max(_largest_activation(model, sample) / size, 1)
        needed = size * growth * _LIVE_ACTIVATIONS
        most = len(group) if needed * len(group) <= spare else max(1, int(min(_MEMORY, spare) / needed))
        batches += (part.tolist() for part in np.array_split(group, math.ceil(len(group) / most)))
    return batches


def _spare_memory(model: torch.nn.Module, ranks: Ranks) -> int:
    """Half of what is free on a GPU, or this rank's part of a third of the machine's or container's."""
    device = leading_weight(model).device
    if device.type == "cuda":
        return min(torch.cuda.mem_get_info(device)[0] // 2, _MOST_MEMORY)
    if device.type != "cpu" or not hasattr(os, "sysconf"):
        return _MEMORY
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for limit in _MEMORY_LIMITS:
        with suppress(OSError, ValueError):  # Without a limit it reads "max".
            memory = min(memory, int(limit.read_text()))
    return min(memory // (3 * ranks.size), _MOST_MEMORY)


def _largest_activation(model: torch.nn.Module, sample: Batch) -> int:
    """In bytes."""
    sizes = [0]

    def record(_module: torch.nn.Module, _args: object, output: object) -> None:
        if isinstance(output, torch.Tensor) and output.layout == torch.strided:
            sizes.append(output.nbytes)

    with ExitStack() as stack:
        stack.enter_context(watching(model, [], lambda *_: None))
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_hook(record))
        with suppress(CannotRun):  # It may need two samples. What ran until then still tells the size.
            run_batch(model, sample)
    return max(sizes)
