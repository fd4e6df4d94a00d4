"""What a rule is, how rules are chosen, and the phrases that several share."""

import difflib
import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from functools import wraps
from typing import Literal, NamedTuple, TypeVar

from sbnconv._audit.facts import Entry, Facts, LayerFacts, WeightFacts
from sbnconv._caller import option
from sbnconv._errors import SbnconvError
from sbnconv._report import Finding, Note, Severity
from sbnconv._source import Source
from sbnconv._text import count, listing, printable

SEVERITIES: tuple[Severity, ...] = ("error", "warning", "info")
_PLURALS = {"is": "are", "has": "have", "holds": "hold", "differs": "differ", "it": "them", "its": "their"}

T = TypeVar("T")
Named = Entry | LayerFacts | str
Need = Literal["data", "model", "compare"]


class Violation(NamedTuple):
    """One cause of trouble, as a rule gives it."""

    where: Iterable[Named]
    message: str
    advice: str
    # One line of code, or a command, in which every name from the file is quoted.
    paste: str | None = None
    # Where it is not the rule's own.
    severity: Severity | None = None

    def as_finding(self, rule: "Rule") -> Finding:
        """Make the remedy a line of advice, then any line to paste. No name from a file can add a line."""
        remedy = "\n".join(filter(None, [printable(self.advice), self.paste]))
        return Finding(rule.name, self.severity or rule.severity, names(self.where), self.message, remedy)


# A note tells of something that the rule could not judge, or chose not to.
Results = Iterator[Violation | Note]
Check = Callable[[Facts], Results]
SetCheck = Callable[[WeightFacts, Facts], Results]


class Rule(NamedTuple):
    name: str
    severity: Severity
    summary: str
    paragraphs: list[str]
    check: Check
    # The option without which it checks nothing.
    needs: Need | None
    # Its errors keep a model from loading or running.
    is_fatal: bool


RULES: dict[str, Rule] = {}


def file_rule(
    severity: Severity, *, needs: Need | None = None, fatal: bool = False
) -> Callable[[Check], Check]:
    """Register a check of the whole input. Its name is the rule's, and its docstring the manual."""

    def register(check: Check) -> Check:
        name = check.__name__.replace("_", "-")
        summary, *paragraphs = (
            " ".join(each.split()) for each in (inspect.getdoc(check) or "").split("\n\n")
        )
        RULES[name] = Rule(name, severity, summary, paragraphs, check, needs, fatal)
        return check

    return register


def rule(
    severity: Severity, *, needs: Need | None = None, fatal: bool = False
) -> Callable[[SetCheck], Check]:
    """Register a check as `file_rule` does, to be applied to each set of weights in turn."""

    def register(check: SetCheck) -> Check:
        @wraps(check)
        def check_each(facts: Facts) -> Results:
            for weights in facts.weights:
                yield from check(weights, facts)

        return file_rule(severity, needs=needs, fatal=fatal)(check_each)

    return register


def rules_by_severity() -> list[Rule]:
    return sorted(RULES.values(), key=lambda rule: (SEVERITIES.index(rule.severity), rule.name))


def rule_named(name: str) -> Rule:
    if name not in RULES:
        similar = difflib.get_close_matches(name, RULES, n=1)
        advice = f"Did you mean {similar[0]}? " if similar else ""
        raise SbnconvError(f"there is no rule called {name!r}. {advice}`sbnconv rules` lists them.")
    return RULES[name]


def ignored_rules(
    select: Iterable[str] | None, ignore: Iterable[str] | None, source: Source, *, compares: bool = False
) -> frozenset[str]:
    """List the rules in `ignore`, and those that any `select` leaves out. Commas may separate names."""
    selected = _rule_names(select)
    ignored = _rule_names(ignore) | (RULES.keys() - selected if selected else set())
    if ignored == RULES.keys():
        raise SbnconvError(
            f"{option('--ignore', 'ignore')} leaves no rule to apply. Ignore fewer, or select more."
        )
    given = {"data": source.data is not None, "model": source.model is not None, "compare": compares}
    for name in sorted(selected - ignored):
        if (need := RULES[name].needs) and not given[need]:
            in_python = "the command's --compare." if need == "compare" else f"{need}. Pass that too."
            advice = option(f"--{need}. Pass that too.", in_python)
            raise SbnconvError(f"the rule {name} checks nothing without {advice}")
    return frozenset(ignored)


def _rule_names(texts: Iterable[str] | None) -> set[str]:
    texts = [texts] if isinstance(texts, str) else texts or ()
    return {rule_named(name.strip()).name for text in texts for name in str(text).split(",")}


def names(things: Iterable[Named]) -> list[str]:
    return list(dict.fromkeys(thing if isinstance(thing, str) else thing.name for thing in things))


def within(weights: WeightFacts, preposition: str = "in") -> str:
    return f" {preposition} {weights.name}" if weights.name else ""


def subject(things: Sized, weights: WeightFacts, verb: str, noun: str = "layer") -> str:
    """Begin a sentence: `3 layers in ema have`."""
    return f"{count(len(things), noun)}{within(weights)} {agreeing(verb, things)}"


def agreeing(singular: str, things: Sized) -> str:
    """Put a verb or a pronoun in the plural, unless there is just one thing."""
    return singular if len(things) == 1 else _PLURALS[singular]


def by_device(entries: Iterable[Entry]) -> str:
    """Count tensors by device: `5 tensors on cpu, 2 on cuda:1`."""
    (first, number), *rest = Counter(entry.device for entry in entries).most_common()
    return listing([f"{count(number, 'tensor')} on {first}", *(f"{n:,} on {name}" for name, n in rest)], 8)


def first_few(things: Sequence[T], describe: Callable[[T], str]) -> str:
    """Describe three things, and count the rest."""
    more = f"; and {len(things) - 3:,} more" if len(things) > 3 else ""
    return "; ".join(map(describe, things[:3])) + more
