"""DataParallel, DDP and `torch.compile`: the wrappers, and the prefixes that they put into keys."""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from sbnconv._checkpoint import (
    COMPILED,
    COMPILED_CHILD,
    REGISTRIES,
    Global,
    Object,
    WeightSet,
    entries_of,
    limits,
)
from sbnconv._errors import SbnconvError
from sbnconv._layers.changes import Change, apply_changes
from sbnconv._layers.families import Family, Kind
from sbnconv._layers.layers import Layer
from sbnconv._layers.modules import (
    AnyModule,
    FoundModule,
    attributes,
    children,
    class_name,
    has_forward_hooks,
    is_module,
    registry,
)

DATA_PARALLEL = "torch.nn.parallel.data_parallel.DataParallel"
SYNC_DATA_PARALLEL = "sbnconv.nn.DataParallel"
PARALLEL_CHILD = "module"

_PARALLEL = f"{PARALLEL_CHILD}."


@dataclass(frozen=True)
class Wrapper:
    """A module that only runs its one child."""

    classes: str
    child: str
    # It is DataParallel or a subclass, with `device_ids` and replicas on threads.
    replicates: bool = False
    package: str | None = None


WRAPPERS = (
    Wrapper(DATA_PARALLEL, PARALLEL_CHILD, replicates=True),
    Wrapper(SYNC_DATA_PARALLEL, PARALLEL_CHILD, replicates=True),
    Wrapper(
        "*.DataParallelWithCallback",
        PARALLEL_CHILD,
        replicates=True,
        package="Synchronized-BatchNorm-PyTorch",
    ),
    Wrapper("torch.nn.parallel.distributed.DistributedDataParallel", PARALLEL_CHILD),
    Wrapper(COMPILED, COMPILED_CHILD),
)


@functools.lru_cache(maxsize=4096)
def wrapper_of(class_path: str) -> Wrapper | None:
    return next((wrapper for wrapper in WRAPPERS if fnmatchcase(class_path, wrapper.classes)), None)


def unwrap(module: Any) -> Any:
    """Return the model inside any wrappers. One with hooks is part of the model."""
    for _ in range(limits.MAX_NESTING):
        inner = wrapped_child(module)
        if inner is None or has_forward_hooks(module):
            return module
        module = inner
    raise limits.too_deep()


def wrapped_child(module: AnyModule) -> "AnyModule | None":
    """Return the module that a wrapper runs. None for anything but a wrapper."""
    wrapper = wrapper_of(class_name(module))
    return children(module).get(wrapper.child) if wrapper else None


def follow_layers(
    found: list[FoundModule], families: Mapping[Layer, Family], to: Kind
) -> dict[FoundModule, Change]:
    """Change each DataParallel to suit the layers inside it, which synchronise only under their own kind.

    Args:
        found: Every module of the models.
        families: The family that each layer will have once it is converted.
        to: What the layers were asked to become.
    """
    wrappers = {}
    for each in found:
        wrapper = wrapper_of(class_name(each.module))
        if each.registered and wrapper and wrapper.replicates:
            wrappers[each] = wrapper
    if not wrappers:
        return {}
    inside: dict[str, set[Family]] = {each.name: set() for each in wrappers}
    for layer, family in families.items():
        for name in inside.keys() & set(_ancestors(layer)):
            inside[name].add(family)
    changes = {}
    for each, wrapper in wrappers.items():
        if wrapper.package and any(family.package == wrapper.package for family in inside[each.name]):
            continue
        synchronised = any(family.kind == "sync" for family in inside[each.name])
        target = SYNC_DATA_PARALLEL if synchronised else DATA_PARALLEL
        if target != class_name(each.module) and (wrapper.package or synchronised == (to == "sync")):
            changes[each] = Change(each.module, target)
    return changes


def _ancestors(layer: Layer) -> Iterator[str]:
    for name in map(str, layer.places):
        while name:
            name = name.rpartition(".")[0]
            yield name


def removable_wrappers(models: Iterable[AnyModule], found: list[FoundModule]) -> dict[Any, Any]:
    """Map each wrapper that gives a whole model a prefix to the child that would take its place."""
    inside = {}
    for module in models:
        while module not in inside and (child := wrapped_child(module)) is not None:
            inside[module] = child
            module = child
    compiled = (each.module for each in found if class_name(each.module) == COMPILED)
    inside |= {module: child for module in compiled if (child := wrapped_child(module)) is not None}
    for each in found:
        if each.module in inside and _adds_to_its_child(each.module):
            raise SbnconvError(
                f"the wrapper {each.name or 'at its top'} has hooks, tensors or modules of its own, which "
                "removing it would lose. Leave --strip-prefix out."
            )
    return inside


def _adds_to_its_child(wrapper: AnyModule) -> bool:
    return has_forward_hooks(wrapper) or sum(len(registry(wrapper, name)) for name in REGISTRIES) > 1


