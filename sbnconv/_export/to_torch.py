"""`sbnconv.fold` and `export --torch`: a verified copy of a PyTorch model, with BatchNorm folded away."""

import bisect
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from sbnconv._checkpoint import TORCH_ZIP, is_onnx_file
from sbnconv._errors import CannotRun, SbnconvError
from sbnconv._export.layer_reports import layer_reports
from sbnconv._export.options import MAX_DATA_BYTES, MAX_SAMPLES
from sbnconv._inputs import Inputs, open_inputs
from sbnconv._layers import is_module
from sbnconv._model import Model, load_model
from sbnconv._output import Destination, check_suffix, default_output, save_whole
from sbnconv._progress import task
from sbnconv._question import asking
from sbnconv._report import FileReport, Note, Report
from sbnconv._runtime import Runner
from sbnconv._source import Source, as_call
from sbnconv._text import count, listing
from sbnconv._verify import (
    CALLERS_EXAMPLE,
    Case,
    FixedAxis,
    OutputCheck,
    OutputsChanged,
    Verdict,
    VerificationFailed,
    make_cases,
)

if TYPE_CHECKING:
    import torch

    from sbnconv._fold_torch import Fold

Module = TypeVar("Module", bound="torch.nn.Module")


def fold(
    model: Module,
    example_inputs: Any,
    *,
    inputs: str | Sequence[object] | None = None,
    data: Any = None,
    normalize: str | None = None,
) -> Module:
    """Return a copy of `model` in eval mode, with BatchNorm folded into the layers beside it.

    A folded layer becomes `nn.Identity`, or the activation that it held. The copy has no wrappers, needs
    nothing of sbnconv's, and has been compared with the model. One warning names each layer that was kept,
    with the reason. The model is left as it was, but must not be used by another thread meanwhile.

    Args:
        model: Any module, also inside DataParallel, DistributedDataParallel or `torch.compile`.
        example_inputs: A tensor, a tuple of arguments or a dict of keyword arguments. None leaves it to
            `inputs` or `data`.
        inputs: Shapes as `--input` takes them, such as "1x3x224x224".
        data: Real inputs to run and compare on too: a tensor, a tuple or dict of tensors, a DataLoader or
            other iterable of batches, or the path of a file of tensors or of a folder of images.
        normalize: How the pixels of images in `data` become numbers, as `--normalize` takes it.

    Raises:
        SbnconvError: The model does not run or cannot be copied, or the copy does not match it. In the
            last case the error has a `report`.
    """
    if not is_module(model):
        raise SbnconvError(
            f"fold takes a torch.nn.Module, not {type(model).__name__}. "
            "For a file, run `sbnconv export --torch`."
        )
    source = Source.of(model, example=example_inputs, inputs=inputs, data=data, normalize=normalize)
    folded, report = _fold(load_model(source), source)
    kept = defaultdict(list)
    for layer in report.layers:
        if layer.action == "kept":
            kept[layer.reason].append(layer.name or "the model itself")
    lines = [f"sbnconv.fold kept {count(sum(map(len, kept.values())), 'layer')}:"] if kept else []
    lines += [f"  {', '.join(names)}: {reason}" for reason, names in kept.items()]
    if report.verification and (unchecked := report.verification.unchecked):
        lines.append(f"The inputs showed nothing of {listing(unchecked)}. Pass data= to verify that too.")
    if lines:
        warnings.warn("\n".join(lines), stacklevel=2)
    return cast(Module, folded)


def export_torch(source: Source, output: Path | None, *, force: bool) -> Report:
    """Run `export --torch`. A failed check raises `VerificationFailed`."""
    if is_onnx_file(source.target):
        raise SbnconvError("it is an ONNX graph, from which no PyTorch model can be made. Pass --onnx.")
    path = output or default_output(source.target, ".folded", ".pt")
    check_suffix(path, TORCH_ZIP)
    destination = Destination(path, source, force=force)
    folded, report = _fold(load_model(source), source)
    with destination.writing() as scratch:
        save_whole(folded, scratch, "Call sbnconv.fold(model, example_inputs) in your script.")
    if not (home := type(folded).__module__).startswith("torch."):
        report.notes.append(Note("whole-model", f"The result is the whole model. Loading it imports {home}."))
    return replace(report, output=FileReport(str(path), TORCH_ZIP.name))


def _fold(model: Model, source: Source) -> tuple["torch.nn.Module", Report]:
    import torch

    from sbnconv._fold_torch import ModelCopy, plan_folds
    from sbnconv._runtime.torch_runner import TorchRunner, leading_weight

    if isinstance(model.module, torch.jit.ScriptModule) or not is_module(model.module):
        raise SbnconvError(
            "it is a compiled program, without modules to replace. Fold the model that it was made from, "
            "or export it to ONNX."
        )
    original, copy = model.runner, ModelCopy(model.module)
    folded = TorchRunner(
        copy.module, None if source.example is None else as_call(source.example), is_owned=True
    )

    def verdict_after(folds: Sequence["Fold"]) -> Verdict:
        copy.set_folds(folds)
        try:
            return check.check(folded)
        except CannotRun as error:
            return check.failure(f"the copy does not run: {error}")

    with original.opened():
        with task("Running the original"):
            with asking(model.unknowns):
                inputs = open_inputs(
                    source, original, model.config, max_samples=MAX_SAMPLES, max_bytes=MAX_DATA_BYTES
                )
            is_bfloat16 = leading_weight(model.module).dtype == torch.bfloat16
            check = OutputCheck(original, _cases(original, inputs), is_bfloat16=is_bfloat16)
        recorded = [case for case in check.cases if case.is_real] or check.cases[:1]
        copy.require_independence(lambda: folded.trial(recorded[0].inputs))
        with task("Folding BatchNorm"):
            plan = plan_folds(original, [case.inputs for case in recorded])
            copy.replace_bundled_layers(plan.usages)
        with task("Verifying the copy"):
            verdict = verdict_after(plan.folds)
            if verdict.problem:  # Another input may have taken a path that only a run can show.
                plan = plan_folds(original, [case.inputs for case in check.cases])
                verdict = verdict_after(plan.folds)
        report = replace(model.report("export"), layers=layer_reports(plan.uses, model.layers, set()))
        if verdict.problem:
            counts = range(len(plan.folds) + 1)
            done = bisect.bisect(counts, False, key=lambda n: bool(verdict_after(plan.folds[:n]).problem))
            cause = f"The cause is {plan.folds[done - 1].step}" if done else "The cause is not a fold"
            raise VerificationFailed.of(report, verdict, "" if check.flaw else cause)
    return copy.module, replace(
        report, verification=verdict.verification, notes=[*report.notes, *inputs.notes, *verdict.notes]
    )


def _cases(original: Runner, inputs: Inputs) -> list[Case]:
    """Make the test inputs. A size that the model refuses is left out, as the copy refuses it too."""
    signature = inputs.signature
    try:
        return make_cases(original, inputs)
    except (CannotRun, OutputsChanged) as error:
        if signature.sizes:
            axes = [error.axis] if isinstance(error, FixedAxis) else signature.sizes
            return _cases(original, replace(inputs, signature=signature.fixed(*axes)))
        try:
            return [Case(inputs.example, original.trial(inputs.example), {}, CALLERS_EXAMPLE)]
        except CannotRun as cause:
            raise signature.does_not_run(cause) from cause
