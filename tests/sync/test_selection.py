"""The choice of backend, and the self-check that `auto` runs first. The interpreter stands in for a GPU."""

import contextlib
import importlib.util
import inspect
import os
import re
import sys
import warnings
from unittest import mock

import pytest
import torch

from sbnconv._sync import selection
from sbnconv._sync.cuda import self_check
from sbnconv.nn import SyncBatchNorm
from tests.sync.operators import Operators, counted_launches, intercepted_launches
from tests.sync.primitives import primitives_on_the_cpu
from tests.sync.ranks import fresh_auto, rank
from tests.sync.reference import Case, check

pytestmark = pytest.mark.slow

FUSED = Case([(2, 3, 4), (3, 3, 4)], residual=True, relu=True)


def test_auto_checks_each_variant_once_and_unnoticed(on_kernels):
    on_kernels(2, _checks_once)


def _checks_once(device):
    layer, x = SyncBatchNorm(3, device=device), torch.randn(4, 3, 4, device=device)
    random_states = [torch.get_rng_state] + [torch.cuda.get_rng_state] * (device == "cuda")
    before = [state() for state in random_states]
    with fresh_auto(device), mock.patch.object(self_check, "compare", wraps=self_check.compare) as compare:
        # Only rank 0 meets a second variant, so a check that communicated would hang.
        with counted_launches() as (names, _):
            for batch in (x, x[:2], x.half() if rank() == 0 else x):
                layer(batch)
        assert compare.call_count == (2 if rank() == 0 else 1)
    assert len(names) == 2 * 4 * compare.call_count + 3 * 2
    assert int(layer.num_batches_tracked) == 3
    torch.testing.assert_close([state() for state in random_states], before)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_the_check_raises_no_false_alarm(on_kernels, dtype):
    on_kernels(1, _no_false_alarm, dtype)


def _no_false_alarm(dtype, device):
    with fresh_auto(device):
        check(Case([(3, 2, 8)], dtype, residual=True, relu=True, options={"eps_mode": "clamp"}), device)
        check(Case([(5, 3)], dtype, torch.float32, options={"eps_mode": "clamp", "momentum": None}), device)
        check(Case([(600, 24)], dtype, relu=True, options={"eps_mode": "clamp"}), device)
        check(Case([(3, 1, 2777)], dtype, options={"eps_mode": "clamp", "affine": False}), device)
        assert list(selection._verdicts.values()) == [True] * 4


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_torchs_primitives_are_checked_too_and_pass(on_native, dtype):
    on_native(3, _primitives_pass, dtype)


def _primitives_pass(dtype, device):
    with fresh_auto(device):
        check(Case([(3, 2, 8)] * 3, dtype, residual=True, relu=True), device)
        check(Case([(5, 3)] * 3, dtype, torch.float32, options={"momentum": None}), device)
        assert list(selection._verdicts.values()) == [True] * 2


def test_without_triton_a_step_takes_fewer_than_two_thirds_of_the_portable_backends_operators(on_native):
    on_native(2, _count_operators)


def _count_operators(device):
    layer, counts = SyncBatchNorm(3, device=device), {}
    x = torch.randn(4, 3, 4, 4, device=device).half().requires_grad_()
    for name in ("auto", "torch"):
        os.environ["SBNCONV_BACKEND"] = name
        layer(x)
        with Operators() as operators:
            torch.autograd.grad(layer(x), x, x)
        counts[name] = len(operators.work())
    assert counts["auto"] < counts["torch"] * 2 / 3, counts


def test_the_check_passes_misaligned_tensors(on_kernels):
    on_kernels(2, _misaligned)


def _misaligned(device):
    from sbnconv._sync.cuda import launcher

    activations, vectors = [], []

    def note(launch, run, programs, *args):
        for name, value in zip(launch._kernel.arg_names, args, strict=False):
            if isinstance(value, torch.Tensor):
                (activations if value.dim() == 3 else vectors).append((name, value.data_ptr() % 16))
        run(programs, *args)

    copying = mock.patch.object(launcher, "_aligned", wraps=launcher._aligned)
    with fresh_auto(device), intercepted_launches(note), copying as aligned:
        check(FUSED, device)
    assert any(call.args[0].data_ptr() % 16 for call in aligned.call_args_list)
    assert not any(offset for _, offset in activations)
    assert {name for name, offset in vectors if offset} >= {"weight", "bias", "running_mean", "running_var"}


