"""The environment variables. They are read at each call, so a program may change them as it runs."""

import os

BACKENDS = ("auto", "torch", "triton")

_RAW = vars(os.environ)["_data"]
_RAW_BACKEND, _RAW_CHECK_RANKS = map(os.environ.encodekey, ("SBNCONV_BACKEND", "SBNCONV_CHECK_RANKS"))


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


def fingerprint() -> object:
    """Changes when either variable does. `os.environ.get` takes twenty times as long over an unset one."""
    return _RAW.get(_RAW_BACKEND), _RAW.get(_RAW_CHECK_RANKS)
