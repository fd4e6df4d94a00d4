"""The environment variables. They are read at each call, so a program may change them as it runs."""

import math
import os
from typing import Any


def backend_name() -> str:
    name = os.environ.get("SBNCONV_BACKEND") or "auto"
    if name not in ("auto", "torch", "triton"):
        raise ValueError(f"SBNCONV_BACKEND must be auto, torch or triton, not {name!r}")
    return name


def check_ranks_seconds() -> float:
    """How long to wait for the other ranks before each exchange. 0 means that they are not checked."""
    text = os.environ.get("SBNCONV_CHECK_RANKS")
    try:
        seconds = float(text or 0)
    except ValueError:
        seconds = -1.0
    if not 0 <= seconds < math.inf:
        raise ValueError(f"SBNCONV_CHECK_RANKS must be a number of seconds, not {text!r}")
    return seconds


def fingerprint() -> object:
    """Return something that changes when either variable does."""
    # `os.environ.get` takes twenty times as long over an unset name. A copy of it is a plain dict.
    variables: Any = getattr(os.environ, "_data", os.environ)
    if variables is os.environ or os.name != "posix":
        return variables.get("SBNCONV_BACKEND"), variables.get("SBNCONV_CHECK_RANKS")
    return variables.get(b"SBNCONV_BACKEND"), variables.get(b"SBNCONV_CHECK_RANKS")