FAULTS = {
    "statistics": ("tl.fma(delta, value - means, m2s)", "tl.fma(delta, delta, m2s)", "the output is off"),
    "running variance": ("count - 1.0", "count / 2", "the running variance is off"),
    "overflow": (" & mean_fits & var_fits", "", "the running mean is NaN in the wrong places"),
    "relu mask": ("<= 0, 0.0", "<= -9, 0.0", "the input's gradient is off"),
    "does not compile": ("tl.store(y +", "tl.no_such_store(y +", "Error"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_kernel_is_caught_and_the_result_is_still_right(on_kernels, tmp_path, fault):
    on_kernels(2, _wrong_kernel, tmp_path, *FAULTS[fault])


def _wrong_kernel(folder, right, wrong, symptom, device):
    from sbnconv._sync.cuda import channel_kernels, kernels, launcher

    source = inspect.getsource(channel_kernels) + re.sub(
        r"from sbnconv.*?\)", "", inspect.getsource(kernels), count=1, flags=re.DOTALL
    )
    assert right in source
    path = folder / f"broken{rank()}.py"
    path.write_text(source.replace(right, wrong))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    broken = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(broken)
    patched = {"kernels": broken, "channel_kernels": broken, "_launches": launcher._Launches}
    with (
        fresh_auto(device),
        mock.patch.multiple(launcher, **patched),
        primitives_on_the_cpu() if device == "cpu" else contextlib.nullcontext(),
    ):
        with pytest.warns(RuntimeWarning, match=f"kernels failed their self-check.*{symptom}"):
            check(FUSED, device)
        with warnings.catch_warnings(action="error"), counted_launches() as (names, operators):
            check(FUSED, device)
    assert names == []
    assert torch.ops.aten.batch_norm_elemt.default in [operator for operator, _ in operators.calls]


def test_a_wrong_kernel_for_a_lone_process_is_caught(monkeypatch):
    launcher = mock.Mock(**{"store_kernel.return_value": lambda buffers, mean, var: buffers.mean.copy_(mean)})
    monkeypatch.setattr(selection, "_launcher", lambda: launcher)
    with fresh_auto("cpu"), pytest.warns(RuntimeWarning, match="self-check"):
        check(Case([(4, 3)], steps=2))


def test_running_out_of_memory_is_no_verdict(monkeypatch):
    monkeypatch.setattr(selection, "_launcher", lambda: "it is left out")
    layer, x = SyncBatchNorm(3, eps_mode="clamp"), torch.randn(4, 3)
    with fresh_auto("cpu"), primitives_on_the_cpu():
        with (
            mock.patch.object(self_check, "compare", side_effect=torch.OutOfMemoryError),
            pytest.raises(torch.OutOfMemoryError),
        ):
            layer(x)
        layer(x)
        assert list(selection._verdicts.values()) == [True]


def test_wrong_primitives_leave_the_portable_backend(on_native):
    on_native(2, _wrong_primitives)


def _wrong_primitives(device):
    with (
        fresh_auto(device),
        mock.patch.object(torch, "batch_norm_elemt", lambda x, *_: x.clone()),
        pytest.warns(RuntimeWarning, match="primitives failed their self-check.*the output"),
    ):
        check(FUSED, device)


def test_auto_leaves_strided_parameters_to_the_portable_backend(on_kernels):
    on_kernels(1, _strided_parameters)


def _strided_parameters(device):
    layer, x = SyncBatchNorm(3, eps_mode="clamp", device=device), torch.randn(4, 3, device=device)
    expected = layer(x)
    layer.weight.data = torch.tensor([1.0, 9.0] * 3, device=device)[::2]
    with pytest.raises(RuntimeError, match="not contiguous"):
        layer(x)
    with fresh_auto(device):
        torch.testing.assert_close(layer(x), expected)


def test_without_triton_auto_is_silent_and_naming_it_is_an_error(monkeypatch, recwarn):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, "sbnconv._sync.cuda.launcher", raising=False)
    monkeypatch.setattr(selection, "_launcher", selection._launcher.__wrapped__)
    monkeypatch.setattr(selection, "_GPU", "cpu")
    with primitives_on_the_cpu():
        check(Case([(4, 3)], options={"eps_mode": "clamp"}))
    assert not recwarn
    monkeypatch.setenv("SBNCONV_BACKEND", "triton")
    with pytest.raises(RuntimeError, match=r"Triton cannot be imported .* pip install triton"):
        SyncBatchNorm(3)(torch.randn(4, 3))


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") == "1", reason="TRITON_INTERPRET is set")
def test_naming_triton_on_the_cpu_needs_the_interpreter(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("SBNCONV_BACKEND", "triton")
    with pytest.raises(
        RuntimeError, match=r"the input is on cpu\. Use CUDA, or the CPU with TRITON_INTERPRET=1"
    ):
        SyncBatchNorm(3)(torch.randn(4, 3))
