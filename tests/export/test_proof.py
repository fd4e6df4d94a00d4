"""The check catches small faults and names their cause, and does not cry wolf."""

import copy
import itertools
import pickle
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

from sbnconv import SbnconvError, export_onnx
from sbnconv._export import trace
from sbnconv._fold import branches, folding
from sbnconv._fold.affine import Affine
from tests.export.models import Custom, assert_matches, codes, convnet, images, quick_export, seasoned
from tests.helpers import cli, cli_json

pytestmark = pytest.mark.slow


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)

    def forward(self, x):
        return x + self.bn(self.conv(x)).relu()


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """Twenty layers, pooled down to ten numbers, as a model and as an unfolded file."""
    torch.manual_seed(0)
    blocks = (Block() for _ in range(20))
    model = seasoned(
        nn.Sequential(nn.Conv2d(3, 8, 1), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10))
    )
    path = tmp_path_factory.mktemp("deep") / "deep.onnx"
    quick_export(model, images(), path, fold=False)
    return model, path


def plant(monkeypatch, layer, fault):
    honest = folding._affine_of_site
    monkeypatch.setattr(
        folding,
        "_affine_of_site",
        lambda site, plan: fault(honest(site, plan)) if site.name == layer else honest(site, plan),
    )


FAULTS = {
    "scale off by 0.1%": lambda affine: Affine(affine.scale * 1.001, affine.shift),
    "shift off by 0.001": lambda affine: Affine(affine.scale, affine.shift + 0.001),
    "one channel off by 1%": lambda affine: Affine(
        affine.scale * (1 + 0.01 * np.eye(8)[2, :, None, None]), affine.shift
    ),
}


def failure(model, inputs, out, match, **options):
    with pytest.raises(SbnconvError, match=match) as caught:
        export_onnx(model, inputs, out, **options)
    report = caught.value.report
    assert (report.ok, report.output, report.error) == (False, None, str(caught.value))
    assert not report.verification.max_error <= report.verification.tolerance
    assert list(out.parent.iterdir()) == []
    return caught.value


def test_a_small_fault_in_one_layer_of_a_deep_model_is_caught_and_named(deep, out, monkeypatch):
    plant(monkeypatch, "12.bn", FAULTS["scale off by 0.1%"])
    error = failure(deep[0], images(), out, "folding 12.bn into 12.conv", opset=17)
    assert pickle.loads(pickle.dumps(error)).report == error.report


@pytest.mark.parametrize(("layer", "fault"), list(zip(["1.bn", "17.bn", "20.bn"], FAULTS, strict=True)))
def test_the_command_exits_with_1_and_keeps_an_older_file(deep, out, monkeypatch, layer, fault):
    out.write_bytes(b"older")
    plant(monkeypatch, layer, FAULTS[fault])
    result = cli_json("export", deep[1], "-o", out, "--force", status=1)
    assert f"folding {layer} into" in result["error"]
    assert (result["ok"], result["output"]) == (False, None)
    assert result["verification"]["max_error"] > result["verification"]["tolerance"]
    assert (list(out.parent.iterdir()), out.read_bytes()) == ([out], b"older")


def test_without_a_fault_the_same_model_passes(deep, out):
    assert cli("export", deep[1], "-o", out).exit_code == 0
    assert_matches(out, deep[0], images(2))


def test_half_precision_has_a_tolerance_that_still_catches_faults(deep, out, monkeypatch):
    model = copy.deepcopy(deep[0])[:4].half()
    assert quick_export(model, images().half(), out).notes == []
    out.unlink()
    plant(monkeypatch, "2.bn", lambda affine: Affine(affine.scale * 1.1, affine.shift))
    failure(model, images().half(), out, "folding 2.bn", opset=17)


class Residual(Custom):
    def forward(self, x):
        y = super().forward(x)
        return y + self.tail(y)


def test_a_wrong_merge_is_named(out, monkeypatch):
    honest = branches._add_kernel
    monkeypatch.setattr(
        branches, "_add_kernel", lambda total, weight, *rest: honest(total, weight * 1.001, *rest)
    )
    failure(
        Residual(nn.Conv2d(4, 4, 3, padding=1)),
        images(),
        out,
        "merging parallel branches into tail",
        opset=17,
    )


def test_a_fault_of_the_optimiser_is_not_blamed_on_a_fold(out, monkeypatch):
    def spoil(model):
        next(node for node in model.graph if node.op_type == "Relu").op_type = "Abs"

    monkeypatch.setattr(trace, "optimize", spoil)
    failure(convnet(), images(), out, "optimiser, not a fold")


def exporting():
    return torch.onnx.is_in_onnx_export()


TRACED_WRONGLY = {
    "slightly": (lambda y: y * (1.0001 if exporting() else 1), "output at.*Mul"),
    "in a later, smaller output": (
        lambda y: (y * 1e3, y * (1.01e-6 if exporting() else 1e-6)),
        "output_1.*Mul",
    ),
    "in integers": (lambda y: (y, y.argmin(1) if exporting() else y.argmax(1)), "output_1.*ArgMin"),
    "in shape": (lambda y: y.mean(1, keepdim=exporting()), r"\(1, 1, 6, 6\).*ReduceMean"),
    "as NaN": (lambda y: y.log() if exporting() else y, "NaN.*Log"),
    "behind a saturated sigmoid": (lambda y: (y - (40.01 if exporting() else 40)).sigmoid(), "Sub"),
}


@pytest.mark.parametrize("name", TRACED_WRONGLY)
def test_a_mismatch_from_tracing_names_the_output_and_the_operator(out, name):
    tail, symptom = TRACED_WRONGLY[name]
    failure(Custom(tail), images(), out, symptom, static=True, opset=21)


