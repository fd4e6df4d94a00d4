"""What a state_dict's keys mean beyond their model: leftovers, and the names of older releases."""

import re
from collections.abc import Callable

from sbnconv._checkpoint import Tensor, WeightSet
from sbnconv._layers import prefix_remover, state_dict_of

Shape = tuple[int, ...]

# The buffers that thop and its forks register on every module, and leave there.
_FLOP_COUNTERS = (".total_ops", ".total_params")
# All of `ce_loss`, `loss_fn` or `criterion`. Of `loss_ce`, which might be a head, only weights of classes.
_LOSS = re.compile(
    r"(\w+_)?(loss(es)?|criteri(on|a))(_?(fn|func|function|module))?\.|(loss|criterion)_\w+\.(pos_)?weight$",
    re.IGNORECASE,
)

# torchvision's published files still have these.
_OLD_DENSENET = re.compile(r"(\.denselayer\d+\.(?:norm|conv))\.([12])\.")
_OLD_DETECTORS: dict[re.Pattern[str], Callable[[re.Match[str]], str]] = {
    re.compile(r"(fpn\.(?:inner|layer)_blocks\.\d+\.)(?=[wb])"): lambda old: f"{old[1]}0.",
    re.compile(r"rpn\.head\.conv\.(?=[wb])"): lambda _: "rpn.head.conv.0.0.",
    re.compile(r"mask_head\.mask_fcn(\d)\."): lambda old: f"mask_head.{int(old[1]) - 1}.0.",
    re.compile(r"_head\.conv\.(\d)\.(?=[wb])"): lambda old: f"_head.conv.{int(old[1]) // 2}.0.",
}


def tensors_of(weights: WeightSet) -> dict[str, Tensor]:
    """The state_dict that `weights` is, or that it would give if it is a pickled model."""
    entries = state_dict_of(weights.node) if weights.kind == "model" else weights.tensors
    return {key: value for key, value in entries.items() if isinstance(value, Tensor)}


def shapes_of(weights: WeightSet) -> dict[str, Shape]:
    """Each tensor's shape, by its key without the prefixes of DataParallel, DDP and `torch.compile`."""
    tensors = tensors_of(weights)
    remove = prefix_remover([key for key in tensors if not is_leftover(key)])
    return {remove(key): tensor.shape for key, tensor in tensors.items()}


def is_batch_counter(key: str) -> bool:
    """Older releases and frozen layers have none, so it says nothing about the architecture."""
    return key.endswith("num_batches_tracked")


def is_flop_counter(key: str) -> bool:
    return f".{key}".endswith(_FLOP_COUNTERS)


def is_loss(key: str) -> bool:
    """Such as `criterion.weight`, which a training module saves beside its model."""
    return _LOSS.match(key) is not None


def is_leftover(key: str) -> bool:
    """Whether a model that lacks this key can do without it."""
    return is_flop_counter(key) or is_loss(key)


def densenet_key(key: str) -> str:
    """Today's name for `norm.1` and its kin. torchvision renames them only in files that it downloads."""
    return _OLD_DENSENET.sub(r"\1\2.", key) if "denselayer" in key else key


def current_key(key: str) -> str:
    """Today's name for a key of an older torchvision. Its detectors rename theirs as they load."""
    if "head." in key or "fpn." in key:
        for pattern, replacement in _OLD_DETECTORS.items():
            key = pattern.sub(replacement, key)
    return densenet_key(key)
