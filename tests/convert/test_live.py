import contextlib
import copy
import io
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import sbnconv
from sbnconv import SbnconvError
from sbnconv import nn as sync
from tests.convert import foreign
from tests.equality import assert_same
from tests.helpers import SAMPLES, load

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def sample():
    return load(SAMPLES / "shapes.pt")


def classes(model):
    return [type(m) for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]


def pickled(model):
    buffer = io.BytesIO()
    torch.save(model, buffer)
    return load(io.BytesIO(buffer.getvalue()))


@pytest.mark.parametrize("route", [("sync",), ("torch-sync",), ("sync", "sync", "torch-sync", "sync")])
@pytest.mark.parametrize("training", [True, False])
def test_there_and_back_is_bit_identical_and_restores_everything(route, training):
    model, original = sample().train(training), sample().train(training)
    images = torch.randn(4, 3, 32, 32)
    for to in route:
        assert sbnconv.convert(model, to) is model
    expected = [sync.SyncBatchNorm2d] * 3 + [sync.SyncBatchNorm1d]
    assert classes(model) == (expected if route[-1] == "sync" else [nn.SyncBatchNorm] * 4)
    assert torch.equal(model(images), original(images))
    assert_same(original, sbnconv.convert(model, "plain"))


def test_objects_hooks_pruning_and_an_existing_optimizer_keep_working():
    shared = nn.BatchNorm1d(4)
    model = nn.Sequential(nn.Linear(4, 4), shared, nn.Tanh(), shared, nn.BatchNorm1d(4).eval())
    model[4].bias.requires_grad_(False)
    shared.register_forward_hook(lambda _module, _args, output: output * 2)
    reference = copy.deepcopy(model)
    batch = torch.randn(8, 4)
    for each in (model, reference):
        prune.custom_from_mask(each[1], "weight", torch.tensor([1, 0, 1, 1]))
        optimizer = torch.optim.SGD(each.parameters(), lr=0.1)
        if each is model:
            sbnconv.convert(model)
        for _ in range(2):
            each(batch).pow(3).sum().backward()
            optimizer.step()
    assert model[1] is model[3] is shared
    assert type(shared) is sync.SyncBatchNorm1d
    assert_same(reference.state_dict(), model.state_dict())


def test_a_bare_meta_half_layer_converts_and_instance_norm_does_not():
    layer = sbnconv.convert(nn.BatchNorm3d(2, device="meta", dtype=torch.half))
    assert (type(layer), layer.weight.is_meta, layer.weight.dtype) == (sync.SyncBatchNorm3d, True, torch.half)
    model = sbnconv.convert(nn.Sequential(nn.InstanceNorm2d(2, track_running_stats=True), nn.BatchNorm2d(2)))
    assert [type(m) for m in model] == [nn.InstanceNorm2d, sync.SyncBatchNorm2d]


def test_timm_layers_keep_their_activation():
    layers = pytest.importorskip("timm.layers")
    model = nn.Sequential(layers.BatchNormAct2d(3, act_layer=nn.SiLU))
    original, images = copy.deepcopy(model), torch.randn(4, 3, 5, 5)
    for to, cls in [("sync", sync.SyncBatchNormAct2d), ("torch-sync", layers.SyncBatchNormAct)]:
        assert type(sbnconv.convert(model, to)[0]) is cls
        assert torch.equal(model(images), original(images))
    assert_same(original, sbnconv.convert(model, "plain"))


@pytest.mark.slow
def test_wrappers_stay_and_data_parallel_follows_its_layers():
    wrapped = nn.DataParallel(sample())
    original = copy.deepcopy(wrapped)
    assert type(sbnconv.convert(wrapped)) is sync.DataParallel
    assert type(sbnconv.convert(wrapped, "plain", exclude="head")) is sync.DataParallel
    assert_same(original, sbnconv.convert(wrapped, "plain"))

    compiled, images = torch.compile(sample(), backend="eager"), torch.randn(2, 3, 32, 32)
    before = compiled(images)
    assert classes(sbnconv.convert(compiled))[0] is sync.SyncBatchNorm2d
    assert torch.equal(compiled(images), before)


class Tweaked(nn.BatchNorm2d):
    def __init__(self, channels):
        super().__init__(channels, momentum=0.3)

    def scale(self):
        return self.weight.sum()


class Shifted(nn.BatchNorm2d):
    def forward(self, input):
        return nn.BatchNorm2d.forward(self, input) + 1


class AcceptsAnything(nn.BatchNorm2d):
    def _check_input_dim(self, input):
        pass


