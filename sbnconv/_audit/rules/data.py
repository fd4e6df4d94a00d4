"""The running statistics beside real inputs."""

from dataclasses import replace

from sbnconv._audit.facts import DataRun, Facts, LayerFacts, WeightFacts
from sbnconv._audit.rules.registry import Results, Violation, first_few, names, rule, within
from sbnconv._audit.rules.remedies import Remedy, recalibration
from sbnconv._report import Note
from sbnconv._text import count, listing

# Less than this is not worth a mention beside the other figure.
_NOTABLE_DRIFT = 0.1


@rule("warning", needs="data")
def input_mismatch(weights: WeightFacts, facts: Facts) -> Results:
    """With `--data`: inputs that are scaled differently from the training data.

    The first BatchNorm's statistics record how the training data was scaled. The finding names the scaling
    that fits them, unless the model does no better with it. The order of the colour channels does not show.
    """
    if (run := weights.run) is None or run.mismatch is None:
        return
    layer, rescaling, effect, _ = run.mismatch
    message = (
        f"The data is not scaled as the training data was{within(weights, 'for')}: at the first "
        f"BatchNorm, {_drift_text(layer, run)}. {rescaling.cause} Then {effect}."
    )
    remedy: Remedy = rescaling.fix, None
    if not layer.is_left_alone and run.outlook in ("likely gain", "gain"):
        remedy = recalibration(
            facts, weights, [layer], first=f"{rescaling.fix} Or, if this data is as meant,"
        )
    yield Violation([layer], message, *remedy)


@rule("warning", needs="data")
def stale_statistics(weights: WeightFacts, facts: Facts) -> Results:
    """With `--data`: running statistics that do not fit what their layer receives, and change predictions.

    The model then trains well and is bad in eval. The usual causes are pruning, averaged weights (EMA, SWA, a
    soup), a new domain, and dropout just before a layer. The finding names the layers where the fault begins,
    or, where small drifts add up, the largest of them.

    Drift that changes no prediction is only noted. So is drift that the model relies on, where the labels or
    `--metric` show no gain from new statistics. Frozen layers are let off.
    """
    if (run := weights.run) is None:
        return
    if run.mismatch and "input-mismatch" in facts.options.ignored_rules:
        text = f"{run.mismatch.layer.name} does not fit the data's scaling. input-mismatch would say how."
        yield Note("scaling-ignored", text)
    drifted = [each for each, found in run.drifts.items() if found.is_excessive and not each.is_left_alone]
    if run.stale:
        yield _stale(facts, weights, run)
    elif drifted and not (run.mismatch or run.dependence):
        drift = f"The statistics of {listing(names(drifted))} do not fit the data"
        if run.outlook == "no change":
            yield Note("harmless-drift", f"{drift}, but that hardly changes the model's answers.")
        else:
            yield Note("drift-relied-on", f"{drift}, but new ones are not shown to help.")
    if assumed := " ".join(map(str, run.unknowns)):
        fit = "do not fit" if run.stale or drifted else "fit"
        yield Note(
            "assumed", f"The statistics{within(weights, 'of')} {fit} with {assumed}, which was assumed."
        )


@rule("warning", needs="data")
def batch_dependent(weights: WeightFacts, _: Facts) -> Results:
    """With `--data`: a model that needs each batch's own statistics.

    It is good in train mode and bad in eval, and no running statistics can serve it, so recalibrating is no
    cure. Either it was trained on batches of one, as pix2pix is, or it uses one layer on unlike inputs, such
    as at two depths. Once a model of the first kind has been recalibrated, it shows only if the outputs are
    class scores or the data has labels.
    """
    if weights.run and (found := weights.run.dependence):
        yield Violation(found.where, found.message, found.remedy)


def _stale(facts: Facts, weights: WeightFacts, run: DataRun) -> Violation:
    worst = sorted(run.stale, key=lambda layer: (run.drifts[layer].score, sum(run.drifts[layer].drift)))[::-1]
    share = f"{len(worst):,} of {count(len(run.drifts), 'layer')}"
    fault = f"In {share}{within(weights, 'of')} the statistics do not"
    if not run.mismatch and not run.drifts[worst[0]].is_excessive:
        fault = f"Small drifts{within(weights)} add up, and the statistics do not quite"
    sentences = [f"{fault} fit the data: {first_few(worst, lambda layer: _drift_text(layer, run))}."]
    if dropped := [layer for layer in run.stale if layer in run.behind_dropout]:
        sentences.append(f"The dropout before {listing(names(dropped))} adds a variance that eval lacks.")
    elif weights.is_copy:
        sentences.append("An average of weights needs statistics of its own.")
    elif next(iter(run.drifts)) is worst[0]:
        sentences.append("That is the first layer, so check how the inputs are scaled.")
    first = ""
    if run.mismatch:  # The wrong scaling must not get into the new statistics.
        sentences.append("That is so even when the data is scaled to fit.")
        first, wanted = "Scale the data as it should be. Then", run.mismatch.rescaling.normalization
        source = replace(facts.source, normalize=wanted, data=facts.source.data if wanted else None)
        facts, weights = replace(facts, source=source), replace(weights, run=run.mismatch.rerun)
    sentences.append(f"With new statistics, {(weights.run or run).effect}.")
    return Violation(run.stale, " ".join(sentences), *recalibration(facts, weights, run.stale, first=first))


def _drift_text(layer: LayerFacts, run: DataRun) -> str:
    found = run.drifts[layer]
    name = f"layer {layer.name}" if layer.name[:1].isdigit() else layer.name or "the layer"
    if found.is_partial:
        return f"{name} is far off in a tenth of its channels or more"
    parts = []
    if found.drift.mean >= _NOTABLE_DRIFT:
        parts.append(f"means off by {found.drift.mean:.2g} standard deviations")
    if found.drift.variance >= _NOTABLE_DRIFT or not parts:
        factor = found.variance_factor
        parts.append(f"variances off by a factor of {factor:,.{0 if factor >= 10 else 1}f}")
    return f"{name} has {' and '.join(parts)}"
