"""Files whose own library has recorded the model and its inputs."""

import json

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch
from PIL import Image
from torch import nn

from sbnconv import SbnconvError
from sbnconv._checkpoint import MISSING_RANK
from sbnconv._layers import Contents
from sbnconv._model import load_model
from sbnconv._source import Source
from tests.equality import assert_same
from tests.helpers import SAMPLES, cli_json, load
from tests.model.support import SMALL, assert_computes_the_same, library_model, loaded, prefixed

PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (50, 70, 3), np.uint8))


def opened(path, **options):
    model = load_model(Source(path, **options))
    assert model.unknowns == []
    return model


def timm_folder(folder, model, **config):
    safetensors.torch.save_file(model.state_dict(), folder / "model.safetensors")
    config = {"architecture": "test_resnet", "num_classes": model.num_classes, **config}
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    return folder


class TestTimm:
    def test_a_folder_gives_the_model_and_its_own_transform(self, tmp_path):
        timm = pytest.importorskip("timm")
        overlay = {"input_size": (1, 32, 32), "mean": (0.3,), "std": (0.2,), "crop_pct": 0.8}
        model = timm.create_model("test_vit", num_classes=2, pretrained_cfg_overlay=overlay)
        timm.models._hub.save_for_hf(model, tmp_path, {"label_names": ["b", "a"]}, safe_serialization=True)
        result = opened(tmp_path)
        assert_computes_the_same(result.module, model, (1, 1, 32, 32))
        config = result.config
        assert (config.shape, config.class_names, config.is_saved) == ((1, 1, 32, 32), ("b", "a"), True)
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        np.testing.assert_array_equal(config.processor(PHOTO, True), transform(PHOTO.convert("L")))
        assert config.processor(PHOTO, False).shape == (1, 50, 70)

    def test_what_a_config_leaves_out_is_not_known(self, tmp_path):
        model = library_model(SMALL, num_classes=5)
        assert not opened(timm_folder(tmp_path, model)).config.is_saved
        config = opened(timm_folder(tmp_path, model, pretrained_cfg={"input_size": [3, 64, 64]})).config
        assert (config.shape, config.normalization, config.is_saved) == ((1, 3, 64, 64), None, True)

    def test_a_config_is_not_that_of_another_file_in_its_folder(self, tmp_path):
        model = library_model(SMALL)
        timm_folder(tmp_path, model, pretrained_cfg={"input_size": [3, 64, 64]})
        torch.save(model.state_dict(), tmp_path / "tuned.pth")
        result = load_model(Source(tmp_path / "tuned.pth"))
        assert ([each.option for each in result.unknowns], result.config.is_saved) == (["--model"], False)

    def test_nor_of_a_wrapper_around_its_model(self, tmp_path):
        model = library_model(SMALL)
        timm_folder(tmp_path, model, pretrained_cfg={})
        safetensors.torch.save_file(prefixed("net.", model.state_dict()), tmp_path / "model.safetensors")
        assert [each.option for each in load_model(Source(tmp_path)).unknowns] == ["--model"]

    def test_model_pth_beside_an_optimizer(self, tmp_path):
        model = library_model(SMALL, num_classes=2)
        (timm_folder(tmp_path, model) / "model.safetensors").unlink()
        torch.save(model.state_dict(), tmp_path / "model.pth")
        torch.save(torch.optim.SGD(model.parameters()).state_dict(), tmp_path / "optimizer.pt")
        assert_computes_the_same(opened(tmp_path).module, model)

    @pytest.mark.parametrize(
        ("text", "word"),
        [
            ('{"architecture": "test_resnet",}', "config.json"),
            ('{"architecture": "test_resnet", "num_classes": "5"}', "num_classes"),
            ('{"architecture": "test_resnet", "num_classes": 5.0}', "num_classes"),
        ],
    )
    def test_a_broken_config_is_named(self, tmp_path, text, word):
        (timm_folder(tmp_path, library_model(SMALL)) / "config.json").write_text(text)
        with pytest.raises(SbnconvError, match=word):
            load_model(Source(tmp_path / "model.safetensors"))

    @pytest.mark.parametrize("text", ['{"model_type": []}', '{"model_type": "cnn", "image_size": 96}'])
    def test_another_program_s_config_names_nothing(self, tmp_path, text):
        (timm_folder(tmp_path, library_model(SMALL)) / "config.json").write_text(text)
        model = load_model(Source(tmp_path))
        assert ([each.proposal for each in model.unknowns], model.config.is_saved) == ([SMALL], False)


