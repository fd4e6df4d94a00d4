"""Decodes the arguments of pickle instructions, and counts instructions without following them."""

import codecs
import os
import pickle
import pickletools
import struct
from collections.abc import Callable, Iterator
from typing import IO, Any

from sbnconv._checkpoint import limits
from sbnconv._checkpoint.data import CHUNK

ArgumentReader = Callable[[IO[bytes]], Any]


def _number(layout: str) -> ArgumentReader:
    unpack, size = struct.Struct(layout).unpack, struct.calcsize(layout)
    return lambda file: unpack(file.read(size))[0]


_UINT1, _UINT4, _UINT8 = _number("<B"), _number("<I"), _number("<Q")

# The instructions that hold raw bytes, and how each gives their length.
BYTES_LENGTH: dict[str, ArgumentReader] = {
    **dict.fromkeys(("SHORT_BINBYTES", "SHORT_BINSTRING"), _UINT1),
    **dict.fromkeys(("BINBYTES", "BINSTRING"), _UINT4),
    "BINBYTES8": _UINT8,
}


def _counted(length: ArgumentReader, convert: Callable[[bytes], Any]) -> ArgumentReader:
    def read(file: IO[bytes]) -> Any:
        size = length(file)
        if size > CHUNK:  # `read` allocates whatever it is asked for
            start = file.tell()
            if start + size > file.seek(0, os.SEEK_END):
                raise EOFError
            file.seek(start)
        content = file.read(size)
        if len(content) < size:
            raise EOFError
        return convert(content)

    return read


def _text(content: bytes) -> str:
    return content.decode("utf-8", "surrogatepass")


def _line(file: IO[bytes]) -> bytes:
    line = file.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    return line[:-1]


def _quoted(file: IO[bytes]) -> Any:
    line = _line(file)
    if len(line) < 2 or line[0] != line[-1] or line[0] not in b"'\"":
        raise ValueError("a string is not quoted")
    return codecs.escape_decode(line[1:-1])[0]


# pickletools' own readers for these are slow, trust a length, or take only ASCII.
_READERS: dict[str, ArgumentReader] = {
    **dict.fromkeys(("BININT1", "BINPUT", "BINGET"), _UINT1),
    **dict.fromkeys(("LONG_BINPUT", "LONG_BINGET"), _UINT4),
    "BININT2": _number("<H"),
    "BININT": _number("<i"),
    "BINFLOAT": _number(">d"),
    **{name: _counted(length, bytes) for name, length in BYTES_LENGTH.items()},
    "BYTEARRAY8": _counted(_UINT8, bytearray),
    "LONG4": _counted(_UINT4, pickle.decode_long),
    "SHORT_BINUNICODE": _counted(_UINT1, _text),
    "BINUNICODE": _counted(_UINT4, _text),
    "BINUNICODE8": _counted(_UINT8, _text),
    "STRING": _quoted,
    **dict.fromkeys(("GLOBAL", "INST"), lambda file: (_text(_line(file)), _text(_line(file)))),
}

# By opcode: the instruction's name, and the reader of its argument if it has one.
OPCODES: dict[int, tuple[str, ArgumentReader | None]] = {
    ord(each.code): (each.name, _READERS.get(each.name, each.arg.reader) if each.arg else None)
    for each in pickletools.opcodes
}

_LITERAL_NAMES = (
    *("INT", "BININT", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "BYTEARRAY8"),
)
# By opcode, the readers of those that do nothing but give a value.
LITERALS = {code: reader for code, (name, reader) in OPCODES.items() if reader and name in _LITERAL_NAMES}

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
    """Raise the error that reading on would end in, several times sooner. The file stays where it was.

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
        if max(objects + made, memoised + put) > limits.MAX_OBJECTS:
            raise limits.too_many_objects()
        if instructions + sum(counts) > limits.MAX_INSTRUCTIONS:
            raise limits.too_many_instructions()
    file.seek(start)


def _running_counts(file: IO[bytes]) -> Iterator[list[int]]:
    """Count by opcode, a block at a time. It stops at the end, and at anything that it cannot step over."""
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
    """Step over lines. Returns 0 if they are too long to be names or numbers."""
    file.seek(position)
    are_short = all(file.readline(_BLOCK).endswith(b"\n") for _ in range(count))
    return file.tell() if are_short else 0
