"""The folding pass: tries each layer backwards, then the branches, then forwards, until nothing changes."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import reduce

import numpy as np
import onnx_ir as ir

from sbnconv._fold.affine import Affine, Declined, Unsound
from sbnconv._fold.branches import merge_branches
from sbnconv._fold.maps import affine_of, batchnorm_vectors
from sbnconv._fold.plan import Plan, Weights
from sbnconv._fold.propagate import absorb_backwards, absorb_forwards, is_reachable
from sbnconv._onnx import (
    Site,
    batchnorm_nodes,
    compute_constants,
    data_index,
    distinct_unknowns,
    drop_initializers_from_inputs,
    frozen_batchnorms,
    inline_functions,
    is_constant,
    module_path,
    needed_nodes,
    node_name,
    nodes_that_follow_inputs,
    operand,
    operator,
    remove_leftovers,
    replace,
    same_interface,
)
from sbnconv._report import LayerReport
from sbnconv._text import count, listing

NOT_IN_GRAPH = "the outputs do not depend on it, so it is not in the graph"


@dataclass(frozen=True)
class FoldResult:
    uses: list[LayerReport]  # a verdict for each place where a layer runs
    steps: list[str]  # each change, in order
    unsound: list[str]  # the layers whose own numbers give NaN
    notes: list[str]


def fold_model(
    model: ir.Model, layer_paths: Collection[str] = (), most_steps: int | None = None
) -> FoldResult:
    """Fold `model` in place. Its tensors are replaced, never written to, so a clone may share them.

    `layer_paths` names modules known to be BatchNorm, which is how frozen ones are told from other
    arithmetic. The pass is deterministic: with `most_steps` it stops early, so that a fault can be bisected.
    """
    notes = []
    if most_steps != 0 and (dropped := drop_initializers_from_inputs(model)):
        notes.append(
            f"The file listed all its {count(dropped, 'weight tensor')} as inputs, as older exporters do. "
            "They were taken as constants and are no longer inputs."
        )
    inline_functions(model)
    with same_interface(model), distinct_unknowns(model), np.errstate(all="ignore"):
        folder = _Folder(model, layer_paths, most_steps)
        unsound = folder.unsound()
        folder.run()
        uses = folder.verdicts()
    remove_leftovers(model)
    if folder.merges:
        notes.append(f"Parallel branches were merged into {count(len(folder.merges), 'convolution')}.")
    return FoldResult(uses, folder.steps, unsound, notes)


@dataclass
class _Outcome:
    into: list[ir.Node] | None = None
    objections: dict[str, str] = field(default_factory=dict)


class _Folder:
    def __init__(self, model: ir.Model, layer_paths: Collection[str], most_steps: int | None) -> None:
        self.steps: list[str] = []
        self.merges: set[ir.Node] = set()
        self._model = model
        self._most_steps = most_steps

        # Names first: computing constants renames the tensors that they are read from.
        self._names = {node: node_name(node) for node in model.graph.all_nodes() if _has_weights(node)}
        sites = batchnorm_nodes(model)
        needed, computed = needed_nodes(model), nodes_that_follow_inputs(model)
        # Weight standardisation also exports as a BatchNormalization, of the weights. It is no layer.
        sites = [site for site in sites if site.nodes[0] in computed or _is_layer(site, layer_paths)]
        compute_constants(model, copy_shared=bool(sites or layer_paths))
        self._outcomes = {site: _Outcome() for site in sites}
        for site in sites:
            if site.nodes[0].graph is None and site.nodes[0] in needed and site.nodes[0] not in computed:
                self._outcomes[site].into = []
        self._outcomes |= {site: _Outcome() for site in frozen_batchnorms(model, layer_paths)}
        self._names |= {node: site.name for site in self._outcomes for node in site.nodes}
        self._weights = Weights(model)
        self._successors: dict[ir.Node, list[ir.Node]] = {}

    def run(self) -> None:
        done = -1
        while done < len(self.steps):
            done = len(self.steps)
            for site in self._remaining():
                self._try(site, "before it", self._fold_backwards)
            remaining = self._remaining()
            for node in list(self._model.graph.all_nodes()):
                self._try_merge(node, remaining)
            # A merge can open the way backwards, which is the better one: it needs no rule about padding.
            if done == len(self.steps):
                for site in self._remaining():
                    self._try(site, "after it", self._fold_forwards)

    def unsound(self) -> list[str]:
        names = []
        for site in self._remaining():
            try:
                _affine_of_site(site, Plan(self._weights))
            except Declined as objection:
                if isinstance(objection, Unsound):
                    names.append(site.name)
        return list(dict.fromkeys(names))

    def verdicts(self) -> list[LayerReport]:
        reports = []
        for site, outcome in self._outcomes.items():
            if outcome.into is not None:
                reason = f"into {self._describe(outcome.into)}"
                reports.append(LayerReport(site.name, site.class_name, site.channels, "folded", reason))
            else:
                reason = self._why_kept(site)
                reports.append(LayerReport(site.name, site.class_name, site.channels, "kept", reason))
        return reports

    def _why_kept(self, site: Site) -> str:
        objections = self._outcomes[site].objections
        if site.nodes[-1].graph is None:
            return NOT_IN_GRAPH
        if not objections:
            return "folding is turned off"
        return objections.get("") or "; ".join(f"{side}, {why}" for side, why in objections.items())

    def _remaining(self) -> list[Site]:
        return [site for site in self._outcomes if site.nodes[-1].graph is not None]

    def _is_finished(self) -> bool:
        return self._most_steps is not None and len(self.steps) >= self._most_steps

    def _try(self, site: Site, side: str, fold: Callable[[Site, Affine, Plan], None]) -> None:
        if self._is_finished():
            return
        outcome, plan = self._outcomes[site], Plan(self._weights)
        try:
            affine = _affine_of_site(site, plan)
        except Declined as objection:
            outcome.objections[""] = str(objection)
            return
        try:
            fold(site, affine, plan)
            plan.commit()
        except Declined as objection:
            outcome.objections[side] = str(objection)
            return
        replace(site.nodes[-1].outputs[0], _source(site))
        for node in plan.absorbers:
            if _has_weights(node) and not is_reachable(node):
                self._weights.release(node)
        if fold is self._fold_forwards and not plan.absorbers:
            self.steps.append(f"removing {site.name}, of whose result only the shape is used")
            return
        self._record(site, plan.absorbers)
        self.steps.append(f"folding {site.name} into {self._describe(plan.absorbers)}")

    @staticmethod
    def _fold_backwards(site: Site, affine: Affine, plan: Plan) -> None:
        absorb_backwards(site.nodes[0], data_index(site.nodes[0]) or 0, affine, plan)

    @staticmethod
    def _fold_forwards(site: Site, affine: Affine, plan: Plan) -> None:
        absorb_forwards(site.nodes[-1].outputs[0], affine, plan)

    def _try_merge(self, node: ir.Node, remaining: list[Site]) -> None:
        if self._is_finished() or node.graph is None or (host := merge_branches(node, self._weights)) is None:
            return
        for site in remaining:
            if site.nodes[-1].graph is None and self._outcomes[site].into is None:
                self._record(site, [host])
        for conv in self._names:
            if conv.graph is None and operator(conv) == "Conv":
                self._successors.setdefault(conv, [host])
        self.merges = {conv for conv in self.merges if conv.graph is not None} | {host}
        self.steps.append(f"merging parallel branches into {self._describe([host])}")

    def _record(self, site: Site, absorbers: list[ir.Node]) -> None:
        self._outcomes[site].into = absorbers
        self._successors |= dict.fromkeys(site.nodes, absorbers)

    def _describe(self, absorbers: list[ir.Node]) -> str:
        """Where the map is now: what absorbed it may since have been folded or merged itself."""
        names, pending = [], absorbers[::-1]
        while pending:
            node = pending.pop()
            if node in self._successors:
                pending += self._successors[node][::-1]
            else:
                names.append(self._names.get(node) or node_name(node))
        return listing(dict.fromkeys(names)) or "a constant"


def _source(site: Site) -> ir.Value:
    first = site.nodes[0]
    return operand(first, data_index(first) or 0)


def _affine_of_site(site: Site, plan: Plan) -> Affine:
    source, result = _source(site), site.nodes[-1].outputs[0]
    shape = source.shape or result.shape
    if operator(site.nodes[0]) == "BatchNormalization":
        batchnorm_vectors(site.nodes[0], plan)  # A fault of its own is the better explanation.
    if shape is None or len(shape) < 2:
        raise Declined("the graph does not tell which axes its input has")
    affine = reduce(Affine.then, (affine_of(node, len(shape), plan) for node in site.nodes))
    if operator(site.nodes[0]) != "BatchNormalization" and (
        affine.rank != len(shape) or any(shape[axis] == 1 for axis in affine.axes)
    ):
        raise Declined("it spreads its input over more channels")
    return affine


def _has_weights(node: ir.Node) -> bool:
    return operator(node) in ("Conv", "ConvTranspose", "Gemm", "MatMul")


def _is_layer(site: Site, layer_paths: Collection[str]) -> bool:
    node = site.nodes[0]
    return module_path(node) in layer_paths or is_constant(node.inputs[3])
