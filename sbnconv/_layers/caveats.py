"""How a layer differs once it has been converted. Ask before the change is applied."""

from sbnconv._caller import option
from sbnconv._layers.changes import Change
from sbnconv._layers.goal import Goal
from sbnconv._layers.layers import Layer
from sbnconv._layers.obstacles import Usage, fuses_2d_only


def losses(layer: Layer, change: Change, goal: Goal, usage: Usage | None) -> list[str]:
    """What the layer could do and its new class cannot. Each is a clause about that one layer."""
    lost = []
    if "frozen" in change.drop and layer.attributes.get("frozen") and goal.frozen is None:
        lost.append(
            "it is no longer frozen, as only the bundled layers can be; keep it in eval() to hold its "
            "statistics in training"
        )
    if goal.to == "plain" and layer.takes_any_ndim and change.target and not (usage and usage.ndims):
        lost.append(
            "it took input with any number of dimensions, and a plain class does not; "
            f"{option('--input', 'example_inputs')} chooses 1d, 2d or 3d by its input instead of its name"
        )
    return lost


def training_notes(layer: Layer, change: Change, goal: Goal) -> list[str]:
    """Where training will differ. Each is a sentence that holds for every layer of the kind."""
    family, attributes = layer.family, layer.attributes
    if family is None or change.keeps_class:
        return []
    clamp = option("--eps-mode clamp", 'eps_mode="clamp"')
    notes = [family.caveat] if family.caveat and goal.to != "plain" else []
    if family.clamps and goal.to == "sync" and goal.eps_mode is None:
        notes.append(
            f"In parallel training {family.package} divided by sqrt(max(var, eps)); these layers use "
            f"sqrt(var + eps). Pass {clamp} to train as before. Eval is unchanged."
        )
    if (family.clamps or attributes.get("eps_mode") == "clamp") and goal.to != "sync":
        notes.append(
            "Training will divide by sqrt(var + eps), not sqrt(max(var, eps)): only the bundled layers "
            f"have {clamp}. Eval is unchanged."
        )
    if "global_sync" in family.machinery and attributes.get("global_sync") is False and goal.to != "plain":
        notes.append(
            f"{family.package} shared statistics among num_sync_devices ranks, and now all ranks share them. "
            "For groups, call sbnconv.convert(model, process_group=sbnconv.nn.make_process_group(size))."
        )
    return notes


def other_notes(layer: Layer, change: Change, goal: Goal) -> list[str]:
    """What else to know about a converted file, although it computes what it did."""
    family, notes = layer.family, []
    if (
        family
        and change.target
        and goal.to == "sync"
        and layer.attributes.get("fuse_relu")
        and fuses_2d_only(layer, family)
    ):
        notes.append(
            f"Without channel_last, {family.package} applied fuse_relu only to input with two dimensions. "
            "The converted layers do the same."
        )
    if (change.target or "").startswith("timm."):
        notes.append("Layers with an activation become timm's classes, so loading them needs timm.")
    return notes
