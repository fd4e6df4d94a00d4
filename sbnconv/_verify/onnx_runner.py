"""Runs ONNX files in onnxruntime, exactly as they are written."""

import logging
import re
import threading
from collections.abc import Sequence
from concurrent.futures import Future, wait
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx_ir as ir

from sbnconv._data import Array, Arrays, LayerFit
from sbnconv._errors import CannotRun
from sbnconv._log import is_verbose
from sbnconv._onnx import load_onnx, save_onnx
from sbnconv._onnxruntime import onnxruntime
from sbnconv._scratch import temporary_folder
from sbnconv._verify.onnx_probes import first_layer, perturb_weights, table_sizes
from sbnconv._verify.runner import Perturbation

_logger = logging.getLogger(__name__)

_WARNINGS, _ONLY_FATAL = 2, 4  # onnxruntime's log levels
_FLOAT_TYPES = {"tensor(float16)": np.float16, "tensor(float)": np.float32, "tensor(double)": np.float64}
_SECONDS_TO_STOP = 2
_SECONDS_BETWEEN_LOOKS = 0.1  # On Windows a signal does not end a wait.


class OnnxRunner:
    """A `Runner`.

    Args:
        path: The file to run.
        input_names: Names a batch's arrays. Those that the graph lacks are left out, and floats are cast to
            the graph's own types.
        model: The file's contents, if they are at hand. It saves reading them again, and is not changed.
    """

    def __init__(self, path: Path, input_names: Sequence[str], model: ir.Model | None = None) -> None:
        self._path = path
        self._input_names = input_names
        self._model = model

    @cached_property
    def output_names(self) -> list[str]:
        return [output.name for output in self._session.get_outputs()]

    def run(self, batches: Sequence[Arrays], perturbation: Perturbation | None = None) -> list[Arrays]:
        if perturbation is None:
            return [self._run(self._session, inputs) for inputs in batches]
        with temporary_folder() as folder:
            perturbed = OnnxRunner(folder / "perturbed.onnx", self._input_names)
            model = load_onnx(self._path)
            perturb_weights(model, perturbation)
            save_onnx(model, perturbed._path)
            del model
            try:
                return perturbed.run(batches)
            finally:
                perturbed.close()

    def first_layer_fit(self, inputs: Arrays) -> LayerFit | None:
        if self._front is None:
            return None
        session, running_mean, running_var = self._front
        try:
            [received] = self._run(session, inputs)
        except CannotRun:
            return None
        return LayerFit.of(received, running_mean, running_var)

    def table_sizes(self) -> list[int]:
        return table_sizes(self._model or load_onnx(self._path))

    def close(self) -> None:
        """Frees the memory, and the file, which Windows will not rename while it is mapped.

        The runner can still be used, and then loads the file again.
        """
        vars(self).pop("_session", None)

    @cached_property
    def _session(self) -> onnxruntime.InferenceSession:
        return self._open(str(self._path))

    @cached_property
    def _front(self) -> tuple[onnxruntime.InferenceSession, Array, Array] | None:
        try:
            layer = first_layer(self._model or load_onnx(self._path))
            return (self._open(layer.front), layer.running_mean, layer.running_var) if layer else None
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

    def _run(self, session: onnxruntime.InferenceSession, inputs: Arrays) -> Arrays:
        types = {each.name: each.type for each in session.get_inputs()}
        feed = {
            name: _cast(array, types[name])
            for name, array in zip(self._input_names, inputs, strict=True)
            if name in types
        }
        try:
            return [_as_array(output) for output in _run_stoppably(session, feed)]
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
