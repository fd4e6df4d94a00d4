"""Runs single operators in onnxruntime, which knows each one as every opset defined it."""

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import onnx
import onnx_ir as ir

from sbnconv._data import Array
from sbnconv._errors import CannotRun, describe

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

_ONLY_FATAL = 4
_IR_VERSION = 10


class Evaluator:
    """Weights are fed like any other input, so they are not copied, and like nodes share one session."""

    def __init__(self, opsets: Mapping[str, int]) -> None:
        self.opsets = opsets
        self._sessions: dict[Hashable, InferenceSession] = {}

    def run(self, node: ir.Node, arrays: Sequence[Array | None]) -> list[Array]:
        """Run the node on an array for each input, or None for one left out. Raises `CannotRun`."""
        feed = {f"x{index}": np.asarray(a, order="C") for index, a in enumerate(arrays) if a is not None}
        try:
            key = (
                node.domain,
                node.op_type,
                len(node.outputs),
                tuple(None if array is None else array.dtype for array in arrays),
                tuple((name, _hashable(each)) for name, each in node.attributes.items()),
            )
            if key not in self._sessions:
                self._sessions[key] = _session(self._model_of(node, arrays))
            results = self._sessions[key].run(None, feed)
        except Exception as error:  # onnxruntime's errors share no base class.
            raise CannotRun(describe(error)) from error
        if not all(isinstance(result, np.ndarray) for result in results):
            raise CannotRun(f"the result of a {node.op_type} is not a tensor")
        return list(results)

    def _model_of(self, node: ir.Node, arrays: Sequence[Array | None]) -> bytes:
        call = onnx.NodeProto(domain=node.domain, op_type=node.op_type)
        call.attribute.extend(map(ir.serde.serialize_attribute, node.attributes.values()))
        call.output.extend(f"y{index}" for index in range(len(node.outputs)))
        inputs = []
        for index, array in enumerate(arrays):
            call.input.append("" if array is None else f"x{index}")
            if array is not None:
                dtype = ir.DataType.from_numpy(array.dtype)
                inputs.append(onnx.helper.make_tensor_value_info(f"x{index}", dtype, None))
        outputs = [onnx.ValueInfoProto(name=name) for name in call.output]
        model = onnx.helper.make_model(
            onnx.helper.make_graph([call], "node", inputs, outputs),
            opset_imports=[onnx.helper.make_opsetid(*each) for each in self.opsets.items()],
            ir_version=_IR_VERSION,
        )
        return bytes(model.SerializeToString())


def _hashable(attribute: ir.Attr) -> Hashable:
    value = attribute.value
    if attribute.type == ir.AttributeType.TENSOR:
        return value.dtype, tuple(value.shape), value.tobytes()
    return tuple(value) if isinstance(value, list) else value


def _session(model: bytes) -> "InferenceSession":
    from sbnconv._onnxruntime import onnxruntime  # Not needed to read a file.

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = _ONLY_FATAL
    # There may be hundreds of sessions, so none keeps threads or memory of its own.
    options.intra_op_num_threads = 1
    options.enable_cpu_mem_arena = False
    options.enable_mem_pattern = False
    return onnxruntime.InferenceSession(
        model, options, providers=["CPUExecutionProvider"], enable_fallback=False
    )
