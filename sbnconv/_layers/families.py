"""Every class of BatchNorm layer that sbnconv knows. A new one is one entry here."""

import functools
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Literal

Kind = Literal["plain", "sync", "torch-sync"]

TORCH_SYNC = "torch.nn.modules.batchnorm.SyncBatchNorm"
BUNDLED = "sbnconv.nn.SyncBatchNorm"
BUNDLED_FROM_TORCH = "sbnconv.nn.SyncBatchNormNd"
BUNDLED_ACT = "sbnconv.nn.SyncBatchNormAct2d"
TIMM_ACT = "timm.layers.norm_act.BatchNormAct2d"
TIMM_SYNC_ACT = "timm.layers.norm_act.SyncBatchNormAct"

# What a converted layer remembers of its original. Pickles record these names, and `sbnconv.nn` reads them.
PATH = "_sbnconv_path"
SPATIAL_DIMS = "_sbnconv_rank"
ANY_NDIM = "_sbnconv_any_ndim"
FROM_TORCH = "_sbnconv_from_torch"
FUSE_2D_ONLY = "_sbnconv_fuse_2d_only"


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
    # Whatever its name says, it does not check how many dimensions its input has.
    unchecked_ndim: bool = False
    # It is an instance of torch's SyncBatchNorm, which is how other libraries find it.
    is_torch_sync: bool = False
    # It ignores `fuse_relu` and a residual unless channels are last, as they are in 2-D input.
    fuses_channel_last_only: bool = False
    # It runs the children `drop` and `act` after normalising.
    activation: bool = False
    # The third-party package that a converted file no longer needs.
    package: str | None = None
    # Those that mean nothing to any other class.
    own_attributes: tuple[str, ...] = ()
    group_attribute: str = "process_group"
    # How its training differed from the bundled layer's, beside `eps_mode`.
    training_note: str | None = None
    # In parallel training it divided by `sqrt(max(var, eps))`.
    clamps: bool = False
    # Why it is never converted.
    keep: str | None = None
    frozen: bool = False


