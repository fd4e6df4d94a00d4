"""Runs ONNX files in onnxruntime, exactly as they are written."""

import logging
import re
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx_ir as ir

from sbnconv._errors import CannotRun, SbnconvError
from sbnconv._log import is_verbose
from sbnconv._onnx import (
    attribute,
    constant_tensor,
    load_onnx,
    nodes_that_follow_inputs,
    operand,
    operator,
    save_onnx,
)
from sbnconv._onnxruntime import onnxruntime
from sbnconv._runtime import Batch, Outputs, Parameter
from sbnconv._runtime.drift import Array, LayerFit
from sbnconv._scratch import temporary_folder

_logger = logging.getLogger(__name__)

_WARNINGS, _ONLY_FATAL = 2, 4  # onnxruntime's log levels
_FLOAT_TYPES = {"tensor(float16)": np.float16, "tensor(float)": np.float32, "tensor(double)": np.float64}
_SECONDS_TO_STOP = 2
_SECONDS_BETWEEN_LOOKS = 0.1  # On Windows a signal does not end a wait.
# Other operators take numbers that must stay exact, such as the scales of a Resize or an exponent.
_WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul", "BatchNormalization", "LSTM", "GRU", "Gather")
_PASSING = ("Transpose", "Identity", "Cast")
_FLOATS = (ir.DataType.FLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE)


