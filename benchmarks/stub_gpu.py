"""A GPU that does no work, for timing and testing what the host does. Installing it lasts for the process.

Triton compiles the real kernels and runs its real launcher, C code included, against `stub_cuda.c`. torch's
CUDA primitives allocate their results and return. CPU tensors stand in for CUDA ones.
"""

import contextlib
import ctypes
import hashlib
import os
import subprocess
import sys
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from sbnconv._sync import identity, selection

STREAM = 7


def install_driver() -> ctypes.CDLL:
    """Returns the stub library. It needs a C compiler, as Triton itself does."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.driver import CudaDriver

    class StubDriver(CudaDriver):
        def __init__(self) -> None:
            super().__init__()
            self.get_current_device = lambda: 0
            self.get_current_stream = lambda device: STREAM

        def get_current_target(self) -> GPUTarget:
            return GPUTarget("cuda", 80, 32)

    path = _build_library(Path(triton.knobs.cache.dir))
    os.environ["TRITON_LIBCUDA_PATH"] = str(path.parent)
    library = ctypes.CDLL(str(path))
    sys.setdlopenflags(os.RTLD_LAZY)  # Triton names more functions than it calls
    triton.runtime.driver.set_active(StubDriver())
    selection._GPU = "cpu"
    return library


def _build_library(cache: Path) -> Path:
    source = Path(__file__).with_name("stub_cuda.c")
    path = cache / f"sbnconv-stub-{hashlib.sha256(source.read_bytes()).hexdigest()[:16]}" / "libcuda.so.1"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"draft{os.getpid()}")
        flags = ["-O2", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
        subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", draft], check=True)
        draft.replace(path)
    with contextlib.suppress(FileExistsError):
        path.with_name("libcuda.so").symlink_to(path.name)  # what Triton 3.5 links to
    return path


def install_primitives() -> None:
    """Lets `torch.nn.SyncBatchNorm` run on CPU tensors. It pays for no launch, and for no wait."""

    def vectors(x: Tensor, count: int) -> list[Tensor]:
        return [torch.empty(x.shape[1]) for _ in range(count)]

    torch.batch_norm_stats = torch.batch_norm_update_stats = lambda x, *_: vectors(x, 2)
    torch.batch_norm_gather_stats_with_counts = lambda x, *_: vectors(x, 2)
    torch.batch_norm_backward_reduce = lambda dy, *_: vectors(dy, 4)
    torch.batch_norm_elemt = torch.batch_norm_backward_elemt = lambda x, *_: torch.empty_like(x)
    torch._C._get_privateuse1_backend_name = lambda: "cpu"  # one of the devices that the layer accepts
    torch.cuda.is_available = lambda: False  # asked in each forward pass, and slower without a driver


def join_fake_group(world_size: int) -> None:
    """Make this process rank 0 of a job whose collectives go through torch's dispatcher and send nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=world_size)
    identity._hash = lambda layer: 0  # the one tag that a sum over absent ranks leaves right
    set_gather(echo=True)


def set_gather(echo: bool) -> None:
    """With `echo` an all-gather gives every rank this one's packet. Without, it leaves that work out."""
    options = torch.distributed.AllreduceOptions()

    def gather(group: ProcessGroup, output: Tensor, packet: Tensor, *_: object) -> object:
        if echo:
            output.view(group.size(), -1).copy_(packet)
        return group.allreduce([output], options)

    # The fake group's own all-gather cannot fill the single long row that torch's layer passes.
    name = "all_gather_single" if hasattr(ProcessGroup, "all_gather_single") else "_allgather_base"
    setattr(ProcessGroup, name, gather)
