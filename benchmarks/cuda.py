"""The layers on a GPU beside torch's SyncBatchNorm: alone, and in a whole ResNet-50 training step.

    torchrun --nproc-per-node 2 -m benchmarks.cuda      over NCCL
    python -m benchmarks.cuda                           one GPU, which pretends to have a peer

Both layers are plain BatchNorm without a peer, so one GPU joins a group that copies its packet instead of
sending it. `wall` is the time of a step. `device` is the sum of its kernels' times, from the profiler.
`host` is how long the calls took to return, which includes any wait for the GPU that they force.
"""

import argparse
import contextlib
import copy
import functools
import itertools
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

import sbnconv
from benchmarks import stub_gpu
from benchmarks.layer_common import LAYOUTS, RESNET50_LAYERS, interleaved_medians, print_table
from sbnconv._sync import selection, training
from sbnconv.nn import SyncBatchNorm

SMALL_BATCH = 8  # and below
Job = Callable[[], object]


class Times(NamedTuple):
    """Of one step, in milliseconds."""

    wall: float
    host: float
    device: float


class Row(NamedTuple):
    batch: int
    fused: bool
    ours: Times
    torchs: Times
    backends: str

    @property
    def speedup(self) -> float:
        return self.torchs.wall / self.ours.wall

    def __str__(self) -> str:
        ours, torchs = ("/".join(f"{ms:.3f}" for ms in times) for times in (self.ours, self.torchs))
        return f"speed-up {self.speedup:.2f}; wall/host/device ms {ours} ({self.backends}), torch {torchs}"


class TorchsLayer(nn.SyncBatchNorm):
    """With a residual, it adds and applies ReLU in place, as a ResNet does."""

    def forward(self, input: Tensor, z: Tensor | None = None) -> Tensor:
        y = super().forward(input)
        return y if z is None else y.add_(z).relu_()


