"""From torch to an ONNX graph in which nothing has been folded yet, by either of torch's two exporters."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from typing import Any

import onnx_ir as ir
import onnx_ir.passes.common as passes
import torch
from torch.export import ExportedProgram

from sbnconv._caller import option
from sbnconv._data import BATCH, Arrays, Examples
from sbnconv._errors import SbnconvError
from sbnconv._export.training import translations
from sbnconv._log import quiet, without_native_stdout
from sbnconv._onnx import drop_debug_metadata, load_onnx, optimize, rename_sizes, set_input_shapes
from sbnconv._run import (
    Arguments,
    TorchRunner,
    explain,
    is_data_dependence,
    tensors_of,
    without_fused_attention,
)
from sbnconv._scratch import temporary_folder
from sbnconv._source import Call
from sbnconv._torch_compat import no_special_sizes, pytree

_OLDEST_OPSET = 9
# torch.export's exporter writes an older one only by conversion, which often fails.
_OLDEST_MODERN_OPSET = 18
_NEWEST_TORCHSCRIPT_OPSET = 20


class Exporter(Enum):
    MODERN = "torch's default exporter"
    TORCHSCRIPT = "torch's older TorchScript exporter"


class CannotTrace(SbnconvError):
    """The message is the bare cause."""


class NeedsValues(CannotTrace):
    """The code looks at a tensor's values, which torch.export cannot follow at any size."""


@dataclass(frozen=True)
class Traced:
    """A graph as an exporter left it, and what it takes to make it ready to ship.

    Attributes:
        model: The graph.
        output_names: What its outputs are to be called.
        exporter: Which one made it.
        program: What torch.export captured on the way, if it was used.
        input_shapes: Inputs whose shapes are to be declared anew.
        batch_name: What the file is to call the open batch.
        outputs_seen: The model's outputs in each case.
    """

    model: ir.Model
    output_names: list[str]
    exporter: Exporter
    program: ExportedProgram | None = None
    input_shapes: Mapping[str, Sequence[int | str]] = field(default_factory=dict)
    batch_name: str = BATCH
    outputs_seen: Sequence[Arrays] = ()

    def finish(self, model: ir.Model) -> None:
        """Changes a copy of the graph, after folding."""
        graph = model.graph
        input_names = [str(value.name) for value in graph.inputs]
        if self.input_shapes:
            set_input_shapes(model, self.input_shapes)
        if self.exporter is Exporter.MODERN:  # The optimiser assumes a recent opset.
            optimize(model)
        passes.OutputFixPass()(model)  # One value may be two outputs, or an input and an output.
        if len(graph.outputs) == len(self.output_names):
            _rename(model, [*graph.inputs, *graph.outputs], input_names + self.output_names)
            for outputs in self.outputs_seen:
                _forget_wrong_sizes(graph.outputs, outputs)
        if self.batch_name != BATCH:
            rename_sizes(model, {BATCH: self.batch_name})
        drop_debug_metadata(model)


def exporters_for(original: TorchRunner, opset: int | None) -> list[Exporter]:
    """Those that can write this opset, the likelier to succeed first."""
    if original.is_script:
        return [Exporter.TORCHSCRIPT]
    if opset is not None and opset < _OLDEST_MODERN_OPSET:
        return [Exporter.TORCHSCRIPT, Exporter.MODERN]
    if opset is not None and opset > _NEWEST_TORCHSCRIPT_OPSET:
        return [Exporter.MODERN]
    return [Exporter.MODERN, Exporter.TORCHSCRIPT]


def check_opset(opset: int | None) -> None:
    if opset is not None and opset < _OLDEST_OPSET:
        oldest = option(f"--opset {_OLDEST_OPSET}", f"opset={_OLDEST_OPSET}")
        raise SbnconvError(f"opset {opset} is too old. Pass {oldest} or later, or leave it out.")


def trace_module(
    original: TorchRunner, exporter: Exporter, examples: Examples, inputs: Arrays, opset: int | None
) -> Traced:
    """Traces the model on `inputs`, with the open axes of `examples`, or raises `CannotTrace`."""
    export = _export_modern if exporter is Exporter.MODERN else _export_torchscript
    # Recording each node's source line is slow. A failure is tried again with a fixed batch, and then has it.
    with tracing(original, remember_lines=examples.sizes.keys() != {BATCH}), original.returning_tensors():
        traced = export(original, examples, inputs, opset)
    _check_reached(traced.model, opset)
    if original.is_script:  # It takes no hook, and so has returned everything.
        keep_outputs(traced.model, original.output_positions)
    return traced


def trace_program(program: ExportedProgram, opset: int | None) -> ir.Model:
    with tracing():
        exported = torch.onnx.export(program, opset_version=opset, dynamo=True, optimize=False, verbose=False)
    assert exported is not None
    _check_reached(exported.model, opset)
    return exported.model


def capture(original: TorchRunner, examples: Examples, inputs: Arrays) -> ExportedProgram:
    """Only to learn what the code tests on these inputs. It is much quicker than an export."""
    call = original.arguments.call_with(inputs)
    with tracing(original, remember_lines=False), original.returning_tensors(), no_special_sizes():
        shapes = _dynamic_shapes(original.module, call, examples)
        return torch.export.export(original.module, *call, dynamic_shapes=shapes, strict=False)


def keep_outputs(model: ir.Model, positions: Sequence[int] | None) -> None:
    if positions is not None:
        kept = [model.graph.outputs[position] for position in positions]
        model.graph.outputs.clear()
        model.graph.outputs.extend(kept)
        passes.RemoveUnusedNodesPass()(model)


