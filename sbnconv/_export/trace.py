"""From torch to an ONNX graph in which nothing has been folded yet."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnx_ir.passes.common as passes
import torch

from sbnconv._caller import option
from sbnconv._data import BATCH, Examples
from sbnconv._errors import SbnconvError
from sbnconv._export.guards import batch_sizes_to_test
from sbnconv._export.pipeline import UnfoldedGraph
from sbnconv._export.training import translations
from sbnconv._inputs import Call
from sbnconv._layers import Layer
from sbnconv._log import quiet, without_native_stdout
from sbnconv._onnx import drop_debug_metadata, load_onnx, optimize, rename_sizes, set_input_shapes
from sbnconv._run import TorchRunner, explain, tensors_of, without_fused_attention
from sbnconv._torch_compat import pytree

# torch.export's exporter writes nothing older. The TorchScript exporter goes from 7 to 20.
_OLDEST_MODERN_OPSET = 18
_OLDEST_OPSET = 9
# torch treats sizes 0 and 1 as special cases, so a dynamic batch is traced at 2 or more.
_SMALLEST_TRACED_BATCH = 2
_BATCH = "batch"


class CannotTrace(SbnconvError):
    """The message is the bare cause."""


@dataclass(frozen=True)
class Traced:
    model: ir.Model
    input_names: list[str]
    output_names: list[str]
    is_modern: bool
    # Inputs whose shapes are to be declared anew.
    input_shapes: Mapping[str, Sequence[int | str]] = field(default_factory=dict)
    # Where the model may take another path than the traced one.
    doubtful_batch_sizes: Sequence[int] = ()
    notes: Sequence[str] = ()

    def unfolded(self, layers: Sequence[Layer]) -> UnfoldedGraph:
        return UnfoldedGraph(
            self.model,
            self.input_names,
            self._finish,
            "onnxscript's optimiser",
            is_traced=True,
            layers=layers,
        )

    def _finish(self, model: ir.Model) -> None:
        """Makes a copy of the graph ready to ship."""
        graph = model.graph
        input_names = [str(value.name) for value in graph.inputs]
        if self.input_shapes:
            set_input_shapes(model, self.input_shapes)
        if self.is_modern:  # The optimiser assumes a recent opset.
            optimize(model)
        passes.OutputFixPass()(model)  # One value may be two outputs, or an input and an output.
        if len(graph.outputs) == len(self.output_names):
            ir.convenience.rename_values([*graph.inputs, *graph.outputs], input_names + self.output_names)
            passes.NameFixPass()(model)
        drop_debug_metadata(model)


def cannot_export(cause: str) -> SbnconvError:
    other = option(", or try another --opset", "")
    return SbnconvError(f"torch cannot export the model: {cause}. Rewrite that step{other}.")


def check_opset(opset: int | None) -> None:
    if opset is not None and opset < _OLDEST_OPSET:
        oldest = option(f"--opset {_OLDEST_OPSET}", f"opset={_OLDEST_OPSET}")
        raise SbnconvError(f"opset {opset} is too old. Pass {oldest} or later, or leave it out.")


def trace_module(original: TorchRunner, examples: Examples, batch_size: int, opset: int | None) -> Traced:
    """The batch is dynamic in the inputs that `examples` marks, or else `CannotTrace` says why not.

    `batch_size` is the smallest at which the model is known to run.
    """
    module, arguments = original.module, original.arguments
    arrays = examples.at({BATCH: max(batch_size, _SMALLEST_TRACED_BATCH)})
    args, kwargs = arguments.call_with(arrays)
    is_script = isinstance(module, torch.jit.ScriptModule)
    is_modern = not is_script and (opset or _OLDEST_MODERN_OPSET) >= _OLDEST_MODERN_OPSET
    # torch 2.9 traces tensors that were made in inference mode only in that mode.
    inference = any(tensor.is_inference() for tensor in tensors_of(module))
    # Recording each node's source line is slow. A failure is tried again with a fixed batch, and then has it.
    with (
        _tracing(remember_lines=not any(examples.batched)),
        original.returning_tensors(),
        torch.inference_mode() if inference else nullcontext(),
    ):
        notes = []
        if is_modern:
            model, program = _export_modern(original, args, kwargs, examples.batched, opset)
        else:
            model, program = _export_torchscript(original, args, kwargs, examples.batched, opset), None
        if not (is_modern or is_script):  # A script's branches are all in its graph.
            try:
                program = _capture(module, arguments.call_with(arrays), examples.batched)
            except Exception as error:  # The older exporter is the way out for such a model.
                notes.append(
                    "The graph holds only the path that one input took through the code, and torch cannot "
                    f"tell whether there are others: {explain(error)}."
                )
        doubtful = [] if program is None else batch_sizes_to_test(program, examples.batched)
    if doubtful is None:
        raise CannotTrace("its code depends on the batch size")
    _check_reached(model, opset)
    traced = Traced(
        model, arguments.names, original.output_names, is_modern, doubtful_batch_sizes=doubtful, notes=notes
    )
    if is_modern:
        return traced
    # The older exporter makes up names for the outputs' sizes. Inferring them again finds the batch.
    inputs = zip(arguments.names, examples.arrays, examples.batched, strict=True)
    shapes = {name: (_BATCH, *array.shape[1:]) if batched else array.shape for name, array, batched in inputs}
    return replace(traced, input_shapes=shapes)


def trace_program(program: torch.export.ExportedProgram, opset: int | None) -> ir.Model:
    with _tracing():
        exported = torch.onnx.export(program, opset_version=opset, dynamo=True, optimize=False, verbose=False)
    assert exported is not None
    _check_reached(exported.model, opset)
    first = exported.model.graph.inputs[0].shape if exported.model.graph.inputs else None
    if first and first.is_dynamic(0):
        rename_sizes(exported.model, {str(first[0]): _BATCH})
    return exported.model


def _export_modern(
    original: TorchRunner,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    batched: list[bool],
    opset: int | None,
) -> tuple[ir.Model, torch.export.ExportedProgram | None]:
    program = torch.onnx.export(
        original.module,
        _positional(args, kwargs),
        kwargs=kwargs,
        dynamic_shapes=_dynamic_shapes(original.module, args, kwargs, batched),
        custom_translation_table=translations(),
        opset_version=opset,
        dynamo=True,
        optimize=False,  # It would fold some layers, and nobody would learn which.
        verbose=False,
    )
    assert program is not None
    model = program.model
    if len(model.graph.inputs) != len(batched):
        raise CannotTrace("torch made graph inputs of arguments that are not tensors")
    ir.convenience.rename_values(list(model.graph.inputs), original.arguments.names)
    passes.NameFixPass()(model)
    sizes = [
        value.shape[0]
        for value, marked in zip(model.graph.inputs, batched, strict=True)
        if marked and value.shape
    ]
    rename_sizes(model, dict.fromkeys(map(str, sizes), _BATCH))
    return model, program.exported_program


def _capture(module: torch.nn.Module, call: Call, batched: list[bool]) -> torch.export.ExportedProgram:
    """Only to learn what the code tests, of which the older exporter keeps no record."""
    shapes = _dynamic_shapes(module, *call, batched)
    return torch.export.export(module, *call, dynamic_shapes=shapes, strict=False)


def _dynamic_shapes(
    module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], batched: list[bool]
) -> Any:
    tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    shapes = torch.export.ShapesCollection()
    for tensor, is_batched in zip(tensors, batched, strict=True):
        if is_batched:
            shapes[tensor] = {0: torch.export.Dim.AUTO}
    return shapes.dynamic_shapes(module, args, kwargs) if any(batched) else None


def _export_torchscript(
    original: TorchRunner,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    batched: list[bool],
    opset: int | None,
) -> ir.Model:
    names = original.arguments.names
    # When it fails it prints the whole graph, whatever `verbose` says.
    with tempfile.TemporaryDirectory(prefix="sbnconv-") as folder, without_native_stdout():
        path = Path(folder) / "traced.onnx"
        torch.onnx.export(
            original.module,
            _positional(args, kwargs),
            str(path),
            kwargs=kwargs,
            input_names=names,
            dynamic_axes={name: {0: _BATCH} for name, marked in zip(names, batched, strict=True) if marked},
            opset_version=opset,
            dynamo=False,
            do_constant_folding=False,  # It would fold some layers, and nobody would learn which.
        )
        model = load_onnx(path)
        ir.external_data.load_to_model(model)
    return model


def _positional(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """torch takes a dict in the last place for keyword arguments."""
    return (*args, {}) if args and isinstance(args[-1], dict) and not kwargs else args


@contextmanager
def _tracing(*, remember_lines: bool = True) -> Iterator[None]:
    settings = torch.fx.config
    optional = not remember_lines and hasattr(settings, "do_not_emit_stack_traces")
    try:
        with quiet(), without_fused_attention(), ExitStack() as stack:
            if optional:
                stack.callback(
                    setattr, settings, "do_not_emit_stack_traces", settings.do_not_emit_stack_traces
                )
                settings.do_not_emit_stack_traces = True
            yield
    except CannotTrace:
        raise
    except Exception as error:  # The user's code and three libraries can raise anything.
        raise CannotTrace(explain(error)) from error


def _check_reached(model: ir.Model, opset: int | None) -> None:
    # When it cannot convert, torch logs a warning and carries on.
    reached = model.opset_imports.get("")
    if opset is not None and reached != opset:
        raise SbnconvError(
            f"torch cannot write this model in opset {opset}. "
            f"Pass {option(f'--opset {reached}', f'opset={reached}')}, or leave the opset out."
        )
