"""TorchScript and exported programs: frozen, for mobile, from older releases, or without weights."""

import zipfile

import numpy as np
import pytest
import torch
from torch import nn
from torch._export.serde import schema, serialize
from torch._subclasses import FakeTensorMode

from sbnconv._checkpoint import read_array, read_checkpoint, tensors_in
from sbnconv._checkpoint.formats.programs import batch_norm_calls
from sbnconv._layers import Contents
from tests.checkpoint.files import saved_as, small_model, with_record
from tests.helpers import cli_json

pytestmark = pytest.mark.filterwarnings("ignore")

IMAGES = torch.ones(2, 3, 8, 8)


def unfoldable():
    model = nn.Sequential(
        *(nn.ReLU(), nn.BatchNorm2d(3), nn.InstanceNorm2d(3, affine=True, track_running_stats=True)),
        *(nn.Conv2d(3, 5, 1), nn.ReLU(), nn.BatchNorm2d(5, affine=False)),
    )
    model(torch.randn(4, 3, 8, 8))
    return model.eval()


def rules(path):
    return {finding["rule"] for finding in cli_json("audit", path, status=1)["findings"]}


@pytest.mark.parametrize("for_mobile", [False, True])
@pytest.mark.parametrize("compile_", [torch.jit.script, lambda model: torch.jit.trace(model, IMAGES)])
def test_frozen_layers_are_found_in_the_code(tmp_path, compile_, for_mobile):
    model, path = unfoldable(), tmp_path / "frozen.pt"
    model[5].running_var[2] = -1
    frozen = torch.jit.freeze(compile_(model))
    (frozen._save_for_lite_interpreter if for_mobile else frozen.save)(str(path))
    layers = Contents(path).layers
    assert [layer.name for layer in layers] == ["batch_norm_0", "batch_norm_1"]
    for layer, original in zip(layers, (model[1], model[5]), strict=True):
        expected = {role: value for role, value in original.state_dict().items() if value.ndim}
        assert layer.tensors.keys() == expected.keys()
        assert all(np.array_equal(read_array(layer.tensors[role]), expected[role]) for role in expected)
    assert "negative-variance" in rules(path)


def test_a_layer_that_freezing_folded_is_known_to_be_gone(tmp_path):
    torch.jit.freeze(torch.jit.script(small_model())).save(tmp_path / "in.pt")
    contents = Contents(tmp_path / "in.pt")
    assert (contents.layers, contents.checkpoint.hidden_layers) == ([], None)


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.centre, self.spread = nn.Buffer(torch.zeros(3)), nn.Buffer(torch.ones(3))

    def forward(self, x):
        return nn.functional.batch_norm(x, self.centre, self.spread)


@pytest.mark.slow
def test_a_call_that_is_no_layer_is_not_denied(tmp_path):
    torch.jit.script(Functional()).save(tmp_path / "in.pt")
    torch.export.save(torch.export.export(Functional(), (IMAGES,)), tmp_path / "in.pt2")
    for name in ("in.pt", "in.pt2"):
        assert "calls batch_norm" in read_checkpoint(tmp_path / name).hidden_layers


def test_calls_are_found_among_brackets_and_strings():
    code = r"""
    _0 = "torch.batch_norm(x, a, b) \" ("
    y = torch.batch_norm(torch.batch_norm(f(x, [1, 2]), a, None), b, c)
    z = torch.instance_norm(y, d, e)
    return ops.quantized.batch_norm2d(z, g)"""
    assert [call[1:] for call in batch_norm_calls(code)] == [["a", "None"], ["b", "c"], ["g"]]


def test_torchscript_with_the_sixth_field_of_torch_1_4(tmp_path):
    path = with_record(
        saved_as("torchscript", tmp_path), "/data.pkl", lambda data: data.replace(b"tQ", b"NtQ")
    )
    [layer] = Contents(path).layers
    assert np.array_equal(
        read_array(layer.tensors["running_var"]), getattr(torch.jit.load(path), "1").running_var
    )


@pytest.mark.parametrize(
    ("make", "form"),
    [
        (lambda: torch.eye(3).to_sparse(), "sparse"),
        (lambda: torch.eye(3).to_sparse_csr(), "sparse"),
        (lambda: torch.empty(3, 3, device="meta"), "meta"),
        (lambda: torch.empty(0, 3), "dense"),
        (lambda: torch.ones(3, 3).to(torch.uint16), "dense"),
        (lambda: torch.ones(3, 3).to(torch.float8_e4m3fn), "dense"),
        (lambda: torch.quantize_per_tensor(torch.ones(3, 3), 0.1, 0, torch.qint8), "quantized"),
    ],
)
def test_every_kind_of_tensor_in_torchscript(tmp_path, make, form):
    model = nn.Identity()
    model.extra = make()
    torch.jit.script(model).save(tmp_path / "in.pt")
    loaded = torch.jit.load(tmp_path / "in.pt").extra
    [(name, tensor)] = tensors_in(read_checkpoint(tmp_path / "in.pt").root)
    assert (name, tensor.form, tensor.shape) == ("extra", form, loaded.shape)
    assert f"torch.{tensor.dtype}" == str(loaded.dtype)


def save_as_torch_2_7(program, path):
    artifact = serialize.serialize(program)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("serialized_exported_program.json", artifact.exported_program)
        archive.writestr("serialized_state_dict.pt", artifact.state_dict)
        archive.writestr("serialized_constants.pt", artifact.constants)
        archive.writestr("serialized_example_inputs.pt", artifact.example_inputs)
        archive.writestr("version", ".".join(map(str, schema.SCHEMA_VERSION)))
        archive.writestr("extra_files/note.txt", "mine")


@pytest.mark.slow
def test_an_exported_program_from_torch_2_7(tmp_path):
    save_as_torch_2_7(torch.export.export(small_model(), (IMAGES,)), tmp_path / "in.pt2")
    [layer] = Contents(tmp_path / "in.pt2").layers
    assert layer.class_name == "torch.nn.modules.batchnorm.BatchNorm2d"
    expected = torch.export.load(tmp_path / "in.pt2").state_dict["1.running_var"]
    assert np.array_equal(read_array(layer.tensors["running_var"]), expected)


@pytest.mark.slow
@pytest.mark.parametrize("write", [torch.export.save, save_as_torch_2_7])
@pytest.mark.parametrize("without_data", [lambda: torch.device("meta"), FakeTensorMode])
def test_an_exported_program_without_weights(tmp_path, without_data, write):
    with without_data():
        model, images = nn.BatchNorm2d(3).eval(), torch.empty(2, 3, 8, 8)
    write(torch.export.export(model, (images,)), tmp_path / "in.pt2")
    assert "meta-tensor" in rules(tmp_path / "in.pt2")
