"""Loads a file's tensors into a model, strictly, and returns what does not fit."""

import logging
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping

import torch

from sbnconv._checkpoint import Tensor, WeightSet, copy_tree, entries_of, plain_tensor
from sbnconv._errors import SbnconvError, describe
from sbnconv._layers import attributes, find_modules, prefix_remover, renamed_keys, state_dict_of
from sbnconv._load.materialise import materialise
from sbnconv._load.mismatch import Mismatch
from sbnconv._load.trust import unreviewed_names
from sbnconv._log import quiet
from sbnconv._text import count, listing

logger = logging.getLogger(__name__)

Tensors = Mapping[str, torch.Tensor]
Versions = dict[str, dict[str, object]]


class UnloadableWeights(SbnconvError):
    """The file's tensors cannot be read, or the model raised an error on being given them."""


def load_weights(model: torch.nn.Module, weights: WeightSet, notes: list[str]) -> Mismatch:
    """Load what fits, wrapper prefixes aside, and return what does not.

    Args:
        model: Changed in place, through its own `load_state_dict`, so that it migrates old keys.
        weights: A state_dict, or a pickled model whose tensors are taken. It is not changed.
        notes: Gets a sentence for each difference that does not stop the load, such as a cast.
    """
    entries = state_dict_of(weights.node) if weights.kind == "model" else weights.tensors
    tensors = {key: value for key, value in entries.items() if isinstance(value, Tensor)}
    own = model.state_dict(keep_vars=True)
    remove = prefix_remover(tensors)
    own_keys = {bare: key for key, bare in renamed_keys(own, prefix_remover(own)).items()}
    file_keys = {own_keys.get(bare, bare): key for key, bare in renamed_keys(tensors, remove).items()}
    values = _real_tensors(tensors)
    state = OrderedDict((key, values[original]) for key, original in file_keys.items())
    versions = _current_versions(own, state) if weights.kind == "model" else _saved_versions(weights, remove)
    state._metadata = versions  # type: ignore[attr-defined]

    sized = {key: value for key, value in own.items() if _has_shape(value)}
    wrong = [key for key in state if key in sized and not _shape_fits(state[key], sized[key])]
    misshapen = {file_keys[key]: (tuple(state.pop(key).shape), tuple(sized[key].shape)) for key in wrong}
    notes += _cast_notes(state, sized)
    if weights.kind == "model":
        notes += _eps_notes(_eps_by_path(weights.node, remove), _eps_by_path(model, prefix_remover(own)))
    logger.debug("Loading %s into a %s", count(len(state), "tensor"), type(model).__name__)
    try:
        with quiet():
            result = model.load_state_dict(state, strict=False, assign=any(v.is_meta for v in sized.values()))
    except Exception as error:
        cause = " ".join(str(error).split())[:400] or describe(error)
        raise UnloadableWeights(f"the model refuses the weights ({cause}). Check --model.") from error
    # safetensors stores a tied weight under one of its names only.
    filled = {id(own[key]) for key in (*state, *wrong) if key in own}
    missing = [key for key in result.missing_keys if key not in own or id(own[key]) not in filled]
    unexpected = [file_keys.get(key, key) for key in result.unexpected_keys]
    return Mismatch(missing, unexpected, misshapen, weights.name)


def _has_shape(value: object) -> bool:
    return torch.is_tensor(value) and not torch.nn.parameter.is_lazy(value)


def _shape_fits(saved: torch.Tensor, own: torch.Tensor) -> bool:
    # torch itself reads a one-element vector into a scalar, for files from before 0.4.
    return saved.shape == own.shape or (own.dim() == 0 and saved.shape == (1,))


def _real_tensors(tensors: dict[str, Tensor]) -> dict[str, torch.Tensor]:
    plain = {key: plain_tensor(tensor) for key, tensor in tensors.items()}
    if empty := [key for key, tensor in plain.items() if tensor.view is None]:
        first = tensors[empty[0]]
        raise UnloadableWeights(
            f"the file has no plain values for {listing(empty)} ({first.subclass or first.form}). "
            "Save a full state_dict of ordinary tensors."
        )
    if names := unreviewed_names(plain, {}):
        raise UnloadableWeights(
            f"its tensors carry code with them ({', '.join(names)}). Save plain tensors instead."
        )
    try:
        values: dict[str, torch.Tensor] = materialise(copy_tree(plain))
    except SbnconvError as error:
        raise UnloadableWeights(*error.args) from error
    except (RuntimeError, TypeError, ValueError, AttributeError) as error:
        raise UnloadableWeights(
            f"torch cannot rebuild its tensors ({describe(error)}). Save it again."
        ) from error
    return values


def _saved_versions(weights: WeightSet, remove: Callable[[str], str]) -> Versions:
    """Module versions decide how old keys are migrated, and whether a counter may be absent."""
    versions: Versions = {}
    for path, entry in (weights.metadata or {}).items():
        version = (entries_of(entry) or {}).get("version")
        if isinstance(path, str) and isinstance(version, int) and f"{path}.".startswith(weights.prefix):
            versions[remove(path[len(weights.prefix) :])] = {"version": version}
    return versions


def _current_versions(own: Tensors, state: Tensors) -> Versions:
    """A pickled model records no versions. Its classes are today's, but a layer may predate its counter."""
    absent = own.keys() - state.keys()
    older = {key.rpartition(".")[0] for key in absent if key.endswith("num_batches_tracked")}
    versions: Versions = getattr(own, "_metadata", {})
    return {path: entry for path, entry in versions.items() if path not in older}


def _cast_notes(state: Tensors, own: Tensors) -> list[str]:
    casts = Counter((value.dtype, own[key].dtype) for key, value in state.items() if key in own)
    return [
        f"Cast {count(number, 'tensor')} from {saved} to the model's {built}."
        for (saved, built), number in casts.items()
        if saved != built
    ]


def _eps_by_path(model: object, remove: Callable[[str], str]) -> dict[str, float]:
    values = {remove(found.name): attributes(found.module).get("eps") for found in find_modules({"": model})}
    return {path: eps for path, eps in values.items() if isinstance(eps, float)}


def _eps_notes(saved: dict[str, float], built: dict[str, float]) -> list[str]:
    """Scripts often change eps after building. The weights still fit, and the outputs differ."""
    paths = [path for path, eps in saved.items() if built.get(path, eps) != eps]
    if not paths:
        return []
    return [
        f"The outputs will differ from the saved model's: {listing(paths)} had another eps "
        f"({saved[paths[0]]:g}, not {built[paths[0]]:g}). Set it when building the model."
    ]
