"""A layer's forward pass in training: finds out who it synchronises with, and takes the route for that.

At small batches this code decides the layer's speed. `python -m benchmarks.host_cost` measures it.
"""

import warnings

import torch
from torch import Tensor

from sbnconv._sync import alone, differentiable, moments, operators, replicas, selection, settings
from sbnconv._sync.exchange import Exchange
from sbnconv._sync.function import Step, SyncBatchNormFunction
from sbnconv._sync.join import refuse_silent_join
from sbnconv._sync.layer import SyncLayer, attributes_of, describe_layer, peers, tensors_of
from sbnconv._sync.layout import dense, laid_out_like
from sbnconv._sync.local import add_and_relu
from sbnconv._sync.plan import Plan, plan_for
from sbnconv._sync.running import UNTRACKED, Running, count_batch, is_recomputation, paused
from sbnconv._torch_compat import in_func_transform, is_replica, verify_batch_size


def training_forward(layer: SyncLayer, x: Tensor, z: Tensor | None, relu: bool) -> Tensor:
    """The whole of a call that uses the batch's statistics, from the checks of its input on.

    Args:
        layer: Its running statistics are updated in place.
        x: This rank's batch.
        z: A residual of the same shape, which is added to the normalized batch.
        relu: Apply ReLU last.
    """
    if isinstance(x, torch.fx.Proxy):
        advice = "to trace it in training mode, make it a child of another module"
        raise RuntimeError(f"{describe_layer(layer)}: {advice}")
    traced = torch.compiler.is_compiling()
    if traced and settings.check_ranks_seconds():
        # The ranks' check runs in Python, which a compiled graph would leave out.
        y: Tensor = torch.compiler.disable(_forward)(layer, x, z, relu, False)
        return y
    return _forward(layer, x, z, relu, traced)


def _forward(layer: SyncLayer, x: Tensor, z: Tensor | None, relu: bool, traced: bool) -> Tensor:
    layer._check_input_dim(x)
    group, world_size = peers(layer)
    if traced:
        tensors = attributes_of(layer)
        plan = Plan(layer, tensors, x, z, world_size)
    else:
        tensors = tensors_of(layer)
        plan = plan_for(layer, tensors, x, z, relu, world_size)
    weight, bias, mean, var, batches = tensors

    if not layer.track_running_stats:
        running = UNTRACKED
    elif layer.momentum is None and batches is None:
        running = Running(mean, var, None, 0.0)  # as in torch, an average with no counter stands still
    else:
        running = Running(mean, var, batches, layer.momentum)
    if not traced and is_recomputation():  # in a compiled graph, the operators see to that
        running = paused(running)

    if layer.channel_last:
        x, z = x.movedim(-1, 1), None if z is None else z.movedim(-1, 1)
    replica = _replica_context(layer, plan.name, group is not None, traced)
    if replica is None and plan.is_torchs_own:
        y = _alone(plan.name, x, weight, bias, running, plan.eps.value)
        y = y.relu_() if relu and z is None else add_and_relu(y, z, relu)
    elif in_func_transform():
        raise _func_transform_error(plan.name)
    elif replica is None:
        exchange = Exchange(group, world_size, plan.name, plan.check_seconds, traced)
        y = _among_processes(plan, exchange, x, z, weight, bias, running, relu)
    else:
        y, batch = differentiable.batch_norm(x, weight, bias, plan.eps, replica.gather_at(layer, plan.name))
        if replica.index == 0:  # the one whose buffers outlive this forward pass
            with torch.no_grad():
                count_batch(running)
                moments.update_running(running, batch)
        y = add_and_relu(y, z, relu)
    return y.movedim(1, -1) if layer.channel_last else y


def _among_processes(
    plan: Plan,
    exchange: Exchange,
    x: Tensor,
    z: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    running: Running,
    relu: bool,
) -> Tensor:
    if z is not None and z.dtype != x.dtype:
        # A residual of another type, as under autocast, decides the output's type, so it is added afterwards.
        normalized = _among_processes(plan, exchange, x, None, weight, bias, running, relu=False)
        return add_and_relu(normalized, z, relu)
    if exchange.group is None:
        verify_batch_size(x.shape)
    elif not exchange.traced:
        refuse_silent_join(plan.name)
    x = dense(x)
    if z is not None:
        z = laid_out_like(z, x)

    step = plan.step
    if step is None:
        choose = operators.choose if exchange.traced else selection.choose
        vectors = (weight, bias, running.mean, running.var, running.batches)
        backend, is_final = choose(plan.backend_name, plan.name, x, z, vectors, relu, exchange.world_size)
        step = Step(backend, plan.eps, relu)
        if is_final:
            plan.step = step
    y: Tensor = SyncBatchNormFunction.apply(x, z, weight, bias, running, step, exchange)
    return y


def _alone(
    name: str, x: Tensor, weight: Tensor | None, bias: Tensor | None, running: Running, eps: float
) -> Tensor:
    try:
        return alone.batch_norm(x, weight, bias, running, eps)
    except RuntimeError as error:
        if in_func_transform() and running.mean is not None:
            raise _func_transform_error(name) from error
        raise


def _func_transform_error(name: str) -> RuntimeError:
    return RuntimeError(
        f"{name} cannot train under torch.func's transforms, such as grad and vmap, which can neither "
        "synchronise nor update its running statistics. Call eval() on the layer, or use torch.autograd."
    )


def _replica_context(
    layer: SyncLayer, name: str, has_peers: bool, traced: bool
) -> replicas.ReplicaContext | None:
    """This thread's context, if `layer` is one of several DataParallel replicas that synchronise."""
    if traced and not is_replica(layer):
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
        if is_recomputation():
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
