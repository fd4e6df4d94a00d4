"""A copy of a model that needs nothing of sbnconv's, and in which folds can be made and unmade."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import fx, nn
from torch.nn import functional

from sbnconv import nn as bundled
from sbnconv._errors import CannotRun, SbnconvError, describe
from sbnconv._fold_torch.plan import Fold
from sbnconv._layers import (
    Change,
    Goal,
    Layer,
    Usage,
    apply_changes,
    class_path,
    decide,
    find_layers,
    find_modules,
    unwrap,
)
from sbnconv._onnx import Array
from sbnconv._runtime.state import tensors_of, unshadowed


class ModelCopy:
    """Make it before the model's runner is opened, so that it holds nothing that the runs leave behind.

    A module is replaced by changing its class and contents, so every reference to it follows.
    """

    def __init__(self, model: nn.Module) -> None:
        # The old weight norm and pruning leave computed tensors, which `deepcopy` refuses.
        memo: dict[int, Any] = {id(each): each.detach().clone() for each in tensors_of(model) if each.grad_fn}
        # Eval mode needs no process group, and none can be copied.
        memo |= {id(layer.attributes.get("process_group")): None for layer in find_layers({"": model})}
        try:
            with torch.inference_mode(False):
                for found in reversed(find_modules({"": model})):
                    if (inner := unwrap(found.module)) is not found.module:
                        memo[id(found.module)] = copy.deepcopy(inner, memo)
                self.module: nn.Module = copy.deepcopy(model, memo)
        except Exception as error:  # The user's attributes can raise anything.
            raise SbnconvError(
                f"the model cannot be copied ({describe(error)}). Remove what copy.deepcopy refuses from it."
            ) from error
        self._model, self._copies = model, memo
        self._before: dict[nn.Module, tuple[type[nn.Module], dict[str, Any]]] = {}
        with unshadowed(self.module):
            self.module.eval()
        for child in nn.Module.modules(self.module):
            if type(child) is bundled.DataParallel:
                apply_changes([Change(child, class_path(nn.DataParallel))])

    def require_independence(self, run: Callable[[], object]) -> None:
        """Refuse a copy that calls the model's own modules when it is run, as it does through a closure."""

        def refuse(name: str, *_: object) -> None:
            raise SbnconvError(
                f"a copy of the model still calls the original's {name}, probably through a lambda or a "
                "closure. Make that function a method."
            )

        with ExitStack() as stack, suppress(CannotRun):
            for name, module in nn.Module.named_modules(self._model):
                if not isinstance(module, torch.jit.ScriptModule):
                    stack.enter_context(module.register_forward_pre_hook(partial(refuse, name)))
            run()

    def replace_bundled_layers(self, usages: Mapping[nn.Module, Usage]) -> None:
        """Give each bundled layer its counterpart in torch. Call it before making any fold."""
        seen = {self._copies.get(id(module)): usage for module, usage in usages.items()}
        for layer in find_layers({"": self.module}):
            if layer.family is None or layer.family.kind != "sync":
                continue
            usage = seen.get(layer.module, Usage())
            if isinstance(change := decide(layer, Goal("plain"), usage), Change):
                apply_changes([change])
            elif not layer.has_own_forward:
                _become(layer.module, _spelled_out(layer, usage))

    def set_folds(self, folds: Sequence[Fold]) -> None:
        """Make exactly these folds."""
        for module, (cls, attributes) in self._before.items():
            module.__class__, module.__dict__ = cls, attributes
        self._before.clear()
        with torch.inference_mode(False):
            for fold in folds:
                for original, (weight, bias) in fold.weights.items():
                    module = self._changing(original)
                    like = module._parameters["weight"]
                    module._parameters = {
                        **module._parameters,
                        "weight": _parameter(weight, like),
                        "bias": _parameter(bias, like),
                    }
                held = [self._copies.get(id(each), each) for each in fold.activations] or [nn.Identity()]
                _become(self._changing(fold.layer), held[0] if len(held) == 1 else nn.Sequential(*held))

    def _changing(self, original: nn.Module) -> nn.Module:
        module: nn.Module = self._copies[id(original)]
        self._before.setdefault(module, (type(module), dict(vars(module))))
        return module


def _become(module: nn.Module, other: nn.Module) -> None:
    module.__class__, module.__dict__ = type(other), {**vars(other), "training": False}


def _parameter(array: Array, like: Any) -> nn.Parameter:
    is_bfloat16 = like.dtype == torch.bfloat16  # torch cannot read numpy's
    tensor = torch.from_numpy(array.astype("float32") if is_bfloat16 else array)
    # A weight keeps its memory format.
    empty = torch.empty_like(like) if like.shape == tensor.shape else like.new_empty(tensor.shape)
    return nn.Parameter(empty.detach().copy_(tensor), like.requires_grad)


def _spelled_out(layer: Layer, usage: Usage) -> fx.GraphModule:
    """Write a bundled layer's eval mode in torch's functions, where no class of torch's does the same."""
    module, graph = layer.module, fx.Graph()
    y = graph.placeholder("input")
    z = graph.placeholder("z") if usage.residual else None
    if module.channel_last:
        y = graph.call_method("movedim", (y, -1, 1))
    roles = ("running_mean", "running_var", "weight", "bias")
    tensors = [graph.get_attr(role) if role in layer.tensors else None for role in roles]
    y = graph.call_function(functional.batch_norm, (y, *tensors, not layer.has_statistics, 0.0, module.eps))
    if module.channel_last:
        y = graph.call_method("movedim", (y, 1, -1))
    if z is not None:
        y = graph.call_function(torch.add, (y, z))
    if module.fuse_relu:
        y = graph.call_function(torch.relu, (y,))
    for name in ("drop", "act"):
        if name in module._modules:
            y = graph.call_module(name, (y,))
    graph.output(y)
    spelled = fx.GraphModule(module, graph, "BatchNorm")
    vars(spelled).update({name: hooks for name, hooks in vars(module).items() if "hook" in name})
    return spelled
