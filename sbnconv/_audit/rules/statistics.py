"""The running statistics of BatchNorm layers."""

import math

import numpy as np
from numpy.typing import NDArray

from sbnconv._audit.facts import USUAL_EPS, Facts, LayerFacts, WeightFacts
from sbnconv._audit.rules.registry import (
    Results,
    Violation,
    agreeing,
    first_few,
    rule,
    subject,
    within,
)
from sbnconv._audit.rules.remedies import command, recalibration
from sbnconv._audit.scan import channel_list, vector
from sbnconv._checkpoint import STATISTICS, VECTORS
from sbnconv._layers import COUNTER
from sbnconv._source import Source
from sbnconv._text import count, join_path, listing

# The least number that float16 rounds to infinity. Its largest is 65,504.
_HALF_OVERFLOW = 65520.0
_MIN_MOMENTUM, _USUAL_MOMENTUM, _MAX_MOMENTUM = 1e-5, 0.1, 0.5
# Those that are tried on a state_dict.
_SLOW_MOMENTA = (0.03, 0.01, 0.005, 0.003, 0.001, 0.0003)
_MAX_INITIAL_SHARE = 0.2


@rule("error")
def negative_variance(weights: WeightFacts, facts: Facts) -> Results:
    """A running variance below zero.

    Eval takes the square root of `variance + eps`, so the channel becomes NaN, or is scaled far too much.
    Training hides it. It comes from computing the variance as E[x²] - E[x]², or from extrapolating,
    subtracting or perturbing checkpoints as if statistics were weights.
    """
    if layers := [layer for layer in weights.layers if _lowest_variance(layer) < 0]:
        where = [layer.entries["running_var"] for layer in layers]
        message = f"{first_few(layers, _below_zero)}. Below -eps, eval gives NaN."
        yield Violation(where, message, *recalibration(facts, weights, layers))


@rule("error", fatal=True)
def shape_mismatch(weights: WeightFacts, facts: Facts) -> Results:
    """A layer whose weight, bias, mean and variance differ in length, or do not fit its input.

    Forward fails, and so does loading the weights into any BatchNorm. It is usually left by channel pruning
    that cut the parameters and forgot the buffers. In a whole model, a layer in an `nn.Sequential` is also
    checked against the convolution just before it. In an ONNX graph, each is checked against the shape and
    type of the input that reaches it, which also finds MXNet's `spatial=0`.
    """
    lengths = {layer: _lengths(layer) for layer in weights.layers}
    if layers := [layer for layer, found in lengths.items() if len(set(found.values())) > 1]:
        detail = ", ".join(f"{role} {size:,}" for role, size in lengths[layers[0]].items())
        yield Violation(
            [layer.entries[role] for layer in layers for role in _odd_ones(lengths[layer])],
            f"{subject(layers, weights, 'has')} tensors of different lengths, and cannot run or be loaded. "
            f"{layers[0].name or 'The layer'} has {detail}.",
            "Keep the same channels in weight, bias, running_mean and running_var.",
        )
    if layers := [layer for layer in weights.layers if layer.misfit]:
        details = first_few(layers, lambda layer: f"{layer.name}: {layer.misfit}")
        advice = "Keep the same channels in the convolution and in its BatchNorm."
        if facts.is_graph:
            advice = "Export the model again, or undo the edit that changed the node or its input."
        yield Violation(
            layers, f"{count(len(layers), 'layer')}{within(weights)} cannot run. {details}.", advice
        )
    if layers := [layer for layer in weights.layers if layer.wrongly_per_position]:
        yield Violation(
            layers,
            f"{subject(layers, weights, 'has')} spatial=0, which asks for parameters for each position, but "
            "only one number for each channel. MXNet wrote such graphs, and onnxruntime cannot run them.",
            "Export takes them as ordinary BatchNorm:",
            command(Source(facts.path), "export", "--onnx", tag=".mended"),
        )


