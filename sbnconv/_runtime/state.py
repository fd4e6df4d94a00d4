"""Lets a model be run, cast or traced, and then puts everything back.

Nothing here assigns `.data`: that drops a parameter's gradient accumulator, where DDP keeps its hook. A deep
copy would fail on process groups and weight norm, and leave hooks bound to the old model.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch.nn import Module, Parameter

from sbnconv._errors import SbnconvError

# The methods of a module that sbnconv and torch's exporters call.
_METHODS = (
    *("modules", "children", "parameters", "buffers", "train", "eval", "apply", "state_dict"),
    *("named_modules", "named_children", "named_parameters", "named_buffers"),
)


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
    slots = list(_slots(module))
    tensors = [tensor for _, _, tensor in slots]
    if any(map(torch.nn.parameter.is_lazy, tensors)):
        raise SbnconvError("the model has lazy modules, and so tensors without values. Run it once first.")
    if device is not None and any(tensor.is_meta for tensor in tensors):
        raise SbnconvError("the model has tensors without values. Load its weights first.")
    modes = [(child, child.training) for child in Module.modules(module) if hasattr(child, "training")]
    containers = [(each, each.copy()) for each in _containers(module)]
    devices = {tensor.device for tensor in tensors} if device is None else {torch.device(device)}

    def copy(tensor: torch.Tensor) -> torch.Tensor | None:
        if _is_sharded(tensor) or (isinstance(tensor, Parameter) and not parameters):
            return None
        return tensor.to(device or tensor.device, copy=True)

    try:
        replace_tensors(module, copy)
        with _forked_random_state(devices):
            yield
    finally:
        for container, contents in containers:
            if isinstance(container, list):
                container[:] = contents
            elif isinstance(container, set) or not _has_same_items(container, contents):
                container.clear()
                container.update(contents)
        # TorchScript keeps these two outside `vars`.
        for container, key, tensor in slots:
            if not isinstance(container, dict | list):
                container[key] = tensor
        for child, training in modes:
            child.training = training


def replace_tensors(module: Module, change: Callable[[torch.Tensor], torch.Tensor | None]) -> None:
    """Put `change(tensor)` wherever the module holds a tensor, unless it is None. Tied tensors stay tied."""
    replacements: dict[int, torch.Tensor | None] = {}
    with torch.inference_mode(False), torch.no_grad():
        for container, key, tensor in list(_slots(module)):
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


def _containers(module: Module) -> Iterator[Any]:
    """Each module's attributes, and the dicts, lists and sets among them, which include its registries."""
    for child in Module.modules(module):
        yield vars(child)
        yield from (value for value in vars(child).values() if isinstance(value, dict | list | set))


def _slots(module: Module) -> Iterator[tuple[Any, Any, torch.Tensor]]:
    """Each place that holds a tensor: a container, a key in it, and the tensor."""
    scripted = (child for child in Module.modules(module) if isinstance(child, torch.jit.ScriptModule))
    registries = (registry for child in scripted for registry in (child._parameters, child._buffers))
    for container in (*_containers(module), *registries):
        if not isinstance(container, set):
            items = enumerate(container) if isinstance(container, list) else container.items()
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
