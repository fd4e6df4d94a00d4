"""Folding and verifying a 100 MB ONNX ResNet-50 as a whole process, beside onnxslim, which verifies nothing.

python -m benchmarks.onnx_input
"""

import argparse
import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import sbnconv

# In a process of its own, since a child's peak memory starts at its parent's.
WRITE = """
import sys, torch
from benchmarks.export_common import build, silence
with silence():
    torch.onnx.export(
        build("timm:resnet50", 64), torch.randn(1, 3, 224, 224), sys.argv[1], dynamo=False,
        do_constant_folding=False, input_names=["x"], dynamic_axes={"x": {0: "batch"}},
    )
"""
PEER = "onnxslim"
CONTENDERS = {
    PEER: ["-m", "onnxslim", "model.onnx", "slim.onnx"],
    "sbnconv export (verified)": ["-m", "sbnconv", "export", "--onnx", "model.onnx", "--force"],
}


def measure(arguments: list[str], folder: str) -> tuple[float, float, float]:
    """Seconds, CPU seconds, and the peak resident MiB of its largest process."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"{arguments} exited with {process.returncode}")
    per_mebibyte = 2**20 if sys.platform == "darwin" else 2**10
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / per_mebibyte


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    compileall.compile_dir(Path(sbnconv.__file__).parent, quiet=1)  # as pip has done for the peer
    runs = {name: [] for name in CONTENDERS}
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-c", WRITE, f"{folder}/model.onnx"], check=True)
        for _ in range(rounds):
            for name, arguments in CONTENDERS.items():
                runs[name].append(measure(arguments, folder))
    medians = {name: list(map(statistics.median, zip(*each, strict=True))) for name, each in runs.items()}
    print(f"| Process | Seconds | / {PEER} | CPU seconds | Peak MiB |\n| --- | ---: | ---: | ---: | ---: |")
    for name, (seconds, cpu, memory) in medians.items():
        print(f"| {name} | {seconds:.1f} | {seconds / medians[PEER][0]:.2f} | {cpu:.1f} | {memory:.0f} |")


if __name__ == "__main__":
    main()
