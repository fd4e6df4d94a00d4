"""`export_onnx` on the models that people have."""

import copy
import dataclasses
import gc
import threading
from collections import deque
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import sbnconv
from sbnconv import SbnconvError, export_onnx
from tests.export.models import (
    Custom,
    assert_matches,
    codes,
    convnet,
    images,
    interface,
    operators,
    quick_export,
    seasoned,
    verdicts,
)

pytestmark = pytest.mark.slow


def test_one_file_with_a_dynamic_batch_and_no_batchnorm(out, capfd):
    model = convnet()
    report = export_onnx(model, images(), out)
    assert capfd.readouterr() == ("", "")
    assert list(out.parent.iterdir()) == [out]
    assert verdicts(report) == {"1": ("folded", "into 0"), "5": ("folded", "into 6")}
    assert [layer.channels for layer in report.layers] == [4, 4]
    assert (report.ok, report.output.path, report.notes) == (True, str(out), [])
    assert report.verification.batch_sizes == [1, 3]
    assert report.verification.max_error <= report.verification.tolerance < 1e-5
    assert interface(out) == [{"input": ["batch", 3, 8, 8]}, {"output": ["batch", 5]}]
    assert "BatchNormalization" not in operators(out)
    assert b".py" not in out.read_bytes()
    assert_matches(out, model, images(7))


def test_without_folding_nothing_else_folds_either(out):
    model = convnet()
    report = export_onnx(model, images(), out, fold=False, static=True)
    assert set(verdicts(report).values()) == {("kept", "folding is turned off")}
    assert operators(out).count("BatchNormalization") == 2
    assert_matches(out, model, images())


class Restless(nn.Module):
    """Changes its weights in `eval()`, as LoRA does, and fills a cache in `forward`, as LeViT does."""

    def __init__(self):
        super().__init__()
        self.body, self.merged, self.cache, self.lock = convnet(), False, {}, threading.Lock()

    def train(self, mode=True):
        if not mode and not self.merged:
            self.body[0].weight.data += 1
            self.merged = True
        return super().train(mode)

    def forward(self, x):
        return self.body(x) + self.cache.setdefault("offset", torch.ones(5))


@pytest.mark.parametrize("works", [True, False])
def test_the_model_is_left_as_it_was(out, works):
    model = Restless().train()
    model.body[1].eval()
    state, x = copy.deepcopy(model.state_dict()), images()
    pointers = [tensor.data_ptr() for tensor in model.state_dict().values()]
    modes, random_state = [module.training for module in model.modules()], torch.get_rng_state()
    if works:
        export_onnx(model, x, out)
    else:
        with pytest.raises(SbnconvError, match="x=1x2x8x8"):
            export_onnx(model, x[:, :2], out)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert [tensor.data_ptr() for tensor in model.state_dict().values()] == pointers
    assert [module.training for module in model.modules()] == modes
    assert (model.merged, model.cache) == (False, {})
    assert torch.equal(torch.get_rng_state(), random_state)
    assert gc.isenabled()


class Remembers(Custom):
    """`step(state, y)` may keep anything in `state`, which is this module."""

    def __init__(self, step):
        super().__init__(nn.Identity())
        self.step, self.first, self.memo, self.recent = step, None, {}, deque(maxlen=2)
        self.helper = SimpleNamespace(levels=[])
        self.register_buffer("average", torch.zeros(4, 1, 1))

    def forward(self, x):
        return self.step(self, super().forward(x))


def first_frame(state, y):
    state.first = y.mean((0, 2, 3))[:, None, None] if state.first is None else state.first
    return y - state.first


STATES = {
    "first": first_frame,
    "memo": lambda state, y: y / state.memo.setdefault("peak", float(y.max())),
    "average": lambda state, y: y - state.average.lerp_(y.mean((0, 2, 3))[:, None, None], 0.1),
    "recent": lambda state, y: state.recent.append(y.mean()) or y - state.recent[0],
    "helper.levels": lambda state, y: state.helper.levels.append(y.mean()) or y - state.helper.levels[0],
    "random": lambda state, y: nn.functional.dropout(y, training=True),
}


@pytest.mark.parametrize("name", STATES)
def test_a_model_that_remembers_earlier_inputs_is_refused_and_keeps_none_of_ours(out, name):
    model = Remembers(STATES[name])
    with pytest.raises(SbnconvError, match=f"changes .*{name}"):
        export_onnx(model, images(), out)
    assert (model.first, model.memo, len(model.recent), model.helper.levels) == (None, {}, 0, [])
    assert not model.average.any()
    assert not out.exists()


