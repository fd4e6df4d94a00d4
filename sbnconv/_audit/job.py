"""Applies the rules to the facts."""

import logging
from collections import Counter
from dataclasses import dataclass

from sbnconv import _progress
from sbnconv._audit.facts import Facts
from sbnconv._audit.options import AuditOptions
from sbnconv._audit.rules.registry import RULES, SEVERITIES, Violation
from sbnconv._audit.rules.remedies import Remedy
from sbnconv._report import FileReport, Finding, LayerReport, Note, Report

_logger = logging.getLogger(__name__)

# The rules whose errors keep a model from loading or running.
_FATAL = (
    "checksum-mismatch",
    "meta-tensor",
    "missing-statistics",
    "mixed-devices",
    "model-mismatch",
    "shape-mismatch",
)


@dataclass(frozen=True)
class AuditResult:
    """The report, with what the terminal and the page show beyond it."""

    report: Report
    facts: Facts
    # The report's findings, each with its remedy as a record.
    findings: list[tuple[Finding, Remedy]]


def run_rules(facts: Facts, options: AuditOptions) -> AuditResult:
    """Apply the rules that `options` chooses. The findings come worst first.

    Raises:
        SbnconvError: The model could not be run on the data, and no finding says why.
    """
    report = _describe(facts)
    findings = []
    with _progress.task("Applying the rules"):
        for rule in RULES.values():
            if not options.applies(rule.name):
                _logger.debug("Left out the rule %s", rule.name)
                continue
            for result in rule.check(facts, options):
                if isinstance(result, Violation):
                    severity = result.severity or rule.severity
                    finding = Finding(rule.name, severity, result.where, result.message, result.remedy.text)
                    findings.append((finding, result.remedy))
                else:
                    report.notes.append(result)
    report.notes = list(dict.fromkeys(report.notes))
    findings.sort(key=lambda pair: SEVERITIES.index(pair[0].severity))
    report.findings = [finding for finding, _ in findings]
    if facts.run_failure is not None:
        causes = [each.rule for each in report.findings if each.severity == "error" and each.rule in _FATAL]
        if not causes:
            raise facts.run_failure
        reason = str(facts.run_failure).removeprefix(f"{facts.path}: ")
        if facts.source.data is not None:
            text = f"The model was not run on the data. Repair {causes[0]} first: {reason}"
            report.notes.append(Note("not-run", text))
    failing = ("error", "warning") if options.strict else ("error",)
    report.ok = not any(finding.severity in failing for finding in report.findings)
    return AuditResult(report, facts, findings)


def _describe(facts: Facts) -> Report:
    path = None if facts.path is None else str(facts.path)
    report = Report(
        command="audit",
        input=FileReport(path, facts.format.name if facts.format else None),
        layers=[LayerReport(layer.name, layer.class_name, layer.channels) for layer in facts.layers],
        notes=list(facts.notes),
    )
    built = facts.model and not facts.model.mismatch and facts.model.architecture
    report.architecture = built or facts.architecture
    if runs := [weights.run for weights in facts.weights if weights.run]:
        report.effect = max(runs, key=lambda run: bool(run.stale or run.mismatch)).effect.effect
    if not facts.is_graph:
        report.devices = dict(Counter(entry.tensor.device for entry in facts.tensors))
    return report
