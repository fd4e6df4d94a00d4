"""Gives a file's weights to a model, through prefixes, leftovers, pruning masks and module versions."""

import inspect
import re
from collections import Counter, OrderedDict
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch

from sbnconv._caller import option
from sbnconv._checkpoint import Tensor, WeightSet, copy_tree, entries_of, plain_tensor
from sbnconv._errors import SbnconvError, describe
from sbnconv._layers import attributes, children, class_name, find_modules, renamed_keys
from sbnconv._log import quiet
from sbnconv._model.model import Mismatch, Model
from sbnconv._model.pickled import materialise, trust_option
from sbnconv._model.recognition.keys import (
    Shape,
    densenet_key,
    is_batch_counter,
    is_leftover,
    parents_of,
    pruned_keys,
    state_tensors,
    unwrapper,
)
from sbnconv._model.trust import unreviewed_names
from sbnconv._report import Note
from sbnconv._text import count, join_path, listing, shell_word

State = Mapping[str, Any]
Versions = dict[str, dict[str, object]]

FOLDED = (
    "These weights were already folded: their BatchNorm layers have gone into the kernels and biases. Use "
    "the checkpoint from before that, or name a model that is built in the folded form."
)
_REPARAMETRISED = ("weight_orig", "weight_g", "weight.original", "weight.original0")
# What scripts change in torch's layers after building them, and no tensor shows.
_LAYER_SETTINGS = re.compile(
    r"eps|stride|kernel_size|padding(_mode)?|dilation|ceil_mode|negative_slope|scale_factor|mode"
)