def test_state_outside_the_model_is_refused_by_the_line_that_reads_it(out):
    elsewhere = {}
    model = Custom(lambda y: y - elsewhere.setdefault("level", y.mean()))
    with pytest.raises(SbnconvError, match=r"test_live\.py:\d+ .*elsewhere"):
        export_onnx(model, images(), out)


def test_what_is_kept_outside_the_model_but_changes_no_answer_is_harmless(out):
    seen, ones = [], {}

    def tail(y):
        seen.append(y.detach() + seen[-1] if seen and not torch.jit.is_tracing() else y.detach())
        return y + ones.setdefault("like", torch.ones_like(y))

    model = Custom(tail)
    quick_export(model, images(), out, static=True)
    seen.clear()
    assert_matches(out, model, images())


class SetsItsBiasOnce(Custom):
    def forward(self, x):
        if not self.bn.bias.any():
            self.bn.bias.data.copy_(-super().forward(x).mean((0, 2, 3)))
        return super().forward(x)


def test_a_parameter_that_the_first_input_sets_is_state_too(out):
    model = SetsItsBiasOnce(nn.Identity())
    model.bn.bias.data.zero_()
    with pytest.raises(SbnconvError, match=r"changes bn\.bias"):
        export_onnx(model, images(), out)
    assert not model.bn.bias.any()


def test_state_from_the_caller_s_own_input_is_a_constant_of_the_model(out):
    model = Remembers(first_frame)
    with torch.no_grad():
        model(images())
    quick_export(model, images(), out)
    assert_matches(out, model, images(2))


def test_a_cache_that_follows_only_sizes_does_not_fix_them(out):
    model = Remembers(lambda state, y: y + state.memo.setdefault("ramp", torch.arange(y.shape[3])))
    export_onnx(model, images(), out, inputs="Nx3x8xW")
    assert_matches(out, model, torch.randn(2, 3, 8, 21))


def test_a_model_that_needs_each_batch_s_statistics_is_said_to(out):
    x = torch.randn(64, 3, 16, 16) * 3 * torch.rand(64, 1, 1, 1) + torch.randn(64, 3, 1, 1)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
    for sample in x.split(1):
        model(sample)
    assert codes(quick_export(model, None, out, data=x)) == ["batch-dependent"]


def test_what_the_caller_froze_stays_frozen_and_nothing_else_freezes(out):
    frozen = []
    gc.freeze()
    try:
        ordinary = []
        quick_export(convnet(), images(), out)
        searched = set(map(id, gc.get_objects()))
    finally:
        gc.unfreeze()
    assert (id(frozen) in searched, id(ordinary) in searched) == (False, True)


def test_a_model_made_and_exported_in_inference_mode(out):
    with torch.inference_mode():
        model = convnet()
    export_onnx(model, images(), out)
    with torch.inference_mode():
        export_onnx(convnet(), images(), out)
    assert "BatchNormalization" not in operators(out)


@pytest.mark.parametrize("wrap", [nn.DataParallel, torch.compile], ids=["DataParallel", "compile"])
def test_a_synchronised_model_in_train_mode_inside_a_wrapper(out, wrap):
    model = convnet()
    report = export_onnx(wrap(sbnconv.convert(copy.deepcopy(model)).train()), images(), out)
    assert verdicts(report) == {"1": ("folded", "into 0"), "5": ("folded", "into 6")}
    assert report.layers[0].class_name == "sbnconv.nn.SyncBatchNorm2d"
    assert_matches(out, model, images(2))


def test_every_kind_of_layer(out):
    pytest.importorskip("timm")
    from timm.layers import BatchNormAct2d, FrozenBatchNormAct2d
    from torchvision.ops import FrozenBatchNorm2d

    norms = [
        nn.SyncBatchNorm,
        partial(nn.BatchNorm2d, affine=False),
        partial(sbnconv.nn.SyncBatchNorm, fuse_relu=True),
        sbnconv.nn.SyncBatchNormAct2d,
        BatchNormAct2d,
        FrozenBatchNorm2d,
        FrozenBatchNormAct2d,
    ]
    model = seasoned(nn.Sequential(*(layer for norm in norms for layer in (nn.Conv2d(3, 3, 1), norm(3)))))
    report = export_onnx(model, images(), out)
    assert verdicts(report) == {str(n + 1): ("folded", f"into {n}") for n in range(0, 14, 2)}
    assert set(operators(out)) == {"Conv", "Relu"}
    assert_matches(out, model, images(2))


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 3, 3, padding=1)
        self.twice, self.half_way, self.spare = nn.BatchNorm2d(3), nn.BatchNorm2d(3), nn.BatchNorm2d(3)
        self.alias = self.twice
        self.statless = nn.BatchNorm2d(3, track_running_stats=False)
        self.linear, self.across = nn.Linear(3, 3), nn.BatchNorm1d(3)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 3, 1))
        self.after_normed = nn.BatchNorm2d(3)

    def forward(self, x):
        x = self.alias(self.conv(self.twice(self.conv(x)).relu())).relu()
        x = self.half_way(self.half_way(self.conv(x)).relu()).relu()
        x = self.statless(self.conv(x)).relu()
        x = self.after_normed(self.normed(x)).relu()
        return self.across(self.linear(x[:, :, 0, :3]))


