"""Reads torch's `_rebuild_*` calls: what tensor would each one make?"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

from sbnconv._checkpoint import dtypes
from sbnconv._checkpoint.damage import damaged, unsupported
from sbnconv._checkpoint.data import Data, Memory
from sbnconv._checkpoint.tree import ORDERED_DICT, Form, Global, Object, Storage, Tensor, View, span_of

TensorFields = dict[str, Any]

_MAX_DIMENSIONS = 64
_MAX_SIZE = 1 << 63
_FROM_TYPE = ("_rebuild_from_type", "_rebuild_from_type_v2")
FROM_HOST = ("_rebuild_device_tensor_from_cpu_tensor", "_rebuild_device_tensor_from_numpy")
_INHERITED = ("form", "dtype", "shape", "device", "view", "subclass", "negated", "conjugated")
REBUILD_V2 = Global("torch._utils", "_rebuild_tensor_v2")
_PARAMETER = "torch.nn.parameter.Parameter"
# The classes that `fill_old_tensor` is for.
MADE_EMPTY = frozenset(
    {
        *(_PARAMETER, "torch.autograd.variable.Variable"),
        *(
            f"{module}.{name.replace('Storage', 'Tensor')}"
            for module in ("torch", "torch.cuda")
            for name in dtypes.BY_STORAGE
        ),
    }
)


def stand_in(func: Any, args: tuple[Any, ...]) -> Object:
    """Make the node for the call `func(*args)`: a Tensor if it would make one."""
    path = func.path if isinstance(func, Global) else ""
    if not args and path in MADE_EMPTY:
        empty = dense_tensor(Memory(b""), "float32", (0,))
        return _as_parameter(empty, True) if path == _PARAMETER else empty
    read = _REBUILDERS.get(path)
    return Tensor(func, args, **read(*args)) if read else Object(func, args)


def fill_old_tensor(tensor: Tensor, state: tuple[Any, ...]) -> None:
    """Fill a tensor that was pickled empty, as before torch 0.4, so that it becomes what torch writes now.

    `state` is a storage, offset, size and stride; or data, gradient, hooks, requires_grad and volatile.
    """
    if len(state) == 4:
        filled = tensor_in(*state)
    else:
        data = dataclasses.replace(plain_tensor(state[0]))  # A copy, or a tensor could hold itself.
        filled = _as_parameter(data, state[3]) if tensor.is_parameter else data
    for field in dataclasses.fields(Tensor):
        setattr(tensor, field.name, getattr(filled, field.name))


def tensor_in(storage: Any, offset: Any, shape: Any, stride: Any) -> Object:
    """Make a tensor of a typed storage's elements."""
    return stand_in(REBUILD_V2, (storage, offset, shape, stride, False, Object(ORDERED_DICT)))


def meta_tensor(dtype: str, shape: Sequence[int]) -> Object:
    """Make a tensor without data, in the form that `torch.save` would give it."""
    func = Global("torch._utils", "_rebuild_meta_tensor_no_storage")
    return stand_in(func, (Global("torch", dtype), _sizes(shape), contiguous_stride(shape), False))


def contiguous_stride(shape: Sequence[int]) -> tuple[int, ...]:
    shape = _sizes(shape)
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def dense_tensor(
    data: Data,
    dtype: str,
    shape: Sequence[int],
    stride: Sequence[int] | None = None,
    offset: int = 0,
    device: str = "cpu",
) -> Tensor:
    """Make a tensor of raw bytes, in the form that `torch.save` would give it."""
    shape = _sizes(shape)
    stride = contiguous_stride(shape) if stride is None else stride
    typed = dtypes.BY_NAME[dtype].storage is not None
    storage = Storage(dtype if typed else None, device, data)
    args = (storage, offset, shape, tuple(stride), False, Object(ORDERED_DICT))
    if typed:
        return Tensor(REBUILD_V2, args, **_v2(*args))
    untyped = (*args, Global("torch", dtype))
    return Tensor(Global("torch._utils", "_rebuild_tensor_v3"), untyped, **_v3(*untyped))


