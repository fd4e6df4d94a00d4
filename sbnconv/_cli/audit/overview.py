"""What the terminal and the page both say about an audit."""

from collections import Counter

from sbnconv._audit import SEVERITIES, Facts
from sbnconv._checkpoint import Tensor
from sbnconv._report import Finding, Report
from sbnconv._text import byte_size, count, listing

_KINDS = {"model": "whole model", "state_dict": "state_dict", "graph": "graph", "tensors": "tensors"}
_MAX_LISTED = 6


def rows(facts: Facts) -> list[tuple[str, str]]:
    """Describe what was audited, in a few labelled lines."""
    checksums = (
        "damaged" if facts.scan.damaged else "checksums match" if facts.scan.has_checksums else "no checksums"
    )
    runs = {weights.name: weights.run for weights in facts.weights if weights.run}
    effects = (
        f"{f'{name}: ' if len(runs) > 1 else ''}{count(run.samples, 'sample')}. "
        f"With new statistics, {run.effect}."
        for name, run in runs.items()
    )
    described = [
        ("Format", f"{facts.format and facts.format.name}, {checksums}"),
        ("Holds", _contents(facts)),
        *(("Model", text) for text in _models(facts)),
        ("Tensors", _sizes(facts)),
        ("Layers", _layers(facts)),
        *(("Data", text) for text in effects),
    ]
    return [(label, text) for label, text in described if text]


def _contents(facts: Facts) -> str:
    """List what the file holds: `state_dict under 'model', optimizer`."""
    parts = [(weights.name, _KINDS[weights.kind]) for weights in facts.weights]
    parts += [(optimizer.name, "optimizer") for optimizer in facts.optimizers]
    texts = [
        kind if not name or name == kind == "optimizer" else f"{kind} under {name!r}" for name, kind in parts
    ]
    if facts.others:
        texts.append(count(len(facts.others), "other tensor"))
    if facts.arrays:
        texts.append(count(len(facts.arrays), "numpy array"))
    return listing(texts, _MAX_LISTED) or "no weights"


def _models(facts: Facts) -> list[str]:
    """Say what the keys and shapes suggest each set to be. Sets that are alike share a line."""
    holders: dict[str, list[str]] = {}
    for weights in facts.weights:
        if weights.recognition:
            holders.setdefault(weights.recognition.summary, []).append(weights.name)
    return [
        summary if len(names) == len(facts.weights) else f"{listing(names)}: {summary}"
        for summary, names in holders.items()
    ]


def _sizes(facts: Facts) -> str:
    """Count tensors by dtype and device: `22 float32 on cpu (60.2 KiB)`. Tied weights' bytes count once."""
    groups: dict[str, list[Tensor]] = {}
    for tensor in (entry.tensor for entry in facts.tensors):
        where = f" on {tensor.device[:40]}" if facts.records_devices else ""
        groups.setdefault(tensor.dtype + where, []).append(tensor)
    sizes = {kind: sum({each.view or each: each.nbytes for each in groups[kind]}.values()) for kind in groups}
    texts = (
        f"{len(groups[kind]):,} {kind} ({byte_size(size)})" for kind, size in Counter(sizes).most_common()
    )
    return listing(texts, _MAX_LISTED)


def _layers(facts: Facts) -> str:
    """Count the layers, as in `4 BatchNorm, 116 channels`, and their classes if any is recorded."""
    if layers := list(facts.layers):
        total = f"{len(layers):,} BatchNorm, {count(sum(layer.channels or 0 for layer in layers), 'channel')}"
        classes = Counter(layer.layer.class_name for layer in layers)
        texts = (f"{number:,} {name or 'of no recorded class'}" for name, number in classes.most_common())
        return f"{total}: {listing(texts, _MAX_LISTED)}" if any(classes) else total
    # Only a model or a graph shows that there is none.
    kinds = {weights.kind for weights in facts.weights}
    is_partial = facts.contents and (facts.contents.fragment or facts.contents.checkpoint.hidden_layers)
    if is_partial or facts.arrays or not kinds or "tensors" in kinds:
        return "not known"
    return "none that the keys show" if "state_dict" in kinds else "no BatchNorm"


def verdict(report: Report) -> tuple[str, str]:
    """Sum a report up, as in `2 errors, 1 warning`, and give the tone of that: error, warning or ok."""
    found = Counter(finding.severity for finding in report.findings)
    codes = {note.code for note in report.notes}
    if report.error:
        return "Could not be audited", "error"
    if levels := [level for level in SEVERITIES[:2] if found[level]]:
        return ", ".join(count(found[level], level) for level in levels), levels[0]
    if "no-tensors" in codes or ("unchecked-arrays" in codes and not report.devices):
        return "No weights were checked", "warning"
    if "unchecked-arrays" in codes:
        return "No errors or warnings, but its numpy arrays were not checked", "warning"
    return "No errors or warnings", "ok"


def places(finding: Finding) -> list[str]:
    return [path or "(top level)" for path in finding.where]
