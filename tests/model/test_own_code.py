"""`--model` with the user's own code: importing it, finding the constructor, and its arguments."""

import argparse
import json
import subprocess
import sys
import textwrap

import pytest
import torch
from PIL import Image
from torch import nn

from sbnconv import SbnconvError
from tests.equality import assert_same
from tests.helpers import cli_json, load, save
from tests.model.support import (
    asked,
    assert_computes_the_same,
    codes,
    loaded,
    prefixed,
    proposed,
    unknowns,
)

pytestmark = pytest.mark.filterwarnings("ignore")

NET = """
class Block(nn.Sequential):
    def __init__(self, inputs, outputs, act):
        super().__init__(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), act)

class Net(nn.Module):
    def __init__(self, bands=3, kinds=10, width=8, depth=2, act="ReLU", dropout=0.1, bias=True, wipe=False):
        super().__init__()
        if wipe:
            open("wiped", "w").close()
        with open("builds", "a") as log:
            log.write("x")
        act = getattr(nn, act) if isinstance(act, str) else act
        self.body = nn.Sequential(*(Block(width if i else bands, width, act()) for i in range(depth)))
        self.out = nn.Linear(width, kinds, bias=bias)

    def forward(self, x):
        return self.out(self.body(x).mean((2, 3)))
"""


def model_of(parameters, *lines):
    """The source of a class Net, whose layers are the last line."""
    body = [*lines[:-1], f"super().__init__({lines[-1]})"]
    return f"class Net(nn.Sequential):\n    def __init__(self, {parameters}):\n" + textwrap.indent(
        "\n".join(body), " " * 8
    )


class TestImporting:
    @pytest.mark.slow
    @pytest.mark.parametrize(
        ("folder", "line", "has_init"),
        [
            ("pkg", "from .parts import Block", False),
            ("pkg", "from .parts import Block", True),
            ("top/pkg", "from ..pkg.parts import Block", False),
            ("pkg", "from pkg.parts import Block", False),
        ],
    )
    def test_a_saved_model_records_the_name_that_loads_from_here(
        self, tmp_path, code, folder, line, has_init
    ):
        code("class Block(nn.BatchNorm1d): pass", name=f"{folder}/parts.py")
        code(line, model_of("", "nn.Linear(4, 4), Block(4)"), name=f"{folder}/net.py", run=False)
        if has_init:
            (tmp_path / folder / "__init__.py").touch()
        state = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).state_dict()
        module = loaded(tmp_path, state, f"{folder}/net.py").module
        assert type(module).__module__ == f"{folder.replace('/', '.')}.net"

    def test_a_neighbour_is_imported_by_its_bare_name(self, tmp_path, code):
        code("class Block(nn.BatchNorm1d): pass", name="lib/parts.py")
        code("from parts import Block", model_of("", "Block(4)"), name="lib/net.py", run=False)
        assert loaded(tmp_path, nn.Sequential(nn.BatchNorm1d(4)).state_dict(), "lib/net.py").module[0].eps

    def test_a_folder_named_like_an_installed_package(self, tmp_path, code):
        own = code(NET, name="json/net.py")
        assert type(loaded(tmp_path, own.Net().state_dict(), "json/net.py").module).__module__ == "net"

    @pytest.mark.parametrize(
        "ending",
        [
            "for step in range(2):\n    Net()(torch.ones(2, 3, 4, 4)).sum().backward()",
            "def epoch(loss):\n    loss.backward()\ndef main():\n    epoch(None)\nmain()",
            "Trainer(max_epochs=1).fit(Net())",
        ],
    )
    @pytest.mark.parametrize("spec", ["net.py", "net.py:Net", "net:Net"])
    def test_a_script_that_trains_is_not_run(self, tmp_path, code, ending, spec):
        code("open('ran', 'w').close()", NET, ending, run=False)
        with pytest.raises(SbnconvError, match="__main__"):
            loaded(tmp_path, nn.Linear(1, 1).state_dict(), spec)
        assert not (tmp_path / "ran").exists()

    def test_one_that_trains_through_another_file_is_stopped_before_it_saves(self, tmp_path, code):
        code("def go(model):\n    torch.optim.SGD(model.parameters()).step()", name="engine.py")
        code("import engine", NET, "engine.go(Net())\nopen('saved', 'w').close()", run=False)
        with pytest.raises(SbnconvError, match="__main__"):
            loaded(tmp_path, nn.Linear(1, 1).state_dict(), "net.py")
        assert not (tmp_path / "saved").exists()
        torch.optim.SGD(nn.Linear(1, 1).parameters()).step()

    def test_a_guarded_script_that_parses_its_arguments(self, tmp_path, code):
        state = code(NET, name="first.py").Net().state_dict()
        parse = "import argparse\nargs = argparse.ArgumentParser().parse_args()"
        code(parse, NET, "if __name__ == '__main__':\n    Net()(0).backward()", run=False)
        before = list(sys.argv)
        assert_same(state, loaded(tmp_path, state, "net.py").module.state_dict())
        assert sys.argv == before

    @pytest.mark.parametrize(
        "form",
        [
            "net.py::Net",
            "net.py:Net()",
            "~/net.py:Net",
            "~/net.py",
            "./net:Net",
            "net.Net",
            "net",
            " net.py.Net ",
        ],
    )
    def test_as_people_type_it(self, tmp_path, code, monkeypatch, form):
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.setenv("USERPROFILE", str(tmp_path))
        state = code(NET).Net().state_dict()
        assert_same(state, loaded(tmp_path, state, form).module.state_dict())


