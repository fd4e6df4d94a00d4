"""Hugging Face and timm folders, whose `config.json` says how to build the model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from sbnconv._checkpoint import File, parsing, read_json
from sbnconv._errors import SbnconvError, describe
from sbnconv._load.mismatch import Mismatch, Shape
from sbnconv._load.packages import require
from sbnconv._load.specs import call_builder, timm_builder, timm_input_shape
from sbnconv._load_options import CONFIG
from sbnconv._log import quiet


def read_config(folder: Path) -> dict[str, Any]:
    with parsing(CONFIG):
        config = read_json(File(folder / CONFIG), CONFIG)
    if not (is_timm(config) or isinstance(config.get("model_type"), str)):
        raise SbnconvError(
            f"its {CONFIG} is neither timm's nor transformers'. Say how to build it with --model."
        )
    return config


def is_timm(config: Mapping[str, Any]) -> bool:
    return isinstance(config.get("architecture"), str) and config.get("model_type") in (None, "timm_wrapper")


def build_timm(
    config: Mapping[str, Any], overrides: Mapping[str, object]
) -> tuple[torch.nn.Module, Shape | None]:
    with parsing(CONFIG):
        recorded = config.get("pretrained_cfg") or config
        arguments = {"num_classes": config.get("num_classes", recorded.get("num_classes"))}
        arguments |= {**(config.get("model_args") or {}), **overrides}
        size = tuple(int(length) for length in recorded.get("input_size", ()))
        if len(size) not in (0, 3):
            raise ValueError("input_size is not channels, height and width")
    if not isinstance(arguments["num_classes"], int | None):
        raise SbnconvError(
            f"num_classes is {arguments['num_classes']!r:.50}, not a whole number. Correct it in {CONFIG}, "
            "or pass --model-arg num_classes=N."
        )
    if size:
        # timm works out `in_chans` and `img_size` from these, for the models that take them.
        overlay = {"input_size": size, "fixed_input_size": bool(recorded.get("fixed_input_size"))}
        arguments["pretrained_cfg_overlay"] = overlay
    model = call_builder(timm_builder(config["architecture"]), arguments, f"the model in {CONFIG}")
    return model, timm_input_shape(model, arguments)


def load_transformers(
    folder: Path, config: dict[str, Any], overrides: Mapping[str, object]
) -> tuple[torch.nn.Module, Shape | None]:
    """transformers loads the weights itself, because it renames the keys of older checkpoints."""
    transformers = require("transformers", "a Hugging Face folder")
    with parsing(CONFIG):
        name = (config.get("architectures") or ["AutoModel"])[0]
        cls = getattr(transformers, name, None)
    if not hasattr(cls, "from_pretrained") or config["model_type"] not in transformers.CONFIG_MAPPING:
        raise SbnconvError(
            f"the installed transformers has no {name} of the type {config['model_type']}. Upgrade it, or "
            "name the folder's own code with --model."
        )
    try:
        with quiet(), _offline():
            settings = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(
                {**_local(config), **overrides}
            )
            model, loading = cls.from_pretrained(  # type: ignore[union-attr]
                folder,
                config=settings,
                local_files_only=True,
                trust_remote_code=False,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
            )
    except Exception as error:
        raise SbnconvError(
            f"transformers cannot load the folder ({describe(error)}). Try --model."
        ) from error
    mismatch = Mismatch(
        missing=sorted(loading["missing_keys"]),
        # Frozen layers have no counter, and drop the one in the file.
        unexpected=sorted(k for k in loading["unexpected_keys"] if not k.endswith(".num_batches_tracked")),
        misshapen={key: (tuple(ours), tuple(theirs)) for key, ours, theirs in _with_shapes(loading)},
    )
    mismatch.raise_if_any(f"the model in {CONFIG}")
    size = getattr(model.config, "image_size", None)
    size = [size] * 2 if isinstance(size, int) else size
    return model, (1, getattr(model.config, "num_channels", 3), *size) if size else None


def _with_shapes(loading: Mapping[str, Any]) -> list[Any]:
    return [(entry, (), ()) if isinstance(entry, str) else entry for entry in loading["mismatched_keys"]]


def _local(config: dict[str, Any]) -> dict[str, Any]:
    """The config without the settings that make transformers fetch weights or kernels."""
    local = {key: value for key, value in config.items() if "_implementation" not in key}
    if "backbone" in local:
        local["use_pretrained_backbone"] = False
    return local


@contextmanager
def _offline() -> Iterator[None]:
    constants = require("huggingface_hub", "a Hugging Face folder").constants
    before = constants.HF_HUB_OFFLINE
    constants.HF_HUB_OFFLINE = True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before
