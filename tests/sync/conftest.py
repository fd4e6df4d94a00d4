import importlib.util

import pytest

from tests.sync.ranks import Pool, Target, forget_choices

_TRITON = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")
_CUDA = pytest.mark.cuda

_PORTABLE = pytest.param(Target("cpu", "torch"), id="portable")
_KERNELS = [
    pytest.param(Target("cpu", "triton"), id="interpreted", marks=_TRITON),
    pytest.param(Target("cuda", "triton"), id="cuda-triton", marks=[_TRITON, _CUDA]),
]
_CUDA_AUTO = [
    pytest.param(Target("cuda", "auto"), id="cuda-auto", marks=_CUDA),
    pytest.param(Target("cuda", "auto", "nccl"), id="cuda-nccl", marks=_CUDA),
]
_NATIVE = [
    pytest.param(Target("cpu", without_triton=True), id="native"),
    pytest.param(Target("cuda", without_triton=True), id="cuda-native", marks=_CUDA),
]
_CUDA_PORTABLE = pytest.param(Target("cuda", "torch"), id="cuda-portable", marks=_CUDA)


@pytest.fixture(autouse=True)
def _default_settings(monkeypatch):
    monkeypatch.delenv("SBNCONV_BACKEND", raising=False)
    monkeypatch.delenv("SBNCONV_CHECK_RANKS", raising=False)
    forget_choices()


@pytest.fixture(scope="session")
def pools(tmp_path_factory):
    """Workers start on first use. Triton reads TRITON_INTERPRET on import, so each device has its own."""
    by_device = {
        device: Pool(tmp_path_factory.mktemp(device), {"TRITON_INTERPRET": interpret})
        for device, interpret in (("cpu", "1"), ("cuda", "0"), ("stub", "0"))
    }
    yield by_device
    for pool in by_device.values():
        pool.close()


@pytest.fixture
def on_ranks(pools):
    """`on_ranks(world_size, function, *args)` calls it on that many gloo ranks, on the CPU."""
    return pools["cpu"].run


def _runner(params):
    """Like `on_ranks`, once for each target. The function is given `device=`."""

    @pytest.fixture(params=params)
    def run_on_target(request, pools):
        target = request.param

        def run(world_size, function, *args, **kwargs):
            pool = pools[target.device]
            return pool.run(world_size, function, *args, target=target, device=target.device, **kwargs)

        return run

    return run_on_target


on_backends = _runner([_PORTABLE, *_KERNELS, *_NATIVE, _CUDA_PORTABLE, *_CUDA_AUTO])
on_kernels = _runner(_KERNELS)
on_own_backends = _runner([_PORTABLE, *_KERNELS, _CUDA_PORTABLE, *_CUDA_AUTO])
on_native = _runner(_NATIVE)
on_devices = _runner([pytest.param(Target(), id="cpu"), *_CUDA_AUTO])
on_cuda = _runner(_CUDA_AUTO[:1])
