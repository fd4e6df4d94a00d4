"""Finds the sets of weights in a file, such as `model`, `ema` and the optimizer, and reads their keys."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from sbnconv._caller import option
from sbnconv._checkpoint.tree import (
    Checkpoint,
    Object,
    Tensor,
    entries_of,
    key_text,
    module_attributes,
    tensors_in,
    walk,
)
from sbnconv._errors import SbnconvError
from sbnconv._text import join_path, listing

SetKind = Literal["model", "state_dict", "optimizer", "loose"]

STATISTICS = ("running_mean", "running_var")
# The tensors of a layer that have one number for each channel.
VECTORS = ("weight", "bias", *STATISTICS)
# What other frameworks put after a BatchNorm layer's name, in the order of `VECTORS`.
_CONVENTIONS = (
    (".weight", ".bias", "._mean", "._variance"),  # Paddle
    (".w_0", ".b_0", ".w_1", ".w_2"),  # Paddle's static graphs
    ("_scale", "_offset", "_mean", "_variance"),  # PaddleClas before 2.0
    ("_s", "_b", "_rm", "_riv"),  # Caffe2 and Detectron: `riv` is the variance, despite its name
    ("/gamma", "/beta", "/moving_mean", "/moving_variance"),  # TensorFlow
    ("/gamma:0", "/beta:0", "/moving_mean:0", "/moving_variance:0"),  # Keras 2
    ("_gamma", "_beta", "_moving_mean", "_moving_var"),  # MXNet
    (".gamma", ".beta", ".running_mean", ".running_var"),  # Gluon
    ("/gamma", "/beta", "/avg_mean", "/avg_var"),  # Chainer
)
_VARIANCES = tuple({convention[-1] for convention in _CONVENTIONS})
_WEIGHT = re.compile(r"((^|[./])(weights?|bias|kernel|running_mean)|\.w_0|.[^_]_(w|weights?))(:0)?$")

_ACCESSORY_CLASSES = ("torch.nn.modules.loss.", "torchmetrics.")
_ADAPTER_KEY = re.compile(r"(?<![a-z])(lora|lokr|hada|ia3|b?oft|vera)[_.]")
_LOSS_NAME = re.compile(
    r"(?!best|min|low)(\w+_)?(loss|criterion)(_?(fn|func|function|state|state_dict))?", re.I
)


@dataclass(frozen=True, eq=False)
class WeightSet:
    """`node` is a whole model, a state_dict, an optimizer or its state, or a dict with stray tensors."""

    path: str
    kind: SetKind
    node: Any
    # Set when `--key` picks the keys of a state_dict that start with it. It ends with a dot.
    prefix: str = ""
    # Every path that holds `node`. `path` is the first.
    aliases: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return join_path(self.path, self.prefix[:-1])

    @property
    def entries(self) -> dict[str, Any]:
        """The keys and values of a state_dict, relative to `name`."""
        entries = (entries_of(self.node) or {}).items()
        return {
            key.removeprefix(self.prefix): value
            for key, value in entries
            if isinstance(key, str) and key.startswith(self.prefix)
        }

    @property
    def tensors(self) -> dict[str, Tensor]:
        entries = self.entries if self.prefix else entries_of(self.node) or {}
        return {
            key: value for key, value in entries.items() if type(value) is Tensor and isinstance(key, str)
        }

    @property
    def metadata(self) -> dict[Any, Any] | None:
        """torch's `_metadata`: each module's version, by its path."""
        return entries_of(self.node.attributes.get("_metadata")) if isinstance(self.node, Object) else None


class Fragment(NamedTuple):
    """What a file is, if by design it holds only a part of a model."""

    # As the code of a note.
    kind: Literal["zero-shard", "adapter"]
    description: str
    remedy: str


def find_fragment(checkpoint: Checkpoint, sets: list[WeightSet]) -> Fragment | None:
    """Recognise a ZeRO shard or an adapter, given the sets of weights that were chosen in it."""
    top, chosen = entries_of(checkpoint.root) or {}, candidates(sets)
    # At stage 3 an empty tensor takes the place of each parameter.
    is_emptied = any(name in top for name in ("ds_version", "ds_config", "param_shapes")) and any(
        tensor.shape == (0,) for weights in chosen for tensor in weights.tensors.values()
    )
    if is_emptied or "zero_stage" in (entries_of(top.get("optimizer_state_dict")) or {}):
        return Fragment(
            "zero-shard",
            f"one rank's shard of a DeepSpeed {'ZeRO-3' if is_emptied else 'ZeRO'} checkpoint",
            "Join the shards with the zero_to_fp32.py that was saved with them, and pass its result.",
        )
    is_named_so = checkpoint.data is not None and checkpoint.data.path.stem == "adapter_model"
    if chosen and all(_is_adapter(list(weights.tensors), is_named_so) for weights in chosen):
        return Fragment(
            "adapter",
            "a LoRA or similar adapter, without the weights of its base model",
            "Merge it into the base model, as peft's merge_and_unload() does, and pass that model.",
        )
    return None


def _is_adapter(keys: list[str], is_named_so: bool) -> bool:
    if keys and all(map(_ADAPTER_KEY.search, keys)):
        return True
    # peft adds the modules that were trained whole, such as a head. A full model keeps each `base_layer`.
    is_from_peft = all(key.startswith("base_model.") for key in keys) and any(map(_ADAPTER_KEY.search, keys))
    return (is_named_so or is_from_peft) and not any(".base_layer." in key for key in keys)


def find_weight_sets(root: Any) -> list[WeightSet]:
    """Find every set, in the file's order. What is inside a model or an optimizer belongs to it."""
    sets = []
    plain_dicts: set[int] = set()
    holders = []
    uses: Counter[str] = Counter()
    kind: SetKind | None = None

    def is_container(node: Any) -> bool:
        """`walk` asks about the node that it has just given."""
        return not isinstance(node, Tensor) and kind not in ("model", "optimizer")

    for path, node in walk(root, is_container):
        if isinstance(node, Tensor):
            continue
        kind = _kind(node)
        # An OrderedDict is met twice: as a stand-in, then as the dict of its entries.
        if isinstance(node, Object):
            plain_dicts.add(id(node.entries))
        if kind and id(node) not in plain_dicts:
            # Keys such as tuples or enum members all read alike, and sets are told apart by path.
            uses[path] += 1
            sets.append(WeightSet(path if uses[path] == 1 else f"{path}#{uses[path]}", kind, node))
        if isinstance(node, dict):
            holders.append((path, node))
    paths = {id(found.node): {found.path: None} for found in sets}
    for path, holder in holders:
        for key, value in holder.items():
            if id(value) in paths and (alias := join_path(path, key_text(key))) not in uses:
                paths[id(value)][alias] = None
    return [replace(found, aliases=tuple(paths[id(found.node)])) for found in sets]


