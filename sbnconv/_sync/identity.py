"""Which layer a packet comes from, so that ranks that reach layers in different orders never mix them.

Each packet ends in a tag, a hash of the layer's name. Where the tags differ, the device computes NaN and
writes to an alarm in the host's memory. The host looks at the alarm in every call: on the CPU it raises at
once, and on a GPU a few calls later, without ever waiting for the device.
"""

import functools
import inspect
import math
import weakref
from types import SimpleNamespace
from typing import TYPE_CHECKING, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from sbnconv._sync.layout import wire_dtype
from sbnconv._torch_compat import disable_dispatch_modes, has_values

if TYPE_CHECKING:
    from sbnconv.nn import _SyncBatchNormBase

Layer: TypeAlias = "_SyncBatchNormBase"

TAGS = 2**20  # few enough for float32 to hold one, and for float64 to hold an alarm's code
_PRIME = TAGS - 5  # cubing permutes the numbers below it
SAME_ORDER = (
    "Every rank must run the same synchronised layers in the same order, forward and backward; "
    "a rank with no data can pass an empty batch."
)
_WRAPPERS = ("module", "_orig_mod")  # DDP's and torch.compile's, which only some ranks' paths may have

_names: dict[int, str] = {}
_layers_built: weakref.WeakKeyDictionary[torch.nn.Module, int] = weakref.WeakKeyDictionary()
_alarms: list["Alarm"] = []


def describe_layer(layer: Layer) -> str:
    """Name a layer for a message."""
    kind = f"{type(layer).__name__}({layer.num_features})"
    if torch.compiler.is_dynamo_compiling():
        return kind  # reading the path would make each of a model's repeated blocks compile anew
    return f"{kind} {layer._sbnconv_path!r}" if layer._sbnconv_path else kind


def place_of_construction(layer: Layer) -> str:
    """Tell a layer that is being built from others, in a way that is the same on every rank.

    It has no path yet. A count of all layers so far would not do, as one rank may have built more models.
    """
    model, place, frame = None, "", inspect.currentframe()
    while frame := frame and frame.f_back:
        code = frame.f_code
        owner = frame.f_locals.get("self") if code.co_name == "__init__" else None
        if owner is not layer:
            place = place or f"at line {frame.f_lineno} of {code.co_name}, offset {frame.f_lasti}"
            model = owner if isinstance(owner, torch.nn.Module) else model
    if model is None:
        return place
    _layers_built[model] = _layers_built.get(model, 0) + 1
    return f"as number {_layers_built[model]} in {type(model).__name__}"


def _hash(layer: Layer) -> int:
    """Hash the layer's path, or else where it was built, in arithmetic that torch.compile can follow."""
    path, tag = layer._sbnconv_path, 0
    parts = (
        [layer._sbnconv_place]
        if path is None
        else [part for part in path.split(".") if part not in _WRAPPERS]
    )
    for character in ".".join(parts):
        tag = (tag + ord(character)) ** 3 % _PRIME
    return tag + 1


def _tag_of(layer: Layer, device: torch.device) -> Tensor:
    tag, is_named = _hash(layer), layer._sbnconv_path is not None or not layer._sbnconv_place
    _names[tag] = describe_layer(layer) + ("" if is_named else f" built {layer._sbnconv_place}")
    return _tag_on(tag, device)


def attach_tag(layer: Layer) -> None:
    """Give the layer its tag as a tensor, which a graph that several layers share can take as an input."""
    for tensor in (*layer._buffers.values(), *layer._parameters.values()):
        if tensor is not None and type(tensor) in (Tensor, torch.nn.Parameter):
            # In a namespace, so that tools which look for a module's tensors leave it alone.
            vars(layer)["_sbnconv_tag"] = SimpleNamespace(tensor=_tag_of(layer, tensor.device))
            return


def tag_for(layer: Layer, x: Tensor, traced: bool) -> Tensor:
    """Return the layer's tag as it goes into a packet."""
    if traced and layer._sbnconv_tag is not None and layer._sbnconv_tag.tensor.device == x.device:
        tag: Tensor = layer._sbnconv_tag.tensor
        return tag
    if traced or not has_values(x):
        return x.new_full((1,), _hash(layer), dtype=wire_dtype(x.device))
    return _tag_of(layer, x.device)


@functools.cache
def _tag_on(tag: int, device: torch.device) -> Tensor:
    with disable_dispatch_modes(), torch.inference_mode(False):
        return torch.full((1,), tag, dtype=wire_dtype(device), device=device)


class Alarm:
    """Two numbers in the host's memory that a device can set: a kernel the first, and a copy the second.

    Each is 0, or `excess * TAGS + tag`, where `excess` is the sum of all ranks' differences from `tag`.
    """

    def __init__(self, device: torch.device) -> None:
        with disable_dispatch_modes(), torch.inference_mode(False):
            self.codes = torch.zeros(2, dtype=torch.float64, device="cpu", pin_memory=device.type == "cuda")
            self._on_host = self.codes[1:]
            self._on_device = torch.zeros(1, dtype=wire_dtype(device), device=device)
            self.values = self.codes.numpy().data
        _alarms.append(self)

    def set_where(self, mixed: Tensor, code: Tensor) -> None:
        torch.where(mixed, code, self._on_device, out=self._on_device)
        self._on_host.copy_(self._on_device, non_blocking=True)

    def take(self) -> float:
        code = self.values[0] or self.values[1]
        self._on_device.zero_()
        self.codes.zero_()
        return code


alarm_of = functools.cache(Alarm)


def open_packets(packets: Tensor) -> tuple[Tensor, Tensor]:
    """Split gathered packets into their contents, which are NaN if the tags differ, and the tag."""
    contents, tags = packets.split_with_sizes([packets.shape[1] - 1, 1], 1)
    tags = tags.detach().abs()  # a compiled rank's is negative
    tag = tags[0]
    return _screen(contents, tags.sum(0), tag, tags.shape[0]), tag


def open_sums(sums: Tensor, tag: Tensor, world_size: int) -> Tensor:
    """Return the contents of summed packets, which are NaN unless all had this tag."""
    contents, total = sums.split_with_sizes([sums.shape[0] - 1, 1])
    return _screen(contents, total, tag, world_size)


def _screen(contents: Tensor, total: Tensor, tag: Tensor, world_size: int) -> Tensor:
    if world_size == 1 or not has_values(contents):
        return contents
    excess = torch.sub(total, tag, alpha=world_size)
    mixed = excess != 0
    alarm_of(contents.device).set_where(mixed, torch.add(tag, excess, alpha=TAGS))
    return contents.masked_fill(mixed, math.nan)


def raise_if_mixed() -> None:
    """Raise if a device has met packets from different layers."""
    for alarm in _alarms:
        if alarm.values[0] or alarm.values[1]:
            first, second = _decode(alarm.take())
            raise RuntimeError(
                f"The ranks are out of step: one reached {first}, and another {second}. {SAME_ORDER}"
            )


def _decode(code: float) -> tuple[str, str]:
    """Find the two names, by trying each number of ranks that could have been at the second layer."""
    excess, tag = divmod(int(code) if math.isfinite(code) else 0, TAGS)
    counts = range(1, dist.get_world_size() if dist.is_initialized() else 2)
    others = (_names.get(tag + excess // count) for count in counts if excess and excess % count == 0)
    return _names.get(tag, "a layer"), next(filter(None, others), "a different layer")
