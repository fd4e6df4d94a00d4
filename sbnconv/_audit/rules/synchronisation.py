"""Whether layers share their statistics between ranks."""

import numpy as np

from sbnconv._audit.facts import STATISTICS, Entry, Facts, LayerFacts
from sbnconv._audit.options import AuditOptions
from sbnconv._audit.rules.registry import Results, Violation, names, rule, some_layers, verb, within
from sbnconv._audit.rules.remedies import Remedy, convert_command
from sbnconv._audit.scan import vector
from sbnconv._checkpoint import Tensor, read_array
from sbnconv._errors import SbnconvError
from sbnconv._layers import INPLACE_ABN, prefix_remover, wrapper_of
from sbnconv._report import Note
from sbnconv._text import count, join_path

# Synchronised ranks do the same arithmetic on the same numbers. This allows only for unlike hardware.
_AGREEMENT = 1e-5


@rule("warning")
def mixed_sync(facts: Facts, _: AuditOptions) -> Results:
    """A model in which only some layers are synchronised.

    The others normalise by each rank's own share of the batch. The usual cause is a head added after
    converting. Frozen layers do not count, and a state_dict cannot show this.
    """
    for weights in facts.weights:
        active = [
            each for each in weights.layers if not (each.is_left_alone or (each.family and each.family.keep))
        ]
        shared = [each for each in active if each.layer.synchronised]
        local = [each for each in active if each.layer.synchronised is False]
        unknown = [each for each in active if each.layer.synchronised is None and each.class_name]
        if shared and unknown:
            yield Note(
                "sync-unknown",
                f"Whether {count(len(unknown), 'layer')}{within(weights)} {verb(unknown, 'is', 'are')} "
                "synchronised like the rest is not known, since the class has a forward that sbnconv has not "
                f"seen ({unknown[0].class_name}): {', '.join(names(unknown))}",
            )
        if local and shared:
            yield Violation(
                names(local),
                f"{some_layers(local, weights, 'is', 'are')} not synchronised, beside "
                f"{len(shared):,} that {verb(shared, 'is', 'are')}. "
                "Each rank normalises there by its own share of the batch.",
                Remedy("Convert the model once it is complete:", _conversion(facts)),
            )


@rule("warning")
def foreign_syncbn(facts: Facts, _: AuditOptions) -> Results:
    """Layers whose class needs a third-party package.

    A pickled model loads only where its classes can be imported. `sbnconv convert` replaces them without the
    package, except for inplace_abn's, which compute something else.
    """
    users: dict[str, list[str]] = {}
    for weights in (weights for weights in facts.weights if weights.kind == "model"):
        parts = [(layer.name, layer.family) for layer in weights.layers]
        for name, known in (*parts, *((path, wrapper_of(cls)) for path, cls in weights.wrappers.items())):
            if known and known.package:
                users.setdefault(known.package, []).append(name)
    for package, where in users.items():
        yield Violation(
            where,
            f"The model has {count(len(where), 'module')} from {package}. Pickled, it loads only where that "
            "is installed under the same path.",
            Remedy("Replace them with the bundled layers:", _conversion(facts)),
        )
    if layers := [layer for layer in facts.layers if layer.family is INPLACE_ABN]:
        yield Violation(
            names(layers),
            f"The model has {count(len(layers), 'layer')} from inplace_abn, and runs only where that is "
            "installed.",
            Remedy(
                "Keep that package. These layers compute something else than BatchNorm, so convert "
                "keeps them."
            ),
        )


