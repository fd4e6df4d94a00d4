"""A linter for checkpoints: facts are gathered once, and each rule looks at them."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from sbnconv import _progress
from sbnconv._audit.facts import AuditOptions, Facts
from sbnconv._audit.gather import check_source, gather_facts
from sbnconv._audit.rules import RULES, SEVERITIES, ignored_rules
from sbnconv._errors import SbnconvError, naming
from sbnconv._layers import is_module
from sbnconv._model.recognition import Recognition
from sbnconv._report import FileReport, LayerReport, Note, Report
from sbnconv._source import Source

if TYPE_CHECKING:
    import torch

_logger = logging.getLogger(__name__)


def audit(
    model_or_path: "torch.nn.Module | str | os.PathLike[str]",
    *,
    data: object = None,
    key: str | None = None,
    select: str | Iterable[str] | None = None,
    ignore: str | Iterable[str] | None = None,
    strict: bool = False,
    inputs: str | Sequence[object] | None = None,
    normalize: str | None = None,
    metric: Callable[[Any], Any] | str | None = None,
    model: str | None = None,
    model_args: Mapping[str, object] | None = None,
    trust: bool = False,
) -> Report:
    """Check a live model, a checkpoint or an ONNX file. It is not changed, nor run without `data`.

    Args:
        model_or_path: A model, or the path of a file or folder.
        data: Real inputs to compare the running statistics with: a tensor, batches such as a DataLoader's,
            or the path of a folder of images or of a file of tensors. Labels show the effect.
        key: Which weights to judge, in a file with several.
        select: The names of the only rules to apply.
        ignore: The names of rules to leave out.
        strict: Whether warnings make `report.ok` False too, as errors always do.
        inputs, normalize: The size and the scaling of images, as `--input` and `--normalize` take them.
        metric: Takes the model in eval mode, and returns a number for which higher is better.
        model, model_args: How to build the model for a file of weights, as `--model` takes it.
        trust: Whether a file's own code may be run.

    Raises:
        SbnconvError: The input cannot be read, or the model cannot be run on the data.
    """
    is_path = isinstance(model_or_path, str | os.PathLike)
    if not (is_path or is_module(model_or_path)):
        raise SbnconvError(
            f"audit takes a torch.nn.Module or a path, not a {type(model_or_path).__name__}. "
            "Pass the model itself, or save the weights and pass the file."
        )
    if key is not None and not is_path:
        raise SbnconvError("key picks weights in a file. Pass the part of the model that you mean instead.")
    source = Source.of(
        model_or_path,
        model=model,
        model_args=model_args,
        key=key,
        trust=trust,
        inputs=inputs,
        data=data,
        normalize=normalize,
        metric=metric,
    )
    options = AuditOptions(ignored_rules=ignored_rules(select, ignore, source), strict=strict)
    with naming(source.path) if source.path else nullcontext():
        return run_rules(gather_facts(source, options))


def run_rules(facts: Facts) -> Report:
    """Apply the chosen rules to the facts. The findings come worst first.

    Raises:
        SbnconvError: The model could not be loaded or run, and no finding says why.
    """
    report = _describe(facts)
    with _progress.task("Applying the rules"):
        for rule in RULES.values():
            if rule.name in facts.options.ignored_rules:
                _logger.debug("Left out the rule %s", rule.name)
                continue
            for result in rule.check(facts):
                if isinstance(result, Note):
                    report.notes.append(result)
                else:
                    report.findings.append(result.as_finding(rule))
    report.notes = list(dict.fromkeys(report.notes))
    report.findings.sort(key=lambda finding: SEVERITIES.index(finding.severity))
    errors = [finding.rule for finding in report.findings if finding.severity == "error"]
    if failure := facts.run_failure:
        if not (causes := [name for name in errors if RULES[name].is_fatal]):
            raise failure
        skipped = "checked against the weights" if facts.source.data is None else "run on the data"
        text = f"The model was not {skipped}. Repair {causes[0]} first: {facts.reason(failure)}"
        report.notes.append(Note("not-run", text))
    has_warnings = any(finding.severity == "warning" for finding in report.findings)
    report.ok = not (errors or (facts.options.strict and has_warnings))
    return report


def _describe(facts: Facts) -> Report:
    """Start a report with what was audited."""
    report = Report(
        command="audit",
        input=FileReport(
            str(facts.path) if facts.path else None, facts.format.name if facts.format else None
        ),
        devices={} if facts.is_graph else dict(Counter(entry.device for entry in facts.tensors)),
        layers=[LayerReport(each.name, each.layer.class_name, each.channels) for each in facts.layers],
        notes=list(facts.notes),
    )
    built = facts.model and not facts.model.mismatch and facts.model.architecture
    known = (each.recognition for each in facts.weights if isinstance(each.recognition, Recognition))
    report.architecture = built or next((each.architecture for each in known), None)
    if runs := [weights.run for weights in facts.weights if weights.run]:
        report.effect = max(runs, key=lambda run: bool(run.at_fault)).effect.effect
    return report
