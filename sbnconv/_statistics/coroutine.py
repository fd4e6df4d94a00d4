"""Suspends a model in the middle of its forward pass, and moves what it holds meanwhile to disk.

Only a thread can suspend code that was not written for it. But each thread that computes gets its own OpenMP
pool, malloc arena and cuBLAS workspace. So a coroutine's thread runs the model's Python code alone, and hands
each torch function to the thread that resumed it.
"""

import contextvars
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Generic, NamedTuple, TypeVar
from weakref import WeakValueDictionary

import torch
from torch.overrides import TorchFunctionMode

from sbnconv._runtime.drift import Array
from sbnconv._runtime.watch import StopForward

T = TypeVar("T")

# Stacks count towards `ulimit -d`, and the usual one is 8 MiB.
STACK_BYTES = 1 << 20
# A smaller tensor is not worth a file.
MIN_SPILLED_BYTES = 16 << 10
# These compute nothing, and the last concerns the thread that calls it.
_NOT_HANDED_OVER = frozenset({"__get__", "__len__", "dim", "numel", "size", "_set_grad_enabled"})


class _Suspended(NamedTuple):
    value: Any


class _Ended(NamedTuple):
    error: BaseException | None


class _Autocast(NamedTuple):
    """The arguments of `torch.autocast`, whose state is each thread's own."""

    device_type: str
    dtype: torch.dtype
    enabled: bool

    @classmethod
    def current(cls, device_type: str) -> "_Autocast":
        return cls(device_type, torch.get_autocast_dtype(device_type), torch.is_autocast_enabled(device_type))


class Coroutine(TorchFunctionMode, Generic[T]):
    """A function that runs only within `resume`, up to its next call of the `suspend` that it is given.

    Args:
        function: Takes `suspend`.
        device: Where it computes.
    """

    def __init__(self, function: Callable[[Callable[[T], None]], object], device: torch.device) -> None:
        super().__init__()
        self._device, self._autocast = device, _Autocast.current(device.type)
        self._requests: SimpleQueue[_Suspended | _Ended | Callable[[], object]] = SimpleQueue()
        self._replies: SimpleQueue[tuple[object, BaseException | None]] = SimpleQueue()
        # What its torch functions have made, while that lives.
        self._tensors: WeakValueDictionary[int, torch.Tensor] = WeakValueDictionary()
        self._spilled: WeakValueDictionary[int, torch.Tensor] = WeakValueDictionary()
        self._is_closed = False
        context = contextvars.copy_context()
        self._thread = threading.Thread(target=context.run, args=(self._run, function), daemon=True)
        usual = threading.stack_size(STACK_BYTES)
        try:
            self._thread.start()
        finally:
            threading.stack_size(usual)

    def resume(self) -> T | None:
        """Run on, and return what is passed to `suspend`, or None at the end. Errors are raised here."""
        if self._device.type != "cpu":  # The CPU computes on the mapped files as they are.
            for tensors in _by_storage(self._spilled):
                _move(tensors, _bytes_of(tensors[0]).to(self._device))
            self._spilled.clear()
        self._replies.put((None, None))
        while callable(request := self._requests.get()):
            try:
                self._replies.put((request(), None))
            except Exception as error:  # The model may catch it.
                self._replies.put((None, error))
        if isinstance(request, _Ended) and request.error is not None:
            raise request.error
        return request.value if isinstance(request, _Suspended) else None

    def close(self) -> None:
        """Unwind the function if it has not ended."""
        self._is_closed = True
        self._replies.put((None, StopForward()))
        self._thread.join()

    @property
    def nbytes(self) -> int:
        """The memory that `spill` would free."""
        return sum(tensors[0].untyped_storage().nbytes() for tensors in self._in_memory())

    def spill(self, folder: Path) -> None:
        """Move the tensors that the suspended function holds into files."""
        for tensors in self._in_memory():
            _move(tensors, mapped(_bytes_of(tensors[0]).numpy(force=True), folder))
            self._spilled.update({id(tensor): tensor for tensor in tensors})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(func, *args, **(kwargs or {}))
        if self._is_closed or getattr(func, "__name__", "") in _NOT_HANDED_OVER:
            result = call()
        else:
            autocast = _Autocast.current(self._device.type)
            result = self._request(partial(self._compute, call, torch.is_grad_enabled(), autocast))
        self._track(result, [args, kwargs])
        return result

    def _run(self, function: Callable[[Callable[[T], None]], object]) -> None:
        try:
            self._reply()
            with torch.autocast(*self._autocast), self:
                function(lambda value: self._request(_Suspended(value)))
        except BaseException as error:
            self._requests.put(_Ended(error))
        else:
            self._requests.put(_Ended(None))

    def _request(self, request: _Suspended | Callable[[], object]) -> Any:
        if self._is_closed:
            raise StopForward
        self._requests.put(request)
        return self._reply()

    def _reply(self) -> object:
        result, error = self._replies.get()
        if error is not None:
            raise error
        return result

    def _compute(self, call: Callable[[], object], with_gradients: bool, autocast: _Autocast) -> object:
        with torch.set_grad_enabled(with_gradients):
            if autocast == self._autocast:
                return call()
            with torch.autocast(*autocast):
                return call()

    def _track(self, result: object, arguments: object) -> None:
        """Remember new tensors, but no view of another's, such as of a weight."""
        if made := list(_dense_tensors(result)):
            foreign = {_address(each) for each in _dense_tensors(arguments) if id(each) not in self._tensors}
            for tensor in made:
                if tensor.device.type == self._device.type and _address(tensor) not in foreign:
                    # A view keeps its base alive, which may have been made inside the function.
                    self._tensors.update(
                        {id(each): each for each in (tensor, tensor._base) if each is not None}
                    )

    def _in_memory(self) -> Iterator[list[torch.Tensor]]:
        for tensors in _by_storage(self._tensors):
            is_large = tensors[0].untyped_storage().nbytes() >= MIN_SPILLED_BYTES
            if is_large and not any(id(each) in self._spilled or each.requires_grad for each in tensors):
                yield tensors


def mapped(values: Array, folder: Path) -> torch.Tensor:
    """Copy the bytes of a contiguous array into a mapped file, which lasts as long as the copy.

    Such memory does not count towards `ulimit -d`, and a container's limit only makes the system page it out.
    """
    # Written as a file, since a full disk would end a write through the mapping with SIGBUS.
    with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
        file.write(values.data)
    copy = torch.from_file(file.name, shared=True, size=values.nbytes, dtype=torch.uint8)
    with suppress(PermissionError):  # Windows keeps a mapped file.
        Path(file.name).unlink()
    return copy


def _move(tensors: list[torch.Tensor], memory: torch.Tensor) -> None:
    """Make views of one storage into the same views of a copy. They stay the objects that the model holds."""
    for tensor in tensors:
        view = torch.empty(0, dtype=tensor.dtype, device=memory.device)
        tensor.data = view.set_(
            memory.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
        )


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _by_storage(tensors: "WeakValueDictionary[int, torch.Tensor]") -> list[list[torch.Tensor]]:
    groups: dict[int, list[torch.Tensor]] = {}
    for tensor in tensors.values():
        groups.setdefault(_address(tensor), []).append(tensor)
    return list(groups.values())


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _dense_tensors(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, tuple | list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _dense_tensors(each)
    elif type(value) in (torch.Tensor, torch.nn.Parameter):
        assert isinstance(value, torch.Tensor)
        is_plain = value.layout == torch.strided and not (value.is_quantized or value.is_nested)
        if is_plain and not value.is_complex():  # A lazy conjugate is more than its storage.
            yield value
