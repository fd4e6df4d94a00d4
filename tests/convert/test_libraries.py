"""Other libraries' helpers treat a converted model as they treat the original."""

import copy
import importlib.util
import subprocess
import sys

import pytest
import torch
from torch import nn

import sbnconv
from sbnconv import nn as sync
from tests.convert import foreign
from tests.convert.test_live import pickled
from tests.helpers import ROOT, cli_json, load, save

timm = pytest.importorskip("timm")

RELEASED = ROOT / "tests" / "compatibility" / "0.1.0"


class OwnAct(timm.layers.BatchNormAct2d):
    pass


def network():
    model = nn.Sequential(
        nn.Conv2d(3, 4, 1),
        timm.layers.BatchNormAct2d(4, act_layer=nn.SiLU),
        nn.Conv2d(4, 4, 1),
        nn.SyncBatchNorm(4),
        nn.Conv2d(4, 4, 1),
        timm.layers.convert_sync_batchnorm(timm.layers.BatchNormAct2d(4)),
        nn.Conv2d(4, 4, 1),
        nn.BatchNorm2d(4),
    )
    model(images())
    return model


def images():
    return torch.randn(4, 3, 8, 8) * 2 + 1


@pytest.fixture(params=["live", "pickled", "copied", "file"])
def pair(request, tmp_path):
    """A model, and its conversion by each route."""
    original = network()
    if request.param == "file":
        cli_json("convert", save(original, tmp_path / "in.pt"))
        return original, load(tmp_path / "in.sync.pt")
    carry = {"live": lambda model: model, "pickled": pickled, "copied": copy.deepcopy}[request.param]
    return original, carry(sbnconv.convert(copy.deepcopy(original)))


def assert_alike(original, converted):
    """In a training step, and then in eval."""
    x = images()
    for training in (True, False):
        torch.testing.assert_close(converted.train(training)(x), original.train(training)(x))
    torch.testing.assert_close(converted.state_dict(), original.state_dict())


def test_timms_freeze_and_unfreeze(pair):
    for step in (timm.utils.freeze, timm.utils.unfreeze):
        for model in pair:
            step(model)
        assert [type(layer) for layer in pair[1]] == [type(layer) for layer in pair[0]]
        assert_alike(*pair)


def test_timms_converter(pair):
    reference = sbnconv.convert(pair[0], "torch-sync")
    assert_alike(reference, timm.layers.convert_sync_batchnorm(pair[1]))


def test_timms_moving_average(pair):
    averages, x = [timm.utils.ModelEmaV3(model, decay=0.5) for model in pair], images()
    for model, average in zip(pair, averages, strict=True):
        model(x)
        average.update(model)
    assert_alike(*(average.module for average in averages))


def test_torchs_update_bn(pair):
    batches = [images(), images()]
    averaged = [torch.optim.swa_utils.AveragedModel(model) for model in pair]
    for model in averaged:
        torch.optim.swa_utils.update_bn(batches, model)
    assert_alike(*averaged)


def test_fvcores_precise_bn(pair):
    precise_bn = pytest.importorskip("fvcore.nn.precise_bn")
    batches = [images(), images()]
    for model in pair:
        assert len(precise_bn.get_bn_modules(model)) == 4
        precise_bn.update_bn_stats(model, batches, 2)
    assert_alike(*pair)


@pytest.mark.slow
@pytest.mark.parametrize("train_bn", [False, True])
def test_lightnings_fine_tuning(pair, train_bn):
    finetuning = pytest.importorskip("lightning.pytorch.callbacks").BaseFinetuning
    for step in (lambda model: finetuning.freeze(model, train_bn), finetuning.make_trainable):
        for model in pair:
            step(model)
        flags = [[parameter.requires_grad for parameter in model.parameters()] for model in pair]
        assert flags[0] == flags[1]
        assert_alike(*pair)


@pytest.mark.slow
def test_transformers_timm_backbone():
    transformers = pytest.importorskip("transformers")
    config = transformers.TimmBackboneConfig(backbone="test_efficientnet", use_pretrained_backbone=False)
    original, x = transformers.TimmBackbone(config), torch.randn(8, 3, 32, 32)
    torch.optim.swa_utils.update_bn([x], original)
    converted = sbnconv.convert(copy.deepcopy(original))
    converted.freeze_batch_norm_2d()
    expected = original.eval()(x).feature_maps
    torch.testing.assert_close(converted.train()(x).feature_maps, expected, atol=1e-3, rtol=1e-3)


