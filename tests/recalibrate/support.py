"""A small model, data that is sorted by class, and torch's own answer in float64."""

import copy
import sys
from unittest import mock

import torch
from torch import nn

import sbnconv._statistics  # noqa: F401 (patched below)


def network():
    torch.manual_seed(1)
    first = nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.Dropout(0.5)
    second = nn.Conv2d(6, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*first, *second, nn.Linear(8, 5), nn.BatchNorm1d(5))


def sorted_images(number=60):
    noise = torch.randn(number, 3, 8, 8, generator=torch.Generator().manual_seed(2))
    return noise + torch.linspace(-3, 3, number).view(-1, 1, 1, 1)


def as_one_batch(model, images, frozen=()):
    """The model after one float64 step in training mode, with a momentum of 1 and no dropout."""
    reference = copy.deepcopy(model).double().eval()
    for name, layer in reference.named_modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) and name not in frozen:
            layer.train().momentum = 1.0
            layer.reset_running_stats()
    with torch.no_grad():
        reference(images.double())
    return reference.eval()


def little_memory(size=20_000):
    """Batches are then small, and all that waits goes to disk."""
    return mock.patch.object(sys.modules["sbnconv._statistics.estimate"], "free_memory", return_value=size)


def statistics(model):
    state = model if isinstance(model, dict) else model.state_dict()
    return {key: value.double() for key, value in state.items() if "running_" in key}


def assert_statistics(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(statistics(actual), statistics(expected), rtol=tolerance, atol=tolerance / 10)
