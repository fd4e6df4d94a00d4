"""Chooses the layers, estimates their statistics, and says how far each has moved. It changes nothing."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from sbnconv._caller import option
from sbnconv._data import Array, Moments, Samples, drift
from sbnconv._errors import SbnconvError
from sbnconv._layers import Layer, LayerPatterns
from sbnconv._recalibrate.estimate import estimate
from sbnconv._recalibrate.ranks import Ranks
from sbnconv._report import Report
from sbnconv._run import held_in_eval, layers_with_statistics, preserved_state, statistics_of
from sbnconv._text import count

_FEW_SAMPLES = 32


class Statistics(NamedTuple):
    running_mean: Array
    running_var: Array


def new_statistics(
    model: torch.nn.Module,
    layers: list[Layer],
    patterns: LayerPatterns,
    open_samples: Callable[[], Samples],
    ranks: Ranks,
    report: Report,
) -> dict[Layer, Statistics]:
    """The new values for each layer that is to change.

    Args:
        layers: All of the model's layers.
        open_samples: Called while the random state is preserved, since a loader may draw from it.
        report: Gets each layer's verdict, and the notes.
    """
    with ranks.failing_together():
        kept = _layers_to_keep(model, layers, patterns)
        chosen = [layer for layer in layers if layer not in kept]
        if not chosen:
            raise _nothing_to_do(kept)
        if len({tuple(names) for names in ranks.gather([layer.name for layer in chosen])}) > 1:
            raise SbnconvError(
                "the ranks have chosen different layers. Give all one model and the same patterns."
            )
        with preserved_state(model):
            samples = open_samples()
            found, method = estimate(model, chosen, samples, ranks)
        used = sum(ranks.gather(samples.used))
    if not used:
        raise SbnconvError(" ".join(["the data has no sample that can be used.", *samples.notes()]))
    if not found:
        raise _nothing_to_do({layer: _why_unseen(layer) for layer in chosen} | kept)
    for layer, moments in found.items():
        _check(layer, moments)
    for layer in layers:
        if layer in found:
            report.layers.append(layer.report("recalibrated", _movement(layer, found[layer])))
        else:
            report.layers.append(layer.report("kept", kept.get(layer) or _why_unseen(layer)))
    on_ranks = f" on {ranks.size} ranks" if ranks.size > 1 else ""
    report.notes += [
        *samples.notes(),
        f"The statistics are from {count(used, 'sample')}{on_ranks}, run {method}.",
    ]
    if samples.is_cut_short:
        report.notes.append("They are the loader's first, so it should be one that shuffles.")
    if used < _FEW_SAMPLES:
        report.notes.append("So few samples give rough statistics. A few hundred are usual.")
    return {layer: Statistics(each.mean, each.unbiased_variance) for layer, each in found.items()}


def check_range(layer: Layer, statistics: Statistics, dtype: str) -> None:
    """Refuse statistics that would be infinite in the type that is to hold them."""
    largest = max(float(np.abs(values).max()) for values in statistics)
    if largest > torch.finfo(getattr(torch, dtype)).max:
        raise SbnconvError(
            f"the statistics of {layer.name or 'the layer'} reach {largest:.3g}, which {dtype} cannot hold, "
            "so nothing was changed. Check the data's scale, or keep that layer in float32."
        )


def _layers_to_keep(model: torch.nn.Module, layers: list[Layer], patterns: LayerPatterns) -> dict[Layer, str]:
    """Each with the reason."""
    kept = patterns.left_out(layers)
    measurable = {layer.module for layer in layers_with_statistics(model)}
    in_eval = held_in_eval(model, measurable)
    naming_it = option("--include", "include=")
    for layer in (layer for layer in layers if layer not in kept):
        if isinstance(layer.module, torch.jit.ScriptModule):
            kept[layer] = "it is compiled TorchScript"
        elif layer.module not in measurable:
            kept[layer] = "it has no running statistics"
        elif layer.is_frozen and not patterns.include:
            kept[layer] = f"it is frozen, and {naming_it} does not name it"
        elif layer.module in in_eval and not patterns.include:
            kept[layer] = f"it stays in eval mode while the model trains, and {naming_it} does not name it"
    return kept


def _why_unseen(layer: Layer) -> str:
    reason = "it did not run on the data in eval mode"
    if str(type(layer.module).forward.__module__).startswith(("torch.", "sbnconv.")):
        return reason
    return f"{reason}, or its own forward normalises in a way that sbnconv cannot watch"


def _nothing_to_do(kept: dict[Layer, str]) -> SbnconvError:
    if not kept:
        return SbnconvError("the model has no BatchNorm layers, so there is nothing to recalibrate.")
    layer, reason = next(iter(kept.items()))
    return SbnconvError(
        f"none of its {count(len(kept), 'layer')} can be recalibrated. "
        f"{layer.name or 'The layer'} is kept: {reason}."
    )


def _check(layer: Layer, moments: Moments) -> None:
    name = layer.name or "the layer"
    if not (np.isfinite(moments.mean).all() and np.isfinite(moments.variance).all()):
        raise SbnconvError(
            f"{name} receives NaN or Inf from finite samples, so nothing was changed. The fault is in a "
            "weight or a kept layer before it, or in half precision; `sbnconv audit` tells more."
        )
    if moments.count < 2:
        raise SbnconvError(
            f"{name} received one value per channel, which has no variance. Give more samples."
        )


def _movement(layer: Layer, moments: Moments) -> str:
    mean, variance = statistics_of(layer)
    if not (np.isfinite(mean).all() and np.isfinite(variance).all()):
        return "its statistics were not finite"
    if (variance < 0).any():
        return "its variance was negative"
    moved = drift(moments, mean, variance)
    return f"mean moved by {moved.mean:.2f} std, variance by a factor of {math.exp(moved.variance):.2f}"