class FileWeights:
    """One set of weights, read once for however many models are tried.

    Args:
        weights: A state_dict, or a pickled model whose tensors are taken. It is not changed.
        trust: Whether a module's extra state may import and run code.
        spare: Keys to set aside if a model lacks them, like those that no model needs.
    """

    def __init__(self, weights: WeightSet, *, trust: bool, spare: Collection[str]) -> None:
        self._set = weights
        self._trust = trust
        self._tensors = state_tensors(weights)
        self._unwrap = unwrapper([key for key in self._tensors if key not in spare])
        self._bare = renamed_keys(self._tensors, self._unwrap)
        self._spare = {key for key, bare in self._bare.items() if key in spare or is_leftover(bare)}
        self.keys = [bare for key, bare in self._bare.items() if key not in self._spare]
        shared = [f"{path}." for key in self.keys[:1] for path in parents_of(key)]
        self._prefixes = ["", *(each for each in shared if all(key.startswith(each) for key in self.keys))]

    def prefix_for(self, own_keys: Collection[str]) -> str:
        """Find what every key has in front of a model's own, such as Lightning's `model.`."""
        return max(
            self._prefixes,
            key=lambda prefix: sum(densenet_key(key.removeprefix(prefix)) in own_keys for key in self.keys),
        )

    def shapes_for(self, own_keys: Collection[str]) -> dict[str, Shape]:
        """Give the shapes that a model with these keys should have, batch counters aside."""
        names, _ = self._names(own_keys)
        return {name: self._tensors[key].shape for name, key in names.items() if not is_batch_counter(name)}

    def load_into(self, model: torch.nn.Module) -> Model:
        """Load what fits through the model's own `load_state_dict`, so that it migrates old keys."""
        own = model.state_dict(keep_vars=True)
        own_keys = {bare: key for key, bare in renamed_keys(own, unwrapper(own)).items()}
        prefix = self.prefix_for(own_keys)
        names, masks = self._names(own_keys)
        file_keys = {own_keys.get(name, name): key for name, key in names.items()}
        state = {name: self.values[key] for name, key in file_keys.items()}
        state |= {own_keys[name]: state[own_keys[name]] * self.values[key] for name, key in masks.items()}
        state |= self._other_state(prefix, own_keys)
        # safetensors and whole models record no versions, and some modules refuse to load without theirs.
        saved = self._saved_versions(prefix)
        versions = [saved] if saved else [saved, _current_versions(own, state)]
        with quiet():
            mismatch = _load(model, state, versions)
        notes = []
        used = {*file_keys.values(), *masks.values()}
        if unused := [key for key in self._tensors if key not in used and not is_batch_counter(key)]:
            text = f"Set aside {count(len(unused), 'key')} that cannot affect the outputs: {listing(unused)}."
            notes.append(Note("keys-set-aside", text))
        if mismatch:
            mismatch.path, mismatch.cause = self._set.name, self._cause(mismatch, model, state, prefix)
            mismatch.unexpected = [file_keys.get(key, key) for key in mismatch.unexpected]
            mismatch.misshapen = {file_keys[key]: shapes for key, shapes in mismatch.misshapen.items()}
        elif self._set.kind == "model":
            notes += self._follow_saved_layers(model, prefix)
        return Model(model, notes=notes, mismatch=mismatch, wrapper=prefix[:-1])

    @cached_property
    def values(self) -> dict[str, torch.Tensor]:
        """The tensors, by the file's keys."""
        plain = {key: plain_tensor(tensor) for key, tensor in self._tensors.items()}
        if empty := [key for key, tensor in plain.items() if tensor.view is None]:
            first = self._tensors[empty[0]]
            raise SbnconvError(
                f"the file has no plain values for {listing(empty)} ({first.subclass or first.form}). "
                "Save a full state_dict of ordinary tensors."
            )
        return self._materialised(plain)

    def _materialised(self, nodes: State) -> dict[str, Any]:
        if not self._trust and (names := unreviewed_names(nodes, {})):
            raise SbnconvError(
                f"loading its weights would import and run code that sbnconv has not reviewed: "
                f"{', '.join(names)}. Pass {trust_option()} if you trust the file."
            )
        try:
            return dict(materialise(copy_tree(nodes)))
        except SbnconvError:
            raise
        except Exception as error:
            raise SbnconvError(f"torch cannot rebuild its tensors ({describe(error)}).") from error

    def _names(self, own_keys: Collection[str]) -> tuple[dict[str, str], dict[str, str]]:
        """Give the file's key for each of a model's, without leftovers that it lacks. Then those of masks."""
        prefix = self.prefix_for(own_keys)
        names = {}
        for key, bare in self._bare.items():
            name = bare.removeprefix(prefix)
            if name not in own_keys and densenet_key(name) in own_keys:
                name = densenet_key(name)
            is_own = name in own_keys and bare.startswith(prefix)
            # A frozen layer has no counter.
            layer = name.rpartition(".")[0]
            is_frozen = is_batch_counter(name) and join_path(layer, "running_mean") in own_keys
            if is_own or not (is_frozen or key in self._spare or is_leftover(name)):
                names[name] = key
        masks = {}
        for name in pruned_keys(names):
            values, mask = (self._tensors[names[f"{name}_{part}"]] for part in ("orig", "mask"))
            if name in own_keys and values.shape == mask.shape:
                names[name], masks[name] = names.pop(f"{name}_orig"), names.pop(f"{name}_mask")
        return names, masks

    def _module_path(self, path: str, prefix: str) -> str:
        return f"{self._unwrap(path)}.".removeprefix(prefix)[:-1]

    def _other_state(self, prefix: str, own_keys: Mapping[str, str]) -> dict[str, Any]:
        """Take the entries that are no tensors, such as `_extra_state`, where the model has their keys."""
        nodes = {}
        for key, node in ({} if self._set.kind == "model" else self._set.entries).items():
            name = self._unwrap(key).removeprefix(prefix)
            if name in own_keys and not isinstance(node, Tensor):
                nodes[own_keys[name]] = node
        return self._materialised(nodes) if nodes else {}

    def _saved_versions(self, prefix: str) -> Versions:
        """Read the versions that decide how old keys migrate, and whether a counter may be absent."""
        versions: Versions = {}
        own = self._set.prefix
        for path, entry in (self._set.metadata or {}).items():
            version = (entries_of(entry) or {}).get("version")
            if isinstance(path, str) and isinstance(version, int) and f"{path}.".startswith(own):
                versions[self._module_path(path[len(own) :], prefix)] = {"version": version}
        return versions

    def _follow_saved_layers(self, model: torch.nn.Module, prefix: str) -> list[Note]:
        """Make torch's layers as a whole saved model has them, since that shows what its tensors cannot."""
        built = dict(model.named_modules(remove_duplicate=False))
        changed = []
        for found in find_modules({"": self._set.node}):
            path = self._module_path(found.name, prefix)
            layer = built.get(path)
            if layer is None or children(found.module):
                continue
            ours, theirs = class_name(layer), class_name(found.module)
            # The owner's own classes may have been renamed, and dropout does nothing in eval mode.
            is_inert = all(re.search("Drop|Identity", name) for name in (ours, theirs))
            if ours != theirs and "torch.nn." in ours + theirs and not (is_inert or layer.state_dict()):
                raise SbnconvError(f"the saved model has a {theirs} at {path}. Name code that builds that.")
            for name, value in attributes(found.module).items():
                is_plain = isinstance(value, str | int | float | tuple) and not unreviewed_names(value, {})
                if _LAYER_SETTINGS.fullmatch(name) and is_plain and getattr(layer, name, value) != value:
                    setattr(layer, name, value)
                    changed.append(f"{path}.{name}={value}")
        return [Note("saved-settings", f"Took {listing(changed)} from the saved model.")] if changed else []

    def _cause(self, mismatch: Mismatch, model: torch.nn.Module, state: State, prefix: str) -> str:
        """Explain a mismatch, given by the model's keys, if it is of a known kind."""
        missing, unexpected = mismatch.missing, mismatch.unexpected
        if unexpected and all(_is_instance_statistic(model, key) for key in unexpected):
            return (
                "These are InstanceNorm's running statistics, which torch kept and used until 0.4. "
                "To use them, build those layers with track_running_stats=True. If the model was run without "
                "them, delete those keys."
            )
        if looks_folded(mismatch, _shapes(state)):
            return FOLDED
        wanted = set(missing)
        paths = (path for key in unexpected for path in parents_of(key) if key[len(path) + 1 :] in wanted)
        for path, hits in Counter(paths).most_common(1):
            if hits > len(unexpected) / 2:
                return (
                    f"The file has it as `{path}` of a larger model. Name that model, or take this part "
                    f"alone with {key_option(self._set, prefix + path)}."
                )
        if any(key.endswith(_REPARAMETRISED) for key in unexpected):
            return "It was saved with a weight norm or spectral norm: apply the same when building the model."
        return ""


