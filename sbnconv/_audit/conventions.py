"""What names say about a tensor's purpose. These keep the rules quiet on healthy files."""

import re

from sbnconv._checkpoint import Tensor

_AVERAGE = re.compile(r"(?<![a-z])(emas?|swa|shadow|averaged?)(?![a-z])|emamodel|modelema", re.IGNORECASE)
_RANDOM_STATE = re.compile(r"rng|random|seed|generator_state", re.IGNORECASE)
_UNBOUNDED = re.compile(
    r"mask|observer|activation_post_process|fake_quant"
    r"|(?<![a-z])(a?min|a?max|best|bins?|bounds?|boundaries|edges|limits?|low(er)?|high|upper|inf)(?![a-z])",
    re.IGNORECASE,
)
# These move their plain tensors themselves, or compute them again.
_SELF_MANAGED_CLASSES = ("torchmetrics.", "torchvision.models.detection.anchor_utils.")
# Pruning, weight_norm and spectral_norm compute `weight` from these before each forward.
_SOURCE_SUFFIXES = ("_orig", "_v")


def names_average(path: str) -> bool:
    """`ema`, `model_ema`, `state_dict_ema`, `swa_model`, `shadow_params`."""
    return _AVERAGE.search(path) is not None


def names_loose_weights(path: str) -> bool:
    """A list of weights without their keys: an average's `shadow_params`, or a program's constants."""
    return names_average(path) or path.endswith("<constants>")


def is_bookkeeping(name: str, tensor: Tensor) -> bool:
    """State that torch itself keeps on the CPU beside weights on an accelerator."""
    if name.rpartition(".")[2] in ("n_averaged", "_extra_state"):
        return True
    return tensor.dtype == "uint8" and len(tensor.shape) == 1 and _RANDOM_STATE.search(name) is not None


def may_be_infinite(name: str) -> bool:
    """A mask, an observer's range, or a bound."""
    return _UNBOUNDED.search(name) is not None


def is_derived_attribute(class_name: str, attribute: str, parameters: dict[str, object]) -> bool:
    """A plain attribute that loses nothing when `.to()` and `state_dict()` miss it."""
    return (
        "cache" in attribute
        or class_name.startswith(_SELF_MANAGED_CLASSES)
        or any(attribute + suffix in parameters for suffix in _SOURCE_SUFFIXES)
    )
