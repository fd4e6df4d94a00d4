"""The numbers in the tensors, and their precision."""

from collections import Counter

from sbnconv._audit import conventions
from sbnconv._audit.facts import COUNTER, STATISTICS, VECTORS, Entry, Facts, LayerFacts, WeightFacts
from sbnconv._audit.options import AuditOptions
from sbnconv._audit.rules.registry import Results, Violation, first_few, names, rule, verb, within
from sbnconv._audit.rules.remedies import Remedy, recalibration
from sbnconv._audit.scan import Nonfinite
from sbnconv._report import Note
from sbnconv._text import count, listing

_HALVES = ("float16", "bfloat16")
_PRECISIONS = (*_HALVES, "float32", "float64")


@rule("error")
def checksum_mismatch(facts: Facts, _: AuditOptions) -> Results:
    """Tensor bytes that were damaged after the file was written.

    `torch.load` ignores a zip's checksums, so a flipped bit loads in silence. The legacy format, safetensors
    and ONNX have none.
    """
    damaged = facts.scan.damaged
    if not damaged:
        return
    judged = (entry for weights in facts.weights for entry in weights.all_entries)
    owners = [e for e in (*facts.tensors, *judged) if e.tensor.view and e.tensor.view.storage.data in damaged]
    unowned = damaged - {entry.tensor.view.storage.data for entry in owners if entry.tensor.view}
    where = names(owners) + [path for each, path in facts.storages.items() if each.data in unowned]
    yield Violation(
        where,
        f"The bytes of {count(len(where), 'tensor')} do not match their checksum. torch loads them without "
        "a word, with wrong values.",
        Remedy("Download or copy the file again. Saving it again would only hide the damage."),
    )


@rule("error")
def nonfinite_values(facts: Facts, _: AuditOptions) -> Results:
    """NaN or Inf in parameters, statistics or optimizer state.

    One bad batch is enough, even if a gradient scaler skipped that step. A bad running mean or variance shows
    only in eval. An infinity in a mask, an observer's range or a bound is no fault, and is named in a note.
    """
    found = facts.scan.nonfinite
    excused = [entry for entry in facts.others if entry.tensor in found]
    for weights in facts.weights:
        statistics = {
            entry.tensor: layer
            for layer in weights.layers
            for role, entry in layer.entries.items()
            if role in STATISTICS
        }
        faults: list[Entry] = []
        for entry in (entry for entry in weights.all_entries if entry.tensor in found):
            is_fault = entry.tensor in statistics or _is_fault(entry, weights, found[entry.tensor])
            (faults if is_fault else excused).append(entry)
        if faults and all(entry.tensor in statistics for entry in faults):
            if any(e.tensor.dtype == "float16" and found[e.tensor].infinities for e in faults):
                remedy = _in_float32(weights, [statistics[entry.tensor] for entry in faults])
            else:
                remedy = recalibration(facts, weights, [statistics[e.tensor] for e in faults])
            yield _nonfinite(facts, faults, "Training can hide it, but eval gives wrong outputs.", remedy)
        elif faults:
            advice = "Go back to a checkpoint from before training diverged."
            yield _nonfinite(facts, faults, "It spreads to every output that depends on it.", Remedy(advice))
    for optimizer in facts.optimizers:
        if faults := [entry for entry in optimizer.entries if entry.tensor in found and entry.tensor.shape]:
            advice = "Resume with a new optimizer, or from an earlier checkpoint."
            yield _nonfinite(
                facts, faults, "Resuming from it ruins or freezes those parameters.", Remedy(advice)
            )
    if excused:
        where = ", ".join(names(excused))
        yield Note(
            "nonfinite-excused", f"NaN or Inf was taken as intended, as in a mask or a metric, in: {where}"
        )


def _in_float32(weights: WeightFacts, layers: list[LayerFacts]) -> Remedy:
    """The command keeps a file's types, so this takes Python."""
    where = ", in the model that it was exported from" if weights.kind == "graph" else ""
    include = ", include=['*']" if any(layer.is_left_alone for layer in layers) else ""
    return Remedy(
        f"float16 ends at 65,504. Estimate the statistics again in float32{where}, and keep them so:",
        f"sbnconv.recalibrate(model.float(), loader{include})",
    )


