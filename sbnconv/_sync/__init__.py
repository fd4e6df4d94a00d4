"""The machinery behind `sbnconv.nn`.

`training` picks a route for each call. The usual one is `function`, which runs the four primitives of a
`backend` (`portable`, or one in `cuda`) around an `exchange` between ranks. `operators` presents those
primitives to torch.compile. `differentiable` is the same mathematics in autograd's own operators, for double
backward and for the threads of `replicas`. With nothing to synchronise the layer is torch's BatchNorm:
`alone` in training, and `local` in eval.
"""

from sbnconv._sync.checks import check_eps_mode, check_input, check_ndim
from sbnconv._sync.groups import SavedGroup, check_group, consecutive_group, group_from_ranks, group_to_ranks
from sbnconv._sync.layer import describe_layer, ends_in_plain_relu
from sbnconv._sync.local import eval_batch_norm
from sbnconv._sync.replicas import synchronise_replicas
from sbnconv._sync.settings import check_ranks_seconds
from sbnconv._sync.training import training_forward

__all__ = [
    "SavedGroup",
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
    "synchronise_replicas",
    "training_forward",
]