@rule("error", fatal=True)
def missing_statistics(weights: WeightFacts, _: Facts) -> Results:
    """A layer that has lost its running mean or variance.

    A strict load fails. With `strict=False` the layer keeps its initial statistics, and eval is wrong
    without any error. A whole model fails in forward.

    A file of parameters alone, without any buffer, shows no trace of its BatchNorm layers. `--model` finds
    that.
    """
    complete = {frozenset(layer.entries) for layer in weights.layers if layer.has_statistics}
    if missing := {layer: roles for layer in weights.layers if (roles := _lost(layer, complete))}:
        what = " or ".join(role for role in STATISTICS if any(role in lost for lost in missing.values()))
        outcome = "A strict load fails." if weights.kind == "state_dict" else "Forward fails."
        yield Violation(
            [join_path(layer.name, role) for layer, lost in missing.items() for role in lost],
            f"{subject(missing, weights, 'has')} no {what}. {outcome}",
            "Save the whole state_dict() again. Or load the rest into a new model with strict=False, "
            "then estimate the statistics from training data:",
            "sbnconv.recalibrate(model, loader)",
        )


@rule("warning")
def half_overflow(weights: WeightFacts, _: Facts) -> Results:
    """Statistics that are too large for float16.

    The file is right as it is. But `model.half()`, or a float16 export, turns anything above 65,504 into
    infinity, and that channel then ignores its input or becomes NaN.
    """
    peaks = {
        layer.entries[role]: peak
        for layer in weights.layers
        for role, spread in layer.spreads.items()
        if (peak := max(spread.high, -spread.low)) >= _HALF_OVERFLOW
    }
    if peaks:
        worst = max(peaks, key=lambda entry: peaks[entry])
        yield Violation(
            peaks,
            f"{worst.name} reaches {peaks[worst]:.3g}, past float16's 65,504. After .half() it is "
            "infinite, and the outputs are wrong.",
            "Keep these layers in float32, as torch.autocast does, or use bfloat16:",
            "model.to(torch.bfloat16)",
        )


@rule("warning")
def default_statistics(weights: WeightFacts, facts: Facts) -> Results:
    """Statistics that were never updated: mean 0 and variance 1 throughout.

    In eval such a layer does not normalise. That is a fault in an EMA or SWA copy that averages parameters
    but not buffers, or after a load with `strict=False`. But a model that was trained in eval mode relies on
    it. So recalibrating is advised only if labels, a metric or another copy in the file tell the two apart.

    Frozen layers are let off. With `--data` so are those that never run, and those that serve the model.
    """
    run = weights.run
    if run and run.outlook in ("no change", "no gain") and not run.unknowns:
        return
    untouched = (each for each in weights.layers if each.is_initial and not each.layer.is_frozen)
    if layers := [each for each in untouched if not (run and each in run.idle)]:
        share = f"{len(layers):,} of {count(len(weights.layers), 'layer')}{within(weights)}"
        cause = " An average must cover the buffers too." if weights.is_copy else ""
        message = f"{share} still {agreeing('has', layers)} mean 0 and variance 1.{cause}"
        yield Violation(layers, message, *recalibration(facts, weights, layers))


