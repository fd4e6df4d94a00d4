"""The layers in one process: torch's behaviour to the bit, clear errors, and conversion by `__class__`."""

import copy
import inspect
import os
import pickle
import pickletools

import pytest
import torch
from torch import nn

import sbnconv.nn
from sbnconv.nn import SyncBatchNorm, SyncBatchNorm1d, SyncBatchNorm2d, SyncBatchNorm3d, SyncBatchNormAct2d
from tests.sync.reference import assert_close

PAIRS = [
    (SyncBatchNorm1d, nn.BatchNorm1d, (5, 3)),
    (SyncBatchNorm1d, nn.BatchNorm1d, (5, 3, 4)),
    (SyncBatchNorm2d, nn.BatchNorm2d, (5, 3, 4, 2)),
    (SyncBatchNorm3d, nn.BatchNorm3d, (5, 3, 4, 2, 2)),
    (SyncBatchNorm, nn.BatchNorm2d, (5, 3, 4, 2)),
]
OPTIONS = [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}]


@pytest.fixture(params=["train", "eval", "own path"])
def in_mode(request, monkeypatch):
    if request.param == "own path":
        monkeypatch.setenv("SBNCONV_BACKEND", "torch")
    return lambda layer: layer.train(request.param != "eval")


def assert_identical(ours, theirs, shape):
    for training in (True, True, False):
        x, dy = torch.randn(shape, requires_grad=True), torch.randn(shape)
        results = []
        for layer in (ours, theirs):
            y = layer.train(training)(x)
            results.append([y, torch.autograd.grad(y, [x, *layer.parameters()], dy), layer.state_dict()])
        torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize(("ours", "theirs", "shape"), PAIRS)
def test_alone_it_is_torchs_layer_to_the_bit(ours, theirs, shape, options):
    assert_identical(ours(3, **options), theirs(3, **options), shape)


@pytest.mark.slow
def test_alone_in_its_group_it_is_too(on_ranks):
    on_ranks(2, _groups_of_one)


def _groups_of_one():
    layer = SyncBatchNorm2d(3, process_group=sbnconv.nn.make_process_group(1))
    assert_identical(layer, nn.BatchNorm2d(3), (4, 3, 2, 2))


@pytest.mark.parametrize(("ours", "theirs", "shape"), PAIRS)
def test_changing_the_class_is_enough_and_leaves_no_trace(ours, theirs, shape, monkeypatch):
    layer = theirs(3)
    attributes = set(vars(layer))
    layer.__class__ = ours
    assert_identical(layer, theirs(3), shape)
    monkeypatch.setenv("SBNCONV_BACKEND", "torch")
    layer.train()(torch.randn(shape)).sum().backward()
    assert set(vars(layer)) == attributes
    assert repr(layer) == repr(theirs(3)).replace(theirs.__name__, ours.__name__)


def test_a_users_subclass_can_be_mixed_in(monkeypatch):
    class Mine(nn.BatchNorm2d):
        def width(self):
            return self.num_features

    layer = Mine(3)
    layer.__class__ = type("Mine", (Mine, SyncBatchNorm2d), {})
    layer.eps_mode, layer.eps = "clamp", 4.0
    x = torch.randn(4, 3, 2, 2)
    assert_close(copy.deepcopy(layer)(x), (x - x.mean((0, 2, 3), keepdim=True)) / 2, "output")
    assert layer.width() == 3


def test_a_subclass_that_accepts_other_ranks_still_does(in_mode):
    class AnyRank(nn.BatchNorm2d):
        def _check_input_dim(self, input):
            pass

    layer, x = in_mode(AnyRank(3)), torch.randn(4, 3, 2)
    expected = copy.deepcopy(layer)(x)
    layer.__class__ = type("AnyRank", (AnyRank, SyncBatchNorm2d), {})
    torch.testing.assert_close(layer(x), expected)


def test_a_layer_from_an_early_torch_still_runs(in_mode):
    old, x = nn.BatchNorm1d(3), torch.randn(4, 3)
    del old.track_running_stats, old.num_batches_tracked
    old.__class__ = SyncBatchNorm1d
    new = in_mode(nn.BatchNorm1d(3))
    torch.testing.assert_close([in_mode(old)(x), old.running_var], [new(x), new.running_var])


