"""Loads a file's tensors into a model, strictly, and explains what does not fit."""

from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from sbnconv._checkpoint import Tensor, WeightSet, copy_tree, entries_of, plain_tensor
from sbnconv._errors import SbnconvError, describe
from sbnconv._layers import attributes, find_modules, prefix_remover, renamed_keys, state_dict_of
from sbnconv._load.materialise import materialise
from sbnconv._load.trust import unreviewed_names
from sbnconv._log import quiet
from sbnconv._text import count, join_path, listing, shell_word

Shape = tuple[int, ...]

_REPARAMETRISED = ("weight_orig", "weight_g", "weight.original", "weight.original0")


@dataclass(frozen=True)
class Mismatch:
    """`missing` has the model's keys, the others the file's. A misshapen key gives (file's, model's)."""

    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    misshapen: dict[str, tuple[Shape, Shape]] = field(default_factory=dict)
    # Where the weights are in the file.
    path: str = ""

    def __bool__(self) -> bool:
        return bool(self.missing or self.unexpected or self.misshapen)

    @property
    def summary(self) -> str:
        shapes = [f"{key} is {list(has)}, not {list(wants)}" for key, (has, wants) in self.misshapen.items()]
        groups = {"missing": self.missing, "unexpected": self.unexpected, "misshapen": shapes}
        return "; ".join(
            f"{count(len(keys), f'{label} key')} ({listing(keys, 2)})"
            for label, keys in groups.items()
            if keys
        )

    @property
    def remedy(self) -> str:
        if extra := _common_prefix(self.unexpected, self.missing):
            key = join_path(self.path, extra[:-1])
            return f"The file's keys have the extra prefix `{extra}`: pass --key {shell_word(key)}."
        if lacking := _common_prefix(self.missing, self.unexpected):
            return (
                f"The file's keys lack the prefix `{lacking}`: build only the model's `{lacking[:-1]}` part."
            )
        if any(key.endswith(_REPARAMETRISED) for key in self.unexpected):
            return (
                "It was saved with pruning or a weight norm in place: apply the same when building the model."
            )
        rows = {has[:1] for has, _ in self.misshapen.values()}
        only_rows = all(has and has[1:] == wants[1:] for has, wants in self.misshapen.values())
        if len(rows) == 1 and only_rows and not (self.missing or self.unexpected):
            return f"If that is the classifier, try --model-arg num_classes={rows.pop()[0]}."
        return "Check that this is the architecture that was trained, with the same --model-arg settings."

    def raise_if_any(self, model_name: str) -> None:
        if self:
            raise SbnconvError(f"the weights do not fit {model_name}: {self.summary}. {self.remedy}")


def load_weights(model: torch.nn.Module, weights: WeightSet, notes: list[str]) -> Mismatch:
    """Load what fits, wrapper prefixes aside, and return what does not."""
    tensors = state_dict_of(weights.node) if weights.kind == "model" else weights.tensors
    tensors = {key: value for key, value in tensors.items() if isinstance(value, Tensor)}
    own = model.state_dict(keep_vars=True)
    remove = prefix_remover(tensors)
    own_keys = {bare: key for key, bare in renamed_keys(own, prefix_remover(own)).items()}
    file_keys = {own_keys.get(bare, bare): key for key, bare in renamed_keys(tensors, remove).items()}
    values = _real_tensors(tensors)
    state: Any = OrderedDict((key, values[original]) for key, original in file_keys.items())
    state._metadata = _metadata(weights, own, state, remove)

    sized = {
        key: value
        for key, value in own.items()
        if torch.is_tensor(value) and not torch.nn.parameter.is_lazy(value)
    }
    # torch itself reads a one-element vector into a scalar, for files from before 0.4.
    wrong = [
        k
        for k in state
        if k in sized and state[k].shape != sized[k].shape and (sized[k].dim() or state[k].shape != (1,))
    ]
    misshapen = {file_keys[key]: (tuple(state.pop(key).shape), tuple(sized[key].shape)) for key in wrong}
    _note_casts(state, sized, notes)
    if weights.kind == "model":
        _note_other_eps(_eps_by_path(weights.node, remove), _eps_by_path(model, prefix_remover(own)), notes)
    try:
        with quiet():
            result = model.load_state_dict(state, strict=False, assign=any(v.is_meta for v in sized.values()))
    except Exception as error:
        cause = " ".join(str(error).split())[:400] or describe(error)
        raise SbnconvError(f"the model refuses the weights ({cause}). Check --model.") from error
    # safetensors stores a tied weight under one of its names only.
    filled = {id(own[key]) for key in (*state, *wrong) if key in own}
    missing = [key for key in result.missing_keys if key not in own or id(own[key]) not in filled]
    return Mismatch(
        missing, [file_keys.get(key, key) for key in result.unexpected_keys], misshapen, weights.name
    )


