"""Facts from running the model on real inputs. Importing this imports torch."""

import logging
import math
from dataclasses import replace

import torch

from sbnconv._audit.drift import ENOUGH_SAMPLES, FEWEST_SAMPLES
from sbnconv._audit.facts import DataRun, Facts, LayerFacts, WeightFacts
from sbnconv._audit.measure import measure
from sbnconv._audit.options import AuditOptions
from sbnconv._caller import option
from sbnconv._data import Samples
from sbnconv._errors import SbnconvError
from sbnconv._layers import Contents, Layer, unwrap
from sbnconv._log import quiet
from sbnconv._model import Model, load_model
from sbnconv._run import held_in_eval, layers_with_statistics, open_model_data, preserved_state
from sbnconv._text import count, listing

_logger = logging.getLogger(__name__)

# A loader may be endless, or sorted by class. So much is read before samples are drawn from it.
_MOST_READ = 65_536
_MOST_BYTES_READ = 512 << 20
# Work is counted in input values, since a sample may be a row of a table or a scan of a body.
_PHOTOGRAPH = 3 * 224 * 224
_VALUES_IN_ALL, _VALUES_IN_A_BATCH = 256 * _PHOTOGRAPH, 48 * _PHOTOGRAPH
_MOST_SAMPLES = 4096


def run_live_model(facts: Facts, model: torch.nn.Module, options: AuditOptions) -> None:
    """Add to the facts about `model` what it does on `options.data`."""
    (weights,) = facts.weights
    inner = unwrap(model)  # DDP's forward would wait for the other ranks.
    layers = layers_with_statistics(inner)
    _require_layers(inner, layers, weights)
    by_module = {id(each.layer.module): each for each in weights.layers}
    known = {layer: by_module[id(layer.module)] for layer in layers}
    weights.run = _run(inner, known, _open_samples(inner, options), facts.notes)
    watched = set(known.values())
    if compiled := [each.name for each in weights.layers if each.has_statistics and each not in watched]:
        number = count(len(compiled), "compiled layer")
        facts.notes.append(f"{number} could not be watched on the data: {', '.join(compiled)}")


def run_saved_models(facts: Facts, contents: Contents, options: AuditOptions) -> None:
    """Load each set of weights that has layers, and add what it does on `options.data`.

    A set that cannot be loaded or run gets a note, unless that is so for all.
    """
    sets = [weights for weights in facts.weights if any(layer.has_statistics for layer in weights.layers)]
    samples = None
    failures = {}
    for weights in sets:
        part = contents.part(weights.name) if len(facts.weights) > 1 and weights.name else contents
        try:
            loaded = load_model(options.load.source(part.path), part)
            known = _match_layers(loaded, weights)
            # A loader may be good for one reading only, and the sets of a file are mostly one architecture.
            samples = samples or _open_samples(loaded.module, options, loaded)
            facts.notes += loaded.notes
            if not any(each.run for each in sets):
                facts.architecture = loaded.architecture or facts.architecture
            weights.run = _run(loaded.module, known, samples, facts.notes)
        except SbnconvError as error:
            failures[weights.name] = error
    if sets and len(failures) == len(sets):
        raise failures[sets[0].name]
    for name, failure in failures.items():
        reason = str(failure).removeprefix(f"{contents.path}: ")
        facts.notes.append(f"The weights in {name} were not run on the data: {reason}")


def _match_layers(loaded: Model, weights: WeightFacts) -> dict[Layer, LayerFacts]:
    """The facts from the file about each of the model's layers. One that it renamed gets its own."""
    is_module = isinstance(loaded.module, torch.nn.Module)
    layers = layers_with_statistics(loaded.module) if is_module else []
    _require_layers(loaded.module, layers, weights)
    by_name = {each.name: each for each in weights.layers}
    known = {}
    in_file = {layer.module: saved for layer, saved in loaded.saved.items()}
    for layer in layers:
        saved = in_file[layer.module]
        own = by_name.get(saved[0].name) if saved else None
        known[layer] = own or LayerFacts(layer, layer.channels, {})
    return known


def _require_layers(model: object, layers: list[Layer], weights: WeightFacts) -> None:
    if layers or not any(layer.has_statistics for layer in weights.layers):
        return
    if isinstance(model, torch.nn.Module) and not isinstance(model, torch.jit.ScriptModule):
        raise SbnconvError("the model has no BatchNorm that can be watched as it runs. Leave the data out.")
    advice = option("Name its architecture with --model.", "Pass the model that it was made from.")
    raise SbnconvError(f"the layers of a compiled program cannot be watched as it runs. {advice}")


