"""Tiny models with realistic statistics, and a check of an exported file that owes nothing to ours."""

import copy
from functools import partial

import numpy as np
import onnx
import onnxruntime
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from sbnconv import export_onnx

# The older exporter is several times quicker, so it serves wherever tracing is not the subject.
quick_export = partial(export_onnx, opset=17)


def seasoned(model):
    """Statistics and scales far from their defaults, under which a wrong fold would not show."""
    with torch.no_grad():
        for layer in model.modules():
            if getattr(layer, "running_mean", None) is not None:
                layer.running_mean.normal_(0, 0.3)
                layer.running_var.uniform_(0.5, 1.5)
                if layer.weight is not None:
                    layer.weight.uniform_(0.7, 1.5)
                    layer.bias.normal_(0, 0.3)
    return model.eval()


def convnet(norm=nn.BatchNorm2d):
    layers = [nn.Conv2d(3, 4, 3, bias=False), norm(4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return seasoned(nn.Sequential(*layers, nn.BatchNorm1d(4), nn.Linear(4, 5)))


class Custom(nn.Module):
    """A convolution and a BatchNorm, and then `tail(y)`."""

    def __init__(self, tail):
        super().__init__()
        self.conv, self.bn, self.tail = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), tail
        seasoned(self)

    def forward(self, x):
        return self.tail(self.bn(self.conv(x)))


def images(batch_size=1):
    return torch.randn(batch_size, 3, 8, 8)


def operators(path):
    return [node.op_type for node in onnx.load(path, load_external_data=False).graph.node]


def interface(path):
    """The shape of each input and of each output, by name."""
    session = onnxruntime.InferenceSession(path)
    return [
        {each.name: each.shape for each in side} for side in (session.get_inputs(), session.get_outputs())
    ]


def codes(report):
    return [note.code for note in report.notes]


def metadata(path):
    return {entry.key: entry.value for entry in onnx.load(path).metadata_props}


def verdicts(report):
    return {layer.name: (layer.action, layer.reason) for layer in report.layers}


def assert_matches(path, model, *inputs, tolerance=1e-5):
    """The file is valid, and gives what the model does in float64."""
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    actual = session.run(
        None, {each.name: x.numpy() for each, x in zip(session.get_inputs(), inputs, strict=True)}
    )
    with torch.no_grad():
        result = (
            copy.deepcopy(model)
            .double()
            .eval()(*(x.double() if x.is_floating_point() else x for x in inputs))
        )
    expected = [leaf.numpy() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
    for got, wanted in zip(actual, expected, strict=True):
        assert got.shape == wanted.shape
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * max(1, abs(wanted).max()))