class PresetSync(nn.SyncBatchNorm):
    def __init__(self, channels):
        super().__init__(channels, eps=1e-3)


def test_a_subclass_with_the_stock_forward_converts_and_keeps_its_methods():
    model, original, images = Tweaked(3), Tweaked(3), torch.randn(4, 3, 5, 5)
    sbnconv.convert(model)
    for each in (model, pickled(model), copy.deepcopy(model)):
        assert isinstance(each, sync.SyncBatchNorm2d)
        assert isinstance(each, Tweaked)
        assert each.scale() == 3
    assert torch.equal(model(images), original(images))
    assert_same(original, sbnconv.convert(pickled(model), "plain"))


def test_subclasses_of_other_shapes():
    assert sbnconv.convert(AcceptsAnything(3))(torch.randn(4, 3)).shape == (4, 3)
    layer = sbnconv.convert(PresetSync(3))
    assert (type(layer), layer.eps) == (sync.SyncBatchNormNd, 1e-3)


def test_a_parametrization_survives_and_can_still_be_removed():
    layer = parametrize.register_parametrization(nn.BatchNorm1d(3), "weight", nn.Softplus())
    batch = torch.randn(5, 3)
    before = layer(batch)
    assert isinstance(sbnconv.convert(layer), sync.SyncBatchNorm1d)
    assert torch.equal(layer(batch), before)
    assert type(parametrize.remove_parametrizations(layer, "weight")) is sync.SyncBatchNorm1d


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_one_warning_names_every_kept_layer_with_its_reason():
    ops = pytest.importorskip("torchvision.ops")
    patched = nn.BatchNorm2d(2)
    patched.forward = torch.relu
    with foreign.installed() as define:
        abn = define("inplace_abn.abn.InPlaceABN", nn.BatchNorm2d)(2)
    kept = {
        "frozen": (ops.FrozenBatchNorm2d(2), "it is frozen"),
        "lazy": (nn.LazyBatchNorm2d(), "it is lazy"),
        "scripted": (torch.jit.script(nn.BatchNorm2d(2)), "it is compiled TorchScript"),
        "abn": (abn, "inplace_abn has an activation"),
        "own": (Shifted(2), "Shifted has a forward of its own"),
        "patched": (patched, "its forward has been replaced"),
        "clash": (
            foreign.with_attributes(nn.BatchNorm2d(2), fuse_relu=True),
            "its own attribute `fuse_relu`",
        ),
    }
    model = nn.ModuleDict({name: layer for name, (layer, _) in kept.items()} | {"fine": nn.BatchNorm2d(2)})
    model.hidden = [nn.BatchNorm2d(2)]
    before = {name: type(model[name]) for name in kept}
    with pytest.warns(UserWarning, match="hidden.0") as caught:
        sbnconv.convert(model)
    [warning] = caught
    assert warning.filename == __file__
    for name, (_, reason) in kept.items():
        assert f"{name}: {reason}" in str(warning.message)
    assert "hidden.0: it is held in a plain attribute" in str(warning.message)
    assert {name: type(model[name]) for name in kept} == before
    assert type(model["fine"]) is sync.SyncBatchNorm2d


def test_converting_nothing_is_said():
    with pytest.warns(UserWarning, match="converted nothing"):
        sbnconv.convert(nn.Linear(2, 2))


def test_plain_never_guesses_a_rank():
    model = nn.SyncBatchNorm.convert_sync_batchnorm(sample())
    with pytest.raises(SbnconvError, match=r"4 layers \(stem.bn, .*example_inputs"):
        sbnconv.convert(model, "plain")
    with pytest.raises(SbnconvError, match="does not run on the example"):
        sbnconv.convert(model, "plain", example_inputs=torch.randn(1, 5, 32, 32))
    assert classes(model) == [nn.SyncBatchNorm] * 4


class WithAuxiliaryHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.aux, self.unused, self.both = (nn.SyncBatchNorm(3) for _ in range(4))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, images):
        self.calls += 1
        features = self.both(nn.functional.dropout(self.main(images.relu_()), training=self.training))
        self.both(features.mean((2, 3)))
        return self.aux(features.mean((2, 3))) if self.training else features


