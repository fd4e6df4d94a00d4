"""The autograd function: a backend's four primitives, with one exchange in each direction."""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sbnconv._sync import differentiable
from sbnconv._sync.backend import Backend, Epsilon, Running
from sbnconv._sync.exchange import Exchange
from sbnconv._sync.layout import laid_out_like
from sbnconv._torch_compat import profiler_enabled

_Gradients = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]


class Step(NamedTuple):
    """Everything about one call that has no gradient."""

    backend: Backend
    exchange: Exchange
    eps: Epsilon
    relu: bool


class SyncBatchNormFunction(torch.autograd.Function):
    """`x` is dense with channels on axis 1. `z` has the same shape, type and layout."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        z: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        running: Running,
        step: Step,
    ) -> Tensor:
        with _phase("statistics"):
            packet, prepared = step.backend.statistics(x, running)
        with _phase("exchange"):
            packets = step.exchange.gather(packet, "forward")
        with _phase("normalize"):
            y, saved = step.backend.normalize(
                prepared, packets, z, weight, bias, running, step.eps, step.relu
            )
        if torch.compiler.is_compiling():
            # torch 2.11 would silently drop the gradient of an output that was written in place.
            y = y.clone()
        ctx.step = step
        ctx.save_for_backward(x, weight, bias, y if step.relu else None, *saved)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        # Grad mode is on in a backward pass only under create_graph=True.
        gradients = _differentiable_backward(ctx, dy) if torch.is_grad_enabled() else _backward(ctx, dy)
        wanted = [grad if ctx.needs_input_grad[index] else None for index, grad in enumerate(gradients)]
        return *wanted, None, None


def _backward(ctx: Any, dy: Tensor) -> _Gradients:
    step: Step = ctx.step
    x, weight, bias, relu_output, *saved = ctx.saved_tensors
    with _phase("backward_reduce"):
        local = step.backend.backward_reduce(laid_out_like(dy, x), x, relu_output, tuple(saved), weight, bias)
    # Even if this rank's input needs no gradient, as with an empty stand-in batch: another's may.
    with _phase("backward_exchange"):
        packets = step.exchange.gather(local.packet, "backward")
    dx = None
    if ctx.needs_input_grad[0]:
        with _phase("backward_elementwise"):
            dx = step.backend.backward_elementwise(local.dy, x, packets, tuple(saved))
    return dx, local.dy, local.dweight, local.dbias


def _differentiable_backward(ctx: Any, dy: Tensor) -> _Gradients:
    """Repeats the forward pass under autograd, so that first-order training saves nothing for this."""
    step: Step = ctx.step
    x, weight, bias, relu_output, *_ = ctx.saved_tensors
    with _phase("differentiable_backward"):
        if relu_output is not None:
            dy = dy.masked_fill(relu_output <= 0, 0)
        # Fresh views, or a weight that also produced x would be credited with that path twice.
        x = x.view_as(x).requires_grad_()
        weight, bias = (None if tensor is None else tensor.view_as(tensor) for tensor in (weight, bias))
        wanted = [tensor for tensor in (x, weight, bias) if tensor is not None and tensor.requires_grad]
        y, _ = differentiable.batch_norm(x, weight, bias, step.eps, step.exchange.differentiable_gather)
        found = dict(zip(wanted, torch.autograd.grad(y, wanted, dy, create_graph=True), strict=True))
    return found[x], dy, found.get(weight), found.get(bias)


def _phase(name: str) -> contextlib.AbstractContextManager[Any]:
    """A profiler range, skipped while no profiler runs because it costs as much as a small kernel."""
    if torch.compiler.is_compiling() or not profiler_enabled():
        return contextlib.nullcontext()
    return torch.profiler.record_function(f"sbnconv::{name}")
