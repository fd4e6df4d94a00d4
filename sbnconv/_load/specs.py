"""Builds the model that `--model` names."""

import difflib
import functools
import importlib
import importlib.util
import inspect
import logging
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from sbnconv._errors import SbnconvError, describe
from sbnconv._load.mismatch import Shape
from sbnconv._load.packages import require

logger = logging.getLogger(__name__)

Builder = Callable[..., object]


def build_model(spec: str, arguments: Mapping[str, Any]) -> tuple[torch.nn.Module, Shape | None]:
    """The model, and the shape of its input if its library records one."""
    source, _, name = spec.rpartition(":")
    if not (source and name):
        raise SbnconvError(
            f"--model {spec} does not say where the model is. Write torchvision:NAME, timm:NAME, "
            "package.module:callable or path/to/file.py:callable."
        )
    if source == "torchvision":
        builder = _torchvision_builder(name)
    elif source == "timm":
        builder = timm_builder(name)
    else:
        builder = _users_builder(source, name)
    model = call_builder(builder, arguments, f"--model {spec}")
    return model, timm_input_shape(model, arguments)


def call_builder(builder: Builder, arguments: Mapping[str, Any], what: str) -> torch.nn.Module:
    logger.debug("Building %s with %s", what, dict(arguments) or "no arguments")
    try:
        model = builder(**arguments)
    except (Exception, SystemExit) as error:
        raise SbnconvError(
            f"{what} failed to build ({describe(error)}). Arguments go in as --model-arg NAME=VALUE."
        ) from error
    if not isinstance(model, torch.nn.Module):
        raise SbnconvError(
            f"{what} gave a {type(model).__name__}. Name something that returns a torch.nn.Module."
        )
    return model


def timm_builder(name: str) -> Builder:
    timm = require("timm", "building this model")
    if not timm.is_model(name):
        raise _no_such_model("timm", name, timm.list_models())
    return lambda **arguments: timm.create_model(name, pretrained=False, checkpoint_path=None, **arguments)


def timm_input_shape(model: torch.nn.Module, arguments: Mapping[str, Any]) -> Shape | None:
    config = getattr(model, "pretrained_cfg", None)
    if not isinstance(config, dict) or "input_size" not in config:
        return None
    channels, *size = config["input_size"]
    given = arguments.get("img_size")
    if isinstance(given, int | list | tuple):
        size = [given] * 2 if isinstance(given, int) else list(given)
    return (1, arguments.get("in_chans") or channels, *size)


def _torchvision_builder(name: str) -> Builder:
    models = require("torchvision", "building this model").models
    if name.lower() not in models.list_models():
        raise _no_such_model("torchvision", name, models.list_models())
    builder = models.get_model_builder(name)
    # Detection and segmentation models download their backbone unless told not to.
    untrained = {
        key: None for key in ("weights", "weights_backbone") if key in inspect.signature(builder).parameters
    }
    return lambda **arguments: builder(**untrained, **arguments)


def _no_such_model(library: str, name: str, names: Iterable[str]) -> SbnconvError:
    similar = difflib.get_close_matches(name, list(names))
    advice = f"Did you mean {' or '.join(similar)}?" if similar else "Check its name."
    return SbnconvError(f"{library} has no model called {name}. {advice}")


def _users_builder(source: str, name: str) -> Builder:
    is_file = source.endswith(".py")
    if is_file and not Path(source).is_file():
        raise SbnconvError(f"--model names the file {source}, which does not exist. Check the path.")
    make_importable(Path.cwd())
    try:
        module = _import_file(Path(source).resolve()) if is_file else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise SbnconvError(
            f"--model cannot import {source} ({describe(error)}). Run from the folder that holds it, "
            "with its requirements installed."
        ) from error
    try:
        builder: Any = functools.reduce(getattr, name.split("."), module)
    except AttributeError as error:
        raise _no_such_model(source, name, vars(module)) from error
    return (lambda: builder) if isinstance(builder, torch.nn.Module) else builder


def make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def _import_file(path: Path) -> ModuleType:
    """Import it under the name that its owner would, since a saved model records that name."""
    parts = [] if path.stem == "__init__" else [path.stem]
    folder = path.parent
    while (folder / "__init__.py").is_file():
        parts.insert(0, folder.name)
        folder = folder.parent
    make_importable(folder)
    name = ".".join(parts)
    if folder != path.parent:
        return importlib.import_module(name)
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    # A file called like an imported module, such as select.py, must not displace it.
    sys.modules.setdefault(name, module)
    spec.loader.exec_module(module)
    return module
