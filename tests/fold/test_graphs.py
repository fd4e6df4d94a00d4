"""Graphs as files have them: old conventions, subgraphs, functions, frozen layers and names."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper

from sbnconv._fold import fold_model
from sbnconv._onnx import batchnorm_nodes
from tests.fold.graphs import Graph, assert_all_folded, fold, fold_unchecked


def test_initializers_that_are_all_listed_as_inputs_are_constants():
    g = Graph(4, 5, 5, opset=9)
    y = g.bn(g.conv(g.x, 4, 4, bias=False), 4)
    for each in g.initializers:
        g.input(each.name, *each.dims)
    model = g.model(y)
    model.ir_version = 3
    folded = assert_all_folded(model)
    assert [each.name for each in folded.model.graph.input] == ["x"]
    assert "no longer inputs" in folded.notes[0]


@pytest.mark.parametrize("condition", [False, True])
def test_layers_in_both_branches_of_an_if(condition):
    g, then, otherwise = Graph(4, 5, 5), Graph(prefix="then"), Graph(prefix="else")
    shared, outer = g.weight(4, 4, 1, 1), g.conv(g.x, 4, 4, (1, 1))
    y = g.op(
        "If",
        g.input("condition", dtype=bool),
        then_branch=then.graph(then.bn(then.op("Conv", g.x, shared), 4)),
        else_branch=otherwise.graph(otherwise.bn(outer, 4)),
    )
    model = g.model(y, g.op("Conv", g.x, shared))
    assert len(batchnorm_nodes(ir.from_proto(model))) == 2
    assert_all_folded(model, condition=np.array(condition))


def test_the_default_of_an_input_is_not_taken_for_a_constant():
    g, then, otherwise = Graph(4, 5, 5), Graph(prefix="then"), Graph(prefix="else")
    y = g.bn(g.conv(g.x, 4, 4), 4)
    g.constant(True, g.input("condition", dtype=bool), dtype=bool)
    branches = {
        "then_branch": then.graph(then.relu(y)),
        "else_branch": otherwise.graph(otherwise.op("Neg", y)),
    }
    model = g.model(g.op("If", "condition", **branches))
    assert_all_folded(model)
    assert_all_folded(model, condition=np.array(False))


def test_a_use_inside_a_subgraph_counts():
    g, then, otherwise = Graph(4, 5, 5), Graph(prefix="then"), Graph(prefix="else")
    y = g.conv(g.x, 4, 4)
    branches = {
        "then_branch": then.graph(then.relu(y)),
        "else_branch": otherwise.graph(otherwise.op("Neg", y)),
    }
    model = g.model(g.bn(y, 4, "bn"), g.op("If", g.input("condition", dtype=bool), **branches))
    assert "also used elsewhere" in fold(model, condition=np.array(True)).kept["bn"]


def test_a_layer_in_a_loop_body_without_shapes():
    g, body = Graph(4, 5, 5), Graph(prefix="body")
    body.input("turn", dtype=np.int64)
    going = body.op("Identity", body.input("going", dtype=bool))
    body.inputs.append(helper.make_tensor_value_info("state", onnx.TensorProto.FLOAT, None))
    graph = body.graph(going, body.bn(body.same_conv("state", 4, 4), 4))
    graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.BOOL
    assert_all_folded(g.model(g.op("Loop", g.ints(3), g.constant(True, dtype=bool), g.x, body=graph)))


def test_a_layer_inside_a_function():
    g = Graph(4, 5, 5)
    y = g.bn(g.conv(g.x, 4, 4), 4)
    model = g.model(y)
    call, formal = model.graph.node[-1], list("abcde")
    body = [helper.make_node("BatchNormalization", formal, ["y"])]
    model.functions.append(helper.make_function("local", "Norm", formal, ["y"], body, model.opset_import))
    model.opset_import.append(helper.make_opsetid("local", 1))
    call.CopyFrom(helper.make_node("Norm", call.input, call.output, domain="local"))
    assert len(batchnorm_nodes(ir.from_proto(model))) == 1
    assert_all_folded(model)


def test_an_operator_from_another_domain_is_not_taken_for_the_standard_one():
    g = Graph(4, 5, 5)
    model = g.model(g.bn(g.conv(g.x, 4, 4, domain="vendor"), 4, "bn"))
    model.opset_import.append(helper.make_opsetid("vendor", 1))
    assert list(fold_unchecked(model).kept) == ["bn"]


@pytest.mark.parametrize("opset", [9, 20])
def test_a_layer_on_a_constant(opset):
    g = Graph(4, 5, opset=opset)
    folded = assert_all_folded(g.model(g.op("Add", g.x, g.bn(g.weight(1, 4, 5), 4, "bn", momentum=0.5))))
    assert folded.verdicts["bn"].reason == "into a constant"


def test_a_layer_that_no_output_needs():
    g = Graph(4, 5)
    g.bn(g.x, 4, "spare")
    assert "not in the graph" in fold(g.model(g.relu(g.x))).kept["spare"]


def frozen(g, x, scope=None):
    y = g.op("Mul", x, g.weight(1, 4, 1, 1), name=scope and f"{scope}/Mul_2")
    return g.op("Add", y, g.weight(1, 4, 1, 1), name=scope and f"{scope}/Add_1")


def test_frozen_batchnorm_after_a_conv_is_a_layer():
    g = Graph(4, 5, 5)
    y = frozen(g, g.conv(g.x, 4, 4, name="body.0.conv"), "/body/body.0/bn")
    folded = assert_all_folded(g.model(y))
    assert (folded.verdicts["body.0.bn"].reason, folded.verdicts["body.0.bn"].channels) == (
        "into body.0.conv",
        4,
    )
    assert [node.op_type for node in folded.model.graph.node] == ["Conv"]


def scale_and_shift(g, x):
    return g.op("Add", g.op("Mul", x, g.weight(4)), g.weight(4))


def channels_last(g, x):
    return g.op("Transpose", x, perm=[0, 2, 3, 1])


AS_TENSORFLOW_WRITES = {
    "transposed": lambda g: channels_last(g, g.conv(g.x, 4, 4)),
    "with a bias": lambda g: g.op("Add", channels_last(g, g.conv(g.x, 4, 4)), g.weight(4)),
    "squeezed": lambda g: g.op(
        "Transpose", g.with_axes("Squeeze", g.conv(g.x, 4, 4, (6, 1)), [2]), perm=[0, 2, 1]
    ),
    "dense": lambda g: g.op("MatMul", g.x, g.weight(6, 4)),
    "dense with a bias": lambda g: g.op("Add", g.op("MatMul", g.x, g.weight(6, 4)), g.weight(4)),
    "centred first": lambda g: g.op("Sub", g.linear(g.op("Flatten", g.x), 144, 4), g.weight(4)),
}


@pytest.mark.parametrize("name", AS_TENSORFLOW_WRITES)
def test_scale_and_shift_behind_a_transpose_or_a_product(name):
    g = Graph(4, 6, 6)
    y = g.op("Mul", scale_and_shift(g, AS_TENSORFLOW_WRITES[name](g)), g.constant(0.5))
    folded = assert_all_folded(g.model(y))
    assert [layer.channels for layer in folded.verdicts.values()] == [4]
    assert folded.count("Mul") == 1  # The last, which is no part of the layer.


def test_other_arithmetic_is_not_called_a_layer():
    g = Graph(4, 5, 4)
    per_column = g.op("Add", g.op("Mul", g.same_conv(g.x, 4, 4), g.weight(4)), g.weight(4))
    assert fold(g.model(frozen(g, g.x), per_column)).verdicts == {}


def test_layers_that_share_statistics_are_still_two_layers():
    g = Graph(4, 5, 5)
    first = g.bn(g.x, 4, "bn")
    second = g.op("BatchNormalization", first, g.weight(4), g.weight(4), "bn.running_mean", "bn.running_var")
    assert len({site.name for site in batchnorm_nodes(ir.from_proto(g.model(second)))}) == 2


def test_a_clone_is_folded_without_changing_the_original():
    g = Graph(4, 5, 5)
    model = ir.from_proto(g.model(g.bn(g.conv(g.x, 4, 4), 4)))
    before = ir.to_proto(model).SerializeToString()
    assert len(fold_model(model.clone()).steps) == 1
    assert ir.to_proto(model).SerializeToString() == before


def test_stopping_early_makes_the_first_steps_of_the_whole_pass():
    g = Graph(4, 5, 5)
    y = g.op("Add", g.bn(g.same_conv(g.x, 4, 4), 4), g.bn(g.x, 4))
    model = ir.from_proto(g.model(g.conv(g.bn(g.relu(y), 4), 4, 4)))
    steps = fold_model(model.clone()).steps
    assert len(steps) == 3
    assert [fold_model(model.clone(), max_steps=n).steps for n in range(4)] == [steps[:n] for n in range(4)]


@pytest.mark.parametrize("unused", [False, True])
def test_a_branch_that_never_runs_blocks_nothing(unused):
    g, first, second = Graph(3, 6, 6), Graph(prefix="first"), Graph(prefix="second")
    y = g.conv(g.x, 3, 4, name="conv")
    live = g.bn(y, 4, "live") if unused else first.bn(y, 4, "live")
    choice = g.op(
        "If",
        g.op("Greater", g.op("ReduceSum", g.x), g.constant(0)) if unused else g.constant(True, dtype=bool),
        then_branch=first.graph(first.relu(live)),
        else_branch=second.graph(second.bn(g.relu(y), 4, "dead")),
    )
    folded = fold(g.model(live if unused else choice))
    assert folded.verdicts["live"].reason == "into conv"
    assert "not in the graph" in folded.kept["dead"]
    assert folded.count("BatchNormalization") == 0


def test_a_layer_of_which_only_the_shape_is_read_is_not_said_to_be_folded():
    g = Graph(4, "H", "W")
    shape = g.op("Shape", g.bn(g.relu(g.x), 4, "bn"))
    folded = fold(g.model(g.op("Reshape", g.op("Flatten", g.x), shape)))
    assert "not in the graph" in folded.kept["bn"]
    assert folded.count("BatchNormalization") == 0
