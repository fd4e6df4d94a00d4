"""A whole ResNet-18 training step under DDP on two gloo ranks, with each kind of BatchNorm.

python -m benchmarks.layer_ranks
"""

import argparse
import functools
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torchvision
from torch import Tensor

from benchmarks.layer_common import LAYOUTS, SumOfSquaresBatchNorm2d, interleaved_medians, print_table
from sbnconv.nn import SyncBatchNorm2d

CONTENDERS = {
    "BatchNorm2d, not synchronised": torch.nn.BatchNorm2d,
    "sbnconv": SyncBatchNorm2d,
    "Sum of squares": SumOfSquaresBatchNorm2d,
}


def step_seconds(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, images: Tensor, cpu_times: list[float]
) -> float:
    """Return the wall time, and note the CPU time of all threads, which other programs disturb less."""
    dist.barrier()
    start, cpu_start = time.perf_counter(), time.process_time()
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(images), torch.arange(len(images))).backward()
    optimizer.step()
    cpu_times.append(time.process_time() - cpu_start)
    return time.perf_counter() - start


def run_rank(rank: int, store: Path, options: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(str(store), 2), rank=rank, world_size=2)
    rows = []
    for layout, memory_format in LAYOUTS.items():
        images = torch.randn(options.batch, 3, options.side, options.side).to(memory_format=memory_format)
        jobs, cpu_times = {}, {name: [] for name in CONTENDERS}
        for name, norm_layer in CONTENDERS.items():
            net = torchvision.models.resnet18(norm_layer=norm_layer).to(memory_format=memory_format)
            model = torch.nn.parallel.DistributedDataParallel(net)
            jobs[name] = functools.partial(
                step_seconds, model, torch.optim.SGD(model.parameters()), images, cpu_times[name]
            )
        wall = interleaved_medians(jobs, options.rounds).values()
        cpu = [statistics.median(times[1:]) for times in cpu_times.values()]
        for clock, (plain, *others) in (("wall", wall), ("CPU", cpu)):
            ratios = (f"{seconds / plain:.2f}" for seconds in others)
            rows.append([f"{layout}, {clock} time", f"{plain * 1e3:.0f}", *ratios])
    if rank == 0:
        print(f"torch {torch.__version__}, {options.batch} images of side {options.side} on each rank\n")
        plain_name, *other_names = CONTENDERS
        print_table(["Layout", f"{plain_name}, ms", *(f"{name} / BatchNorm2d" for name in other_names)], rows)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch", type=int, default=8, help="on each rank")
    parser.add_argument("--side", type=int, default=224)
    parser.add_argument("--rounds", type=int, default=11)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (Path(folder, "store"), parser.parse_args()), nprocs=2)


if __name__ == "__main__":
    main()
