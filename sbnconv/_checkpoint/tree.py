"""The inert tree: what a pickle would build, recorded instead of run, and how to walk it.

Its nodes are Python's own scalars and containers, plus the stand-ins below. Identity matters: a node that
the file shares, or that contains itself, is one node here too.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Literal

from sbnconv._checkpoint import dtypes, limits
from sbnconv._checkpoint.data import Data, File

NO_STATE: Any = object()

COMPILED = "torch._dynamo.eval_frame.OptimizedModule"
COMPILED_CHILD = "_orig_mod"
REGISTRIES = ("_modules", "_parameters", "_buffers")
_GRAPH_MODULE = "torch.fx.graph_module.reduce_graph_module"


@dataclass(frozen=True, slots=True)
class Global:
    """A class or function that loading would import."""

    module: str
    name: str
    # Both, with a dot between. It is asked for at every call in a pickle, so it is joined once.
    path: str = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", f"{self.module}.{self.name}")

    def __str__(self) -> str:
        return self.path

    @classmethod
    def parse(cls, path: str) -> "Global":
        module, _, name = path.rpartition(".")
        return cls(module, name)


ORDERED_DICT = Global("collections", "OrderedDict")


@dataclass(eq=False, slots=True, repr=False)
class Object:
    """The result of `func(*args)`, or with `how="new"` of `func.__new__(func, *args)`, then filled in."""

    func: Any
    args: tuple[Any, ...] = ()
    how: Literal["call", "new", "instantiate"] = "call"
    kwargs: dict[Any, Any] | None = None
    items: list[Any] | None = None
    entries: dict[Any, Any] | None = None
    state: Any = NO_STATE
    # Calls made for their effect once the object is complete, as cloudpickle and dill emit.
    finishers: "list[Object] | None" = None

    def __repr__(self) -> str:
        return f"<{self.class_name}>"

    @property
    def class_name(self) -> str:
        return self.func.path if isinstance(self.func, Global) else "an unnamed class"

    @property
    def attributes(self) -> dict[Any, Any]:
        """The `__dict__` that the object would get. Changing it changes the object."""
        state = self.state[0] if isinstance(self.state, tuple) and len(self.state) == 2 else self.state
        return state if isinstance(state, dict) else {}


class Python2String(str):
    """A Python 2 `str` that is not ASCII. It may be text or binary, so it is written back as it came."""

    __slots__ = ()


@dataclass(eq=False, slots=True)
class Storage:
    """The bytes behind one or more tensors. An untyped storage has no dtype."""

    dtype: str | None
    device: str
    data: Data

    @property
    def length(self) -> int:
        return self.data.size // dtypes.BY_NAME[self.dtype or "uint8"].itemsize


Form = Literal["dense", "meta", "sparse", "quantized", "nested", "opaque", "uninitialised"]


@dataclass(frozen=True, slots=True)
class View:
    """Where a tensor's elements lie in a storage, counted in elements."""

    storage: Storage
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]


def span_of(shape: Iterable[int], stride: Iterable[int]) -> int:
    """Count the elements from a view's first to its last, gaps included."""
    span = 1
    for size, step in zip(shape, stride, strict=True):
        if not size:
            return 0
        span += (size - 1) * step
    return span


@dataclass(eq=False, slots=True, repr=False, kw_only=True)
class Tensor(Object):
    """A call that would rebuild a tensor, and what its arguments say about that tensor."""

    form: Form
    dtype: str
    shape: tuple[int, ...]
    device: str
    # The stored elements: of a sparse tensor its values. None if they are absent or out of reach.
    view: View | None = None
    is_parameter: bool = False
    subclass: str | None = None
    # Set by `torch._neg_view` and `Tensor.conj`: the stored elements are not quite the tensor's.
    negated: bool = False
    conjugated: bool = False

    @property
    def nbytes(self) -> int:
        shape = self.view.shape if self.view else self.shape
        return math.prod(shape) * dtypes.BY_NAME[self.dtype].itemsize


