"""Converts a file as a tree, without torch and without running it."""

from functools import partial
from typing import cast

from sbnconv._checkpoint import Object, count_devices
from sbnconv._convert.options import ConvertOptions
from sbnconv._convert.plan import ConversionPlan, make_plan
from sbnconv._edit import Editor
from sbnconv._layers import Contents, Layer, Usage, add_missing_defaults
from sbnconv._report import FileReport, Report
from sbnconv._text import count

_NO_CLASS = "Weights do not record a layer's class, so there is none"


def rewrite_file(options: ConvertOptions) -> Report:
    """Convert the layers of the whole models in a file, and write it again with everything else kept."""
    contents = Contents(options.path, options.load.key)
    checkpoint = contents.checkpoint
    report = Report(
        command="convert",
        input=FileReport(str(options.path), checkpoint.format.name),
        devices=count_devices(checkpoint.root),
    )
    editor = Editor(contents, report)
    if options.strip_prefix:
        editor.remove_wrappers()
    modules = [each for each in contents.modules if not editor.is_removed(cast(Object, each.module))]
    probe = partial(_run_models, contents, options) if options.inputs else None
    plan = make_plan(contents.layers, modules, options.goal, options.patterns, probe)
    report.layers, report.notes = plan.reports(), plan.notes()
    plan.apply()
    if outdated := add_missing_defaults(contents.modules):
        report.notes.append(
            f"An old torch saved this model, so {count(outdated, 'module')} lacked settings that today's "
            "torch reads. They have been added, and the model computes what it did."
        )
    if options.goal.to != "same" and any(layer.module is None for layer in contents.layers):
        report.notes += _advice_for_weights(plan, is_program=bool(checkpoint.format.program))
    if options.strip_prefix:
        editor.strip_prefixes()
    if options.goal.to != "same":
        editor.replace_foreign_classes(options.goal.to)
    if options.device:
        editor.move_to(options.device)
    if plan.changes or outdated or options.output or options.strip_prefix or options.device:
        editor.write(
            editor.destination(options.output, options.tag, force=options.force, dry_run=options.dry_run)
        )
    return report


def _run_models(contents: Contents, options: ConvertOptions, layers: list[Layer]) -> dict[Layer, Usage]:
    """Load and run each model that has one of `layers`."""
    from sbnconv._convert.probe import observe
    from sbnconv._load import load_pickled
    from sbnconv._run import example_tensors

    usage: dict[Layer, Usage] = {}
    for root in dict.fromkeys(layer.places[0].root for layer in layers):
        own = [layer for layer in layers if layer.places[0].root == root]
        model, live = load_pickled(contents.models[root], trust=options.load.trust)
        args, kwargs = example_tensors(model, options.inputs)
        seen = observe(model, [live[layer.places[0].path] for layer in own], args, kwargs)
        usage |= zip(own, seen, strict=True)
    return usage


def _advice_for_weights(plan: ConversionPlan, *, is_program: bool) -> list[str]:
    to = "" if plan.goal.to == "sync" else f', to="{plan.goal.to}"'
    clamp = ', eps_mode="clamp"' if plan.goal.eps_mode == "clamp" else ""
    cause = "A program's layers are compiled, so there is no class" if is_program else _NO_CLASS
    build = "--model torchvision:resnet50, timm:resnet18 or my_models.py:build"
    return [
        f"{cause} to change. The weights already load into BatchNorm and SyncBatchNorm alike.",
        f"In your training script, one line converts the model: model = sbnconv.convert(model{to}{clamp})",
        f"To save a whole converted model, say how to build it: {build}",
    ]
