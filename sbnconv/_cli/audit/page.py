"""The audit as one page, which loads nothing and runs nothing. The markup is in page.html."""

import jinja2
from markupsafe import Markup

import sbnconv
from sbnconv._audit import RULES, AuditResult
from sbnconv._cli.audit import overview
from sbnconv._cli.audit.device_map import device_map
from sbnconv._cli.audit.plots import Plot, drift_plots, statistics_plots
from sbnconv._report import Report
from sbnconv._text import byte_size, count, listing, printable


def page(audits: list[tuple[Report, AuditResult | None]]) -> str:
    """An article for each report. One without a result is of an input that could not be used."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(byte_size=byte_size, counted=count, listing=listing)
    environment.globals.update(
        overview=overview,
        device_map=device_map,
        drift_plots=drift_plots,
        plots_by_weights=_plots,
        rules=RULES,
    )
    return environment.get_template("page.html").render(audits=audits, version=sbnconv.__version__)


def _as_text(value: object) -> object:
    """What the template prints, before it is escaped. Markup is a macro's output, which has been here."""
    if isinstance(value, float):
        return f"{round(value, 2):g}"
    if isinstance(value, str) and not isinstance(value, Markup):
        return printable(value)
    return value


def _plots(result: AuditResult) -> list[tuple[str, list[Plot]]]:
    """Each set of weights that has layers to plot, by its name."""
    serious = (finding for finding in result.report.findings if finding.severity != "info")
    faulty = {path for finding in serious for path in finding.where}
    sorted_keys = result.facts.format is not None and result.facts.format.sorts_keys
    return [
        (weights.name, plots)
        for weights in result.facts.weights
        if (plots := statistics_plots(weights, faulty, sorted_keys=sorted_keys))
    ]
