"""BatchNorm layers that share their batch statistics between processes, or between DataParallel replicas.

Pickles record this module's path and these class names, so neither may ever change.
"""

# No `from __future__ import annotations`: TorchScript reads the annotations in this file.
import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from sbnconv._subclasses import derive_from_timm
from sbnconv._sync import groups, identity, libraries
from sbnconv._sync.local import check_eps_mode, check_input, check_ndim, eval_batch_norm
from sbnconv._sync.replicas import synchronise_replicas
from sbnconv._sync.training import ends_in_plain_relu, training_forward

__all__ = [
    "DataParallel",
    "SyncBatchNorm",
    "SyncBatchNorm1d",
    "SyncBatchNorm2d",
    "SyncBatchNorm3d",
    "SyncBatchNormAct2d",
    "make_process_group",
]

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")

# These branch on shapes, so torch.fx has to record them as single calls.
torch.fx.wrap("check_input")
torch.fx.wrap("check_ndim")
torch.fx.wrap("eval_batch_norm")


class _SyncBatchNormBase(_BatchNorm):
    """What the layers share. Not a `torch.nn.SyncBatchNorm`, which DDP refuses on the CPU."""

    __constants__ = [  # noqa: RUF012
        *_BatchNorm.__constants__,
        *("channel_last", "fuse_relu", "frozen"),
        *("_ndim_bounds", "_sbnconv_any_ndim", "_sbnconv_fuse_2d_only"),
    ]

    __jit_ignored_attributes__ = ("_sbnconv_tag",)

    # Conversion changes a layer's class without running __init__, so every attribute has a default.
    # TorchScript reads these annotations, and knows no type for a group or an absent path but Any.
    process_group: Any = None
    eps_mode = "plus"
    channel_last = False
    fuse_relu = False
    frozen = False
    _sbnconv_path: Any = None
    _sbnconv_place = ""  # where it was built, which tells it from other layers if it has no path
    _sbnconv_tag: Any = None  # see `identity.attach_tag`; never pickled
    _sbnconv_any_ndim = False  # the original took any number of dimensions, whatever its name said
    _sbnconv_fuse_2d_only = False  # the original ignored `z` and `fuse_relu` on other input, as apex's does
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
        frozen: bool = False,
        **kwargs: Any,
    ) -> None:
        check_eps_mode(eps_mode)
        group = groups.check_group(process_group)
        if frozen and not track_running_stats:
            raise ValueError(
                "a frozen layer uses its running statistics, so it needs track_running_stats=True"
            )
        # Not through super(), where timm's class may come next, with other arguments.
        _BatchNorm.__init__(
            self, num_features, eps, momentum, affine, track_running_stats, device, dtype, **kwargs
        )
        self.process_group = group
        self.eps_mode = eps_mode
        self.frozen = bool(frozen)
        self._sbnconv_place = identity.place_of_construction(self)
        self._attach_tag()

    def forward(self, input: Tensor) -> Tensor:
        return self._normalize(input, None, self.fuse_relu)

    def _normalize(self, input: Tensor, z: Tensor | None, relu: bool) -> Tensor:
        if self.training and not self.frozen:
            if torch.jit.is_scripting():
                raise RuntimeError("TorchScript cannot synchronise BatchNorm: call eval() on the model")
            return training_forward(self, input, z, relu)
        if self.frozen and self.running_mean is None:
            raise RuntimeError(f"{self._describe()} is frozen, but has no running statistics to use")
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
            relu,
        )

    def _check_input_dim(self, input: Tensor) -> None:
        check_ndim(input, self._describe(), (2, 64) if self._sbnconv_any_ndim else self._ndim_bounds)

    def reset_running_stats(self) -> None:
        # Tools such as torch's `update_bn` reset every layer, and count on training to refill it.
        if not self.frozen:
            super().reset_running_stats()

    def reset_parameters(self) -> None:
        # This starts afresh, as after `to_empty`, so a frozen layer's statistics go too.
        super().reset_parameters()
        _BatchNorm.reset_running_stats(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if not (name in _STATISTICS and self.frozen and libraries.keeps_statistics(self, name, value)):
            super().__setattr__(name, value)

    def parameters(self, recurse: bool = True) -> Iterator[torch.nn.Parameter]:
        # Opacus calls this just before it looks the class up, whichever of us was imported first.
        if not torch.compiler.is_compiling():
            libraries.register_with_opacus(self)
        return super().parameters(recurse)

    def _attach_tag(self) -> None:
        """Conversion calls this too, as it does not run `__init__`."""
        identity.attach_tag(self)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._attach_tag()
        return self

    def _describe(self) -> str:
        if torch.jit.is_scripting():
            return "SyncBatchNorm"
        else:  # noqa: RET505 (TorchScript skips only a whole branch)
            return identity.describe_layer(self)

    def _call_impl(self, *args: Any, **kwargs: Any) -> Any:
        # Be a leaf to torch.fx, as torch's layers are, so that a traced model still obeys train() and eval().
        if args and isinstance(args[0], torch.fx.Proxy) and isinstance(args[0].tracer, torch.fx.Tracer):
            tracer = args[0].tracer
            return tracer.create_proxy("call_module", tracer.path_of_module(self), args, kwargs)
        return super()._call_impl(*args, **kwargs)

    def extra_repr(self) -> str:
        options = [
            f"{option}={getattr(self, option)!r}"
            for option in ("eps_mode", "channel_last", "fuse_relu", "frozen")
            if getattr(self, option) != getattr(_SyncBatchNormBase, option)
        ]
        return ", ".join([super().extra_repr(), *options])

    def __getstate__(self) -> dict[str, Any]:
        state = {**super().__getstate__(), "process_group": groups.group_to_ranks(self.process_group)}
        state.pop("_sbnconv_tag", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        group = groups.group_from_ranks(state.get("process_group"))
        super().__setstate__({**state, "process_group": group})
        self._attach_tag()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # A process group cannot be copied, so the copy shares it, and the tag too.
        memo.update({id(shared): shared for shared in (self.process_group, self._sbnconv_tag)})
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
    Where timm is installed the layer is an instance of that class, so timm's helpers keep its activation.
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
        frozen: bool = False,
        **kwargs: Any,
    ) -> None:
        arguments = (num_features, eps, momentum, affine, track_running_stats, process_group, device, dtype)
        super().__init__(*arguments, eps_mode=eps_mode, frozen=frozen, **kwargs)
        derive_from_timm(SyncBatchNormAct2d)
        self.drop = torch.nn.Identity() if drop_layer is None else drop_layer()
        self.act: torch.nn.Module = torch.nn.Identity()
        if apply_act and act_layer is not None:
            defaults = {"inplace": inplace} if "inplace" in inspect.signature(act_layer).parameters else {}
            self.act = act_layer(**{**defaults, **(act_kwargs or {})})

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a whole branch)
            if self.training and not self.frozen and ends_in_plain_relu(self):
                return training_forward(self, input, None, relu=True)
        output = self._normalize(input, None, self.fuse_relu)
        if hasattr(self, "drop"):  # timm's own synchronised layer allows either child to be absent
            output = self.drop(output)
        if hasattr(self, "act"):
            output = self.act(output)
        return output

    def __setstate__(self, state: dict[str, Any]) -> None:
        derive_from_timm(SyncBatchNormAct2d)
        super().__setstate__(state)


