"""The exchange between the replicas of a DataParallel, which run on one thread each.

They meet only in forward, and swap differentiable packets: autograd may run all their backward passes on
a single thread, where a meeting would deadlock.
"""

import contextlib
import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from sbnconv._sync import settings
from sbnconv._sync.exchange import whereabouts

_DEFAULT_PATIENCE = 600.0  # seconds
_END = "the end of the model"


class _ThreadState(threading.local):
    replica: "ReplicaContext | None" = None


_thread = _ThreadState()


class _PeerFailedError(Exception):
    """Unwinds a replica that was waiting for one that raised."""


class _Arrival(NamedTuple):
    place: str
    packet: Tensor
    stream: torch.cuda.Stream | None


class _Rendezvous:
    """The meetings of one forward pass. Each replica's n-th layer call goes to meeting n."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._changed = threading.Condition()
        self._meetings: defaultdict[int, dict[int, _Arrival]] = defaultdict(dict)
        self._finished: set[int] = set()
        self._failed = False

    def meet(self, number: int, replica: int, arrival: _Arrival) -> list[_Arrival]:
        seconds = settings.check_ranks_seconds() or _DEFAULT_PATIENCE
        with self._changed:
            present = self._meetings[number]
            present[replica] = arrival
            self._changed.notify_all()
            self._changed.wait_for(
                lambda: self._failed or len(present.keys() | self._finished) == self.size, seconds
            )
            if self._failed:
                raise _PeerFailedError
            places: dict[int, str | None] = dict.fromkeys(range(self.size))
            places.update(dict.fromkeys(self._finished, _END))
            places.update({index: other.place for index, other in present.items()})
            if set(places.values()) != {arrival.place}:
                raise RuntimeError(
                    f"The replicas are out of step: {whereabouts('replica', places, seconds)}. "
                    "Every replica must run the same synchronised layers in the same order."
                )
            return [present[index] for index in range(self.size)]

    def leave(self, replica: int, failed: bool) -> None:
        with self._changed:
            self._finished.add(replica)
            self._failed |= failed
            self._changed.notify_all()


class ReplicaContext:
    """One replica's part in a forward pass. Calling it runs the replica, with `current_replica` set."""

    def __init__(self, rendezvous: _Rendezvous, index: int, replica: Module) -> None:
        self.index = index
        self.is_alone = rendezvous.size == 1
        self._rendezvous = rendezvous
        self._replica = replica
        self._paths: dict[object, str] = {module: path for path, module in replica.named_modules()}
        self._calls = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outer, _thread.replica = current_replica(), self
        failed = True
        try:
            output = self._replica(*args, **kwargs)
            failed = False
        except _PeerFailedError:
            # torch raises the first error by replica number, which must be the real one.
            output = None
        finally:
            _thread.replica = outer
            self._rendezvous.leave(self.index, failed)
        return output

    def gather_at(self, layer: object, name: str) -> Callable[[Tensor], Tensor]:
        path = self._paths.get(layer)
        return functools.partial(self._gather, f"layer {path!r}" if path else name)

    def _gather(self, place: str, packet: Tensor) -> Tensor:
        stream = torch.cuda.current_stream(packet.device) if packet.is_cuda else None
        self._calls += 1
        rows = []
        for arrival in self._rendezvous.meet(self._calls, self.index, _Arrival(place, packet, stream)):
            # A copy between GPUs waits for the source's current stream, and that is set per thread.
            with contextlib.nullcontext() if arrival.stream is None else torch.cuda.stream(arrival.stream):
                rows.append(arrival.packet.to(packet.device))
        return torch.cat(rows)


def synchronise_replicas(replicas: Sequence[Module]) -> list[ReplicaContext]:
    """Callables to run in place of `replicas`, on one thread each, for one forward pass."""
    rendezvous = _Rendezvous(len(replicas))
    return [ReplicaContext(rendezvous, index, replica) for index, replica in enumerate(replicas)]


def current_replica() -> ReplicaContext | None:
    return _thread.replica
