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

from sbnconv._sync.backend import Epsilon, KernelSignature, State
from sbnconv._sync.cuda.launcher import Triton
from sbnconv._sync.cuda.tiling import Schedule
from sbnconv._sync.running import UNTRACKED
from tests.sync.operators import intercepted_launches


class Launch(NamedTuple):
    name: str
    programs: int
    arguments: dict
    compiled: object
    owner: object  # the object that would launch `compiled` directly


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
    launches = []

    def record(launch, _, programs, *args):
        kernel, args = launch._kernel, args + launch._constants
        compiled = kernel.run(*args, grid=(programs,), warmup=True, **launch._options) if capability else None
        arguments = dict(zip(kernel.arg_names, args, strict=True))
        launches.append(Launch(kernel.__name__, programs, arguments, compiled, launch))

    with (
        intercepted_launches(record),
        mock.patch.object(triton.runtime.driver, "_active", AbsentGpu(capability)),
    ):
        yield launches


def launch_step(
    shape, dtype, *, channels_last=False, fused="", ranks=2, weight=None, bias=None, running=UNTRACKED, x=None
):
    """One forward and backward pass, on tensors that have no memory. `fused` may hold "add" and "relu"."""
    layout = torch.channels_last if channels_last else torch.contiguous_format
    x = torch.empty(shape, dtype=dtype, device="meta", memory_format=layout) if x is None else x
    z, relu = x if "add" in fused else None, "relu" in fused
    state = State(weight, bias, running, Epsilon(1e-5, False))
    backend = Triton(KernelSignature.of(x, z, state, relu, ranks), Schedule.of(x, ranks), x)
    packet, _ = backend.statistics(x, x.new_ones(1, dtype=torch.float64))
    y, saved = backend.normalize(x, z, packet.new_ones(ranks, packet.numel()), state, ())
    local = backend.backward_reduce(x, x, y if relu and z is not None else None, saved)
    backend.backward_elementwise(x, local.masked_dy is not None, x, local.packet, saved)


def cuobjdump(compiled, option):
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, option, cubin]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def resources(compiled):
    """`{"REG": 40, "STACK": 0, ...}`. Spilled registers go to the stack."""
    usage = cuobjdump(compiled, "--dump-resource-usage")
    return {name: int(amount) for name, amount in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", usage)}


def float64_instructions(compiled):
    """How many each thread runs outside loops, and how many stand inside one. Loads and stores are free."""
    code = re.findall(r"/\*([0-9a-f]{4})\*/\s+(.*?);", cuobjdump(compiled, "--dump-sass"))
    loops, found = [], []
    for address, instruction in ((int(address, 16), text) for address, text in code):
        branch = re.search(r"\bBRA\b.*0x([0-9a-f]+)", instruction)
        if branch and int(branch[1], 16) < address and _is_loop(code, int(branch[1], 16), address):
            loops.append(range(int(branch[1], 16), address))
        if re.search(r"\b(DADD|DMUL|DFMA|DSETP|DMNMX|MUFU\.\w*64H)\b|\.F64\b", instruction):
            found.append(address)
    inside = sum(any(address in loop for loop in loops) for address in found)
    return len(found) - inside, inside


def _is_loop(code, start, end):
    """A jump back may also return from a rare path, which the assembler puts after the kernel's end."""
    return not any(text.strip() == "EXIT" for at, text in code if start <= int(at, 16) < end)
