"""The operators that a map passes on its way to weights, and those that stop it."""

import numpy as np
import pytest

from tests.fold.graphs import Graph, assert_all_folded, assert_kept, fold

each_opset = pytest.mark.parametrize("opset", [9, 11, 13, 20])
each_direction = pytest.mark.parametrize("forwards", [False, True])


def between(step, forwards, *, positive=False):
    """A BatchNorm and a Conv with `step` between them, in either order."""
    g = Graph(4, 7, 7)
    if forwards:
        return g.model(g.conv(step(g, g.bn(g.x, 4, positive=positive)), 4, 4, (1, 1)))
    return g.model(g.bn(step(g, g.same_conv(g.x, 4, 4)), 4, positive=positive))


def pool(kind, **attributes):
    return lambda g, x: g.op(kind, x, kernel_shape=[2, 2], strides=[2, 2], **attributes)


def pad(mode, pads=(0, 0, 1, 1) * 2):
    return lambda g, x: g.op("Pad", x, g.ints(pads), mode=mode)


def resize(mode):
    return lambda g, x: g.op("Resize", x, "", g.constant([1, 1, 1.5, 2]), mode=mode)


def shuffle(g, x):
    return g.reshape(g.op("Transpose", g.reshape(x, 2, 2, 7, 7), perm=[0, 2, 1, 3, 4]), 4, 7, 7)


PASSES = {
    "average": pool("AveragePool", count_include_pad=1),
    "average, overhang not counted": pool("AveragePool", ceil_mode=1),
    "average, nothing to overhang": lambda g, x: g.op(
        "AveragePool", x, kernel_shape=[3, 3], strides=[2, 2], count_include_pad=1, ceil_mode=1
    ),
    "average, padding not counted": pool("AveragePool", pads=[1] * 4),
    "global average": lambda g, x: g.op("GlobalAveragePool", x),
    "mean": lambda g, x: g.with_axes("ReduceMean", x, [-1, 2]),
    "mean, unsqueezed": lambda g, x: g.with_axes(
        "Unsqueeze", g.with_axes("ReduceMean", x, [2], keepdims=0), [3]
    ),
    "squeeze": lambda g, x: g.with_axes("Squeeze", g.with_axes("Unsqueeze", x, [1]), [1]),
    "channel shuffle": shuffle,
    "three-way transposes": lambda g, x: g.op(
        "Transpose", g.op("Transpose", x, perm=[0, 2, 3, 1]), perm=[0, 3, 2, 1]
    ),
    "padding by nothing": pad("constant", [0] * 8),
    "reflection": pad("reflect"),
    "nearest": resize("nearest"),
    "cubic": resize("cubic"),
    "crop": lambda g, x: g.op("Slice", x, g.ints([1]), g.ints([-1]), g.ints([2])),
    "rows": lambda g, x: g.op("Gather", x, g.ints([0, 3]), axis=2),
    "layer scale": lambda g, x: g.op("Mul", g.weight(4, 1, 1), x),
    "division": lambda g, x: g.op("Div", x, g.constant(3.0)),
    "minus a constant": lambda g, x: g.op("Sub", x, g.weight(4, 1, 1)),
    "a constant minus": lambda g, x: g.op("Sub", g.weight(4, 1, 1), x),
    "swapped halves": lambda g, x: g.op(
        "Concat", *g.op("Split", x, g.ints([1, 3]), axis=1, outputs=2)[::-1], axis=1
    ),
}
STOPS = {
    "runtimes disagree": pool("AveragePool", count_include_pad=1, ceil_mode=1),
    "counts its zero padding": pool("AveragePool", pads=[1] * 4, count_include_pad=1),
    "negative scale": pool("MaxPool"),
    "padding with a constant": pad("constant"),
    "Pad of its channels": pad("edge", (0, 1, 0, 0, 0, -1, 0, 0)),
    "Gather of its channels": lambda g, x: g.op("Gather", x, g.ints([3, 0, 0, 1]), axis=1),
    "Sigmoid is in the way": lambda g, x: g.op("Sigmoid", x),
    "another tensor": lambda g, x: g.op("Mul", x, g.x),
    "Cast": lambda g, x: g.op("Cast", g.op("Cast", x, to=6), to=1),
    "not the features": lambda g, x: g.op(
        "Reshape", g.op("Transpose", x, perm=[0, 2, 1, 3]), g.ints([0, 4, 7, 7])
    ),
}


