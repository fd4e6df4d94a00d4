import copy
import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import sbnconv
from sbnconv import nn as sync
from tests.convert import foreign
from tests.convert.test_live import Tweaked, classes
from tests.equality import assert_same
from tests.helpers import load

pytestmark = pytest.mark.slow


@pytest.fixture
def plugin():
    pytest.importorskip("lightning")
    return importlib.import_module("sbnconv.lightning").SyncBatchNormPlugin()


@pytest.mark.usefixtures("plugin")
def test_two_processes_reach_the_weights_of_one_and_get_their_classes_back(tmp_path):
    pytest.importorskip("timm")
    from tests.convert import lightning_fit

    loopback = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    # The pipes stay open until rank 1, which Lightning starts, has finished too.
    done = subprocess.run(
        [sys.executable, Path(lightning_fit.__file__), tmp_path],
        env=os.environ | loopback,
        capture_output=True,
        text=True,
        timeout=500,
        check=False,
    )
    assert done.returncode == 0, done.stderr

    model = lightning_fit.Model()
    model.setup("reference")
    lightning_fit.FreezeBackbone().freeze_before_training(model)
    optimizer = model.configure_optimizers()
    for batch in lightning_fit.batches().flatten(1, 2):
        optimizer.zero_grad()
        model.training_step(batch).backward()
        optimizer.step()
    expected = nn.Sequential(model.backbone, model.head)
    for rank in range(2):
        result = load(tmp_path / f"rank{rank}.pt")
        torch.testing.assert_close(result.state_dict(), expected.state_dict())
        assert classes(result) == classes(expected)


def test_revert_gives_each_layer_exactly_what_it_had(plugin):
    with foreign.installed() as define:
        layers = [foreign.apex(define, 2, fuse_relu=True), foreign.LAYERS["fairscale"](define, 2)]
    own = sync.SyncBatchNorm1d(2, eps_mode="clamp", frozen=True)
    model = nn.Sequential(nn.BatchNorm3d(2), nn.SyncBatchNorm(2), Tweaked(2), own, *layers)
    original = copy.deepcopy(model)
    assert plugin.revert(model) is model
    assert plugin.apply(model) is model
    assert_same(sbnconv.convert(copy.deepcopy(original)), model)
    model[0].frozen = True
    assert_same(original, plugin.revert(model))


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_the_trainer_of_either_package_takes_it(plugin, package):
    trainer = pytest.importorskip(package).Trainer(
        accelerator="cpu", devices=2, strategy="ddp", plugins=[plugin], barebones=True
    )
    assert trainer.strategy._layer_sync is plugin


def test_without_lightning_the_import_says_what_to_install(monkeypatch):
    monkeypatch.delitem(sys.modules, "sbnconv.lightning", raising=False)
    for package in ("lightning", "pytorch_lightning"):
        monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ModuleNotFoundError, match="pip install lightning"):
        importlib.import_module("sbnconv.lightning")
