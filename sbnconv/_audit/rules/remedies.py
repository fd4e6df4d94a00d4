"""What to do about a finding, and the commands that several rules suggest."""

import glob
from dataclasses import dataclass, replace

from sbnconv._audit.facts import Facts, LayerFacts, WeightFacts
from sbnconv._audit.scan import vector
from sbnconv._caller import option
from sbnconv._layers import Layer
from sbnconv._model.recognition import Recognition, copy_keys
from sbnconv._output import default_output
from sbnconv._source import Source
from sbnconv._text import printable, shell_line

# Untouched statistics are replaced without labels only if the classes become this much clearer.
_CLEAR_GAIN = 0.1


@dataclass(frozen=True)
class Remedy:
    advice: str
    # One line of code, or a command, in which every name from the file is quoted.
    paste: str | None = None

    @property
    def text(self) -> str:
        """As a Finding has it: a line of advice, then any line to paste. No name from a file can add one."""
        advice = printable(self.advice)
        return f"{advice}\n{self.paste}" if self.paste else advice


def recalibration(facts: Facts, weights: WeightFacts, layers: list[LayerFacts], *, first: str = "") -> Remedy:
    """Advise new statistics for `layers`, or say what speaks against that, or must be settled before.

    Args:
        first: What to do before, or instead. The advice goes on from it.
    """

    def advice(text: str) -> str:
        return f"{first} {text}" if first else text[0].upper() + text[1:]

    if facts.has_numpy_weights:
        return Remedy("Estimate the statistics again from training data, in the framework that wrote them.")
    source, blanks = _source_for(facts, weights, layers)
    if (run := weights.run) is not None:
        if run.unknowns:
            asked = " ".join(f"{each}: {each.reason}" for each in run.unknowns)
            command = _command(source.answered(run.unknowns), "audit")
            return Remedy(advice(f"check what was only assumed, as it may be the cause. {asked}"), command)
        if run.dependence or (run.effect.is_judged and not run.effect.shows_gain):
            return Remedy(advice(f"keep these statistics. New ones are no cure, as {run.effect}."))
        if not run.effect.is_judged and run.effect.hint == "worse" and run.effect.matters:
            doubt = "the classes are less distinct with new ones, so the data may be unlike the training data"
            return Remedy(advice(f"keep these statistics for now: {doubt}. {run.effect.how_to_judge}"))
    if any(layer.is_initial for layer in layers) and not _needs_new_statistics(facts, weights, layers):
        doubt = (
            "find out first whether the model was trained in eval mode, as new statistics would then ruin it."
        )
        if run is not None:
            return Remedy(advice(f"{doubt} {run.effect.how_to_judge}"))
        how = option("DATA is inputs with labels", "The loader gives labels")
        command = _command(source, "audit") or "sbnconv.audit(model, data=loader)"
        return Remedy(advice(f"{doubt} {'; '.join([how, *blanks[1:]])}:"), command)
    patterns = _patterns(weights, layers)
    if patterns and not first:
        first = "Frozen layers are best loaded again from the pretrained weights. Failing that,"
    if not facts.rewritable or weights.kind not in ("model", "state_dict"):
        where = " in the model that it was made from," if facts.path else ""
        include = f", include={patterns!r}" if patterns else ""
        code = f"sbnconv.recalibrate(model, loader{include})"
        return Remedy(advice(f"estimate the statistics again{where} from training data:"), code)
    flags = [word for pattern in patterns for word in ("--include", pattern)]
    text = f"estimate the statistics again{'. ' if blanks else ''}{'; '.join(blanks)}:"
    return Remedy(advice(text), _command(source, "recalibrate", *flags, tag=".recalibrated"))


def _needs_new_statistics(facts: Facts, weights: WeightFacts, layers: list[LayerFacts]) -> bool:
    """Look for evidence that untouched statistics are a fault, rather than what the weights rely on."""
    if weights.run is not None:
        effect = weights.run.effect
        is_clearer = effect.separation and effect.separation.after - effect.separation.before > _CLEAR_GAIN
        if effect.verdict == "better" or (is_clearer and effect.hint == "better"):
            return True
    if facts.contents is None:
        return False
    # Another copy of the model whose statistics have moved shows that they did in training.
    copies: dict[str, list[Layer]] = {}
    keys = [key for each in facts.contents.all_sets for key in copy_keys(each)]
    for layer in facts.contents.part(None).layers:
        copies.setdefault(_key_of(layer.name, keys) or layer.places[0].root, []).append(layer)
    own = next((each for each in copies.values() if layers[0].name in {layer.name for layer in each}), [])
    untouched = {layer.name for layer in layers if layer.is_initial}
    return any(
        [layer.channels for layer in other] == [layer.channels for layer in own]
        and any(layer.name in untouched and _has_moved(twin) for layer, twin in zip(own, other, strict=True))
        for other in copies.values()
    )


def _has_moved(layer: Layer) -> bool:
    variance = vector(layer.tensors["running_var"]) if layer.has_statistics else None
    return variance is not None and bool((variance != 1).any())


def _key_of(name: str, keys: list[str]) -> str | None:
    return next((key for key in keys if name.startswith(f"{key}.")), None)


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
    several = weights.name if len(facts.weights) > 1 else None
    source = replace(source, key=_key_of(layers[0].name, keys) or several or source.key)
    if source.model is None and weights.kind == "state_dict" and not weights.run:
        if isinstance(weights.recognition, Recognition):
            source = source.answered(weights.recognition.unknowns)
            blanks += ["--model is only what the keys suggest"] if source.model else []
        elif not (facts.contents.path / "config.json").is_file():
            source = replace(source, model="MODEL")
            blanks.append("MODEL builds the model, as in my_models.py:Net")
    return source, blanks


def _command(source: Source, name: str, *flags: str, tag: str | None = None) -> str | None:
    if source.path is None:
        return None
    # What a folder's output is called depends on what it holds, so that is left to the command.
    if tag is not None and not source.path.is_dir():
        output = str(default_output(source.path, tag))
        flags += ("-o", f"./{output}" if output.startswith("-") else output)
    return shell_line(source.command(name, *flags))


def export_command(facts: Facts, tag: str) -> str | None:
    """For an ONNX file, which `export` mends and folds."""
    return _command(Source(facts.path), "export", "--onnx", tag=tag)


def convert_command(facts: Facts, tag: str, *flags: str) -> str | None:
    """None where `convert` cannot rewrite the input."""
    return _command(Source(facts.path), "convert", *flags, tag=tag) if facts.rewritable else None


def rewrite_command(facts: Facts, tag: str, *flags: str) -> str | None:
    """A `convert` that leaves the layers as they are."""
    return convert_command(facts, tag, "--to", "same", *flags)
