"""Builds a model without drawing its random weights, which is most of the time that building takes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

# The in-place steps of torch's and timm's initialisers.
_INITIALISERS = frozenset(
    {"normal_", "uniform_", "kaiming_uniform_", "trunc_normal_", "erfinv_", "mul_", "add_", "clamp_"}
)


class BlankParameters(TorchFunctionMode):
    """Inside this context, parameters keep whatever their memory held. Buffers are set as usual.

    Such a model is good for its keys and shapes, or for weights that are then loaded strictly.
    """

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in _INITIALISERS:
            target = args[0] if args else kwargs.get("tensor")
            if isinstance(target, torch.nn.Parameter):
                return target
        return func(*args, **kwargs)
