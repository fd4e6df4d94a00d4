"""`sbnconv.convert`, on a model in memory."""

import warnings
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from sbnconv._convert.plan import ConversionPlan, make_plan, names_of
from sbnconv._errors import SbnconvError
from sbnconv._layers import (
    Goal,
    Layer,
    LayerPatterns,
    Usage,
    add_missing_defaults,
    apply_changes,
    check_goal,
    find_modules,
    is_module,
    layers_among,
    parse_target,
    reversal,
)
from sbnconv._source import Call, as_call
from sbnconv._text import count

if TYPE_CHECKING:
    import torch

Model = TypeVar("Model", bound="torch.nn.Module")


class _Default(str):
    """Reads as "plus", but lets a layer that is already in clamp mode stay there."""

    __slots__ = ()


_PLUS: Any = _Default("plus")


def convert(
    model: Model,
    to: Literal["sync", "plain", "torch-sync", "same"] = "sync",
    process_group: Any = None,
    include: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    eps_mode: Literal["plus", "clamp"] = _PLUS,
    example_inputs: Any = None,
    *,
    freeze: str | Iterable[str] | bool | None = None,
) -> Model:
    """Change the class of every BatchNorm layer of `model`, in place, and return `model`.

    The layers stay the same objects, so parameters, hooks, flags, sharing and optimizers are untouched.
    One warning names any layer that had to stay as it was, or that loses something, such as being
    frozen, and says where training will differ. After an error nothing has changed.

    Args:
        to: "sync" for the layers of `sbnconv.nn`, "plain" for `torch.nn.BatchNorm1d/2d/3d`,
            "torch-sync" for `torch.nn.SyncBatchNorm`, or "same" to change no class.
        process_group: The ranks that share statistics, as a ProcessGroup or a 1-D DeviceMesh. By default a
            layer keeps its own, or uses all.
        include, exclude: Globs for the names of layers, or of modules that contain them.
        eps_mode: "clamp" trains as Synchronized-BatchNorm-PyTorch did.
        example_inputs: A tensor, a tuple of arguments or a dict of keyword arguments. The model is run on
            it, without lasting effect, if a layer's class does not say whether it is 1d, 2d or 3d.
        freeze: Globs for the layers that are to use their running statistics, and never update them,
            whatever `train()` says. True freezes every layer that `include` and `exclude` select, and False
            unfreezes those. Parameters keep their `requires_grad`.

    Raises:
        SbnconvError: A pattern matches nothing, `freeze` can freeze nothing, or "plain"
            needs `example_inputs`.
    """
    if not is_module(model):
        raise SbnconvError(
            f"convert takes a torch.nn.Module, not {type(model).__name__}. A state_dict needs no converting: "
            "it loads into either kind of layer. For a file, use the `sbnconv convert` command."
        )
    if process_group is not None:
        from sbnconv._sync import check_group

        process_group = check_group(process_group)
    goal = Goal(parse_target(to), process_group, None if eps_mode is _PLUS else eps_mode)
    patterns = LayerPatterns.of(include, exclude, freeze)
    check_goal(goal, freezes=bool(patterns.freeze))
    call = None if example_inputs is None else as_call(example_inputs)
    plan = plan_live(model, goal, patterns, call)
    # Before applying, so that under `-W error` the model is left whole.
    if warning := _warning(plan):
        warnings.warn(warning, stacklevel=2)
    plan.apply()
    add_missing_defaults(find_modules({"": model}))
    return model


def convert_reversibly(model: "torch.nn.Module") -> Callable[[], None]:
    """As `convert(model)`. Returns a function that gives each layer the class and settings that it had."""
    plan = plan_live(model, Goal("sync"), LayerPatterns(), None)
    if warning := _warning(plan):
        warnings.warn(warning, stacklevel=2)
    reversals = [reversal(change) for change in plan.changes]
    plan.apply()
    return lambda: apply_changes(reversals)


def plan_live(
    model: "torch.nn.Module",
    goal: Goal,
    patterns: LayerPatterns,
    call: Call | None,
) -> ConversionPlan:
    """The plan for a model in memory. `call` holds the arguments to run it on, should that be needed."""

    def probe(layers: list[Layer]) -> dict[Layer, Usage]:
        from sbnconv._convert.probe import observe

        assert call is not None
        return dict(zip(layers, observe(model, [layer.module for layer in layers], *call), strict=True))

    found = find_modules({"": model})
    return make_plan(layers_among(found), found, goal, patterns, probe if call else None)


def _warning(plan: ConversionPlan) -> str | None:
    if not plan.decisions:
        return "sbnconv.convert converted nothing: the model has no BatchNorm layers."
    lines = []
    if surprises := plan.surprises:
        outcome = "kept" if plan.changes else "converted nothing, and kept"
        lines.append(f"sbnconv.convert {outcome} {count(sum(map(len, surprises.values())), 'layer')}:")
        lines += _listed(surprises)
    if plan.shortfalls:
        lines.append("Check these layers after sbnconv.convert:")
        lines += _listed(plan.shortfalls)
    return "\n".join([*lines, *plan.training_notes()]) or None


def _listed(layers_by_reason: dict[str, list[Layer]]) -> list[str]:
    return [f"  {', '.join(names_of(layers))}: {reason}" for reason, layers in layers_by_reason.items()]
