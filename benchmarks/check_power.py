"""Plants small faults in folds and in traced graphs, and counts those that the check lets through.

    python -m benchmarks.check_power [--faults N] [--seed N] [MODEL ...]

The check gets shapes and no data. A fault counts if it changes the outputs on real inputs by more than ten
times the sound graph's own error against float64. Exits with 1 on a false alarm, or if under 99% of the
faults that count are caught or have an output listed as unchecked.
"""

import argparse
import copy
import sys
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import onnx_ir as ir
import torch

from benchmarks.export_common import silence
from benchmarks.power_faults import FoldFault, fold_fault, nodes, plant_tracing_fault
from benchmarks.power_models import SUBJECTS, Subject
from sbnconv._errors import CannotRun
from sbnconv._fold import fold_model, folding
from sbnconv._fold.affine import Affine
from sbnconv._inputs import open_inputs
from sbnconv._runtime.onnx_runner import OnnxRunner
from sbnconv._runtime.torch_runner import TorchRunner
from sbnconv._source import InputSpec, Source
from sbnconv._verify import OutputCheck, make_cases

# The range of the faults' relative sizes.
SIZES = {torch.float32: (1e-5, 1e-1), torch.float16: (1e-2, 0.5)}
BEYOND_ROUNDING = 10
AIM = 0.99
COLUMNS = ("planted", "change real outputs", "caught", "unchecked", "missed")


class Bench:
    """One model in one type, traced once."""

    def __init__(self, subject: Subject, dtype: torch.dtype, folder: Path) -> None:
        self.subject, self.folder = subject, folder
        model = copy.deepcopy(subject.model).to(dtype)
        real = [x.to(dtype) if x.is_floating_point() else x for x in subject.real]
        self.original = TorchRunner(model, is_owned=True)
        # A dynamic batch gives the check more samples, so the fixed one is the harder test.
        flags = [InputSpec((1, *x.shape[1:]), dtype=x.numpy().dtype.name) for x in real]
        inputs = open_inputs(Source(model, inputs=tuple(flags)), self.original)
        names = inputs.signature.names
        rows = zip(*(x.split(1) for x in real), strict=True)
        self.samples = [{name: x.numpy() for name, x in zip(names, row, strict=True)} for row in rows]
        self.cases = make_cases(self.original, inputs)
        with silence():
            arguments = tuple(x[:1] for x in real)
            options = {"input_names": names, "dynamo": False, "do_constant_folding": False}
            torch.onnx.export(model, arguments, folder / "traced.onnx", opset_version=17, **options)
        self.traced = ir.load(folder / "traced.onnx")
        ir.passes.common.ShapeInferencePass()(self.traced)

        self.sound = self.real_outputs(self.traced)
        exact = TorchRunner(copy.deepcopy(model).double(), is_owned=True)
        doubles = [
            {n: x.astype(float) if x.dtype.kind == "f" else x for n, x in s.items()} for s in self.samples
        ]
        errors = differences(self.sound, self.parts(exact, doubles))
        # A row that appears or goes is an infinite error. Rounding does that to a few samples.
        self.limits = BEYOND_ROUNDING * np.where(np.isfinite(errors), errors, 0).max(0)
        self.limits = np.maximum(self.limits, [BEYOND_ROUNDING * last_place(part) for part in self.sound[0]])
        self.samples_changed_by_rounding = self.samples_beyond_limits(errors)

    def saved(self, model: ir.Model, name: str) -> OnnxRunner:
        ir.save(model, self.folder / name)
        return OnnxRunner(self.folder / name)

    def real_outputs(self, model: ir.Model) -> list[list[np.ndarray]]:
        return self.parts(self.saved(model, "real.onnx"), self.samples)

    def parts(self, runner, samples) -> list[list[np.ndarray]]:
        return [self.subject.parts(list(runner.run(sample).values())) for sample in samples]

    def samples_beyond_limits(self, errors: np.ndarray) -> int:
        return int((~(errors <= self.limits)).any(1).sum())

    def changes_real_outputs(self, faulty: ir.Model) -> bool:
        changed = self.samples_beyond_limits(differences(self.real_outputs(faulty), self.sound))
        return changed > BEYOND_ROUNDING * self.samples_changed_by_rounding

    def outcome(self, unfolded: ir.Model, fault: FoldFault | None = None) -> str:
        """Folds and checks as an export does."""
        model, honest = unfolded.clone(), folding._affine_of_site
        target = fault and nodes(model, "BatchNormalization")[fault.position].name

        def affine_of_site(site, rewrite):
            affine = honest(site, rewrite)
            if site.nodes[0].name != target:
                return affine
            scale, shift = (each.reshape(affine.scale.shape) for each in (fault.scale, fault.shift))
            return Affine(affine.scale * scale, affine.shift * scale + shift)

        with mock.patch.object(folding, "_affine_of_site", affine_of_site):
            fold_model(model)
        check = OutputCheck(self.original, self.cases)
        try:
            verdict = check.check(
                self.saved(model, "folded.onnx"), lambda: self.saved(unfolded, "plain.onnx")
            )
        except CannotRun:
            return "caught"
        if verdict.problem:
            return "caught"
        # One unchecked output does not excuse a fault that shows in another.
        return "unchecked" if verdict.verification.unchecked == list(self.cases[0].expected) else "missed"


