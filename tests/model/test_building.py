import json
import socket
import sys

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import prune

from sbnconv import SbnconvError
from sbnconv._load import load_model
from sbnconv._load_options import LoadOptions, parse_model_args
from sbnconv._run import example_tensors
from sbnconv._source.specs import parse_input
from tests.equality import assert_same
from tests.helpers import SAMPLES, load, save

BUILD = f"{SAMPLES / 'shapes.py'}:build"


def weights():
    return load(SAMPLES / "shapes.pt").state_dict()


def built(tmp_path, value, model=BUILD, **options):
    return load_model(save(value, tmp_path / "in.pt", "cuda:0"), LoadOptions(model, **options))


@pytest.fixture
def no_network(monkeypatch):
    """Call it once the files are fetched. It returns the list of attempts to reach a host."""

    def cut():
        attempts = []

        def refuse(*args, **_):
            attempts.append(args)
            raise OSError("no network in this test")

        monkeypatch.setattr(socket, "getaddrinfo", refuse)
        monkeypatch.setattr(socket.socket, "connect", refuse)
        return attempts

    return cut


@pytest.mark.slow
@pytest.mark.parametrize("spec", [BUILD, "sample_models.shapes:build"])
def test_wrapped_cuda_weights_load(spec):
    loaded = load_model(SAMPLES / "shapes_ddp.pt", LoadOptions(spec))
    assert_same(weights(), loaded.module.state_dict())
    assert list(loaded.devices) == ["cuda:0"]


@pytest.mark.slow
def test_library_specs_take_arguments_and_download_nothing(tmp_path, no_network):
    timm, torchvision = pytest.importorskip("timm"), pytest.importorskip("torchvision")
    attempts = no_network()
    state = timm.create_model("test_resnet", in_chans=1).state_dict()
    loaded = built(tmp_path, state, "timm:test_resnet", model_args={"in_chans": 1})
    assert_same(state, loaded.module.state_dict())
    assert loaded.input_shape == (1, 1, 160, 160)
    state = torchvision.models.get_model("lraspp_mobilenet_v3_large", weights_backbone=None).state_dict()
    assert_same(state, built(tmp_path, state, "torchvision:lraspp_mobilenet_v3_large").module.state_dict())
    assert attempts == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("resnet50", r"do not fit \w+:resnet50"),
        ("resnet51", "Did you mean resnet5"),
        ("timm:", "torchvision:NAME"),
        ("torchvision:resnet51", "Did you mean resnet5"),
        ("timm:hf-hub", "timm has no model"),
        ("absent.py:build", "does not exist"),
        ("absent_package.net:build", "cannot import"),
        (BUILD + "s", "Did you mean build"),
        ("builtins:dict", "gave a dict"),
        ("torch.nn:Linear", "--model-arg"),
    ],
)
def test_bad_specs(tmp_path, spec, message):
    if spec.startswith(("timm:", "torchvision:", "resnet")):
        pytest.importorskip("timm")
    with pytest.raises(SbnconvError, match=message):
        built(tmp_path, weights(), spec)


def test_a_missing_optional_package_gives_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(SbnconvError, match="pip install timm"):
        built(tmp_path, weights(), "timm:resnet18")


def test_weights_without_a_model_say_what_to_pass(tmp_path):
    with pytest.raises(SbnconvError, match="--model torchvision:resnet50"):
        built(tmp_path, weights(), None)


@pytest.mark.slow
def test_several_sets_are_listed_and_key_picks_one(tmp_path):
    ema = {key: value * 2 for key, value in weights().items()}
    value = {"model": weights(), "extra": {"ema": ema}, "best": torch.ones(())}
    with pytest.raises(SbnconvError, match=r"--key: model, extra\.ema\."):
        built(tmp_path, value)
    assert_same(ema, dict(built(tmp_path, value, key="extra.ema").module.state_dict()))


@pytest.mark.slow
def test_a_prefix_on_every_key_is_taken_off(tmp_path):
    loaded = built(tmp_path, nn.ModuleDict({"net": load(SAMPLES / "shapes.pt")}).state_dict())
    assert_same(weights(), loaded.module.state_dict())
    assert loaded.file_keys["stem.bn.bias"] == "net.stem.bn.bias"
    assert "prefix `net.`" in loaded.notes[0]


@pytest.mark.slow
def test_a_prefix_on_some_keys_is_named_and_the_remedy_works(tmp_path):
    wrapper = nn.ModuleDict({"net": load(SAMPLES / "shapes.pt"), "top": nn.Linear(4, 2)})
    value = {"state_dict": wrapper.state_dict()}
    with pytest.raises(SbnconvError, match=r"22 missing keys .* 28 unexpected keys .*--key state_dict\.net"):
        built(tmp_path, value)
    assert_same(weights(), built(tmp_path, value, key="state_dict.net").module.state_dict())


def test_another_classifier_is_named(tmp_path):
    with pytest.raises(SbnconvError, match=r"head.out.weight is \[4, 32\], not \[9, 32\].*num_classes=4"):
        built(tmp_path, weights(), model_args={"num_classes": 9})


