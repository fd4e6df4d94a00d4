"""A small model of our layers, and its single-process twin."""

import copy

import torch

from sbnconv.nn import SyncBatchNorm1d, SyncBatchNorm2d
from tests.sync.reference import assert_close


def small_net(device="cpu", dtype=torch.float64, **options):
    return torch.nn.Sequential(
        torch.nn.Conv2d(2, 4, 3),
        SyncBatchNorm2d(4, **options),
        torch.nn.ReLU(inplace=True),
        torch.nn.AdaptiveAvgPool2d(2),
        torch.nn.Flatten(),
        torch.nn.Linear(16, 3),
        SyncBatchNorm1d(3, **options),
        torch.nn.Tanh(),
    ).to(device, dtype)


def plain_twin(model):
    """A copy on the CPU in float64, with torch's layers in place of ours."""
    twin = copy.deepcopy(model)
    for module in twin.modules():
        for plain in (torch.nn.BatchNorm1d, torch.nn.BatchNorm2d):
            if isinstance(module, plain):
                module.__class__ = plain
    return twin.to("cpu", torch.float64)


def assert_same_state(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in actual.items():
        if tensor.is_floating_point():
            assert_close(tensor, expected[name], name)
        else:
            assert int(tensor) == int(expected[name]), name
