"""BatchNorm layers that share their batch statistics between processes, or between DataParallel replicas.

Pickles record this module's path and these class names, so neither may ever change.
"""

# No `from __future__ import annotations`: TorchScript reads the annotations in this file.
import copy
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from sbnconv import _sync
from sbnconv._sync import check_input, check_ndim, ends_in_plain_relu, eval_batch_norm, training_forward

__all__ = [
    "DataParallel",
    "SyncBatchNorm",
    "SyncBatchNorm1d",
    "SyncBatchNorm2d",
    "SyncBatchNorm3d",
    "SyncBatchNormAct2d",
    "make_process_group",
]

# These branch on shapes, so torch.fx has to record them as single calls.
torch.fx.wrap("check_input")
torch.fx.wrap("check_ndim")
torch.fx.wrap("eval_batch_norm")


class _SyncBatchNormBase(_BatchNorm):
    """What the layers share. Not a `torch.nn.SyncBatchNorm`, which DDP refuses on the CPU."""

    __constants__ = [*_BatchNorm.__constants__, "channel_last", "fuse_relu", "_ndim_bounds"]  # noqa: RUF012

    # Conversion changes a layer's class without running __init__, so every attribute has a default.
    # TorchScript reads these annotations, and knows no type for a group or an absent path but Any.
    process_group: Any = None
    eps_mode = "plus"
    channel_last = False
    fuse_relu = False
    _sbnconv_path: Any = None
    track_running_stats = True  # the oldest pickles predate it
    _ndim_bounds = (2, 64)  # the fewest and the most dimensions of an input

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: object = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        eps_mode: str = "plus",
        **kwargs: Any,
    ) -> None:
        _sync.check_eps_mode(eps_mode)
        group = _sync.check_group(process_group)
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, **kwargs)
        self.process_group = group
        self.eps_mode = eps_mode

    def forward(self, input: Tensor) -> Tensor:
        return self._normalize(input, None)

    def _normalize(self, input: Tensor, z: Tensor | None) -> Tensor:
        if self.training:
            if torch.jit.is_scripting():
                raise RuntimeError("TorchScript cannot synchronise BatchNorm: call eval() on the model")
            return training_forward(self, input, z, self.fuse_relu)
        self._check_input_dim(input)
        vectors: list[Tensor | None] = [self.weight, self.bias, self.running_mean, self.running_var]
        check_input(input, z, self._describe(), self.num_features, vectors, self.channel_last)
        return eval_batch_norm(
            input,
            z,
            self.running_mean,
            self.running_var,
            self.weight,
            self.bias,
            self.eps,
            self.channel_last,
            self.fuse_relu,
        )

    def _check_input_dim(self, input: Tensor) -> None:
        check_ndim(input, self._describe(), self._ndim_bounds)

    def _describe(self) -> str:
        if torch.jit.is_scripting():
            return "SyncBatchNorm"
        else:  # noqa: RET505 (TorchScript skips only a whole branch)
            return _sync.describe_layer(self)

    def _call_impl(self, *args: Any, **kwargs: Any) -> Any:
        # Be a leaf to torch.fx, as torch's layers are, so that a traced model still obeys train() and eval().
        if args and isinstance(args[0], torch.fx.Proxy) and isinstance(args[0].tracer, torch.fx.Tracer):
            tracer = args[0].tracer
            return tracer.create_proxy("call_module", tracer.path_of_module(self), args, kwargs)
        return super()._call_impl(*args, **kwargs)

    def extra_repr(self) -> str:
        options = [
            f"{option}={getattr(self, option)!r}"
            for option in ("eps_mode", "channel_last", "fuse_relu")
            if getattr(self, option) != getattr(_SyncBatchNormBase, option)
        ]
        return ", ".join([super().extra_repr(), *options])

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "process_group": _sync.group_to_ranks(self.process_group)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        group = _sync.group_from_ranks(state.get("process_group"))
        super().__setstate__({**state, "process_group": group})

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # A process group cannot be copied, so the copy shares it.
        memo[id(self.process_group)] = self.process_group
        clone = memo[id(self)] = type(self).__new__(type(self))
        clone.__dict__.update(copy.deepcopy(super().__getstate__(), memo))
        return clone


