"""The benchmarks still run. Their figures are not judged here."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import layer
from benchmarks.layer_common import SumOfSquaresBatchNorm2d, backend


def run(*arguments):
    return subprocess.check_output(
        [sys.executable, "-m", *arguments], cwd=Path(__file__).parents[2], text=True
    )


@pytest.mark.slow
def test_the_cuda_benchmark_has_a_dry_run():
    output = run("benchmarks.cuda", "--dry-run")
    assert output.count("| 2x4x4x4 |") == output.count("| 2x4x4x4, add and ReLU |") == 2
    assert output.count("| Batch of 2 |") == 2
    assert "| The layer with add and ReLU | 1.30 |" in output


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_host_cost_comes_as_json():
    pytest.importorskip("triton")
    result = json.loads(run("benchmarks.host_cost", "--json", "--rounds", "1", "--steps", "1"))
    assert result["cases"]["small"] == {"sbnconv": result["sbnconv"], "torch": result["torch"]}
    assert all(time > 0 for times in result["cases"].values() for time in times.values())


def test_the_cpu_benchmark_prints_a_row_for_each_shape(monkeypatch, capsys):
    monkeypatch.setattr(layer, "RESNET50_LAYERS", {(4, 32): 2, (8, 16): 1})
    with backend("torch"):
        layer.measure("channels-last", batch=2, rounds=1)
    output = capsys.readouterr().out
    assert "| 2x4x32x32 |" in output
    assert "| 2x8x16x16 |" in output


def test_the_peer_really_is_batch_norm():
    x = torch.randn(4, 3, 5, 5)
    torch.testing.assert_close(SumOfSquaresBatchNorm2d(3)(x), torch.nn.BatchNorm2d(3)(x))
