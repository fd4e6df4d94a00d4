"""A checkpoint is opened once, and loading a model from it leaves it as it was."""

import gzip

import pytest
import torch
from torch import nn

from sbnconv._checkpoint import write_checkpoint
from sbnconv._layers import Contents
from sbnconv._load import UnloadableWeights, load_model, try_fit
from sbnconv._load_options import LoadOptions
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
    loaded = load_model(contents, LoadOptions(spec, trust=True))
    assert loaded.contents is contents
    assert list(loaded.devices) == ["cuda:1"]
    assert {tensor.device.type for tensor in loaded.module.state_dict().values()} == {"cpu"}
    assert written(contents, tmp_path / "out.pt") == before


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_gzipped_torchscript_is_a_program(tmp_path):
    model = nn.BatchNorm1d(3)
    model(torch.randn(4, 3))
    torch.jit.script(model.eval()).save(tmp_path / "plain.pt")
    (tmp_path / "in.pt.gz").write_bytes(gzip.compress((tmp_path / "plain.pt").read_bytes()))
    program = load_model(tmp_path / "in.pt.gz", LoadOptions(trust=True)).module
    samples = torch.randn(2, 3)
    assert torch.equal(program(samples), model(samples))


def test_fit_is_judged_on_open_contents(tmp_path):
    contents = Contents(save({"net": load(SAMPLES / "shapes.pt").state_dict()}, tmp_path / "in.pt"))
    assert not try_fit(contents, LoadOptions(BUILD)).mismatch
    mismatch = try_fit(contents, LoadOptions(BUILD, {"num_classes": 9})).mismatch
    assert mismatch.keys == ["net.head.out.weight", "net.head.out.bias"]


def test_weights_without_values_cannot_be_judged(tmp_path):
    contents = Contents(save(load(SAMPLES / "shapes.pt").to("meta").state_dict(), tmp_path / "in.pt"))
    with pytest.raises(UnloadableWeights, match="no plain values"):
        try_fit(contents, LoadOptions(BUILD))
