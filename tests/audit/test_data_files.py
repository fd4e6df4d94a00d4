"""`audit --data` on files: the names that it reports, the commands that it proposes, and its views."""

import copy
import re

import pytest
import torch
from torch import nn

import sbnconv
from sample_models.shapes import build
from tests.audit.digits import array_file, digit_net, run_remedy
from tests.audit.support import images, trained
from tests.audit.test_command import Page
from tests.helpers import cli, cli_json, load, save

pytestmark = pytest.mark.slow

SHAPES = ("--model", "sample_models.shapes:build")


class TestFiles:
    @pytest.fixture
    def data(self, tmp_path):
        return array_file(tmp_path / "my data.npy", images(size=128))

    @pytest.fixture
    def run(self, model, file):
        """A run's checkpoint, whose average is stale and wrapped."""
        model.block1.conv.weight.data /= 3
        return save({"model": trained().state_dict(), "ema": nn.DataParallel(model).state_dict()}, file)

    def test_each_set_is_run_and_the_remedy_is_ready_to_paste(self, run, data):
        flags = ("--data", data, *SHAPES, "--strict", "--ignore", "model-mismatch")
        finding = cli_json("audit", run, *flags, status=1)["findings"][0]
        assert (finding["rule"], finding["where"]) == ("stale-statistics", ["ema.module.block1.bn"])
        cli_json("audit", run_remedy(finding), *flags)

    def test_the_remedy_names_the_copy_in_a_flat_state_dict(self, model, file, data):
        ema = copy.deepcopy(model)
        for layer in (ema.stem.bn, ema.block1.bn, ema.block2.bn, ema.head.bn):
            layer.reset_running_stats()
        save(nn.ModuleDict({"online": model, "ema": ema}).state_dict(), file)
        (finding,) = cli_json("audit", file)["findings"]
        assert "--key ema" in finding["remedy"]
        repaired = load(run_remedy(finding, DATA=data, MODEL=SHAPES[1]))
        assert repaired["ema.stem.bn.running_mean"].any()

    def test_the_remedy_names_unprefixed_weights_beside_their_average(self, model, file, data):
        average = {f"ema.{key}": value.clone() for key, value in model.state_dict().items()}
        model.head.bn.running_var[0] = -1
        save({**model.state_dict(), **average}, file)
        (finding,) = cli_json("audit", file, "--select", "negative-variance", status=1)["findings"]
        repaired = load(run_remedy(finding, DATA=data, MODEL=SHAPES[1]))
        assert repaired["head.bn.running_var"][0] > 0
        assert all(torch.equal(repaired[key], value) for key, value in average.items())

    def test_without_data_the_remedy_has_blanks(self, model, file, data):
        model.head.bn.running_var[0] = -1
        (finding,) = cli_json("audit", save(model.state_dict(), file), status=1)["findings"]
        fresh = build().eval()
        fresh.load_state_dict(load(run_remedy(finding, DATA=data, MODEL=SHAPES[1])))
        assert fresh(images()).isfinite().all()

    def test_the_remedy_names_a_frozen_layer(self, model, file, data):
        sbnconv.convert(model, freeze=["stem", "head"]).head.bn.running_var[0] = -1
        finding = cli_json("audit", save(model, file), status=1)["findings"][0]
        repaired = load(run_remedy(finding, DATA=data))
        assert repaired(images()).isfinite().all()
        assert torch.equal(repaired.stem.bn.running_var, model.stem.bn.running_var)

    def test_layers_keep_the_files_names_when_their_statistics_are_alike(self, x, file, tmp_path):
        weights = {f"model.{key}": value for key, value in digit_net().state_dict().items()}
        flags = ("--data", array_file(tmp_path / "x.npy", x), "--model", f"{__name__}:digit_net")
        report = cli_json("audit", save(weights, file), *flags, "--select", "stale-statistics")
        assert report["findings"][0]["where"] == ["model.1", "model.4", "model.7"]

    def test_weights_that_do_not_fit_are_a_finding(self, net, file, data):
        report = cli_json("audit", save(net.state_dict(), file), "--data", data, *SHAPES, status=1)
        assert report["findings"][0]["rule"] == "model-mismatch"

    def test_drift_by_depth(self, pruned, x, file, tmp_path):
        data, page = array_file(tmp_path / "x.npy", x), tmp_path / "page.html"
        text = cli("audit", save(pruned, file), "--data", data, "--layers", "--html", page).stdout
        rows = re.findall(r"^  (\d) +[\d.]+ +[\d.]+x +[█·]+ *(\w*)$", text, re.MULTILINE)
        assert rows == [("1", ""), ("4", "stale"), ("7", "")]
        changed = f"{sbnconv.audit(pruned, data=x).effect.changed_predictions:.0%} of predictions"
        assert changed in " ".join(text.split())
        assert changed in Page(page).text
        assert "Drift by depth" in Page(page).text
        assert len(Page(page).all("line", class_="limit")) == 1
