"""Models that only one exporter can trace, or only at a fixed batch, or only along one path."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from sbnconv import SbnconvError, export_onnx
from tests.export.models import Custom, assert_matches, convnet, images, interface, verdicts
from tests.helpers import cli, cli_json, save

pytestmark = pytest.mark.slow


def detections(y):
    """A list with a result for each image, and a shortcut for none."""
    results = []
    for scores in y.flatten(1):
        found = scores[scores > 0.5]
        results.append({"scores": found.sqrt() if found.numel() else found})
    return results


def test_a_detector_gets_the_older_exporter_and_a_fixed_batch(out):
    model = Custom(detections)
    report = export_onnx(model, images(), out)
    exporter, batch, path = report.notes
    assert "traced by torch's older TorchScript exporter" in exporter
    assert "fixed at 1" in batch
    assert "returns 1 tensor for one input" in batch
    assert "found.numel()" in path
    assert verdicts(report) == {"bn": ("folded", "into conv")}
    [length] = interface(out)[1]["output_0_scores"]
    assert not isinstance(length, int)
    assert_matches(out, model, 3 * images())


class Picky(nn.Module):
    """Finds only a bright bar, which no made-up input has."""

    def __init__(self, shortcut):
        super().__init__()
        self.bn, self.shortcut = nn.BatchNorm2d(3), shortcut

    def forward(self, x):
        rows = self.bn(x).mean((0, 1, 3))
        found = rows[(rows - 77).abs() < 0.5]
        if self.shortcut and len(found) == 0:
            return rows[:0]
        return found * 2


def test_a_path_that_no_input_took_asks_for_data(tmp_path, out):
    model, bars = Picky(shortcut=True).eval(), images(4)
    bars[:, :, 2] = 77
    call = ("export", save(model, tmp_path / "model.pt"), "-o", out, "--trust", "--input", "1x3x8x8")
    result = cli_json(*call, status=1)
    assert "Pass --data" in result["error"]
    assert "len(found) == 0" in result["error"]
    assert (result["verification"]["unchecked"], out.exists()) == (["output"], False)
    np.save(tmp_path / "bars.npy", bars.numpy())
    assert cli_json(*call, "--data", tmp_path / "bars.npy", "--static")["verification"]["unchecked"] == []
    assert_matches(out, model, bars[:1])


def test_an_empty_output_with_no_fixed_path_is_written_but_not_called_verified(tmp_path, out):
    path = save(Picky(shortcut=False), tmp_path / "model.pt")
    result = cli("export", path, "-o", out, "--trust", "--input", "1x3x8x8", "--static")
    assert result.exit_code == 0
    assert "Verified" not in result.stdout
    assert "Not verified: output" in result.stdout


class TakesBytesToo(Custom):
    def forward(self, x):
        return super().forward(x / 255 if x.max() > 100 else x)


def test_a_branch_on_values_is_put_to_the_test(out):
    with pytest.raises(SbnconvError, match=r"values in a tensor.*x\.max\(\) > 100"):
        export_onnx(TakesBytesToo(nn.ReLU()), images(), out, static=True)


class ChecksItsInput(Custom):
    def forward(self, x):
        torch._assert(x.shape[0] < 5000, f"too many: {x.shape}")
        if x.isnan().any():
            raise ValueError("NaN")
        if x.abs().sum() == 0 and not torch.jit.is_tracing():
            x = torch.zeros_like(x)
        return super().forward(x)


def test_checks_and_shortcuts_that_tracing_skips_are_no_other_path(out):
    [note] = export_onnx(ChecksItsInput(nn.ReLU()), images(), out).notes
    assert "older TorchScript exporter" in note
    assert interface(out)[0] == {"x": ["batch", 3, 8, 8]}


def test_a_branch_on_the_batch_behind_a_branch_on_values_fixes_the_batch(out):
    model = Custom(lambda y: 2 * y if y.isfinite().all() and y.shape[0] > 50 else y)
    notes = export_onnx(model, images(), out).notes
    assert "batch size is fixed at 1" in notes[1]
    assert interface(out)[0] == {"x": [1, 3, 8, 8]}


def test_a_graph_that_one_exporter_gets_wrong_comes_from_the_other(out):
    model = Custom(lambda y: 2 * y if torch.compiler.is_exporting() else y)
    [note] = export_onnx(model, images(), out, static=True).notes
    assert "older TorchScript exporter, as the other failed: the graph did not match" in note
    assert_matches(out, model, images())


def test_an_old_opset_comes_from_the_default_exporter_if_need_be(out):
    model = Custom(torch.asinh)
    [note] = export_onnx(model, images(), out, opset=17, static=True).notes
    assert "traced by torch's default exporter" in note
    assert onnx.load(out).opset_import[0].version == 17
    assert_matches(out, model, images())


class KeepsAList(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = convnet()
        self.modules, self.parameters = list(self.body), {"gain": 2}

    def forward(self, x):
        for layer in self.modules:
            x = layer(x)
        return x * self.parameters["gain"]


@pytest.mark.parametrize("opset", [None, 13])
def test_attributes_that_hide_methods_of_module(out, opset):
    model, x = KeepsAList().eval(), images(2)
    report = export_onnx(model, x, out, opset=opset)
    assert (report.notes, [layer.action for layer in report.layers]) == ([], ["folded"] * 2)
    assert (len(model.modules), model._forward_hooks, model._forward_pre_hooks) == (7, {}, {})
    [actual] = onnxruntime.InferenceSession(out).run(None, {"x": x.numpy()})
    np.testing.assert_allclose(actual, model(x).detach(), atol=1e-5)


def through_a_buffer(y):
    result = torch.zeros(1, 4, 6, 6)
    result[:] = y
    return -y if result.max() > 40 else y


@pytest.mark.parametrize("tail", [through_a_buffer, lambda y: -y if y.data.max() > 40 else y])
def test_a_branch_on_values_that_the_trace_loses_sight_of(out, tail):
    with pytest.raises(SbnconvError, match=r"values in a tensor.*max\(\) > 40"):
        export_onnx(Custom(tail), images(), out, static=True, opset=17)


class Scaled(Custom):
    def forward(self, x, gain, offset=1.0):
        return super().forward(x.abs()) * gain + offset


@pytest.mark.parametrize(("opset", "dtype"), [(17, torch.float32), (None, torch.complex64)])
def test_numbers_and_complex_tensors_as_arguments(out, opset, dtype):
    model, x = Scaled(nn.ReLU()), torch.randn(1, 3, 8, 8, dtype=dtype)
    assert export_onnx(model, (x, 2.0), out, opset=opset, static=True).notes == []
    feed = {"x": (torch.view_as_real(x) if x.is_complex() else x).numpy()}
    [actual] = onnxruntime.InferenceSession(out).run(None, feed)
    np.testing.assert_allclose(actual, model(x, 2.0).detach(), atol=1e-5)


class Trimmed(nn.Module):
    def forward(self, x, lengths):
        return x[..., : int(lengths.max().item())].sum(-1)


def test_a_mismatch_on_values_is_not_cured_by_a_fixed_batch(out):
    x = torch.randn(2, 3, 12)
    report = export_onnx(Trimmed(), (x, torch.tensor([12, 5])), out, opset=17)
    assert "traced by torch's default exporter" in report.notes[0]
    assert_matches(out, Trimmed(), x, torch.tensor([3, 4]))
