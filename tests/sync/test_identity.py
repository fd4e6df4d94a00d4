"""Ranks that reach different layers raise with both names, and no finite wrong number goes on."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from torch import nn

import sbnconv
from sbnconv._sync import function
from sbnconv.nn import SyncBatchNorm1d
from tests.sync.ranks import rank

pytestmark = pytest.mark.slow


def two_branches(device="cpu"):
    return sbnconv.convert(nn.ModuleDict({"colour": nn.BatchNorm1d(2), "depth": nn.BatchNorm1d(2)})).to(
        device
    )


def assert_names_both(step, device="cpu"):
    """A GPU tells the host when it gets there, and the layer's next call raises."""
    with pytest.raises(RuntimeError, match="out of step") as error:  # noqa: PT012
        step()
        assert device != "cpu"
        torch.cuda.synchronize()
        function.raise_if_mixed()
    assert "'colour'" in str(error.value)
    assert "'depth'" in str(error.value)


@pytest.mark.parametrize(("world_size", "shape"), [(3, (4, 2)), (2, (3, 2, 2777))], ids=["small", "large"])
def test_layers_in_another_order_are_named_and_not_mixed(on_backends, world_size, shape):
    on_backends(world_size, _other_order, shape)


def _other_order(shape, device):
    model, x = two_branches(device), torch.randn(shape, device=device, requires_grad=True)
    mine = "depth" if rank() == 1 else "colour"
    assert_names_both(lambda: model[mine](x), device)
    assert not model[mine].running_mean.any()

    outputs = {name: layer(x) for name, layer in model.items()}
    assert_names_both(lambda: outputs[mine].sum().backward(), device)


def test_until_the_host_learns_of_it_the_results_are_nan(on_backends):
    on_backends(2, _host_is_ahead)


def _host_is_ahead(device):
    model, x = two_branches(device), torch.randn(4, 2, device=device, requires_grad=True)
    mine = "depth" if rank() else "colour"
    with mock.patch.object(function, "raise_if_mixed"):
        assert model[mine](x).isnan().all()
        outputs = {name: layer(x) for name, layer in model.items()}
        assert torch.autograd.grad(outputs[mine].sum(), x)[0].isnan().all()
    assert_names_both(lambda: model["colour"](x), device)


def test_double_backward_is_checked_too(on_ranks):
    on_ranks(2, _double_backward)


def _double_backward():
    model, x = two_branches(), torch.randn(4, 2, requires_grad=True)
    outputs = [layer(x) for layer in model.values()]
    assert_names_both(lambda: torch.autograd.grad(outputs[rank()].sum(), x, create_graph=True))


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Sequential(SyncBatchNorm1d(2)) for _ in range(2))


def test_layers_built_by_hand_are_told_apart_whatever_else_a_rank_builds(on_ranks):
    on_ranks(2, _built_by_hand)


def _built_by_hand():
    x = torch.randn(4, 2)
    models = [Heads() for _ in range(1 + rank())]
    model = pickle.loads(pickle.dumps(copy.deepcopy(models[-1]))) if rank() else models[0]
    for layers in (model.heads, [SyncBatchNorm1d(2), SyncBatchNorm1d(2)]):
        for layer in layers:
            assert layer(x).isfinite().all()
        with pytest.raises(RuntimeError, match="out of step"):
            layers[rank()](x)


def test_a_wrapper_on_one_rank_does_not_rename_its_layers(on_ranks):
    on_ranks(2, _wrapped_on_one_rank)


def _wrapped_on_one_rank():
    model = nn.Sequential(nn.BatchNorm1d(2, momentum=1.0))
    sbnconv.convert(nn.DataParallel(model) if rank() else model)
    model(torch.full((2, 2), float(rank())))
    assert model[0].running_mean.tolist() == [0.5, 0.5]


def test_layers_that_share_a_compiled_graph_are_told_apart(on_ranks):
    on_ranks(2, _compiled)


def _compiled():
    torch.compiler.reset()
    x = torch.randn(4, 2)
    layers = [torch.compile(layer, backend="aot_eager", fullgraph=True) for layer in two_branches().values()]
    assert all(layer(x).isfinite().all() for layer in layers)
    assert_names_both(lambda: layers[rank()](x))


def test_an_unused_output_on_a_compiled_rank_beside_an_eager_one_is_an_error(on_ranks):
    on_ranks(2, _unused_output)


def _unused_output():
    torch.compiler.reset()
    model, x = two_branches(), torch.randn(4, 2, requires_grad=True)

    def both(x):
        return model["colour"](x), model["depth"](x)

    compiled = torch.compile(both, backend="aot_eager", fullgraph=True)
    gradients = [torch.autograd.grad(call(x)[0].exp().sum(), x) for call in (both, compiled)]
    torch.testing.assert_close(*gradients)

    used, _ = (both if rank() else compiled)(x)
    if rank() == 0:  # It raises before any exchange, so the other rank need not come.
        with pytest.raises(RuntimeError, match="out of step"):
            used.exp().sum().backward()
