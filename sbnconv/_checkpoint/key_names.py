"""What other frameworks call a BatchNorm layer's tensors. A new convention is one line here."""

import re
from collections.abc import Collection

ROLES = ("weight", "bias", "running_mean", "running_var")
# What follows the layer's name, in the order of `ROLES`.
_CONVENTIONS = (
    (".weight", ".bias", "._mean", "._variance"),  # Paddle
    (".w_0", ".b_0", ".w_1", ".w_2"),  # Paddle's static graphs
    ("_scale", "_offset", "_mean", "_variance"),  # PaddleClas before 2.0
    ("_s", "_b", "_rm", "_riv"),  # Caffe2 and Detectron: `riv` is the variance, despite its name
    ("/gamma", "/beta", "/moving_mean", "/moving_variance"),  # TensorFlow
    ("/gamma:0", "/beta:0", "/moving_mean:0", "/moving_variance:0"),  # Keras 2
    ("_gamma", "_beta", "_moving_mean", "_moving_var"),  # MXNet
    (".gamma", ".beta", ".running_mean", ".running_var"),  # Gluon
    ("/gamma", "/beta", "/avg_mean", "/avg_var"),  # Chainer
)
_VARIANCES = tuple({convention[-1] for convention in _CONVENTIONS})
_WEIGHT = re.compile(r"((^|[./])(weights?|bias|kernel|running_mean)|\.w_0|.[^_]_(w|weights?))(:0)?$")


def names_weight(key: str) -> bool:
    """Whether torch or another framework would give this name to a layer's tensor."""
    return _WEIGHT.search(key[-32:]) is not None


def foreign_layers(keys: Collection[str]) -> dict[str, dict[str, str]]:
    """Find the layers that are not named as torch would. Each path maps torch's roles to keys."""
    layers: dict[str, dict[str, str]] = {}
    claimed = set()
    for key in keys:
        for convention in _CONVENTIONS if key.endswith(_VARIANCES) else ():
            path = key.removesuffix(convention[-1])
            if path == key or key in claimed:
                continue
            found = {
                role: path + end for role, end in zip(ROLES, convention, strict=True) if path + end in keys
            }
            # `pixel_mean` and `pixel_variance` are no layer, and `running_var` is torch's own name too.
            is_ambiguous = convention[-1] in ("_variance", ".running_var")
            if "running_mean" in found and ("weight" in found or not is_ambiguous):
                layers[path] = found
                claimed.add(key)
    return layers