@pytest.mark.slow
class TestTransformers:
    @pytest.fixture
    def transformers(self):
        return pytest.importorskip("transformers")

    @pytest.fixture
    def model(self, transformers):
        config = transformers.ResNetConfig(
            embedding_size=4, hidden_sizes=[8], depths=[1], id2label={0: "cat", 1: "dog"}
        )
        return transformers.ResNetForImageClassification(config)

    def test_a_folder_needs_no_model_and_loads_strictly(self, tmp_path, model):
        model.save_pretrained(tmp_path)
        result = opened(tmp_path)
        assert_same(dict(model.state_dict()), dict(result.module.state_dict()))
        assert result.config.class_names == ("cat", "dog")
        assert load_model(Source(tmp_path, model_args={"depths": [2]}), strict=False).mismatch.missing

    @pytest.mark.parametrize(
        ("name", "settings", "is_scaling"),
        [
            (
                "ViT",
                {"size": 40, "do_rescale": False, "image_mean": [124.0] * 3, "image_std": [58.0] * 3},
                True,
            ),
            ("EfficientNet", {"size": {"height": 40, "width": 40}}, True),
            ("MobileViT", {"size": 48, "crop_size": 40}, False),
        ],
    )
    def test_images_go_through_its_own_processor(
        self, tmp_path, transformers, model, name, settings, is_scaling
    ):
        processor = getattr(transformers, f"{name}ImageProcessor")(**settings)
        model.save_pretrained(tmp_path), processor.save_pretrained(tmp_path)
        config = opened(tmp_path).config
        assert (config.shape, config.is_saved) == ((1, 3, 40, 40), True)
        np.testing.assert_array_equal(config.processor(PHOTO, True), processor(PHOTO).pixel_values[0])
        assert (config.normalization is not None) == is_scaling
        if is_scaling:
            scaled = (np.asarray(PHOTO) / 255 - config.normalization.mean) / config.normalization.std
            np.testing.assert_allclose(config.processor(PHOTO, False), scaled.transpose(2, 0, 1), atol=1e-3)

    def test_a_broken_processor_leaves_the_input_unknown(self, tmp_path, model):
        model.save_pretrained(tmp_path)
        (tmp_path / "preprocessor_config.json").write_text("{")
        result = opened(tmp_path)
        assert ([note.code for note in result.notes], result.config.is_saved) == (
            ["unusable-processor"],
            False,
        )

    @pytest.mark.parametrize("name", ["TimmWrapperForImageClassification", "TimmWrapperModel"])
    def test_timm_wrapper(self, tmp_path, transformers, name):
        config = transformers.TimmWrapperConfig(architecture="test_resnet", num_labels=5)
        model = getattr(transformers, name)(config)
        model.save_pretrained(tmp_path)
        result = opened(tmp_path)
        assert_computes_the_same(result.module, model.timm_model)
        assert result.notes == []

    @pytest.mark.parametrize("shard_size", ["1GB", "2KB"])
    def test_a_variant(self, tmp_path, model, shard_size):
        model.save_pretrained(tmp_path, variant="ema", max_shard_size=shard_size)
        assert torch.equal(opened(tmp_path).module.classifier[1].weight, model.classifier[1].weight)
        file = next(tmp_path.glob("*.index.*"), tmp_path / "model.ema.safetensors")
        other = {key: value + 1 for key, value in model.state_dict().items()}
        safetensors.torch.save_file(other, tmp_path / "model.safetensors")
        assert torch.equal(opened(file).module.classifier[1].weight, model.classifier[1].weight)

    def test_detr_builds_its_backbone_without_the_network(self, transformers, hub_folder, no_network):
        folder = hub_folder("facebook/detr-resnet-50")
        attempts = no_network()
        state = opened(folder).module.state_dict()
        saved = safetensors.torch.load_file(folder / "model.safetensors")
        ours, theirs = (
            next(v for k, v in each.items() if k.endswith("model.bn1.running_var")) for each in (state, saved)
        )
        assert torch.equal(ours, theirs)
        assert attempts == []


