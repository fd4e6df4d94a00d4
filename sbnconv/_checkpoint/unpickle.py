"""Pickle instructions to the inert tree. Nothing is imported and nothing is called.

`pickle.Unpickler` is not used, because a few bytes can make it allocate or hash without bound.
"""

import _compat_pickle
import io
import os
import pickle
import struct
from collections.abc import Callable
from typing import IO, Any, NoReturn

from sbnconv._checkpoint import limits
from sbnconv._checkpoint.damage import MALFORMED, damaged, parsing, truncated, unfamiliar, unsupported
from sbnconv._checkpoint.opcodes import BYTES_LENGTH, LITERALS, OPCODES, ArgumentReader, refuse_if_too_large
from sbnconv._checkpoint.shortcut import Shortcut
from sbnconv._checkpoint.tensors import MADE_EMPTY, fill_old_tensor, stand_in
from sbnconv._checkpoint.tree import NO_STATE, ORDERED_DICT, Global, Object, Python2String, Tensor
from sbnconv._errors import SbnconvError

_LOAD_FROM_BYTES = "torch.storage._load_from_bytes"
_RECONSTRUCTED = (Global("builtins", "object"), None)
# dill's own unpickler looks for these two under their old names.
_DILL_NAMES = (("__builtin__", "__main__"), ("__builtin__", "NoneType"))
_INSTRUCTIONS_BETWEEN_CHECKS = 1_000
# Setting it up takes as long as this many do.
_INSTRUCTIONS_BEFORE_SHORTCUT = 10_000
# Few real files get this far.
_INSTRUCTIONS_BEFORE_LOOKING_AHEAD = 300_000