def test_every_layer_gets_one_true_verdict(out):
    model = seasoned(Awkward())
    found = verdicts(export_onnx(model, images(), out))
    assert found.pop("twice") == ("folded", "into conv")
    assert found.pop("after_normed") == ("folded", "into normed")
    because = {
        "half_way": "in 1 of the 2 places",
        "spare": "not in the graph",
        "statless": "no running statistics",
        "across": "not the features",
    }
    assert found.keys() == because.keys()
    assert all(action == "kept" and because[name] in reason for name, (action, reason) in found.items())
    assert operators(out).count("BatchNormalization") == 3
    assert_matches(out, model, images(4), tolerance=1e-4)


def test_other_norms_that_export_as_batchnorm_are_not_reported(out):
    pytest.importorskip("timm")
    from timm.layers import StdConv2d

    model = seasoned(
        nn.Sequential(StdConv2d(3, 4, 3), nn.BatchNorm2d(4), nn.InstanceNorm2d(4, track_running_stats=True))
    )
    assert verdicts(export_onnx(model, images(), out)) == {"1": ("folded", "into 0")}
    assert_matches(out, model, images(2))


def test_the_model_may_be_one_layer(out):
    [layer] = export_onnx(seasoned(nn.BatchNorm1d(3)), torch.zeros(1, 3), out).layers
    assert (layer.name, layer.action) == ("", "kept")


def test_a_layer_without_statistics_that_cannot_take_one_sample(out):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4, track_running_stats=False))
    assert export_onnx(model, torch.randn(8, 3), out).verification.batch_sizes == [2, 8]
    assert_matches(out, model, torch.randn(5, 3))


class AlwaysTraining(nn.BatchNorm2d):
    def train(self, mode=True):
        return super().train(True)


@pytest.mark.skipif(torch.__version__ < "2.11", reason="with this torch the batch is fixed too")
def test_a_layer_that_stays_in_training_mode_is_named_and_exported_so(out):
    model = convnet(AlwaysTraining)
    before = model[1].running_mean.clone()
    report = export_onnx(model, images(), out)
    assert codes(report) == ["stays-in-training", "other-exporter"]
    assert [layer.action for layer in report.layers] == ["kept", "folded"]
    assert torch.equal(model[1].running_mean, before)
    assert_matches(out, model, images(2))


