"""Finds how much memory this process may still use."""

import ctypes
import itertools
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

# Where nothing tells.
_ASSUMED = 4 << 30
_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")
# Each `ulimit`, and the figure of the process that it limits.
_LIMITS = {"Max data size": "VmData", "Max address space": "VmSize"}
# torch's CPU allocator, oneDNN and Python's threads raise a plain RuntimeError.
_SHORTAGE = re.compile(
    r"allocate memory|out of memory|bad_alloc|not (create|execute) a primitive|start new thread",
    re.IGNORECASE,
)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def free_memory(device: torch.device, ranks: int = 1) -> int:
    """Count the bytes that tensors on `device` may take. The host's are shared among `ranks` processes."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type != "cpu" or "MemAvailable" not in (machine := _sizes(_PROC / "meminfo")):
        return _ASSUMED // ranks
    process = _sizes(_PROC / "self/status")
    free = [machine["MemAvailable"] // ranks]
    free += (limit // ranks - process.get("RssAnon", 0) for limit in _container_limits())
    for name, limit in re.findall(r"^(Max [a-z ]+?) +(\d+) ", _text(_PROC / "self/limits"), re.MULTILINE):
        if name in _LIMITS:
            free.append(int(limit) - process.get(_LIMITS[name], 0))
    return max(min(free), 0)


@contextmanager
def unfragmented() -> Iterator[None]:
    """Make glibc give freed tensors back to the system, which is slower.

    It otherwise keeps those of up to 32 MiB in its heap, where small objects between them prevent reuse,
    and the process grows with each batch. Afterwards it has the thresholds that it would itself arrive at.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_THRESHOLD, 128 << 10)
    try:
        yield
    finally:
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def is_shortage(error: BaseException | None) -> bool:
    """Tell whether an error, or its cause, is a failed allocation."""
    if error is None:
        return False
    is_failed = isinstance(error, MemoryError | torch.OutOfMemoryError) or _SHORTAGE.search(str(error))
    return bool(is_failed) or is_shortage(error.__cause__)


def _container_limits() -> Iterator[int]:
    """Read the limits of this process's cgroup and of those above it, under cgroups v1 or v2."""
    groups = re.findall(r"^\d+:(?:memory)?:/(.*)", _text(_PROC / "self/cgroup"), re.MULTILINE)
    for group in map(Path, groups or [""]):
        for folder in itertools.chain([group], group.parents):
            for file in (folder / "memory.max", "memory" / folder / "memory.limit_in_bytes"):
                if (limit := _text(_CGROUPS / file).strip()).isdigit():
                    yield int(limit)


def _sizes(path: Path) -> dict[str, int]:
    return {name: int(size) << 10 for name, size in re.findall(r"(\w+):\s+(\d+) kB", _text(path))}


def _text(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="replace")
    return ""
