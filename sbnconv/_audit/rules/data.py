"""The running statistics beside real inputs."""

from dataclasses import replace

from sbnconv._audit.facts import DataRun, Facts, LayerFacts, WeightFacts
from sbnconv._audit.options import AuditOptions
from sbnconv._audit.rules.registry import Results, Violation, rule
from sbnconv._audit.rules.remedies import Remedy, recalibration
from sbnconv._audit.rules.wording import first_few, names, within
from sbnconv._caller import option
from sbnconv._text import count

# Less than this is not worth a mention beside the other figure.
_NOTABLE_DRIFT = 0.1


@rule("warning")
def input_mismatch(facts: Facts, options: AuditOptions) -> Results:
    """With `--data`: inputs that are scaled differently from the training data.

    The first BatchNorm's statistics record how the training data was scaled. If this data does not fit them,
    the usual scalings are tried (ImageNet's, 0..1, -1..1, 0..255, standardised), and then any scale and
    shift. The finding names the one that fits. If none does, `stale-statistics` reports the layer.

    The order of the colour channels does not show.
    """
    for weights in facts.weights:
        run = weights.run
        if run is None or run.mismatch is None:
            continue
        layer, rescaling = run.mismatch
        if rescaling.current and rescaling.wanted:
            verdict = "is normalised" if run.normalization else "looks normalised"
            cause = f"It {verdict} as {rescaling.current}, and {rescaling.wanted} would fit."
        elif rescaling.standardises:
            cause = "It would fit if each feature or channel were standardised to mean 0 and variance 1."
        else:
            cause = f"As {rescaling.formula} it would fit."
        message = (
            f"The data is not scaled as the training data was{within(weights, 'for')}. {cause} At the first "
            f"BatchNorm, {_drift_text(layer, run)}.{_gap_text(run)}"
        )
        if run.normalization:
            flag = option(f" (--normalize={rescaling.wanted})", "")
            fix = f"Normalise the images as {rescaling.wanted}{flag}, here and wherever the model is used."
        elif rescaling.wanted:
            fix = f"Normalise the inputs as {rescaling.wanted}: {rescaling.formula}."
        elif rescaling.standardises:
            fix = "Standardise the inputs."
        else:
            fix = f"Scale the inputs as {rescaling.formula}."
        remedy = recalibration(facts, options, weights, [layer], first=f"{fix} Or, if this data is as meant,")
        yield Violation([layer.name], message, Remedy(fix) if layer.is_left_alone else remedy)


@rule("warning")
def stale_statistics(facts: Facts, options: AuditOptions) -> Results:
    """With `--data`: running statistics that do not describe what their layer receives.

    The model then trains well and is bad in eval. The usual causes are pruning, averaging the weights of
    several checkpoints (EMA, SWA, a soup), and data from a new domain. Dropout just before a layer does it
    too, since it adds a variance in training that eval lacks. The model is run as in training, so a fault
    does not spread: the finding names the layers where it begins.

    A layer is named if its median channel, or its worst tenth of channels, is further off than sampling
    noise explains. More data therefore shows smaller faults. Frozen layers are let off.
    """
    for weights in facts.weights:
        run = weights.run
        if run is None:
            continue
        if run.mismatch and not options.applies("input-mismatch"):
            yield f"{run.mismatch[0].name} does not fit the data's scaling. input-mismatch would say how."
        if run.stale:
            yield _stale(facts, options, weights, run)


def _stale(facts: Facts, options: AuditOptions, weights: WeightFacts, run: DataRun) -> Violation:
    stale = run.stale
    worst = sorted(stale, key=lambda layer: -run.drifts[layer].score)
    details = first_few(worst, lambda layer: _drift_text(layer, run))
    cause = " An average of weights needs statistics of its own." if weights.is_copy else ""
    gap, first = _gap_text(run), ""
    if run.mismatch:  # The gap is then mostly the scaling's, which must not get into the new statistics.
        gap = " That is so even when the data is scaled to fit."
        first = "Scale the data as it should be. Then"
        rescaled = None  # Only pixels can be scaled by a flag.
        if run.normalization and options.data:
            rescaled = replace(options.data, normalize=str(run.mismatch[1].wanted))
        options = replace(options, data=rescaled)
    return Violation(
        names(stale),
        f"In {len(stale):,} of {count(len(run.drifts), 'layer')}{within(weights, 'of')} the statistics do "
        f"not fit the data: {details}.{gap}{cause}",
        recalibration(facts, options, weights, stale, first=first),
    )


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


def _gap_text(run: DataRun) -> str:
    if run.gap is None or not run.gap.largest:  # Frozen layers compute the same in both modes.
        return ""
    return (
        f" The outputs in train mode and in eval differ by up to {run.gap.largest:.3g}, and typically by "
        f"{run.gap.relative:,.0%} of their spread."
    )
