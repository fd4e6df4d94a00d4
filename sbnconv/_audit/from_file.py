"""Facts from a checkpoint file or folder."""

from collections import Counter
from collections.abc import Iterator

from sbnconv._audit.facts import Entry, Facts, LayerFacts, OptimizerFacts, WeightFacts
from sbnconv._audit.from_modules import gather_models
from sbnconv._checkpoint import (
    STATISTICS,
    VECTORS,
    Tensor,
    WeightSet,
    candidates,
    entries_of,
    foreign_layers,
    is_array,
    key_text,
    outside_tensors,
    walk,
)
from sbnconv._layers import COUNTER, ROLES, Contents, is_module, layers_from_keys
from sbnconv._model.recognition import recognise
from sbnconv._model.recognition.keys import is_average
from sbnconv._report import Note
from sbnconv._text import count, join_path

# The "class" of a layer in a frozen program.
_FROZEN_CALL = "torch.batch_norm"
# A file may hold thousands of sets, and the overview has room for a few.
_MAX_RECOGNISED_SETS = 8
# Several times the tensors of the largest model that could be recognised.
_MAX_RECOGNISED_TENSORS = 10_000


def gather_file(contents: Contents) -> Facts:
    """Sort a checkpoint's tensors into sets of weights, optimizers and the rest."""
    checkpoint = contents.checkpoint
    seen_states: set[int] = set()
    facts = Facts(
        contents.path,
        checkpoint.format,
        _sets_of_weights(contents),
        [Entry(name, tensor) for name, tensor in checkpoint.inventory.tensors],
        [_optimizer(found, seen_states) for found in contents.sets if found.kind == "optimizer"],
        contents=contents,
    )
    _place_remaining_tensors(facts, contents.key)
    if not all(is_average(weights.name) for weights in facts.weights):
        for weights in facts.weights:
            weights.is_copy = is_average(weights.name)
    facts.arrays = _unchecked_arrays(facts, contents)
    facts.notes += _limits_of_knowledge(facts, contents)
    return facts


def _limits_of_knowledge(facts: Facts, contents: Contents) -> Iterator[Note]:
    if fragment := contents.fragment:
        text = f"It is {fragment.description}, so only a part of the model was checked. {fragment.remedy}"
        yield Note(fragment.kind, text)
    if facts.arrays:
        text = f"Nothing in {count(len(facts.arrays), 'numpy array')} was checked."
        where = ", ".join(path or "(top level)" for path in facts.arrays)
        yield Note("unchecked-arrays", f"{text} Save any weights with torch: {where}")
    if (reason := contents.checkpoint.hidden_layers) and facts.tensors and not any(facts.layers):
        yield Note("hidden-layers", f"No BatchNorm was found, but there may be some: {reason}.")
    if any(each.layer.module is None and not each.layer.class_name for each in facts.layers):
        yield Note("layers-from-keys", "Layers are inferred from keys, which record no class, eps or mode.")


def _sets_of_weights(contents: Contents) -> list[WeightFacts]:
    models = gather_models(
        contents.models, contents.modules, lambda each: each if isinstance(each, Tensor) else None
    )
    sets = []
    for found in candidates(contents.sets):
        if found.kind == "state_dict":
            sets.append(_from_keys(found, contents))
            is_small = len(sets) <= _MAX_RECOGNISED_SETS and len(sets[-1].entries) <= _MAX_RECOGNISED_TENSORS
            if is_small and not contents.fragment:
                sets[-1].recognition = recognise(contents, found)
        elif contents.models.get(found.name) is found.node:
            sets.append(models[found.name])
    return sets


def _unchecked_arrays(facts: Facts, contents: Contents) -> list[str]:
    """Locate the numpy arrays that may be weights, and were not read as tensors."""
    if not any(name.startswith("numpy.") for name in contents.checkpoint.inventory.imports):
        return []
    nodes = walk(contents.checkpoint.root, outside_tensors)
    arrays = [where for where, node in nodes if is_array(node) and _is_chosen(where, contents.key)]
    # Beside weights, arrays are random state and metrics, unless they are named like weights.
    has_weights = any(weights.kind != "tensors" for weights in facts.weights)
    are_weights = not has_weights or any(where.rpartition(".")[2] in VECTORS for where in arrays)
    return arrays if are_weights else []


