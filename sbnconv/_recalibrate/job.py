"""Chooses the layers, estimates their statistics, and stores those unless they seem to do harm."""

import math
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import torch

from sbnconv._caller import option
from sbnconv._checkpoint import replace_values
from sbnconv._errors import CannotRun, SbnconvError, describe, naming
from sbnconv._inputs import Samples, open_inputs
from sbnconv._layers import Contents, Layer, LayerPatterns, find_layers
from sbnconv._model import Model, load_model
from sbnconv._question import asking
from sbnconv._report import Finding, Note, Report
from sbnconv._runtime.drift import ENOUGH_SAMPLES, Moments, drift
from sbnconv._runtime.torch_runner import TorchRunner, leading_weight
from sbnconv._runtime.watch import set_statistics, statistics_of
from sbnconv._source import Source
from sbnconv._statistics.effect import Comparison, Pair
from sbnconv._statistics.estimate import Workload, estimate
from sbnconv._statistics.ranks import Ranks, all_ranks
from sbnconv._statistics.trials import Statistics, Trials, load_metric, run_metric
from sbnconv._text import count, join_path, listing


def recalibrate_live(
    source: Source, patterns: LayerPatterns, max_samples: int | None, *, local: bool
) -> Report:
    """Put new statistics into a live model, or raise SbnconvError."""
    model, module = load_model(source), source.target
    report, layers = model.report("recalibrate"), find_layers({"": module})
    with nullcontext(Ranks()) if local else all_ranks(leading_weight(module).device) as ranks:
        found = _new_statistics(source, model, layers, patterns, max_samples, ranks, report)
    if report.error:
        raise SbnconvError(report.error)
    for layer, statistics in found.items():
        set_statistics(layer, *statistics)
    return report


def recalibrate_contents(
    source: Source, contents: Contents, patterns: LayerPatterns, max_samples: int | None
) -> Report:
    """Measure a live copy, and put only its statistics into `contents`, unless the report has an error."""
    model = load_model(source, contents)
    report, saved = model.report("recalibrate"), model.saved
    _check_apart(saved)
    for layer, own in saved.items():  # Reports and patterns go by the names in the file, as audit's do.
        layer.places = [*(place for each in own for place in each.places), *layer.places]
    found = _new_statistics(source, model, model.layers, patterns, max_samples, Ranks(), report)
    for layer, statistics in found.items():
        if not saved[layer]:
            raise SbnconvError(
                f"the model keeps the statistics of {layer.name} under another name than the file does, "
                "so they cannot be written back. Call sbnconv.recalibrate on the loaded model, and save that."
            )
        for each in saved[layer]:
            for role, values in statistics._asdict().items():
                tensor = each.tensors[role]
                _check_range(layer, statistics, tensor.dtype)
                with naming(join_path(each.name, role)):
                    replace_values(tensor, values.reshape(tensor.shape))
    if others := _others_that_share([each for layer in found for each in saved[layer]], contents):
        text = f"The file holds the same tensors as the statistics of {listing(others)}, which changed too."
        text += " To keep them apart, clone them before saving."
        report.notes.append(Note("shared-statistics", text))
    return report


def _new_statistics(
    source: Source,
    model: Model,
    layers: list[Layer],
    patterns: LayerPatterns,
    max_samples: int | None,
    ranks: Ranks,
    report: Report,
) -> dict[Layer, Statistics]:
    """Give the new values of each layer that is to change, and describe them in `report`.

    If they seem to make the model worse there are none, and the report has an error.

    Args:
        layers: All of the model's layers, under the names that the user knows.
    """
    with model.runner.opened() as runner:
        with ranks.failing_together():
            kept = _layers_to_keep(runner, layers, patterns)
            if not (chosen := [layer for layer in layers if layer not in kept]):
                raise _nothing_to_do(kept)
            if len({tuple(names) for names in ranks.gather([layer.name for layer in chosen])}) > 1:
                raise SbnconvError("the ranks have chosen different layers. Give all one model and patterns.")
            with asking(model.unknowns) as unknowns:
                metric = load_metric(source)
                inputs = open_inputs(
                    source, runner, model.config, max_samples=max_samples, may_be_empty=ranks.size > 1
                )
                unknowns += inputs.unknowns
        trials, comparison = _measure_on_best_device(source, runner, inputs.samples, ranks, chosen, report)
        with ranks.failing_together():
            own = metric and run_metric(metric, runner, trials.statistics)
            if values := [each for each in ranks.gather(own) if each]:
                comparison = replace(comparison, metric=Pair(*np.mean(values, 0).tolist()))
    report.effect = comparison.effect
    report.notes += [*inputs.notes, *_notes(trials, comparison)]
    if error := _objection(
        comparison, [*trials.statistics], report.findings, is_insisted_on=bool(patterns.include)
    ):
        report.ok, report.error = False, error
        kept |= dict.fromkeys(chosen, "new statistics could make the model worse")
    for layer in layers:
        if layer in trials.statistics and report.ok:
            report.layers.append(layer.report("recalibrated", _movement(layer, trials.found.moments[layer])))
        else:
            report.layers.append(layer.report("kept", kept.get(layer) or _why_unseen(layer)))
    return trials.statistics if report.ok else {}


def _check_range(layer: Layer, statistics: Statistics, dtype: str) -> None:
    """Refuse statistics that would be infinite in the type that is to hold them."""
    largest = max(float(np.abs(values).max()) for values in statistics)
    if largest > torch.finfo(getattr(torch, dtype)).max:
        raise SbnconvError(
            f"the statistics of {layer.name or 'the layer'} reach {largest:.3g}, which {dtype} cannot hold, "
            "so nothing was changed. Check the data's scale, or keep that layer in float32."
        )


