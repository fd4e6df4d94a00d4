"""The folding pass: tries each layer backwards, then the branches, then forwards, until nothing changes."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Literal

import numpy as np
import onnx_ir as ir

from sbnconv._fold.affine import Affine, CannotFold, InvalidStatistics
from sbnconv._fold.branches import plan_merge
from sbnconv._fold.maps import affine_of, batchnorm_vectors, output_moments, require_accuracy
from sbnconv._fold.propagate import propagate_backwards, propagate_forwards
from sbnconv._fold.rewrite import Rewrite, WeightStore
from sbnconv._onnx import (
    WEIGHTED,
    Site,
    batchnorm_nodes,
    compute_constants,
    convert_precision,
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
    same_interface,
)
from sbnconv._text import listing

_logger = logging.getLogger(__name__)

Direction = Literal["backwards", "forwards"]
_SIDES = {"backwards": "before it", "forwards": "after it"}


@dataclass(frozen=True)
class Folded:
    into: tuple[str, ...]  # the layers whose weights took it; none if it became part of a constant


@dataclass(frozen=True)
class NotFolded:
    obstacles: Mapping[Direction | None, str]  # One without a direction lies in the layer itself.

    def __str__(self) -> str:
        sides = (f"{_SIDES[side]}, {reason}" for side, reason in self.obstacles.items() if side)
        return self.obstacles.get(None) or "; ".join(sides) or "folding is turned off"


@dataclass(frozen=True)
class Unused:
    """No output depends on the layer, so it is not in the graph."""


@dataclass(frozen=True)
class LayerUse:
    """One place where a layer runs."""

    name: str
    class_name: str | None
    channels: int | None
    outcome: Folded | NotFolded | Unused


@dataclass(frozen=True)
class Step:
    """One change to the graph. It prints as what was being done: `folding bn1 into conv1`."""

    action: Literal["fold", "merge", "remove"]
    layer: str | None = None
    into: tuple[str, ...] = ()

    def __str__(self) -> str:
        if self.action == "remove":
            return f"removing {self.layer}, of whose result only the shape is used"
        doing = "merging parallel branches" if self.action == "merge" else f"folding {self.layer}"
        return f"{doing} into {listing(self.into) or 'a constant'}"


@dataclass(frozen=True)
class FoldResult:
    uses: list[LayerUse]
    steps: list[Step]  # in the order in which they were made
    invalid: list[str]  # the layers whose own numbers give NaN
    merged_convolutions: int  # how many now stand for parallel branches
    dropped_inputs: int  # how many weights the file listed as inputs


def fold_model(
    model: ir.Model,
    layer_paths: Collection[str] = (),
    max_steps: int | None = None,
    *,
    precision: ir.DataType | None = None,
) -> FoldResult:
    """Fold `model` in place. Its tensors are replaced, never written to, so a clone may share them.

    Args:
        model: Any graph from opset 7 on.
        layer_paths: Modules known to be BatchNorm, which is how frozen ones are told from other arithmetic.
        max_steps: Stop after this many changes. The pass is deterministic, so a fault can be bisected.
        precision: The type that the file is to have. Weights are rounded last: to FLOAT the graph is
            converted here, and to FLOAT16 by the caller afterwards. Folds that would suffer are declined.
    """
    dropped_inputs = 0 if max_steps == 0 else drop_initializers_from_inputs(model)
    inline_functions(model)
    if precision == ir.DataType.FLOAT:
        convert_precision(model, precision)
    with same_interface(model), distinct_unknowns(model), np.errstate(all="ignore"):
        folder = _Folder(model, layer_paths, max_steps, precision)
        invalid = folder.invalid_layers()
        folder.run()
        uses = folder.uses()
    remove_leftovers(model)
    return FoldResult(uses, folder.steps, invalid, len(folder.merged), dropped_inputs)


def require_affine(site: Site, weights: WeightStore) -> None:
    """Raise `CannotFold` unless the layer is a fixed and finite scale and shift."""
    _affine_of_site(site, Rewrite(weights))


def plan_fold(site: Site, direction: Direction, weights: WeightStore) -> Rewrite:
    """Compute the weights that take one use of a layer, or raise `CannotFold`. The graph stays as it is."""
    rewrite = Rewrite(weights)
    affine = _affine_of_site(site, rewrite)
    first, result = site.nodes[0], site.nodes[-1].outputs[0]
    rewrite.bypasses[result] = [_source(site)]
    if direction == "backwards":
        propagate_backwards(first, data_index(first) or 0, affine, rewrite)
    else:
        propagate_forwards(result, affine, rewrite)
    rewrite.round()
    require_accuracy(rewrite, affine, output_moments(first, rewrite), backwards=direction == "backwards")
    return rewrite


class _Folder:
    def __init__(
        self,
        model: ir.Model,
        layer_paths: Collection[str],
        max_steps: int | None,
        precision: ir.DataType | None,
    ) -> None:
        self.steps: list[Step] = []
        self.merged: set[ir.Node] = set()
        self._model = model
        self._is_sorted = True
        self._max_steps = max_steps
        self._absorbers: dict[Site, list[ir.Node]] = {}
        self._successors: dict[ir.Node, list[ir.Node]] = {}

        # Names first: computing constants renames the tensors that they are read from.
        self._names = {node: node_name(node) for node in model.graph.all_nodes() if _has_weights(node)}
        needed, computed = needed_nodes(model), nodes_that_follow_inputs(model)
        # Weight standardisation also exports as a BatchNormalization, of the weights. It is no layer.
        sites = [
            site
            for site in batchnorm_nodes(model)
            if site.nodes[0] in computed or _is_layer(site, layer_paths)
        ]
        compute_constants(model, copy_shared=bool(sites or layer_paths), keep_narrow=precision is None)
        for site in sites:
            if _is_gone(site) and site.nodes[0] in needed and site.nodes[0] not in computed:
                self._absorbers[site] = []
        self._sites = sites + frozen_batchnorms(model, layer_paths)
        self._obstacles: dict[Site, dict[Direction | None, str]] = {site: {} for site in self._sites}
        self._names |= {node: site.name for site in self._sites for node in site.nodes}
        self._weights = WeightStore(model, precision)
        self._sites_by_end = {site.nodes[-1]: site for site in self._sites}

    def run(self) -> None:
        done = -1
        while done < len(self.steps):
            done = len(self.steps)
            for site in self._remaining():
                self._try_fold(site, "backwards")
            for node in list(self._model.graph.all_nodes()):
                self._try_merge(node)
            # A merge can open the way backwards, which is the better one: it needs no rule about padding.
            if done == len(self.steps):
                for site in self._remaining():
                    self._try_fold(site, "forwards")
        if not self._is_sorted:
            self._model.graph.sort()

    def invalid_layers(self) -> list[str]:
        names = []
        for site in self._remaining():
            try:
                require_affine(site, self._weights)
            except InvalidStatistics:
                names.append(site.name)
            except CannotFold:
                continue
        return list(dict.fromkeys(names))

    def uses(self) -> list[LayerUse]:
        return [
            LayerUse(site.name, site.class_name, site.channels, self._outcome(site)) for site in self._sites
        ]

    def _outcome(self, site: Site) -> Folded | NotFolded | Unused:
        if site in self._absorbers:
            return Folded(self._present_names(self._absorbers[site]))
        if _is_gone(site):
            return Unused()
        return NotFolded(self._obstacles[site])

    def _remaining(self) -> list[Site]:
        return [site for site in self._sites if not _is_gone(site)]

    def _is_finished(self) -> bool:
        return self._max_steps is not None and len(self.steps) >= self._max_steps

    def _try_fold(self, site: Site, direction: Direction) -> None:
        if self._is_finished():
            return
        side = None
        try:
            require_affine(site, self._weights)
            side = direction
            rewrite = plan_fold(site, direction, self._weights)
        except CannotFold as obstacle:
            self._decline(site, side, obstacle)
            return
        rewrite.commit()
        if direction == "backwards" or rewrite.absorbers:
            self._record(site, rewrite.absorbers)
            self._add_step(Step("fold", site.name, self._present_names(rewrite.absorbers)))
        else:
            self._add_step(Step("remove", site.name))

    def _try_merge(self, node: ir.Node) -> None:
        if self._is_finished() or node.graph is None or not (merge := plan_merge(node, self._weights)):
            return
        merge.rewrite.commit()
        if merge.take_over_shapes():
            self._is_sorted = False
        for gone in (each for each in merge.rewrite.nodes if each.graph is None):
            if gone in self._sites_by_end:
                self._record(self._sites_by_end[gone], [merge.host])
            elif operator(gone) == "Conv":
                self._successors[gone] = [merge.host]
                self.merged.discard(gone)
        self.merged.add(merge.host)
        self._add_step(Step("merge", into=self._present_names([merge.host])))

    def _decline(self, site: Site, direction: Direction | None, obstacle: CannotFold) -> None:
        if self._obstacles[site].get(direction) != str(obstacle):
            _logger.debug("Cannot fold %s %s: %s", site.name, direction or "at all", obstacle)
        self._obstacles[site][direction] = str(obstacle)

    def _add_step(self, step: Step) -> None:
        self.steps.append(step)
        _logger.debug("Step %d: %s", len(self.steps), step)

    def _record(self, site: Site, absorbers: list[ir.Node]) -> None:
        self._absorbers[site] = absorbers
        self._successors |= dict.fromkeys(site.nodes, absorbers)

    def _present_names(self, absorbers: list[ir.Node]) -> tuple[str, ...]:
        """Name the layers that hold the map now. What absorbed it may since have been folded or merged."""
        names, pending = [], absorbers[::-1]
        while pending:
            node = pending.pop()
            if node in self._successors:
                pending += self._successors[node][::-1]
            else:
                names.append(self._names.get(node) or node_name(node))
        return tuple(dict.fromkeys(names))


def _is_gone(site: Site) -> bool:
    return site.nodes[-1].graph is None


def _source(site: Site) -> ir.Value:
    first = site.nodes[0]
    return operand(first, data_index(first) or 0)


def _affine_of_site(site: Site, rewrite: Rewrite) -> Affine:
    source, result = _source(site), site.nodes[-1].outputs[0]
    shape = source.shape or result.shape
    if operator(site.nodes[0]) == "BatchNormalization":
        batchnorm_vectors(site.nodes[0], rewrite)  # A fault of its own is the better explanation.
    if shape is None or len(shape) < 2:
        raise CannotFold("the graph does not tell which axes its input has")
    affine = reduce(Affine.then, (affine_of(node, len(shape), rewrite) for node in site.nodes))
    if operator(site.nodes[0]) != "BatchNormalization" and (
        affine.ndim != len(shape) or any(shape[axis] == 1 for axis in affine.axes)
    ):
        raise CannotFold("it spreads its input over more channels")
    return affine


def _has_weights(node: ir.Node) -> bool:
    return operator(node) in WEIGHTED


def _is_layer(site: Site, layer_paths: Collection[str]) -> bool:
    node = site.nodes[0]
    return module_path(node) in layer_paths or is_constant(node.inputs[3])
