import argparse
import collections
import functools
import subprocess
import sys

import pytest
import torch
from torch import nn

from sbnconv import SbnconvError
from sbnconv._model import load_model
from sbnconv._source import Source
from tests.checkpoint.files import saved_as
from tests.helpers import SAMPLES, load, save

pytestmark = pytest.mark.filterwarnings("ignore")


class Own(nn.Module):
    def forward(self, x):
        return x + 1


class Calls:
    def __init__(self, func, *args):
        self.call = (func, args)

    def __reduce__(self):
        return self.call


def loaded(tmp_path, value, **options):
    return load_model(Source(save(value, tmp_path / "in.pt", "cuda:0"), **options)).module


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["timm:resnet10t", "timm:test_efficientnet", "timm:levit_128s", "torchvision:mobilenet_v3_small"],
)
def test_library_models_load_without_trust(tmp_path, name):
    source, _, name = name.partition(":")
    library = pytest.importorskip(source)
    model = (library.create_model(name) if source == "timm" else library.models.get_model(name)).eval()
    images = torch.randn(1, 3, 224, 224)
    assert torch.equal(loaded(tmp_path, model)(images), model(images))


def test_activation_functions_and_chosen_forwards_need_no_trust(tmp_path):
    layer = nn.TransformerEncoderLayer(4, 2, 4, activation=torch.tanh).eval()
    layer.linear1.forward = layer.linear2.forward
    layer.linear1.weight.note = layer.linear1.bias.data.note = "kept"
    x = torch.randn(3, 4)
    assert torch.equal(loaded(tmp_path, layer)(x), layer(x))


def test_only_the_model_is_loaded_so_its_neighbours_need_no_trust(tmp_path):
    marker = tmp_path / "ran"
    value = {"model": nn.Linear(2, 2), "args": argparse.Namespace(), "other": Calls(open, str(marker), "w")}
    assert type(loaded(tmp_path, value)) is nn.Linear
    assert type(loaded(tmp_path, value, trust=True)) is nn.Linear
    assert not marker.exists()


def test_a_refusal_lists_every_name_and_runs_nothing(tmp_path):
    marker = tmp_path / "ran"
    model = nn.Sequential(Own())
    model.extra = Calls(open, str(marker), "w")
    with pytest.raises(SbnconvError, match=r"io\.open, .*\.Own\. Pass --trust"):
        loaded(tmp_path, model)
    assert not marker.exists()
    trusted = loaded(tmp_path, model, trust=True)
    trusted.extra.close()
    assert marker.exists()
    assert trusted(torch.zeros(())) == 1


@pytest.mark.parametrize(
    "extra",
    [
        Calls(nn.Linear, 2, 2),
        Calls(getattr, nn.Linear, "forward"),
        Calls(functools.partial(nn.Linear, 2), 2),
        Calls(torch.storage._load_from_bytes, b""),
        functools.partial(print),
        functools.partial(torch._tensor._rebuild_from_type_v2),
        nn.ReLU().__setattr__,
        collections.defaultdict(print),
        torch.fx.symbolic_trace(nn.ReLU()),
    ],
    ids=[
        "constructor",
        "getattr",
        "partial call",
        "nested load",
        "partial",
        "stored",
        "method",
        "factory",
        "graph",
    ],
)
def test_reviewed_names_cannot_be_used_to_call_anything(tmp_path, extra):
    model = nn.Linear(2, 2)
    model.extra = extra
    with pytest.raises(SbnconvError, match="--trust"):
        loaded(tmp_path, model)


def test_wrappers_come_off_without_trust(tmp_path):
    inner = nn.DataParallel(nn.Linear(2, 2))
    inner.device_ids = [0, 1]
    model = loaded(tmp_path, torch.compile(nn.DataParallel(nn.Sequential(inner, torch.compile(nn.ReLU())))))
    x = torch.randn(3, 2)
    assert type(model) is nn.Sequential
    assert torch.equal(model(x), inner.module(x).relu())


@pytest.mark.slow
def test_a_class_from_main_gets_advice_that_works(tmp_path):
    script = tmp_path / "train_net.py"
    script.write_text(
        "import torch\n"
        "class Net(torch.nn.BatchNorm1d):\n    def __init__(self):\n        super().__init__(2)\n"
        "if __name__ == '__main__':\n    net = Net()\n    net.running_var += 4\n"
        "    torch.save(net, 'in.pt')\n"
    )
    subprocess.run([sys.executable, script], cwd=tmp_path, check=True)
    with pytest.raises(SbnconvError, match=r"__main__\.Net was defined in the script.*--model"):
        load_model(Source(tmp_path / "in.pt", trust=True))
    assert load_model(Source(tmp_path / "in.pt", f"{script}:Net")).module.running_var.tolist() == [5, 5]


@pytest.mark.parametrize("name", ["torchscript", "pt2"])
def test_programs_need_trust(tmp_path, name):
    path = saved_as(name, tmp_path)
    with pytest.raises(SbnconvError, match="--trust"):
        load_model(Source(path))
    program = load_model(Source(path, trust=True)).module
    assert isinstance(program, torch.jit.ScriptModule | torch.export.ExportedProgram)


def test_a_corrupt_model_is_not_loaded(tmp_path):
    weight = load(SAMPLES / "shapes.pt").stem.conv.weight.detach().numpy().tobytes()
    (tmp_path / "in.pt").write_bytes((SAMPLES / "shapes.pt").read_bytes().replace(weight, weight[::-1]))
    with pytest.raises(SbnconvError, match=r"stem\.conv\.weight do not match their checksum"):
        load_model(Source(tmp_path / "in.pt"))


def test_a_file_cannot_alter_a_reviewed_class(tmp_path):
    class Alters:
        def __reduce__(self):
            return getattr, (holder, "forward_class"), (None, {"marker": True})

    holder = nn.Identity()
    holder.forward_class = nn.Linear
    model = nn.Sequential(holder)
    model.extra = Alters()
    with pytest.raises(SbnconvError, match=r"builtins\.getattr"):
        loaded(tmp_path, model)
    assert not hasattr(nn.Linear, "marker")


def negate(_module, _args, output):
    return -output


def test_a_wrapper_keeps_its_hooks(tmp_path):
    model, values = nn.DataParallel(nn.Linear(2, 2)), torch.randn(3, 2)
    model.register_forward_hook(negate)
    assert torch.equal(loaded(tmp_path, model, trust=True)(values), model(values))


DILL_SCRIPT = """
import dill, torch
GAIN = 3
class Net(torch.nn.Module):
    def forward(self, x):
        return torch.relu(self.bn(x)) * GAIN
net = Net()
net.bn = torch.nn.BatchNorm1d(2, eps=1e-20)
dill.settings["recurse"] = True
torch.save(net.eval(), "in.pt", pickle_module=dill)
"""


@pytest.mark.slow
def test_a_class_that_dill_saved_by_value_needs_trust_and_dill(tmp_path, monkeypatch):
    pytest.importorskip("dill")
    subprocess.run([sys.executable, "-c", DILL_SCRIPT], cwd=tmp_path, check=True)
    with pytest.raises(SbnconvError, match="--trust"):
        load_model(Source(tmp_path / "in.pt"))
    model = load_model(Source(tmp_path / "in.pt", trust=True)).module
    assert model(torch.tensor([[-1.0, 2.0]])).tolist() == [[0, 6]]
    monkeypatch.setitem(sys.modules, "dill", None)
    with pytest.raises(SbnconvError, match="pip install dill"):
        load_model(Source(tmp_path / "in.pt", trust=True))