def test_the_example_finds_ranks_and_disturbs_nothing():
    model, images = WithAuxiliaryHead(), torch.randn(2, 3, 4, 4)
    model.main.eval()
    before = copy.deepcopy((model.state_dict(), images, torch.get_rng_state()))
    with pytest.warns(UserWarning, match="(?s)unused: .* reaches the layer.*both: .* 2 and 4 dimensions"):
        sbnconv.convert(model, "plain", example_inputs=(images,))
    assert classes(model) == [nn.BatchNorm2d, nn.BatchNorm1d, nn.SyncBatchNorm, nn.SyncBatchNorm]
    assert_same(before, (model.state_dict(), images, torch.get_rng_state()))
    assert [m.training for m in model.modules()] == [True, False, True, True, True]
    assert not any(m._forward_pre_hooks for m in model.modules())


class RemembersItsInput(nn.Module):
    def __init__(self):
        super().__init__()
        self.bn, self.mask, self.shapes = nn.SyncBatchNorm(3), None, {}

    def forward(self, images):
        if self.mask is None:
            self.mask = torch.rand(images.shape[2:])
        self.shapes[images.shape] = self.last_size = images.shape[-1]
        return self.bn(images) * self.mask


@pytest.mark.parametrize("channels", [3, 5], ids=["runs", "fails"])
def test_the_example_leaves_no_cached_attribute_and_draws_no_random_number(channels):
    model, example = RemembersItsInput(), torch.randn(2, channels, 4, 4)
    random_state = torch.get_rng_state()
    with contextlib.nullcontext() if channels == 3 else pytest.raises(SbnconvError):
        sbnconv.convert(model, "plain", example_inputs=example)
    assert (model.mask, model.shapes, hasattr(model, "last_size")) == (None, {}, False)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert model(torch.randn(2, 3, 9, 9)).shape == (2, 3, 9, 9)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.bn = sync.SyncBatchNorm(3)

    def forward(self, x):
        return self.bn(x, z=x)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: sync.SyncBatchNorm(3, fuse_relu=True), "ReLU"),
        (lambda: sync.SyncBatchNorm(3, channel_last=True), "last axis"),
        (Residual, "residual"),
    ],
)
@pytest.mark.parametrize("to", ["plain", "torch-sync"])
def test_a_fused_layer_never_becomes_one_that_computes_something_else(make, reason, to):
    model = make()
    with pytest.warns(UserWarning, match=reason):
        sbnconv.convert(model, to, example_inputs=torch.randn(2, 3, 3))
    assert classes(model) == [sync.SyncBatchNorm]


def test_patterns_match_layers_their_parents_and_every_alias():
    model = nn.DataParallel(sample())
    model.module.alias = model.module.block1.bn
    sbnconv.convert(model, include=["block*", "module.head.bn"], exclude="alias")
    assert classes(model) == [nn.BatchNorm2d, nn.BatchNorm2d, sync.SyncBatchNorm2d, sync.SyncBatchNorm1d]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"include": ["stem", "stme"]}, "'stme' matches no BatchNorm layer"),
        ({"exclude": "stem.conv"}, "matches no BatchNorm layer"),
        ({"freeze": nn.ReLU()}, "chosen by name"),
        ({"include": nn.Sequential(nn.ReLU())}, "chosen by name"),
        ({"to": "synch"}, "Choose sync, plain or torch-sync"),
        ({"eps_mode": "max"}, "Choose plus or clamp"),
        ({"to": "torch-sync", "eps_mode": "clamp"}, "only the bundled layers"),
    ],
)
def test_a_bad_call_changes_nothing(arguments, message):
    model = sample()
    with pytest.raises(SbnconvError, match=message):
        sbnconv.convert(model, **arguments)
    assert_same(sample(), model)


def test_a_state_dict_is_explained():
    with pytest.raises(SbnconvError, match="loads into either kind"):
        sbnconv.convert(sample().state_dict())


def test_eps_mode_changes_only_when_asked():
    layer = sbnconv.convert(nn.BatchNorm1d(2), eps_mode="clamp")
    assert sbnconv.convert(layer).eps_mode == "clamp"
    assert sbnconv.convert(layer, eps_mode="plus").eps_mode == "plus"


def test_under_warnings_as_errors_the_model_is_left_whole():
    model = nn.Sequential(nn.BatchNorm2d(2), Shifted(2))
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning):
        sbnconv.convert(model)
    assert classes(model) == [nn.BatchNorm2d, Shifted]


def test_keyword_examples_are_not_altered():
    example = -torch.ones(2, 3)
    model = nn.Sequential(nn.ReLU(inplace=True), nn.SyncBatchNorm(3))
    sbnconv.convert(model, "plain", example_inputs={"input": example})
    assert torch.equal(example, -torch.ones(2, 3))