class TestFindingTheConstructor:
    @pytest.mark.parametrize("spec", ["net.py", "net.py:Net"])
    def test_a_class_whose_defaults_fit_is_built_once(self, tmp_path, code, spec):
        state = code(NET).Net().state_dict()
        (tmp_path / "builds").unlink()
        assert loaded(tmp_path, state, spec).architecture.model == "net.py:Net"
        assert (tmp_path / "builds").read_text() == "x"

    def test_no_function_is_called(self, tmp_path, code):
        own = code(NET, "def start_again():\n    open('called', 'w').close()\n    return Net()")
        assert loaded(tmp_path, own.Net().state_dict(), "net.py").architecture.model == "net.py:Net"
        assert not (tmp_path / "called").exists()

    def test_functions_are_offered_and_the_plain_one_proposed(self, tmp_path, code):
        own = code(
            "def build():\n    return nn.Sequential(nn.BatchNorm1d(2))\ndef mean(x):\n    return x.mean()"
        )
        assert asked(tmp_path, own.build().state_dict(), "net.py") == {"--model": "net.py:build"}

    def test_one_with_side_effects_is_not_proposed(self, tmp_path, code):
        code("import os\ndef reset():\n    os.remove('in.pt')\n    return nn.Sequential(nn.BatchNorm1d(2))")
        (unknown,) = unknowns(tmp_path, nn.BatchNorm1d(2).state_dict(), "net.py")
        assert unknown.proposal is None
        assert "net.py:reset" in unknown.reason

    def test_a_family_s_functions_are_offered_beside_its_arguments(self, tmp_path, code):
        own = code(
            model_of("block, widths", "*(block(width) for width in widths)"),
            "def small():\n    return Net(nn.BatchNorm1d, [2])",
            "def large():\n    return Net(nn.BatchNorm1d, [2, 2])",
        )
        state = own.large().state_dict()
        found = unknowns(tmp_path, state, "net.py")
        assert [each.option for each in found] == ["--model-arg block", "--model-arg widths"]
        assert "net.py:small, net.py:large" in found[0].reason
        given = {"block": "nn.BatchNorm1d", "widths": [2, 2]}
        assert_same(state, loaded(tmp_path, state, "net.py", model_args=given).module.state_dict())

    @pytest.mark.parametrize(
        "other",
        [
            "def soft():\n    net = Net()\n    net.body[0][2] = nn.ELU()\n    return net",
            "net = Net()\nnet.body[0][2] = nn.ELU()",
            "class Scaled(Net):\n    def forward(self, x):\n        return super().forward(x / 255)",
            "class Strided(Net):\n    def __init__(self, stride):\n        super().__init__()",
        ],
    )
    def test_another_way_to_build_it_leaves_the_choice_open(self, tmp_path, code, other):
        assert asked(tmp_path, code(NET, other).Net().state_dict(), "net.py") == {"--model": None}

    @pytest.mark.parametrize(
        "use",
        [
            "if __name__ == '__main__':\n    net = Net(3, 10, 8, 2, 'ELU')",
            "def soft():\n    return Net(act='ELU')",
            "def soft(act=nn.ELU):\n    return Net(act=act)",
            "SOFT = {'act': 'ELU', 'width': 8, 'bias': True}\ndef soft():\n    return Net(**SOFT)",
        ],
    )
    def test_an_argument_that_the_file_passes_is_asked_for(self, tmp_path, code, use):
        state = code(NET, use).Net().state_dict()
        assert asked(tmp_path, state, "net.py") == {"--model-arg act": None}
        assert asked(tmp_path, state, "net.py", model_args={"act": "ReLU"}) == {}

    def test_keywords_that_cannot_be_read_put_every_hidden_default_in_question(self, tmp_path, code):
        state = code(NET, "def main(args):\n    net = Net(**vars(args))").Net(act="ELU").state_dict()
        defaults = {"act": "'ReLU'", "dropout": "0.1", "bias": "True", "wipe": "False"}
        assert asked(tmp_path, state, "net.py") == {f"--model-arg {k}": v for k, v in defaults.items()}
        saved = {"state_dict": state, "args": {"act": "ELU", "dropout": 0.1, "bias": True, "wipe": False}}
        assert asked(tmp_path, saved, "net.py") == {"--model-arg act": None}

    @pytest.mark.parametrize(
        "use",
        [
            "def wide(kinds=10):\n    return Net(kinds=kinds, width=16, act='ReLU')",
            "def wide(**more):\n    return Net(width=16, **more)",
        ],
    )
    def test_a_way_that_the_shapes_rule_out_does_not(self, tmp_path, code, use):
        own = code(NET, use)
        assert loaded(tmp_path, own.Net().state_dict(), "net.py").architecture.arguments == {}

    def test_a_model_that_the_file_has_built(self, tmp_path, code):
        own = code("model = nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.BatchNorm2d(4))")
        assert_computes_the_same(loaded(tmp_path, own.model.state_dict(), "net.py").module, own.model)

    def test_the_class_of_the_whole_file_is_proposed_and_never_a_helper(self, tmp_path, code):
        own = code(
            "class Gain(nn.PReLU):\n    pass",
            model_of("config", "nn.Conv2d(3, config['width'], 3), nn.BatchNorm2d(config['width']), Gain()"),
        )
        state = own.Net({"width": 8}).state_dict()
        (unknown,) = unknowns(tmp_path, state, "net.py")
        assert unknown.option == "--model-arg config"
        assert "net.py:Net" in unknown.reason
        with pytest.raises(SbnconvError) as error:
            loaded(tmp_path, state, "net.py:Gain")
        assert "--key" not in str(error.value)

    def test_keys_that_are_no_class_s(self, tmp_path, code):
        code(NET)
        (unknown,) = unknowns(tmp_path, {"other.weight": torch.ones(1)}, "net.py")
        assert unknown.words == ("--model", "MODEL")
        assert "Block" not in unknown.reason


