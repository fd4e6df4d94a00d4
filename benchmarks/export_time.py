"""A verified ResNet-50 export as a whole process, beside a process that only calls torch.onnx.export.

python -m benchmarks.export_time
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.export_common import build

BARE = """
import torch
model = torch.load("model.pt", weights_only=False).eval()
torch.onnx.export(model, (torch.randn({batch}, 3, 224, 224),), "bare.onnx", dynamo=True, {options})
"""
OURS = ["-m", "sbnconv", "export", "--onnx", "model.pt", "--force", "--input", "1x3x224x224"]
PEER = "torch.onnx.export"
CONTENDERS = {
    PEER: ["-c", BARE.format(batch=1, options="")],
    "torch.onnx.export, dynamic batch": [
        "-c",
        BARE.format(batch=2, options="dynamic_shapes=({0: 'batch'},)"),
    ],
    "sbnconv export (dynamic batch, verified)": OURS,
    "sbnconv export --static (verified)": [*OURS, "--static"],
}


def seconds(arguments: list[str], folder: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=2)
    rounds = parser.parse_args().rounds
    times = {name: [] for name in CONTENDERS}
    with tempfile.TemporaryDirectory() as folder:
        torch.save(build("timm:resnet50", 224), Path(folder) / "model.pt")
        for _ in range(rounds):
            for name, arguments in CONTENDERS.items():
                times[name].append(seconds(arguments, folder))
    medians = {name: statistics.median(each) for name, each in times.items()}
    print(f"| Process | Seconds | / {PEER} |\n| --- | ---: | ---: |")
    for name, median in medians.items():
        print(f"| {name} | {median:.1f} | {median / medians[PEER]:.2f} |")


if __name__ == "__main__":
    main()
