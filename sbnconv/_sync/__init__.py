"""The machinery behind `sbnconv.nn`.

`training` picks a route for each call. The usual one is `function`, which runs the four primitives of a
`backend` (`portable`, or one in `cuda`) around an `exchange` between ranks. `identity` makes sure that the
ranks exchanged the same layer's statistics, and `operators` presents the primitives to torch.compile.
DataParallel's threads meet in `replicas`. With nothing to synchronise, the layer is torch's: see `local`.
"""

from sbnconv._sync.groups import check_group, consecutive_group, group_from_ranks, group_to_ranks
from sbnconv._sync.identity import attach_tag, describe_layer, place_of_construction
from sbnconv._sync.libraries import is_lightning_averaging, register_with_opacus
from sbnconv._sync.local import check_eps_mode, check_input, check_ndim, eval_batch_norm
from sbnconv._sync.replicas import synchronise_replicas
from sbnconv._sync.settings import check_ranks_seconds
from sbnconv._sync.training import ends_in_plain_relu, training_forward

__all__ = [
    "attach_tag",
    "check_eps_mode",
    "check_group",
    "check_input",
    "check_ndim",
    "check_ranks_seconds",
    "consecutive_group",
    "describe_layer",
    "ends_in_plain_relu",
    "eval_batch_norm",
    "group_from_ranks",
    "group_to_ranks",
    "is_lightning_averaging",
    "place_of_construction",
    "register_with_opacus",
    "synchronise_replicas",
    "training_forward",
]
