"""Gathers the facts about a file or a live model, so that no rule has to open it again."""

from contextlib import suppress
from dataclasses import replace

from sbnconv._audit.facts import AuditOptions, Facts, WeightFacts
from sbnconv._audit.from_file import gather_file
from sbnconv._audit.rules import RULES
from sbnconv._caller import option
from sbnconv._checkpoint import MISSING_RANK, STATISTICS, is_onnx_file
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
    facts.source, facts.options = source, options
    if facts.is_graph and (source.data is not None or source.model):
        unused = option("--model", "model") if source.model else option("--data", "data")
        raise SbnconvError(
            f"an ONNX graph cannot be built anew or run as in training. Leave {unused} out, or audit the "
            "checkpoint that it was exported from."
        )
    if not (facts.tensors or facts.arrays):
        facts.notes.append(Note("no-tensors", "It holds no tensors, so there were no weights to check."))
    _scan_values(facts)
    needs = {rule.needs for rule in RULES.values() if rule.name not in options.ignored_rules}
    if source.data is not None and "data" in needs:
        _run_on_data(facts)
    if source.model and "model" in needs and not (facts.model or facts.run_failure):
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
        text = f"The weights in {name} were not run on the data: {facts.reason(failure)}"
        facts.notes.append(Note("not-run", text))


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
    """Check every tensor's bytes, summarise the statistics, and note what could not be read."""
    entries = [*facts.tensors, *(entry for layer in facts.layers for entry in layer.entries.values())]
    judged = [entry for weights in facts.weights for entry in weights.all_entries]
    storages = facts.contents.checkpoint.inventory.storages if facts.contents else {}
    tensors = dict.fromkeys(entry.tensor for entry in entries + judged)
    facts.scan.run(tensors, [storage.data for storage in storages])
    for layer in facts.layers:
        for role in STATISTICS:
            if role in layer.entries and (spread := facts.scan.spread(layer.entries[role].tensor)):
                layer.spreads[role] = spread
    unchecked: dict[str, dict[str, None]] = {}
    for entry in entries:
        if reason := facts.scan.unchecked.get(entry.tensor):
            unchecked.setdefault(reason, {})[entry.name] = None
    for reason, names in unchecked.items():
        text = f"The values of {count(len(names), 'tensor')} were not checked ({reason})"
        facts.notes.append(Note("unchecked-values", f"{text}: {', '.join(names)}"))
