"""Decides everything about a conversion before anything is changed. Live models and files share it."""

import logging
from collections.abc import Callable, Iterator, Mapping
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
    depends_on_input,
    family_of,
    follow_layers,
    usage_from_names,
)
from sbnconv._question import Question, Unknown
from sbnconv._report import LayerReport, Note
from sbnconv._text import count, listing

_logger = logging.getLogger(__name__)

Decision = Change | Kept
# Runs the model, and says how these layers were called.
Probe = Callable[[list[Layer]], Mapping[Layer, Usage]]

_WEIGHTS_ONLY = "only its weights are in the file"
_PROGRAM = "it is part of a TorchScript or exported program; convert the model before saving it that way"
_UNREGISTERED = "it is held in a plain attribute, list or dict, so it is not a submodule of the model"


@dataclass(frozen=True)
class ConversionPlan:
    """What will happen to every layer, and to the wrappers that must change with them."""

    goal: Goal
    decisions: dict[Layer, Decision]
    wrappers: dict[FoundModule, Change]
    # Layers that lose something, or that cannot be frozen as asked, under a clause that says what.
    shortfalls: dict[str, list[Layer]]

    @property
    def changes(self) -> list[Change]:
        layers = [decision for decision in self.decisions.values() if isinstance(decision, Change)]
        return [*layers, *self.wrappers.values()]

    def apply(self) -> None:
        apply_changes(self.changes)

    def reports(self) -> list[LayerReport]:
        return [
            layer.report("kept" if isinstance(decision, Kept) else "converted", _outcome(decision))
            for layer, decision in self.decisions.items()
        ]

    def notes(self) -> list[Note]:
        """Say what the layers lose, and where training will differ. Call it before `apply`."""
        notes = [
            Note("layer-differs", f"{', '.join(names_of(layers))}: {why}.")
            for why, layers in self.shortfalls.items()
        ]
        notes += [
            Note("wrapper-converted", f"DataParallel becomes {each.target}.")
            for each in self.wrappers.values()
        ]
        for layer, decision in self.decisions.items():
            if isinstance(decision, Change) and not decision.keeps_class:
                notes += _training_notes(layer, self.goal)
        return list(dict.fromkeys(notes))


def make_plan(
    layers: list[Layer], found: list[FoundModule], goal: Goal, patterns: LayerPatterns, probe: Probe | None
) -> ConversionPlan:
    """Decide what happens to each layer and wrapper.

    Args:
        layers: Every layer of the models, whether or not `patterns` select it.
        found: Every module of those models.
        goal: What the layers are to become.
        patterns: Which of them, and which are to be frozen.
        probe: Runs the models, if there is an example input. It is called only if that would help.
    """
    if goal.to != "sync":
        goal = replace(goal, eps_mode=None)
    left_out, frozen = patterns.left_out(layers), patterns.frozen(layers)
    goals = dict.fromkeys(layers, goal)
    for layer, wanted in frozen.items():
        if layer.has_statistics or not wanted:
            goals[layer] = replace(goal, frozen=wanted)
    usage = dict.fromkeys(layers, Usage())
    chosen = (layer for layer in layers if layer.module is not None and layer not in left_out)
    unsure = [layer for layer in chosen if layer.registered and depends_on_input(layer, goal)]
    if unsure and probe:
        _logger.info("Running the model, to see the input of %s", count(len(unsure), "layer"))
        usage |= probe(unsure)
    unseen = [layer for layer in unsure if goal.to == "plain" and not usage[layer].ndims]
    presumed = usage | usage_from_names(unseen, found) if unseen else usage
    decisions = {
        layer: _decide(layer, goals[layer], presumed[layer], left_out.get(layer)) for layer in layers
    }
    if not probe:
        _ask_for_input(decisions)
    shortfalls = _not_frozen([layer for layer, wanted in frozen.items() if wanted], decisions)
    for layer, decision in decisions.items():
        _logger.debug("%s (%s): %s", layer.name, layer.class_name, _outcome(decision))
        if isinstance(decision, Change):
            for clause in _losses(layer, decision, goals[layer], usage[layer]):
                shortfalls.setdefault(clause, []).append(layer)
    wrappers = {} if goal.to == "same" else follow_layers(found, _resulting_families(decisions), goal.to)
    return ConversionPlan(goal, decisions, wrappers, shortfalls)


def names_of(layers: list[Layer]) -> list[str]:
    return [layer.name or "the model itself" for layer in layers]


