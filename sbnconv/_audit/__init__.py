"""A linter for checkpoints: facts are gathered once, and each rule looks at them."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from sbnconv._audit.facts import DataRun, Entry, Facts, LayerFacts, WeightFacts
from sbnconv._audit.folders import checkpoints_in
from sbnconv._audit.gather import gather_facts
from sbnconv._audit.job import AuditResult, run_rules
from sbnconv._audit.options import AuditOptions, data_options
from sbnconv._audit.rules import choose_rules, rule_named, rules_by_severity
from sbnconv._audit.rules.registry import RULES, SEVERITIES
from sbnconv._audit.rules.remedies import Remedy
from sbnconv._audit.scan import Spread
from sbnconv._caller import user_path
from sbnconv._errors import SbnconvError, naming
from sbnconv._layers import is_module
from sbnconv._load_options import LoadOptions
from sbnconv._report import Report

if TYPE_CHECKING:
    import torch

__all__ = [
    "RULES",
    "SEVERITIES",
    "AuditOptions",
    "AuditResult",
    "DataRun",
    "Entry",
    "Facts",
    "LayerFacts",
    "Remedy",
    "Spread",
    "WeightFacts",
    "audit",
    "checkpoints_in",
    "choose_rules",
    "data_options",
    "gather_facts",
    "rule_named",
    "rules_by_severity",
    "run_rules",
]


def audit(
    model_or_path: "torch.nn.Module | str | os.PathLike[str]",
    *,
    data: object = None,
    key: str | None = None,
    select: str | Iterable[str] | None = None,
    ignore: str | Iterable[str] | None = None,
    strict: bool = False,
) -> Report:
    """Check a live model, a checkpoint or an ONNX file. It is not changed, nor run without `data`.

    Args:
        model_or_path: A model, or the path of a file or folder.
        data: Real inputs to compare the running statistics with: a tensor, batches such as a DataLoader's,
            or the path of a folder of images or of a file of tensors. Labels are ignored.
        key: Which weights to judge, in a file with several.
        select: The names of the only rules to apply.
        ignore: The names of rules to leave out.
        strict: Whether warnings make `report.ok` False too, as errors always do.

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
    options = AuditOptions(
        rules=choose_rules(select, ignore, given=() if data is None else ("data",)),
        strict=strict,
        load=LoadOptions(key=key),
        data=data_options(data),
    )
    if isinstance(model_or_path, str | os.PathLike):
        path = user_path(model_or_path)
        with naming(path):
            return run_rules(gather_facts(path, options), options).report
    return run_rules(gather_facts(model_or_path, options), options).report
