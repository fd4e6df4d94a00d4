"""What a state_dict's keys mean beyond their model: leftovers, masks, copies, and older names."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping

from sbnconv._checkpoint import Tensor, WeightSet
from sbnconv._layers import prefix_remover, state_dict_of
from sbnconv._text import join_path

Shape = tuple[int, ...]

# What FLOP counters leave on every module, and the sums that synchronised layers keep for training.
_SCRATCH = ("total_ops", "total_params", "_tmp_running_mean", "_tmp_running_var", "_running_iter")
# Of torch's AveragedModel, and of ema-pytorch.
_STEP_COUNTERS = ("n_averaged", "initted", "step")
_AVERAGE = re.compile(r"(?<![a-z])(emas?|swa|shadow|averaged?)(?![a-z])|emamodel|modelema", re.IGNORECASE)
_COPY = re.compile(rf"{_AVERAGE.pattern}|teacher|target", re.IGNORECASE)
_MAX_COPY_DEPTH = 3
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


def parents_of(key: str) -> list[str]:
    """List the paths of the modules that hold a key, the outermost first."""
    return [key[:dot] for dot, char in enumerate(key) if char == "."]


def grouped(shapes: Mapping[str, Shape], max_depth: int) -> dict[str, dict[str, Shape]]:
    """Group shapes under each module that holds them, by their keys within it."""
    groups: dict[str, dict[str, Shape]] = defaultdict(dict)
    for key, shape in shapes.items():
        parts = key.split(".", max_depth)
        for depth in range(1, len(parts)):
            groups[".".join(parts[:depth])][".".join(parts[depth:])] = shape
    return groups


def below(shapes: Mapping[str, Shape], path: str) -> dict[str, Shape]:
    """Take the shapes of the module at `path`, by their keys within it."""
    prefix = f"{path}." if path else ""
    return {key.removeprefix(prefix): shape for key, shape in shapes.items() if key.startswith(prefix)}


def kernels_of(shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    """Keep the kernels and matrices."""
    return {key: shape for key, shape in shapes.items() if len(shape) > 1}


def state_tensors(weights: WeightSet) -> dict[str, Tensor]:
    """Take the state_dict that `weights` is, or that it would give if it is a pickled model."""
    entries = state_dict_of(weights.node) if weights.kind == "model" else weights.tensors
    return {key: value for key, value in entries.items() if isinstance(value, Tensor)}


def unwrapper(keys: Collection[str]) -> Callable[[str], str]:
    """Make what takes the prefixes of DataParallel, DDP, AveragedModel and `torch.compile` off these keys."""
    return prefix_remover([key for key in keys if not is_leftover(key)])


def shapes_of(weights: WeightSet) -> dict[str, Shape]:
    """Give each tensor's shape by its plain key, as if no wrapper, pruning or inner copy had been there."""
    copy = inner_copy(weights)
    shapes = _unwrapped({key: each.shape for key, each in state_tensors(weights).items() if key not in copy})
    for key in pruned_keys(shapes):
        shapes[key] = shapes.pop(f"{key}_orig")
        del shapes[f"{key}_mask"]
    return shapes


def model_shapes(shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    """Leave out the keys that say nothing about the architecture."""
    return {key: shape for key, shape in shapes.items() if not (is_batch_counter(key) or is_leftover(key))}


def pruned_keys(keys: Collection[str]) -> list[str]:
    """Find the tensors that `torch.nn.utils.prune` keeps as `KEY_orig` and `KEY_mask`."""
    stems = (key.removesuffix("_orig") for key in keys if key.endswith("_orig"))
    return [stem for stem in stems if f"{stem}_mask" in keys and stem not in keys]


def copy_keys(weights: WeightSet) -> list[str]:
    """Give the `--key` of each copy, if a state_dict holds a model and its average. That comes first."""
    return [join_path(weights.name, path) for path in _copy_paths(weights)]


def inner_copy(weights: WeightSet) -> set[str]:
    """Give the keys of an average, with its counters, that lies among the model's own unprefixed keys."""
    paths = _copy_paths(weights)
    if "" not in paths:
        return set()
    holder = next(filter(_COPY.search, parents_of(f"{paths[0]}.")))
    return {key for key in weights.tensors if key.startswith(f"{holder}.")}


def _copy_paths(weights: WeightSet) -> list[str]:
    """Find a module that is named like a copy, and the others with its keys and shapes. The top is ""."""
    shapes = {key: tensor.shape for key, tensor in weights.tensors.items() if tensor.shape}
    modules = grouped(shapes, _MAX_COPY_DEPTH)
    for path in sorted(filter(_COPY.search, modules), key=is_average, reverse=True):
        copy = modules[path]
        others = [other for other in modules if other != path and modules[other] == copy]
        if others and len(copy) * (len(others) + 1) > 0.8 * len(shapes):
            return [path, *others]
        if 2 * len(copy) == len(shapes):
            rest = {key: shape for key, shape in shapes.items() if not key.startswith(f"{path}.")}
            if _unwrapped(rest) == _unwrapped(copy):
                return [path, ""]
    return []


def _unwrapped(shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    unwrap = unwrapper(shapes)
    return {unwrap(key): shape for key, shape in shapes.items()}


def is_average(path: str) -> bool:
    """Whether a set of weights is named like a moving average: `ema`, `state_dict_ema`, `swa_model`."""
    return _AVERAGE.search(path) is not None and "online" not in path


def is_batch_counter(key: str) -> bool:
    """Older releases and frozen layers have none, so it says nothing about the architecture."""
    return key.endswith("num_batches_tracked")


def is_leftover(key: str) -> bool:
    """Whether the key cannot affect the outputs of a model that lacks it."""
    return key in _STEP_COUNTERS or key.rpartition(".")[2] in _SCRATCH or _LOSS.match(key) is not None


def densenet_key(key: str) -> str:
    """Rename `norm.1` and its kin, as torchvision does only in files that it downloads."""
    return _OLD_DENSENET.sub(r"\1\2.", key) if "denselayer" in key else key


def current_key(key: str) -> str:
    """Rename a key of an older torchvision. Its detectors rename theirs as they load."""
    if "head." in key or "fpn." in key:
        for pattern, replacement in _OLD_DETECTORS.items():
            key = pattern.sub(replacement, key)
    return densenet_key(key)
