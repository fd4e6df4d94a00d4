"""A checkpoint is opened once, and loading a model from it leaves it as it was."""

import gzip

import pytest
import torch
from torch import nn

from sbnconv import SbnconvError
from sbnconv._checkpoint import write_checkpoint
from sbnconv._layers import Contents
from sbnconv._model import load_model
from sbnconv._source import Source
from tests.helpers import SAMPLES, load, save

BUILD = f"{SAMPLES / 'shapes.py'}:build"


def written(contents, path):
    write_checkpoint(contents.checkpoint, path)
    data = path.read_bytes()
    path.unlink()
    return data


@pytest.mark.slow
@pytest.mark.parametrize(("whole", "spec"), [(True, None), (True, BUILD), (False, BUILD)])
def test_loading_changes_no_tree(tmp_path, whole, spec):
    model = nn.DataParallel(load(SAMPLES / "shapes.pt"))
    model.device_ids = [0, 1]
    contents = Contents(save(model if whole else model.state_dict(), tmp_path / "in.pt", "cuda:1"))
    before = written(contents, tmp_path / "out.pt")
    loaded = load_model(Source(contents.path, spec, trust=True), contents)
    assert loaded.contents is contents
    assert list(loaded.report("audit").devices) == ["cuda:1"]
    assert {tensor.device.type for tensor in loaded.module.state_dict().values()} == {"cpu"}
    assert written(contents, tmp_path / "out.pt") == before


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_gzipped_torchscript_is_a_program(tmp_path):
    model = nn.BatchNorm1d(3)
    model(torch.randn(4, 3))
    torch.jit.script(model.eval()).save(tmp_path / "plain.pt")
    (tmp_path / "in.pt.gz").write_bytes(gzip.compress((tmp_path / "plain.pt").read_bytes()))
    program = load_model(Source(tmp_path / "in.pt.gz", trust=True)).module
    samples = torch.randn(2, 3)
    assert torch.equal(program(samples), model(samples))


def test_a_mismatch_is_returned_unless_strict(tmp_path):
    path = save({"net": load(SAMPLES / "shapes.pt").state_dict()}, tmp_path / "in.pt")
    assert not load_model(Source(path, BUILD), strict=False).mismatch
    mismatch = load_model(Source(path, BUILD, {"num_classes": 9}), strict=False).mismatch
    assert mismatch.keys == ["net.head.out.weight", "net.head.out.bias"]


def test_weights_without_values_cannot_be_judged(tmp_path):
    path = save(load(SAMPLES / "shapes.pt").to("meta").state_dict(), tmp_path / "in.pt")
    with pytest.raises(SbnconvError, match=r"stem\.conv\.weight"):
        load_model(Source(path, BUILD), strict=False)


def test_layers_know_their_place_in_the_file():
    model = load_model(Source(SAMPLES / "shapes_ddp.pt", BUILD))
    names = {layer.name: [each.places[0].path for each in saved] for layer, saved in model.saved.items()}
    assert names == {name: [f"module.{name}"] for name in ("stem.bn", "block1.bn", "block2.bn", "head.bn")}


def test_also_under_a_wrapper_and_with_equal_statistics(tmp_path, code):
    own = code("def build():\n    return nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(2))")
    state = nn.DataParallel(nn.ModuleDict({"net": own.build()})).state_dict()
    model = load_model(Source(save(state, tmp_path / "in.pt"), "net.py:build"))
    assert [each.places[0].path for (each,) in model.saved.values()] == ["module.net.0", "module.net.1"]


def test_building_leaves_the_random_state_alone():
    before = torch.get_rng_state()
    load_model(Source(SAMPLES / "shapes_ddp.pt", BUILD))
    assert torch.equal(torch.get_rng_state(), before)


def test_a_live_model_is_opened_in_eval_mode_and_given_back():
    live = nn.DataParallel(load(SAMPLES / "shapes.pt").train())
    model = load_model(Source(live))
    with model.runner.opened():
        assert model.module is live.module
        assert not model.module.training
        assert len(model.layers) == 4
    assert live.module.training
