"""A layer's forward pass in training: finds out who it synchronises with, and takes the route for that."""

import warnings
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

from sbnconv._sync import differentiable, groups, moments, replicas, selection, settings
from sbnconv._sync.backend import Epsilon, Running
from sbnconv._sync.exchange import Exchange
from sbnconv._sync.function import Step, SyncBatchNormFunction
from sbnconv._sync.layout import dense, laid_out_like
from sbnconv._sync.local import add_and_relu

if TYPE_CHECKING:
    from sbnconv.nn import _SyncBatchNormBase as Layer


def describe_layer(layer: "Layer") -> str:
    """How messages name a layer. The ranks also compare this, to confirm that they are in step."""
    kind = f"{type(layer).__name__}({layer.num_features})"
    if torch.compiler.is_dynamo_compiling() and not settings.check_ranks_seconds():
        return kind  # reading the path would make each of a model's repeated blocks compile anew
    return f"{kind} {layer._sbnconv_path!r}" if layer._sbnconv_path else kind


def check_eps_mode(eps_mode: str) -> None:
    if eps_mode not in ("plus", "clamp"):
        raise ValueError(f"eps_mode must be 'plus' or 'clamp', not {eps_mode!r}")


def forward(layer: "Layer", x: Tensor, z: Tensor | None, name: str) -> Tensor:
    if isinstance(x, torch.fx.Proxy):
        raise RuntimeError(f"{name}: to trace it in training mode, make it a child of another module")
    if torch.compiler.is_compiling() and (
        settings.check_ranks_seconds() or settings.backend_name() == "triton"
    ):
        # The ranks' check and the kernels' launcher run in Python, which a compiled graph would leave out.
        y: Tensor = torch.compiler.disable(_forward)(layer, x, z, name)
        return y
    return _forward(layer, x, z, name)


def _forward(layer: "Layer", x: Tensor, z: Tensor | None, name: str) -> Tensor:
    if not layer.channel_last:
        return _route(layer, x, z, name)
    return _route(layer, x.movedim(-1, 1), None if z is None else z.movedim(-1, 1), name).movedim(1, -1)


def _route(layer: "Layer", x: Tensor, z: Tensor | None, name: str) -> Tensor:
    check_eps_mode(layer.eps_mode)
    eps = Epsilon(layer.eps, layer.eps_mode == "clamp")
    running = Running(None, None, None, None)
    if layer.track_running_stats:
        batches = getattr(layer, "num_batches_tracked", None)  # pickles from torch 0.4.0 have none
        running = Running(layer.running_mean, layer.running_var, batches, layer.momentum)
    weight, bias, relu = layer.weight, layer.bias, layer.fuse_relu
    group = groups.peers(layer.process_group, name)
    backend_name = settings.backend_name()

    if seat := _seat_among_replicas(layer, name, has_peers=group is not None):
        y, batch = differentiable.batch_norm(x, weight, bias, eps, seat.gather_at(layer, name))
        if seat.index == 0:  # the one whose buffers outlive this forward pass
            with torch.no_grad():
                moments.count_batch(running)
                moments.update_running(running, batch)
        return add_and_relu(y, z, relu)

    if group is None:
        if backend_name == "auto" and not eps.clamp:
            return add_and_relu(_torch_batch_norm(x, weight, bias, running, eps.value), z, relu)
        functional._verify_batch_size(x.shape)  # type: ignore[attr-defined]

    _check_devices(name, x, z, weight, bias, running.mean, running.var, running.batches)
    x = dense(x)
    # A residual of another type, as under autocast, decides the output's type, so it is added afterwards.
    fusable = z is None or z.dtype == x.dtype
    fused_z = laid_out_like(z, x) if z is not None and fusable else None
    backend = selection.choose(backend_name, x, fused_z, weight, bias, running, eps, relu and fusable)
    step = Step(backend, Exchange(group, name), eps, relu and fusable)
    y = SyncBatchNormFunction.apply(x, fused_z, weight, bias, running, step)
    return y if fusable else add_and_relu(y, z, relu)


def _seat_among_replicas(layer: "Layer", name: str, has_peers: bool) -> replicas.Seat | None:
    """This thread's seat, if `layer` is one of several DataParallel replicas that synchronise."""
    if not getattr(layer, "_is_replica", False) and torch.compiler.is_compiling():
        return None
    seat = replicas.current_seat()
    if seat is not None:
        if has_peers and not seat.is_alone:
            raise RuntimeError(
                f"{name} cannot synchronise over DataParallel replicas and over processes at once. "
                "Use DistributedDataParallel with one device per process."
            )
        return None if seat.is_alone else seat
    if getattr(layer, "_is_replica", False):
        if torch._C._current_graph_task_id() != -1:
            raise RuntimeError(
                f"{name} cannot be recomputed by activation checkpointing under DataParallel, "
                "because replicas cannot meet in a backward pass. Use DistributedDataParallel."
            )
        warnings.warn(
            "sbnconv's layers are not synchronised under torch.nn.DataParallel: each replica uses its own "
            "batch. Wrap the model in sbnconv.nn.DataParallel instead.",
            stacklevel=2,
        )
    return None


def _torch_batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, running: Running, eps: float
) -> Tensor:
    moments.count_batch(running)
    rate = running.momentum
    if rate is None:
        rate = 0.0 if running.batches is None else 1 / float(running.batches)
    if running.mean is None or running.var is None or not groups.is_distributed():
        return functional.batch_norm(x, running.mean, running.var, weight, bias, True, rate, eps)
    # Autograd keeps what it is given, and DDP overwrites the buffers before the next forward.
    mean, var = running.mean.clone(), running.var.clone()
    y = functional.batch_norm(x, mean, var, weight, bias, True, rate, eps)
    running.mean.copy_(mean)
    running.var.copy_(var)
    return y


def _check_devices(name: str, x: Tensor, *others: Tensor | None) -> None:
    device = x.device
    for other in others:
        if other is not None and other.device != device:
            raise RuntimeError(f"{name}: the input is on {device}, but z or the layer is on {other.device}")
