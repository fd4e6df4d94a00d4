"""Decides which layers of a recorded flow can go, and computes the weights that take them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import nn

from sbnconv._fold import (
    CannotFold,
    Direction,
    Folded,
    LayerUse,
    NotFolded,
    Step,
    WeightStore,
    plan_fold,
    require_affine,
)
from sbnconv._fold_torch.flow import Flow, LayerCall
from sbnconv._layers import Layer, Usage, find_modules, layers_among
from sbnconv._onnx import WEIGHTED, Array, Site, data_index, is_used
from sbnconv._runtime import Batch
from sbnconv._runtime.torch_runner import TorchRunner

_LETTERS = {"Identity": "", "Transpose": "t", "Relu": "r"}


@dataclass(frozen=True)
class Fold:
    """`layer` gives way to its activations, and each module of `weights` gets that weight and bias."""

    step: Step
    layer: nn.Module
    activations: list[nn.Module]
    weights: dict[nn.Module, tuple[Array, Array]]


@dataclass(frozen=True)
class Plan:
    folds: list[Fold]  # in the order in which to make them
    uses: list[LayerUse]  # a verdict for each layer
    usages: Mapping[nn.Module, Usage]  # how each layer was called


def plan_folds(runner: TorchRunner, batches: Iterable[Batch]) -> Plan:
    """Run the model on the batches, and fold the graph of those runs. The runner must be open."""
    found = find_modules({"": runner.module})
    layers = layers_among(found)
    names: dict[Any, str] = {each.module: each.name for each in found}
    flow = Flow(list(names), [layer.module for layer in layers if _is_known(layer)])
    for batch in batches:
        with runner.opened(), flow.recording():
            runner.run(batch)
    planner = _Planner(flow, names)
    folds: dict[Layer, Fold] = {}
    obstacles: dict[Layer, dict[Direction | None, str]] = {layer: {} for layer in layers}

    def sweep(direction: Direction) -> bool:
        done = len(folds)
        for layer in (each for each in layers if each not in folds):
            side = None
            try:
                sites = planner.sites(layer)
                side = direction
                folds[layer] = planner.fold(layer, sites, direction)
            except CannotFold as obstacle:
                obstacles[layer][side] = str(obstacle)
        return len(folds) > done

    with np.errstate(all="ignore"):
        while sweep("backwards") or sweep("forwards"):
            pass
    uses = []
    for layer in layers:
        outcome = Folded(folds[layer].step.into) if layer in folds else NotFolded(obstacles[layer])
        uses.append(LayerUse(layer.name, layer.class_name, layer.channels, outcome))
    return Plan(list(folds.values()), uses, flow.usages)


def _is_known(layer: Layer) -> bool:
    """Say whether one run shows all that the layer does. Every frozen class has its own `forward`."""
    if layer.family is None or isinstance(layer.module, torch.jit.ScriptModule):
        return False
    return not layer.has_own_forward or (layer.family.frozen and "forward" not in layer.attributes)


class _Planner:
    def __init__(self, flow: Flow, names: Mapping[nn.Module, str]) -> None:
        self._flow, self._names = flow, names
        self._weights = WeightStore(ir.Model(flow.graph, ir_version=10), None)
        # What nothing reads would be pruned from the graph, with all that leads to it.
        flow.graph.outputs.extend(
            value for node in flow.graph for value in node.outputs if not is_used(value)
        )
        self._uses = Counter(flow.owners.values())
        flow.paths.finish()

    def sites(self, layer: Layer) -> list[Site]:
        """Return the arithmetic of each of the layer's runs, or raise `CannotFold`."""
        flow, module = self._flow, layer.module
        if not layer.has_statistics:
            raise CannotFold("it uses no running statistics, so it normalises each batch by that batch's own")
        if module not in flow.calls:
            raise CannotFold("it has a forward of its own, or is compiled")
        if module in flow.obstacles:
            raise CannotFold(flow.obstacles[module])
        if not flow.calls[module]:
            raise CannotFold("it did not run on the inputs tried")
        sites = [Site(layer.name, None, None, _arithmetic(call)) for call in flow.calls[module]]
        require_affine(sites[0], self._weights)
        return sites

    def fold(self, layer: Layer, sites: list[Site], direction: Direction) -> Fold:
        """Fold all the layer's runs in the graph, or raise `CannotFold` and change nothing."""
        flow, calls = self._flow, self._flow.calls[layer.module]
        rewrites = [plan_fold(site, direction, self._weights) for site in sites]
        rounded = {slot: each.array for rewrite in rewrites for slot, each in rewrite.rounded.items()}
        absorbers: dict[Any, list[ir.Node]] = defaultdict(list)
        for node in dict.fromkeys(node for node, _ in rounded):
            absorbers[flow.owners.get(node)].append(node)
        if not absorbers or None in absorbers:
            raise CannotFold("no convolution or linear layer takes all of it")
        if direction == "forwards" and any(call.input_is_changed_later for call in calls):
            raise CannotFold("its input is changed in place while its result may still be needed")
        if any(call.changes_strides and _is_viewed(call.nodes[-1]) for call in calls):
            raise CannotFold("a view needs the memory layout that it gives its result")
        weights: dict[nn.Module, tuple[Array, Array]] = {}
        for module, nodes in absorbers.items():
            name, (first, *others) = self._names[module], [(rounded[n, 1], rounded[n, 2]) for n in nodes]
            if module in flow.obstacles:
                raise CannotFold(f"{name} cannot change, as {flow.obstacles[module]}")
            if len(nodes) < self._uses[module] or not all(all(map(np.array_equal, first, o)) for o in others):
                raise CannotFold(f"{name} also runs without it")
            pair = (module, layer.module) if direction == "backwards" else (layer.module, module)
            if code := flow.paths.separation(*pair):
                raise CannotFold(f"{code} may use it and {name} apart")
            weights[module] = first
        for rewrite in rewrites:
            rewrite.commit()
        activations = [nn.ReLU() for node in calls[0].nodes if node.op_type == "Relu"] + calls[0].activations
        step = Step("fold", layer.name, tuple(self._names[module] for module in weights))
        return Fold(step, layer.module, activations, weights)


def _arithmetic(call: LayerCall) -> tuple[ir.Node, ...]:
    """Return the layer's arithmetic with constants. Only transposes and activations may go with it."""
    nodes, result = call.nodes, call.result
    letters = "".join("a" if data_index(node) == 0 else _LETTERS.get(node.op_type, "?") for node in nodes)
    if not (
        re.fullmatch("(a+|ta+t)r?", letters)
        and all(after.inputs[0] is before.outputs[0] for before, after in pairwise(nodes))
        and result is not None
        and result.shape == call.source.shape
        and (call.activations or result.producer() is nodes[-1])
    ):
        raise CannotFold("it computes something other than a fixed scale and shift")
    return tuple(node for node in call.nodes if data_index(node) == 0)


def _is_viewed(start: ir.Node) -> bool:
    """Say whether `view` reads the node's result before a layer with weights has laid it out anew."""
    seen, pending = set(), [start]
    while pending:
        node = pending.pop()
        if node.meta.get("function") == "view":
            return True
        if node not in seen and node.op_type not in WEIGHTED and node.meta.get("function") != "contiguous":
            seen.add(node)
            pending += node.successors()
    return False
