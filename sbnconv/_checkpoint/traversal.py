"""Visits every node of a tree once, with its dotted path."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from sbnconv._checkpoint import limits
from sbnconv._checkpoint.pickled_modules import COMPILED, COMPILED_CHILD, REGISTRIES, module_attributes
from sbnconv._checkpoint.tree import NO_STATE, Global, Object, Storage, Tensor, entries_of

_NODES = (dict, list, tuple, set, frozenset, Object, Global, Storage)
_LONGEST_PATH = 4096


def walk(
    root: Any, enter: Callable[[Any], bool] = lambda _: True, path: str = ""
) -> Iterator[tuple[str, Any]]:
    """Each container and stand-in under its first path, parents first, inside nodes that `enter` accepts."""
    seen: set[int] = set()
    stack: list[tuple[str, Iterator[tuple[str, Any]]]] = [(path, iter([("", root)]))]
    while stack:
        parent, remaining = stack[-1]
        for label, node in remaining:
            if not isinstance(node, _NODES) or id(node) in seen:
                continue
            seen.add(id(node))
            path = (f"{parent}.{label}" if parent and label else parent or label)[:_LONGEST_PATH]
            yield path, node
            if enter(node):
                if len(stack) > limits.NESTING:
                    raise limits.too_deep()
                stack.append((path, _children(node)))
                break
        else:
            stack.pop()


def check_limits(root: Any) -> None:
    """Refuse a tree that is too deep, or whose modules share enough to make listing them quadratic."""
    seen: set[int] = set()
    repeated = 0
    for _, node in walk(root):
        if attributes := module_attributes(node):
            for members in (attributes, *(entries_of(attributes[name]) for name in REGISTRIES)):
                if members and id(members) in seen:
                    repeated += len(members)
                elif members and node.class_name != COMPILED:  # its dicts may be made up on each call
                    seen.add(id(members))
    if repeated > limits.SHARED_MEMBERS:
        raise limits.exceeded(
            f"its modules repeat more than {limits.SHARED_MEMBERS:,} of each other's members"
        )


def tensors_in(root: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """Each tensor once. The parts of a sparse tensor, or the inside of a Parameter, do not count apart."""
    for found, node in walk(root, lambda node: not isinstance(node, Tensor), path):
        if isinstance(node, Tensor):
            yield found, node


def count_devices(root: Any) -> dict[str, int]:
    return dict(Counter(tensor.device for _, tensor in tensors_in(root)))


def key_text(key: Any) -> str:
    """A mapping's key as part of a path."""
    if isinstance(key, str):
        return key
    simple = key is None or isinstance(key, float) or (isinstance(key, int) and key.bit_length() < 128)
    return str(key) if simple else f"<{type(key).__name__}>"


def _children(node: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(node, dict):
        for key, value in node.items():
            if isinstance(value, _NODES):
                label = key_text(key)
                # Without torch.nn.Module's registries, paths read like state_dict keys.
                yield ("" if label in REGISTRIES else label[:_LONGEST_PATH]), value
        yield from (("<key>", key) for key in node if not isinstance(key, str))
    elif isinstance(node, Object):
        yield "", node.func
        if node.args and node.class_name == COMPILED:
            yield COMPILED_CHILD, node.args[0]
        yield "", node.args[0] if len(node.args) == 1 else node.args
        for part in (node.kwargs, node.items, node.entries, node.state, node.finishers):
            if part is not NO_STATE:
                yield "", part
    elif not isinstance(node, Global | Storage):
        yield from ((str(index), value) for index, value in enumerate(node) if isinstance(value, _NODES))
