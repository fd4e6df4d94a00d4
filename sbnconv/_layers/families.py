"""Every class of BatchNorm layer that sbnconv knows. A new one is one entry here."""

import functools
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

Kind = Literal["plain", "sync", "torch-sync"]

TORCH_SYNC = "torch.nn.modules.batchnorm.SyncBatchNorm"
TIMM_ACT = "timm.layers.norm_act.BatchNormAct2d"
TIMM_SYNC_ACT = "timm.layers.norm_act.SyncBatchNormAct"


@dataclass(frozen=True)
class Family:
    """Classes of layer that compute the same, and are converted in the same way."""

    # Patterns for the class's full path.
    classes: tuple[str, ...]
    # Which `--to` the class already is. None if converting always has something to do.
    kind: Kind | None = None
    synchronised: bool = False
    # The N of BatchNormNd. None if the class takes any input.
    spatial_dims: int | None = None
    # It runs the children `drop` and `act` after normalising.
    activation: bool = False
    # The third-party package that a converted file no longer needs.
    package: str | None = None
    # Attributes that mean nothing to any other class.
    machinery: tuple[str, ...] = ()
    group_attribute: str = "process_group"
    # How its training differed from the bundled layer's, beside `eps_mode`.
    caveat: str | None = None
    # In parallel training it divided by `sqrt(max(var, eps))`.
    clamps: bool = False
    # Why it is never converted.
    keep: str | None = None
    frozen: bool = False


_OURS = ("process_group", "eps_mode", "channel_last", "fuse_relu", "_sbnconv_path", "_sbnconv_rank")
_TORCH_SYNC = ("process_group", "ddp_gpu_size", "_sbnconv_rank")
_SPATIAL_DIMS = (1, 2, 3)

FROZEN = Family(
    ("*FrozenBatchNorm*",), frozen=True, keep="it is frozen, so it has no batch statistics to share"
)
SCRIPTED = Family(
    ("torch.jit._script.*", "torch.jit._trace.*"),
    keep="it is compiled TorchScript; convert the model before scripting it",
)
INPLACE_ABN = Family(
    ("*.InPlaceABN", "*.InPlaceABNSync", "inplace_abn.*ABN", "timm.*.InplaceAbn"),
    keep="inplace_abn has an activation, and scales by abs(weight) + eps, so BatchNorm cannot replace it",
)

FAMILIES = (
    *(Family((f"torch.nn.modules.batchnorm.BatchNorm{n}d",), "plain", spatial_dims=n) for n in _SPATIAL_DIMS),
    Family(("torch.nn.modules.batchnorm._BatchNorm",), "plain"),
    Family((TORCH_SYNC,), "torch-sync", synchronised=True, machinery=_TORCH_SYNC),
    *(
        Family((f"sbnconv.nn.SyncBatchNorm{n}d",), "sync", synchronised=True, spatial_dims=n, machinery=_OURS)
        for n in _SPATIAL_DIMS
    ),
    Family(("sbnconv.nn.SyncBatchNorm",), "sync", synchronised=True, machinery=_OURS),
    Family(
        ("sbnconv.nn.SyncBatchNormAct2d",),
        "sync",
        synchronised=True,
        spatial_dims=2,
        activation=True,
        machinery=_OURS,
    ),
    Family((TIMM_ACT,), "plain", spatial_dims=2, activation=True),
    Family(
        (TIMM_SYNC_ACT,),
        "torch-sync",
        synchronised=True,
        spatial_dims=2,
        activation=True,
        machinery=_TORCH_SYNC,
    ),
    Family(
        ("timm.models.layers.norm_act.BatchNormAct2d",), spatial_dims=2, activation=True, package="timm 0.6"
    ),
    Family(
        ("timm.models.layers.norm_act.SyncBatchNormAct",),
        synchronised=True,
        spatial_dims=2,
        activation=True,
        package="timm 0.6",
        machinery=_TORCH_SYNC,
    ),
    *(
        Family(
            (f"*.SynchronizedBatchNorm{n}d",),
            synchronised=True,
            spatial_dims=n,
            package="Synchronized-BatchNorm-PyTorch",
            machinery=("_sync_master", "_is_parallel", "_parallel_id", "_slave_pipe"),
            clamps=True,
        )
        for n in _SPATIAL_DIMS
    ),
    Family(
        (
            "apex.parallel.optimized_sync_batchnorm.SyncBatchNorm",
            "apex.parallel.sync_batchnorm.SyncBatchNorm",
        ),
        synchronised=True,
        package="apex",
        machinery=("process_group", "channel_last", "fuse_relu"),
    ),
    Family(
        ("detectron2.layers.batch_norm.NaiveSyncBatchNorm",),
        synchronised=True,
        spatial_dims=2,
        package="detectron2",
        machinery=("_stats_mode",),
        caveat="detectron2 weighted ranks equally or by images, and tracked the biased variance. Training "
        "now weights every value equally and tracks the unbiased variance. Eval is unchanged.",
    ),
    Family(
        ("fairscale.experimental.nn.sync_batchnorm.SyncBatchNorm",),
        synchronised=True,
        spatial_dims=2,
        package="fairscale",
        machinery=("_process_group", "saved_for_2nd_fwd", "disable_patch_batchnorm"),
        group_attribute="_process_group",
        caveat="Under activation checkpointing fairscale updated the running statistics once. They are now "
        "updated again by the recomputation, as in torch's layers.",
    ),
    Family(
        ("horovod.torch.sync_batch_norm.SyncBatchNorm",),
        synchronised=True,
        package="horovod",
        caveat="The layers no longer synchronise through horovod: training needs torch.distributed for that.",
    ),
    Family(("mmengine.model.utils._BatchNormXd",), package="mmengine"),
    Family(
        (
            "lightning.pytorch.plugins.layer_sync._BatchNormXd",
            "pytorch_lightning.plugins.layer_sync._BatchNormXd",
        ),
        package="Lightning",
    ),
    Family(
        ("torch.nn.modules.batchnorm.LazyBatchNorm?d",),
        keep="it is lazy and has not run yet; run the model once, then convert it",
    ),
    INPLACE_ABN,
    FROZEN,
    SCRIPTED,
)


@functools.lru_cache(maxsize=4096)
def family_of(class_path: str) -> Family | None:
    """The family of the class with exactly this path. Its bases are not looked at."""
    for family in FAMILIES:
        if any(fnmatchcase(class_path, pattern) for pattern in family.classes):
            return family
    return None
