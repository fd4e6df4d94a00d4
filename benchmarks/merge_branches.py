"""How the time to fold and merge RepVGG blocks grows with their number.

python -m benchmarks.merge_branches
"""

import argparse
import gc
import time

import onnx_ir as ir

from sbnconv._fold import fold_model
from tests.fold.graphs import Graph


def repvgg(blocks: int) -> ir.Model:
    g = Graph(4, 8, 8)
    y = g.x
    for _ in range(blocks):
        wide, narrow = (g.bn(g.same_conv(y, 4, 4, (size, size), bias=False), 4) for size in (3, 1))
        y = g.relu(g.op("Add", g.op("Add", wide, narrow), g.bn(y, 4)))
    return ir.from_proto(g.model(y))


def cpu_seconds(blocks: int) -> float:
    model = repvgg(blocks)
    gc.collect()
    start = time.process_time()
    result = fold_model(model)
    seconds = time.process_time() - start
    assert result.merged_convolutions == blocks
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--blocks", type=int, nargs="+", default=[2000, 4000])
    counts = parser.parse_args().blocks
    gc.set_threshold(500_000)  # as the command does
    cpu_seconds(2)  # imports
    print(f"| Blocks | CPU seconds | / {counts[0]:,} blocks |\n| ---: | ---: | ---: |")
    times = []
    for blocks in counts:
        times.append(cpu_seconds(blocks))
        print(f"| {blocks:,} | {times[-1]:.1f} | {times[-1] / times[0]:.2f} |", flush=True)


if __name__ == "__main__":
    main()
