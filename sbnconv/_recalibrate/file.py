"""Recalibrates a checkpoint: a live copy is measured, and only the statistics go back into the tree."""

from functools import partial

import torch

from sbnconv._checkpoint import replace_values
from sbnconv._errors import SbnconvError, naming
from sbnconv._layers import Contents, Layer
from sbnconv._model import load_model
from sbnconv._question import Question
from sbnconv._recalibrate.job import Statistics, check_range, new_statistics
from sbnconv._recalibrate.options import RecalibrateOptions
from sbnconv._recalibrate.ranks import Ranks
from sbnconv._report import Report
from sbnconv._run import open_model_data
from sbnconv._text import join_path, listing


def recalibrate_contents(contents: Contents, options: RecalibrateOptions, report: Report) -> None:
    """Put new statistics into `contents`."""
    loaded = load_model(options.load.source(contents.path), contents)
    if loaded.unknowns:
        raise Question(loaded.unknowns)
    report.notes += loaded.notes
    report.architecture = loaded.architecture
    model = loaded.module
    layers, saved = loaded.layers, loaded.saved
    _check_apart(saved)
    for layer, own in saved.items():  # Reports and patterns go by the names in the file, as audit's do.
        if own:
            layer.places = [*(place for each in own for place in each.places), *layer.places]
    if (accelerator := torch.accelerator.current_accelerator(check_available=True)) is not None:
        model.to(accelerator)
        for layer in layers:  # Moving a model replaces its buffers.
            layer.tensors = {role: getattr(layer.module, role) for role in layer.tensors}
        report.notes.append(f"The model ran on {accelerator}.")
    open_samples = partial(
        open_model_data,
        model,
        options.data,
        specs=options.inputs,
        input_shape=loaded.config.shape,
        configured=loaded.config.normalization,
        limit=options.samples,
    )
    found = new_statistics(model, layers, options.patterns, open_samples, Ranks(1), report)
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
        report.notes.append(
            f"The file holds the same tensors as the statistics of {listing(others)}, which changed too. "
            "To keep them apart, clone them before saving."
        )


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
