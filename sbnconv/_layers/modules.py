"""One way to look at a module, whether it is live or a stand-in from a file."""

import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from sbnconv._checkpoint import REGISTRIES, Object, entries_of, key_text, limits, module_attributes
from sbnconv._text import join_path

if TYPE_CHECKING:
    import torch

# A live module, or the stand-in for a pickled one.
AnyModule: TypeAlias = "torch.nn.Module | Object"

# Sharing can give a module exponentially many names. Past this many repeat visits, no more are listed.
_MAX_REPEAT_VISITS = 200_000
# The registries, and a traced module's second view of them.
_NOT_PLAIN = (*REGISTRIES, "_actual_script_module")


class Place(NamedTuple):
    """`path` within the model that the file holds under `root`."""

    root: str
    path: str

    def __str__(self) -> str:
        return join_path(self.root, self.path)


@dataclass(eq=False)
class FoundModule:
    """A module and every place that holds it."""

    module: AnyModule
    places: list[Place] = field(default_factory=list)
    # False if it is held only in a plain attribute, list or dict, where `.to()` and `state_dict()` miss it.
    registered: bool = True
    # False if the model shares modules so heavily that the search stopped listing places.
    all_places_listed: bool = True

    @property
    def name(self) -> str:
        return str(self.places[0])


def is_module(value: object) -> bool:
    """Whether `value` is a module, live or pickled."""
    if isinstance(value, Object):
        return module_attributes(value) is not None
    torch = sys.modules.get("torch")  # whoever has a live module has imported torch
    return torch is not None and isinstance(value, torch.nn.Module)


def class_path(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def class_name(module: AnyModule) -> str:
    """Return the full path of the module's class."""
    return module.class_name if isinstance(module, Object) else class_path(type(module))


def attributes(module: AnyModule) -> dict[Any, Any]:
    """Return the module's `__dict__`."""
    return (module_attributes(module) or {}) if isinstance(module, Object) else vars(module)


def registry(module: AnyModule, name: str) -> dict[str, Any]:
    """Return `_modules`, `_parameters` or `_buffers`. Their values may be None."""
    entries = entries_of(attributes(module)[name]) if isinstance(module, Object) else getattr(module, name)
    return {key_text(key): value for key, value in (entries or {}).items()}


def children(module: AnyModule) -> dict[str, AnyModule]:
    return {name: child for name, child in registry(module, "_modules").items() if is_module(child)}


def has_forward_hooks(module: AnyModule) -> bool:
    return any(entries_of(attributes(module).get(name)) for name in ("_forward_hooks", "_forward_pre_hooks"))


def find_modules(models: Mapping[str, Any]) -> list[FoundModule]:
    """List each module of these models once, with all of its names, in the order of `named_modules`.

    `models` are given by their paths in the file, and a live one's is "". Modules held in plain attributes
    follow the registered ones.
    """
    found: dict[int, FoundModule] = {}
    order: list[FoundModule] = []
    repeats_left = _MAX_REPEAT_VISITS

    def visit(model: AnyModule, start: Place, *, registered: bool) -> None:
        nonlocal repeats_left
        ancestors: list[int] = []
        pending = [(model, start.path, 0)]
        while pending:
            module, path, depth = pending.pop()
            del ancestors[depth:]
            if id(module) not in found:
                found[id(module)] = FoundModule(module, registered=registered)
                order.append(found[id(module)])
            elif found[id(module)].registered != registered or repeats_left <= 0 or id(module) in ancestors:
                continue
            else:
                repeats_left -= 1 + len(registry(module, "_modules"))
            if depth > limits.MAX_NESTING:
                raise limits.too_deep()
            found[id(module)].places.append(Place(start.root, path))
            ancestors.append(id(module))
            below = reversed(children(module).items())
            pending.extend((child, join_path(path, name)[:4096], depth + 1) for name, child in below)

    for root, model in models.items():
        visit(model, Place(root, ""), registered=True)
    searched: set[int] = set()
    for holder in order:  # grows as hidden modules are found
        for path, value in plain_attributes(holder.module, searched):
            if is_module(value) and id(value) not in found:
                root, parent = holder.places[0]
                visit(value, Place(root, join_path(parent, path)), registered=False)
    for each in order:
        each.all_places_listed = repeats_left > 0
    return order


def plain_attributes(module: AnyModule, searched: set[int]) -> Iterator[tuple[str, Any]]:
    """List what a module holds outside its registries, also in containers that are not yet `searched`."""
    own = reversed(attributes(module).items())
    pending = [(key_text(name), value) for name, value in own if name not in _NOT_PLAIN]
    while pending:
        path, value = pending.pop()
        entries = None if is_module(value) else entries_of(value)
        if entries is None and not isinstance(value, list | tuple):
            yield path, value
        elif id(value) not in searched:
            searched.add(id(value))
            items = list(enumerate(value) if entries is None else entries.items())
            pending.extend((f"{path}.{key_text(key)}"[:1024], item) for key, item in reversed(items))


def state_dict_of(model: AnyModule) -> dict[str, Any]:
    """List the keys and tensors that `state_dict()` would give, without any hook that it would run."""
    tensors: dict[str, Any] = {}
    for found in find_modules({"": model}):
        if not found.registered:
            continue
        skipped = _members(attributes(found.module).get("_non_persistent_buffers_set"))
        own = registry(found.module, "_parameters") | registry(found.module, "_buffers")
        kept = {name: value for name, value in own.items() if value is not None and name not in skipped}
        for place in found.places:
            tensors |= {join_path(place.path, name): value for name, value in kept.items()}
    return tensors


def _members(node: object) -> Collection[object]:
    """Read a set, which below pickle protocol 4 is the call `set([...])`."""
    node = node.args[0] if isinstance(node, Object) and node.args else node
    return node if isinstance(node, set | list) else ()
