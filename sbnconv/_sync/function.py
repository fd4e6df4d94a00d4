"""The autograd function: a backend's four primitives, with one exchange in each direction."""

from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from sbnconv._sync.backend import Backend, State
from sbnconv._sync.exchange import Exchange
from sbnconv._sync.identity import raise_if_mixed
from sbnconv._sync.layout import laid_out
from sbnconv._sync.moments import differentiable_batch_norm
from sbnconv._sync.running import UNTRACKED
from sbnconv._torch_compat import profiler_enabled

_Gradients = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]  # x, z, weight, bias
_Target = TypeVar("_Target")


class StepContext(NamedTuple):
    """What a call needs besides the tensors that have gradients."""

    backend: Backend
    exchange: Exchange
    state: State
    relu: bool


class SyncBatchNormFunction(torch.autograd.Function):
    """`x` is dense with channels on axis 1. `z` has the same shape, type and layout."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, z: Tensor | None, weight: Tensor | None, bias: Tensor | None, call: StepContext
    ) -> Tensor:
        backend, exchange, state, relu = call
        ctx.settings = backend, exchange, state.eps, relu, x.is_contiguous()
        eager = not exchange.traced
        if not eager:  # A compiler follows only the tensors that it was given as arguments.
            state = State(weight, bias, state.running, state.eps)
        elif profiler_enabled():
            backend, exchange = _in_ranges(backend), _in_ranges(exchange)
        packet, reusable = backend.statistics(x, call.exchange.tag)
        y, saved = backend.normalize(x, z, exchange.gather(packet, "forward"), state, reusable)
        if eager:
            raise_if_mixed()
        # Without a residual, x is enough to tell where the ReLU cut.
        ctx.save_for_backward(x, weight, bias, y if relu and z is not None else None, *saved)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # as it is in a backward pass only under create_graph=True
            with torch.profiler.record_function("sbnconv::differentiable_backward"):
                return *_differentiable_backward(ctx, dy), None
        backend, exchange, _, _, contiguous = ctx.settings
        tensors, needs_grad, eager = ctx.saved_tensors, ctx.needs_input_grad, not exchange.traced
        x, y, saved = tensors[0], tensors[3], tensors[4:]
        if eager:
            if profiler_enabled():
                backend, exchange = _in_ranges(backend), _in_ranges(exchange)
            # A hook on saved tensors, such as `save_on_cpu`, may hand them back in another layout.
            dy, x = laid_out(dy, contiguous), laid_out(x, contiguous)
            y = None if y is None else laid_out(y, contiguous)
        packet, dweight, dbias, masked_dy = backend.backward_reduce(dy, x, y, saved)
        # Even if this rank's input needs no gradient, as with an empty stand-in batch: another's may.
        sums = exchange.sum(packet, "backward")
        masked = masked_dy is not None
        dy = masked_dy if masked else dy
        dx = backend.backward_elementwise(dy, masked, x, sums, saved) if needs_grad[0] else None
        if eager:
            raise_if_mixed()
        return dx, dy if needs_grad[1] else None, dweight, dbias, None


def _differentiable_backward(ctx: Any, dy: Tensor) -> _Gradients:
    """Repeat the forward pass under autograd, so that first-order training saves nothing for this."""
    _, exchange, eps, relu, _ = ctx.settings
    x, weight, bias, relu_output, *_ = ctx.saved_tensors
    # Fresh views, or a weight that also produced x would be credited with that path twice.
    x = x.view_as(x).requires_grad_()
    weight, bias = (None if tensor is None else tensor.view_as(tensor) for tensor in (weight, bias))
    wanted = [tensor for tensor in (x, weight, bias) if tensor is not None and tensor.requires_grad]
    y, _ = differentiable_batch_norm(x, State(weight, bias, UNTRACKED, eps), exchange.differentiable_gather)
    if relu:
        dy = dy.masked_fill((y if relu_output is None else relu_output) <= 0, 0)
    found = dict(zip(wanted, torch.autograd.grad(y, wanted, dy, create_graph=True), strict=True))
    return found[x], dy if ctx.needs_input_grad[1] else None, found.get(weight), found.get(bias)


def _in_ranges(target: _Target) -> _Target:
    """Wrap only while a profiler runs, because each range costs as much as a launch."""
    return cast(_Target, _Ranges(target))


class _Ranges:
    """Calls the methods of `target`, each inside a profiler range."""

    def __init__(self, target: object) -> None:
        self._target = target

    def __getattr__(self, method: str) -> object:
        name = {"gather": "exchange", "sum": "backward_exchange"}.get(method, method)
        return torch.profiler.record_function(f"sbnconv::{name}")(getattr(self._target, method))
