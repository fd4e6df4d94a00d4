"""A layer's forward pass in training: find out who it synchronises with, and take the route for that.

At small batches a GPU waits for Python, so this code decides the layer's speed. Training repeats the same
calls, so each kind is checked once and gets a `_Plan`. `python -m benchmarks.host_cost` measures the rest.
"""

import functools
import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module

from sbnconv import _torch_compat
from sbnconv._sync import groups, operators, replicas, selection, settings
from sbnconv._sync.backend import Backend, Epsilon, KernelSignature, State
from sbnconv._sync.exchange import Exchange, guard_join
from sbnconv._sync.function import StepContext, SyncBatchNormFunction
from sbnconv._sync.identity import Layer, describe_layer, tag_for
from sbnconv._sync.layout import dense, laid_out
from sbnconv._sync.libraries import is_patched_by_fairscale
from sbnconv._sync.local import add_and_relu, check_eps_mode, check_input, widened
from sbnconv._sync.moments import differentiable_batch_norm
from sbnconv._sync.running import (
    UNTRACKED,
    Running,
    Store,
    is_recomputation,
    is_uncounted,
    note_untracked_pass,
    store,
)
from sbnconv._torch_compat import has_values, in_func_transform, is_replica, verify_batch_size

_MAX_PLANS = 4096  # where inputs differ in size, a shape may never come again
_TENSOR_NAMES = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")
_Tensors = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None]


class _Plan:
    """Making one checks the input. `backend` and `store` are filled in by the first call that needs them."""

    def __init__(
        self, layer: Layer, tensors: _Tensors, x: Tensor, z: Tensor | None, ranks: int, traced: bool
    ):
        self.name = describe_layer(layer)
        layer._check_input_dim(x)
        check_input(x, z, self.name, layer.num_features, list(tensors[:4]), layer.channel_last)
        check_eps_mode(layer.eps_mode)
        if layer.eps < 0:
            raise ValueError(f"{self.name}: eps must not be negative, but is {layer.eps}")
        self.eps = Epsilon(layer.eps, layer.eps_mode == "clamp")
        self.backend_name = settings.backend_name()
        self.check_seconds = settings.check_ranks_seconds() if ranks > 1 else 0.0
        self.is_torchs_own = (
            ranks == 1 and self.backend_name == "auto" and layer.eps > 0 and not self.eps.clamp
        )
        self.tag = None if self.is_torchs_own else tag_for(layer, x, traced)
        self.has_values = traced or has_values(x)
        self.backend: Backend | None = None
        self.store: Store | None = None


# Past the Python layer of `Function.apply`, which serves only torch.func and takes as long as a launch.
_apply = super(torch.autograd.Function, SyncBatchNormFunction).apply
_plans: dict[tuple[object, ...], _Plan] = {}


def training_forward(layer: Layer, x: Tensor, z: Tensor | None, relu: bool) -> Tensor:
    """Check the input, normalise it with the batch's statistics, and update the layer's running ones.

    Args:
        layer: A layer of `sbnconv.nn`.
        x: This rank's batch.
        z: A residual of the same shape, which is added to the normalised batch.
        relu: Apply ReLU last.
    """
    if isinstance(x, torch.fx.Proxy):
        advice = "to trace it in training mode, make it a child of another module"
        raise RuntimeError(f"{describe_layer(layer)}: {advice}")
    traced = torch.compiler.is_compiling()
    if traced and (settings.check_ranks_seconds() or is_patched_by_fairscale(layer)):
        # Both need Python in every call, which a compiled graph would leave out.
        y: Tensor = torch.compiler.disable(_forward)(layer, x, z, relu, False)
        return y
    return _forward(layer, x, z, relu, traced)


def ends_in_plain_relu(layer: Module) -> bool:
    """Whether the children `drop` and `act` amount to a ReLU that nobody watches, so that it can be fused."""
    drop, act = layer._modules.get("drop"), layer._modules.get("act")
    if type(act) is not torch.nn.ReLU or _is_watched(act):
        return False
    if drop is None:
        return not hasattr(layer, "drop")
    return type(drop) is torch.nn.Identity and not _is_watched(drop)


