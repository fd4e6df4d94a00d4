"""Turns a torch model into an ONNX graph in which nothing is folded yet, by either of torch's exporters."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from enum import Enum
from typing import Any

import onnx_ir as ir
import onnx_ir.passes.common as passes
import torch
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode

from sbnconv._errors import SbnconvError
from sbnconv._export.original import Original
from sbnconv._export.pipeline import CannotExport, correct_output_shapes
from sbnconv._export.reads import is_check
from sbnconv._inputs import BATCH, Signature
from sbnconv._log import quiet, without_native_stdout
from sbnconv._onnx import forget_inner_shapes, load_onnx, optimize, rename_sizes, set_input_shapes
from sbnconv._runtime import Batch
from sbnconv._runtime.torch_runner import without_dataclasses, without_shortcuts
from sbnconv._runtime.user_traceback import explain, is_data_dependence, is_users
from sbnconv._scratch import temporary_folder
from sbnconv._source import Call
from sbnconv._torch_compat import no_special_sizes, pytree
from sbnconv._verify import Case

# torch.export's exporter writes an older one only by conversion, which often fails.
_MIN_MODERN_OPSET = 18
_MAX_TORCHSCRIPT_OPSET = 20


class Exporter(Enum):
    MODERN = "torch's default exporter"
    TORCHSCRIPT = "torch's older TorchScript exporter"


class NeedsValues(CannotExport):
    """The code looks at a tensor's values, which this exporter cannot follow at any size."""


def exporters_for(original: Original, opset: int | None) -> list[Exporter]:
    """List those that can take this model and write this opset, the likelier to succeed first."""
    if original.is_script:
        return [Exporter.TORCHSCRIPT]
    if original.program is not None or (opset is not None and opset > _MAX_TORCHSCRIPT_OPSET):
        return [Exporter.MODERN]
    if opset is not None and opset < _MIN_MODERN_OPSET:
        return [Exporter.TORCHSCRIPT, Exporter.MODERN]
    return [Exporter.MODERN, Exporter.TORCHSCRIPT]


def trace(
    original: Original, exporter: Exporter, signature: Signature, batch: Batch, opset: int | None
) -> tuple[ir.Model, ExportedProgram | None]:
    """Trace the model on `batch`, with the dynamic axes of `signature`. Raises `CannotExport`.

    Returns:
        The graph as the exporter left it, and what torch.export captured on the way, if it was used.
    """
    # Recording each node's source line is slow. A failure is tried again with a fixed batch, and then has it.
    with tracing(original, remember_lines=BATCH not in signature.sizes or BATCH in signature.requested):
        if exporter is Exporter.TORCHSCRIPT:
            return _export_torchscript(original, signature, batch, opset), None
        if original.program is not None:
            return _export_modern(original.program, opset)
        call = original.call_with(batch)
        shapes = _dynamic_shapes(original.module, call, signature)
        return _export_modern(
            original.module, opset, _positional(call), kwargs=call[1], dynamic_shapes=shapes
        )


def prepare(
    graph: ir.Model, exporter: Exporter, original: Original, signature: Signature, cases: Sequence[Case]
) -> Callable[[ir.Model], None]:
    """Give a traced graph the model's interface, and return what makes it ready to ship after folding."""
    if len(graph.graph.inputs) != len(signature.names):
        raise CannotExport("torch made graph inputs of arguments that are not tensors")
    is_graph = isinstance(original.module, torch.fx.GraphModule) and exporter is Exporter.MODERN
    if original.kept and (original.is_script or is_graph):  # No hook of ours has run in those.
        graph.graph.outputs[:] = [graph.graph.outputs[at] for at in original.positions]
        passes.RemoveUnusedNodesPass()(graph)
    for node in graph.graph.all_nodes():
        if node.op_type == "TopK":  # Of the orders that `sorted=False` allows, only this one can be compared.
            node.attributes.pop("sorted", None)
    _name_interface(graph, signature, cases)
    # The older exporter makes up names for the outputs' sizes. Inferring them again finds the right ones.
    has_shapes = exporter is Exporter.MODERN and _name_dynamic_axes(graph, signature)

    def finish(model: ir.Model) -> None:
        if not has_shapes:
            set_input_shapes(model, {str(spec.name): spec.shape for spec in signature.specs})
        if exporter is Exporter.MODERN:  # The optimiser assumes a recent opset.
            optimize(model)
        _name_interface(model, signature, cases)
        # torch declares some sizes as they were when it traced, such as the length of an LSTM's result.
        correct_output_shapes(model, cases)
        if signature.batch_name != BATCH:
            rename_sizes(model, {BATCH: signature.batch_name})

    return finish


