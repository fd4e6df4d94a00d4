"""Audits each path of one call, and each checkpoint in a folder. One bad file does not stop the rest."""

import os
import re
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import typer

from sbnconv._audit import AuditOptions, Facts, check_source, gather_facts, ignored_rules, run_rules
from sbnconv._caller import from_command_line, user_path
from sbnconv._checkpoint import is_onnx_file, parse_device
from sbnconv._cli import running
from sbnconv._errors import SbnconvError
from sbnconv._output import Destination
from sbnconv._report import FileReport, Report
from sbnconv._source import Source
from sbnconv._text import natural_order

# These are audited whatever is in them, so that a damaged one is not passed over.
_SUFFIXES = (".pt", ".pth", ".th", ".ckpt", ".safetensors", ".onnx", ".pt2", ".ptl", ".pth.tar", ".pdparams")
# Other files are called so too. These count only if they start as a checkpoint does.
_SHARED_SUFFIXES = (".bin", ".pkl", ".pickle", ".tar", ".jit", ".torchscript", ".index.json")
_SHARD = re.compile(r"-\d{5}-of-\d{5}\.")

# A report, and the facts behind it unless the input could not be used.
Audit = tuple[Report, Facts | None]


def run_audits(context: typer.Context, named: list[Path]) -> int:
    """Audit the paths as the command's flags say, and return the worst of their exit statuses."""
    named = [user_path(path) for path in named]
    paths = [found for path in named for found in _checkpoints_in(path)]
    try:
        with from_command_line():
            options, page = _read_options(context, paths), _page_destination(context, paths)
        audits: Iterable[Audit] = _audit_each(context, paths, options)
        if page:
            _write_page(audits := list(audits), page)
    except SbnconvError as error:
        for path in paths if context.params["as_json"] else ():
            running.print_json(running.failure(context, path, str(error)))
        running.print_error(str(error))
        return running.UNUSABLE
    reports: list[Report] = []
    for report, facts in audits:
        running.present(context, report, partial(_show, context, facts, bool(reports)))
        reports.append(report)
    if not context.params["as_json"]:
        from sbnconv._cli.audit.terminal import show_end

        show_end(reports, with_table=len(paths) > 1 or paths != named)
    return max(map(running.exit_status, reports))


def _read_options(context: typer.Context, paths: list[Path]) -> AuditOptions:
    """Read the flags, and refuse a wrong call before any file is read."""
    flags, source = context.params, running.source_for(context, paths[0])
    check_source(source)
    ignored = ignored_rules(flags["select"], flags["ignore"], source, compares=flags["compare"])
    if flags["compare"] and len(paths) < 2:
        raise SbnconvError("--compare needs at least two files. Pass the one that each rank saved.")
    device = flags["expect_device"]
    device = None if device is None else parse_device(device, default_index=None)
    return AuditOptions(ignored_rules=ignored, strict=flags["strict"], expected_device=device)


def _page_destination(context: typer.Context, paths: list[Path]) -> Destination | None:
    if (page := context.params["html"]) is None:
        return None
    destination = Destination(page, *(running.source_for(context, path) for path in paths), force=True)
    # There is no --force, and `--html a.pt b.pt` is an easy slip.
    if page.exists() and page.suffix.lower() not in (".html", ".htm"):
        raise SbnconvError(f"--html would overwrite {page}. Name a page, such as report.html.")
    return destination


def _audit_each(context: typer.Context, paths: list[Path], options: AuditOptions) -> Iterator[Audit]:
    facts = reference = None

    def job(source: Source) -> Report:
        nonlocal facts
        facts = gather_facts(source, options)
        facts.reference = reference
        return run_rules(facts)

    for path in paths:
        report = running.attempt(context, path, job)
        yield report, None if report.error else facts
        if context.params["compare"] and not (reference or report.error):
            reference = facts


def _write_page(audits: list[Audit], destination: Destination) -> None:
    from sbnconv._cli.audit.page import page

    if any(facts for _, facts in audits):
        with destination.writing() as scratch:
            scratch.write_text(page(audits), encoding="utf-8")
        for report, _ in audits:
            report.output = FileReport(str(destination.path), "html")


def _show(context: typer.Context, facts: Facts | None, follows_another: bool, report: Report) -> None:
    from sbnconv._cli.audit.terminal import show_audit  # rich is slow to import, and `--json` does without it

    assert facts is not None
    if follows_another:
        print()
    show_audit(report, facts, with_layers=context.params["layers"], with_info=bool(context.params["select"]))


def _checkpoints_in(path: Path) -> list[Path]:
    """List the checkpoints below a folder, at any depth, in natural order.

    A file, a folder that is itself one checkpoint, and a folder without any are returned as they are.
    """
    if not os.path.isdir(path):  # noqa: PTH112 (never raises)
        return [path]
    found: list[Path] = []
    errors: list[OSError] = []
    for name, subfolders, files in os.walk(path, onerror=errors.append):
        folder = Path(name)
        subfolders[:] = [each for each in subfolders if not each.startswith(".")]
        if not (_can_be_opened(folder) or any(file.endswith(".distcp") for file in files)):
            found += [folder / file for file in files if _is_checkpoint(folder / file)]
        elif folder == path:
            return [path]
        else:  # The search goes on: a trainer keeps its earlier checkpoints below its last.
            found.append(folder)
    found += [Path(error.filename) for error in errors]  # Their audits will say why they cannot be listed.
    return sorted(found, key=lambda each: natural_order(str(each))) or [path]


def _is_checkpoint(file: Path) -> bool:
    name = file.name.lower().removesuffix(".gz")
    if name.startswith(".") or _SHARD.search(name):
        return False
    return name.endswith(_SUFFIXES) or (name.endswith(_SHARED_SUFFIXES) and _can_be_opened(file))


def _can_be_opened(path: Path) -> bool:
    try:
        is_onnx_file(path)  # It raises for what is in no known format.
    except SbnconvError:
        return False
    return True
