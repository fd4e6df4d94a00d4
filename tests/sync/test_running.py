"""What must not enter the running statistics: a batch that overflowed, and one that is being recomputed."""

import functools
import importlib.util

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import sbnconv
from sbnconv.nn import SyncBatchNorm
from tests.sync.models import assert_same_state, plain_twin, small_net
from tests.sync.operators import Operators, counted_launches
from tests.sync.ranks import fresh_auto, rank
from tests.sync.reference import assert_close

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_channel_that_is_not_finite_keeps_its_statistics_on_every_rank(on_backends, world_size):
    on_backends(world_size, _bad_batches, world_size)


def _bad_batches(world_size, device):
    layers = [
        (torch.float32, {}),
        (torch.float64, {"momentum": 1.0, "eps_mode": "clamp"}),
        (torch.bfloat16, {"fuse_relu": True}),
        (torch.float16, {}),
    ]
    for dtype, options in layers:
        layer = SyncBatchNorm(4, device=device, dtype=dtype, **options)
        twin = torch.nn.BatchNorm1d(1, momentum=layer.momentum, dtype=torch.float64)
        whole = torch.randn(world_size, 5, 4, 3).to(dtype)
        whole[-1, 0, 0, 0], whole[-1, 2, 1, 1], whole[0, 4, 2, 2] = torch.inf, -torch.inf, torch.nan
        y = layer(whole[rank()].to(device))
        twin(whole.flatten(0, 1)[:, 3:].double())
        assert y[:, :3].isnan().all(), "a loss scaler must still see it"
        assert y[:, 3].isfinite().all()
        assert layer.running_mean[:3].tolist() == [0] * 3
        assert layer.running_var[:3].tolist() == [1] * 3
        assert_close(layer.running_var[3:], twin.running_var, "the healthy channel's variance")
        assert layer.eval()(whole[0].nan_to_num(0, 0, 0).to(device)).isfinite().all()


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize(("dtype", "spread"), [(torch.float16, 5e3), (torch.float32, 1e25)], ids=str)
def test_so_does_one_whose_variance_is_too_large_for_its_buffer(on_backends, world_size, dtype, spread):
    on_backends(world_size, _too_large, dtype, spread)


def _too_large(dtype, spread, device):
    layer = SyncBatchNorm(2, device=device, dtype=dtype)
    layer((torch.randn(16, 2, 3) * torch.tensor([[spread], [1]])).to(device, dtype))
    assert (layer.running_mean[0], layer.running_var[0]) == (0, 1)
    assert layer.running_mean[1] != 0


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_batch_that_overflows_or_is_empty_does_not_dilute_a_cumulative_average(on_backends, world_size):
    on_backends(world_size, _cumulative, world_size)


def _cumulative(world_size, device):
    layer, twin = SyncBatchNorm(2, momentum=None, device=device), torch.nn.BatchNorm1d(2, momentum=None)
    for index, batch in enumerate(torch.randn(4, world_size, 8, 2) + 10):
        if index % 2:
            twin(batch.flatten(0, 1))
        else:
            batch[-1, 0, 0] = torch.inf
        layer(batch[rank()].to(device))
        layer(batch[rank(), :0].to(device))
    assert_same_state(layer.state_dict(), twin.state_dict())


def test_alone_on_a_gpu_the_guard_and_the_count_are_one_launch(on_kernels):
    on_kernels(1, _alone)


def _alone(device):
    for dtype in (torch.float32, torch.float16):
        layer, twin = (cls(200, device=device, dtype=dtype) for cls in (SyncBatchNorm, torch.nn.BatchNorm1d))
        x = torch.randn(4, 200, 3, device=device, dtype=dtype)
        x[0, 150, 0] = torch.inf
        with fresh_auto(device):
            layer(x)
            with counted_launches() as (names, operators):
                y = layer(x)
        assert (names, len(operators.work())) == (["store_finite"], 2)
        torch.testing.assert_close(y, [twin(x), twin(x)][1], rtol=0, atol=0, equal_nan=True)
        twin.running_mean[150], twin.running_var[150] = 0, 1
        torch.testing.assert_close(layer.state_dict(), twin.state_dict(), rtol=0, atol=0)