def _real_tensors(tensors: dict[str, Tensor]) -> dict[str, torch.Tensor]:
    plain = {key: plain_tensor(tensor) for key, tensor in tensors.items()}
    if empty := [key for key, tensor in plain.items() if tensor.view is None]:
        first = tensors[empty[0]]
        raise SbnconvError(
            f"the file has no plain values for {listing(empty)} ({first.subclass or first.form}). "
            "Save a full state_dict of ordinary tensors."
        )
    if names := unreviewed_names(plain, {}):
        raise SbnconvError(
            f"its tensors carry code with them ({', '.join(names)}). Save plain tensors instead."
        )
    try:
        values: dict[str, torch.Tensor] = materialise(copy_tree(plain))
    except (RuntimeError, TypeError, ValueError, AttributeError) as error:
        raise SbnconvError(f"torch cannot rebuild its tensors ({describe(error)}). Save it again.") from error
    return values


def _metadata(
    weights: WeightSet, own: Any, state: dict[str, Any], remove: Callable[[str], str]
) -> dict[str, Any]:
    """Module versions decide how old keys are migrated, and whether a counter may be absent."""
    if weights.kind == "model":  # a pickled model records none: its classes are today's
        absent = own.keys() - state.keys()
        older = {key.rpartition(".")[0] for key in absent if key.endswith("num_batches_tracked")}
        return {path: entry for path, entry in own._metadata.items() if path not in older}
    versions = {}
    for path, entry in (weights.metadata or {}).items():
        version = (entries_of(entry) or {}).get("version")
        if isinstance(path, str) and isinstance(version, int) and f"{path}.".startswith(weights.prefix):
            versions[remove(path[len(weights.prefix) :])] = {"version": version}
    return versions


def _note_casts(state: dict[str, Any], own: dict[str, Any], notes: list[str]) -> None:
    casts = Counter((value.dtype, own[key].dtype) for key, value in state.items() if key in own)
    for (saved, built), number in casts.items():
        if saved != built:
            notes.append(f"Cast {count(number, 'tensor')} from {saved} to the model's {built}.")


def _eps_by_path(model: Any, remove: Callable[[str], str]) -> dict[str, float]:
    values = {remove(found.name): attributes(found.module).get("eps") for found in find_modules({"": model})}
    return {path: eps for path, eps in values.items() if isinstance(eps, float)}


def _note_other_eps(saved: dict[str, float], built: dict[str, float], notes: list[str]) -> None:
    """Scripts often change eps after building. The weights still fit, and the outputs differ."""
    if paths := [path for path, eps in saved.items() if built.get(path, eps) != eps]:
        notes.append(
            f"The outputs will differ from the saved model's: {listing(paths)} had another eps "
            f"({saved[paths[0]]:g}, not {built[paths[0]]:g}). Set it when building the model."
        )


def _common_prefix(longer: list[str], shorter: list[str]) -> str | None:
    """The prefix whose removal turns most of one list of keys into the other."""
    wanted = set(shorter)
    prefixes = Counter(
        key[: dot + 1]
        for key in longer
        for dot, char in enumerate(key)
        if char == "." and key[dot + 1 :] in wanted
    )
    prefix, hits = next(iter(prefixes.most_common(1)), (None, 0))
    return prefix if hits > min(len(longer), len(shorter)) / 2 else None
