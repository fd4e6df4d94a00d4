"""Process groups: the layers' own, a user's, and carrying one through a pickle as a tuple of ranks."""

import warnings
import weakref
from typing import TypeAlias

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from sbnconv import _torch_compat

Group: TypeAlias = "dist.ProcessGroup"
# What a layer holds: a group, the ranks of one that a pickle could not restore, or None for all ranks.
SavedGroup: TypeAlias = "Group | DeviceMesh | tuple[int, ...] | None"

OWN_NAME = "sbnconv"

_AVAILABLE = dist.is_available()
# The default group and the layers' copy of it. torch holds both until `destroy_process_group`.
_own: "tuple[weakref.ref[Group], weakref.ref[Group]] | None" = None


def world() -> "Group | None":
    """The group of all ranks, or None outside a distributed job."""
    return dist.GroupMember.WORLD if _AVAILABLE and dist.is_initialized() else None


def is_distributed() -> bool:
    return world() is not None


def own_group(everyone: Group) -> Group:
    """Return the layers' copy of the default group, where their collectives never meet DDP's buckets.

    The first call makes it, and must come just before an exchange between all ranks. That is the one place
    where they are sure to meet: a layer may be built, copied or loaded on only some of them, at any time.
    """
    global _own
    group = _own[1]() if _own and _own[0]() is everyone else None
    if group is None:
        group = _copy_of(everyone)
        _torch_compat.name_group(OWN_NAME, group)
        _own = weakref.ref(everyone), weakref.ref(group)
    return group


def reserve_own_name() -> None:
    """Let a compiler look the own group up by name before it exists. This does not communicate."""
    everyone = world()
    if everyone is not None and not (_own and _own[0]() is everyone):
        _torch_compat.name_group(OWN_NAME, everyone)


def _copy_of(everyone: Group) -> Group:
    backends = {pair.partition(":")[2] for pair in dist.get_backend_config(everyone).split(",")}
    if not backends <= {"gloo", "nccl"}:  # Others have their own ways of making a group, or none.
        return everyone
    # A job that starts again on the same store must not find the addresses that the last one left.
    store, size = everyone.get_group_store(), everyone.size()
    generation = (store.add(f"{OWN_NAME}/arrivals/{size}", 1) - 1) // size
    return _torch_compat.copy_default_group(
        OWN_NAME, dist.PrefixStore(f"{OWN_NAME}/{size}/{generation}", store)
    )


def consecutive_group(group_size: int) -> Group:
    if not is_distributed():
        raise RuntimeError("make_process_group needs torch.distributed.init_process_group() first")
    world_size = dist.get_world_size()
    if not isinstance(group_size, int) or group_size < 1 or world_size % group_size:
        raise ValueError(f"group_size must divide the world size, {world_size}, but is {group_size!r}")
    group: Group = dist.new_subgroups(group_size)[0]
    return group


def check_group(group: object) -> "Group | None":
    """Turn a user's `process_group` argument into what a layer holds. Raise if it is no group."""
    if group is None or (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        return group
    if isinstance(group, DeviceMesh):
        return _group_of_mesh(group)
    if dist.is_available() and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("this rank is not a member of the process_group that it was given")
    raise TypeError(f"process_group must be a ProcessGroup, a 1-D DeviceMesh or None, not {group!r}")


def _group_of_mesh(mesh: DeviceMesh) -> Group:
    if mesh.ndim != 1:
        names = mesh.mesh_dim_names
        example = f"mesh[{names[0]!r}]" if names else "mesh.get_group(0)"
        raise ValueError(
            f"process_group must be a 1-D DeviceMesh, but this one has {mesh.ndim} dimensions. "
            f"Pass the one along which the batch is split, such as {example}."
        )
    if mesh.get_coordinate() is None:
        raise ValueError("this rank is not a member of the DeviceMesh that it was given as process_group")
    return mesh.get_group()


def resolve(group: SavedGroup, name: str) -> "Group | None":
    """Find the group of the layer `name`, which holds no live one. None means that it trains alone."""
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
    if isinstance(group, DeviceMesh):  # assigned to the attribute, past `check_group`
        return _group_of_mesh(group)
    raise ValueError(f"{name}: rank {dist.get_rank()} is not a member of its process_group ({group!r})")


def group_to_ranks(group: SavedGroup) -> tuple[int, ...] | None:
    """`group` as plain data. None stands for all ranks, and () for a group whose ranks are not known."""
    if group is None or isinstance(group, tuple):
        return group
    if is_distributed() and isinstance(group, DeviceMesh):
        group = _group_of_mesh(group)
    if is_distributed() and group is dist.group.WORLD:
        return None
    return _live_groups().get(group, ())


def group_from_ranks(saved: SavedGroup) -> SavedGroup:
    """This rank's group of exactly the saved ranks. Without one they are kept, for `resolve` to report."""
    if not isinstance(saved, tuple):
        return saved
    for group, ranks in _live_groups().items():
        if ranks == saved:
            return group
    return saved


def _live_groups() -> "dict[SavedGroup, tuple[int, ...]]":
    """This rank's groups, oldest first, so that ranks which search them agree."""
    if not is_distributed():
        return {}
    known = _torch_compat.process_group_ranks()
    return {group: tuple(ranks) for group, ranks in known.items() if isinstance(group, dist.ProcessGroup)}
