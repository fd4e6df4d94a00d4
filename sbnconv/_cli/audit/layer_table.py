"""The table that `--layers` adds."""

import math

from rich.cells import cell_len
from rich.table import Column

from sbnconv._audit import DataRun, Facts, LayerFacts, Spread
from sbnconv._cli.audit.overview import drift_verdict
from sbnconv._cli.terminal import Span, Terminal
from sbnconv._text import printable

# The bar gives two cells to each power of ten from 1e-6 to 1e4, so that all files compare.
_LEAST_EXPONENT, _CELLS = -6, 20
_SCALE = "1e-6        1    1e4"
# The drift's bar reaches its middle at the limit.
_DRIFT_CELLS = 14
_DRIFT_SCALE = "0    limit"
# What the indent and the other columns leave no room for.
_OTHER_COLUMNS = 55
_SHORTEST_NAMES = 16
_LONGEST_PATTERN = 480


def show_layers(terminal: Terminal, facts: Facts) -> None:
    """The drift of the layers that were run on data, and the variances of all others."""
    runs = [weights.run for weights in facts.weights if weights.run and weights.run.drifts]
    for run in runs:
        _show_drifts(terminal, run)
    compared = {layer for run in runs for layer in run.drifts}
    if others := [layer for layer in facts.layers if layer not in compared]:
        _show_variances(terminal, others)


def _show_variances(terminal: Terminal, layers: list[LayerFacts]) -> None:
    terminal.line()
    names = _fitted_names(terminal, layers)
    numbers = [Column(header, justify="right") for header in ("Channels", "Min var", "Max var")]
    rows = (
        [name, f"{layer.channels or 0:,}", *_variance_cells(layer, _marks(terminal))]
        for name, layer in zip(names, layers, strict=True)
    )
    terminal.table([Column("Layer"), *numbers, Column(_SCALE)], rows, indent=2)


def _show_drifts(terminal: Terminal, run: DataRun) -> None:
    terminal.line()
    names = _fitted_names(terminal, list(run.drifts))
    empty, full = _marks(terminal)
    rows: list[list[Span | list[Span]]] = []
    for name, (layer, found) in zip(names, run.drifts.items(), strict=True):
        verdict = drift_verdict(run, layer)
        style = "red" if layer in run.at_fault else ""
        length = round(min(found.score / 2, 1) * _DRIFT_CELLS)
        bar: list[Span] = [(full * length, style or "cyan"), (empty * (_DRIFT_CELLS - length), "dim")]
        mean, factor = (
            f"{found.drift.mean:.2f}",
            f"{found.variance_factor:.{2 if found.variance_factor < 100 else 0}f}x",
        )
        rows.append([name, (mean, style), (factor, style), bar, (verdict, style or "dim")])
    numbers = [Column(header, justify="right") for header in ("Mean off", "Var off")]
    terminal.table([Column("Layer"), *numbers, Column(_DRIFT_SCALE), Column()], rows, indent=2)
    terminal.paragraph(
        "The median channel's drift: means in standard deviations, variances as a factor. The bar is what is "
        "left of it beyond sampling noise.",
        "  ",
    )


def _marks(terminal: Terminal) -> tuple[str, str]:
    """The empty and the full cell of a bar."""
    return ("-", "=") if terminal.console.options.ascii_only else ("·", "█")


def _fitted_names(terminal: Terminal, layers: list[LayerFacts]) -> list[str]:
    """If the names are too long, prints what they share and gives the rest."""
    room = max(terminal.console.width - _OTHER_COLUMNS, _SHORTEST_NAMES)
    names = [printable(layer.name or "(top level)") for layer in layers]
    if len(names) > 1 and max(map(cell_len, names)) > room:
        pattern, names = _distinguishing_parts(names)
        if pattern != "*":
            terminal.paragraph(f"Every name is {pattern[:_LONGEST_PATTERN]}", "  ")
    return [name if cell_len(name) <= room else "..." + name[3 - room :] for name in names]


def _variance_cells(layer: LayerFacts, marks: tuple[str, str]) -> list[Span | list[Span]]:
    spread = layer.spreads.get("running_var")
    if spread is None:
        return ["", "", ("no finite variance" if "running_var" in layer.entries else "none", "dim")]
    empty, full = marks
    first, last = _cells(spread)
    sound = spread.all_finite and spread.low >= 0
    bar: list[Span] = [
        (empty * first, "dim"),
        (full * (last - first + 1), "cyan" if sound else "red"),
        (empty * (_CELLS - last - 1), "dim"),
        ("" if sound else "!", "red"),
    ]
    style = "" if sound else "red"
    return [(f"{spread.low:.2g}", style), (f"{spread.high:.2g}", style), bar]


def _distinguishing_parts(names: list[str]) -> tuple[str, list[str]]:
    """What all the names start and end with, around a `*`, and what each has in between."""
    paths = [name.split(".") for name in names]
    spare = min(map(len, paths)) - 1
    start = next((n for n in range(spare) if len({path[n] for path in paths}) > 1), spare)
    spare -= start
    end = next((n for n in range(spare) if len({path[-1 - n] for path in paths}) > 1), spare)
    pattern = [*paths[0][:start], "*", *paths[0][len(paths[0]) - end :]]
    return ".".join(pattern), [".".join(path[start : len(path) - end]) for path in paths]


def _cells(spread: Spread) -> tuple[int, int]:
    def cell(value: float) -> int:
        position = 2 * (math.log10(value) - _LEAST_EXPONENT) if value > 0 else 0
        return min(max(int(position), 0), _CELLS - 1)

    return cell(spread.low), cell(spread.high)
