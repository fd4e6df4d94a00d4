"""Finds the calls of `batch_norm` in TorchScript's code, as text. Nothing is compiled."""

import re
from collections.abc import Iterator
from itertools import pairwise

_TOKEN = (
    r"""(?P<call>\b(?:torch|ops\.\w{1,40})\.\w{0,40}batch_norm\w{0,40}\()"""
    r"""|(?P<open>[(\[{])|(?P<close>[)\]}])|(?P<comma>,)|"(?:[^"\\\n]|\\.)*+"?"""
)
_ARGUMENTS = 5
# Longer arguments are expressions, which are of no use.
_LONGEST_ARGUMENT = 40


def batch_norm_calls(code: str) -> Iterator[list[str]]:
    """The first arguments of each call. In every variant: the input, weight, bias, mean and variance."""
    # For each open bracket, where its arguments start. None if it belongs to anything else.
    brackets: list[list[int] | None] = []
    for token in re.finditer(_TOKEN, code):
        if token.lastgroup in ("call", "open"):
            brackets.append([token.end()] if token.lastgroup == "call" else None)
        elif token.lastgroup and brackets:
            if (starts := brackets[-1]) is not None and len(starts) <= _ARGUMENTS:
                starts.append(token.end())
            if token.lastgroup == "close" and brackets.pop() and starts:
                spans = pairwise(starts)
                yield [code[start : min(end - 1, start + _LONGEST_ARGUMENT)].strip() for start, end in spans]
