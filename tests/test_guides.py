"""Every `sh` block of each guide runs as typed, and gives what the guide says."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch

from sample_models.shapes import accuracy
from sbnconv import nn as sync
from tests.equality import assert_same
from tests.helpers import ROOT, SAMPLES, load

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(shutil.which("sh") is None, reason="the guides are written for a POSIX shell"),
]


def run(script, folder):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    loopback = {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "PET_LOCAL_ADDR": "127.0.0.1",
    }
    environment = os.environ | loopback | {"PATH": path}
    result = subprocess.run(
        ["sh", "-ec", script],
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
        timeout=500,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def follow(guide, folder):
    shutil.copytree(SAMPLES, folder / SAMPLES.name)
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / "guides" / guide).read_text(), re.DOTALL)
    return run("".join(blocks), folder)


def assert_exported(path, model):
    assert "BatchNormalization" not in {node.op_type for node in onnx.load(path).graph.node}
    session, images = onnxruntime.InferenceSession(path), torch.randn(5, 3, 32, 32)
    [output] = session.run(None, {session.get_inputs()[0].name: images.numpy()})
    torch.testing.assert_close(torch.from_numpy(output), model(images), rtol=1e-4, atol=1e-4)


def test_train_and_deploy(tmp_path):
    follow("train-and-deploy.md", tmp_path)
    run("python sample_models/finetune.py sample_models/shapes.pt alone.pt", tmp_path)
    two_ranks, alone, before = (
        load(path) for path in (tmp_path / "tuned.plain.pt", tmp_path / "alone.pt", SAMPLES / "shapes.pt")
    )
    torch.testing.assert_close(two_ranks.state_dict(), alone.state_dict(), rtol=1e-5, atol=1e-6)
    assert (alone.stem.conv.weight - before.stem.conv.weight).abs().max() > 1e-4
    assert type(two_ranks.stem.bn) is torch.nn.BatchNorm2d
    assert_exported(tmp_path / "tuned.onnx", two_ranks)


def test_int8(tmp_path):
    assert float(re.search(r"int8 accuracy: ([\d.]+)%", follow("int8.md", tmp_path))[1]) > 98
    graph = str(torch.jit.load(tmp_path / "shapes.int8.pt").inlined_graph)
    assert "quantized::conv2d" in graph
    assert "batch_norm" not in graph


def test_rescue(tmp_path):
    with pytest.raises(ModuleNotFoundError):
        load(SAMPLES / "shapes_old.pth", map_location="cpu")
    assert "foreign-syncbn" in follow("rescue.md", tmp_path)
    original = load(SAMPLES / "shapes.pt")
    assert_same(original, load(tmp_path / "rescued.pt")["model"])
    assert_same(original.state_dict(), torch.load(tmp_path / "weights.pt", weights_only=True)["model"])
    resumable = load(tmp_path / "resumable.pt", map_location="cpu")["model"]
    assert (type(resumable), resumable.module.stem.bn.eps_mode) == (sync.DataParallel, "clamp")
    assert_exported(tmp_path / "rescued.onnx", original)


def test_gate_in_ci(tmp_path):
    output = follow("gate-in-ci.md", tmp_path)
    assert output.count("No errors or warnings") == 3
    assert "status 1" in output
    assert "negative-variance ['block2.bn.running_var']" in output
    assert "<html" in (tmp_path / "report.html").read_text()


def test_bad_in_eval(tmp_path):
    output = follow("bad-in-eval.md", tmp_path)
    guide = (ROOT / "docs" / "guides" / "bad-in-eval.md").read_text()
    for shown in re.findall(r"```text\n(.*?)```", guide, re.DOTALL):
        assert " ".join(shown.split()) in " ".join(output.split())
    assert accuracy(load(tmp_path / "repaired.pt")) == 1
