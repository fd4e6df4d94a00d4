"""What a checkpoint, or a config beside it, says about the model that it came from."""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from sbnconv._checkpoint import File, Object, Tensor, entries_of, module_attributes, read_json
from sbnconv._errors import SbnconvError
from sbnconv._layers import Contents
from sbnconv._load_options import CONFIG

logger = logging.getLogger(__name__)

# Where training scripts keep their settings. Lightning's come first.
_HYPER_PARAMETERS = ("hyper_parameters", "hparams")
_SETTINGS = ("args", "config", "cfg", "opt", "settings", "meta")
_MODEL_ARGS = ("model_args", "model_kwargs", "model_config", "model_cfg", "init_args", "model")
_NAMES = ("arch", "architecture", "model", "model_name", "backbone", "encoder", "encoder_name", "net", "name")
# A script's setting of one of these names is the optimizer's or the run's, whatever a constructor calls so.
_NOT_THE_MODELS = frozenset({"eps", "momentum", "alpha", "beta", "gamma", "device", "dtype", "weights"})


@dataclass(frozen=True)
class Record:
    """Values are nodes of the inert tree, of which most are plain Python values.

    Attributes:
        names: What the model may have been called.
        hyper_parameters: Lightning's, which are its module's arguments.
        hyper_parameters_name: The one argument that holds them all, if they were passed so.
        model_args: Those that are stored as the model's own, such as timm's `model_args`.
        settings: Any other setting. It counts only for a constructor that has a parameter of its name.
        is_timms: Whether it comes from a timm config, or from timm's training script.
    """

    names: list[str] = field(default_factory=list)
    hyper_parameters: dict[str, Any] = field(default_factory=dict)
    hyper_parameters_name: str | None = None
    model_args: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    is_timms: bool = False

    def name_for(self, name: str) -> str | None:
        """How the record spells the model `name`, if it names it: `timm/resnet18.a1_in1k`, `ResNet-18`."""
        wanted = simple_name(name)
        return next((each for each in self.names if wanted in _readings(each)), None)


def simple_name(name: str) -> str:
    """What the spellings of one model's name have in common."""
    return re.sub(r"[^a-z0-9]", "", name.lower())


def _readings(name: str) -> Iterator[str]:
    """It may have a library in front, and timm's tag behind."""
    parts = re.split(r"[/:]", name)[-1].split(".")
    yield from (simple_name(parts[0]), simple_name(parts[-1]))


def read_record(contents: Contents) -> Record:
    """The file's own word counts for more than its neighbour's."""
    checkpoint = contents.checkpoint
    top = _fields(checkpoint.root)
    config = config_beside(contents)
    hyper_parameters = next((_fields(top[key]) for key in _HYPER_PARAMETERS if key in top), {})
    sections = [hyper_parameters, top, *(_fields(top.get(key)) for key in _SETTINGS)]
    sections += [dict(checkpoint.metadata or {}), config, _fields(config.get("pretrained_cfg"))]
    nested = [_fields(section.get(key)) for section in sections for key in _MODEL_ARGS]
    nested = [each for each in nested if not any(isinstance(value, Tensor) for value in each.values())]
    names = [section.get(key) for section in (*sections, *nested) for key in _NAMES]
    holder = top.get("hparams_name")
    # safetensors' metadata is all text, so it gives no arguments.
    settings = _merged([section for section in sections if section != checkpoint.metadata])
    weights = {id(found.node) for found in contents.all_sets if found.kind != "loose"}
    settings = {name: value for name, value in settings.items() if id(value) not in weights}
    return Record(
        names=list(dict.fromkeys(name for name in names if isinstance(name, str) and len(name) < 200)),
        hyper_parameters=hyper_parameters,
        hyper_parameters_name=holder if isinstance(holder, str) and holder != "kwargs" else None,
        model_args=_merged(nested),
        settings={
            name: value
            for name, value in settings.items()
            if value is not None and name not in _NOT_THE_MODELS and not isinstance(value, Tensor)
        },
        is_timms="architecture" in config or {"gp", "crop_pct"} <= settings.keys(),
    )


def config_beside(contents: Contents) -> dict[str, Any]:
    """The folder's config. One that is absent or broken is empty: it may have nothing to do with the file."""
    path = (contents.path if contents.path.is_dir() else contents.path.parent) / CONFIG
    try:
        return read_json(File(path), CONFIG) if path.is_file() else {}
    except (SbnconvError, OSError) as error:
        logger.debug("Passed over %s: %s", path, error)
        return {}


def _fields(node: object) -> dict[str, Any]:
    """Of a dict, or of an object such as an argparse.Namespace."""
    entries = entries_of(node)
    if entries is None and isinstance(node, Object) and module_attributes(node) is None:
        entries = node.attributes
    return {
        key: value for key, value in (entries or {}).items() if isinstance(key, str) and key.isidentifier()
    }


def _merged(sections: list[dict[str, Any]]) -> dict[str, Any]:
    """The first to have a name gives its value."""
    merged: dict[str, Any] = {}
    for section in reversed(sections):
        merged |= section
    return merged
