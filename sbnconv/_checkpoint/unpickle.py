"""Reads a pickle as the inert tree. Nothing is imported and nothing is called."""

import _compat_pickle
import functools
import io
import itertools
import os
import pickle
import re
import struct
from collections.abc import Callable
from typing import IO, Any, NoReturn

from sbnconv._checkpoint import limits
from sbnconv._checkpoint.damage import MALFORMED, damaged, parsing, truncated, unfamiliar, unsupported
from sbnconv._checkpoint.tensors import MADE_EMPTY, REBUILD_V2, fill_old_tensor, stand_in
from sbnconv._checkpoint.tree import NO_STATE, ORDERED_DICT, Checkpoint, Global, Object, Python2String, Tensor
from sbnconv._errors import SbnconvError

_LOAD_FROM_BYTES = "torch.storage._load_from_bytes"
_RECONSTRUCTED = (Global("builtins", "object"), None)
# dill's own unpickler looks for these two under their old names.
_DILL_NAMES = (("__builtin__", "__main__"), ("__builtin__", "NoneType"))
# Setting the shortcut up takes as long as reading this much.
_BYTES_FOR_SHORTCUT = 100_000


def _no_storages(_: Any) -> NoReturn:
    raise SbnconvError(
        "it is a pickle that refers to data outside itself, like the data.pkl of an unpacked checkpoint. "
        "Pass the whole file that torch.save wrote."
    )


def unpickle(
    file: IO[bytes],
    persistent: Callable[[Any], Any] = _no_storages,
    embedded: Callable[[Any], Any] | None = None,
) -> Checkpoint:
    """Read one pickle, and leave `file` just after it.

    Args:
        persistent: Turns each persistent id into a node.
        embedded: Gives a storage that was pickled as bytes, from their node or, where they can stay on disk,
            from the slice of the file that holds them.
    """
    unpickler = _Unpickler(file, persistent, embedded)
    with parsing("its pickle"):
        return Checkpoint(unpickler.load(), unwritable=unpickler.unwritable)


