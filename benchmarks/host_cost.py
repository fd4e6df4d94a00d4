"""What one layer costs the host, forward plus backward, beside torch's SyncBatchNorm. Needs no GPU.

    python -m benchmarks.host_cost [--json]

At small batches a GPU waits for Python, so this is the layer's speed. The real modules run on the stubs of
`stub_gpu`, in a process group that sends nothing. As in ResNet-50, 53 layers share one backward pass.
docs/benchmarks.md says what that leaves out.
"""

import argparse
import contextlib
import functools
import json
import os
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

from benchmarks import stub_gpu
from benchmarks.layer_common import RESNET50_LAYERS, backend, interleaved_medians, print_table
from sbnconv._sync import selection, training
from sbnconv.nn import SyncBatchNorm2d, SyncBatchNormAct2d

CHANNELS = 64
SMALL, LARGE = (2, CHANNELS, 14, 14), (32, CHANNELS, 56, 56)
TINY = (2, CHANNELS, 2, 2)  # where CPU operators really touch the activation, so that doing so is free


class Case(NamedTuple):
    title: str
    ours: Callable[[int], nn.Module] = SyncBatchNorm2d
    torchs: Callable[[int], nn.Module] = nn.SyncBatchNorm
    shape: tuple[int, ...] = SMALL
    setting: Callable[[], contextlib.AbstractContextManager[object]] = functools.partial(backend, "auto")
    depth: int = sum(RESNET50_LAYERS.values())  # layers in one backward pass
    echo: bool = False  # Without kernels the host's own operators read the packets, which must then be real.
    ranks: int = 2


def torchs_with_relu(channels: int) -> nn.Module:
    return nn.Sequential(nn.SyncBatchNorm(channels), nn.ReLU(inplace=True))


@contextlib.contextmanager
def without_triton() -> Iterator[None]:
    with backend("auto"), mock.patch.object(selection, "_launcher", return_value="left out"):
        training._plans.clear()
        yield


CASES = {
    "small": Case("Small layer: two launches each way"),
    "large": Case("Large layer: three launches each way", shape=LARGE),
    "many_ranks": Case("Large layer on 16 ranks: four launches forward", shape=LARGE, ranks=16),
    "relu": Case("With ReLU", SyncBatchNormAct2d, torchs_with_relu, TINY),
    "alone": Case("Small layer, with a whole call of `autograd.grad` to itself", depth=1),
    "no_triton": Case("Without Triton: torch's primitives", setting=without_triton, echo=True),
    "portable": Case(
        "The portable backend", shape=TINY, setting=functools.partial(backend, "torch"), echo=True
    ),
    "no_peers": Case(
        "A lone process, beside torch's BatchNorm2d", torchs=nn.BatchNorm2d, shape=TINY, ranks=1
    ),
}


def timed_steps(build: Callable[[int], nn.Module], case: Case, steps: int) -> Callable[[], float]:
    """A job that gives the CPU time of one layer in one step, in microseconds."""
    layers = [build(CHANNELS) for _ in range(case.depth)]
    x = torch.randn(case.shape).half().requires_grad_()
    dy, inputs = x.detach(), [x, *(parameter for layer in layers for parameter in layer.parameters())]
    steps = max(steps // case.depth, 1)

    def job() -> float:
        start = time.process_time()
        for _ in range(steps):
            y = x
            for layer in layers:
                y = layer(y)
            torch.autograd.grad(y, inputs, dy)
        return (time.process_time() - start) / (steps * case.depth) * 1e6

    return job


def measure(case: Case, rounds: int, steps: int) -> dict[str, float]:
    jobs = {"sbnconv": timed_steps(case.ours, case, steps), "torch": timed_steps(case.torchs, case, steps)}
    if case.ranks > 1:
        stub_gpu.join_fake_group(case.ranks)
        stub_gpu.set_gather(case.echo)
    with case.setting():
        times = interleaved_medians(jobs, rounds)
    if case.ranks > 1:
        dist.destroy_process_group()
    return {name: round(time, 1) for name, time in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--json", action="store_true", help="the small layer's figures, then each case's")
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--steps", type=int, default=106, help="layers in each turn")
    options = parser.parse_args()

    for name in ("TRITON_INTERPRET", "SBNCONV_CHECK_RANKS"):
        os.environ.pop(name, None)
    torch.set_num_threads(1)
    stub_gpu.install_driver()
    stub_gpu.install_primitives()
    # Kernels that never run would fail the self-check, which a real GPU pays for only once.
    with mock.patch.object(selection, "_passes", return_value=True):
        results = {name: measure(case, options.rounds, options.steps) for name, case in CASES.items()}

    if options.json:
        print(json.dumps({**results["small"], "cases": results, "self_check": "skipped"}))
        return
    print(f"torch {torch.__version__}, float16, {CHANNELS} channels")
    print("The self-check is skipped, since no kernel runs here. `make gpu` gives its verdicts.\n")
    rows = []
    for name, times in results.items():
        ours, torchs = times["sbnconv"], times["torch"]
        rows.append([CASES[name].title, f"{ours:.0f}", f"{torchs:.0f}", f"{ours / torchs:.2f}"])
    print_table(["Host time", "sbnconv, microseconds", "torch, microseconds", "sbnconv / torch"], rows)


if __name__ == "__main__":
    main()
