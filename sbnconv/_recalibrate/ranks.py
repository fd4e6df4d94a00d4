"""How the ranks of a distributed job pool what they have measured, and fail together."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist

from sbnconv._errors import SbnconvError, describe
from sbnconv._sync import check_ranks_seconds

T = TypeVar("T")

_PATIENCE = 30.0  # seconds
_KEY = "sbnconv/recalibrate"


class RankFailed(SbnconvError):
    """Another rank has raised an error, and has told this one."""


@dataclass(frozen=True)
class _Failure:
    message: str


class Ranks:
    """All the ranks of the job, or this process alone."""

    def __init__(self, size: int) -> None:
        self.size = size

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in the order of the ranks. Raises `RankFailed` if one has failed instead."""
        values = self._gather(value)
        for rank, each in enumerate(values):
            if isinstance(each, _Failure):
                raise RankFailed(f"recalibrate failed on rank {rank}, so nothing was changed: {each.message}")
        return values

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """An error in the block on any rank is raised on all, in place of a wait for that rank."""
        try:
            yield
        except RankFailed:
            raise
        except Exception as error:
            self._gather(_Failure(str(error) if isinstance(error, SbnconvError) else describe(error)))
            raise
        self.gather(None)

    def _gather(self, value: object) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values


def meet(*, local: bool) -> Ranks:
    """Waits for all ranks to call it. They meet in the store, since a collective cannot be abandoned."""
    if local or not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return Ranks(1)
    size, seconds = dist.get_world_size(), check_ranks_seconds() or _PATIENCE
    assert dist.group.WORLD is not None
    store = dist.group.WORLD.get_group_store()
    number = store.add(_KEY, 0)
    arrived, outcome = f"{_KEY}/{number}/arrived", f"{_KEY}/{number}/outcome"
    store.add(arrived, 1)
    deadline = time.monotonic() + seconds
    while (present := store.add(arrived, 0)) < size and time.monotonic() < deadline:
        time.sleep(0.01)
    # The first finding binds all, or a latecomer would start a collective that the others have left.
    present = int(store.compare_set(outcome, "", str(present)))
    store.compare_set(_KEY, str(number), str(number + 1))
    if present < size:
        raise SbnconvError(
            f"only {present} of {size} ranks called recalibrate within {seconds:g} s. Call it on every rank, "
            "with an empty list where one has no data, or pass local=True to use this rank's data alone."
        )
    return Ranks(size)