def test_a_subclass_of_timms_layer_and_one_built_directly():
    model = nn.Sequential(sbnconv.convert(OwnAct(3)), sync.SyncBatchNormAct2d(3, act_layer=nn.Tanh)).eval()
    x = images()
    for each in (pickled(model), copy.deepcopy(model)):
        timm.utils.freeze(each)
        assert {type(layer) for layer in each} == {timm.layers.FrozenBatchNormAct2d}
        torch.testing.assert_close(each(x), model(x))


@pytest.mark.parametrize("option", ["fuse_relu", "channel_last"])
def test_timms_freeze_never_replaces_a_fused_layer_with_one_that_is_not(option):
    with foreign.installed() as define:
        converted = sbnconv.convert(foreign.apex(define, 3, **{option: True}))
    model = pickled(nn.Sequential(converted, sync.SyncBatchNorm(3, **{option: True})))
    timm.utils.freeze(model)
    assert [type(layer) for layer in model] == [sync.SyncBatchNorm] * 2


@pytest.mark.parametrize("name", ["by_file.pt", "live.pt"])
def test_files_of_the_first_release(name):
    layers = load(RELEASED / name).module
    assert isinstance(layers["act"], timm.layers.BatchNormAct2d)
    assert isinstance(layers["any"], sync.SyncBatchNorm)
    x = images()
    expected = [layers[key](x) for key in ("act", "any")]
    timm.utils.freeze(layers)
    torch.testing.assert_close([layers.train()[key](x) for key in ("act", "any")], expected)


LOAD_FIRST = f"""
import sys, torch, sbnconv.nn
assert "timm" not in sys.modules
if sys.argv[1] == "without":
    sys.modules["timm"] = None
layer = torch.load({str(RELEASED / "live.pt")!r}, weights_only=False).module["act"]
x = torch.randn(2, 3, 2, 2)
expected = torch.nn.functional.silu(torch.nn.BatchNorm2d.forward(layer, x))
if sys.argv[1] == "with":
    import timm
    layer = timm.layers.freeze_batch_norm_2d(layer)
torch.testing.assert_close(layer(x), expected)
"""


@pytest.mark.slow
@pytest.mark.parametrize("timm_is", ["with", "without"])
def test_a_file_is_loaded_before_timm_is_imported_or_without_it(timm_is):
    subprocess.run([sys.executable, "-c", LOAD_FIRST, timm_is], check=True, timeout=300)


def block():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU())
    model(images())
    return model


def test_torchs_fusers():
    from torch.fx.experimental.optimization import fuse

    model, x = sbnconv.convert(block()).eval(), images()
    expected = model(x)
    torch.testing.assert_close(nn.utils.fuse_conv_bn_eval(model[0], model[1])(x).relu(), expected)
    # This one goes by exact type, so it fuses only after the way back.
    torch.testing.assert_close(fuse(model)(x), expected)
    fused = fuse(sbnconv.convert(model, "plain"))
    assert not any(isinstance(module, nn.BatchNorm2d) for module in fused.modules())
    torch.testing.assert_close(fused(x), expected)


@pytest.mark.skipif(not importlib.util.find_spec("torch.ao.quantization"), reason="torch no longer has it")
@pytest.mark.filterwarnings("ignore")
def test_quantization_aware_training_in_the_order_that_the_guide_gives():
    from torch.ao import quantization

    def prepared(model):
        model = quantization.fuse_modules_qat(model, [["0", "1", "2"]])
        model.qconfig = quantization.get_default_qat_qconfig()
        return quantization.prepare_qat(model)

    with pytest.raises(AssertionError, match="did not find fuser method"):
        prepared(sbnconv.convert(block()))
    original = prepared(block())
    converted = sbnconv.convert(copy.deepcopy(original))
    assert type(converted[0].bn) is sync.SyncBatchNorm2d
    assert_alike(original, converted)
    results = [
        quantization.convert(model.eval())[0] for model in (original, sbnconv.convert(converted, "plain"))
    ]
    assert torch.equal(*(result.weight().dequantize() for result in results))
