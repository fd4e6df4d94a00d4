"""Libraries that would mistake the layers for something else."""

import importlib.util
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import sbnconv
from sbnconv.nn import SyncBatchNorm


class Tokens(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.mT).mT


def layers():
    converted = sbnconv.convert(nn.Sequential(nn.BatchNorm2d(4), nn.SyncBatchNorm(4), Tokens(4)))
    return converted.append(SyncBatchNorm(4, fuse_relu=True))


def test_the_layers_enter_opacuss_registries_when_it_looks_at_them(monkeypatch):
    model = layers()
    registries = SimpleNamespace(VALIDATORS={nn.BatchNorm2d: "refuse"}, FIXERS={nn.BatchNorm2d: "replace"})
    monkeypatch.setitem(sys.modules, "opacus.validators", SimpleNamespace(ModuleValidator=registries))
    assert all(len(list(layer.parameters(recurse=False))) == 2 for layer in model)
    assert [registries.VALIDATORS.get(type(layer)) for layer in model] == ["refuse"] * 4
    assert [registries.FIXERS.get(type(layer)) for layer in model] == ["replace", "replace", None, None]


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("opacus"), reason="opacus is not installed")
def test_opacus_refuses_them_as_it_refuses_torchs():
    model = layers()
    from opacus.validators import ModuleValidator

    (refusal,) = ModuleValidator.validate(nn.BatchNorm2d(4))
    assert [type(error) for error in ModuleValidator.validate(model)] == [type(refusal)] * 4
    fixed = ModuleValidator.fix(model)
    assert [type(layer) for layer in fixed[:2]] == [nn.GroupNorm] * 2
    assert len(ModuleValidator.validate(fixed)) == 2


@pytest.mark.slow
def test_lightnings_weight_averaging_keeps_frozen_statistics():
    callbacks = pytest.importorskip("lightning.pytorch.callbacks")
    model = nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(2, affine=False))
    model.device = torch.device("cpu")
    model(torch.randn(8, 2) + 3)
    sbnconv.convert(model, freeze="0")
    before = {name: tensor.clone() for name, tensor in model[0].state_dict().items()}
    callbacks.StochasticWeightAveraging(0.1).reset_batch_norm_and_save_state(model)
    torch.testing.assert_close(model[0].state_dict(), before, rtol=0, atol=0)
    assert model[1].num_batches_tracked == 0
    model[0].running_mean = torch.zeros(2)
    assert not model[0].running_mean.any()


def test_fvcores_precise_batch_norm_keeps_frozen_statistics():
    precise_bn = pytest.importorskip("fvcore.nn.precise_bn")
    model = sbnconv.convert(nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(2)), freeze="0")
    precise_bn.update_bn_stats(model, torch.randn(2, 4, 2) + 3, 2)
    assert model[0].running_var.tolist() == [1, 1]
    assert model[1].running_mean.min() > 1
