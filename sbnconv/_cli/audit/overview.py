"""What the terminal and the page both say about an audit."""

from collections import Counter
from typing import NamedTuple

from sbnconv._audit import SEVERITIES, Subject
from sbnconv._report import Finding, Report
from sbnconv._text import count, listing

_KINDS = {"model": "whole model", "state_dict": "state_dict", "graph": "graph", "tensors": "tensors"}


class Size(NamedTuple):
    device: str
    dtype: str
    tensors: int
    nbytes: int


def format_text(subject: Subject) -> str:
    if subject.scan.damaged:
        return f"{subject.format}, damaged"
    return f"{subject.format}, {'checksums match' if subject.scan.checksums else 'no checksums'}"


def contents_text(subject: Subject) -> str:
    """`state_dict under 'model', optimizer`."""
    parts = [(weights.name, _KINDS[weights.kind]) for weights in subject.weights]
    parts += [(optimizer.name, "optimizer") for optimizer in subject.optimizers]
    texts = [
        kind if not name or name == kind == "optimizer" else f"{kind} under {name!r}" for name, kind in parts
    ]
    if subject.others:
        texts.append(count(len(subject.others), "other tensor"))
    if subject.arrays:
        texts.append(count(len(subject.arrays), "numpy array"))
    return listing(texts, 6) or "no weights"


def sizes(subject: Subject) -> list[Size]:
    """By device and dtype, largest first. Tied weights count once."""
    tensors: Counter[tuple[str, str]] = Counter()
    nbytes: Counter[tuple[str, str]] = Counter()
    views = set()
    for tensor in (entry.tensor for entry in subject.tensors):
        kind = (tensor.device if subject.records_devices else "", tensor.dtype)
        tensors[kind] += 1
        nbytes[kind] += 0 if tensor.view and tensor.view in views else tensor.nbytes
        views.add(tensor.view)
    return [Size(*kind, tensors[kind], total) for kind, total in nbytes.most_common()]


def layers_text(subject: Subject) -> str:
    layers = list(subject.layers)
    if not layers:
        return "no BatchNorm"
    return f"{len(layers):,} BatchNorm, {count(sum(layer.channels or 0 for layer in layers), 'channel')}"


def layer_kinds(subject: Subject) -> list[tuple[str, int]]:
    """Empty if no class is recorded at all."""
    kinds = Counter(layer.class_name for layer in subject.layers).most_common()
    named = [(name or "of a class that is not recorded", layers) for name, layers in kinds]
    return named if any(name for name, _ in kinds) else []


def verdict(report: Report, subject: Subject) -> tuple[str, str]:
    """`2 errors, 1 warning`, and its tone: error, warning or ok."""
    found = Counter(finding.severity for finding in report.findings)
    if levels := [level for level in SEVERITIES[:2] if found[level]]:
        return ", ".join(count(found[level], level) for level in levels), levels[0]
    if not subject.tensors:
        return "No weights were checked", "warning"
    if subject.arrays:
        return "No errors or warnings, but its numpy arrays were not checked", "warning"
    return "No errors or warnings", "ok"


def places(finding: Finding) -> list[str]:
    return [path or "(top level)" for path in finding.where]


def remedy_parts(finding: Finding) -> tuple[str, list[str]]:
    """The advice, and the lines to paste."""
    advice, *lines = finding.remedy.split("\n")
    return advice, lines
