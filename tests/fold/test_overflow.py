"""A float16 file is right where it is really computed in float16, as ONNX's reference evaluator does."""

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

from sbnconv import export_onnx
from tests.fold.graphs import Graph, run
from tests.helpers import cli_json

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
each_type = pytest.mark.parametrize("dtype", [np.float32, np.float16])


def root_mean_square_norm(g, y):
    square = g.op("Mul", y, y, name="square")
    return g.op("Div", y, g.op("Sqrt", g.with_axes("ReduceMean", square, [1, 2])))


def network(head, dtype, gamma=300, opset=18):
    g = Graph(4, 16, dtype=dtype, opset=opset)
    y = g.op("Mul", g.bn(g.conv(g.x, 4, 4, [3]), 4), g.constant(gamma))
    return g.model(head(g, y))


def export(model, folder, status=0):
    onnx.save(model, folder / "m.onnx")
    is_half = model.graph.input[0].type.tensor_type.elem_type == TensorProto.FLOAT16
    report = cli_json(
        "export", folder / "m.onnx", *([] if is_half else ["--precision", "float16"]), status=status
    )
    assert (folder / "m.folded.onnx").exists() == (status == 0)
    return report


HEADS = {
    "a square": (root_mean_square_norm, 300),
    "a square that underflows": (root_mean_square_norm, 1e-4),
    "a square inside one operator": (lambda g, y: g.op("Div", y, g.with_axes("ReduceL2", y, [1, 2])), 100),
    "a product between weights": (
        lambda g, y: g.op("Mul", g.op("MatMul", y, g.constant(np.eye(14) * 500)), g.constant(1e-4)),
        300,
    ),
}


@each_type
@pytest.mark.parametrize("opset", [8, 18])
@pytest.mark.parametrize("name", HEADS)
def test_the_step_stays_in_float32(tmp_path, name, dtype, opset):
    head, gamma = HEADS[name]
    assert "kept-in-float32" in export(network(head, dtype, gamma, opset), tmp_path)["note_codes"]
    written, x = onnx.load(tmp_path / "m.folded.onnx"), np.random.default_rng(1).normal(size=(2, 4, 16))
    [expected] = run(network(head, np.float32, gamma, opset), x=x.astype(np.float32))
    [actual] = ReferenceEvaluator(written).run(None, {"x": x.astype(np.float16)})
    assert actual.dtype == np.float16
    np.testing.assert_allclose(actual, expected, atol=0.01 * abs(expected).max())
    assert written.graph.node[0].op_type == "Conv"


def masked(g, y):
    hidden = g.op("Where", g.op("Less", y, g.constant(-1)), g.constant(-np.inf), y)
    return g.op("Exp", g.op("Where", g.op("Less", y, g.constant(1)), hidden, g.constant(-65504)))


@each_type
@pytest.mark.parametrize("head", [root_mean_square_norm, masked])
def test_values_in_range_and_masks_need_no_cast(tmp_path, head, dtype):
    assert "kept-in-float32" not in export(network(head, dtype, gamma=1), tmp_path)["note_codes"]
    assert "Cast" not in {node.op_type for node in onnx.load(tmp_path / "m.folded.onnx").graph.node}


def in_a_branch(g, y):
    then, otherwise = (Graph(prefix=name, dtype=g.dtype, opset=g.opset) for name in "to")
    condition = g.op("Greater", g.op("ReduceMax", g.x, keepdims=0), g.constant(-100))
    branches = then.graph(root_mean_square_norm(then, y)), otherwise.graph(otherwise.relu(y))
    return g.op("If", condition, then_branch=branches[0], else_branch=branches[1], name="culprit")


def in_a_loop(g, y):
    body = Graph(prefix="b", dtype=g.dtype, opset=g.opset)
    body.input("turn", dtype=np.int64)
    going = body.op("Identity", body.input("going", dtype=bool))
    body.inputs.append(helper.make_tensor_value_info("y", helper.np_dtype_to_tensor_dtype(g.dtype), None))
    graph = body.graph(going, root_mean_square_norm(body, "y"))
    graph.output[0].type.tensor_type.elem_type = TensorProto.BOOL
    return g.op("Loop", g.ints(2), g.constant(True, dtype=bool), y, body=graph, name="culprit")


@each_type
@pytest.mark.parametrize("head", [in_a_branch, in_a_loop, lambda g, y: g.op("Mul", y, y, name="culprit")])
def test_a_step_that_cannot_is_refused_by_name(tmp_path, head, dtype):
    error = export(network(head, dtype), tmp_path, status=1)["error"]
    assert "culprit" in error
    assert "overflow" in error
    export(network(head, dtype, gamma=1), tmp_path)


def test_a_value_without_elements(tmp_path):
    def head(g, y):
        nothing = g.op(
            "Compress", y, g.op("Greater", g.op("Reshape", y, g.ints([-1])), g.constant(1e4)), axis=0
        )
        return g.op("Concat", root_mean_square_norm(g, y), g.op("Mul", nothing, nothing), axis=0)

    assert "kept-in-float32" in export(network(head, np.float32), tmp_path)["note_codes"]


@pytest.mark.slow
def test_a_torch_model_that_is_float16_already(tmp_path):
    class Normalised(torch.nn.Linear):
        def forward(self, x):
            y = super().forward(x) * 1000
            return y / (y * y).mean(1, keepdim=True).sqrt()

    model, x = Normalised(8, 8).half(), torch.randn(2, 8).half()
    export_onnx(model, x, tmp_path / "m.onnx")
    [actual] = ReferenceEvaluator(str(tmp_path / "m.onnx")).run(None, {"x": x.numpy()})
    np.testing.assert_allclose(actual, model.float()(x.float()).detach(), atol=0.02)
