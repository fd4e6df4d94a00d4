"""How the CPU time of a verified fold grows from 100 to 1,000 layers, without the imports.

python -m benchmarks.fold_growth [--layers 100 1000]
"""

import argparse
import gc
import tempfile
import time
from pathlib import Path

import onnx
import torch
from torch import nn

import sbnconv
from benchmarks.export_common import silence
from tests.fold.graphs import Graph
from tests.helpers import cli_json

# Small scales keep the values in range through any depth.
GAMMA = 0.1


class Block(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Tanh())
        nn.init.constant_(self[1].weight, GAMMA)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


def residual(g: Graph, x: str) -> str:
    return g.bn(g.same_conv(x, 4, 4), 4, gamma=GAMMA)


def parallel(g: Graph, x: str) -> str:
    """Two layers, on branches that merge."""
    return g.op("Add", residual(g, x), g.bn(g.same_conv(x, 4, 4, (1, 1)), 4, gamma=GAMMA))


def onnx_file(body, blocks: int, folder: Path):
    g = Graph(4, 8, 8)
    y = g.x
    for _ in range(blocks):
        y = g.op("Add", y, g.op("Mul", g.op("Tanh", body(g, y)), g.constant(GAMMA)))
    onnx.save(g.model(y), folder / "in.onnx")
    return lambda: cli_json("export", folder / "in.onnx", "--force")


def torch_model(job, layers: int):
    model = nn.Sequential(*(Block() for _ in range(layers))).eval()
    return lambda: job(model, torch.randn(1, 4, 8, 8))


JOBS = {
    "ONNX file": lambda layers, folder: onnx_file(residual, layers, folder),
    "ONNX file with branches to merge": lambda layers, folder: onnx_file(parallel, layers // 2, folder),
    "sbnconv.fold": lambda layers, _: torch_model(sbnconv.fold, layers),
    "sbnconv.export_onnx": lambda layers, folder: torch_model(
        lambda *call: sbnconv.export_onnx(*call, folder / "out.onnx"), layers
    ),
}


def cpu_seconds(job) -> float:
    gc.collect()
    start = time.process_time()
    with silence():
        job()
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--layers", type=int, nargs=2, default=[100, 1000])
    options = parser.parse_args()
    few, many = options.layers
    torch.set_num_threads(1)
    gc.set_threshold(500_000)  # as the command does
    print(f"| Job | {few:,} layers | {many:,} layers | Ratio |\n| --- | ---: | ---: | ---: |")
    for name in options.jobs:
        with tempfile.TemporaryDirectory() as folder:
            _, small, large = (cpu_seconds(JOBS[name](layers, Path(folder))) for layers in (2, few, many))
        print(f"| {name} | {small:.1f} s | {large:.1f} s | {large / small:.1f} |", flush=True)


if __name__ == "__main__":
    main()
