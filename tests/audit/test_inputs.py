"""Every kind of input reaches the same rules."""

import gzip
import json
import math
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn

import sbnconv
from tests.audit.support import faults, found, images, rules, trained
from tests.helpers import SAMPLES, cli, cli_error, cli_json, save

pytestmark = pytest.mark.filterwarnings("ignore")


def sharded(model, path):
    path.mkdir()
    state = model.state_dict()
    # Every layer spans both shards.
    shards = {key: f"{number % 2}.safetensors" for number, key in enumerate(state)}
    for name in set(shards.values()):
        save_file({key: state[key] for key in state if shards[key] == name}, path / name)
    (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))


WRITERS = {
    "torch-zip": save,
    "torch-legacy": lambda model, path: save(model, path, _use_new_zipfile_serialization=False),
    "gzip+torch-zip": lambda model, path: path.write_bytes(gzip.compress(save(model, path).read_bytes())),
    "pickle": lambda model, path: path.write_bytes(pickle.dumps(model)),
    "safetensors": lambda model, path: save_file(model.state_dict(), path),
    "sharded": sharded,
    "torch-distributed": lambda model, path: dcp.save(model.state_dict(), checkpoint_id=path),
    "torchscript": lambda model, path: torch.jit.script(model).save(path),
    "pt2": lambda model, path: torch.export.save(torch.export.export(model, (images(),)), path),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WRITERS)
def test_every_format(model, tmp_path, name):
    model.block1.bn.running_var[2] = -1
    model.head.out.weight.data[1, 1] = math.nan
    WRITERS[name](model, path := tmp_path / "model.pt2")
    report = sbnconv.audit(path)
    assert (report.input.format, report.ok, report.devices) == (name, False, {"cpu": 26})
    channels = {layer.name: layer.channels for layer in report.layers}
    assert channels == {"stem.bn": 12, "block1.bn": 24, "block2.bn": 48, "head.bn": 32}
    assert {f.rule: f.where for f in report.findings if f.severity != "info"} == {
        "negative-variance": ["block1.bn.running_var"],
        "nonfinite-values": ["head.out.weight"],
    }
    assert ("needs-trust" in rules(report)) == (name not in ("safetensors", "sharded", "torch-distributed"))
    inferred = any("inferred from keys" in note for note in report.notes)
    assert inferred == (report.layers[0].class_name is None)


def test_a_frozen_script_has_only_constants(model, file):
    model.head.out.weight.data[0, 0] = math.nan
    torch.jit.freeze(torch.jit.script(model)).save(file)
    assert faults(file) == ["nonfinite-values"]


def test_the_samples():
    assert faults(SAMPLES / "shapes.pt") == faults(str(SAMPLES / "shapes_ddp.pt")) == []
    assert set(faults(SAMPLES / "shapes_faulty.pt")) == {
        "mixed-devices",
        "negative-variance",
        "nonfinite-values",
    }


def test_key_narrows_the_audit(model, file):
    model.stem.bn.running_var[0] = -1
    save({"model": trained().state_dict(), "ema": model.state_dict()}, file)
    assert len(cli_json("audit", file, status=1)["layers"]) == 8
    assert len(cli_json("audit", file, "--key", "model")["layers"]) == 4
    assert "model, ema" in cli_error("audit", file, "--key", "nothing")


def test_a_file_without_tensors_says_so(file):
    report = sbnconv.audit(save({"epoch": 3}, file))
    assert report.ok
    assert "no tensors" in report.notes[0]
    assert cli("audit", file).stdout.endswith("No weights were checked\n")


@pytest.mark.slow
class TestNumpyArrays:
    @pytest.fixture
    def arrays(self, model):
        return {key: value.numpy() for key, value in model.state_dict().items()}

    @pytest.mark.parametrize("protocol", [2, 5])
    def test_a_pickle_of_arrays_is_not_called_healthy(self, arrays, file, protocol):
        file.write_bytes(pickle.dumps({"blobs": {"anchors": arrays["stem.conv.weight"]}}, protocol))
        (note,) = sbnconv.audit(file).notes
        assert note.startswith("Nothing in 1 numpy array was checked")
        assert note.endswith(": blobs.anchors")
        page = file.with_suffix(".html")
        for text in (cli("audit", file, "--html", page).stdout, page.read_text(encoding="utf-8")):
            assert "No weights were checked" in text
            assert "No errors" not in text

    def test_tensors_beside_them_do_not_hide_that(self, model, arrays, file):
        save({"model": model.state_dict(), "ema": arrays}, file)
        assert sbnconv.audit(file).notes[0].endswith(", ".join(f"ema.{key}" for key in arrays))
        assert cli("audit", file).stdout.endswith("its numpy arrays were not checked\n")
        assert "numpy" not in " ".join(cli_json("audit", file, "--key", "model")["notes"])

    def test_weights_of_another_framework_are_audited_under_their_own_keys(self, arrays, file):
        roles = {"weight": "weight", "bias": "bias", "_mean": "running_mean", "_variance": "running_var"}
        paddle = {f"bn.{theirs}": arrays[f"stem.bn.{ours}"].copy() for theirs, ours in roles.items()}
        paddle["bn._variance"][2] = -1
        file.write_bytes(pickle.dumps(paddle))
        report = sbnconv.audit(file, ignore="needs-trust")
        assert [(each.rule, each.where) for each in report.findings] == [
            ("negative-variance", ["bn._variance"])
        ]
        assert "recalibrate" not in report.findings[0].remedy

    def test_weights_under_unknown_names_are_not_said_to_lack_batchnorm(self, arrays, file):
        file.write_bytes(pickle.dumps({"conv1_w": arrays["stem.conv.weight"]}))
        text = cli("audit", file).stdout
        assert "Layers   not known" in text
        assert "there may be some" in text

    def test_metrics_beside_weights_need_no_note(self, model, file):
        assert sbnconv.audit(save({"model": model, "losses": torch.rand(3).numpy()}, file)).notes == []


