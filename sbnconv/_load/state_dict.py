"""A file's weights under a model's keys: prefixes, leftovers and module versions."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import torch

from sbnconv._architectures import (
    Shape,
    densenet_key,
    is_batch_counter,
    is_flop_counter,
    is_leftover,
    tensors_of,
)
from sbnconv._checkpoint import Tensor, WeightSet, copy_tree, entries_of, plain_tensor
from sbnconv._errors import SbnconvError, describe
from sbnconv._layers import attributes, find_modules, prefix_remover, renamed_keys
from sbnconv._load.constructor import has_shape
from sbnconv._load.materialise import materialise
from sbnconv._load.mismatch import Mismatch
from sbnconv._load.strict import State, UnloadableWeights, Versions, load_strictly, looks_folded
from sbnconv._load.trust import unreviewed_names
from sbnconv._log import quiet
from sbnconv._text import count, listing

logger = logging.getLogger(__name__)


class Loading(NamedTuple):
    """What came of giving the weights to one model."""

    mismatch: Mismatch
    # A sentence for each difference that does not stop the load, such as a cast.
    notes: list[str]
    # The key in the file of each tensor, by the key under which the model was given it.
    file_keys: dict[str, str]


class FileWeights:
    """One set of weights, read once for however many models are tried.

    Args:
        weights: A state_dict, or a pickled model whose tensors are taken. It is not changed.
        trust: Whether a module's extra state may import and run code.
        keeps_prefix: Leaves on a prefix that every key has, such as Lightning's `model.`.
    """

    def __init__(self, weights: WeightSet, *, trust: bool = False, keeps_prefix: bool = False) -> None:
        self._set = weights
        self._trust = trust
        self._tensors = tensors_of(weights)
        main = [key for key in self._tensors if not is_leftover(key)]
        self._unwrap = prefix_remover(main)
        self._bare = renamed_keys(self._tensors, self._unwrap)
        bare = [key for key in self._bare.values() if not is_leftover(key)]
        shared = [] if keeps_prefix else os.path.commonprefix(bare).split(".")[:-1]  # noqa: RUF071
        self._prefixes = ["".join(f"{part}." for part in shared[:depth]) for depth in range(len(shared) + 1)]

    def prefix_for(self, own_keys: Collection[str]) -> str:
        """What every key has in front of a model's own, beyond the prefixes of wrappers. Usually nothing."""
        own = set(own_keys)
        return max(
            self._prefixes,
            key=lambda prefix: sum(
                densenet_key(key.removeprefix(prefix)) in own for key in self._bare.values()
            ),
        )

    def shapes_for(self, own_keys: Collection[str]) -> dict[str, Shape]:
        """The shapes that a model with these keys should have, batch counters aside."""
        names = self._names(self.prefix_for(own_keys), own_keys)
        return {name: self._tensors[key].shape for name, key in names.items() if not is_batch_counter(name)}

    def load_into(self, model: torch.nn.Module) -> Loading:
        """Load what fits through the model's own `load_state_dict`, so that it migrates old keys."""
        own = model.state_dict(keep_vars=True)
        unwrap_own = prefix_remover(own)
        own_keys = {bare: key for key, bare in renamed_keys(own, unwrap_own).items()}
        prefix = self.prefix_for(own_keys)
        file_keys = {own_keys.get(name, name): key for name, key in self._names(prefix, own_keys).items()}
        state = {name: self._values[key] for name, key in file_keys.items()}
        state |= self._other_state(prefix, own_keys)

        def rename_module(path: str) -> str:
            return f"{self._unwrap(path)}.".removeprefix(prefix)[:-1]

        used = set(file_keys.values())
        notes = _leftover_notes([key for key in self._tensors if key not in used]) + _cast_notes(state, own)
        if prefix:
            notes.append(
                f"The prefix `{prefix}` was taken off the keys. Whatever the module that added it does to "
                "inputs or outputs is left out."
            )
        if self._set.kind == "model":
            notes += _eps_notes(_eps_by_path(self._set.node, rename_module), _eps_by_path(model, unwrap_own))
            versions = [_current_versions(own, state)]
        else:
            # safetensors records no versions, and some modules refuse to load without theirs.
            saved = _saved_versions(self._set, rename_module)
            versions = [saved] if saved else [saved, _current_versions(own, state)]
        logger.debug("Loading %s into a %s", count(len(state), "tensor"), type(model).__name__)
        with quiet():
            missing, unexpected, wrong = load_strictly(model, state, versions)
        misshapen = {file_keys[key]: shapes for key, shapes in wrong.items()}
        is_folded = looks_folded(missing, unexpected, state)
        unexpected = [file_keys.get(key, key) for key in unexpected]
        return Loading(Mismatch(missing, unexpected, misshapen, self._set.name, is_folded), notes, file_keys)

    def _names(self, prefix: str, own_keys: Collection[str]) -> dict[str, str]:
        """Each of the file's keys by the model's name for it, without leftovers that the model lacks."""
        names = {}
        for key, bare in self._bare.items():
            name = bare.removeprefix(prefix)
            if name not in own_keys and densenet_key(name) in own_keys:
                name = densenet_key(name)
            is_own = name in own_keys and bare.startswith(prefix)
            if is_own or not (is_leftover(bare) or is_leftover(name)):
                names[name] = key
        return names

    @cached_property
    def _values(self) -> dict[str, torch.Tensor]:
        return _real_tensors(self._tensors)

    def _other_state(self, prefix: str, own_keys: Mapping[str, str]) -> dict[str, Any]:
        """The entries that are no tensors, such as `_extra_state`, where the model has their keys."""
        nodes = {}
        for key, node in ({} if self._set.kind == "model" else self._set.entries).items():
            name = self._unwrap(key).removeprefix(prefix)
            if name in own_keys and not isinstance(node, Tensor):
                nodes[own_keys[name]] = node
        if not nodes:
            return {}
        if not self._trust and (names := unreviewed_names(nodes, {})):
            raise UnloadableWeights(
                f"loading {listing(nodes)} would import and run code that sbnconv has not reviewed: "
                f"{', '.join(names)}. Pass --trust if you trust the file."
            )
        return _materialised(nodes)


def _leftover_notes(keys: list[str]) -> list[str]:
    groups = {
        "that a FLOP counter left": [key for key in keys if is_flop_counter(key)],
        "of a loss": [key for key in keys if not is_flop_counter(key)],
    }
    return [
        f"Set aside {count(len(found), 'key')} {what} ({listing(found, 2)})."
        for what, found in groups.items()
        if found
    ]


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
    return _materialised(plain)


def _materialised(nodes: State) -> dict[str, Any]:
    try:
        values: dict[str, Any] = materialise(copy_tree(nodes))
    except SbnconvError as error:
        raise UnloadableWeights(*error.args) from error
    except Exception as error:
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


def _current_versions(own: State, state: State) -> Versions:
    """For weights that record none. The classes are today's, but a layer may predate its counter."""
    absent = own.keys() - state.keys()
    older = {key.rpartition(".")[0] for key in absent if is_batch_counter(key)}
    versions: Versions = getattr(own, "_metadata", {})
    return {path: entry for path, entry in versions.items() if path not in older}


def _cast_notes(state: State, own: State) -> list[str]:
    casts = Counter(
        (value.dtype, own[key].dtype)
        for key, value in state.items()
        if torch.is_tensor(value) and has_shape(own.get(key))
    )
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
