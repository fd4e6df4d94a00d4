"""The audit as one page, which loads nothing and runs nothing."""

from importlib import resources
from xml.etree.ElementTree import Element, tostring

import sbnconv
from sbnconv._audit import RULES, Subject
from sbnconv._cli.audit import overview
from sbnconv._cli.audit.elements import element
from sbnconv._cli.audit.plots import device_map, statistics_plots
from sbnconv._report import Finding, Report
from sbnconv._text import byte_size, count, listing

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def page(audits: list[tuple[Report, Subject | None]]) -> str:
    style = Element("style")
    style.text = resources.files("sbnconv._cli.audit").joinpath("page.css").read_text(encoding="utf-8")
    head = element(
        "head",
        element("meta", charset="utf-8"),
        element("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        element("title", f"Audit of {listing(report.input.path or '' for report, _ in audits)}"),
        style,
    )
    articles = (_article(report, subject) for report, subject in audits)
    body = element("body", *articles, element("footer", f"sbnconv {sbnconv.__version__}"))
    return f"<!DOCTYPE html>\n{tostring(element('html', head, body, lang='en'), 'unicode', method='html')}\n"


def _article(report: Report, subject: Subject | None) -> Element:
    title = element("h1", report.input.path or "")
    if subject is None:
        verdict = element("p", "Could not be audited", class_="verdict error")
        return element("article", element("header", title, verdict), element("p", report.error or ""))
    text, tone = overview.verdict(report, subject)
    verdict = element("p", text, class_=f"verdict {tone}")
    parts = [element("header", title, verdict), _overview(subject)]
    if report.findings or report.notes:
        parts += [element("h2", "Findings"), *map(_finding, report.findings)]
        parts += [element("p", note, class_="note") for note in report.notes]
    if subject.tensors and subject.format != "onnx":
        parts += [element("h2", "Devices"), *device_map(subject)]
        if not subject.records_devices:
            parts.append(element("p", "The format records no device. It loads on the CPU.", class_="note"))
    return element("article", *parts, *_statistics(report, subject))


def _overview(subject: Subject) -> Element:
    sizes = [
        f"{size.device} {size.dtype}: {byte_size(size.nbytes)} in {count(size.tensors, 'tensor')}"
        for size in overview.sizes(subject)
    ]
    kinds = [f"{layers:,} {name}" for name, layers in overview.layer_kinds(subject)]
    rows = {
        "Format": [overview.format_text(subject)],
        "Holds": [overview.contents_text(subject)],
        "Size": sizes,
        "Layers": [overview.layers_text(subject), *kinds],
    }
    cells = []
    for label, lines in rows.items():
        cells += [element("dt", label), element("dd", *(element("div", line) for line in lines))]
    return element("dl", *cells)


def _finding(finding: Finding) -> Element:
    advice, lines = overview.remedy_parts(finding)
    places = overview.places(finding)
    rule = RULES[finding.rule]
    return element(
        "section",
        element("h3", element("span", finding.severity), " ", finding.rule),
        element("p", finding.message),
        element("p", advice, class_="advice"),
        *(element("pre", line) for line in lines),
        element(
            "details",
            element("summary", f"Where: {listing(places, 2)}"),
            element("ul", *(element("li", place) for place in places)),
        ),
        element(
            "details",
            element("summary", "About this rule"),
            *(element("p", *_with_code(text)) for text in (rule.summary, *rule.paragraphs)),
        ),
        class_=f"finding {finding.severity}",
    )


def _with_code(text: str) -> list[Element | str]:
    """A rule's own text, whose backticks mark code."""
    return [element("code", part) if number % 2 else part for number, part in enumerate(text.split("`"))]


def _statistics(report: Report, subject: Subject) -> list[Element]:
    faulty = {path for finding in report.findings if finding.severity != "info" for path in finding.where}
    sorted_keys = (subject.format or "").endswith(("safetensors", "sharded"))
    order = "by name, since the format sorts its keys" if sorted_keys else "in the model's order"
    key = f"One bar for each layer, {order}: the range of its channels, with a line at the median."
    key += " Red is named in an error or a warning." * bool(faulty)
    parts = []
    for weights in subject.weights:
        if plots := statistics_plots(weights, faulty, sorted_keys=sorted_keys):
            heading = "Statistics by depth" + (f": {weights.name}" if weights.name else "")
            parts += [element("h2", heading), element("p", key, class_="note"), *plots]
    return parts
