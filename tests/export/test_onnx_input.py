"""The command on files that are ONNX already."""

import numpy as np
import onnx
import pytest

from sbnconv._onnx import files
from tests.export.models import interface, operators
from tests.fold.graphs import Graph, run
from tests.helpers import cli_error, cli_json, cli_process


def small(*shape, **options):
    g = Graph(*(shape or (4, 6, 6)), **options)
    return g.model(g.relu(g.bn(g.conv(g.x, 4, 8, name="conv"), 8, "bn")))


@pytest.fixture
def path(tmp_path):
    onnx.save(small(), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def save_external(model, path):
    onnx.save(model, path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return path.with_name("weights.bin")


def assert_same(path, model, tolerance=1e-5, batch_size=2):
    for actual, expected in zip(run(onnx.load(path), batch_size), run(model, batch_size), strict=True):
        np.testing.assert_allclose(actual, expected, atol=tolerance)


def test_a_real_process_folds_without_torch_and_prints_only_a_summary(path):
    before = path.read_bytes()
    result = cli_process("export", "--onnx", path.name, python_args=["-X", "importtime"], cwd=path.parent)
    lines = result.stderr.splitlines()
    assert result.returncode == 0, lines[-1]
    assert all(line.startswith("import time:") for line in lines)
    assert "torch" not in {line.rpartition("|")[2].strip() for line in lines}
    assert result.stdout.splitlines()[1::2] == ["Folded 1 of 1 BatchNorm layer", "Wrote model.folded.onnx"]
    assert path.read_bytes() == before
    assert operators(path.with_name("model.folded.onnx")) == ["Conv", "Relu"]


def test_the_public_face_detector(public_checkpoints, out):
    source = public_checkpoints / "ultraface_rfb320.onnx"
    result = cli_json("export", source, "-o", out)
    assert [layer["action"] for layer in result["layers"]] == ["folded"] * 35
    assert sum(layer["channels"] for layer in result["layers"]) == 2404
    assert "no longer inputs" in result["notes"][0]
    assert "BatchNormalization" not in operators(out)
    onnx.checker.check_model(out, full_check=True)
    assert_same(out, onnx.load(source), tolerance=1e-4)


@pytest.mark.parametrize(("opset", "dtype", "tolerance"), [(9, np.float32, 1e-5), (20, np.float16, 2e-2)])
def test_opset_type_and_interface_are_kept(path, out, opset, dtype, tolerance):
    model = small(opset=opset, dtype=dtype)
    onnx.helper.set_model_props(model, {"labels": "cat,dog"})
    onnx.save(model, path)
    assert cli_json("export", path, "-o", out)["verification"]["batch_sizes"] == [1, 3]
    folded = onnx.load(out)
    assert (folded.opset_import, folded.metadata_props) == (model.opset_import, model.metadata_props)
    assert interface(out) == interface(path)
    assert_same(out, model, tolerance)


@pytest.mark.parametrize("flags", [[], ["--no-fold"]])
def test_external_data_goes_into_the_one_file(path, out, flags):
    weights = save_external(small(), path)
    cli_json("export", path, "-o", out, *flags)
    weights.unlink()
    assert operators(out).count("BatchNormalization") == len(flags)
    assert_same(out, small())


def test_weights_too_large_for_one_file_go_beside_it(path, out, monkeypatch):
    monkeypatch.setattr(files, "_MOST_INLINE_BYTES", 1000)
    beside = out.with_name("out.onnx.data")
    beside.write_bytes(b"someone's")
    assert "already exists" in cli_error("export", path, "-o", out)
    assert "out.onnx.data" in cli_json("export", path, "-o", out, "--force")["notes"][0]
    assert out.stat().st_size < 1000 < beside.stat().st_size
    assert_same(out, small())
    cli_json("export", out, "-o", out, "--force")
    assert_same(out, small())


def test_damaged_external_data(path):
    weights = save_external(small(), path)
    assert "would be replaced" in cli_error("export", path, "-o", weights, "--force")
    weights.write_bytes(weights.read_bytes()[:-4])
    assert "cut short" in cli_error("export", path)
    weights.unlink()
    assert "missing" in cli_error("export", path)


def test_external_data_outside_the_folder_is_not_read(path):
    save_external(small(), path)
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../weights.bin"
    path.write_bytes(model.SerializeToString())
    assert "outside its own folder" in cli_error("export", path)


def test_open_sizes_are_guessed_or_given(path, out):
    onnx.save(small(4, "H", "W"), path)
    assert "guessed: x=1x4x224x224" in cli_json("export", path, "-o", out)["notes"][0]
    assert interface(out)[0] == {"x": ["N", 4, "H", "W"]}
    result = cli_json("export", path, "-o", out, "--force", "--static", "--input", "x=2x4x9x7")
    assert (result["notes"], result["verification"]["batch_sizes"]) == ([], [2])
    assert [list(side.values()) for side in interface(out)] == [[[2, 4, 9, 7]], [[2, 8, 7, 5]]]


def test_sizes_left_inside_a_file_that_was_made_dynamic_are_not_believed(path, out):
    g = Graph(4, 6, 6)
    y = g.bn(g.conv(g.x, 4, 8), 8)
    model = g.model(g.op("Reshape", g.op("Flatten", g.relu(y)), g.op("Shape", y)))
    model = onnx.shape_inference.infer_shapes(model)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    for dim, name in zip(model.graph.input[0].type.tensor_type.shape.dim[2:], "HW", strict=True):
        dim.dim_param = name
    onnx.save(model, path)
    cli_json("export", path, "-o", out, "--input", "1x4x6x6")
    del model.graph.value_info[:]
    assert_same(out, model)  # at 7 x 7


def test_a_batch_that_is_dynamic_only_in_name(path, out):
    g = Graph(4, 3, 3)
    onnx.save(g.model(g.op("Reshape", g.bn(g.conv(g.x, 4, 8), 8), g.ints([1, 8]))), path)
    assert "runs only at batch size 1" in cli_json("export", path, "-o", out)["notes"][0]


def test_integer_inputs_and_sequence_outputs(path, out):
    g = Graph()
    rows = g.op("Gather", g.weight(9, 4), g.input("ids", "N", dtype=np.int64))
    model = g.model(g.op("SplitToSequence", g.bn(g.linear(rows, 4, 4), 4)))
    model.graph.output[0].CopyFrom(
        onnx.helper.make_tensor_sequence_value_info(model.graph.output[0].name, 1, None)
    )
    onnx.save(model, path)
    assert cli_json("export", path, "-o", out)["layers"][0]["action"] == "folded"


@pytest.mark.parametrize(("old", "new"), [(9, 17), (18, 21), (17, 14)])
def test_another_opset(path, out, old, new):
    onnx.save(small(opset=old), path)
    cli_json("export", path, "-o", out, "--opset", new)
    assert onnx.load(out).opset_import[0].version == new
    assert_same(out, small())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--input", "1x5x6x6"], "does not fit"),
        (["--input", "1x4x6x6:int64"], "does not fit"),
        (["--input", "y=1x4x6x6"], "the graph has 1 input: x"),
        (["--input", "1x4x6x6"] * 2, "given 2 times"),
        (["--model", "timm:resnet18"], "do not apply"),
        (["--opset", "999"], "opset 999"),
    ],
)
def test_unusable_calls(path, flags, message):
    assert message in cli_error("export", path, *flags)
    assert list(path.parent.iterdir()) == [path]


def test_a_graph_that_onnxruntime_cannot_run(path):
    model = small()
    model.graph.node[-1].op_type = "Unheard"
    onnx.save(model, path)
    assert "onnxruntime cannot run it" in cli_error("export", path)


def test_a_truncated_file(path):
    path.write_bytes(path.read_bytes()[:-300])
    assert str(path) in cli_error("export", path)