def _objection(
    comparison: Comparison, layers: list[Layer], findings: list[Finding], *, is_insisted_on: bool
) -> str | None:
    """Say why new statistics are not to be stored in `layers`, if they are not."""
    if comparison.verdict == "worse":
        causes = " ".join(finding.message for finding in findings)
        causes = causes or "It may have been trained with frozen statistics, or on other data."
        return f"recalibrating would make the model worse, so nothing was changed: {comparison}. {causes}"
    if comparison.is_judged or is_insisted_on:
        return None
    if comparison.may_lack_classes:
        doubt = "the data may hold only some of the classes"
        cause = "The model is sure of a few, and new statistics would spread the samples over the others."
    elif comparison.blurs_classes and any(map(_is_untouched, layers)):
        doubt = "the model may have been trained in eval mode"
        cause = "Its classes are distinct with mean 0 and variance 1, and less so with new statistics."
    else:
        return None
    everything = option("--include '*'", "include='*'")
    return (
        f"{doubt}, so nothing was changed. {cause} {comparison.how_to_judge} "
        f"To recalibrate regardless, pass {everything}."
    )


def _is_untouched(layer: Layer) -> bool:
    mean, variance = statistics_of(layer)
    return not mean.any() and bool((variance == 1).all())


def _measure_on_best_device(
    source: Source, runner: TorchRunner, samples: Samples, ranks: Ranks, layers: list[Layer], report: Report
) -> tuple[Trials, Comparison]:
    """Run a file's model on any accelerator, and a live one where it is. If that fails, use the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True) if source.path else None
    device = accelerator or leading_weight(runner.module).device
    try:
        with runner.opened(accelerator):
            return _measure(Workload(runner, samples, ranks), layers, report)
    except Exception as error:  # Each backend has errors of its own, also for moving the model.
        is_refusal = isinstance(error, SbnconvError) and not isinstance(error, CannotRun)
        if is_refusal or device.type == "cpu" or ranks.size > 1:
            raise
        cause = error if isinstance(error, CannotRun) else f"it failed ({describe(error)})."
        report.notes.append(Note("ran-on-cpu", f"The model ran on the CPU, since on {device} {cause}"))
    with runner.opened("cpu"):
        return _measure(Workload(runner, samples, ranks), layers, report)


def _measure(work: Workload, layers: list[Layer], report: Report) -> tuple[Trials, Comparison]:
    trials = Trials(work, estimate(work, layers))
    if not any(work.ranks.gather(work.samples.used)):
        raise SbnconvError(" ".join(["the data has no sample that can be used.", *work.samples.notes]))
    if not trials.statistics:
        raise _nothing_to_do({layer: _why_unseen(layer) for layer in layers})
    for layer, moments in trials.found.moments.items():
        _check(layer, moments)
        dtype = str(layer.tensors["running_var"].dtype).removeprefix("torch.")
        _check_range(layer, trials.statistics[layer], dtype)
    comparison = trials.compare(trials.as_stored, trials.recalibrated)
    if finding := trials.batch_dependence():
        report.findings.append(finding)
    return trials, comparison


def _notes(trials: Trials, comparison: Comparison) -> list[Note]:
    samples, ranks = trials.work.samples, trials.work.ranks
    used, notes = sum(ranks.gather(samples.used)), []
    if not comparison.is_judged:
        is_doubtful = comparison.matters and comparison.hint == "worse"
        text = f"It is not known to be better{', and its classes are less distinct' if is_doubtful else ''}."
        notes.append(Note("effect-unknown", f"{text} {comparison.how_to_judge}"))
    if used != comparison.samples or ranks.size > 1:
        on_ranks = f" on {ranks.size} ranks" if ranks.size > 1 else ""
        notes.append(Note("samples-used", f"The statistics are from {count(used, 'sample')}{on_ranks}."))
    if samples.is_cut_short:
        notes.append(Note("first-samples", "The samples are the loader's first, so it should shuffle."))
    if used < ENOUGH_SAMPLES:
        notes.append(Note("few-samples", "So few samples give rough statistics. A few hundred are usual."))
    return notes


def _layers_to_keep(runner: TorchRunner, layers: list[Layer], patterns: LayerPatterns) -> dict[Layer, str]:
    """Find the layers that are not to change, each with the reason."""
    kept = patterns.left_out(layers)
    in_eval = runner.held_in_eval([layer.module for layer in layers])
    naming_it = option("--include", "include=")
    for layer in (layer for layer in layers if layer not in kept):
        if isinstance(layer.module, torch.jit.ScriptModule):
            kept[layer] = "it is compiled TorchScript"
        elif not layer.has_statistics:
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


def _others_that_share(changed: list[Layer], contents: Contents) -> list[str]:
    """Name the layers that hold the same tensors. An EMA's state_dict often has the model's own buffers."""
    names = {str(place) for layer in changed for place in layer.places}
    views = {layer.tensors[role].view for layer in changed for role in Statistics._fields}
    return [
        str(place)
        for layer in contents.part(None).layers
        if any(role in layer.tensors and layer.tensors[role].view in views for role in Statistics._fields)
        for place in layer.places
        if str(place) not in names
    ]


def _check_apart(saved: dict[Layer, list[Layer]]) -> None:
    """Refuse two layers, or a mean and a variance, whose values lie in the same bytes."""
    owners: dict[object, tuple[Layer, str]] = {}
    for layer, own in saved.items():
        for each in own:
            for role in Statistics._fields:
                view = each.tensors[role].view
                other = owners.setdefault(view, (layer, role))
                if view is not None and other != (layer, role):
                    raise SbnconvError(
                        f"{join_path(layer.name, role)} and {join_path(other[0].name, other[1])} are one "
                        "tensor in the file, and cannot get different values. Clone them, and save it again."
                    )
