"""The four primitives as registered operators, `torch.ops.sbnconv.*`, which is how torch.compile sees them.

The compiler keeps each as one call, so a compiled model runs the same backend as an eager one, and the
float64 of the packets is never inlined into a kernel over activations. The backend is chosen when the
graph runs, because that depends on sizes and on the self-check. The exchanges stay in the graph.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from sbnconv._sync import selection
from sbnconv._sync.backend import Backend, Epsilon, Reduction, Saved, Signature, Table
from sbnconv._sync.dtypes import accumulator_dtype, wire_dtype
from sbnconv._sync.join import refuse_silent_join
from sbnconv._sync.layout import laid_out_like
from sbnconv._sync.running import Running, is_recomputation, paused


def choose(
    backend_name: str,
    layer: str,
    x: Tensor,
    z: Tensor | None,
    vectors: selection.Vectors,
    relu: bool,
    world_size: int,
) -> tuple[Backend, bool]:
    """`selection.choose`, while a graph is being traced."""
    backend_name = selection.check_tensors(backend_name, layer, x, z, vectors)
    signature = selection.signature_of(x, z, vectors, relu, world_size)
    return _Registered(" ".join([backend_name, *[str(field) for field in signature]])), True


class _Registered(NamedTuple):
    call: str  # the backend's name and the signature: an operator takes no objects

    def statistics(self, x: Tensor, running: Running) -> tuple[Tensor, Saved]:
        return torch.ops.sbnconv.statistics(x, running.batches, self.call), ()

    def normalize(
        self,
        x: Tensor,
        reusable: Saved,
        packets: Tensor,
        z: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        running: Running,
        eps: Epsilon,
    ) -> tuple[Tensor, Saved]:
        buffers = (running.mean, running.var, running.batches)
        numbers = (running.momentum, eps.value, eps.clamp)
        y, table = torch.ops.sbnconv.normalize(x, packets, z, weight, bias, *buffers, *numbers, self.call)
        return y, (table,)

    def backward_reduce(
        self,
        dy: Tensor,
        x: Tensor,
        y: Tensor | None,
        saved: Saved,
        weight: Tensor | None,
        bias: Tensor | None,
    ) -> Reduction:
        packet, *others = torch.ops.sbnconv.backward_reduce(dy, x, y, saved[0], weight, bias, self.call)
        dweight, dbias, masked_dy = [
            None if source is None else others.pop(0) for source in (weight, bias, y)
        ]
        return Reduction(packet, dweight, dbias, masked_dy)

    def backward_elementwise(self, dy: Tensor, masked: bool, x: Tensor, sums: Tensor, saved: Saved) -> Tensor:
        dx: Tensor = torch.ops.sbnconv.backward_elementwise(dy, masked, x, sums, saved[0], self.call)
        return dx


@functools.cache
def _parse(call: str) -> tuple[str, Signature]:
    backend_name, *dtypes, residual, relu, world_size = call.split()
    types = [None if text == "None" else getattr(torch, text.removeprefix("torch.")) for text in dtypes]
    return backend_name, Signature._make([*types, residual == "True", relu == "True", int(world_size)])


def _backend(call: str, x: Tensor) -> Backend:
    return selection.choose_in_graph(*_parse(call), x)


def _unless_recomputing(running: Running) -> Running:
    return paused(running) if is_recomputation() else running


def _statistics(x: Tensor, batches: Tensor | None, call: str) -> Tensor:
    if _parse(call)[1].world_size > 1:
        refuse_silent_join("A synchronised BatchNorm")
    return _backend(call, x).statistics(x, _unless_recomputing(Running(None, None, batches, 0.0)))[0]


def _normalize(
    x: Tensor,
    packets: Tensor,
    z: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    batches: Tensor | None,
    momentum: float | None,
    eps: float,
    clamp: bool,
    call: str,
) -> tuple[Tensor, Tensor]:
    running = _unless_recomputing(Running(running_mean, running_var, batches, momentum))
    y, saved = _backend(call, x).normalize(x, (), packets, z, weight, bias, running, Epsilon(eps, clamp))
    return y, torch.stack(saved) if isinstance(saved, Table) else saved[0]


def _backward_reduce(
    dy: Tensor,
    x: Tensor,
    y: Tensor | None,
    table: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    call: str,
) -> list[Tensor]:
    y = None if y is None else laid_out_like(y, x)
    local = _backend(call, x).backward_reduce(laid_out_like(dy, x), x, y, (table,), weight, bias)
    results = (local.packet, local.dweight, local.dbias, None if y is None else local.masked_dy)
    return [result for result in results if result is not None]


def _backward_elementwise(
    dy: Tensor, masked: bool, x: Tensor, sums: Tensor, table: Tensor, call: str
) -> Tensor:
    return _backend(call, x).backward_elementwise(laid_out_like(dy, x), masked, x, sums, (table,))


def _trace_statistics(x: Tensor, *_: object) -> Tensor:
    return x.new_empty((1, 2 * x.shape[1] + 1), dtype=wire_dtype(x))


def _trace_normalize(x: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x), x.new_empty(
        (len(Table._fields), x.shape[1]), dtype=accumulator_dtype(x.dtype)
    )


def _trace_backward_reduce(
    dy: Tensor,
    x: Tensor,
    y: Tensor | None,
    table: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    call: str,
) -> list[Tensor]:
    results = [x.new_empty(2 * x.shape[1], dtype=wire_dtype(x))]
    results += [vector.new_empty(vector.shape) for vector in (weight, bias) if vector is not None]
    return results if y is None else [*results, torch.empty_like(x)]


def _trace_backward_elementwise(dy: Tensor, masked: bool, x: Tensor, *_: object) -> Tensor:
    return torch.empty_like(x)


# `torch.library.custom_op` would add more to each call than the kernels' launch takes.
_library = torch.library.Library("sbnconv", "DEF")
for _name, _run, _trace, _mutated in (
    ("statistics", _statistics, _trace_statistics, ["batches"]),
    ("normalize", _normalize, _trace_normalize, ["running_mean", "running_var"]),
    ("backward_reduce", _backward_reduce, _trace_backward_reduce, []),
    ("backward_elementwise", _backward_elementwise, _trace_backward_elementwise, []),
):
    _schema = torch.library.infer_schema(_run, mutates_args=_mutated, op_name=_name)
    _library.define(_schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
    _library.impl(_name, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"sbnconv::{_name}", _trace, lib=_library)
