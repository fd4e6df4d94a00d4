"""Decides everything about a conversion before anything is changed. Live models and files share it."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from sbnconv._caller import option
from sbnconv._errors import SbnconvError
from sbnconv._layers import (
    Change,
    Family,
    FoundModule,
    Goal,
    Kept,
    Layer,
    LayerPatterns,
    Usage,
    apply_changes,
    decide,
    family_of,
    follow_layers,
)
from sbnconv._report import LayerReport
from sbnconv._text import count, listing

_logger = logging.getLogger(__name__)

Decision = Change | Kept
# Runs the model, and says how these layers were called.
Probe = Callable[[list[Layer]], Mapping[Layer, Usage]]

_WEIGHTS_ONLY = "only its weights are in the file, and they load into either kind of layer"
_PROGRAM = "it is part of a TorchScript or exported program; convert the model before saving it that way"
_UNREGISTERED = "it is held in a plain attribute, list or dict, so it is not a submodule of the model"


@dataclass(frozen=True)
class ConversionPlan:
    """What will happen to every layer, and to the wrappers that must change with them."""

    goal: Goal
    decisions: dict[Layer, Decision]
    wrappers: dict[FoundModule, Change]

    @property
    def changes(self) -> list[Change]:
        layers = [decision for decision in self.decisions.values() if isinstance(decision, Change)]
        return [*layers, *self.wrappers.values()]

    @property
    def surprises(self) -> dict[Layer, Kept]:
        """The layers that were asked for and stay as they are."""
        return {
            layer: decision
            for layer, decision in self.decisions.items()
            if isinstance(decision, Kept) and not decision.expected
        }

    def apply(self) -> None:
        apply_changes(self.changes)

    def reports(self) -> list[LayerReport]:
        return [
            layer.report("kept" if isinstance(decision, Kept) else "converted", _outcome(decision))
            for layer, decision in self.decisions.items()
        ]

    def notes(self) -> list[str]:
        """Where training will differ. Call it before `apply`."""
        notes = []
        for found, change in self.wrappers.items():
            wrapper = f"wrapper {found.name}" if found.name else "wrapper"
            notes.append(f"The DataParallel {wrapper} becomes {change.target}.")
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
    """Refuse a goal that is misspelt or contradicts itself."""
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
    """Decide what happens to each layer and wrapper.

    Args:
        layers: Every layer of the models, whether or not `patterns` select it.
        found: Every module of those models.
        goal: What the layers are to become.
        patterns: Which of them.
        probe: Runs the models, if there is an example input. It is called only if that would help.
    """
    if goal.to != "sync":
        goal = replace(goal, eps_mode=None)
    left_out = patterns.left_out(layers)
    decisions = {layer: _before_running(layer, goal, left_out.get(layer)) for layer in layers}
    undecided = [layer for layer, decision in decisions.items() if _running_would_help(layer, decision, goal)]
    if undecided and probe:
        _logger.info("Running the model, to see the input of %s", count(len(undecided), "layer"))
        usage = probe(undecided)
        decisions |= {layer: decide(layer, goal, usage[layer]) for layer in undecided}
    else:
        _refuse_to_guess(decisions)
    for layer, decision in decisions.items():
        _logger.debug("%s (%s): %s", layer.name, layer.class_name, _outcome(decision))
    return ConversionPlan(goal, decisions, follow_layers(found, _resulting_families(decisions), goal.to))


def _refuse_to_guess(decisions: dict[Layer, Decision]) -> None:
    names = [
        layer.name or "the model"
        for layer, decision in decisions.items()
        if isinstance(decision, Kept) and decision.needs_dims
    ]
    if names:
        raise SbnconvError(
            f"the class of {count(len(names), 'layer')} ({listing(names)}) does not say 1d, 2d or 3d, and a "
            "guess could break the model. Give an example of the model's input: "
            f"{option('--input 1x3x224x224', 'example_inputs=torch.randn(1, 3, 224, 224)')}."
        )


def _outcome(decision: Decision) -> str:
    return decision.reason if isinstance(decision, Kept) else f"to {decision.class_name}"


def _before_running(layer: Layer, goal: Goal, left_out: str | None) -> Decision:
    if layer.module is None:
        return Kept(_PROGRAM if layer.class_name else _WEIGHTS_ONLY)
    if left_out:
        return Kept(left_out, expected=True)
    decision = decide(layer, goal)
    settled = isinstance(decision, Kept) and not decision.needs_dims
    return decision if layer.registered or settled else Kept(_UNREGISTERED)


def _running_would_help(layer: Layer, decision: Decision, goal: Goal) -> bool:
    if isinstance(decision, Kept):
        return decision.needs_dims
    return layer.family is not None and layer.family.spatial_dims is None and layer.family.kind != goal.to


def _resulting_families(decisions: dict[Layer, Decision]) -> dict[Layer, Family]:
    families = {}
    for layer, decision in decisions.items():
        family = family_of(decision.target or "") if isinstance(decision, Change) else layer.family
        if family and layer.module is not None:
            families[layer] = family
    return families
