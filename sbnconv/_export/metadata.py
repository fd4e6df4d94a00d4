"""Records in an ONNX file what it is and how to feed it, and removes what shows its author's machine."""

import json
import re

import onnx_ir as ir

from sbnconv import __version__
from sbnconv._inputs import Inputs
from sbnconv._source import InputConfig

_PREFIX = "sbnconv."
# The module that each node came from, which names layers in reports and in viewers.
_SCOPES, _CLASSES = "pkg.torch.onnx.name_scopes", "pkg.torch.onnx.class_hierarchy"
# In that list of classes. A package of the user's is named after their folders.
_PACKAGE = re.compile(r"(?<=[\[ ]')(?!torch\.|aten\.)[^']*\.")
_EXPORTERS_KEYS = ("pkg.torch.", "pkg.onnxscript.", "namespace")
# As Python prints a frame, and as the TorchScript exporter does.
_STACK_TRACE = re.compile(r'File ".+", line \d+|\.py(\(\d+\)|:\d+):')


def describe_file(name: str | None, inputs: Inputs, config: InputConfig) -> dict[str, str]:
    """Give the metadata of a model's file. What was only assumed is left out."""
    signature, assumed = inputs.signature, {unknown.option for unknown in inputs.unknowns}
    facts = {"version": __version__, "model": name}
    if (size := image_size(inputs) or (config.is_saved and (config.shape or ())[2:])) and len(size) == 2:
        facts["image_size"] = json.dumps(list(size))
    if signature.image and (scaling := signature.image.normalization) and "--normalize" not in assumed:
        facts["normalization"] = json.dumps({"mean": scaling.mean, "std": scaling.std})
    if config.class_names:
        facts["class_names"] = json.dumps(list(config.class_names), ensure_ascii=False)
    return {_PREFIX + key: value for key, value in facts.items() if value}


def image_size(inputs: Inputs) -> list[int] | None:
    """Give the height and width of the first input, if it is an image of a fixed size."""
    match inputs.signature.specs[0].shape if inputs.signature.specs else ():
        case (_, 1 | 3, int(height), int(width)) | (_, int(height), int(width), 1 | 3):
            return [height, width]
    return None


def drop_stack_traces(model: ir.Model) -> None:
    """Remove the exporters' debugging records, which show the author's folders and source code."""
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        nodes = list(graph.all_nodes())
        values = [value for node in nodes for value in (*node.inputs, *node.outputs) if value]
        parts: list[ir.Graph | ir.Node | ir.Value] = [
            graph,
            *graph.subgraphs(),
            *graph.inputs,
            *nodes,
            *values,
        ]
        for part in parts:
            if _STACK_TRACE.search(part.doc_string or ""):
                part.doc_string = None
            for key in list(part.metadata_props):
                if key == _CLASSES:
                    part.metadata_props[key] = _PACKAGE.sub("", part.metadata_props[key])
                elif key.startswith(_EXPORTERS_KEYS) and key != _SCOPES:
                    del part.metadata_props[key]
