"""Reading and writing ONNX files gives what protobuf would, and layers that cannot run are found."""

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import TensorProto, helper, numpy_helper

from sbnconv import SbnconvError
from sbnconv._onnx import load_onnx, misfit_layers, save_onnx
from tests.fold.graphs import Graph


def weights_of(model):
    arrays = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
    return {name: (array.dtype, array.shape, array.tolist()) for name, array in arrays.items()}


def test_weights_of_every_kind_and_size_come_back(tmp_path):
    g = Graph(4)
    for dtype in (np.float32, np.float16, ml_dtypes.bfloat16, np.int64, bool, ml_dtypes.int4):
        for shape in ((), (0, 3), (3,), (3, 4099)):
            g.constant(g.random.integers(0, 7, shape), dtype=dtype)
    g.initializers.append(helper.make_tensor("listed", TensorProto.FLOAT, [2000], range(2000)))
    g.initializers.append(helper.make_tensor("text", TensorProto.STRING, [1], [b"a" * 5000]))
    model = g.model(g.relu(g.x))
    helper.set_model_props(model, {"labels": "cat,dog"})
    onnx.save(model, tmp_path / "in.onnx")
    loaded = load_onnx(tmp_path / "in.onnx")
    for _ in range(2):  # Saving leaves the model whole.
        save_onnx(loaded, tmp_path / "out.onnx")
        written = onnx.load(tmp_path / "out.onnx")
        assert weights_of(written) == weights_of(model)
        assert (written.opset_import, written.metadata_props) == (model.opset_import, model.metadata_props)


def test_a_weight_that_does_not_fill_its_shape(tmp_path):
    g = Graph(4)
    model = g.model(g.op("MatMul", g.x, g.weight(4, 2000, name="w")))
    model.graph.initializer[0].dims[1] = 2**40
    onnx.save(model, tmp_path / "m.onnx")
    with pytest.raises(SbnconvError, match="w holds 32,000 bytes"):
        load_onnx(tmp_path / "m.onnx")


def test_a_file_beyond_protobuf_is_refused_unread(tmp_path):
    with (tmp_path / "m.onnx").open("wb") as file:
        file.truncate(2**31 + 1)  # sparse
    with pytest.raises(SbnconvError, match="external data"):
        load_onnx(tmp_path / "m.onnx")


def misfits(model):
    return list(misfit_layers(ir.from_proto(model)).values())


def test_layers_whose_channels_are_not_their_inputs():
    g = Graph(3, "H", "W")
    y = g.bn(g.relu(g.bn(g.bn(g.conv(g.x, 3, 8), 4), 8)), 6)
    assert misfits(g.model(y)) == [f"its input has 8 channels, but it has {number}" for number in (4, 6)]


@pytest.mark.parametrize(("opset", "expected"), [(13, ["float16 and bn.weight is float32"]), (15, [])])
def test_an_input_of_another_type(opset, expected):
    g = Graph(4, 2, opset=opset)
    found = misfits(g.model(g.bn(g.op("Cast", g.x, to=TensorProto.FLOAT16), 4, "bn")))
    assert all(part in problem for part, problem in zip(expected, found, strict=True))
    g = Graph(4, 2, opset=opset)
    assert "int64" in misfits(g.model(g.bn(g.op("Cast", g.x, to=TensorProto.INT64), 4)))[0]


def test_sizes_that_are_open_or_only_declared_accuse_no_layer():
    g = Graph("C", 5)
    inner = g.relu(g.x)
    model = g.model(g.bn(inner, 4))
    model.graph.value_info.append(helper.make_tensor_value_info(inner, TensorProto.FLOAT, [1, 9, 5]))
    assert misfits(model) == []


def test_two_initializers_may_share_one_tensor(tmp_path):
    """As they do once a function with a Constant has been inlined twice."""
    g = Graph(40)
    first = g.op("MatMul", g.x, g.weight(40, 40, name="a"))
    model = ir.from_proto(g.model(g.op("MatMul", first, g.weight(40, 40, name="b"))))
    model.graph.initializers["b"].const_value = model.graph.initializers["a"].const_value
    save_onnx(model, tmp_path / "out.onnx")
    written = weights_of(onnx.load(tmp_path / "out.onnx"))
    assert written["a"] == written["b"]


def test_sparse_weights_are_refused(tmp_path):
    g = Graph(4)
    model = g.model(g.bn(g.op("MatMul", g.x, "w"), 2))
    values, places = (
        numpy_helper.from_array(np.float32([2, -3]), "w"),
        numpy_helper.from_array(np.array([1, 6])),
    )
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [4, 2]))
    onnx.save(model, tmp_path / "m.onnx")
    with pytest.raises(SbnconvError, match="sparse"):
        load_onnx(tmp_path / "m.onnx")
