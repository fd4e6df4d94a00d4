"""What the terminal and the page both say about an audit."""

from collections import Counter
from typing import NamedTuple

from sbnconv._audit import SEVERITIES, AuditResult, DataRun, Facts, LayerFacts
from sbnconv._checkpoint import Tensor
from sbnconv._report import Finding, Report
from sbnconv._text import count, listing

_KINDS = {"model": "whole model", "state_dict": "state_dict", "graph": "graph", "tensors": "tensors"}


class TensorTotal(NamedTuple):
    """The tensors of one device and dtype."""

    device: str
    dtype: str
    tensors: int
    nbytes: int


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


def format_text(facts: Facts) -> str:
    name = facts.format.name if facts.format else "a live model"
    if facts.scan.damaged:
        return f"{name}, damaged"
    return f"{name}, {'checksums match' if facts.scan.checksums else 'no checksums'}"


def contents_text(facts: Facts) -> str:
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
    return listing(texts, 6) or "no weights"


def model_texts(facts: Facts) -> list[str]:
    """What the keys and shapes show each set to be. Sets that are alike share a line."""
    holders: dict[str, list[str]] = {}
    for weights in facts.weights:
        if weights.recognition:
            holders.setdefault(weights.recognition.summary, []).append(weights.name)
    return [
        summary if len(names) == len(facts.weights) else f"{listing(names)}: {summary}"
        for summary, names in holders.items()
    ]


def data_text(facts: Facts) -> str | None:
    """`64 samples, compared with 53 layers`. None if the model was not run."""
    runs = [weights.run for weights in facts.weights if weights.run]
    if not runs:
        return None
    layers = sum(len(run.drifts) for run in runs)
    return f"{count(runs[0].samples, 'sample')}, compared with {count(layers, 'layer')}"


def sizes(facts: Facts) -> list[TensorTotal]:
    """By device and dtype, largest first. Tied weights count once."""
    kinds: dict[tuple[str, str], list[Tensor]] = {}
    records_devices = facts.records_devices
    for entry in facts.tensors:
        tensor = entry.tensor
        kinds.setdefault((tensor.device if records_devices else "", tensor.dtype), []).append(tensor)
    totals = []
    for kind, tensors in kinds.items():
        distinct = {tensor.view or tensor: tensor for tensor in tensors}
        totals.append(TensorTotal(*kind, len(tensors), sum(tensor.nbytes for tensor in distinct.values())))
    return sorted(totals, key=lambda total: -total.nbytes)


def layers_text(facts: Facts) -> str:
    layers = list(facts.layers)
    if not layers:
        return _without_layers(facts)
    return f"{len(layers):,} BatchNorm, {count(sum(layer.channels or 0 for layer in layers), 'channel')}"


def _without_layers(facts: Facts) -> str:
    """Only a model or a graph shows that there is none."""
    kinds = {weights.kind for weights in facts.weights}
    if facts.hidden_layers or facts.arrays or not kinds or "tensors" in kinds:
        return "not known"
    return "none that the keys show" if "state_dict" in kinds else "no BatchNorm"


def layer_kinds(facts: Facts) -> list[tuple[str, int]]:
    """Empty if no class is recorded at all."""
    kinds = Counter(layer.class_name for layer in facts.layers).most_common()
    named = [(name or "of a class that is not recorded", layers) for name, layers in kinds]
    return named if any(name for name, _ in kinds) else []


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


def drift_verdict(run: DataRun, layer: LayerFacts) -> str:
    """A word for a layer that does not fit the data, and nothing for one that does."""
    if layer in run.stale:
        return "stale"
    if layer in run.at_fault:
        return "input scale"
    return "frozen" if layer.is_left_alone and run.drifts[layer].is_excessive else ""
