"""Counts a pickle's instructions without following them, which is several times as quick."""

import pickletools
from collections.abc import Iterator
from typing import IO

from sbnconv._checkpoint import limits

_BLOCK = 1 << 16
# Room for an opcode and the longest length that may follow it.
_HEADER = 9
_MAKERS = (
    *("EMPTY_LIST", "EMPTY_DICT", "EMPTY_SET", "LIST", "DICT", "FROZENSET"),
    *("TUPLE", "TUPLE1", "TUPLE2", "TUPLE3", "REDUCE", "NEWOBJ", "NEWOBJ_EX", "OBJ", "INST"),
)
_PUTS = ("PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE")
_LENGTH_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}


def refuse_if_too_large(file: IO[bytes], instructions: int, objects: int, memoised: int) -> None:
    """Raise now the error that reading on would end in. The file is left where it was.

    Args:
        file: A pickle, between two instructions.
        instructions: How many came before.
        objects: How many containers and objects those made.
        memoised: How many values they put in the memo.
    """
    start = file.tell()
    codes = {each.name: ord(each.code) for each in pickletools.opcodes}
    for counts in _running_counts(file):
        made, put = (sum(counts[codes[name]] for name in names) for names in (_MAKERS, _PUTS))
        if max(objects + made, memoised + put) > limits.OBJECTS:
            raise limits.too_many_objects()
        if instructions + sum(counts) > limits.INSTRUCTIONS:
            raise limits.too_many_instructions()
    file.seek(start)


def _running_counts(file: IO[bytes]) -> Iterator[list[int]]:
    """By opcode, after each block. It stops at the end, and at anything that it cannot step over."""
    sizes, lengths, lines = [0] * 256, [0] * 256, [0] * 256
    for each in pickletools.opcodes:
        code, size = ord(each.code), each.arg.n if each.arg else 0
        sizes[code] = 1 + size if size >= 0 and each.name != "STOP" else 0
        lengths[code] = _LENGTH_BYTES.get(size, 0)
        lines[code] = (
            (2 if each.name in ("GLOBAL", "INST") else 1) if size == pickletools.UP_TO_NEWLINE else 0
        )
    counts = [0] * 256
    position, end = file.tell(), file.seek(0, 2)
    while position < end - _HEADER:
        file.seek(position)
        block, at = file.read(_BLOCK), 0
        last = len(block) - _HEADER
        while at < last:
            code = block[at]
            counts[code] += 1
            if size := sizes[code]:
                at += size
            elif (size := lengths[code]) == 1:
                at += 2 + block[at + 1]
            elif size:
                at += 1 + size + int.from_bytes(block[at + 1 : at + 1 + size], "little")
            elif not (lines[code] and (at := _after_lines(file, position + at, lines[code]) - position) > 0):
                yield counts
                return
        position += at
        yield counts


def _after_lines(file: IO[bytes], position: int, count: int) -> int:
    """0 if they are too long to be names or numbers."""
    file.seek(position)
    are_short = all(file.readline(_BLOCK).endswith(b"\n") for _ in range(count))
    return file.tell() if are_short else 0
