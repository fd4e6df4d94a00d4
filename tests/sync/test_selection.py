"""The choice of backend, and the self-check that `auto` runs first. The interpreter stands in for a GPU."""

import contextlib
import importlib.util
import inspect
import os
import sys
import warnings
from unittest import mock

import pytest
import torch

from sbnconv._sync import selection
from sbnconv._sync.cuda import self_check
from sbnconv.nn import SyncBatchNorm
from tests.sync.operators import counted_launches
from tests.sync.ranks import rank
from tests.sync.reference import Case, check

FUSED = Case([(2, 3, 4), (3, 3, 4)], residual=True, relu=True)


@contextlib.contextmanager
def fresh_auto(device):
    with mock.patch.multiple(selection, _AUTO_DEVICE=device, _checked={}):
        os.environ["SBNCONV_BACKEND"] = "auto"
        yield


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
    assert len(names) == 8 * compare.call_count + 3 * 4
    assert int(layer.num_batches_tracked) == 3
    torch.testing.assert_close([state() for state in random_states], before)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_the_check_raises_no_false_alarm(on_kernels, dtype):
    on_kernels(1, _no_false_alarm, dtype)


def _no_false_alarm(dtype, device):
    with fresh_auto(device):
        check(Case([(3, 2, 8)], dtype, residual=True, relu=True, options={"eps_mode": "clamp"}), device)
        check(Case([(5, 3)], dtype, torch.float32, options={"eps_mode": "clamp", "momentum": None}), device)
        assert [type(backend).__name__ for backend in selection._checked.values()] == ["Triton"] * 2


@pytest.mark.parametrize(
    ("kernel", "right", "wrong", "symptom"),
    [
        ("welford", "m2s += delta * (value - means)", "m2s += delta * delta", "the output is off"),
        ("merge_moments", "count - 1.0", "count / 2", "the running variance is off"),
        ("reduce_gradient", "<= 0, 0.0", "<= -9, 0.0", "the input's gradient is off"),
        ("normalize", "tl.store(", "tl.no_such_store(", "Error"),
    ],
    ids=["statistics", "running variance", "relu mask", "does not compile"],
)
def test_a_wrong_kernel_is_caught_and_the_result_is_still_right(
    on_kernels, tmp_path, kernel, right, wrong, symptom
):
    on_kernels(2, _wrong_kernel, tmp_path, kernel, right, wrong, symptom)


def _wrong_kernel(folder, kernel, right, wrong, symptom, device):
    from sbnconv._sync.cuda import kernels

    source, path = inspect.getsource(kernels), folder / f"broken{rank()}.py"
    assert right in inspect.getsource(getattr(kernels, kernel).fn)
    path.write_text(source.replace(right, wrong))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    broken = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(broken)
    with fresh_auto(device), mock.patch.object(kernels, kernel, getattr(broken, kernel)):
        with pytest.warns(RuntimeWarning, match=f"failed their self-check.*{symptom}"):
            check(FUSED, device)
        with warnings.catch_warnings(action="error"), counted_launches() as (names, _):
            check(FUSED, device)
    assert names == []


def test_under_compile_only_naming_triton_runs_the_kernels(on_kernels):
    on_kernels(1, _compiled)


def _compiled(device):
    from sbnconv._sync.cuda.launcher import Triton

    case = Case([(4, 3)], options={"eps_mode": "clamp"})
    with mock.patch.object(Triton, "statistics", autospec=True, side_effect=Triton.statistics) as launched:
        for context, fullgraph in ((contextlib.nullcontext(), False), (fresh_auto(device), True)):
            torch.compiler.reset()
            with context:
                check(case, device, wrap=torch.compile(backend="aot_eager", fullgraph=fullgraph))
            assert launched.call_count == 1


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
    monkeypatch.setattr(selection, "_AUTO_DEVICE", "cpu")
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