def disarm_wrappers(found: list[FoundModule], module_fields: Collection[str]) -> dict[Any, Any]:
    """Make parallel wrappers call straight through, and return what replaces each compiled one.

    `found` are pickled modules, and `module_fields` the attributes that every torch.nn.Module has.
    """
    substitutes = {}
    for each in found:
        node = each.module
        if (inner := wrapped_child(node)) is None:
            continue
        if class_name(node) != COMPILED:
            settings = tuple(name for name in attributes(node) if name not in module_fields)
            apply_changes([Change(node, DATA_PARALLEL, drop=settings, assign={"device_ids": []})])
        elif not has_forward_hooks(node):
            substitutes[node] = inner
    return substitutes


def home_device(module: AnyModule) -> str | None:
    """Return the device on which a parallel wrapper demands its model. None for other modules.

    It goes by attributes, since subclasses of DataParallel are common and a file does not record bases.
    """
    settings = attributes(module)
    ids = settings.get("device_ids")
    if PARALLEL_CHILD not in children(module) or not isinstance(ids, list) or not ids:
        return None
    source = settings.get("src_device_obj")
    kind = source.args[0] if isinstance(source, Object) and source.args else getattr(source, "type", None)
    kind = kind or settings.get("device_type", "cuda")
    if isinstance(kind, str) and isinstance(ids[0], int) and 0 <= ids[0] < 1 << 16:
        return f"{kind}:{ids[0]}"
    return None


def release_wrapper(node: object, device: str) -> bool:
    """Clear a pickled parallel wrapper's `device_ids` if they demand another device. Says whether it did."""
    if not (isinstance(node, Object) and is_module(node)) or home_device(node) in (None, device):
        return False
    wrapper = wrapper_of(node.class_name)
    if wrapper.replicates if wrapper else "src_device_obj" in node.attributes:
        node.attributes.update(device_ids=[])  # as torch does on a machine without a GPU
    elif wrapper:
        kind, place = device.partition(":")[0], Object(Global("torch", "device"), (device,))
        node.attributes.update(device_ids=None, output_device=None, device_type=kind, device=place)
    return not node.attributes["device_ids"]


def _without_compiled(key: str) -> str:
    """Remove `_orig_mod`, which is never a real child's name, and may stand anywhere."""
    if COMPILED_CHILD not in key:
        return key
    return ".".join(part for part in key.split(".") if part != COMPILED_CHILD)


def prefix_remover(keys: Collection[str]) -> Callable[[str], str]:
    """Make a function that takes the wrappers out of these keys, and out of their modules' paths.

    `module.` is a wrapper's only while every key has it. Otherwise it is a real child.
    """
    plain = [_without_compiled(key) for key in keys]
    prefix = ""
    while plain and all(key.startswith(_PARALLEL, len(prefix)) for key in plain):
        prefix += _PARALLEL

    def remove(key: str) -> str:
        key = _without_compiled(key)
        return "" if prefix.startswith(f"{key}.") else key.removeprefix(prefix)

    return remove


def renamed_keys(keys: Collection[str], remove: Callable[[str], str]) -> dict[str, str]:
    """Give each key its new name, but never two keys one name."""
    owners: dict[str, str] = {}
    for key in keys:
        if owners.setdefault(remove(key), key) != key:
            raise _collision(owners[remove(key)], key)
    return {key: name for name, key in owners.items()}


def strip_prefixes(weights: WeightSet) -> int:
    """Rename a state_dict's keys and `_metadata` in place. Returns how many keys changed."""
    remove = prefix_remover(weights.tensors)
    names = renamed_keys(weights.entries, remove)
    changed = {weights.prefix + old: weights.prefix + new for old, new in names.items() if old != new}
    if not changed:
        # Wrapped and unwrapped copies side by side: saying "nothing to strip" would mislead.
        for key in names:
            if _PARALLEL + key in names:
                raise _collision(_PARALLEL + key, key)
        return 0
    _rename(entries_of(weights.node) or {}, lambda key: changed.get(key, key))

    def rename_module(path: str) -> str:
        if not path.startswith(weights.prefix):
            return path
        return (weights.prefix + remove(path.removeprefix(weights.prefix))).rstrip(".")

    # A wrapper's entry comes before its child's, and so is overwritten by it.
    _rename(weights.metadata or {}, rename_module)
    return len(changed)


def _rename(mapping: dict[object, object], rename: Callable[[str], str]) -> None:
    items = list(mapping.items())
    mapping.clear()
    mapping.update((rename(key) if isinstance(key, str) else key, value) for key, value in items)


def _collision(first: str, second: str) -> SbnconvError:
    return SbnconvError(
        f"without their prefixes the keys {first} and {second} would collide, and one would be lost. "
        "Remove one of them, or pick one model's keys with --key."
    )