@rule("warning")
def rank_drift(facts: Facts, _: AuditOptions) -> Results:
    """With `--compare`: running statistics or weights that differ between ranks' files.

    Synchronised layers end every step with the same statistics on all ranks. If the weights agree and the
    statistics do not, synchronisation was off, or covered only a group of ranks. If the weights differ too,
    the files are from different steps or gradients were not shared, and the finding says so instead. DDP
    copies rank 0's statistics to the others, so weights are compared even where those agree.

    Each file is compared with the first, and wrapper prefixes are set aside.
    """
    reference = facts.reference
    if reference is None:
        return
    ours, theirs = _by_bare_name(facts), _by_bare_name(reference)
    pairs = [(layer, theirs[name]) for name, layer in ours.items() if name in theirs]
    if not pairs:
        raise SbnconvError(
            f"it has no BatchNorm statistics in common with {reference.path}. Give --compare the files that "
            "the ranks of one run saved."
        )
    if unmatched := sorted(ours.keys() ^ theirs.keys()):
        text = f"Not compared, since only it or {reference.path} has their statistics"
        yield Note("not-compared", f"{text}: {', '.join(unmatched)}")
    gaps = {
        layer.entries[role]: gap
        for layer, other in pairs
        for role in STATISTICS
        if (gap := _difference(layer, other, role)) > _AGREEMENT
    }
    if apart := _weights_that_differ(facts, reference):
        statistics = "as do the statistics" if gaps else "though the statistics agree"
        yield Violation(
            [*names(gaps), *apart],
            f"{count(len(apart), 'weight')} {verb(apart, 'differs', 'differ')} from {reference.path}, "
            f"{statistics}. The files are from different steps or runs, or gradients were not shared.",
            Remedy(
                "Compare what the ranks saved at one step. If these are, check that the model is trained "
                "through its DistributedDataParallel wrapper."
            ),
        )
    elif gaps:
        drifted = [layer for layer, _ in pairs if any(layer.entries[role] in gaps for role in STATISTICS)]
        yield Violation(
            names(gaps),
            f"The statistics of {len(drifted):,} of {count(len(pairs), 'layer')} differ from those in "
            f"{reference.path}, by up to {100 * max(gaps.values()):.2g}% of their range. Synchronisation was "
            "off for them, or covered only some ranks.",
            Remedy(
                "Convert the model before wrapping it in DistributedDataParallel:",
                "model = sbnconv.convert(model)",
            ),
        )
    else:
        agreed = f"The weights, and the statistics of {count(len(pairs), 'layer')},"
        yield Note("ranks-agree", f"{agreed} match those in {reference.path}.")


def _conversion(facts: Facts) -> str:
    return convert_command(facts, ".sync") or "model = sbnconv.convert(model)"


def _by_bare_name(facts: Facts) -> dict[str, LayerFacts]:
    """The layers whose statistics can be read."""
    layers = {}
    for weights in facts.weights:
        unwrapped = prefix_remover([weights.key(entry.name) for entry in weights.entries])
        for layer in weights.layers:
            if layer.spreads.keys() >= set(STATISTICS):
                layers[join_path(weights.name, unwrapped(weights.key(layer.name)))] = layer
    return layers


def _weights_that_differ(first: Facts, second: Facts) -> list[str]:
    """Name the weights of `first` that have other values in `second`, in BatchNorm or elsewhere."""
    ours, theirs = _learnt_tensors(first), _learnt_tensors(second)
    shared = ((entry, theirs[name]) for name, entry in ours.items() if name in theirs)
    return [entry.name for entry, other in shared if _values_differ(entry.tensor, other.tensor)]


def _learnt_tensors(facts: Facts) -> dict[str, Entry]:
    """By their names without wrappers. Other buffers, such as queues, may well differ between ranks."""
    tensors = {}
    for weights in facts.weights:
        unwrapped = prefix_remover([weights.key(entry.name) for entry in weights.entries])
        for entry in weights.entries:
            is_learnt = entry.is_parameter or (
                entry.is_parameter is None and ("weight" in entry.leaf or "bias" in entry.leaf)
            )
            if is_learnt and entry.tensor not in facts.scan.unchecked:
                tensors[join_path(weights.name, unwrapped(weights.key(entry.name)))] = entry
    return tensors


def _values_differ(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return True
    ours, theirs = read_array(first), read_array(second)
    if ours is None or theirs is None or np.array_equal(ours, theirs):
        return False
    with np.errstate(all="ignore"):
        ours, theirs = ours.astype(np.float32), theirs.astype(np.float32)
        return bool(np.abs(ours - theirs).max() > _AGREEMENT * np.abs(ours).max())


def _difference(first: LayerFacts, second: LayerFacts, role: str) -> float:
    """The largest difference, as a share of the largest magnitude. Unlike shapes differ wholly."""
    if role not in first.spreads or role not in second.spreads:
        return 0.0
    ours, theirs = vector(first.entries[role].tensor), vector(second.entries[role].tensor)
    if ours is None or theirs is None or ours.shape != theirs.shape:
        return 1.0
    finite = np.isfinite(ours)
    if (finite != np.isfinite(theirs)).any():
        return 1.0
    size = max(np.abs(ours[finite]).max(), np.abs(theirs[finite]).max()) or 1.0
    return min(1.0, float(np.abs(ours[finite] / size - theirs[finite] / size).max()))
