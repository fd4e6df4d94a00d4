"""Audits each path of one call. One bad file does not stop the rest."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from sbnconv._audit import (
    AuditOptions,
    AuditResult,
    Facts,
    check_source,
    checkpoints_in,
    choose_rules,
    gather_facts,
    run_rules,
)
from sbnconv._caller import from_command_line
from sbnconv._checkpoint import parse_device
from sbnconv._cli import running
from sbnconv._cli.audit.overview import Summary, summary
from sbnconv._cli.options import SourceFlags
from sbnconv._errors import SbnconvError
from sbnconv._output import Destination
from sbnconv._report import FileReport, Report
from sbnconv._source import Source


@dataclass(frozen=True, kw_only=True)
class AuditFlags:
    """The command line as it was typed, before anything is checked."""

    paths: list[Path]
    # For the first of them.
    source: SourceFlags
    layers: bool
    html: Path | None
    strict: bool
    select: list[str]
    ignore: list[str]
    expect_device: str | None
    compare: bool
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
    check_source(source := flags.source.parse())
    rules = choose_rules(flags.select, flags.ignore, source, compares=flags.compare)
    if flags.compare and len(flags.paths) < 2:
        raise SbnconvError("--compare needs at least two files. Pass the one that each rank saved.")
    device = None if flags.expect_device is None else parse_device(flags.expect_device, default_index=None)
    if flags.html:
        # There is no --force, and `--html a.pt b.pt` is an easy slip.
        is_page = flags.html.suffix.lower() in (".html", ".htm")
        _page_destination(flags.html, flags)
        if flags.html.exists() and not is_page:
            raise SbnconvError(f"--html would overwrite {flags.html}. Name a page, such as report.html.")
    return AuditOptions(rules=rules, strict=flags.strict, expected_device=device)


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
        facts = gather_facts(source, options)
        facts.reference = reference
        result = run_rules(facts, options)
        return result.report

    report, status = running.attempt("audit", replace(flags.source, path=path), job, as_json=flags.as_json)
    return Outcome(report, status, result)


def _page_destination(page: Path, flags: AuditFlags) -> Destination:
    sources = (replace(flags.source, path=path).parse() for path in flags.paths)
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
