"""Reads a whole tensor in one step, where its instructions are exactly those that `torch.save` repeats.

This is only for speed: it saves a sixth of an audit of many small tensors. Whatever does not match is left to
the unpickler.
"""

import functools
import io
import re
from collections.abc import Callable
from typing import Any

from sbnconv._checkpoint.tensors import REBUILD_V2, stand_in
from sbnconv._checkpoint.tree import ORDERED_DICT, Global, Object

_NUMBER = r"(?:K.|M..|J...[\0-\x7f])"
_GET, _PUT = r"(h.|j....)", r"r(....)"
# A scalar's size is the empty tuple, which is not put in the memo.
_SIZES = rf"(?:\)|({_NUMBER}\x85|{_NUMBER}{{2}}\x86|{_NUMBER}{{3}}\x87|\({_NUMBER}{{4,8}}t){_PUT})"
# ("storage", type, key, device, length). torch makes the name of a GPU anew each time.
_DEVICE = rf"(?:{_GET}|X\x06\0\0\0(cuda:[0-9]){_PUT})"
_STORAGE = rf"\({_GET}{_GET}X(.)\0\0\0([0-9]+){_PUT}{_DEVICE}({_NUMBER})t{_PUT}Q"
# Then the offset, size and stride, requires_grad=False, an empty OrderedDict of hooks, and the call.
_TENSOR = rf"{_STORAGE}({_NUMBER}){_SIZES}{_SIZES}\x89{_GET}\)R{_PUT}t{_PUT}R"


class Shortcut:
    """For one pickle that is held in memory. `memo` and `persistent` are its unpickler's."""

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
