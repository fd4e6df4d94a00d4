"""Finds the activations that another library's converter or freezer has cut off.

timm's BatchNormAct2d runs its activation itself. Code that swaps it for a class that only normalises either
copies the child, which then never runs, or drops it. Then only the block around it can tell.
"""

from dataclasses import dataclass
from typing import Literal

from sbnconv._layers import FoundModule, Layer, children, class_name, has_forward_hooks

_IDENTITY = "torch.nn.modules.linear.Identity"
_ACTIVATION_MODULES = ("torch.nn.modules.activation.", "timm.layers.activations")
_OWN_CHILDREN = ("act", "drop")
# Frozen classes whose forward is known to do nothing but normalise.
_PLAIN_FROZEN = ("torchvision.ops.misc.FrozenBatchNorm2d", "detectron2.layers.batch_norm.FrozenBatchNorm2d")

_MOBILE = "timm.models._efficientnet_blocks"
# The layers that timm always builds with an activation inside, by the class of their block.
ACTIVATING_LAYERS = {
    f"{_MOBILE}.DepthwiseSeparableConv": ("bn1",),
    f"{_MOBILE}.InvertedResidual": ("bn1", "bn2"),
    f"{_MOBILE}.CondConvResidual": ("bn1", "bn2"),
    f"{_MOBILE}.EdgeResidual": ("bn1",),
    "timm.models.efficientnet.EfficientNet": ("bn1", "bn2"),
    "timm.models.efficientnet.EfficientNetFeatures": ("bn1",),
    "timm.models.densenet.DenseLayer": ("norm1", "norm2"),
    "timm.models.densenet.DenseTransition": ("norm",),
    "timm.models.resnetv2.PreActBottleneck": ("norm1", "norm2", "norm3"),
}
# Those that have one unless they were built with `apply_act=False`, which leaves no trace.
_MAYBE_ACTIVATING_LAYERS = {
    "timm.layers.conv_bn_act.ConvNormAct": ("bn",),
    f"{_MOBILE}.ConvBnAct": ("bn1",),
}


@dataclass(frozen=True)
class LostActivation:
    # idle: the layer still holds it. dropped: its block needs one. maybe dropped: its block may.
    how: Literal["idle", "dropped", "maybe dropped"]
    # The class of the idle child, or of the block.
    class_name: str


def lost_activations(layers: list[Layer], modules: list[FoundModule]) -> dict[Layer, LostActivation]:
    """Those of `layers` that have lost one. `modules` are all the modules of their models."""
    expected = dict(pair for block in modules for pair in _expected_activations(block))
    lost = {}
    for layer in filter(_only_normalises, layers):
        if idle := _idle_child(layer):
            lost[layer] = LostActivation("idle", idle)
        elif id(layer.module) in expected and "act" not in children(layer.module):
            lost[layer] = expected[id(layer.module)]
    return lost


def _only_normalises(layer: Layer) -> bool:
    family = layer.family
    if family is None or family.activation or has_forward_hooks(layer.module):
        return False
    if family.keep:
        return layer.class_name in _PLAIN_FROZEN
    return not layer.has_own_forward


def _idle_child(layer: Layer) -> str | None:
    held = {name: class_name(child) for name, child in children(layer.module).items()}
    idle = {
        name: cls
        for name, cls in held.items()
        if cls != _IDENTITY and (name in _OWN_CHILDREN or cls.startswith(_ACTIVATION_MODULES))
    }
    return idle.get("act") or next(iter(idle.values()), None)


def _expected_activations(block: FoundModule) -> list[tuple[int, LostActivation]]:
    """By the id of each child that should apply one: what it means if that child does not."""
    cls = class_name(block.module)
    names = ACTIVATING_LAYERS.get(cls) or _MAYBE_ACTIVATING_LAYERS.get(cls)
    if not names:
        return []
    members = children(block.module)
    if "act1" in members:  # Before timm 0.6 the block ran its activations itself.
        return []
    loss = LostActivation("dropped" if cls in ACTIVATING_LAYERS else "maybe dropped", cls)
    return [(id(members[name]), loss) for name in names if name in members]