class TestWrappers:
    WRAPPER = """
        class Trained(nn.Module):
            def __init__(self, {}):
                super().__init__()
                self.model = Net()
            def forward(self, x):
                return self.model(x / 255)
        """

    def test_the_wrapper_is_taken_if_it_is_there(self, tmp_path, code):
        model = code(NET, self.WRAPPER.format("")).Trained()
        assert_computes_the_same(loaded(tmp_path, model.state_dict(), "net.py").module, model)

    def test_also_if_it_lacks_an_argument(self, tmp_path, code):
        model = code(NET, self.WRAPPER.format("seed")).Trained(0)
        assert asked(tmp_path, model.state_dict(), "net.py") == {"--model-arg seed": None}

    def test_the_model_inside_must_be_named(self, tmp_path, code):
        state = prefixed("model.", code(NET).Net().state_dict())
        assert asked(tmp_path, state, "net.py") == {"--model": "net.py:Net"}
        assert codes(loaded(tmp_path, state, "net.py:Net")) == ["wrapper-left-out"]

    @pytest.mark.slow
    @pytest.mark.parametrize("has_forward", [True, False])
    def test_lightning(self, tmp_path, code, has_forward):
        lightning = pytest.importorskip("lightning")
        own = code(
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
        value = load("lit.ckpt")
        if has_forward:
            assert_computes_the_same(loaded(tmp_path, value, "net.py").module, model)
            value["hyper_parameters"]["act"] = textwrap.dedent
            assert asked(tmp_path, value, "net.py") == {"--model-arg act": None}
        else:
            assert asked(tmp_path, value, "net.py") == {"--model": "net.py:Net", "--model-arg act": None}


class TestArgumentsFromShapes:
    @pytest.mark.parametrize(
        "arguments",
        [{"kinds": 3}, {"bands": 1, "kinds": 8}, {"width": 12, "bands": 12, "kinds": 12}, {"depth": 4}],
        ids=str,
    )
    def test_numbers_whatever_they_are_called_and_no_flag_is_flipped(self, tmp_path, code, arguments):
        model = code(NET).Net(**arguments)
        result = loaded(tmp_path, model.state_dict(), "net.py:Net")
        assert result.architecture.arguments == arguments
        assert_computes_the_same(result.module, model, (2, arguments.get("bands", 3), 8, 8))
        assert not (tmp_path / "wiped").exists()

    def test_required_ones_and_arithmetic(self, tmp_path, code):
        own = code("""
            def detector(c, nc, size=16, scale=1.0):
                width = int(8 * scale)
                head = nn.Linear(width * size**2, 3 * (nc + 5))
                return nn.Sequential(nn.Conv2d(c, width, 1), nn.Flatten(), head)
            """)
        result = loaded(tmp_path, own.detector(2, 20, 12, 1.5).state_dict(), "net.py:detector")
        assert result.architecture.arguments == {"c": 2, "nc": 20, "size": 12, "scale": 1.5}

    def test_those_that_a_function_passes_on(self, tmp_path, code):
        own = code(NET, "def wide(**more):\n    return Net(width=16, **more)")
        assert loaded(tmp_path, own.wide(kinds=3).state_dict(), "net.py:wide").architecture.arguments == {
            "kinds": 3
        }

    @pytest.mark.parametrize(
        ("given", "line", "middle"),
        [
            ({"seed": 1}, "torch.manual_seed(seed)", "nn.Conv2d(8, 8, 1)"),
            ({"ngpu": 1, "stride": 2}, "", "nn.Conv2d(8, 8, 1, stride)"),
            ({"normed": True}, "", "nn.BatchNorm2d(8) if normed else nn.Identity()"),
            ({"size": "0.5x"}, "width = {'0.5x': 8, '1x': 4}[size]", "nn.Conv2d(8, 8, 1, groups=width)"),
            ({"kind": "b"}, "assert kind in ('a', 'b')", "nn.ELU() if kind == 'b' else nn.ReLU()"),
            ({"kernel": (3, 1), "seed": 0}, "", "nn.Conv2d(8, 8, kernel)"),
            ({"cfg": {"k": 3}}, "", "nn.Conv2d(8, 8, cfg['k'])"),
            ({"nonlin": "ELU"}, "", "getattr(nn, nonlin)()"),
            ({"sizes": [8]}, "a = ([8] + sizes)[1]", "nn.Conv2d(8, a, 1)"),
            ({"v": "b", "leaky": True}, "k = {'b': 3}[v]", "nn.Conv2d(8, 8, k), nn.ELU(2 if leaky else 1)"),
            ({"widths": [4, 8]}, "a, b = widths", "nn.Conv2d(8, a, 1), nn.Conv2d(a, b, 1)"),
        ],
        ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
    )
    def test_only_what_they_do_not_show_is_asked_for_and_all_at_once(
        self, tmp_path, code, given, line, middle
    ):
        layers = f"nn.Conv2d(states, 8, 1), {middle}, nn.Conv2d(8, actions, 1)"
        model = code(model_of(f"states, actions, {', '.join(given)}", line, layers)).Net(3, 5, **given)
        assert list(asked(tmp_path, model.state_dict(), "net.py")) == [
            f"--model-arg {name}" for name in given
        ]
        assert_computes_the_same(
            loaded(tmp_path, model.state_dict(), "net.py", model_args=given).module, model
        )

    @pytest.mark.parametrize("flag", ["wipe", "clear_features", "relabel=None", "wipe=0"])
    def test_a_flag_is_never_on_unasked(self, tmp_path, code, flag):
        line = f"if {flag.partition('=')[0]}: open('wiped', 'w').close()"
        state = code(model_of(f"width, {flag}", line, "nn.BatchNorm1d(width)")).Net(3, False).state_dict()
        assert asked(tmp_path, state, "net.py") == ({} if "=" in flag else {f"--model-arg {flag}": None})
        assert not (tmp_path / "wiped").exists()

    @pytest.mark.parametrize(
        ("parameters", "layers", "trained"),
        [
            (
                "colours=3, scale=2",
                "nn.Conv2d(3, colours * scale**2, 1), nn.PixelShuffle(scale)",
                {"scale": 4},
            ),
            ("num_classes=10, latent=100", "nn.Linear(latent + num_classes, 4)", {"latent": 110}),
            ("heads, size", "nn.GroupNorm(heads, heads * size)", {"heads": 4, "size": 64}),
        ],
    )
    def test_two_explanations_are_no_answer(self, tmp_path, code, parameters, layers, trained):
        state = code(model_of(parameters, layers)).Net(**trained).state_dict()
        assert list(asked(tmp_path, state, "net.py").values()) == [None, None]

    @pytest.mark.parametrize(
        ("trained", "question"),
        [
            ({"kernel": (5, 5)}, {"--model-arg kernel": None, "--model-arg size": None}),
            ({"size": "tiny"}, {"--model-arg kernel": None, "--model-arg size": None}),
            ({"bias": False}, {"--model-arg bias": "False"}),
        ],
    )
    def test_a_mismatch_asks_for_the_arguments_that_could_matter(self, tmp_path, code, trained, question):
        layers = "nn.Conv2d(3, {'full': 8, 'tiny': 4}[size], kernel, bias=bias)"
        own = code(model_of("kernel=(7, 7), size='full', bias=True, dropout=0.1, verbose=False", layers))
        found = unknowns(tmp_path, own.Net(**trained).state_dict(), "net.py")
        assert {each.option: each.proposal for each in found} == question
        assert ("0.bias" if "bias" in trained else "0.weight") in found[0].reason

    @pytest.mark.slow
    def test_a_hidden_argument_a_flag_and_the_input_take_two_questions(self, tmp_path, code):
        own = code(model_of("seed, bias=True", "nn.Conv2d(3, 4, 3, bias=bias), nn.BatchNorm2d(4)"))
        save(own.Net(0, False).state_dict(), "w.pt")
        (tmp_path / "images").mkdir()
        Image.new("RGB", (8, 8)).save("images/0.png")
        call = "recalibrate", "w.pt", "--data", "images", "--model", "net.py"
        assert cli_json(*call, status=2)["question"]["options"] == ["--model-arg seed"]
        options = cli_json(*call, "--model-arg", "seed=0", status=2)["question"]["options"]
        assert options == ["--model-arg bias", "--input", "--normalize"]

    def test_each_flag_that_the_keys_name_is_proposed(self, tmp_path, code):
        layers = "{'body': nn.Linear(2, 2)} | {k: nn.PReLU() for k, on in heads.items() if on}"
        lines = "from collections import OrderedDict", "heads = {'se': use_se, 'aux': use_aux}"
        own = code(model_of("flat=False, use_se=False, use_aux=False", *lines, f"OrderedDict({layers})"))
        question = asked(tmp_path, own.Net(False, True, True).state_dict(), "net.py")
        assert question == {"--model-arg use_se": "True", "--model-arg use_aux": "True"}

    def test_a_flag_for_batchnorm_is_asked_for_though_the_weights_look_folded(self, tmp_path, code):
        own = code(model_of("normed=True", "nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4) if normed else nn.ReLU()"))
        assert asked(tmp_path, own.Net(False).state_dict(), "net.py") == {"--model-arg normed": "False"}


class TestOtherArguments:
    @pytest.mark.parametrize(
        "record",
        [
            {"act": "GELU"},
            {"hyper_parameters": {"act": "GELU", "lr": 0.1, "kinds": 99}},
            {"args": argparse.Namespace(act="GELU", width=64, dropout=0.1, bands=None)},
            {"train_params": {"act": "GELU"}},
            {"opt": {"act": None}},
            {"config": {"model": {"act": nn.GELU}}},
            "config.json",
        ],
        ids=lambda record: next(iter(record)),
    )
    def test_a_script_s_setting_is_asked_about_and_never_passed(self, tmp_path, code, record):
        model = code(NET).Net(kinds=2, act="GELU")
        if record == "config.json":
            (tmp_path / record).write_text(json.dumps({"act": "GELU", "epochs": 3}))
        value = {"state_dict": model.state_dict(), **({} if record == "config.json" else record)}
        result = proposed(tmp_path, value, "net.py:Net")
        assert [each.option for each in result.unknowns] == ["--model-arg act"]
        assert type(result.module.body[0][2]) is nn.ReLU
        assert_computes_the_same(loaded(tmp_path, value, "net.py", model_args={"act": "GELU"}).module, model)

    def test_settings_that_the_shapes_show_only_together_are_asked_about(self, tmp_path, code):
        state = code(model_of("heads=2, size=8", "nn.GroupNorm(heads, heads * size)")).Net(4, 4).state_dict()
        value = {"model": state, "args": {"heads": 4, "size": 4}}
        assert list(asked(tmp_path, value, "net.py")) == ["--model-arg heads", "--model-arg size"]

    def test_arguments_that_are_read_from_keywords(self, tmp_path, code):
        own = code(model_of("**more", "nn.BatchNorm1d(more.get('width', 8), more.get('eps', 0.1))"))
        result = proposed(tmp_path, {"model": own.Net(width=3).state_dict(), "args": {"eps": 0.2}}, "net.py")
        assert result.architecture.arguments == {"width": 3}
        assert [each.option for each in result.unknowns] == ["--model-arg eps"]

    def test_a_script_s_namespace_is_proposed_for_a_required_one(self, tmp_path, code):
        own = code(NET, "def make(args):\n    return Net(act=args.activation)")
        value = {"model": own.Net().state_dict(), "args": argparse.Namespace(activation="ELU", out=tmp_path)}
        assert asked(tmp_path, value, "net.py:make") == {"--model-arg args": "{'activation': 'ELU'}"}
        result = loaded(tmp_path, value, "net.py:make", model_args={"args": {"activation": "ELU"}})
        assert type(result.module.body[0][2]) is nn.ELU

    def test_a_name_stands_for_the_file_s_class_or_config(self, tmp_path, code):
        own = code(
            "SMALL = {'width': 4}", model_of("cfg=None, act=nn.ReLU", "nn.BatchNorm2d(cfg['width']), act()")
        )
        state = own.Net(own.SMALL).state_dict()
        assert asked(tmp_path, state, "net.py:Net") == {"--model-arg cfg": None}
        result = loaded(tmp_path, state, "net.py:Net", model_args={"cfg": "SMALL", "act": "nn.GELU"})
        assert type(result.module[1]) is nn.GELU

    def test_nothing_is_fetched_or_moved_to_a_gpu(self, tmp_path, code):
        own = code(
            model_of("pretrained=True, device='cuda'", "assert not pretrained", "nn.PReLU(device=device)")
        )
        state = own.Net(False, "cpu").state_dict()
        assert asked(tmp_path, state, "net.py") == {"--model-arg pretrained": "False"}
        assert loaded(tmp_path, state, "net.py", model_args={"pretrained": False}).module[0].weight.is_cpu

    @pytest.mark.slow
    def test_a_kept_config_has_the_path_that_released_files_record(self, tmp_path, code):
        own = code(model_of("args", "nn.BatchNorm1d(args.width)") + "\n        self.args = args")
        save(own.Net(argparse.Namespace(width=2)).state_dict(), "w.pt")
        cli_json("convert", "w.pt", "--model", "net.py", "--model-arg", "args={'width': 2}", "-o", "whole.pt")
        assert b"sbnconv._load.recorded\nSettings" in (tmp_path / "whole.pt").read_bytes()
        script = "import torch; assert torch.load('whole.pt', weights_only=False).args.width == 2"
        subprocess.run([sys.executable, "-c", script], check=True)
