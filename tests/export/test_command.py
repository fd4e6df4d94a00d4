"""The command on torch files and folders."""

import json
import warnings

import onnx
import pytest
import torch
from torch import nn

import sbnconv
from tests.convert import foreign
from tests.export.models import (
    Custom,
    assert_matches,
    convnet,
    images,
    interface,
    metadata,
    operators,
    seasoned,
)
from tests.helpers import cli, cli_error, cli_json, cli_process, save

pytestmark = pytest.mark.slow

SHAPE = ("--input", "1x3x8x8")
QUICK = (*SHAPE, "--opset", 17)
SOURCE = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.embed, self.linear, self.bn = nn.Embedding(9, width), nn.Linear(width, 3), nn.BatchNorm1d(3)

    def forward(self, ids, mask):
        print("a model that talks")
        return self.bn(self.linear((self.embed(ids) * mask[..., None]).sum(1)))
"""


@pytest.fixture
def model():
    return convnet()


@pytest.fixture
def path(tmp_path, model):
    return save(model, tmp_path / "model.pt", "cuda:0")


def actions(result):
    return {layer["name"]: layer["reason"] for layer in result["layers"] if layer["action"] == "folded"}


def test_a_real_process_prints_only_a_summary(path, model):
    result = cli_process("export", path.name, "--onnx", cwd=path.parent)
    assert (result.returncode, result.stderr) == (0, "")
    _, folded, verified, wrote = result.stdout.splitlines()
    assert (folded, wrote) == ("Folded 2 of 2 BatchNorm layers", "Wrote model.onnx")
    assert verified.startswith("Verified")
    assert_matches(path.with_suffix(".onnx"), model, torch.randn(2, 3, 30, 41))


def test_help_imports_no_torch():
    result = cli_process("export", "--help", python_args=["-X", "importtime"])
    assert "Examples" in result.stdout
    assert not {"torch", "onnx"} & {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


def test_json(path, out):
    result = cli_json("export", path, "-o", out, *QUICK)
    assert (result["input"]["format"], result["output"]) == (
        "torch-zip",
        {"path": str(out), "format": "onnx"},
    )
    assert list(result["devices"]) == ["cuda:0"]
    assert result["layers"][0] == {
        "name": "1",
        "class": "torch.nn.modules.batchnorm.BatchNorm2d",
        "channels": 4,
        "action": "folded",
        "reason": "into 0",
    }


def test_an_existing_file_is_replaced_only_by_force(path, out):
    out.write_bytes(b"older")
    assert "--force" in cli_error("export", path, "-o", out)
    assert out.read_bytes() == b"older"
    misnamed = path.rename(path.with_suffix(".onnx"))
    assert "Name the output" in cli_error("export", misnamed, "--force")


@pytest.mark.parametrize("name", ["out.pt", "out.PTH", "out.safetensors", "out.pth.tar"])
def test_onnx_is_not_written_under_the_ending_of_another_format(path, name):
    assert ".onnx" in cli_error("export", path, "-o", path.with_name(name), *QUICK)
    assert list(path.parent.iterdir()) == [path]


def test_the_metadata_says_how_to_feed_the_file(path, out):
    cli_json("export", path, "-o", out, "--input", "1x3x8x12", "--opset", 17, "--normalize", "-1..1")
    assert metadata(out) == {
        "sbnconv.version": sbnconv.__version__,
        "sbnconv.model": "Sequential",
        "sbnconv.image_size": "[8, 12]",
        "sbnconv.normalization": '{"mean": [0.5], "std": [0.5]}',
    }


def test_static_with_a_name_for_the_input(path, out, model):
    cli_json("export", path, "-o", out, "--static", "--input", "image=4x3x8x8", "--opset", 17)
    assert interface(out) == [{"image": [4, 3, 8, 8]}, {"output": [4, 5]}]
    assert_matches(out, model, images(4))


@pytest.mark.parametrize("opset", [9, 17, 18, 21])
def test_opset(tmp_path, out, opset):
    FrozenBatchNorm2d = pytest.importorskip("torchvision.ops").FrozenBatchNorm2d

    model = seasoned(nn.Sequential(nn.Sequential(nn.Conv2d(3, 3, 1), FrozenBatchNorm2d(3)), convnet()))
    result = cli_json("export", save(model, tmp_path / "model.pt"), "-o", out, "--opset", opset, *SHAPE)
    assert actions(result) == {"0.1": "into 0.0", "1.1": "into 1.0", "1.5": "into 1.6"}
    assert onnx.load(out).opset_import[0].version == opset
    assert interface(out) == [{"input": ["batch", 3, 8, 8]}, {"output": ["batch", 5]}]
    assert_matches(out, model, images(2))


@pytest.mark.parametrize("opset", [3, 999])
def test_an_opset_out_of_range(path, opset):
    assert f"opset {opset}" in cli_error("export", path, "--opset", opset, *SHAPE, "--static")


def test_no_fold_with_the_older_exporter(path, out):
    assert actions(cli_json("export", path, "-o", out, "--no-fold", "--opset", 13, *SHAPE)) == {}
    assert operators(out).count("BatchNormalization") == 2


def test_one_of_several_models_saved_in_half_in_train_mode_inside_a_wrapper(tmp_path, out):
    ema = convnet().half()
    path = save({"model": convnet(), "ema": nn.DataParallel(ema.train())}, tmp_path / "last.pt")
    assert cli_json("export", path, *QUICK, status=2)["question"]["options"] == ["--key"]
    assert actions(cli_json("export", path, "-o", out, "--key", "ema", *QUICK)) == {
        "1": "into 0",
        "5": "into 6",
    }
    assert_matches(out, ema, images(2).half(), tolerance=5e-3)


def test_weights_with_a_model_of_several_inputs(tmp_path, out):
    (tmp_path / "nets.py").write_text(SOURCE)
    names = {}
    exec(SOURCE, names)
    model = seasoned(names["Net"](6))
    path = save(
        {f"module.{key}": value for key, value in model.state_dict().items()}, tmp_path / "weights.pt"
    )
    assert "--model" in cli_error("export", path)
    call = ("export", path, "-o", out, "--model", f"{tmp_path / 'nets.py'}:Net", "--model-arg", "width=6")
    assert cli_json(*call, status=2)["question"]["options"] == ["--input"]
    assert "ids=1x5:float32" in cli_error(*call, "--input", "1x5", "--input", "1x5")
    assert actions(cli_json(*call, "--input", "mask=1x5:bool", "--input", "ids=1x5:int64")) == {
        "bn": "into linear"
    }
    assert (metadata(out)["sbnconv.model"], tmp_path.name.encode() in out.read_bytes()) == ("Net", False)
    assert_matches(out, model, torch.randint(9, (4, 5)), torch.rand(4, 5) > 0.5)


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        ([nn.Linear(7, 4), nn.BatchNorm1d(4)], [7]),
        ([nn.Conv1d(6, 4, 3, groups=2), nn.BatchNorm1d(4)], [6, "length"]),
        ([nn.ConvTranspose2d(8, 2, 4), nn.BatchNorm2d(2)], [8, "height", "width"]),
        ([nn.Conv1d(1, 2, 3), nn.BatchNorm1d(2), nn.Flatten(), nn.Linear(2 * 62, 2)], [1, 64]),
        ([nn.Conv1d(1, 2, 3, 2), nn.BatchNorm1d(2), nn.Flatten(), nn.Linear(2 * 31, 2)], None),
    ],
)
def test_a_size_that_nobody_gave_is_dynamic_or_the_only_one_or_asked_for(tmp_path, out, layers, shape):
    call = ("export", save(nn.Sequential(*layers), tmp_path / "model.pt"), "-o", out, "--opset", 17)
    if shape is None:
        assert (cli_json(*call, status=2)["question"]["options"], out.exists()) == (["--input"], False)
    else:
        cli_json(*call)
        assert interface(out)[0] == {"input": ["batch", *shape]}
        assert "sbnconv.image_size" not in metadata(out)


class SmallerPathForWideImages(Custom):
    def forward(self, x):
        return super().forward(x[..., ::2] if x.shape[3] > 300 else x)


def test_a_size_is_asked_for_if_no_graph_suits_all_of_them(tmp_path, out):
    path = save(SmallerPathForWideImages(nn.ReLU()), tmp_path / "model.pt")
    result = cli_json("export", path, "-o", out, "--trust", "--static", "--opset", 21, status=2)
    assert (result["question"]["options"], out.exists()) == (["--input"], False)


def test_layers_from_packages_that_are_not_installed(tmp_path, out):
    with foreign.installed() as define:
        norms = [foreign.vacancy(define, 3), foreign.apex(define, 3)]
        model = seasoned(nn.Sequential(nn.Conv2d(3, 3, 1), norms[0], nn.ReLU(), nn.Conv2d(3, 3, 1), norms[1]))
        path = save(model, tmp_path / "model.pt")
    assert actions(cli_json("export", path, "-o", out, *QUICK)) == {"1": "into 0", "4": "into 3"}
    assert_matches(out, model, images(2))


@pytest.mark.parametrize("how", ["script", "trace"])
def test_torchscript(tmp_path, out, model, how):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        compiled = torch.jit.script(model.train()) if how == "script" else torch.jit.trace(model, images())
        compiled.save(tmp_path / "model.pt")
    result = cli_json("export", tmp_path / "model.pt", "-o", out, "--trust", *SHAPE)
    assert actions(result) == {"1": "into 0", "5": "into 6"}
    assert_matches(out, model, images(2))


@pytest.mark.parametrize(
    ("dynamic", "flags", "batch"), [(False, [], 2), (True, [], "batch"), (True, ["--static"], 2)]
)
def test_exported_program(tmp_path, out, model, dynamic, flags, batch):
    shapes = ({0: torch.export.Dim("size")},) if dynamic else None
    torch.export.save(torch.export.export(model, (images(2),), dynamic_shapes=shapes), tmp_path / "model.pt2")
    result = cli_json("export", tmp_path / "model.pt2", "-o", out, "--trust", *flags)
    assert actions(result) == {"1": "into 0", "5": "into 6"}
    assert result["note_codes"] == ([] if dynamic else ["fixed-batch"])
    assert interface(out) == [{"input": [batch, 3, 8, 8]}, {"output": [batch, 5]}]
    assert_matches(out, model, images(2))


def test_a_program_captured_in_training_mode(tmp_path):
    torch.export.save(torch.export.export(Custom(nn.ReLU()).train(), (images(2),)), tmp_path / "model.pt2")
    message = cli_error("export", tmp_path / "model.pt2", "--trust")
    assert "(BatchNorm in bn)" in message


def test_the_graph_that_a_failing_exporter_prints_stays_out_of_the_json(tmp_path):
    path = save(nn.Fold(8, 2, stride=2), tmp_path / "model.pt")
    result = cli_process("export", path, "--opset", "13", "--input", "1x4x16", "--static", "--json", "-v")
    assert (result.returncode, "col2im" in json.loads(result.stdout)["error"]) == (2, True)


def test_a_failed_check_is_one_message_and_no_file(tmp_path, model):
    model[1].running_mean[0] = float("nan")
    path = save(model, tmp_path / "model.pt")
    result = cli("export", path, *QUICK)
    assert (result.exit_code, result.stdout) == (1, "")
    assert result.stderr.startswith(f"sbnconv: {path}: verification failed")
    assert list(tmp_path.iterdir()) == [path]
