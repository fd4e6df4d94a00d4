import copy
import functools

import pytest
import torch
from torch import nn

import sbnconv
from sbnconv import SbnconvError
from sbnconv import nn as sync
from sbnconv._layers import Contents, find_layers
from tests.convert import foreign
from tests.convert.test_live import Tweaked, pickled, sample
from tests.equality import assert_same
from tests.helpers import SAMPLES, cli_error, cli_json, load, save

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

LAYERS = [
    (sync.SyncBatchNorm1d, (6, 3)),
    (sync.SyncBatchNorm2d, (4, 3, 2, 2)),
    (sync.SyncBatchNorm3d, (4, 3, 2, 2, 2)),
    (sync.SyncBatchNormAct2d, (4, 3, 2, 2)),
    (sync.SyncBatchNorm, (4, 3, 2)),
    (functools.partial(sync.SyncBatchNorm, channel_last=True, fuse_relu=True), (4, 2, 3)),
]


def frozen_names(model):
    return [name for name, module in model.named_modules() if getattr(module, "frozen", False)]


def with_statistics(layer):
    layer.running_mean.uniform_(-1, 1)
    layer.running_var.uniform_(0.5, 2)
    return layer


@pytest.mark.parametrize(("make", "shape"), LAYERS)
def test_a_frozen_layer_trains_as_one_in_eval_does(make, shape):
    assert make(3).frozen is False
    layer, reference = with_statistics(make(3, frozen=True)).train(), make(3).eval()
    reference.load_state_dict(layer.state_dict())
    x, results = torch.randn(shape, requires_grad=True), []
    for each in (layer, reference):
        y = each(x)
        gradients = torch.autograd.grad(y.square().sum(), [x, each.weight, each.bias])
        results.append([y, gradients, each.state_dict()])
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert layer.training
    assert "frozen=True" in repr(layer)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "carry", [pickled, copy.deepcopy, torch.jit.script, torch.fx.symbolic_trace], ids=lambda f: f.__name__
)
@pytest.mark.parametrize("cls", [sync.SyncBatchNorm2d, sync.SyncBatchNormAct2d, sync.SyncBatchNorm])
def test_it_stays_frozen(carry, cls):
    model, x = nn.Sequential(with_statistics(cls(3, frozen=True))), torch.randn(4, 3, 2, 2)
    expected, state = model.eval()(x), copy.deepcopy(model.state_dict())
    carried = carry(model).train()
    assert torch.equal(carried(x), expected)
    torch.testing.assert_close(dict(carried.state_dict()), dict(state), rtol=0, atol=0)
    assert [layer.is_frozen for layer in find_layers({"": carried})] == [True]


def test_freezing_by_name_and_undoing_it():
    model, images = sample().train(), torch.randn(4, 3, 32, 32)
    model.stem.bn.bias.requires_grad_(False)
    sbnconv.convert(model, freeze=["stem", "block*"], include="*")
    assert frozen_names(model) == ["stem.bn", "block1.bn", "block2.bn"]
    assert [p.requires_grad for p in model.stem.bn.parameters()] == [True, False]
    assert frozen_names(sbnconv.convert(model)) == ["stem.bn", "block1.bn", "block2.bn"]
    assert frozen_names(sbnconv.convert(model, freeze=False, exclude="stem")) == ["stem.bn"]
    assert len(frozen_names(sbnconv.convert(model, "same", freeze=True))) == 4
    model.head.bn.frozen = False
    before = copy.deepcopy(model.state_dict())
    model(images)
    moved = {key for key, value in model.state_dict().items() if not torch.equal(value, before[key])}
    assert moved == {"head.bn.running_mean", "head.bn.running_var", "head.bn.num_batches_tracked"}


def test_a_subclass_freezes_and_stays_itself():
    layer = sbnconv.convert(sbnconv.convert(Tweaked(3)), freeze=True)
    assert (pickled(layer).frozen, layer.scale()) == (True, 3)


@pytest.mark.parametrize("to", ["plain", "torch-sync"])
def test_going_to_a_class_that_cannot_stay_frozen_says_so(tmp_path, to):
    model = sbnconv.convert(sample(), freeze="stem")
    notes = cli_json("convert", save(model, tmp_path / "in.pt"), "--to", to)["notes"]
    assert notes[0].startswith("stem.bn: it is no longer frozen")
    with pytest.warns(UserWarning, match="stem.bn: it is no longer frozen"):
        sbnconv.convert(model, to)
    assert_same(sample(), sbnconv.convert(model, "plain"))


