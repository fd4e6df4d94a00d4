"""What is special to a program from `torch.export`, whose mode and range of shapes are fixed already.

A program refuses the sizes at which its code may have taken another path. An ONNX file would answer.
"""

import copy
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir
import torch
from torch.export import ExportedProgram

from sbnconv._caller import option
from sbnconv._errors import SbnconvError
from sbnconv._export.conditions import dynamic_sizes, fixed_axes, program_inputs
from sbnconv._export.original import Original
from sbnconv._export.pipeline import CannotExport
from sbnconv._inputs import BATCH, Signature
from sbnconv._log import quiet
from sbnconv._runtime import Batch
from sbnconv._text import listing
from sbnconv._torch_compat import argument_names, input_guards, pytree

# Each size up to these is put to the program's conditions, for the batch and for other axes.
_AMPLE_BATCH, _AMPLE_SIZE = 1024, 8192
# Sizes up to this may be refused only because the kernels do not fit in them.
_MAX_KERNEL = 64
_UNLIMITED = np.iinfo(np.int32).max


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


def size_limits(original: Original, signature: Signature, example: Batch) -> dict[str, tuple[int, int]]:
    """Find the smallest and largest size that a program takes, for each dynamic axis that has a limit.

    Saving keeps a program's other conditions only as a function, which is tried here at each size.

    Raises:
        CannotExport: It refuses sizes between those, so an axis cannot be dynamic.
    """
    if original.program is None or not signature.sizes:
        return {}
    program = copy.copy(original.program)
    if len(program_inputs(program)) != len(example):
        raise SbnconvError(f"the program takes {listing(program.graph_signature.user_inputs, 8)}. Give each.")
    if fixed := fixed_axes(program, signature):
        raise CannotExport(f"the program was captured for one size of {' and '.join(fixed)}")
    # torch needs example inputs to tell the conditions.
    program.example_inputs = program.example_inputs or original.call_with(example)
    with quiet():
        guards = input_guards(program)
    if guards is None:
        raise CannotExport("torch does not tell at which other sizes the program is right")

    def accepts(name: str, size: int) -> bool:
        shapes = signature.shapes_at({name: size})
        call = original.call_with({each: torch.empty(shape, device="meta") for each, shape in shapes.items()})
        try:
            guards(*pytree.tree_leaves(call))
        except (AssertionError, ArithmeticError):
            return False
        return True

    ranges, limits = {str(symbol): each for symbol, each in program.range_constraints.items()}, {}
    for name in signature.sizes:
        least = 2  # torch lets 1 pass for any range that starts here.
        for size in range(least, _AMPLE_BATCH if name == BATCH else _AMPLE_SIZE):
            if not accepts(name, size):
                if name == BATCH or size > min(least, _MAX_KERNEL):
                    raise CannotExport(f"the program lacks the path that its code takes at {name}={size}")
                least += 1
        symbols = {str(symbol) for axis, symbol in dynamic_sizes(program, signature) if axis == name}
        declared = [ranges[symbol] for symbol in symbols & ranges.keys()]
        least = int(max([least, *(each.lower for each in declared)]))
        most = int(min([_UNLIMITED, *(each.upper for each in declared)]))
        if least > 2 or most < _UNLIMITED:
            limits[name] = least if least > 2 else 1, most
    return limits


def enforce_limits(model: ir.Model, signature: Signature, limits: Mapping[str, tuple[int, int]]) -> None:
    """Make the graph fail beyond these limits, by reshaping each input to its shape clamped to them."""
    for value, spec in zip(model.graph.inputs, signature.specs, strict=True):
        if not limits.keys().isdisjoint(spec.shape):
            bounds = np.array([limits.get(str(size), (0, _UNLIMITED)) for size in spec.shape], np.int64)
            uses, first, tape = value.uses(), model.graph[0], ir.tape.Tape()
            shape = tape.op("Shape", [value])
            for clamp, bound in zip(("Max", "Min"), bounds.T, strict=True):
                shape = tape.op(clamp, [shape, tape.op("Constant", [], {"value": ir.tensor(bound.copy())})])
            checked = tape.op("Reshape", [value, shape], name=f"{value.name}_must_be_within_its_size_limits")
            checked.type, checked.shape = value.type, value.shape
            first.prepend(tape.nodes)
            for node, index in uses:
                node.replace_input_with(index, checked)
    ir.passes.common.NameFixPass()(model)


def _updates_statistics(node: torch.fx.Node) -> bool:
    if node.op != "call_function" or "batch_norm" not in str(node.target):
        return False
    given = dict(zip(argument_names(node.target), node.args, strict=False))
    return bool(given.get("training")) and given.get("running_mean") is not None
