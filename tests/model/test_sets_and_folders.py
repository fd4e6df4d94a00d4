"""Which of a file's sets, and which of a folder's files, are the model's weights."""

import json

import pytest
import safetensors.torch
import torch
from torch import nn

from sbnconv import SbnconvError
from sbnconv._layers import Contents
from tests.helpers import save


def block():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))


@pytest.mark.parametrize(
    "beside",
    [
        {"loss_func": nn.MSELoss()},
        {"objective": nn.CrossEntropyLoss(torch.ones(4))},
        {"criterion_state_dict": nn.CrossEntropyLoss(torch.ones(4)).state_dict()},
        {"arcface_loss": nn.Linear(4, 9)},
        {"transform": nn.Sequential(nn.Upsample(8))},
    ],
    ids=lambda beside: next(iter(beside)),
)
def test_a_loss_is_no_second_set_of_weights(tmp_path, beside):
    path = save({**beside, "model": block()}, tmp_path / "in.pt")
    assert Contents(path).weights.name == "model"
    assert Contents(path, next(iter(beside))).weights.name == next(iter(beside))


@pytest.mark.parametrize(("name", "other"), [("val_loss", block()), ("best_loss", nn.Linear(2, 2))])
def test_a_model_that_is_named_after_a_loss_still_counts(tmp_path, name, other):
    contents = Contents(save({"model": block().state_dict(), name: other.state_dict()}, tmp_path / "in.pt"))
    with pytest.raises(SbnconvError, match=f"several sets.*model, {name}"):
        _ = contents.weights


def folder_with(folder, names):
    """Each file holds one tensor, which is called like the file."""
    (folder / "config.json").write_text(json.dumps({"architecture": "resnet18"}))
    for name in names:
        write = safetensors.torch.save_file if name.endswith(".safetensors") else torch.save
        write({f"{name}.weight": torch.ones(1)}, folder / name)
    return folder


@pytest.mark.parametrize(
    "names",
    [
        ["model.pth", "optimizer.pt", "last.pth"],
        ["best.pth.tar", "optimizer.pt", "scheduler.pt", "rng_state.pth", "training_args.bin"],
        ["model.fp16.safetensors", "pytorch_model.fp16.bin"],
        ["model.safetensors", "model.fp16.safetensors"],
    ],
    ids=lambda names: names[0],
)
def test_a_folder_s_weights_are_found_among_its_other_files(tmp_path, names):
    assert list(Contents(folder_with(tmp_path, names)).weights.tensors) == [f"{names[0]}.weight"]


def test_a_folder_with_two_variants_asks_which(tmp_path):
    folder_with(tmp_path, ["model.fp16.safetensors", "model.ema.safetensors"])
    with pytest.raises(SbnconvError, match=r"several files.*model\.ema\.safetensors, model\.fp16"):
        Contents(tmp_path)
