"""Lets a model be run, cast or traced, and then puts everything back.

Nothing here assigns `.data`: that drops a parameter's gradient accumulator, where DDP keeps its hook. A deep
copy would fail on process groups and weight norm, and leave hooks bound to the old model.
"""

import pickle
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.nn import Module, Parameter

from sbnconv._errors import SbnconvError
from sbnconv._text import join_path

# The methods of a module that sbnconv and torch's exporters call.
_METHODS = (
    *("modules", "children", "parameters", "buffers", "train", "eval", "apply", "state_dict"),
    *("named_modules", "named_children", "named_parameters", "named_buffers"),
)
# How far below a module's attributes to look for state, as in `self.tracker.history[0]`.
_MAX_DEPTH = 2
# Objects of these packages, such as a logger or a trainer, hold none of a model's state.
_NO_STATE = {*sys.stdlib_module_names, "torch", "lightning", "pytorch_lightning"}
_CONTAINERS, _LEAVES = (dict, list, set, deque), (int, float, str, tuple, Module)

Slot = tuple[Any, Any, torch.Tensor]  # a container, a key in it, and the tensor there


@contextmanager
def isolated(
    module: Module, device: torch.device | str | None = None, *, parameters: bool = True
) -> Iterator[None]:
    """Give the module new tensors with the same values, and afterwards undo whatever was done to it.

    Its own tensors, modes, hooks, attributes that a forward cached, and the random state all return.

    Args:
        module: The model, which no other thread may use meanwhile.
        device: Where to put the copies. By default each stays where its tensor is.
        parameters: Whether to copy those too. Without that, a write into one is not undone.
    """
    containers = [each for _, each in _containers(module)]
    slots = list(_slots(module, containers))
    tensors = [tensor for _, _, tensor in slots]
    if any(map(torch.nn.parameter.is_lazy, tensors)):
        raise SbnconvError("the model has lazy modules, and so tensors without values. Run it once first.")
    if device is not None and any(tensor.is_meta for tensor in tensors):
        raise SbnconvError("the model has tensors without values. Load its weights first.")
    modes = [(child, child.training) for child in Module.modules(module) if hasattr(child, "training")]
    before: list[Any] = [
        each.copy() if each else {} for each in containers
    ]  # Most are a module's empty hooks.
    devices = {tensor.device for tensor in tensors} if device is None else {torch.device(device)}

    def copy(tensor: torch.Tensor) -> torch.Tensor | None:
        if _is_sharded(tensor) or (isinstance(tensor, Parameter) and not parameters):
            return None
        return tensor.to(device or tensor.device, copy=True)

    try:
        _replace(slots, copy)
        with _forked_random_state(devices):
            yield
    finally:
        for container, contents in zip(containers, before, strict=True):
            if not (container or contents):
                continue
            if isinstance(container, list | deque):
                container.clear()
                container.extend(contents)
            elif isinstance(container, set) or not _has_same_items(container, contents):
                container.clear()
                container.update(contents)
        # TorchScript keeps these two outside `vars`.
        for container, key, tensor in slots:
            if not isinstance(container, dict | list | deque):
                container[key] = tensor
        for child, training in modes:
            child.training = training


def replace_tensors(module: Module, change: Callable[[torch.Tensor], torch.Tensor | None]) -> None:
    """Put `change(tensor)` wherever the module holds a tensor, unless it is None. Tied tensors stay tied."""
    _replace(list(_slots(module)), change)


def _replace(slots: list[Slot], change: Callable[[torch.Tensor], torch.Tensor | None]) -> None:
    replacements: dict[int, torch.Tensor | None] = {}
    with torch.inference_mode(False), torch.no_grad():
        for container, key, tensor in slots:
            if id(tensor) not in replacements:
                new = change(tensor)
                if new is not None and isinstance(tensor, Parameter):
                    new = Parameter(new, tensor.requires_grad)
                    vars(new).update(vars(tensor))
                replacements[id(tensor)] = new
            if replacements[id(tensor)] is not None:
                container[key] = replacements[id(tensor)]


def tensors_of(module: Module) -> list[torch.Tensor]:
    """List parameters, buffers and tensors held as plain attributes, each once."""
    return list({id(tensor): tensor for _, _, tensor in _slots(module)}.values())


