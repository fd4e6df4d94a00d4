"""The numbers in the tensors, and their precision."""

import re
from collections import Counter

from sbnconv._audit.facts import Entry, Facts, LayerFacts, WeightFacts
from sbnconv._audit.rules.registry import Results, Violation, file_rule, first_few, names, rule, subject
from sbnconv._audit.rules.remedies import Remedy, recalibration
from sbnconv._audit.scan import Nonfinite
from sbnconv._checkpoint import STATISTICS, VECTORS
from sbnconv._layers import COUNTER
from sbnconv._report import Note
from sbnconv._text import count, listing

_HALVES = ("float16", "bfloat16")
_PRECISIONS = (*_HALVES, "float32", "float64")
# The names of masks, observers' ranges and bounds, and of metrics. They are seldom needed, so not compiled.
_UNBOUNDED = (
    r"mask|observer|activation_post_process|fake_quant"
    r"|(?<![a-z])(a?min|a?max|best|bins?|bounds?|boundaries|edges|limits?|low(er)?|high|upper|inf)(?![a-z])"
)
_METRIC = (
    r"loss|metric|score|best|acc|err|precision|recall|iou|psnr|ssim|dice"
    r"|(?<![a-z])(m?ap|auc|f1|fid|[cw]er|r?mse|mae|ppl|val(id)?|test)(?![a-z])"
)
# What torch calls a weight or bias in recurrent and attention layers, and under pruning or a weight norm.
_OTHER_WEIGHTS = re.compile(
    r"(weight|bias)_([gkuv]|orig|[ih][hr](_l\d+(_reverse)?)?)|(in|[qkv])_proj_(weight|bias)"
)
_PARAMETRIZED = re.compile(r"(?:(.*)\.)?parametrizations\.(?:weight|bias)\.original\d*")


@file_rule("error", fatal=True)
def checksum_mismatch(facts: Facts) -> Results:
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
    storages = facts.contents.checkpoint.inventory.storages if facts.contents else {}
    where = names(owners) + [path for each, path in storages.items() if each.data in unowned]
    yield Violation(
        where,
        f"The bytes of {count(len(where), 'tensor')} do not match their checksum. torch loads them without "
        "a word, with wrong values.",
        "Download or copy the file again. Saving it again would only hide the damage.",
    )


@file_rule("error")
def nonfinite_values(facts: Facts) -> Results:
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
            layers = [statistics[entry.tensor] for entry in faults]
            overflowed = any(e.tensor.dtype == "float16" and found[e.tensor].infinities for e in faults)
            remedy = _in_float32(weights, layers) if overflowed else recalibration(facts, weights, layers)
            message = f"{_details(facts, faults)}. Training can hide it, but eval gives wrong outputs."
            yield Violation(faults, message, *remedy)
        elif faults:
            message = f"{_details(facts, faults)}. It spreads to every output that depends on it."
            yield Violation(faults, message, "Go back to a checkpoint from before training diverged.")
    for optimizer in facts.optimizers:
        if faults := [entry for entry in optimizer.entries if entry.tensor in found and entry.tensor.shape]:
            message = f"{_details(facts, faults)}. Resuming from it ruins or freezes those parameters."
            yield Violation(faults, message, "Resume with a new optimizer, or from an earlier checkpoint.")
    if excused:
        text = "NaN or Inf was taken as intended, as in a mask or a metric"
        yield Note("nonfinite-excused", f"{text}, in: {', '.join(names(excused))}")


def _in_float32(weights: WeightFacts, layers: list[LayerFacts]) -> Remedy:
    """Advise recalibrating in Python, since the command keeps a file's types."""
    where = ", in the model that it was exported from" if weights.kind == "graph" else ""
    include = ", include=['*']" if any(layer.is_left_alone for layer in layers) else ""
    advice = f"float16 ends at 65,504. Estimate the statistics again in float32{where}, and keep them so:"
    return advice, f"sbnconv.recalibrate(model.float(), loader{include})"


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
    return entry.is_parameter is None and not is_mask and not re.search(_UNBOUNDED, key, re.IGNORECASE)


def _is_learnt_scalar(key: str, weights: WeightFacts) -> bool:
    """Tell a learnt scalar from a metric kept beside the layers, or a literal in a graph."""
    if weights.kind == "graph":
        # An exporter names a literal after its scope: `/layer1.0/Constant_output_0`.
        return "." in key and not key.startswith("/")
    # At the top of a state_dict only the name tells CLIP's `logit_scale` from a loss.
    return "." in key or (weights.kind == "state_dict" and not re.search(_METRIC, key, re.IGNORECASE))


def _details(facts: Facts, faults: list[Entry]) -> str:
    def detail(entry: Entry) -> str:
        found = facts.scan.nonfinite[entry.tensor]
        counts = {"NaN": found.nans, "Inf": found.infinities}
        kinds = " and ".join(f"{number:,} {kind}" for kind, number in counts.items() if number)
        channels = "" if found.channels is None else f" ({found.channels})"
        return f"{entry.name or 'The tensor'} has {kinds}{channels}"

    return first_few(faults, detail)


@rule("warning")
def mixed_dtypes(weights: WeightFacts, _: Facts) -> Results:
    """A stray precision that fails in forward.

    The usual cause is a layer added after `.half()`, or weights made from a float64 array. A float32 norm in
    a half model is normal, as are other buffers, 8-bit weights and LoRA adapters. A model that casts in its
    own forward can ignore this rule.
    """
    precisions = {entry.tensor.dtype for entry in weights.entries}.intersection(_PRECISIONS)
    if len(precisions) < 2 or weights.kind not in ("model", "state_dict"):
        return
    for group in weights.groups:
        usual, strays = _stray_precisions(group.entries)
        if strays:
            found = listing(dict.fromkeys(entry.tensor.dtype for entry in strays))
            message = (
                f"{subject(strays, weights, 'is', 'tensor')} {found} among {usual} weights, so forward fails."
            )
            if weights.kind == "state_dict":
                message += " load_state_dict hides this by casting, unless it has assign=True."
            advice = "Cast the model after its last layer is added or replaced:"
            yield Violation(strays, message, advice, f"model.to(torch.{usual})")


def _stray_precisions(entries: list[Entry]) -> tuple[str, list[Entry]]:
    """Find the precision of most weights, and the tensors that cannot run beside those."""
    layers: dict[str, list[Entry]] = {}
    counted = set()
    for entry in entries:
        if entry.leaf == COUNTER:
            counted.add(entry.owner)
        elif "lora_" not in entry.name and (owner := _layer_of(entry)) is not None:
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


def _layer_of(entry: Entry) -> str | None:
    """Name the layer of a weight, bias or statistic, also under another name such as `weight_ih_l0`."""
    if entry.leaf.startswith("original") and (found := _PARAMETRIZED.fullmatch(entry.name)):
        return found[1] or ""
    return entry.owner if entry.leaf in VECTORS or _OTHER_WEIGHTS.fullmatch(entry.leaf) else None


def _is_matrix(entry: Entry) -> bool:
    return len(entry.tensor.shape) > 1 and entry.leaf not in ("bias", *STATISTICS)
