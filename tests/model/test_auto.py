"""Weights alone become the live model that they came from, or a message says why not."""

import argparse
import contextvars
import json
import re
import sys

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch
from tests.load.support import assert_computes_the_same, calibrated, library_model, loaded, prefixed
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

import sbnconv
from sbnconv import SbnconvError
from sbnconv._data import DataOptions, Normalization, natural
from sbnconv._load import load_model
from sbnconv._load_options import LoadOptions
from sbnconv._report import Architecture
from tests.helpers import SAMPLES, cli, load, save

SMALL = "timm:test_resnet"


def images(samples=8, size=64, seed=1):
    return torch.from_numpy(natural((samples, 3, size, size), np.random.default_rng(seed)))


@pytest.mark.parametrize("spec", [None, "auto", "test_resnet", SMALL])
def test_a_fine_tuned_lightning_checkpoint(tmp_path, spec):
    model = library_model(SMALL, num_classes=3, in_chans=1).half().float()
    state = prefixed("model.", {key: value.half() for key, value in model.state_dict().items()})
    result = loaded(tmp_path, {"state_dict": state | {"loss_fn.weight": torch.ones(3)}}, spec)
    assert result.architecture == Architecture(SMALL, {"num_classes": 3, "in_chans": 1})
    assert result.input_shape == (1, 1, 160, 160)
    assert "1 key of a loss (loss_fn.weight)" in result.notes[0]
    assert_computes_the_same(result.module, model, (2, 1, 32, 32))


@pytest.mark.slow
class TestTorchvisionChangedByHand:
    def check(self, tmp_path, model, arguments, shape=(2, 3, 32, 32)):
        result = loaded(tmp_path, model.state_dict())
        assert result.architecture.arguments == arguments
        assert_computes_the_same(result.module, model, shape)
        return result

    def test_first_and_last_layers(self, tmp_path):
        model = library_model("torchvision:shufflenet_v2_x0_5")
        model.conv1[0], model.fc = nn.Conv2d(5, 24, 3, 2, 1, bias=False), nn.Linear(1024, 2)
        result = self.check(tmp_path, model, {"num_classes": 2, "in_chans": 5}, (2, 5, 32, 32))
        assert (result.input_shape, result.normalization) == ((1, 5, 224, 224), None)

    def test_no_classifier_or_no_last_layer(self, tmp_path):
        model = library_model("torchvision:mobilenet_v3_small")
        model.classifier[-1] = nn.Identity()
        assert str(self.check(tmp_path, model, {"num_classes": 0}).normalization) == "imagenet"
        model.classifier = nn.Identity()
        assert "no classifier" in self.check(tmp_path, model, {"classifier": False}).notes[-1]

    def test_auxiliary_heads_left_as_they_were(self, tmp_path):
        model = library_model("torchvision:googlenet", init_weights=False)
        model.fc = nn.Linear(1024, 2)
        result = self.check(tmp_path, model, {"num_classes": 2, "aux_classes": 1000})
        assert "--model-arg transform_input=True" in result.notes[-1]

    def test_densenet_s_published_keys(self, tmp_path):
        model = library_model("torchvision:densenet121")
        old = {re.sub(r"(layer\d+\.(norm|conv))(\d)", r"\1.\3", k): v for k, v in model.state_dict().items()}
        assert "features.denseblock1.denselayer1.norm.1.weight" in old
        assert_computes_the_same(loaded(tmp_path, old).module, model)

    def test_a_model_that_demands_a_version_from_a_file_without_one(self, tmp_path):
        model = library_model("torchvision:mnasnet0_5")
        assert_computes_the_same(loaded(tmp_path, dict(model.state_dict())).module, model)


