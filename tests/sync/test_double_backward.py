"""Second derivatives across ranks."""

import pytest
import torch
import torch.distributed as dist

from sbnconv.nn import SyncBatchNorm
from tests.sync.models import plain_twin, small_net
from tests.sync.ranks import rank
from tests.sync.reference import assert_close

pytestmark = pytest.mark.slow


class Shared(torch.autograd.Function):
    """A tensor that all ranks hold alike, on its way into each rank's own computation."""

    @staticmethod
    def forward(ctx, tensor):
        return tensor.clone()

    @staticmethod
    def backward(ctx, grad):
        return Summed.apply(grad)


class Summed(torch.autograd.Function):
    """The sum over ranks, which they then all hold alike."""

    @staticmethod
    def forward(ctx, tensor):
        total = tensor.contiguous().clone()
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx, grad):
        return Shared.apply(grad)


@pytest.mark.parametrize(
    ("sizes", "fused", "eps_mode"),
    [
        ([1, 2], "", "plus"),
        ([2, 1], "add relu", "clamp"),
        ([2, 0, 1], "add relu", "plus"),
        ([1, 2], "relu", "plus"),
    ],
)
def test_gradcheck_and_gradgradcheck(on_devices, sizes, fused, eps_mode):
    on_devices(len(sizes), _gradcheck, sizes, fused, eps_mode)


def _gradcheck(sizes, fused, eps_mode, device):
    """All ranks together compute one function of the whole batch, so they perturb its inputs in step."""
    layer = SyncBatchNorm(
        2, eps=0.1, eps_mode=eps_mode, fuse_relu="relu" in fused, device=device, dtype=torch.float64
    )
    before, after = sum(sizes[: rank()]), sum(sizes[rank() + 1 :])

    def whole_batch(*inputs):
        x, z, weight, bias = map(Shared.apply, inputs)
        x, z = x.split(sizes)[rank()], z.split(sizes)[rank()]
        y = torch.func.functional_call(
            layer, {"weight": weight, "bias": bias}, (x, z if "add" in fused else None)
        )
        return Summed.apply(torch.nn.functional.pad(y, (0, 0, before, after)))

    x = torch.randn(sum(sizes), 2) * torch.tensor([0.1, 2.0])  # one variance on each side of eps
    inputs = [t.double().to(device).requires_grad_() for t in (x, torch.randn_like(x), *torch.randn(2, 2))]
    assert torch.autograd.gradcheck(whole_batch, inputs)
    assert torch.autograd.gradgradcheck(whole_batch, inputs)


@pytest.mark.parametrize("sizes", [[3, 2], [3, 0, 2]])
def test_a_gradient_penalty_equals_the_single_process_one(on_backends, sizes):
    on_backends(len(sizes), _gradient_penalty, sizes)


def _gradient_penalty(sizes, device):
    def penalised(model, x):
        score = model(x.requires_grad_()).square().sum()
        (slope,) = torch.autograd.grad(score, x, create_graph=True)
        loss = score + (slope.flatten(1).norm(dim=1) - 1).square().sum()
        return [loss.detach(), *torch.autograd.grad(loss, list(model.parameters()))]

    model, batch = small_net(device), torch.randn(sum(sizes), 2, 6, 6, dtype=torch.float64)
    expected = penalised(plain_twin(model), batch.clone())
    for share, whole in zip(penalised(model, batch.split(sizes)[rank()].to(device)), expected, strict=True):
        assert_close(Summed.apply(share), whole, "loss or gradient", 1e-9)


def test_third_derivatives_with_a_layer_that_feeds_itself(on_devices):
    on_devices(2, _third_derivative)


def _third_derivative(device):
    def derivatives(layer, x):
        value = layer(layer(x.requires_grad_()).sin()).sin().sum()
        for _ in range(3):
            dx, dweight = torch.autograd.grad(value, [x, layer.weight], create_graph=True)
            value = dx.sin().sum() + dweight.sum()
        return dx, dweight

    batch = torch.randn(2, 4, 3, dtype=torch.float64)
    dx, dweight = derivatives(SyncBatchNorm(3).to(device, torch.float64), batch[rank()].to(device))

    # torch's own BatchNorm is right only to the second order, so the reference is the formula.
    def formula(x):
        return (x - x.mean(0)) / (x.var(0, correction=0) + 1e-5).sqrt() * formula.weight

    formula.weight = torch.ones(3, dtype=torch.float64, requires_grad=True)
    all_dx, all_dweight = derivatives(formula, batch.flatten(0, 1))
    assert_close(dx, all_dx.chunk(2)[rank()], "input gradient", 1e-9)
    assert_close(Summed.apply(dweight), all_dweight, "weight gradient", 1e-9)


@pytest.mark.parametrize(
    ("residual", "relu", "activations"), [(True, False, 1), (False, True, 1), (True, True, 2)]
)
def test_only_a_relu_after_a_residual_saves_a_second_activation(on_backends, residual, relu, activations):
    assert on_backends(2, _saved_activations, residual, relu) == [activations] * 2


def _saved_activations(residual, relu, device):
    saved, x = [], torch.randn(4, 3, 8, 8, device=device, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda packed: packed):
        SyncBatchNorm(3, fuse_relu=relu, device=device)(x, x * 2 if residual else None)
    return sum(tensor.numel() for tensor in saved) // x.numel()
