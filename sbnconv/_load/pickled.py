"""A model that was pickled whole."""

import logging
from pathlib import Path

import torch

from sbnconv._checkpoint import Object, copy_tree
from sbnconv._errors import SbnconvError, describe
from sbnconv._layers import (
    Change,
    Goal,
    add_missing_defaults,
    apply_changes,
    decide,
    disarm_wrappers,
    find_modules,
    layers_among,
    replace_foreign_classes,
    unwrap,
)
from sbnconv._load.materialise import materialise
from sbnconv._load.packages import require
from sbnconv._load.trust import unreviewed_names
from sbnconv._user_code import make_importable

logger = logging.getLogger(__name__)

# They save a class by value, as calls of their own functions.
_PICKLERS = ("dill", "cloudpickle")
_USE_MODEL = "--model path/to/file.py:ModelClass, which takes only the tensors from this file"


def load_pickled(node: Object, *, trust: bool) -> tuple[torch.nn.Module, dict[str, torch.nn.Module]]:
    """The model without its wrappers, ready for one CPU process, and its layers by their paths in `node`.

    Args:
        node: A model in a checkpoint's tree. It is not changed.
        trust: Whether it may import and run code that is not on the reviewed list.
    """
    node = copy_tree(node)
    found = find_modules({"": node})
    add_missing_defaults(found)
    layers = layers_among(found)
    foreign = (decide(layer, Goal("sync")) for layer in layers if layer.family and layer.family.package)
    apply_changes([decision for decision in foreign if isinstance(decision, Change)])
    for layer in layers:
        if "process_group" in layer.attributes:  # this process has none to restore
            layer.attributes["process_group"] = None
    substitutes = disarm_wrappers(found, vars(torch.nn.Module()))
    replace_foreign_classes(node, "sync", substitutes)
    wanted = (unwrap(node), {layer.name: layer.module for layer in layers})
    names = unreviewed_names(wanted, substitutes)
    if local := [name for name in names if name.startswith("__main__.") and name != "__main__.__dict__"]:
        raise SbnconvError(
            f"the model needs {', '.join(names)}, and {local[0]} was defined in the script that saved it, so "
            f"not even --trust can import it. Pass {_USE_MODEL}."
        )
    if names and not trust:
        raise SbnconvError(
            f"loading the model would import and run code that sbnconv has not reviewed: {', '.join(names)}. "
            f"Pass --trust if you trust the file, or {_USE_MODEL}."
        )
    if names:
        logger.debug("Trusting %s", ", ".join(names))
        make_importable(Path.cwd())
    for package in _PICKLERS:
        if any(name.startswith(f"{package}.") for name in names):
            require(package, "loading this model")
    try:
        loaded: tuple[torch.nn.Module, dict[str, torch.nn.Module]] = materialise(wanted, substitutes)
    except SbnconvError:
        raise
    except Exception as error:
        lacks_code = isinstance(error, ImportError | AttributeError)
        advice = "Run from the folder that holds its code, with" if lacks_code else "Use"
        raise SbnconvError(
            f"the model cannot be loaded ({describe(error)}). {advice} the versions that saved it, or pass "
            f"{_USE_MODEL}."
        ) from error
    return loaded
