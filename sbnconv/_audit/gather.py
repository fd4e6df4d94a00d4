"""Gathers the facts about a file or a live model, so that no rule has to open it again."""

from pathlib import Path
from typing import TYPE_CHECKING

from sbnconv._audit.facts import VECTORS, Facts
from sbnconv._audit.from_file import gather_file
from sbnconv._audit.options import AuditOptions
from sbnconv._caller import option
from sbnconv._checkpoint import is_onnx_file
from sbnconv._errors import SbnconvError
from sbnconv._layers import Contents
from sbnconv._report import Note
from sbnconv._text import count

if TYPE_CHECKING:
    import torch


def gather_facts(source: "Path | torch.nn.Module", options: AuditOptions) -> Facts:
    """What there is to know about a checkpoint, an ONNX file or a live model, its values included."""
    facts = _gather_structure(source, options.load.key)
    _scan_values(facts)
    facts.notes += _limits_of_knowledge(facts)
    if options.runs_model:
        _run_on_data(facts, source, options)
    return facts


def _run_on_data(facts: Facts, source: "Path | torch.nn.Module", options: AuditOptions) -> None:
    if facts.is_graph:
        raise SbnconvError(
            f"an ONNX graph cannot be run as in training, which {option('--data', 'data')} needs. Leave that "
            "out, or audit the checkpoint that it was exported from."
        )
    if not any(layer.has_statistics for layer in facts.layers):
        facts.notes.append(
            "The data was not used, since no running statistics were found to compare it with."
        )
        return
    from sbnconv._audit.from_data import run_live_model, run_saved_models

    try:
        if isinstance(source, Path):
            assert facts.contents is not None
            run_saved_models(facts, facts.contents, options)
        else:
            run_live_model(facts, source, options)
    except SbnconvError as error:  # A rule may yet find the cause.
        facts.run_failure = error


def _gather_structure(source: "Path | torch.nn.Module", key: str | None) -> Facts:
    if not isinstance(source, Path):
        from sbnconv._audit.from_live import gather_live

        return gather_live(source)
    if not is_onnx_file(source):
        return gather_file(Contents(source, key))
    if key is not None:
        raise SbnconvError(f"an ONNX file has one set of weights. Leave {option('--key', 'key')} out.")
    from sbnconv._audit.from_onnx import gather_onnx

    return gather_onnx(source)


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


def _limits_of_knowledge(facts: Facts) -> list[str]:
    notes = []
    if arrays := facts.arrays:
        notes.append(
            f"Nothing in {count(len(arrays), 'numpy array')} was checked. If they are weights, save them as "
            f"torch tensors and audit that file: {', '.join(where or '(top level)' for where in arrays)}"
        )
    elif not facts.tensors:
        notes.append("It holds no tensors, so there were no weights to check.")
    if facts.hidden_layers and facts.tensors and not any(facts.layers):
        notes.append(f"No BatchNorm was found, but there may be some: {facts.hidden_layers}.")
    state_dicts = (weights for weights in facts.weights if weights.kind == "state_dict")
    if any(not layer.class_name for weights in state_dicts for layer in weights.layers):
        notes.append(
            Note("layers-from-keys", "Layers are inferred from keys, which record no class, eps or mode.")
        )
    unchecked: dict[str, dict[str, None]] = {}
    in_layers = (entry for layer in facts.layers for entry in layer.entries.values())
    for entry in (*facts.tensors, *in_layers):
        if reason := facts.scan.unchecked.get(entry.tensor):
            unchecked.setdefault(reason, {})[entry.name] = None
    for reason, names in unchecked.items():
        tensors = count(len(names), "tensor")
        notes.append(f"The values of {tensors} were not checked ({reason}): {', '.join(names)}")
    return notes
