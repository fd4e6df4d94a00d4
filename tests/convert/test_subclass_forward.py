"""Subclasses with a `forward` of their own: converted if they leave normalising to `super()`."""

import pickle

import pytest
import torch
from timm.layers import BatchNormAct2d
from torch import nn

import sbnconv


class Tokens(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


class Scaled(Tokens):
    @torch.autocast("cpu", enabled=False)
    def forward(self, x):
        return 2 * self.inner(x)

    def inner(self, x):
        return super(Scaled, self).forward(x)  # noqa: UP008


class Sparse(nn.BatchNorm1d):
    def forward(self, x):
        return torch.stack(list(map(super().forward, [x.flatten(0, 1)])))


class Activated(BatchNormAct2d):
    def forward(self, x):
        return super().forward(x.transpose(1, 2)[..., None]) - 1


class Masked(nn.BatchNorm1d):
    def forward(self, x):
        return self.masked(x) if self.training else super().forward(x)

    def masked(self, x):
        return (x - x.mean(0)) / (x.var(0) + self.eps).sqrt()


class SkipsItsBase(nn.BatchNorm1d):
    def forward(self, x):
        return super(nn.BatchNorm1d, self).forward(x)


class AsksForItsClass(nn.BatchNorm1d):
    def forward(self, x):
        return super(type(self), self).forward(x)


@pytest.mark.parametrize("cls", [Tokens, Scaled, Sparse, Activated])
def test_super_forward_reaches_the_bundled_layer(cls):
    x = torch.randn(3, 5, 4)
    layer = pickle.loads(pickle.dumps(sbnconv.convert(cls(4))))
    torch.testing.assert_close(layer(x), cls(4)(x))
    # Only the bundled layer's forward knows this flag.
    layer.frozen = True
    torch.testing.assert_close(layer(x), layer.eval()(x))
    layer.frozen = False
    assert type(sbnconv.convert(layer, to="plain")) is cls


@pytest.mark.parametrize("cls", [Tokens, Activated])
def test_super_forward_reaches_torchs_layer(cls, monkeypatch):
    layer = sbnconv.convert(cls(4), to="torch-sync")
    monkeypatch.setattr(nn.SyncBatchNorm, "forward", lambda _, x: x * 0 + 8)
    assert layer(torch.randn(3, 5, 4)).min() >= 7


@pytest.mark.parametrize("cls", [Masked, SkipsItsBase, AsksForItsClass])
def test_a_forward_that_would_miss_the_bundled_layer_is_kept(cls):
    with pytest.warns(UserWarning, match=cls.__name__):
        assert type(sbnconv.convert(cls(4))) is cls
