"""The exchange between processes: every rank's packet, stacked in rank order."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from sbnconv._sync import rank_check, settings
from sbnconv._torch_compat import traceable_all_gather


class Exchange(NamedTuple):
    """One layer's line to its peers. `group` is None for a process that is alone."""

    group: "dist.ProcessGroup | None"
    layer: str

    def gather(self, packet: Tensor, phase: str) -> Tensor:
        # Also in backward: on gloo it beats all_reduce, and every rank then adds in the same order.
        if self.group is None:
            return packet.unsqueeze(0)
        size = dist.get_world_size(self.group)
        if torch.compiler.is_compiling():
            return traceable_all_gather(packet, size, self.group.group_name).view(size, -1)
        packets = packet.new_empty(size * packet.numel())
        all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # before 2.14
        self.run(phase, all_gather, packets, packet)
        return packets.view(size, -1)

    def run(self, phase: str, collective: Callable[..., object], *tensors: Tensor) -> None:
        """Runs a collective so that whatever goes wrong with it names the layer."""
        assert self.group is not None
        if seconds := settings.check_ranks_seconds():
            rank_check.confirm(self.group, f"the {phase} of {self.layer}", seconds)
        try:
            collective(*tensors, group=self.group)
        except RuntimeError as error:
            error.add_note(
                f"Rank {dist.get_rank()} was in the {phase} of {self.layer}. If the ranks may have taken "
                "different paths through the model, set SBNCONV_CHECK_RANKS=30 to see where."
            )
            raise

    def differentiable_gather(self, packet: Tensor) -> Tensor:
        packets: Tensor = packet.unsqueeze(0) if self.group is None else _Gather.apply(packet, self)
        return packets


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
        total = rows.clone(memory_format=torch.contiguous_format)
        exchange.run("double backward's sum", dist.all_reduce, total)
        return total[dist.get_rank(exchange.group)]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Gather.apply(grad, ctx.exchange), None
