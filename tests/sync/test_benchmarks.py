"""The benchmarks still run. Their figures are not judged here."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import layer
from benchmarks.layer_common import SumOfSquaresBatchNorm2d, backend


def test_the_cuda_benchmark_has_a_dry_run():
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "benchmarks.cuda", "--dry-run"]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    assert output.count("| 4x2x4x4 |") == output.count("| Speed-up with add and ReLU | 1.30 |") == 2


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
