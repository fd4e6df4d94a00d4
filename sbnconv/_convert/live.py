"""`sbnconv.convert`, on a model in memory."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from sbnconv._convert.plan import ConversionPlan, make_plan, names_of
from sbnconv._errors import CannotRun, SbnconvError
from sbnconv._layers import (
    Goal,
    Kept,
    Layer,
    LayerPatterns,
    Usage,
    add_missing_defaults,
    apply_changes,
    check_goal,
    find_layers,
    find_modules,
    is_module,
    layers_among,
    parse_target,
    reversal,
    unwrap,
)
from sbnconv._source import Source, as_call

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
    inputs: str | Sequence[str] | None = None,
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
        inputs: Shapes as `--input` takes them, such as "1x3x224x224", in place of `example_inputs`.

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
    plan = plan_live(model, Source.of(model, inputs=inputs, example=example_inputs), goal, patterns)
    _warn(plan)
    plan.apply()
    add_missing_defaults(find_modules({"": model}))
    return model


def convert_reversibly(model: "torch.nn.Module") -> Callable[[], None]:
    """Convert to sync, and return a function that gives each layer the class and settings that it had."""
    plan = plan_live(model, Source(model), Goal("sync"), LayerPatterns())
    _warn(plan)
    reversals = [reversal(change) for change in plan.changes]
    plan.apply()
    return lambda: apply_changes(reversals)


def plan_live(
    model: "torch.nn.Module", source: Source, goal: Goal, patterns: LayerPatterns
) -> ConversionPlan:
    """Plan for a model in memory. It is run on the inputs that `source` gives, should that be needed."""

    def probe(layers: list[Layer]) -> dict[Layer, Usage]:
        return observe(model, source, {layer.module: layer for layer in layers})

    found = find_modules({"": model})
    has_inputs = source.example is not None or source.inputs
    return make_plan(layers_among(found), found, goal, patterns, probe if has_inputs else None)


def observe(model: "torch.nn.Module", source: Source, layers: dict[Any, Layer]) -> dict[Layer, Usage]:
    """Run `model`, and say how each layer is called. `layers` are given by their live modules."""
    import torch

    from sbnconv._inputs import open_inputs
    from sbnconv._runtime.torch_runner import TorchRunner

    usage = dict.fromkeys(layers.values(), Usage())

    def record(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
        seen = usage[layers[module]]
        usage[layers[module]] = Usage(seen.ndims | {tensors[0].dim()}, seen.residual or len(tensors) > 1)

    example = None if source.example is None else as_call(source.example)
    with TorchRunner(unwrap(model), example, is_owned=source.path is not None).opened() as runner:
        batch = open_inputs(source, runner).example
        for module in layers:  # Closing the runner removes these.
            module.register_forward_pre_hook(record, with_kwargs=True)
        try:
            runner.result(batch)
        except CannotRun as error:
            raise SbnconvError(
                f"the model does not run on the example input ({error}). Check its shape."
            ) from error
        if not all(seen.ndims for seen in usage.values()):
            # Auxiliary heads run only in training. The norms stay in eval, so that nothing communicates.
            norms = {layer.module for layer in find_layers({"": model})}
            for module in runner.module.modules():
                module.training = module not in norms
            with suppress(CannotRun):  # Training may want targets. What was reached by then still counts.
                runner.result(batch)
    return usage


def _warn(plan: ConversionPlan) -> None:
    """Name each layer that was kept unasked, or that changes. Before applying, so that `-W error` is safe."""
    kept: dict[str, list[Layer]] = {}
    for layer, decision in plan.decisions.items():
        if isinstance(decision, Kept) and not decision.expected:
            kept.setdefault(decision.reason, []).append(layer)
    lines = [f"Kept {', '.join(names_of(layers))}: {reason}." for reason, layers in kept.items()]
    lines += [note for note in plan.notes() if note.code != "wrapper-converted"]
    lines += [] if plan.decisions else ["The model has no BatchNorm layers."]
    if lines:
        lead = "After sbnconv.convert:" if plan.changes else "sbnconv.convert converted nothing."
        warnings.warn("\n  ".join([lead, *lines]), stacklevel=3)