def _is_chosen(path: str, key: str | None) -> bool:
    return key is None or f"{path}.".startswith(f"{key.rstrip('.')}.")


def _from_keys(found: WeightSet, contents: Contents) -> WeightFacts:
    weights = WeightFacts(found.name, "state_dict")
    prefix = f"{found.name}." if found.name else ""
    by_key = {
        key: Entry(prefix + key if key else found.name, tensor, tensor.is_parameter or None)
        for key, tensor in found.tensors.items()
    }
    weights.entries = list(by_key.values())
    members = Counter(key.rpartition(".")[0] for key in by_key)
    metadata = found.metadata or {}
    foreign = foreign_layers(by_key)
    for layer in layers_from_keys(found, contents.checkpoint.class_names):
        path = layer.places[0].path
        keys = foreign.get(path) or {role: f"{path}.{role}" if path else role for role in layer.tensors}
        entries = {role: by_key[key] for role, key in keys.items() if key in by_key}
        inferred = LayerFacts(layer, layer.channels, entries)
        inferred.doubtful = layer.family is None and path not in foreign and members[path] > len(entries)
        if layer.family and entries.keys() <= {"weight", "bias"}:
            inferred.waived, inferred.untracked = frozenset(STATISTICS), True
        elif path in foreign or layer.class_name == _FROZEN_CALL:
            inferred.waived = frozenset({COUNTER})  # Other frameworks and frozen programs keep none.
        if contents.fragment:  # ZeRO-3 leaves an empty tensor in the place of each parameter.
            inferred.entries = {role: each for role, each in entries.items() if each.tensor.shape != (0,)}
            inferred.waived = frozenset(ROLES) - inferred.entries.keys()
        record = metadata.get((found.prefix + path).rstrip("."))
        inferred.counter_promised = (entries_of(record) or {}).get("version") == 2
        weights.layers.append(inferred)
    return weights


def _optimizer(found: WeightSet, seen: set[int]) -> OptimizerFacts:
    """Gather an optimizer's tensors at any depth. `seen` has the containers of those before it."""

    def is_new(node: object) -> bool:
        was_seen = id(node) in seen
        seen.add(id(node))
        return not (was_seen or isinstance(node, Tensor) or is_module(node))

    def entries_in(node: object, *path: str) -> list[Entry]:
        nodes = walk(node, is_new, join_path(found.name, *path))
        return [
            Entry(name, each) for name, each in nodes if isinstance(each, Tensor) and not each.is_parameter
        ]

    table = entries_of((entries_of(found.node) or found.node.attributes)["state"]) or {}
    states = []
    # A state_dict numbers the parameters. A pickled optimizer has the parameters themselves as keys.
    for number, (parameter, state) in enumerate(table.items() if is_new(table) else ()):
        tied = isinstance(parameter, Tensor)
        entries = entries_in(state, "state", str(number) if tied else key_text(parameter))
        states.append((entries, parameter.device if tied else None))
    return OptimizerFacts(found.name, states, entries_in(found.node))


def _place_remaining_tensors(facts: Facts, key: str | None) -> None:
    """Take tensors outside any model or state_dict as weights too, if they are all there is or say so."""
    claimed = {entry.tensor for optimizer in facts.optimizers for entry in optimizer.entries}
    claimed |= {entry.tensor for weights in facts.weights for entry in weights.all_entries}
    extras = {entry.tensor for optimizer in facts.optimizers for entry in optimizer.extras}
    loose: dict[str, list[Entry]] = {}
    for entry in facts.tensors:
        if entry.tensor in claimed or not _is_chosen(entry.name, key):
            continue
        # An average's `shadow_params` and a program's constants are weights without their keys.
        says_so = entry.tensor.is_parameter or is_average(entry.owner) or entry.owner.endswith("<constants>")
        if entry.tensor.shape and (says_so or not (facts.weights or entry.tensor in extras)):
            loose.setdefault(entry.owner if facts.weights else "", []).append(entry)
        else:
            facts.others.append(entry)
    facts.weights += [WeightFacts(name, "tensors", entries) for name, entries in loose.items()]
