"""Hugging Face and timm folders, whose `config.json` says how to build the model."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from sbnconv._checkpoint import File, parsing, read_json
from sbnconv._data import Normalization
from sbnconv._errors import SbnconvError, describe
from sbnconv._load.input_config import InputConfig, normalization
from sbnconv._load.mismatch import Mismatch
from sbnconv._load.packages import require
from sbnconv._load_options import CONFIG
from sbnconv._log import quiet

_PREPROCESSOR = "preprocessor_config.json"
# `model.safetensors`, `pytorch_model.fp16.bin`, `model.safetensors.index.fp16.json`.
_TRANSFORMERS_FILE = re.compile(
    r"(?:pytorch_)?model(?:\.(?P<variant>[^.]+))?\.(?P<kind>safetensors|bin)(?:\.index(?:\.(?P<indexed>[^.]+))?\.json)?"
)


def read_config(folder: Path, name: str = CONFIG) -> dict[str, Any]:
    with parsing(name):
        return read_json(File(folder / name), name)


def is_timm(config: Mapping[str, Any]) -> bool:
    return isinstance(config.get("architecture"), str) and config.get("model_type") in (None, "timm_wrapper")


def is_transformers(config: Mapping[str, Any]) -> bool:
    return isinstance(config.get("model_type"), str) and not is_timm(config)


def is_transformers_file(path: Path) -> bool:
    """Whether transformers would look for weights under this name."""
    return _TRANSFORMERS_FILE.fullmatch(path.name) is not None


def check_timm_config(config: Mapping[str, Any], overrides: Mapping[str, object]) -> None:
    """Name a value that timm would stumble over."""
    with parsing(CONFIG):
        recorded = config.get("pretrained_cfg") or config
        classes = overrides.get("num_classes", config.get("num_classes", recorded.get("num_classes")))
        if len([int(length) for length in recorded.get("input_size", ())]) not in (0, 3):
            raise ValueError("input_size is not channels, height and width")
    if not isinstance(classes, int | None):
        raise SbnconvError(
            f"num_classes is {classes!r:.50}, not a whole number. Correct it in {CONFIG}, "
            "or pass --model-arg num_classes=N."
        )


def load_transformers(
    file: Path, config: dict[str, Any], overrides: Mapping[str, object]
) -> tuple[torch.nn.Module, InputConfig]:
    """transformers loads the weights itself, because it renames the keys of older checkpoints.

    Args:
        file: The weights, or their index, in the folder of `config`.
        config: What `config.json` holds.
        overrides: Settings that replace the config's.
    """
    folder = file.parent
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
                **_file_choice(file),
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
    channels = getattr(model.config, "num_channels", 3)
    return model, InputConfig((1, channels, *size) if size else None, _scaling(folder, channels))


def _file_choice(file: Path) -> dict[str, object]:
    """The arguments that make `from_pretrained` take this file of several."""
    parts = _TRANSFORMERS_FILE.fullmatch(file.name)
    if parts is None:
        return {}
    return {
        "variant": parts["variant"] or parts["indexed"],
        "use_safetensors": parts["kind"] == "safetensors",
    }


def _scaling(folder: Path, channels: int) -> Normalization | None:
    with suppress(SbnconvError):  # Most folders of models that take no images have none.
        processor = read_config(folder, _PREPROCESSOR)
        if processor.get("do_normalize", True):
            return normalization(processor.get("image_mean"), processor.get("image_std"), channels)
    return None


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