class SyncBatchNorm1d(_SyncBatchNormBase, torch.nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d` over the batches of all ranks. See `SyncBatchNorm` for the arguments."""

    _ndim_bounds = (2, 3)


class SyncBatchNorm2d(_SyncBatchNormBase, torch.nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d` over the batches of all ranks. See `SyncBatchNorm` for the arguments."""

    _ndim_bounds = (4, 4)


class SyncBatchNorm3d(_SyncBatchNormBase, torch.nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d` over the batches of all ranks. See `SyncBatchNorm` for the arguments."""

    _ndim_bounds = (5, 5)


class SyncBatchNormAct2d(SyncBatchNorm2d):
    """`SyncBatchNorm2d`, then the children `drop` and `act`: the counterpart of timm's `BatchNormAct2d`.

    `act_layer` and `drop_layer` build those children. `inplace` goes to an activation that takes it.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: object = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        eps_mode: str = "plus",
        apply_act: bool = True,
        act_layer: Callable[..., torch.nn.Module] | None = torch.nn.ReLU,
        act_kwargs: dict[str, Any] | None = None,
        inplace: bool = True,
        drop_layer: Callable[[], torch.nn.Module] | None = None,
        **kwargs: Any,
    ) -> None:
        arguments = (num_features, eps, momentum, affine, track_running_stats, process_group, device, dtype)
        super().__init__(*arguments, eps_mode=eps_mode, **kwargs)
        self.drop = torch.nn.Identity() if drop_layer is None else drop_layer()
        self.act: torch.nn.Module = torch.nn.Identity()
        if apply_act and act_layer is not None:
            defaults = {"inplace": inplace} if "inplace" in inspect.signature(act_layer).parameters else {}
            self.act = act_layer(**{**defaults, **(act_kwargs or {})})

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a whole branch)
            if self.training and ends_in_plain_relu(self):
                return training_forward(self, input, None, relu=True)
        output = self._normalize(input, None)
        if hasattr(self, "drop"):  # timm's own synchronised layer allows either child to be absent
            output = self.drop(output)
        if hasattr(self, "act"):
            output = self.act(output)
        return output


class SyncBatchNorm(_SyncBatchNormBase):
    """BatchNorm over the batches of all ranks, for input with two or more dimensions.

    In training, the mean and variance are those of all ranks' batches together. In eval, and with nothing
    to synchronise, the layer is torch's BatchNorm. The state_dict is torch's too.

    Args:
        num_features, eps, momentum, affine, track_running_stats, device, dtype: As in torch's BatchNorm.
        process_group: The ranks that share statistics. By default, all.
        eps_mode: In training, "plus" divides by `sqrt(var + eps)` and "clamp" by `sqrt(max(var, eps))`.
        channel_last: Channels are the last axis of the shape. `torch.channels_last` memory needs no flag.
        fuse_relu: Apply ReLU to the result.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: object = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        eps_mode: str = "plus",
        channel_last: bool = False,
        fuse_relu: bool = False,
        **kwargs: Any,
    ) -> None:
        arguments = (num_features, eps, momentum, affine, track_running_stats, process_group, device, dtype)
        super().__init__(*arguments, eps_mode=eps_mode, **kwargs)
        self.channel_last = channel_last
        self.fuse_relu = fuse_relu

    def forward(self, input: Tensor, z: Tensor | None = None) -> Tensor:
        """`bn(input) + z`, then ReLU if `fuse_relu`."""
        return self._normalize(input, z)


class DataParallel(torch.nn.DataParallel):  # type: ignore[type-arg]
    """`torch.nn.DataParallel` whose replicas share the batch statistics of this module's layers."""

    def parallel_apply(self, replicas: Sequence[Any], inputs: Sequence[Any], kwargs: Any) -> list[Any]:
        return super().parallel_apply(_sync.synchronise_replicas(replicas), inputs, kwargs)


def make_process_group(group_size: int) -> "torch.distributed.ProcessGroup":
    """This rank's group of `group_size` consecutive ranks. Every rank must call it, with the same size."""
    return _sync.consecutive_group(group_size)