class Bench:
    def __init__(self, options: argparse.Namespace, device: torch.device) -> None:
        self.options, self.device = options, device
        self.dtype: torch.dtype = getattr(torch, options.dtype)

    def rows(self) -> Iterator[tuple[str, Callable[[], Row]]]:
        """Each row's title, and a function that measures it. The whole model comes first."""
        options = self.options
        shapes, side = ([(4, 4)], 4) if options.dry_run else (list(RESNET50_LAYERS), 224)
        for mode, batch in itertools.product(options.modes, options.batches):
            compiled = mode == "compiled"
            yield (
                f"ResNet-50, batch {batch}, {mode}",
                functools.partial(self.model_row, batch, side, compiled),
            )
            for (channels, size), fused in itertools.product(shapes, (False, True)):
                shape = (batch, channels, size, size)
                title = f"{'x'.join(map(str, shape))}{', add and ReLU' * fused}, {mode}"
                yield title, functools.partial(self.layer_row, shape, fused, compiled)

    def layer_row(self, shape: tuple[int, ...], fused: bool, compiled: bool) -> Row:
        x, z, dy = (self._activation(shape, self.dtype) for _ in range(3))
        inputs = [x.requires_grad_(), z.requires_grad_()] if fused else [x.requires_grad_()]

        def job(layer: nn.Module) -> Job:
            call, wanted = self._compile(layer.to(self.device), compiled), [*inputs, *layer.parameters()]
            return lambda: (y := call(*inputs), *torch.autograd.grad(y, wanted, dy))

        ours, torchs = job(SyncBatchNorm(shape[1], fuse_relu=fused)), job(self._peer(TorchsLayer(shape[1])))
        if not self.options.dry_run:
            _require_agreement(ours(), torchs(), shape)
        return Row(shape[0], fused, *self._measure(ours, torchs))

    def model_row(self, batch: int, side: int, compiled: bool) -> Row:
        if self.options.dry_run:
            model = nn.Sequential(nn.Conv2d(3, 4, 4), nn.BatchNorm2d(4), nn.Flatten())
        else:
            import torchvision

            model = torchvision.models.resnet50()
        images = self._activation((batch, 3, side, side), torch.float32)
        labels = torch.zeros(batch, dtype=torch.long, device=self.device)

        def job(convert: Callable[[nn.Module], nn.Module]) -> Job:
            net = convert(copy.deepcopy(model)).to(self.device, memory_format=LAYOUTS[self.options.layout])
            call, optimizer = self._compile(net, compiled), torch.optim.SGD(net.parameters(), lr=1e-6)

            def step() -> None:
                optimizer.zero_grad()
                with self._precision():
                    loss = nn.functional.cross_entropy(call(images), labels)
                loss.backward()
                optimizer.step()

            return step

        ours, torchs = job(sbnconv.convert), job(self._peer)
        return Row(batch, False, *self._measure(ours, torchs))

    def _peer(self, module: nn.Module) -> nn.Module:
        """With torch's layers. They cannot train on the CPU, so a dry run has them in eval."""
        if not isinstance(module, TorchsLayer):
            module = nn.SyncBatchNorm.convert_sync_batchnorm(module)
        return module.train(not self.options.dry_run)

    def _precision(self) -> contextlib.AbstractContextManager[object]:
        if self.dtype == torch.float32:
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, self.dtype)

    def _activation(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        values = torch.randn(shape, device=self.device, dtype=dtype)
        return values.contiguous(memory_format=LAYOUTS[self.options.layout])

    def _compile(self, module: nn.Module, compiled: bool) -> Callable[..., Tensor]:
        # Not fullgraph, which torch's layer may refuse.
        backend = "eager" if self.options.dry_run else "inductor"
        return torch.compile(module, backend=backend, dynamic=False) if compiled else module

    def _measure(self, ours: Job, torchs: Job) -> tuple[Times, Times, str]:
        training._plans.clear()
        selection._in_graphs.clear()
        jobs = {"ours": ours, "torch": torchs}
        medians = [
            interleaved_medians(
                {name: functools.partial(clock, job) for name, job in jobs.items()}, self.options.rounds
            )
            for clock in (self._wall_time, self._host_time)
        ]
        times = [
            Times(medians[0][name], medians[1][name], self._device_time(job)) for name, job in jobs.items()
        ]
        torch.compiler.reset()  # or later shapes would pass the limit on compilations, and run eagerly
        used = [*(plan.backend for plan in training._plans.values()), *selection._in_graphs.values()]
        return times[0], times[1], ", ".join(sorted({type(backend).__name__ for backend in used if backend}))

    def _wait(self) -> None:
        torch.get_device_module(self.device).synchronize()

    def _wall_time(self, job: Job) -> float:
        self._wait()
        start = time.perf_counter()
        for _ in range(self.options.repeats):
            job()
        self._wait()
        return (time.perf_counter() - start) / self.options.repeats * 1e3

    def _host_time(self, job: Job) -> float:
        """One step from an idle GPU, as a full queue of launches would block the host."""
        self._wait()
        start = time.perf_counter()
        job()
        return (time.perf_counter() - start) * 1e3

    def _device_time(self, job: Job) -> float:
        activity = torch.profiler.ProfilerActivity
        with torch.profiler.profile(
            activities=[activity.CPU if self.options.dry_run else activity.CUDA]
        ) as profile:
            self._wall_time(job)
        kernels = [
            event
            for event in profile.events()
            if event.device_type == torch.profiler.DeviceType.CUDA and not event.is_user_annotation
        ]
        return sum(event.device_time_total for event in kernels) / self.options.repeats / 1e3


def _require_agreement(ours: tuple[Tensor, ...], torchs: tuple[Tensor, ...], shape: tuple[int, ...]) -> None:
    for found, expected in zip(ours, torchs, strict=True):
        # In the mean, because torch rounds before the ReLU and so masks a few values differently.
        error = (found.float() - expected.float()).abs().mean() / expected.float().abs().mean()
        if not error < 0.1:
            raise SystemExit(f"The results differ from torch's by {error:.2g} at shape {list(shape)}.")


def print_targets(rows: dict[str, Row]) -> None:
    layers = [row for title, row in rows.items() if not title.startswith("ResNet")]
    targets = [
        (
            f"The layer at batches up to {SMALL_BATCH}",
            2.0,
            [row for row in layers if row.batch <= SMALL_BATCH],
        ),
        ("The layer with add and ReLU", 1.3, [row for row in layers if row.fused]),
        ("Anywhere", 1.0, list(rows.values())),
    ]
    cells = [
        [title, f"{target:.2f}", f"{min(row.speedup for row in rows):.2f}"]
        for title, target, rows in targets
        if rows
    ]
    print_table(["The least speed-up", "Target", "Measured"], cells)


def join_group(dry_run: bool) -> torch.device:
    if dry_run:
        device = torch.device("cpu")
    else:
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        dist.init_process_group("gloo" if dry_run else "nccl")
    else:
        stub_gpu.join_fake_group(2)
    return device


def parse_options(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batches", type=int, nargs="+", default=[2, 8, 32], help="on each rank")
    parser.add_argument("--dtype", default="float16", choices=["float16", "bfloat16", "float32"])
    parser.add_argument("--layout", default="NCHW", choices=list(LAYOUTS))
    parser.add_argument("--modes", nargs="+", default=["eager", "compiled"], choices=["eager", "compiled"])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--repeats", type=int, default=10, help="steps between two waits for the GPU")
    parser.add_argument("--dry-run", action="store_true", help="tiny shapes on the CPU, to check this script")
    options = parser.parse_args(arguments)
    if not options.dry_run and not torch.cuda.is_available():
        parser.error("there is no CUDA device; --dry-run checks this script without one")
    if options.dry_run:
        options.batches, options.rounds, options.repeats, options.dtype = [2], 1, 1, "float32"
    return options


def main() -> None:
    options = parse_options()
    bench, rows = Bench(options, join_group(options.dry_run)), {}
    with contextlib.redirect_stdout(sys.stdout if dist.get_rank() == 0 else None):
        card = "A dry run, whose figures mean nothing" if options.dry_run else torch.cuda.get_device_name()
        print(f"{card}: torch {torch.__version__}, {options.dtype}, {options.layout}")
        print(f"{dist.get_world_size()} ranks over {dist.get_backend()}\n")
        for title, measure in bench.rows():
            rows[title] = measure()
            print(f"{title}: {rows[title]}", flush=True)
        print_targets(rows)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
