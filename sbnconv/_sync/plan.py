"""What can be settled once for each kind of call: that its input is valid, and which backend runs it.

At small batches a GPU waits for Python, and training repeats the same calls. So a plan is kept under a key
that holds every fact that its checks and choices read. A call that differs in any of them is checked afresh.
"""

import torch
from torch import Tensor

from sbnconv._sync import settings
from sbnconv._sync.backend import Epsilon
from sbnconv._sync.checks import check_eps_mode, check_input
from sbnconv._sync.function import Step
from sbnconv._sync.layer import LayerTensors, SyncLayer, describe_layer

_MOST_PLANS = 4096  # where inputs differ in size, a shape may never come again


class Plan:
    """Making one checks the input. `step` is filled in by the first call that needs a backend."""

    __slots__ = ("backend_name", "check_seconds", "eps", "is_torchs_own", "name", "step")

    def __init__(self, layer: SyncLayer, tensors: LayerTensors, x: Tensor, z: Tensor | None, world_size: int):
        self.name = describe_layer(layer)
        check_input(x, z, self.name, layer.num_features, list(tensors[:4]), layer.channel_last)
        check_eps_mode(layer.eps_mode)
        self.eps = Epsilon(layer.eps, layer.eps_mode == "clamp")
        self.backend_name = settings.backend_name()
        self.check_seconds = settings.check_ranks_seconds() if world_size > 1 else 0.0
        self.is_torchs_own = world_size == 1 and self.backend_name == "auto" and not self.eps.clamp
        self.step: Step | None = None


_plans: dict[tuple[object, ...], Plan] = {}


def plan_for(
    layer: SyncLayer, tensors: LayerTensors, x: Tensor, z: Tensor | None, relu: bool, world_size: int
) -> Plan:
    """The plan of an eager call. `tensors` are the layer's."""
    if type(x) is not Tensor or torch.jit.is_tracing():  # the sizes may be symbols, which make poor keys
        return Plan(layer, tensors, x, z, world_size)
    facts = [
        type(layer), layer._sbnconv_path, layer.num_features, layer.track_running_stats, layer.eps,
        layer.eps_mode, layer.channel_last, relu, world_size, settings.fingerprint(),
        x.shape, x.stride(), x.dtype, x.device, None if z is None else (type(z), z.shape, z.dtype, z.device),
    ]  # fmt: skip
    for vector in tensors:
        if vector is None:
            facts.append(None)
        else:
            facts += (type(vector), vector.numel(), vector.is_contiguous(), vector.dtype, vector.device)
    key = tuple(facts)
    plan = _plans.get(key)
    if plan is None:
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        plan = _plans[key] = Plan(layer, tensors, x, z, world_size)
    return plan
