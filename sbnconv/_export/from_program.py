"""Exports a program from `torch.export`, whose graph is fixed already, and with it the mode and shapes."""

from pathlib import Path

from torch.export import ExportedProgram

from sbnconv._caller import option
from sbnconv._data import Examples
from sbnconv._errors import CannotRun, SbnconvError
from sbnconv._export.guards import batch_limit, obstacle_in_program
from sbnconv._export.model_inputs import does_not_run, runner_for_call
from sbnconv._export.options import ExportOptions
from sbnconv._export.pipeline import fold_verify_write
from sbnconv._export.trace import CannotTrace, Traced, cannot_export, trace_program
from sbnconv._export.training import layers_in_training
from sbnconv._inputs import Call
from sbnconv._log import quiet
from sbnconv._progress import task
from sbnconv._report import Report
from sbnconv._run import TorchRunner
from sbnconv._text import listing
from sbnconv._verify import OutputCheck, make_cases


def export_program(
    program: ExportedProgram, call: Call | None, destination: Path, options: ExportOptions, report: Report
) -> Report:
    """Returns `report` completed. `call` has the example inputs, if there are any."""
    if call is None:
        raise SbnconvError("the program records no example inputs. Pass --input for each input.")
    if training := layers_in_training(program):
        raise SbnconvError(
            f"the program was captured in training mode (BatchNorm in {listing(training)}), which cannot be "
            "undone. Call model.eval() before torch.export.export, or "
            f"{option('pass --model to take only its tensors', 'pass the model itself')}."
        )
    with quiet():
        original = runner_for_call(program.module(), call)
    try:
        with task("Translating the program"):
            model = trace_program(program, options.opset)
        names = [str(value.name) for value in model.graph.inputs]
        if len(names) != len(original.arguments.names):
            raise SbnconvError(f"the program takes {listing(names, 8)}. Pass one tensor for each.")
        dynamic = [bool(value.shape and value.shape.is_dynamic(0)) for value in model.graph.inputs]
        examples = Examples(original.arguments.arrays).with_batch(dynamic)
        with task("Running the model"):
            original.run([examples.arrays])
            examples = examples.fixed() if options.static else _within(program, original, examples, report)
            cases = make_cases(original, examples)
    except CannotRun as error:
        raise does_not_run(original.arguments, str(error)) from error
    except CannotTrace as error:
        raise cannot_export(str(error)) from error
    shapes = {}
    if options.static or examples.batched != dynamic:
        shapes = {name: array.shape for name, array in zip(names, examples.arrays, strict=True)}
    traced = Traced(model, names, original.output_names, is_modern=True, input_shapes=shapes)
    return fold_verify_write(traced.unfolded([]), OutputCheck(original, cases), destination, options, report)


def _within(program: ExportedProgram, original: TorchRunner, examples: Examples, report: Report) -> Examples:
    """`examples`, with the batch fixed unless the program is right at every size."""
    with quiet():
        obstacle = obstacle_in_program(program, original.arguments, examples)
    if obstacle or not any(examples.batched):
        reason = obstacle or "it is in the program"
        report.notes.append(f"The batch size is fixed at {examples.batch_size}, as {reason}.")
        return examples.fixed()
    if (limit := batch_limit(program, examples.batched)) is not None:
        report.notes.append(f"The program is for batch sizes up to {limit}. The graph does not check that.")
    return examples