def attributes_of(module: Module) -> dict[str, object]:
    """Collect, by dotted name, all that `isolated` puts back. Tensors are not copied."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()
    found: dict[str, object] = {"the random state": pickle.dumps(states)}
    for name, container in _containers(module):
        found |= {join_path(name, str(key)): value for key, value in _items(container)}
    return found | dict(Module.named_buffers(module))


def changed_attributes(module: Module, before: dict[str, object]) -> list[str]:
    """Name what differs from `attributes_of(module)` as it was ahead of the present `isolated` block."""

    def is_same(old: object, new: object) -> bool:
        if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor) and old is not new:
            return old.layout != torch.strided or old.is_meta or torch.equal(old, new)
        return old is new or (
            isinstance(old, int | float | str | bytes) and type(old) is type(new) and old == new
        )

    now = attributes_of(module)
    return [name for name in now | before if not is_same(before.get(name), now.get(name))]


@contextmanager
def unshadowed(model: Module) -> Iterator[None]:
    """Let an attribute such as `self.modules`, which hides a method, exist only while the model runs."""
    shadows = [
        (vars(child), name, value)
        for child in Module.modules(model)
        for name, value in vars(child).items()
        if name in _METHODS and not callable(value)
    ]
    if not shadows:
        yield
        return

    def hide(*_: object) -> None:
        for attributes, name, _value in shadows:
            attributes.pop(name, None)

    def show(*_: object) -> None:
        for attributes, name, value in shadows:
            attributes[name] = value

    hide()
    try:
        with model.register_forward_pre_hook(show), model.register_forward_hook(hide, always_call=True):
            yield
    finally:
        show()


def _containers(module: Module) -> Iterator[tuple[str, Any]]:
    """Each module's attributes, and the containers below them, which include its registries, by name."""
    pending = [(name, vars(child), 0) for name, child in Module.named_modules(module)]
    seen = set()
    for name, container, depth in pending:
        if id(container) not in seen:
            seen.add(id(container))
            yield name, container
            for key, value in _items(container) if container and depth < _MAX_DEPTH else ():
                if (inner := _as_container(value)) is not None:
                    is_unnamed = not inner or key in ("_parameters", "_buffers", "_modules")
                    pending.append((name if is_unnamed else join_path(name, str(key)), inner, depth + 1))


def _as_container(value: object) -> Any:
    """A container itself, or the attributes of a helper object. Data sets have a length, and are none."""
    if isinstance(value, _CONTAINERS):
        return value
    if value is None or isinstance(value, _LEAVES):
        return None
    if type(value).__module__.partition(".")[0] in _NO_STATE and not isinstance(value, SimpleNamespace):
        return None
    is_helper = not isinstance(value, type) and not hasattr(type(value), "__len__")
    return getattr(value, "__dict__", None) if is_helper else None


def _items(container: Any) -> Iterable[tuple[Any, Any]]:
    return container.items() if hasattr(container, "items") else enumerate(container)


def _slots(module: Module, containers: Iterable[Any] = ()) -> Iterator[Slot]:
    """Find each place that holds a tensor. `containers` are the module's, if they are at hand."""
    scripted = (child for child in Module.modules(module) if isinstance(child, torch.jit.ScriptModule))
    registries = (registry for child in scripted for registry in (child._parameters, child._buffers))
    for container in (*filter(None, containers or (each for _, each in _containers(module))), *registries):
        if not isinstance(container, set):
            items = _items(container)
            yield from ((container, key, value) for key, value in items if isinstance(value, torch.Tensor))


def _is_sharded(tensor: torch.Tensor) -> bool:
    """FSDP swaps these itself, and would adopt a copy for good."""
    return (
        hasattr(tensor, "device_mesh")
        or hasattr(tensor, "_fsdp_flattened")
        or hasattr(tensor, "_is_flat_param")
    )


def _has_same_items(first: dict[Any, Any], second: dict[Any, Any]) -> bool:
    return list(first) == list(second) and all(first[key] is second[key] for key in first)


@contextmanager
def _forked_random_state(devices: set[torch.device]) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(torch.random.fork_rng([]))
        for device in devices:
            if device.type not in ("cpu", "meta"):
                stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
        yield
