"""`--precision`, `--outputs` and `--data`, and their Python forms."""

from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from sbnconv import SbnconvError, export_onnx
from tests.export.models import (
    Custom,
    assert_matches,
    codes,
    convnet,
    images,
    interface,
    metadata,
    operators,
    quick_export,
    verdicts,
)
from tests.helpers import cli_error, cli_json, save

pytestmark = pytest.mark.slow

SHAPE = ("--input", "1x3x8x8", "--static", "--opset", 17)


def types(path):
    graph = onnx.load(path).graph
    codes = {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
    codes |= {weight.data_type for weight in graph.initializer}
    return {onnx.helper.tensor_dtype_to_np_dtype(code).name for code in codes} - {"int64"}


def test_a_half_checkpoint_says_so_and_can_be_widened(tmp_path, out):
    model = convnet().half()
    call = ("export", save(model, tmp_path / "model.pt"), "-o", out, "--force", *SHAPE)
    assert cli_json(*call)["note_codes"] == ["float16-weights"]
    assert types(out) == {"float16"}
    result = cli_json(*call, "--precision", "FP32")
    assert (result["notes"], types(out)) == ([], {"float32"})
    assert result["verification"]["tolerance"] < 1e-4
    assert_matches(out, model, images())


@pytest.mark.parametrize("opset", [None, 13])
def test_weights_are_folded_before_they_are_rounded(out, opset):
    """Neither the convolution's weights nor the variance fit float16, but their quotient does."""
    model = Custom(nn.ReLU())
    with torch.no_grad():
        for tensor, gain in ((model.conv.weight, 1e6), (model.conv.bias, 1e6), (model.bn.running_var, 1e12)):
            tensor *= gain
    report = export_onnx(model, images(), out, precision=torch.float16, opset=opset)
    assert verdicts(report) == {"bn": ("folded", "into conv")}
    assert (types(out), model.conv.weight.dtype) == ({"float16"}, torch.float32)
    assert_matches(out, model, images(2).half(), tolerance=3e-3)


def test_a_model_that_overflows_in_half_is_told_so(out):
    model = Custom(lambda y: y * 3e4 * 3e4)
    with pytest.raises(SbnconvError, match=r"overflow.*precision="):
        quick_export(model, images(), out, precision="float16", static=True)


def test_a_half_model_that_overflows_inside_is_exported_as_its_float32_form_computes(out):
    model = Custom(lambda y: y / (y * y).mean((1, 2, 3), keepdim=True).sqrt()).half()
    model.bn.weight.data.fill_(300)
    assert codes(quick_export(model, images().half(), out)) == ["kept-in-float32"]
    x = images(2).half()
    [actual] = ReferenceEvaluator(str(out)).run(None, {"x": x.numpy()})
    np.testing.assert_allclose(actual, model.float()(x.float()).detach(), atol=0.02)


class HoldsAView(Custom):
    def __init__(self):
        super().__init__(nn.Identity())
        self.register_buffer("gain", torch.rand(2, 4, 1, 1, dtype=torch.bfloat16)[0])

    def forward(self, x):
        return super().forward(x) * self.gain


def test_a_bfloat16_buffer_that_is_a_view(out):
    model = HoldsAView().bfloat16()
    gain = model.gain
    export_onnx(model, images().bfloat16(), out)
    assert (model.gain is gain, gain.dtype) == (True, torch.bfloat16)
    assert_matches(out, model, images(2))


class Heads(NamedTuple):
    features: torch.Tensor
    aux: torch.Tensor
    mean: torch.Tensor


class TwoHeads(Custom):
    def __init__(self):
        super().__init__(nn.Sequential(nn.ReLU(), nn.Conv2d(4, 2, 1), nn.BatchNorm2d(2)))

    def forward(self, x):
        y = self.bn(self.conv(x))
        return Heads(y, self.tail(y), y.mean(1))


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("form", ["module", "script", "program"])
def test_outputs_are_picked_ordered_and_renamed(out, form):
    model, x = TwoHeads(), images(2)
    forms = {
        "module": lambda m: m,
        "script": torch.jit.script,
        "program": lambda m: torch.export.export(m, (x,)),
    }
    report = export_onnx(forms[form](model), x, out, outputs=["features=mean", "map=features"])
    assert list(interface(out)[1]) == ["features", "map"]
    assert operators(out).count("Conv") == 1
    assert all("not in the graph" in layer.reason for layer in report.layers if layer.name == "tail.2")
    actual = onnxruntime.InferenceSession(out).run(None, {"x": x.numpy()})
    for got, name in zip(actual, ["mean", "features"], strict=True):
        np.testing.assert_allclose(got, getattr(model(x), name).detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--outputs", "logits"], "outputs are features, aux, mean"),
        (["--outputs", "aux=extra"], "The new name comes first"),
        (["--outputs", "a=aux", "--outputs", "a=mean"], "names a twice"),
        (["--outputs", "x=aux"], "as an input is"),
        (["--outputs", "a="], "lacks a name"),
        (["--precision", "int8"], "float32 or float16"),
    ],
)
def test_options_that_make_no_sense(tmp_path, flags, message):
    assert message in cli_error("export", save(TwoHeads(), tmp_path / "model.pt"), "--trust", *SHAPE, *flags)


