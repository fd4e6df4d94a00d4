"""Real architectures. The larger ones are in benchmarks/export_sweep.py and export_real_models.py."""

import json

import pytest
import torch

from sbnconv import export_onnx
from tests.export.models import assert_matches, metadata, operators, seasoned
from tests.helpers import cli_json

pytestmark = pytest.mark.slow

timm = pytest.importorskip("timm")


def test_a_pretrained_resnet_from_its_folder(hub_folder, out):
    from safetensors.torch import load_file

    folder = hub_folder("timm/resnet18.a1_in1k")
    result = cli_json("export", folder, "-o", out, "--opset", 17)
    assert [layer["action"] for layer in result["layers"]] == ["folded"] * 20
    facts = metadata(out)
    assert (facts["sbnconv.model"], facts["sbnconv.image_size"]) == ("timm:resnet18", "[224, 224]")
    assert json.loads(facts["sbnconv.normalization"])["std"] == [0.229, 0.224, 0.225]
    model = timm.create_model("resnet18")
    model.load_state_dict(load_file(folder / "model.safetensors"))
    assert_matches(out, model, torch.randn(2, 3, 224, 224))


def test_no_batchnorm_is_left_in_levit(out):
    model = seasoned(timm.create_model("levit_128s", img_size=64, depth=(1, 1, 1), num_classes=10))
    report = export_onnx(model, torch.randn(2, 3, 64, 64), out, static=True)
    assert {layer.action for layer in report.layers} == {"folded"}
    assert "BatchNormalization" not in operators(out)
    assert_matches(out, model, torch.randn(2, 3, 64, 64))


def test_repvgg_becomes_a_plain_stack(out):
    from timm.models.byobnet import LayerFn, RepVggBlock

    blocks = [
        RepVggBlock(3, 8, stride=2, layers=LayerFn()),
        RepVggBlock(8, 8, group_size=4, layers=LayerFn()),
    ]
    model = seasoned(torch.nn.Sequential(*blocks))
    export_onnx(model, torch.randn(1, 3, 16, 16), out)
    assert operators(out) == ["Conv", "Relu"] * 2
    assert_matches(out, model, torch.randn(2, 3, 16, 16))


def test_the_frozen_backbone_of_a_small_detr_from_its_folder(tmp_path, out):
    transformers = pytest.importorskip("transformers")
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic")
    sizes = {"d_model": 16, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "num_queries": 3}
    config = transformers.DetrConfig(backbone_config=backbone, encoder_layers=1, decoder_layers=1, **sizes)
    config.id2label = {0: "cat", 1: "dog"}
    model = seasoned(transformers.DetrForObjectDetection(config))
    model.save_pretrained(tmp_path / "detr")
    result = cli_json("export", tmp_path / "detr", "-o", out, "--input", "2x3x32x32", "--static")
    assert [(layer["class"][-17:], layer["action"]) for layer in result["layers"]] == [
        ("FrozenBatchNorm2d", "folded")
    ] * 3
    assert json.loads(metadata(out)["sbnconv.class_names"]) == ["cat", "dog"]
    assert_matches(out, model, torch.randn(2, 3, 32, 32), tolerance=1e-4)