def test_timm_s_training_script_gives_settings_and_input(tmp_path):
    model = library_model(SMALL, global_pool="max", act_layer="silu")
    args = argparse.Namespace(
        model="test_resnet", gp="max", model_kwargs={"act_layer": "silu"}, img_size=96, crop_pct=None,
        mean=[0.1, 0.2, 0.3], std=[0.5, 0.5, 0.5], momentum=0.9, bn_eps=None,
    )  # fmt: skip
    result = loaded(tmp_path, {"arch": "test_resnet", "args": args, "state_dict": model.state_dict()})
    assert result.input_shape == (1, 3, 96, 96)
    assert result.normalization == Normalization((0.1, 0.2, 0.3), (0.5, 0.5, 0.5))
    assert_computes_the_same(result.module, model)


def test_a_recorded_name_serves_beyond_the_index(tmp_path):
    model = library_model("timm:test_convnext", num_classes=3)
    result = loaded(tmp_path, {"arch": "test_convnext", "state_dict": model.state_dict()})
    assert result.architecture == Architecture("timm:test_convnext", {"num_classes": 3})
    with pytest.raises(SbnconvError, match="only models with BatchNorm"):
        loaded(tmp_path, model.state_dict())


def test_a_missing_library_gives_the_install_command(tmp_path, monkeypatch):
    state = library_model(SMALL).state_dict()
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(SbnconvError, match=r"weights of timm:test_resnet\. Run `pip install timm`"):
        loaded(tmp_path, state)


def test_a_part_is_named_with_a_builder_and_a_key_that_works(tmp_path):
    backbone = library_model(SMALL, num_classes=0)
    state = nn.ModuleDict({"backbone": backbone, "head": nn.Linear(96, 2)}).state_dict()
    with pytest.raises(
        SbnconvError, match=r"body of timm:test_resnet under backbone.*--key net\.backbone"
    ) as error:
        loaded(tmp_path, {"net": state})
    assert 'timm.create_model("test_resnet", num_classes=0)' in error.value.__notes__[0]
    assert_computes_the_same(loaded(tmp_path, {"net": state}, key="net.backbone").module, backbone)


def test_that_key_has_the_wrapper_s_prefix(tmp_path):
    model = nn.ModuleDict({"backbone": library_model(SMALL, num_classes=0), "head": nn.Linear(96, 2)})
    state = prefixed("module.", model.state_dict())
    with pytest.raises(SbnconvError, match=r"--key module\.backbone\.\n"):
        loaded(tmp_path, state)
    assert_computes_the_same(loaded(tmp_path, state, key="module.backbone").module, model["backbone"])


def test_a_python_caller_is_not_told_of_flags(tmp_path):
    path = save(load(SAMPLES / "shapes.pt").state_dict(), tmp_path / "in.pt")
    with pytest.raises(SbnconvError, match="pass that in place of the path"):
        contextvars.Context().run(sbnconv.audit, path, data=images(size=32))


@pytest.mark.slow
def test_the_bare_command_says_what_it_assumed(tmp_path):
    model = calibrated(library_model(SMALL, num_classes=3, zero_init_last=False), images())
    result = cli("export", "--onnx", save(model.state_dict(), tmp_path / "in.pth"))
    assert result.stdout.splitlines()[0].endswith("timm:test_resnet(num_classes=3)")
    samples = images(2, 160)
    graph = onnxruntime.InferenceSession(tmp_path / "in.onnx")
    (output,) = graph.run(None, {graph.get_inputs()[0].name: samples.numpy()})
    np.testing.assert_allclose(output, model(samples).detach(), atol=1e-4)


def folded(model):
    for parent in list(model.modules()):
        children = list(parent.named_children())
        for (name, conv), (after, norm) in zip(children, children[1:], strict=False):  # noqa: RUF007
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                parent.add_module(name, fuse_conv_bn_eval(conv, norm))
                parent.add_module(after, nn.Identity())
    return model


@pytest.mark.parametrize("spec", [None, SMALL])
def test_folded_weights_are_called_that(tmp_path, spec):
    with pytest.raises(SbnconvError, match=r"timm:test_resnet.*already folded"):
        loaded(tmp_path, folded(library_model(SMALL)).state_dict(), spec)


