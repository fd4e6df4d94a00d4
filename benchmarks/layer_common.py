"""What the layer's benchmarks share: shapes, interleaved timing, a peer to beat, and the table."""

import contextlib
import os
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# (channels, side): how many of ResNet-50's 53 BatchNorm layers see that at 224x224.
RESNET50_LAYERS = {
    (64, 112): 1, (64, 56): 6, (256, 56): 4, (128, 56): 1, (128, 28): 7, (512, 28): 5,
    (256, 28): 1, (256, 14): 11, (1024, 14): 7, (512, 14): 1, (512, 7): 5, (2048, 7): 4,
}  # fmt: skip
LAYOUTS = {"NCHW": torch.contiguous_format, "channels-last": torch.channels_last}


def interleaved_medians(jobs: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Each job returns its own time. They take turns, so that drift in the machine hits all alike."""
    names = list(jobs)
    times: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds + 1):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            times[name].append(jobs[name]())
    return {name: statistics.median(values[1:]) for name, values in times.items()}  # the first warms up


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(row) + " |")
    print()


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    before = os.environ.get("SBNCONV_BACKEND", "auto")
    os.environ["SBNCONV_BACKEND"] = name
    try:
        yield
    finally:
        os.environ["SBNCONV_BACKEND"] = before


class SumOfSquaresBatchNorm2d(torch.nn.BatchNorm2d):
    """The usual hand-written SyncBatchNorm: all-reduce E[x] and E[x^2], and leave the rest to autograd."""

    def forward(self, input: Tensor) -> Tensor:
        means = torch.stack([input.mean([0, 2, 3]), (input * input).mean([0, 2, 3])])
        mean, mean_square = _Average.apply(means) if dist.is_initialized() else means
        var = mean_square - mean * mean
        self.running_mean.lerp_(mean.detach(), self.momentum)
        self.running_var.lerp_(var.detach(), self.momentum)
        scale = self.weight * torch.rsqrt(var + self.eps)
        return input * scale.view(-1, 1, 1) + (self.bias - mean * scale).view(-1, 1, 1)


class _Average(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        total = values.clone()
        dist.all_reduce(total)
        return total / dist.get_world_size()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _Average.apply(grad)