def _is_fault(entry: Entry, weights: WeightFacts, found: Nonfinite) -> bool:
    if entry.is_parameter:
        return True
    key = weights.key(entry.name)
    # GPT-style models call their causal mask `bias`.
    is_mask = found.otherwise_constant and not found.nans
    if entry.leaf in VECTORS and entry.is_parameter is None:
        return not (is_mask and entry.leaf == "bias" and len(entry.tensor.shape) > 1)
    if found.nans:
        return bool(entry.tensor.shape) or _is_learnt_scalar(key, weights)
    return entry.is_parameter is None and not is_mask and not conventions.may_be_infinite(key)


def _is_learnt_scalar(key: str, weights: WeightFacts) -> bool:
    """As against a metric kept beside the layers, or a literal in a graph."""
    if weights.kind == "graph":
        # An exporter names a literal after its scope: `/layer1.0/Constant_output_0`.
        return "." in key and not key.startswith("/")
    # At the top of a state_dict only the name tells CLIP's `logit_scale` from a loss.
    return "." in key or (weights.kind == "state_dict" and not conventions.names_metric(key))


def _nonfinite(facts: Facts, faults: list[Entry], consequence: str, remedy: Remedy) -> Violation:
    def detail(entry: Entry) -> str:
        found = facts.scan.nonfinite[entry.tensor]
        counts = {"NaN": found.nans, "Inf": found.infinities}
        kinds = " and ".join(f"{number:,} {kind}" for kind, number in counts.items() if number)
        channels = "" if found.channels is None else f" ({found.channels})"
        return f"{entry.name or 'The tensor'} has {kinds}{channels}"

    return Violation(names(faults), f"{first_few(faults, detail)}. {consequence}", remedy)


@rule("warning")
def mixed_dtypes(facts: Facts, _: AuditOptions) -> Results:
    """A stray precision that fails in forward.

    The usual cause is a layer added after `.half()`, or weights made from a float64 array. A float32 norm in
    a half model is normal, as are other buffers, 8-bit weights and LoRA adapters. A model that casts in its
    own forward can ignore this rule.
    """
    for weights in facts.weights:
        precisions = {entry.tensor.dtype for entry in weights.entries}.intersection(_PRECISIONS)
        if len(precisions) < 2 or weights.kind not in ("model", "state_dict"):
            continue
        for group in weights.groups:
            usual, strays = _stray_precisions(group.entries)
            if not strays:
                continue
            found = listing(dict.fromkeys(entry.tensor.dtype for entry in strays))
            cast = " load_state_dict hides this by casting, unless it has assign=True."
            yield Violation(
                names(strays),
                f"{count(len(strays), 'tensor')}{within(weights)} {verb(strays, 'is', 'are')} {found} among "
                f"{usual} weights, so forward fails.{cast if weights.kind == 'state_dict' else ''}",
                Remedy(
                    "Cast the model after its last layer is added or replaced:", f"model.to(torch.{usual})"
                ),
            )


def _stray_precisions(entries: list[Entry]) -> tuple[str, list[Entry]]:
    layers: dict[str, list[Entry]] = {}
    counted = set()
    for entry in entries:
        if (leaf := entry.leaf) == COUNTER:
            counted.add(entry.owner)
        elif "lora_" not in entry.name:
            owner = entry.owner if leaf in VECTORS else conventions.owner_of_other_weight(entry.name)
            if owner is not None:
                layers.setdefault(owner, []).append(entry)
    judged = [
        layer
        for owner, layer in layers.items()
        if all(entry.tensor.dtype in _PRECISIONS for entry in layer)
        # Statistics alone belong to a normaliser of inputs, which often keeps them in float64.
        if owner in counted or any(entry.leaf not in STATISTICS for entry in layer)
    ]
    tensors = [entry for layer in judged for entry in layer]
    voters = [entry for entry in tensors if _is_matrix(entry)] or tensors
    if not voters:
        return "", []
    usual = Counter(entry.tensor.dtype for entry in voters).most_common(1)[0][0]
    strays = []
    for layer in judged:
        float32_norm = all(entry.tensor.dtype == "float32" and not _is_matrix(entry) for entry in layer)
        if not (float32_norm and usual in _HALVES):
            strays += [entry for entry in layer if entry.tensor.dtype != usual]
    return usual, strays


def _is_matrix(entry: Entry) -> bool:
    return len(entry.tensor.shape) > 1 and entry.leaf not in ("bias", *STATISTICS)
