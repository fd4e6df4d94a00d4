import random

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import sbnconv
from tests.audit.support import faults, found, paste
from tests.helpers import cli_error

HEALTHY = {"weight": [1, 2, 3], "bias": [0, 1, 0], "running_mean": [1, 0, 2], "running_var": [1, 4, 9]}


def graph(path, dtype=np.float32, before=(), extra=(), external=False, training=False, **changes):
    """One BatchNormalization node. A tensor given as None is left to the nodes `before` it."""
    values = {f"bn.{role}": value for role, value in (HEALTHY | changes).items()}
    held = [numpy_helper.from_array(np.array(v, dtype), name) for name, v in values.items() if v is not None]
    outputs, settings = (["y", "mean", "var"], {"training_mode": 1}) if training else (["y"], {})
    node = helper.make_node("BatchNormalization", ["x", *values], outputs, epsilon=1e-3, **settings)
    x, y = (helper.make_tensor_value_info(name, held[0].data_type, [2, 3]) for name in "xy")
    body = helper.make_graph([*before, node], "g", [x], [y], [*held, *extra])
    model = helper.make_model(body, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    onnx.save(
        model, path, format="protobuf", save_as_external_data=external, location="data", size_threshold=0
    )
    return path


def run(path):
    return onnxruntime.InferenceSession(path).run(None, {"x": np.ones((2, 3), np.float32)})[0]


def test_a_layer_that_cannot_run_on_its_input(file):
    graph(file, **{role: values[:2] for role, values in HEALTHY.items()})
    with pytest.raises(Exception, match=r"(?i)dimension|shape"):
        run(file)
    assert faults(file) == ["shape-mismatch"]
    assert "its input has 3 channels, but it has 2" in found(file, "shape-mismatch").message


def with_spatial_0(path, shape):
    model = onnx.load(graph(path), format="protobuf")
    model.opset_import[0].version = 8
    model.graph.node[0].attribute.append(helper.make_attribute("spatial", 0))
    for value in (*model.graph.input, *model.graph.output):
        value.CopyFrom(helper.make_tensor_value_info(value.name, TensorProto.FLOAT, shape))
    onnx.save(model, path)
    return path


@pytest.mark.slow
def test_spatial_0_on_an_ordinary_layer(tmp_path):
    path, x = with_spatial_0(tmp_path / "mxnet.onnx", [2, 3, 4, 4]), np.ones((2, 3, 4, 4), np.float32)
    with pytest.raises(Exception, match=r"(?i)dimension"):
        onnxruntime.InferenceSession(path).run(None, {"x": x})
    mended = paste(found(path, "shape-mismatch"))
    assert faults(mended) == []
    (y,) = onnxruntime.InferenceSession(mended).run(None, {"x": x})
    np.testing.assert_allclose(y[0, :, 0, 0], [0, 2, -1], atol=1e-3)


def test_spatial_0_without_positions_is_harmless(tmp_path):
    path = with_spatial_0(tmp_path / "mxnet.onnx", [2, 3])
    assert np.isfinite(run(path)).all()
    assert faults(path) == []


def test_healthy(file):
    report = sbnconv.audit(graph(file))
    assert (report.input.format, report.findings, report.notes) == ("onnx", [], [])
    assert [(layer.name, layer.channels) for layer in report.layers] == [("bn", 3)]


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize(
    ("rule", "role", "value"),
    [("negative-variance", "running_var", [1, -1, 1]), ("nonfinite-values", "bias", [0, np.inf, 0])],
)
def test_values_that_spoil_the_output(file, external, rule, role, value):
    graph(file, external=external, **{role: value})
    finding = found(file, rule)
    assert finding.where == [f"bn.{role}"]
    assert "channel 1" in finding.message
    assert np.isfinite(run(file)).all(axis=0).tolist() == [True, False, True]


def test_a_nan_literal_is_not_a_weight(file):
    scalars = [
        numpy_helper.from_array(np.float32("nan"), name) for name in ("/layer1.0/Constant", "block.gain")
    ]
    assert found(graph(file, extra=scalars), "nonfinite-values").where == ["block.gain"]


def test_half_precision(file):
    assert faults(graph(file, np.float16, running_mean=[0, np.nan, 0])) == ["nonfinite-values"]


def test_shapes(file):
    assert found(graph(file, bias=[0, 1]), "shape-mismatch").where == ["bn.bias"]
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        run(file)


def test_eps_and_mode_come_from_the_node(file):
    assert "(0.001)" in found(graph(file, running_var=[1, 5e-4, 1]), "tiny-variance").message
    finding = found(graph(file, training=True), "train-mode")
    assert (finding.where, finding.severity) == (["bn"], "warning")


def test_statistics_behind_identity_and_constant(file):
    nodes = [
        helper.make_node("Constant", [], ["held"], value=numpy_helper.from_array(np.float32([1, -2, 1]))),
        helper.make_node("Identity", ["held"], ["bn.running_var"]),
    ]
    assert found(graph(file, before=nodes, running_var=None), "negative-variance").where == ["held"]


@pytest.mark.parametrize("roles", [["running_mean"], ["running_mean", "running_var"]])
def test_computed_statistics_are_named_and_no_fault(file, roles):
    nodes = [helper.make_node("ReduceMean", ["x"], [f"bn.{role}"], axes=[0], keepdims=0) for role in roles]
    report = sbnconv.audit(graph(file, before=nodes, **dict.fromkeys(roles)))
    assert [finding.rule for finding in report.findings] == ["untracked-statistics"] * (len(roles) - 1)
    assert report.notes[0].endswith(": bn")
    assert np.isfinite(run(file)).all()


def test_a_node_that_lacks_an_input(file):
    model = onnx.load(graph(file), format="protobuf")
    model.graph.node[0].input[4] = ""
    onnx.save(model, file, format="protobuf")
    assert found(file, "missing-statistics").where == ["bn.running_var"]
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        run(file)


def test_an_input_that_nothing_gives(file):
    assert found(graph(file, running_var=None), "missing-statistics").where == ["bn.running_var"]
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        run(file)


def test_infinite_constants_and_other_types(file):
    extra = [
        numpy_helper.from_array(np.float32(-np.inf), "val_7"),
        numpy_helper.from_array(np.triu(np.full((3, 3), -np.inf, np.float32), 1), "val_8"),
        helper.make_tensor("labels", TensorProto.STRING, [1], [b"cat"]),
        helper.make_tensor("nibbles", TensorProto.INT4, [3], [1, 2, 3]),
    ]
    assert faults(graph(file, extra=extra)) == []


@pytest.mark.parametrize("flag", [("--key", "model"), ("--model", "timm:resnet18")])
def test_options_for_checkpoints_are_refused(file, flag):
    assert f"Leave {flag[0]} out" in cli_error("audit", graph(file), *flag)


@pytest.mark.parametrize("name", [b"bn.running_var", b"bn.bias"])
def test_names_that_are_not_text(file, name):
    graph(file, bias=[np.nan, 0, 0], running_var=[-1, 1, 1])
    file.write_bytes(file.read_bytes().replace(name, b"\xff" + name[1:]))
    assert "again" in cli_error("audit", file)


def test_the_parsers_log_does_not_carry_names_to_the_terminal(file, caplog):
    file.write_bytes(graph(file).read_bytes().replace(b"bn.running_var", b"\x1b[2Junning_var", 1))
    assert faults(file) == ["missing-statistics"]
    assert caplog.records == []


@pytest.mark.slow
def test_mutations_give_a_report_or_our_error(file):
    original, rng, outcomes = graph(file).read_bytes(), random.Random(0), set()
    for _ in range(200):
        content = bytearray(original)
        content[rng.randrange(len(content))] = rng.randrange(256)
        file.write_bytes(content)
        try:
            sbnconv.audit(file).to_dict()
            outcomes.add("report")
        except sbnconv.SbnconvError:
            outcomes.add("error")
    assert outcomes == {"report", "error"}
