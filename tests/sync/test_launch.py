"""The direct launch beside Triton's public one, as a stub of the CUDA driver receives them."""

import ctypes
import re
import shutil
from unittest import mock

import pytest
import torch

triton = pytest.importorskip("triton")

from benchmarks import stub_gpu  # noqa: E402
from sbnconv._sync import selection  # noqa: E402
from sbnconv._sync.cuda import launcher  # noqa: E402
from sbnconv._sync.running import Running  # noqa: E402
from sbnconv.nn import SyncBatchNorm  # noqa: E402
from tests.sync.cubins import launch_step  # noqa: E402
from tests.sync.operators import intercepted_launches  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")]


class Config(ctypes.Structure):
    """The start of CUDA's CUlaunchConfig."""

    _fields_ = (("sizes", ctypes.c_uint * 7), ("stream", ctypes.c_void_p))


class Driver:
    """Records each launch: the grid, the block, the shared memory, the stream, the code and its arguments."""

    def __init__(self):
        self.launches, self.widths = [], []
        signature = ctypes.CFUNCTYPE(
            None, ctypes.POINTER(Config), ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p)
        )
        self._callback = signature(self._record)
        self._hook = ctypes.c_void_p.in_dll(stub_gpu.install_driver(), "on_launch")

    def __enter__(self):
        self._hook.value = ctypes.cast(self._callback, ctypes.c_void_p).value
        launcher._launches.cache_clear()
        return self

    def __exit__(self, *_):
        self._hook.value = None

    def _record(self, config, function, parameters):
        values = [ctypes.string_at(parameters[index], width) for index, width in enumerate(self.widths)]
        self.launches.append((list(config[0].sizes), config[0].stream, function, values))


def public_launches():
    return mock.patch.object(
        launcher.Launch, "_run_publicly", autospec=True, side_effect=launcher.Launch._run_publicly
    )


@pytest.fixture
def on_stub(pools):
    """The stub cannot be unloaded, so it gets a process of its own."""
    return lambda function, *args: pools["stub"].run(1, function, *args)


def test_the_driver_cannot_tell_the_two_apart(on_stub):
    if not triton.__version__.startswith(launcher._TRIED_VERSIONS):
        pytest.skip("this version of Triton gets the public launch")
    on_stub(_compare_launches)


def _compare_launches():
    def both_ways(owner, run, programs, *args):
        compiled = owner._kernel.run(*args, *owner._constants, grid=(1,), warmup=True, **owner._options)
        bits = re.findall(r"^\s*\.param \.[a-z](\d+)", compiled.asm["ptx"], re.MULTILINE)
        driver.widths = [int(width) // 8 for width in bits]
        calls_before = public.call_count
        run(programs, *args)
        assert public.call_count == calls_before
        owner._run_publicly(programs, *args)
        direct, reference = driver.launches[-2:]
        assert direct == reference
        assert (direct[0][0], direct[1]) == (programs, stub_gpu.STREAM)
        assert int.from_bytes(direct[3][0], "little") == args[0].data_ptr()

    with Driver() as driver, public_launches() as public, intercepted_launches(both_ways):
        # The second of each pair is launched by what the first has bound.
        for offset, shape in enumerate([(2, 3, 8), (1, 5, 16), (40, 3, 1024), (41, 3, 1024)]):
            x = torch.empty(torch.Size(shape).numel() + offset).half()[offset:].view(shape)
            vector = torch.empty(9)[offset:][: shape[1]]
            running = Running(vector, vector, torch.tensor(0), [0.1, None][offset % 2])
            launch_step(
                shape,
                x.dtype,
                x=x,
                fused="add relu",
                ranks=shape[0] // 40 * 8 + 2,
                weight=vector,
                bias=vector,
                running=running,
            )
    assert len(driver.launches) == 2 * 2 * (4 + 7)


@pytest.mark.parametrize("surprise", ["version", "rocm", "attribute", "arguments", "profiler", "device"])
def test_the_public_launch_is_the_way_back(on_stub, surprise):
    on_stub(_surprised, surprise)


def _surprised(surprise):
    x = torch.empty(2, 3, 8).half()
    with Driver() as driver, public_launches() as public:
        active, hooked = triton.runtime.driver.active, []
        devices = mock.Mock(return_value=0)
        patch = {
            "version": mock.patch.object(launcher, "_TRIED_VERSIONS", ("2.",)),
            "rocm": mock.patch.object(torch.version, "hip", "7.0"),
            "attribute": mock.patch.object(launcher, "_launch_function", side_effect=AttributeError),
            "arguments": mock.patch.object(launcher, "_launch_function", return_value=(lambda: None, ())),
            "profiler": mock.patch.object(triton.knobs.runtime, "launch_enter_hook", hooked.append),
            "device": mock.patch.object(active, "get_current_device", devices),
        }[surprise]
        with patch:
            if surprise == "device":
                launch_step(x.shape, x.dtype, x=x)
                driver.launches.clear()
                devices.return_value = 1
            launch_step(x.shape, x.dtype, x=x)
    assert len(driver.launches) == public.call_count == 4
    assert len(hooked) == (4 if surprise == "profiler" else 0)


def test_the_self_check_runs_the_very_launches_that_training_would(on_stub):
    if not triton.__version__.startswith(launcher._TRIED_VERSIONS):
        pytest.skip("this version of Triton gets the public launch")
    on_stub(_checked_launches)


def _checked_launches():
    layer = SyncBatchNorm(24, eps_mode="clamp", fuse_relu=True)
    for shape in [(2, 24, 8), (700, 24), (9000, 24), (40, 24, 1024)]:
        with (
            Driver() as driver,
            public_launches() as public,
            mock.patch.object(selection, "_verdicts", {}),
            mock.patch.object(selection.self_check, "_assert_close"),  # nothing runs on the stub
        ):
            y = layer(torch.randn(shape).half().requires_grad_())
            y.backward(y)
        functions = [function for _, _, function, _ in driver.launches]
        step = len(functions) // 3
        assert step in (4, 6)
        assert functions == functions[-step:] * 3  # two checks, then the real call
        assert public.call_count == 0
