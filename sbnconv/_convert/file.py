"""`sbnconv convert`. A file is edited as a tree, without torch, unless a model is built for its weights."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from sbnconv._caller import is_interactive
from sbnconv._checkpoint import (
    TORCH_ZIP,
    Checkpoint,
    Object,
    candidates,
    count_devices,
    move_tensors,
    outside_tensors,
    read_checkpoint,
    walk,
    write_checkpoint,
)
from sbnconv._convert.live import observe, plan_live
from sbnconv._convert.plan import make_plan
from sbnconv._errors import SbnconvError
from sbnconv._layers import (
    Contents,
    Goal,
    Layer,
    LayerPatterns,
    Usage,
    add_missing_defaults,
    check_goal,
    release_wrapper,
    removable_wrappers,
    replace_foreign_classes,
    strip_prefixes,
)
from sbnconv._output import CheckpointDestination, Destination, check_suffix, default_output, save_whole
from sbnconv._question import Question, asking
from sbnconv._report import FileReport, Note, Report
from sbnconv._source import Source
from sbnconv._text import count, listing


@dataclass(frozen=True)
class ConvertOptions:
    goal: Goal
    output: Path | None = None
    patterns: LayerPatterns = field(default_factory=LayerPatterns)
    strip_prefix: bool = False
    device: str | None = None
    dry_run: bool = False
    force: bool = False

    @property
    def tag(self) -> str:
        """What the default output has in its name, as in `model.sync.pt`."""
        return f".{self.goal.to}"

    @property
    def keywords(self) -> dict[str, str | list[str]]:
        """The arguments of `sbnconv.convert` that ask for the same, where they are not its defaults."""
        globs = {name: list(each) for name, each in vars(self.patterns).items() if each}
        goal = {"to": "" if self.goal.to == "sync" else self.goal.to, "eps_mode": self.goal.eps_mode}
        return {**{name: value for name, value in goal.items() if value}, **globs}


def convert_file(source: Source, options: ConvertOptions) -> Report:
    """Convert a file's whole models, or build a model for its weights, and write the result."""
    check_goal(options.goal, freezes=bool(options.patterns.freeze))
    contents = Contents(source.target, source.key)
    # `--to same` alone asks for no model, even where a folder's config could build one.
    changes_layers = options.goal.to != "same" or options.patterns.freeze
    if source.model is not None or (changes_layers and (contents.path / "config.json").is_file()):
        return _build_and_convert(contents, source, options)
    if source.model_args:
        raise SbnconvError("--model-arg has no model to go to. Pass --model too.")
    # These two have work to do on weights as they are.
    edits_weights = options.strip_prefix or options.device
    if is_interactive() and changes_layers and not edits_weights and _could_build(contents):
        return _ask_and_convert(contents, source, options)
    return _rewrite_file(contents, source, options)


def _could_build(contents: Contents) -> bool:
    obstacle = contents.checkpoint.format.program or contents.is_from_another_framework or contents.fragment
    return contents.has_only_weights and not obstacle


def _rewrite_file(contents: Contents, source: Source, options: ConvertOptions) -> Report:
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
        _advise(contents, source, options, report)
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
            report.notes.append(_dry_run_note(destination))
        else:
            destination.write(report, substitutes)
    return report


def _dry_run_note(destination: Destination) -> Note:
    return Note("dry-run", f"This was a dry run. Without --dry-run, {destination.path} is written.")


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


def _build_and_convert(contents: Contents, source: Source, options: ConvertOptions) -> Report:
    """Build the model, give it the file's weights, convert it and pickle it whole."""
    from sbnconv._model import load_model

    keeps_suffix = contents.path.suffix in (".pth", ".th", ".tar", ".ckpt") and contents.path.is_file()
    path = options.output or default_output(contents.path, options.tag, None if keeps_suffix else ".pt")
    check_suffix(path, TORCH_ZIP)
    destination = Destination(path, source, force=options.force)
    model = load_model(source, contents)
    with asking(model.unknowns):
        plan = plan_live(model.module, source, options.goal, options.patterns)
    report = model.report("convert")
    report.layers = plan.reports()
    device, mode = options.device or "cpu", "train" if model.module.training else "eval"
    text = f"The result is the model alone, on {device} and in {mode} mode."
    report.notes += [
        *plan.notes(),
        Note("whole-model", f"{text} Loading it imports {type(model.module).__module__}."),
    ]
    plan.apply()
    if options.dry_run:
        report.notes.append(_dry_run_note(destination))
    else:
        with destination.writing() as scratch:
            _save(model.module, scratch, device)
        report.output = FileReport(str(path), TORCH_ZIP.name)
    return report


def _ask_and_convert(contents: Contents, source: Source, options: ConvertOptions) -> Report:
    """As `_build_and_convert`, for someone at a terminal who may not know that weights need no converting."""
    try:
        return _build_and_convert(contents, source, options)
    except Question as question:
        raise Question(
            replace(each, reason=f"{each.reason} {_no_class(options)}") if each.option == "--model" else each
            for each in question.unknowns
        ) from None


def _advise(contents: Contents, source: Source, options: ConvertOptions, report: Report) -> None:
    """Add the ways on to the notes of `report`, and the architecture if the weights suggest one."""
    from sbnconv._model.recognition import Recognition, recognise  # Whole models start sooner without it.

    if fragment := contents.fragment:
        report.notes.append(Note(fragment.kind, f"It is {fragment.description}. {fragment.remedy}"))
        return
    if contents.is_from_another_framework:
        report.notes.append(Note("foreign-weights", "Another framework saved it. Port it to torch first."))
        return
    report.notes.append(Note("weights-only", _no_class(options)))
    # A model and its moving average have one architecture, so the first set speaks for all.
    weights = next(each for each in contents.sets if each.name == contents.layers[0].places[0].root)
    found = recognise(contents, weights)
    if not isinstance(found, Recognition):
        known = f"The weights hold {found.summary}. " if found else ""
        text = f"{known}To save a whole converted model, name its code: --model my_models.py"
        report.notes.append(Note("needs-model", text))
        return
    report.architecture = found.architecture
    key = weights.name if len(candidates(contents.all_sets)) > 1 else source.key
    command = replace(source, model=found.architecture.model, key=key).command("convert", *_flags(options))
    reasons = (unknown.reason for unknown in found.unknowns)
    report.notes.append(
        Note("proposed-model", " ".join([*reasons, "To save it whole and converted:"]), command)
    )


def _no_class(options: ConvertOptions) -> str:
    arguments = ", ".join(["model", *(f"{name}={value!r}" for name, value in options.keywords.items())])
    return f"Torch weights load into either kind of layer. In a script: model = sbnconv.convert({arguments})"


def _flags(options: ConvertOptions) -> list[str]:
    words = ["--device", options.device] if options.device else []
    for name, value in options.keywords.items():
        for each in [value] if isinstance(value, str) else value:
            words += [f"--{name.replace('_', '-')}", each]
    return words


def _save(model: Any, path: Path, device: str) -> None:
    save_whole(model, path, "Keep the weights as they are, and call sbnconv.convert(model) in your script.")
    if device != "cpu":
        # Only the tags change, so this works on a machine without that device.
        on_cpu = path.rename(path.with_name(f"{path.name}.cpu"))
        checkpoint = read_checkpoint(on_cpu)
        move_tensors(checkpoint.root, device)
        write_checkpoint(checkpoint, path)
        on_cpu.unlink()
