import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations

import sbnconv
from tests.audit.support import absent, faults, found, images, paste, recalibrated
from tests.helpers import load, save

pytestmark = pytest.mark.slow

NAN, INF = math.nan, math.inf


def flip_a_bit(file, tensor):
    content = bytearray(file.read_bytes())
    content[content.index(tensor.detach().numpy().tobytes())] ^= 1
    file.write_bytes(content)


class TestChecksumMismatch:
    def test_finds_what_torch_loads_in_silence(self, model, file):
        flip_a_bit(save({"net": model}, file), model.block1.conv.weight)
        assert not torch.equal(load(file)["net"].block1.conv.weight, model.block1.conv.weight)
        assert faults(file) == ["checksum-mismatch"]
        assert found(file, "checksum-mismatch").where == ["net.block1.conv.weight"]

    def test_covers_bytes_that_are_no_tensors_values(self, file):
        sparse = torch.sparse_coo_tensor([[1234, 5678]], [1.0, 2.0], (9999,), check_invariants=True)
        flip_a_bit(save({"table.weight": sparse}, file), sparse._indices())
        (where,) = found(file, "checksum-mismatch").where
        assert where.startswith("table.weight")

    def test_a_file_without_checksums_is_not_damaged(self, model, file):
        torch.serialization.set_crc32_options(False)
        try:
            save(model, file)
        finally:
            torch.serialization.set_crc32_options(True)
        assert faults(file) == []


class TestNonfiniteValues:
    def test_statistics_spoil_only_eval(self, model, any_form):
        model.block1.bn.running_mean[[3, 7]] = NAN
        model.head.bn.running_var[0] = INF
        finding = found(any_form(model), "nonfinite-values")
        assert finding.where == ["block1.bn.running_mean", "head.bn.running_var"]
        assert "2 NaN (channels 3, 7)" in finding.message
        assert "1 Inf (channel 0)" in finding.message
        assert model.train()(images()).isfinite().all()
        assert model.eval()(images()).isnan().all()
        recalibrated(finding, model)
        assert model(images()).isfinite().all()
        assert faults(model) == []

    @pytest.mark.parametrize("value", [NAN, INF, -INF])
    def test_parameters(self, model, any_form, value):
        model.block2.conv.weight.data[11, 2, 0, 1] = value
        finding = found(any_form(model), "nonfinite-values")
        assert finding.where == ["block2.conv.weight"]
        assert "channel 11" in finding.message
        assert "recalibrate" not in finding.remedy
        assert not model(images()).isfinite().all()

    def test_a_parameter_of_any_name(self, model, any_form):
        model.cls_token = nn.Parameter(torch.tensor([0.5, 0.1, INF]))
        assert found(any_form(model), "nonfinite-values").where == ["cls_token"]

    def test_a_scalar_parameter_is_not_a_metric(self, model, any_form):
        model.logit_scale = nn.Parameter(torch.tensor(NAN))
        model.register_buffer("val_loss", torch.tensor(NAN))
        assert found(any_form(model), "nonfinite-values").where == ["logit_scale"]

    def test_statistics_that_overflowed_are_estimated_in_float32(self, any_form):
        layer, batches = nn.BatchNorm1d(1).half(), [torch.tensor([[-300.0], [300.0]]).half()]
        torch.optim.swa_utils.update_bn(batches, layer)
        paste(found(any_form(layer), "nonfinite-values"), model=layer, loader=batches)
        assert layer.running_var.item() == 180_000

    def test_masks_and_observers_are_infinite_on_purpose(self, model, any_form):
        model.head.register_buffer("bias", torch.full((1, 4, 4), -INF).triu(1))
        model.register_buffer("alibi_mask", torch.tensor([0.0, -0.5, -INF]))
        model.stem.register_buffer("min_val", torch.tensor(INF))
        report = sbnconv.audit(any_form(model))
        assert report.ok
        assert all(name in report.notes[-1] for name in ("head.bias", "alibi_mask", "stem.min_val"))

    def test_a_mask_is_never_nan_on_purpose(self, model, any_form):
        model.register_buffer("mask", torch.tensor([0.0, NAN]))
        assert found(any_form(model), "nonfinite-values").where == ["mask"]

    def test_metrics_are_not_weights(self, model, file):
        content = {"model": model.state_dict(), "best": torch.tensor(INF), "ap": torch.tensor([0.5, NAN])}
        assert faults(save(content, file)) == []

    def test_weights_without_keys(self, model, file):
        bad = torch.tensor([1.0, NAN])
        assert found(save([bad], file), "nonfinite-values").where == ["0"]
        save({"model": model, "ema": {"shadow_params": [bad]}}, file)
        assert found(file, "nonfinite-values").where == ["ema.shadow_params.0"]

    def test_optimizer_state(self, model, file):
        optimizer = torch.optim.Adam(model.parameters())
        model(images()).sum().backward()
        optimizer.step()
        optimizer.state[model.stem.conv.weight]["exp_avg"][0] = NAN
        save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
        assert found(file, "nonfinite-values").where == ["optimizer.state.0.exp_avg"]
        optimizer.step()
        assert model.stem.conv.weight.isnan().any()

    @pytest.mark.parametrize(
        "dtype",
        ["float64", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "complex64"],
    )
    def test_every_precision(self, any_form, dtype):
        dtype = getattr(torch, dtype)
        holder = nn.Module()
        largest = torch.tensor([torch.finfo(dtype).max, torch.finfo(dtype).min], dtype=torch.float64)
        holder.weight = nn.Parameter(largest.to(dtype), requires_grad=False)
        assert faults(any_form(holder)) == []
        holder.weight.data = torch.tensor([1.0, NAN]).to(dtype)
        assert "1 NaN (channel 1)" in found(any_form(holder), "nonfinite-values").message

    def test_sparse_values_and_the_end_of_a_large_tensor(self, any_form):
        holder = nn.Module()
        holder.register_buffer("edges", torch.tensor([[0.0, NAN], [1.0, 0.0]]).to_sparse())
        holder.weight = nn.Parameter(torch.zeros(1_200_000))
        holder.weight.data[-1] = INF
        finding = found(any_form(holder), "nonfinite-values")
        assert finding.where == ["weight", "edges"]
        assert "channel 1199999" in finding.message

    @settings(max_examples=40)
    @given(st.data())
    def test_views_of_one_storage_agree_with_torch(self, tmp_path_factory, data):
        base = torch.rand(6, 8)
        for index in data.draw(st.lists(st.integers(0, 47), max_size=3)):
            base.view(-1)[index] = NAN
        cuts = st.builds(slice, st.integers(0, 5), st.integers(0, 8), st.integers(1, 3))
        holder = nn.Module()
        for number in range(3):
            view = base[data.draw(cuts), data.draw(cuts)]
            view = data.draw(st.sampled_from([view, view.t(), view.expand(2, -1, -1)]))
            holder.register_buffer(f"view{number}", view)
        expected = [name for name, view in holder.named_buffers() if view.isnan().any()]
        for source in (holder, save(holder, tmp_path_factory.getbasetemp() / "views.pt")):
            findings = sbnconv.audit(source).findings
            assert [name for f in findings if f.rule == "nonfinite-values" for name in f.where] == expected


