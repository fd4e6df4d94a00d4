"""Gathers facts by running the model on real inputs, as training would. Importing this imports torch."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from sbnconv._audit.facts import DataRun, Facts, LayerFacts, Outlook, WeightFacts, WrongScaling
from sbnconv._audit.scaling import fitting_rescaling
from sbnconv._caller import option
from sbnconv._errors import SbnconvError
from sbnconv._inputs import Inputs, Samples, open_inputs
from sbnconv._layers import Layer
from sbnconv._model import Model
from sbnconv._question import Unknown
from sbnconv._report import Note
from sbnconv._runtime.drift import ENOUGH_SAMPLES, MIN_SAMPLES, LayerDrift, Moments, assess, drift, pooled
from sbnconv._runtime.watch import eps_of, moments_of, set_statistics, statistics_of, watching
from sbnconv._statistics import Comparison, Metric, Trials, Workload, estimate, load_metric, run_metric
from sbnconv._text import count, listing

# A loader may be endless, or sorted by class. So much is read before samples are drawn from it.
_MAX_READ, _MAX_BYTES_READ = 65_536, 512 << 20
# Work is counted in input values, since a sample may be a row of a table or a scan of a body.
_MAX_VALUES, _MAX_SAMPLES = 256 * 3 * 224 * 224, 4096
# The samples are dealt into this many shares, whose scatter shows the sampling noise.
_SHARES = 16
# Where small drifts add up, the layers with this share of the largest are named.
_CONTRIBUTING = 0.5
# Without labels, a gain is taken as shown only if the classes become this much clearer.
_CLEAR_GAIN = 0.1


def run_on_data(facts: Facts, weights: WeightFacts, model: Model, inputs: Inputs | None) -> Inputs:
    """Set `weights.run`, and add notes on what could not be judged.

    Args:
        inputs: The result for an earlier set of the same file, as a loader may be good for one reading only.
    """
    with model.runner.opened() as runner:
        known = _match_layers(model, weights)
        metric = load_metric(facts.source)
        inputs = inputs or open_inputs(
            facts.source, runner, model.config, max_samples=_MAX_READ, max_bytes=_MAX_BYTES_READ
        )
        values = max(sum(array.size for array in inputs.samples.first().values()), 1)
        samples = inputs.samples.subset(min(max(_MAX_VALUES // values, 2 * ENOUGH_SAMPLES), _MAX_SAMPLES))
        frozen = _frozen_layers(model, known)
        # The key of a set is no guess here, since each set gets a verdict of its own.
        unknowns = [each for each in (*model.unknowns, *inputs.unknowns) if each.option != "--key"]
        weights.run = run = _diagnose(Workload(runner, samples), known, frozen, metric, unknowns)
    facts.notes += [*inputs.notes, *_limits(run, weights, [known[layer] for layer in frozen], inputs.samples)]
    return inputs


def _match_layers(model: Model, weights: WeightFacts) -> dict[Layer, LayerFacts]:
    """Pair each layer that can be watched with the facts about it. A renamed one gets its own."""
    if isinstance(model.runner.module, torch.jit.ScriptModule) or not isinstance(
        model.module, torch.nn.Module
    ):
        advice = option("Name its architecture with --model.", "Pass the model that it was made from.")
        raise SbnconvError(f"the layers of a compiled program cannot be watched as it runs. {advice}")
    by_module = {id(each.layer.module): each for each in weights.layers}
    by_name = {each.name: each for each in weights.layers}
    known = {}
    for layer, saved in model.saved.items():
        if layer.has_statistics and not isinstance(layer.module, torch.jit.ScriptModule):
            own = by_name.get(saved[0].name) if saved else by_module.get(id(layer.module))
            known[layer] = own or LayerFacts(layer, layer.channels, {})
    if not known:
        raise SbnconvError("the model has no BatchNorm that can be watched as it runs. Leave the data out.")
    return known


def _frozen_layers(model: Model, known: dict[Layer, LayerFacts]) -> list[Layer]:
    """Find those that train on their running statistics. The facts learn which recalibrate would skip."""
    training = model.runner.in_training
    held = model.runner.held_in_eval([layer.module for layer in known])
    # A new container around a model in eval mode is in training mode, and freezes nothing.
    is_meant = model.module not in training or any(list(each.parameters(recurse=False)) for each in training)
    for layer, facts in known.items():
        facts.held_in_eval = layer.is_frozen or layer.module in held
    return [layer for layer in known if layer.is_frozen or (is_meant and layer.module in held)]


def _diagnose(
    work: Workload,
    known: dict[Layer, LayerFacts],
    frozen: list[Layer],
    metric: Metric | None,
    unknowns: Sequence[Unknown],
) -> DataRun:
    """Measure the drift and the effect, and look for their cause."""

    def measure(work: Workload, metric: Metric | None) -> tuple[Trials, DataRun]:
        trials = Trials(work, estimate(work, list(known), frozen, _SHARES), frozen)
        drifts = {
            layer: found
            for depth, (layer, parts) in enumerate(trials.found.shares.items())
            if (found := assess(parts, *statistics_of(layer), eps_of(layer), work.samples.used, depth))
        }
        effect = trials.compare(trials.as_stored, trials.recalibrated)
        if metric is not None:
            effect = replace(effect, metric=run_metric(metric, work.runner, trials.statistics))
        updated = {known[layer]: each for layer, each in drifts.items() if layer not in frozen}
        return trials, DataRun(
            samples=work.samples.used,
            drifts={known[layer]: each for layer, each in drifts.items()},
            idle=[each for layer, each in known.items() if layer not in trials.found.moments],
            effect=effect,
            outlook=_outlook(effect),
            unknowns=unknowns,
            stale=_stale(updated, effect, work.samples.used),
        )

    trials, run = measure(work, metric)
    if dependence := trials.batch_dependence():
        names = {layer.name: each.name for layer, each in known.items()}
        return replace(
            run, stale=[], dependence=replace(dependence, where=[names[n] for n in dependence.where])
        )
    first = next((layer for layer in list(run.drifts)[:1] if run.drifts[layer].is_excessive), None)
    if run.stale or first:
        run.behind_dropout = [known[layer] for layer in _behind_dropout(trials)]
    if first and first not in run.behind_dropout and (found := fitting_rescaling(work)):
        rescaling, scaled = found
        other, rerun = measure(scaled, None)
        others = [layer for layer in rerun.stale if layer is not first]
        effect = trials.compare(trials.as_stored, other.as_stored)
        # A small change of scale is also what averaging or pruning leaves, but in other layers too.
        is_cause = rescaling.is_telling or not (others or first in [known[layer] for layer in frozen])
        fits = first in rerun.drifts and not rerun.drifts[first].is_excessive
        if is_cause and fits and _rescaling_helps(effect):
            run.mismatch, run.stale = WrongScaling(first, rescaling, effect, rerun), others
    return run


def _outlook(effect: Comparison) -> Outlook:
    """Decide what the data says for new statistics. Every rule's advice to recalibrate goes by this."""
    if not effect.matters:
        return "no change"
    if effect.is_judged and not effect.shows_gain:
        return "no gain"
    if effect.hint != "better":
        return "likely loss" if effect.hint == "worse" and not effect.is_judged else "unknown"
    is_clearer = effect.separation and effect.separation.after - effect.separation.before > _CLEAR_GAIN
    return "gain" if effect.verdict == "better" or is_clearer else "likely gain"


