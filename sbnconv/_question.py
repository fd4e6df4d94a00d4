"""Asks for a fact that changes the result, where nothing shows it.

A job only raises `Question`. The command line turns that into a prompt, or into a command to run.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from sbnconv._caller import option
from sbnconv._errors import SbnconvError

_PARAMETERS = {"--model": "model", "--key": "key", "--input": "inputs", "--normalize": "normalize"}
_PLACEHOLDERS = {"--input": "SHAPE", "--normalize": "HOW"}


@dataclass(frozen=True)
class Unknown:
    """One fact that is lacking.

    Attributes:
        option: `--model`, `--model-arg NAME`, `--key`, `--input` or `--normalize`. A model with several
            inputs has one `--input` for each.
        proposal: The likeliest value as it would be typed, or None. For `--model-arg`, without `NAME=`.
        reason: Why it cannot be known, and any other choices, in a sentence or two.
        template: Lines of code for the user to complete, if the answer has to be written.
    """

    option: str
    proposal: str | None
    reason: str
    template: str = ""

    @property
    def words(self) -> tuple[str, str]:
        """The flag and its value, which is a word in capitals if nothing is proposed."""
        flag, _, name = self.option.partition(" ")
        blank = _PLACEHOLDERS.get(flag) or (name or flag.removeprefix("--")).upper()
        value = blank if self.proposal is None else self.proposal
        return flag, f"{name}={value}" if name else value

    def __str__(self) -> str:
        """As this caller would write it."""
        flag, value = self.words
        if flag in _PARAMETERS:
            keyword = f"{_PARAMETERS[flag]}={'...' if self.proposal is None else repr(value)}"
        else:
            keyword = f"model_args={{{value.partition('=')[0]!r}: {self.proposal or '...'}}}"
        return option(f"{flag} {value}", keyword)


class Question(SbnconvError):
    """The job cannot go on until these facts are given. Nothing has been written."""

    def __init__(self, unknowns: Iterable[Unknown]) -> None:
        self.unknowns = list(dict.fromkeys(unknowns))
        parts = (
            f"Pass {each}{'' if each.proposal is None else ' if that is right'}: {each.reason}"
            for each in self.unknowns
        )
        super().__init__(" ".join(["the result depends on something that is not known.", *parts]))
        for unknown in self.unknowns:
            if unknown.template:
                self.add_note(unknown.template)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.unknowns,)


_pending: ContextVar[list[Unknown] | None] = ContextVar("pending_unknowns", default=None)


@contextmanager
def asking(unknowns: Iterable[Unknown] = ()) -> Iterator[list[Unknown]]:
    """Collect what a block finds lacking, and raise one `Question` for all of it at the end.

    The block goes on with the proposals meanwhile. If it fails, a wrong proposal may be the cause, so the
    question comes first.
    """
    pending = list(unknowns)
    token = _pending.set(pending)
    try:
        yield pending
    except Question as question:
        raise Question([*pending, *question.unknowns]) from None
    except SbnconvError as error:
        if not pending:
            raise
        raise Question(pending) from error
    finally:
        _pending.reset(token)
    if pending:
        raise Question(pending)


def ask_pending() -> None:
    """Raise the question so far, ahead of work that an answer would repeat, such as the user's loader."""
    if pending := _pending.get():
        raise Question(pending)
