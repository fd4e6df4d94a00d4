"""Everything that needs a GPU, in one run, with the most telling results first. One card is enough.

    make gpu                            goes on where the last run stopped
    make gpu GPU="--minutes 9"          starts no step after nine minutes
    make gpu GPU="--dry-run"            a few tiny steps on the CPU, to check this script

Each stage has a process of its own, since a bad kernel ends a process's use of the GPU. A step that passed
is recorded under build/gpu, and is not run again with the same code, torch and card. Nothing is downloaded.
"""

import argparse
import copy
import functools
import hashlib
import itertools
import os
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn

import sbnconv
from benchmarks import cuda
from benchmarks.layer_common import LAYOUTS, RESNET50_LAYERS
from sbnconv._sync import groups, identity, selection
from sbnconv._sync.backend import Epsilon, KernelSignature, State
from sbnconv._sync.cuda.tiling import Schedule
from sbnconv._sync.exchange import Exchange
from sbnconv._sync.function import StepContext, SyncBatchNormFunction
from sbnconv._sync.running import Running, store

ROOT = Path(__file__).parents[1]
OUT_OF_TIME = 75  # an exit status that is not one of pytest's

# A step's name, and a function that returns what there is to say about it, or raises.
Steps = Iterator[tuple[str, Callable[[], str]]]


class Journal:
    """The steps that have passed, a line for each."""

    def __init__(self, path: Path, deadline: float) -> None:
        self.path, self.deadline, self.failed = path, deadline, False
        self.passed = dict(line.split("\t") for line in path.read_text().splitlines())

    def record(self, name: str, result: str) -> None:
        with self.path.open("a") as file:
            file.write(f"{name}\t{result}\n")

    def run(self, steps: Steps) -> int:
        for name, step in steps:
            if name in self.passed:
                print(f"earlier  {name}: {self.passed[name]}")
                continue
            if time.time() > self.deadline:
                return OUT_OF_TIME
            try:
                result = step()
            except Exception:
                self.failed = True
                print(f"FAILED   {name}\n{traceback.format_exc()}")
            else:
                print(f"ok       {name}: {result}")
                self.record(name, result)
        return int(self.failed)

    # As a plugin of pytest, it treats each test as a step.
    def pytest_collection_modifyitems(self, items: list) -> None:
        items[:] = [item for item in items if item.nodeid not in self.passed]

    def pytest_runtest_setup(self) -> None:
        if time.time() > self.deadline:
            sys.modules["pytest"].exit("out of time", OUT_OF_TIME)

    def pytest_runtest_logreport(self, report) -> None:
        if report.when == "call" and report.passed:
            self.record(report.nodeid, "passed")


def fresh_state(channels: int, device: torch.device) -> State:
    weight, bias, mean, var = (
        torch.full((channels,), value, device=device) for value in (1.0, 0.0, 0.0, 1.0)
    )
    running = Running(mean, var, torch.tensor(0, device=device), 0.1)
    return State(weight.requires_grad_(), bias.requires_grad_(), running, Epsilon(1e-5, False))


def self_checks(device: torch.device, dry_run: bool) -> Steps:
    """The verdict on each variant that ResNet-50 needs in mixed precision, and on the fallback."""

    def verdict(x: Tensor, wanted: str) -> str:
        state = fresh_state(x.shape[1], device)
        signature = KernelSignature.of(x, None, state, False, 2)
        with warnings.catch_warnings(action="error", category=RuntimeWarning):
            if wanted == "Native":
                backend = selection._native(signature, x)
            else:
                backend, _ = selection.choose("auto", signature, x, None, state)
        assert type(backend).__name__ == wanted, f"{backend} was chosen. Triton: {selection._launcher()}"
        return f"passed; the backend is {wanted}"

    def lone_verdict() -> str:
        running = fresh_state(8, device).running
        with warnings.catch_warnings(action="error", category=RuntimeWarning):
            assert selection.choose_store(running, running.mean) is not store, "no kernel was chosen"
        return "passed"

    yield "the kernel of a lone process", lone_verdict
    shapes = [(batch, channels, side, side) for batch in (2, 32) for channels, side in RESNET50_LAYERS]
    seen = set()
    kinds = zip((torch.float16, torch.bfloat16), LAYOUTS, strict=True)
    for shape, (dtype, layout) in itertools.product([(2, 4, 4, 4)] if dry_run else shapes, kinds):
        x = torch.empty(shape, dtype=dtype, device=device, memory_format=LAYOUTS[layout])
        if dtype not in seen and not dry_run:  # torch has its primitives only for CUDA
            yield f"torch's primitives, {dtype}, {layout}", functools.partial(verdict, x, "Native")
        if (variant := (dtype, Schedule.of(x, 2))) not in seen:
            yield f"kernels, {dtype}, {layout}, {list(shape)}", functools.partial(verdict, x, "Triton")
        seen |= {dtype, variant}


