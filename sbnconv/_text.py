"""Small pieces of wording shared by all messages."""

import os
import re
import shlex
from collections.abc import Iterable


def count(number: int, noun: str, plural: str | None = None) -> str:
    """`1 layer`, `1,024 layers`."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def listing(names: Iterable[str], most: int = 3) -> str:
    """`a, b, c and 4 more`."""
    names = list(names)
    shown = ", ".join(names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def byte_size(size: float) -> str:
    """`512 B`, `97.8 MiB`."""
    unit = "B"
    for larger in ("KiB", "MiB", "GiB", "TiB"):
        if size < 1024:
            break
        size, unit = size / 1024, larger
    return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a name from a file cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def shell_word(text: str) -> str:
    """`text` as one argument of a command to paste."""
    if os.name != "nt":
        return shlex.quote(text)
    from subprocess import list2cmdline

    return list2cmdline([text])


def shell_line(words: Iterable[str]) -> str:
    """A command to paste. No word can add a line to it, or be read by the shell."""
    return " ".join(shell_word(printable(word)) for word in words)


def join_path(*parts: str) -> str:
    """A dotted path. The top of a file or model is the empty path."""
    return ".".join(part for part in parts if part)


def natural_order(text: str) -> list[str]:
    """A key that sorts `layer2` before `layer10`."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", text)]