def _stale(drifts: dict[LayerFacts, LayerDrift], effect: Comparison, samples: int) -> list[LayerFacts]:
    """Find the layers whose drift costs the model something, as far as the evidence shows."""
    outlook = _outlook(effect)
    if samples < MIN_SAMPLES or outlook in ("no change", "no gain"):
        return []
    if excessive := [layer for layer, each in drifts.items() if each.is_excessive]:
        return excessive
    # Outputs that were NaN have a cause of their own.
    if samples < ENOUGH_SAMPLES or outlook not in ("likely gain", "gain") or effect.output_change == math.inf:
        return []
    largest = max((sum(each.drift) for each in drifts.values()), default=0)
    return [layer for layer, each in drifts.items() if sum(each.drift) >= _CONTRIBUTING * largest]


def _rescaling_helps(effect: Comparison) -> bool:
    """Tell whether to advise another scaling. A model that was tuned with frozen statistics needs its own."""
    if effect.is_judged and effect.samples >= ENOUGH_SAMPLES:
        return effect.shows_gain
    is_gross = (effect.output_change or 0) > 1 and effect.verdict != "worse"
    return is_gross or (effect.matters and effect.hint != "worse")


class _WithDropout(TorchFunctionMode):
    """Turns dropout on and nothing else, where training mode might run other heads or need targets."""

    has_dropped = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "dropout" in getattr(func, "__name__", "") and "training" in (kwargs or {}):
            self.has_dropped |= bool(kwargs.get("p"))
            kwargs = kwargs | {"training": True}
        return func(*args, **(kwargs or {}))


def _behind_dropout(trials: Trials) -> list[Layer]:
    """Find the layers whose statistics fit far better when the dropout before them is on."""
    work, mode = trials.work, _WithDropout()
    seen: dict[Layer, list[Moments]] = {}

    def normalise(layer: Layer, x: torch.Tensor) -> None:
        moments = moments_of(x)
        set_statistics(layer, moments.mean, moments.variance)
        if mode.has_dropped:
            seen.setdefault(layer, []).append(moments)

    with work.runner.opened(), watching(work.runner.module, list(trials.statistics), normalise), mode:
        work.runner.run(work.samples.first(work.batch_size()))

    def distance(layer: Layer, moments: Moments) -> float:
        return drift(moments, *statistics_of(layer)).variance

    return [
        layer
        for layer, parts in seen.items()
        if layer in trials.statistics
        and distance(layer, pooled(parts)) < distance(layer, trials.found.moments[layer]) / 2
    ]


def _limits(run: DataRun, weights: WeightFacts, frozen: list[LayerFacts], data: Samples) -> list[Note]:
    notes = []
    if run.samples < ENOUGH_SAMPLES:
        shown = "a grossly wrong scaling" if run.samples < MIN_SAMPLES else "large faults"
        text = f"With {count(run.samples, 'sample')} only {shown} can show. Give at least {ENOUGH_SAMPLES}."
        notes.append(Note("few-samples", text))
    if data.is_cut_short:
        text = f"Only the loader's first {count(len(data), 'sample')} were read, so it should shuffle."
        notes.append(Note("first-samples", text))
    if idle := [each.name for each in run.idle]:
        text = f"{count(len(idle), 'layer')} did not run on the data in eval mode: {', '.join(idle)}"
        notes.append(Note("idle-layers", text))
    seen = {*run.drifts, *run.idle}
    if blind := [each.name for each in weights.layers if each.has_statistics and each not in seen]:
        text = f"{count(len(blind), 'layer')} could not be compared with the data: {', '.join(blind)}"
        notes.append(Note("layers-not-compared", text))
    excused = [each.name for each in frozen if each in run.drifts and run.drifts[each].is_excessive]
    if excused and not run.mismatch:
        text = (
            f"The data does not fit the statistics of {count(len(excused), 'frozen layer')}, which is normal"
        )
        notes.append(Note("frozen-drift", f"{text} if the model was trained so: {listing(excused, 8)}"))
    return notes
