"""How a whole model is put together."""

from sbnconv._audit.facts import Facts, LayerFacts, WeightFacts
from sbnconv._audit.rules.registry import Results, Violation, agreeing, by_device, rule, subject
from sbnconv._layers import FoundModule, Layer, children, class_name, has_forward_hooks
from sbnconv._model.recognition.keys import parents_of
from sbnconv._text import count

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


@rule("error")
def lost_activation(weights: WeightFacts, _: Facts) -> Results:
    """A layer that no longer applies the activation that it was built with.

    timm's `BatchNormAct2d` runs its activation itself. torch's `convert_sync_batchnorm`, Lightning's
    `sync_batchnorm=True` and several freezers replace it with a class that only normalises, so the outputs
    are wrong. Where the block may never have had one, it is a warning. A state_dict cannot show this.
    """
    advice = (
        "The weights are sound unless it was trained like this. Build the model again and load them. Then "
        "convert or freeze it with sbnconv.convert, which keeps activations. Under Lightning, use "
        "sbnconv.lightning.SyncBatchNormPlugin in place of sync_batchnorm=True."
    )
    blocks = {
        id(layer): class_name(each.module) for each in weights.modules for layer in _activating_layers(each)
    }
    # Converters copy the activation, which then never runs. Freezers drop it, and only the block can tell.
    idle: dict[LayerFacts, str] = {}
    dropped: dict[LayerFacts, str] = {}
    for each in (each for each in weights.layers if _only_normalises(each.layer)):
        if child := _idle_child(each.layer):
            idle[each] = child
        elif id(each.layer.module) in blocks and "act" not in children(each.layer.module):
            dropped[each] = blocks[id(each.layer.module)]
    if idle:
        first = next(iter(idle))
        message = (
            f"{subject(idle, weights, 'holds')} an activation or dropout ({idle[first].rpartition('.')[2]}) "
            f"that {first.layer.class_name} never runs, so the outputs are wrong. Another library's "
            f"converter has replaced {agreeing('its', idle)} class."
        )
        yield Violation(idle, message, advice)
    if dropped:
        first = max(dropped, key=lambda each: dropped[each] in ACTIVATING_LAYERS)
        is_certain = dropped[first] in ACTIVATING_LAYERS
        message = (
            f"{subject(dropped, weights, 'has')} been replaced by {first.layer.class_name}, which only "
            f"normalises, but timm's {dropped[first].rpartition('.')[2]} leaves the activation to its "
            f"BatchNorm. {'The' if is_certain else 'If there was one, the'} outputs are wrong."
        )
        yield Violation(dropped, message, advice, severity=None if is_certain else "warning")


@rule("warning")
def unregistered_tensor(weights: WeightFacts, _: Facts) -> Results:
    """A tensor held in a plain attribute, list or dict.

    `.to()`, `state_dict()` and the optimizer miss it. Caches, YOLO's anchors, and weights that pruning or a
    weight norm computes afresh do not count.
    """
    if entries := weights.unregistered_tensors:
        leaf = next((entry.leaf for entry in entries if entry.leaf.isidentifier()), "name")
        yield Violation(
            entries,
            f"The model holds {by_device(entries)} outside its parameters and buffers. "
            f".to() and state_dict() miss {agreeing('it', entries)}.",
            "Use nn.Parameter or nn.ParameterList for what is learnt. For the rest, in __init__:",
            f"self.register_buffer({leaf!r}, tensor)",
        )


@rule("warning")
def unregistered_module(weights: WeightFacts, facts: Facts) -> Results:
    """A module with weights, held in a plain list or dict.

    It is neither moved, trained nor saved. Only a whole model can show this.
    """
    if not weights.in_unregistered_modules:
        return
    registered = {entry.tensor for each in facts.weights for entry in each.entries}
    missed = [entry for entry in weights.in_unregistered_modules if entry.tensor not in registered]
    holding = {parent for entry in missed for parent in parents_of(entry.name)}
    hidden = {each.name: None for each in weights.modules if not each.registered}
    if outermost := [name for name in hidden if name in holding and name.rpartition(".")[0] not in hidden]:
        yield Violation(
            outermost,
            f"The model holds {count(len(outermost), 'module')} outside its children, with "
            f"{by_device(missed)}. .to(), parameters() and state_dict() miss {agreeing('it', outermost)}.",
            "Hold them in nn.ModuleList or nn.ModuleDict, in __init__:",
            "self.blocks = torch.nn.ModuleList(blocks)",
        )


@rule("info")
def train_mode(weights: WeightFacts, facts: Facts) -> Results:
    """Layers that are in training mode.

    They use each batch's own statistics and overwrite the running ones, even under `torch.no_grad()`.
    `export` switches to eval by itself. An ONNX graph keeps the mode for good, so there it is a warning.
    """
    training = (each for each in weights.layers if each.training and each.has_statistics)
    if layers := [each for each in training if not each.layer.is_frozen]:
        yield Violation(
            layers,
            f"{subject(layers, weights, 'is')} in training mode, where each batch is normalised by its own "
            "statistics and changes the running ones.",
            "Before exporting it again:" if facts.is_graph else "Before inference:",
            "model.eval()",
            severity="warning" if facts.is_graph else None,
        )


def _only_normalises(layer: Layer) -> bool:
    family = layer.family
    if layer.module is None or family is None or family.activation or has_forward_hooks(layer.module):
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


def _activating_layers(block: FoundModule) -> list[object]:
    """List the children to which a timm block leaves its activations."""
    cls = class_name(block.module)
    names = ACTIVATING_LAYERS.get(cls) or _MAYBE_ACTIVATING_LAYERS.get(cls)
    # Before timm 0.6 the block ran its activations itself.
    if not names or "act1" in (members := children(block.module)):
        return []
    return [members[name] for name in names if name in members]
