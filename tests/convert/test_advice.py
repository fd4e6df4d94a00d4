"""What `convert` says about a file of weights."""

import os
import shlex
import subprocess
import sys

import numpy as np
import pytest
import torch

from sbnconv import nn as sync
from tests.helpers import SAMPLES, cli, cli_json, load, save

models = pytest.importorskip("torchvision.models")


def commands(report):
    return [line for note in report["notes"] for line in note.splitlines()[1:]]


@pytest.mark.slow
def test_the_command_for_a_recognised_model_is_given_once_and_works_as_pasted(tmp_path):
    state = models.shufflenet_v2_x0_5(num_classes=7).state_dict()
    path = save({"model": state, "ema": dict(state)}, tmp_path / "my weights.pt")
    report = cli_json("convert", path, "--exclude", "stage[23]*", "--eps-mode", "clamp")
    assert report["architecture"]["model"] == "torchvision:shufflenet_v2_x0_5"
    assert any("""eps_mode='clamp', exclude=['stage[23]*'])""" in note for note in report["notes"])
    [command] = commands(report)
    built = cli_json(*shlex.split(command)[1:])
    assert built["architecture"]["arguments"] == {"num_classes": 7}
    model = load(built["output"]["path"])
    assert (type(model.conv1[1]), model.conv1[1].eps_mode) == (sync.SyncBatchNorm2d, "clamp")
    assert type(model.stage2[0].branch1[1]) is torch.nn.BatchNorm2d
    torch.testing.assert_close(model.state_dict(), state)
    [line] = [line for line in cli("convert", path).stdout.splitlines() if line.startswith("      sbnconv")]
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
    assert report["note_codes"] == ["foreign-weights"]
    assert "either kind" not in str(report)


def at_a_terminal(keys, *arguments):
    ours, theirs = pytest.importorskip("pty").openpty()
    try:
        os.write(ours, keys.encode())
        command = [sys.executable, "-m", "sbnconv", "convert", *arguments]
        # Nothing reads the terminal, so a dumb one keeps the progress display from filling it.
        environment = os.environ | {"TERM": "dumb"}
        return subprocess.call(command, stdin=theirs, stderr=theirs, env=environment, timeout=200)
    finally:
        os.close(ours)
        os.close(theirs)


@pytest.mark.slow
def test_at_a_terminal_enter_accepts_the_proposed_model(tmp_path):
    state = models.shufflenet_v2_x0_5(num_classes=7).state_dict()
    assert at_a_terminal("\n", save(state, tmp_path / "in.pt")) == 0
    model = load(tmp_path / "in.sync.pt")
    assert type(model.conv1[1]) is sync.SyncBatchNorm2d
    torch.testing.assert_close(model.state_dict(), state)


def test_at_a_terminal_an_edit_of_weights_needs_no_model(tmp_path):
    assert at_a_terminal("", SAMPLES / "shapes_ddp.pt", "--device", "cpu", "-o", tmp_path / "out.pt") == 0
    assert load(tmp_path / "out.pt").keys() == load(SAMPLES / "shapes_ddp.pt", map_location="cpu").keys()