@pytest.mark.slow
@each_direction
@pytest.mark.parametrize("name", PASSES)
def test_passes(name, forwards):
    assert_all_folded(between(PASSES[name], forwards))


@each_direction
@pytest.mark.parametrize("because", STOPS)
def test_stops(because, forwards):
    assert_kept(between(STOPS[because], forwards), because)


@each_direction
def test_max_pool_with_no_negative_scale(forwards):
    assert_all_folded(between(pool("MaxPool", pads=[1] * 4), forwards, positive=True))


@pytest.mark.parametrize("mode", ["CRD", "DCR"])
def test_pixel_shuffles(mode):
    g = Graph(4, 4, 4)
    y = g.bn(g.op("DepthToSpace", g.same_conv(g.x, 4, 12), blocksize=2, mode=mode), 3)
    assert_all_folded(g.model(g.conv(g.op("SpaceToDepth", g.bn(g.relu(y), 3), blocksize=2), 12, 2)))
    g = Graph(8, 4, 4)
    y = g.op("DepthToSpace", g.bn(g.x, 8), blocksize=2, mode=mode)
    assert_kept(g.model(g.conv(y, 2, 2)), "mixes its channels")


def test_max_pool_whose_indices_are_used():
    g = Graph(4, 6, 6)
    y, indices = g.op("MaxPool", g.conv(g.x, 4, 4), kernel_shape=[2, 2], outputs=2)
    assert_kept(g.model(g.bn(y, 4, gamma=[0, 1, 1, 1]), g.op("Cast", indices, to=1)), "does more with it")


@each_opset
def test_tokens_flattened_into_the_batch_as_in_levit(opset):
    g = Graph(5, 4, opset=opset)
    y = g.x
    for _ in range(3):
        y = g.reshape(g.bn(g.reshape(g.op("MatMul", y, g.weight(4, 4)), -1, times=5), 4), 5, -1)
        y = g.relu(y)
    assert_all_folded(g.model(y))


@each_opset
@pytest.mark.parametrize("how", ["Flatten", "Reshape"])
def test_forward_through_flattening(opset, how):
    g = Graph(4, 3, 2, opset=opset)
    y = g.bn(g.x, 4)
    assert_all_folded(g.model(g.linear(g.op("Flatten", y) if how == "Flatten" else g.reshape(y, -1), 24, 5)))


def test_back_through_flattening_only_from_one_pixel():
    for size, check in ((3, assert_all_folded), (4, lambda model: assert_kept(model, "not the features"))):
        g = Graph(4, size, size)
        check(g.model(g.bn(g.op("Flatten", g.conv(g.x, 4, 2)), 2 * (size - 2) ** 2)))


@each_opset
def test_dynamic_height_and_width(opset):
    g = Graph(4, "H", "W", opset=opset)
    assert_all_folded(g.model(g.bn(g.reshape(g.conv(g.x, 4, 6), 6, -1), 6)))


def test_sizes_that_only_share_a_placeholder_are_not_equal():
    g = Graph()
    x, other = g.input("x", "?", 4, "?"), g.input("other", "?", 4, "?")
    y = g.op("Reshape", g.conv(x, 4, 4, [1]), g.op("Shape", other))
    given = {"x": np.ones((2, 4, 3), np.float32), "other": np.ones((3, 4, 2), np.float32)}
    folded = assert_kept(g.model(g.bn(y, 4)), "cannot be followed", **given)
    assert [dim.dim_param for dim in folded.model.graph.input[0].type.tensor_type.shape.dim] == ["?", "", "?"]


