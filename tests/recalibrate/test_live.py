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
from sbnconv._recalibrate import estimate
from tests.equality import assert_same
from tests.recalibrate.support import as_one_batch, assert_statistics, network, sorted_images, statistics

X = sorted_images()


def actions(report):
    return {layer.name: layer.action for layer in report.layers}


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [1, 7, 60])
@pytest.mark.parametrize("prepare", [nn.Module.train, nn.Module.eval, sbnconv.convert, nn.DataParallel])
def test_the_result_is_that_of_one_batch(batch_size, prepare):
    model = network()
    expected = as_one_batch(model, X)
    report = recalibrate(prepare(model), DataLoader(TensorDataset(X, torch.arange(60)), batch_size))
    assert_statistics(model, expected)
    assert list(actions(report).values()) == ["recalibrated"] * 3
    assert report.notes == ["The statistics are from 60 samples, run as one batch."]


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
    assert "Left out 1 sample with NaN or Inf." in report.notes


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
    assert "the loader's first" in report.notes[1]
    assert_statistics(model, as_one_batch(network(), X[:20], frozen=["1"]))


class ChannelsLast(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


def test_a_subclass_that_moves_the_channels():
    model, x = ChannelsLast(4), torch.randn(9, 4, 4) * torch.arange(1.0, 5)
    recalibrate(model, x)
    torch.testing.assert_close(model.running_var, x.var((0, 1)))


def test_a_set_that_does_not_fit_comes_close_in_shuffled_batches(monkeypatch):
    monkeypatch.setattr(estimate, "_MOST_MEMORY", 300 * 4 * 6 * 6 * 6 * 4)
    model, x, sizes = network(), sorted_images(1200), []
    model.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    report = recalibrate(model, x.split(5))
    assert max(sizes) == 300
    assert "in 4 shuffled batches of about 300" in report.notes[0]
    expected = as_one_batch(model, x)(x.double())
    assert (model.eval()(x) - expected).square().mean().sqrt() < 0.02 * expected.std()


def test_batches_too_small_to_stand_for_the_set_go_layer_by_layer(monkeypatch):
    monkeypatch.setattr(estimate, "_MOST_MEMORY", 1)
    model = network()
    assert "layer by layer" in recalibrate(model, X).notes[0]
    assert_statistics(model, as_one_batch(model, X))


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
        (network, lambda: X * float("nan"), {}, "60 samples with NaN"),
        (network, lambda: X[:1], {}, "10 received one value"),
        (network, lambda: X[:, :2], {}, "does not run on the data"),
        (network, lambda: X, {"include": "absent"}, "matches no BatchNorm"),
        (network, lambda: X, {"samples": 0}, "above zero"),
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


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.step, self.head = nn.BatchNorm1d(2), nn.BatchNorm1d(2)

    def forward(self, x):
        for frame in x.unbind(1):
            self.step(frame)
        return self.head(x[:, 0])


def test_batches_that_take_different_paths_all_count():
    model, short, long = Recurrent(), torch.randn(5, 2, 2), torch.randn(7, 3, 2) + 4
    recalibrate(model, [short, long])
    torch.testing.assert_close(model.head.running_mean, torch.cat([short[:, 0], long[:, 0]]).mean(0))


@pytest.mark.parametrize(("limit", "method"), [("max", "as one batch"), ("300000", "shuffled batches")])
def test_a_container_s_memory_limit_counts(tmp_path, monkeypatch, limit, method):
    (tmp_path / "memory.max").write_text(f"{limit}\n")
    monkeypatch.setattr(estimate, "_MEMORY_LIMITS", [tmp_path / "absent", tmp_path / "memory.max"])
    assert method in recalibrate(network(), X).notes[0]


class OwnArithmetic(nn.BatchNorm1d):
    def forward(self, x):
        return (x - self.running_mean) / self.running_var.sqrt()


def test_a_layer_that_cannot_be_watched_is_not_said_to_be_idle():
    model = network()
    model[10] = OwnArithmetic(5)
    assert "cannot watch" in recalibrate(model, X).layers[2].reason
    with pytest.raises(SbnconvError, match=r"10 is kept: .* cannot watch"):
        recalibrate(model, X, include="10")