def capture(original: Original, signature: Signature, batch: Batch) -> ExportedProgram:
    """Capture the model only to learn what its code tests. It is much quicker than an export."""
    with tracing(original, remember_lines=False), no_special_sizes():
        call = original.call_with(batch)
        shapes = _dynamic_shapes(original.module, call, signature)
        return torch.export.export(original.module, *call, dynamic_shapes=shapes, strict=False)


@contextmanager
def tracing(original: Original, *, remember_lines: bool = True) -> Iterator[None]:
    """Prepare the model for torch's tracers, and undo that. Whatever goes wrong becomes `CannotExport`."""
    settings, flag = torch.fx.config, "do_not_emit_stack_traces"
    try:
        with quiet(), without_shortcuts(), original.opened(), ExitStack() as stack:
            if not original.is_script:
                _wrap_forward(original)
                # Not inside forward: torch may try again with Dynamo, which cannot trace these.
                stack.enter_context(_fixed_by_text(torch.SymInt, int))
                stack.enter_context(_fixed_by_text(torch.SymFloat, float))
            if not remember_lines and hasattr(settings, flag):
                stack.callback(setattr, settings, flag, getattr(settings, flag))
                setattr(settings, flag, True)
            yield
    except SbnconvError:
        raise
    except Exception as error:  # The user's code and three libraries can raise anything.
        kind = NeedsValues if is_data_dependence(error) else CannotExport
        raise kind(explain(error)) from error


def _wrap_forward(original: Original) -> None:
    """Make the module return a flat tuple of the chosen outputs, and read `.data` as `.detach()`."""

    def flatten(module: torch.nn.Module, args: object, result: object) -> tuple[torch.Tensor, ...]:
        leaves = pytree.tree_leaves(without_dataclasses(result))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        return tuple(tensors[at] for at in original.positions) if original.kept else tuple(tensors)

    own_forward = original.module.forward

    @functools.wraps(own_forward)
    def forward(*args: object, **kwargs: object) -> object:
        with _DataAsDetach():
            return own_forward(*args, **kwargs)

    vars(original.module)["forward"] = forward
    original.module.register_forward_hook(flatten)


class _DataAsDetach(TorchFunctionMode):
    """Both tracers lose track of `x.data`, and take it for a constant. `x.detach()` means the same."""

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> object:
        if getattr(func, "__self__", None) is torch.Tensor.data and func.__name__ == "__get__":
            return args[0].detach()
        return func(*args, **(kwargs or {}))


@contextmanager
def _fixed_by_text(symbolic: Any, number: Callable[[Any], float]) -> Iterator[None]:
    """Make `f"{height}"` in a model fix that size, as `int(height)` does, unless it goes into a message.

    torch.export gives the name of a symbol, so a branch on the text would leave no trace.
    """
    name_of = symbolic.__repr__

    def text(size: object) -> str:
        frame = sys._getframe(1)
        is_read = is_users(frame.f_code.co_filename) and not is_check(frame)
        return repr(number(size)) if is_read else str(name_of(size))

    symbolic.__repr__ = text
    try:
        yield
    finally:
        symbolic.__repr__ = name_of


