"""The arguments that a checkpoint, or its config, has recorded for a constructor."""

from contextlib import suppress
from typing import Any

from sbnconv._architectures import Record
from sbnconv._checkpoint import Object, copy_tree, entries_of
from sbnconv._load.constructor import REQUIRED, Constructor
from sbnconv._load.materialise import materialise
from sbnconv._load.trust import unreviewed_names

# What changes a library model's arithmetic but not its keys. timm's training script has its own names.
_LIBRARY_SETTINGS = {
    "timm": {
        "act_layer": "act_layer",
        "output_stride": "output_stride",
        "bn_eps": "bn_eps",
        "gp": "global_pool",
    },
    "torchvision": {name: name for name in ("replace_stride_with_dilation", "transform_input", "bn_eps")},
}
# These fetch weights that are about to be replaced.
DOWNLOADS = ("pretrained", "pretrained_backbone", "use_pretrained")
_NAMESPACES = ("argparse.Namespace", "types.SimpleNamespace")
_DEEPEST = 4


class Settings(dict[Any, Any]):
    """Stands in for a recorded dict or Namespace: code may read it either way."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class _NeedsCode(Exception):
    """Making the value would import and run what the file names."""


def recorded_arguments(
    constructor: Constructor, record: Record, *, trust: bool
) -> tuple[dict[str, object], list[str]]:
    """Those that differ from the defaults, and the names of any that cannot be read without `trust`."""
    nodes = _for_library(constructor, record) if constructor.is_library else _for_user(constructor, record)
    arguments: dict[str, object] = {}
    unread = []
    for name, node in nodes.items():
        try:
            value = False if name in DOWNLOADS and node is True else _value(node, trust, _DEEPEST)
        except _NeedsCode:
            unread.append(name)
            continue
        if not _are_same(value, constructor.defaults.get(name, REQUIRED)):
            arguments[name] = value
    return arguments, unread


def _for_library(constructor: Constructor, record: Record) -> dict[str, Any]:
    library = constructor.spec.partition(":")[0]
    known = record.settings | record.model_args
    nodes = {
        name: known[key] for key, name in _LIBRARY_SETTINGS[library].items() if known.get(key) is not None
    }
    if library == "timm" and record.is_timms and record.name_for(constructor.name.partition(".")[0]):
        nodes |= {name: node for name, node in record.model_args.items() if name not in DOWNLOADS}
    return nodes


def _for_user(constructor: Constructor, record: Record) -> dict[str, Any]:
    known = record.settings | record.model_args
    if hasattr(constructor.call, "save_hyperparameters"):  # Lightning's rules, for Lightning's modules
        if record.hyper_parameters_name in constructor.defaults:
            return {str(record.hyper_parameters_name): record.hyper_parameters}
        known |= record.hyper_parameters
        if constructor.takes_more:
            own = {name: node for name, node in record.hyper_parameters.items() if not name.startswith("_")}
            return {name: node for name, node in known.items() if name in constructor.defaults} | own
    return {name: node for name, node in known.items() if name in constructor.defaults}


def _value(node: object, trust: bool, depth: int) -> object:
    """The real value of a node of the tree."""
    if node is None or isinstance(node, str | int | float):
        return node
    is_namespace = isinstance(node, Object) and node.class_name in _NAMESPACES
    entries = node.attributes if isinstance(node, Object) and is_namespace else entries_of(node)
    if entries is not None and depth:
        settings = Settings()
        for key, value in entries.items():
            with suppress(_NeedsCode):  # such as a Path among a script's arguments
                settings[key] = _value(value, trust, depth - 1)
        return settings
    if unreviewed_names(node, {}) and not trust:
        raise _NeedsCode
    try:
        return materialise(copy_tree(node))
    except Exception as error:  # The file's own code can raise anything.
        raise _NeedsCode from error


def _are_same(value: object, default: object) -> bool:
    if isinstance(value, list | tuple) and isinstance(default, list | tuple):
        return len(value) == len(default) and all(map(_are_same, value, default))
    return value is default or (isinstance(value, str | int | float) and (value == default) is True)
