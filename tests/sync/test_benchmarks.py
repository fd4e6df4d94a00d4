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
from sbnconv.nn import SyncBatchNorm2d


def run(*arguments):
    return subprocess.check_output(
        [sys.executable, "-m", *arguments], cwd=Path(__file__).parents[2], text=True
    )


@pytest.mark.slow
def test_make_gpu_has_a_dry_run_that_resumes(tmp_path):
    pytest.importorskip("triton")
    command = ("benchmarks.gpu", "--dry-run", "--folder", str(tmp_path))
    run(*command)
    (journal,) = tmp_path.iterdir()
    steps = journal.read_text()
    assert {"audit", "recalibrate", "export_onnx"} <= {line.split("\t")[0] for line in steps.splitlines()}
    run(*command, "--minutes", "0", "--stages", "self-check")
    assert journal.read_text() == steps


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_host_cost_comes_as_json():
    pytest.importorskip("triton")
    result = json.loads(run("benchmarks.host_cost", "--json", "--rounds", "1", "--steps", "1"))
    assert result["cases"]["small"] == {"sbnconv": result["sbnconv"], "torch": result["torch"]}
    assert all(time > 0 for times in result["cases"].values() for time in times.values())


def test_the_layer_saves_no_more_than_its_input():
    x = torch.randn(8, 4, 32, 32, requires_grad=True)
    with backend("torch"):
        assert 1 <= layer.saved_activations(SyncBatchNorm2d(4), x) < 1.01


def test_the_peer_really_is_batch_norm():
    x = torch.randn(4, 3, 5, 5)
    torch.testing.assert_close(SumOfSquaresBatchNorm2d(3)(x), torch.nn.BatchNorm2d(3)(x))
