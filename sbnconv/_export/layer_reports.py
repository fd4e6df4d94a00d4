"""Turns the verdicts on a graph's nodes into one verdict for each layer of the model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from sbnconv._fold import NOT_IN_GRAPH
from sbnconv._report import LayerReport


@dataclass(frozen=True)
class KnownLayer:
    """A layer of the torch model. `paths` has every name that it goes by."""

    report: LayerReport
    paths: tuple[str, ...]


def layer_reports(
    uses: Sequence[LayerReport], known: Sequence[KnownLayer], traced: set[str]
) -> list[LayerReport]:
    """The known layers in their order, then any others. `traced` has the modules that left nodes."""
    homes = {path: layer.report.name for layer in known for path in layer.paths}
    layers = {layer.report.name: layer.report for layer in known}
    grouped: dict[str, list[LayerReport]] = {name: [] for name in layers}
    for use in uses:
        name = homes.get(use.name, use.name)
        layers.setdefault(name, use)
        grouped.setdefault(name, []).append(use)
    ran = {homes[path] for path in traced if path in homes}
    return [_merged(layers[name], its_uses, name in ran) for name, its_uses in grouped.items()]


def _merged(layer: LayerReport, uses: list[LayerReport], ran: bool) -> LayerReport:
    if not uses:
        reason = "it exports as other operators than a fixed scale and shift" if ran else NOT_IN_GRAPH
        return replace(layer, action="kept", reason=reason)
    uses = [use for use in uses if use.reason != NOT_IN_GRAPH] or uses[:1]
    kept = [use for use in uses if use.action == "kept"]
    if not kept:
        targets = dict.fromkeys(str(use.reason).removeprefix("into ") for use in uses)
        return replace(layer, action="folded", reason=f"into {', '.join(targets)}")
    share = f" (in {len(kept)} of the {len(uses)} places where it runs)" if len(kept) < len(uses) else ""
    return replace(layer, action="kept", reason=f"{kept[0].reason}{share}")
