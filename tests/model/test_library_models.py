"""torchvision's and timm's models: named, proposed from their keys, or the nearest to a changed one."""

import argparse
import re
import sys
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from sbnconv import SbnconvError
from sbnconv._report import Architecture
from sbnconv._source import IMAGENET, Normalization
from tests.equality import assert_same
from tests.helpers import SAMPLES, load
from tests.model.support import (
    SMALL,
    asked,
    assert_computes_the_same,
    codes,
    library_model,
    loaded,
    prefixed,
    proposed,
    unknowns,
)


@pytest.fixture(scope="module")
def state():
    return library_model(SMALL).state_dict()


class TestKnownOrAsked:
    def test_keys_only_propose_the_model_and_its_input(self, tmp_path, state):
        result = proposed(tmp_path, state)
        assert [each.words for each in result.unknowns] == [("--model", SMALL)]
        assert (result.config.shape, result.config.is_saved) == ((1, 3, 160, 160), False)
        assert result.notes == []

    @pytest.mark.parametrize("spec", ["auto", "test_resnet", SMALL])
    def test_a_fine_tuned_lightning_checkpoint(self, tmp_path, spec):
        model = library_model(SMALL, num_classes=3, in_chans=1).half().float()
        state = prefixed("model.", {key: value.half() for key, value in model.state_dict().items()})
        result = loaded(tmp_path, {"state_dict": state | {"loss_fn.weight": torch.ones(3)}}, spec)
        assert result.architecture == Architecture(SMALL, {"num_classes": 3, "in_chans": 1})
        assert result.config.shape == (1, 1, 160, 160)
        assert codes(result) == ["keys-set-aside", "wrapper-left-out"]
        assert_computes_the_same(result.module, model, (2, 1, 32, 32))

    @pytest.mark.parametrize(
        ("record", "prefix", "is_known"),
        [
            ({"arch": "test_resnet"}, "", True),
            ({"arch": "test_resnet"}, "module.", True),
            ({"arch": "test_resnet"}, "model.", False),
            ({"arch": "resnet50"}, "", False),
            ({"hyper_parameters": {"arch": "test_resnet"}}, "model.", False),
            ({"args": argparse.Namespace(backbone="test_resnet")}, "", False),
        ],
    )
    def test_only_the_file_s_own_name_for_all_of_it_needs_no_question(
        self, tmp_path, state, record, prefix, is_known
    ):
        value = {"state_dict": prefixed(prefix, state), **record}
        assert asked(tmp_path, value) == ({} if is_known else {"--model": SMALL})

    def test_a_script_s_setting_is_asked_about(self, tmp_path, state):
        args = argparse.Namespace(output_stride=16, num_classes=7)
        assert asked(tmp_path, {"model": state, "args": args}, "auto") == {"--model-arg output_stride": None}

    def test_timm_s_training_script_gives_settings_and_input(self, tmp_path):
        model = library_model(SMALL, global_pool="max", act_layer="silu")
        args = argparse.Namespace(
            model="test_resnet", gp="max", model_kwargs={"act_layer": "silu"}, img_size=96, crop_pct=None,
            mean=[0.1, 0.2, 0.3], std=[0.5, 0.5, 0.5], momentum=0.9, bn_eps=None,
        )  # fmt: skip
        result = loaded(tmp_path, {"arch": "test_resnet", "args": args, "state_dict": model.state_dict()})
        assert (result.config.shape, result.config.is_saved) == ((1, 3, 96, 96), True)
        assert result.config.normalization == Normalization((0.1, 0.2, 0.3), (0.5, 0.5, 0.5))
        assert_computes_the_same(result.module, model)

    def test_a_recorded_name_serves_beyond_the_index(self, tmp_path):
        state = library_model("timm:test_convnext", num_classes=3).state_dict()
        result = loaded(tmp_path, {"arch": "test_convnext", "state_dict": state})
        assert result.architecture == Architecture("timm:test_convnext", {"num_classes": 3})
        assert asked(tmp_path, state) == {"--model": None}

    def test_auto_asks_between_common_look_alikes(self, tmp_path):
        state = library_model("timm:tf_mobilenetv3_small_075").state_dict()
        (unknown,) = unknowns(tmp_path, state, "auto")
        assert unknown.proposal == "timm:mobilenetv3_small_075"
        assert "timm:tf_mobilenetv3_small_075" in unknown.reason

    def test_auto_takes_the_usual_one_without_a_note(self, tmp_path):
        result = loaded(tmp_path, library_model("timm:resnet18").state_dict(), "auto")
        others = ["timm:resnet18", "timm:resnetblur18"]
        assert (result.architecture, result.notes) == (Architecture("torchvision:resnet18", {}, others), [])

    def test_auto_takes_a_whole_model_as_it_is(self, tmp_path):
        model = nn.Sequential(nn.Tanh(), library_model(SMALL))
        assert_computes_the_same(loaded(tmp_path, model, "auto").module, model)

    def test_auto_takes_only_the_tensors_of_one_that_is_not_trusted(self, tmp_path):
        model = library_model(SMALL)
        model.log = print
        assert not hasattr(loaded(tmp_path, model, "auto").module, "log")

    def test_an_averaged_and_pruned_model_is_recognised(self, tmp_path):
        averaged = torch.optim.swa_utils.AveragedModel(library_model(SMALL))
        prune.l1_unstructured(averaged.module.conv1[0], "weight", 0.5)
        assert_computes_the_same(loaded(tmp_path, averaged.state_dict(), "auto").module, averaged)