def collectives(device: torch.device, dry_run: bool) -> Steps:
    """A group of one rank, as NCCL refuses two on one card. A layer would skip it, so this goes below."""
    bound = None if dry_run else device
    dist.init_process_group(
        "gloo" if dry_run else "nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=bound
    )
    x, dy = torch.randn(2, 4, 8, 6, 6, device=device)
    tag = torch.ones(1, dtype=torch.float64, device=device)

    def step() -> tuple[Tensor, Tensor]:
        state, given = fresh_state(8, device), x.clone().requires_grad_()
        backend, _ = selection.choose("auto", KernelSignature.of(x, None, state, False, 1), x, None, state)
        exchange = Exchange(dist.group.WORLD, True, 1, "the layer", tag, 0.0, False)
        if not dry_run:
            torch.cuda.set_sync_debug_mode("error")
        try:
            y = SyncBatchNormFunction.apply(
                given, None, *state[:2], StepContext(backend, exchange, state, False)
            )
            return y, torch.autograd.grad(y, given, dy)[0]
        finally:
            if not dry_run:
                torch.cuda.set_sync_debug_mode("default")

    def own_group() -> str:
        group = groups.own_group(dist.group.WORLD)
        assert group is not dist.group.WORLD
        dist.all_reduce(tag.clone(), group=group)
        return dist.get_backend(group)

    def training() -> str:
        exact = x.double().cpu().requires_grad_()
        y = nn.BatchNorm2d(8).double()(exact)
        expected = y, torch.autograd.grad(y, exact, dy.double().cpu())[0]
        torch.testing.assert_close(step(), expected, check_device=False, check_dtype=False, atol=1e-5, rtol=0)
        return "equals float64, and never waits for the device"

    def alarm() -> str:
        state = fresh_state(8, device)
        backend, _ = selection.choose("auto", KernelSignature.of(x, None, state, False, 2), x, None, state)
        packets = torch.cat([backend.statistics(x, each)[0] for each in (tag, tag + 1)])
        assert backend.normalize(x, None, packets, state, ())[0].isnan().all()
        try:
            identity.raise_if_mixed()
        except RuntimeError:
            return "the output is NaN, and the host is told"
        raise AssertionError("the host was not told")

    yield "the layers' own group", own_group
    yield "a training step through it", training
    yield "packets from different layers", alarm
    dist.destroy_process_group()


def jobs(device: torch.device, dry_run: bool) -> Steps:
    """Each job on a live model on the device, beside the same model on the CPU."""
    blocks = [nn.Sequential(nn.Conv2d(width, 8, 3), nn.BatchNorm2d(8), nn.ReLU()) for width in (3, 8)]
    original = sbnconv.convert(nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten()))
    data = torch.randn(64, 3, 16, 16)
    for _ in range(30):
        original(data * 3 + 2)  # so that the statistics are stale for `data`
    original.eval()

    def both() -> list[nn.Module]:
        return [copy.deepcopy(original).to(place) for place in (device, "cpu")]

    def audit() -> str:
        found, expected = (
            sorted({each.rule for each in sbnconv.audit(model, data=data).findings}) for model in both()
        )
        assert found == expected != [], (found, expected)
        return f"finds {', '.join(found)}, as on the CPU"

    def recalibrate() -> str:
        models = both()
        for model in models:
            sbnconv.recalibrate(model, data)
        assert models[0][0][1].running_mean.device == device
        assert not torch.allclose(models[1][0][1].running_var, original[0][1].running_var)
        torch.testing.assert_close(
            *(model.state_dict() for model in models), check_device=False, atol=2e-3, rtol=2e-3
        )  # TF32 is on, as it is for a user.
        return "gives the CPU's statistics"

    def export() -> str:
        import onnxruntime

        model = both()[0]
        with tempfile.TemporaryDirectory() as folder:
            sbnconv.export_onnx(model, data[:2].to(device), f"{folder}/model.onnx")
            session = onnxruntime.InferenceSession(f"{folder}/model.onnx", providers=["CPUExecutionProvider"])
        (found,) = session.run(None, {session.get_inputs()[0].name: data.numpy()})
        torch.testing.assert_close(torch.from_numpy(found), original(data), atol=1e-4, rtol=1e-4)
        assert all(tensor.device == device for tensor in model.state_dict().values())
        return "onnxruntime gives the model's outputs, and the model stays on its device"

    def fold() -> str:
        folded = sbnconv.fold(both()[0], data[:2].to(device))
        assert not any("running_" in key for key in folded.state_dict())
        assert all(tensor.device == device for tensor in folded.state_dict().values())
        torch.testing.assert_close(folded.cpu()(data), original(data), atol=1e-4, rtol=1e-4)
        return "leaves no layer, and gives the model's outputs"

    yield from {"audit": audit, "recalibrate": recalibrate, "export_onnx": export, "fold": fold}.items()


