"""A file that a released sbnconv wrote opens, whole, in every later one."""

import contextlib
import json
from pathlib import Path

import pytest
import torch
from torch import nn

import sbnconv
from tests.compatibility.models import OwnBatchNorm, outputs
from tests.helpers import SAMPLES, cli, cli_json, load

pytestmark = pytest.mark.filterwarnings("ignore:.*process group")

HERE = Path(__file__).parent
MODELS = sorted(HERE.glob("*/*.pt"))
PROSE = {"message", "remedy", "reason", "notes"}


def label(path):
    return f"{path.parent.name}/{path.name}"


def test_every_layer_class_is_pinned():
    pytest.importorskip("timm")
    pinned = {type(module) for path in MODELS for module in load(path).modules()}
    assert {
        cls for name in sbnconv.nn.__all__ if isinstance(cls := getattr(sbnconv.nn, name), type)
    } <= pinned


@pytest.mark.parametrize("path", MODELS, ids=label)
def test_models_give_the_same_outputs(path):
    if path.name == "torch_sync.pt":
        pytest.importorskip("timm")
    expected = load(path.with_name("expected.pth"))
    torch.testing.assert_close(outputs(load(path), expected["inputs"]), expected["outputs"][path.name])
    assert sbnconv.audit(path).ok


@pytest.mark.parametrize("path", MODELS, ids=label)
def test_models_still_convert_back(path, tmp_path):
    pytest.importorskip("timm")
    rankless = "fused*" if path.name == "special.pt" else "any"
    cli_json("convert", path, "--to", "plain", "--exclude", rankless, "-o", tmp_path / "plain.pt")
    model = load(tmp_path / "plain.pt")
    classes = {name: type(layer) for name, layer in getattr(model, "module", model).items()}
    plain = {"one": nn.BatchNorm1d, "three": nn.BatchNorm3d, "own": OwnBatchNorm, "grouped": nn.BatchNorm2d}
    assert len(classes.items() & plain.items()) == 2


def assert_extends(old, new):
    """Keys may be added, and prose reworded."""
    assert type(new) is type(old)
    if isinstance(old, dict):
        assert old.keys() <= new.keys()
        for key in old.keys() - PROSE:
            assert_extends(old[key], new[key])
    elif isinstance(old, list):
        for before, after in zip(old, new, strict=True):
            assert_extends(before, after)
    else:
        assert new == old


@pytest.mark.parametrize("path", sorted(HERE.glob("*/reports.json")), ids=label)
def test_json_reports_keep_their_keys_and_values(path):
    for call, old in json.loads(path.read_text()).items():
        rules = [f"--select={finding['rule']}" for finding in old["findings"]]
        with contextlib.chdir(SAMPLES):
            assert_extends(old, json.loads(cli(*call.split(), *rules, "--json").stdout))
