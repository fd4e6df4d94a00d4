"""Process groups: making them, finding a layer's, and carrying them through a pickle as a tuple of ranks."""

import warnings
from typing import TypeAlias

import torch.distributed as dist

from sbnconv._torch_compat import process_group_ranks

# What a layer holds: a group, the ranks of one that a pickle could not restore, or None for all ranks.
SavedGroup: TypeAlias = "dist.ProcessGroup | tuple[int, ...] | None"


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def consecutive_group(group_size: int) -> "dist.ProcessGroup":
    if not is_distributed():
        raise RuntimeError("make_process_group needs torch.distributed.init_process_group() first")
    world_size = dist.get_world_size()
    if not isinstance(group_size, int) or group_size < 1 or world_size % group_size:
        raise ValueError(f"group_size must divide the world size, {world_size}, but is {group_size!r}")
    group: dist.ProcessGroup = dist.new_subgroups(group_size)[0]
    return group


def check_group(group: object) -> "dist.ProcessGroup | None":
    """What a layer should hold, given a user's `process_group` argument. Raises if that is no group."""
    if group is None or (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        return group
    if dist.is_available() and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("this rank is not a member of the process_group that it was given")
    raise TypeError(f"process_group must be a torch.distributed.ProcessGroup or None, not {group!r}")


def peers(group: SavedGroup, name: str) -> "dist.ProcessGroup | None":
    """The group that the layer `name` synchronises over, or None if this process is alone in it."""
    if isinstance(group, tuple):
        lost = f"{name} was saved with a process group of ranks {list(group)}, which could not be restored"
        if is_distributed() and dist.get_world_size() > 1:
            raise RuntimeError(
                f"{lost} on rank {dist.get_rank()}. Set the layer's process_group to a group of this job, "
                "or to None for all ranks."
            )
        warnings.warn(f"{lost}. It uses this process's batch alone.", stacklevel=2)
        return None
    if not is_distributed():
        return None
    if group is None:
        group = dist.group.WORLD
    elif not isinstance(group, dist.ProcessGroup):
        raise ValueError(f"{name}: rank {dist.get_rank()} is not a member of its process_group ({group!r})")
    return group if dist.get_world_size(group) > 1 else None


def group_to_ranks(group: SavedGroup) -> tuple[int, ...] | None:
    """`group` as plain data. None stands for all ranks, and () for a group whose ranks are not known."""
    if group is None or isinstance(group, tuple):
        return group
    if is_distributed() and group is dist.group.WORLD:
        return None
    return _live_groups().get(group, ())


def group_from_ranks(saved: SavedGroup) -> SavedGroup:
    """This rank's group of exactly the saved ranks. Without one they are kept, for `peers` to report."""
    if not isinstance(saved, tuple):
        return saved
    for group, ranks in _live_groups().items():
        if ranks == saved:
            return group
    return saved


def _live_groups() -> "dict[dist.ProcessGroup, tuple[int, ...]]":
    """This rank's groups, oldest first, so that ranks which search them agree."""
    if not is_distributed():
        return {}
    known = process_group_ranks()
    return {group: tuple(ranks) for group, ranks in known.items() if isinstance(group, dist.ProcessGroup)}
