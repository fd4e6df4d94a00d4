"""The machinery behind `sbnconv.nn`.

`training` picks a route for each call. The usual one is `function`, which runs the four primitives of a
`backend` (`portable`, or one in `cuda`) around an `exchange` between ranks. `identity` makes sure that the
ranks exchanged the same layer's statistics, and `operators` presents the primitives to torch.compile.
DataParallel's threads meet in `replicas`. With nothing to synchronise, the layer is torch's: see `local`.
"""

from sbnconv._sync.groups import check_group
from sbnconv._sync.settings import check_ranks_seconds

__all__ = ["check_group", "check_ranks_seconds"]