def plain_tensor(tensor: Tensor) -> Tensor:
    """Return the tensor inside any Parameter or subclass, without the attributes that those carry."""
    while True:
        if tensor.func.name in _FROM_TYPE:
            inner = stand_in(tensor.args[0], tensor.args[2])
        elif tensor.is_parameter and tensor.form != "uninitialised":
            inner = tensor.args[0]
        else:
            return tensor
        assert isinstance(inner, Tensor)
        tensor = inner


def with_device(func: Global, args: tuple[Any, ...], device: str) -> tuple[Any, ...]:
    """Return `args` with `device` in place, for the few calls that name a device outside their storage."""
    if func.name in _FROM_TYPE:
        return (*args[:2], with_device(args[0], args[2], device), *args[3:])
    if func.name in (*FROM_HOST, "_rebuild_xla_tensor"):
        return (*args[:2], device, *args[3:])
    if func.name == "_rebuild_wrapper_subclass":
        return (*args[:6], Object(Global("torch", "device"), (device,)), *args[7:])
    return args


def _device_name(node: Any) -> str:
    """Read `cuda:0` from a string or a stand-in for `torch.device`."""
    parts = node.args if isinstance(node, Object) else (node,)
    if not parts or not all(isinstance(part, str | int) for part in parts):
        raise unsupported("a device is not a name")
    return ":".join(map(str, parts))


def shape_of(node: Any) -> tuple[int, ...]:
    """Read a shape from a sequence or a stand-in for `torch.Size`."""
    return _sizes(node.args[0] if isinstance(node, Object) else node)


def _dtype_name(node: Any) -> str:
    if not isinstance(node, Global):
        raise unsupported("a tensor has no dtype")
    if node.name not in dtypes.BY_NAME:
        raise unsupported(f"it holds a tensor of the unknown dtype {node}", "Try a newer sbnconv.")
    return node.name


def _as_parameter(data: Any, requires_grad: Any) -> Object:
    func = Global("torch._utils", "_rebuild_parameter")
    return stand_in(func, (data, bool(requires_grad), Object(ORDERED_DICT)))


def _sizes(values: Any) -> tuple[int, ...]:
    if not isinstance(values, (tuple, list)) or len(values) > _MAX_DIMENSIONS:
        raise unsupported("a tensor's size or stride is not a short list of numbers")
    for value in values:
        if not (isinstance(value, int) and 0 <= value < _MAX_SIZE):
            raise damaged("a tensor has an impossible size, stride or offset")
    return tuple(values)


def _stored(form: Form, dtype: str, storage: Any, offset: Any, shape: Any, stride: Any) -> TensorFields:
    if not isinstance(storage, Storage):
        raise unsupported("a tensor has no storage")
    (offset,), shape, stride = _sizes((offset,)), shape_of(shape), _sizes(stride)
    if storage.device == "meta":  # as TorchScript saves them
        return {"form": "meta", "dtype": dtype, "shape": shape, "device": "meta"}
    needed = (offset + span_of(shape, stride)) * dtypes.BY_NAME[dtype].itemsize
    if needed > storage.data.size and all(shape) and dtype not in ("quint4x2", "quint2x4"):
        raise damaged(
            f"a tensor of shape {list(shape)} needs {needed:,} bytes of a storage "
            f"that has {storage.data.size:,}"
        )
    view = View(storage, offset, shape, stride)
    return {"form": form, "dtype": dtype, "shape": shape, "device": storage.device, "view": view}


def _lazy_flags(metadata: dict[str, bool] | None = None) -> TensorFields:
    flags = metadata or {}
    return {"negated": bool(flags.get("neg")), "conjugated": bool(flags.get("conj"))}


def _v2(storage: Any, offset: Any, shape: Any, stride: Any, *rest: Any) -> TensorFields:
    dtype = getattr(storage, "dtype", None) or "uint8"
    fields = _stored("dense", dtype, storage, offset, shape, stride)
    return fields | _lazy_flags(rest[2]) if len(rest) > 2 else fields


def _v3(storage: Any, offset: Any, shape: Any, stride: Any, *rest: Any) -> TensorFields:
    fields = _stored("dense", _dtype_name(rest[2]), storage, offset, shape, stride)
    return fields | _lazy_flags(*rest[3:4])


