"""Naming an architecture from keys and shapes alone."""

import argparse
import json
import re
import subprocess
import sys

import pytest
import torch
from torch import nn

from sbnconv._layers import Contents
from sbnconv._model.constructor import BlankParameters
from sbnconv._model.recognition import Recognition, copy_keys, recognise, recognise_shapes
from sbnconv._report import Architecture
from tests.helpers import SAMPLES, load, save
from tests.model.support import library_model, prefixed, recognised, unknowns


def blank(spec, **arguments):
    with torch.device("meta"), BlankParameters():
        return library_model(spec, **arguments)


def shapes(model):
    return {key: tuple(value.shape) for key, value in model.state_dict().items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "arguments"),
    [
        ("torchvision:mobilenet_v2", {"num_classes": 4}),
        ("torchvision:googlenet", {"aux_logits": False, "init_weights": False}),
        ("torchvision:fcn_resnet50", {"num_classes": 2, "aux_loss": True, "weights_backbone": None}),
        ("torchvision:retinanet_resnet50_fpn", {"num_classes": 3, "weights_backbone": None}),
        ("torchvision:keypointrcnn_resnet50_fpn", {"num_keypoints": 5, "weights_backbone": None}),
        ("torchvision:fcos_resnet50_fpn", {"weights_backbone": None}),
        ("torchvision:r2plus1d_18", {}),
        ("timm:tresnet_m", {"in_chans": 1, "num_classes": 2}),
        ("timm:levit_128s", {"num_classes": 0}),
        ("timm:regnety_002", {"num_classes": 1}),
    ],
)
def test_a_model_and_its_arguments(spec, arguments):
    found = recognise_shapes(shapes(blank(spec, **arguments)))
    shown = {name: value for name, value in arguments.items() if "weights" not in name}
    assert (found.architecture.model, found.architecture.arguments) == (spec, shown)
    assert found.is_decided


def test_twins_are_one_answer_and_rare_kin_are_named():
    found = recognise_shapes(shapes(blank("timm:resnet50")))
    others = ["timm:resnet50", "timm:resnetaa50", "timm:resnetblur50"]
    assert found.architecture == Architecture("torchvision:resnet50", {}, others)
    assert found.summary == "torchvision:resnet50"


@pytest.mark.parametrize("prefix", ["module.", "model.", "_orig_mod.", "module.net._orig_mod.", "a.b.c."])
def test_prefixes_and_leftovers_are_seen_through(tmp_path, prefix):
    state = prefixed(prefix, blank("timm:test_resnet").half().state_dict())
    state |= {"criterion.weight": torch.ones(3), f"{prefix}conv1.total_ops": torch.ones(1)}
    assert recognised(tmp_path, {"state_dict": state}).summary == "timm:test_resnet"


@pytest.fixture(scope="module")
def state():
    return blank("timm:mobilenetv3_small_075").state_dict()


class TestLookAlikes:
    def test_common_ones_are_left_open(self, tmp_path, state):
        found = recognised(tmp_path, {"model": state, "arch": "something_else"})
        assert found.summary == "timm:mobilenetv3_small_075 or timm:tf_mobilenetv3_small_075"

    @pytest.mark.parametrize(
        "record",
        [
            {"arch": "tf_mobilenetv3_small_075"},
            {"args": argparse.Namespace(model="tf_mobilenetv3_small_075.in1k")},
            {"hyper_parameters": {"backbone": "hf-hub:timm/tf_mobilenetv3_small_075.in1k"}},
            {"cfg": {"model": {"name": "TF-MobileNetV3-small-075"}}},
        ],
    )
    def test_the_record_decides(self, tmp_path, state, record):
        assert (
            recognised(tmp_path, {"state_dict": state, **record}).summary == "timm:tf_mobilenetv3_small_075"
        )

    def test_so_does_a_config_beside_it(self, tmp_path, state):
        (tmp_path / "config.json").write_text(json.dumps({"architecture": "mobilenetv3_small_075"}))
        assert recognised(tmp_path, state).summary == "timm:mobilenetv3_small_075"
        (tmp_path / "config.json").write_text("{")
        assert not recognised(tmp_path, state).is_decided


def test_a_detector_s_old_keys():
    renames = {
        r"(_blocks\.\d)\.0\.": r"\1.",
        r"rpn\.head\.conv\.0\.0": "rpn.head.conv",
        r"mask_head\.(\d)\.0": lambda old: f"mask_head.mask_fcn{int(old[1]) + 1}",
    }
    old = shapes(blank("torchvision:maskrcnn_resnet50_fpn", weights_backbone=None))
    for pattern, replacement in renames.items():
        old = {re.sub(pattern, replacement, key): shape for key, shape in old.items()}
    assert "roi_heads.mask_head.mask_fcn4.bias" in old
    assert recognise_shapes(old).summary == "torchvision:maskrcnn_resnet50_fpn"