def candidates(sets: list[WeightSet]) -> list[WeightSet]:
    """Keep the sets that could be a model's weights. A loss or a transform counts only if it is alone."""
    models = [found for found in sets if found.kind in ("model", "state_dict")]
    if len(models) > 1:
        return [found for found in models if not _is_accessory(found)] or models
    return models or [found for found in sets if found.kind == "loose"]


def _is_accessory(found: WeightSet) -> bool:
    """Whether it is a loss or a metric, or a module without tensors."""
    is_module = found.kind == "model"
    if is_module and found.node.class_name.startswith(_ACCESSORY_CLASSES):
        return True
    keys = (path for path, _ in tensors_in(found.node)) if is_module else iter(found.tensors)
    if _LOSS_NAME.fullmatch(found.path.rpartition(".")[2]):
        # With BatchNorm it may be a model that is kept under a name like `val_loss`.
        return not any(key.endswith("running_mean") for key in keys)
    return next(keys, None) is None


def select(sets: list[WeightSet], key: str | None) -> list[WeightSet]:
    """Find what `--key` names: one set, the sets below it, or part of a set. Without a key, all."""
    if key is None:
        return sets
    key = key.rstrip(".")
    named = [replace(found, path=path) for found in sets for path in found.aliases]
    exact = [found for found in named if found.path == key and found.kind != "loose"]
    below = [found for found in named if found.path == key or found.path.startswith(f"{key}.")]
    above = (found for found in named if not found.path or key.startswith(f"{found.path}."))
    if chosen := exact or below or [part for found in above if (part := _part(found, key))]:
        return list({id(found.node): found for found in chosen}.values())
    names = [found.name for found in candidates(sets) if found.name]
    flag = option("--key", "key")
    advice = (
        f"Choose one of: {listing(names, 20)}." if names else f"They are at its top, so leave {flag} out."
    )
    raise SbnconvError(f"{flag} {key} matches no weights in the file. {advice}")


