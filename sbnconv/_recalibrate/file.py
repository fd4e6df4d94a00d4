"""Recalibrates a checkpoint: a live copy is measured, and only the statistics go back into the tree."""

from sbnconv._checkpoint import replace_values
from sbnconv._errors import SbnconvError, naming
from sbnconv._layers import Contents, Layer, LayerPatterns
from sbnconv._model import load_model
from sbnconv._recalibrate.job import check_range, new_statistics
from sbnconv._report import Note, Report
from sbnconv._source import Source
from sbnconv._statistics import Ranks, Statistics
from sbnconv._text import join_path, listing


def recalibrate_contents(
    source: Source, contents: Contents, patterns: LayerPatterns, max_samples: int | None
) -> Report:
    """Put new statistics into `contents`, unless the report has an error."""
    model = load_model(source, contents)
    report, saved = model.report("recalibrate"), model.saved
    _check_apart(saved)
    for layer, own in saved.items():  # Reports and patterns go by the names in the file, as audit's do.
        layer.places = [*(place for each in own for place in each.places), *layer.places]
    found = new_statistics(source, model, model.layers, patterns, max_samples, Ranks(), report)
    for layer, statistics in found.items():
        if not saved[layer]:
            raise SbnconvError(
                f"the model keeps the statistics of {layer.name} under another name than the file does, "
                "so they cannot be written back. Call sbnconv.recalibrate on the loaded model, and save that."
            )
        for each in saved[layer]:
            for role, values in statistics._asdict().items():
                tensor = each.tensors[role]
                check_range(layer, statistics, tensor.dtype)
                with naming(join_path(each.name, role)):
                    replace_values(tensor, values.reshape(tensor.shape))
    if others := _others_that_share([each for layer in found for each in saved[layer]], contents):
        text = f"The file holds the same tensors as the statistics of {listing(others)}, which changed too."
        report.notes.append(
            Note("shared-statistics", f"{text} To keep them apart, clone them before saving.")
        )
    return report


def _others_that_share(changed: list[Layer], contents: Contents) -> list[str]:
    """An EMA's state_dict, for one, often has parameters of its own but the model's buffers."""
    names = {str(place) for layer in changed for place in layer.places}
    views = {layer.tensors[role].view for layer in changed for role in Statistics._fields}
    return [
        str(place)
        for layer in contents.part(None).layers
        if any(role in layer.tensors and layer.tensors[role].view in views for role in Statistics._fields)
        for place in layer.places
        if str(place) not in names
    ]


def _check_apart(saved: dict[Layer, list[Layer]]) -> None:
    """Two layers, or a mean and a variance, whose values lie in the same bytes cannot both be right."""
    owners: dict[object, tuple[Layer, str]] = {}
    for layer, own in saved.items():
        for each in own:
            for role in Statistics._fields:
                view = each.tensors[role].view
                other = owners.setdefault(view, (layer, role))
                if view is not None and other != (layer, role):
                    raise SbnconvError(
                        f"{join_path(layer.name, role)} and {join_path(other[0].name, other[1])} are one "
                        "tensor in the file, and cannot get different values. Clone them, and save it again."
                    )
