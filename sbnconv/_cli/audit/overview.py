"""What the terminal and the page both say about an audit."""

from collections import Counter
from typing import NamedTuple

from sbnconv._audit import SEVERITIES, AuditResult, Facts
from sbnconv._checkpoint import Tensor
from sbnconv._report import Finding, Report
from sbnconv._text import byte_size, count, listing

_KINDS = {"model": "whole model", "state_dict": "state_dict", "graph": "graph", "tensors": "tensors"}
_MAX_LISTED = 6


class Summary(NamedTuple):
    """One input's row in the closing table."""

    path: str
    status: int
    # None if it could not be audited.
    layers: int | None
    verdict: str
    tone: str
    # Those behind its errors and warnings.
    rules: list[str]


def summary(report: Report, result: AuditResult | None, status: int) -> Summary:
    path = report.input.path or ""
    if result is None:
        return Summary(path, status, None, "Could not be audited", "error", [])
    text, tone = verdict(report, result.facts)
    rules = dict.fromkeys(finding.rule for finding in report.findings if finding.severity != "info")
    return Summary(path, status, len(report.layers), text, tone, list(rules))


def rows(facts: Facts) -> list[tuple[str, str]]:
    """Describe what was audited, in a few labelled lines."""
    checksums = (
        "damaged" if facts.scan.damaged else "checksums match" if facts.scan.checksums else "no checksums"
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
    """`state_dict under 'model', optimizer`."""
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
    """`22 float32 on cpu (60.2 KiB)` for each dtype and device, largest first. Tied weights count once."""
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
    """`4 BatchNorm, 116 channels`, and the classes if any is recorded."""
    if layers := list(facts.layers):
        total = f"{len(layers):,} BatchNorm, {count(sum(layer.channels or 0 for layer in layers), 'channel')}"
        classes = Counter(layer.class_name for layer in layers)
        texts = (f"{number:,} {name or 'of no recorded class'}" for name, number in classes.most_common())
        return f"{total}: {listing(texts, _MAX_LISTED)}" if any(classes) else total
    # Only a model or a graph shows that there is none.
    kinds = {weights.kind for weights in facts.weights}
    is_fragment = facts.contents is not None and facts.contents.fragment is not None
    if facts.hidden_layers or facts.arrays or is_fragment or not kinds or "tensors" in kinds:
        return "not known"
    return "none that the keys show" if "state_dict" in kinds else "no BatchNorm"


def verdict(report: Report, facts: Facts) -> tuple[str, str]:
    """`2 errors, 1 warning`, and its tone: error, warning or ok."""
    found = Counter(finding.severity for finding in report.findings)
    if levels := [level for level in SEVERITIES[:2] if found[level]]:
        return ", ".join(count(found[level], level) for level in levels), levels[0]
    if not facts.tensors:
        return "No weights were checked", "warning"
    if facts.arrays:
        return "No errors or warnings, but its numpy arrays were not checked", "warning"
    return "No errors or warnings", "ok"


def places(finding: Finding) -> list[str]:
    return [path or "(top level)" for path in finding.where]
