"""Runs a model on an example to see how its layers are called, and leaves no trace."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch

from sbnconv._errors import SbnconvError, describe
from sbnconv._layers import Usage, find_layers, unwrap
from sbnconv._run import preserved_state
from sbnconv._torch_compat import pytree


def observe(
    model: torch.nn.Module, layers: Sequence[torch.nn.Module], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Usage]:
    """How each of `layers` is called when `model` runs on these arguments."""
    usage = dict.fromkeys(layers, Usage())

    def record(layer: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
        seen = usage[layer]
        usage[layer] = Usage(seen.ndims | {tensors[0].dim()}, seen.residual or len(tensors) > 1)

    def run() -> None:
        # An in-place first operation must not reach the caller's tensors.
        own_args, own_kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, (tuple(args), dict(kwargs)))
        unwrap(model)(*own_args, **own_kwargs)

    with preserved_state(model), torch.no_grad(), ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(record, with_kwargs=True))
        for module in model.modules():
            module.training = False
        try:
            run()
        except Exception as error:
            raise SbnconvError(
                f"the model does not run on the example input ({describe(error)}). Check its shape and dtype."
            ) from error
        if not all(seen.ndims for seen in usage.values()):
            # Auxiliary heads run only in training. The norms stay in eval, so that nothing communicates.
            norms = {layer.module for layer in find_layers({"": model})}
            for module in model.modules():
                module.training = module not in norms
            with suppress(Exception):  # training may want targets; what was reached by then still counts
                run()
    return [usage[layer] for layer in layers]