def select_one(sets: list[WeightSet], key: str | None) -> WeightSet:
    chosen = candidates(select(sets, key))
    if not chosen:
        where = f"under {key}" if key else "in the file"
        raise SbnconvError(f"there is no model and there are no weights {where}. Run `sbnconv audit` on it.")
    if len(chosen) > 1:
        names = listing((found.name or "'' (the top of the file)" for found in chosen), 20)
        flag = option("--key", "key")
        raise SbnconvError(f"it holds several sets of weights. Choose one with {flag}: {names}.")
    return chosen[0]


def _part(found: WeightSet, key: str) -> WeightSet | None:
    """Find the submodule of a model, or the keys of a state_dict, that `key` goes on to name."""
    rest = key[len(found.path) :].lstrip(".")
    if found.kind in ("state_dict", "loose"):
        part = replace(found, kind="state_dict", prefix=f"{rest}.")
        return part if part.tensors else None
    node = found.node
    for name in rest.split("."):
        node = (entries_of((module_attributes(node) or {}).get("_modules")) or {}).get(name)
    return None if module_attributes(node) is None else WeightSet(key, "model", node)


def _kind(node: Any) -> SetKind | None:
    if module_attributes(node) is not None:
        return "model"
    entries = entries_of(node)
    fields = node.attributes if entries is None and isinstance(node, Object) else entries or {}
    if "param_groups" in fields and "state" in fields:
        return "optimizer"
    tensors = {k: v for k, v in (entries or {}).items() if type(v) is Tensor and isinstance(k, str)}
    if not tensors:
        return None
    marked = isinstance(node, Object) and "_metadata" in node.attributes
    has_weights = marked or any(_is_weight(key, tensor) for key, tensor in tensors.items())
    return "state_dict" if has_weights or foreign_layers(tensors) else "loose"


def _is_weight(key: str, tensor: Tensor) -> bool:
    """Tell a weight by its key. A dot is not enough: Lightning keeps scores under their files' names."""
    return key.rpartition(".")[2] in VECTORS or ("." in key and bool(tensor.shape))


def names_weight(key: str) -> bool:
    """Whether torch or another framework would give this name to a layer's tensor."""
    return _WEIGHT.search(key[-32:]) is not None


def foreign_layers(keys: Collection[str]) -> dict[str, dict[str, str]]:
    """Find the layers that are not named as torch would. Each path maps torch's roles to keys."""
    layers: dict[str, dict[str, str]] = {}
    claimed = set()
    for key in keys:
        for convention in _CONVENTIONS if key.endswith(_VARIANCES) else ():
            path = key.removesuffix(convention[-1])
            if path == key or key in claimed:
                continue
            found = {
                role: path + end for role, end in zip(VECTORS, convention, strict=True) if path + end in keys
            }
            # `pixel_mean` and `pixel_variance` are no layer, and `running_var` is torch's own name too.
            is_ambiguous = convention[-1] in ("_variance", ".running_var")
            if "running_mean" in found and ("weight" in found or not is_ambiguous):
                layers[path] = found
                claimed.add(key)
    return layers