def test_state_dicts_load_both_ways():
    trained = nn.SyncBatchNorm(3)
    trained(torch.randn(4, 3, 2, 2))
    ours, plain = SyncBatchNorm2d(3), nn.BatchNorm2d(3)
    ours.load_state_dict(trained.state_dict())
    plain.load_state_dict(ours.state_dict())
    torch.testing.assert_close(plain.state_dict(), trained.state_dict(), rtol=0, atol=0)
    assert ours.state_dict()._metadata == plain.state_dict()._metadata


@pytest.mark.parametrize("cls", [SyncBatchNorm, SyncBatchNorm1d, SyncBatchNorm3d, SyncBatchNormAct2d])
def test_a_pickle_names_only_the_public_class(cls):
    data = pickle.dumps(cls(3, eps_mode="clamp"), protocol=2)
    names = {arg for op, arg, _ in pickletools.genops(data) if op.name == "GLOBAL" and "sbnconv" in arg}
    assert names == {f"sbnconv.nn {cls.__name__}"}
    assert pickle.loads(data).eps_mode == "clamp"


def test_a_parametrized_layer_can_be_copied():
    layer = nn.utils.parametrize.register_parametrization(SyncBatchNorm1d(3), "weight", nn.Softplus())
    x = torch.randn(4, 3)
    assert torch.equal(copy.deepcopy(layer)(x), layer(x))


