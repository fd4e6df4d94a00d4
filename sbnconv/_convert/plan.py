"""Decides everything about a conversion before anything is changed. Live models and files share it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from sbnconv._caller import option
from sbnconv._checkpoint import Global
from sbnconv._errors import SbnconvError
from sbnconv._layers import (
    DATA_PARALLEL,
    SYNC_DATA_PARALLEL,
    Change,
    Family,
    FoundModule,
    Goal,
    Kept,
    Layer,
    LayerPatterns,
    Usage,
    apply_changes,
    class_name,
    decide,
    family_of,
    wrapper_of,
)
from sbnconv._report import LayerReport
from sbnconv._text import count, listing

# Runs the model, and says how these layers were called.
Probe = Callable[[list[Layer]], Mapping[Layer, Usage]]

WEIGHTS_ONLY = "only its weights are in the file, and they load into either kind of layer"
_PROGRAM = "it is part of a TorchScript or exported program; convert the model before saving it that way"
_UNREGISTERED = "it is held in a plain attribute, list or dict, so it is not a submodule of the model"


@dataclass(frozen=True)
class ConversionPlan:
    goal: Goal
    decisions: dict[Layer, Change | Kept]
    wrappers: dict[FoundModule, Change]

    @property
    def changes(self) -> list[Change]:
        layers = [decision for decision in self.decisions.values() if isinstance(decision, Change)]
        return [*layers, *self.wrappers.values()]

    @property
    def surprises(self) -> dict[Layer, Kept]:
        """The layers that were asked for and stay as they are."""
        return {layer: d for layer, d in self.decisions.items() if isinstance(d, Kept) and not d.expected}

    def apply(self) -> None:
        apply_changes(self.changes)

    def reports(self) -> list[LayerReport]:
        return [
            layer.report("kept", d.reason) if isinstance(d, Kept) else layer.report("converted", _describe(d))
            for layer, d in self.decisions.items()
        ]

    def notes(self) -> list[str]:
        """Where training will differ. Call it before `apply`."""
        notes = [
            f"The DataParallel wrapper{f' {found.name}' if found.name else ''} becomes {change.target}."
            for found, change in self.wrappers.items()
        ]
        for layer, decision in self.decisions.items():
            if isinstance(decision, Change) and layer.family:
                notes += self._caveats(layer, layer.family, decision)
        return list(dict.fromkeys(notes))

    def _caveats(self, layer: Layer, family: Family, change: Change) -> list[str]:
        notes = [family.caveat] if family.caveat and self.goal.to != "plain" else []
        if family.clamps and self.goal.to == "sync" and self.goal.eps_mode is None:
            notes.append(
                f"In parallel training {family.package} divided by sqrt(max(var, eps)); these layers use "
                "sqrt(var + eps). Pass --eps-mode clamp to train as before. Eval is unchanged."
            )
        if (family.clamps or layer.attributes.get("eps_mode") == "clamp") and self.goal.to != "sync":
            notes.append(
                "Training will divide by sqrt(var + eps), not sqrt(max(var, eps)): only the bundled layers "
                "have --eps-mode clamp. Eval is unchanged."
            )
        if (change.target or "").startswith("timm."):
            notes.append("Layers with an activation become timm's classes, so loading them needs timm.")
        return notes


def check_goal(goal: Goal) -> None:
    if goal.to not in ("sync", "plain", "torch-sync"):
        raise SbnconvError(f"cannot convert to {goal.to!r}. Choose sync, plain or torch-sync.")
    if goal.eps_mode not in (None, "plus", "clamp"):
        raise SbnconvError(f"{goal.eps_mode!r} is not an eps mode. Choose plus or clamp.")
    if goal.eps_mode == "clamp" and goal.to != "sync":
        raise SbnconvError(f"only the bundled layers have the eps mode clamp. Leave it out for {goal.to}.")
    if goal.process_group is not None and goal.to == "plain":
        raise SbnconvError("plain layers have no process group. Leave process_group out.")


def make_plan(
    layers: list[Layer], found: list[FoundModule], goal: Goal, patterns: LayerPatterns, probe: Probe | None
) -> ConversionPlan:
    """`found` holds every module of the models that `layers` are in."""
    if goal.to != "sync":
        goal = Goal(goal.to, goal.process_group)
    left_out = patterns.left_out(layers)
    decisions = {layer: _before_running(layer, goal, left_out.get(layer)) for layer in layers}
    undecided = [layer for layer, decision in decisions.items() if _running_would_help(layer, decision, goal)]
    if undecided and probe:
        usage = probe(undecided)
        decisions |= {layer: decide(layer, goal, usage[layer]) for layer in undecided}
    elif needy := [
        layer.name or "the model" for layer, d in decisions.items() if isinstance(d, Kept) and d.needs_dims
    ]:
        raise SbnconvError(
            f"the class of {count(len(needy), 'layer')} ({listing(needy)}) does not say 1d, 2d or 3d, and a "
            "guess could break the model. Give an example of the model's input: "
            f"{option('--input 1x3x224x224', 'example_inputs=torch.randn(1, 3, 224, 224)')}."
        )
    return ConversionPlan(goal, decisions, _wrapper_changes(found, decisions, goal))


def _before_running(layer: Layer, goal: Goal, left_out: str | None) -> Change | Kept:
    if layer.module is None:
        return Kept(_PROGRAM if layer.class_name else WEIGHTS_ONLY)
    if left_out:
        return Kept(left_out, expected=True)
    decision = decide(layer, goal)
    settled = isinstance(decision, Kept) and not decision.needs_dims
    return decision if layer.registered or settled else Kept(_UNREGISTERED)


def _running_would_help(layer: Layer, decision: Change | Kept, goal: Goal) -> bool:
    if isinstance(decision, Kept):
        return decision.needs_dims
    return layer.family is not None and layer.family.spatial_dims is None and layer.family.kind != goal.to


def _wrapper_changes(
    found: list[FoundModule], decisions: dict[Layer, Change | Kept], goal: Goal
) -> dict[FoundModule, Change]:
    """A DataParallel follows the layers inside it, which synchronise only under their own kind."""
    known = {each: wrapper_of(class_name(each.module)) for each in found if each.registered}
    wrappers = {each: wrapper for each, wrapper in known.items() if wrapper and wrapper.replicates}
    if not wrappers:
        return {}
    inside: dict[str, set[Family]] = {each.name: set() for each in wrappers}
    for layer, decision in decisions.items():
        family = family_of(decision.target or "") if isinstance(decision, Change) else layer.family
        if family and layer.module is not None:
            for name in inside.keys() & set(_ancestors(layer)):
                inside[name].add(family)
    changes = {}
    for each, wrapper in wrappers.items():
        families = inside[each.name]
        if wrapper.package and any(family.package == wrapper.package for family in families):
            continue
        synchronised = any(family.kind == "sync" for family in families)
        target = SYNC_DATA_PARALLEL if synchronised else DATA_PARALLEL
        if target != class_name(each.module) and (wrapper.package or synchronised == (goal.to == "sync")):
            changes[each] = Change(each.module, target)
    return changes


def _ancestors(layer: Layer) -> Iterator[str]:
    for name in map(str, layer.places):
        while name:
            name = name.rpartition(".")[0]
            yield name


def _describe(change: Change) -> str:
    if change.target:
        return f"to {change.target}"
    own: Any = change.subclass
    return f"to {own if isinstance(own, Global) else f'{own.__module__}.{own.__qualname__}'}"
