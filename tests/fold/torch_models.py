"""Small models for `sbnconv.fold`, and a fold that is compared with its original."""

import copy
import warnings

import torch
from torch import nn

import sbnconv


def seasoned(model):
    """With statistics and parameters that a wrong fold cannot hide behind."""
    generator = torch.Generator().manual_seed(0)
    for layer in nn.Module.modules(model):
        if getattr(layer, "running_var", None) is not None:
            for role in ("weight", "bias", "running_mean", "running_var"):
                if getattr(layer, role) is not None:
                    getattr(layer, role).data.uniform_(0.5, 1.5, generator=generator)
    return model


def left(model):
    return [name for name, layer in nn.Module.named_modules(model) if "running_var" in layer._buffers]


def fold(model, x, *other_calls, kept=(), **options):
    """Folds, and compares with the model on the example and on other arguments."""
    before = copy.deepcopy(seasoned(model).state_dict()), [each.training for each in nn.Module.modules(model)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        folded = sbnconv.fold(model, x, **options)
    torch.testing.assert_close(model.state_dict(), before[0], rtol=0, atol=0)
    assert [each.training for each in nn.Module.modules(model)] == before[1]
    assert not any(each.training for each in nn.Module.modules(folded))
    said = " ".join(str(each.message) for each in caught)
    assert left(folded) == list(kept), said
    assert all(name in said for name in kept)
    model.eval()
    for call in ((x,), *other_calls):
        with torch.no_grad():
            tolerance = {torch.float32: 1e-4, torch.float64: 1e-10}.get(x.dtype, 0.05)
            actual, expected = (each(*copy.deepcopy(call)) for each in (folded, model))
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    return folded


def images(size=6):
    return torch.randn(2, 4, size, size, generator=torch.Generator().manual_seed(size))


def conv(**options):
    return nn.Conv2d(4, 4, 1, **{"bias": False} | options)


class Net(nn.Module):
    """`forward` is any function of the model and its arguments."""

    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        defaults = {"conv": conv(), "bn": nn.BatchNorm2d(4), "other": conv()}
        for name, module in (defaults | modules).items():
            self.add_module(name, module)

    def forward(self, x, flag=False):
        return self.function(self, x, flag)
