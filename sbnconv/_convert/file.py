"""Converts a file as a tree, without torch and without running it."""

from functools import partial
from typing import cast

from sbnconv._checkpoint import Object, count_devices
from sbnconv._convert.options import ConvertOptions
from sbnconv._convert.plan import make_plan
from sbnconv._edit import Editor
from sbnconv._layers import Contents, Layer, Usage, add_missing_defaults
from sbnconv._report import FileReport, Report
from sbnconv._text import count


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
        from sbnconv._convert.advice import advise  # whole models do without the index of architectures

        advise(contents, options, report)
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
