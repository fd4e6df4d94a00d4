"""DDP's `join()`, in which a rank that has run out of batches stands in for DDP's collectives only."""

import weakref

from torch.nn.parallel import DistributedDataParallel

from sbnconv._torch_compat import has_live_join, running_ddp, silent_join_settings

# DDP keeps a join's settings after the block has ended. These are the ones found to be such leftovers.
_ended: weakref.WeakKeyDictionary[DistributedDataParallel, object] = weakref.WeakKeyDictionary()


def refuse_silent_join(name: str) -> None:
    """Raises on every rank at the first batch, since later the ranks that have left could not be told."""
    ddp = running_ddp()
    if ddp is None:
        return
    settings = silent_join_settings(ddp)
    if settings is None or _ended.get(ddp) is settings:
        return
    if has_live_join(ddp):
        raise RuntimeError(
            f"{name} cannot train inside DDP's join(): once a rank ran out of batches, the others would wait "
            "for its statistics forever. Pass throw_on_early_termination=True to join(), which stops all "
            "ranks together, or give a rank that has run out empty batches."
        )
    _ended[ddp] = settings
