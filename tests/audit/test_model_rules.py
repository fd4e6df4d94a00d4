"""The rules about a whole model's structure, and about synchronisation."""

import json
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import sbnconv
from tests.audit.support import absent, borrowed_class, faults, found, images, paste, trained
from tests.helpers import ROOT, cli, cli_error, load, save


class TestUnregisteredTensor:
    def test_hit(self, model, whole):
        model.stem.anchors = torch.ones(2)
        model.tables = {"small": [torch.ones(1), nn.Parameter(torch.ones(1))]}
        source = whole(model)
        assert faults(source) == ["unregistered-tensor"]
        where = found(source, "unregistered-tensor").where
        assert where == ["tables.small.0", "tables.small.1", "stem.anchors"]
        assert model.state_dict().keys() == trained().state_dict().keys()
        assert model.to("meta").stem.anchors.device.type == "cpu"

    def test_the_remedy(self, model):
        model.anchors = tensor = torch.ones(2)
        fixed = paste(found(model, "unregistered-tensor"), self=trained(), tensor=tensor)["self"]
        assert faults(fixed) == []
        assert fixed.to("meta").anchors.is_meta

    @pytest.mark.filterwarnings("ignore::FutureWarning")
    def test_torchs_own_plain_attributes(self, whole):
        layers = [
            nn.LSTM(2, 2),
            prune.l1_unstructured(nn.Linear(2, 2), "weight", 0.5),
            nn.utils.weight_norm(nn.Linear(2, 2)),
            nn.utils.spectral_norm(nn.Linear(2, 2)),
        ]
        assert faults(whole(nn.ModuleList(layers))) == []

    @pytest.mark.parametrize("path", ["ultralytics.nn.modules.head.Detect", "models.yolo.Detect"])
    def test_what_yolo_moves_itself(self, whole, monkeypatch, path):
        head = borrowed_class(monkeypatch, path, nn.Module)()
        head.stride, head.grid, head.table = torch.ones(3), [torch.ones(1)], torch.ones(2)
        assert found(whole(head), "unregistered-tensor").where == ["table"]


class TestUnregisteredModule:
    def test_hit(self, model, whole):
        model.blocks = blocks = [nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), nn.ReLU()]
        model.head.by_name = {"extra": nn.Linear(2, 2)}
        source = whole(model)
        assert faults(source) == ["unregistered-module"]
        finding = found(source, "unregistered-module")
        assert finding.where == ["blocks.0", "head.by_name.extra"]
        assert model.state_dict().keys() == trained().state_dict().keys()
        fixed = paste(finding, self=trained(), blocks=blocks)["self"]
        assert "blocks.0.1.weight" in fixed.state_dict()
        assert faults(fixed) == []

    def test_lists_that_lose_nothing(self, model, whole):
        model.stages = [model.stem, nn.Sequential(model.block1), nn.ReLU()]
        model.head.parent = [model]
        assert faults(whole(model)) == []


class TestTrainMode:
    def test_hit(self, model, whole):
        model.block1.train()
        finding = found(whole(model), "train-mode")
        assert (finding.severity, finding.where) == ("info", ["block1.bn"])
        with torch.no_grad():
            model(images())
        assert not torch.equal(model.block1.bn.running_mean, trained().block1.bn.running_mean)
        assert absent(whole(paste(finding, model=model)["model"]), "train-mode")

    def test_only_batchnorm_counts(self, model, whole):
        model.block1.conv.train()
        assert absent(whole(model), "train-mode")


class TestMixedSync:
    def test_hit(self, model, whole):
        sbnconv.convert(model, exclude=["head"])
        finding = found(whole(model), "mixed-sync")
        assert (finding.severity, finding.where) == ("warning", ["head.bn"])
        result = paste(finding, model=model)
        assert faults(result["model"] if isinstance(result, dict) else result) == []

    def test_frozen_layers_and_other_models_do_not_count(self, model, file):
        ops = pytest.importorskip("torchvision.ops")
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
        model.stem.bn = ops.FrozenBatchNorm2d(12)
        assert faults(save({"model": model, "ema": trained()}, file)) == []


