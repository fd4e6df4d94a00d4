"""A verified ResNet-50 export as a whole process, beside a process that only calls torch.onnx.export.

python -m benchmarks.export_time
"""

import argparse
import compileall
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import sbnconv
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
    """CPU time, which other work on the machine disturbs less than it does the clock."""
    before = os.times()
    subprocess.run([sys.executable, *arguments], cwd=folder, check=True, capture_output=True)
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=2)
    rounds = parser.parse_args().rounds
    compileall.compile_dir(Path(sbnconv.__file__).parent, quiet=1)  # as installing it does
    times = {name: [] for name in CONTENDERS}
    with tempfile.TemporaryDirectory() as folder:
        torch.save(build("timm:resnet50", 224), Path(folder) / "model.pt")
        for _ in range(rounds):
            for name, arguments in CONTENDERS.items():
                times[name].append(seconds(arguments, folder))
    medians = {name: statistics.median(each) for name, each in times.items()}
    print(f"| Process | CPU seconds | / {PEER} |\n| --- | ---: | ---: |")
    for name, median in medians.items():
        print(f"| {name} | {median:.1f} | {median / medians[PEER]:.2f} |")


if __name__ == "__main__":
    main()
