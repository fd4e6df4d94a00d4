"""A converted layer takes every input that its original took, and computes the same."""

import pytest
import torch
from torch import nn

import sbnconv
from sbnconv import SbnconvError
from sbnconv import nn as sync
from sbnconv._layers import Contents, find_layers
from tests.convert import foreign
from tests.convert.test_live import Residual, Shifted, Tweaked, pickled
from tests.helpers import cli_json, load, save

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:(?s).*([Ee]val is unchanged|horovod)")

# Each with the dimensions of an input. Any that is not installed is skipped.
REAL = {
    "mmengine.utils.dl_utils.parrots_wrapper.SyncBatchNorm": 3,
    "mmcv.ops.sync_bn.SyncBatchNorm": 4,
    "mmdet3d.models.layers.norm.NaiveSyncBatchNorm1d": 2,
    "mmdet3d.models.layers.norm.NaiveSyncBatchNorm2d": 4,
    "pytorchvideo.layers.batch_norm.NaiveSyncBatchNorm1d": 3,
    "pytorchvideo.layers.batch_norm.NaiveSyncBatchNorm2d": 4,
    "pytorchvideo.layers.batch_norm.NaiveSyncBatchNorm3d": 5,
    "encoding.nn.syncbn.SyncBatchNorm": 4,
    "encoding.nn.syncbn.BatchNorm1d": 5,
    "fairscale.experimental.nn.sync_batchnorm.SyncBatchNorm": 4,
}
PLAIN = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}


def trained(layer):
    for tensor in layer.state_dict().values():
        tensor.copy_(torch.rand(tensor.shape) + 1)
    return layer.eval()


def batch(ndim):
    return torch.randn(4, 3, *[2] * (ndim - 2))


@pytest.fixture
def _one_rank():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.usefixtures("_one_rank")
@pytest.mark.filterwarnings("ignore:encoding.nn")
@pytest.mark.parametrize("path", REAL)
def test_the_table_is_true_of_the_real_class(path):
    x = batch(REAL[path])
    with foreign.real(path) as cls:
        layer = trained(cls(num_features=3))
        expected = layer(x)
    assert [each.synchronised for each in find_layers({"": layer})] == [True]
    sbnconv.convert(layer)
    assert type(layer).__module__ == "sbnconv.nn"
    assert torch.equal(pickled(layer)(x), expected)
    sbnconv.convert(layer, "plain", example_inputs=x)
    assert type(layer) is PLAIN[x.dim()]
    assert vars(layer).keys() == vars(nn.BatchNorm2d(3)).keys()
    assert torch.equal(layer(x), expected)


def test_an_activation_inside_pytorch_encodings_layer_is_not_lost():
    with foreign.installed() as define:
        layer = foreign.with_attributes(foreign.LAYERS["encoding"](define, 3), activation="leaky_relu")
    with pytest.warns(UserWarning, match="PyTorch-Encoding runs an activation inside it"):
        assert type(sbnconv.convert(layer)).__module__ == "encoding.nn.syncbn"


def test_pytorchvideos_local_groups_are_mentioned(tmp_path):
    with foreign.installed() as define:
        layer = foreign.LAYERS["pytorchvideo"](define, 3)
        path = save(foreign.with_attributes(layer, global_sync=False, num_sync_devices=4), tmp_path / "in.pt")
    assert any("make_process_group" in note for note in cli_json("convert", path)["notes"])


@pytest.mark.slow
@pytest.mark.parametrize("route", [("sync",), ("torch-sync", "sync")])
@pytest.mark.parametrize("example", [None, batch(4)], ids=["unseen", "seen"])
@pytest.mark.parametrize("family", ["vacancy", "fairscale", "apex", "horovod", "openmmlab", "encoding"])
def test_a_layer_that_took_any_number_of_dimensions_still_does(family, example, route):
    with foreign.installed() as define:
        layer = foreign.LAYERS[family](define, 3)
    if family == "apex" and "torch-sync" in route:  # It might be given a residual.
        example = batch(4)
    for to in route:
        sbnconv.convert(layer, to, example_inputs=example)
    for ndim, plain in PLAIN.items():
        x = batch(ndim)
        assert torch.equal(pickled(layer)(x), plain(3)(x))


def test_a_layer_that_checked_its_dimensions_still_does():
    layer = sbnconv.convert(sbnconv.convert(nn.BatchNorm2d(3), "torch-sync"))
    with pytest.raises(ValueError, match="expected 4D input"):
        layer(batch(2))


def test_convert_warns_where_training_will_differ():
    with foreign.installed() as define:
        warned, unchanged = foreign.vacancy(define, 3), foreign.vacancy(define, 3)
    with pytest.warns(UserWarning, match='eps_mode="clamp"'):
        sbnconv.convert(warned)
    assert sbnconv.convert(unchanged, eps_mode="clamp").eps_mode == "clamp"


