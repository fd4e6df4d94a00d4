"""Folds into each operator with weights, and the cases that other tools get wrong."""

import numpy as np
import pytest
from onnx import numpy_helper

from tests.fold.graphs import Graph, assert_all_folded, assert_kept, fold, fold_unchecked, run

each_spatial_dims = pytest.mark.parametrize("spatial_dims", [1, 2, 3])
each_grouping = pytest.mark.parametrize("group", [1, 2, 4])
with_and_without_bias = pytest.mark.parametrize("bias", [False, True])


@each_spatial_dims
@each_grouping
@with_and_without_bias
def test_back_into_conv(spatial_dims, group, bias):
    g = Graph(4, *[5] * spatial_dims)
    y = g.bn(g.same_conv(g.x, 4, 8, [3] * spatial_dims, "conv", group=group, bias=bias), 8, "bn")
    folded = assert_all_folded(g.model(y))
    assert (folded.verdicts["bn"].reason, folded.verdicts["bn"].channels) == ("into conv", 8)
    assert [node.op_type for node in folded.model.graph.node] == ["Conv"]


@each_spatial_dims
@each_grouping
@with_and_without_bias
def test_back_into_conv_transpose(spatial_dims, group, bias):
    g = Graph(4, *[3] * spatial_dims)
    weights = [g.weight(4, 3, *[2] * spatial_dims), g.weight(3 * group)][: 1 + bias]
    assert_all_folded(
        g.model(
            g.bn(g.op("ConvTranspose", g.x, *weights, group=group, strides=[2] * spatial_dims), 3 * group)
        )
    )


@each_spatial_dims
@each_grouping
@with_and_without_bias
def test_forward_into_unpadded_conv(spatial_dims, group, bias):
    g = Graph(4, *[6] * spatial_dims)
    y = g.conv(
        g.bn(g.x, 4),
        4,
        8,
        [2] * spatial_dims,
        group=group,
        bias=bias,
        dilations=[2] * spatial_dims,
        strides=[2] * spatial_dims,
    )
    assert_all_folded(g.model(y))


@pytest.mark.parametrize("padding", [{"pads": [0, 0, 0, 1]}, {"auto_pad": "SAME_UPPER"}])
def test_not_forward_into_padded_conv(padding):
    g = Graph(4, 5, 5)
    assert_kept(g.model(g.conv(g.bn(g.x, 4), 4, 4, **padding)), "pads with zeros")


def test_not_forward_into_conv_transpose():
    g = Graph(4, 5, 5)
    assert_kept(
        g.model(g.op("ConvTranspose", g.bn(g.x, 4), g.weight(4, 4, 3, 3))), "ConvTranspose is in the way"
    )


