"""What to do with a file that has only weights, and so no class to change."""

from collections.abc import Sequence
from dataclasses import replace

from sbnconv._checkpoint import WeightSet, candidates
from sbnconv._convert.options import ConvertOptions
from sbnconv._layers import Contents
from sbnconv._model.recognition import Part, Recognition, recognise
from sbnconv._report import Report
from sbnconv._source import Source
from sbnconv._text import shell_word

_MOST_COMMANDS = 3


def advise(contents: Contents, source: Source, options: ConvertOptions, report: Report) -> None:
    """Add the ways on to the notes of `report`, and the architecture if the weights show it."""
    if _is_numpy(contents):
        reason = "only its weights are in the file, as numpy arrays"
        report.layers = [replace(layer, reason=reason) for layer in report.layers]
        report.notes.append(
            "The weights are numpy arrays, which record no class to change. Load them into a torch model "
            f"with their own project's tools, and convert that: {_python_call(options)}"
        )
        return
    if contents.checkpoint.format.program:
        cause = "A program's layers are compiled, so there is no class"
    else:
        cause = "Weights do not record a layer's class, so there is none"
    report.notes += [
        f"{cause} to change. The weights already load into BatchNorm and SyncBatchNorm alike.",
        f"In your training script, one line converts the model: {_python_call(options)}",
    ]
    weights, found = _first_recognised(contents)
    if weights and isinstance(found, Recognition):
        report.architecture = found.architecture
        report.notes += _commands(contents, source, options, weights, found)
    else:
        known = f"The weights hold {found.summary}. " if isinstance(found, Part) else ""
        report.notes.append(
            f"{known}To save a whole converted model, name the code that builds it: "
            "--model my_models.py:build"
        )


def _is_numpy(contents: Contents) -> bool:
    checkpoint = contents.checkpoint
    # An npz archive is the one format that records no devices and may name its layers in another way.
    is_archive = bool(checkpoint.hidden_layers) and not checkpoint.format.records_devices
    return is_archive or bool(checkpoint.arrays)


def _python_call(options: ConvertOptions) -> str:
    """The line of a training script that does what the command was asked to."""
    goal = options.goal
    arguments = ["model"]
    if goal.to != "sync":
        arguments.append(f'to="{goal.to}"')
    if goal.eps_mode == "clamp":
        arguments.append('eps_mode="clamp"')
    for name, globs in _globs(options).items():
        arguments.append(f"{name}={list(globs)!r}")
    return f"model = sbnconv.convert({', '.join(arguments)})"


def _globs(options: ConvertOptions) -> dict[str, Sequence[str]]:
    given = {"include": options.patterns.include, "exclude": options.patterns.exclude}
    return {name: globs for name, globs in given.items() if globs}


def _first_recognised(contents: Contents) -> tuple[WeightSet | None, Recognition | Part | None]:
    """A model and its moving average have one architecture, so one set speaks for all."""
    with_layers = {layer.places[0].root for layer in contents.layers if layer.module is None}
    for weights in contents.sets:
        if weights.kind == "state_dict" and weights.name in with_layers:
            return weights, recognise(contents, weights)
    return None, None


def _commands(
    contents: Contents, source: Source, options: ConvertOptions, weights: WeightSet, found: Recognition
) -> list[str]:
    words = [] if options.goal.to == "sync" else ["--to", options.goal.to]
    if source.key or len(candidates(contents.all_sets)) > 1:
        words += ["--key", weights.name]
    for name, globs in _globs(options).items():
        for glob in globs:
            words += [f"--{name}", glob]
    if options.goal.eps_mode:
        words += ["--eps-mode", options.goal.eps_mode]
    if options.device:
        words += ["--device", options.device]
    path = f"./{source.path}" if str(source.path).startswith("-") else str(source.path)
    commands = [
        " ".join(["sbnconv convert", shell_word(path), choice.flags, *map(shell_word, words)])
        for choice in found.choices[:_MOST_COMMANDS]
    ]
    if len(commands) == 1:
        return ["To save a whole converted model, run:", *commands]
    several = f"The keys and shapes fit {len(found.choices)} models that compute different things."
    return [f"{several} To save a whole converted model, name the one that was trained, as in:", *commands]