@pytest.mark.parametrize("route", [(), ("sync",), ("torch-sync",)])
@pytest.mark.parametrize(
    ("before", "ndim", "name_agrees"),
    [
        (lambda: [nn.Conv2d(3, 3, 1), nn.ReLU()], 4, True),
        (lambda: [nn.Conv3d(3, 3, 1)], 5, False),
        (lambda: [nn.Conv2d(3, 3, 1), nn.Flatten(2)], 4, False),
        (lambda: [nn.Linear(3, 3)], 2, False),
        (list, 3, False),
    ],
    ids=["conv2d", "conv3d", "flatten", "linear", "nothing"],
)
def test_an_unchecked_2d_is_believed_only_after_a_2d_convolution(tmp_path, route, before, ndim, name_agrees):
    with foreign.installed() as define:
        model, x = nn.Sequential(*before(), trained(foreign.vacancy(define, 3))), batch(ndim)
        expected = model(x)
        for to in route:
            sbnconv.convert(model, to)
        path = save(model, tmp_path / "in.pt")
        report = cli_json("convert", path, "--to", "plain", "-o", tmp_path / "out.pt")
        assert torch.equal(load(tmp_path / "out.pt")(x), expected)
    assert report["layers"][0]["action"] == ("converted" if name_agrees else "kept")
    assert ("layer-differs" in report["note_codes"]) == name_agrees
    assert type(sbnconv.convert(model, "plain", example_inputs=x)[-1]) is PLAIN[expected.dim()]
    assert torch.equal(model(x), expected)


def test_fairscales_layer_is_not_taken_for_the_2d_class_that_it_derives_from():
    with foreign.installed() as define:
        model = nn.Sequential(nn.Conv2d(3, 3, 1), foreign.LAYERS["fairscale"](define, 3))
    with pytest.raises(SbnconvError, match="example_inputs"):
        sbnconv.convert(model, "plain")


@pytest.mark.parametrize("to", ["plain", "torch-sync"])
@pytest.mark.parametrize("origin", ["bundled", "apex", "converted apex"])
def test_a_layer_that_may_be_given_a_residual_needs_an_input(tmp_path, origin, to):
    model = Residual()
    with foreign.installed() as define:
        if origin != "bundled":
            model.bn = foreign.apex(define, 3)
        if origin == "converted apex":
            sbnconv.convert(model)
        path, before = save(model, tmp_path / "in.pt"), type(model.bn)
    assert cli_json("convert", path, "--to", to, status=2)["question"]["options"] == ["--input"]
    with pytest.raises(SbnconvError, match="example_inputs"):
        sbnconv.convert(model, to)
    model.forward = torch.relu  # The example now misses the layer.
    with pytest.warns(UserWarning, match="reaches the layer"):
        sbnconv.convert(model, to, example_inputs=batch(4))
    assert type(model.bn) is before


@pytest.mark.parametrize("family", ["apex-python", "horovod", "openmmlab"])
def test_a_layer_whose_original_took_no_residual_needs_no_input(family):
    with foreign.installed() as define:
        layer = foreign.LAYERS[family](define, 3)
    assert type(sbnconv.convert(pickled(sbnconv.convert(layer)), "torch-sync")) is nn.SyncBatchNorm


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("fuse_relu", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_apex_fuses_only_where_channels_are_last(tmp_path, fuse_relu, training):
    with foreign.installed() as define:
        layer = foreign.apex(define, 3, fuse_relu=fuse_relu).train(training)
        cli_json("convert", save(layer, tmp_path / "in.pt"))
    converted = [sbnconv.convert(layer), load(tmp_path / "in.sync.pt")]
    for each in converted if training else [*converted, torch.jit.script(layer)]:
        x, z = batch(4), batch(4)
        assert torch.equal(each(x, z), nn.BatchNorm2d(3).train(training)(x))
        x, z = batch(2), batch(2)
        fused = nn.BatchNorm1d(3).train(training)(x) + z
        assert torch.equal(each(x, z), fused.relu() if fuse_relu else fused)


def test_apexs_relu_stops_plain_only_where_it_is_applied():
    with foreign.installed() as define:
        idle, applied, unseen = (foreign.apex(define, 3, fuse_relu=True) for _ in range(3))
    assert type(sbnconv.convert(idle, "plain", example_inputs=batch(4))) is nn.BatchNorm2d
    for layer, example in ((applied, batch(2)), (unseen, None)):
        with pytest.warns(UserWarning, match="a ReLU to input with two dimensions"):
            sbnconv.convert(layer, "plain", example_inputs=example)


def test_an_unknown_subclass_is_not_called_plain_or_unsynchronised(tmp_path):
    patched = foreign.with_attributes(nn.BatchNorm2d(2), forward=torch.relu)
    model = nn.Sequential(Shifted(2), patched, Tweaked(2), nn.BatchNorm2d(2), sync.SyncBatchNorm2d(2))
    assert [layer.synchronised for layer in find_layers({"": model})] == [None, None, False, False, True]
    layers = Contents(save(model, tmp_path / "in.pt")).layers
    assert [layer.synchronised for layer in layers] == [None, None, None, False, True]
    with pytest.warns(UserWarning, match="0: Shifted has a forward of its own, so it may or may not synch"):
        sbnconv.convert(model, "plain")
