"""The running statistics stop a model that they clearly contradict, and no other."""

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from sbnconv import SbnconvError
from sbnconv._data import DataOptions, natural
from tests.equality import assert_same
from tests.load.support import calibrated, library_model, loaded

pytestmark = pytest.mark.slow


def images(size=64, samples=8):
    return torch.from_numpy(natural((samples, 3, size, size), np.random.default_rng(1)))


def small(**arguments):
    return library_model("timm:test_resnet", zero_init_last=False, **arguments)


def statistics_notes(result):
    return [note for note in result.notes if "running statistics" in note]


@pytest.fixture(scope="module")
def pretrained(hub_folder):
    return safetensors.torch.load_file(hub_folder("timm/resnet18.a1_in1k") / "model.safetensors")


def test_pretrained_weights_confirm_their_model(tmp_path, pretrained):
    result = loaded(tmp_path, pretrained)
    assert statistics_notes(result) == []
    assert_same(dict(sorted(pretrained.items())), dict(sorted(result.module.state_dict().items())))


def test_they_contradict_a_named_model_with_a_note(tmp_path, pretrained):
    result = loaded(tmp_path, pretrained, "timm:resnet18", model_args={"act_layer": "silu"})
    assert "such as ReLU" in statistics_notes(result)[0]


@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_fine_tuning_with_another_activation_stops_recognition(tmp_path, pretrained, activation):
    model = library_model("timm:resnet18", act_layer=activation)
    model.load_state_dict(pretrained)
    with pytest.raises(
        SbnconvError, match=r"contradict.*go on all the same with --model torchvision:resnet18"
    ):
        loaded(tmp_path, calibrated(model, images(128)).state_dict())


@pytest.mark.parametrize("activation", ["silu", "tanh"])
def test_data_that_is_all_grain_shows_it_too(tmp_path, activation):
    state = calibrated(small(act_layer=activation), torch.randn(8, 3, 64, 64)).state_dict()
    with pytest.raises(SbnconvError, match="contradict"):
        loaded(tmp_path, state)


@pytest.mark.parametrize("has_data", [False, True])
def test_naming_the_model_goes_on(tmp_path, has_data):
    state = calibrated(small(act_layer="elu"), images()).state_dict()
    data = DataOptions(images()) if has_data else None
    with pytest.raises(SbnconvError, match="such as ELU"):
        loaded(tmp_path, state, data=data)
    assert "such as ELU" in statistics_notes(loaded(tmp_path, state, "timm:test_resnet", data))[0]
    assert statistics_notes(loaded(tmp_path, state, data=data, model_args={"act_layer": "elu"})) == []


@pytest.mark.parametrize(
    "draw",
    [
        lambda: torch.randn(16, 3, 32, 32),
        lambda: 255 * torch.rand(4, 3, 96, 96),
        lambda: (images(32) > 1).float(),
    ],
    ids=["small noise", "bytes", "sparse"],
)
def test_other_data_is_no_contradiction(tmp_path, draw):
    state = calibrated(small(), draw()).state_dict()
    assert loaded(tmp_path, state).architecture.model == "timm:test_resnet"
    assert loaded(tmp_path, state, data=DataOptions(images())).architecture.model == "timm:test_resnet"


@pytest.mark.parametrize("steps", [0, 1, 5, 10, 20])
def test_statistics_that_have_not_settled_say_nothing(tmp_path, steps):
    model = small().train()
    with torch.no_grad():
        for _ in range(steps):
            model(images(samples=4))
    assert statistics_notes(loaded(tmp_path, model.state_dict())) == []


def test_statistics_that_nothing_explains_get_a_note(tmp_path):
    model = small()
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.running_mean.normal_(0, 0.2)
    assert "do not confirm" in statistics_notes(loaded(tmp_path, model.state_dict()))[0]


def test_an_iterator_is_left_for_the_job(tmp_path):
    batches = iter([images()])
    loaded(tmp_path, calibrated(small(), images()).state_dict(), data=DataOptions(batches))
    assert len(list(batches)) == 1
