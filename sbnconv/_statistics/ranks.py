"""Lets the ranks of a distributed job pool what they have measured, and fail together."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from sbnconv._errors import CannotRun, SbnconvError, describe
from sbnconv._sync import check_ranks_seconds

T = TypeVar("T")

_PATIENCE = 30.0  # seconds
_KEY = "sbnconv/recalibrate"


class _Failure(NamedTuple):
    message: str
    # It is a `CannotRun`, after which the ranks may try another way together.
    is_the_models: bool


@dataclass
class Ranks:
    """All the ranks of the job, or this process alone."""

    size: int = 1
    group: Any = None
    # The last error of which all ranks know. It must be raised as it is, or it would be shared again.
    shared_error: Exception | None = None

    def gather(self, value: T) -> list[T]:
        """Collect every rank's value, in the order of the ranks. Raise if one has failed instead."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        failures = {rank: each for rank, each in enumerate(values) if isinstance(each, _Failure)}
        if not failures:
            return values
        rank, worst = min(failures.items(), key=lambda pair: pair[1].is_the_models)
        if isinstance(value, _Failure) and value.is_the_models == worst.is_the_models:
            return values
        kind = CannotRun if worst.is_the_models else SbnconvError
        self.shared_error = kind(
            f"recalibrate failed on rank {rank}, so nothing was changed: {worst.message}"
        )
        raise self.shared_error

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Raise an error in the block on all ranks, in place of a wait for the one that had it."""
        try:
            yield
        except Exception as error:
            if self.size > 1 and error is not self.shared_error:
                message = str(error) if isinstance(error, SbnconvError) else describe(error)
                self.gather(_Failure(message, isinstance(error, CannotRun)))
                self.shared_error = error
            raise
        self.gather(None)


@contextmanager
def all_ranks(device: torch.device) -> Iterator[Ranks]:
    """Wait for every rank to call this, with the device of its model."""
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        yield Ranks()
        return
    ranks = Ranks(dist.get_world_size())
    _meet(ranks.size)
    with ExitStack() as stack:
        # Objects travel through the current GPU, which is the first on every rank unless a script has set it.
        if device.type != "cpu":
            stack.enter_context(torch.accelerator.device_index(device.index))
        elif "cpu:" not in dist.get_backend_config():
            ranks.group = dist.new_group(backend="gloo")
            stack.callback(dist.destroy_process_group, ranks.group)
        yield ranks


def _meet(size: int) -> None:
    """Meet in the store, since a collective cannot be abandoned."""
    seconds = check_ranks_seconds() or _PATIENCE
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