class Several(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.linear, self.bn = nn.Embedding(50, 4), nn.Linear(4, 4), nn.BatchNorm1d(4)

    def forward(self, ids, features, gain=2, mask=None):
        y = self.bn(self.linear(self.embed(ids).mean(1) + features)) * gain
        y = y if mask is None else y * mask
        return {"logits": y, "nothing": None, "extra": (y.argmax(1), y), "features": features}


@pytest.mark.parametrize("by_name", [False, True])
def test_several_inputs_and_outputs(out, by_name):
    model = seasoned(Several())
    ids, features = torch.randint(50, (2, 6)), torch.randn(2, 4)
    export_onnx(model, {"features": features, "gain": 2, "ids": ids} if by_name else (ids, features, 2), out)
    inputs, outputs = interface(out)
    assert inputs == {"ids": ["batch", 6], "features": ["batch", 4]}
    assert list(outputs) == ["logits", "extra_0", "extra_1", "output_features"]
    assert_matches(out, model, torch.randint(50, (5, 6)), torch.randn(5, 4))


@dataclasses.dataclass
class Prediction:
    scores: torch.Tensor
    same: torch.Tensor
    stride: int = 4


def test_a_dataclass_with_a_number_as_the_result(out):
    model = Custom(lambda y: Prediction(y, y))
    assert codes(export_onnx(model, images(), out)) == ["non-tensor-outputs"]
    assert list(interface(out)[1]) == ["scores", "same"]
    model.tail = lambda y: (y, y)
    assert_matches(out, model, images(2))


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_module_traced_in_memory(out):
    assert verdicts(export_onnx(torch.jit.trace(convnet(), images()), images(), out)) == {
        "1": ("folded", "into 0"),
        "5": ("folded", "into 6"),
    }


class Packed(Custom):
    def forward(self, batch):
        return super().forward(batch["image"]) @ batch["matrix"]


def test_a_dict_argument_with_an_input_that_only_looks_batched(out):
    export_onnx(Packed(nn.Identity()), ({"image": images(6), "matrix": torch.randn(6, 2)},), out)
    assert interface(out)[0] == {"batch_image": ["batch", 3, 8, 8], "batch_matrix": [6, 2]}


@pytest.mark.parametrize("norms_in_float32", [False, True])
def test_half_precision_stays_half(out, norms_in_float32):
    model = convnet().half()
    if norms_in_float32:
        model[1].float(), model[5].float()
    report = export_onnx(model, images().half(), out)
    assert [layer.action for layer in report.layers] == ["folded"] * 2
    assert_matches(out, model, images(2).half(), tolerance=5e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_types_that_onnxruntime_lacks_become_float32(out, dtype):
    model = convnet().to(dtype)
    assert codes(quick_export(model, images().to(dtype), out)) == ["widened"]
    assert model[0].weight.dtype == model[1].running_mean.dtype == dtype
    assert_matches(out, model, images(2))


class BranchesOnValues(nn.Module):
    def forward(self, y):
        return y if y.sum() > 0 else -y


class HasNoOperator(nn.Module):
    def forward(self, y):
        return torch.special.zeta(y.abs() + 2, 1.0)


@pytest.mark.parametrize(
    ("tail", "cause"), [(BranchesOnValues, "values in a tensor"), (HasNoOperator, "zeta")]
)
def test_a_tracing_failure_names_the_users_line(out, capfd, tail, cause):
    with pytest.raises(SbnconvError, match=cause) as caught:
        export_onnx(Custom(tail()), images(), out, static=True)
    assert f"test_live.py:{tail.forward.__code__.co_firstlineno + 1} (`return " in str(caught.value)
    assert capfd.readouterr() == ("", "")
    assert list(out.parent.iterdir()) == []


@pytest.mark.parametrize(
    ("model", "inputs", "message"),
    [
        ({"weight": torch.ones(1)}, images(), "needs a torch.nn.Module"),
        (convnet(), (), "hold no tensor"),
        (convnet().to("meta"), images(), "tensors without values"),
        (nn.LazyBatchNorm2d(), images(), "without values"),
        (Custom(lambda y: object()), images(), "returns no tensor"),
    ],
)
def test_unusable_calls(out, model, inputs, message):
    with pytest.raises(SbnconvError, match=message):
        export_onnx(model, inputs, out)


class Centring(nn.BatchNorm2d):
    def forward(self, x):
        return (x - x.mean((0, 2, 3), keepdim=True)) * self.weight[:, None, None] + self.bias[:, None, None]


class WithHardswish(nn.BatchNorm2d):
    def forward(self, x):
        y = super().forward(x)
        return y * (y + 3).clamp(0, 6) / 6


def test_other_arithmetic_in_a_layer_is_no_frozen_batchnorm(out):
    layers = [nn.Conv2d(3, 4, 3), Centring(4), nn.Conv2d(4, 4, 1), WithHardswish(4)]
    model = seasoned(nn.Sequential(*layers))
    assert verdicts(export_onnx(model, images(), out)) == {
        "1": ("kept", "it exports as other operators than a fixed scale and shift"),
        "3": ("folded", "into 2"),
    }
    assert_matches(out, model, images(2))


def test_an_empty_batch_proves_nothing(out):
    with pytest.raises(SbnconvError, match="inputs are empty"):
        export_onnx(convnet(), images(0), out)


def test_in_the_middle_of_training_in_bfloat16(out):
    model, x = convnet().bfloat16().train(), images(2).bfloat16()
    loss = model(x).square().sum()
    loss.backward(retain_graph=True)
    gradients = [(each.grad, each.grad.clone()) for each in model.parameters()]
    accumulator = model[0].weight.view(-1).grad_fn.next_functions[0][0]  # where DDP keeps its hook
    export_onnx(model, x, out)
    assert model[0].weight.view(-1).grad_fn.next_functions[0][0] is accumulator
    assert_matches(out, model, images(2))
    loss.backward()
    for parameter, (gradient, before) in zip(model.parameters(), gradients, strict=True):
        assert parameter.grad is gradient
        assert torch.equal(gradient, 2 * before)
