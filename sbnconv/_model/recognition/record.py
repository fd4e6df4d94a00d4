"""Reads what a checkpoint, or a config beside it, says about the model that it came from."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from sbnconv._checkpoint import File, Object, Tensor, entries_of, module_attributes, parsing, read_json
from sbnconv._errors import SbnconvError
from sbnconv._layers import Contents

CONFIG = "config.json"

# What `save_pretrained` and timm call their weights: `model.safetensors`, `pytorch_model.fp16.bin`.
_HUB_FILE = re.compile(r"(pytorch_)?model(\.[^.]+)?\.(safetensors|bin|pth)(\.index(\.[^.]+)?\.json)?")
# Where training scripts keep their settings, and where those keep the model's.
_SETTINGS = re.compile(r"(args|arguments|conf|config|cfg|opts?|options|settings|params|hps|meta)$")
_OWN_NAMES = ("arch", "architecture", "model_name")
_NAMES = (*_OWN_NAMES, "model", "backbone", "encoder", "encoder_name", "net", "name")


@dataclass(frozen=True)
class Record:
    """Values are nodes of the inert tree, of which most are plain Python values.

    Attributes:
        own_names: What the file, or the config that was saved with it, calls its model.
        names: Those, and any setting that may be the name of the model or of a part of it.
        config: The hub config that was saved with these very weights.
        hyper_parameters: Lightning's, which are its module's arguments.
        hyper_parameters_name: The one argument that holds them all, if they were passed so.
        timm: The settings of timm's config or training script.
        settings: Every setting, whoever wrote it. These only ever lead to a question.
    """

    own_names: list[str]
    names: list[str]
    config: dict[str, Any]
    hyper_parameters: dict[str, Any]
    hyper_parameters_name: str | None
    timm: dict[str, Any]
    settings: dict[str, Any]


def read_record(contents: Contents) -> Record:
    """Gather the record. The file's own word counts for more than its neighbour's."""
    top = fields_of(contents.checkpoint.root)
    beside: dict[str, Any] = {}
    with suppress(SbnconvError):  # It may have nothing to do with the file. `hub_config` says if it does.
        beside = _config_beside(contents)
    config = beside if _is_hub_file(contents) else {}
    hyper_parameters = fields_of(top.get("hyper_parameters", top.get("hparams")))
    sections = [hyper_parameters, top, *_sections(top), beside]
    sections[:0] = [each for section in sections[:1] + sections[2:] for each in _sections(section)]
    weights = {id(found.node) for found in contents.all_sets if found.kind != "loose"}
    settings = {
        name: value
        for section in reversed(sections)
        for name, value in section.items()
        if not (isinstance(value, Tensor) or id(value) in weights)
    }
    script = fields_of(top.get("args"))
    if isinstance(config.get("architecture"), str):
        timm = config | fields_of(config.get("pretrained_cfg"))
    else:
        timm = script if not config and {"gp", "crop_pct"} <= script.keys() else {}
    metadata = dict(contents.checkpoint.metadata or {})
    own_names = _names([top, metadata], _OWN_NAMES) + _names([timm], ("architecture", "model"))
    holder = top.get("hparams_name")
    return Record(
        own_names=own_names,
        names=own_names + _names([*sections, metadata], _NAMES),
        config=config,
        hyper_parameters=hyper_parameters,
        hyper_parameters_name=holder if isinstance(holder, str) and holder != "kwargs" else None,
        timm=timm,
        settings=settings,
    )


def hub_config(contents: Contents) -> dict[str, Any]:
    """Read the config that was saved with these weights, if there is one. Raises if it is broken."""
    return _config_beside(contents) if _is_hub_file(contents) else {}


def is_among(spec: str, names: Iterable[str]) -> bool:
    """Whether one of `names`, such as `timm/resnet18.a1_in1k` or `ResNet-18`, is the model `spec`."""
    wanted = simple_name(spec.rpartition(":")[2].partition(".")[0])
    spellings = (re.split(r"[/:]", name)[-1].split(".") for name in names)
    return any(wanted in (simple_name(parts[0]), simple_name(parts[-1])) for parts in spellings)


def simple_name(name: str) -> str:
    """Reduce a model's name to what its spellings have in common."""
    return re.sub(r"[^a-z0-9]", "", name.lower())


def fields_of(node: object) -> dict[str, Any]:
    """Take the named values of a dict, or of an object such as an argparse.Namespace."""
    entries = entries_of(node)
    if entries is None and isinstance(node, Object) and module_attributes(node) is None:
        entries = node.attributes
    return {
        key: value for key, value in (entries or {}).items() if isinstance(key, str) and key.isidentifier()
    }


def _sections(fields: dict[str, Any]) -> list[dict[str, Any]]:
    """Take those of `fields` that are named like settings, or like the model's, and hold no weights."""
    found = (fields_of(node) for name, node in fields.items() if name == "model" or _SETTINGS.search(name))
    return [each for each in found if not any(isinstance(value, Tensor) for value in each.values())]


def _is_hub_file(contents: Contents) -> bool:
    return contents.path.is_dir() or _HUB_FILE.fullmatch(contents.path.name) is not None


def _config_beside(contents: Contents) -> dict[str, Any]:
    path = (contents.path if contents.path.is_dir() else contents.path.parent) / CONFIG
    with parsing(CONFIG):
        return read_json(File(path), CONFIG) if path.is_file() else {}


def _names(sections: Iterable[dict[str, Any]], keys: Iterable[str]) -> list[str]:
    names = (section.get(key) for section in sections for key in keys)
    return [name for name in names if isinstance(name, str) and len(name) < 200]