_LONG_BINPUT, _BINPUT, _MEMOIZE = pickle.LONG_BINPUT[0], pickle.BINPUT[0], pickle.MEMOIZE[0]
_LONG_BINGET, _BINGET, _BININT1 = pickle.LONG_BINGET[0], pickle.BINGET[0], pickle.BININT1[0]
_MARK, _TUPLE, _TUPLE1 = pickle.MARK[0], pickle.TUPLE[0], pickle.TUPLE1[0]
_EMPTY_LIST, _EMPTY_DICT, _REDUCE = pickle.EMPTY_LIST[0], pickle.EMPTY_DICT[0], pickle.REDUCE[0]
_BINPERSID, _POP, _STOP = pickle.BINPERSID[0], pickle.POP[0], pickle.STOP[0]
_CONSTANTS = {pickle.NONE[0]: None, pickle.NEWTRUE[0]: True, pickle.NEWFALSE[0]: False, ord(")"): ()}
_uint4 = struct.Struct("<I").unpack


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

    _file: IO[bytes]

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
        self._shortcut: Shortcut | None = None
        self.unwritable: str | None = None

    def load(self, file: IO[bytes]) -> Any:
        self._file = file
        with parsing("its pickle"):
            try:
                self._run()
            except (ValueError, EOFError, IndexError, struct.error) as error:
                if not file.read(1):
                    raise truncated("its pickle stops in the middle") from error
                raise
            self._attach_finishers()
            return self._stack.pop()

    def _run(self) -> None:
        for done in range(0, limits.MAX_INSTRUCTIONS, _INSTRUCTIONS_BETWEEN_CHECKS):
            if done == _INSTRUCTIONS_BEFORE_SHORTCUT and isinstance(self._file, io.BytesIO):
                self._shortcut = Shortcut(self._file, self._memo, self._persistent_node)
            if done == _INSTRUCTIONS_BEFORE_LOOKING_AHEAD:
                refuse_if_too_large(self._file, done, self._objects, len(self._memo))
            is_done = self._run_some()
            if max(self._objects, len(self._memo)) > limits.MAX_OBJECTS:
                raise limits.too_many_objects()
            if len(self._outer_stacks) > limits.MAX_NESTING:
                raise limits.too_deep()
            if is_done:
                return
        raise limits.too_many_instructions()

    def _run_some(self) -> bool:
        """Follow some instructions, and return whether the pickle has ended.

        This loop is most of the time that a file takes, so the commonest instructions are spelled out in it.
        """
        file, read, memo, stack = self._file, self._file.read, self._memo, self._stack
        shortcut = self._shortcut
        for _ in range(_INSTRUCTIONS_BETWEEN_CHECKS):
            code = read(1)[0]
            if code == _LONG_BINPUT:
                memo[_uint4(read(4))[0]] = stack[-1]
            elif code == _MEMOIZE:
                memo[len(memo)] = stack[-1]
            elif code == _BINGET:
                stack.append(memo[read(1)[0]])
            elif code == _BININT1:
                stack.append(read(1)[0])
            elif code in _CONSTANTS:
                stack.append(_CONSTANTS[code])
            elif code == _MARK:
                if shortcut and stack and (tensor := shortcut.tensor(stack[-1])):
                    stack[-1] = tensor
                    self._objects += shortcut.OBJECTS
                    continue
                self._outer_stacks.append(stack)
                stack = self._stack = []
            elif code == _TUPLE:
                values = tuple(stack)
                stack = self._stack = self._outer_stacks.pop()
                stack.append(values)
                self._objects += 1
            elif code == _TUPLE1:
                stack[-1] = (stack[-1],)
                self._objects += 1
            elif code == _REDUCE:
                args = stack.pop()
                stack[-1] = self._reduce(stack[-1], args)
                self._objects += 1
            elif code == _EMPTY_LIST or code == _EMPTY_DICT:  # noqa: SIM109
                stack.append([] if code == _EMPTY_LIST else {})
                self._objects += 1
            elif code == _LONG_BINGET:
                stack.append(memo[_uint4(read(4))[0]])
            elif code == _BINPUT:
                memo[read(1)[0]] = stack[-1]
            elif code == _BINPERSID:
                stack[-1] = self._persistent_node(stack[-1])
            elif code in LITERALS:
                stack.append(LITERALS[code](file))
            elif code == _POP and stack and type(stack[-1]) is not Object:
                stack.pop()
            elif code == _STOP:
                return True
            elif code in _STEPS:
                _STEPS[code](self)
                stack = self._stack
            elif code in OPCODES:
                self._rare_step(*OPCODES[code])
                stack = self._stack
            else:
                raise ValueError(f"{code:#04x} is not an instruction")
        return False

    def _persistent_node(self, identifier: Any) -> Any:
        try:
            return self._persistent(identifier)
        except MALFORMED as error:
            raise unfamiliar("a reference to a storage", error) from error

    def _set_items(self, values: list[Any]) -> None:
        stack = self._stack
        if len(stack) > 1 and _is_from_dill(stack[-2]) and self._next_is(pickle.POP):
            # dill fills in a function's globals last, since they may hold the class that it is a method of.
            for key, value in zip(values[::2], values[1::2], strict=True):
                call = Object(Global("operator", "setitem"), (stack[-1], key, value))
                self._discarded.append((stack[-2], call))
        else:
            _set_entries(stack[-1], values)

    def _build(self) -> None:
        state = self._stack.pop()
        target = self._stack[-1]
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

    def _new_object(self) -> None:
        args = _arguments(self._stack.pop())
        self._push_new(_new(self._stack.pop(), args))

    def _discard(self) -> None:
        if not self._stack:
            self._pop_to_mark()
            return
        call = self._stack.pop()
        self._discarded.append((self._stack[-1] if self._stack else None, call))

    def _rare_step(self, name: str, reader: ArgumentReader | None) -> None:
        stack, file = self._stack, self._file
        if name in BYTES_LENGTH and self._embedded and stack and _path(stack[-1]) == _LOAD_FROM_BYTES:
            size, start = BYTES_LENGTH[name](file), file.tell()
            stack.append(self._embedded(slice(start, start + size)))
            file.seek(start + size)
            return
        argument: Any = reader(file) if reader else None
        match name:
            case "BINBYTES" | "SHORT_BINBYTES" | "BINBYTES8":
                stack.append(argument)
            case "STRING" | "BINSTRING" | "SHORT_BINSTRING":
                stack.append(argument.decode() if argument.isascii() else Python2String(argument, "latin-1"))
            case "PUT":
                self._memo[argument] = stack[-1]
            case "GET":
                stack.append(self._memo[argument])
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
            case "DICT":
                self._push_new(_set_entries({}, self._pop_to_mark()))
            case "LIST":
                self._push_new(self._pop_to_mark())
            case "PERSID":
                stack.append(self._persistent_node(argument))
            case "NEWOBJ_EX":
                cls, args, kwargs = self._pop(3)
                self._push_new(Object(cls, _arguments(args), "new", kwargs))
            case "OBJ" | "INST":
                values = self._pop_to_mark()
                cls = values.pop(0) if name == "OBJ" else self._global(*argument)
                self._push_new(Object(cls, tuple(values), "instantiate"))
            case "POP_MARK":
                self._pop_to_mark()
            case "DUP":
                stack.append(stack[-1])
            case "PROTO":
                self._protocol = argument
            case "FRAME":
                pass
            case _:
                raise unsupported(f"its pickle uses {name}, which refers to something outside the file")

    def _next_is(self, instruction: bytes) -> bool:
        following = self._file.read(1)
        self._file.seek(-len(following), os.SEEK_CUR)
        return following == instruction

    def _push_new(self, node: Any) -> None:
        self._objects += 1
        self._stack.append(node)

    def _append(self, values: list[Any]) -> None:
        target = self._stack[-1]
        if isinstance(target, Object):
            target.items = target.items or []
            target = target.items
        list.extend(target, values)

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
        if module.endswith("joblib.numpy_pickle"):  # Its arrays lie raw between the instructions.
            raise unsupported("joblib wrote it")
        return Global(*python3_name(module, name)) if self._protocol < 3 else Global(module, name)

    def _reduce(self, func: Any, args: Any) -> Any:
        path = _path(func)
        if not _arguments(args) and path == ORDERED_DICT.path:
            return Object(func, args)
        try:
            if path == ORDERED_DICT.path and len(args) == 1 and isinstance(args[0], list):
                # Python 2 passes the items as a list of pairs.
                self._objects += len(args[0])
                if self._objects > limits.MAX_OBJECTS:
                    raise limits.too_many_objects()
                return _set_entries(Object(func), [part for key, value in args[0] for part in (key, value)])
            if path == "copyreg._reconstructor" and args[1:] == _RECONSTRUCTED:
                return _new(args[0], ())
            if path == _LOAD_FROM_BYTES and self._embedded:
                return self._embedded(*args)
            return stand_in(func, args)
        except MALFORMED as error:
            raise unfamiliar(f"a call of {path}", error) from error

    def _attach_finishers(self) -> None:
        """Keep calls whose result the pickle throws away: they were made for their effect."""
        if not self._discarded:
            return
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


_STEPS: dict[int, Callable[[Unpickler], object]] = {
    pickle.BUILD[0]: Unpickler._build,
    pickle.NEWOBJ[0]: Unpickler._new_object,
    pickle.POP[0]: Unpickler._discard,
    pickle.TUPLE2[0]: lambda self: self._push_new(tuple(self._pop(2))),
    pickle.TUPLE3[0]: lambda self: self._push_new(tuple(self._pop(3))),
    pickle.SETITEM[0]: lambda self: self._set_items(self._pop(2)),
    pickle.SETITEMS[0]: lambda self: self._set_items(self._pop_to_mark()),
    pickle.APPEND[0]: lambda self: self._append([self._stack.pop()]),
    pickle.APPENDS[0]: lambda self: self._append(self._pop_to_mark()),
}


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
