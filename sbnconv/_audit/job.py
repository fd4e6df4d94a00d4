"""Gathers the facts, and applies the rules to them."""

from collections import Counter
from pathlib import Path
from typing import Any

from sbnconv._audit.facts import VECTORS, Subject
from sbnconv._audit.from_file import gather_file
from sbnconv._audit.request import Request
from sbnconv._audit.rules.registry import RULES, SEVERITIES, Hit
from sbnconv._checkpoint import is_onnx_file
from sbnconv._errors import SbnconvError
from sbnconv._report import FileReport, Finding, LayerReport, Report
from sbnconv._text import count, listing


def examine(source: Any, key: str | None = None) -> Subject:
    """The facts about a path or a live model, its values included."""
    subject = _gather(source, key)
    judged = (entry for weights in subject.weights for entry in weights.all_entries)
    in_layers = (entry for layer in subject.layers for entry in layer.entries.values())
    tensors = dict.fromkeys(entry.tensor for entry in (*subject.tensors, *judged, *in_layers))
    subject.scan.run(tensors, subject.storages)
    for layer in subject.layers:
        for role in VECTORS:
            if role in layer.entries and (spread := subject.scan.spread(layer.entries[role].tensor)):
                layer.spreads[role] = spread
    return subject


def judge(subject: Subject, request: Request) -> Report:
    report = Report(
        command="audit",
        input=FileReport(None if subject.path is None else str(subject.path), subject.format),
        layers=[LayerReport(layer.name, layer.class_name, layer.channels) for layer in subject.layers],
        notes=[*subject.notes, *_limits_of_knowledge(subject)],
    )
    if subject.format != "onnx":
        report.devices = dict(Counter(entry.tensor.device for entry in subject.tensors))
    for rule in RULES.values():
        if not request.applies(rule.name):
            continue
        for result in rule.check(subject, request):
            if isinstance(result, Hit):
                severity = result.severity or rule.severity
                report.findings.append(
                    Finding(rule.name, severity, result.where, result.message, result.remedy)
                )
            else:
                report.notes.append(result)
    report.findings.sort(key=lambda finding: SEVERITIES.index(finding.severity))
    failing = ("error", "warning") if request.strict else ("error",)
    report.ok = not any(finding.severity in failing for finding in report.findings)
    return report


def _gather(source: Any, key: str | None) -> Subject:
    if not isinstance(source, Path):
        from sbnconv._audit.from_live import gather_live

        return gather_live(source)
    if not is_onnx_file(source):
        return gather_file(source, key)
    if key is not None:
        raise SbnconvError("an ONNX file has one set of weights. Leave --key out.")
    from sbnconv._audit.from_onnx import gather_onnx

    return gather_onnx(source)


def _limits_of_knowledge(subject: Subject) -> list[str]:
    notes = []
    if arrays := subject.arrays:
        notes.append(
            f"Nothing in {count(len(arrays), 'numpy array')} was checked. If they are weights, save them as "
            f"torch tensors and audit that file: {', '.join(where or '(top level)' for where in arrays)}"
        )
    elif not subject.tensors:
        notes.append("It holds no tensors, so there were no weights to check.")
    if any(w.kind == "state_dict" and any(not each.class_name for each in w.layers) for w in subject.weights):
        notes.append("Layers are inferred from keys, which record no class, eps or mode.")
    unchecked: dict[str, dict[str, None]] = {}
    in_layers = (entry for layer in subject.layers for entry in layer.entries.values())
    for entry in (*subject.tensors, *in_layers):
        if reason := subject.scan.unchecked.get(entry.tensor):
            unchecked.setdefault(reason, {})[entry.name] = None
    for reason, names in unchecked.items():
        everything = listing(names, most=len(names))
        notes.append(f"The values of {count(len(names), 'tensor')} were not checked ({reason}): {everything}")
    return notes