def _open_samples(model: torch.nn.Module, options: AuditOptions, loaded: Model | None = None) -> Samples:
    assert options.data is not None
    with preserved_state(model), quiet():  # A loader draws from the random state.
        return open_model_data(
            model,
            options.data,
            specs=options.inputs,
            input_shape=loaded.config.shape if loaded else None,
            configured=loaded.config.normalization if loaded else None,
            limit=_MOST_READ,
            limit_bytes=_MOST_BYTES_READ,
        )


def _run(model: torch.nn.Module, known: dict[Layer, LayerFacts], data: Samples, notes: list[str]) -> DataRun:
    values = max(sum(array.size for array in data.first().values()), 1)
    samples = _draw(data, min(max(_VALUES_IN_ALL // values, 2 * ENOUGH_SAMPLES), _MOST_SAMPLES))
    batch_size = max(_VALUES_IN_A_BATCH // values, 2)
    _logger.info("Running %d of %d samples, in batches of up to %d", len(samples), len(data), batch_size)
    frozen = _frozen_layers(model, known)
    with quiet():
        found = measure(model, list(known), frozen, samples, batch_size)
    drifts = {known[layer]: drift for layer, drift in found.drifts.items() if drift}
    first = next(iter(found.drifts), None)
    run = DataRun(
        samples=samples.used,
        drifts=drifts,
        stale=[known[layer] for layer in found.stale],
        mismatch=(known[first], found.rescaling) if first and found.rescaling else None,
        normalization=samples.normalization,
        gap=found.gap,
    )
    limits = _limits(run, data)
    if idle := [each.name for layer, each in known.items() if layer not in found.drifts]:
        limits.append(f"{count(len(idle), 'layer')} did not run on the data in eval mode: {', '.join(idle)}")
    if blind := [known[layer].name for layer, drift in found.drifts.items() if drift is None]:
        limits.append(
            f"{count(len(blind), 'layer')} could not be compared with the data, for want of finite "
            f"statistics or of enough finite inputs: {', '.join(blind)}"
        )
    excused = [
        known[layer].name for layer in frozen if (drift := found.drifts.get(layer)) and drift.is_excessive
    ]
    if excused and not run.mismatch:
        limits.append(
            f"The data does not fit the statistics of {count(len(excused), 'frozen layer')}, which is normal "
            f"if the model was trained so: {listing(excused, 8)}"
        )
    notes += [*samples.notes(), *limits]
    return run


def _draw(samples: Samples, most: int) -> Samples:
    """At most about `most`, in proportion from each group. The largest group comes first."""
    share = min(most / len(samples), 1)
    groups = sorted(samples.groups, key=len, reverse=True)
    drawn = [group[: math.ceil(share * len(group))] for group in groups[:most]]
    return replace(samples, groups=drawn)


def _frozen_layers(model: torch.nn.Module, known: dict[Layer, LayerFacts]) -> list[Layer]:
    """Those that train on their running statistics. The facts learn which of them recalibrate would skip."""
    held = held_in_eval(model, [layer.module for layer in known])
    # A new container around a model in eval mode is in training mode, and freezes nothing.
    owners = (
        module for module in model.modules() if next(module.parameters(recurse=False), None) is not None
    )
    is_meant = not model.training or any(module.training for module in owners)
    for layer, facts in known.items():
        facts.held_in_eval = layer.is_frozen or layer.module in held
    return [layer for layer in known if layer.is_frozen or (is_meant and layer.module in held)]


def _limits(run: DataRun, data: Samples) -> list[str]:
    samples = count(run.samples, "sample")
    if run.samples < FEWEST_SAMPLES:
        notes = [
            f"With {samples} there is too little data to judge the statistics: so few show only a grossly "
            f"wrong scaling. Give at least {ENOUGH_SAMPLES}."
        ]
    elif run.samples < ENOUGH_SAMPLES:
        notes = [
            f"With {samples} there is too little data to see any but large faults in the statistics. Give "
            f"at least {ENOUGH_SAMPLES}."
        ]
    else:
        notes = []
    if data.is_cut_short:
        notes.append(
            f"Only the loader's first {count(len(data), 'sample')} were read. If it is sorted, they are not "
            "typical: shuffle it."
        )
    return notes
