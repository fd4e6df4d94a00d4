"""The rules about a whole model's structure, and about synchronisation."""

import copy
import json
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import sbnconv
from sbnconv._audit.rules.structure import ACTIVATING_LAYERS
from tests.audit.support import absent, borrowed_class, faults, found, images, paste, trained
from tests.helpers import ROOT, cli, cli_error, cli_json, load, save

pytestmark = pytest.mark.slow


class OwnForward(nn.BatchNorm2d):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.act = nn.ReLU()

    def forward(self, x):
        return self.act(nn.functional.batch_norm(x, self.running_mean, self.running_var))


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

    def test_a_class_with_its_own_forward_is_not_called_unsynchronised(self, model, whole):
        sbnconv.convert(model).head.bn = OwnForward(32).eval()
        report = sbnconv.audit(whole(model), select="mixed-sync")
        assert report.findings == []
        assert "is not known" in report.notes[0]

    def test_a_layer_with_frozen_set_does_not_count(self, model, whole):
        sbnconv.convert(model, include=["stem"], freeze=["stem"])
        assert faults(whole(model)) == []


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

    def test_weights_outside_batchnorm_count_too(self, model, tmp_path):
        first = save(model.state_dict(), tmp_path / "0.pt")
        model.head.bn.running_var += 1
        model.stem.conv.weight.data *= 1.01
        (finding,) = self.compare(first, save(model.state_dict(), tmp_path / "1.pt"))[1]["findings"]
        assert "was off" not in finding["message"]
        assert "convert" not in finding["remedy"]

    @pytest.mark.parametrize("factor", [1.01, torch.nan, torch.inf])
    def test_weights_that_differ_beside_equal_statistics(self, model, tmp_path, factor):
        first = save(model.state_dict(), tmp_path / "0.pt")
        model.stem.conv.weight.data[0] *= factor
        (finding,) = self.compare(first, save(model.state_dict(), tmp_path / "1.pt"))[1]["findings"]
        assert finding["where"] == ["stem.conv.weight"]

    def test_comparing_nothing_is_refused(self, model, tmp_path):
        first = save(model, tmp_path / "0.pt")
        assert "at least two" in cli_error("audit", first, "--compare")
        assert "in common" in self.compare(first, save(nn.Linear(1, 1), tmp_path / "1.pt"))[1]["error"]


def test_a_parametrized_layer_is_still_a_layer(model):
    parametrizations.weight_norm(model.stem.bn)
    report = sbnconv.audit(model)
    assert (len(report.layers), report.findings) == (4, [])


class TestLostActivation:
    @pytest.fixture
    def timm(self):
        return pytest.importorskip("timm")

    def test_torchs_converter_leaves_it_idle(self, whole):
        model = nn.Sequential(nn.Conv2d(3, 4, 1), sbnconv.nn.SyncBatchNormAct2d(4)).eval()
        assert absent(whole(model), "lost-activation")
        assert model(images()).min() == 0
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
        assert model(images()).min() < 0
        finding = found(whole(model), "lost-activation")
        assert (finding.severity, finding.where) == ("error", ["1"])
        assert "ReLU" in finding.message
        assert found(whole(sbnconv.convert(model)), "lost-activation").where == ["1"]

    def test_there_was_none_to_lose(self, whole):
        layer = sbnconv.nn.SyncBatchNormAct2d(4, apply_act=False)
        assert absent(whole(nn.SyncBatchNorm.convert_sync_batchnorm(layer)), "lost-activation")

    def test_a_subclass_may_run_it(self, whole):
        assert absent(whole(OwnForward(4)), "lost-activation")

    def test_a_freezer_that_drops_it_from_timms_blocks(self, timm, whole):
        model = timm.create_model("test_efficientnet").eval()
        activating = [name for name, module in model.named_modules() if isinstance(module, nn.SiLU)]
        assert absent(whole(timm.layers.freeze_batch_norm_2d(copy.deepcopy(model))), "lost-activation")
        for name, module in list(model.named_modules()):
            if isinstance(module, nn.BatchNorm2d):
                model.set_submodule(name, timm.layers.norm_act.FrozenBatchNorm2d(module.num_features))
        finding = found(whole(model), "lost-activation")
        assert finding.severity == "error"
        assert finding.where == [name.removesuffix(".act") for name in activating if ".bn" in f".{name}"]

    @pytest.mark.slow
    def test_the_table_of_blocks_is_true_of_timm(self, timm):
        names = ("mobilenetv2_035", "efficientnet_es", "efficientnet_cc_b0_4e", "densenet121", "resnetv2_50")
        with torch.device("meta"):
            models = [timm.create_model(name) for name in names]
            models.append(timm.create_model(names[0], features_only=True))
        seen = set()
        for block in (module for model in models for module in model.modules()):
            path = f"{type(block).__module__}.{type(block).__name__}"
            for name in ACTIVATING_LAYERS.get(path, ()):
                seen.add(path)
                assert not isinstance(getattr(block, name).act, nn.Identity)
        assert seen == set(ACTIVATING_LAYERS)


class TestOddMomentum:
    @pytest.mark.parametrize(
        ("momentum", "said"), [(0.0, "never follow"), (0.99, "TensorFlow"), (1, "last batch")]
    )
    def test_hit(self, model, whole, momentum, said):
        model.block1.bn.momentum = momentum
        finding = found(whole(model), "odd-momentum")
        assert (finding.severity, finding.where) == ("warning", ["block1.bn"])
        assert said in finding.message

    @pytest.mark.parametrize(("momentum", "expected"), [(0.001, ["odd-momentum"]), (0.03, [])])
    def test_statistics_that_have_barely_moved(self, any_form, momentum, expected):
        model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8, momentum=momentum))
        for x in torch.rand(300, 16, 3):
            model(x)
        assert faults(any_form(model.eval())) == expected
        sbnconv.recalibrate(model, torch.rand(64, 3))
        assert faults(any_form(model)) == []

    def test_the_remedy_gives_torchs_value(self, model):
        model.block1.bn.momentum = 0.997
        assert "momentum=0.003" in found(model, "odd-momentum").remedy

    @pytest.mark.parametrize("momentum", [None, 0.0003, 0.03, 0.5])
    def test_usual_values(self, model, whole, momentum):
        model.block1.bn.momentum = momentum
        assert faults(whole(model)) == []

    def test_frozen_layers_and_unknown_classes(self, model, whole):
        sbnconv.convert(model, freeze=["stem"]).train().head.eval()
        model.stem.bn.momentum = model.head.bn.momentum = 0.0
        model.block1.bn = OwnForward(24, momentum=0.9)
        assert absent(whole(model), "odd-momentum")


def test_a_recognised_model_is_named(file):
    models = pytest.importorskip("torchvision.models")
    save(models.shufflenet_v2_x0_5(num_classes=4).state_dict(), file)
    architecture = cli_json("audit", file)["architecture"]
    assert (architecture["model"], architecture["arguments"]) == (
        "torchvision:shufflenet_v2_x0_5",
        {"num_classes": 4},
    )
    assert "Model    torchvision:shufflenet_v2_x0_5(num_classes=4)" in cli("audit", file).stdout
    assert "--model torchvision:shufflenet_v2_x0_5" in found(file, "default-statistics").remedy
    assert cli_json("audit", save(trained(), file))["architecture"] is None
