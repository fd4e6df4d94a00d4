"""What is computed ahead of time, by which rules, and how it is stored."""

import numpy as np
import onnx_ir as ir
import pytest
from onnx import TensorProto

from tests.fold.graphs import Graph, assert_all_folded, assert_kept, fold, fold_unchecked, run

CONSTANTS = {
    "Softmax": lambda g, k: g.op("Softmax", k, axis=1),
    "LogSoftmax": lambda g, k: g.op("LogSoftmax", k),
    "Hardmax": lambda g, k: g.op("Hardmax", k, axis=1),
    "MaxPool": lambda g, k: g.op("MaxPool", k, kernel_shape=[2, 2], auto_pad="SAME_LOWER"),
    "Resize": lambda g, k: g.op(
        "Resize", g.weight(1, 4, 4, 4), g.constant([]), g.constant([]), g.ints([1, 4, 6, 6]), mode="nearest"
    ),
    "Split": lambda g, k: g.op("Split", k, axis=1, outputs=4)[2],
}


@pytest.mark.parametrize("opset", [11, 12, 17])
@pytest.mark.parametrize("kind", CONSTANTS)
def test_constants_are_what_their_opset_says(kind, opset):
    g = Graph(4, 6, 6, opset=opset)
    constant = CONSTANTS[kind](g, g.constant(g.random.normal(size=(1, 4, 6, 6))))
    assert fold(g.model(g.op("Mul", g.relu(g.x), constant))).count(kind) == 0


def test_what_is_random_is_no_constant():
    g = Graph(4)
    dropped = g.op("Dropout", g.weight(4), g.constant(0.5), g.constant(True, dtype=bool))
    folded = fold_unchecked(g.model(g.op("Sum", g.x, dropped, g.op("Bernoulli", g.constant([0.5] * 4)))))
    assert (folded.count("Dropout"), folded.count("Bernoulli")) == (1, 1)


def test_a_constant_that_is_an_output():
    g = Graph(4)
    assert fold(g.model(g.relu(g.x), g.op("Exp", g.weight(4)))).count("Exp") == 0


def stored(g, *shape, dtype=np.float16):
    return g.op("Cast", g.constant(g.random.normal(size=shape) * 4, dtype=dtype), to=TensorProto.FLOAT)


STORED = {
    "no layer": lambda g: g.op("Conv", g.x, stored(g, 32, 32, 3, 3), stored(g, 32)),
    "backwards": lambda g: g.bn(g.op("Conv", g.x, stored(g, 32, 32, 3, 3), stored(g, 32)), 32),
    "both sides": lambda g: g.bn(g.op("Conv", g.bn(g.x, 32), stored(g, 32, 32, 5, 5)), 32),
    "transposed": lambda g: g.bn(
        g.op("MatMul", g.op("Flatten", g.x), g.op("Transpose", stored(g, 16, 32 * 25))), 16
    ),
    "reshaped": lambda g: g.bn(g.op("Conv", g.x, g.with_axes("Unsqueeze", stored(g, 64, 32, 3), [2])), 64),
    "flat": lambda g: g.bn(
        g.op("Conv", g.x, g.op("Reshape", stored(g, 32 * 32 * 25), g.ints([32, 32, 5, 5]))), 32
    ),
    "split": lambda g: g.bn(
        g.op("Conv", g.x, g.op("Split", stored(g, 64, 32, 3, 3), outputs=2, num_outputs=2)[1]), 32
    ),
    "frozen": lambda g: g.op(
        "Add", g.op("Mul", g.op("Conv", g.x, stored(g, 32, 32, 3, 3)), g.weight(32, 1, 1)), g.weight(32, 1, 1)
    ),
    "bytes with a scale": lambda g: g.bn(
        g.op("Conv", g.x, g.op("Mul", stored(g, 32, 32, 5, 5, dtype=np.int8), g.weight(32, 1, 1, 1))), 32
    ),
}


@pytest.mark.parametrize("name", STORED)
def test_weights_stored_narrow_stay_so_and_lose_nothing(name):
    g = Graph(32, 5, 5)
    model = g.model(STORED[name](g))
    folded = fold(model)
    assert (folded.count("BatchNormalization"), folded.kept) == (0, {})
    assert bool(folded.verdicts) == (name != "no layer")
    assert folded.model.ByteSize() < 1.1 * model.ByteSize()
    assert fold(folded.model).model.ByteSize() < 1.1 * model.ByteSize()


def test_narrow_weights_are_not_merged_into_wide_ones():
    g = Graph(32, 5, 5)
    y = g.op("Add", g.op("Conv", g.x, stored(g, 32, 32, 3, 3), pads=[1] * 4), g.bn(g.x, 32))
    model = g.model(y)
    assert assert_kept(model, "another tensor").model.ByteSize() < 1.1 * model.ByteSize()


def test_a_narrow_constant_is_not_rounded_again():
    g = Graph(32, 8, 8)
    assert_kept(g.model(g.bn(g.op("Add", g.same_conv(g.x, 32, 32), stored(g, 1, 32, 8, 8)), 32)), "narrower")


def test_asking_for_float32_widens_them():
    g = Graph(32, 5, 5)
    model = g.model(STORED["backwards"](g))
    folded = fold_unchecked(model, precision=ir.DataType.FLOAT)
    assert [node.op_type for node in folded.model.graph.node] == ["Conv"]
    np.testing.assert_allclose(run(folded.model)[0], run(model)[0], atol=1e-3)


def test_a_wide_layer_whose_parameters_and_bias_are_stored_in_half():
    g = Graph(4, 1, 1)
    parameters = [g.op("Abs", stored(g, 2048)) for _ in range(4)]
    y = g.op("Conv", g.x, stored(g, 2048, 4, 1, 1), stored(g, 2048))
    assert_all_folded(g.model(g.op("BatchNormalization", y, *parameters)))