class OnnxRunner:
    """A `Runner`. Arrays for which the graph has no input are left out, and floats are cast to its types.

    Args:
        path: The file to run.
        model: The file's contents, if they are at hand. It saves reading them again, and is not changed.
    """

    example = None
    float_dtype = np.dtype(np.float32)

    def __init__(self, path: Path, model: ir.Model | None = None) -> None:
        self._path = path
        self._model = model

    @cached_property
    def parameters(self) -> list[Parameter]:
        return [_parameter(value) for value in self.contents().graph.inputs if not value.is_initializer()]

    def run(self, batch: Batch) -> Outputs:
        return self._run(self._session, batch)

    trial = run  # A graph keeps no state.

    @contextmanager
    def perturbed(self, perturbation: Callable[[Array], Array]) -> Iterator["OnnxRunner"]:
        with temporary_folder() as folder, closing(OnnxRunner(folder / "perturbed.onnx")) as runner:
            save_onnx(_with_weights(load_onnx(self._path), perturbation), runner._path)
            yield runner

    def first_layer_fit(self, batch: Batch) -> LayerFit | None:
        if self._front is None:
            return None
        session, running_mean, running_var = self._front
        try:
            [received] = self._run(session, batch).values()
        except CannotRun:
            return None
        return LayerFit.of(received, running_mean, running_var)

    def first_weights(self) -> None:
        """A graph declares its inputs."""

    def table_sizes(self) -> list[int]:
        gathers = (node for node in self.contents().graph.all_nodes() if operator(node) == "Gather")
        tables = (_stored(node.inputs[0]) for node in gathers if attribute(node, "axis", 0) == 0)
        return [table.shape.numpy()[0] for table in tables if table is not None and len(table.shape) == 2]

    def close(self) -> None:
        """Free the memory, and the file, which Windows will not rename while it is mapped.

        The runner can still be used, and then loads the file again.
        """
        vars(self).pop("_session", None)

    def load(self) -> None:
        """Open the file now, rather than at the first run. Raises `CannotRun`."""
        _ = self._session

    def contents(self) -> ir.Model:
        """Give the graph that was passed in, or else read it anew."""
        return self._model or load_onnx(self._path)

    @cached_property
    def _session(self) -> onnxruntime.InferenceSession:
        return self._open(str(self._path))

    @cached_property
    def _front(self) -> tuple[onnxruntime.InferenceSession, Array, Array] | None:
        """The graph up to its first BatchNorm with stored statistics, and those."""
        try:
            model = self.contents()
            following = nodes_that_follow_inputs(model)
            for node in model.graph:
                if operator(node) == "BatchNormalization" and node in following:
                    mean, variance = map(_stored, node.inputs[3:])
                    if mean is not None and variance is not None:
                        front = self._open(_up_to(model, operand(node, 0)))
                        return front, mean.numpy().copy(), variance.numpy().copy()
        except Exception as error:  # Running the whole graph will say what is wrong with it, if anything is.
            _logger.debug("The graph cannot be run up to its first BatchNorm: %s", error)
        return None

    def _open(self, model: str | bytes) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        # Its optimiser folds BatchNorm too, and would be checking its own work.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = _log_level()
        options.add_session_config_entry("session.load_model_format", "ONNX")
        # Idle threads would spin, and take the cores from torch.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            return onnxruntime.InferenceSession(
                model, options, providers=["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:  # Its errors share no base class.
            raise CannotRun(self._explain(error)) from error

    def _run(self, session: onnxruntime.InferenceSession, batch: Batch) -> Outputs:
        types = {each.name: each.type for each in session.get_inputs()}
        feed = {name: _cast(array, types[name]) for name, array in batch.items() if name in types}
        try:
            outputs = zip(session.get_outputs(), _run_stoppably(session, feed), strict=True)
            return {declared.name: _as_array(output) for declared, output in outputs}
        except Exception as error:
            raise CannotRun(self._explain(error)) from error

    def _explain(self, error: Exception) -> str:
        text = " ".join(str(error).split())
        text = text.rpartition(f"{self._path} failed:")[2]
        return re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", text)[:400].rstrip(". ")


def _run_stoppably(session: onnxruntime.InferenceSession, feed: dict[str, Array]) -> list[object]:
    """In a thread, as Python handles Ctrl-C and SIGTERM only while the main one is not inside C++."""
    options = onnxruntime.RunOptions()
    options.log_severity_level = _log_level()
    outcome: Future[list[object]] = Future()

    def work() -> None:
        try:
            outcome.set_result(session.run(None, feed, options))
        except Exception as error:
            outcome.set_exception(error)

    worker = threading.Thread(target=work, name="onnxruntime", daemon=True)
    worker.start()
    try:
        while not outcome.done():
            wait([outcome], _SECONDS_BETWEEN_LOOKS)
    finally:
        options.terminate = True  # It stops before its next node.
        worker.join(_SECONDS_TO_STOP)
    return outcome.result()


def _log_level() -> int:
    return _WARNINGS if is_verbose() else _ONLY_FATAL


def _cast(array: Array, onnx_type: str) -> Array:
    if array.dtype.kind != "f" or onnx_type not in _FLOAT_TYPES:
        return array
    with np.errstate(over="ignore"):
        return array.astype(_FLOAT_TYPES[onnx_type], copy=False)


def _as_array(output: object) -> Array:
    """A sequence or a map is compared as all its numbers in a row."""
    if isinstance(output, list | dict):
        parts = output.values() if isinstance(output, dict) else output
        return np.concatenate([_as_array(part).ravel() for part in parts] or [np.zeros(0)])
    return np.asarray(output)


def _parameter(value: ir.Value) -> Parameter:
    kind = value.type
    if not isinstance(kind, ir.TensorType) or kind.dtype in (ir.DataType.UNDEFINED, ir.DataType.STRING):
        raise SbnconvError(f"its input {value.name} is not a tensor of numbers, so it cannot be tested.")
    shape = None if value.shape is None else tuple(map(_size_or_name, value.shape))
    return Parameter(str(value.name), dtype=kind.dtype.numpy(), shape=shape)


def _size_or_name(dim: int | ir.SymbolicDim) -> int | str | None:
    """None for a name that only says "any size"."""
    if isinstance(dim, int):
        return dim
    return (
        dim.value if isinstance(dim.value, str) and dim.value.isidentifier() and dim.value != "None" else None
    )


def _with_weights(model: ir.Model, change: Callable[[Array], Array]) -> ir.Model:
    for graph in model.graphs():
        for value in graph.initializers.values():
            if (tensor := value.const_value) is not None and _is_weight(value, tensor):
                value.const_value = ir.tensor(change(tensor.numpy()), tensor.dtype)
    for node in model.graph.all_nodes():
        tensor = attribute(node, "value") if operator(node) == "Constant" else None
        if tensor is not None and _is_weight(node.outputs[0], tensor):
            node.attributes["value"] = ir.AttrTensor("value", ir.tensor(change(tensor.numpy()), tensor.dtype))
    return model


def _is_weight(value: ir.Value, tensor: ir.TensorProtocol) -> bool:
    readers = list(value.consumers())
    readers += [after for node in readers if node.op_type in _PASSING for after in node.successors()]
    return tensor.dtype in _FLOATS and any(node.op_type in _WEIGHTED for node in readers)


def _stored(value: ir.Value | None) -> ir.TensorProtocol | None:
    """Older files list their weights as inputs too."""
    if value is not None and value.is_initializer():
        return value.const_value
    return constant_tensor(value)


def _up_to(model: ir.Model, end: ir.Value) -> bytes:
    """Serialise the part of the model that computes `end`."""
    whole = ir.Model(model.graph, ir_version=model.ir_version, functions=list(model.functions.values()))
    front = whole.clone()  # It shares the tensors.
    graph = front.graph
    graph.outputs[:] = [ir.convenience.create_value_mapping(graph)[str(end.name)]]
    graph.outputs[0].shape = None
    graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
    ir.passes.common.RemoveUnusedNodesPass()(front)
    ir.external_data.load_to_model(front)
    front.ir_version = max(front.ir_version, 4)  # From then on a weight need not be an input.
    serialised: bytes = ir.to_proto(front).SerializeToString()
    return serialised
