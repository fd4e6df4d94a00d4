"""Decodes the argument of each pickle instruction."""

import codecs
import os
import pickle
import pickletools
import struct
from collections.abc import Callable
from typing import IO, Any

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