@pytest.mark.slow
class TestTorchvisionChangedByHand:
    def check(self, tmp_path, model, arguments, shape=(2, 3, 32, 32), **options):
        result = loaded(tmp_path, model.state_dict(), "auto", **options)
        assert result.architecture.arguments == arguments
        assert_computes_the_same(result.module, model, shape)
        return result.config

    def test_first_and_last_layers(self, tmp_path):
        model = library_model("torchvision:shufflenet_v2_x0_5")
        model.conv1[0], model.fc = nn.Conv2d(5, 24, 3, 2, 1, bias=False), nn.Linear(1024, 2)
        config = self.check(tmp_path, model, {"num_classes": 2, "in_chans": 5}, (2, 5, 32, 32))
        assert (config.shape, config.normalization) == ((1, 5, 224, 224), None)

    def test_no_classifier_or_no_last_layer(self, tmp_path):
        model = library_model("torchvision:mobilenet_v3_small")
        model.classifier[-1] = nn.Identity()
        assert self.check(tmp_path, model, {"num_classes": 0}).normalization == IMAGENET
        model.classifier = nn.Identity()
        self.check(tmp_path, model, {"classifier": False})

    def test_what_pretrained_weights_change_is_asked_for(self, tmp_path):
        model = library_model("torchvision:googlenet", init_weights=False, transform_input=True)
        model.fc = nn.Linear(1024, 2)
        assert asked(tmp_path, model.state_dict(), "auto") == {"--model-arg transform_input": "True"}
        given = {"transform_input": True}
        self.check(tmp_path, model, {"num_classes": 2, "aux_classes": 1000, **given}, model_args=given)

    def test_densenet_s_published_keys(self, tmp_path):
        model = library_model("torchvision:densenet121")
        old = {re.sub(r"(layer\d+\.(norm|conv))(\d)", r"\1.\3", k): v for k, v in model.state_dict().items()}
        assert "features.denseblock1.denselayer1.norm.1.weight" in old
        assert_computes_the_same(loaded(tmp_path, old, "auto").module, model)

    def test_a_model_that_demands_a_version_from_a_file_without_one(self, tmp_path):
        model = library_model("torchvision:mnasnet0_5")
        assert_computes_the_same(loaded(tmp_path, dict(model.state_dict()), "auto").module, model)


