"""Pickle instructions to the inert tree. Nothing is imported and nothing is called.

`pickle.Unpickler` is not used, because a few bytes can make it allocate or hash without bound.
"""

import _compat_pickle
import struct
from collections.abc import Callable
from typing import IO, Any, NoReturn

from sbnconv._checkpoint import limits
from sbnconv._checkpoint.damage import damaged, parsing, truncated
from sbnconv._checkpoint.opcodes import BYTES_LENGTH, OPCODES
from sbnconv._checkpoint.tensors import stand_in
from sbnconv._checkpoint.tree import NO_STATE, ORDERED_DICT, Global, Object, Python2String
from sbnconv._errors import SbnconvError

_LITERALS = frozenset(
    {
        *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
        *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
        *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
    }
)
_PUTS = frozenset({"BINPUT", "LONG_BINPUT", "PUT", "MEMOIZE"})
_GETS = frozenset({"BINGET", "LONG_BINGET", "GET"})
_LOAD_FROM_BYTES = Global("torch.storage", "_load_from_bytes")


def _no_storages(_: Any) -> NoReturn:
    raise SbnconvError(
        "it is a pickle that refers to data outside itself, like the data.pkl of an unpacked checkpoint. "
        "Pass the whole file that torch.save wrote."
    )


class Unpickler:
    """Reads one pickle.

    `persistent` turns each persistent id into a node. `embedded` gives the storage that was pickled as
    bytes, from their node or, where they can stay on disk, from the slice of the file that holds them.
    """

    def __init__(
        self, persistent: Callable[[Any], Any] = _no_storages, embedded: Callable[[Any], Any] | None = None
    ) -> None:
        self._persistent = persistent
        self._embedded = embedded
        self._protocol = 0
        self._stack: list[Any] = []
        self._outer_stacks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        self._discarded: list[tuple[Any, Object]] = []
        self._objects = 0
        self.unwritable: str | None = None

    def load(self, file: IO[bytes]) -> Any:
        with parsing("its pickle"):
            try:
                self._run(file)
            except (ValueError, EOFError, struct.error) as error:
                if not file.read(1):
                    raise truncated("its pickle stops in the middle") from error
                raise
            self._attach_finishers()
            return self._stack.pop()

    def _run(self, file: IO[bytes]) -> None:
        """The commonest instructions are handled here, since this loop decides how soon a limit is met."""
        read, memo = file.read, self._memo
        for _ in range(limits.INSTRUCTIONS):
            try:
                name, reader = OPCODES[read(1)]
            except KeyError as error:
                raise ValueError(f"{error} is not an instruction") from None
            if name in _PUTS:
                if len(memo) > limits.OBJECTS:
                    raise limits.too_many_objects()
                memo[reader(file) if reader else len(memo)] = self._stack[-1]
            elif reader is None:
                if name == "STOP":
                    return
                self._step(name)
            elif name in _GETS:
                self._stack.append(memo[reader(file)])
            elif name in BYTES_LENGTH and self._embedded and self._stack[-1:] == [_LOAD_FROM_BYTES]:
                size, start = BYTES_LENGTH[name](file), file.tell()
                self._stack.append(self._embedded(slice(start, start + size)))
                file.seek(start + size)
            elif name in _LITERALS:
                self._stack.append(reader(file))
            else:
                self._step(name, reader(file))
        raise limits.exceeded(f"its pickle has more than {limits.INSTRUCTIONS:,} instructions")

    def _step(self, name: str, argument: Any = None) -> None:
        stack = self._stack
        match name:
            case "MARK":
                if len(self._outer_stacks) > limits.NESTING:
                    raise limits.too_deep()
                self._outer_stacks.append(stack)
                self._stack = []
            case "NONE":
                stack.append(None)
            case "NEWTRUE" | "NEWFALSE":
                stack.append(name == "NEWTRUE")
            case "EMPTY_TUPLE":
                stack.append(())
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                self._push_new(tuple(self._pop(int(name[-1]))))
            case "TUPLE":
                self._push_new(tuple(self._pop_to_mark()))
            case "REDUCE":
                func, args = self._pop(2)
                self._push_new(self._reduce(func, _arguments(args)))
            case "EMPTY_DICT" | "DICT":
                self._push_new(_set_entries({}, self._pop_to_mark() if name == "DICT" else []))
            case "EMPTY_LIST" | "LIST":
                self._push_new(self._pop_to_mark() if name == "LIST" else [])
            case "SETITEM" | "SETITEMS":
                values = self._pop(2) if name == "SETITEM" else self._pop_to_mark()
                _set_entries(self._stack[-1], values)
            case "APPEND" | "APPENDS":
                values = self._pop(1) if name == "APPEND" else self._pop_to_mark()
                _append(self._stack[-1], values)
            case "BINPERSID":
                stack.append(self._persistent(stack.pop()))
            case "PERSID":
                stack.append(self._persistent(argument))
            case "BUILD":
                _set_state(stack[-2], stack.pop())
            case "NEWOBJ":
                cls, args = self._pop(2)
                self._push_new(Object(cls, _arguments(args), "new"))
            case "NEWOBJ_EX":
                cls, args, kwargs = self._pop(3)
                self._push_new(Object(cls, _arguments(args), "new", kwargs))
            case "OBJ" | "INST":
                values = self._pop_to_mark()
                cls = values.pop(0) if name == "OBJ" else self._global(*argument)
                self._push_new(Object(cls, tuple(values), "instantiate"))
            case "GLOBAL":
                self._push_new(self._global(*argument))
            case "STACK_GLOBAL":
                self._push_new(self._global(*self._pop(2)))
            case "EMPTY_SET":
                self._push_new(set())
            case "ADDITEMS":
                members = [_key(member) for member in self._pop_to_mark()]
                set.update(self._stack[-1], members)
            case "FROZENSET":
                self._push_new(frozenset(_key(member) for member in self._pop_to_mark()))
            case "STRING" | "BINSTRING" | "SHORT_BINSTRING":
                stack.append(argument.decode() if argument.isascii() else Python2String(argument, "latin-1"))
            case "POP" if stack:
                value = stack.pop()
                if type(value) is Object:
                    self._discarded.append((stack[-1] if stack else None, value))
            case "POP" | "POP_MARK":
                self._pop_to_mark()
            case "DUP":
                stack.append(stack[-1])
            case "PROTO":
                self._protocol = argument
            case "FRAME":
                pass
            case _:
                raise damaged(f"its pickle uses {name}, which refers to something outside the file")

    def _push_new(self, node: Any) -> None:
        self._objects += 1
        if self._objects > limits.OBJECTS:
            raise limits.too_many_objects()
        self._stack.append(node)

    def _pop(self, count: int) -> list[Any]:
        if len(self._stack) < count:
            raise damaged("its pickle takes more values than it gave")
        values = self._stack[-count:]
        del self._stack[-count:]
        return values

    def _pop_to_mark(self) -> list[Any]:
        values, self._stack = self._stack, self._outer_stacks.pop()
        return values

    def _global(self, module: Any, name: Any) -> Global:
        if not (isinstance(module, str) and isinstance(name, str)) or len(module) + len(name) > 1000:
            raise damaged("its pickle names a class with something that is not a name")
        return Global(*python3_name(module, name)) if self._protocol < 3 else Global(module, name)

    def _reduce(self, func: Any, args: tuple[Any, ...]) -> Any:
        if func == ORDERED_DICT and len(args) == 1 and isinstance(args[0], list):
            self._objects += len(args[0])  # Python 2 passes the items as a list of pairs
            return _set_entries(Object(func), [part for key, value in args[0] for part in (key, value)])
        if func == Global("copyreg", "_reconstructor") and args[1:] == (Global("builtins", "object"), None):
            return Object(args[0], how="new")
        if self._embedded and func == _LOAD_FROM_BYTES:
            return self._embedded(*args)
        return stand_in(func, args)

    def _attach_finishers(self) -> None:
        """Keep calls whose result the pickle throws away: they were made for their effect."""
        # Except for the second copy of an object that was met again inside its own arguments.
        kept = {_func_identity(node) for node in self._memo.values() if isinstance(node, Object)}
        for subject, call in self._discarded:
            if _func_identity(call) in kept:
                continue
            if isinstance(subject, Object):
                subject.finishers = subject.finishers or []
                subject.finishers.append(call)
            else:
                self.unwritable = f"its pickle calls {call.class_name} in a way that a copy would lose"


