"""Converting a graph between float32 and float16, and picking its outputs."""

import copy

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import TensorProto, helper

from sbnconv._onnx import convert_precision, float_type, remove_leftovers, select_outputs
from tests.fold.graphs import Graph, run

HALF, SINGLE = ir.DataType.FLOAT16, ir.DataType.FLOAT


def converted(model, dtype, tolerance=1e-2, **given):
    """The converted model, once it has given the original's outputs in the new type."""
    original = ir.from_proto(copy.deepcopy(model))
    before = ir.to_proto(original).SerializeToString()
    graph = original.clone()
    convert_precision(graph, dtype)
    assert ir.to_proto(original).SerializeToString() == before
    result = ir.to_proto(graph)
    onnx.shape_inference.infer_shapes(result, check_type=True, strict_mode=True)
    for ends in ("input", "output"):
        assert [v.name for v in getattr(result.graph, ends)] == [v.name for v in getattr(model.graph, ends)]
    for actual, expected in zip(run(result, **given), run(model, **given), strict=True):
        assert np.asarray(actual).dtype == dtype.numpy()
        np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=tolerance)
    return result


def weight_types(model):
    return {
        each.name: each.data_type for each in model.graph.initializer if each.data_type != TensorProto.INT64
    }


def operators(model):
    return [node.op_type for node in model.graph.node]


@pytest.mark.parametrize("opset", [9, 13, 20])
@pytest.mark.parametrize(("old", "new"), [(SINGLE, HALF), (HALF, SINGLE), (SINGLE, SINGLE)])
def test_a_plain_network_needs_no_cast(opset, old, new):
    g = Graph(4, 6, 6, dtype=old.numpy(), opset=opset)
    y = g.relu(g.bn(g.conv(g.x, 4, 4, name="conv"), 4))
    model = g.model(g.op("Softmax", g.linear(g.reshape(y, -1), 64, 3)))
    assert float_type(ir.from_proto(model)) == old
    result = converted(model, new)
    assert operators(result) == operators(model)
    assert weight_types(result) == dict.fromkeys(weight_types(model), new)


def test_a_constant_is_copied_for_an_operator_that_needs_float32():
    g = Graph(4, 2, 2)
    scales = g.constant([1, 1, 2, 2])
    result = converted(g.model(g.op("Mul", g.op("Resize", g.x, "", scales), scales)), HALF)
    assert sorted(weight_types(result).values()) == [SINGLE, HALF]
    assert operators(result) == ["Resize", "Mul"]


def test_arithmetic_on_sizes_stays_exact():
    g = Graph(4099)
    size = g.op("Cast", g.op("Mul", g.op("Cast", g.op("Shape", g.x), to=1), g.constant(1.0)), to=7)
    converted(g.model(g.op("Add", g.x, g.op("ConstantOfShape", size))), HALF)


def test_a_variance_beyond_float16():
    g = Graph(4, 3)
    converted(g.model(g.relu(g.bn(g.op("Mul", g.x, g.constant(1e3)), 4, var=1e6))), HALF)


def test_masks_stay_finite_and_epsilons_positive():
    g = Graph(4)
    zeros = g.op("Sub", g.x, g.x)
    masked = g.op("Softmax", g.op("Where", g.op("Equal", g.x, g.x), g.constant(-3e38), g.x))
    result = converted(g.model(masked, g.op("Div", zeros, g.op("Add", zeros, g.constant(1e-12)))), HALF)
    assert "Cast" not in operators(result)


def test_integer_inputs_and_outputs_that_no_float_input_feeds():
    g = Graph()
    ids = g.input("ids", 3, dtype=np.int64)
    model = g.model(
        g.op("Gather", g.weight(9, 4), ids), g.op("Cast", ids, to=1), g.weight(2, 2, name="fixed")
    )
    converted(model, HALF, ids=np.array([1, 5, 8]))


@pytest.mark.parametrize("dtype", [HALF, SINGLE])
def test_mixed_precision_becomes_one_type(dtype):
    g = Graph(4, 5, 5)
    weight = g.op("Cast", g.constant(g.random.normal(size=(4, 4, 1, 1)), dtype=np.float16), to=1)
    model = g.model(g.op("Cast", g.relu(g.op("Cast", g.op("Conv", g.x, weight), to=10)), to=1))
    assert float_type(ir.from_proto(model)) == SINGLE
    result = converted(model, dtype)
    assert (operators(result), set(weight_types(result).values())) == (["Conv", "Relu"], {dtype})


def test_branches_loops_and_sequences():
    g, then, otherwise, body = Graph(4, 3, 3), Graph(prefix="t"), Graph(prefix="o"), Graph(prefix="b")
    shared = g.weight(4, 4, 1, 1)
    y = g.op(
        "If",
        g.input("condition", dtype=bool),
        then_branch=then.graph(then.op("Conv", g.x, shared)),
        else_branch=otherwise.graph(otherwise.op("ConstantOfShape", otherwise.op("Shape", g.x))),
    )
    body.input("turn", dtype=np.int64)
    going = body.op("Identity", body.input("going", dtype=bool))
    body.inputs.append(helper.make_tensor_value_info("state", TensorProto.FLOAT, None))
    loop = body.graph(going, body.op("Conv", "state", shared))
    loop.output[0].type.tensor_type.elem_type = TensorProto.BOOL
    y = g.op("Loop", g.ints(2), g.constant(True, dtype=bool), y, body=loop)
    parts = g.op("SequenceInsert", g.op("SequenceEmpty"), g.op("Conv", y, shared))
    model = g.model(g.op("ConcatFromSequence", parts, axis=0))
    for condition in (False, True):
        converted(model, HALF, condition=np.array(condition))


def test_an_operator_of_another_domain_keeps_its_types():
    g = Graph(4)
    model = g.model(g.op("Gelu", g.linear(g.x, 4, 4), domain="com.microsoft"))
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    assert operators(converted(model, HALF)) == ["Gemm", "Cast", "Gelu", "Cast"]


def three_heads():
    g = Graph(4)
    inner = g.linear(g.x, 4, 4)
    outputs = [g.relu(inner), g.linear(inner, 4, 2, "spare"), g.op("Tanh", inner)]
    model = g.model(*outputs)
    model.graph.output.append(model.graph.input[0])
    return model, inner, outputs


def test_outputs_are_picked_ordered_and_renamed():
    model, inner, (first, _, third) = three_heads()
    graph = ir.from_proto(model)
    select_outputs(graph, {third: first, first: inner, "x": "copy"})
    remove_leftovers(graph)
    result = ir.to_proto(graph)
    assert [value.name for value in result.graph.output] == [first, inner, "copy"]
    assert "spare.weight" not in weight_types(result)
    for actual, index in zip(run(result), (2, 0, 3), strict=True):
        np.testing.assert_array_equal(actual, run(model)[index])
