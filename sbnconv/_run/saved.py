"""Finds, for each layer of a loaded model, the layers of the file that it came from."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from sbnconv._checkpoint import read_array
from sbnconv._layers import Contents, Layer, prefix_remover
from sbnconv._run.statistics import STATISTICS, statistics_of
from sbnconv._text import join_path


def saved_layers(
    layers: list[Layer], contents: Contents, file_keys: Mapping[str, str] | None = None
) -> dict[Layer, list[Layer]]:
    """For each live layer, the file's layers that it was loaded from: several, if it has several names.

    `file_keys` gives the file's key for each of the model's, as far as loading has recorded that.
    """
    root = contents.weights.name
    in_file = [each for each in contents.layers if each.places[0].root == root and each.has_statistics]
    by_key = {join_path(place.path, "running_mean"): each for each in in_file for place in each.places}
    by_name: dict[str, list[Layer]] = defaultdict(list)
    for each, names in _bare_names(in_file).items():
        for name in names:
            by_name[name].append(each)
    saved = {}
    for layer, names in _bare_names(layers).items():
        keys = [(file_keys or {}).get(join_path(place.path, "running_mean")) for place in layer.places]
        own = [by_key[key] for key in keys if key in by_key] or [
            each for name in names for each in by_name[name]
        ]
        if not own and layer.has_statistics:  # The model has renamed its keys on loading.
            alike = [each for each in in_file if _same_statistics(layer, each)]
            own = alike if len(alike) == 1 else []
        saved[layer] = list(dict.fromkeys(own))
    return saved


def _bare_names(layers: list[Layer]) -> dict[Layer, list[str]]:
    remove = prefix_remover([f"{place.path}.weight" for layer in layers for place in layer.places])
    return {layer: [remove(place.path) for place in layer.places] for layer in layers}


def _same_statistics(live: Layer, saved: Layer) -> bool:
    if live.channels != saved.channels:
        return False
    for role, values in zip(STATISTICS, statistics_of(live), strict=True):
        stored = read_array(saved.tensors[role])
        if stored is None or not np.array_equal(values, stored.astype(float).ravel(), equal_nan=True):
            return False
    return True
