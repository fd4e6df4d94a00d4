import copy

import pytest
import torch
from torch import nn

import sbnconv
from sample_models.shapes import build
from tests.audit.support import absent, faults, found, images, loader, paste, recalibrated, trained
from tests.helpers import save

pytestmark = pytest.mark.slow

LAYERS = ["stem.bn", "block1.bn", "block2.bn", "head.bn"]


class TestNegativeVariance:
    def test_hit(self, model, any_form):
        model.block2.bn.running_var[[5, 9]] = -0.02
        model.head.bn.running_var[0] = -1
        source = any_form(model)
        assert faults(source) == ["negative-variance"]
        finding = found(source, "negative-variance")
        assert finding.where == ["block2.bn.running_var", "head.bn.running_var"]
        assert "-0.02 (channels 5, 9)" in finding.message
        assert model(images()).isnan().all()
        assert recalibrated(finding, model)(images()).isfinite().all()

    def test_a_frozen_layer_gets_no_remedy_that_would_skip_it(self):
        layer = pytest.importorskip("torchvision.ops").FrozenBatchNorm2d(3)
        layer.running_var[0] = -1
        torch.optim.swa_utils.update_bn(loader(), layer)
        finding = found(layer, "negative-variance")
        assert "update_bn" not in finding.remedy
        paste(finding, model=layer, loader=loader())
        assert layer.running_var.min() > 0

    def test_zero_is_not_negative(self, model, any_form):
        model.block2.bn.running_var[:2] = torch.tensor([0.0, -0.0])
        assert faults(any_form(model)) == []


class TestShapeMismatch:
    def test_hit(self, model, any_form):
        model.stem.bn.running_mean = model.stem.bn.running_mean[:-1]
        finding = found(any_form(model), "shape-mismatch")
        assert finding.where == ["stem.bn.running_mean"]
        assert "running_mean 11, running_var 12" in finding.message
        with pytest.raises(RuntimeError, match="running_mean should contain 12"):
            model(images())
        with pytest.raises(RuntimeError, match="size mismatch"):
            build().load_state_dict(model.state_dict())

    def test_a_pruned_convolution_before_an_unpruned_layer(self, model, whole):
        model.stem.conv.weight = nn.Parameter(model.stem.conv.weight[:10])
        finding = found(whole(model.stem), "shape-mismatch")
        assert finding.where == ["bn"]
        assert "has 12 channels and gets 10" in finding.message
        with pytest.raises(RuntimeError, match="should contain 10"):
            model.stem(images())
        # Only a Sequential says what runs after what.
        assert faults(whole(nn.ModuleList(model.stem))) == []

    def test_a_stale_num_features_does_no_harm(self, model, any_form):
        model.stem.bn.num_features = 99
        assert faults(any_form(model)) == []
        assert torch.equal(model(images()), trained()(images()))

    def test_a_conditional_layer_has_a_weight_for_each_class(self, file):
        state = {
            "cbn.weight": torch.rand(10, 4),
            "cbn.running_mean": torch.rand(4),
            "cbn.running_var": torch.rand(4),
        }
        assert faults(save(state, file)) == []


class TestMissingStatistics:
    @pytest.mark.parametrize("lost", [["running_var"], ["running_mean", "running_var"]])
    def test_hit(self, model, any_form, lost):
        for role in lost:
            delattr(model.block1.bn, role)
        source = any_form(model)
        assert faults(source) == ["missing-statistics"]
        finding = found(source, "missing-statistics")
        assert finding.where == [f"block1.bn.{role}" for role in lost]
        with pytest.raises(AttributeError):
            model(images())
        fresh = build()
        with pytest.raises(RuntimeError, match="Missing key"):
            fresh.load_state_dict(model.state_dict())
        fresh.load_state_dict(model.state_dict(), strict=False)
        paste(finding, model=fresh, loader=loader())
        assert faults(fresh) == []

    def test_one_of_the_two_set_to_none(self, model, whole):
        model.block1.bn.running_mean = None
        assert found(whole(model), "missing-statistics").where == ["block1.bn.running_mean"]
        with pytest.raises((RuntimeError, ValueError)):
            model(images())

    def test_other_running_means(self, model, file):
        normaliser = {"inputs.running_mean": torch.rand(3), "inputs.running_std": torch.rand(3)}
        assert faults(save(model.state_dict() | normaliser, file)) == []
        assert faults(save({"fc.weight": torch.rand(2, 2), "loss.running_mean": torch.rand(2)}, file)) == []
        assert faults(save(model.state_dict() | {"loss.running_mean": torch.rand(2)}, file)) == []

    def test_an_old_layer_that_has_nothing_else(self, file):
        state = {key: torch.rand(2) for key in ("0.running_mean", "0.running_var", "1.running_mean")}
        assert found(save(state, file), "missing-statistics").where == ["1.running_var"]


