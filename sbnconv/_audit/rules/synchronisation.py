"""Whether layers share their statistics between ranks."""

import numpy as np

from sbnconv._audit.facts import Entry, Facts, WeightFacts
from sbnconv._audit.rules.registry import Results, Violation, agreeing, file_rule, rule, subject
from sbnconv._audit.rules.remedies import convert_command
from sbnconv._checkpoint import STATISTICS, read_array
from sbnconv._errors import SbnconvError
from sbnconv._layers import INPLACE_ABN, class_name, wrapper_of
from sbnconv._report import Note
from sbnconv._text import count, join_path

# Synchronised ranks do the same arithmetic on the same numbers. This allows only for unlike hardware.
_AGREEMENT = 1e-5


@rule("warning")
def mixed_sync(weights: WeightFacts, facts: Facts) -> Results:
    """A model in which only some layers are synchronised.

    The others normalise by each rank's own share of the batch. The usual cause is a head added after
    converting. Frozen layers do not count, and a state_dict cannot show this.
    """
    layers = [each.layer for each in weights.layers if not each.is_left_alone]
    layers = [layer for layer in layers if not (layer.family and layer.family.keep)]
    if not (shared := [layer for layer in layers if layer.synchronised]):
        return
    if unknown := [layer for layer in layers if layer.synchronised is None and layer.class_name]:
        yield Note(
            "sync-unknown",
            f"Whether {subject(unknown, weights, 'is')} synchronised like the rest is not known, since the "
            f"class has a forward that sbnconv has not seen ({unknown[0].class_name}): "
            + ", ".join(layer.name for layer in unknown),
        )
    if local := [layer.name for layer in layers if layer.synchronised is False]:
        message = (
            f"{subject(local, weights, 'is')} not synchronised, beside {len(shared):,} that "
            f"{agreeing('is', shared)}. Each rank normalises there by its own share of the batch."
        )
        yield Violation(local, message, "Convert the model once it is complete:", _conversion(facts))


@file_rule("warning")
def foreign_syncbn(facts: Facts) -> Results:
    """Layers whose class needs a third-party package.

    A pickled model loads only where its classes can be imported. `sbnconv convert` replaces them without the
    package, except for inplace_abn's, which compute something else.
    """
    users: dict[str, list[str]] = {}
    for weights in (weights for weights in facts.weights if weights.kind == "model"):
        parts = [(each.name, each.layer.family) for each in weights.layers]
        wrappers = [(each.name, wrapper_of(class_name(each.module))) for each in weights.modules]
        for name, known in (*parts, *wrappers):
            if known and known.package:
                users.setdefault(known.package, []).append(name)
    for package, where in users.items():
        message = (
            f"The model has {count(len(where), 'module')} from {package}. Pickled, it loads only where that "
            "is installed under the same path."
        )
        yield Violation(where, message, "Replace them with the bundled layers:", _conversion(facts))
    if layers := [each for each in facts.layers if each.layer.family is INPLACE_ABN]:
        yield Violation(
            layers,
            f"The model has {count(len(layers), 'layer')} from inplace_abn, and needs that package to run.",
            "Keep that package. These layers compute something else than BatchNorm, so convert keeps them.",
        )


@file_rule("warning", needs="compare")
def rank_drift(facts: Facts) -> Results:
    """With `--compare`: running statistics or weights that differ between ranks' files.

    Synchronised layers end every step with the same statistics on all ranks. If the weights agree and the
    statistics do not, synchronisation was off, or covered only a group of ranks. If the weights differ too,
    the files are from different steps or gradients were not shared, and the finding says so instead. DDP
    copies rank 0's statistics to the others, so weights are compared even where those agree.

    Each file is compared with the first, and wrapper prefixes are set aside.
    """
    if (reference := facts.reference) is None:
        return
    ours, theirs = _shared_by_ranks(facts), _shared_by_ranks(reference)
    gaps = {entry: _difference(entry, theirs[name]) for name, entry in ours.items() if name in theirs}
    statistics = gaps.keys() & _statistics(facts)
    if not statistics:
        raise SbnconvError(
            f"it has no BatchNorm statistics in common with {reference.path}. Give --compare the files that "
            "the ranks of one run saved."
        )
    if unmatched := sorted(ours.keys() ^ theirs.keys()):
        text = f"Not compared, since only it or {reference.path} has their values"
        yield Note("not-compared", f"{text}: {', '.join(unmatched)}")
    layers = count(len({entry.owner for entry in statistics}), "layer")
    apart = [entry for entry, gap in gaps.items() if gap > _AGREEMENT]
    drifted = [entry for entry in apart if entry in statistics]
    if learnt := [entry for entry in apart if entry not in statistics]:
        yield Violation(
            drifted + learnt,
            f"{count(len(learnt), 'weight')} {agreeing('differs', learnt)} from {reference.path}, "
            f"{'as do the statistics' if drifted else 'though the statistics agree'}. The files are from "
            "different steps or runs, or gradients were not shared.",
            "Compare what the ranks saved at one step. If these are, check that the model is trained "
            "through its DistributedDataParallel wrapper.",
        )
    elif drifted:
        yield Violation(
            drifted,
            f"The statistics of {len({entry.owner for entry in drifted}):,} of {layers} differ from those in "
            f"{reference.path}, by up to {100 * max(gaps.values()):.2g}% of their range. Synchronisation was "
            "off for them, or covered only some ranks.",
            "Convert the model before wrapping it in DistributedDataParallel:",
            "model = sbnconv.convert(model)",
        )
    else:
        yield Note(
            "ranks-agree", f"The weights, and the statistics of {layers}, match those in {reference.path}."
        )


def _conversion(facts: Facts) -> str:
    return convert_command(facts, ".sync") or "model = sbnconv.convert(model)"


def _statistics(facts: Facts) -> set[Entry]:
    """Find the running statistics, under any framework's names."""
    tensors = {e.tensor for layer in facts.layers for role, e in layer.entries.items() if role in STATISTICS}
    return {entry for weights in facts.weights for entry in weights.entries if entry.tensor in tensors}


def _shared_by_ranks(facts: Facts) -> dict[str, Entry]:
    """Name the weights and statistics without wrappers. Other buffers, such as queues, may well differ."""
    statistics, found = _statistics(facts), {}
    for weights in facts.weights:
        for entry, key in weights.bare_keys(weights.entries).items():
            is_named_so = entry.is_parameter is None and ("weight" in entry.leaf or "bias" in entry.leaf)
            is_readable = entry.is_placed and entry.tensor not in facts.scan.unchecked
            if is_readable and (entry in statistics or entry.is_parameter or is_named_so):
                found[join_path(weights.name, key)] = entry
    return found


@np.errstate(all="ignore")
def _difference(first: Entry, second: Entry) -> float:
    """Measure the largest difference, as a share of the largest magnitude. Unlike shapes differ wholly."""
    if first.tensor.shape != second.tensor.shape:
        return 1.0
    ours, theirs = read_array(first.tensor), read_array(second.tensor)
    if ours is None or theirs is None or np.array_equal(ours, theirs):
        return 0.0
    finite = np.isfinite(ours)
    if (finite != np.isfinite(theirs)).any():
        return 1.0
    ours, theirs = (each[finite].astype(np.promote_types(each.dtype, np.float32)) for each in (ours, theirs))
    size = max(np.abs(ours).max(initial=0), np.abs(theirs).max(initial=0)) or 1.0
    return min(1.0, float(np.abs(ours / size - theirs / size).max(initial=0)))
