"""The four primitives as registered operators, `torch.ops.sbnconv.*`, which is how torch.compile sees them.

The compiler keeps each as one call, so a compiled model runs the same backend as an eager one, and the
float64 of the packets is never inlined into a kernel over activations. The backend is chosen when the
graph runs, because that depends on sizes and on the self-check. The exchanges stay in the graph.

The operators take any layout, so Inductor can keep the channels-last memory that it gives convolutions.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from sbnconv._sync import groups, selection
from sbnconv._sync.backend import Backend, Epsilon, KernelSignature, Reduction, Saved, State, Table
from sbnconv._sync.exchange import guard_join
from sbnconv._sync.identity import raise_if_mixed
from sbnconv._sync.layout import accumulator_dtype, dense, laid_out, wire_dtype
from sbnconv._sync.running import Running, is_recomputation
from sbnconv._torch_compat import outputs_of_running_node

_beside_eager: set[float] = set()  # the tags of layers that another rank last ran without compiling


class Registered(NamedTuple):
    """The `Backend` of a graph that is being traced."""

    call: str  # the backend's name and the signature: an operator takes no objects
    is_world: bool
    gradients: tuple[bool, bool]  # whether there is a weight, and a bias

    @classmethod
    def of(cls, backend_name: str, signature: KernelSignature, is_world: bool) -> "Registered":
        call = " ".join([backend_name, *[str(field) for field in signature]])
        return cls(call, is_world, (signature.weight is not None, signature.bias is not None))

    def statistics(self, x: Tensor, tag: Tensor) -> tuple[Tensor, Saved]:
        return torch.ops.sbnconv.statistics(x, -tag, self.is_world, self.call), ()

    def normalize(
        self, x: Tensor, z: Tensor | None, packets: Tensor, state: State, reusable: Saved
    ) -> tuple[Tensor, Saved]:
        numbers = (state.running.momentum, state.eps.value, state.eps.clamp)
        y, table = torch.ops.sbnconv.normalize(x, z, packets, *state.vectors(), *numbers, self.call)
        return y, (table,)

    def backward_reduce(self, dy: Tensor, x: Tensor, y: Tensor | None, saved: Saved) -> Reduction:
        packet, *others = torch.ops.sbnconv.backward_reduce(dy, x, y, saved[0], self.call)
        present = (*self.gradients, y is not None)
        return Reduction(packet, *[others[index] if present[index] else None for index in range(3)])

    def backward_elementwise(self, dy: Tensor, masked: bool, x: Tensor, sums: Tensor, saved: Saved) -> Tensor:
        dx: Tensor = torch.ops.sbnconv.backward_elementwise(dy, masked, x, sums, saved[0], self.call)
        return dx


@functools.cache
def _parse(call: str) -> tuple[str, KernelSignature]:
    backend_name, *dtypes, residual, relu, world_size = call.split()
    types = [None if text == "None" else getattr(torch, text.removeprefix("torch.")) for text in dtypes]
    return backend_name, KernelSignature._make([*types, residual == "True", relu == "True", int(world_size)])


def _prepare(call: str, x: Tensor) -> tuple[Backend, Tensor]:
    x = dense(x)
    return selection.choose_in_graph(*_parse(call), x), x


def _like(other: Tensor | None, x: Tensor) -> Tensor | None:
    return None if other is None else laid_out(other, x.is_contiguous())


def _statistics(x: Tensor, tag: Tensor, is_world: bool, call: str) -> Tensor:
    if _parse(call)[1].world_size > 1:
        guard_join()
    if is_world and (everyone := groups.world()):
        groups.own_group(everyone)  # for the gather that follows
    backend, x = _prepare(call, x)
    return backend.statistics(x, tag)[0]


def _normalize(
    x: Tensor, z: Tensor | None, packets: Tensor, weight: Tensor | None, bias: Tensor | None,
    running_mean: Tensor | None, running_var: Tensor | None, batches: Tensor | None,
    momentum: float | None, eps: float, clamp: bool, call: str,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    running = Running(running_mean, running_var, batches, momentum)
    state = State(weight, bias, running.paused() if is_recomputation() else running, Epsilon(eps, clamp))
    backend, x = _prepare(call, x)
    y, saved = backend.normalize(x, _like(z, x), packets.contiguous(), state, ())
    raise_if_mixed()
    if packets.is_cpu:
        tag = float(packets[:, -1].max())
        (_beside_eager.add if tag > 0 else _beside_eager.discard)(abs(tag))
    return y, torch.stack(torch.broadcast_tensors(*saved)) if isinstance(saved, Table) else saved[0]


def _backward_reduce(dy: Tensor, x: Tensor, y: Tensor | None, table: Tensor, call: str) -> list[Tensor]:
    if _beside_eager and dy.is_cpu and float(table[-1, 0]) in _beside_eager:
        _refuse_unused_output(dy)
    backend, x = _prepare(call, x)
    local = backend.backward_reduce(laid_out(dy, x.is_contiguous()), x, _like(y, x), (table.contiguous(),))
    results = local._replace(masked_dy=None) if y is None else local
    return [x.new_empty(0) if result is None else result for result in results]  # A list cannot hold None.


def _refuse_unused_output(dy: Tensor) -> None:
    """An eager rank skips the backward exchange of an unused output. A graph runs it, on zeros."""
    if dy.numel() and outputs_of_running_node() > 1 and not dy.any():
        raise RuntimeError(
            "The ranks are out of step: this one is compiled and another is not, and the loss leaves out the "
            f"output of a synchronised layer with {dy.shape[1]} channels. Compile on all ranks or on none, "
            "or do not return that output."
        )


def _backward_elementwise(
    dy: Tensor, masked: bool, x: Tensor, sums: Tensor, table: Tensor, call: str
) -> Tensor:
    backend, x = _prepare(call, x)
    dx = backend.backward_elementwise(laid_out(dy, x.is_contiguous()), masked, x, sums, (table.contiguous(),))
    raise_if_mixed()
    return dx


def _is_first_pass(like: Tensor) -> Tensor:
    return like.new_full((), not is_recomputation(), dtype=torch.bool)


def _trace_statistics(x: Tensor, tag: Tensor, is_world: bool, call: str) -> Tensor:
    if is_world:
        groups.reserve_own_name()
    return tag.new_empty((1, 2 * x.shape[1] + 2))


def _trace_normalize(x: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    table = x.new_empty((len(Table._fields), x.shape[1]), dtype=accumulator_dtype(x.dtype))
    return torch.empty_like(dense(x)), table


def _trace_backward_reduce(dy: Tensor, x: Tensor, y: Tensor | None, table: Tensor, call: str) -> list[Tensor]:
    signature, channels = _parse(call)[1], x.shape[1]
    vectors = [
        x.new_empty(channels if dtype else 0, dtype=dtype) for dtype in (signature.weight, signature.bias)
    ]
    masked_dy = x.new_empty(0) if y is None else torch.empty_like(dense(x))
    return [x.new_empty(2 * channels + 1, dtype=wire_dtype(x.device)), *vectors, masked_dy]


# `torch.library.custom_op` would add more to each call than the kernels' launch takes.
_library = torch.library.Library("sbnconv", "DEF")
for _run, _trace, _mutated in (
    (_statistics, _trace_statistics, []),
    (_normalize, _trace_normalize, ["running_mean", "running_var", "batches"]),
    (_backward_reduce, _trace_backward_reduce, []),
    (_backward_elementwise, lambda dy, masked, x, *_: torch.empty_like(dense(x)), []),
    (_is_first_pass, lambda like: like.new_empty((), dtype=torch.bool), []),
):
    _name = _run.__name__.lstrip("_")
    _schema = torch.library.infer_schema(_run, mutates_args=_mutated, op_name=_name)
    _library.define(_schema, tags=(torch.Tag.flexible_layout, torch.Tag.pt2_compliant_tag))
    _library.impl(_name, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"sbnconv::{_name}", _trace, lib=_library)