def _quantized(storage: Any, offset: Any, shape: Any, stride: Any, *_: Any) -> TensorFields:
    return _stored("quantized", storage.dtype, storage, offset, shape, stride)


def _like(tensor: Any) -> TensorFields:
    if not isinstance(tensor, Tensor):
        raise unsupported("a parameter or sparse tensor does not hold a tensor")
    return {name: getattr(tensor, name) for name in _INHERITED}


def _parameter(data: Any, *_: Any) -> TensorFields:
    return _like(data) | {"is_parameter": True}


def _sparse(_layout: Any, parts: Any, *scripted: Any) -> TensorFields:
    if scripted:  # TorchScript's own order: the size first, and the values as the last tensor
        values, shape = [part for part in scripted if isinstance(part, Tensor)][-1], parts
    else:
        values, shape = parts[2:4] if isinstance(parts[2], Tensor) else parts[1:3]
    return _like(values) | {"form": "sparse", "shape": shape_of(shape)}


def _nested(buffer: Any, *_: Any) -> TensorFields:
    return _like(buffer) | {"form": "nested"}


def _jagged(arguments: Any) -> TensorFields:
    return _nested(arguments["values"])


def _meta(dtype: Any, shape: Any, *_: Any) -> TensorFields:
    return {"form": "meta", "dtype": _dtype_name(dtype), "shape": shape_of(shape), "device": "meta"}


def _from_host(data: Any, dtype: Any, device: Any, *_: Any) -> TensorFields:
    if isinstance(data, Tensor):
        return _like(data) | {"device": _device_name(device)}
    shape = shape_of(data.state[1])  # of a numpy array
    return {"form": "opaque", "dtype": _dtype_name(dtype), "shape": shape, "device": _device_name(device)}


def _wrapper(_cls: Any, dtype: Any, shape: Any, *rest: Any) -> TensorFields:
    device = _device_name(rest[3])
    return {"form": "opaque", "dtype": _dtype_name(dtype), "shape": shape_of(shape), "device": device}


def _from_type(func: Any, cls: Any, args: Any, state: Any) -> TensorFields:
    read = _REBUILDERS.get(func.path) if isinstance(func, Global) else None
    if read is None or not isinstance(args, tuple):
        raise unsupported("it holds a tensor subclass of an unknown kind", "Save plain tensors instead.")
    fields = read(*args)
    if isinstance(cls, Global) and cls != Global("torch", "Tensor"):
        fields["subclass"] = str(cls)
    if isinstance(state, dict) and "_is_param" in state:
        fields["is_parameter"] = True
    return fields


def _uninitialised(is_parameter: bool) -> Callable[..., TensorFields]:
    fields = {"form": "uninitialised", "dtype": "float32", "shape": (0,), "device": "cpu"}
    return lambda *_: fields | {"is_parameter": is_parameter}


_REBUILDERS: dict[str, Callable[..., TensorFields]] = {
    "torch._utils._rebuild_tensor": _v2,
    "torch._utils._rebuild_tensor_v2": _v2,
    "torch._utils._rebuild_tensor_v3": _v3,
    "torch._utils._rebuild_qtensor": _quantized,
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._utils._rebuild_sparse_csr_tensor": _sparse,
    "torch._utils._rebuild_nested_tensor": _nested,
    "torch.nested._internal.nested_tensor._rebuild_njt": _jagged,
    "torch._utils._rebuild_meta_tensor_no_storage": _meta,
    "torch._utils._rebuild_wrapper_subclass": _wrapper,
    "torch._utils._rebuild_xla_tensor": _from_host,
    **{f"torch._utils.{name}": _from_host for name in FROM_HOST},
    **{f"torch.{module}.{name}": _from_type for module in ("_tensor", "tensor") for name in _FROM_TYPE},
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    _PARAMETER: _parameter,
    "torch.nn.parameter.UninitializedParameter": _uninitialised(is_parameter=True),
    "torch.nn.parameter.UninitializedBuffer": _uninitialised(is_parameter=False),
}

REBUILDER_NAMES = frozenset(_REBUILDERS)
