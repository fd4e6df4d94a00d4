"""What the terminal and the page both say about an audit."""

from collections import Counter
from typing import NamedTuple

from sbnconv._audit import SEVERITIES, AuditResult, DataRun, Facts, LayerFacts
from sbnconv._checkpoint import Tensor
from sbnconv._report import Finding, Report
from sbnconv._text import byte_size, count, listing

_KINDS = {"model": "whole model", "state_dict": "state_dict", "graph": "graph", "tensors": "tensors"}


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


def data_texts(facts: Facts) -> list[str]:
    """Say what recalibrating would do to each set of weights that was run."""
    runs = {weights.name: weights.run for weights in facts.weights if weights.run}
    return [
        f"{f'{name}: ' if len(runs) > 1 else ''}{count(run.samples, 'sample')}. "
        f"With new statistics, {run.effect}."
        for name, run in runs.items()
    ]


def size_texts(facts: Facts) -> list[str]:
    """`22 float32 on cpu (60.2 KiB)` for each dtype and device, largest first. Tied weights count once."""
    groups: dict[str, list[Tensor]] = {}
    for tensor in (entry.tensor for entry in facts.tensors):
        where = f" on {tensor.device[:40]}" if facts.records_devices else ""
        groups.setdefault(tensor.dtype + where, []).append(tensor)
    sizes = Counter(
        {
            kind: sum({each.view or each: each.nbytes for each in group}.values())
            for kind, group in groups.items()
        }
    )
    return [f"{len(groups[kind]):,} {kind} ({byte_size(size)})" for kind, size in sizes.most_common()]


def layers_text(facts: Facts) -> str:
    layers = list(facts.layers)
    if not layers:
        return _without_layers(facts)
    return f"{len(layers):,} BatchNorm, {count(sum(layer.channels or 0 for layer in layers), 'channel')}"


def _without_layers(facts: Facts) -> str:
    """Only a model or a graph shows that there is none."""
    kinds = {weights.kind for weights in facts.weights}
    is_fragment = facts.contents is not None and facts.contents.fragment is not None
    if facts.hidden_layers or facts.arrays or is_fragment or not kinds or "tensors" in kinds:
        return "not known"
    return "none that the keys show" if "state_dict" in kinds else "no BatchNorm"


def class_texts(facts: Facts) -> list[str]:
    """`3 torch.nn.BatchNorm2d` for each class. Empty if no class is recorded at all."""
    kinds = Counter(layer.class_name for layer in facts.layers)
    texts = [
        f"{number:,} {name or 'of a class that is not recorded'}" for name, number in kinds.most_common()
    ]
    return texts if any(kinds) else []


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
