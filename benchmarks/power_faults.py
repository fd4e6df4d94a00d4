"""Small faults to plant in an unfolded ONNX graph. Each changes one node, and says what it did."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

OTHER_OPERATOR = {
    "Relu": "LeakyRelu",
    "HardSwish": "Relu",
    "Sigmoid": "HardSigmoid",
    "Tanh": "Softsign",
    "Less": "LessOrEqual",
    "Greater": "GreaterOrEqual",
    "ReduceMax": "ReduceLogSumExp",
}
ARITHMETIC = ("Conv", "Gemm", "Add", "Mul", "Div", "Sigmoid", "Tanh", "Softmax", "Resize", "ReduceSum")


@dataclass(frozen=True)
class FoldFault:
    """The layer at `position` among the BatchNormalization nodes is folded as `scale * y + shift`."""

    position: int
    scale: np.ndarray
    shift: np.ndarray
    description: str

    def plant(self, model: ir.Model) -> None:
        """Gives the unfolded graph the same effect."""
        node = nodes(model, "BatchNormalization")[self.position]
        edit(node, 1, lambda weight: weight * self.scale)
        edit(node, 2, lambda bias: bias * self.scale + self.shift)


def fold_fault(model: ir.Model, size: float, random: np.random.Generator) -> FoldFault:
    layers = nodes(model, "BatchNormalization")
    position = int(random.integers(len(layers)))
    everywhere = np.ones(stored(layers[position].inputs[1]).shape)
    one_channel = np.eye(len(everywhere))[random.integers(len(everywhere))]
    name, scale, shift = [
        ("scale", everywhere, 0),
        ("shift", 0, everywhere),
        ("scale of one channel", one_channel, 0),
        ("shift of one channel", 0, one_channel),
    ][random.integers(4)]
    description = f"{name} of layer {position} off by {size:.2g}"
    return FoldFault(position, everywhere + size * scale, everywhere * size * shift, description)


def plant_tracing_fault(model: ir.Model, size: float, random: np.random.Generator) -> str:
    kinds = [scaled_result, shifted_result, other_operator, one_filter, one_input_channel, other_attribute]
    return kinds[random.integers(len(kinds))](model, size, random)


def scaled_result(model, size, random):
    return after(random_result(model, random), "Mul", 1 + size)


def shifted_result(model, size, random):
    return after(random_result(model, random), "Add", size)


def other_operator(model, size, random):
    node = pick(nodes(model, *OTHER_OPERATOR), random)
    node.op_type = OTHER_OPERATOR[node.op_type]
    if node.op_type == "LeakyRelu":
        node.attributes["alpha"] = ir.AttrFloat32("alpha", abs(size))
    return f"{node.name} became {node.op_type}"


def one_filter(model, size, random):
    return one_slice(pick(nodes(model, "Conv"), random), 0, size, random)


def one_input_channel(model, size, random):
    return one_slice(pick(nodes(model, "Conv"), random), 1, size, random)


def other_attribute(model, size, random):
    node = pick(nodes(model, "BatchNormalization", "Resize", "Conv"), random)
    if node.op_type == "BatchNormalization":
        attribute = ir.AttrFloat32("epsilon", abs(size))
    elif node.op_type == "Resize":
        attribute = ir.AttrString("coordinate_transformation_mode", "align_corners")
    else:  # All the padding goes to the end, as TensorFlow's does.
        pads = list(node.attributes["pads"].value)
        half = len(pads) // 2
        attribute = ir.AttrInt64s("pads", [0] * half + [2 * pad for pad in pads[half:]])
    node.attributes[attribute.name] = attribute
    return f"{node.name} has {attribute.name}={attribute.value}"


def one_slice(node, axis, size, random):
    def scaled(weight):
        np.moveaxis(weight, axis, 0)[random.integers(weight.shape[axis])] *= 1 + size
        return weight

    edit(node, 1, scaled)
    return f"one slice along axis {axis} of {node.name}'s weight off by {size:.2g}"


def random_result(model, random):
    results = [node.outputs[0] for node in nodes(model, *ARITHMETIC)]
    return pick([value for value in results if value.dtype and value.dtype.is_floating_point()], random)


def after(value, operator, number):
    node = value.producer()
    constant = ir.node("Constant", [], {"value": ir.tensor(np.array(number, value.dtype.numpy()))})
    new = ir.node(operator, [value, constant.outputs[0]], outputs=[ir.Value(name="planted", type=value.type)])
    constant.outputs[0].name = "planted_number"
    value.replace_all_uses_with(new.outputs[0], replace_graph_outputs=True)
    new.replace_input_with(0, value)
    node.append([constant, new])
    return f"{operator} by {number:.5g} after {node.name}"


def edit(node, index, change):
    """Gives the node a changed copy of one stored input, which others may share."""
    old = stored(node.inputs[index])
    tensor = ir.tensor(change(old.astype(float)).astype(old.dtype), name=f"planted_{index}")
    value = ir.Value(
        name=tensor.name, const_value=tensor, shape=tensor.shape, type=ir.TensorType(tensor.dtype)
    )
    node.graph.register_initializer(value)
    node.replace_input_with(index, value)


def stored(value):
    while value.const_value is None:  # The exporter joins equal tensors by Identity.
        value = value.producer().inputs[0]
    return value.const_value.numpy()


def nodes(model, *operators):
    return [node for node in model.graph if node.op_type in operators]


def pick(items, random):
    return items[random.integers(len(items))]