@pytest.mark.parametrize("axis", [1, 2, -3])
def test_back_through_concat(axis):
    g = Graph(4, 5, 5)
    y = g.op("Concat", g.conv(g.x, 4, 3), g.conv(g.x, 4, 3), axis=axis)
    assert_all_folded(g.model(g.bn(y, 3 if axis == 2 else 6)))


def test_one_branch_of_a_concat_that_cannot_fold_leaves_the_others_untouched():
    for order in (1, -1):
        g = Graph(4, 5, 5)
        parts = [g.same_conv(g.x, 4, 3), g.relu(g.x)][::order]
        assert_kept(g.model(g.bn(g.op("Concat", *parts, axis=1), 7)), "Relu")


def test_forward_through_concat_by_two_paths():
    g = Graph(4, 5, 5)
    y = g.bn(g.x, 4, positive=True)
    pooled = g.op("MaxPool", y, kernel_shape=[3, 3], pads=[1] * 4)
    assert_all_folded(g.model(g.conv(g.op("Concat", y, g.x, pooled, y, axis=1), 16, 3)))


def test_forward_through_a_slice_of_the_channels():
    g = Graph(6, 5, 5)
    y = g.op("Slice", g.bn(g.x, 6), *map(g.ints, ([1], [99], [1], [2])))
    assert_all_folded(g.model(g.conv(y, 3, 2)))


@pytest.mark.parametrize("kind", ["Add", "Sub", "Sum"])
def test_back_through_a_sum(kind):
    g = Graph(4, 5, 5)
    assert_all_folded(g.model(g.bn(g.op(kind, g.conv(g.x, 4, 3), g.conv(g.relu(g.x), 4, 3)), 3)))


def test_a_sum_that_spreads_one_channel_over_all():
    g = Graph(4, 5, 5)
    assert_kept(g.model(g.bn(g.op("Add", g.conv(g.x, 4, 3), g.conv(g.x, 4, 1)), 3)), "spread one number")


def test_a_value_added_to_itself():
    g = Graph(4, 5, 5)
    y = g.conv(g.x, 4, 3)
    assert_kept(g.model(g.bn(g.op("Add", y, y), 3)), "also used elsewhere")


def test_a_multiplication_by_zero():
    g = Graph(4, 5, 5)
    y = g.op("Mul", g.conv(g.x, 4, 2), g.constant([[[0]], [[2]]]))
    assert_kept(g.model(g.bn(y, 2)), "multiplication by zero")


def test_reading_the_shape_is_not_a_use():
    g = Graph(4, 5, 5)
    y = g.conv(g.x, 4, 3)
    assert_all_folded(g.model(g.op("Reshape", g.op("Flatten", g.relu(g.bn(y, 3))), g.op("Shape", y))))


def test_a_kept_layer_is_not_rewritten_as_mul_and_add():
    g = Graph(4, 5, 5)
    folded = fold(g.model(g.bn(g.relu(g.x), 4, "bn")))
    assert [node.op_type for node in folded.model.graph.node] == ["Relu", "BatchNormalization"]
    assert folded.kept == {
        "bn": "before it, Relu is in the way; after it, there are no weights between it and an output"
    }


@each_direction
def test_a_pad_that_only_crops_lets_it_pass(forwards):
    g = Graph(4, 8, 8)
    y = g.bn(g.x, 4) if forwards else g.conv(g.x, 4, 4)
    y = g.op("Pad", y, g.ints([0, 0, -1, -1, 0, 0, 0, -2]))
    assert_all_folded(g.model(g.conv(y, 4, 4) if forwards else g.bn(y, 4)))


def test_dynamic_sizes_that_the_graph_computes_with():
    g = Graph(4, "H", "W")
    size = g.op("Shape", g.x)
    y = g.op("Resize", g.conv(g.x, 4, 4, strides=[2, 2]), "", "", size, mode="linear")
    y = g.op("Slice", y, g.ints([0]), g.op("Shape", g.x, start=3), g.ints([3]))
    assert_all_folded(g.model(g.bn(g.op("Concat", y, g.same_conv(g.x, 4, 4), axis=1), 8)))