class Opaque(torch.Tensor):
    @staticmethod
    def __new__(cls):
        return torch.Tensor._make_wrapper_subclass(cls, (2,))

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return cls()


def test_tensors_that_cannot_be_read_are_named(any_form):
    holder = nn.Module()
    holder.register_buffer("packed", torch.zeros(2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2))
    holder.register_buffer("quantized", torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8))
    holder.register_buffer("wrapped", Opaque())
    holder.register_buffer("plain", torch.ones(2))
    notes = [note for note in sbnconv.audit(any_form(holder)).notes if "not checked" in note]
    assert [note.rpartition(": ")[2] for note in notes] == ["packed", "quantized", "wrapped"]


@pytest.mark.slow
class TestLiveModels:
    def test_the_report(self, model):
        report = sbnconv.audit(model)
        assert type(report) is sbnconv.Report
        assert (report.ok, report.findings, report.devices) == (True, [], {"cpu": 26})
        assert report.to_dict()["input"] == {"path": None, "format": None}
        assert report.to_dict()["layers"][-1]["class"] == "torch.nn.modules.batchnorm.BatchNorm1d"

    def test_nothing_is_changed(self, model):
        sbnconv.audit(model.train())
        assert all(module.training for module in model.modules())
        torch.testing.assert_close(model.state_dict(), trained().state_dict(), rtol=0, atol=0)

    @pytest.mark.parametrize(
        "wrap", [torch.jit.script, nn.DataParallel, lambda m: m.to(memory_format=torch.channels_last)]
    )
    def test_wrapped_and_rearranged(self, model, wrap):
        model.stem.bn.running_var[0] = -1
        model.block1.conv.weight.data[5, 1, 2, 0] = math.nan
        assert faults(wrap(model)) == ["negative-variance", "nonfinite-values"]
        assert "channel 5" in found(wrap(model), "nonfinite-values").message

    def test_a_traced_model_has_each_layer_once(self, model):
        assert len(sbnconv.audit(torch.jit.trace(model, images())).layers) == 4

    def test_packed_weights_are_named(self, model):
        quantized = torch.ao.quantization.quantize_dynamic(model, {"head.out"})
        assert "not checked: head.out" in sbnconv.audit(quantized).notes[0]

    def test_storages_stay_resizable(self):
        layer = nn.BatchNorm1d(3)
        sbnconv.audit(layer)
        assert layer.running_mean.resize_(100).numel() == 100

    def test_a_freed_storage_is_named_and_not_read(self, model):
        model.stem.conv.weight.data = weight = torch.ones(12, 3, 3, 3)
        weight.untyped_storage().resize_(0)
        assert sbnconv.audit(model).notes[0].endswith(": stem.conv.weight")
        assert weight.untyped_storage().size() == 0

    @pytest.mark.cuda
    def test_on_a_real_gpu(self, model):
        model.cuda().head.bn.cpu()
        model.stem.bn.running_mean[0] = math.nan
        assert faults(model) == ["mixed-devices", "nonfinite-values"]

    def test_anything_else_is_refused(self, model):
        with pytest.raises(sbnconv.SbnconvError, match="OrderedDict"):
            sbnconv.audit(model.state_dict())
        with pytest.raises(sbnconv.SbnconvError, match=r"^nowhere\.pt: there is no such file"):
            sbnconv.audit("nowhere.pt")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layers", "channels", "devices", "warnings"),
    [
        ("retinaface_mnet025.pth", 47, 3344, {"cuda:0": 300}, ["half-overflow"]),
        ("minifasnet_v2.pth", 50, 5184, {"cuda:0": 334}, []),
        ("resnet20.th", 19, 688, {"cuda:0": 97}, []),
        ("affnet_py2.pth", 6, 224, {"cuda:0": 20}, []),
        ("fastestdet.pth", 70, 4189, {"cuda:0": 420}, []),
        ("ultraface_rfb320.onnx", 35, 2404, {}, []),
    ],
)
def test_public_checkpoints(public_checkpoints, name, layers, channels, devices, warnings):
    report = sbnconv.audit(public_checkpoints / name)
    assert (len(report.layers), sum(layer.channels for layer in report.layers)) == (layers, channels)
    assert (report.devices, rules(report, "error", "warning")) == (devices, warnings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("timm/resnet18.a1_in1k", 20),
        ("timm/resnet50.a1_in1k", 53),
        ("microsoft/resnet-50", 53),
        ("facebook/detr-resnet-50", 53),
    ],
)
def test_pretrained_models_are_healthy(hub_folder, name, layers):
    report = sbnconv.audit(hub_folder(name))
    assert (len(report.layers), rules(report, "error", "warning")) == (layers, [])


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_frozen_program_needs_no_counter(file):
    model = nn.Sequential(nn.ReLU(), nn.BatchNorm1d(4))
    model(torch.randn(8, 4))
    torch.jit.freeze(torch.jit.script(model.eval())).save(file)
    report = sbnconv.audit(file)
    assert (len(report.layers), [each.rule for each in report.findings]) == (1, ["needs-trust"])