@pytest.mark.slow
@pytest.mark.parametrize("forwards", [False, True])
@pytest.mark.parametrize("bias_shape", [None, (), (4,), (1, 4)])
@pytest.mark.parametrize(("trans_a", "trans_b"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_gemm_with_any_attributes(forwards, bias_shape, trans_a, trans_b):
    g = Graph(4)  # Square, so that a wrong transposition still runs.
    x = g.bn(g.x, 4) if forwards else g.x
    x = g.op("Transpose", x) if trans_a else x
    bias = [] if bias_shape is None else [g.weight(*bias_shape)]
    y = g.op("Gemm", x, g.weight(4, 4), *bias, alpha=0.5, beta=3.0, transA=trans_a, transB=trans_b)
    assert_all_folded(g.model(y if forwards else g.bn(y, 4)))


@pytest.mark.parametrize("trans_a", [0, 1])
def test_gemm_with_weights_on_the_left(trans_a):
    g = Graph(4)
    y = g.op("Gemm", g.weight(4, 4), g.bn(g.x, 4), g.weight(4, 1), beta=0.0, transA=trans_a, transB=1)
    assert_all_folded(g.model(g.bn(g.op("Transpose", y), 4)))


@with_and_without_bias
@pytest.mark.parametrize("forwards", [False, True])
def test_matmul(bias, forwards):
    g = Graph(4)
    y = g.op("MatMul", g.bn(g.x, 4) if forwards else g.x, g.weight(4, 6))
    y = g.op("Add", g.weight(6), y) if bias else y
    folded = assert_all_folded(g.model(y if forwards else g.bn(y, 6)))
    assert [node.op_type for node in folded.model.graph.node] == ["MatMul", "Add"]


def test_matmul_with_weights_on_the_left():
    g = Graph(4, 4)
    assert_all_folded(g.model(g.bn(g.op("MatMul", g.weight(4, 4), g.bn(g.x, 4)), 4)))


def test_linear_on_3d_input_has_other_features_than_the_channels():
    g = Graph(4, 4)
    y = g.bn(g.op("Add", g.op("MatMul", g.x, g.weight(4, 4)), g.weight(4)), 4)
    assert_kept(g.model(g.op("MatMul", y, g.weight(4, 4))), "its channels are not the features")


def test_forward_into_several_consumers_or_none():
    g = Graph(4, 5, 5)
    y = g.bn(g.x, 4, "bn")
    ends = [g.conv(y, 4, 2, name="left"), g.conv(y, 4, 2, (1, 1), name="right")]
    assert set(assert_all_folded(g.model(*ends)).verdicts["bn"].reason[5:].split(", ")) == {"left", "right"}
    assert_kept(g.model(*ends, g.relu(y)), "Relu is in the way")


def test_shared_weights_are_copied():
    g = Graph(4, 5, 5)
    weight, bias = g.weight(4, 4, 1, 1), g.weight(4)
    first, second, bare = (g.op("Conv", g.x, weight, bias) for _ in range(3))
    assert_all_folded(g.model(g.bn(first, 4), g.bn(second, 4), bare))


@pytest.mark.parametrize("other_use", ["output", "node"])
def test_a_result_that_is_also_used_elsewhere(other_use):
    g = Graph(4, 5, 5)
    y = g.conv(g.x, 4, 4)
    assert_kept(g.model(g.bn(y, 4), y if other_use == "output" else g.relu(y)), "also used elsewhere")


def test_two_in_a_row_become_one():
    g = Graph(4, 5, 5)
    folded = assert_kept(g.model(g.relu(g.bn(g.bn(g.x, 4, "first"), 4, "second"))), "Relu")
    assert folded.verdicts["second"].reason == "into first"


def test_the_reason_names_where_the_map_ended_up():
    g = Graph(4, 5, 5)
    folded = assert_all_folded(g.model(g.conv(g.bn(g.bn(g.x, 4), 4), 4, 4, name="conv")))
    assert [use.reason for use in folded.verdicts.values()] == ["into conv"] * 2


def test_forward_into_two_batchnorms_with_a_zero_scale():
    g = Graph(4, 5, 5)
    y = g.bn(g.x, 4, "first", gamma=[0, 1, -2, 3])
    assert set(fold(g.model(g.bn(y, 4, "a"), g.bn(y, 4, "b"))).kept) == {"a", "b"}


@pytest.mark.parametrize("kind", ["LayerNormalization", "InstanceNormalization"])
def test_back_into_other_norms(kind):
    g = Graph(4) if kind.startswith("Layer") else Graph(4, 9)
    assert_all_folded(g.model(g.bn(g.op(kind, g.x, g.weight(4), g.weight(4)), 4)))


def test_weights_are_computed_in_float64_and_rounded_once():
    g = Graph(4, 5, 5, dtype=np.float16)
    model = g.model(g.bn(g.conv(g.bn(g.x, 4, "before"), 4, 8, name="conv"), 8, "after"))
    old = {each.name: numpy_helper.to_array(each).astype(float) for each in model.graph.initializer}
    before, after = (
        old[f"{name}.weight"] / np.sqrt(old[f"{name}.running_var"] + float(np.float32(0.01)))
        for name in ("before", "after")
    )
    new = {each.name: each for each in assert_all_folded(model, tolerance=1e-2).model.graph.initializer}
    expected = (old["conv.weight"] * after[:, None, None, None] * before[:, None, None]).astype(np.float16)
    np.testing.assert_array_equal(numpy_helper.to_array(new["conv.weight"]), expected, strict=True)


def test_half_conv_under_a_float32_batchnorm_stays_half():
    g = Graph(4, 5, 5, dtype=np.float16)
    y = g.op("Cast", g.conv(g.x, 4, 4, bias=False), to=1)
    g.dtype = np.dtype(np.float32)
    folded = assert_all_folded(g.model(g.bn(y, 4)), tolerance=1e-2)
    assert {numpy_helper.to_array(each).dtype.name for each in folded.model.graph.initializer} == {"float16"}


@pytest.mark.parametrize(
    ("parameters", "because"),
    [({"gamma": 6e4, "var": 0}, "overflow float16"), ({"gamma": 1e-4, "var": 6e4}, "underflow float16")],
)
def test_weights_that_half_precision_cannot_hold(parameters, because):
    g = Graph(4, 5, 5, dtype=np.float16)
    model = g.model(g.bn(g.conv(g.x, 4, 4), 4, "bn", **parameters))
    folded = fold_unchecked(model)
    assert because in folded.kept["bn"]
    np.testing.assert_array_equal(run(folded.model)[0], run(model)[0])


@pytest.mark.parametrize(
    ("var", "epsilon", "because"),
    [
        ([1, -1, 1, 1], 0.01, "not positive"),
        ([1, 0, 1, 1], 0.0, "not positive"),
        (np.nan, 0.01, "not finite"),
    ],
)
def test_unsound_statistics(var, epsilon, because):
    g = Graph(4, 5, 5)
    assert (
        because
        in fold_unchecked(g.model(g.bn(g.conv(g.x, 4, 4), 4, "bn", var=var, epsilon=epsilon))).kept["bn"]
    )


def test_training_mode():
    g = Graph(4, 5, 5)
    y, _, _ = g.bn(g.conv(g.x, 4, 4), 4, training_mode=1, outputs=3)
    model = g.model(y)
    assert "training mode" in next(iter(fold_unchecked(model).kept.values()))


def test_statistics_of_the_batch():
    g = Graph(4, 5, 5)
    y = g.conv(g.x, 4, 4)
    mean, var = (g.with_axes("ReduceMean", each, [0, 2, 3], keepdims=0) for each in (y, g.op("Mul", y, y)))
    assert_kept(
        g.model(g.op("BatchNormalization", y, g.weight(4), g.weight(4), mean, var)), "no running statistics"
    )


def test_weights_that_a_caller_can_override():
    g = Graph(4, 5, 5)
    y = g.bn(g.conv(g.x, 4, 4, name="conv"), 4)
    g.input("conv.weight", 4, 4, 3, 3)
    assert_kept(g.model(y), "a caller can override", **{"conv.weight": np.ones((4, 4, 3, 3), np.float32)})


def test_weights_from_an_input():
    g = Graph(4, 5, 5)
    assert_kept(g.model(g.bn(g.op("Conv", g.x, g.input("w", 4, 4, 1, 1)), 4)), "computed at run time")


@pytest.mark.parametrize("forwards", [False, True])
def test_a_batchnorm_with_parameters_for_each_position_absorbs_nothing(forwards):
    g = Graph(3, 3, 3, opset=8)
    parameters = [g.constant(g.random.uniform(0.5, 2, (3, 3, 3))) for _ in range(4)]
    y = g.op("BatchNormalization", g.bn(g.x, 3, "bn") if forwards else g.x, *parameters, spatial=0)
    assert "for each position" in fold(g.model(y if forwards else g.bn(y, 3, "bn"))).kept["bn"]