class SyncBatchNorm(_SyncBatchNormBase):
    """BatchNorm over the batches of all ranks, for input with two or more dimensions.

    In training, the mean and variance are those of all ranks' batches together. In eval, and with nothing
    to synchronise, the layer is torch's BatchNorm. The state_dict is torch's too.

    Args:
        num_features, eps, momentum, affine, track_running_stats, device, dtype: As in torch's BatchNorm.
        process_group: The ranks that share statistics, as a ProcessGroup or a 1-D DeviceMesh. By default
            all, through a group that only these layers use.
        eps_mode: In training, "plus" divides by `sqrt(var + eps)` and "clamp" by `sqrt(max(var, eps))`.
        channel_last: Channels are the last axis of the shape. `torch.channels_last` memory needs no flag.
        fuse_relu: Apply ReLU to the result.
        frozen: Use the running statistics, and never update them, whatever `train()` says.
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
        frozen: bool = False,
        **kwargs: Any,
    ) -> None:
        arguments = (num_features, eps, momentum, affine, track_running_stats, process_group, device, dtype)
        super().__init__(*arguments, eps_mode=eps_mode, frozen=frozen, **kwargs)
        self.channel_last = channel_last
        self.fuse_relu = fuse_relu

    def forward(self, input: Tensor, z: Tensor | None = None) -> Tensor:
        """`bn(input) + z`, then ReLU if `fuse_relu`."""
        if self._sbnconv_fuse_2d_only and input.dim() != 2:
            return self._normalize(input, None, False)
        return self._normalize(input, z, self.fuse_relu)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # Release 0.1.0 did not record what a converted layer had been. Unless fused, it was likely torch's.
        likely = self._sbnconv_path is not None and not (self.channel_last or self.fuse_relu)
        if type(self) is SyncBatchNorm and state.get("_sbnconv_from_torch", likely):
            self.__class__ = SyncBatchNormNd


class SyncBatchNormNd(SyncBatchNorm, torch.nn.BatchNorm2d):
    """What `convert` makes of `torch.nn.SyncBatchNorm`: a `SyncBatchNorm` that other libraries still find.

    They look for `BatchNorm2d` or torch's `SyncBatchNorm`, and treat the two alike. DDP refuses the second
    on the CPU, so this is the first. `SyncBatchNorm` itself is neither, because those libraries would replace
    a fused or channel-last layer with one that is not.
    """


class DataParallel(torch.nn.DataParallel):  # type: ignore[type-arg]
    """`torch.nn.DataParallel` whose replicas share the batch statistics of this module's layers."""

    def parallel_apply(self, replicas: Sequence[Any], inputs: Sequence[Any], kwargs: Any) -> list[Any]:
        return super().parallel_apply(synchronise_replicas(replicas), inputs, kwargs)


def make_process_group(group_size: int) -> "torch.distributed.ProcessGroup":
    """This rank's group of `group_size` consecutive ranks. Every rank must call it, with the same size."""
    return groups.consecutive_group(group_size)