@rule("warning")
def odd_momentum(weights: WeightFacts, facts: Facts) -> Results:
    """A momentum that barely moves the statistics, or that forgets them at every step.

    torch's momentum is the weight of the newest batch, and is usually 0.1 or less. TensorFlow, Keras and
    Paddle mean the weight of the old value, so their 0.99 is torch's 0.01. Copied as it is, it leaves the
    statistics of the last batch alone, and eval is noisy. With 0 they are never updated, and a small one in
    a short training leaves much of their initial values.

    A state_dict records no momentum, but shows the last fault: its variances pile up on what is left of the
    initial 1. Frozen layers are let off, and so are classes with a forward of their own.
    """
    tracking = filter(_tracks_as_torch_does, weights.layers)
    momenta = {layer: layer.momentum for layer in tracking if layer.momentum is not None}
    if stuck := [layer for layer, momentum in momenta.items() if momentum < _MIN_MOMENTUM]:
        yield Violation(
            stuck,
            f"{subject(stuck, weights, 'has')} momentum {momenta[stuck[0]]:g}, so the running statistics "
            "never follow training, and eval will not match it.",
            *recalibration(facts, weights, stuck, first="Unless that was meant, use momentum=0.1, and"),
        )
    if found := _slow_momentum(weights):
        slow, momentum, updates = found
        yield Violation(
            slow,
            f"{subject(slow, weights, 'has')} had {count(updates, 'update')} at momentum {momentum:g}, "
            f"which leaves {(1 - momentum) ** updates:.2g} of the initial mean 0 and variance 1 in the "
            "running statistics. Eval will not match training.",
            *recalibration(facts, weights, slow),
        )
    if hasty := [layer for layer, momentum in momenta.items() if momentum > _MAX_MOMENTUM]:
        momentum = momenta[hasty[0]]
        meant = f"{1 - momentum:g}" if momentum < 1 else "0.1"
        yield Violation(
            hasty,
            f"{subject(hasty, weights, 'has')} momentum {momentum:g}. In torch that is the weight of the "
            "newest batch, not of the old value as in TensorFlow and Paddle, so the running statistics are "
            "little more than the last batch's.",
            *recalibration(facts, weights, hasty, first=f"Build the layers with momentum={meant}. Then"),
        )


def _tracks_as_torch_does(layer: LayerFacts) -> bool:
    is_known = layer.layer.family is not None and not layer.layer.has_own_forward
    return is_known and layer.has_statistics and not layer.is_left_alone


def _slow_momentum(weights: WeightFacts) -> tuple[list[LayerFacts], float, int] | None:
    """Find layers whose statistics are still much their initial ones, with their momentum and updates.

    After n updates at momentum m, (1 - m)^n of the initial variance is left, so no channel's is below that.
    """
    groups: dict[tuple[float | None, int], list[LayerFacts]] = {}
    for layer in weights.layers:
        counter = vector(layer.entries[COUNTER].tensor) if COUNTER in layer.entries else None
        has_moved = "running_var" in layer.spreads and not (layer.is_initial or layer.is_left_alone)
        if has_moved and counter is not None and counter.size == 1 and 1 <= counter[0] < math.inf:
            groups.setdefault((layer.momentum, int(counter[0])), []).append(layer)
    for (recorded, updates), layers in groups.items():
        variances = [layer.spreads["running_var"] for layer in layers]
        lowest, median = min(each.low for each in variances), min(each.median for each in variances)
        for momentum in _SLOW_MOMENTA if layers[0].layer.class_name is None else [recorded or 0]:
            if not _MIN_MOMENTUM <= momentum < _USUAL_MOMENTUM:
                continue
            left = (1 - momentum) ** updates
            if recorded:
                is_slow = left > _MAX_INITIAL_SHARE * min(median, 1)
            else:  # Only variances that lie just above what is left show that this was the momentum.
                is_slow = lowest < 1.03 * left and median < 1.25 * left
            if is_slow and lowest > 0.99 * left:
                return layers, momentum, updates
    return None


@rule("info")
def tiny_variance(weights: WeightFacts, _: Facts) -> Results:
    """Channels whose variance is below eps.

    There eps decides the scale, so another eps, or `max(var, eps)` in place of `var + eps`, changes the
    result. Dead and pruned channels look like this, and most trained models have some. Where the file does
    not record eps, 1e-5 is assumed.
    """
    low = (layer for layer in weights.layers if _lowest_variance(layer) < _eps(layer))
    if tiny := {layer: number for layer in low if (number := _count_tiny(layer))}:
        total = sum(layer.channels or 0 for layer in weights.layers)
        eps = listing(sorted({f"{_eps(layer):.3g}" for layer in tiny}))
        assumed = ", assumed" if any(layer.eps is None for layer in tiny) else ""
        yield Violation(
            [layer.entries["running_var"] for layer in tiny],
            f"In {sum(tiny.values()):,} of {count(total, 'channel')} the variance is below eps "
            f"({eps}{assumed}), so eps decides their scale.",
            "Keep the eps and the --eps-mode (plus or clamp) that it trained with.",
        )