def looks_folded(mismatch: Mismatch, saved: Mapping[str, Shape]) -> bool:
    """Whether whole BatchNorm layers are absent, and the `saved` kernels have the biases of folding."""
    layers = [key.removesuffix("running_mean") for key in mismatch.missing if key.endswith("running_mean")]
    are_renamed = any(key.endswith("running_mean") for key in mismatch.unexpected)
    if not layers or are_renamed or any(f"{layer}weight" in saved for layer in layers):
        return False
    kernels = [key.removesuffix("weight") for key, shape in saved.items() if len(shape) > 2]
    return sum(f"{kernel}bias" in saved for kernel in kernels) > len(kernels) / 2


def key_option(weights: WeightSet, path: str) -> str:
    """Spell the `--key` for the module at `path`, with the prefixes of wrappers that the file has."""
    keys = state_tensors(weights)
    unwrap = unwrapper(keys)
    inside = next((key for key in keys if unwrap(key).startswith(f"{path}.")), path)
    key = join_path(weights.name, inside.removesuffix(unwrap(inside)[len(path) :]))
    return option(f"--key {shell_word(key)}", f"key={key!r}")


def shapes_in(model: torch.nn.Module) -> dict[str, Shape | None]:
    """Give each shape by its key without wrappers, batch counters aside. A lazy tensor's is None."""
    state = model.state_dict(keep_vars=True)
    unwrap, shapes = unwrapper(state), _shapes(state)
    keys = (key for key, value in state.items() if torch.is_tensor(value) and not is_batch_counter(key))
    return {unwrap(key): shapes.get(key) for key in keys}


def _load(model: torch.nn.Module, state: State, versions: list[Versions]) -> Mismatch:
    """Load what fits, trying each of `versions` as the `_metadata`."""
    # The model has the first word: an observer, for one, takes on the shapes that it is given.
    for attempt in versions:
        with suppress(Exception):
            if not getattr(_call_load(model, state, attempt, strict=True), "missing_keys", None):
                return Mismatch()
    own = model.state_dict(keep_vars=True)
    wrong = Mismatch.between(_shapes(state), _shapes(own)).misshapen
    # InstanceNorm refuses these even without `strict`.
    old = {key for key in state.keys() - own.keys() if _is_instance_statistic(model, key)}
    try:
        rest = {key: value for key, value in state.items() if key not in wrong and key not in old}
        result = _call_load(model, rest, versions[-1], strict=False)
        missing, unexpected = result.missing_keys, [*result.unexpected_keys, *sorted(old)]
    except Exception as error:
        cause = " ".join(str(error).split())[:400] or describe(error)
        raise SbnconvError(f"the model refuses the weights ({cause}). Is it theirs?") from error
    # safetensors stores a tied weight under one of its names only.
    filled = {id(own[key]) for key in state if key in own}
    return Mismatch(
        [key for key in missing if key not in own or id(own[key]) not in filled], unexpected, wrong
    )


def _call_load(model: torch.nn.Module, state: State, versions: Versions, *, strict: bool) -> Any:
    copy = OrderedDict(state)
    copy._metadata = {path: dict(entry) for path, entry in versions.items()}  # type: ignore[attr-defined]
    # A model's own `load_state_dict` may take fewer arguments than torch's.
    takes_strict = "strict" in inspect.signature(model.load_state_dict).parameters
    options = {"strict": strict} if takes_strict or not strict else {}
    if any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers())):
        options["assign"] = True
    return model.load_state_dict(copy, **options)


def _shapes(state: State) -> dict[str, Shape]:
    """Give the shapes of the tensors in a state_dict. A lazy tensor has none."""
    tensors = {key: value for key, value in state.items() if torch.is_tensor(value)}
    return {key: tuple(each.shape) for key, each in tensors.items() if not torch.nn.parameter.is_lazy(each)}


def _current_versions(own: State, state: State) -> Versions:
    """Give today's versions to weights that record none, but to layers that predate their counter."""
    older = {key.rpartition(".")[0] for key in own.keys() - state.keys() if is_batch_counter(key)}
    versions: Versions = getattr(own, "_metadata", {})
    return {path: entry for path, entry in versions.items() if path not in older}


def _is_instance_statistic(model: torch.nn.Module, key: str) -> bool:
    """Whether the key is that of an InstanceNorm layer's statistics."""
    path, _, role = key.rpartition(".")
    with suppress(AttributeError):
        return role not in ("weight", "bias") and "InstanceNorm" in type(model.get_submodule(path)).__name__
    return False
