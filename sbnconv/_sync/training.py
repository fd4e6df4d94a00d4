"""A layer's forward pass in training: finds out who it synchronises with, and takes the route for that."""

import warnings

import torch
from torch import Tensor
from torch.nn import functional

from sbnconv._sync import differentiable, groups, moments, replicas, selection, settings
from sbnconv._sync.backend import Epsilon, Running
from sbnconv._sync.checks import check_eps_mode, check_input
from sbnconv._sync.exchange import Exchange
from sbnconv._sync.function import Step, SyncBatchNormFunction
from sbnconv._sync.layer import SyncLayer, describe_layer
from sbnconv._sync.layout import dense, laid_out_like
from sbnconv._sync.local import add_and_relu
from sbnconv._torch_compat import current_graph_task_id, is_replica, verify_batch_size


def training_forward(layer: SyncLayer, x: Tensor, z: Tensor | None, relu: bool) -> Tensor:
    """The whole of a call that uses the batch's statistics, from the checks of its input on.

    Args:
        layer: Its running statistics are updated in place.
        x: This rank's batch.
        z: A residual of the same shape, which is added to the normalized batch.
        relu: Apply ReLU last.
    """
    name = describe_layer(layer)
    if isinstance(x, torch.fx.Proxy):
        raise RuntimeError(f"{name}: to trace it in training mode, make it a child of another module")
    layer._check_input_dim(x)
    vectors = [layer.weight, layer.bias, layer.running_mean, layer.running_var]
    check_input(x, z, name, layer.num_features, vectors, layer.channel_last)
    if torch.compiler.is_compiling() and (
        settings.check_ranks_seconds() or settings.backend_name() == "triton"
    ):
        # The ranks' check and the kernels' launcher run in Python, which a compiled graph would leave out.
        y: Tensor = torch.compiler.disable(_forward)(layer, x, z, relu, name)
        return y
    return _forward(layer, x, z, relu, name)


def _forward(layer: SyncLayer, x: Tensor, z: Tensor | None, relu: bool, name: str) -> Tensor:
    if not layer.channel_last:
        return _route(layer, x, z, relu, name)
    z = None if z is None else z.movedim(-1, 1)
    return _route(layer, x.movedim(-1, 1), z, relu, name).movedim(1, -1)


def _route(layer: SyncLayer, x: Tensor, z: Tensor | None, relu: bool, name: str) -> Tensor:
    check_eps_mode(layer.eps_mode)
    eps = Epsilon(layer.eps, layer.eps_mode == "clamp")
    running = Running(None, None, None, None)
    if layer.track_running_stats:
        batches = getattr(layer, "num_batches_tracked", None)  # pickles from torch 0.4.0 have none
        running = Running(layer.running_mean, layer.running_var, batches, layer.momentum)
    weight, bias = layer.weight, layer.bias
    group = groups.peers(layer.process_group, name)
    backend_name = settings.backend_name()

    if replica := _replica_context(layer, name, has_peers=group is not None):
        y, batch = differentiable.batch_norm(x, weight, bias, eps, replica.gather_at(layer, name))
        if replica.index == 0:  # the one whose buffers outlive this forward pass
            with torch.no_grad():
                moments.count_batch(running)
                moments.update_running(running, batch)
        return add_and_relu(y, z, relu)

    if group is None:
        if backend_name == "auto" and not eps.clamp:
            return add_and_relu(_torch_batch_norm(x, weight, bias, running, eps.value), z, relu)
        verify_batch_size(x.shape)

    _check_devices(name, x, z, weight, bias, running.mean, running.var, running.batches)
    x = dense(x)
    # A residual of another type, as under autocast, decides the output's type, so it is added afterwards.
    fusable = z is None or z.dtype == x.dtype
    fused_z = laid_out_like(z, x) if z is not None and fusable else None
    backend = selection.choose(backend_name, x, fused_z, weight, bias, running, eps, relu and fusable)
    step = Step(backend, Exchange(group, name), eps, relu and fusable)
    y = SyncBatchNormFunction.apply(x, fused_z, weight, bias, running, step)
    return y if fusable else add_and_relu(y, z, relu)


def _replica_context(layer: SyncLayer, name: str, has_peers: bool) -> replicas.ReplicaContext | None:
    """This thread's context, if `layer` is one of several DataParallel replicas that synchronise."""
    if not is_replica(layer) and torch.compiler.is_compiling():
        return None
    replica = replicas.current_replica()
    if replica is not None:
        if has_peers and not replica.is_alone:
            raise RuntimeError(
                f"{name} cannot synchronise over DataParallel replicas and over processes at once. "
                "Use DistributedDataParallel with one device per process."
            )
        return None if replica.is_alone else replica
    if is_replica(layer):
        if current_graph_task_id() != -1:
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
