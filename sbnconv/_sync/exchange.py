"""The exchange between processes, and the checks that keep it from waiting for a rank that will not come."""

import itertools
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from sbnconv import _torch_compat
from sbnconv._sync import groups, identity
from sbnconv._sync.groups import Group

_AGREED = "agreed"
_MAX_PAUSE = 0.02
_JOIN_SECONDS = 30.0

_rounds: "weakref.WeakKeyDictionary[Group, Iterator[int]]" = weakref.WeakKeyDictionary()
# DDP keeps a join's settings after the block has ended. These are the ones found to be such leftovers.
_ended_joins: weakref.WeakKeyDictionary[DistributedDataParallel, object] = weakref.WeakKeyDictionary()


class Exchange(NamedTuple):
    """One layer's line to its peers. `group` is None for a process that is alone."""

    group: "Group | None"
    is_world: bool  # Then the collectives go through the layers' own copy of `group`.
    world_size: int
    layer: str
    tag: Tensor
    check_seconds: float  # SBNCONV_CHECK_RANKS
    traced: bool  # by torch.compile

    def gather(self, packet: Tensor, phase: str) -> Tensor:
        """Gather a row from each rank, in their order."""
        if self.group is None:
            return packet
        if self.traced:
            return _torch_compat.traceable_all_gather(packet, self.world_size, self._group_name())
        packets = packet.new_empty(self.world_size, packet.numel())
        self._run(phase, _torch_compat.all_gather, packets, packet)
        return packets

    def sum(self, packet: Tensor, phase: str) -> Tensor:
        """Sum over all ranks. This may overwrite `packet`."""
        if self.group is None:
            return packet
        if self.traced:
            return _torch_compat.traceable_all_reduce(packet, self._group_name())
        self._run(phase, _torch_compat.all_reduce, packet)
        return packet

    def differentiable_gather(self, contents: Tensor) -> Tensor:
        """Gather packets that have no tags yet, under autograd."""
        if self.group is None:
            return contents
        packets = _Gather.apply(torch.cat([contents, self.tag[None]], 1), self)
        contents, _ = identity.open_packets(packets)
        identity.raise_if_mixed()
        return contents

    def _group_name(self) -> str:
        assert self.group is not None
        return groups.OWN_NAME if self.is_world else self.group.group_name

    def _run(self, phase: str, collective: Callable[..., None], *tensors: Tensor) -> None:
        """Run a collective so that whatever goes wrong with it names the layer."""
        group = self.group
        assert group is not None
        if self.check_seconds and (
            fault := confirm(group, f"the {phase} of {self.layer}", self.check_seconds)
        ):
            raise RuntimeError(f"The ranks are out of step: {fault}. {identity.SAME_ORDER}")
        try:
            collective(groups.own_group(group) if self.is_world else group, *tensors)
        except RuntimeError as error:
            identity.raise_if_mixed()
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


def guard_join() -> None:
    """Make a `join()` around the running DDP raise on every rank, should one run out of batches.

    A rank that has joined stands in for DDP's collectives only, so the others would wait for it forever.
    """
    ddp = _torch_compat.running_ddp()
    if ddp is None:
        return
    settings = _torch_compat.silent_join_settings(ddp)
    if settings is None or _ended_joins.get(ddp) is settings:
        return
    if not _torch_compat.make_join_throw(ddp):
        _ended_joins[ddp] = settings
    # A rank that has joined already cannot be told.
    elif fault := confirm(ddp.process_group, "a synchronised layer", _JOIN_SECONDS):
        raise RuntimeError(
            f"A rank seems to have run out of batches in DDP's join(): {fault}. Give it empty batches, or "
            "pass throw_on_early_termination=True to join(), which stops all ranks together."
        )


def confirm(group: Group, place: str, seconds: float) -> str | None:
    """Wait until every rank of `group` is at `place`. If one is elsewhere or late, say where they all are.

    The ranks talk through the group's store, because a collective cannot be abandoned once it has begun.
    """
    number = next(_rounds.setdefault(group, itertools.count()))
    store, me = group.get_group_store(), dist.get_rank()
    keys = {rank: _key(number, rank) for rank in dist.get_process_group_ranks(group)}
    try:
        store.set(keys[me], place)
        _wait(store, list(keys.values()), seconds)
        places = {rank: store.get(key).decode() if store.check([key]) else None for rank, key in keys.items()}
        finding = _AGREED if set(places.values()) == {place} else whereabouts("rank", places, seconds)
        # The first finding binds all, or a latecomer would start a collective that the others have left.
        verdict = store.compare_set(_key(number, "verdict"), "", finding).decode()
        if verdict == _AGREED:
            store.delete_key(_key(number - 1, me))
            store.delete_key(_key(number - 1, "verdict"))
    except dist.DistError as error:
        raise RuntimeError(f"Rank {me} is at {place}, and has lost contact with the other ranks") from error
    return None if verdict == _AGREED else verdict


def whereabouts(noun: str, places: Mapping[int, str | None], seconds: float) -> str:
    """`ranks 0, 1 reached A; rank 2 reached B`. A place of None was not reported within `seconds`."""
    members = defaultdict(list)
    for member, place in places.items():
        members[place].append(str(member))
    clauses = []
    for place, names in members.items():
        who = f"{noun} {names[0]}" if len(names) == 1 else f"{noun}s {', '.join(names)}"
        what = f"did not arrive within {seconds:g} s" if place is None else f"reached {place}"
        clauses.append(f"{who} {what}")
    return "; ".join(clauses)


def _key(number: int, owner: int | str) -> str:
    return f"sbnconv/{number}/{owner}"


def _wait(store: "dist.Store", keys: list[str], seconds: float) -> None:
    # Polled, because Store.wait prints a C++ stack trace when it times out.
    deadline, pause = time.monotonic() + seconds, 1e-4
    while not store.check(keys) and time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(2 * pause, _MAX_PAUSE)
