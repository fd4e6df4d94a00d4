"""The inert tree back to pickle instructions."""

import io
import pickle
import struct
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, ClassVar

from sbnconv._checkpoint import limits
from sbnconv._checkpoint.damage import damaged
from sbnconv._checkpoint.tree import NO_STATE, Global, Object, Python2String, Storage, Tensor
from sbnconv._checkpoint.unpickle import python3_name, unpickle

_FRAMES_PER_LEVEL = 6


def pickle_tree(
    root: Any, storage_id: Callable[[Storage], Any], substitutes: Mapping[Any, Any] | None = None
) -> bytes:
    """Pickle a tree, with each stand-in in `substitutes` replaced by its value.

    Protocol 2 is the one that `weights_only=True` reads, so it is used unless the tree needs more.
    """
    try:
        return _Pickler(2, storage_id, substitutes or {}).dumps(root)
    except _NeedsProtocol4:
        return _Pickler(4, storage_id, substitutes or {}).dumps(root)


def copy_tree(root: Any) -> Any:
    """Copy a tree, to be changed without changing `root`. The two share only their tensors' bytes."""
    numbers: dict[Storage, int] = {}
    instructions = pickle_tree(root, lambda storage: numbers.setdefault(storage, len(numbers)))
    storages = [replace(storage) for storage in numbers]
    return unpickle(io.BytesIO(instructions), storages.__getitem__).root


class _NeedsProtocol4(Exception):
    pass


class _Pickler(pickle._Pickler):
    """The standard pickler, taught the stand-ins. Only its Python version can be."""

    dispatch: ClassVar[dict[type, Any]] = dict(pickle._Pickler.dispatch)
    # The standard library's stubs leave these out.
    write: Callable[[bytes], object]
    save: Callable[[Any], None]
    memoize: Callable[[Any], None]
    get: Callable[[int], bytes]
    memo: dict[int, tuple[int, Any]]

    def __init__(
        self, protocol: int, storage_id: Callable[[Storage], Any], substitutes: Mapping[Any, Any]
    ) -> None:
        self._buffer = io.BytesIO()
        super().__init__(self._buffer, protocol)
        self._modern = protocol >= 4
        self._storage_id = storage_id
        self._substitutes = substitutes

    def dumps(self, root: Any) -> bytes:
        try:
            with _deep_recursion():
                self.dump(root)
        except RecursionError as error:
            raise limits.too_deep() from error
        except (pickle.PicklingError, AssertionError) as error:
            raise damaged("its pickle describes objects that Python could not have saved") from error
        return self._buffer.getvalue()

    def persistent_id(self, obj: Any) -> Any:
        return self._storage_id(obj) if isinstance(obj, Storage) else None

    def _save_global(self, node: Global) -> None:
        if node in self._substitutes:
            self.save(self._substitutes[node])
            return
        text = node.module + node.name
        renamed = python3_name(node.module, node.name) != (node.module, node.name)
        if self._modern:
            self.save(node.module)
            self.save(node.name)
            self.write(pickle.STACK_GLOBAL)
        elif "." in node.name or renamed or not (text.isascii() and text.isprintable()) or " " in node.name:
            raise _NeedsProtocol4
        else:
            self.write(pickle.GLOBAL + f"{node.module}\n{node.name}\n".encode())
        self.memoize(node)

    def _save_python2_string(self, text: Python2String) -> None:
        raw = text.encode("latin-1")
        short = len(raw) < 256
        header = struct.pack("<B" if short else "<i", len(raw))
        self.write((pickle.SHORT_BINSTRING if short else pickle.BINSTRING) + header + raw)
        self.memoize(text)

    def _save_object(self, node: Object) -> None:
        if node in self._substitutes:
            self.save(self._substitutes[node])
            return
        self._create(node)
        if id(node) in self.memo:
            # Its own arguments led back to it, so it exists already.
            self.write(pickle.POP + self.get(self.memo[id(node)][0]))
            return
        self.memoize(node)
        if node.items:
            self._marked(node.items, pickle.APPENDS)
        if node.entries:
            self._marked([part for entry in node.entries.items() for part in entry], pickle.SETITEMS)
        if node.state is not NO_STATE:
            self.save(node.state)
            self.write(pickle.BUILD)
        for call in node.finishers or ():
            self._create(call)
            self.write(pickle.POP)

    def _create(self, node: Object) -> None:
        if node.how == "instantiate":
            self._marked([node.func, *node.args], pickle.OBJ)
            return
        self.save(node.func)
        self.save(node.args)
        if node.kwargs is None:
            self.write(pickle.REDUCE if node.how == "call" else pickle.NEWOBJ)
        elif self._modern:
            self.save(node.kwargs)
            self.write(pickle.NEWOBJ_EX)
        else:
            raise _NeedsProtocol4

    def _marked(self, values: list[Any], opcode: bytes) -> None:
        self.write(pickle.MARK)
        for value in values:
            self.save(value)
        self.write(opcode)

    dispatch[Global] = _save_global
    dispatch[Python2String] = _save_python2_string
    dispatch[Object] = dispatch[Tensor] = _save_object


@contextmanager
def _deep_recursion() -> Iterator[None]:
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + limits.MAX_NESTING * _FRAMES_PER_LEVEL)
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)
