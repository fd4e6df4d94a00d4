"""Puts the folding pass's records into words, with one verdict for each layer of the model."""

from collections.abc import Sequence
from dataclasses import replace

from sbnconv._fold import Folded, FoldResult, LayerUse, NotFolded, Unused
from sbnconv._layers import Layer
from sbnconv._report import LayerReport, Note
from sbnconv._text import count, listing

_NOT_IN_GRAPH = "the outputs do not depend on it, so it is not in the graph"
_NOT_AFFINE = "it exports as other operators than a fixed scale and shift"


def layer_reports(uses: Sequence[LayerUse], known: Sequence[Layer], traced: set[str]) -> list[LayerReport]:
    """Report the known layers in their order, then any others. `traced` has the modules that left nodes."""
    homes = {str(place): layer.name for layer in known for place in layer.places}
    layers = {layer.name: layer.report() for layer in known}
    outcomes: dict[str, list[Folded | NotFolded | Unused]] = {name: [] for name in layers}
    for use in uses:
        name = homes.get(use.name, use.name)
        layers.setdefault(name, LayerReport(name, use.class_name, use.channels, "kept"))
        outcomes.setdefault(name, []).append(use.outcome)
    ran = {homes[path] for path in traced if path in homes}
    return [_verdict(layer, outcomes[name], name in ran) for name, layer in layers.items()]


def fold_notes(result: FoldResult) -> list[Note]:
    """Say what else the pass changed that a user would want to know."""
    notes = []
    if result.dropped_inputs:
        weights = count(result.dropped_inputs, "weight tensor")
        text = (
            f"The file listed all its {weights} as inputs, as older exporters do. They are no longer inputs."
        )
        notes.append(Note("weights-were-inputs", text))
    if result.merged_convolutions:
        text = f"Parallel branches were merged into {count(result.merged_convolutions, 'convolution')}."
        notes.append(Note("merged-branches", text))
    return notes


def _verdict(layer: LayerReport, outcomes: list[Folded | NotFolded | Unused], ran: bool) -> LayerReport:
    kept = [outcome for outcome in outcomes if isinstance(outcome, NotFolded)]
    folded = [outcome for outcome in outcomes if isinstance(outcome, Folded)]
    if kept:
        reason = str(kept[0])
        if folded:
            reason += f" (in {len(kept)} of the {len(kept) + len(folded)} places where it runs)"
        return replace(layer, action="kept", reason=reason)
    if folded:
        targets = dict.fromkeys(listing(outcome.into) or "a constant" for outcome in folded)
        return replace(layer, action="folded", reason=f"into {', '.join(targets)}")
    return replace(layer, action="kept", reason=_NOT_AFFINE if ran and not outcomes else _NOT_IN_GRAPH)
