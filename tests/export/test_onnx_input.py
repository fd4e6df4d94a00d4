"""The command on files that are ONNX already."""

import copy

import numpy as np
import onnx
import pytest

import sbnconv
from sbnconv._onnx import files
from tests.export.models import interface, metadata, operators
from tests.fold.graphs import Graph, run
from tests.helpers import cli_error, cli_json, cli_process

pytestmark = pytest.mark.slow


def small(*shape, **options):
    g = Graph(*(shape or (4, 6, 6)), **options)
    return g.model(g.relu(g.bn(g.conv(g.x, 4, 8, name="conv"), 8, "bn")))


@pytest.fixture
def path(tmp_path):
    onnx.save(small(), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def save_external(model, path):
    onnx.save(model, path, save_as_external_data=True, location="weights.data", size_threshold=0)
    return path.with_name("weights.data")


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
    assert result["note_codes"] == ["weights-were-inputs"]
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
    assert folded.opset_import == model.opset_import
    assert metadata(out) == {"labels": "cat,dog", "sbnconv.version": sbnconv.__version__}
    assert interface(out) == interface(path)
    assert_same(out, model, tolerance)


def test_stack_traces_are_dropped_and_other_remarks_are_kept(path, out):
    model = small()
    conv, _, relu = model.graph.node
    trace = 'File "/home/someone/net.py", line 9, in forward'
    onnx.helper.set_metadata_props(conv, {"pkg.torch.onnx.stack_trace": trace, "owner": "vision team"})
    relu.doc_string, model.graph.doc_string = "/home/someone/net.py(9): forward", "Finds cats."
    onnx.save(model, path)
    cli_json("export", path, "-o", out, "--no-fold")
    assert [text in out.read_bytes() for text in (b"someone", b"vision team", b"cats")] == [False, True, True]


@pytest.mark.parametrize("flags", [[], ["--no-fold"]])
def test_external_data_goes_into_the_one_file(path, out, flags):
    weights = save_external(small(), path)
    cli_json("export", path, "-o", out, *flags)
    weights.unlink()
    assert operators(out).count("BatchNormalization") == len(flags)
    assert_same(out, small())


def test_weights_too_large_for_one_file_go_beside_it(path, out, monkeypatch):
    monkeypatch.setattr(files, "_MAX_INLINE_BYTES", 1000)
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
    assert "would replace an input" in cli_error("export", path, "-o", weights, "--force")
    weights.write_bytes(weights.read_bytes()[:-4])
    assert "cut short" in cli_error("export", path)
    weights.unlink()
    assert "missing" in cli_error("export", path)


def test_external_data_outside_the_folder_is_not_read(path):
    save_external(small(), path)
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../weights.data"
    path.write_bytes(model.SerializeToString())
    assert "outside its own folder" in cli_error("export", path)


def test_dynamic_sizes_stay_so_unless_they_are_given(path, out):
    onnx.save(small(4, "H", "W"), path)
    assert cli_json("export", path, "-o", out, "--static", status=2)["question"]["options"] == ["--input"]
    assert cli_json("export", path, "-o", out)["notes"] == []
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
    assert cli_json("export", path, "-o", out)["note_codes"] == ["fixed-axis"]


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
        (["--input", "y=1x4x6x6"], "1 input: x"),
        (["--input", "1x4x6x6"] * 2, "2 inputs"),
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


def dims(value):
    return [dim.dim_param or dim.dim_value or None for dim in value.type.tensor_type.shape.dim]


def declared(model, *shapes):
    for value, shape in zip(model.graph.output, shapes, strict=True):
        value.CopyFrom(onnx.helper.make_tensor_value_info(value.name, onnx.TensorProto.FLOAT, shape))
    return model


def test_dynamic_axes_are_compared_at_three_sizes_and_a_stale_output_size_is_corrected(path, out):
    g = Graph(4, "H", "W")
    y = g.bn(g.same_conv(g.x, 4, 8), 8)
    low = g.op("MaxPool", y, kernel_shape=[2, 2], strides=[2, 2])
    model = g.model(y, g.op("Resize", low, "", "", g.op("Shape", y)))
    onnx.save(declared(copy.deepcopy(model), ["N", 8, 32, 32], ["N", 8, "h", "w"]), path)
    sizes = cli_json("export", path, "-o", out, "--input", "1x4x32x32")["verification"]["sizes"]
    assert [len(sizes[name]) >= 3 for name in "HW"] == [True, True]
    assert dims(onnx.load(out).graph.output[0]) == ["N", 8, "H", "W"]
    assert_same(out, model)


def test_a_size_declared_for_what_depends_on_the_data_is_no_constant(path, out):
    g = Graph()
    x = g.input("x", 1, 4, 3, 3)
    found = g.op("NonZero", g.relu(g.bn(g.conv(x, 4, 8, (1, 1)), 8)))
    model = g.model(g.op("Cast", g.op("Shape", found), to=1), g.relu(x))
    model.graph.value_info.append(onnx.helper.make_tensor_value_info(found, onnx.TensorProto.INT64, [4, 30]))
    onnx.save(model, path)
    cli_json("export", path, "-o", out)
    assert "NonZero" in operators(out)


def fixed(tail=lambda g, y: y):
    g = Graph()
    g.x = g.input("x", 1, 4, 16, 16)
    return onnx.shape_inference.infer_shapes(g.model(tail(g, g.bn(g.same_conv(g.x, 4, 8), 8))))


def test_fixed_sizes_are_made_dynamic_when_asked(path, out):
    onnx.save(fixed(), path)
    assert cli_json("export", path, "-o", out, "--input", "Nx4xHxW")["note_codes"] == ["sizes-made-dynamic"]
    graph = onnx.load(out).graph
    assert (dims(graph.input[0]), dims(graph.output[0])) == (["N", 4, "H", "W"], ["N", 8, "H", "W"])
    assert run(onnx.load(out), 5)[0].shape == (5, 8, 7, 7)


@pytest.mark.parametrize(
    ("tail", "shape", "message"),
    [
        (lambda g, y: g.op("Resize", y, "", "", g.ints([1, 8, 32, 32])), "1x4xHxW", "Resize"),
        (lambda g, y: g.op("Reshape", y, g.ints([1, -1])), "Nx4x16x16", "Reshape"),
        (lambda g, y: g.linear(g.op("Flatten", y), 2048, 2), "1x4xHxW", "H cannot stay dynamic"),
    ],
)
def test_sizes_that_cannot_be_made_dynamic(path, tail, shape, message):
    onnx.save(fixed(tail), path)
    assert message in cli_error("export", path, "--input", shape)


def test_axes_of_two_inputs_that_must_be_equal_under_any_names(path, out):
    g = Graph()
    image, mask = g.input("image", "a", 4, "b", "c"), g.input("mask", "d", 1, None, None)
    onnx.save(g.model(g.op("Mul", g.bn(g.same_conv(image, 4, 4), 4), mask)), path)
    result = cli_json("export", path, "-o", out)
    assert [len(sizes) >= 3 for sizes in result["verification"]["sizes"].values()] == [True, True]
    assert result["notes"] == []


@pytest.mark.parametrize("flags", [[], ["--static"], ["--opset", "17"], ["--precision", "float16"]])
def test_minus_one_stored_for_any_size(path, out, flags):
    g = Graph(opset=11)
    g.x = g.input("x", -1, 4, -1, -1)
    y = g.bn(g.same_conv(g.x, 4, 8), 8)
    model = declared(g.model(g.op("Reshape", g.op("Flatten", y), g.op("Shape", y))), [-1, 8, -1, -1])
    model.graph.value_info.append(onnx.helper.make_tensor_value_info(y, 1, [-1, 8, -1, -1]))
    onnx.save(model, path)
    assert (
        cli_json("export", path, "-o", out, "--input", "2x4x7x7", *flags)["layers"][0]["action"] == "folded"
    )
    onnx.checker.check_model(out, full_check=True)
    assert run(onnx.load(out), x=np.ones((2, 4, 7, 7), np.float16 if "float16" in flags else np.float32))[
        0
    ].shape == (2, 8, 7, 7)


def test_opset_6_is_upgraded_with_its_own_broadcasting(path, out):
    def network(opset):
        g = Graph(4, 4, 4, opset=opset)
        old = opset == 6
        y = g.bn(g.same_conv(g.x, 4, 4), 4, **({"is_test": 1} if old else {}))
        per_channel = np.arange(1, 5).reshape(-1 if old else (4, 1, 1))
        y = g.op("Mul", y, g.constant(per_channel), **({"broadcast": 1, "axis": 1} if old else {}))
        y = g.op("Flatten", g.op("PRelu", y, g.constant(per_channel / 9)))
        return g.model(g.op("Gemm", y, g.weight(64, 3), g.weight(3), **({"broadcast": 1} if old else {})))

    onnx.save(network(6), path)
    assert "Pass --opset" in cli_error("export", path)
    result = cli_json("export", path, "-o", out, "--opset", "13")
    assert result["note_codes"] == ["opset-upgraded"]
    assert (onnx.load(out).opset_import[0].version, result["layers"][0]["action"]) == (13, "folded")
    assert_same(out, network(13), 1e-3)


def test_spatial_0_on_an_ordinary_layer_is_mended(path, out):
    model = small(opset=8)
    model.graph.node[1].attribute.append(onnx.helper.make_attribute("spatial", 0))
    onnx.save(model, path)
    assert cli_json("export", path, "-o", out)["note_codes"] == ["spatial-mended"]
    assert operators(out) == ["Conv", "Relu"]
    assert_same(out, small())


@pytest.mark.parametrize(("own", "precision"), [("float32", "float16"), ("float16", "float32")])
@pytest.mark.parametrize("weights_are_inputs", [False, True])
def test_precision_both_ways(path, out, own, precision, weights_are_inputs):
    model = small(dtype=own)
    for each in model.graph.initializer if weights_are_inputs else ():
        model.graph.input.append(onnx.helper.make_tensor_value_info(each.name, each.data_type, each.dims))
    onnx.save(model, path)
    cli_json("export", path, "-o", out, "--precision", precision)
    assert operators(out) == ["Conv", "Relu"]
    assert {onnx.numpy_helper.to_array(each).dtype.name for each in onnx.load(out).graph.initializer} == {
        precision
    }
    assert run(onnx.load(out))[0].dtype == precision
    assert_same(out, model, 2e-2)


def test_outputs_are_picked_and_the_rest_need_not_run(path, out):
    g = Graph(4, 6, 6)
    kept, dropped = (g.bn(g.conv(g.x, 4, 8), 8, name) for name in ("kept", "dropped"))
    model = g.model(g.op("Unheard", dropped, domain="vendor"), kept)
    model.opset_import.append(onnx.helper.make_opsetid("vendor", 1))
    onnx.save(model, path)
    layers = cli_json("export", path, "-o", out, "--outputs", f"logits={kept}")["layers"]
    assert (layers[0]["action"], "not in the graph" in layers[1]["reason"]) == ("folded", True)
    assert (list(interface(out)[1]), operators(out)) == (["logits"], ["Conv"])
    assert "outputs are" in cli_error("export", path, "--outputs", "scores")


@pytest.mark.parametrize("batch", ["N", 2])
def test_real_data_gives_the_dynamic_sizes(path, out, batch):
    g = Graph()
    g.x = g.input("x", batch, 4, "T")
    onnx.save(g.model(g.bn(g.conv(g.x, 4, 8, [3]), 8)), path)
    data = path.with_name("signals.npy")
    np.save(data, np.random.default_rng(0).normal(size=(5, 4, 50)))
    result = cli_json("export", path, "-o", out, "--data", data)
    assert (result["verification"]["real_samples"], result["notes"]) == (5, [])
    assert 50 in result["verification"]["sizes"]["T"]
    np.save(data, np.ones((5, 3, 50)))
    assert "3x50" in cli_error("export", path, "--data", data)


@pytest.mark.parametrize("channels_last", [False, True])
def test_images_are_scaled_as_the_first_layer_expects(path, out, channels_last):
    image = pytest.importorskip("PIL.Image")
    folder = path.with_name("images")
    folder.mkdir()
    for seed in range(3):
        pixels = np.random.default_rng(seed).integers(0, 256, (16, 16, 3), np.uint8)
        image.fromarray(pixels).save(folder / f"{seed}.png")
    g = Graph()
    x = g.input("x", 1, 16, 16, 3) if channels_last else g.input("x", 1, 3, 16, 16)
    x = g.op("Transpose", x, perm=[0, 3, 1, 2]) if channels_last else x
    onnx.save(g.model(g.conv(g.bn(x, 3, mean=128, var=74**2), 3, 4)), path)
    result = cli_json("export", path, "-o", out, "--data", folder)
    assert result["verification"]["real_samples"] == 3
    assert (result["note_codes"], "0..255" in result["notes"][0]) == (["assumed-normalization"], True)
