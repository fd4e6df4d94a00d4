"""Gathers the facts about a file or a live model, so that no rule has to open it again."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from sbnconv._audit.facts import VECTORS, Facts, WeightFacts
from sbnconv._audit.from_file import gather_file
from sbnconv._audit.options import DATA_RULES, AuditOptions
from sbnconv._caller import option
from sbnconv._checkpoint import MISSING_RANK, is_onnx_file
from sbnconv._errors import SbnconvError
from sbnconv._layers import Contents
from sbnconv._model import Model, load_model
from sbnconv._report import Note
from sbnconv._source import AUTO, Source
from sbnconv._text import count


def gather_facts(source: Source, options: AuditOptions) -> Facts:
    """Find out all there is to know about a checkpoint, an ONNX file or a live model."""
    check_source(source)
    facts = _gather_structure(source)
    facts.source = source
    _scan_values(facts)
    facts.notes += _limits_of_knowledge(facts)
    if facts.is_graph and (source.data is not None or source.model):
        unused = option("--model", "model") if source.model else option("--data", "data")
        raise SbnconvError(
            f"an ONNX graph cannot be built anew or run as in training. Leave {unused} out, or audit the "
            "checkpoint that it was exported from."
        )
    if source.data is not None and any(map(options.applies, DATA_RULES)):
        _run_on_data(facts)
    if source.model and options.applies("model-mismatch") and not (facts.model or facts.run_failure):
        try:
            facts.model = load_model(source, facts.contents, strict=False)
        except SbnconvError as error:  # A rule may yet find the cause.
            facts.run_failure = error
    if facts.contents and facts.contents.checkpoint.may_be_incomplete and facts.model is None:
        _check_against_config(facts, facts.contents)
    return facts


def _check_against_config(facts: Facts, contents: Contents) -> None:
    """Load shards that may lack a rank into the model that their config describes, or else say so."""
    with suppress(SbnconvError):
        if (contents.path / "config.json").is_file():
            model = load_model(facts.source, contents, strict=False)
            if not model.unknowns:
                facts.model, facts.source = model, replace(facts.source, model=AUTO)
                return
    text = f"{MISSING_RANK} {option('--model', 'model=')} checks it against the model."
    facts.notes.append(Note("may-be-incomplete", text))


def check_source(source: Source) -> None:
    """Refuse what an audit would have no use for."""
    for name, flag in (("inputs", "--input"), ("normalize", "--normalize"), ("metric", "--metric")):
        if getattr(source, name) and source.data is None:
            raise SbnconvError(
                f"{option(flag, name)} is used only with data. Pass {option('--data', 'data')} too."
            )
    if source.model_args and source.data is None and source.model is None:
        given, needed = option("--model-arg", "model_args"), option("--model", "model")
        raise SbnconvError(f"{given} has no model to go to. Pass {needed} too.")


def _gather_structure(source: Source) -> Facts:
    if source.path is None:
        from sbnconv._audit.from_live import gather_live

        return gather_live(source.target)
    if not is_onnx_file(source.path):
        return gather_file(Contents(source.path, source.key))
    if source.key is not None:
        raise SbnconvError(f"an ONNX file has one set of weights. Leave {option('--key', 'key')} out.")
    from sbnconv._audit.from_onnx import gather_onnx

    return gather_onnx(source.path)


def _run_on_data(facts: Facts) -> None:
    """Load and run each set of weights that has statistics. One that fails gets a note, unless all do."""
    sets = [weights for weights in facts.weights if any(layer.has_statistics for layer in weights.layers)]
    if not sets:
        facts.notes.append(Note("data-unused", "The data was not used, as no running statistics were found."))
        return
    from sbnconv._audit.from_data import run_on_data

    inputs, failures = None, {}
    for weights in sets:
        try:
            inputs = run_on_data(facts, weights, _load(facts, weights), inputs)
        except SbnconvError as error:  # A rule may yet find the cause.
            failures[weights.name] = error
    if len(failures) == len(sets):
        facts.run_failure = failures[sets[0].name]
        return
    for name, failure in failures.items():
        reason = str(failure).removeprefix(f"{facts.path}: ")
        facts.notes.append(Note("not-run", f"The weights in {name} were not run on the data: {reason}"))


def _load(facts: Facts, weights: WeightFacts) -> Model:
    contents = facts.contents
    if contents is not None and len(facts.weights) > 1 and weights.name:
        contents = contents.part(weights.name)
    model = load_model(facts.source, contents, strict=False)
    if facts.model is None or (facts.model.mismatch and not model.mismatch):
        facts.model = model
    if model.mismatch:
        raise SbnconvError(
            f"the weights do not fit the model: {model.mismatch.summary}. {model.mismatch.remedy}"
        )
    facts.notes += model.notes
    return model


def _scan_values(facts: Facts) -> None:
    entries = list(facts.tensors)
    for weights in facts.weights:
        entries += weights.all_entries
    for layer in facts.layers:
        entries += layer.entries.values()
    facts.scan.run(dict.fromkeys(entry.tensor for entry in entries), facts.storages)
    vectors = [
        (layer, role, entry.tensor)
        for layer in facts.layers
        for role, entry in layer.entries.items()
        if role in VECTORS
    ]
    spreads = facts.scan.spreads([tensor for _, _, tensor in vectors])
    for (layer, role, _), spread in zip(vectors, spreads, strict=True):
        if spread:
            layer.spreads[role] = spread


def _limits_of_knowledge(facts: Facts) -> Iterator[Note]:
    if facts.arrays:
        arrays = ", ".join(where or "(top level)" for where in facts.arrays)
        text = (
            f"Nothing in {count(len(facts.arrays), 'numpy array')} was checked. Save any weights with torch"
        )
        yield Note("unchecked-arrays", f"{text}: {arrays}")
    elif not facts.tensors:
        yield Note("no-tensors", "It holds no tensors, so there were no weights to check.")
    if facts.hidden_layers and facts.tensors and not any(facts.layers):
        yield Note("hidden-layers", f"No BatchNorm was found, but there may be some: {facts.hidden_layers}.")
    if (
        any(layer.layer.module is None and not layer.class_name for layer in facts.layers)
        and not facts.is_graph
    ):
        yield Note("layers-from-keys", "Layers are inferred from keys, which record no class, eps or mode.")
    unchecked: dict[str, dict[str, None]] = {}
    for entry in (*facts.tensors, *(entry for layer in facts.layers for entry in layer.entries.values())):
        if reason := facts.scan.unchecked.get(entry.tensor):
            unchecked.setdefault(reason, {})[entry.name] = None
    for reason, names in unchecked.items():
        text = f"The values of {count(len(names), 'tensor')} were not checked ({reason})"
        yield Note("unchecked-values", f"{text}: {', '.join(names)}")