def _export_modern(
    model: Any, opset: int | None, *args: Any, **options: Any
) -> tuple[ir.Model, ExportedProgram | None]:
    exported = torch.onnx.export(
        model,
        *args,
        **options,
        opset_version=opset,
        dynamo=True,
        optimize=False,  # It would fold some layers, and nobody would learn which.
        verbose=False,
    )
    assert exported is not None
    # When it cannot convert, torch logs a warning and carries on.
    if opset not in (None, reached := exported.model.opset_imports.get("")):
        raise CannotExport(f"it can be written in opset {reached}, but not in opset {opset}")
    return exported.model, exported.exported_program


def _export_torchscript(
    original: Original, signature: Signature, batch: Batch, opset: int | None
) -> ir.Model:
    def whole_call(module: torch.nn.Module, tensors: tuple[Any, ...], kwargs: object) -> Call:
        return original.call_with(dict(zip(batch, tensors, strict=False)))

    call = original.call_with(batch)
    if not original.is_script:  # It would make graph inputs of numbers, so it is shown only the tensors.
        original.module.register_forward_pre_hook(whole_call, prepend=True, with_kwargs=True)
        call = tuple(map(torch.tensor, batch.values())), {}
    with temporary_folder() as folder, without_native_stdout():  # When it fails it prints the whole graph.
        torch.onnx.export(
            original.module,
            _positional(call),
            str(folder / "traced.onnx"),
            kwargs=call[1],
            input_names=signature.names,
            dynamic_axes={name: axes for name, axes in signature.axes.items() if axes},
            opset_version=opset,
            dynamo=False,
            do_constant_folding=False,  # It would fold some layers, and nobody would learn which.
        )
        model = load_onnx(folder / "traced.onnx")
        ir.external_data.load_to_model(model)
    forget_inner_shapes(model)  # It declares some as they were in a loop's first round.
    # It drops the inputs that nothing reads, but a caller of the file gives them all.
    inputs = {value.name: value for value in model.graph.inputs}
    model.graph.inputs[:] = [
        inputs.get(name) or ir.val(name, ir.DataType.from_numpy(array.dtype)) for name, array in batch.items()
    ]
    return model


def _dynamic_shapes(module: torch.nn.Module, call: Call, signature: Signature) -> Any:
    if not signature.sizes:
        return None
    shapes = torch.export.ShapesCollection()
    tensors = [leaf for leaf in pytree.tree_leaves(call) if isinstance(leaf, torch.Tensor)]
    for tensor, axes in zip(tensors, signature.axes.values(), strict=True):
        if axes:
            shapes[tensor] = dict.fromkeys(axes, torch.export.Dim.AUTO)
    return shapes.dynamic_shapes(module, *call)


def _positional(call: Call) -> tuple[object, ...]:
    """torch takes a dict in the last place for keyword arguments."""
    args, kwargs = call
    return (*args, {}) if args and isinstance(args[-1], dict) and not kwargs else args


def _name_interface(model: ir.Model, signature: Signature, cases: Sequence[Case]) -> None:
    passes.OutputFixPass()(model)  # One value may be two outputs, or an input and an output.
    values, names = list(model.graph.inputs), signature.names
    if len(model.graph.outputs) == len(cases[0].expected):  # If not, the check says so.
        values, names = [*values, *model.graph.outputs], [*names, *cases[0].expected]
    ir.convenience.rename_values(values, names)
    passes.NameFixPass()(model)


def _name_dynamic_axes(model: ir.Model, signature: Signature) -> bool:
    """Replace torch's symbols, and tell whether they stood for the signature's axes one for one."""
    names: dict[str, str] = {}
    for value, spec in zip(model.graph.inputs, signature.specs, strict=True):
        for dim, size in zip(value.shape or (), spec.shape, strict=False):
            if dim != size and (
                isinstance(size, int)
                or not str(dim).isidentifier()
                or names.setdefault(str(dim), size) != size
            ):
                return False
    rename_sizes(model, names)
    return True