@dataclass(eq=False)
class Inventory:
    """What a tree holds, each with a path at which it is met."""

    # In the file's order. The parts of a sparse tensor, or the inside of a Parameter, do not count apart.
    tensors: list[tuple[str, Tensor]] = field(default_factory=list)
    storages: dict[Storage, str] = field(default_factory=dict)
    # The names that loading it would import.
    imports: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Format:
    """What a kind of file can do. Code outside this package asks these fields, and never compares names."""

    # As reports give it: `torch-zip`, or inside gzip `gzip+torch-zip`.
    name: str
    # What a script opens it with, once it is uncompressed.
    loader: Literal["torch.load", "pickle.load", "torch.jit.load", "torch.export.load"] | None = None
    # What to call it, if it is a program whose code runs as it loads.
    program: str | None = None
    # It is an ONNX graph, and no checkpoint.
    is_graph: bool = False
    is_gzipped: bool = False
    records_devices: bool = True
    # Its keys are in the order of their names, not of the model's layers.
    sorts_keys: bool = False
    # A rewritten copy is safetensors too. Every other format is rewritten as `torch.save` would.
    is_safetensors: bool = False


TORCH_ZIP = Format("torch-zip", "torch.load")
SAFETENSORS = Format("safetensors", records_devices=False, sorts_keys=True, is_safetensors=True)
ONNX = Format("onnx", is_graph=True, records_devices=False)


@dataclass(eq=False)
class Checkpoint:
    """An opened file or folder."""

    root: Any
    format: Format = TORCH_ZIP
    # The bytes that it was read from, after any gunzipping. Of a folder, those of its main file.
    data: File | None = None
    # Why `write_checkpoint` could not reproduce it, if it could not.
    unwritable: str | None = None
    # Nothing records how many ranks saved it, so only the model can show that its keys and shapes are whole.
    may_be_incomplete: bool = False
    # What the container holds beside the tree: other zip records, or safetensors metadata.
    records: dict[str, Data] = field(default_factory=dict)
    metadata: dict[str, str] | None = None
    # The class of each module path, in formats that record it apart from the weights.
    class_names: dict[str, str] = field(default_factory=dict)
    # As it was read. Edits do not change this.
    inventory: Inventory = field(default_factory=Inventory)
    # If its keys and modules show no BatchNorm layer: why it may have some all the same.
    hidden_layers: str | None = None
    # The tensors that stand in for numpy weights, each with the node that is written in its place.
    arrays: dict[Tensor, Any] = field(default_factory=dict)


def entries_of(node: Any) -> dict[Any, Any] | None:
    """Return the keys and values of a dict, or of a stand-in for any dict subclass."""
    if isinstance(node, dict):
        return node
    if not isinstance(node, Object):
        return None
    if node.entries is None and node.class_name == ORDERED_DICT.path:
        return {}
    return node.entries


def module_attributes(node: Any) -> dict[Any, Any] | None:
    """Return the `__dict__` of a pickled `torch.nn.Module`, known by its shape. None for anything else."""
    if not isinstance(node, Object):
        return None
    attributes = node.attributes
    # These two are rebuilt from arguments, and have no state.
    if not attributes and node.args and node.class_name == COMPILED:
        return {"_modules": {COMPILED_CHILD: node.args[0]}, "_parameters": {}, "_buffers": {}}
    if node.args and node.class_name == _GRAPH_MODULE and isinstance(node.args[0], dict):
        attributes = node.args[0]
    registries = (entries_of(attributes.get(name)) for name in REGISTRIES)
    return attributes if all(registry is not None for registry in registries) else None


_NODES = (Object, dict, Storage, Global, tuple, list, set, frozenset)
_MAX_PATH = 4096


