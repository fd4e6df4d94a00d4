"""Bounds on what one file may ask of the reader. All are far above real checkpoints."""

import os
import pickle
from collections.abc import Iterator
from typing import IO

from sbnconv._errors import SbnconvError
from sbnconv._text import byte_size

MAX_NESTING = 2_000
MAX_OBJECTS = 2_000_000
# Each takes at least 7 objects, so a format that counts them first can be refused at once.
MAX_TENSORS = MAX_OBJECTS // 7
MAX_INSTRUCTIONS = 10_000_000
MAX_KEY_PARTS = 1_000
MAX_SHARED_MEMBERS = 200_000
MAX_JSON_BYTES = 256 << 20
MAX_CODE_BYTES = 16 << 20
MAX_VALUES_IN_MEMORY = 1 << 31
# Or 100 times the size of the file, if that is more.
MAX_DECOMPRESSED_BYTES = 256 << 20

# The instructions that make a container or an object, and those that put a value in the memo.
_MAKERS = (
    *("EMPTY_LIST", "EMPTY_DICT", "EMPTY_SET", "LIST", "DICT", "FROZENSET"),
    *("TUPLE", "TUPLE1", "TUPLE2", "TUPLE3", "REDUCE", "NEWOBJ", "NEWOBJ_EX", "OBJ", "INST"),
)
_PUTS = ("PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE")
_BLOCK = 1 << 16


def exceeded(what: str, remedy: str = "If it is genuine, save the weights alone.") -> SbnconvError:
    return SbnconvError(f"{what}, which is past sbnconv's limit and beyond any real checkpoint. {remedy}")


def check_decompressed(size: int, compressed: int, remedy: str) -> None:
    if size > (limit := max(MAX_DECOMPRESSED_BYTES, 100 * compressed)):
        raise exceeded(f"it decompresses to more than {byte_size(limit)}", remedy)


def too_many_objects() -> SbnconvError:
    return exceeded(f"it holds more than {MAX_OBJECTS:,} objects")


def too_deep() -> SbnconvError:
    return exceeded(f"its objects are nested more than {MAX_NESTING:,} deep")


def check_pickle(file: IO[bytes], start: int) -> None:
    """Refuse the pickle at `start` if it is too large. The file stays where it was.

    Counting its instructions takes a fraction of the time that following them would, and no memory.
    """
    position = file.tell()
    file.seek(start)
    for counts in _count_instructions(file):
        if max(sum(counts[name] for name in names) for names in (_MAKERS, _PUTS)) > MAX_OBJECTS:
            raise too_many_objects()
        if sum(counts.values()) > MAX_INSTRUCTIONS:
            raise exceeded(f"its pickle has more than {MAX_INSTRUCTIONS:,} instructions")
    file.seek(position)


def _count_instructions(file: IO[bytes]) -> Iterator[dict[str, int]]:
    """Give the counts so far, by name, a block at a time. It stops where the unpickler would."""
    import pickletools

    names = {ord(each.code): each.name for each in pickletools.opcodes}
    widths = {pickletools.TAKEN_FROM_ARGUMENT1: 1, pickletools.TAKEN_FROM_ARGUMENT8U: 8}
    # By opcode: the size of an instruction if that is fixed, or of its length, or its number of lines.
    sizes, lengths, lines, counts = ([0] * 256 for _ in range(4))
    for each in pickletools.opcodes:
        code, size = ord(each.code), each.arg.n if each.arg else 0
        if size == pickletools.UP_TO_NEWLINE:
            lines[code] = 2 if each.name in ("GLOBAL", "INST") else 1
        elif size < 0:
            lengths[code] = widths.get(size, 4)
        elif each.name != "STOP":
            sizes[code] = 1 + size

    position, end = file.tell(), file.seek(0, os.SEEK_END)
    while position < end:
        file.seek(position)
        # The block's last instruction may need the 8 bytes after it, for its length.
        block, at = file.read(_BLOCK + 8).ljust(_BLOCK + 8, pickle.STOP), 0
        while at < _BLOCK:
            code = block[at]
            counts[code] += 1
            if size := sizes[code]:
                at += size
            elif (size := lengths[code]) == 1:
                at += 2 + block[at + 1]
            elif size:
                at += 1 + size + int.from_bytes(block[at + 1 : at + 1 + size], "little")
            elif lines[code]:
                file.seek(position + at + 1)
                at += 1 + sum(len(file.readline()) for _ in range(lines[code]))
            else:
                at = end + _BLOCK  # STOP, or no instruction
        position += at
        yield {name: counts[code] for code, name in names.items()}