def test_a_class_s_own_hub_config_gives_its_arguments(tmp_path, code):
    pytest.importorskip("huggingface_hub")
    model = code("""
        from huggingface_hub import PyTorchModelHubMixin
        class Net(nn.Sequential, PyTorchModelHubMixin):
            def __init__(self, stride=1):
                super().__init__(nn.Conv2d(3, 4, 3, stride))
        """).Net(stride=2)
    model.save_pretrained(tmp_path / "hub")
    assert_computes_the_same(opened(tmp_path / "hub", model="net.py").module, model)


def test_a_segmentation_models_folder(tmp_path, code, no_network):
    """The package is a stand-in with the real one's arguments and config."""
    source = """
        class Unet(nn.Sequential):
            def __init__(self, encoder_weights="imagenet", classes=1, activation=None):
                assert encoder_weights is None
                super().__init__(nn.Conv2d(3, classes, 1), nn.Sigmoid() if activation else nn.Identity())
            _hub_mixin_init_parameters = {}
        """
    model = code(source, name="segmentation_models_pytorch.py").Unet(None, 2, "sigmoid")
    safetensors.torch.save_file(model.state_dict(), tmp_path / "model.safetensors")
    config = {"_model_class": "Unet", "encoder_weights": "imagenet", "classes": 2, "activation": "sigmoid"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        assert_computes_the_same(opened(tmp_path).module, model)


@pytest.mark.slow
def test_an_ultralytics_checkpoint(tmp_path, code, monkeypatch):
    """The package is a stand-in with the real one's attributes."""
    source = """
        class Detect(nn.Sequential):
            export = dynamic = False
            def forward(self, x):
                return super().forward(x) if self.export else (super().forward(x), x)
        """
    code(source, name="ultralytics.py")
    monkeypatch.syspath_prepend(tmp_path)
    model = __import__("ultralytics").Detect(nn.Conv2d(3, 4, 1)).half()
    model.names, model.stride = {0: "cat", 1: "dog"}, torch.tensor([8.0, 32.0])
    value = {"model": model, "ema": None, "train_args": {"imgsz": 100, "task": "detect"}}
    result = loaded(tmp_path, value, trust=True)
    assert (result.config.shape, str(result.config.normalization)) == ((1, 3, 128, 128), "0..1")
    cli_json("export", "--onnx", "in.pt", "--trust")
    graph = onnxruntime.InferenceSession("in.onnx")
    wanted = {"task": "detect", "stride": "32", "imgsz": "[128, 128]", "names": "{0: 'cat', 1: 'dog'}"}
    assert wanted.items() <= graph.get_modelmeta().custom_metadata_map.items()
    assert [(each.shape, each.type) for each in graph.get_outputs()] == [([1, 4, 128, 128], "tensor(float)")]


class TestShardsThatMayLackARank:
    def load(self, path, **options):
        contents = Contents(path)
        contents.checkpoint.may_be_incomplete = True
        return load_model(Source(path, **options), contents, strict=False)

    def halved(self, model, head):
        head = model.get_submodule(head)
        head.weight, head.bias = (nn.Parameter(each.chunk(2)[0].clone()) for each in (head.weight, head.bias))
        return model

    def test_are_checked_against_the_config(self, tmp_path):
        model = library_model(SMALL, num_classes=6)
        assert not self.load(timm_folder(tmp_path, model)).mismatch
        assert MISSING_RANK in self.load(timm_folder(tmp_path, self.halved(model, "fc"))).mismatch.remedy

    @pytest.mark.parametrize("spec", ["auto", SMALL, f"{SAMPLES / 'shapes.py'}:build"])
    def test_give_no_argument(self, tmp_path, spec):
        is_own = spec.endswith("build")
        model = load(SAMPLES / "shapes.pt") if is_own else library_model(SMALL)
        torch.save(self.halved(model, "head.out" if is_own else "fc").state_dict(), tmp_path / "in.pt")
        result = self.load(tmp_path / "in.pt", model=spec)
        assert result.architecture.arguments == {}
        assert MISSING_RANK in result.mismatch.remedy
