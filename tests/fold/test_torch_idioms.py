"""`sbnconv.fold` on the ways in which well-known repositories write their models.

PYTEST_DONT_REWRITE: the models' own `assert` statements must compile as they do for a user.
"""

from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from tests.fold.torch_models import Net, conv, fold, images


def pair():
    return nn.Sequential(conv(), nn.BatchNorm2d(4))


def test_a_feature_extractor_keeps_only_the_layers_whose_input_it_returns():
    utils = pytest.importorskip("torchvision.models._utils")
    backbone = nn.Sequential(OrderedDict(conv=conv(), bn=nn.BatchNorm2d(4), relu=nn.ReLU(), stage=pair()))
    fold(utils.IntermediateLayerGetter(backbone, {"stage": "out"}), images())
    fold(utils.IntermediateLayerGetter(backbone, {"conv": "raw", "stage": "out"}), images(), kept=["bn"])


def first_of(block, x):
    return block.conv(x)


def hooked(m, x):
    seen = []
    with m.block.conv.register_forward_hook(lambda *call: seen.append(call[2])):
        m(x)
    return seen


@pytest.mark.parametrize(
    "method",
    [
        lambda m, x: first_of(m.block, x),
        lambda m, x: m.helper(m.block, x),
        lambda m, x, name="conv": getattr(m.block, name)(x),
        hooked,
    ],
)
def test_a_method_that_reaches_into_a_block(method):
    helper = staticmethod(lambda block, x: block.conv(x))
    cls = type("WithMethod", (Net,), {"method": method, "helper": helper})
    model = cls(lambda m, x, _: m.block(x), bn=None, block=Net(lambda m, x, _: m.bn(m.conv(x))))
    folded = fold(model, images(), kept=["block.bn"])
    torch.testing.assert_close(folded.method(images()), model.method(images()))


class WithActivation(nn.Conv2d):
    activates = False

    def forward(self, x):
        y = super().forward(x)
        return y.relu() if self.activates else y


class SamePadding(nn.Conv2d):
    def forward(self, x):
        if x.shape[-1] % 2 == 0:
            x = functional.pad(x, [0, 1, 0, 1])
        return functional.conv2d(x, self.weight, self.bias, self.stride)


class WithNorm(nn.Conv2d):
    """As in detectron2."""

    def forward(self, x):
        x = functional.conv2d(x, self.weight, self.bias, self.stride)
        if self.norm is not None:
            x = self.norm(x)
        return x


def test_a_convolution_that_may_change_its_result():
    model = nn.Sequential(WithActivation(4, 4, 1), nn.BatchNorm2d(4))
    folded = fold(model, images(), kept=["1"])
    model[0].activates = folded[0].activates = True
    torch.testing.assert_close(folded(images()), model(images()))


def test_a_convolution_that_decides_how_to_pad():
    fold(nn.Sequential(SamePadding(4, 4, 3, 2, bias=False), nn.BatchNorm2d(4)), images(), (images(7),))


def test_a_convolution_that_holds_its_layer():
    model = WithNorm(4, 4, 1, bias=False)
    model.norm = nn.BatchNorm2d(4)
    fold(model, images())


def test_a_layer_behind_a_property():
    class Block(Net):
        @property
        def norm1(self):
            return getattr(self, self.norm1_name)

    model = Block(lambda m, x, flag: x if flag else m.norm1(m.conv(x)))
    model.norm1_name = "bn"
    fold(model, images(), (images(), True))


def test_a_method_that_returns_the_model():
    def freeze(self, flag=True):
        self.bn.weight.requires_grad = not flag
        return self

    fold(type("Freezing", (Net,), {"freeze": freeze})(lambda m, x, _: m.bn(m.conv(x))), images())


def checked(m, x, _):
    if x.dim() != 4 or x.shape[1] != 4:
        raise ValueError(f"The shape is {x.shape}.")
    for layer in m.blocks[0]:
        assert x.dim() > 2, "too few axes"
        x = layer(x)
    return x


def checked_in_a_branch(m, x, flag):
    for index, layer in enumerate(m.blocks[0]):
        if not (flag and index):
            assert x.dim() == 4
            x = layer(x)
    return x


def darknet(m, x, flag):
    for block in m.blocks:
        x = block[0](x, 416) if flag is None else block(x)
    return x


def cut(m, x, flag):
    for block in m.blocks:
        x = checkpoint(block[: 2 - flag], x, use_reentrant=False)
    return x


def checkpointed(m, x, flag):
    if flag:
        return checkpoint_sequential(m.blocks[0], 2, x, use_reentrant=False)
    return m.blocks[0](x)


def heads(m, x, flag):
    return {name: block(x) for name, block in m.blocks.named_children() if not flag}


@pytest.mark.parametrize("forward", [checked, darknet, checkpointed, heads, checked_in_a_branch, cut])
def test_ways_to_run_a_block(forward):
    kept = ["blocks.0.1"] if forward in (checked_in_a_branch, cut) else []
    fold(Net(forward, bn=None, blocks=nn.ModuleList([pair()])), images(), (images(), True), kept=kept)


def test_a_local_list_of_blocks():
    def forward(m, x, flag):
        stages = [m.block]
        for index, stage in enumerate(stages):
            x = stage(x) if index >= flag else x
        return x

    block = Net(lambda m, x, _: m.bn(m.conv(x)))
    fold(Net(forward, bn=None, block=block), images(), (images(), True))


def enumerated(m, x, flag):
    """As in PointNet++."""
    x = -x if flag else x
    for index, layer in enumerate(m.convs):
        norm = m.norms[index]
        x = norm(layer(x)).relu()
    return x


def zipped(m, x, flag):
    x = -x if flag else x
    for layer, norm in zip(m.convs, m.norms, strict=True):
        x = norm(layer(x)).relu()
    return x


def counted_from_the_flag(m, x, flag):
    for index, layer in enumerate(m.convs, flag):
        x = m.norms[index % 2](layer(x)).relu()
    return x


def reordered(m, x, flag):
    for layer, norm in zip(m.convs, m.norms[::-1] if flag else m.norms, strict=True):
        x = norm(layer(x)).relu()
    return x


@pytest.mark.parametrize("forward", [enumerated, zipped, counted_from_the_flag, reordered])
def test_two_lists_in_code_that_decides(forward):
    lists = {"convs": [conv(), conv()], "norms": [nn.BatchNorm2d(4), nn.BatchNorm2d(4)]}
    model = Net(forward, bn=None, **{name: nn.ModuleList(each) for name, each in lists.items()})
    kept = [] if forward in (enumerated, zipped) else ["norms.0", "norms.1"]
    fold(model, images(), (images(), True), kept=kept)
