"""Compiles the kernels for a GPU that is not there, with the arguments that the launcher really passes."""

import contextlib
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from sbnconv._sync.backend import Epsilon, Running
from sbnconv._sync.cuda.launcher import Triton
from sbnconv._sync.cuda.tiling import Tiling


class Launch(NamedTuple):
    name: str
    programs: int
    arguments: dict
    compiled: object


class AbsentGpu:
    """The part of Triton's driver that compilation asks for. Triton keeps its kernels per device index."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


@contextlib.contextmanager
def recorded_launches(capability=None):
    """Turns each launch into an entry of the yielded list, compiled if a compute capability is given."""
    launches, run = [], triton.JITFunction.run

    def record(kernel, *args, grid, warmup):
        compiled = run(kernel, *args, grid=grid, warmup=True) if capability else None
        launches.append(
            Launch(kernel.__name__, grid[0], dict(zip(kernel.arg_names, args, strict=True)), compiled)
        )

    with (
        mock.patch.object(triton.JITFunction, "run", record),
        mock.patch.object(triton.runtime.driver, "_active", AbsentGpu(capability)),
    ):
        yield launches


def launch_step(shape, dtype, *, channels_last=False, fused=False, weight=None, bias=None, running=None):
    """One forward and backward pass on tensors that have no memory."""
    layout = torch.channels_last if channels_last else torch.contiguous_format
    x = torch.empty(shape, dtype=dtype, device="meta", memory_format=layout)
    backend, running = Triton(Tiling.of(x)), running or Running(None, None, None, None)
    packet, _ = backend.statistics(x, running)
    z, eps = x if fused else None, Epsilon(1e-5, False)
    y, saved = backend.normalize(x, torch.stack([packet] * 2), z, weight, bias, running, eps, fused)
    local = backend.backward_reduce(x, x, y if fused else None, saved, weight, bias)
    backend.backward_elementwise(local.dy, x, torch.stack([local.packet] * 2), saved)


def cuobjdump(compiled, option):
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(compiled.asm["cubin"])
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, cubin], text=True)


def resources(compiled):
    """`{"REG": 40, "STACK": 0, ...}`. Spilled registers go to the stack."""
    usage = cuobjdump(compiled, "--dump-resource-usage")
    return {name: int(amount) for name, amount in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", usage)}
