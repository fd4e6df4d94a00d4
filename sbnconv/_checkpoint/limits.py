"""Bounds on what one file may ask of the reader. All are far above real checkpoints."""

from sbnconv._errors import SbnconvError
from sbnconv._text import byte_size

NESTING = 2_000
OBJECTS = 2_000_000
INSTRUCTIONS = 10_000_000
KEY_PARTS = 1_000
SHARED_MEMBERS = 200_000
JSON_BYTES = 256 << 20
CODE_BYTES = 16 << 20
VALUES_IN_MEMORY = 1 << 31


def decompressed_bytes(compressed: int) -> int:
    return max(256 << 20, 100 * compressed)


def exceeded(what: str, remedy: str = "If it is genuine, save the weights alone.") -> SbnconvError:
    return SbnconvError(f"{what}, which is past sbnconv's limit and beyond any real checkpoint. {remedy}")


def check_decompressed(size: int, compressed: int, remedy: str) -> None:
    if size > (limit := decompressed_bytes(compressed)):
        raise exceeded(f"it decompresses to more than {byte_size(limit)}", remedy)


def most_tensors() -> int:
    """Each takes at least 7 objects, so a format that counts them first can be refused at once."""
    return OBJECTS // 7


def check_directory(records: int, size: int) -> None:
    if records > (most := most_tensors()) or size > JSON_BYTES:
        raise exceeded(f"its zip directory lists more than {most:,} records, or {byte_size(JSON_BYTES)}")


def too_many_objects() -> SbnconvError:
    return exceeded(f"it holds more than {OBJECTS:,} objects")


def too_many_instructions() -> SbnconvError:
    return exceeded(f"its pickle has more than {INSTRUCTIONS:,} instructions")


def too_deep() -> SbnconvError:
    return exceeded(f"its objects are nested more than {NESTING:,} deep")