def name_open_axes(model: ir.Model, examples: Examples) -> bool:
    """Replaces torch's symbols. Returns False if that cannot be done, as one stands for two axes."""
    names: dict[str, str] = {}
    for value, axes in zip(model.graph.inputs, examples.axes, strict=True):
        for axis, name in axes.items():
            symbol = str(value.shape[axis]) if value.shape else ""
            if not symbol.isidentifier() or names.setdefault(symbol, name) != name:
                return False
    rename_sizes(model, names)
    return True


def declared_shapes(examples: Examples) -> dict[str, list[int | str]]:
    """Each input's shape, with names for its open axes."""
    return {
        name: [axes.get(axis, size) for axis, size in enumerate(array.shape)]
        for name, array, axes in zip(examples.names, examples.arrays, examples.axes, strict=True)
    }


@contextmanager
def tracing(original: TorchRunner | None = None, *, remember_lines: bool = True) -> Iterator[None]:
    """The settings that torch's tracers need. Whatever goes wrong becomes `CannotTrace`."""
    settings = torch.fx.config
    try:
        with quiet(), without_fused_attention(), ExitStack() as stack:
            # torch 2.9 traces tensors that were made in inference mode only in that mode.
            if original and any(tensor.is_inference() for tensor in tensors_of(original.module)):
                stack.enter_context(torch.inference_mode())
            if not remember_lines and hasattr(settings, "do_not_emit_stack_traces"):
                stack.callback(
                    setattr, settings, "do_not_emit_stack_traces", settings.do_not_emit_stack_traces
                )
                settings.do_not_emit_stack_traces = True
            yield
    except SbnconvError:
        raise
    except Exception as error:  # The user's code and three libraries can raise anything.
        kind = NeedsValues if is_data_dependence(error) else CannotTrace
        raise kind(explain(error)) from error


def _export_modern(original: TorchRunner, examples: Examples, inputs: Arrays, opset: int | None) -> Traced:
    call = original.arguments.call_with(inputs)
    exported = torch.onnx.export(
        original.module,
        _positional(call),
        kwargs=call[1],
        dynamic_shapes=_dynamic_shapes(original.module, call, examples),
        custom_translation_table=translations(),
        opset_version=opset,
        dynamo=True,
        optimize=False,  # It would fold some layers, and nobody would learn which.
        verbose=False,
    )
    assert exported is not None
    model = exported.model
    if len(model.graph.inputs) != len(examples.arrays):
        raise CannotTrace("torch made graph inputs of arguments that are not tensors")
    _rename(model, model.graph.inputs, examples.names)
    shapes = {} if name_open_axes(model, examples) else declared_shapes(examples)
    return Traced(model, original.output_names, Exporter.MODERN, exported.exported_program, shapes)


def _export_torchscript(
    original: TorchRunner, examples: Examples, inputs: Arrays, opset: int | None
) -> Traced:
    call = original.arguments.call_with(inputs)
    open_axes = {name: dict(axes) for name, axes in zip(examples.names, examples.axes, strict=True) if axes}
    with ExitStack() as stack:
        folder = stack.enter_context(temporary_folder())
        stack.enter_context(without_native_stdout())  # When it fails it prints the whole graph.
        if not original.is_script:  # It would make graph inputs of numbers, so it is shown only the tensors.
            hook = partial(_whole_call, original.arguments)
            stack.enter_context(
                original.module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)
            )
            call = tuple(map(torch.tensor, inputs)), {}
        path = folder / "traced.onnx"
        torch.onnx.export(
            original.module,
            _positional(call),
            str(path),
            kwargs=call[1],
            input_names=list(examples.names),
            dynamic_axes=open_axes,
            opset_version=opset,
            dynamo=False,
            do_constant_folding=False,  # It would fold some layers, and nobody would learn which.
        )
        model = load_onnx(path)
        ir.external_data.load_to_model(model)
    # It makes up names for the outputs' sizes. Inferring them again finds the open axes.
    return Traced(model, original.output_names, Exporter.TORCHSCRIPT, input_shapes=declared_shapes(examples))


def _dynamic_shapes(module: torch.nn.Module, call: Call, examples: Examples) -> Any:
    if not examples.sizes:
        return None
    shapes = torch.export.ShapesCollection()
    for tensor, axes in zip(_tensors(call), examples.axes, strict=True):
        if axes:
            shapes[tensor] = dict.fromkeys(axes, torch.export.Dim.AUTO)
    return shapes.dynamic_shapes(module, *call)


def _tensors(call: Call) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(call) if isinstance(leaf, torch.Tensor)]


def _whole_call(arguments: Arguments, module: torch.nn.Module, args: tuple[Any, ...], kwargs: object) -> Call:
    return arguments.call_with_tensors(iter(args))


def _positional(call: Call) -> tuple[object, ...]:
    """torch takes a dict in the last place for keyword arguments."""
    args, kwargs = call
    return (*args, {}) if args and isinstance(args[-1], dict) and not kwargs else args


def _forget_wrong_sizes(outputs: Sequence[ir.Value], arrays: Arrays) -> None:
    """torch declares some sizes as they were when it traced, such as the length of an LSTM's result."""
    for value, array in zip(outputs, arrays, strict=True):
        if value.shape is not None and len(value.shape) == array.ndim:
            pairs = zip(value.shape, array.shape, strict=True)
            value.shape = ir.Shape(
                [None if isinstance(dim, int) and dim != size else dim for dim, size in pairs]
            )


def _rename(model: ir.Model, values: Sequence[ir.Value], names: Sequence[str]) -> None:
    ir.convenience.rename_values(list(values), list(names))
    passes.NameFixPass()(model)


def _check_reached(model: ir.Model, opset: int | None) -> None:
    # When it cannot convert, torch logs a warning and carries on.
    reached = model.opset_imports.get("")
    if opset is not None and reached != opset:
        raise CannotTrace(f"it can be written in opset {reached}, but not in opset {opset}")