def _is_watched(module: Module) -> bool:
    return _torch_compat.has_hooks(module) or "forward" in module.__dict__


def _forward(layer: Layer, x: Tensor, z: Tensor | None, relu: bool, traced: bool) -> Tensor:
    group, world = layer.process_group, groups.world()
    if group is None:
        group = world
    elif world is None or not isinstance(group, dist.ProcessGroup):
        group = groups.resolve(group, describe_layer(layer))
    ranks = 1 if group is None else group.size()
    tensors = _attributes_of(layer) if traced else _tensors_of(layer)
    # The sizes of what is traced may be symbols, which make poor keys.
    if traced or type(x) is not Tensor or torch.jit.is_tracing():
        plan = _Plan(layer, tensors, x, z, ranks, traced)
    else:
        plan = _plan_for(layer, tensors, x, z, relu, ranks)
    state = State(tensors[0], tensors[1], _running(layer, tensors, traced), plan.eps)

    if layer.channel_last:
        x, z = x.movedim(-1, 1), None if z is None else z.movedim(-1, 1)
    replica = _replica_context(layer, plan.name, ranks > 1, traced)
    if replica is None and plan.tag is None:
        y = _alone(plan, x, state, traced)
        y = y.relu_() if relu and z is None else add_and_relu(y, z, relu)
    elif in_func_transform():
        raise _func_transform_error(plan.name)
    elif replica is None:
        assert plan.tag is not None
        group = group if ranks > 1 else None
        # By name, which a compiled graph checks before it runs. It would not notice another object.
        is_world = (
            group is not None
            and world is not None
            and plan.has_values
            and (group.group_name == world.group_name if traced else group is world)
        )
        exchange = Exchange(group, is_world, ranks, plan.name, plan.tag, plan.check_seconds, traced)
        y = _among_processes(plan, exchange, x, z, state, relu)
    else:
        y, batch = differentiable_batch_norm(x, state, replica.gather_at(layer, plan.name))
        if replica.index == 0:  # the one whose buffers outlive this forward pass
            with torch.no_grad():
                batch.enter(state.running)
        y = add_and_relu(y, z, relu)
    return y.movedim(1, -1) if layer.channel_last else y


def _attributes_of(layer: Layer) -> _Tensors:
    batches = getattr(layer, "num_batches_tracked", None)  # pickles from torch 0.4.0 have none
    return layer.weight, layer.bias, layer.running_mean, layer.running_var, batches


def _tensors_of(layer: Layer) -> _Tensors:
    """Read the same from the module's registries if they hold all: `layer.weight` takes ten times as long."""
    if _computes_its_tensors(type(layer)):  # type: ignore[arg-type]
        return _attributes_of(layer)
    parameters, buffers = layer._parameters, layer._buffers
    try:
        mean, var, batches = buffers["running_mean"], buffers["running_var"], buffers["num_batches_tracked"]
        return parameters["weight"], parameters["bias"], mean, var, batches
    except KeyError:  # pruning and DataParallel make them plain attributes
        return _attributes_of(layer)


@functools.lru_cache(maxsize=1024)
def _computes_its_tensors(layer_class: type) -> bool:
    return any(hasattr(layer_class, name) for name in _TENSOR_NAMES)


def _plan_for(layer: Layer, tensors: _Tensors, x: Tensor, z: Tensor | None, relu: bool, ranks: int) -> _Plan:
    """Look a plan up by every fact that its checks and choices read."""
    facts = [
        type(layer), layer._sbnconv_path, layer._sbnconv_place, layer._sbnconv_any_ndim, layer.num_features,
        layer.track_running_stats, layer.eps, layer.eps_mode, layer.channel_last, relu, ranks,
        settings.fingerprint(), x.shape, x.stride(), x.dtype, x.device,
        None if z is None else (type(z), z.shape, z.dtype, z.device),
    ]  # fmt: skip
    for vector in tensors:
        if vector is None:
            facts.append(None)
        else:
            facts += (type(vector), vector.numel(), vector.is_contiguous(), vector.dtype, vector.device)
    key = tuple(facts)
    plan = _plans.get(key)
    if plan is None:
        if len(_plans) >= _MAX_PLANS:
            _plans.clear()
        plan = _plans[key] = _Plan(layer, tensors, x, z, ranks, traced=False)
    return plan