def python3_name(module: str, name: str) -> tuple[str, str]:
    """What `pickle` imports for this name below protocol 3, where it may be Python 2's."""
    renamed = _compat_pickle.NAME_MAPPING.get((module, name))
    return renamed or (_compat_pickle.IMPORT_MAPPING.get(module, module), name)


def _func_identity(node: Object) -> object:
    return node.func if isinstance(node.func, Global) else id(node.func)


def _arguments(args: Any) -> tuple[Any, ...]:
    if not isinstance(args, tuple):
        raise damaged("its pickle makes a call without arguments")
    return args


def _key(key: Any) -> Any:
    """Hashing visits every part of a tuple, however often it is shared, and recurses in C."""
    if isinstance(key, tuple | frozenset):
        parts = [key]
        for part in parts:
            if isinstance(part, tuple | frozenset):
                if len(parts) + len(part) > limits.KEY_PARTS:
                    raise limits.exceeded(f"a dictionary key has more than {limits.KEY_PARTS:,} parts")
                parts.extend(part)
    return key


def _set_entries(target: Any, keys_and_values: list[Any]) -> Any:
    entries = target
    if isinstance(target, Object):
        entries = target.entries = target.entries or {}
    if not isinstance(entries, dict):
        raise damaged("its pickle sets a key on something that is not a mapping")
    entries.update(zip(map(_key, keys_and_values[::2]), keys_and_values[1::2], strict=True))
    return target


def _append(target: Any, values: list[Any]) -> None:
    if isinstance(target, Object):
        target.items = target.items or []
        target = target.items
    list.extend(target, values)


def _set_state(target: Any, state: Any) -> None:
    if not isinstance(target, Object) or target.state is not NO_STATE:
        raise damaged("its pickle alters something other than the object that it has just made")
    target.state = state
