"""`sbnconv.recalibrate` in one process."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import sbnconv
from sbnconv import SbnconvError, recalibrate
from tests.equality import assert_same
from tests.recalibrate.support import as_one_batch, assert_statistics, network, sorted_images, statistics

X = sorted_images()


def codes(report):
    return [note.code for note in report.notes]


def actions(report):
    return {layer.name: layer.action for layer in report.layers}


@pytest.mark.parametrize(
    ("batch_size", "prepare"),
    [(1, nn.Module.train), (7, nn.Module.eval), (60, sbnconv.convert), (7, nn.DataParallel)],
)
def test_the_result_is_that_of_one_batch(batch_size, prepare):
    model = network()
    expected = as_one_batch(model, X)
    report = recalibrate(prepare(model), DataLoader(TensorDataset(X, torch.arange(60)), batch_size))
    assert_statistics(model, expected)
    assert list(actions(report).values()) == ["recalibrated"] * 3
    assert (report.effect.samples, codes(report)) == (60, ["effect-unknown"])


def test_nothing_else_changes():
    model = network()
    model(X).sum().backward()
    model[3].eval()
    before, buffer = copy.deepcopy(model), model[1].running_mean
    gradient = model[0].weight.grad.clone()
    data = (x + random.random() + np.random.rand() + torch.rand(()) for x in X.split(9))
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].tolist()
    recalibrate(model, data)
    assert_same(states, (torch.get_rng_state(), random.getstate(), np.random.get_state()[1].tolist()))
    assert model[1].running_mean is buffer
    assert torch.equal(model[0].weight.grad, gradient)
    assert not torch.equal(buffer, before[1].running_mean)
    model.load_state_dict(statistics(before), strict=False)
    assert_same(before, model)


def test_nan_statistics_and_nan_samples():
    model, x = network(), X.clone()
    model[5].running_var[0] = x[3, 0, 0, 0] = float("nan")
    report = recalibrate(model, x.split(8))
    assert_statistics(model, as_one_batch(model, X[torch.arange(60) != 3]))
    assert report.layers[1].reason == "its statistics were not finite"
    assert (report.effect.samples, codes(report)[0]) == (59, "left-out")


def test_the_report_says_how_far_a_layer_moved():
    layer = nn.BatchNorm1d(1)
    x = torch.randn(50, 1)
    [moved] = recalibrate(layer, (x - x.mean()) / x.std() * 2 + 3).layers
    assert moved.reason == "mean moved by 3.00 std, variance by a factor of 4.00"


class KeepsOneInEval(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[5].eval()
        return self


FREEZERS = {
    "eval": lambda model: model[5].eval() and model,
    "lightning": lambda model: setattr(model[5], "track_running_stats", False) or model,
    "ours": lambda model: sbnconv.convert(model, freeze="5"),
    "own train()": lambda model: KeepsOneInEval(*model).eval(),
}


@pytest.mark.parametrize("how", FREEZERS)
def test_frozen_layers_stay_unless_named(how):
    model = FREEZERS[how](network())
    assert actions(recalibrate(model, X)) == {"1": "recalibrated", "5": "kept", "10": "recalibrated"}
    assert_statistics(model, as_one_batch(network(), X, frozen=["5"]))
    recalibrate(model, X, include="*")
    assert_statistics(model, as_one_batch(network(), X))


def test_a_frozen_class_that_does_its_own_arithmetic():
    model = network()
    model[5] = pytest.importorskip("torchvision").ops.FrozenBatchNorm2d(8)
    assert actions(recalibrate(model, X))["5"] == "kept"
    recalibrate(model, X, include=["1", "5", "10"])
    assert_statistics(model, as_one_batch(network(), X))


def test_exclude_and_samples():
    model = network()
    report = recalibrate(model, X.split(7), exclude="1", samples=20)
    assert "first-samples" in codes(report)
    assert_statistics(model, as_one_batch(network(), X[:20], frozen=["1"]))


class ChannelsLast(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


def test_a_subclass_that_moves_the_channels():
    model, x = ChannelsLast(4), torch.randn(9, 4, 4) * torch.arange(1.0, 5)
    recalibrate(model, x)
    torch.testing.assert_close(model.running_var, x.var((0, 1)))


def test_samples_of_different_lengths_count_by_their_values():
    model = nn.Sequential(nn.BatchNorm1d(2), nn.ReLU(), nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3))
    signals = [torch.randn(1, 2, length) + length for length in (3, 4, 5, 5, 9)]
    recalibrate(model, signals)
    assert_statistics(model, as_one_batch(model, torch.cat(signals, 2)))


def test_a_layer_that_runs_twice_gets_both_inputs_and_one_that_never_runs_is_kept():
    layer = nn.BatchNorm1d(2, affine=False)
    model, x = nn.Sequential(layer, layer), torch.randn(40, 2) * 3 + 5
    layer.add_module("spare", nn.BatchNorm1d(2))
    assert actions(recalibrate(model, x)) == {"0": "recalibrated", "0.spare": "kept"}
    both = torch.cat([x, (x - x.mean(0)) / x.std(0, correction=0)])
    torch.testing.assert_close(layer.running_var, both.var(0))


def broken_loader():
    yield X
    raise OSError("the disk went away")


def with_nan_weight():
    model = network()
    model[4].weight.data[0] = float("nan")
    return model


@pytest.mark.parametrize(
    ("build", "data", "options", "match"),
    [
        (network, broken_loader, {}, "disk went away"),
        (network, list, {}, "no sample"),
        (network, lambda: X * float("nan"), {}, "60 samples because of NaN"),
        (network, lambda: X[:1], {}, "10 received one value"),
        (network, lambda: X[:, :2], {}, "does not run on the data"),
        (network, lambda: X, {"include": "absent"}, "matches no BatchNorm"),
        (network, lambda: X, {"samples": 0}, "above zero"),
        (network, lambda: X, {"metric": lambda _: 1 / 0}, "ZeroDivisionError"),
        (network, lambda: X, {"metric": lambda _: {"map": 1}}, "returned a dict"),
        (network, lambda: X, {"metric": lambda model: -model[1].running_mean.abs().sum()}, "worse"),
        (with_nan_weight, lambda: X, {}, "5 receives NaN"),
        (lambda: nn.BatchNorm2d(3).half(), lambda: X * 1000, {}, "float16 cannot hold"),
        (lambda: nn.Linear(8, 8), lambda: X, {}, "no BatchNorm"),
    ],
)
def test_after_an_error_nothing_has_changed(build, data, options, match):
    model = build()
    before = copy.deepcopy(model)
    with pytest.raises(SbnconvError, match=match):
        recalibrate(model, data(), **options)
    assert_same(before, model)


class ShadowsModules(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = network()
        self.modules = list(self.body)

    def train(self, mode=True):
        self.body[0].requires_grad_(False)
        return super().train(mode)

    def forward(self, x):
        for module in self.modules:
            x = module(x)
        return x


def test_a_model_that_shadows_a_method_and_freezes_in_train():
    model = ShadowsModules()
    recalibrate(model, X)
    assert_statistics(model.body, as_one_batch(network(), X))
    assert model.modules == list(model.body)
    assert model.body[0].weight.requires_grad


class OwnArithmetic(nn.BatchNorm1d):
    def forward(self, x):
        return (x - self.running_mean) / self.running_var.sqrt()


def test_a_layer_that_cannot_be_watched_is_not_said_to_be_idle():
    model = network()
    model[10] = OwnArithmetic(5)
    assert "cannot watch" in recalibrate(model, X).layers[2].reason
    with pytest.raises(SbnconvError, match=r"10 is kept: .* cannot watch"):
        recalibrate(model, X, include="10")
