"""Builds torchvision's models, with the changes that people make to them by hand."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from sbnconv._load.packages import require

_WEIGHTED = (nn.Linear, nn.Conv2d, nn.Conv3d)


def build(
    name: str,
    /,
    *,
    in_chans: int | None = None,
    aux_classes: int | None = None,
    classifier: bool = True,
    bn_eps: float | None = None,
    **arguments: Any,
) -> nn.Module:
    """The model called `name`, with nothing downloaded.

    torchvision has no arguments for the usual changes of fine-tuning, so its users replace layers. These
    arguments do the same, under timm's names where timm has one.

    Args:
        name: One of `torchvision.models.list_models()`.
        in_chans: The channels that the first convolution takes.
        aux_classes: The outputs of the auxiliary heads, which are often left as they were pretrained.
        classifier: False takes out the whole child of that name, hidden layers included.
        bn_eps: The eps of every BatchNorm layer.
        arguments: torchvision's own. `num_classes=0` takes out the last layer.
    """
    builder: Callable[..., nn.Module] = _models().get_model_builder(name)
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


def names() -> list[str]:
    return list(_models().list_models())


def task_of(name: str) -> str:
    """`classification`, or the subpackage: `segmentation`, `detection`, `video`, `optical_flow`."""
    subpackages = _models().get_model_builder(name).__module__.split(".")[2:-1]
    return str(subpackages[0]) if subpackages else "classification"


def preset_of(name: str) -> Any:
    """The preprocessing of the model's default weights, which are not fetched."""
    weights = getattr(_models().get_model_weights(name), "DEFAULT", None)
    return None if weights is None else weights.transforms()


def caveat(name: str, arguments: Mapping[str, object]) -> str | None:
    """What torchvision sets only along with its pretrained weights, and no file records."""
    if name in ("googlenet", "inception_v3") and "transform_input" not in arguments:
        return (
            f"torchvision's pretrained {name} rescales its input. If the weights come from that, pass "
            "--model-arg transform_input=True."
        )
    if name.endswith("_resnet50_fpn") and not name.startswith("fcos") and "bn_eps" not in arguments:
        return (
            f"torchvision's pretrained {name} (COCO_V1) has an eps of 0. If the weights come from that, pass "
            "--model-arg bn_eps=0."
        )
    return None


def _models() -> Any:
    return require("torchvision", "building this model").models


def _resize(model: nn.Module, path: str, inputs: int | None = None, outputs: int | None = None) -> None:
    old: Any = model.get_submodule(path)
    inputs = inputs or old.weight.shape[1]
    outputs = outputs or old.weight.shape[0]
    settings = {"bias": old.bias is not None}
    if not isinstance(old, nn.Linear):
        settings |= {name: getattr(old, name) for name in ("kernel_size", "stride", "padding", "dilation")}
    model.set_submodule(path, type(old)(inputs, outputs, **settings))
