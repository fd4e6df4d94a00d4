"""Exports a program from `torch.export`, whose graph is fixed already, and with it the mode and shapes."""

import copy
from dataclasses import replace

import torch
from torch.export import ExportedProgram

from sbnconv._caller import option
from sbnconv._errors import CannotRun, SbnconvError
from sbnconv._export.conditions import fixed_axes, program_inputs
from sbnconv._export.locate import blame_tracing
from sbnconv._export.original import Original
from sbnconv._export.pipeline import Job, TracedWrongly, fold_verify_write
from sbnconv._export.trace import CannotTrace, trace_program
from sbnconv._inputs import BATCH, Inputs, Signature
from sbnconv._log import quiet
from sbnconv._progress import task
from sbnconv._report import Note, Report
from sbnconv._text import listing
from sbnconv._torch_compat import argument_names, input_guards, pytree
from sbnconv._verify import OutputCheck, VerificationFailed, make_cases

# Each size up to these is put to the program's conditions, for the batch and for other axes.
_AMPLE_BATCH, _AMPLE_SIZE = 1024, 8192
_MAX_KERNEL = 64


def runnable(program: ExportedProgram) -> torch.nn.Module:
    """Give the program as a module, unless it was captured in training mode."""
    stacks = (node.meta.get("nn_module_stack") for node in program.graph.nodes if _updates_statistics(node))
    paths = (list(stack.values())[-1][0] if stack else "" for stack in stacks)
    if training := dict.fromkeys(path or "the model itself" for path in paths):
        raise SbnconvError(
            f"the program was captured in training mode (BatchNorm in {listing(training)}), which cannot be "
            "undone. Call model.eval() before torch.export.export, or "
            f"{option('pass --model to take only its tensors', 'pass the model itself')}."
        )
    with quiet():
        return program.module()


def export_program(program: ExportedProgram, original: Original, inputs: Inputs, job: Job) -> Report:
    """Return the job's completed report. `original` runs `runnable(program)`."""
    if len(program_inputs(program)) != len(inputs.example):
        raise SbnconvError(f"the program takes {listing(program.graph_signature.user_inputs, 8)}. Give each.")
    try:
        with task("Running the model"):
            original.trial(inputs.example)
            signature, notes = _with_dynamic_axes(program, original, inputs, static=job.options.static)
            cases = make_cases(
                original, replace(inputs, signature=signature), becomes_half=job.options.becomes_half
            )
            original.require_repeatable(cases)
        with task("Translating the program"):
            graph = trace_program(program, job.options.opset).unfolded(original, signature, cases)
        check = OutputCheck(original, cases, becomes_half=job.options.becomes_half)
        return fold_verify_write(graph, check, job.noting(*notes))
    except CannotRun as error:
        raise inputs.signature.does_not_run(error) from error
    except CannotTrace as error:
        raise SbnconvError(f"torch cannot export the program: {error}.") from error
    except TracedWrongly as error:
        raise VerificationFailed.of(error.report, error.verdict, blame_tracing(original, error)) from None


def _with_dynamic_axes(
    program: ExportedProgram, original: Original, inputs: Inputs, *, static: bool
) -> tuple[Signature, list[Note]]:
    """Keep the axes that were asked for dynamic, and the batch if the program is right for any."""
    signature = inputs.signature
    if not program.example_inputs:  # torch needs them to tell the program's conditions.
        program = copy.copy(program)
        program.example_inputs = original.call_with(inputs.example)
    for name in signature.sizes:
        if obstacle := _obstacle(program, original, signature, name):
            name = signature.batch_name if name == BATCH else name
            raise SbnconvError(f"{name} cannot stay dynamic, as {obstacle}. Give it a size.")
    if static or any(0 in axes for axes in signature.axes.values()):
        return signature, []
    firsts = {
        name: x.shape[0] for name, x in zip(signature.names, program_inputs(program), strict=True) if x.ndim
    }
    symbols = {name: str(size) for name, size in firsts.items() if isinstance(size, torch.SymInt)}
    batched = signature.with_batch(symbols)
    if obstacle := _obstacle(program, original, batched, BATCH) if symbols else "it is in the program":
        return signature, [
            Note("fixed-batch", f"The batch size is fixed at {signature.batch_size}, as {obstacle}.")
        ]
    ranges = program.range_constraints.items()
    limit = min(
        (each.upper for symbol, each in ranges if str(symbol) in symbols.values()), default=_AMPLE_BATCH
    )
    text = f"The program is for batch sizes up to {limit}. The graph does not check that."
    return batched, [Note("batch-limit", text)] if limit < _AMPLE_BATCH else []


def _obstacle(program: ExportedProgram, original: Original, signature: Signature, name: str) -> str | None:
    """Say why the axis `name` cannot be dynamic, if it cannot.

    A program refuses the sizes at which its code would have taken another path, but an ONNX file would
    answer. Saving keeps those conditions only as a function, which is tried here at each size.
    """
    if name in fixed_axes(program, signature):
        return "the program was captured for one size of it"
    with quiet():
        guards = input_guards(program)
    if guards is None:
        return "torch does not tell at which other sizes the program is right"

    def accepts(size: int) -> bool:
        shapes = signature.shapes_at({name: size})
        call = original.call_with({each: torch.empty(shape, device="meta") for each, shape in shapes.items()})
        try:
            guards(*pytree.tree_leaves(call))
        except (AssertionError, ArithmeticError):
            return False
        return True

    refused = [size for size in range(2, _AMPLE_BATCH if name == BATCH else _AMPLE_SIZE) if not accepts(size)]
    if name != BATCH:  # The smallest sizes are refused because the kernels do not fit in them.
        refused = [size for least, size in enumerate(refused, 2) if size != least or size > _MAX_KERNEL]
    if refused:
        where = f"batch size {refused[0]}" if name == BATCH else f"{name}={refused[0]}"
        return f"the program holds only one path through code that takes another at {where}"
    return None


def _updates_statistics(node: torch.fx.Node) -> bool:
    if node.op != "call_function" or "batch_norm" not in str(node.target):
        return False
    given = dict(zip(argument_names(node.target), node.args, strict=False))
    return bool(given.get("training")) and given.get("running_mean") is not None
