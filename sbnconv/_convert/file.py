"""Converts a file as a tree, without torch and without running it."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from sbnconv._checkpoint import (
    Checkpoint,
    WeightSet,
    count_devices,
    find_weight_sets,
    move_tensors,
    output_format,
    read_checkpoint,
    select,
    strip_prefixes,
    write_checkpoint,
)
from sbnconv._checkpoint.modules import COMPILED
from sbnconv._convert.plan import Plan, make_plan
from sbnconv._convert.request import Request
from sbnconv._errors import SbnconvError
from sbnconv._layers import FoundModule, Layer, find_modules, layers_in_file, wrapper_of
from sbnconv._layers.modules import attributes, class_name, wrapped_child
from sbnconv._layers.targets import Usage, replace_foreign_classes
from sbnconv._report import FileReport, Report
from sbnconv._text import count, listing


def rewrite_file(request: Request) -> Report:
    checkpoint = read_checkpoint(request.path)
    report = Report(
        command="convert",
        input=FileReport(str(request.path), checkpoint.format),
        devices=count_devices(checkpoint.root),
    )
    sets = select(find_weight_sets(checkpoint.root), request.load.key)
    models = {found.name: found.node for found in sets if found.kind == "model"}
    found = find_modules(models)
    substitutes = _prefix_wrappers(models.values(), found) if request.strip_prefix else {}
    found = [each for each in found if each.module not in substitutes]
    layers = layers_in_file(checkpoint, sets)

    def probe(unranked: list[Layer]) -> dict[Layer, Usage]:
        return _run_models(request, unranked)

    plan = make_plan(layers, found, request.goal, request.selection, probe if request.inputs else None)
    report.layers, report.notes = plan.reports(), plan.notes()
    plan.apply()
    if any(layer.module is None for layer in layers):
        report.notes += _ways_on(plan)
    if request.strip_prefix:
        report.notes += _strip(sets, len(substitutes))
    if models and (packages := replace_foreign_classes(checkpoint.root, request.goal.to, substitutes)):
        report.notes.append(f"Loading the file still needs {listing(packages)}, for what was kept.")
    if request.device:
        _move(checkpoint, found, request.device, report.notes)
    if plan.changes or request.output or request.strip_prefix or request.device:
        _write(request, checkpoint, substitutes, report)
    return report


def _run_models(request: Request, layers: list[Layer]) -> dict[Layer, Usage]:
    """Load each model that has one of `layers`, from a tree of its own since loading alters it."""
    from sbnconv._convert.probe import observe
    from sbnconv._load import example_tensors
    from sbnconv._load.pickled import load_pickled

    usage: dict[Layer, Usage] = {}
    for root in dict.fromkeys(layer.places[0].root for layer in layers):
        own = [layer for layer in layers if layer.places[0].root == root]
        sets = find_weight_sets(read_checkpoint(request.path).root)
        node = next(found.node for found in sets if found.kind == "model" and found.name == root)
        model, live = load_pickled(node, trust=request.load.trust)
        args, kwargs = example_tensors(model, request.inputs)
        seen = observe(model, [live[layer.places[0].path] for layer in own], args, kwargs)
        usage |= zip(own, seen, strict=True)
    return usage


def _ways_on(plan: Plan) -> list[str]:
    to = "" if plan.goal.to == "sync" else f', to="{plan.goal.to}"'
    build = "--model torchvision:resnet50, timm:resnet18 or my_models.py:build"
    return [
        "Weights do not record a layer's class, so there is none to change. They already load into "
        "BatchNorm and SyncBatchNorm alike.",
        f"In your training script, one line converts the model: model = sbnconv.convert(model{to})",
        f"To save a whole converted model, say how to build it: {build}",
    ]


def _prefix_wrappers(models: Iterable[Any], found: list[FoundModule]) -> dict[Any, Any]:
    """In a whole model a prefix is a wrapper. Gives the child that takes each one's place."""
    inside = {}
    for module in models:
        while module not in inside and (child := wrapped_child(module)) is not None:
            inside[module] = child
            module = child
    compiled = (each.module for each in found if class_name(each.module) == COMPILED)
    return inside | {module: child for module in compiled if (child := wrapped_child(module)) is not None}


def _strip(sets: list[WeightSet], wrappers_removed: int) -> list[str]:
    notes = []
    if renamed := sum(strip_prefixes(weights) for weights in sets if weights.kind == "state_dict"):
        notes.append(f"Took the wrapper prefix off {count(renamed, 'key')}.")
    if wrappers_removed:
        notes.append(f"Removed {count(wrappers_removed, 'wrapper')}, leaving the model inside.")
    return notes or ["There was no prefix to strip: `module.` is a wrapper's only if every key has it."]


def _move(checkpoint: Checkpoint, found: list[FoundModule], device: str, notes: list[str]) -> None:
    if output_format(checkpoint) == "safetensors" and device != "cpu":
        raise SbnconvError(
            "safetensors files record no device. Leave --device out, and choose it on loading."
        )
    moved = move_tensors(checkpoint.root, device)
    notes.append(f"The tensors {'are now' if moved else 'were already'} saved on {device}.")
    for each in found:
        wrapper = wrapper_of(class_name(each.module))
        if device == "cpu" and wrapper and wrapper.replicates and attributes(each.module).get("device_ids"):
            # As torch sets it on a machine without a GPU. Otherwise forward would demand cuda:0.
            attributes(each.module)["device_ids"] = []
            notes.append("DataParallel's device_ids were cleared, so that the model runs on the CPU.")


def _write(request: Request, checkpoint: Checkpoint, substitutes: dict[Any, Any], report: Report) -> None:
    if checkpoint.unwritable:
        raise SbnconvError(
            f"the file cannot be rewritten, because {checkpoint.unwritable}. "
            "Pass --model to build a whole model from its weights."
        )
    written = output_format(checkpoint)
    is_folder = request.path.is_dir()
    path = request.destination(
        written, (".safetensors" if written == "safetensors" else ".pt") if is_folder else None
    )
    if checkpoint.format.endswith("pickle"):
        report.notes.append("The result is a torch file: open it with torch.load, not pickle.load.")

    def write(scratch: Path) -> None:
        write_checkpoint(checkpoint, scratch, substitutes)

    request.deliver(report, path, written, write)
