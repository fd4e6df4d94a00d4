"""Visits every node of a tree once, with its dotted path."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

from sbnconv._checkpoint import limits
from sbnconv._checkpoint.tree import (
    COMPILED,
    COMPILED_CHILD,
    NO_STATE,
    ORDERED_DICT,
    REGISTRIES,
    Global,
    Inventory,
    Object,
    Storage,
    Tensor,
    entries_of,
    module_attributes,
)

_NODES = (Object, dict, Storage, Global, tuple, list, set, frozenset)
_MAX_PATH = 4096


def walk(root: Any, enter: Callable[[Any], bool] | None = None, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each container and stand-in under its first path, parents first.

    Args:
        root: Where to start.
        enter: Says whether to look inside a node. Default: always.
        path: The path of `root`.
    """
    return _walk([(path, root)] if isinstance(root, _NODES) else [], enter)


def _walk(roots: list[tuple[str, Any]], enter: Callable[[Any], bool] | None) -> Iterator[tuple[str, Any]]:
    seen: set[int] = set()
    stack: list[tuple[str, Iterator[tuple[str, Any]]]] = [("", iter(roots))]
    while stack:
        parent, remaining = stack[-1]
        for label, node in remaining:
            if id(node) in seen:
                continue
            seen.add(id(node))
            path = f"{parent}.{label}"[:_MAX_PATH] if parent and label else parent or label
            yield path, node
            if (enter is None or enter(node)) and (children := _children(node)):
                if len(stack) > limits.MAX_NESTING:
                    raise limits.too_deep()
                stack.append((path, iter(children)))
                break
        else:
            stack.pop()


def outside_tensors(node: Any) -> bool:
    """Keep `walk` from looking at what each tensor is made of, which makes it several times quicker."""
    return not isinstance(node, Tensor)


def check_sharing(nodes: Iterable[tuple[str, Any]]) -> None:
    """Refuse a walked tree whose modules share enough to make listing them quadratic."""
    seen: set[int] = set()
    repeated = 0
    for _, node in nodes:
        if type(node) is Object and (attributes := module_attributes(node)):
            for members in (attributes, *(entries_of(attributes[name]) for name in REGISTRIES)):
                if members and id(members) in seen:
                    repeated += len(members)
                elif members and node.class_name != COMPILED:  # its dicts may be made up on each call
                    seen.add(id(members))
    if repeated > limits.MAX_SHARED_MEMBERS:
        raise limits.exceeded(
            f"its modules repeat more than {limits.MAX_SHARED_MEMBERS:,} of each other's members"
        )


def take_inventory(nodes: list[tuple[str, Any]]) -> Inventory:
    """List what a tree holds, given its nodes outside tensors as `walk` yields them."""
    inventory = Inventory()
    elaborate = []
    for path, node in nodes:
        if not isinstance(node, Tensor):
            continue
        inventory.tensors.append((path, node))
        if _is_bare(node):
            inventory.storages.setdefault(node.args[0], f"{path}.0" if path else "0")
            inventory.imports.setdefault(node.func.path, path)
            inventory.imports.setdefault(ORDERED_DICT.path, path)
        else:
            elaborate.append((path, node))
    for path, node in chain(nodes, _walk(elaborate, None)):
        if type(node) is Global:
            inventory.imports.setdefault(node.path, path)
        elif type(node) is Storage:
            inventory.storages.setdefault(node, path)
    return inventory


def _is_bare(tensor: Tensor) -> bool:
    """Whether it holds only its storage, numbers and no hooks, as nearly every tensor does."""
    args = tensor.args
    if len(args) != 6 or tensor.form != "dense" or type(args[0]) is not Storage or type(args[4]) is not bool:
        return False
    hooks = args[5]
    if type(hooks) is not Object or hooks.args or hooks.class_name != ORDERED_DICT.path:
        return False
    return type(args[2]) is tuple and not (_is_filled(tensor) or _is_filled(hooks))


def _is_filled(node: Object) -> bool:
    return bool(node.kwargs or node.items or node.entries or node.finishers or node.state is not NO_STATE)


def tensors_in(root: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor once. The parts of a sparse tensor or a Parameter do not count apart."""
    for found, node in walk(root, outside_tensors, path):
        if isinstance(node, Tensor):
            yield found, node


def count_devices(root: Any) -> dict[str, int]:
    return dict(Counter(tensor.device for _, tensor in tensors_in(root)))


def key_text(key: Any) -> str:
    """Spell a mapping's key as part of a path."""
    if isinstance(key, str):
        return key
    simple = key is None or isinstance(key, float) or (isinstance(key, int) and key.bit_length() < 128)
    return str(key) if simple else f"<{type(key).__name__}>"


def _children(node: Any) -> list[tuple[str, Any]]:
    """List the containers and stand-ins that `node` holds, each with its label."""
    if isinstance(node, Object):
        return _parts(node)
    if isinstance(node, dict):
        children, keys = [], []
        for key, value in node.items():
            if isinstance(value, _NODES):
                label = key if type(key) is str else key_text(key)
                # Without torch.nn.Module's registries, paths read like state_dict keys.
                children.append(("" if label in REGISTRIES else label[:_MAX_PATH], value))
            if type(key) is not str and isinstance(key, _NODES):
                keys.append(("<key>", key))
        return children + keys
    if isinstance(node, (Storage, Global)):
        return []
    return [(str(index), value) for index, value in enumerate(node) if isinstance(value, _NODES)]


def _parts(node: Object) -> list[tuple[str, Any]]:
    parts = [("", node.func)] if isinstance(node.func, _NODES) else []
    if args := node.args:
        if isinstance(node, Tensor) and node.view and node.view.storage is args[0] and len(args) < 10:
            # Its offset, size and stride are known to be numbers, though the size may be a `torch.Size`.
            parts += [("0", args[0])] if type(args[2]) is tuple else [("0", args[0]), ("2", args[2])]
            parts += [(str(at), args[at]) for at in range(4, len(args)) if isinstance(args[at], _NODES)]
        elif node.class_name == COMPILED and isinstance(args[0], _NODES):
            parts += [(COMPILED_CHILD, args[0]), ("", args)]
        elif isinstance(held := args[0] if len(args) == 1 else args, _NODES):
            parts.append(("", held))
    if _is_filled(node):
        fillings = (node.kwargs, node.items, node.entries, node.state, node.finishers)
        parts += [("", part) for part in fillings if isinstance(part, _NODES)]
    return parts
