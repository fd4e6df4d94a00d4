"""The rules that run the model, on small networks trained on real digits."""

import copy
import functools
import re

import pytest
import torch
from PIL import Image
from torch import nn

import sbnconv
from sbnconv._audit import AuditOptions, gather_facts, run_rules
from sbnconv._source import Source
from tests.audit.digits import array_file, digit_net, run_remedy, train
from tests.audit.support import rules
from tests.equality import assert_same
from tests.helpers import cli_error, cli_json, load, save
from tests.recalibrate.support import as_one_batch

datasets = pytest.importorskip("sklearn.datasets")
pytestmark = pytest.mark.slow

DATA_RULES = ("batch-dependent", "input-mismatch", "stale-statistics")


def findings(model, data):
    report = sbnconv.audit(model, data=data, select=DATA_RULES)
    return {finding.rule: finding for finding in report.findings}


def only(rule, model, data):
    found = findings(model, data)
    assert list(found) == [rule]
    return found[rule]


def codes(report):
    return [note.code for note in report.notes]


def advises(report):
    return any(re.search(r"sbnconv.recalibrate", finding.remedy) for finding in report.findings)


def accuracy(model, x, y):
    return (model(x).argmax(1) == y).float().mean().item()


class TestStaleStatistics:
    @pytest.mark.parametrize("samples", [8, 32, 400])
    def test_a_healthy_model_is_quiet_on_any_draw(self, net, digits, samples):
        for seed in range(5):
            chosen = torch.randperm(1797, generator=torch.Generator().manual_seed(seed))[:samples]
            assert findings(net, digits[0][chosen]) == {}

    def test_a_sorted_loader_of_small_batches_is_no_fault(self, net, digits):
        order = digits[1].argsort()
        loader = torch.utils.data.DataLoader(list(zip(digits[0][order], digits[1][order], strict=True)), 5)
        assert findings(net, loader) == {}

    def test_pruning_is_named_where_it_begins(self, pruned, x):
        finding = only("stale-statistics", pruned, x)
        assert (finding.severity, finding.where) == ("warning", ["4"])
        exec(finding.remedy.split("\n")[1], {"sbnconv": sbnconv, "model": pruned, "loader": [x]})
        assert findings(pruned, x) == {}

    def test_small_drifts_that_add_up(self, net, x):
        for layer in net[1:8:3]:
            layer.running_mean += 0.17 * layer.running_var.sqrt()
        facts = gather_facts(Source.of(net, data=x), AuditOptions())
        assert not any(drift.is_excessive for drift in facts.weights[0].run.drifts.values())
        assert rules(report := run_rules(facts)) == ["stale-statistics"]
        assert advises(report)

    def test_drift_that_changes_no_prediction_is_only_noted(self, net, x):
        net[7].running_var *= 4
        net[7].bias.data /= 2
        net[11].bias.data /= 2
        report = sbnconv.audit(net, data=x)
        assert (report.findings, report.effect.changed_predictions) == ([], 0)
        assert codes(report) == ["harmless-drift"]

    def test_dropout_just_before_a_layer_is_no_scaling_of_the_data(self):
        model, rows = (
            nn.Sequential(nn.Dropout(0.75), nn.BatchNorm1d(8), nn.Linear(8, 1)),
            torch.randn(2000, 8),
        )
        torch.optim.swa_utils.update_bn([rows], model)
        finding = only("stale-statistics", model, rows)
        assert (finding.where, "dropout" in finding.message) == (["1"], True)
        sbnconv.recalibrate(model, rows)
        assert findings(model, rows) == {}

    def test_a_minority_of_channels(self, net, x):
        net[6].weight.data[:4] *= 30
        assert only("stale-statistics", net, x).where == ["7"]

    def test_averaged_weights_are_not_taken_for_a_scaling_of_the_input(self, net, digits, x):
        other = train(*digits, seed=1).state_dict()
        net.load_state_dict({key: (value + other[key]) / 2 for key, value in net.state_dict().items()})
        assert {"4", "7"} <= set(only("stale-statistics", net, x).where)

    def test_a_first_layer_that_no_scaling_fits(self, net, x):
        net[0].bias.data += torch.tensor([1.0, -1.0]).repeat(4)
        assert only("stale-statistics", net, x).where == ["1"]

    @pytest.mark.parametrize("way", ["flag", "eval"])
    def test_frozen_layers_are_let_off_with_a_note(self, pruned, x, way):
        pruned[4].running_var /= 4
        if way == "flag":
            sbnconv.convert(pruned, freeze=["4", "7"])
        else:
            pruned.train()[4:8:3].eval()
        report = sbnconv.audit(pruned, data=x, select=DATA_RULES)
        assert report.findings == []
        assert "frozen-drift" in codes(report)

    def test_a_new_container_freezes_nothing(self, pruned, x):
        assert only("stale-statistics", nn.Sequential(pruned), x).where == ["0.4"]

    def test_images_of_many_sizes_come_one_at_a_time(self, x):
        torch.manual_seed(0)
        model = digit_net()[:9]
        crops = [x[n : n + 1, :, : 5 + n % 4, : 5 + n // 4 % 4] for n in range(64)]
        sbnconv.recalibrate(model, crops)
        assert findings(model, crops) == {}
        model[3].weight.data *= 3
        assert only("stale-statistics", model, crops).where == ["4"]


class TestAdvice:
    @pytest.fixture(scope="class")
    def trained_in_eval(self, digits):
        def deep():
            blocks = (each for _ in range(4) for each in (nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU()))
            return nn.Sequential(nn.Flatten(), *blocks, nn.Linear(64, 10))

        return train(*digits, build=deep, in_eval=True)

    def test_the_effect_is_torchs_own(self, pruned, digits):
        x, y = (each[::4] for each in digits)
        effect, repaired = sbnconv.audit(pruned, data=[(x, y)]).effect, as_one_batch(pruned, x).float()
        assert effect.accuracy_before == pytest.approx(accuracy(pruned, x, y))
        assert effect.accuracy_after == pytest.approx(accuracy(repaired, x, y))
        assert effect.changed_predictions == pytest.approx(1 - accuracy(pruned, x, repaired(x).argmax(1)))

    def test_a_model_that_relies_on_untouched_statistics_is_left_alone(self, trained_in_eval, digits):
        model = copy.deepcopy(trained_in_eval)
        assert accuracy(as_one_batch(model, digits[0]).float(), *digits) < accuracy(model, *digits) - 0.03
        for data in (None, digits[0]):
            assert "default-statistics" in rules(report := sbnconv.audit(model, data=data))
            assert not advises(report)
        assert sbnconv.audit(model, data=[digits], strict=True).ok
        assert sbnconv.audit(
            model, data=digits[0], metric=lambda each: accuracy(each, *digits), strict=True
        ).ok
        with pytest.raises(sbnconv.SbnconvError, match="worse"):
            sbnconv.recalibrate(model, [digits])
        assert_same(trained_in_eval, model)

    def test_a_model_that_has_lost_its_statistics_is_repaired(self, net, digits):
        for layer in net[1:8:3]:
            layer.reset_running_stats()
        assert not advises(sbnconv.audit(net))
        assert advises(sbnconv.audit(net, data=[digits]))

    def test_samples_of_a_few_classes_condemn_no_model(self, net, digits):
        for last in (0, 2):
            assert not advises(sbnconv.audit(net, data=digits[0][digits[1] <= last]))

    def test_a_guessed_size_gets_a_question_and_no_repair(self, x, file, tmp_path):
        model = digit_net()[:9].eval()
        (folder := tmp_path / "photos").mkdir()
        for number, pixels in enumerate(x[:40, 0]):
            Image.fromarray((pixels * 255).byte().numpy()).resize((40, 40)).save(folder / f"{number}.png")
        sbnconv.recalibrate(model, folder, inputs="1x1x8x8", normalize="0..1")
        call = (
            "audit",
            save(model, file),
            "--data",
            folder,
            "--normalize",
            "0..1",
            "--select",
            "stale-statistics",
        )
        (finding,) = cli_json(*call)["findings"]
        assert re.search("^sbnconv audit .* --input 1x1x40x40", finding["remedy"], re.MULTILINE)
        assert cli_json(*call, "--input", "1x1x8x8")["findings"] == []


class TestBatchDependent:
    def check(self, model, x, y):
        for data in (x, [(x, y)]):
            report = sbnconv.audit(model, data=data)
            assert (rules(report, "warning"), advises(report)) == (["batch-dependent"], False)
        assert rules(sbnconv.recalibrate(model, x)) == ["batch-dependent"]
        assert rules(sbnconv.audit(model, data=x), "warning") == ["batch-dependent"]

    def test_one_layer_at_two_depths(self, digits):
        def build():
            layer = nn.BatchNorm1d(32)
            body = nn.Linear(64, 32), layer, nn.ReLU(), nn.Linear(32, 32), layer, nn.ReLU()
            return nn.Sequential(nn.Flatten(), *body, nn.Linear(32, 10))

        x, y = digits[0] * 60 + 80, digits[1]
        self.check(train(x, y, build=build), x[:400], y[:400])

    def test_batches_of_one(self, digits):
        def build(norm):
            body = (
                nn.Conv2d(1, 16, 3, 1, 1),
                norm(16),
                nn.ReLU(),
                nn.Conv2d(16, 32, 3, 1, 1),
                norm(32),
                nn.ReLU(),
            )
            return nn.Sequential(*body, nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(32, 10))

        # This computes what BatchNorm does on one sample at a time, and trains far sooner.
        instance_norm = functools.partial(nn.InstanceNorm2d, affine=True, track_running_stats=True)
        x, y = digits[0] * torch.empty(1797, 1, 1, 1).uniform_(-1.5, 1.5).exp(), digits[1]
        model = build(nn.BatchNorm2d).eval()
        model.load_state_dict(train(x, y, build=lambda: build(instance_norm)).state_dict())
        self.check(model, x[:400], y[:400])

    def test_a_layer_that_is_shared_by_like_inputs_is_fine(self, x):
        model = as_one_batch(Siamese(digit_net()), x).float()
        assert findings(model, x) == {}


class Siamese(nn.Sequential):
    def forward(self, x):
        return self[0](x) + self[0](x.flip(0)).flip(0)


class TestInputMismatch:
    @pytest.mark.parametrize(
        ("wrong", "said"),
        [
            (lambda x: x * 255, "looks normalised as 0..255, and 0..1 would fit"),
            (lambda x: x * 2 - 1, "looks normalised as -1..1, and 0..1 would fit"),
        ],
    )
    def test_a_usual_scaling_is_named(self, net, x, wrong, said):
        finding = only("input-mismatch", net, wrong(x))
        assert finding.where == ["1"]
        assert said in finding.message

    @pytest.mark.parametrize("scale", [16, 1e-3])
    def test_any_other_factor_is_fitted(self, net, x, scale):
        wrong = x * scale
        formula = re.search(r"As (x.*) it would fit", only("input-mismatch", net, wrong).message)[1]
        torch.testing.assert_close(eval(formula, {"x": wrong}), x, atol=0.1, rtol=0)

    def test_a_frozen_model_is_only_told_to_scale(self, net, x):
        finding = only("input-mismatch", sbnconv.convert(net, freeze=True), x * 16)
        assert "recalibrate" not in finding.remedy
        assert finding.remedy.startswith("Scale the inputs as x / 1")

    def test_a_table_that_was_standardised(self):
        rows = torch.tensor(datasets.load_wine().data, dtype=torch.float32)
        model = nn.Sequential(nn.Linear(13, 32), nn.BatchNorm1d(32))
        torch.optim.swa_utils.update_bn([(rows - rows.mean(0)) / rows.std(0)], model)
        assert "standardised" in only("input-mismatch", model, rows).message

    def test_it_does_not_hide_a_second_fault(self, pruned, x):
        found = findings(pruned, x * 255)
        assert {rule: finding.where for rule, finding in found.items()} == {
            "input-mismatch": ["1"],
            "stale-statistics": ["4"],
        }

    def test_the_second_faults_remedy_does_not_take_the_wrong_data(self, pruned, x, file, tmp_path):
        wrong, right = array_file(tmp_path / "wrong.npy", x * 255), array_file(tmp_path / "right.npy", x)
        report = cli_json("audit", save(pruned, file), "--data", wrong, "--select", ",".join(DATA_RULES))
        stale = next(each for each in report["findings"] if each["rule"] == "stale-statistics")
        assert findings(load(run_remedy(stale, DATA=right)), x) == {}

    def test_image_files_get_the_flag_that_fits(self, net, x, file, tmp_path):
        (folder := tmp_path / "photos").mkdir()
        for number, pixels in enumerate(x[:40, 0]):
            Image.fromarray((pixels * 255).byte().numpy()).save(folder / f"{number}.png")
        call = ("audit", save(net, file), "--data", folder, "--input", "1x1x8x8", "--strict")
        assert "assumed-normalization" in cli_json(*call)["note_codes"]
        finding = cli_json(*call, "--normalize", "imagenet", status=1)["findings"][0]
        assert finding["rule"] == "input-mismatch"
        assert "--normalize=0..1" in finding["remedy"]

    def test_statistics_that_never_saw_data_show_no_scaling(self, x):
        assert "input-mismatch" not in findings(digit_net(), x * 255)


class TestLittleData:
    @pytest.mark.parametrize("samples", [1, 3])
    def test_too_little_gives_a_note_and_no_verdict(self, pruned, x, samples):
        report = sbnconv.audit(pruned, data=x[:samples], select=DATA_RULES)
        assert report.findings == []
        assert "few-samples" in codes(report)

    def test_a_gross_scaling_shows_even_so(self, net, x):
        only("input-mismatch", net, x[:2] * 255)

    def test_enough_gives_no_such_note(self, net, x):
        assert sbnconv.audit(net, data=x).notes == []

    def test_an_endless_loader_ends(self, net, x, monkeypatch):
        monkeypatch.setattr("sbnconv._audit.from_data._MAX_BYTES_READ", 100_000)
        report = sbnconv.audit(net, data=(x[:64] for _ in iter(int, 1)))
        assert "first-samples" in codes(report)


class TestRunning:
    def test_the_model_is_left_as_it_was(self, pruned, x):
        state, random = copy.deepcopy(pruned.train().state_dict()), torch.get_rng_state()
        assert findings(pruned, torch.utils.data.DataLoader(x * 255, 50, shuffle=True))
        torch.testing.assert_close(pruned.state_dict(), state, atol=0, rtol=0)
        assert all(module.training and not module._forward_pre_hooks for module in pruned.modules())
        assert torch.equal(torch.get_rng_state(), random)

    def test_nan_statistics_are_one_finding_and_hide_nothing_after_them(self, pruned, x):
        pruned[1].running_var[:] = torch.nan
        report = sbnconv.audit(pruned, data=x)
        assert rules(report, "error", "warning") == ["nonfinite-values", "stale-statistics"]

    def test_nan_statistics_are_not_put_down_to_small_drifts(self, net, digits):
        net[4].running_var[0] = torch.nan
        report = sbnconv.audit(net, data=[digits])
        assert (rules(report, "error", "warning"), report.effect.accuracy_before) == (["nonfinite-values"], 0)

    def test_an_error_gets_its_repair_though_no_prediction_changes(self, net, digits):
        net[7].weight.data[0] = 0
        model = as_one_batch(net, digits[0]).float()
        model[7].running_var[0] = torch.inf
        report = sbnconv.audit(model, data=[digits])
        assert (rules(report, "error"), report.effect.changed_predictions) == (["nonfinite-values"], 0)
        assert advises(report)

    def test_a_layer_that_never_runs_is_noted(self, net, x):
        net[0].spare = nn.BatchNorm1d(2)
        assert codes(report := sbnconv.audit(net, data=x)) == ["idle-layers"]
        assert rules(report, "warning") == []

    @pytest.mark.filterwarnings("ignore::FutureWarning")
    def test_a_scripted_layer_is_noted(self, net, x):
        net[7] = torch.jit.script(net[7])
        assert codes(sbnconv.audit(net, data=x)) == ["layers-not-compared"]

    def test_data_that_the_model_refuses(self, net):
        with pytest.raises(sbnconv.SbnconvError, match="does not run on the data"):
            sbnconv.audit(net, data=torch.ones(4, 5))

    def test_a_finding_that_keeps_it_from_running_is_reported_instead(self, net, x):
        net[4].running_mean = net[4].running_mean[:-1]
        report = sbnconv.audit(net, data=x)
        assert rules(report, "error") == ["shape-mismatch"]
        assert codes(report)[-1] == "not-run"

    def test_a_wrong_call(self, net, file):
        with pytest.raises(sbnconv.SbnconvError, match="checks nothing without data"):
            sbnconv.audit(net, select="stale-statistics")
        with pytest.raises(sbnconv.SbnconvError, match="key picks weights in a file"):
            sbnconv.audit(net, key="ema")
        assert "Pass --data too" in cli_error("audit", save(net, file), "--input", "1x1x8x8")
        assert "does not exist" in cli_error("audit", file, "--data", "nothing.npy")

    def test_pythons_choices_are_the_commands(self, pruned, healthy, x, file):
        save({"model": healthy, "ema": pruned}, file)
        assert sbnconv.audit(file, data=x).ok
        assert not sbnconv.audit(file, data=x, strict=True).ok
        assert sbnconv.audit(file, data=x, strict=True, key="model").ok
        assert sbnconv.audit(file, data=x, strict=True, ignore=["stale-statistics"]).ok
