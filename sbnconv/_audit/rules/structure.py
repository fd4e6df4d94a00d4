"""How a whole model is put together."""

from sbnconv._audit.facts import Facts
from sbnconv._audit.options import AuditOptions
from sbnconv._audit.rules.registry import Results, Violation, by_device, names, rule, some_layers, verb
from sbnconv._audit.rules.remedies import Remedy
from sbnconv._text import count


@rule("error")
def lost_activation(facts: Facts, _: AuditOptions) -> Results:
    """A layer that no longer applies the activation that it was built with.

    timm's `BatchNormAct2d` runs its activation itself. torch's `convert_sync_batchnorm`, Lightning's
    `sync_batchnorm=True` and several freezers replace it with a class that only normalises, so the outputs
    are wrong. Where the block may never have had one, it is a warning. A state_dict cannot show this.
    """
    remedy = Remedy(
        "The weights are sound unless it was trained like this. Build the model again and load them. Then "
        "convert or freeze it with sbnconv.convert, which keeps activations. Under Lightning, use "
        "sbnconv.lightning.SyncBatchNormPlugin in place of sync_batchnorm=True."
    )
    for weights in facts.weights:
        losses = {layer: layer.lost_activation for layer in weights.layers if layer.lost_activation}
        if idle := [layer for layer, loss in losses.items() if loss.how == "idle"]:
            child = losses[idle[0]].class_name.rpartition(".")[2]
            yield Violation(
                names(idle),
                f"{some_layers(idle, weights, 'holds', 'hold')} an activation or dropout ({child}) that "
                f"{idle[0].class_name} never runs, so the outputs are wrong. Another library's converter "
                f"has replaced {verb(idle, 'its', 'their')} class.",
                remedy,
            )
        if bare := [layer for layer, loss in losses.items() if loss.how != "idle"]:
            certain = [layer for layer in bare if losses[layer].how == "dropped"]
            first = (certain or bare)[0]
            block = losses[first].class_name.rpartition(".")[2]
            outcome = "The outputs are wrong." if certain else "If there was one, the outputs are wrong."
            yield Violation(
                names(bare),
                f"{some_layers(bare, weights, 'has', 'have')} been replaced by {first.class_name}, which "
                f"only normalises, but timm's {block} leaves the activation to its BatchNorm. {outcome}",
                remedy,
                severity=None if certain else "warning",
            )


@rule("warning")
def unregistered_tensor(facts: Facts, _: AuditOptions) -> Results:
    """A tensor held in a plain attribute, list or dict.

    `.to()`, `state_dict()` and the optimizer miss it. Caches, YOLO's anchors, and weights that pruning or a
    weight norm computes afresh do not count.
    """
    for weights in facts.weights:
        if entries := weights.unregistered_tensors:
            leaf = next((entry.leaf for entry in entries if entry.leaf.isidentifier()), "name")
            yield Violation(
                names(entries),
                f"The model holds {by_device(entries)} outside its parameters and buffers. "
                f".to() and state_dict() miss {verb(entries, 'it', 'them')}.",
                Remedy(
                    "Use nn.Parameter or nn.ParameterList for what is learnt. For the rest, in __init__:",
                    f"self.register_buffer({leaf!r}, tensor)",
                ),
            )


@rule("warning")
def unregistered_module(facts: Facts, _: AuditOptions) -> Results:
    """A module with weights, held in a plain list or dict.

    It is neither moved, trained nor saved. Only a whole model can show this.
    """
    for weights in facts.weights:
        if modules := weights.unregistered_modules:
            yield Violation(
                list(modules),
                f"The model holds {count(len(modules), 'module')} outside its children, "
                f"with {by_device(weights.in_unregistered_modules)}. .to(), parameters() and state_dict() "
                f"miss {verb(modules, 'it', 'them')}.",
                Remedy(
                    "Hold them in nn.ModuleList or nn.ModuleDict, in __init__:",
                    "self.blocks = torch.nn.ModuleList(blocks)",
                ),
            )


@rule("info")
def train_mode(facts: Facts, _: AuditOptions) -> Results:
    """Layers that are in training mode.

    They use each batch's own statistics and overwrite the running ones, even under `torch.no_grad()`.
    `export` switches to eval by itself. An ONNX graph keeps the mode for good, so there it is a warning.
    """
    for weights in facts.weights:
        layers = [
            each for each in weights.layers if each.training and each.has_statistics and not each.is_frozen
        ]
        if layers:
            step = "exporting it again" if weights.kind == "graph" else "inference"
            yield Violation(
                names(layers),
                f"{some_layers(layers, weights, 'is', 'are')} in training mode, where each batch is "
                "normalised by its own statistics and changes the running ones.",
                Remedy(f"Before {step}:", "model.eval()"),
                severity="warning" if weights.kind == "graph" else None,
            )
