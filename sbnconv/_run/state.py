"""Lets a model be run, cast or traced, and then puts everything back."""

import random
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch

from sbnconv._errors import SbnconvError
from sbnconv._run.shadows import unshadowed


@contextmanager
def preserved_state(module: torch.nn.Module, device: torch.device | str | None = None) -> Iterator[None]:
    """Give the module copies of its tensors, and afterwards undo whatever was done to it.

    Values, gradients, modes, hooks, attributes that a forward cached, and the random state all return.
    A deep copy would fail on process groups and weight norm, and leave hooks bound to the old model.

    Args:
        module: The model, which no other thread may use meanwhile.
        device: Where to put the copies. By default each stays where its tensor is.
    """
    with unshadowed(module), _restoring_everything(module, device):
        yield


@contextmanager
def _restoring_everything(module: torch.nn.Module, device: torch.device | str | None) -> Iterator[None]:
    tensors = tensors_of(module)
    if any(torch.nn.parameter.is_lazy(tensor) for tensor in tensors):
        raise SbnconvError("the model has lazy modules, and so tensors without values. Run it once first.")
    if device is not None and any(tensor.is_meta for tensor in tensors):
        raise SbnconvError("the model has tensors without values. Load its weights first.")
    modes = [(child, child.training) for child in module.modules() if hasattr(child, "training")]
    learnt = [(parameter, parameter.requires_grad) for parameter in module.parameters()]
    attributes = [vars(child) for child in module.modules()]
    caches = (value for own in attributes for value in own.values() if isinstance(value, dict | list | set))
    containers: list[tuple[Any, Any]] = [(each, each.copy()) for each in (*attributes, *caches)]
    devices = {tensor.device for tensor in tensors} if device is None else {torch.device(device)}
    try:
        with _without_gradients(tensors), restoring_data(tensors), _forked_random_state(devices):
            for tensor in tensors:
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data = tensor.detach().to(device or tensor.device, copy=True)
            yield
    finally:
        for container, contents in containers:
            if isinstance(container, list):
                container[:] = contents
            elif isinstance(container, set) or not _has_same_items(container, contents):
                container.clear()
                container.update(contents)
        for child, training in modes:  # TorchScript keeps the flag outside `vars`.
            child.training = training
        for parameter, requires_grad in learnt:  # A model's own train() or eval() may freeze some.
            if parameter.requires_grad != requires_grad:
                parameter.requires_grad = requires_grad


def held_in_eval(model: torch.nn.Module, modules: Collection[torch.nn.Module]) -> set[torch.nn.Module]:
    """Those in eval mode in a training model. A model in eval mode is asked what its train() would leave."""
    if model.training:
        return {module for module in modules if not module.training}
    with preserved_state(model):
        with suppress(Exception):  # The model's own train() may refuse.
            model.train()
        return {module for module in modules if model.training and not module.training}


def tensors_of(module: torch.nn.Module) -> list[torch.Tensor]:
    """Parameters, buffers and tensors held as plain attributes, each once."""
    loose = (value for child in module.modules() for value in vars(child).values())
    found = (*module.parameters(), *module.buffers(), *loose)
    return list({id(tensor): tensor for tensor in found if isinstance(tensor, torch.Tensor)}.values())


@contextmanager
def restoring_data(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """Swapping `.data` keeps each tensor's identity, and so ties, optimisers and scripted modules."""
    saved = [tensor.data for tensor in tensors]
    try:
        yield
    finally:
        for tensor, data in zip(tensors, saved, strict=True):
            tensor.data = data


@contextmanager
def _without_gradients(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """torch.export fails on a gradient that is not of its tensor's type and device."""
    # One that does not fit even now could not be put back.
    saved = [
        (tensor, grad)
        for tensor in tensors
        if tensor.is_leaf
        and (grad := tensor.grad) is not None
        and (grad.dtype, grad.device, grad.shape) == (tensor.dtype, tensor.device, tensor.shape)
    ]
    try:
        for tensor, _ in saved:
            tensor.grad = None
        yield
    finally:
        for tensor, grad in saved:
            tensor.grad = grad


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
