import argparse
import collections
import os
import pickle

import numpy as np
import pytest
import torch
from torch import nn

from sample_models.shapes import build
from tests.audit.support import absent, found, images, paste
from tests.helpers import SAMPLES, cli_json, load, save

pytestmark = pytest.mark.slow

SPEC = f"{SAMPLES / 'shapes.py'}:build"


def mismatch(file, *flags):
    report = cli_json("audit", file, "--model", SPEC, "--select", "model-mismatch", *flags, status=1)
    (finding,) = report["findings"]
    return finding


class TestModelMismatch:
    def test_missing_unexpected_and_misshapen_keys(self, file):
        state = build(num_classes=7).state_dict()
        state["extra.weight"] = state.pop("stem.conv.weight")
        finding = mismatch(save({"net": state}, file), "--model-arg", "num_classes=4")
        keys = ["stem.conv.weight", "extra.weight", "head.out.weight", "head.out.bias"]
        assert finding["where"] == [f"net.{key}" for key in keys]
        with pytest.raises(RuntimeError) as error:
            build().load_state_dict(state)
        assert all(key in str(error.value) for key in keys)

    def test_the_model_is_loaded_as_the_other_commands_load_it(self, file):
        save(nn.ModuleDict({"backbone": build(num_classes=7)}).state_dict(), file)
        report = cli_json("audit", file, "--model", SPEC)
        assert report["architecture"]["arguments"] == {"num_classes": 7}

    def test_parameters_without_buffers(self, model, file):
        assert "stem.bn.running_mean" in mismatch(save(dict(model.named_parameters()), file))["where"]

    def test_weights_that_fit_keep_their_other_findings(self):
        report = cli_json("audit", SAMPLES / "shapes_ddp.pt", "--model", SPEC)
        assert [f["rule"] for f in report["findings"]] == ["saved-on-accelerator", "wrapper-prefix"]
        assert report["devices"] == {"cuda:0": 40}
        assert "fit" in report["notes"][-1]

    def test_a_fault_that_stops_the_load_is_still_a_finding(self, model, file):
        model.stem.to("meta")
        report = cli_json("audit", save(model.state_dict(), file), "--model", SPEC, status=1)
        assert "meta-tensor" in [finding["rule"] for finding in report["findings"]]

    def test_of_several_sets_the_key_picks_one(self, model, file):
        save({"model": model.state_dict(), "ema": model.stem.state_dict()}, file)
        assert cli_json("audit", file, "--model", SPEC, "--key", "model")["ok"]
        assert mismatch(file, "--key", "ema")["rule"] == "model-mismatch"


class TestWrapperPrefix:
    @pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod.module."])
    def test_keys(self, model, file, prefix):
        state = {prefix + key: value for key, value in model.state_dict().items()}
        finding = found(save(state, file), "wrapper-prefix")
        assert (finding.severity, finding.where) == ("info", list(state))
        fresh = build().eval()
        assert len(fresh.load_state_dict(state, strict=False).unexpected_keys) == len(state)
        fresh.load_state_dict(load(paste(finding)))
        assert torch.equal(fresh(images()), model(images()))

    def test_a_wrapped_model(self, model, file):
        bare = load(paste(found(save(nn.DataParallel(model), file), "wrapper-prefix")))
        assert (type(bare), type(bare.stem.bn)) == (nn.Sequential, nn.BatchNorm2d)

    def test_a_real_child_called_module(self, model, any_form):
        assert absent(any_form(nn.ModuleDict({"module": model, "head": nn.Linear(1, 1)})), "wrapper-prefix")


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.makedirs, (self.path,)


class TestNeedsTrust:
    def test_lists_what_torch_refuses(self, model, file):
        save({"model": model, "args": argparse.Namespace(), "best": np.float64(1)}, file)
        with pytest.raises(pickle.UnpicklingError):
            torch.load(file, weights_only=True)
        finding = found(file, "needs-trust")
        listed = finding.message.removesuffix(".").partition(": ")[2].split(", ")
        assert sorted(listed) == sorted(torch.serialization.get_unsafe_globals_in_checkpoint(file))
        assert {"args", "best", "model"} <= set(finding.where)

    @pytest.mark.filterwarnings("ignore:Validating sparse")
    def test_quiet_on_what_torch_accepts(self, file):
        kinds = [torch.ones(2).to_sparse(), nn.Parameter(torch.ones(1)), torch.ones(1, dtype=torch.uint16)]
        plain = [
            torch.Size([1]),
            torch.device("cpu"),
            torch.half,
            {1},
            b"bytes",
            1j,
            collections.Counter("a"),
        ]
        torch.load(save([*kinds, *plain], file), weights_only=True)
        assert absent(file, "needs-trust")

    def test_nothing_in_the_file_runs(self, file, tmp_path):
        save({"hook": MakesAFolder(tmp_path / "made")}, file)
        assert "os.makedirs" in found(file, "needs-trust").message
        assert not (tmp_path / "made").exists()
        load(file)
        assert (tmp_path / "made").exists()