def differences(samples, others) -> np.ndarray:
    """By sample and part: the largest difference, or for integers how many differ."""
    return np.array([list(map(difference, *pair)) for pair in zip(samples, others, strict=True)])


def difference(one: np.ndarray, other: np.ndarray) -> float:
    if one.shape != other.shape:
        return np.inf
    if one.dtype.kind != "f":
        return np.count_nonzero(one != other)
    return np.abs(one.astype(float) - other).max(initial=0)


def last_place(part: np.ndarray) -> float:
    """A label map always has some pixels that are all but tied."""
    if part.dtype.kind != "f":
        return 1.0 if part.size > 100 else 0.0
    return float(np.finfo(part.dtype).eps * np.abs(part).max(initial=0)) / 2


def measure(bench: Bench, dtype: torch.dtype, faults: int, random: np.random.Generator):
    """Counts for faults in folds and in tracing, and a description of each miss."""
    counts, misses = {"fold": Counter(), "tracing": Counter()}, []
    for place in ["fold"] * (faults // 3) + ["tracing"] * (faults - faults // 3):
        size = float(np.exp(random.uniform(*np.log(SIZES[dtype]))) * random.choice([-1, 1]))
        faulty, fault = bench.traced.clone(), None
        if place == "fold":
            fault = fold_fault(faulty, size, random)
            fault.plant(faulty)
            description = fault.description
        else:
            description = plant_tracing_fault(faulty, size, random)
        counts[place]["planted"] += 1
        if bench.changes_real_outputs(faulty):
            outcome = bench.outcome(bench.traced, fault) if fault else bench.outcome(faulty)
            counts[place].update(["change real outputs", outcome])
            if outcome == "missed":
                misses.append(description)
    return counts, misses


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", default=list(SUBJECTS))
    parser.add_argument("--faults", type=int, default=60, help="for each model and type")
    parser.add_argument("--steps", type=int, default=250, help="of training")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    print(f"| Model | Type | {' | '.join(name.capitalize() for name in COLUMNS)} |")
    print(f"| --- | --- |{' ---: |' * len(COLUMNS)}")
    totals, remarks, false_alarms = {"fold": Counter(), "tracing": Counter()}, [], 0
    for name in options.models:
        torch.manual_seed(options.seed)
        np.random.seed(options.seed)
        random = np.random.default_rng([options.seed, list(SUBJECTS).index(name)])
        subject = SUBJECTS[name](32, options.steps)
        for dtype in [torch.float32] if subject.is_large else SIZES:
            label = str(dtype).removeprefix("torch.")
            with tempfile.TemporaryDirectory() as folder:
                bench = Bench(subject, dtype, Path(folder))
                if bench.outcome(bench.traced) == "caught":
                    false_alarms += 1
                    remarks.append(f"- False alarm: {name}, {label}")
                    continue
                counts, misses = measure(
                    bench, dtype, options.faults // (2 if subject.is_large else 1), random
                )
            show(name, label, counts["fold"] + counts["tracing"])
            remarks += [f"- Missed: {name}, {label}: {miss}" for miss in misses]
            for place, count in counts.items():
                totals[place] += count
    for place, count in totals.items():
        show(f"All, in {place}", "both", count)
    total = totals["fold"] + totals["tracing"]
    share = 1 - total["missed"] / max(total["change real outputs"], 1)
    print("", *remarks, f"{share:.1%} caught or unchecked; false alarms: {false_alarms}.", sep="\n")
    return int(share < AIM or false_alarms > 0)


def show(name: str, label: str, count: Counter) -> None:
    print(f"| {name} | {label} | {' | '.join(str(count[column]) for column in COLUMNS)} |", flush=True)


if __name__ == "__main__":
    sys.exit(main())
