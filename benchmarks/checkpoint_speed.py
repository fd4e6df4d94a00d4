"""`convert` and `audit` as whole processes, beside the `torch.load` scripts that do the same.

python -m benchmarks.checkpoint_speed [--runs 9] [--gigabytes 1 5]

With `--runs 3 --gigabytes` and no sizes, it takes under two minutes.

Times are CPU time, which other load disturbs least. It needs a POSIX system.
The large files are written to the temporary folder.
"""

import argparse
import compileall
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import sbnconv

# Children inherit this process's peak memory, so torch is imported only in them.
MAKE_RESNET = """
import sys, torch, torchvision
model = torchvision.models.resnet50()
model(torch.randn(4, 3, 64, 64))
torch.save(model, sys.argv[1])
torch.save(model.state_dict(), sys.argv[2])
"""
MAKE_MANY = """
import sys, torch
from torch import nn
model = nn.Sequential(*(nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8)) for _ in range(3000)))
for block in model:
    block(torch.randn(4, 8, 2, 2))
torch.save(model.state_dict(), sys.argv[1])
"""
MAKE_TOO_MANY = """
import pickle, sys
from sbnconv._checkpoint import limits
with open(sys.argv[1], "wb") as file:
    pickle.dump([MEMBER for n in range(limits.MAX_OBJECTS + 1)], file, 2)
"""
MAKE_LARGE = """
import sys, torch
from torch import nn
blocks = (nn.Sequential(nn.Linear(8192, 8192), nn.BatchNorm1d(8192)) for _ in range(4 * int(sys.argv[2])))
torch.save(nn.Sequential(*blocks), sys.argv[1])
"""
TORCH_CONVERT = """
import sys, torch
model = torch.load(sys.argv[1], map_location="cpu", weights_only=False)
torch.save(torch.nn.SyncBatchNorm.convert_sync_batchnorm(model), sys.argv[2])
"""
TORCH_AUDIT = """
import sys, torch
state = torch.load(sys.argv[1], map_location="cpu", weights_only=False)
state = state.state_dict() if isinstance(state, torch.nn.Module) else state
print([k for k, v in state.items() if not v.isfinite().all() or (k.endswith("_var") and (v < 0).any())])
"""


def measure(*arguments: object, expected_status: int = 0) -> tuple[float, float]:
    """Run one Python process, and return its CPU seconds and its peak resident MiB."""
    errors = subprocess.DEVNULL if expected_status else None
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=errors
    )
    _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) != expected_status:
        raise SystemExit(f"failed: {arguments}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (1 << (20 if sys.platform == "darwin" else 10))


def compare(command: str, label: str, path: Path, runs: int) -> None:
    out = path.with_name("out.pt")
    if command == "convert":
        calls = [("-m", "sbnconv", "convert", path, "-o", out), ("-c", TORCH_CONVERT, path, out)]
    else:
        calls = [("-m", "sbnconv", "audit", path), ("-c", TORCH_AUDIT, path)]
    samples: list[list[tuple[float, float]]] = [[], []]
    for _ in range(runs):
        for call, results in zip(calls, samples, strict=True):
            results.append(measure(*call))
            out.unlink(missing_ok=True)
    (ours, our_peak), (theirs, their_peak) = (map(statistics.median, zip(*s, strict=True)) for s in samples)
    print(
        f"| `{command}` | {label} | {ours:.2f} s | {theirs:.2f} s | {theirs / ours:.1f}x "
        f"| {our_peak:.0f} MiB | {their_peak:,.0f} MiB |",
        flush=True,
    )


def refusals(path: Path) -> None:
    print("\n| Refusing a file just past the object limit | Time | Peak |\n| --- | --- | --- |")
    for label, member in {"Lists": "[]", "Strings": "str(n)", "Dicts": "{'step': n}"}.items():
        measure("-c", MAKE_TOO_MANY.replace("MEMBER", member), path)
        seconds, peak = min(measure("-m", "sbnconv", "audit", path, expected_status=2) for _ in range(2))
        print(f"| {label} | {seconds:.2f} s | {peak:.0f} MiB |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=9)
    parser.add_argument("--gigabytes", type=int, nargs="*", default=[1, 5])
    options = parser.parse_args()
    # As pip does on installing. A checkout may have no bytecode, which torch always has.
    compileall.compile_dir(Path(sbnconv.__file__).parent, quiet=1)
    print("| Command | File | sbnconv | torch script | Faster | sbnconv peak | torch peak |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        whole, weights = Path(folder, "whole.pt"), Path(folder, "weights.pt")
        measure("-c", MAKE_RESNET, whole, weights)
        compare("convert", "ResNet-50, whole", whole, options.runs)
        compare("audit", "ResNet-50, whole", whole, options.runs)
        compare("audit", "ResNet-50, weights", weights, options.runs)
        measure("-c", MAKE_MANY, weights)
        compare("audit", "21,000 small tensors", weights, options.runs)
        for size in options.gigabytes:
            measure("-c", MAKE_LARGE, whole, size)
            for command in ("convert", "audit"):
                compare(command, f"{size} GiB, whole", whole, runs=1)
        refusals(weights)


if __name__ == "__main__":
    main()
