"""Brings a graph to another opset, and mends what older exporters wrote wrongly."""

import onnx
import onnx_ir as ir

from sbnconv._errors import SbnconvError, describe
from sbnconv._onnx.graph import attribute, operand, operator
from sbnconv._onnx.names import UniqueNames
from sbnconv._onnx.shapes import complete_shapes, distinct_unknowns, same_interface

OLDEST_RUNNABLE_OPSET = 7  # in onnxruntime
_OBSOLETE_IN_7 = ("broadcast", "is_test", "output_sequence")


def opset_of(model: ir.Model) -> int | None:
    return model.opset_imports.get("")


def convert_opset(model: ir.Model, opset: int) -> None:
    """Convert `model` in place, or raise SbnconvError. Its graph may be a new object afterwards."""
    if (opset_of(model) or opset) < OLDEST_RUNNABLE_OPSET <= opset:
        _convert(model, OLDEST_RUNNABLE_OPSET - 1)
        _from_6_to_7(model)
    _convert(model, opset)


def _convert(model: ir.Model, opset: int) -> None:
    if opset_of(model) in (None, opset):
        return
    from onnxscript import version_converter  # Slow to import.

    advice = f"Leave --opset out to keep opset {opset_of(model)}."
    if (opset_of(model) or 0) < OLDEST_RUNNABLE_OPSET:
        advice = "Export the model again."
    try:
        version_converter.convert_version(model, opset, fallback=True)
    except Exception as error:
        raise SbnconvError(
            f"it cannot be converted to opset {opset} ({describe(error)}). {advice}"
        ) from error
    if opset_of(model) != opset:
        raise SbnconvError(f"ONNX cannot convert some of its operators to opset {opset}. {advice}")
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)], ignore_unknown=True)
    model.ir_version = max(model.ir_version, needed)


def _from_6_to_7(model: ir.Model) -> None:
    """Move to numpy's broadcasting. ONNX's converter makes that step only for fixed sizes."""
    names = UniqueNames(model)
    with same_interface(model), distinct_unknowns(model):
        complete_shapes(model)
    for node in list(model.graph.all_nodes()):
        if "broadcast" in node.attributes and "axis" in node.attributes:
            _align_second_input(node, node.attributes.pop("axis").as_int(), names)
        elif operator(node) == "PRelu" and len(operand(node, 1).shape or ()) == 1:
            _align_second_input(node, 1, names)
        elif operator(node) == "Upsample" and "height_scale" in node.attributes:
            scales = [node.attributes.pop(name).as_float() for name in ("height_scale", "width_scale")]
            node.attributes["scales"] = ir.AttrFloat32s("scales", [1.0, 1.0, *scales])
            if attribute(node, "mode") == "bilinear":
                node.attributes["mode"] = ir.AttrString("mode", "linear")
        if not node.domain:
            for name in _OBSOLETE_IN_7:
                node.attributes.pop(name, None)
    model.opset_imports[""] = OLDEST_RUNNABLE_OPSET


def _align_second_input(node: ir.Node, axis: int, names: UniqueNames) -> None:
    """Append axes to the second input, which was lined up with the first from `axis` on."""
    first, second = operand(node, 0), operand(node, 1)
    if first.shape is None or second.shape is None:
        raise SbnconvError(f"it cannot be upgraded, as the shapes at {node.outputs[0].name} are not known.")
    added = list(range(len(second.shape), len(first.shape) - axis % max(len(first.shape), 1)))
    if added:
        aligned = ir.Value(name=names.new(f"{second.name}_aligned"))
        node.prepend(ir.node("Unsqueeze", [second], {"axes": added}, outputs=[aligned]))
        node.replace_input_with(1, aligned)


def mend_spatial(model: ir.Model) -> int:
    """Remove the `spatial=0` that MXNet wrote on layers with one number for each channel.

    Returns how many layers it was removed from.
    """
    mended = 0
    for node in model.graph.all_nodes():
        if operator(node) != "BatchNormalization" or attribute(node, "spatial", 1):
            continue
        if all(
            value is not None and value.shape is not None and len(value.shape) == 1
            for value in node.inputs[1:]
        ):
            del node.attributes["spatial"]
            mended += 1
    return mended