class TestForeignSyncbn:
    @pytest.mark.parametrize(
        "path", ["apex.parallel.optimized_sync_batchnorm.SyncBatchNorm", "lib.sync.SynchronizedBatchNorm2d"]
    )
    def test_the_file_needs_the_package_until_it_is_converted(self, model, file, monkeypatch, path):
        stem = model.stem
        expected = stem(images())
        with monkeypatch.context() as patch:
            stem.bn.__class__ = borrowed_class(patch, path, nn.BatchNorm2d)
            save(stem, file)
        with pytest.raises(ModuleNotFoundError):
            load(file)
        finding = found(file, "foreign-syncbn")
        assert (finding.severity, finding.where) == ("warning", ["bn"])
        assert torch.equal(load(paste(finding))(images()), expected)

    def test_a_class_that_convert_cannot_replace(self, model, whole, monkeypatch):
        model.stem.bn.__class__ = borrowed_class(monkeypatch, "inplace_abn.abn.InPlaceABNSync", nn.Module)
        finding = found(whole(model), "foreign-syncbn")
        assert finding.where == ["stem.bn"]
        assert "sbnconv convert" not in finding.remedy

    @pytest.mark.parametrize("to", ["sync", "torch-sync"])
    def test_our_layers_and_torchs_are_not_foreign(self, model, whole, to):
        assert faults(whole(sbnconv.convert(model, to=to))) == []


RANK = """
import sys, torch, sbnconv
from sample_models.shapes import build, make_batch

rank, folder = int(sys.argv[1]), sys.argv[2]
store = torch.distributed.FileStore(f"{folder}/store", 2)
torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
for name, convert in (("plain", lambda model: model), ("sync", sbnconv.convert)):
    torch.manual_seed(0)
    model = convert(build())
    model(make_batch(8, torch.Generator().manual_seed(rank))[0])
    torch.save(model.state_dict(), f"{folder}/{name}{rank}.pt")
torch.distributed.destroy_process_group()
"""


class TestRankDrift:
    @staticmethod
    def compare(*files):
        result = cli("audit", *files, "--compare", "--select", "rank-drift", "--json")
        return [json.loads(line) for line in result.stdout.splitlines()]

    def test_two_real_ranks(self, tmp_path):
        ranks = [subprocess.Popen([sys.executable, "-c", RANK, str(n), tmp_path], cwd=ROOT) for n in (0, 1)]
        try:
            assert [rank.wait(timeout=240) for rank in ranks] == [0, 0]
        finally:
            for rank in ranks:
                rank.kill()
        first, second = self.compare(tmp_path / "plain0.pt", tmp_path / "plain1.pt")
        (finding,) = second["findings"]
        assert (first["findings"], finding["severity"]) == ([], "warning")
        assert finding["where"] == [key for key in trained().state_dict() if "running" in key]
        assert "Synchronisation was off" in finding["message"]
        assert [r["findings"] for r in self.compare(tmp_path / "sync0.pt", tmp_path / "sync1.pt")] == [[], []]

    def test_prefixes_aside_only_the_layer_that_differs_is_named(self, model, tmp_path):
        first = save(model.state_dict(), tmp_path / "0.pt")
        model.head.bn.running_var[3] *= 1.01
        second = save(nn.DataParallel(model).state_dict(), tmp_path / "1.pt")
        assert self.compare(first, second)[1]["findings"][0]["where"] == ["module.head.bn.running_var"]

    def test_files_from_different_steps_are_called_that(self, model, tmp_path):
        first = save(model, tmp_path / "0.pt")
        model.head.bn.running_var += 1
        model.head.bn.bias.data += 1
        assert (
            "different steps"
            in self.compare(first, save(model, tmp_path / "1.pt"))[1]["findings"][0]["message"]
        )

    def test_comparing_nothing_is_refused(self, model, tmp_path):
        first = save(model, tmp_path / "0.pt")
        assert "at least two" in cli_error("audit", first, "--compare")
        assert "in common" in self.compare(first, save(nn.Linear(1, 1), tmp_path / "1.pt"))[1]["error"]


def test_a_parametrized_layer_is_still_a_layer(model):
    parametrizations.weight_norm(model.stem.bn)
    report = sbnconv.audit(model)
    assert (len(report.layers), report.findings) == (4, [])