def test_one_other_shape_or_key_is_not_the_model():
    whole = shapes(blank("timm:test_resnet"))
    for key in whole:
        if not key.endswith("num_batches_tracked"):
            without = {name: shape for name, shape in whole.items() if name != key}
            assert not isinstance(recognise_shapes(without), Recognition), key
            longer = (whole[key][0] + 1, *whole[key][1:])
            assert not isinstance(recognise_shapes(whole | {key: longer}), Recognition), key


def test_strangers_stay_unknown(tmp_path):
    assert recognised(tmp_path, load(SAMPLES / "shapes.pt").state_dict()) is None
    assert recognise_shapes(shapes(blank("timm:resnet50_gn"))) is None
    assert recognise_shapes(shapes(blank("timm:resnet18", base_width=64, channels=(8, 16, 32, 64)))) is None


def test_no_public_checkpoint_is_taken_for_a_library_model(public_checkpoints):
    files = [Contents(path) for path in public_checkpoints.glob("*.*th")]
    assert len(files) >= 5
    assert [recognise(contents, contents.weights) for contents in files] == [None] * len(files)


@pytest.mark.slow
class TestParts:
    def completed(self, tmp_path, state, modules):
        """The model of the printed builder, with `modules` wherever it leaves one of their names open."""
        (unknown,) = unknowns(tmp_path, state)
        source = re.sub(r"(\w+) = \.\.\.", r"\1 = modules['\1']", unknown.template)
        scope = {"modules": modules}
        exec(source.replace(", ...)", ", torch.nn.Identity())"), scope)
        return scope["build"]()

    def test_a_backbone_under_a_head(self, tmp_path):
        backbone = blank("torchvision:resnet18")
        backbone.fc = nn.Identity()
        model = nn.ModuleDict({"net": nn.ModuleDict({"body": backbone}), "head": nn.Linear(512, 3)})
        match = recognise_shapes(shapes(model)).matches[0]
        assert (match.path, match.rest) == ("net.body", ["head.weight", "head.bias"])
        built = self.completed(tmp_path, model.state_dict(), {"fc": nn.Identity(), "head": model.head})
        assert shapes(built) == shapes(model)

    def test_a_head_replaced_in_place(self, tmp_path):
        model = blank("torchvision:resnet18")
        model.fc = nn.Sequential(nn.Linear(512, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))
        assert shapes(self.completed(tmp_path, model.state_dict(), {"fc": model.fc})) == shapes(model)

    @pytest.mark.parametrize("name", ["gloss_head", "loss3_classifier", "loss_head"])
    def test_a_head_that_is_named_a_little_like_a_loss(self, name):
        model = nn.ModuleDict({"backbone": blank("timm:test_resnet", num_classes=0), name: nn.Linear(96, 2)})
        assert f"{name}.bias" in recognise_shapes(shapes(model)).matches[0].rest

    def test_two_copies(self):
        model = blank("timm:test_resnet")
        found = recognise_shapes(shapes(nn.ModuleDict({"model": model, "ema": model})))
        assert found.summary == "timm:test_resnet under model, ema"

    def test_a_key_stays_text_in_the_builder(self, tmp_path):
        state = blank("timm:test_resnet").state_dict() | {"x\nimport os.a\nraise": torch.ones(1)}
        model = self.completed(tmp_path, state, {})
        assert "x\nimport os" in dict(model.named_children())


@pytest.mark.parametrize(
    ("names", "keys"),
    [
        (("online_model", "ema_model"), ["ema_model", "online_model"]),
        (("ema.online_model", "ema.ema_model"), ["ema.ema_model", "ema.online_model"]),
        (("model", "model_ema.module"), ["model_ema.module", "model"]),
        (("student", "teacher"), ["teacher", "student"]),
        (("left", "right"), []),
        (("", "ema"), ["ema", ""]),
        (("module", "module.ema"), ["module.ema", ""]),
    ],
)
def test_copies_in_one_state_dict(tmp_path, names, keys):
    state = {"step": torch.tensor(3)}
    for name in names:
        state |= prefixed(name and f"{name}.", load(SAMPLES / "shapes.pt").state_dict())
    assert copy_keys(Contents(save(state, tmp_path / "in.pt")).weights) == keys


@pytest.mark.slow
def test_recognition_imports_no_torch(tmp_path):
    path = save(blank("timm:test_resnet").state_dict(), tmp_path / "in.pt")
    script = f"""
import sys, pathlib
from sbnconv._model.recognition import recognise
from sbnconv._layers import Contents
contents = Contents(pathlib.Path({str(path)!r}))
print(recognise(contents, contents.weights).summary, {{"torch", "timm"}} & set(sys.modules))"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout == "timm:test_resnet set()\n"