def test_saying_that_it_may_thaw_silences_the_warning():
    assert_same(sample(), sbnconv.convert(sbnconv.convert(sample(), freeze=True), "plain", freeze=False))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"freeze": "stme"}, "the freeze pattern 'stme' matches no"),
        ({"freeze": "stem", "to": "plain"}, "only the bundled layers can be frozen"),
        ({"freeze": "stem", "to": "same"}, "freeze would freeze nothing. stem.bn: .* only the bundled"),
        ({"freeze": "stem", "exclude": "stem"}, "freeze would freeze nothing. .*excluded by stem"),
        ({"freeze": "stem", "include": "head"}, r"no include pattern"),
    ],
)
def test_a_freeze_that_cannot_happen_changes_nothing(arguments, message):
    model = sample()
    with pytest.raises(SbnconvError, match=message):
        sbnconv.convert(model, **arguments)
    assert_same(sample(), model)


def test_a_layer_without_statistics_cannot_be_frozen():
    with pytest.raises(ValueError, match="track_running_stats"):
        sync.SyncBatchNorm1d(3, track_running_stats=False, frozen=True)
    model = nn.Sequential(nn.BatchNorm1d(3), nn.BatchNorm1d(3, track_running_stats=False))
    with pytest.warns(UserWarning, match="1: it cannot be frozen, because it has no running statistics"):
        sbnconv.convert(model, freeze="*")
    assert frozen_names(model) == ["0"]
    model[1].frozen = True
    with pytest.raises(RuntimeError, match="frozen, but has no running statistics"):
        model(torch.randn(4, 3))


def test_a_users_own_frozen_attribute_never_freezes_a_layer_unasked():
    layer = foreign.with_attributes(nn.BatchNorm1d(3), frozen=True)
    with pytest.warns(UserWarning, match="its own attribute `frozen`"):
        assert type(sbnconv.convert(layer)) is nn.BatchNorm1d
    assert sbnconv.convert(layer, freeze=False).frozen is False


def test_only_starting_afresh_resets_frozen_statistics():
    layer = with_statistics(sync.SyncBatchNorm1d(3, frozen=True))
    state = copy.deepcopy(layer.state_dict())
    torch.optim.swa_utils.update_bn([torch.randn(8, 3)], layer)
    assert_same(state, copy.deepcopy(layer.state_dict()))
    layer.reset_parameters()
    torch.testing.assert_close(layer.state_dict(), nn.BatchNorm1d(3).state_dict())


def test_the_command_freezes_with_or_without_converting(tmp_path):
    out = tmp_path / "out.pt"
    report = cli_json("convert", SAMPLES / "shapes.pt", "--freeze", "stem", "-o", out)
    assert report["layers"][0]["reason"] == "to sbnconv.nn.SyncBatchNorm2d, frozen"
    assert_same(sbnconv.convert(sample(), freeze="stem"), load(out))
    report = cli_json("convert", out, "--to", "same", "--freeze", "stem", "--freeze", "head")
    assert [layer["action"] for layer in report["layers"]] == ["kept", "kept", "kept", "converted"]
    assert frozen_names(load(tmp_path / "out.same.pt")) == ["stem.bn", "head.bn"]


def test_weights_are_frozen_only_in_a_model(tmp_path):
    weights, out = SAMPLES / "shapes_ddp.pt", tmp_path / "out.pt"
    assert "--model" in cli_error("convert", weights, "--freeze", "stem", "-o", out)
    cli_json("convert", weights, "--freeze", "stem", "-o", out, "--model", f"{SAMPLES / 'shapes.py'}:build")
    assert frozen_names(load(out)) == ["stem.bn"]


def test_every_way_of_freezing_is_recognised_live_and_in_a_file(tmp_path):
    ops = pytest.importorskip("torchvision.ops")
    frozen = [
        sync.SyncBatchNorm2d(2, frozen=True),
        ops.FrozenBatchNorm2d(2),
        foreign.with_attributes(nn.BatchNorm2d(2), track_running_stats=False),
    ]
    others = [
        sync.SyncBatchNorm2d(2),
        nn.BatchNorm2d(2, track_running_stats=False),
        foreign.with_attributes(nn.BatchNorm2d(2), frozen=True),
    ]
    model = nn.Sequential(*frozen, *others)
    for layers in (find_layers({"": model}), Contents(save(model, tmp_path / "in.pt")).layers):
        assert [layer.is_frozen for layer in layers] == [True] * 3 + [False] * 3
