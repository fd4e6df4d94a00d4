"""Runs ONNX files in onnxruntime, exactly as they are written."""

import re
import tempfile
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime

from sbnconv._data import Array, Arrays
from sbnconv._errors import CannotRun
from sbnconv._log import is_verbose
from sbnconv._onnx import load_onnx, save_onnx
from sbnconv._verify.runner import Perturbation

_WARNINGS, _ONLY_FATAL = 2, 4  # onnxruntime's log levels
# Other operators take numbers that must stay exact, such as the scales of a Resize or an exponent.
_WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul", "BatchNormalization", "LSTM", "GRU", "Gather")


class OnnxRunner:
    """A `Runner`. `input_names` names a batch's arrays; those that the graph lacks are left out."""

    def __init__(self, path: Path, input_names: Sequence[str]) -> None:
        self._path = path
        self._input_names = input_names

    @property
    def output_names(self) -> list[str]:
        return [output.name for output in self._session.get_outputs()]

    def run(self, batches: Sequence[Arrays], perturbation: Perturbation | None = None) -> list[Arrays]:
        if perturbation is None:
            return [self._run(inputs) for inputs in batches]
        with tempfile.TemporaryDirectory(prefix="sbnconv-") as folder:
            path = Path(folder) / "perturbed.onnx"
            save_onnx(_perturbed(load_onnx(self._path), perturbation), path)
            return OnnxRunner(path, self._input_names).run(batches)

    def close(self) -> None:
        """Let go of the file, which Windows will not rename or replace while it is mapped."""
        vars(self).pop("_session", None)

    @cached_property
    def _session(self) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        # Its optimiser folds BatchNorm too, and would be checking its own work.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = _log_level()
        options.add_session_config_entry("session.load_model_format", "ONNX")
        # Idle threads would spin, and take the cores from torch.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            return onnxruntime.InferenceSession(
                str(self._path), options, providers=["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:  # Its errors share no base class.
            raise CannotRun(self._explain(error)) from error

    def _run(self, inputs: Arrays) -> Arrays:
        wanted = {each.name for each in self._session.get_inputs()}
        feed = {name: array for name, array in zip(self._input_names, inputs, strict=True) if name in wanted}
        options = onnxruntime.RunOptions()
        options.log_severity_level = _log_level()
        try:
            return [_as_array(output) for output in self._session.run(None, feed, options)]
        except Exception as error:
            raise CannotRun(self._explain(error)) from error

    def _explain(self, error: Exception) -> str:
        text = " ".join(str(error).split())
        text = text.rpartition(f"{self._path} failed:")[2]
        return re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", text)[:400].rstrip(". ")


def _log_level() -> int:
    return _WARNINGS if is_verbose() else _ONLY_FATAL


def _as_array(output: object) -> Array:
    """A sequence or a map is compared as all its numbers in a row."""
    if isinstance(output, list | dict):
        parts = output.values() if isinstance(output, dict) else output
        return np.concatenate([_as_array(part).ravel() for part in parts] or [np.zeros(0)])
    return np.asarray(output)


def _perturbed(model: ir.Model, perturbation: Perturbation) -> ir.Model:
    for graph in model.graphs():
        for value in graph.initializers.values():
            if value.const_value is not None and _is_weight(value):
                value.const_value = ir.tensor(
                    perturbation(value.const_value.numpy()), value.const_value.dtype
                )
    return model


def _is_weight(value: ir.Value) -> bool:
    if value.dtype not in (ir.DataType.FLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE):
        return False
    return any(
        node.op_type in _WEIGHTED
        or (node.op_type in ("Transpose", "Identity", "Cast") and _feeds_weights(node))
        for node in value.consumers()
    )


def _feeds_weights(node: ir.Node) -> bool:
    return any(successor.op_type in _WEIGHTED for successor in node.successors())
