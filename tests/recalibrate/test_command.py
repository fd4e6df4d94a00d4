"""`sbnconv recalibrate` writes the same checkpoint back."""

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from torch import nn

from tests.equality import assert_same
from tests.helpers import cli, cli_error, cli_json, load, save
from tests.recalibrate import support
from tests.recalibrate.support import as_one_batch, assert_statistics, network, sorted_images, statistics

X = sorted_images()
BUILD = "--model", f"{support.__file__}:network"


@pytest.fixture
def data(tmp_path):
    np.save(tmp_path / "x.npy", X.numpy())
    return "--data", tmp_path / "x.npy"


def restore_statistics(state, old):
    for key, value in statistics(old).items():
        state[key].copy_(value)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_training_checkpoint_keeps_everything_else(tmp_path, data, dtype):
    model = nn.DataParallel(network())
    optimizer = torch.optim.Adam(model.parameters())
    model(X).square().mean().backward()
    optimizer.step()
    weights = model.to(dtype).state_dict()
    checkpoint = {
        "epoch": 3,
        "model": weights,
        "ema": network().state_dict(),
        "optimizer": optimizer.state_dict(),
    }
    path = save(checkpoint, tmp_path / "last.pt", "cuda:1")
    report = cli_json("recalibrate", path, *data, *BUILD, "--key", "model")
    assert [(layer["name"], layer["action"]) for layer in report["layers"]] == [
        (f"model.module.{number}", "recalibrated") for number in (1, 5, 10)
    ]
    out = tmp_path / "last.recalibrated.pt"
    assert cli_json("audit", out)["devices"] == report["devices"]
    result = load(out, map_location="cpu")
    assert_statistics(result["model"], as_one_batch(model, X), 1e-4 if dtype == torch.float32 else 1e-2)
    original = load(path, map_location="cpu")
    restore_statistics(result["model"], original["model"])
    assert_same(original, result)


def test_a_whole_model_keeps_its_wrapper_modes_and_frozen_layer(tmp_path, data):
    model = nn.DataParallel(network())
    model.module[5].eval()
    path = save(model, tmp_path / "model.pt")
    text = cli("recalibrate", path, *data, "-o", tmp_path / "out.pt", "-v").stdout
    assert "Recalibrated 2 of 3 BatchNorm layers" in text
    assert "mean moved by" in text
    assert "--include does not name it" in text
    result = load(tmp_path / "out.pt")
    assert_statistics(result, as_one_batch(model, X, frozen=["module.5"]))
    restore_statistics(result.state_dict(), model)
    assert_same(load(path), result)


def test_safetensors_and_patterns_by_the_file_s_names(tmp_path, data):
    safetensors.torch.save_file(nn.DataParallel(network()).state_dict(), tmp_path / "m.safetensors")
    cli_json("recalibrate", tmp_path / "m.safetensors", *data, *BUILD, "--exclude", "module.1")
    result = safetensors.torch.load_file(tmp_path / "m.recalibrated.safetensors")
    assert_statistics(result, nn.DataParallel(as_one_batch(network(), X, frozen=["1"])))


class RenamesItsKeys(nn.Sequential):
    def __init__(self):
        super().__init__(*network())

    def load_state_dict(self, state, *args, **kwargs):
        return super().load_state_dict(
            {key.removeprefix("old"): value for key, value in state.items()}, *args, **kwargs
        )


def test_keys_that_the_model_renames_are_found_by_their_values(tmp_path, data):
    def old(model):
        return {f"old{key}": value for key, value in model.state_dict().items()}

    path = save(old(network()), tmp_path / "old.pt")
    cli_json("recalibrate", path, *data, "--model", f"{__file__}:RenamesItsKeys", "-o", tmp_path / "out.pt")
    assert_statistics(load(tmp_path / "out.pt"), old(as_one_batch(network(), X)))


def test_refusals_write_nothing(tmp_path, data):
    path = save(network(), tmp_path / "model.pt")
    torch.jit.script(network()).save(tmp_path / "script.pt")
    files = set(tmp_path.iterdir())
    assert "needs --data" in cli_error("recalibrate", path)
    assert "already exists" in cli_error("recalibrate", path, *data, "-o", path)
    assert "TorchScript" in cli_error("recalibrate", tmp_path / "script.pt", *data)
    assert "does not exist" in cli_error("recalibrate", path, "--data", tmp_path / "absent")
    assert set(tmp_path.iterdir()) == files


@pytest.mark.slow
def test_a_lightning_checkpoint_asks_for_its_model(tmp_path):
    model = pytest.importorskip("torchvision").models.resnet18(num_classes=3)
    state = {f"net.{key}": value for key, value in model.state_dict().items()}
    path = save({"state_dict": state, "epoch": 1}, tmp_path / "last.ckpt")
    images = torch.randn(40, 3, 32, 32)
    torch.save(images, tmp_path / "images.pt")
    question = cli_json("recalibrate", path, "--data", tmp_path / "images.pt", status=2)["question"]
    assert question["options"] == ["--model"]
    report = cli_json(*question["command"][1:])
    assert report["architecture"]["arguments"] == {"num_classes": 3}
    result = load(tmp_path / "last.recalibrated.ckpt")["state_dict"]
    assert_statistics(result, nn.ModuleDict({"net": as_one_batch(model, images)}), 1e-3)


@pytest.mark.parametrize("key", ["ema", "both.second"])
def test_statistics_that_another_set_shares_are_named(tmp_path, data, key):
    state = network().state_dict()
    both = nn.ModuleDict({"first": network(), "second": network()}).state_dict()
    path = save({"model": state, "ema": dict(state), "both": both}, tmp_path / "last.pt")
    report = cli_json("recalibrate", path, *data, *BUILD, "--key", key)
    notes = dict(zip(report["note_codes"], report["notes"], strict=True))
    assert ("model.1, model.5" in notes.get("shared-statistics", "")) == (key == "ema")


def test_the_size_and_scaling_of_images_are_asked_for(tmp_path):
    (folder := tmp_path / "images").mkdir()
    pixels = torch.randint(256, (12, 8, 8, 3), dtype=torch.uint8)
    for number, image in enumerate(pixels):
        Image.fromarray(image.numpy()).save(folder / f"{number}.png")
    call = "recalibrate", save(network(), tmp_path / "m.pt"), "--data", folder
    assert cli_json(*call, status=2)["question"]["options"] == ["--input", "--normalize"]
    cli_json(*call, "--input", "1x3x8x8", "--normalize", "0..1")
    expected = as_one_batch(network(), pixels.permute(0, 3, 1, 2) / 255)
    assert_statistics(load(tmp_path / "m.recalibrated.pt"), expected)


def steadiness(model):
    assert not model.training
    return -model[1].running_mean.abs().sum() - 1


def test_a_loss_by_the_metric_writes_nothing(tmp_path, data):
    path = save(network(), tmp_path / "m.pt")
    report = cli_json("recalibrate", path, *data, "--metric", f"{__file__}:steadiness", status=1)
    after = steadiness(as_one_batch(network(), X)).item()
    assert (report["effect"]["metric_before"], report["effect"]["metric_after"]) == (-1, pytest.approx(after))
    assert {layer["action"] for layer in report["layers"]} == {"kept"}
    assert not (tmp_path / "m.recalibrated.pt").exists()


def test_an_accelerator_that_fails_leaves_the_cpu(tmp_path, data, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("xpu"))
    assert "ran-on-cpu" in cli_json("recalibrate", save(network(), tmp_path / "m.pt"), *data)["note_codes"]
    assert_statistics(load(tmp_path / "m.recalibrated.pt"), as_one_batch(network(), X))
