"""One model in every form, on the same pictures in every form, gets the same result from every command."""

import copy
import runpy
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from torch import nn

import sbnconv
from tests.helpers import cli_json, load

CODE = """
from pathlib import Path

import numpy as np
import torch
from torch import nn

def build():
    return nn.Sequential(
        nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.Conv2d(6, 4, 3), nn.BatchNorm2d(4),
        nn.AdaptiveAvgPool2d(1), nn.Flatten(),
    )

def loader():
    return torch.utils.data.DataLoader(torch.tensor(np.load(Path(__file__).with_name("nchw.npy"))), 10)
"""
SAMPLES = 48
MODELS = {
    "pickle": ["whole.pt"],
    "weights": ["weights.pt", "--model", "parity_net.py:build"],
    "live": None,
    "onnx": ["graph.onnx"],
}
DATA = {
    "folder": {"data": "images", "inputs": "1x3x12x10", "normalize": "-1..1"},
    "nchw": {"data": "nchw.npy"},
    "nhwc": {"data": "nhwc.npy"},
    "bytes": {"data": "bytes.npy", "normalize": "-1..1"},
    "loader": {"data": "parity_net.py:loader"},
}
FLAGS = {"data": "--data", "inputs": "--input", "normalize": "--normalize"}
TORCH_MODELS = ["pickle", "weights", "live"]


def with_statistics_of(model, x):
    model = copy.deepcopy(model).to(x.dtype)
    torch.optim.swa_utils.update_bn([x], model)
    return model.eval()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A model whose second layer's statistics are stale, its inputs, and the folder with all their forms."""
    folder = tmp_path_factory.mktemp("parity")
    torch.manual_seed(0)
    pixels = (torch.rand(SAMPLES, 3, 1, 1) * 128 + torch.rand(SAMPLES, 3, 12, 10) * 127).byte()
    x = pixels / 127.5 - 1
    (folder / "parity_net.py").write_text(CODE)
    model = with_statistics_of(runpy.run_path(folder / "parity_net.py")["build"](), x)
    model[4].running_mean += torch.tensor([3, -3, 2, -2]) * model[4].running_var.sqrt()
    torch.save(model, folder / "whole.pt")
    torch.save(model.state_dict(), folder / "weights.pt")
    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n"}}, "do_constant_folding": False}
    torch.onnx.export(model, (x[:2],), folder / "graph.onnx", dynamo=False, **options)
    for name, array in {"nchw": x, "nhwc": x.movedim(1, -1), "bytes": pixels.movedim(1, -1)}.items():
        np.save(folder / f"{name}.npy", array.numpy())
    (folder / "images").mkdir()
    for number, image in enumerate(pixels):
        Image.fromarray(image.movedim(0, -1).numpy()).save(folder / f"images/{number}.png")
    return model, x, folder


@pytest.fixture
def model(saved, monkeypatch):
    monkeypatch.chdir(saved[2])
    return copy.deepcopy(saved[0])


@pytest.fixture
def x(saved):
    return saved[1]


def flags(data):
    return [word for name, value in DATA[data].items() for word in (FLAGS[name], value)]


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("form", TORCH_MODELS)
def test_recalibrate(model, x, form, data, tmp_path):
    expected = with_statistics_of(model, x.double())
    if form == "live":
        report, found = sbnconv.recalibrate(model, **DATA[data]).to_dict(), model.state_dict()
    else:
        report = cli_json("recalibrate", *MODELS[form], *flags(data), "-o", tmp_path / "out.pt")
        found = load(tmp_path / "out.pt")
        found = found.state_dict() if form == "pickle" else found
    for name, buffer in expected.state_dict().items():
        if "running" in name:
            torch.testing.assert_close(found[name].double(), buffer, rtol=1e-3, atol=1e-5)
    changed = (expected(x.double()).argmax(1) != load("whole.pt")(x).argmax(1)).double().mean().item()
    assert report["effect"]["samples"] == SAMPLES
    assert report["effect"]["changed_predictions"] == pytest.approx(changed)


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("form", TORCH_MODELS)
def test_audit(model, form, data):
    if form == "live":
        report = sbnconv.audit(model, **DATA[data]).to_dict()
    else:
        report = cli_json("audit", *MODELS[form], *flags(data))
    findings = [(each["rule"], each["where"]) for each in report["findings"] if each["severity"] != "info"]
    assert findings == [("stale-statistics", ["4"])]


@pytest.mark.slow
@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("form", MODELS)
def test_export(model, x, form, data, tmp_path):
    path = tmp_path / "out.onnx"
    if form == "live":
        report = sbnconv.export_onnx(model, x[:1], path, opset=17, **DATA[data]).to_dict()
    else:
        report = cli_json("export", "--onnx", *MODELS[form], *flags(data), "--opset", 17, "-o", path)
    assert report["verification"]["real_samples"] == SAMPLES
    assert [layer["action"] for layer in report["layers"]] == ["folded"] * 2
    session = onnxruntime.InferenceSession(path)
    [output] = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    np.testing.assert_allclose(output, model(x).detach(), atol=1e-4)


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("form", TORCH_MODELS)
def test_fold(model, x, form, data, tmp_path):
    if form == "live":
        folded = sbnconv.fold(model, x[:1], **DATA[data])
    else:
        cli_json("export", "--torch", *MODELS[form], *flags(data), "-o", tmp_path / "out.pt")
        folded = load(tmp_path / "out.pt")
    assert type(folded[1]) is type(folded[4]) is nn.Identity
    torch.testing.assert_close(folded(x), model(x), rtol=0, atol=1e-4)


@pytest.mark.parametrize("form", TORCH_MODELS)
def test_convert(model, x, form, tmp_path):
    expected = model(x)
    if form == "live":
        converted = sbnconv.convert(model)
    else:
        converted = load(
            Path(cli_json("convert", *MODELS[form], "-o", tmp_path / "out.pt")["output"]["path"])
        )
    assert type(converted[1]) is type(converted[4]) is sbnconv.nn.SyncBatchNorm2d
    assert torch.equal(converted.eval()(x), expected)