def test_the_any_rank_class_is_not_one_that_other_tools_would_fold():
    assert not isinstance(
        SyncBatchNorm(3), (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
    )


@pytest.mark.parametrize("channel_last", [False, True])
def test_residual_and_relu(in_mode, channel_last):
    layer = in_mode(SyncBatchNorm(3, channel_last=channel_last, fuse_relu=True))
    x, z = torch.randn(2, 4, 3, 5, 2)
    expected = (in_mode(nn.BatchNorm2d(3)).double()(x.double()) + z).relu()
    if channel_last:
        x, z, expected = (tensor.movedim(1, -1).contiguous() for tensor in (x, z, expected))
    y = layer(x, z)
    assert_close(y, expected, "output")
    assert y.is_contiguous()


def test_clamp_leaves_eval_as_it_is():
    x = torch.randn(4, 3)
    assert torch.equal(SyncBatchNorm1d(3, 0.5, eps_mode="clamp").eval()(x), nn.BatchNorm1d(3, 0.5).eval()(x))


def test_buffers_stand_still_once_tracking_is_switched_off(in_mode):
    layer = in_mode(SyncBatchNorm1d(3))
    layer.track_running_stats = False
    layer(torch.randn(4, 3))
    torch.testing.assert_close(layer.state_dict(), SyncBatchNorm1d(3).state_dict(), rtol=0, atol=0)


def test_act_layer_matches_timm(in_mode):
    timm_layers = pytest.importorskip("timm.layers")
    options = {"act_layer": nn.LeakyReLU, "act_kwargs": {"negative_slope": 0.3}, "drop_layer": nn.Dropout}
    x, results = torch.randn(4, 3, 5, 5, requires_grad=True), []
    for cls in (SyncBatchNormAct2d, timm_layers.BatchNormAct2d):
        torch.manual_seed(1)
        layer = in_mode(cls(3, **options))
        y = layer(x)
        results.append([y, torch.autograd.grad(y.square().sum(), x), layer.act.inplace])
    torch.testing.assert_close(*results)


def test_act_layer_options():
    assert type(SyncBatchNormAct2d(3).act) is nn.ReLU
    assert type(SyncBatchNormAct2d(3, act_layer=nn.GELU).act) is nn.GELU
    assert type(SyncBatchNormAct2d(3, act_layer=nn.Tanh).act) is nn.Tanh
    assert type(SyncBatchNormAct2d(3, apply_act=False).act) is nn.Identity
    assert list(inspect.signature(SyncBatchNormAct2d).parameters)[:2] == ["num_features", "eps"]


@pytest.mark.parametrize(
    ("layer", "shape", "message"),
    [
        (SyncBatchNorm1d(3), (2, 3, 2, 2), r"SyncBatchNorm1d\(3\): expected 2D or 3D input \(got 4D input\)"),
        (SyncBatchNorm2d(3), (2, 3, 2), "expected 4D input"),
        (SyncBatchNorm3d(3), (2, 3, 2), "expected 5D input"),
        (SyncBatchNorm(3), (3,), "expected at least 2D input"),
        (SyncBatchNorm(3), (2, 4), r"expected 3 channels on axis 1, got \[2, 4\]"),
        (SyncBatchNorm(1), (2, 4), "expected 1 channels"),
        (SyncBatchNorm(3, affine=False, track_running_stats=False), (2, 4), "expected 3 channels"),
        (SyncBatchNorm(3, channel_last=True), (2, 3, 4), "expected 3 channels on axis 2"),
    ],
)
def test_a_wrong_shape_is_a_clear_error(in_mode, layer, shape, message):
    with pytest.raises(ValueError, match=message):
        in_mode(layer)(torch.randn(shape))
    assert not layer.num_batches_tracked


def test_other_bad_input(in_mode):
    layer = in_mode(SyncBatchNorm(3))
    layer._sbnconv_path = "stem.bn"
    with pytest.raises(ValueError, match=r"SyncBatchNorm\(3\) 'stem.bn': expected floating-point input"):
        layer(torch.ones(2, 3, dtype=torch.long))
    with pytest.raises(ValueError, match=r"z must have the input's shape \[2, 3\], got \[3, 3\]"):
        layer(torch.ones(2, 3), torch.ones(3, 3))


def test_a_pruned_layer_goes_by_its_tensors(in_mode):
    layer = in_mode(SyncBatchNorm1d(2))
    layer.num_features = 5
    assert layer(torch.randn(4, 2)).shape == (4, 2)


@pytest.mark.parametrize("options", [{}, {"eps_mode": "clamp"}])
def test_one_value_in_one_process_raises_torchs_error(options):
    with pytest.raises(ValueError, match="Expected more than 1 value per channel when training"):
        SyncBatchNorm2d(3, **options)(torch.randn(1, 3, 1, 1))


def test_the_environment_may_be_a_copy(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    layer, x = SyncBatchNorm(3), torch.randn(4, 3)
    assert torch.equal(layer(x), nn.BatchNorm1d(3)(x))
    os.environ["SBNCONV_BACKEND"] = "cudnn"
    with pytest.raises(ValueError, match="SBNCONV_BACKEND"):
        layer(x)


@pytest.mark.parametrize("narrow", [("weight", "bias"), ("running_mean", "running_var")])
def test_parameters_and_buffers_may_differ_in_type(in_mode, narrow):
    layer, x = in_mode(SyncBatchNorm(3)), torch.randn(8, 3).bfloat16()
    for name in narrow:
        getattr(layer, name).data = getattr(layer, name).data.bfloat16()
    twin = in_mode(nn.BatchNorm1d(3))
    assert_close(layer(x), twin(x.float()), "output")
    assert_close(layer.running_var, twin.running_var, "running variance")


def test_bad_settings(monkeypatch):
    with pytest.raises(ValueError, match="eps must not be negative"):
        SyncBatchNorm(3, eps=-1)(torch.randn(2, 3))
    with pytest.raises(ValueError, match="eps_mode must be 'plus' or 'clamp', not 'max'"):
        SyncBatchNorm(3, eps_mode="max")
    with pytest.raises(TypeError, match="process_group must be"):
        SyncBatchNorm(3, process_group="cuda")
    monkeypatch.setenv("SBNCONV_BACKEND", "torch")
    with pytest.raises(RuntimeError, match="the input is on cpu, but z or the layer is on meta"):
        SyncBatchNorm(3, device="meta")(torch.randn(2, 3))
    monkeypatch.setenv("SBNCONV_BACKEND", "cudnn")
    with pytest.raises(ValueError, match="SBNCONV_BACKEND must be auto, torch or triton, not 'cudnn'"):
        SyncBatchNorm(3)(torch.randn(2, 3))