def walk(root: Any, enter: Callable[[Any], bool] | None = None, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each container and stand-in under its first path, parents first.

    Args:
        root: Where to start.
        enter: Says whether to look inside a node. Default: always.
        path: The path of `root`.
    """
    return _walk([(path, root)] if isinstance(root, _NODES) else [], enter)


def _walk(roots: list[tuple[str, Any]], enter: Callable[[Any], bool] | None) -> Iterator[tuple[str, Any]]:
    seen: set[int] = set()
    stack: list[tuple[str, Iterator[tuple[str, Any]]]] = [("", iter(roots))]
    while stack:
        parent, remaining = stack[-1]
        for label, node in remaining:
            if id(node) in seen:
                continue
            seen.add(id(node))
            path = f"{parent}.{label}"[:_MAX_PATH] if parent and label else parent or label
            yield path, node
            if (enter is None or enter(node)) and (children := _children(node)):
                if len(stack) > limits.MAX_NESTING:
                    raise limits.too_deep()
                stack.append((path, iter(children)))
                break
        else:
            stack.pop()


def outside_tensors(node: Any) -> bool:
    """Keep `walk` from looking at what each tensor is made of, which makes it several times quicker."""
    return not isinstance(node, Tensor)


def check_sharing(nodes: Iterable[tuple[str, Any]]) -> None:
    """Refuse a walked tree whose modules share enough to make listing them quadratic."""
    seen: set[int] = set()
    repeated = 0
    for _, node in nodes:
        if type(node) is Object and (attributes := module_attributes(node)):
            for members in (attributes, *(entries_of(attributes[name]) for name in REGISTRIES)):
                if members and id(members) in seen:
                    repeated += len(members)
                elif members and node.class_name != COMPILED:  # its dicts may be made up on each call
                    seen.add(id(members))
    if repeated > limits.MAX_SHARED_MEMBERS:
        raise limits.exceeded(
            f"its modules repeat more than {limits.MAX_SHARED_MEMBERS:,} of each other's members"
        )


def take_inventory(nodes: list[tuple[str, Any]]) -> Inventory:
    """List what a tree holds, given its nodes outside tensors as `walk` yields them."""
    inventory = Inventory()
    elaborate = []
    for path, node in nodes:
        if not isinstance(node, Tensor):
            continue
        inventory.tensors.append((path, node))
        if _is_bare(node):
            inventory.storages.setdefault(node.args[0], f"{path}.0" if path else "0")
            inventory.imports.setdefault(node.func.path, path)
            inventory.imports.setdefault(ORDERED_DICT.path, path)
        else:
            elaborate.append((path, node))
    for path, node in chain(nodes, _walk(elaborate, None)):
        if type(node) is Global:
            inventory.imports.setdefault(node.path, path)
        elif type(node) is Storage:
            inventory.storages.setdefault(node, path)
    return inventory


def _is_bare(tensor: Tensor) -> bool:
    """Whether it holds only its storage, numbers and no hooks, as nearly every tensor does."""
    args = tensor.args
    if len(args) != 6 or tensor.form != "dense" or type(args[0]) is not Storage or type(args[4]) is not bool:
        return False
    hooks = args[5]
    if type(hooks) is not Object or hooks.args or hooks.class_name != ORDERED_DICT.path:
        return False
    return type(args[2]) is tuple and not (_is_filled(tensor) or _is_filled(hooks))


def _is_filled(node: Object) -> bool:
    return bool(node.kwargs or node.items or node.entries or node.finishers or node.state is not NO_STATE)


def tensors_in(root: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor once. The parts of a sparse tensor or a Parameter do not count apart."""
    for found, node in walk(root, outside_tensors, path):
        if isinstance(node, Tensor):
            yield found, node


def count_devices(root: Any) -> dict[str, int]:
    return dict(Counter(tensor.device for _, tensor in tensors_in(root)))


def key_text(key: Any) -> str:
    """Spell a mapping's key as part of a path."""
    if isinstance(key, str):
        return key
    simple = key is None or isinstance(key, float) or (isinstance(key, int) and key.bit_length() < 128)
    return str(key) if simple else f"<{type(key).__name__}>"


def _children(node: Any) -> list[tuple[str, Any]]:
    """List the containers and stand-ins that `node` holds, each with its label."""
    if isinstance(node, Object):
        return _parts(node)
    if isinstance(node, dict):
        children, keys = [], []
        for key, value in node.items():
            if isinstance(value, _NODES):
                label = key if type(key) is str else key_text(key)
                # Without torch.nn.Module's registries, paths read like state_dict keys.
                children.append(("" if label in REGISTRIES else label[:_MAX_PATH], value))
            if type(key) is not str and isinstance(key, _NODES):
                keys.append(("<key>", key))
        return children + keys
    if isinstance(node, (Storage, Global)):
        return []
    return [(str(index), value) for index, value in enumerate(node) if isinstance(value, _NODES)]


def _parts(node: Object) -> list[tuple[str, Any]]:
    parts = [("", node.func)] if isinstance(node.func, _NODES) else []
    if args := node.args:
        if isinstance(node, Tensor) and node.view and node.view.storage is args[0] and len(args) < 10:
            # Its offset, size and stride are known to be numbers, though the size may be a `torch.Size`.
            parts += [("0", args[0])] if type(args[2]) is tuple else [("0", args[0]), ("2", args[2])]
            parts += [(str(at), args[at]) for at in range(4, len(args)) if isinstance(args[at], _NODES)]
        elif node.class_name == COMPILED and isinstance(args[0], _NODES):
            parts += [(COMPILED_CHILD, args[0]), ("", args)]
        elif isinstance(held := args[0] if len(args) == 1 else args, _NODES):
            parts.append(("", held))
    if _is_filled(node):
        fillings = (node.kwargs, node.items, node.entries, node.state, node.finishers)
        parts += [("", part) for part in fillings if isinstance(part, _NODES)]
    return parts
