"""Models that only one exporter can trace, or only at a fixed batch, or only along one path."""

import contextlib
import logging
import math

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from sbnconv import SbnconvError, export_onnx
from sbnconv._export import attempts
from sbnconv._export.trace import Exporter
from tests.export.models import (
    Custom,
    assert_matches,
    codes,
    convnet,
    images,
    interface,
    quick_export,
    seasoned,
    verdicts,
)
from tests.helpers import cli, cli_json, save

pytestmark = pytest.mark.slow

newer_exporter = pytest.mark.skipif(torch.__version__ < "2.11", reason="this torch cannot export that step")


def detections(y):
    """A list with a result for each image, and a shortcut for none."""
    results = []
    for scores in y.flatten(1):
        found = scores[scores > 0.5]
        results.append({"scores": found.sqrt() if found.numel() else found})
    return results


def test_a_detector_gets_the_older_exporter_and_a_fixed_batch(out):
    model = Custom(detections)
    report = export_onnx(model, images(), out, data=images(4))
    assert codes(report)[:2] == ["other-exporter", "fixed-batch"]
    assert verdicts(report) == {"bn": ("folded", "into conv")}
    [length] = interface(out)[1]["output_0_scores"]
    assert not isinstance(length, int)
    assert_matches(out, model, 3 * images())


class Picky(nn.Module):
    """Finds only a bright bar, which no synthetic input has."""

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
    result = cli_json(*call, "--opset", 17, status=1)
    assert "--data" in result["error"]
    assert "len(found) == 0" in result["error"]
    assert (result["verification"]["unchecked"], out.exists()) == (["output"], False)
    np.save(tmp_path / "bars.npy", images(4).numpy())
    cli_json(*call, "--data", tmp_path / "bars.npy", "--static", status=1)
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


NEVER_FLIPPED = {
    "a branch": lambda y: y if y.max() < 1e9 else -y,
    "a check of finiteness": lambda y: y if y.isfinite().all() else y.nan_to_num(),
    "a number": lambda y: y * float(y.max().clamp(min=1e9)),
    "a branch on a number": lambda y: y if y.max().item() < 1e9 else -y,
    "a branch in numpy": lambda y: y if y.detach().numpy().max() < 1e9 else -y,
    "a loop over what was found": lambda y: y + sum(1 for _ in (y > 1e9).nonzero()),
    "the second of two": lambda y: y if y.max() > -1e9 and len(y[y > 1e9]) == 0 else -y,
}


@pytest.mark.parametrize("tail", NEVER_FLIPPED.values(), ids=NEVER_FLIPPED)
def test_a_branch_that_no_input_flips_is_refused_unless_real_inputs_take_it(out, tail, monkeypatch):
    monkeypatch.setattr(attempts, "exporters_for", lambda *_: [Exporter.TORCHSCRIPT])
    model = Custom(tail)
    with pytest.raises(SbnconvError, match=rf"test_fallback.py:{tail.__code__.co_firstlineno} .*data="):
        export_onnx(model, images(), out)
    assert not out.exists()
    assert codes(export_onnx(model, images(), out, data=images(4))) == ["one-path"]
    assert_matches(out, model, images(2))


def caught(y):
    try:
        assert y.max() < 1e9  # here
    except AssertionError:
        return -y
    return y


def always_caught(y):
    try:
        assert y.max() > 1e9  # here
    except Exception:
        return y
    return -y


def suppressed(y):
    with contextlib.suppress(ValueError):
        if y.max() > 1e9:  # here
            raise ValueError
        y = 2 * y
    return y


def caught_later(y):
    peak = y.max().item()  # here
    try:
        assert peak < 1e9
    except AssertionError:
        return -y
    return y


def printed(y):
    return -y if "inf" in str(y.max()) else y  # here


def printed_as_a_number(y):
    return -y if "inf" in str(y.max().item()) else y  # here


def formatted(y):
    return -y if len(f"{y.max():.0f}") > 9 else y  # here


def with_an_effect(y):
    y = y.clone()
    assert y.max() < 1e9 or y.neg_() is not None  # here
    return y


def with_an_assignment(y):
    if (peak := y.max().item()) > 1e30:  # here
        raise ValueError
    return y if peak < 1e9 else -y


def with_a_memo(y):
    memo = {}
    assert memo.setdefault("peak", y.max().item()) < 1e30  # here
    return y if memo["peak"] < 1e9 else -y


FALSE_CHECKS = [caught, suppressed, caught_later, formatted, with_an_effect, with_an_assignment, with_a_memo]
# by the default exporter, whose tensors have no values
TRACED_WITHOUT_COMPLAINT = [always_caught, printed, printed_as_a_number]


@pytest.mark.parametrize("tail", FALSE_CHECKS + TRACED_WITHOUT_COMPLAINT)
def test_what_only_looks_like_a_check_or_a_message_is_a_branch(out, tail):
    opset = 17 if tail in FALSE_CHECKS else None
    with pytest.raises(SbnconvError, match=r"# here`\).*data="):
        export_onnx(Custom(tail), images(), out, opset=opset, static=True)
    assert not out.exists()