@pytest.mark.slow
class TestNearest:
    """Each builder is completed as its owner would, and must then compute what the changed model does."""

    def check(self, tmp_path, code, model, spec, *blanks, named=None):
        (unknown,) = unknowns(tmp_path, model.state_dict(), named)
        assert (unknown.words, spec in unknown.reason) == (("--model", "MODEL"), True)
        source = re.sub("#.*", "", unknown.template)
        assert source.count("...") == len(blanks)
        for blank in blanks:
            source = source.replace("...", blank, 1)
        code(source)
        assert_computes_the_same(loaded(tmp_path, model.state_dict(), "net.py:build").module, model)

    @pytest.mark.parametrize("named", [None, "resnet18"])
    def test_a_stem_for_small_images(self, tmp_path, code, named):
        model = library_model("torchvision:resnet18", num_classes=4)
        model.conv1, model.maxpool = nn.Conv2d(3, 64, 3, 1, 1, bias=False), nn.Identity()
        self.check(tmp_path, code, model, "torchvision:resnet18", "1", "1", "nn.Identity()", named=named)

    def test_group_norm(self, tmp_path, code):
        model = library_model("torchvision:mobilenet_v2", norm_layer=partial(nn.GroupNorm, 8))
        self.check(tmp_path, code, model, "torchvision:mobilenet_v2", "8")

    def test_other_channels(self, tmp_path, code):
        model = library_model("torchvision:mobilenet_v2", width_mult=0.3, num_classes=2)
        self.check(tmp_path, code, model, "torchvision:mobilenet_v2")

    def test_a_head_with_dropout(self, tmp_path, code):
        model = library_model(SMALL)
        model.fc = nn.Sequential(nn.Dropout(), nn.Linear(96, 3))
        self.check(tmp_path, code, model, SMALL, "nn.Sequential(nn.Dropout(), nn.Linear(96, 3))")

    def test_a_changed_backbone_under_a_head(self, tmp_path, code):
        model = code("""
            class Own(nn.Module):
                def forward(self, x):
                    return self.head(self.encoder(x))
            """, name="own.py").Own()  # fmt: skip
        model.encoder, model.head = library_model("torchvision:resnet18"), nn.Linear(512, 2)
        model.encoder.conv1, model.encoder.fc = nn.Conv2d(3, 64, 3, 1, 1, bias=False), nn.Identity()
        blanks = "return self.head(self.encoder(x))", "1", "1", "model.maxpool", "nn.Identity()"
        self.check(tmp_path, code, model, "torchvision:resnet18", *blanks, "nn.Linear(512, 2)")

    def test_a_stranger_has_none(self, tmp_path):
        (unknown,) = unknowns(tmp_path, load(SAMPLES / "shapes.pt").state_dict())
        assert (unknown.proposal, unknown.template) == (None, "")

    @pytest.mark.parametrize("prefix", ["", "module."])
    def test_a_part_has_a_key_that_works(self, tmp_path, prefix):
        model = nn.ModuleDict({"backbone": library_model(SMALL, num_classes=0), "head": nn.Linear(96, 2)})
        value, key = {"net": prefixed(prefix, model.state_dict())}, f"net.{prefix}backbone"
        assert f"--key {key}" in unknowns(tmp_path, value)[0].reason
        assert_computes_the_same(loaded(tmp_path, value, "auto", key=key).module, model["backbone"])


class TestNamed:
    @pytest.mark.parametrize(
        ("typed", "spec"),
        [
            ("torchvision.models.shufflenet_v2_x0_5", "torchvision:shufflenet_v2_x0_5"),
            ("torchvision.models:shufflenet_v2_x0_5", "torchvision:shufflenet_v2_x0_5"),
            ("ShuffleNet-V2-x0.5", "torchvision:shufflenet_v2_x0_5"),
            ("timm/test_resnet.r160_in1k", "timm:test_resnet.r160_in1k"),
            ("test_resnet.r160_in1k", "timm:test_resnet.r160_in1k"),
            ("timm.models.resnet.test_resnet", "timm:test_resnet"),
        ],
    )
    def test_as_people_type_it_and_the_folder_stays_unimportable(self, tmp_path, monkeypatch, typed, spec):
        monkeypatch.chdir(tmp_path)
        result = loaded(tmp_path, library_model(spec, num_classes=2).state_dict(), typed)
        assert (result.architecture.model, result.architecture.arguments) == (spec, {"num_classes": 2})
        assert str(tmp_path) not in sys.path

    def test_a_file_of_the_same_name_is_asked_about(self, tmp_path, code, state):
        code("raise SystemExit", name="test_resnet.py", run=False)
        assert asked(tmp_path, state, "test_resnet") == {"--model": "test_resnet.py"}

    @pytest.mark.slow
    def test_nothing_is_downloaded(self, tmp_path, no_network):
        attempts = no_network()
        spec = "torchvision:lraspp_mobilenet_v3_large"
        state = library_model(spec, weights_backbone=None).state_dict()
        assert_same(state, loaded(tmp_path, state, spec).module.state_dict())
        assert attempts == []

    @pytest.mark.parametrize(
        ("spec", "word"),
        [
            ("timm:test_byobnet", f"--model {SMALL}"),
            ("resnet51", "resnet5"),
            ("timm:", "torchvision:NAME"),
            ("torchvision:resnet51", "resnet5"),
            ("timm:hf-hub", "hf-hub"),
            ("absent.py:build", "absent.py"),
            ("absent_package.net:build", "absent_package"),
            ("builtins:dict", "torch.nn.Module"),
        ],
    )
    def test_a_wrong_name_gets_the_way_on(self, tmp_path, state, spec, word):
        with pytest.raises(SbnconvError, match=re.escape(word)):
            loaded(tmp_path, state, spec)

    @pytest.mark.parametrize("spec", [None, SMALL])
    def test_a_missing_library_gives_the_install_command(self, tmp_path, monkeypatch, state, spec):
        monkeypatch.setitem(sys.modules, "timm", None)
        with pytest.raises(SbnconvError, match="pip install timm"):
            loaded(tmp_path, state, spec)
