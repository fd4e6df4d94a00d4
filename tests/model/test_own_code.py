"""`--model` with the user's own code: finding the constructor, and its arguments."""

import argparse
import itertools
import json
import runpy
import sys
import textwrap

import pytest
import torch
from tests.load.support import assert_computes_the_same, calibrated, library_model, loaded, prefixed
from torch import nn

from sbnconv import SbnconvError
from sbnconv._layers import Contents
from sbnconv._load import try_fit
from sbnconv._load_options import LoadOptions
from tests.equality import assert_same
from tests.helpers import SAMPLES, load, save

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

NET = """
class Block(nn.Sequential):
    def __init__(self, inputs, outputs, act):
        super().__init__(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), act)

class Net(nn.Module):
    def __init__(self, bands=3, kinds=10, width=8, depth=2, act="ReLU", dropout=0.1, bias=True):
        super().__init__()
        act = getattr(nn, act) if isinstance(act, str) else act
        self.body = nn.Sequential(*(Block(width if i else bands, width, act()) for i in range(depth)))
        self.out = nn.Linear(width, kinds, bias=bias)

    def forward(self, x):
        return self.out(self.body(x).mean((2, 3)))
"""
_numbers = itertools.count()


@pytest.fixture
def code(tmp_path, monkeypatch):
    """Writes a file in the working folder, and returns its name and its globals."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(*sources):
        name = f"own_code_{next(_numbers)}.py"
        parts = ["import torch\nfrom torch import nn\n", *map(textwrap.dedent, sources)]
        (tmp_path / name).write_text("\n".join(parts))
        return name, argparse.Namespace(**runpy.run_path(name))

    return write


class TestFindingTheConstructor:
    def test_the_sample(self, tmp_path):
        result = loaded(tmp_path, load(SAMPLES / "shapes.pt").state_dict(), str(SAMPLES / "shapes.py"))
        assert result.architecture.model.endswith("shapes.py:build")
        assert result.notes == []

    def test_nothing_else_is_called(self, tmp_path, code):
        file, own = code(
            NET,
            """
            def mark():
                open("called", "w").close()
            def wipe() -> nn.Module:
                mark()
            def accuracy():
                mark()
                return Net()(torch.ones(1, 3, 4, 4)).sum()
            def epoch(model):
                model(torch.ones(2, 3, 4, 4)).sum().backward()
            def train():
                mark()
                model = Net()
                epoch(model)
                return model
            class Data:
                def __init__(self):
                    mark()
            """,
        )
        assert loaded(tmp_path, own.Net().state_dict(), file).architecture.model == f"{file}:Net"
        assert not (tmp_path / "called").exists()

    def test_a_script_that_imports_its_model_and_its_training(self, tmp_path, code):
        net, own = code(NET)
        engine, _ = code("""
            def go(model):
                open("called", "w").close()
                model(torch.ones(2, 3, 4, 4)).sum().backward()
            """)
        sys.path.insert(0, str(tmp_path))
        script, _ = code(f"""
            from {net.removesuffix(".py")} import Net
            from {engine.removesuffix(".py")} import go
            def experiment():
                model = Net()
                go(model)
                return model
            def main():
                open("called", "w").close()
                return Net()
            def restore(path):
                open("called", "w").close()
                return Net()
            """)
        assert loaded(tmp_path, own.Net().state_dict(), script).architecture.model == f"{script}:Net"
        assert not (tmp_path / "called").exists()

    def test_a_function_that_alters_a_library_model(self, tmp_path, code):
        pytest.importorskip("timm")
        file, own = code("""
            def _base():
                import timm
                return timm.create_model("test_resnet")
            def make(outputs=2, pretrained=True):
                assert not pretrained
                model = _base()
                model.fc = nn.Sequential(nn.Dropout(), nn.Linear(96, outputs))
                return model.eval()
            """)
        result = loaded(tmp_path, own.make(7, False).state_dict(), file.removesuffix(".py"))
        assert result.architecture.arguments == {"pretrained": False, "outputs": 7}

    def test_constructors_that_compute_the_same_are_one_answer(self, tmp_path, code):
        file, own = code(NET, "def wide(**more):\n    return Net(width=16, **more)")
        result = loaded(tmp_path, own.wide(kinds=3).state_dict(), file)
        assert result.architecture.model == f"{file}:wide"
        assert (result.architecture.arguments, result.architecture.alternatives) == (
            {"kinds": 3},
            [f"{file}:Net"],
        )

    def test_those_that_differ_need_evidence(self, tmp_path, code):
        file, own = code(NET, "def soft():\n    return Net(act='ELU')")
        with pytest.raises(SbnconvError, match=f"`--model {file}:Net` or `--model {file}:soft`"):
            loaded(tmp_path, own.soft().state_dict(), file)
        assert loaded(
            tmp_path, {"arch": "soft", "net": own.soft().state_dict()}, file
        ).architecture.model.endswith("soft")
        state = calibrated(own.soft(), torch.randn(8, 3, 32, 32)).state_dict()
        assert loaded(tmp_path, state, file).architecture.model == f"{file}:soft"

    def test_the_nearest_one_explains_what_does_not_fit(self, tmp_path, code):
        file, own = code(NET)
        with pytest.raises(SbnconvError, match=rf"do not fit {file}:Net: 1 unexpected key \(extra.weight\)"):
            loaded(tmp_path, own.Net().state_dict() | {"extra.weight": torch.ones(1)}, file)
        with pytest.raises(SbnconvError, match=r"fit nothing that --model .* offers \(Block, Net\)"):
            loaded(tmp_path, {"other.weight": torch.ones(1)}, file)
        with pytest.raises(SbnconvError, match=r"has no torch\.nn\.Module class"):
            loaded(tmp_path, own.Net().state_dict(), code("x = 1")[0])


class TestArgumentsFromShapes:
    @pytest.mark.parametrize(
        "arguments",
        [
            {"kinds": 3},
            {"bands": 1, "kinds": 8},
            {"width": 12, "bands": 12, "kinds": 12},
            {"depth": 4, "bias": False},
        ],
        ids=str,
    )
    def test_whatever_they_are_called(self, tmp_path, code, arguments):
        file, own = code(NET)
        model = own.Net(**arguments)
        result = loaded(tmp_path, model.state_dict(), f"{file}:Net")
        assert result.architecture.arguments == arguments
        assert_computes_the_same(result.module, model, (2, arguments.get("bands", 3), 8, 8))

    def test_required_ones_and_arithmetic(self, tmp_path, code):
        file, own = code("""
            def detector(c, nc, size=16, scale=1.0):
                width = int(8 * scale)
                head = nn.Linear(width * size**2, 3 * (nc + 5))
                return nn.Sequential(nn.Conv2d(c, width, 1), nn.Flatten(), head)
            """)
        result = loaded(tmp_path, own.detector(2, 20, 12, 1.5).state_dict(), file)
        assert result.architecture.arguments == {"c": 2, "nc": 20, "size": 12, "scale": 1.5}

    def test_a_required_one_that_no_shape_shows_is_asked_for(self, tmp_path, code):
        file, own = code("def strided(outputs, stride):\n    return nn.Conv2d(3, outputs, 1, stride)")
        with pytest.raises(SbnconvError, match=r"stride.*--model-arg"):
            loaded(tmp_path, own.strided(4, 2).state_dict(), f"{file}:strided")
        result = loaded(tmp_path, own.strided(4, 2).state_dict(), file, model_args={"stride": 2})
        assert result.architecture.arguments == {"outputs": 4, "stride": 2}

    def test_two_explanations_are_no_answer(self, tmp_path, code):
        file, own = code("""
            def upscaler(colours=3, scale=2):
                return nn.Sequential(nn.Conv2d(3, colours * scale**2, 1), nn.PixelShuffle(scale))
            """)
        with pytest.raises(SbnconvError, match="--model-arg colours=12 or --model-arg scale=4"):
            loaded(tmp_path, own.upscaler(scale=4).state_dict(), file)

    def test_audit_s_question_is_about_the_call_as_it_is_named(self, tmp_path, code):
        file, own = code(NET)
        contents = Contents(save(own.Net(bands=1).state_dict(), tmp_path / "in.pt"))
        assert "--model-arg bands=1" in try_fit(contents, LoadOptions(f"{file}:Net")).mismatch.remedy
        assert not try_fit(contents, LoadOptions(file)).mismatch


class TestRecordedArguments:
    @pytest.mark.parametrize(
        "record",
        [
            {"hyper_parameters": {"act": "GELU", "lr": 0.1, "kinds": 99}},
            {"args": argparse.Namespace(act="GELU", lr=0.1, width=None)},
            {"config": {"model": {"act": nn.GELU}}},
        ],
        ids=lambda record: next(iter(record)),
    )
    def test_are_used_unless_the_weights_or_the_user_say_otherwise(self, tmp_path, code, record):
        file, own = code(NET)
        model = own.Net(kinds=2, act="GELU")
        value = {"state_dict": model.state_dict(), **record}
        result = loaded(tmp_path, value, f"{file}:Net")
        assert_computes_the_same(result.module, model)
        assert "Took act=" in result.notes[0]
        assert json.dumps(result.architecture.arguments)
        assert type(loaded(tmp_path, value, file, model_args={"act": "Tanh"}).module.body[0][2]) is nn.Tanh

    def test_a_config_beside_the_file(self, tmp_path, code):
        file, own = code(NET)
        (tmp_path / "config.json").write_text(json.dumps({"act": "SiLU", "epochs": 3}))
        assert loaded(tmp_path, own.Net().state_dict(), file).architecture.arguments == {"act": "SiLU"}

    def test_the_optimizer_s_eps_is_not_the_model_s(self, tmp_path, code):
        file, own = code("def norm(eps=1e-5):\n    return nn.BatchNorm1d(2, eps)")
        value = {"model": own.norm().state_dict(), "args": argparse.Namespace(eps=1e-8)}
        assert loaded(tmp_path, value, file).module.eps == 1e-5

    def test_a_setting_that_means_something_else_is_left_out(self, tmp_path, code):
        file, own = code("def made(norm=nn.BatchNorm1d):\n    return norm(2)")
        value = {"model": own.made().state_dict(), "args": argparse.Namespace(norm="batch")}
        assert "Left out the recorded norm='batch'" in loaded(tmp_path, value, f"{file}:made").notes[0]

    def test_a_namespace_is_passed_whole(self, tmp_path, code):
        file, own = code(NET, "def make(args):\n    return Net(act=args.activation)")
        value = {"model": own.Net().state_dict(), "args": argparse.Namespace(activation="ELU", out=tmp_path)}
        assert type(loaded(tmp_path, value, f"{file}:make").module.body[0][2]) is nn.ELU

    def test_one_that_is_code_needs_trust(self, tmp_path, code):
        file, own = code(
            "def made(fn=None):\n    model = nn.Linear(1, 1)\n    model.fn = fn\n    return model"
        )
        value = {"state_dict": own.made().state_dict(), "hyper_parameters": {"fn": textwrap.dedent}}
        result = loaded(tmp_path, value, file)
        assert result.module.fn is None
        assert "records fn, which cannot be read" in result.notes[0]
        assert loaded(tmp_path, value, file, trust=True).module.fn is textwrap.dedent

    @pytest.mark.slow
    @pytest.mark.parametrize("has_forward", [True, False])
    def test_lightning(self, tmp_path, code, has_forward):
        lightning = pytest.importorskip("lightning")
        file, own = code(
            NET,
            f"""
            import lightning
            class Lit(lightning.LightningModule):
                def __init__(self, gain, **options):
                    super().__init__()
                    self.save_hyperparameters()
                    self.model = Net(**options)
                    self.criterion = nn.CrossEntropyLoss(torch.ones(3))
                def {"forward" if has_forward else "predict_step"}(self, x):
                    return self.model(x) * self.hparams.gain
            """,
        )
        model = own.Lit(2.5, act="SiLU", kinds=3)
        trainer = lightning.Trainer(logger=False, accelerator="cpu")
        trainer.strategy.connect(model)
        trainer.save_checkpoint("lit.ckpt")
        result = loaded(tmp_path, load("lit.ckpt"), file)
        assert_computes_the_same(result.module, model if has_forward else model.model)


class TestWhatTorchAccepts:
    def test_a_flop_counter_s_keys(self, tmp_path, code):
        file, own = code(NET)
        state = own.Net().state_dict()
        extra = {"total_ops": torch.zeros(1), "body.0.total_params": torch.zeros(1)}
        result = loaded(tmp_path, prefixed("module.", state) | extra, f"{file}:Net")
        assert_same(state, result.module.state_dict())
        assert result.notes == ["Set aside 2 keys that a FLOP counter left (total_ops, body.0.total_params)."]

    def test_observers_that_take_on_a_shape(self, tmp_path, code):
        file, own = code("""
            from torch.ao import quantization
            def prepared():
                model = nn.Sequential(quantization.QuantStub(), nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4))
                model.qconfig = quantization.get_default_qat_qconfig("x86", version=0)
                return quantization.prepare_qat(model)
            """)
        model = own.prepared()
        model(torch.randn(2, 3, 4, 4))
        assert_same(
            model.state_dict(), loaded(tmp_path, model.state_dict(), f"{file}:prepared").module.state_dict()
        )

    def test_extra_state_and_a_load_of_its_own(self, tmp_path, code):
        file, own = code("""
            class Scaled(nn.Linear):
                def __init__(self):
                    super().__init__(2, 2)
                    self.settings = {}
                def get_extra_state(self):
                    return self.settings
                def set_extra_state(self, state):
                    self.settings = state
                def load_state_dict(self, state):
                    super().load_state_dict({key.replace("old_", ""): value for key, value in state.items()})
            """)
        model = own.Scaled()
        model.settings = {"scale": [1, 2]}
        state = model.state_dict()
        state["old_bias"] = state.pop("bias")
        result = loaded(tmp_path, state, file).module
        assert result.settings == {"scale": [1, 2]}
        assert torch.equal(result.bias, model.bias)


class TestAsPeopleTypeIt:
    @pytest.mark.parametrize(
        "form",
        [
            "{0}.py::Net",
            "{0}.py:Net()",
            "~/{0}.py:Net",
            "~/{0}.py",
            "./{0}:Net",
            "{0}.Net",
            "{0}",
            " {0}.py.Net ",
        ],
    )
    def test_own_code(self, tmp_path, code, monkeypatch, form):
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.setenv("USERPROFILE", str(tmp_path))
        file, own = code(NET)
        state = own.Net().state_dict()
        assert_same(state, loaded(tmp_path, state, form.format(file.removesuffix(".py"))).module.state_dict())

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
    def test_libraries(self, tmp_path, typed, spec):
        result = loaded(tmp_path, library_model(spec, num_classes=2).state_dict(), typed)
        assert (result.architecture.model, result.architecture.arguments) == (spec, {"num_classes": 2})