@pytest.mark.parametrize("read", ["item", "numpy"])
def test_a_number_that_is_cached_outside_the_model_is_refused(out, read):
    cache = []

    def centred(y):
        if not cache:
            cache.append(getattr(y.mean(), read)())
        return y - float(cache[0])

    with pytest.raises(SbnconvError, match=r"cache\.append"):
        export_onnx(Custom(centred), images(), out)


def caching_its_peak(tail):
    cache = []

    class Scaled(Custom):
        def forward(self, x):
            if not cache:
                cache.append(x.max().item())
            return super().forward(x / cache[0])

    return Scaled(tail)


def test_a_number_that_is_cached_before_the_first_batchnorm_is_refused(out):
    with pytest.raises(SbnconvError, match=r"cache\.append"):
        export_onnx(caching_its_peak(nn.Identity()), images(), out)


def test_a_number_that_a_failed_run_cached_is_refused(out):
    model = caching_its_peak(lambda y: y.reshape(1, 4, 30, 30))  # The first size that is tried does not fit.
    with pytest.raises(SbnconvError, match=r"cache\.append"):
        export_onnx(model, None, out, inputs="1x3xHxW")


def test_an_interrupted_run_is_not_repeated(out):
    peaks = []

    def interrupted(y):
        peaks.append(y.max().item())
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        export_onnx(Custom(interrupted), images(), out)
    assert len(peaks) == 1


def test_a_number_that_is_read_each_time_but_cached_once_is_refused(out):
    cache = {}
    with pytest.raises(SbnconvError, match=r"cache\.setdefault"):
        export_onnx(
            Custom(lambda y: y / cache.setdefault("peak", y.max().item())), images(), out, static=True
        )


class KeepsItsPeak(Custom):
    def forward(self, x):
        self.peak = x.max().item()
        return super().forward(x)


@newer_exporter
def test_a_number_that_the_model_only_stores_is_harmless(out):
    model = KeepsItsPeak(nn.ReLU())
    assert export_onnx(model, images(), out, static=True).notes == []
    assert_matches(out, model, 9 * images())


def test_a_tiny_epsilon_stays_in_the_graph(out):
    class Weighted(nn.Module):
        def forward(self, x):
            return (x - 7).abs() / ((x - 7).abs().sum() + 1e-9)

    export_onnx(Weighted(), images(), out, static=True)
    [actual] = onnxruntime.InferenceSession(out).run(None, {"x": np.full((1, 3, 8, 8), 7, np.float32)})
    assert not actual.any()


def test_the_package_of_a_class_does_not_show_the_users_folders(out):
    model = type("Net", (Custom,), {"__module__": "home.someone.net"})(nn.ReLU())
    export_onnx(model, images(), out, static=True)
    assert [text in out.read_bytes() for text in (b"someone", b"['Net', 'torch.nn.")] == [False, True]


def test_chunks_of_thousands_fix_the_batch(out):
    model = Custom(lambda y: torch.cat([part.tanh() for part in y.split(2000)]))
    assert codes(quick_export(model, images(), out)) == ["fixed-batch"]


def test_a_branch_whose_sides_agree_needs_no_data(out):
    model = Custom(lambda y: y.clamp(max=9) if y.max() > 9 else y.clamp(max=9).clone())
    assert quick_export(model, images(), out).notes == []
    assert_matches(out, model, 30 * images(2))


def test_a_branch_that_is_written_into_the_graph_needs_no_data(out):
    model = Custom(lambda y: torch.cond(y.max() > 90, torch.neg, torch.abs, (y,)))
    export_onnx(model, images(), out, static=True)
    for x in (images(), 500 * images()):
        [actual] = onnxruntime.InferenceSession(out).run(None, {"x": x.numpy()})
        y = model.bn(model.conv(x)).detach()
        np.testing.assert_allclose(actual, -y if y.max() > 90 else y.abs(), atol=1e-3)


def test_a_two_stage_detector_of_torchvision_needs_no_data(out):
    from torchvision.models.detection import MaskRCNN, faster_rcnn, mask_rcnn, rpn
    from torchvision.ops import MultiScaleRoIAlign

    backbone = Custom(lambda y: {"0": y, "1": y[..., ::2, ::2]})
    backbone.out_channels = 4
    model = MaskRCNN(
        backbone,
        min_size=32,
        max_size=32,
        rpn_anchor_generator=rpn.AnchorGenerator(((8,), (16,)), ((1.0,), (1.0,))),
        rpn_post_nms_top_n_test=10,
        box_roi_pool=MultiScaleRoIAlign(["0", "1"], 2, 2),
        box_head=faster_rcnn.TwoMLPHead(16, 8),
        box_predictor=faster_rcnn.FastRCNNPredictor(8, 3),
        mask_roi_pool=MultiScaleRoIAlign(["0", "1"], 4, 2),
        mask_head=nn.Identity(),
        mask_predictor=mask_rcnn.MaskRCNNPredictor(4, 4, 3),
    ).eval()
    x = torch.rand(1, 3, 32, 32)
    assert quick_export(model, torch.rand(1, 3, 32, 32), out, static=True).verification.unchecked == []
    _, _, scores, masks = onnxruntime.InferenceSession(out).run(None, {"images": x.numpy()})
    [expected] = model(x)
    np.testing.assert_allclose(scores, expected["scores"].detach(), atol=1e-5)
    np.testing.assert_allclose(masks.sum(0), expected["masks"].detach().sum(0), atol=1e-3)