def test_alone_the_guard_reads_nothing_on_the_host():
    layer, x = SyncBatchNorm(3), torch.randn(4, 3)
    with Operators() as operators:
        layer(x)
    assert operators.host_reads() == []


def _save_convolutions(context, operator, *args, **kwargs):
    saved = operator is torch.ops.aten.convolution.default
    return CheckpointPolicy.MUST_SAVE if saved else CheckpointPolicy.PREFER_RECOMPUTE


FLAVOURS = {
    "reentrant": {"use_reentrant": True},
    "not reentrant": {"use_reentrant": False},
    "selective": {
        "use_reentrant": False,
        "context_fn": functools.partial(create_selective_checkpoint_contexts, _save_convolutions),
    },
}


@pytest.mark.parametrize(("world_size", "momentum"), [(1, 0.1), (2, None)])
@pytest.mark.parametrize("flavour", FLAVOURS)
def test_activation_checkpointing_counts_a_batch_once(on_backends, world_size, momentum, flavour):
    on_backends(world_size, _checkpointed, world_size, momentum, flavour)


def _checkpointed(world_size, momentum, flavour, device):
    model = small_net(device, momentum=momentum)
    twin = plain_twin(model)
    for batch in torch.randn(2, world_size, 3, 2, 6, 6, dtype=torch.float64):
        x, all_x = batch[rank()].to(device).requires_grad_(), batch.flatten(0, 1).requires_grad_()
        twin(all_x).exp().sum().backward()
        checkpoint(model, x, **FLAVOURS[flavour]).exp().sum().backward()
        assert_close(x.grad, all_x.grad.chunk(world_size)[rank()], "gradient")
        assert_same_state(model.state_dict(), twin.state_dict())


def test_nested_checkpoints_and_a_layer_used_twice():
    model = small_net()[1:2]
    twin, x = plain_twin(model), torch.randn(3, 4, 2, 2, dtype=torch.float64, requires_grad=True)

    def twice(x):
        return checkpoint(model, model(x).sin(), use_reentrant=False).sin()

    checkpoint(twice, x, use_reentrant=True).sum().backward()
    twin(twin(x).sin())
    assert_same_state(model.state_dict(), twin.state_dict())


def counting_the_second_pass(model):
    """What fairscale does: a reentrant checkpoint, in whose first pass the layers track nothing."""

    def forward(x):
        for module in model:
            module.track_running_stats = torch.is_grad_enabled()
        return model(x)

    return lambda x: checkpoint(forward, x, use_reentrant=True)


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("how", ["by hand", "nested", "fairscale", "fairscale, converted last"])
def test_a_checkpointer_that_counts_the_second_pass_counts_a_batch_once(on_ranks, world_size, how):
    if "fairscale" in how and not importlib.util.find_spec("fairscale"):
        pytest.skip("fairscale is not installed")
    on_ranks(world_size, _second_pass, world_size, how)


def _second_pass(world_size, how):
    model = sbnconv.convert(small_net(), "plain") if "last" in how else small_net()
    twin = plain_twin(model)
    if "fairscale" in how:
        call = sbnconv.convert(importlib.import_module("fairscale.nn").checkpoint_wrapper(model))
    else:
        inner = counting_the_second_pass(model)
        call = functools.partial(checkpoint, inner, use_reentrant=True) if how == "nested" else inner
    for batch in torch.randn(2, world_size, 3, 2, 6, 6, dtype=torch.float64):
        twin(batch.flatten(0, 1))
        call(batch[rank()].requires_grad_()).sum().backward()
    assert_same_state(model.state_dict(), twin.state_dict())
