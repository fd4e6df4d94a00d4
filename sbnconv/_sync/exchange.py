"""The exchange between processes: forward packets are gathered in rank order, and backward ones summed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from sbnconv import _torch_compat
from sbnconv._sync import rank_check


class Exchange(NamedTuple):
    """One layer's line to its peers. `group` is None for a process that is alone."""

    group: "dist.ProcessGroup | None"
    world_size: int
    layer: str
    check_seconds: float  # SBNCONV_CHECK_RANKS
    traced: bool  # by torch.compile

    def gather(self, packet: Tensor, phase: str) -> Tensor:
        """A row for each rank, from this rank's single row."""
        if self.group is None:
            return packet
        if self.traced:
            return _torch_compat.traceable_all_gather(packet, self.world_size, self.group.group_name)
        packets = packet.new_empty(self.world_size, packet.numel())
        self._run(phase, _torch_compat.all_gather, packets, packet)
        return packets

    def sum(self, packet: Tensor, phase: str) -> Tensor:
        """The sum over all ranks. It may overwrite `packet`."""
        if self.group is None:
            return packet
        if self.traced:
            return _torch_compat.traceable_all_reduce(packet, self.group.group_name)
        self._run(phase, _torch_compat.all_reduce, packet)
        return packet

    def differentiable_gather(self, packet: Tensor) -> Tensor:
        packets: Tensor = packet if self.group is None else _Gather.apply(packet, self)
        return packets

    def _run(self, phase: str, collective: Callable[..., None], *tensors: Tensor) -> None:
        """Runs a collective so that whatever goes wrong with it names the layer."""
        assert self.group is not None
        if self.check_seconds:
            rank_check.confirm(self.group, f"the {phase} of {self.layer}", self.check_seconds)
        try:
            collective(self.group, *tensors)
        except RuntimeError as error:
            error.add_note(
                f"Rank {dist.get_rank()} was in the {phase} of {self.layer}. If the ranks may have taken "
                "different paths through the model, set SBNCONV_CHECK_RANKS=30 to see where."
            )
            raise


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, packet: Tensor, exchange: Exchange) -> Tensor:
        ctx.exchange = exchange
        return exchange.gather(packet.contiguous(), "double backward")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _SumOwnRow.apply(grad, ctx.exchange), None


class _SumOwnRow(torch.autograd.Function):
    """The adjoint of `_Gather`: this rank's row of the sum over all ranks."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, exchange: Exchange) -> Tensor:
        ctx.exchange = exchange
        total = exchange.sum(rows.clone(memory_format=torch.contiguous_format), "double backward's sum")
        return total.narrow(0, dist.get_rank(exchange.group), 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Gather.apply(grad, ctx.exchange), None
