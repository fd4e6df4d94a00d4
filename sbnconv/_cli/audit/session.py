"""Audits each path of one call. One bad file does not stop the rest."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from sbnconv._audit import Request, Subject, choose_rules, examine, judge
from sbnconv._checkpoint import parse_device
from sbnconv._cli import options, running
from sbnconv._errors import SbnconvError
from sbnconv._output import atomic_output, check_destination
from sbnconv._report import FileReport, Report


@dataclass(frozen=True, kw_only=True)
class Call:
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
    as_json: bool


@dataclass
class Outcome:
    report: Report
    status: int
    # None if the input could not be used.
    subject: Subject | None


def run_audits(call: Call) -> int:
    """Returns the exit status: the worst of all the paths'."""
    try:
        outcomes = _audit_each(call, _request(call))
        if call.html:
            outcomes = iter(_with_page(list(outcomes), call.html))
    except SbnconvError as error:
        for path in call.paths if call.as_json else ():
            running.print_json(running.failure("audit", path, str(error)))
        running.print_error(str(error))
        return running.UNUSABLE
    statuses: list[int] = []
    for outcome in outcomes:
        running.present(outcome.report, partial(_show, outcome, call, bool(statuses)), as_json=call.as_json)
        statuses.append(outcome.status)
    if not call.as_json:
        from sbnconv._cli.audit.terminal import show_end

        show_end(statuses, outcome.report.output)
    return max(statuses)


def _request(call: Call) -> Request:
    """Refuses a wrong call before any file is read."""
    rules = choose_rules(call.select, call.ignore)
    for rule, flag, given in (
        ("model-mismatch", "--model", call.model),
        ("rank-drift", "--compare", call.compare),
    ):
        if call.select and rule in rules and not given:
            raise SbnconvError(f"the rule {rule} checks nothing without {flag}. Pass that too.")
    if call.compare and len(call.paths) < 2:
        raise SbnconvError("--compare needs at least two files. Pass the one that each rank saved.")
    if call.model_args and not call.model:
        raise SbnconvError("--model-arg has no model to go to. Pass --model too.")
    if call.expect_device is not None:
        parse_device(call.expect_device)
    if call.html:
        # There is no --force, and `--html a.pt b.pt` is an easy slip.
        is_page = call.html.suffix.lower() in (".html", ".htm")
        check_destination(call.html, force=True)
        if call.html.exists() and (
            not is_page or any(p.exists() and p.samefile(call.html) for p in call.paths)
        ):
            raise SbnconvError(f"--html would overwrite {call.html}. Name a page, such as report.html.")
    load = options.load_options(call.model, call.model_args, call.key, trust=False)
    return Request(rules, call.strict, call.expect_device, load)


def _audit_each(call: Call, request: Request) -> Iterator[Outcome]:
    for path in call.paths:
        outcome = _audit_one(path, request)
        if call.compare and request.reference is None:
            request = replace(request, reference=outcome.subject)
        yield outcome


def _audit_one(path: Path, request: Request) -> Outcome:
    subject = None

    def job() -> Report:
        nonlocal subject
        subject = examine(path, request.load.key)
        return judge(subject, request)

    report, status = running.attempt("audit", path, job)
    return Outcome(report, status, None if report.error else subject)


def _with_page(outcomes: list[Outcome], path: Path) -> list[Outcome]:
    from sbnconv._cli.audit.page import page

    if any(outcome.subject for outcome in outcomes):
        with atomic_output(path) as scratch:
            scratch.write_text(page([(each.report, each.subject) for each in outcomes]), encoding="utf-8")
        for outcome in outcomes:
            outcome.report.output = FileReport(str(path), "html")
    return outcomes


def _show(outcome: Outcome, call: Call, follows_another: bool, report: Report) -> None:
    from sbnconv._cli.audit.terminal import show_audit  # rich is slow to import, and `--json` does without it

    assert outcome.subject is not None
    show_audit(report, outcome.subject, with_layers=call.layers, follows_another=follows_another)
