"""Bounds on what one file may ask of the reader. All are far above real checkpoints."""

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


def exceeded(what: str, remedy: str = "If it is genuine, save the weights alone.") -> SbnconvError:
    return SbnconvError(f"{what}, which is past sbnconv's limit and beyond any real checkpoint. {remedy}")


def check_decompressed(size: int, compressed: int, remedy: str) -> None:
    if size > (limit := max(MAX_DECOMPRESSED_BYTES, 100 * compressed)):
        raise exceeded(f"it decompresses to more than {byte_size(limit)}", remedy)


def too_many_objects() -> SbnconvError:
    return exceeded(f"it holds more than {MAX_OBJECTS:,} objects")


def too_many_instructions() -> SbnconvError:
    return exceeded(f"its pickle has more than {MAX_INSTRUCTIONS:,} instructions")


def too_deep() -> SbnconvError:
    return exceeded(f"its objects are nested more than {MAX_NESTING:,} deep")
