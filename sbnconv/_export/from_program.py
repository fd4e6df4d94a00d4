"""Exports a program from `torch.export`, whose graph is fixed already, and with it the mode and shapes."""

import copy
from collections.abc import Callable
from dataclasses import replace

import onnx_ir as ir
import torch
from torch.export import ExportedProgram

from sbnconv._caller import option
from sbnconv._data import BATCH, Examples
from sbnconv._errors import CannotRun, SbnconvError
from sbnconv._export.conditions import AMPLE_BATCH, closed_axes, program_inputs
from sbnconv._export.model_inputs import ExportInputs
from sbnconv._export.options import ExportOptions
from sbnconv._export.pipeline import UnfoldedGraph, fold_verify_write
from sbnconv._export.trace import (
    CannotTrace,
    Exporter,
    Traced,
    declared_shapes,
    keep_outputs,
    name_open_axes,
    trace_program,
)
from sbnconv._export.training import layers_in_training
from sbnconv._log import quiet
from sbnconv._output import Destination
from sbnconv._progress import task
from sbnconv._report import Report
from sbnconv._run import Arguments
from sbnconv._text import listing
from sbnconv._torch_compat import input_guards, pytree
from sbnconv._verify import OutputCheck, make_cases

# Each size up to this is put to the program's conditions, for an axis other than the batch.
_AMPLE_SIZE = 8192
_LARGEST_KERNEL = 64


def runnable(program: ExportedProgram) -> torch.nn.Module:
    if training := layers_in_training(program):
        raise SbnconvError(
            f"the program was captured in training mode (BatchNorm in {listing(training)}), which cannot be "
            "undone. Call model.eval() before torch.export.export, or "
            f"{option('pass --model to take only its tensors', 'pass the model itself')}."
        )
    with quiet():
        return program.module()


def export_program(
    program: ExportedProgram,
    inputs: ExportInputs,
    destination: Destination,
    options: ExportOptions,
    report: Report,
) -> Report:
    """Returns a completed copy of `report`. `inputs` are for `runnable(program)`."""
    original = inputs.original
    try:
        with task("Translating the program"):
            model = trace_program(program, options.opset)
        names = [str(value.name) for value in model.graph.inputs]
        if len(names) != len(inputs.examples.names):
            raise SbnconvError(f"the program takes {listing(names, 8)}. Pass one tensor for each.")
        with task("Running the model"):
            original.run([inputs.examples.arrays])
            examples = _with_open_axes(program, model, inputs, options, report)
            cases = make_cases(original, examples)
    except CannotRun as error:
        raise inputs.does_not_run(error) from error
    except CannotTrace as error:
        raise SbnconvError(f"torch cannot export the program: {error}.") from error
    keep_outputs(model, original.output_positions)
    is_named = name_open_axes(model, examples)
    closes_batch = BATCH not in examples.sizes and any(_dynamic_first_axes(model))
    shapes = {}
    if closes_batch or options.static or not is_named:
        shapes = declared_shapes(replace(examples, names=names))
    traced = Traced(model, original.output_names, Exporter.MODERN, None, shapes, inputs.batch_name)
    graph = UnfoldedGraph(model, names, traced.finish, "onnxscript's optimiser", is_traced=True)
    check = OutputCheck(original, cases, precision=options.rounded_to)
    return fold_verify_write(graph, check, destination, options, report)


def _with_open_axes(
    program: ExportedProgram, model: ir.Model, inputs: ExportInputs, options: ExportOptions, report: Report
) -> Examples:
    """The examples, with the axes that were asked for, and the batch if the program is right for any."""
    examples, arguments = inputs.examples, inputs.original.arguments
    for name in examples.sizes:
        if obstacle := _obstacle(program, arguments, examples, name):
            name = inputs.batch_name if name == BATCH else name
            raise SbnconvError(f"{name} cannot stay open, as {obstacle}. Give it a size.")
    if options.static or any(0 in axes for axes in examples.axes):
        return examples
    batched = examples.with_batch(_dynamic_first_axes(model))
    obstacle = (
        _obstacle(program, arguments, batched, BATCH) if any(batched.batched) else "it is in the program"
    )
    if obstacle:
        report.notes.append(f"The batch size is fixed at {examples.batch_size}, as {obstacle}.")
        return examples
    if (limit := _batch_limit(program, batched)) is not None:
        report.notes.append(f"The program is for batch sizes up to {limit}. The graph does not check that.")
    return batched


def _dynamic_first_axes(model: ir.Model) -> list[bool]:
    return [bool(value.shape and value.shape.is_dynamic(0)) for value in model.graph.inputs]


def _obstacle(program: ExportedProgram, arguments: Arguments, examples: Examples, name: str) -> str | None:
    """Why the axis `name` cannot be open, if it cannot.

    A program refuses the sizes at which its code would have taken another path, but an ONNX file would
    answer. Saving keeps those conditions only as a function, which is tried here at each size.
    """
    if name in closed_axes(program, examples):
        return "the program was captured for one size of it"
    if not program.example_inputs:  # torch needs them to build the function.
        program = copy.copy(program)
        program.example_inputs = arguments.call_with(examples.arrays)
    with quiet():
        guards = input_guards(program)
    if guards is None:
        return "torch does not tell at which other sizes the program is right"
    sizes = range(2, AMPLE_BATCH if name == BATCH else _AMPLE_SIZE)
    refused = [size for size in sizes if not _accepts(guards, arguments, examples.shapes_at({name: size}))]
    if name != BATCH:  # The smallest sizes are refused because the kernels do not fit in them.
        refused = [size for least, size in enumerate(refused, 2) if size != least or size > _LARGEST_KERNEL]
    if refused:
        where = f"batch size {refused[0]}" if name == BATCH else f"{name}={refused[0]}"
        return f"the program holds only one path through code that takes another at {where}"
    return None


def _accepts(guards: Callable[..., None], arguments: Arguments, shapes: list[tuple[int, ...]]) -> bool:
    hollow = (torch.empty(shape, device="meta") for shape in shapes)
    try:
        guards(*pytree.tree_leaves(arguments.call_with_tensors(hollow)))
    except (AssertionError, ArithmeticError):
        return False
    return True


def _batch_limit(program: ExportedProgram, examples: Examples) -> int | None:
    """The largest batch that the program was captured for, if a user could reach it."""
    pairs = zip(program_inputs(program), examples.batched, strict=True)
    symbols = {str(tensor.shape[0]) for tensor, is_batched in pairs if is_batched}
    limits = (bounds.upper for symbol, bounds in program.range_constraints.items() if str(symbol) in symbols)
    return min((int(limit) for limit in limits if limit < AMPLE_BATCH), default=None)
