"""An axis that the user keeps dynamic is right at every size, or the export fails and says why."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from sbnconv import SbnconvError, export_onnx
from sbnconv._export import other_paths
from tests.export.models import (
    Custom,
    assert_matches,
    convnet,
    images,
    interface,
    seasoned,
)
from tests.helpers import cli_json, save

pytestmark = pytest.mark.slow

IMAGE = {"x": {2: "height", 3: "width"}}


def test_named_axes_reach_the_file(tmp_path, out):
    model = convnet()
    cli_json("export", save(model, tmp_path / "model.pt"), "-o", out, "--input", "Nx3xHxW")
    assert interface(out) == [{"input": ["N", 3, "H", "W"]}, {"output": ["N", 5]}]
    assert_matches(out, model, torch.randn(5, 3, 17, 40))


@pytest.mark.parametrize("opset", [None, 13])
def test_a_dynamic_size_with_a_fixed_batch(out, opset):
    model = Custom(nn.ReLU())
    axes = {"x": [-1], "output": {3: "ignored"}}
    export_onnx(model, images(2), out, dynamic_axes=axes, static=True, opset=opset)
    assert interface(out)[0] == {"x": [2, 3, 8, "x_dim3"]}
    assert_matches(out, model, torch.randn(2, 3, 8, 21))


SINGLED_OUT = {
    "width of one value": lambda y: 2 * y if y.shape[3] == 98 else y,
    "width above a bound": lambda y: 2 * y if y.shape[3] > 700 else y,
    "height of a multiple": lambda y: 2 * y if y.shape[2] % 41 == 0 else y,
    "height as the width": lambda y: y.transpose(2, 3) if y.shape[2] == y.shape[3] else y,
    "height and then width": lambda y: 2 * y if y.shape[2] > 90 and y.shape[3] > 90 else y,
}


# Both exporters rely on the same record of conditions, and the older one is much the quicker.
@pytest.mark.parametrize(
    ("name", "opset"), [*((name, 17) for name in SINGLED_OUT), ("height as the width", None)]
)
def test_another_path_at_some_size_fails_the_export(out, name, opset):
    with pytest.raises(SbnconvError, match=f"tests whether .*{name.split()[0]}"):
        export_onnx(Custom(SINGLED_OUT[name]), images(), out, dynamic_axes=IMAGE, static=True, opset=opset)
    assert not out.exists()


def test_a_size_that_becomes_a_python_number_is_not_left_dynamic_by_the_other_exporter(out):
    model = Custom(lambda y: 2 * y if int(y.shape[3]) > 700 else y)
    with pytest.raises(SbnconvError, match="exact size of width"):
        export_onnx(model, images(), out, dynamic_axes=IMAGE, static=True)


AS_TEXT = {
    "formatted": lambda y: 2 * y if f"{y.shape[2]}x{y.shape[3]}" == "98x98" else y,
    "a whole shape": lambda y: 2 * y if "98" in str(y.shape) else y,
    "a ratio": lambda y: y * {"49.0": 2}.get(str(y.shape[3] / 2), 1),
}


@pytest.mark.parametrize(("name", "opset"), [*((name, 17) for name in AS_TEXT), ("formatted", 21)])
def test_a_size_that_becomes_text_is_not_left_dynamic(out, name, opset):
    before = torch.SymInt.__repr__, torch.SymFloat.__repr__
    with pytest.raises(SbnconvError, match=r"dynamic: .*width"):
        export_onnx(Custom(AS_TEXT[name]), images(), out, dynamic_axes=IMAGE, static=True, opset=opset)
    assert not out.exists()
    assert (torch.SymInt.__repr__, torch.SymFloat.__repr__) == before


def test_a_size_in_a_message_stays_dynamic(out):
    def torch_compilable_check(condition, message):
        assert condition, message

    def checked(y):
        print(f"got {y.shape}")
        torch._assert(y.dim() == 4, f"{y.shape[2]} rows")
        torch_compilable_check(y.shape[1] == 4, f"{y.shape[3]} columns")
        return y

    model = Custom(checked)
    assert export_onnx(model, images(), out, dynamic_axes=IMAGE).notes == []
    assert_matches(out, model, torch.randn(5, 3, 17, 40))


def test_more_paths_than_can_be_tested(out, monkeypatch):
    monkeypatch.setattr(other_paths, "_MAX_PATHS", 3)
    model = Custom(lambda y: 2 * y if int(y.shape[3] // 8) > 60 else y)
    with pytest.raises(SbnconvError, match="more paths than can be tested"):
        export_onnx(model, images(), out, dynamic_axes={"x": {3: "width"}}, static=True, opset=21)


def test_a_path_that_is_too_large_to_test(out):
    model = Custom(lambda y: 2 * y if y.shape[3] > 1_000_000 else y)
    with pytest.raises(SbnconvError, match=r"tests whether .*width.*too large"):
        export_onnx(model, images(), out, dynamic_axes=IMAGE, static=True)


class UNet(nn.Module):
    def __init__(self, resizes):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.MaxPool2d(4))
        self.up, self.resizes = nn.ConvTranspose2d(4, 3, 4, 4), resizes

    def forward(self, x):
        y = self.up(self.down(x))
        if self.resizes and y.shape[2:] != x.shape[2:]:
            y = functional.interpolate(y, x.shape[2:], mode="bilinear")
        return torch.cat([x, y], 1)


@pytest.mark.parametrize(("resizes", "size"), [(False, (12, 44)), (True, (13, 46))])
def test_a_model_that_needs_multiples_or_resizes_only_when_it_must(out, resizes, size):
    model = seasoned(UNet(resizes))
    export_onnx(model, torch.randn(1, 3, 16, 16), out, dynamic_axes=IMAGE)
    assert interface(out)[0] == {"x": ["batch", 3, "height", "width"]}
    assert_matches(out, model, torch.randn(2, 3, *size))
    assert_matches(out, model, torch.randn(1, 3, 24, 24))


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv1d(6, 4, 3, padding=1), nn.BatchNorm1d(4))

    def forward(self, features, mask):
        return (self.body(features) * mask[:, None]).sum(-1)


def test_equal_names_are_equal_sizes_whatever_the_order_of_the_inputs(tmp_path, out):
    model = seasoned(Masked())
    shapes = ("--input", "mask=BxT", "--input", "features=[B, 6, T]")
    path = save(model, tmp_path / "model.pt")
    cli_json("export", path, "-o", out, "--trust", *shapes)
    assert interface(out)[0] == {"features": ["B", 6, "T"], "mask": ["B", "T"]}
    assert_matches(out, model, torch.randn(3, 6, 11), torch.rand(3, 11))


def test_a_batch_that_was_asked_for_is_never_fixed(out):
    model = Custom(lambda y: y.reshape(1, 144))
    with pytest.raises(SbnconvError, match="with N dynamic"):
        export_onnx(model, images(), out, dynamic_axes={"x": {0: "N"}})


def test_a_dynamic_axis_of_a_program_must_be_dynamic_in_it(out):
    model = Custom(nn.ReLU())
    program = torch.export.export(model, (images(2),), dynamic_shapes=({3: torch.export.Dim.AUTO},))
    with pytest.raises(SbnconvError, match="one size of height"):
        export_onnx(program, images(2), out, dynamic_axes={"x": {2: "height"}})
    export_onnx(program, images(2), out, dynamic_axes={"x": {3: "width"}})
    assert interface(out)[0] == {"x": [2, 3, 8, "width"]}
    assert_matches(out, model, torch.randn(2, 3, 8, 13))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dynamic_axes": {"image": {2: "h"}}}, "names 'image', but the model's inputs are x"),
        ({"dynamic_axes": {"x": {4: "h"}}}, "axis 4 for x, which has 4 axes"),
        ({"dynamic_axes": {"x": {1: "n", 2: "n"}}}, "sizes in the example are 3 and 8"),
        ({"dynamic_axes": {"x": {2: "a b"}}}, "one word"),
        ({"dynamic_axes": {"x": [2]}, "inputs": "1x3x8xW"}, "inputs="),
        ({"dynamic_axes": [2, 3]}, "must be a dict"),
        ({"dynamic_axes": {"x": [0]}, "static": True}, "static=True fixes the batch size"),
    ],
)
def test_axes_that_make_no_sense(out, options, message):
    with pytest.raises(SbnconvError, match=message):
        export_onnx(Custom(nn.ReLU()), images(), out, **options)
