"""The Triton kernels beside torch's SyncBatchNorm function, forward plus backward, on ResNet-50's shapes.

    python -m benchmarks.cuda

On one GPU both modules would fall back to plain BatchNorm, so this calls their autograd functions, each
with its collectives, in a process group of one. Times are wall-clock, so they include launch overhead.
"""

import argparse
import functools
import inspect
import os
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.modules._functions import SyncBatchNorm as TorchFunction

from benchmarks.layer_common import LAYOUTS, RESNET50_LAYERS, interleaved_medians, print_table
from sbnconv._sync import selection
from sbnconv._sync.backend import Epsilon, Running
from sbnconv._sync.exchange import Exchange
from sbnconv._sync.function import Step, SyncBatchNormFunction

LARGE_BYTES = 50e6  # too large for the L2 cache of an A100 or H100
TRAFFIC = {False: 3 + 5, True: 4 + 7}  # plain and fused, in activations read or written
Forward = Callable[[torch.nn.BatchNorm2d, Tensor, Tensor | None], Tensor]


def ours(layer: torch.nn.BatchNorm2d, x: Tensor, z: Tensor | None) -> Tensor:
    running = Running(layer.running_mean, layer.running_var, None, layer.momentum)
    eps, relu = Epsilon(layer.eps, clamp=False), z is not None
    backend = selection.choose("triton", x, z, layer.weight, layer.bias, running, eps, relu)
    step = Step(backend, Exchange(dist.group.WORLD, "the benchmark"), eps, relu)
    return SyncBatchNormFunction.apply(x, z, layer.weight, layer.bias, running, step)


def torchs(layer: torch.nn.BatchNorm2d, x: Tensor, z: Tensor | None) -> Tensor:
    tensors = (x, layer.weight, layer.bias, layer.running_mean, layer.running_var)
    arguments = (*tensors, layer.eps, layer.momentum, dist.group.WORLD, 1)
    if x.is_cuda:
        y = TorchFunction.apply(*arguments)
    else:  # it has no CPU kernels, so a dry run can only check the call
        inspect.signature(TorchFunction.forward).bind("ctx", *arguments)
        y = layer(x)
    return y if z is None else y.add_(z).relu_()


def step(
    forward: Forward, layer: torch.nn.BatchNorm2d, x: Tensor, z: Tensor | None, dy: Tensor
) -> tuple[Tensor, ...]:
    y = forward(layer, x, z)
    return y.detach(), *torch.autograd.grad(y, [x, layer.weight, layer.bias, *([] if z is None else [z])], dy)


def seconds(job: Callable[[], object], device: str, repeats: int) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        job()
    wait()
    return (time.perf_counter() - start) / repeats


def compare(x: Tensor, fused: bool, options: argparse.Namespace) -> tuple[float, float, float]:
    """Our time, torch's time over ours, and our memory bandwidth over that of a copy."""
    layer = torch.nn.BatchNorm2d(x.shape[1], device=x.device)
    z, dy = torch.randn_like(x).requires_grad_() if fused else None, torch.randn_like(x)
    jobs = {
        "ours": functools.partial(step, ours, layer, x, z, dy),
        "torch": functools.partial(step, torchs, layer, x, z, dy),
        "copy": functools.partial(torch.empty_like(dy).copy_, dy),
    }
    for found, expected in zip(jobs["ours"](), jobs["torch"](), strict=True):
        # In the mean, because torch rounds before the ReLU and so masks a few values differently.
        error = (found.float() - expected.float()).abs().mean() / expected.float().abs().mean()
        if not error < 0.1:
            raise SystemExit(f"The results differ from torch's by {error:.2g} at shape {list(x.shape)}.")
    timed = {
        name: functools.partial(seconds, job, x.device.type, options.repeats) for name, job in jobs.items()
    }
    times = interleaved_medians(timed, options.rounds)
    return times["ours"], times["torch"] / times["ours"], TRAFFIC[fused] / 2 * times["copy"] / times["ours"]


def measure(layout: str, shapes: list[tuple[int, ...]], device: str, options: argparse.Namespace) -> None:
    rows, speedups, large = [], {False: [], True: []}, []
    for shape in shapes:
        x = torch.randn(shape, device=device, dtype=getattr(torch, options.dtype))
        x = x.contiguous(memory_format=LAYOUTS[layout]).requires_grad_()
        rows.append(["x".join(map(str, shape))])
        for fused in (False, True):
            taken, speedup, bandwidth = compare(x, fused, options)
            rows[-1] += [f"{taken * 1e3:.3f}", f"{speedup:.2f}", f"{bandwidth:.0%}"]
            speedups[fused].append(speedup)
            if x.nbytes >= LARGE_BYTES:
                large.append(bandwidth)
    columns = ["ms", "speed-up over torch", "of copy bandwidth"]
    print_table([layout, *(f"{kind}: {name}" for kind in ("Plain", "Fused") for name in columns)], rows)
    print_table(
        [f"{layout}, the worst shape", "Target", "Measured"],
        [
            ["Speed-up, plain", "1.00", f"{min(speedups[False]):.2f}"],
            ["Speed-up with add and ReLU", "1.30", f"{min(speedups[True]):.2f}"],
            [
                "Of copy bandwidth, layers over 50 MB",
                "80%",
                f"{min(large):.0%}" if large else "none so large",
            ],
        ],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--dtype", default="float16", choices=["float16", "bfloat16", "float32"])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--repeats", type=int, default=20, help="steps between two waits for the GPU")
    parser.add_argument("--dry-run", action="store_true", help="tiny shapes in the interpreter; needs no GPU")
    options = parser.parse_args()
    if options.dry_run:
        os.environ["TRITON_INTERPRET"] = "1"
        device, shapes, options.rounds, options.repeats = "cpu", [(4, 2, 4, 4)], 1, 1
        print("A dry run in Triton's interpreter: these figures mean nothing.\n")
    elif torch.cuda.is_available():
        device, shapes = "cuda", [(options.batch, channels, side, side) for channels, side in RESNET50_LAYERS]
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {options.dtype}\n")
    else:
        parser.error("there is no CUDA device; --dry-run checks this script without one")
    dist.init_process_group(
        "gloo" if options.dry_run else "nccl", store=dist.HashStore(), rank=0, world_size=1
    )
    for layout in LAYOUTS:
        measure(layout, shapes, device, options)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
