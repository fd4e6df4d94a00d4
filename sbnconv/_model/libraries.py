"""torchvision's and timm's models: how to build them, and the inputs that their library gives them."""

import difflib
import functools
import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import nn

from sbnconv._errors import SbnconvError
from sbnconv._model.constructor import Arguments, Constructor
from sbnconv._model.recognition.record import Record, fields_of, is_among, simple_name
from sbnconv._question import Unknown
from sbnconv._source import InputConfig, Normalization
from sbnconv._user_code import is_installed, require

LIBRARIES = ("torchvision", "timm")

_WEIGHTED = (nn.Linear, nn.Conv2d, nn.Conv3d)
# The length of the clips that torchvision's video models were trained on.
_FRAMES = 16
# What changes the arithmetic but no key, so that a script's setting of the same name is asked about.
_DEFAULTS: dict[str, dict[str, object]] = {
    "timm": {"act_layer": None, "output_stride": 32, "bn_eps": None, "global_pool": "avg"},
    "torchvision": {"replace_stride_with_dilation": [False] * 3, "bn_eps": None},
}
# By torchvision's model: an argument, its value with the pretrained weights, and its value without them.
_PRETRAINED = {
    "googlenet|inception_v3": ("transform_input", "True", "False"),
    ".*(rcnn|retinanet)_resnet50_fpn": ("bn_eps", "0.0", "1e-5"),
}
# These fetch or load weights, whatever a config says.
_LOADERS = ("pretrained", "pretrained_cfg", "pretrained_cfg_overlay", "checkpoint_path")


def library_model(spec: str, record: Record) -> Constructor:
    """Make the constructor for `torchvision:NAME` or `timm:NAME`, however the name is spelled."""
    library, _, typed = spec.partition(":")
    name = find_name(library, typed)
    if name is None:
        raise no_such_model(library, typed, model_names(library))
    if library == "torchvision":
        call = functools.partial(build_torchvision, name)
    else:
        # timm works out `in_chans` and `img_size` from the input that the model was trained on.
        overlay = timm_data_config(record) if _is_timms_own(f"timm:{name}", record) else {}
        call = functools.partial(_timm().create_model, name, pretrained=False, pretrained_cfg_overlay=overlay)
    defaults = {"num_classes": None, "in_chans": None, **_DEFAULTS[library]}
    return Constructor(f"{library}:{name}", call, defaults, is_library=True)


def specs_named(name: str) -> list[str]:
    """List the model of this name in each installed library."""
    found = {library: find_name(library, name) for library in LIBRARIES if is_installed(library)}
    return [f"{library}:{spelling}" for library, spelling in found.items() if spelling]


def no_such_model(where: str, name: str, names: Iterable[str]) -> SbnconvError:
    similar = difflib.get_close_matches(name, list(dict.fromkeys(names)))
    advice = f"Did you mean {' or '.join(similar)}?" if similar else "Check its name."
    return SbnconvError(f"{where} has no model called {name}. {advice}")


def model_names(library: str) -> list[str]:
    return list((_torchvision() if library == "torchvision" else _timm()).list_models())


def find_name(library: str, name: str) -> str | None:
    """Find the library's own spelling of a name such as `ResNet-18`. A tag of timm's stays."""
    if library == "timm" and _timm().is_model(name):
        return name
    wanted = simple_name(name)
    names = model_names(library)
    found = [name] if name in names else [each for each in names if simple_name(each) == wanted]
    return found[0] if len(found) == 1 else None


def default_input(model: Any, spec: str, arguments: Mapping[str, Any]) -> InputConfig:
    """Say what input the model's library gives it by default. That is only a proposal."""
    library, _, name = spec.partition(":")
    if library != "torchvision":
        return timm_input(model, arguments, {})
    task = task_of(name)
    if task == "detection":  # They normalise for themselves, and most take any size.
        fixed = model.transform.fixed_size
        return InputConfig((1, 3, *fixed) if fixed else None, Normalization((0.0,), (1.0,)))
    weights = getattr(_torchvision().get_model_weights(name), "DEFAULT", None)
    preset: Any = weights and weights.transforms()
    size = getattr(preset, "crop_size", None) or getattr(preset, "resize_size", None)
    if size is None:
        return InputConfig()
    channels = arguments.get("in_chans") or 3
    shape = (1, channels, *([_FRAMES] if task == "video" else []), size[0], size[-1])
    return InputConfig(shape, _normalization(preset.mean, preset.std, channels))


def _normalization(mean: Any, std: Any, channels: int) -> Normalization | None:
    is_usable = _are_numbers(mean) and _are_numbers(std) and {len(mean), len(std)} <= {1, channels}
    return Normalization(tuple(mean), tuple(std)) if is_usable and min(std) > 0 else None


def _are_numbers(value: object) -> bool:
    if not isinstance(value, list | tuple) or not value:
        return False
    return all(isinstance(each, int | float) and abs(each) < 1e6 for each in value)


def _timm() -> Any:
    return require("timm", "building this model")


def _is_timms_own(spec: str, record: Record) -> bool:
    """Whether timm's config or training script recorded this very model."""
    return spec.startswith("timm:") and bool(record.timm) and is_among(spec, record.own_names)


