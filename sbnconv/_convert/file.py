"""Converts a file as a tree, without torch and without running it."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from sbnconv._checkpoint import Checkpoint, Object, count_devices, move_tensors, outside_tensors, walk
from sbnconv._convert.live import observe
from sbnconv._convert.options import ConvertOptions, dry_run_note
from sbnconv._convert.plan import make_plan
from sbnconv._errors import SbnconvError
from sbnconv._layers import (
    Contents,
    Layer,
    Usage,
    add_missing_defaults,
    release_wrapper,
    removable_wrappers,
    replace_foreign_classes,
    strip_prefixes,
)
from sbnconv._output import CheckpointDestination
from sbnconv._report import FileReport, Note, Report
from sbnconv._source import Source
from sbnconv._text import count, listing


def rewrite_file(contents: Contents, source: Source, options: ConvertOptions) -> Report:
    """Convert the layers of the whole models in a file, and write it again with everything else kept."""
    checkpoint, to = contents.checkpoint, options.goal.to
    # Nodes to be written as other nodes. In a whole model a prefix is a wrapper, whose child takes its place.
    substitutes = (
        removable_wrappers(contents.models.values(), contents.modules) if options.strip_prefix else {}
    )
    modules = [each for each in contents.modules if each.module not in substitutes]
    probe = partial(_run_models, contents, source) if source.inputs else None
    plan = make_plan(contents.layers, modules, options.goal, options.patterns, probe)
    report = Report(
        command="convert",
        input=FileReport(str(source.path), checkpoint.format.name),
        devices=count_devices(checkpoint.root),
        layers=plan.reports(),
        notes=[*plan.notes()],
    )
    plan.apply()
    if outdated := add_missing_defaults(contents.modules):
        text = f"Added the settings that today's torch reads to {count(outdated, 'module')} from an old one."
        report.notes.append(Note("old-model", text))
    if to != "same" and (contents.has_only_weights or contents.fragment):
        from sbnconv._convert.weights import advise  # whole models do without the index of architectures

        advise(contents, source, options, report)
    if options.strip_prefix:
        report.notes.append(_strip_prefixes(contents, wrappers=len(substitutes)))
    if (
        to != "same"
        and contents.models
        and (needed := replace_foreign_classes(checkpoint.root, to, substitutes))
    ):
        report.notes.append(Note("needs-package", f"What was kept still needs {listing(needed)} to load."))
    if options.device:
        report.notes += _move(checkpoint, options.device, substitutes)
    if plan.changes or outdated or options.output or options.strip_prefix or options.device:
        destination = CheckpointDestination(
            checkpoint, source, options.output, options.tag, force=options.force
        )
        if options.dry_run:
            report.notes.append(dry_run_note(destination))
        else:
            destination.write(report, substitutes)
    return report


def _strip_prefixes(contents: Contents, wrappers: int) -> Note:
    """Take `module.` and `_orig_mod.` off every state_dict's keys. `wrappers` have been removed already."""
    keys = sum(strip_prefixes(each) for each in contents.sets if each.kind == "state_dict")
    removed = [f"the prefix of {count(keys, 'key')}"] if keys else []
    removed += [count(wrappers, "wrapper")] if wrappers else []
    if removed:
        return Note("prefix-stripped", f"Removed {' and '.join(removed)}.")
    return Note(
        "no-prefix", "There was no prefix to strip: `module.` is a wrapper's only if every key has it."
    )


def _move(checkpoint: Checkpoint, device: str, removed: dict[Any, Any]) -> Iterator[Note]:
    """Save the tensors as being on `device`, and make the parallel wrappers that remain run there."""
    if checkpoint.format.is_safetensors and device != "cpu":
        raise SbnconvError(
            "safetensors files record no device. Leave --device out, and choose it on loading."
        )
    if checkpoint.arrays and device != "cpu":
        raise SbnconvError("its weights are numpy arrays, which have no device. Leave --device out.")
    moved, left = move_tensors(checkpoint.root, device)
    if moved:
        yield Note("moved", f"The tensors are now saved on {device}.")
    else:
        yield Note("not-moved", f"The tensors were already saved on {device}.")
    if left:
        yield Note("left-on-cpu", f"Left on the CPU, where torch needs them: {listing(left)}.")
    nodes = (node for _, node in walk(checkpoint.root, outside_tensors) if isinstance(node, Object))
    if [node for node in nodes if node not in removed and release_wrapper(node, device)]:
        yield Note(
            "device-ids-cleared", f"Cleared the parallel wrapper's device_ids, so that it runs on {device}."
        )


def _run_models(contents: Contents, source: Source, layers: list[Layer]) -> dict[Layer, Usage]:
    """Load and run each model that has one of `layers`."""
    from sbnconv._model.pickled import load_pickled

    usage: dict[Layer, Usage] = {}
    for root in dict.fromkeys(layer.places[0].root for layer in layers):
        model, live = load_pickled(contents.models[root], trust=source.trust)
        own = {live[each.places[0].path]: each for each in layers if each.places[0].root == root}
        usage |= observe(model, source, own)
    return usage