def timings(device: torch.device, dry_run: bool) -> Steps:
    """The rows of `benchmarks.cuda`. A compiled row takes a minute, so there is one batch size for those."""
    cuda.join_group(dry_run)
    for arguments in (["--modes", "eager"], ["--modes", "compiled", "--batches", "8"]):
        bench = cuda.Bench(cuda.parse_options(arguments + ["--dry-run"] * dry_run), device)
        for title, measure in bench.rows():
            yield title, lambda measure=measure: str(measure())
    dist.destroy_process_group()


def tests(journal: Journal, dry_run: bool) -> int:
    import pytest

    files = sorted(ROOT.glob("tests/sync/test_*.py"), key=lambda path: path.stem != "test_numerics")
    chosen = (
        [str(files[0]), "-k", "portable and alone and not cuda"]
        if dry_run
        else [*map(str, files), "-m", "cuda"]
    )
    status = pytest.main([*chosen, "-v", "--tb=short", "-p", "no:cacheprovider"], plugins=[journal])
    return 0 if status == pytest.ExitCode.NO_TESTS_COLLECTED and journal.passed else int(status)


STAGES = {"self-check": self_checks, "nccl": collectives, "tests": None, "jobs": jobs, "timings": timings}


def run_stage(name: str, journal: Journal, dry_run: bool) -> int:
    torch.manual_seed(0)
    if name == "tests":
        return tests(journal, dry_run)
    if dry_run and name in ("self-check", "nccl"):  # Triton's interpreter runs the kernels.
        os.environ["TRITON_INTERPRET"], selection._GPU = "1", "cpu"
    return journal.run(STAGES[name](torch.device("cpu" if dry_run else "cuda:0"), dry_run))


def journal_path(folder: Path, machine: str) -> Path:
    digest = hashlib.sha256(machine.encode())
    for part in ("sbnconv", "benchmarks", "tests/sync"):
        for path in sorted(ROOT.glob(f"{part}/**/*.py")):
            digest.update(path.read_bytes())
    folder.mkdir(parents=True, exist_ok=True)
    return folder / f"{digest.hexdigest()[:12]}.tsv"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--stages", nargs="+", choices=list(STAGES), default=list(STAGES))
    parser.add_argument("--minutes", type=float, default=float("inf"), help="start no step after this long")
    parser.add_argument("--folder", type=Path, default=ROOT / "build/gpu", help="where steps are recorded")
    parser.add_argument("--dry-run", action="store_true")
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        stage, path, deadline = options.child
        return run_stage(stage, Journal(Path(path), float(deadline)), options.dry_run)
    if not options.dry_run and not torch.cuda.is_available():
        parser.error("there is no CUDA device; --dry-run checks this script without one")

    card = "A dry run on the CPU" if options.dry_run else torch.cuda.get_device_name()
    machine, deadline = f"{card}, torch {torch.__version__}", time.time() + 60 * options.minutes
    path = journal_path(options.folder, machine)
    path.touch()
    print(f"{machine}. Results go to {path}.", flush=True)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SBNCONV_")}
    outcomes = dict.fromkeys(options.stages, "not reached")
    for stage in options.stages:
        print(f"\n== {stage}", flush=True)
        command = [
            sys.executable,
            "-u",
            "-m",
            "benchmarks.gpu",
            "--child",
            stage,
            str(path.resolve()),
            str(deadline),
        ]
        status = subprocess.call(command + ["--dry-run"] * options.dry_run, cwd=ROOT, env=environment)
        outcomes[stage] = {0: "passed", OUT_OF_TIME: "out of time; run this again"}.get(status, "FAILED")
        if status == OUT_OF_TIME:
            break
    print("", *(f"{stage}: {outcome}" for stage, outcome in outcomes.items()), sep="\n")
    return int(set(outcomes.values()) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
