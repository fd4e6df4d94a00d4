"""Facts from whole models. The same code serves live ones and pickled ones."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import Any

from sbnconv._audit.facts import Entry, LayerFacts, WeightFacts
from sbnconv._checkpoint import STATISTICS, VECTORS, Tensor, limits
from sbnconv._layers import (
    ROLES,
    FoundModule,
    Layer,
    attributes,
    children,
    class_name,
    layers_among,
    plain_attributes,
    registry,
    unwrap,
)
from sbnconv._text import join_path

# Gives the stand-in for a tensor, and None for any other value.
StandIn = Callable[[object], Tensor | None]

# Sharing lets a small file name its tensors any number of times.
_MAX_ENTRIES = 1_000_000
_SEQUENTIAL = "torch.nn.modules.container.Sequential"
_CONVOLUTIONS = frozenset(f"torch.nn.modules.conv.Conv{dims}d" for dims in (1, 2, 3))
# These move their plain tensors themselves, or compute them again.
_SELF_MANAGED_CLASSES = ("torchmetrics.", "torchvision.models.detection.anchor_utils.")
# YOLO's own `_apply` moves its grids, and the class weights serve only the training script.
_YOLO_CLASSES = ("ultralytics.", "models.yolo.")
_YOLO_ATTRIBUTES = ("stride", "strides", "anchors", "grid", "anchor_grid", "class_weights")


def gather_models(
    models: Iterable[str], found: list[FoundModule], stand_in: StandIn
) -> dict[str, WeightFacts]:
    """Gather one set of weights for each model.

    Args:
        models: The models' paths in the file. A live model's is empty.
        found: All their modules, as `find_modules` gives them.
        stand_in: Describes their tensors.
    """
    sets = {name: WeightFacts(name, "model") for name in models}
    listed = 0
    for each in found:
        # A module that several models share belongs to each, under its first name there.
        for place in {place.root: place for place in reversed(each.places)}.values():
            weights, entries = sets[place.root], _own_entries(each.module, str(place), stand_in)
            (weights.entries if each.registered else weights.in_unregistered_modules).extend(entries)
            listed += len(entries)
            if listed > _MAX_ENTRIES:
                raise limits.exceeded(f"its models have more than {_MAX_ENTRIES:,} parameters and buffers")
        sets[each.places[0].root].modules.append(each)
    _note_unregistered_tensors(found, sets, stand_in)
    incoming = dict(pair for each in found for pair in _fed_by_convolutions(each.module, stand_in))
    for weights in sets.values():
        tops = (attributes(unwrap(each.module)) for each in weights.modules if not each.places[0].path)
        is_training = any(top.get("training") is True for top in tops)
        for layer in layers_among(weights.modules):
            known = _layer_facts(layer, stand_in)
            known.held_in_eval = is_training and known.training is False
            known.misfit = _misfit(known, incoming.get(id(layer.module)))
            weights.layers.append(known)
    return sets


def _own_entries(module: Any, path: str, stand_in: StandIn) -> list[Entry]:
    return [
        Entry(join_path(path, name), tensor, is_parameter=kind == "_parameters")
        for kind in ("_parameters", "_buffers")
        for name, value in registry(module, kind).items()
        if (tensor := stand_in(value))
    ]


def _layer_facts(layer: Layer, stand_in: StandIn) -> LayerFacts:
    settings = layer.attributes
    members = settings | registry(layer.module, "_buffers")
    eps, momentum, training = settings.get("eps"), settings.get("momentum"), settings.get("training")
    unset = frozenset(role for role in ROLES if members.get(role, ...) is None)
    untracked = unset.issuperset(STATISTICS)
    return LayerFacts(
        layer,
        layer.channels,
        {
            role: Entry(join_path(layer.name, role), tensor)
            for role, value in layer.tensors.items()
            if (tensor := stand_in(value))
        },
        waived=unset if untracked else unset.difference(STATISTICS),
        untracked=untracked,
        doubtful=layer.family is None,
        eps=float(eps) if isinstance(eps, int | float) and 0 <= eps <= 1 else None,
        momentum=float(momentum) if isinstance(momentum, int | float) and abs(momentum) < 1e300 else None,
        training=training if isinstance(training, bool) else None,
    )


def _fed_by_convolutions(module: Any, stand_in: StandIn) -> Iterator[tuple[int, int]]:
    """Give the id of each child that takes a convolution's output, and the channels in that."""
    for before, after in pairwise(children(module).values() if class_name(module) == _SEQUENTIAL else ()):
        weight = stand_in(registry(before, "_parameters").get("weight"))
        if class_name(before) in _CONVOLUTIONS and weight and len(weight.shape) > 2:
            yield id(after), weight.shape[0]


def _misfit(known: LayerFacts, incoming: int | None) -> str | None:
    """Say how a layer differs from the convolution before it, unless its own tensors disagree too."""
    layer = known.layer
    if incoming is None or not layer.family or layer.subclass or layer.attributes.get("channel_last") is True:
        return None
    tensors = [entry.tensor for role, entry in known.entries.items() if role in VECTORS]
    sizes = {math.prod(tensor.shape) for tensor in tensors if tensor.form != "uninitialised"}
    if len(sizes) != 1 or incoming in sizes:
        return None
    return f"it has {sizes.pop():,} channels and gets {incoming:,} from the convolution before"


def _note_unregistered_tensors(
    found: list[FoundModule], sets: dict[str, WeightFacts], stand_in: StandIn
) -> None:
    # A second name for a parameter, as in an RNN's `_flat_weights`, moves with it.
    known = {entry.tensor for weights in sets.values() for entry in weights.all_entries}
    searched: set[int] = set()
    for each in found:
        for path, value in plain_attributes(each.module, searched):
            tensor = stand_in(value)
            if tensor and tensor not in known and not _is_derived(each.module, path.partition(".")[0]):
                known.add(tensor)
                entry = Entry(join_path(each.name, path), tensor, tensor.is_parameter)
                sets[each.places[0].root].unregistered_tensors.append(entry)


def _is_derived(module: Any, attribute: str) -> bool:
    """Tell a plain attribute that loses nothing when `.to()` and `state_dict()` miss it."""
    name, parameters = class_name(module), registry(module, "_parameters")
    return (
        "cache" in attribute
        or name.startswith(_SELF_MANAGED_CLASSES)
        or (attribute in _YOLO_ATTRIBUTES and name.startswith(_YOLO_CLASSES))
        # Pruning, weight_norm and spectral_norm compute `weight` from these before each forward.
        or any(attribute + suffix in parameters for suffix in ("_orig", "_v"))
    )