class WrongWhenMarked(nn.Module):
    """Its graph is wrong only for inputs that start with one exact number."""

    def forward(self, x):
        return x + (x[:, :1] == 0.125) * torch.onnx.is_in_onnx_export()


def marked(rows):
    x = torch.randn(rows, 6)
    x[:, 0] = 0.125
    return x


@pytest.mark.parametrize("where", ["example", "example beside data", "tensor", "loader"])
def test_real_inputs_are_compared(out, where):
    example, data = {
        "example": (marked(2), None),
        "example beside data": (marked(2), torch.randn(9, 6)),
        "tensor": (torch.randn(2, 6), marked(9)),
        "loader": (torch.randn(2, 6), DataLoader(TensorDataset(marked(9), torch.arange(9)), 4)),
    }[where]
    with pytest.raises(SbnconvError) as caught:
        export_onnx(WrongWhenMarked(), example, out, data=data, static=True, opset=21)
    assert caught.value.report.verification.max_error == pytest.approx(1)


def test_data_gives_the_shape_and_dynamic_axes_their_size(tmp_path, out):
    model = convnet()
    np.save(tmp_path / "x.npy", np.random.default_rng(0).normal(size=(5, 3, 10, 12)))
    call = (
        "export",
        save(model, tmp_path / "model.pt"),
        "-o",
        out,
        "--force",
        "--data",
        tmp_path / "x.npy",
        "--opset",
        17,
    )
    assert cli_json(*call)["notes"] == []
    assert interface(out)[0] == {"input": ["batch", 3, 10, 12]}
    cli_json(*call, "--input", "image=2x3x10xW", "--static")
    assert interface(out)[0] == {"image": [2, 3, 10, "W"]}
    assert_matches(out, model, torch.randn(2, 3, 10, 7))
    assert "does not fit the data" in cli_error(*call, *SHAPE)


def test_data_of_another_size_than_the_example(out):
    with pytest.raises(SbnconvError, match="3x9x9"):
        export_onnx(convnet(), images(), out, data=torch.randn(4, 3, 9, 9))


def test_a_folder_of_photographs(tmp_path, out):
    image = pytest.importorskip("PIL.Image")
    for index, size in enumerate([(40, 30), (25, 50)]):
        pixels = np.random.default_rng(index).integers(256, size=(*size, 3), dtype=np.uint8)
        image.fromarray(pixels).save(tmp_path / f"{index}.png")
    path = save(convnet(), tmp_path / "model.pt")
    result = cli_json("export", path, "-o", out, *SHAPE, "--data", tmp_path)
    assert (result["verification"]["real_samples"], "assumed-normalization" in result["note_codes"]) == (
        2,
        True,
    )
    assert "sbnconv.normalization" not in metadata(out)