_OURS = (
    *("process_group", "eps_mode", "channel_last", "fuse_relu", "frozen"),
    *(PATH, SPATIAL_DIMS, ANY_NDIM, FROM_TORCH, FUSE_2D_ONLY, "_sbnconv_place", "_sbnconv_tag"),
)
_TORCH_SYNC = ("process_group", "ddp_gpu_size", SPATIAL_DIMS, ANY_NDIM)
_NAIVE = (
    "{} averaged the ranks' statistics and tracked the biased variance. Training now weights every value "
    "equally and tracks the unbiased variance. Eval is unchanged."
)
# For `spatial_dims`: each class has its own, at the end of its name.
_NAMED = 0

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
    Family(("torch.nn.modules.batchnorm.BatchNorm[123]d",), "plain", spatial_dims=_NAMED),
    # The second is what frozen TorchScript has in place of a class: the operator's name.
    Family(("torch.nn.modules.batchnorm._BatchNorm", "torch.batch_norm"), "plain"),
    Family((TORCH_SYNC,), "torch-sync", synchronised=True, is_torch_sync=True, own_attributes=_TORCH_SYNC),
    Family((f"{BUNDLED}[123]d",), "sync", synchronised=True, spatial_dims=_NAMED, own_attributes=_OURS),
    Family((BUNDLED, BUNDLED_FROM_TORCH), "sync", synchronised=True, own_attributes=_OURS),
    Family((BUNDLED_ACT,), "sync", synchronised=True, spatial_dims=2, activation=True, own_attributes=_OURS),
    Family((TIMM_ACT,), "plain", spatial_dims=2, activation=True),
    Family(
        (TIMM_SYNC_ACT,),
        "torch-sync",
        synchronised=True,
        spatial_dims=2,
        activation=True,
        own_attributes=_TORCH_SYNC,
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
        own_attributes=_TORCH_SYNC,
    ),
    Family(
        ("*.SynchronizedBatchNorm[123]d",),
        synchronised=True,
        spatial_dims=_NAMED,
        unchecked_ndim=True,
        package="Synchronized-BatchNorm-PyTorch",
        own_attributes=("_sync_master", "_is_parallel", "_parallel_id", "_slave_pipe"),
        clamps=True,
    ),
    Family(
        (
            "apex.parallel.optimized_sync_batchnorm.SyncBatchNorm",
            "apex.parallel.sync_batchnorm.SyncBatchNorm",
        ),
        synchronised=True,
        fuses_channel_last_only=True,
        package="apex",
        own_attributes=("process_group", "channel_last", "fuse_relu"),
    ),
    Family(
        ("detectron2.layers.batch_norm.NaiveSyncBatchNorm",),
        synchronised=True,
        spatial_dims=2,
        package="detectron2",
        own_attributes=("_stats_mode",),
        training_note=_NAIVE.format("detectron2"),
    ),
    Family(
        ("fairscale.experimental.nn.sync_batchnorm.SyncBatchNorm",),
        synchronised=True,
        spatial_dims=2,
        unchecked_ndim=True,
        package="fairscale",
        own_attributes=("_process_group", "saved_for_2nd_fwd", "disable_patch_batchnorm"),
        group_attribute="_process_group",
    ),
    Family(
        ("horovod.torch.sync_batch_norm.SyncBatchNorm",),
        synchronised=True,
        package="horovod",
        training_note="The layers now synchronise through torch.distributed, and no longer through horovod.",
    ),
    *(
        Family(
            (f"{module}.parrots_wrapper.SyncBatchNorm",),
            synchronised=True,
            is_torch_sync=True,
            package=package,
            own_attributes=_TORCH_SYNC,
        )
        for package, module in (("mmengine", "mmengine.utils.dl_utils"), ("mmcv", "mmcv.utils"))
    ),
    Family(
        ("mmcv.ops.sync_bn.SyncBatchNorm",),
        synchronised=True,
        package="mmcv",
        own_attributes=("group", "group_size", "stats_mode"),
        group_attribute="group",
        training_note="mmcv weighted ranks equally or by images. Training now weights every value equally. "
        "A layer without running statistics no longer synchronises in eval; otherwise eval is unchanged.",
    ),
    Family(
        ("mmdet3d.models.layers.norm.NaiveSyncBatchNorm[12]d", "mmdet3d.ops.norm.NaiveSyncBatchNorm[12]d"),
        synchronised=True,
        spatial_dims=_NAMED,
        package="mmdet3d",
        own_attributes=("fp16_enabled",),
        training_note=_NAIVE.format("mmdet3d"),
    ),
    Family(
        ("pytorchvideo.layers.batch_norm.NaiveSyncBatchNorm[123]d",),
        synchronised=True,
        spatial_dims=_NAMED,
        package="pytorchvideo",
        own_attributes=("global_sync", "num_sync_devices", "num_groups"),
        training_note=f"{_NAIVE.format('pytorchvideo')} In place of num_sync_devices, pass "
        "process_group=sbnconv.nn.make_process_group(size) to sbnconv.convert.",
    ),
    Family(
        # Its BatchNorm1d, 2d and 3d are other names for the one class.
        ("encoding.nn.syncbn.SyncBatchNorm", "encoding.nn.syncbn.BatchNorm[123]d"),
        synchronised=True,
        package="PyTorch-Encoding",
        own_attributes=(
            *("activation", "inplace", "slope", "sync"),
            *("devices", "worker_ids", "master_queue", "worker_queues"),
        ),
        training_note=_NAIVE.format("PyTorch-Encoding"),
    ),
    Family(
        ("encoding.nn.syncbn.DistSyncBatchNorm",),
        synchronised=True,
        package="PyTorch-Encoding",
        own_attributes=("process_group",),
        training_note=_NAIVE.format("PyTorch-Encoding"),
    ),
    Family(("mmengine.model.utils._BatchNormXd",), package="mmengine"),
    Family(("*lightning*.plugins.layer_sync._BatchNormXd",), package="Lightning"),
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
    """Find the family of the class with exactly this path. Its bases are not looked at."""
    for family in FAMILIES:
        if any(fnmatchcase(class_path, pattern) for pattern in family.classes):
            return (
                replace(family, spatial_dims=int(class_path[-2])) if family.spatial_dims == _NAMED else family
            )
    return None
