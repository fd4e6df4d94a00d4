"""torchvision's and timm's models as constructors."""

import difflib
import functools
from collections.abc import Iterable
from typing import Any

from sbnconv._architectures import Record, simple_name
from sbnconv._errors import SbnconvError
from sbnconv._load import torchvision_models
from sbnconv._load.constructor import Constructor
from sbnconv._load.packages import require

LIBRARIES = ("torchvision", "timm")


def library_model(library: str, name: str, record: Record) -> Constructor:
    """`name` may be spelt loosely, as in `ResNet-18`. If `record` is timm's, it gives the model's config."""
    found = find_name(library, name)
    if found is None:
        raise no_such_model(library, name, model_names(library))
    defaults: dict[str, object] = {"num_classes": None, "in_chans": None}
    if library == "torchvision":
        call = functools.partial(torchvision_models.build, found)
    else:
        config = _recorded_config(found, record)
        call = functools.partial(
            _timm().create_model, found, pretrained=False, checkpoint_path=None, **config
        )
    return Constructor(f"{library}:{found}", call, defaults, takes_more=True, is_library=True)


def model_names(library: str) -> list[str]:
    return torchvision_models.names() if library == "torchvision" else list(_timm().list_models())


def find_name(library: str, name: str) -> str | None:
    """The library's own spelling of `name`, with any tag of timm's."""
    if library == "timm" and _timm().is_model(name):
        return name
    wanted = simple_name(name)
    names = model_names(library)
    found = [name] if name in names else [each for each in names if simple_name(each) == wanted]
    return found[0] if len(found) == 1 else None


def no_such_model(owner: str, name: str, names: Iterable[str]) -> SbnconvError:
    similar = difflib.get_close_matches(name, list(dict.fromkeys(names)))
    advice = f"Did you mean {' or '.join(similar)}?" if similar else "Check its name."
    return SbnconvError(f"{owner} has no model called {name}. {advice}")


def _timm() -> Any:
    return require("timm", "building this model")


def _recorded_config(name: str, record: Record) -> dict[str, object]:
    """The input that the model was trained on. timm works out `in_chans` and `img_size` from it."""
    spelling = record.name_for(name.partition(".")[0])
    if spelling is None:
        return {}
    config: dict[str, object] = {}
    tagged = spelling.rpartition("/")[2]
    if "." not in name and tagged in _timm().list_pretrained(f"{name}.*"):
        config["pretrained_cfg"] = tagged.partition(".")[2]
    if record.is_timms:
        settings = record.settings
        overlay: dict[str, object] = {
            key: tuple(settings[key]) for key in ("mean", "std") if _are_numbers(settings.get(key))
        }
        size = settings.get("input_size")
        if size is None and isinstance(side := settings.get("img_size"), int):
            size = (3, side, side)
        if size is not None and _are_numbers(size) and len(size) == 3:
            overlay["input_size"] = tuple(int(length) for length in size)
        if "fixed_input_size" in settings:
            overlay["fixed_input_size"] = bool(settings["fixed_input_size"])
        config["pretrained_cfg_overlay"] = overlay
    return config


def _are_numbers(value: object) -> bool:
    if not isinstance(value, list | tuple) or not value:
        return False
    return all(isinstance(each, int | float) and abs(each) < 1e6 for each in value)
