"""What `convert` says about a file of weights."""

import shlex

import numpy as np
import pytest
import torch

from sbnconv import nn as sync
from tests.helpers import cli, cli_json, load, save

models = pytest.importorskip("torchvision.models")


def commands(report):
    return [note for note in report["notes"] if note.startswith("sbnconv convert ")]


@pytest.mark.slow
def test_the_command_for_a_recognised_model_is_given_once_and_works_as_pasted(tmp_path):
    state = models.shufflenet_v2_x0_5(num_classes=7).state_dict()
    path = save({"model": state, "ema": dict(state)}, tmp_path / "my weights.pt")
    report = cli_json("convert", path, "--exclude", "stage[23]*", "--eps-mode", "clamp")
    assert report["architecture"]["model"] == "torchvision:shufflenet_v2_x0_5"
    assert any("""eps_mode="clamp", exclude=['stage[23]*'])""" in note for note in report["notes"])
    [command] = commands(report)
    built = cli_json(*shlex.split(command)[1:])
    assert built["architecture"]["arguments"] == {"num_classes": 7}
    model = load(built["output"]["path"])
    assert (type(model.conv1[1]), model.conv1[1].eps_mode) == (sync.SyncBatchNorm2d, "clamp")
    assert type(model.stage2[0].branch1[1]) is torch.nn.BatchNorm2d
    torch.testing.assert_close(model.state_dict(), state)
    [line] = [line for line in cli("convert", path).stdout.splitlines() if "--model" in line]
    assert shlex.split(line)[:3] == ["sbnconv", "convert", str(path)]


def test_a_known_backbone_under_an_unknown_head_gets_no_command(tmp_path):
    model = torch.nn.ModuleDict({"backbone": models.shufflenet_v2_x0_5(), "head": torch.nn.Linear(3, 2)})
    report = cli_json("convert", save(model.state_dict(), tmp_path / "in.pt"))
    assert (commands(report), report["architecture"]) == ([], None)
    assert "shufflenet_v2_x0_5" in report["notes"][-1]


def test_another_frameworks_arrays_are_not_said_to_load_into_torch(tmp_path):
    names = ("weight", "bias", "_mean", "_variance")
    np.savez(tmp_path / "in.npz", **{f"bn.{name}": np.ones(4, "f4") for name in names})
    report = cli_json("convert", tmp_path / "in.npz")
    assert [(layer["name"], layer["channels"]) for layer in report["layers"]] == [("bn", 4)]
    assert "numpy arrays" in report["notes"][0]
    assert "either kind" not in str(report)
