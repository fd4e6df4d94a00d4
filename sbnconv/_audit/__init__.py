"""A linter for checkpoints: facts are gathered once, and each rule looks at them."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from sbnconv._audit.facts import DataRun, Entry, Facts, LayerFacts, WeightFacts
from sbnconv._audit.folders import checkpoints_in
from sbnconv._audit.gather import check_source, gather_facts
from sbnconv._audit.job import AuditResult, run_rules
from sbnconv._audit.options import AuditOptions
from sbnconv._audit.rules import choose_rules, rule_named, rules_by_severity
from sbnconv._audit.rules.registry import RULES, SEVERITIES
from sbnconv._audit.rules.remedies import Remedy
from sbnconv._audit.scan import Spread
from sbnconv._errors import SbnconvError, naming
from sbnconv._layers import is_module
from sbnconv._report import Report
from sbnconv._source import Source

if TYPE_CHECKING:
    import torch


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
    options = AuditOptions(rules=choose_rules(select, ignore, source), strict=strict)
    with naming(source.path) if source.path else nullcontext():
        return run_rules(gather_facts(source, options), options).report
