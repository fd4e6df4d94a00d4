"""Converted and frozen layers on several ranks."""

import copy
import importlib.util
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import sbnconv
from tests.convert import foreign
from tests.sync.ranks import rank

pytestmark = pytest.mark.slow


def shares(*shape):
    """Every rank's batch, each with its own mean."""
    x = torch.randn(dist.get_world_size(), *shape)
    return torch.stack([share + 3 * index for index, share in enumerate(x)])


def test_a_frozen_layer_communicates_with_nobody(on_ranks):
    on_ranks(2, _frozen_on_one_rank)


def _frozen_on_one_rank():
    model = sbnconv.convert(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), freeze=True)
    if rank() == 0:  # Rank 1 is at the closing barrier, which any exchange would run into.
        x = torch.randn(4, 3)
        y = model(x)
        y.sum().backward()
        assert torch.equal(y, model.eval()(x))


def test_ddp_on_the_cpu_trains_what_was_torchs_or_timms_or_is_frozen(on_ranks):
    pytest.importorskip("timm")
    on_ranks(2, _ddp)


def _ddp():
    import timm

    def build(synchronised):
        torch.manual_seed(0)
        norms = [timm.layers.BatchNormAct2d(3, act_layer=nn.SiLU), synchronised(3), nn.BatchNorm2d(3)]
        layers = [layer for norm in norms for layer in (nn.Conv2d(3, 3, 1), norm)]
        return nn.Sequential(*layers, nn.Conv2d(3, 3, 1), timm.layers.BatchNormAct2d(3)).double()

    twin, model = build(nn.BatchNorm2d), sbnconv.convert(build(nn.SyncBatchNorm), freeze="5")
    twin[5].eval()
    for each in (twin, model):
        timm.utils.freeze(each, ["7"])
    x = shares(2, 3, 4, 4).double()
    for each, batch in ((DistributedDataParallel(model), x[rank()]), (twin, x.flatten(0, 1))):
        optimizer = torch.optim.SGD(each.parameters(), lr=0.1)
        for _ in range(2):
            optimizer.zero_grad()
            each(batch).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_statistics_helpers_see_the_batches_of_all_ranks(on_ranks):
    pytest.importorskip("fvcore")
    on_ranks(2, _helpers)


def _helpers():
    from fvcore.nn.precise_bn import update_bn_stats

    batches = [shares(16, 3, 8, 8) for _ in range(2)]
    # fvcore corrects the variance by this rank's count of values, not all ranks': about 1 in 4,000 here.
    helpers = {
        torch.optim.swa_utils.update_bn: 1e-5,
        lambda data, model: update_bn_stats(model, data, 2): 1e-3,
    }
    for update, tolerance in helpers.items():
        model, twin = sbnconv.convert(nn.SyncBatchNorm(3)), nn.BatchNorm2d(3)
        update([batch[rank()] for batch in batches], model)
        update([batch.flatten(0, 1) for batch in batches], twin)
        torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=tolerance, atol=1e-5)


@pytest.mark.parametrize(
    ("path", "ndim", "unbiased"),
    [
        ("mmdet3d.models.layers.norm.NaiveSyncBatchNorm1d", 2, False),
        ("mmdet3d.models.layers.norm.NaiveSyncBatchNorm2d", 4, False),
        ("pytorchvideo.layers.batch_norm.NaiveSyncBatchNorm3d", 5, False),
        ("fairscale.experimental.nn.sync_batchnorm.SyncBatchNorm", 2, True),
        ("fairscale.experimental.nn.sync_batchnorm.SyncBatchNorm", 5, True),
    ],
)
def test_training_matches_the_real_class(on_ranks, path, ndim, unbiased):
    if not importlib.util.find_spec(package := path.partition(".")[0]):
        pytest.skip(f"{package} is not installed")
    on_ranks(2, _beside_real_class, path, ndim, unbiased)


def _beside_real_class(path, ndim, unbiased):
    x, weights = (shares(4, 3, *[2] * (ndim - 2))[rank()] for _ in range(2))
    with foreign.real(path) as cls:
        original, converted = (cls(num_features=3, momentum=1.0) for _ in range(2))
        results = []
        for layer in (original, sbnconv.convert(converted)):
            y = layer(x.requires_grad_())
            results.append([y, torch.autograd.grad((y * weights).sum(), x), layer.running_mean])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    values = 2 * x.numel() / 3
    correction = 1 if unbiased else values / (values - 1)
    torch.testing.assert_close(converted.running_var, original.running_var * correction)


def test_accelerate_prepares_a_converted_model(on_ranks):
    pytest.importorskip("accelerate")
    on_ranks(2, _accelerate)


def _accelerate():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    twin = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh()).double()
    model, x = sbnconv.convert(copy.deepcopy(twin)), shares(4, 3).double()
    launched = {"WORLD_SIZE": "2", "RANK": str(rank()), "LOCAL_RANK": str(rank()), "LOCAL_WORLD_SIZE": "2"}
    with mock.patch.dict("os.environ", launched | {"MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}):
        try:
            accelerator = Accelerator(cpu=True)
            prepared = accelerator.prepare(model)
            assert isinstance(prepared, DistributedDataParallel)
            accelerator.backward(prepared(x[rank()]).exp().mean())
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
    twin(x.flatten(0, 1)).exp().mean().backward()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    torch.testing.assert_close(model[0].weight.grad, twin[0].weight.grad)


def test_convert_takes_a_device_mesh(on_ranks):
    on_ranks(2, _device_mesh)


def _device_mesh():
    mesh, x = init_device_mesh("cpu", (2, 1), mesh_dim_names=("data", "model")), shares(4, 3)
    for axis, batch in (("data", x.flatten(0, 1)), ("model", x[rank()])):
        layer = sbnconv.convert(nn.BatchNorm1d(3, momentum=1.0), process_group=mesh[axis])
        layer(x[rank()])
        torch.testing.assert_close(layer.running_mean, batch.mean(0))
