"""BatchNorm that runs in training mode, which torch's exporter would write as if it were in eval mode."""

from collections.abc import Callable
from typing import Any

import torch

from sbnconv._torch_compat import argument_names, functional_batch_norm


def layers_in_training(program: torch.export.ExportedProgram) -> list[str]:
    """The modules in which the program updates running statistics."""
    paths = (_innermost_module(node) for node in program.graph.nodes if _updates_statistics(node))
    return list(dict.fromkeys(path or "the model itself" for path in paths))


def translations() -> dict[Any, Callable[..., object]]:
    """For `torch.onnx.export`. In training mode the result does not depend on the running statistics."""
    from onnxscript import opset18
    from onnxscript.function_libs.torch_lib.ops.core import aten_native_batch_norm

    def batch_norm(
        input: Any,
        weight: Any,
        bias: Any,
        running_mean: Any,
        running_var: Any,
        training: bool,
        momentum: float,
        eps: float,
    ) -> tuple[Any, ...]:
        used = (None, None) if training else (running_mean, running_var)
        results = aten_native_batch_norm(input, weight, bias, *used, training, momentum, eps)
        # The exporter renames each result, which it must not do to an initializer.
        return *results, opset18.Identity(running_mean), opset18.Identity(running_var)

    return {functional_batch_norm(): batch_norm}


def _updates_statistics(node: torch.fx.Node) -> bool:
    if node.op != "call_function" or "batch_norm" not in str(node.target):
        return False
    given = dict(zip(argument_names(node.target), node.args, strict=False))
    return bool(given.get("training")) and given.get("running_mean") is not None


def _innermost_module(node: torch.fx.Node) -> str:
    stack = node.meta.get("nn_module_stack")
    return str(list(stack.values())[-1][0]) if stack else ""