def is_valid(x):
    return x.isfinite().all()


class ChecksItsInput(Custom):
    def forward(self, x):
        torch._assert(x.shape[0] < 5000, f"too many: {x.shape}")
        if x.isnan().any():
            raise ValueError("NaN")
        is_huge = bool(x.max() > 1e9)
        if is_huge:
            message = "too large"
            raise ValueError(message)
        if x.min() < -1e9:
            print("very dark:", x.min().item())
        with torch.no_grad():
            assert is_valid(x), f"not valid: {x}"
            assert torch.allclose(x.softmax(1).sum(1), torch.ones_like(x[:, 0]))
            assert len(x) < 5000 or not math.isnan(x.mean().item())
        logging.getLogger(__name__).debug(f"{x.mean():.2f} of {x.shape}")
        logging.getLogger(__name__).warning("%.2f of %s", x.mean(), x)
        if x.abs().sum() == 0 and not torch.jit.is_tracing():
            x = torch.zeros_like(x)
        return super().forward(x)


def test_checks_and_shortcuts_that_tracing_skips_are_no_other_path(out):
    assert codes(export_onnx(ChecksItsInput(nn.ReLU()), images(), out)) == ["other-exporter"]
    assert interface(out)[0] == {"x": ["batch", 3, 8, 8]}


def test_a_branch_on_the_batch_behind_a_branch_on_values_fixes_the_batch(out):
    model = Custom(lambda y: 2 * y if y.isfinite().all() and y.shape[0] > 50 else y)
    assert codes(quick_export(model, images(), out, data=images(2))) == ["fixed-batch", "one-path"]
    assert interface(out)[0] == {"x": [1, 3, 8, 8]}


def test_a_graph_that_one_exporter_gets_wrong_comes_from_the_other(out):
    model = Custom(lambda y: 2 * y if torch.compiler.is_exporting() else y)
    assert codes(export_onnx(model, images(), out, static=True)) == ["other-exporter"]
    assert_matches(out, model, images())


def test_an_old_opset_comes_from_the_default_exporter_if_need_be(out):
    model = Custom(torch.asinh)
    assert codes(export_onnx(model, images(), out, opset=17, static=True)) == ["other-exporter"]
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
    report = export_onnx(model, x, out, opset=opset, dynamic_axes={"x": [2, 3]})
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


def clipped_in_place(y):
    y = y.clone()
    y.data.clamp_(max=0.5)
    return y


@pytest.mark.parametrize(
    ("tail", "opset"),
    [(lambda y: y / y.data.max(), None), (lambda y: y * (y.data > 0.5), 17), (clipped_in_place, None)],
)
def test_data_is_read_as_detach(out, tail, opset):
    model = Custom(tail)
    assert export_onnx(model, images(), out, opset=opset).notes == []
    assert_matches(out, model, images(2))


class Tabular(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = seasoned(nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2)))

    def forward(self, categories, numbers):
        return self.body(numbers)


@pytest.mark.parametrize("opset", [None, 17])
def test_an_input_without_columns(out, opset):
    model = Tabular()
    export_onnx(model, None, out, inputs=["1x0:int64", "1x4"], opset=opset)
    assert interface(out)[0] == {"categories": ["batch", 0], "numbers": ["batch", 4]}
    assert_matches(out, model, torch.zeros(5, 0, dtype=torch.int64), torch.randn(5, 4))


class Scaled(Custom):
    def forward(self, x, gain, offset=1.0):
        return super().forward(x.abs()) * gain + offset


@pytest.mark.parametrize(
    ("opset", "dtype"), [(17, torch.float32), pytest.param(None, torch.complex64, marks=newer_exporter)]
)
def test_numbers_and_complex_tensors_as_arguments(out, opset, dtype):
    model, x = Scaled(nn.ReLU()), torch.randn(1, 3, 8, 8, dtype=dtype)
    assert export_onnx(model, (x, 2.0), out, opset=opset, static=True).notes == []
    feed = {"x": (torch.view_as_real(x) if x.is_complex() else x).numpy()}
    [actual] = onnxruntime.InferenceSession(out).run(None, feed)
    np.testing.assert_allclose(actual, model(x, 2.0).detach(), atol=1e-5)


class Trimmed(nn.Module):
    def forward(self, x, lengths):
        return x[..., : int(lengths.max().item())].sum(-1)


@newer_exporter
@pytest.mark.parametrize("static", [False, True])
def test_a_length_that_the_older_exporter_would_freeze(out, static):
    x = torch.randn(2, 3, 12)
    report = export_onnx(Trimmed(), (x, torch.tensor([12, 5])), out, opset=17, static=static)
    assert codes(report) == ["other-exporter"]
    assert_matches(out, Trimmed(), x, torch.tensor([3, 4]))
