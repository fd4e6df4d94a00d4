"""What must not enter the running statistics: a batch that overflowed, and one that is being recomputed."""

import functools

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from sbnconv.nn import SyncBatchNorm
from tests.sync.models import assert_same_state, plain_twin, small_net
from tests.sync.operators import Operators
from tests.sync.ranks import rank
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
        (torch.float16, {"momentum": None}),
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


@pytest.mark.parametrize("flavour", FLAVOURS)
@pytest.mark.parametrize(("world_size", "momentum"), [(1, 0.1), (1, None), (2, 0.1), (2, None)])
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
