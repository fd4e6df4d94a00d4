"""Without labels, statistics stay where the outputs suggest that new ones would do harm."""

import copy

import pytest
import torch
from torch import nn

import sbnconv
from tests.equality import assert_same
from tests.recalibrate.support import as_one_batch, assert_statistics

CLASSES = torch.arange(400) % 4
RANDOM = torch.Generator().manual_seed(0)
X = torch.randn(4, 8, generator=RANDOM)[CLASSES] + 0.3 * torch.randn(400, 8, generator=RANDOM)


@pytest.fixture(scope="module")
def healthy():
    return trained(X, in_train_mode=True)


def trained(x, in_train_mode):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 4))
    model.train(in_train_mode)
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(60):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), CLASSES).backward()
        optimizer.step()
    return model.eval()


class IsFirstClass(nn.Module):
    def forward(self, scores):
        return scores[:, 0] - scores[:, 1:].logsumexp(1)


def accuracy(model, x=X):
    return (model(x).argmax(1) == CLASSES).float().mean()


@pytest.mark.parametrize(
    ("classes", "head"),
    [(1, nn.Identity()), (2, nn.Identity()), (1, nn.Softmax(1)), (1, IsFirstClass())],
    ids=["one", "two", "probabilities", "one logit"],
)
def test_a_healthy_model_is_kept(healthy, classes, head):
    x, model = X[classes > CLASSES], nn.Sequential(*copy.deepcopy(healthy), head).eval()
    assert accuracy(as_one_batch(healthy, x).float()) < accuracy(healthy) - 0.01
    before = copy.deepcopy(model)
    assert not any("sbnconv.recalibrate" in each.remedy for each in sbnconv.audit(model, data=x).findings)
    with pytest.raises(sbnconv.SbnconvError, match="include="):
        sbnconv.recalibrate(model, x)
    assert_same(before, model)
    sbnconv.recalibrate(model, x, include="*")
    assert_statistics(model, as_one_batch(before, x))


@pytest.mark.parametrize("shift", [0, 1, 100])
def test_data_of_all_classes_is_taken(healthy, shift):
    model = copy.deepcopy(healthy)
    sbnconv.recalibrate(model, X + shift)
    assert_statistics(model, as_one_batch(healthy, X + shift))


def test_labels_settle_it(healthy):
    model = copy.deepcopy(healthy)
    towards_first = (model[3].weight[0] * model[1].weight).detach().sign()
    model[1].running_mean -= 2 * towards_first * model[1].running_var.sqrt()
    assert accuracy(model) < 0.5
    assert sbnconv.recalibrate(model, (X, CLASSES)).effect.accuracy_after == accuracy(healthy)


def test_a_model_that_was_trained_in_eval_mode_is_kept():
    x = X + 3
    model = trained(x, in_train_mode=False)
    assert accuracy(as_one_batch(model, x).float(), x) < accuracy(model, x) - 0.01
    before = copy.deepcopy(model)
    with pytest.raises(sbnconv.SbnconvError, match="eval mode"):
        sbnconv.recalibrate(model, x)
    assert_same(before, model)


def test_an_average_without_its_buffers_is_repaired():
    x = X + 3
    model = trained(x, in_train_mode=True)
    model[1].reset_running_stats()
    assert accuracy(model, x) < 0.9
    sbnconv.recalibrate(model, x)
    assert accuracy(model, x) > 0.99
