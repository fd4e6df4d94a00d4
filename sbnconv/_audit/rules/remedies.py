"""The advice to recalibrate, and the commands that several rules suggest."""

import glob
from dataclasses import replace

from sbnconv._audit.facts import Facts, LayerFacts, WeightFacts
from sbnconv._audit.scan import vector
from sbnconv._caller import option
from sbnconv._layers import Contents, Layer
from sbnconv._model.recognition import Recognition, copy_keys
from sbnconv._output import default_output
from sbnconv._source import Source
from sbnconv._text import shell_line

# A line of advice, and any line to paste.
Remedy = tuple[str, str | None]


def recalibration(facts: Facts, weights: WeightFacts, layers: list[LayerFacts], *, first: str = "") -> Remedy:
    """Advise new statistics for `layers`, or say what speaks against that, or must be settled before.

    Args:
        first: What to do before, or instead. The advice goes on from it.
    """
    if facts.contents and facts.contents.checkpoint.arrays:
        return "Estimate the statistics again from training data, in the framework that wrote them.", None
    source, blanks = _source_for(facts, weights, layers)
    patterns = _patterns(weights, layers)
    if objection := _objection(facts, weights, layers, source, blanks):
        advice, paste = objection
    elif facts.rewritable and weights.kind in ("model", "state_dict"):
        flags = [word for pattern in patterns for word in ("--include", pattern)]
        advice = f"estimate the statistics again{'. ' if blanks else ''}{'; '.join(blanks)}:"
        paste = command(source, "recalibrate", *flags, tag=".recalibrated")
    else:
        where = " in the model that it was made from," if facts.path else ""
        include = f", include={patterns!r}" if patterns else ""
        advice = f"estimate the statistics again{where} from training data:"
        paste = f"sbnconv.recalibrate(model, loader{include})"
    if patterns and not (first or objection):
        first = "Frozen layers are best loaded again from the pretrained weights. Failing that,"
    return f"{first} {advice}" if first else advice[0].upper() + advice[1:], paste


def _objection(
    facts: Facts, weights: WeightFacts, layers: list[LayerFacts], source: Source, blanks: list[str]
) -> Remedy | None:
    """Say what speaks against new statistics, or must be settled before. None if nothing does."""
    if run := weights.run:
        if run.unknowns:
            asked = " ".join(f"{each}: {each.reason}" for each in run.unknowns)
            advice = f"check what was only assumed, as it may be the cause. {asked}"
            return advice, command(source.answered(run.unknowns), "audit")
        is_needless = run.outlook == "no change" and all(map(_has_usable_statistics, layers))
        if run.dependence or run.outlook == "no gain" or is_needless:
            return f"keep these statistics. New ones are no cure, as {run.effect}.", None
        if run.outlook == "likely loss":
            doubt = "the classes are less distinct with new ones, so the data may be unlike the training data"
            return f"keep these statistics for now: {doubt}. {run.effect.how_to_judge}", None
        if run.outlook == "gain":
            return None
    untouched = {layer.name for layer in layers if layer.is_initial}
    if not untouched or (facts.contents and _have_moved_in_a_copy(facts.contents, untouched)):
        return None
    doubt = "find out first whether the model was trained in eval mode, as new statistics would then ruin it."
    if run:
        return f"{doubt} {run.effect.how_to_judge}", None
    how = "; ".join([option("DATA is inputs with labels", "The loader gives labels"), *blanks[1:]])
    return f"{doubt} {how}:", command(source, "audit") or "sbnconv.audit(model, data=loader)"


def _has_usable_statistics(layer: LayerFacts) -> bool:
    spreads = layer.spreads
    return [each.all_finite for each in spreads.values()] == [True, True] and spreads["running_var"].low >= 0


def _have_moved_in_a_copy(contents: Contents, untouched: set[str]) -> bool:
    """Look for another copy of the model in the file, whose statistics show that these moved in training."""
    copies: dict[str, list[Layer]] = {}
    keys = [key for each in contents.all_sets for key in copy_keys(each)]
    for layer in contents.part(None).layers:
        copies.setdefault(_key_of(layer.name, keys) or layer.places[0].root, []).append(layer)
    own = next((each for each in copies.values() if any(layer.name in untouched for layer in each)), [])
    return any(
        [layer.channels for layer in other] == [layer.channels for layer in own]
        and any(layer.name in untouched and _has_moved(twin) for layer, twin in zip(own, other, strict=True))
        for other in copies.values()
    )


def _has_moved(layer: Layer) -> bool:
    variance = vector(layer.tensors["running_var"]) if layer.has_statistics else None
    return variance is not None and bool((variance != 1).any())


def _key_of(name: str, keys: list[str]) -> str | None:
    """Find the first of the copies that holds a layer. The key "" is the top of the file."""
    return next((key for key in keys if not key or name.startswith(f"{key}.")), None)


def _patterns(weights: WeightFacts, layers: list[LayerFacts]) -> list[str]:
    """Give what must be included for `layers` to be recalibrated: nothing, unless one of them is frozen."""
    if not any(layer.is_left_alone for layer in layers):
        return []
    if set(layers) >= {layer for layer in weights.layers if layer.is_left_alone}:
        return ["*"]
    return list(dict.fromkeys(glob.escape(layer.name) for layer in layers))


def _source_for(facts: Facts, weights: WeightFacts, layers: list[LayerFacts]) -> tuple[Source, list[str]]:
    """Complete the user's call so that it runs these layers' model, and explain any words to be replaced."""
    source = facts.source
    blanks: list[str] = []
    if facts.contents is None:
        return source, blanks
    if source.data_path is None and source.data_callable is None:
        source = replace(source, data="DATA")
        blanks.append("DATA is training inputs, such as a folder of images or a .npz file")
    keys = [key for each in facts.contents.sets if each.name == weights.name for key in copy_keys(each)]
    if (key := _key_of(layers[0].name, keys)) is not None:
        source = replace(source, key=key)
    elif len(facts.weights) > 1 and weights.name:
        source = replace(source, key=weights.name)
    if source.model is None and weights.kind == "state_dict" and not weights.run:
        if isinstance(weights.recognition, Recognition):
            source = source.answered(weights.recognition.unknowns)
            blanks += ["--model is only what the keys suggest"] if source.model else []
        elif not (facts.contents.path / "config.json").is_file():
            source = replace(source, model="MODEL")
            blanks.append("MODEL builds the model, as in my_models.py:Net")
    return source, blanks


def command(source: Source, name: str, *flags: str, tag: str | None = None) -> str | None:
    """Write a command to paste, whose output has `tag` in its name. None for a live model."""
    if source.path is None:
        return None
    # What a folder's output is called depends on what it holds, so that is left to the command.
    if tag is not None and not source.path.is_dir():
        output = str(default_output(source.path, tag))
        flags += ("-o", f"./{output}" if output.startswith("-") else output)
    return shell_line(source.command(name, *flags))


def convert_command(facts: Facts, tag: str, *flags: str) -> str | None:
    """Write a `convert` to paste. None where that cannot rewrite the input."""
    return command(Source(facts.path), "convert", *flags, tag=tag) if facts.rewritable else None
