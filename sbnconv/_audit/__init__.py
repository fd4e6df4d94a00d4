"""A linter for checkpoints: facts are gathered once, and each rule looks at them."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from sbnconv._audit.facts import Entry, Facts, LayerFacts, WeightFacts
from sbnconv._audit.gather import gather_facts
from sbnconv._audit.job import AuditResult, run_rules
from sbnconv._audit.options import AuditOptions
from sbnconv._audit.rules import choose_rules, rule_named, rules_by_severity
from sbnconv._audit.rules.registry import RULES, SEVERITIES
from sbnconv._audit.rules.remedies import Remedy
from sbnconv._audit.scan import Spread
from sbnconv._errors import SbnconvError, naming
from sbnconv._layers import is_module
from sbnconv._report import Report

if TYPE_CHECKING:
    import torch

__all__ = [
    "RULES",
    "SEVERITIES",
    "AuditOptions",
    "AuditResult",
    "Entry",
    "Facts",
    "LayerFacts",
    "Remedy",
    "Spread",
    "WeightFacts",
    "audit",
    "choose_rules",
    "gather_facts",
    "rule_named",
    "rules_by_severity",
    "run_rules",
]


def audit(model_or_path: "torch.nn.Module | str | os.PathLike[str]") -> Report:
    """Check a live model, a checkpoint or an ONNX file against every rule. Nothing is changed or run.

    `report.ok` is False if any finding is an error. Raises SbnconvError if the input cannot be read.
    """
    options = AuditOptions()
    if isinstance(model_or_path, str | os.PathLike):
        path = Path(model_or_path)
        with naming(path):
            return run_rules(gather_facts(path, options), options).report
    if not is_module(model_or_path):
        raise SbnconvError(
            f"audit takes a torch.nn.Module or a path, not a {type(model_or_path).__name__}. "
            "Pass the model itself, or save the weights and pass the file."
        )
    return run_rules(gather_facts(model_or_path, options), options).report