@rule("info")
def untracked_statistics(weights: WeightFacts, _: Facts) -> Results:
    """Layers without running statistics, as with `track_running_stats=False`.

    They use the batch's own statistics in eval too, so a sample's output depends on the rest of its batch,
    and export cannot fold them. A state_dict shows no trace of such layers.
    """
    if layers := [layer for layer in weights.layers if layer.untracked]:
        yield Violation(
            layers,
            f"{subject(layers, weights, 'has')} no running statistics. In eval the output depends on the "
            "rest of the batch, and export cannot fold it.",
            "If that is not meant, build the layers with track_running_stats=True and train again.",
        )


@rule("info")
def missing_counter(weights: WeightFacts, _: Facts) -> Results:
    """Layers without `num_batches_tracked`.

    This is normal for frozen layers and for files from before torch 0.4.1. Only `momentum=None` uses the
    counter. A strict load accepts its absence, unless the state_dict's `_metadata` says that it is there.
    """
    layers = [
        each
        for each in weights.layers
        if each.has_statistics and COUNTER not in {*each.entries, *each.waived}
        if not (each.layer.is_frozen or each.doubtful)
    ]
    if not layers or weights.kind == "graph":
        return
    lack = f"{subject(layers, weights, 'has')} no {COUNTER}."
    if weights.kind == "model":
        advice = "Load its state_dict into a newly built model."
        yield Violation(layers, f"{lack} Eval works, but training fails.", advice)
    elif any(layer.counter_promised for layer in layers):
        advice, code = "A plain dict has no _metadata, and loads:", "model.load_state_dict(dict(state_dict))"
        yield Violation(layers, f"{lack} Its _metadata promises one, so a strict load fails.", advice, code)
    else:
        advice = "Nothing to do, unless you resume training with momentum=None."
        yield Violation(layers, f"{lack} It loads anyway.", advice)


def _lowest_variance(layer: LayerFacts) -> float:
    spread = layer.spreads.get("running_var")
    return spread.low if spread else math.inf


def _variances(layer: LayerFacts) -> NDArray[np.float64]:
    """Read the variances of a layer whose spread is known, which means that they can be read."""
    values = vector(layer.entries["running_var"].tensor)
    assert values is not None
    return values


def _below_zero(layer: LayerFacts) -> str:
    channels = channel_list(_variances(layer) < 0)
    return f"{layer.entries['running_var'].name} is down to {_lowest_variance(layer):.3g} ({channels})"


def _eps(layer: LayerFacts) -> float:
    return USUAL_EPS if layer.eps is None else layer.eps


def _count_tiny(layer: LayerFacts) -> int:
    values = _variances(layer)
    return int(np.count_nonzero((values >= 0) & (values < _eps(layer))))


def _lengths(layer: LayerFacts) -> dict[str, int]:
    lengths = {}
    for role in VECTORS:
        entry = layer.entries.get(role)
        if entry is None or entry.tensor.form == "uninitialised":
            continue
        # A matrix beside the statistics belongs to some other kind of layer, such as a conditional one.
        is_per_channel = not layer.doubtful and (
            len(entry.tensor.shape) == 1 or layer.layer.family is not None
        )
        if role in STATISTICS or is_per_channel:
            lengths[role] = math.prod(entry.tensor.shape)
    return lengths


def _odd_ones(lengths: dict[str, int]) -> list[str]:
    """List the roles that disagree with most, or all if there is no majority."""
    sizes = list(lengths.values())
    return [role for role, size in lengths.items() if 2 * sizes.count(size) <= len(sizes)]


def _lost(layer: LayerFacts, complete: set[frozenset[str]]) -> list[str]:
    """List the statistics that a layer lacks. `complete` has the roles of the whole layers beside it."""
    absent = [role for role in STATISTICS if role not in {*layer.entries, *layer.waived}]
    # A lone `running_mean` is some other running mean, unless layers here have nothing but statistics.
    like_the_rest = bool(complete) if COUNTER in layer.entries else frozenset(STATISTICS) in complete
    is_batchnorm = layer.layer.family or (not layer.doubtful and (len(layer.entries) > 1 or like_the_rest))
    return absent if is_batchnorm else []
