"""What names say about a tensor's purpose. These keep the rules quiet on healthy files."""

import re

from sbnconv._model.recognition.keys import is_average

# These are needed only once a value is not finite, so they are compiled then.
_UNBOUNDED = (
    r"mask|observer|activation_post_process|fake_quant"
    r"|(?<![a-z])(a?min|a?max|best|bins?|bounds?|boundaries|edges|limits?|low(er)?|high|upper|inf)(?![a-z])"
)
_METRIC = (
    r"loss|metric|score|best|acc|err|precision|recall|iou|psnr|ssim|dice"
    r"|(?<![a-z])(m?ap|auc|f1|fid|[cw]er|r?mse|mae|ppl|val(id)?|test)(?![a-z])"
)
# What torch calls a weight or bias in recurrent and attention layers, and under pruning or a weight norm.
_OTHER_WEIGHTS = re.compile(
    r"(weight|bias)_([gkuv]|orig|[ih][hr](_l\d+(_reverse)?)?)|(in|[qkv])_proj_(weight|bias)"
)
_PARAMETRIZED = re.compile(r"(?:(.*)\.)?parametrizations\.(?:weight|bias)\.original\d*")
# These move their plain tensors themselves, or compute them again.
_SELF_MANAGED_CLASSES = ("torchmetrics.", "torchvision.models.detection.anchor_utils.")
# YOLO's own `_apply` moves its grids, and the class weights serve only the training script.
_YOLO_CLASSES = ("ultralytics.", "models.yolo.")
_YOLO_ATTRIBUTES = ("stride", "strides", "anchors", "grid", "anchor_grid", "class_weights")
# Pruning, weight_norm and spectral_norm compute `weight` from these before each forward.
_SOURCE_SUFFIXES = ("_orig", "_v")


def names_loose_weights(path: str) -> bool:
    """Tell a list of weights without their keys: an average's `shadow_params`, or a program's constants."""
    return is_average(path) or path.endswith("<constants>")


def may_be_infinite(name: str) -> bool:
    """Tell a mask, an observer's range, or a bound."""
    return re.search(_UNBOUNDED, name, re.IGNORECASE) is not None


def names_metric(name: str) -> bool:
    return re.search(_METRIC, name, re.IGNORECASE) is not None


def owner_of_other_weight(name: str) -> str | None:
    """Return the layer of a weight or bias that torch keeps under another name, such as `weight_ih_l0`."""
    owner, _, leaf = name.rpartition(".")
    if leaf.startswith("original") and (found := _PARAMETRIZED.fullmatch(name)):
        return found[1] or ""
    return owner if _OTHER_WEIGHTS.fullmatch(leaf) else None


def is_derived_attribute(class_name: str, attribute: str, parameters: dict[str, object]) -> bool:
    """Tell a plain attribute that loses nothing when `.to()` and `state_dict()` miss it."""
    return (
        "cache" in attribute
        or class_name.startswith(_SELF_MANAGED_CLASSES)
        or (attribute in _YOLO_ATTRIBUTES and class_name.startswith(_YOLO_CLASSES))
        or any(attribute + suffix in parameters for suffix in _SOURCE_SUFFIXES)
    )