def _decide(layer: Layer, goal: Goal, usage: Usage, left_out: str | None) -> Decision:
    if layer.module is None:
        return Kept(_PROGRAM if layer.class_name else _WEIGHTS_ONLY)
    if left_out:
        return Kept(left_out, expected=True)
    decision = decide(layer, goal, usage)
    is_settled = isinstance(decision, Kept) and not depends_on_input(layer, goal)
    return decision if layer.registered or is_settled else Kept(_UNREGISTERED)


def _ask_for_input(decisions: dict[Layer, Decision]) -> None:
    kept = {layer: each for layer, each in decisions.items() if isinstance(each, Kept) and each.needs_input}
    if kept:
        reason = (
            f"It matters for {count(len(kept), 'layer')} ({listing(names_of(list(kept)))}): "
            f"{next(iter(kept.values())).reason}. "
            f"Give {option('a shape like 1x3x224x224', 'that, or example_inputs')}."
        )
        raise Question([Unknown("--input", None, reason)])


def _losses(layer: Layer, change: Change, goal: Goal, usage: Usage) -> Iterator[str]:
    """Say, in clauses about this one layer, what it could do and its new class cannot."""
    if "frozen" in change.drop and layer.attributes.get("frozen") and goal.frozen is None:
        yield (
            "it is no longer frozen, as only the bundled layers can be; keep it in eval() to hold its "
            "statistics in training"
        )
    if goal.to == "plain" and layer.takes_any_ndim and change.target and not usage.ndims:
        yield (
            "it took input with any number of dimensions, and a plain class does not; "
            f"{option('--input', 'example_inputs')} chooses 1d, 2d or 3d by its input instead of its name"
        )


def _training_notes(layer: Layer, goal: Goal) -> Iterator[Note]:
    """Say where training will differ, in sentences that hold for every layer of the kind."""
    family, clamp = layer.family, option("--eps-mode clamp", 'eps_mode="clamp"')
    assert family is not None
    if family.training_note and goal.to != "plain":
        yield Note("training-differs", family.training_note)
    if family.clamps and goal.to == "sync" and goal.eps_mode is None:
        yield Note(
            "eps-mode",
            f"In parallel training {family.package} divided by sqrt(max(var, eps)); these layers use "
            f"sqrt(var + eps). Pass {clamp} to train as before. Eval is unchanged.",
        )
    if (family.clamps or layer.attributes.get("eps_mode") == "clamp") and goal.to != "sync":
        yield Note(
            "eps-mode",
            "Training will divide by sqrt(var + eps), not sqrt(max(var, eps)): only the bundled layers "
            f"have {clamp}. Eval is unchanged.",
        )


def _not_frozen(wanted: list[Layer], decisions: dict[Layer, Decision]) -> dict[str, list[Layer]]:
    """Group those of `wanted` that will not be frozen by the reason. If that is all, it is an error."""
    failed: dict[str, list[Layer]] = {}
    for layer in wanted:
        if reason := _why_not_frozen(layer, decisions[layer]):
            failed.setdefault(f"it cannot be frozen, because {reason}", []).append(layer)
    if wanted and sum(map(len, failed.values())) == len(wanted):
        reasons = (f"{listing(names_of(layers))}: {clause}." for clause, layers in failed.items())
        raise SbnconvError(" ".join([f"{option('--freeze', 'freeze')} would freeze nothing.", *reasons]))
    return failed


def _why_not_frozen(layer: Layer, decision: Decision) -> str | None:
    if layer.module is None:
        return f"the file has no class for it; pass {option('--model', 'model')}"
    if not layer.has_statistics:
        return "it has no running statistics to use"
    if layer.is_frozen or (isinstance(decision, Change) and decision.assign.get("frozen")):
        return None
    return f"only the bundled layers can be, and it is kept ({_outcome(decision)})"


def _outcome(decision: Decision) -> str:
    if isinstance(decision, Kept):
        return decision.reason
    if "frozen" in decision.assign:
        return f"to {decision.class_name}, {'frozen' if decision.assign['frozen'] else 'not frozen'}"
    return f"to {decision.class_name}"


def _resulting_families(decisions: dict[Layer, Decision]) -> dict[Layer, Family]:
    families = {}
    for layer, decision in decisions.items():
        family = layer.family
        if isinstance(decision, Change) and not decision.keeps_class:
            family = family_of(decision.target or "")
        if family and layer.module is not None:
            families[layer] = family
    return families