class _Unpickler(pickle._Unpickler):
    """The standard unpickler, less each instruction that imports, calls, or hashes or allocates freely.

    Those are replaced, which only its Python version allows. So the stack never holds anything callable.
    """

    # The standard library's stubs leave these out.
    memo: dict[int, Any]
    proto: int
    pop_mark: Callable[[], list[Any]]

    def __init__(
        self, file: IO[bytes], persistent: Callable[[Any], Any], embedded: Callable[[Any], Any] | None
    ) -> None:
        super().__init__(file)
        self._file = file
        self._persistent = persistent
        self._embedded = embedded
        self._discarded: list[tuple[Any, Object]] = []
        self._pairs = 0
        # Why a copy of the tree would not do what this pickle does, if it would not.
        self.unwritable: str | None = None

        self._start, size = file.tell(), file.seek(0, os.SEEK_END)
        file.seek(self._start)
        # A file's `read` allocates whatever it is asked for.
        self.read = file.read if isinstance(file, io.BytesIO) else lambda count: file.read(min(count, size))
        self.readline = file.readline
        self.stack: list[Any] = []
        self.metastack: list[list[Any]] = []
        self.append = self.stack.append
        self._shortcut: _Shortcut | None = None
        if isinstance(file, io.BytesIO) and size >= _BYTES_FOR_SHORTCUT:
            self._shortcut = _Shortcut(file, self.memo, self.persistent_load)

    def load(self) -> Any:
        read, stop = self._file.read, pickle.STOP[0]
        # Fewer instructions cannot pass a limit, and few real files have so many.
        many = limits.MAX_OBJECTS // 7
        try:
            for done in itertools.count():
                if done == many:
                    limits.check_pickle(self._file, self._start)
                if (code := read(1)[0]) == stop:
                    break
                _HANDLERS[code](self)
        except MALFORMED as error:
            if not read(1):
                raise truncated("its pickle stops in the middle") from error
            raise
        self._attach_finishers()
        return self.stack.pop()

    def find_class(self, module: str, name: str) -> Global:
        if len(module) + len(name) > 1000:
            raise damaged("its pickle names a class with something that is not a name")
        if module.endswith("joblib.numpy_pickle"):  # Its arrays lie raw between the instructions.
            raise unsupported("joblib wrote it")
        return Global(*python3_name(module, name)) if self.proto < 3 else Global(module, name)

    def persistent_load(self, pid: Any) -> Any:
        try:
            return self._persistent(pid)
        except MALFORMED as error:
            raise unfamiliar("a reference to a storage", error) from error

    def _refuse_outside(self) -> NoReturn:
        raise unsupported("its pickle uses an extension code or a buffer from outside the file")

    load_ext1 = load_ext2 = load_ext4 = load_next_buffer = load_readonly_buffer = _refuse_outside

    # Calls

    def load_reduce(self) -> None:
        args = _arguments(self.stack.pop())
        try:
            self.stack[-1] = self._call(self.stack[-1], args)
        except MALFORMED as error:
            raise unfamiliar(f"a call of {_path(self.stack[-1])}", error) from error

    def _call(self, func: Any, args: tuple[Any, ...]) -> Any:
        path = _path(func)
        if path == ORDERED_DICT.path and len(args) == 1 and isinstance(args[0], list):
            # Python 2 passes the items as a list of pairs, which any number of calls could share.
            self._pairs += len(args[0])
            if self._pairs > limits.MAX_OBJECTS:
                raise limits.too_many_objects()
            return _set_entries(Object(func), [part for key, value in args[0] for part in (key, value)])
        if path == "copyreg._reconstructor" and args[1:] == _RECONSTRUCTED:
            return _new(args[0], ())
        if path == _LOAD_FROM_BYTES and self._embedded:
            return self._embedded(*args)
        return stand_in(func, args)

    def load_newobj(self) -> None:
        args, cls = self.stack.pop(), self.stack.pop()
        self.append(_new(cls, _arguments(args)))

    def load_newobj_ex(self) -> None:
        kwargs, args, cls = self.stack.pop(), self.stack.pop(), self.stack.pop()
        self.append(Object(cls, _arguments(args), "new", kwargs))

    def _instantiate(self, cls: Any, args: list[Any]) -> None:
        self.append(Object(cls, tuple(args), "instantiate"))

    def load_build(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        is_empty = isinstance(target, Tensor) and target.shape == (0,)
        if is_empty and isinstance(state, tuple) and len(state) in (4, 5):
            try:
                fill_old_tensor(target, state)
            except MALFORMED as error:
                raise unfamiliar("the state of a tensor", error) from error
            return
        if not isinstance(target, Object):
            raise unsupported("its pickle alters something other than the object that it has just made")
        # An object that was met again inside its own arguments gets the same state twice.
        if target.state is not NO_STATE and not self._discarded:
            self.unwritable = f"its pickle gives one {target.class_name} two states"
        target.state = state

    def load_pop(self) -> None:
        if not self.stack:
            self.pop_mark()
        elif type(call := self.stack.pop()) is Object:
            self._discarded.append((self.stack[-1] if self.stack else None, call))

    def _attach_finishers(self) -> None:
        """Keep calls whose result the pickle throws away: they were made for their effect."""
        if not self._discarded:
            return
        # Except for the second copy of an object that was met again inside its own arguments.
        kept = {_func_identity(node) for node in self.memo.values() if isinstance(node, Object)}
        for subject, call in self._discarded:
            if _func_identity(call) in kept:
                continue
            if isinstance(subject, Object):
                subject.finishers = subject.finishers or []
                subject.finishers.append(call)
            else:
                self.unwritable = f"its pickle calls {call.class_name} in a way that a copy would lose"

    # Containers

    def load_mark(self) -> None:
        if self._shortcut and self.stack and (tensor := self._shortcut.tensor(self.stack[-1])):
            self.stack[-1] = tensor
            return
        if len(self.metastack) > limits.MAX_NESTING:
            raise limits.too_deep()
        self.metastack.append(self.stack)
        self.stack = []
        self.append = self.stack.append

    def load_append(self) -> None:
        value = self.stack.pop()
        _extend(self.stack[-1], [value])

    def load_appends(self) -> None:
        values = self.pop_mark()
        _extend(self.stack[-1], values)

    def load_dict(self) -> None:
        entries = _set_entries({}, self.pop_mark())
        self.append(entries)

    def load_setitem(self) -> None:
        value, key = self.stack.pop(), self.stack.pop()
        self._set_items([key, value])

    def load_setitems(self) -> None:
        self._set_items(self.pop_mark())

    def _set_items(self, values: list[Any]) -> None:
        stack = self.stack
        if len(stack) > 1 and _is_from_dill(stack[-2]) and _is_next(pickle.POP, self._file):
            # dill fills in a function's globals last, since they may hold the class that it is a method of.
            for key, value in zip(values[::2], values[1::2], strict=True):
                call = Object(Global("operator", "setitem"), (stack[-1], key, value))
                self._discarded.append((stack[-2], call))
        else:
            _set_entries(stack[-1], values)

    def load_additems(self) -> None:
        members = self.pop_mark()
        set.update(self.stack[-1], map(_key, members))

    def load_frozenset(self) -> None:
        members = self.pop_mark()
        self.append(frozenset(map(_key, members)))

    # Bytes

    def load_frame(self) -> None:
        self.read(8)  # A frame only says how much could be read ahead.

    def load_binbytes(self, length: str = "<I") -> None:
        (size,) = struct.unpack(length, self.read(struct.calcsize(length)))
        if self._embedded and self.stack and _path(self.stack[-1]) == _LOAD_FROM_BYTES:
            start = self._file.tell()
            self.append(self._embedded(slice(start, start + size)))
            self._file.seek(start + size)
        else:
            self.append(self.read(size))

    def load_binbytes8(self) -> None:
        self.load_binbytes("<Q")

    def load_bytearray8(self) -> None:
        self.append(bytearray(self.read(int.from_bytes(self.read(8), "little"))))

    def _decode_string(self, value: bytes) -> str:
        return value.decode() if value.isascii() else Python2String(value, "latin-1")


# By opcode. The base's own table would pass over the methods that are replaced.
_HANDLERS = {code: getattr(_Unpickler, method.__name__) for code, method in _Unpickler.dispatch.items()}


_NUMBER = r"(?:K.|M..|J...[\0-\x7f])"
_GET, _PUT = r"(h.|j....)", r"r(....)"
# A scalar's size is the empty tuple, which is not put in the memo.
_SIZES = rf"(?:\)|({_NUMBER}\x85|{_NUMBER}{{2}}\x86|{_NUMBER}{{3}}\x87|\({_NUMBER}{{4,8}}t){_PUT})"
# ("storage", type, key, device, length). torch makes the name of a GPU anew each time.
_DEVICE = rf"(?:{_GET}|X\x06\0\0\0(cuda:[0-9]){_PUT})"
_STORAGE = rf"\({_GET}{_GET}X(.)\0\0\0([0-9]+){_PUT}{_DEVICE}({_NUMBER})t{_PUT}Q"
# Then the offset, size and stride, requires_grad=False, an empty OrderedDict of hooks, and the call.
_TENSOR = rf"{_STORAGE}({_NUMBER}){_SIZES}{_SIZES}\x89{_GET}\)R{_PUT}t{_PUT}R"


class _Shortcut:
    """Reads a whole tensor in one step, where its instructions are exactly those that `torch.save` repeats.

    This is only for speed: it saves a sixth of an audit of many small tensors. `memo` and `persistent` are
    those of the unpickler, to which whatever does not match is left.
    """

    def __init__(self, file: io.BytesIO, memo: dict[int, Any], persistent: Callable[[Any], Any]) -> None:
        self._file = file
        self._content = file.getvalue()
        self._memo = memo
        self._persistent = persistent
        self._match = re.compile(_TENSOR.encode(), re.DOTALL).match

    def tensor(self, func: Any) -> Object | None:
        """Read a call of `func` from just after its MARK. Without a match, the file stays where it was."""
        found = self._match(self._content, self._file.tell())
        if found is None or type(func) is not Global or func.path != REBUILD_V2.path:
            return None
        tag, kind, key_size, key, key_at, device, gpu, gpu_at, length, identifier_at, *rest = found.groups()
        offset, shape, shape_at, stride, stride_at, mapping, hooks_at, args_at = rest
        memo = self._memo
        try:
            tag, kind, mapping = memo[_number(tag)], memo[_number(kind)], memo[_number(mapping)]
            device = gpu.decode() if gpu else memo[_number(device)]
        except KeyError:
            return None
        if key_size[0] != len(key) or type(mapping) is not Global or mapping.path != ORDERED_DICT.path:
            return None
        shape, stride = _numbers(shape), _numbers(stride)
        identifier = (tag, kind, key.decode(), device, _number(length))
        storage, hooks = self._persistent(identifier), Object(mapping, ())
        args = (storage, _number(offset), shape, stride, False, hooks)
        places = (key_at, gpu_at, identifier_at, shape_at, stride_at, hooks_at, args_at)
        for place, value in zip(
            places, (identifier[2], device, identifier, shape, stride, hooks, args), strict=True
        ):
            if place:
                memo[int.from_bytes(place, "little")] = value
        self._file.seek(found.end())
        return stand_in(func, args)


@functools.lru_cache(maxsize=1024)
def _number(instruction: bytes) -> int:
    return int.from_bytes(instruction[1:], "little")


@functools.lru_cache(maxsize=1024)
def _numbers(instructions: bytes | None) -> tuple[int, ...]:
    return tuple(map(_number, re.findall(_NUMBER.encode(), instructions or b"", re.DOTALL)))


def python3_name(module: str, name: str) -> tuple[str, str]:
    """Return what `pickle` imports for this name below protocol 3, where it may be Python 2's."""
    if (module, name) in _DILL_NAMES:
        return module, name
    renamed = _compat_pickle.NAME_MAPPING.get((module, name))
    return renamed or (_compat_pickle.IMPORT_MAPPING.get(module, module), name)


def _path(node: Any) -> str:
    return node.path if isinstance(node, Global) else ""


def _is_from_dill(node: Any) -> bool:
    return isinstance(node, Object) and node.class_name.startswith("dill.")


def _is_next(instruction: bytes, file: IO[bytes]) -> bool:
    following = file.read(1)
    file.seek(-len(following), os.SEEK_CUR)
    return following == instruction


def _new(cls: Any, args: tuple[Any, ...]) -> Object:
    return stand_in(cls, args) if not args and _path(cls) in MADE_EMPTY else Object(cls, args, "new")


def _func_identity(node: Object) -> object:
    return node.func if isinstance(node.func, Global) else id(node.func)


def _arguments(args: Any) -> tuple[Any, ...]:
    if isinstance(args, Object):  # It may be a subclass of tuple, which pickle takes too.
        raise unsupported(f"its pickle gives a call its arguments as a {args.class_name}")
    if not isinstance(args, tuple):
        raise damaged("its pickle makes a call without arguments")
    return args


def _key(key: Any) -> Any:
    """Refuse a huge key: hashing visits each part of a tuple as often as it is shared, recursing in C."""
    if isinstance(key, (tuple, frozenset)):
        parts = [key]
        for part in parts:
            if isinstance(part, tuple | frozenset):
                if len(parts) + len(part) > limits.MAX_KEY_PARTS:
                    raise limits.exceeded(f"a dictionary key has more than {limits.MAX_KEY_PARTS:,} parts")
                parts.extend(part)
    return key


def _extend(target: Any, values: list[Any]) -> None:
    if isinstance(target, Object):
        target.items = target.items or []
        target = target.items
    list.extend(target, values)


def _set_entries(target: Any, keys_and_values: list[Any]) -> Any:
    entries = target
    if isinstance(target, Object):
        entries = target.entries = target.entries or {}
    if not isinstance(entries, dict):
        raise unsupported("its pickle sets a key on something that is not a mapping")
    for at in range(0, len(keys_and_values), 2):
        key = keys_and_values[at]
        entries[key if type(key) is str else _key(key)] = keys_and_values[at + 1]
    return target
