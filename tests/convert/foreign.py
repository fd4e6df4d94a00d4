"""Stand-ins for other packages' layers: their class paths and attributes, importable only for a while."""

import contextlib
import importlib
import importlib.util
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

VACANCY = "my_project.lib.sync_batchnorm.batchnorm"


@contextlib.contextmanager
def installed():
    """Gives `define(path, base)`, whose classes can be pickled inside the block and not loaded after it."""
    added = []

    def define(path, base=object):
        module, _, name = path.rpartition(".")
        parts = module.split(".")
        for prefix in (".".join(parts[:end]) for end in range(1, len(parts) + 1)):
            if prefix not in sys.modules:
                sys.modules[prefix] = types.ModuleType(prefix)
                added.append(prefix)
        if not hasattr(sys.modules[module], name):
            setattr(sys.modules[module], name, type(name, (base,), {"__module__": module}))
        return getattr(sys.modules[module], name)

    try:
        yield define
    finally:
        for name in added:
            del sys.modules[name]


@contextlib.contextmanager
def real(path):
    """The real class at `path`, if its package is installed, even with `--no-deps`.

    Only its own file runs. The packages above it, their registries and their compiled parts are left out.
    """
    module, _, name = path.rpartition(".")
    top, *below = module.split(".")
    spec = importlib.util.find_spec(top) or pytest.skip(f"{top} is not installed")
    folder, shells = Path(spec.submodule_search_locations[0]), {}
    for depth in range(len(below)):
        shell = types.ModuleType(".".join([top, *below[:depth]]))
        shell.__path__ = [str(folder.joinpath(*below[:depth]))]
        shells[shell.__name__] = shell
    registry = mock.Mock(MODELS=mock.Mock(register_module=lambda *_, **__: lambda cls: cls))
    stubs = {
        "mmengine.registry": registry,
        "mmcv.utils": mock.Mock(),
        "encoding.functions": types.ModuleType("encoding.functions"),
        "encoding.utils.misc": mock.Mock(EncodingDeprecationWarning=DeprecationWarning),
        "fairscale.internal": mock.Mock(torch_version=lambda: (1, 6)),  # which scripts nothing
        "fairscale.nn.checkpoint": mock.Mock(is_checkpointing=bool, is_recomputing=bool),
    }
    before = {key: sys.modules.pop(key, None) for key in (*stubs, *shells, module)}
    sys.modules.update(stubs | shells)
    try:
        yield getattr(importlib.import_module(module), name)
    finally:
        for key, value in before.items():
            sys.modules.pop(key, None)
            if value is not None:
                sys.modules[key] = value


class AnyRank(_BatchNorm):
    def _check_input_dim(self, input):
        pass

    def forward(self, input):
        return super().forward(input)


def with_attributes(layer, **attributes):
    vars(layer).update(attributes)
    return layer


def vacancy(define, channels):
    layer = define(f"{VACANCY}.SynchronizedBatchNorm2d", AnyRank)(channels)
    master = define("my_project.lib.sync_batchnorm.comm.SyncMaster")()
    master._master_callback = layer.reset_parameters
    return with_attributes(
        layer, _sync_master=master, _is_parallel=False, _parallel_id=None, _slave_pipe=None
    )


def apex(define, channels, **options):
    layer = define("apex.parallel.optimized_sync_batchnorm.SyncBatchNorm", AnyRank)(channels)
    return with_attributes(
        layer, **{"process_group": None, "channel_last": False, "fuse_relu": False, **options}
    )


def _simple(path, base=AnyRank, **attributes):
    return lambda define, channels: with_attributes(define(path, base)(channels), **attributes)


LAYERS = {
    "vacancy": vacancy,
    "apex": apex,
    "apex-python": _simple("apex.parallel.sync_batchnorm.SyncBatchNorm", process_group=None),
    "detectron2": _simple("detectron2.layers.batch_norm.NaiveSyncBatchNorm", nn.BatchNorm2d, _stats_mode=""),
    "fairscale": _simple(
        "fairscale.experimental.nn.sync_batchnorm.SyncBatchNorm",
        nn.BatchNorm2d,
        _process_group=None,
        saved_for_2nd_fwd=[],
        disable_patch_batchnorm=True,
    ),
    "horovod": _simple("horovod.torch.sync_batch_norm.SyncBatchNorm"),
    "openmmlab": _simple("mmengine.utils.dl_utils.parrots_wrapper.SyncBatchNorm", nn.SyncBatchNorm),
    "mmcv": _simple("mmcv.ops.sync_bn.SyncBatchNorm", group=None, group_size=1, stats_mode="default"),
    "mmdet3d": _simple("mmdet3d.models.layers.norm.NaiveSyncBatchNorm2d", nn.BatchNorm2d),
    "pytorchvideo": _simple(
        "pytorchvideo.layers.batch_norm.NaiveSyncBatchNorm2d", nn.BatchNorm2d, global_sync=True
    ),
    "encoding": _simple("encoding.nn.syncbn.SyncBatchNorm", activation="none", sync=True, devices=[0, 1]),
    "encoding-distributed": _simple("encoding.nn.syncbn.DistSyncBatchNorm", process_group=None),
    "mmengine": _simple("mmengine.model.utils._BatchNormXd"),
    "lightning": _simple("lightning.pytorch.plugins.layer_sync._BatchNormXd"),
}
