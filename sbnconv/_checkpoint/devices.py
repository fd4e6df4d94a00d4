"""Which device each tensor is saved on, and which tensors must stay on the CPU."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from sbnconv._checkpoint.tensors import FROM_HOST, plain_tensor, with_device
from sbnconv._checkpoint.tree import Object, Storage, Tensor, entries_of, outside_tensors, tensors_in, walk
from sbnconv._errors import SbnconvError

_DEVICE = re.compile(r"(?P<kind>[a-z]*)[:_ ]?(?P<index>[0-9]{1,3})?")
# A bare number is a GPU, as in `torch.device(0)`.
_KINDS = {
    **{kind: kind for kind in ("cpu", "cuda", "mps", "xpu", "hpu", "npu", "mtia")},
    **dict.fromkeys(("", "gpu", "rocm", "hip"), "cuda"),
    "metal": "mps",
}
_RANDOM_STATE = re.compile(r"rng|random|seed|generator_state", re.IGNORECASE)
# Whatever it is called, this many bytes are the state of the CPU's generator.
_CPU_GENERATOR_SHAPE = (5056,)
# Optimizers read these as Python numbers at every step, unless they are fused or capturable.
_OPTIMIZER_SCALARS = ("step", "mu_product")
_OPTIMIZER_SETTINGS = ("lr", "initial_lr", "betas")
HOST_SCALARS = frozenset({*_OPTIMIZER_SCALARS, *_OPTIMIZER_SETTINGS})


class Move(NamedTuple):
    """Whether any tensor changed device, and the paths of those that were left on the CPU."""

    moved: bool
    left: list[str]


def parse_device(text: str, *, default_index: int | None = 0) -> str:
    """Turn a device as people type it into torch's tag for it: `GPU1` gives `cuda:1`.

    An accelerator that is named without an index gets `default_index`.
    """
    found = _DEVICE.fullmatch(text.strip().lower())
    if not found or found["kind"] not in _KINDS or not (found["kind"] or found["index"]):
        raise SbnconvError(f"{text!r} is not a device. Use cpu, cuda, cuda:1, mps or the like.")
    kind, index = _KINDS[found["kind"]], int(found["index"]) if found["index"] else default_index
    return kind if kind == "cpu" or index is None else f"{kind}:{index}"


def belongs_on_cpu(path: str, tensor: Tensor) -> bool:
    """Tell state that torch itself keeps on the CPU, beside weights on an accelerator."""
    if path.rpartition(".")[2] in ("n_averaged", "_extra_state"):
        return True
    if tensor.dtype != "uint8" or len(tensor.shape) != 1:
        return False
    return tensor.shape == _CPU_GENERATOR_SHAPE or _RANDOM_STATE.search(path) is not None


def move_tensors(root: Any, device: str) -> Move:
    """Tag the tensors with `device`, and those that torch could not use there with the CPU."""
    left = {} if device == "cpu" else _needed_on_cpu(root, device)
    inner = [] if device == "cpu" else [part for _, node in walk(root) for part in _host_parts(node)]
    on_cpu = {id(node) for _, node in walk([list(left), inner])}
    # Storages first: a tensor is wherever its storage is, and tensors may share one.
    nodes = [node for _, node in walk(root) if isinstance(node, Storage | Tensor)]
    moved = False
    for node in sorted(nodes, key=lambda node: isinstance(node, Tensor)):
        if node.device == "meta" or (isinstance(node, Tensor) and node.form == "uninitialised"):
            continue
        target = "cpu" if id(node) in on_cpu else device
        if isinstance(node, Tensor):
            if node.view and plain_tensor(node).func.name not in FROM_HOST:
                target = node.view.storage.device
            node.args = with_device(node.func, node.args, target)
        moved |= node.device != target
        node.device = target
    return Move(moved, list(left.values()))


def _needed_on_cpu(root: Any, device: str) -> dict[Tensor, str]:
    """Find the tensors that cannot go to `device`, each with its path."""
    holders = walk(root, outside_tensors)
    seen: set[int] = set()
    members = [member for _, node in holders for member in _host_members(node, seen)]
    held = {tensor for _, tensor in tensors_in(members)}
    return {
        tensor: path
        for path, tensor in tensors_in(root)
        if tensor in held or belongs_on_cpu(path, tensor) or _is_unsupported(tensor, device)
    }


def _is_unsupported(tensor: Tensor, device: str) -> bool:
    """Tell what `device` cannot hold: quantized tensors need the CPU, and Apple's GPUs have no float64."""
    is_double = tensor.dtype in ("float64", "complex128")
    return tensor.form == "quantized" or (is_double and device.startswith("mps"))


def _host_members(node: Any, seen: set[int]) -> Iterator[Any]:
    """List the members of a generator, a packed sequence or an optimizer that only work on the CPU."""
    if isinstance(node, dict) and "param_groups" in node and "state" in node:
        yield from _optimizer_scalars(node["param_groups"], entries_of(node["state"]) or {}, seen)
    elif isinstance(node, Object) and node.class_name in ("torch._C.Generator", "torch.Generator"):
        yield node.state
    elif isinstance(node, Object) and node.class_name == "torch.nn.utils.rnn.PackedSequence":
        yield node.args[1:2]  # batch_sizes


def _optimizer_scalars(groups: Any, states: dict[Any, Any], seen: set[int]) -> Iterator[Any]:
    def once(items: Any) -> list[Any]:
        """A file may share one list among any number of optimizers."""
        is_new = isinstance(items, list) and id(items) not in seen
        seen.add(id(items))
        return items if is_new else []

    for group in {id(group): entries_of(group) or {} for group in once(groups)}.values():
        if group.get("fused") or group.get("capturable"):
            continue
        yield from (group.get(name) for name in _OPTIMIZER_SETTINGS)
        for parameter in once(group.get("params")):
            state = entries_of(states.get(parameter)) if isinstance(parameter, int | str | Tensor) else None
            yield from ((state or {}).get(name) for name in _OPTIMIZER_SCALARS)


def _host_parts(node: Any) -> tuple[Any, ...]:
    """List what a tensor is rebuilt from on the CPU, wherever it goes itself."""
    if not isinstance(node, Tensor):
        return ()
    plain = plain_tensor(node)
    if plain.func.name == "_rebuild_nested_tensor":
        return plain.args[1:]  # its sizes, strides and offsets
    return plain.args[:1] if plain.func.name in FROM_HOST else ()
