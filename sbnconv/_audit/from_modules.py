"""Facts from whole models. The same code serves live ones and pickled ones."""

from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import Any

from sbnconv._audit import conventions
from sbnconv._audit.activations import lost_activations
from sbnconv._audit.facts import STATISTICS, Entry, LayerFacts, WeightFacts
from sbnconv._checkpoint import Tensor, limits
from sbnconv._layers import (
    ROLES,
    FoundModule,
    Layer,
    attributes,
    children,
    class_name,
    home_device,
    layers_among,
    plain_attributes,
    registry,
    unwrap,
    wrapper_of,
)
from sbnconv._text import join_path

# Gives the stand-in for a tensor, and None for any other value.
StandIn = Callable[[object], Tensor | None]

# Sharing lets a small file name its tensors any number of times.
_MAX_ENTRIES = 1_000_000
_SEQUENTIAL = "torch.nn.modules.container.Sequential"
_CONVOLUTIONS = frozenset(f"torch.nn.modules.conv.Conv{dims}d" for dims in (1, 2, 3))


def gather_models(models: Iterable[str], found: list[FoundModule], stand_in: StandIn) -> list[WeightFacts]:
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
        _note_wrapper(each, sets[each.places[0].root])
    _note_unregistered_tensors(found, sets, stand_in)
    _note_unregistered_modules(found, sets)
    incoming = dict(pair for each in found for pair in _fed_by_convolutions(each.module, stand_in))
    layers = layers_among(found)
    lost = lost_activations(layers, found)
    in_training = {each.places[0].root for each in found if _is_training_model(each)}
    for layer in layers:
        known = _layer_facts(layer, stand_in)
        known.held_in_eval = known.training is False and layer.places[0].root in in_training
        known.lost_activation = lost.get(layer)
        if layer.family and not layer.subclass and layer.attributes.get("channel_last") is not True:
            known.incoming = incoming.get(id(layer.module))
        sets[layer.places[0].root].layers.append(known)
    return list(sets.values())


def _is_training_model(found: FoundModule) -> bool:
    return not found.places[0].path and attributes(unwrap(found.module)).get("training") is True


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


def _note_wrapper(found: FoundModule, weights: WeightFacts) -> None:
    name = class_name(found.module)
    if wrapper_of(name):
        weights.wrappers[found.name] = name
    if home := home_device(found.module):
        weights.home_devices[found.name] = home


def _note_unregistered_tensors(
    found: list[FoundModule], sets: dict[str, WeightFacts], stand_in: StandIn
) -> None:
    # A second name for a parameter, as in an RNN's `_flat_weights`, moves with it.
    known = {entry.tensor for weights in sets.values() for entry in weights.all_entries}
    searched: set[int] = set()
    for each in found:
        name, parameters = class_name(each.module), registry(each.module, "_parameters")
        for path, value in plain_attributes(each.module, searched):
            tensor = stand_in(value)
            if tensor is None or tensor in known:
                continue
            if not conventions.is_derived_attribute(name, path.partition(".")[0], parameters):
                known.add(tensor)
                entry = Entry(join_path(each.name, path), tensor, tensor.is_parameter)
                sets[each.places[0].root].unregistered_tensors.append(entry)


def _note_unregistered_modules(found: list[FoundModule], sets: dict[str, WeightFacts]) -> None:
    """Record those with tensors somewhere inside: a list of activations loses nothing."""
    hidden = [each for each in found if not each.registered]
    outermost: dict[int, FoundModule] = {}
    holding: dict[FoundModule, None] = {}
    registered = {entry.tensor for weights in sets.values() for entry in weights.entries}
    with_tensors = {
        entry.owner
        for weights in sets.values()
        for entry in weights.in_unregistered_modules
        if entry.tensor not in registered
    }
    for each in hidden:  # parents come first
        top = outermost.setdefault(id(each.module), each)
        for child in children(each.module).values():
            outermost.setdefault(id(child), top)
        if each.name in with_tensors:
            holding[top] = None
    for top in holding:
        sets[top.places[0].root].unregistered_modules.append(top.name)
