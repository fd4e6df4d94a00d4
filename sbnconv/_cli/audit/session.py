"""Audits each path of one call. One bad file does not stop the rest."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from sbnconv._audit import (
    AuditOptions,
    AuditResult,
    Facts,
    checkpoints_in,
    choose_rules,
    data_options,
    gather_facts,
    run_rules,
)
from sbnconv._caller import from_command_line
from sbnconv._checkpoint import parse_device
from sbnconv._cli import running
from sbnconv._cli.audit.overview import Summary, summary
from sbnconv._cli.options import SourceFlags, load_options
from sbnconv._errors import SbnconvError
from sbnconv._output import Destination
from sbnconv._report import FileReport, Report
from sbnconv._source import Source

if TYPE_CHECKING:
    from sbnconv._source import InputSpec


@dataclass(frozen=True, kw_only=True)
class AuditFlags:
    """The command line as it was typed, before anything is checked."""

    paths: list[Path]
    layers: bool
    html: Path | None
    strict: bool
    select: list[str]
    ignore: list[str]
    expect_device: str | None
    compare: bool
    model: str | None
    model_args: list[str]
    key: str | None
    trust: bool
    data: str | None
    normalize: str | None
    inputs: list[str]
    as_json: bool


@dataclass
class Outcome:
    report: Report
    status: int
    # None if the input could not be used.
    result: AuditResult | None


def run_audits(flags: AuditFlags) -> int:
    """Returns the exit status: the worst of all the paths'."""
    named = flags.paths
    flags = replace(flags, paths=[found for path in named for found in checkpoints_in(path)])
    try:
        with from_command_line():
            options = _audit_options(flags)
        outcomes = _audit_each(flags, options)
        if flags.html:
            outcomes = iter(_with_page(list(outcomes), _page_destination(flags.html, flags)))
    except SbnconvError as error:
        for path in flags.paths if flags.as_json else ():
            running.print_json(running.failure("audit", path, str(error)))
        running.print_error(str(error))
        return running.UNUSABLE
    summaries: list[Summary] = []
    for outcome in outcomes:
        running.present(
            outcome.report, partial(_show, outcome, flags, bool(summaries)), as_json=flags.as_json
        )
        summaries.append(summary(outcome.report, outcome.result, outcome.status))
    if not flags.as_json:
        from sbnconv._cli.audit.terminal import show_end

        show_end(summaries, outcome.report.output, with_table=len(summaries) > 1 or flags.paths != named)
    return max(each.status for each in summaries)


def _audit_options(flags: AuditFlags) -> AuditOptions:
    """Refuses a wrong call before any file is read."""
    passed = {"data": flags.data, "model": flags.model, "compare": flags.compare}
    rules = choose_rules(flags.select, flags.ignore, given=[name for name, value in passed.items() if value])
    if flags.inputs and flags.data is None:
        raise SbnconvError("--input gives the shape of the data, and there is none. Pass --data too.")
    if flags.compare and len(flags.paths) < 2:
        raise SbnconvError("--compare needs at least two files. Pass the one that each rank saved.")
    if flags.model_args and not (flags.model or flags.data):
        raise SbnconvError("--model-arg has no model to go to. Pass --model too.")
    device = None if flags.expect_device is None else parse_device(flags.expect_device, default_index=None)
    if flags.html:
        # There is no --force, and `--html a.pt b.pt` is an easy slip.
        is_page = flags.html.suffix.lower() in (".html", ".htm")
        _page_destination(flags.html, flags)
        if flags.html.exists() and not is_page:
            raise SbnconvError(f"--html would overwrite {flags.html}. Name a page, such as report.html.")
    load = load_options(flags.model, flags.model_args, flags.key, trust=flags.trust)
    return AuditOptions(
        rules=rules,
        strict=flags.strict,
        expected_device=device,
        load=load,
        data=data_options(flags.data, flags.normalize),
        inputs=_parsed(flags.inputs) if flags.inputs else (),
    )


def _parsed(inputs: list[str]) -> "Sequence[InputSpec]":
    from sbnconv._source import parse_inputs

    return parse_inputs(inputs)


def _audit_each(flags: AuditFlags, options: AuditOptions) -> Iterator[Outcome]:
    reference = None
    for path in flags.paths:
        outcome = _audit_one(path, flags, options, reference)
        if flags.compare and reference is None and outcome.result:
            reference = outcome.result.facts
        yield outcome


def _audit_one(path: Path, flags: AuditFlags, options: AuditOptions, reference: Facts | None) -> Outcome:
    result = None

    def job(source: Source) -> Report:
        nonlocal result
        facts = gather_facts(path, options)
        facts.reference = reference
        result = run_rules(facts, options)
        return result.report

    source = SourceFlags(
        path, flags.model, flags.model_args, flags.key, flags.trust, flags.inputs, flags.data, flags.normalize
    )
    report, status = running.attempt("audit", source, job, as_json=flags.as_json)
    return Outcome(report, status, result)


def _page_destination(page: Path, flags: AuditFlags) -> Destination:
    sources = (Source(path, flags.model, data=flags.data) for path in flags.paths)
    return Destination(page, *sources, force=True)


def _with_page(outcomes: list[Outcome], destination: Destination) -> list[Outcome]:
    from sbnconv._cli.audit.page import page

    if any(outcome.result for outcome in outcomes):
        with destination.writing() as scratch:
            scratch.write_text(page([(each.report, each.result) for each in outcomes]), encoding="utf-8")
        for outcome in outcomes:
            outcome.report.output = FileReport(str(destination.path), "html")
    return outcomes


def _show(outcome: Outcome, flags: AuditFlags, follows_another: bool, _: Report) -> None:
    from sbnconv._cli.audit.terminal import show_audit  # rich is slow to import, and `--json` does without it

    assert outcome.result is not None
    show_audit(
        outcome.result,
        with_layers=flags.layers,
        with_info=bool(flags.select),
        follows_another=follows_another,
    )
