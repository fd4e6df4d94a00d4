"""The autograd function: a backend's four primitives, with one exchange in each direction."""

from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from sbnconv._sync import differentiable
from sbnconv._sync.backend import Backend, Epsilon
from sbnconv._sync.exchange import Exchange
from sbnconv._sync.layout import laid_out
from sbnconv._sync.running import Running
from sbnconv._torch_compat import profiler_enabled

_Gradients = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]  # x, z, weight, bias
_Target = TypeVar("_Target")


class Step(NamedTuple):
    """Everything that calls of one kind have in common."""

    backend: Backend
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
        exchange: Exchange,
    ) -> Tensor:
        ctx.step, ctx.exchange, ctx.contiguous = step, exchange, x.is_contiguous()
        backend, eps, relu = step
        if not exchange.traced and profiler_enabled():
            backend, exchange = _in_ranges(backend), _in_ranges(exchange)
        packet, reusable = backend.statistics(x, running)
        packets = exchange.gather(packet, "forward")
        y, saved = backend.normalize(x, reusable, packets, z, weight, bias, running, eps)
        # Without a residual, x is enough to tell where the ReLU cut.
        ctx.save_for_backward(x, weight, bias, y if relu and z is not None else None, *saved)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # as it is in a backward pass only under create_graph=True
            with torch.profiler.record_function("sbnconv::differentiable_backward"):
                return *_differentiable_backward(ctx, dy), None, None, None
        backend: Backend = ctx.step.backend
        exchange: Exchange = ctx.exchange
        if not exchange.traced and profiler_enabled():
            backend, exchange = _in_ranges(backend), _in_ranges(exchange)
        tensors, needs_grad = ctx.saved_tensors, ctx.needs_input_grad
        (x, weight, bias, y), saved = tensors[:4], tensors[4:]
        # A hook on saved tensors, such as `save_on_cpu`, may hand them back in another layout.
        dy, x = laid_out(dy, ctx.contiguous), laid_out(x, ctx.contiguous)
        if y is not None:
            y = laid_out(y, ctx.contiguous)
        packet, dweight, dbias, masked_dy = backend.backward_reduce(dy, x, y, saved, weight, bias)
        # Even if this rank's input needs no gradient, as with an empty stand-in batch: another's may.
        sums = exchange.sum(packet, "backward")
        if masked_dy is not None:
            dy = masked_dy
        dx = (
            backend.backward_elementwise(dy, masked_dy is not None, x, sums, saved) if needs_grad[0] else None
        )
        return dx, dy if needs_grad[1] else None, dweight, dbias, None, None, None


def _differentiable_backward(ctx: Any, dy: Tensor) -> _Gradients:
    """Repeats the forward pass under autograd, so that first-order training saves nothing for this."""
    step: Step = ctx.step
    x, weight, bias, relu_output, *_ = ctx.saved_tensors
    # Fresh views, or a weight that also produced x would be credited with that path twice.
    x = x.view_as(x).requires_grad_()
    weight, bias = (None if tensor is None else tensor.view_as(tensor) for tensor in (weight, bias))
    wanted = [tensor for tensor in (x, weight, bias) if tensor is not None and tensor.requires_grad]
    y, _ = differentiable.batch_norm(x, weight, bias, step.eps, ctx.exchange.differentiable_gather)
    if step.relu:
        dy = dy.masked_fill((y if relu_output is None else relu_output) <= 0, 0)
    found = dict(zip(wanted, torch.autograd.grad(y, wanted, dy, create_graph=True), strict=True))
    return found[x], dy if ctx.needs_input_grad[1] else None, found.get(weight), found.get(bias)


def _in_ranges(target: _Target) -> _Target:
    """Only while a profiler runs, because each range costs as much as a launch."""
    return cast(_Target, _Ranges(target))


class _Ranges:
    """Calls the methods of `target`, each inside a profiler range."""

    def __init__(self, target: object) -> None:
        self._target = target

    def __getattr__(self, method: str) -> object:
        name = {"gather": "exchange", "sum": "backward_exchange"}.get(method, method)
        return torch.profiler.record_function(f"sbnconv::{name}")(getattr(self._target, method))
