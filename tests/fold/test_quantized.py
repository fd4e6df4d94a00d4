"""BatchNorm folds into the scales of quantized weights, which stay integers."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import numpy_helper
from torch import nn

from tests.fold.graphs import Graph, assert_all_folded, assert_kept, run
from tests.helpers import cli_json


def dequantized(g, *shape, axis=0, dtype=np.int8, zero=0, low=-127):
    """With `axis=None` the tensor has one scale."""
    channels = () if axis is None else (shape[axis],)
    integers = g.random.integers(low, 128, shape)
    integers[(slice(None),) + (0,) * (len(shape) - 1)] = low
    arrays = g.constant(integers + zero, dtype=dtype), g.constant(g.random.uniform(1e-3, 1e-2, channels))
    return g.op("DequantizeLinear", *arrays, g.constant(np.full(channels, zero), dtype=dtype), axis=axis)


def stored(model):
    """The integers, scale and zero point of the one DequantizeLinear."""
    [node] = [node for node in model.graph.node if node.op_type == "DequantizeLinear"]
    arrays = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
    return [arrays[name] for name in node.input]


def fake_quantized(g, x, scale=0.02):
    parameters = g.constant(scale), g.constant(0, dtype=np.int8)
    return g.op("DequantizeLinear", g.op("QuantizeLinear", x, *parameters), *parameters)


LAYERS = {
    "per channel": lambda g: g.op("Conv", g.x, dequantized(g, 4, 4, 3, 3), g.weight(4)),
    "per tensor": lambda g: g.op("Conv", g.x, dequantized(g, 4, 2, 3, 3, axis=None), group=2),
    "unsigned": lambda g: g.op("Conv", g.x, dequantized(g, 4, 4, 3, 3, dtype=np.uint8, zero=128)),
    "stored as floats": lambda g: g.op("Conv", g.x, fake_quantized(g, g.weight(4, 4, 3, 3))),
    "transposed": lambda g: g.op("ConvTranspose", g.x, dequantized(g, 4, 4, 2, 2, axis=1)),
    "Gemm": lambda g: g.op("Gemm", g.op("Flatten", g.x), dequantized(g, 4, 100), transB=1),
    "MatMul": lambda g: g.op("MatMul", g.op("Flatten", g.x), g.op("Transpose", dequantized(g, 4, 100))),
    "integer bias": lambda g: g.op(
        "Conv", g.x, dequantized(g, 4, 4, 1, 1), dequantized(g, 4, dtype=np.int32)
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_the_weights_stay_integers_with_positive_scales(name):
    g = Graph(4, 5, 5)
    y = g.bn(g.bn(LAYERS[name](g), 4, gamma=[1.5, -0.7, 0, 1.1]), 4)
    integers, scale, zero_point = stored(assert_all_folded(g.model(y)).model)
    assert integers.itemsize == 1
    assert (scale.shape, len(set(zero_point))) == ((4,), 1)
    assert (scale > 0).all()


def test_the_scale_takes_the_sign_where_the_integers_cannot():
    g = Graph(4, 5, 5)
    y = g.bn(g.op("Conv", g.x, dequantized(g, 4, 4, 3, 3, low=-128)), 4, gamma=[1, -1, 1, 1])
    assert np.sign(stored(assert_all_folded(g.model(y)).model)[1]).tolist() == [1, -1, 1, 1]


def test_shared_weights_are_copied():
    g = Graph(4, 5, 5)
    weight = dequantized(g, 4, 4, 3, 3)
    assert_all_folded(g.model(g.bn(g.op("Conv", g.x, weight), 4), g.op("Conv", g.x, weight)))


KEPT = {
    "another axis": lambda g: g.bn(g.op("Conv", g.x, dequantized(g, 4, 4, 1, 1, axis=1)), 4),
    "each input channel": lambda g: g.op("Conv", g.bn(g.x, 4), dequantized(g, 4, 4, 1, 1, axis=None)),
    "DequantizeLinear is in the way": lambda g: g.bn(fake_quantized(g, g.conv(g.x, 4, 4)), 4),
    "overflow an integer kernel": lambda g: g.bn(
        g.op("Conv", fake_quantized(g, g.x), dequantized(g, 4, 4, 1, 1)), 4, gamma=[1, 1e-9, 1, 1]
    ),
}


@pytest.mark.parametrize("because", KEPT)
def test_kept(because):
    g = Graph(4, 5, 5)
    assert_kept(g.model(KEPT[because](g)), because)


def test_an_opset_without_a_scale_for_each_channel():
    g = Graph(4, 5, 5, opset=11)
    assert_kept(g.model(g.bn(LAYERS["stored as floats"](g), 4)), "opset 13")


class FakeQuantized(nn.Conv2d):
    def forward(self, x):
        scales = self.weight.detach().abs().amax((1, 2, 3)) / 127.5
        zeros = torch.zeros(len(scales), dtype=torch.int32)
        weight = torch.fake_quantize_per_channel_affine(self.weight, scales, zeros, 0, -128, 127)
        return self._conv_forward(torch.fake_quantize_per_tensor_affine(x, 0.03, 128, 0, 255), weight, None)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_deep_network_from_torch_passes_though_rounding_flips_some_steps(tmp_path):
    torch.manual_seed(0)
    blocks = [
        (FakeQuantized(16, 16, 3, padding=1), nn.BatchNorm2d(16, momentum=1), nn.ReLU()) for _ in range(8)
    ]
    model, x = nn.Sequential(*sum(blocks, ())), torch.randn(4, 16, 32, 32)
    model(x)
    path, options = tmp_path / "q.onnx", {"dynamo": False, "do_constant_folding": False, "opset_version": 17}
    torch.onnx.export(model.eval(), (x,), path, input_names=["x"], **options)
    assert {layer["action"] for layer in cli_json("export", path)["layers"]} == {"folded"}
    [expected] = run(onnx.load(path), x=x.numpy())
    [optimised] = onnxruntime.InferenceSession(tmp_path / "q.folded.onnx").run(None, {"x": x.numpy()})
    assert np.abs(optimised - expected).mean() < 0.05 * expected.std()
