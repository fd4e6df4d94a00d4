"""Parallel branches that become one convolution, and near misses that must not."""

from functools import reduce

import onnx
import pytest

from tests.fold.graphs import Graph, assert_all_folded, fold


def total(g, *branches):
    return reduce(lambda left, right: g.op("Add", left, right), branches)


@pytest.mark.slow
@pytest.mark.parametrize("spatial_dims", [1, 2, 3])
@pytest.mark.parametrize("group", [1, 2, 4])
@pytest.mark.parametrize("identity", ["none", "bare", "batchnorm"])
def test_repvgg_block(spatial_dims, group, identity):
    g = Graph(4, *[5] * spatial_dims)
    branches = [
        g.bn(g.same_conv(g.x, 4, 4, [k] * spatial_dims, f"conv{k}", group=group, bias=False), 4)
        for k in (1, 3)
    ]
    branches += {"none": list, "bare": lambda: [g.x], "batchnorm": lambda: [g.bn(g.x, 4)]}[identity]()
    folded = assert_all_folded(g.model(total(g, *branches)))
    assert [node.op_type for node in folded.model.graph.node] == ["Conv"]
    assert {use.reason for use in folded.verdicts.values()} == {"into conv3"}


MERGE = {
    "strided": lambda g: [g.same_conv(g.x, 4, 6, (k, k), strides=[2, 2]) for k in (3, 1)],
    "asymmetric": lambda g: [g.same_conv(g.x, 4, 4, kernel) for kernel in ((1, 3), (3, 1), (3, 3))],
    "depthwise in dense": lambda g: [g.same_conv(g.x, 4, 4, group=4), g.same_conv(g.x, 4, 4)],
    "finer groups": lambda g: [g.same_conv(g.x, 4, 8, group=4), g.same_conv(g.x, 4, 8, group=2)],
    "dilated in dense": lambda g: [
        g.same_conv(g.x, 4, 4, (5, 5)),
        g.conv(g.x, 4, 4, dilations=[2, 2], pads=[2] * 4),
    ],
    "identity in dilated": lambda g: [g.x, g.conv(g.x, 4, 4, dilations=[2, 2], pads=[2] * 4)],
    "causal": lambda g: [g.x, g.conv(g.x, 4, 4, pads=[2, 2, 0, 0])],
    "even kernel, upper": lambda g: [g.x, g.conv(g.x, 4, 4, (2, 2), auto_pad="SAME_UPPER")],
    "even kernel, lower": lambda g: [g.x, g.conv(g.x, 4, 4, (2, 2), auto_pad="SAME_LOWER")],
    "among others": lambda g: [g.same_conv(g.x, 4, 4), g.relu(g.x), g.weight(6, 6), g.bn(g.x, 4)],
    "scaled difference": lambda g: [
        g.x,
        g.op("Mul", g.weight(4, 1, 1), g.op("Sub", g.same_conv(g.x, 4, 4), g.bn(g.x, 4))),
    ],
}
STAY = {
    "other inputs": lambda g: [g.same_conv(g.x, 4, 4), g.same_conv(g.relu(g.x), 4, 4)],
    "neither holds the other": lambda g: [g.same_conv(g.x, 4, 4, kernel) for kernel in ((1, 3), (3, 1))],
    "other dilation": lambda g: [g.same_conv(g.x, 4, 4), g.conv(g.x, 4, 4, dilations=[2, 2], pads=[2] * 4)],
    "shifted": lambda g: [g.same_conv(g.x, 4, 4), g.conv(g.x, 4, 4, pads=[2, 2, 0, 0])],
    "broadcast channel": lambda g: [g.same_conv(g.x, 4, 4), g.same_conv(g.x, 4, 1)],
    "broadcast pixel": lambda g: [g.same_conv(g.x, 4, 4), g.conv(g.x, 4, 4, (6, 6))],
    "dense 1x1 beside depthwise": lambda g: [g.same_conv(g.x, 4, 4, group=4), g.same_conv(g.x, 4, 4, (1, 1))],
    "scaled per pixel": lambda g: [
        g.same_conv(g.x, 4, 4),
        g.op("Mul", g.same_conv(g.x, 4, 4), g.weight(6, 6)),
    ],
}


@pytest.mark.parametrize(("name", "convs"), [*((name, 1) for name in MERGE), *((name, 2) for name in STAY)])
def test_shapes_of_branches(name, convs):
    g = Graph(4, 6, 6)
    folded = fold(g.model(total(g, *(MERGE | STAY)[name](g))))
    assert (folded.count("Conv"), folded.count("BatchNormalization")) == (convs, 0)
    assert bool(folded.notes) == (name in MERGE)


def test_a_branch_that_is_also_used_elsewhere_stays():
    g = Graph(4, 6, 6)
    wide = g.same_conv(g.x, 4, 4)
    assert fold(g.model(total(g, wide, g.same_conv(g.x, 4, 4, (1, 1))), wide)).count("Conv") == 2


def test_a_batchnorm_after_the_sum_folds_once_the_identity_is_merged():
    g = Graph(4, 6, 6)
    assert_all_folded(g.model(g.bn(total(g, g.same_conv(g.x, 4, 4, group=4), g.x), 4)))


def test_a_shared_weight_is_not_changed_by_a_merge():
    g = Graph(4, 6, 6)
    weight = g.weight(4, 4, 1, 1)
    assert_all_folded(g.model(total(g, g.op("Conv", g.x, weight), g.bn(g.x, 4)), g.op("Conv", g.x, weight)))


@pytest.mark.parametrize("padding", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize("stride", [2, 3, 4])
def test_automatic_padding_crops_at_a_long_stride(padding, stride):
    g = Graph(4, 12, 12)
    pointwise = g.conv(g.x, 4, 4, (1, 1), auto_pad=padding, strides=[stride] * 2)
    folded = fold(g.model(total(g, pointwise, g.same_conv(g.x, 4, 4, strides=[stride] * 2))))
    assert folded.count("Conv") == (1 if stride == 2 else 2)


def test_a_frozen_identity_branch_merges_with_its_shift():
    g = Graph(4, 5, 5)
    frozen = g.op("Add", g.op("Mul", g.x, g.weight(1, 4, 1, 1)), g.weight(1, 4, 1, 1))
    folded = fold(g.model(total(g, frozen, g.same_conv(g.x, 4, 4))))
    assert [node.op_type for node in folded.model.graph.node] == ["Conv"]


@pytest.mark.parametrize("measured", ["identity", "pointwise", "partial sum"])
def test_a_merged_branch_whose_shape_is_read_is_gone_all_the_same(measured):
    g = Graph(4, "H", "W")
    values = {
        "identity": g.bn(g.x, 4, "bn0"),
        "pointwise": g.bn(g.same_conv(g.x, 4, 4, (1, 1), "conv1"), 4, "bn1"),
    }
    values["partial sum"] = total(g, *values.values())
    shape = g.op("Shape", values[measured])
    y = total(g, values["partial sum"], g.bn(g.same_conv(g.x, 4, 4, name="conv3"), 4, "bn3"))
    folded = assert_all_folded(g.model(g.op("Reshape", g.op("Flatten", g.relu(y)), shape)))
    onnx.checker.check_graph(onnx.shape_inference.infer_shapes(folded.model).graph)
    assert {use.reason for use in folded.verdicts.values()} == {"into conv3"}
    assert folded.count("Conv") == 1
