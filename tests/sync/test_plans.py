"""A layer remembers that a kind of call is valid. Whatever changes afterwards must still be noticed."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

from sbnconv._sync import training
from sbnconv.nn import SyncBatchNorm, SyncBatchNormAct2d
from tests.sync.operators import Operators
from tests.sync.reference import assert_close


@pytest.fixture
def layer(monkeypatch):
    monkeypatch.setenv("SBNCONV_BACKEND", "torch")
    layer = SyncBatchNorm(3)
    layer(torch.randn(4, 3), torch.randn(4, 3))
    return layer


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda layer: setattr(layer.weight, "data", torch.ones(2)), "expected 2 channels"),
        (lambda layer: setattr(layer, "running_var", torch.ones(5)), "expected 5 channels"),
        (lambda layer: setattr(layer, "running_mean", torch.ones(3, device="meta")), "is on meta"),
        (lambda layer: setattr(layer, "eps_mode", "max"), "eps_mode must be"),
    ],
    ids=["weight", "buffer", "device", "eps_mode"],
)
def test_a_change_to_the_layer_is_checked(layer, change, message):
    change(layer)
    with pytest.raises((ValueError, RuntimeError), match=message):
        layer(torch.randn(4, 3), torch.randn(4, 3))


def test_a_change_to_the_input_or_the_settings_is_checked(layer, monkeypatch):
    x = torch.randn(4, 3)
    for arguments, message in (((x.long(), x), "floating-point"), ((x, x[:1]), "z must have")):
        with pytest.raises(ValueError, match=message):
            layer(*arguments)
    monkeypatch.setenv("SBNCONV_BACKEND", "cudnn")
    with pytest.raises(ValueError, match="SBNCONV_BACKEND must be"):
        layer(x, x)


def test_options_take_effect_at_once(layer):
    x, z = torch.randn(2, 4, 3)
    layer.eps, layer.momentum, layer.fuse_relu = 0.5, 1.0, True
    assert_close(layer(x, z), (nn.BatchNorm1d(3, 0.5)(x) + z).relu(), "output")
    assert_close(layer.running_mean, x.mean(0), "running mean")


class Doubling(SyncBatchNorm):
    """Keeps its parameter where torch does, but computes the attribute, as some sharding tools do."""

    weight = property(lambda self: 2 * self._parameters["weight"])


@pytest.mark.parametrize("how", ["pruned", "parametrized", "property"])
def test_a_weight_that_is_computed_is_the_one_used(layer, how):
    if how == "pruned":
        prune.custom_from_mask(layer, "weight", torch.tensor([1, 0, 1]))
    elif how == "parametrized":
        parametrize.register_parametrization(layer, "weight", nn.Softplus())
    else:
        layer.__class__ = Doubling
    x = torch.randn(4, 3)
    assert_close(layer(x), nn.BatchNorm1d(3)(x) * layer.weight, "output")


def test_ever_new_shapes_do_not_fill_the_memory(layer, monkeypatch):
    monkeypatch.setattr(training, "_MAX_PLANS", 4)
    for size in range(2, 12):
        layer(torch.randn(size, 3))
    assert len(training._plans) <= 4


def _watch_everything(layer, seen):
    return nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module))


WATCHERS = {
    "forward hook": lambda layer, seen: layer.act.register_forward_hook(lambda act, *_: seen.append(act)),
    "backward hook": lambda layer, seen: layer.act.register_full_backward_hook(
        lambda act, *_: seen.append(act)
    ),
    "hook on all modules": _watch_everything,
}


@pytest.mark.parametrize("watcher", WATCHERS)
def test_a_relu_is_fused_only_while_nobody_watches_it(monkeypatch, watcher):
    monkeypatch.setenv("SBNCONV_BACKEND", "torch")
    layer, x, seen = SyncBatchNormAct2d(3, inplace=False), torch.randn(2, 3, 4, 4, requires_grad=True), []
    with WATCHERS[watcher](layer, seen):
        watched = layer(x)
        watched.sum().backward()
    assert layer.act in seen
    with Operators() as operators:
        assert torch.equal(layer(x), watched)
    assert torch.ops.aten.relu.default not in operators.work()
