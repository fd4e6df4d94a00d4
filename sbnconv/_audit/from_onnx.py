"""Facts from an ONNX file."""

from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir

from sbnconv._audit.facts import USUAL_EPS, Entry, Facts, LayerFacts, WeightFacts
from sbnconv._checkpoint import ONNX, STATISTICS, VECTORS, File, Memory, Tensor, dense_tensor, dtypes, parsing
from sbnconv._layers import Layer, Place
from sbnconv._log import quiet
from sbnconv._onnx import Site, attribute, batchnorm_nodes, load_onnx, misfit_layers, node_name, operator
from sbnconv._report import Note
from sbnconv._text import count

# Their constants are learnt. Elsewhere an infinity may be a mask, or a bound of Clip.
_WEIGHTED = frozenset(
    {"Conv", "ConvTranspose", "Gemm", "MatMul", "PRelu", "LSTM", "GRU", "RNN"}
    | {f"{kind}Normalization" for kind in ("Batch", "Instance", "Layer", "Group", "RMS")}
)
_STEPS_TO_A_VARIANCE = 8


def gather_onnx(path: Path) -> Facts:
    """Describe a graph's constants as one set of weights, and its BatchNormalization nodes as layers."""
    with quiet():  # The parser logs the file's names as they are.
        model = load_onnx(path)
    with parsing("its graph"):
        entries = {
            value: Entry(str(value.name or ""), _stand_in(tensor), _is_learnt(value) or None)
            for value, tensor in _constants(model)
        }
        layers = _layers(model, entries)
    weights = WeightFacts("", "graph", list(entries.values()), layers)
    facts = Facts(path, ONNX, [weights], weights.entries)
    if computed := [layer.name for layer in layers if layer.waived]:
        text = f"Some inputs of {count(len(computed), 'layer')} are known only as the graph runs"
        facts.notes.append(Note("unchecked-values", f"{text}, and were not checked: {', '.join(computed)}"))
    return facts


def _layers(model: ir.Model, entries: dict[ir.Value, Entry]) -> list[LayerFacts]:
    """Describe each layer by its first use, and judge it at all. Then add the nodes that lack an input."""
    sites = batchnorm_nodes(model)
    with quiet():
        misfits = misfit_layers(model) if sites else {}
    layers: dict[str, LayerFacts] = {}
    for site in sites:
        layer = layers.setdefault(site.name, _layer_facts(site, entries))
        layer.misfit = layer.misfit or misfits.get(site.nodes[0])
        layer.wrongly_per_position |= _is_wrongly_per_position(site.nodes[0])
    whole = {site.nodes[0] for site in sites}
    broken = (node for node in _nodes(model) if operator(node) == "BatchNormalization" and node not in whole)
    return [*layers.values(), *(_layer_facts(Site(node_name(n), None, None, (n,)), entries) for n in broken)]


def _is_wrongly_per_position(node: ir.Node) -> bool:
    """Tell the `spatial=0` that MXNet wrote on ordinary layers. It is harmless on input without positions."""
    if operator(node) != "BatchNormalization" or attribute(node, "spatial", 1):
        return False
    data, *parameters = (len(each.shape) if each and each.shape is not None else 0 for each in node.inputs)
    return data > 2 and set(parameters) == {1}


def _constants(model: ir.Model) -> Iterator[tuple[ir.Value, ir.TensorProtocol]]:
    for graph in model.graphs():
        yield from ((v, v.const_value) for v in graph.initializers.values() if v.const_value is not None)
    for node in _nodes(model):
        held = node.attributes.get("value") if node.op_type == "Constant" else None
        if held is not None and held.type == ir.AttributeType.TENSOR and not held.is_ref():
            yield node.outputs[0], held.as_tensor()


def _nodes(model: ir.Model) -> Iterator[ir.Node]:
    yield from model.graph.all_nodes()
    for body in model.functions.values():
        yield from body.all_nodes()


def _is_learnt(value: ir.Value) -> bool:
    return any(node.op_type in _WEIGHTED for node, _ in value.uses())


def _stand_in(tensor: ir.TensorProtocol) -> Tensor:
    dtype, shape = tensor.dtype.numpy().name, tuple(tensor.shape.numpy())
    # ONNX packs the types narrower than a byte, and torch's of the same names are not packed.
    if dtype not in dtypes.BY_NAME or tensor.dtype.bitwidth < 8:
        return Tensor(
            None, form="opaque", dtype="bits8", shape=shape, device="cpu", subclass=tensor.dtype.name
        )
    if isinstance(tensor, ir.ExternalTensor):
        return dense_tensor(File(Path(tensor.path)).part(tensor.offset or 0, tensor.nbytes), dtype, shape)
    return dense_tensor(Memory(tensor.tobytes()), dtype, shape)


def _layer_facts(site: Site, entries: dict[ir.Value, Entry]) -> LayerFacts:
    node = site.nodes[0]
    sources = {role: _source(value) for role, value in zip(VECTORS, node.inputs[1:], strict=False) if value}
    found = {role: entries[value] for role, value in sources.items() if value in entries}
    late = {
        role: value
        for role, value in sources.items()
        if role not in found and (value.producer() or value.is_graph_input())
    }
    # Before opset 14 the extra outputs are the only sign of training.
    outputs = sum(bool(output.name) for output in node.outputs)
    return LayerFacts(
        Layer(None, [Place("", site.name)], class_name=site.class_name),
        site.channels,
        found,
        waived=frozenset(late),
        untracked=all(role in late and _comes_from(late[role], node.inputs[0]) for role in STATISTICS),
        eps=node.attributes.get_float("epsilon", USUAL_EPS),
        training=bool(node.attributes.get_int("training_mode", 0)) or outputs > 1,
    )


def _source(value: ir.Value) -> ir.Value:
    """Look behind Identity and Cast, since exporters store equal tensors once and may cast them."""
    seen = set()
    while (node := value.producer()) and node.op_type in ("Identity", "Cast") and value not in seen:
        seen.add(value)
        value = node.inputs[0] or value
    return value


def _comes_from(value: ir.Value, origin: ir.Value | None) -> bool:
    """Tell whether `value` is computed from `origin`, within the few steps of a mean or a variance."""
    sources = {value}
    for _ in range(_STEPS_TO_A_VARIANCE):
        producers = filter(None, (each.producer() for each in sources))
        sources = {each for node in producers for each in node.inputs if each is not None}
        if origin in sources:
            return True
    return False
