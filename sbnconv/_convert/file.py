"""Converts a file as a tree, without torch and without running it."""

from collections.abc import Container, Iterable
from pathlib import Path
from typing import Any

from sbnconv._checkpoint import (
    Checkpoint,
    Global,
    Object,
    Tensor,
    WeightSet,
    count_devices,
    find_weight_sets,
    module_attributes,
    move_tensors,
    output_format,
    read_checkpoint,
    select,
    select_one,
    strip_prefixes,
    walk,
    write_checkpoint,
)
from sbnconv._checkpoint.modules import COMPILED, REGISTRIES
from sbnconv._convert.plan import Plan, make_plan
from sbnconv._convert.request import Request
from sbnconv._errors import SbnconvError
from sbnconv._layers import FoundModule, Layer, find_modules, layers_among, layers_in_file, wrapper_of
from sbnconv._layers.modules import Place, class_name, has_forward_hooks, registry, wrapped_child
from sbnconv._layers.targets import Usage, replace_foreign_classes
from sbnconv._report import FileReport, Report
from sbnconv._text import count, listing

_NO_CLASS = "Weights do not record a layer's class, so there is none"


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
    layers = layers_in_file(checkpoint, sets, found) + layers_among(_inside_other_objects(sets, found))
    found = [each for each in found if each.module not in substitutes]

    def probe(unranked: list[Layer]) -> dict[Layer, Usage]:
        return _run_models(request, unranked)

    plan = make_plan(layers, found, request.goal, request.selection, probe if request.inputs else None)
    report.layers, report.notes = plan.reports(), plan.notes()
    plan.apply()
    if any(layer.module is None for layer in layers):
        report.notes += _ways_on(plan, is_program=bool(checkpoint.class_names))
    if request.strip_prefix:
        report.notes += _strip(sets, len(substitutes))
    if models and (packages := replace_foreign_classes(checkpoint.root, request.goal.to, substitutes)):
        report.notes.append(f"Loading the file still needs {listing(packages)}, for what was kept.")
    if request.device:
        report.notes += _move(checkpoint, request.device, substitutes)
    if plan.changes or request.output or request.strip_prefix or request.device:
        _write(request, checkpoint, substitutes, report)
    return report


def _inside_other_objects(sets: list[WeightSet], found: list[FoundModule]) -> list[FoundModule]:
    """Modules that a model or an optimizer reaches only through, say, an EMA holder or a trainer."""
    known = {each.module for each in found}
    holders = {each.name: each.node for each in sets if each.kind in ("model", "optimizer")}
    return [
        FoundModule(node, [Place("", path)], registered=False)
        for path, node in walk(holders, lambda node: not isinstance(node, Tensor))
        if module_attributes(node) is not None and node not in known
    ]


def _run_models(request: Request, layers: list[Layer]) -> dict[Layer, Usage]:
    """Load each model that has one of `layers`, from a tree of its own since loading alters it."""
    from sbnconv._convert.probe import observe
    from sbnconv._load import example_tensors
    from sbnconv._load.pickled import load_pickled

    usage: dict[Layer, Usage] = {}
    for root in dict.fromkeys(layer.places[0].root for layer in layers):
        own = [layer for layer in layers if layer.places[0].root == root]
        node = select_one(find_weight_sets(read_checkpoint(request.path).root), root).node
        model, live = load_pickled(node, trust=request.load.trust)
        args, kwargs = example_tensors(model, request.inputs)
        seen = observe(model, [live[layer.places[0].path] for layer in own], args, kwargs)
        usage |= zip(own, seen, strict=True)
    return usage


def _ways_on(plan: Plan, *, is_program: bool) -> list[str]:
    to = "" if plan.goal.to == "sync" else f', to="{plan.goal.to}"'
    clamp = ', eps_mode="clamp"' if plan.goal.eps_mode == "clamp" else ""
    cause = "A program's layers are compiled, so there is no class" if is_program else _NO_CLASS
    build = "--model torchvision:resnet50, timm:resnet18 or my_models.py:build"
    return [
        f"{cause} to change. The weights already load into BatchNorm and SyncBatchNorm alike.",
        f"In your training script, one line converts the model: model = sbnconv.convert(model{to}{clamp})",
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
    inside |= {module: child for module in compiled if (child := wrapped_child(module)) is not None}
    for each in found:
        if each.module in inside and _adds_to_its_child(each.module):
            raise SbnconvError(
                f"the wrapper {each.name or 'at its top'} has hooks, tensors or modules of its own, which "
                "removing it would lose. Leave --strip-prefix out."
            )
    return inside


def _adds_to_its_child(wrapper: Object) -> bool:
    return has_forward_hooks(wrapper) or sum(len(registry(wrapper, name)) for name in REGISTRIES) > 1


def _strip(sets: list[WeightSet], wrappers_removed: int) -> list[str]:
    notes = []
    if renamed := sum(strip_prefixes(weights) for weights in sets if weights.kind == "state_dict"):
        notes.append(f"Took the wrapper prefix off {count(renamed, 'key')}.")
    if wrappers_removed:
        notes.append(f"Removed {count(wrappers_removed, 'wrapper')}, leaving the model inside.")
    return notes or ["There was no prefix to strip: `module.` is a wrapper's only if every key has it."]


def _move(checkpoint: Checkpoint, device: str, removed: Container[Any]) -> list[str]:
    if output_format(checkpoint) == "safetensors" and device != "cpu":
        raise SbnconvError(
            "safetensors files record no device. Leave --device out, and choose it on loading."
        )
    moved = move_tensors(checkpoint.root, device)
    notes = [f"The tensors {'are now' if moved else 'were already'} saved on {device}."]
    for _, node in walk(checkpoint.root, lambda node: not isinstance(node, Tensor)):
        wrapper = wrapper_of(node.class_name) if isinstance(node, Object) and node not in removed else None
        if wrapper is None or not node.attributes.get("device_ids"):
            continue
        if device == "cpu":
            # As torch sets them on a machine without a GPU. Otherwise forward would demand cuda:0.
            cpu = Object(Global("torch", "device"), ("cpu",))
            distributed = {"device_ids": None, "output_device": None, "device_type": "cpu", "device": cpu}
            parallel: dict[str, Any] = {"device_ids": []}
            node.attributes.update(parallel if wrapper.replicates else distributed)
            notes.append("The parallel wrapper's device_ids were cleared, so that the model runs on the CPU.")
        elif moved:
            notes.append("The parallel wrapper still has its old device_ids. --strip-prefix removes it.")
    return list(dict.fromkeys(notes))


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

    if written == "safetensors" and path.suffix != ".safetensors":
        report.notes.append(
            "The result is a safetensors file, whatever its name: torch.load may not open it."
        )

    def write(scratch: Path) -> None:
        write_checkpoint(checkpoint, scratch, substitutes)

    request.deliver(report, path, written, write)