class TestMixedDtypes:
    @pytest.mark.parametrize(
        ("usual", "stray", "layer"),
        [
            (torch.float16, torch.float32, "head.out"),
            (torch.float32, torch.float64, "block1.conv"),
            (torch.float32, torch.float16, "stem.bn"),
            (torch.bfloat16, torch.float16, "stem.bn"),
        ],
    )
    def test_a_stray_layer_fails_in_forward(self, model, any_form, usual, stray, layer):
        odd = model.to(usual).get_submodule(layer).to(stray)
        finding = found(any_form(model), "mixed-dtypes")
        assert finding.where == [f"{layer}.{k}" for k, v in odd.state_dict().items() if v.is_floating_point()]
        with pytest.raises(RuntimeError, match="type"):
            model(images().to(usual))
        paste(finding, model=model)
        assert model(images().to(usual)).dtype == usual

    @pytest.mark.parametrize(
        ("build", "inputs"),
        [
            (lambda: nn.LSTM(2, 2, bidirectional=True, proj_size=1), 1),
            (lambda: nn.GRUCell(2, 2), 1),
            (lambda: nn.MultiheadAttention(2, 1, add_bias_kv=True), 3),
            (lambda: nn.utils.spectral_norm(nn.Linear(2, 2)), 1),
            (lambda: parametrizations.weight_norm(nn.Linear(2, 2)), 1),
        ],
        ids=["lstm", "cell", "attention", "spectral_norm", "weight_norm"],
    )
    def test_weights_under_torchs_other_names(self, file, build, inputs):
        model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(9)), build()).half()
        assert faults(model) == []
        odd = model[9].float()
        for source in (model, save(model.state_dict(), file)):
            assert found(source, "mixed-dtypes").where == [f"9.{key}" for key in odd.state_dict()]
        with pytest.raises((RuntimeError, ValueError), match="type"):
            odd(*[torch.ones(3, 2).half()] * inputs)

    def test_a_normaliser_of_inputs_may_be_float64(self, model, any_form):
        model.inputs = nn.Module()
        for name in ("running_mean", "running_var", "count"):
            model.inputs.register_buffer(name, torch.rand(3, dtype=torch.float64))
        model.bare = nn.BatchNorm1d(3, affine=False, dtype=torch.float64)
        assert found(any_form(model), "mixed-dtypes").where == ["bare.running_mean", "bare.running_var"]

    def test_a_layer_that_disagrees_with_itself(self, model, any_form):
        model.half().stem.bn.running_var = model.stem.bn.running_var.float()
        assert found(any_form(model), "mixed-dtypes").where == ["stem.bn.running_var"]
        with pytest.raises(RuntimeError, match="type"):
            model(images().half())

    @pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
    def test_float32_batchnorm_and_buffers_in_a_half_model_work(self, model, any_form, half):
        for module in model.to(half).modules():
            if hasattr(module, "running_mean"):
                module.float()
        model.register_buffer("frequencies", torch.rand(4, 4, dtype=torch.float64))
        assert absent(any_form(model), "mixed-dtypes")
        assert model(images().to(half)).isfinite().all()