def _running(layer: Layer, tensors: _Tensors, traced: bool) -> Running:
    """Decide what this batch does to the buffers. In a compiled graph, the operators see to recomputation."""
    _, _, mean, var, batches = tensors
    if not layer.track_running_stats:
        if mean is not None and not traced:
            note_untracked_pass(layer)
        return UNTRACKED
    # As in torch, an average with no counter stands still.
    running = Running(
        mean, var, batches, 0.0 if layer.momentum is None and batches is None else layer.momentum
    )
    return running.paused() if not traced and is_recomputation() and not is_uncounted(layer) else running


def _among_processes(
    plan: _Plan, exchange: Exchange, x: Tensor, z: Tensor | None, state: State, relu: bool
) -> Tensor:
    if z is not None and z.dtype != x.dtype:
        # A residual of another type, as under autocast, decides the output's type, so it is added afterwards.
        return add_and_relu(_among_processes(plan, exchange, x, None, state, relu=False), z, relu)
    if exchange.group is None:
        verify_batch_size(x.shape)
    elif not exchange.traced:
        guard_join()
    if not exchange.traced:
        x = dense(x)
        z = None if z is None else laid_out(z, x.is_contiguous())
    backend = plan.backend
    if backend is None:
        signature = KernelSignature.of(x, z, state, relu, exchange.world_size)
        name = selection.check_tensors(plan.backend_name, plan.name, x, z, state)
        if exchange.traced:
            backend = operators.Registered.of(name, signature, exchange.is_world)
        else:
            backend, is_final = selection.choose(name, signature, x, z, state)
            plan.backend = backend if is_final else None
    apply: Any = SyncBatchNormFunction.apply if exchange.traced else _apply
    y: Tensor = apply(x, z, state.weight, state.bias, StepContext(backend, exchange, state, relu))
    return y


def _alone(plan: _Plan, x: Tensor, state: State, traced: bool) -> Tensor:
    """Run torch's own BatchNorm, on copies of the buffers, and keep what is finite.

    The copies also keep the buffers from autograd, as DDP overwrites them before the next forward.
    """
    weight, bias, running, eps = state
    mean, var, batches, rate, increment = running
    if rate is None:
        assert batches is not None
        running = running._replace(increment=increment if x.numel() else 0)
        rate = increment / (float(batches) + 1)
    # Tools that rewrite an exported graph, as quantization does, look for torch's pattern.
    if mean is None or var is None or torch.jit.is_tracing() or (traced and _torch_compat.is_exporting()):
        if batches is not None:
            batches.add_(increment)
        return torch.nn.functional.batch_norm(x, mean, var, weight, bias, True, rate, eps.value)
    transformed = in_func_transform()
    new_mean, new_var = (
        (mean.clone(), var.clone()) if traced or transformed else _torch_compat.copies([mean, var])
    )
    if weight is not None and weight.dtype != mean.dtype:  # FSDP casts only the parameters
        weight, bias = widened(weight), None if bias is None else widened(bias)
        new_mean, new_var = widened(new_mean), widened(new_var)
    try:
        y = torch.nn.functional.batch_norm(x, new_mean, new_var, weight, bias, True, rate, eps.value)
        if transformed:
            store(running, new_mean, new_var, torch.ones((), dtype=torch.bool, device=x.device))
        elif traced:
            store(running, new_mean, new_var, torch.ops.sbnconv.is_first_pass(new_var))
        else:
            plan.store = plan.store or selection.choose_store(running, new_mean)
            (plan.store or store)(running, new_mean, new_var)
    except RuntimeError as error:
        if transformed:
            raise _func_transform_error(plan.name) from error
        raise
    return y


def _func_transform_error(name: str) -> RuntimeError:
    return RuntimeError(
        f"{name} cannot train under torch.func's transforms, such as grad and vmap, which can neither "
        "synchronise nor update its running statistics. Call eval() on the layer, or use torch.autograd."
    )


def _replica_context(
    layer: Layer, name: str, has_peers: bool, traced: bool
) -> replicas.ReplicaContext | None:
    """Return this thread's context, if `layer` is one of several DataParallel replicas that synchronise."""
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
