"""The one exception that every expected failure raises."""


class SbnconvError(Exception):
    """The input or the call cannot be used. The message gives the cause and what to do next."""


def describe(error: BaseException) -> str:
    """Another library's exception in one line, to quote in a message of ours."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__
