"""SBNCONV_CHECK_RANKS: before an exchange, the ranks confirm that they are all at the same place.

They talk through the group's key-value store, because a collective cannot be abandoned once it has begun.
"""

import itertools
import time
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch.distributed as dist

_AGREED = "agreed"
_LONGEST_PAUSE = 0.02
_rounds: "weakref.WeakKeyDictionary[dist.ProcessGroup, Iterator[int]]" = weakref.WeakKeyDictionary()


def confirm(group: "dist.ProcessGroup", place: str, seconds: float) -> None:
    """Returns once every rank of `group` is at `place`. Raises if one is elsewhere, or not there in time."""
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
    if verdict != _AGREED:
        raise RuntimeError(
            f"The ranks are out of step: {verdict}. Every rank must run the same synchronised layers in the "
            "same order; a rank with no data can pass an empty batch."
        )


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
        pause = min(2 * pause, _LONGEST_PAUSE)