def test_so_are_those_whose_other_layers_were_kept(tmp_path):
    state = folded(load(SAMPLES / "shapes.pt").eval()).state_dict()
    assert "head.bn.running_mean" in state
    with pytest.raises(SbnconvError, match="already folded"):
        loaded(tmp_path, state, f"{SAMPLES / 'shapes.py'}:build")


def test_the_wrong_name_is_answered_with_the_right_one(tmp_path):
    with pytest.raises(SbnconvError, match="are those of --model timm:test_resnet"):
        loaded(tmp_path, library_model(SMALL).state_dict(), "timm:test_byobnet")


@pytest.mark.slow
class TestLookAlikes:
    NAMES = ("timm:mobilenetv3_small_075", "timm:tf_mobilenetv3_small_075")

    @pytest.mark.parametrize("is_trained", [False, True])
    def test_without_evidence_each_command_is_listed(self, tmp_path, is_trained):
        model = library_model(self.NAMES[1])
        state = (calibrated(model, images()) if is_trained else model).state_dict()
        with pytest.raises(SbnconvError, match=f"`--model {self.NAMES[0]}` or `--model {self.NAMES[1]}`"):
            loaded(tmp_path, state)

    @pytest.mark.parametrize("name", NAMES)
    def test_real_data_decides(self, tmp_path, name):
        model = calibrated(library_model(name), images())
        result = loaded(tmp_path, model.state_dict(), data=DataOptions(images()))
        assert result.architecture.model == name
        assert "clearly better" in result.notes[-1]

    def test_the_usual_one_is_taken_and_the_others_named(self, tmp_path):
        result = loaded(tmp_path, library_model("timm:resnet18").state_dict())
        assert result.architecture == Architecture(
            "torchvision:resnet18", {}, ["timm:resnet18", "timm:resnetblur18"]
        )
        assert "If it is timm:resnetblur18" in result.notes[0]


@pytest.mark.slow
class TestFolders:
    @pytest.mark.slow
    @pytest.mark.parametrize("name", ["TimmWrapperForImageClassification", "TimmWrapperModel"])
    def test_timm_wrapper(self, tmp_path, name):
        transformers = pytest.importorskip("transformers")
        model = getattr(transformers, name)(
            transformers.TimmWrapperConfig(architecture="test_resnet", num_labels=5)
        )
        model.save_pretrained(tmp_path)
        assert_computes_the_same(load_model(tmp_path, LoadOptions()).module, model.timm_model)

    @pytest.mark.slow
    @pytest.mark.parametrize("shard_size", ["1GB", "2KB"])
    def test_a_transformers_variant(self, tmp_path, shard_size):
        transformers = pytest.importorskip("transformers")
        config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
        model, other = (transformers.ResNetForImageClassification(config) for _ in range(2))
        model.save_pretrained(tmp_path, variant="ema", max_shard_size=shard_size)
        (tmp_path / "preprocessor_config.json").write_text(
            json.dumps({"image_mean": [0.5], "image_std": [0.5]})
        )
        result = load_model(tmp_path, LoadOptions())
        assert torch.equal(result.module.classifier[1].weight, model.classifier[1].weight)
        assert str(result.normalization) == "-1..1"
        file = next(tmp_path.glob("*.index.*"), tmp_path / "model.ema.safetensors")
        safetensors.torch.save_file(other.state_dict(), tmp_path / "model.safetensors")
        assert torch.equal(
            load_model(file, LoadOptions()).module.classifier[1].weight, model.classifier[1].weight
        )

    def test_model_pth_beside_an_optimizer(self, tmp_path):
        model = library_model(SMALL, num_classes=2)
        torch.save(model.state_dict(), tmp_path / "model.pth")
        torch.save(torch.optim.SGD(model.parameters()).state_dict(), tmp_path / "optimizer.pt")
        (tmp_path / "config.json").write_text(json.dumps({"architecture": "test_resnet", "num_classes": 2}))
        assert_computes_the_same(load_model(tmp_path, LoadOptions()).module, model)