class Skews(nn.Module):
    def forward(self, y):
        return nn.functional.silu(y).roll(int(exporting()), 3)


@pytest.mark.parametrize("opset", [17, 21])
def test_the_first_module_that_differs_is_named(out, opset):
    inner = nn.Sequential(OrderedDict(act=nn.GELU(), skews=Skews(), after=nn.Conv2d(4, 4, 1)))
    model = Custom(nn.Sequential(nn.SiLU(), nn.Linear(6, 6), inner, nn.Hardswish()))
    failure(model, images(), out, r"module tail\.2\.skews, at (Slice|Concat)", static=True, opset=opset)


@pytest.mark.parametrize("fold", [True, False])
def test_nan_in_the_original_never_passes(out, fold):
    model = convnet()
    model[1].running_var[0] = -1
    message = "NaN.* BatchNorm 1 "
    error = failure(model, images(), out, message, fold=fold, opset=17)
    assert error.report.to_dict()["verification"]["max_error"] is None


def test_nan_in_other_weights_is_named(out):
    model = convnet()
    model[6].weight.data[0, 0] = float("nan")
    failure(model, images(), out, "NaN in 6.weight;", opset=17)


def test_a_model_that_does_not_repeat_itself_cannot_pass_as_noisy(out):
    calls = itertools.count()
    failure(Custom(lambda y: y + 1e-3 * next(calls)), images(), out, "each time", opset=17)


def test_the_tolerance_follows_the_distance_between_float32_and_float64(out):
    """A large mean costs the original four digits, which a fixed tolerance would take for a fault."""
    tolerances = []
    for mean in (0.0, 1e4):
        model = Custom(nn.Identity())
        with torch.no_grad():
            model.conv.bias += mean
            model.bn.running_mean += mean
            x = images(4)
            noise = float((model(x) - copy.deepcopy(model).double()(x.double())).abs().max())
        tolerances.append(quick_export(model, images(), out).verification.tolerance)
        assert noise < tolerances[-1] < 100 * noise
    assert tolerances[1] > 1000 * tolerances[0]


def test_a_model_that_is_mostly_noise_passes_with_a_warning(out):
    assert codes(quick_export(Custom(lambda y: (y * 1e6).sin()), images(), out)) == ["weak-check"]


HARD_BUT_RIGHT = {
    "saturated sigmoid": lambda y: (y - 12).sigmoid(),
    "a long sum": lambda y: (y + 3).repeat(1, 64, 8, 8).mean((1, 2, 3)),
    "infinities": lambda y: y.masked_fill(torch.eye(6, dtype=torch.bool), float("-inf")),
}


@pytest.mark.parametrize("name", HARD_BUT_RIGHT)
def test_no_false_alarm(out, name):
    assert quick_export(Custom(HARD_BUT_RIGHT[name]), images(), out).notes == []


@pytest.mark.parametrize("tail", [lambda y: (y - 40).sigmoid(), lambda y: nn.functional.silu(y - 40)])
def test_a_sigmoid_below_what_onnxruntime_resolves_is_still_verified(out, tail):
    report = quick_export(Custom(tail), images(), out)
    assert (codes(report), report.verification.unchecked) == (["exact-sigmoid"], [])
    assert report.verification.tolerance < 1e-15


def test_a_file_that_onnxruntime_s_sigmoid_really_spoils_is_refused(out):
    failure(Custom(lambda y: (y - 40).sigmoid() * 1e17), images(), out, "Sigmoid", static=True, opset=21)


def peaks(y):
    heat = y.sigmoid()
    return (heat * (nn.functional.max_pool2d(heat, 3, 1, 1) == heat)).flatten(2).topk(30)


TIES = {
    "peaks among zeros": peaks,
    "only the indices": lambda y: y.relu().flatten(1).topk(130).indices,
    "what they pick": lambda y: y.flatten(1).gather(1, y.round().flatten(1).topk(40, largest=False).indices),
    "in no order": lambda y: y.flatten(1).topk(20, sorted=False),
    "the order of a sort": lambda y: y.relu().flatten(1).argsort()[:, :50],
    "a sort": lambda y: y.relu().flatten(1).sort(descending=True),
}


@pytest.mark.parametrize("tail", TIES.values(), ids=TIES)
def test_ties_in_a_ranking_may_come_in_any_order(out, tail):
    assert quick_export(Custom(tail), images(), out).verification.unchecked == []


@pytest.mark.parametrize("as_float", [False, True])
def test_elements_that_rounding_decides_are_left_out_and_counted(out, as_float):
    def parity(y):
        steps = (y * 2000).floor().long() % 2
        return steps.float() if as_float else steps

    report = quick_export(Custom(parity), torch.randn(1, 3, 64, 64), out)
    assert codes(report) == ["ties"]
    assert report.verification.tolerance < 1e-3


def test_no_false_alarm_from_a_transformer_that_skips_padding(out):
    class Padded(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)

        def forward(self, x):
            return self.encoder(x, src_key_padding_mask=(torch.arange(5) > 2).expand(x.shape[0], 5))

    assert export_onnx(Padded(), torch.randn(1, 5, 4), out).notes == []
    assert torch.backends.mha.get_fastpath_enabled()


def test_a_model_that_needs_positive_inputs(out):
    class Logarithmic(Custom):
        def forward(self, x):
            return super().forward(x.log())

    model = Logarithmic(nn.Identity())
    quick_export(model, torch.ones(1, 3, 8, 8), out)
    assert_matches(out, model, images(2).abs())


def test_zeros_as_the_example_do_not_blind_the_check(out, monkeypatch):
    plant(monkeypatch, "1", lambda affine: Affine(affine.scale * 1.01, affine.shift))
    failure(convnet(), torch.zeros(1, 3, 8, 8), out, "folding 1 into 0", opset=17)