class TestHalfOverflow:
    @pytest.mark.parametrize("value", [65504.0, 65519.0, 65520.0, 9e4, -9e4])
    def test_agrees_with_torchs_rounding(self, model, any_form, value):
        model.stem.bn.running_mean[2] = value
        overflows = copy.deepcopy(model).half().stem.bn.running_mean.isinf().any().item()
        assert faults(any_form(model)) == ["half-overflow"] * overflows

    def test_half_is_wrong_and_the_remedy_is_right(self):
        layer = nn.BatchNorm1d(1).eval()
        layer.running_var[0] = 9e4
        finding, inputs = found(layer, "half-overflow"), torch.tensor([[300.0]])
        assert finding.where == ["running_var"]
        assert copy.deepcopy(layer).half()(inputs.half()).item() == 0
        paste(finding, model=layer)
        assert layer(inputs.bfloat16()).item() == pytest.approx(1, abs=0.01)


class TestDefaultStatistics:
    def test_an_average_of_parameters_alone_is_stale(self, model, file):
        ema = build().eval()
        ema.load_state_dict(dict(model.named_parameters()), strict=False)
        save({"model": model.state_dict(), "ema": ema.state_dict()}, file)
        finding = found(file, "default-statistics")
        assert finding.where == [f"ema.{name}" for name in LAYERS]

        def error():
            return (ema(images()) - model(images())).abs().mean()

        stale = error()
        recalibrated(finding, ema, key="ema")
        assert error() < stale / 4
        assert faults(ema) == []

    def test_one_layer(self, model, any_form):
        model.block2.bn.reset_running_stats()
        assert found(any_form(model), "default-statistics").where == ["block2.bn"]

    def test_one_updated_channel_is_enough(self, model, any_form):
        model.block2.bn.reset_running_stats()
        model.block2.bn.running_mean[-1] = 1e-3
        assert faults(any_form(model)) == []

    def test_frozen_and_lazy_layers_are_let_off(self, whole):
        ops = pytest.importorskip("torchvision.ops")
        assert faults(whole(nn.Sequential(ops.FrozenBatchNorm2d(3), nn.LazyBatchNorm2d()))) == []


class TestTinyVariance:
    def test_counts_the_channels_where_the_eps_modes_differ(self, model, any_form):
        model.head.bn.running_var[:3] = torch.tensor([0, 9e-6, 2e-5])
        finding = found(any_form(model), "tiny-variance")
        assert (finding.severity, finding.where) == ("info", ["head.bn.running_var"])
        assert "2 of 116 channels" in finding.message

    def test_uses_the_layers_own_eps(self, model, whole):
        model.head.bn.running_var[0] = 1e-4
        assert absent(whole(model), "tiny-variance")
        model.head.bn.eps = 1e-3
        assert "(0.001)" in found(whole(model), "tiny-variance").message


class TestUntrackedStatistics:
    def test_hit(self, model, whole):
        model.head.bn = nn.BatchNorm1d(32, track_running_stats=False).eval()
        source = whole(model)
        assert faults(source) == []
        assert found(source, "untracked-statistics").where == ["head.bn"]
        assert not torch.allclose(model(images())[:4], model(images()[:4]), atol=1e-3)

    def test_statistics_that_are_only_no_longer_updated(self, model, whole):
        model.head.bn.track_running_stats = False
        assert absent(whole(model), "untracked-statistics")


class TestMissingCounter:
    def test_with_metadata_a_strict_load_fails(self, model, file):
        state = model.state_dict()
        del state["stem.bn.num_batches_tracked"]
        finding = found(save({"net": state}, file), "missing-counter")
        assert (finding.severity, finding.where) == ("info", ["net.stem.bn"])
        assert "fails" in finding.message
        with pytest.raises(RuntimeError, match="Missing key"):
            build().load_state_dict(state)
        fresh = paste(finding, model=build().eval(), state_dict=state)["model"]
        assert torch.equal(fresh(images()), model(images()))

    def test_without_metadata_it_loads(self, model, file):
        state = {key: value for key, value in model.state_dict().items() if "num_batches" not in key}
        finding = found(save(state, file), "missing-counter")
        assert finding.where == LAYERS
        assert "fails" not in finding.message
        build().load_state_dict(state)

    def test_a_whole_model_cannot_train(self, model, whole):
        del model.stem.bn.num_batches_tracked
        assert "training fails" in found(whole(model), "missing-counter").message
        model(images())
        with pytest.raises(AttributeError):
            model.train()(images())

    def test_a_counter_of_zero(self, model, any_form):
        model.stem.bn.num_batches_tracked.zero_()
        assert {f.rule for f in sbnconv.audit(any_form(model)).findings} <= {"needs-trust"}
