"""The portable backend on the CPU, forward plus backward, beside plain BatchNorm on ResNet-50's shapes.

python -m benchmarks.layer
"""

import argparse
import functools
import time

import torch
from torch import Tensor

from benchmarks.layer_common import (
    LAYOUTS,
    RESNET50_LAYERS,
    SumOfSquaresBatchNorm2d,
    backend,
    interleaved_medians,
    print_table,
)
from sbnconv.nn import SyncBatchNorm2d

CONTENDERS = {"plain": torch.nn.BatchNorm2d, "sbnconv": SyncBatchNorm2d, "squares": SumOfSquaresBatchNorm2d}


def step_seconds(layer: torch.nn.Module, x: Tensor, dy: Tensor) -> float:
    # With one thread, CPU time leaves out whatever else the machine is doing.
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    start = clock()
    torch.autograd.grad(layer(x), [x, *layer.parameters()], dy)
    return clock() - start


def saved_activations(layer: torch.nn.Module, x: Tensor) -> float:
    """The memory kept for backward, in units of the input's size."""
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        layer(x)
    return sum(storages.values()) / x.nbytes


def measure(layout: str, batch: int, rounds: int) -> None:
    def ratios(values: dict[str, float]) -> list[str]:
        return [f"{values[name] / values['plain']:.2f}" for name in ("sbnconv", "squares")]

    rows = []
    total_seconds, total_saved = dict.fromkeys(CONTENDERS, 0.0), dict.fromkeys(CONTENDERS, 0.0)
    for (channels, side), repeats in RESNET50_LAYERS.items():
        x = torch.randn(batch, channels, side, side).contiguous(memory_format=LAYOUTS[layout])
        dy = torch.randn_like(x.requires_grad_())
        layers = {name: build(channels) for name, build in CONTENDERS.items()}
        jobs = {name: functools.partial(step_seconds, layer, x, dy) for name, layer in layers.items()}
        seconds = interleaved_medians(jobs, rounds)
        for name, layer in layers.items():
            total_seconds[name] += repeats * seconds[name]
            total_saved[name] += repeats * saved_activations(layer, x) * x.nbytes
        rows.append([f"{batch}x{channels}x{side}x{side}", f"{seconds['plain'] * 1e3:.2f}", *ratios(seconds)])
    rows.append(["All 53 layers", f"{total_seconds['plain'] * 1e3:.0f}", *ratios(total_seconds)])
    rows.append(["Memory saved for backward", "", *ratios(total_saved)])
    print_table([layout, "BatchNorm2d, ms", "sbnconv / BatchNorm2d", "Sum of squares / BatchNorm2d"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--threads", type=int, default=1, help="default: 1, as under torchrun")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    print(f"torch {torch.__version__}, float32, threads: {options.threads}\n")
    with backend("torch"):  # a lone process would otherwise run torch's BatchNorm
        for layout in LAYOUTS:
            measure(layout, options.batch, options.rounds)


if __name__ == "__main__":
    main()