def timm_arguments(constructor: Constructor, record: Record) -> Arguments:
    """Take the arguments that timm's config or training script has recorded for a model."""
    if not _is_timms_own(constructor.spec, record):
        return {}
    settings = record.timm
    classes = record.config.get("num_classes", settings.get("num_classes"))
    if not isinstance(classes, int | None):
        raise SbnconvError(f"its num_classes is {classes!r:.50}, which is not an integer. Correct that.")
    usual = _timm().get_pretrained_cfg(constructor.name)
    arguments = {
        "num_classes": None if usual and classes == usual.num_classes else classes,
        "bn_eps": settings.get("bn_eps"),
        "global_pool": settings.get("gp", settings.get("global_pool")),
        **fields_of(settings.get("model_args", settings.get("model_kwargs"))),
    }
    return {name: value for name, value in arguments.items() if value is not None and name not in _LOADERS}


def timm_input(model: nn.Module, arguments: Mapping[str, Any], recorded: Mapping[str, Any]) -> InputConfig:
    """Read the config that timm keeps on its models, also on those that the user's own code built."""
    own = getattr(model, "pretrained_cfg", None)
    config = {**(own if isinstance(own, dict) else {}), **recorded}
    if "input_size" not in config:
        return InputConfig()
    channels, *size = config["input_size"]
    channels = arguments.get("in_chans") or getattr(model, "in_chans", channels)
    if given := arguments.get("img_size"):
        size = [given, given] if isinstance(given, int) else list(given)
    return InputConfig((1, channels, *size), _normalization(config.get("mean"), config.get("std"), channels))


def timm_data_config(record: Record) -> dict[str, Any]:
    """Take what timm's config or training script has recorded about the inputs."""
    settings = record.timm
    config: dict[str, Any] = {k: tuple(settings[k]) for k in ("mean", "std") if _are_numbers(settings.get(k))}
    size: Any = settings.get("input_size") or (3, *[settings.get("img_size")] * 2)
    if _are_numbers(size) and len(size) == 3:
        config["input_size"] = tuple(int(length) for length in size)
    others = ("fixed_input_size", "crop_pct", "crop_mode", "interpolation")
    return config | {key: settings[key] for key in others if settings.get(key)}


def _torchvision() -> Any:
    return require("torchvision", "building this model").models


def build_torchvision(
    name: str,
    /,
    *,
    in_chans: int | None = None,
    aux_classes: int | None = None,
    classifier: bool = True,
    bn_eps: float | None = None,
    **arguments: Any,
) -> nn.Module:
    """Build the model called `name`, with nothing downloaded.

    torchvision's users replace layers for fine-tuning. These arguments do the same, under timm's names.

    Args:
        name: One of `torchvision.models.list_models()`.
        in_chans: The channels that the first convolution takes.
        aux_classes: The outputs of the auxiliary heads, which are often left as they were pretrained.
        classifier: False takes out the whole child of that name, hidden layers included.
        bn_eps: The eps of every BatchNorm layer.
        arguments: torchvision's own. `num_classes=0` takes out the last layer.
    """
    builder: Callable[..., nn.Module] = _torchvision().get_model_builder(name)
    # Detection and segmentation models download their backbone unless told not to.
    parameters = inspect.signature(builder).parameters
    untrained = {key: None for key in ("weights", "weights_backbone") if key in parameters}
    if name in ("googlenet", "inception_v3"):
        arguments.setdefault("init_weights", False)  # otherwise they warn about it
    headless = arguments.get("num_classes") == 0
    if headless:
        del arguments["num_classes"]
    model = builder(**untrained, **arguments)
    auxiliary = [child for child, _ in model.named_children() if child.lower().startswith("aux")]
    layers = [path for path, layer in model.named_modules() if isinstance(layer, _WEIGHTED)]
    if in_chans is not None:
        _resize(model, layers[0], inputs=in_chans)
    if aux_classes is not None:
        for child in auxiliary:
            _resize(model, [path for path in layers if path.startswith(f"{child}.")][-1], outputs=aux_classes)
    if headless:
        last = [path for path in layers if path.partition(".")[0] not in auxiliary][-1]
        model.set_submodule(last, nn.Identity())
    if not classifier:
        model.set_submodule("classifier", nn.Identity(), strict=True)
    if bn_eps is not None:
        for layer in model.modules():
            if hasattr(layer, "running_var"):
                layer.eps = bn_eps  # type: ignore[assignment]
    return model


def task_of(name: str) -> str:
    """Name a torchvision model's subpackage, such as `detection` or `video`, or else `classification`."""
    subpackages = _torchvision().get_model_builder(name).__module__.split(".")[2:-1]
    return str(subpackages[0]) if subpackages else "classification"


def pretrained_settings(spec: str, arguments: Arguments) -> list[Unknown]:
    """Ask for what torchvision sets only along with its pretrained weights, and no file records."""
    for pattern, (name, pretrained, plain) in _PRETRAINED.items():
        if re.fullmatch(f"torchvision:({pattern})", spec) and name not in arguments:
            reason = f"It is {pretrained} if training began from torchvision's weights, or else {plain}."
            return [Unknown(f"--model-arg {name}", pretrained, reason)]
    return []


def _resize(model: nn.Module, path: str, inputs: int | None = None, outputs: int | None = None) -> None:
    old: Any = model.get_submodule(path)
    inputs = inputs or old.weight.shape[1]
    outputs = outputs or old.weight.shape[0]
    settings = {"bias": old.bias is not None}
    if not isinstance(old, nn.Linear):
        settings |= {name: getattr(old, name) for name in ("kernel_size", "stride", "padding", "dilation")}
    model.set_submodule(path, type(old)(inputs, outputs, **settings))