@pytest.mark.slow
@pytest.mark.parametrize("with_metadata", [True, False])
def test_a_missing_counter_is_judged_as_torch_does(tmp_path, with_metadata):
    state = weights() if with_metadata else dict(weights())
    del state["stem.bn.num_batches_tracked"]
    if with_metadata:
        with pytest.raises(SbnconvError, match="1 missing key"):
            built(tmp_path, state)
    else:
        assert torch.equal(built(tmp_path, state).module.stem.bn.running_var, state["stem.bn.running_var"])


@pytest.mark.slow
def test_casts_are_said_and_tensors_without_values_refused(tmp_path):
    assert "torch.float16" in built(tmp_path, load(SAMPLES / "shapes.pt").half()).notes[0]
    with pytest.raises(SbnconvError, match=r"no plain values for stem.conv.weight.*\(meta\)"):
        built(tmp_path, load(SAMPLES / "shapes.pt").to("meta").state_dict())


def test_a_timm_folder_needs_no_model(tmp_path):
    model = pytest.importorskip("timm").create_model("test_resnet", num_classes=5)
    safetensors.torch.save_file(model.state_dict(), tmp_path / "model.safetensors")
    config = {"architecture": "test_resnet", "num_classes": 5, "pretrained_cfg": {"input_size": [3, 64, 64]}}
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    loaded = load_model(tmp_path, LoadOptions())
    assert_same(model.state_dict(), loaded.module.state_dict())
    assert loaded.input_shape == (1, 3, 64, 64)


@pytest.mark.parametrize("classes", ["5", 5.0])
def test_a_mistyped_number_in_a_timm_config_is_named(tmp_path, classes):
    safetensors.torch.save_file({"fc.weight": torch.ones(1)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "resnet18", "num_classes": classes}))
    with pytest.raises(SbnconvError, match=f"num_classes is {classes!r}, not a whole number"):
        load_model(tmp_path, LoadOptions())


def test_a_transformers_folder_needs_no_model_and_loads_strictly(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    model = transformers.ResNetForImageClassification(config)
    model.save_pretrained(tmp_path)
    state = load_model(tmp_path, LoadOptions()).module.state_dict()
    assert all(torch.equal(state[key], value) for key, value in model.state_dict().items())
    with pytest.raises(SbnconvError, match="missing keys"):
        load_model(tmp_path, LoadOptions(model_args={"depths": [2]}))


@pytest.mark.slow
def test_detr_builds_its_backbone_without_the_network(hub_folder, no_network):
    pytest.importorskip("transformers")
    folder = hub_folder("facebook/detr-resnet-50")
    attempts = no_network()
    state = load_model(folder, LoadOptions()).module.state_dict()
    saved = safetensors.torch.load_file(folder / "model.safetensors")
    ours, theirs = (
        next(v for k, v in each.items() if k.endswith("model.bn1.running_var")) for each in (state, saved)
    )
    assert torch.equal(ours, theirs)
    assert attempts == []


def test_model_arguments_are_literals_or_strings():
    parsed = parse_model_args(["n=3", "act=relu", "sizes=[1, 2]", "name='7'", "path=a=b", "none="])
    assert parsed == {"n": 3, "act": "relu", "sizes": [1, 2], "name": "7", "path": "a=b", "none": ""}
    with pytest.raises(SbnconvError, match="NAME=VALUE"):
        parse_model_args(["3"])


def test_examples_take_the_dtype_of_the_weights_not_of_the_norms():
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 2).half())
    (x,), named = example_tensors(model, [parse_input("3x2"), parse_input("mask=3:bool")])
    assert (x.dtype, named["mask"].dtype) == (torch.half, torch.bool)


@pytest.mark.slow
def test_another_eps_in_a_whole_model_is_noted(tmp_path):
    model = load(SAMPLES / "shapes.pt")
    assert built(tmp_path, nn.DataParallel(model)).notes == []
    model.stem.bn.eps = 1e-3
    (note,) = built(tmp_path, nn.DataParallel(model)).notes
    assert "stem.bn had another eps (0.001, not 1e-05)" in note


def test_pruned_weights_get_their_own_remedy(tmp_path):
    model = load(SAMPLES / "shapes.pt")
    prune.identity(model.stem.bn, "weight")
    with pytest.raises(SbnconvError, match="pruning"):
        built(tmp_path, model.state_dict())


def test_a_timm_folder_is_built_at_the_size_in_its_config(tmp_path):
    timm = pytest.importorskip("timm")
    model = timm.create_model("test_vit", pretrained_cfg_overlay={"input_size": (1, 32, 32)}).eval()
    timm.models._hub.save_for_hf(model, tmp_path, safe_serialization=True)
    reference = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()
    loaded = load_model(tmp_path, LoadOptions())
    images = torch.randn(1, 1, 32, 32)
    assert loaded.input_shape == images.shape
    assert torch.equal(loaded.module.eval()(images), reference(images))


def test_odd_values_in_a_config_are_not_a_crash(tmp_path):
    timm = pytest.importorskip("timm")
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), tmp_path, safe_serialization=True)
    assert load_model(tmp_path, LoadOptions(model_args={"img_size": None})).input_shape == (1, 3, 160, 160)
    (tmp_path / "config.json").write_text('{"model_type": []}')
    assert load_model(tmp_path, LoadOptions()).architecture.model == "timm:test_resnet"
    safetensors.torch.save_file(weights(), tmp_path / "model.safetensors")
    with pytest.raises(SbnconvError, match="neither"):
        load_model(tmp_path, LoadOptions())
