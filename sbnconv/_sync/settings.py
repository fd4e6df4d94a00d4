"""The environment variables. They are read at each call, so a program may change them as it runs."""

import os

BACKENDS = ("auto", "torch", "triton")


def backend_name() -> str:
    name = os.environ.get("SBNCONV_BACKEND") or "auto"
    if name not in BACKENDS:
        raise ValueError(f"SBNCONV_BACKEND must be auto, torch or triton, not {name!r}")
    return name


def check_ranks_seconds() -> float:
    """How long to wait for the other ranks before each exchange. 0 means that they are not checked."""
    text = os.environ.get("SBNCONV_CHECK_RANKS")
    if not text:
        return 0.0
    try:
        seconds = float(text)
    except ValueError:
        seconds = -1.0
    if not 0 <= seconds < float("inf"):
        raise ValueError(f"SBNCONV_CHECK_RANKS must be a number of seconds, not {text!r}")
    return seconds
