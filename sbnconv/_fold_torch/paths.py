"""Finds what other inputs could make a model's code do, by reading the bytecode of the functions that ran.

A run shows one path. A branch whose condition depends on an argument can take another, on which a layer runs
without its neighbour, or the tensor between them is read. A condition on the model's own attributes is
configuration, and counts as fixed. Bytecode is read, not source, so that a model from a REPL works too.
"""

import dis
import sysconfig
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from types import CodeType, FrameType, FunctionType
from typing import Any, Literal

import torch
from torch.nn import Module

from sbnconv._torch_compat import pytree

_TRUSTED = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/", "<frozen ")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_FIXED = {"self", "__class__"}
_ENDS = ("RETURN_", "RAISE_", "RERAISE")
_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_MAX_DEPTH = 4  # of methods that name methods


@dataclass(frozen=True)
class _Mention:
    """An expression such as `self.blocks[0].conv`. To choose is to index it by something from an argument."""

    name: str
    steps: tuple[object, ...]
    line: int
    use: Literal["call", "choose", "other"]


@dataclass(frozen=True)
class _Branch:
    """A decision that depends on an argument."""

    arms: tuple[tuple[_Mention, ...], ...]  # what each outcome alone leads to
    variables: frozenset[str]  # those that may be read from here on
    is_loop: bool = False


@dataclass(frozen=True)
class _Reach:
    """Code that may run or read `module`, with or without all that is inside it."""

    module: Module
    is_whole: bool
    line: tuple[CodeType, int] | None  # None if having run once says nothing of other inputs


@dataclass(frozen=True, eq=False)
class _Choice:
    """A branch as one run met it, or a method that a caller may or may not call."""

    name: str
    arms: tuple[tuple[_Reach, ...], ...]
    is_method: bool = False


class Paths:
    """A trace function for `sys.settrace`, and what it found.

    Args:
        expose: Called with each tensor that a branch could read, and the branch's name.
        is_exempt: Whether the code that is now starting is known to be sound.
    """

    def __init__(self, expose: Callable[[torch.Tensor, str], None], is_exempt: Callable[[], bool]) -> None:
        self.ran: set[Module] = set()
        self._expose, self._is_exempt = expose, is_exempt
        self._lines: set[tuple[CodeType, int]] = set()
        self._functions: set[CodeType] = set()
        self._reaches: dict[Module, dict[_Choice, set[tuple[int, _Reach]]]] = defaultdict(
            lambda: defaultdict(set)
        )

    def __call__(self, frame: FrameType, event: str, _: object) -> Any:
        code = frame.f_code
        if event == "call":
            self._functions.add(code)
            return self if _is_users(code) and not self._is_exempt() else None
        if event == "line":
            self._lines.add((code, frame.f_lineno))
            for branch in _read(code)[1].get(frame.f_lineno, ()):
                self._meet(branch, frame)
        return self

    def separation(self, first: Module, second: Module) -> str | None:
        """Name the code, if any, that may use one of the two modules without the other."""
        ones, others = self._reaches[first], self._reaches[second]
        for choice in {**ones, **others}:
            one, other = ones.get(choice, set()), others.get(choice, set())
            is_even = {arm for arm, _ in one - other} == {arm for arm, _ in other - one}
            # The runs vouch for an arm that names both, or a module that holds both, if it ran.
            have_run = all(reach.line in self._lines for _, reach in one ^ other) and all(
                reach.module in self.ran for _, reach in one & other
            )
            if not (is_even and (have_run or choice.is_method)):
                return choice.name
        return None

    def add_other_methods(self, owner: Module) -> None:
        """Note what each method that never ran would call. `forward_fuse` and its like expect a fold."""
        for cls in type(owner).__mro__:
            for name, method in vars(cls).items():
                is_candidate = isinstance(method, FunctionType) and "__" not in name and "fuse" not in name
                if is_candidate and _is_users(code := method.__code__) and code not in self._functions:
                    calls = [mention for mention in _read(code)[0] if mention.use == "call"]
                    found = _reaches(calls, {code.co_varnames[0]: owner} if code.co_argcount else {}, code)
                    arm = tuple(each for each in found if each.is_whole and each.module is not owner)
                    self._add(_Choice(f"the method {cls.__name__}.{name}", (arm,), is_method=True))

    def _add(self, choice: _Choice) -> None:
        for arm, reaches in enumerate(choice.arms):
            for reach in reaches:
                for module in Module.modules(reach.module) if reach.is_whole else [reach.module]:
                    self._reaches[module][choice].add((arm, reach))

    def _meet(self, branch: _Branch, frame: FrameType) -> None:
        code, scope = frame.f_code, frame.f_locals
        name = f"the branch at {Path(code.co_filename).name}:{frame.f_lineno}"
        for leaf in pytree.tree_leaves([scope.get(variable) for variable in branch.variables]):
            if isinstance(leaf, torch.Tensor):
                self._expose(leaf, name)
        # The branch's own line runs whichever way it goes.
        unproven = None if branch.is_loop else frame.f_lineno
        arms = tuple(tuple(_reaches(arm, scope, code, unproven)) for arm in branch.arms)
        self._add(_Choice(name, arms))


def _is_users(code: CodeType) -> bool:
    path = code.co_filename
    if path.startswith(_TRUSTED) or code.co_name == "<module>":
        return False
    return "-packages" in path or not path.startswith(_STANDARD_LIBRARY)


def _reaches(
    mentions: Iterable[_Mention],
    scope: Mapping[str, Any],
    code: CodeType,
    unproven: int | None = None,
    depth: int = 0,
) -> Iterator[_Reach]:
    """Look the mentions up, without running any of the model's code."""
    for mention in mentions:
        line = None if mention.use == "choose" or mention.line == unproven else (code, mention.line)
        value, is_call = scope.get(mention.name), mention.use == "call"
        for step in mention.steps:
            if (member := _member(value, step)) is not None:
                value = member
                continue
            is_call, method = False, getattr(type(value), str(step), None)
            if not isinstance(value, Module):
                break
            if isinstance(method, FunctionType) and _is_users(inner := method.__code__):
                if depth < _MAX_DEPTH:
                    yield from _reaches(_read(inner)[0], {"self": value}, inner, depth=depth + 1)
                value = None
            elif not callable(method) or step == "forward":
                if isinstance(getattr(value, "_parameters", None), dict) and step not in vars(value):
                    yield _Reach(value, step == "forward", line)
                value = None
            break
        if isinstance(value, Module):
            # Code that holds a module, and does not simply call it, may call any of its children.
            parts = [value] if is_call else list(Module.children(value)) or [value]
            yield from (_Reach(part, True, line) for part in parts)
        elif isinstance(value, list | tuple | dict):
            yield from (
                _Reach(each, True, line) for each in pytree.tree_leaves(value) if isinstance(each, Module)
            )


def _member(value: object, step: Any) -> object:
    """The child module, or the list or dict, that an attribute or a constant index names."""
    if isinstance(value, Module):
        value = list(value._modules.values()) if isinstance(step, int) else {**vars(value), **value._modules}
    if isinstance(value, list | tuple) and isinstance(step, int) and -len(value) <= step < len(value):
        value = {step: value[step]}
    member = value.get(step) if isinstance(value, dict) else None
    return member if isinstance(member, Module | list | tuple | dict) else None


@lru_cache(maxsize=4096)
def _read(code: CodeType) -> tuple[tuple[_Mention, ...], dict[int, list[_Branch]]]:
    """Return all of a function's mentions, and its branches by line."""
    function = _Function(code)
    variable, decisions = function.decisions()
    mentions = [function.mentions_at(index, variable) for index in range(len(function.steps))]
    branches = defaultdict(list)
    for index in decisions:
        arms = [*function.arms(index), function.handlers] if index in function.forks else []
        line = function.lines[index]
        later = function.reachable(function.lines.index(line)) | function.handlers
        branches[line].append(
            _Branch(
                tuple(tuple(each for at in sorted(arm) for each in mentions[at]) for arm in arms),
                frozenset(name for at in later for name in function.loads[at]),
                function.steps[index].opname == "FOR_ITER",
            )
        )
    everything = tuple(mention for each in mentions for mention in each)
    for mention in (each for each in everything if each.use == "choose"):
        branches[mention.line].append(_Branch(((mention,),), frozenset()))
    return everything, branches


class _Function:
    """A function's instructions and the jumps between them. Opcodes change, so they go by parts of names."""

    def __init__(self, code: CodeType) -> None:
        self.steps = list(dis.get_instructions(code))
        self.lines = [(step.positions and step.positions.lineno) or 0 for step in self.steps]
        self.loads, self.stores = (
            [_variables(step, kind) for step in self.steps] for kind in ("LOAD", "STORE")
        )
        count = code.co_argcount + code.co_kwonlyargcount + bin(code.co_flags & 0b1100).count("1")
        self._arguments = {*code.co_varnames[:count], *code.co_freevars} - _FIXED
        indices = {step.offset: index for index, step in enumerate(self.steps)}
        self._next = [
            [index + 1][: not step.opname.startswith(_ENDS + _JUMPS)]
            + ([indices[step.argval]] if step.opcode in dis.hasjrel else [])
            for index, step in enumerate(self.steps)
        ]
        # A check that can only raise decides nothing.
        self.forks = {
            index
            for index, targets in enumerate(self._next)
            if len(targets) == 2 and all(map(self._can_return, targets))
        }
        self.handlers = set(range(len(self.steps))) - self.reachable(0)

    def reachable(self, start: int, barrier: int | None = None) -> set[int]:
        found, pending = set(), [start]
        while pending:
            index = pending.pop()
            if index not in found and index != barrier and index < len(self.steps):
                found.add(index)
                pending += self._next[index]
        return found

    def arms(self, fork: int) -> list[set[int]]:
        first, second = (self.reachable(target, barrier=fork) for target in self._next[fork])
        return [first - second, second - first]

    def decisions(self) -> tuple[set[str], set[int]]:
        """Return the variables that depend on an argument, and the forks and look-ups that do.

        What a statement stores or decides depends on all that it has loaded.
        """
        stored_attributes = (name for names in self.stores for name in names if name.startswith("."))
        variable, decisions, governed = {*self._arguments, *stored_attributes}, set[int](), set[int]()
        size = -1
        while size < (size := len(variable) + len(decisions)):
            loaded, is_fresh, has_ended = set[str](), False, False
            for index, step in enumerate(self.steps):
                if has_ended and step.opname.startswith(("LOAD", "BUILD")):
                    loaded, is_fresh, has_ended = set(), False, False
                # A new container may be filled from an argument later.
                is_fresh |= step.opname.startswith(("BUILD", "CALL"))
                if loaded & variable or index in governed or (is_fresh and not loaded):
                    variable |= set(self.stores[index])
                is_look_up = _is_subscript(step) and variable.intersection(self.loads[index - 1])
                if is_look_up or (index in self.forks and loaded & variable):
                    decisions.add(index)
                    governed.update(*(self.arms(index) if index in self.forks else ()))
                has_ended |= step.opname.startswith(("STORE", "POP_TOP", *_ENDS))
                if self.stores[index] and self.loads[index]:  # Two statements share the instruction.
                    loaded, is_fresh, has_ended = set(), False, False
                loaded.update(self.loads[index])
        return variable, decisions

    def mentions_at(self, start: int, variable: set[str]) -> list[_Mention]:
        steps, first = self.steps, self.steps[start]
        if isinstance(first.argval, CodeType):  # a lambda or a comprehension
            return list(_read(first.argval)[0])
        names = ["self"] if first.argval == "super" else self.loads[start]
        if not names or names[0].startswith("."):
            return []
        end, path = start + 1, []
        while end + 1 < len(steps):
            if steps[end].opname in ("LOAD_ATTR", "LOAD_METHOD"):
                path.append(steps[end].argval)
                end += 1
            elif isinstance(steps[end].argval, int | str) and _is_constant_key(steps[end], steps[end + 1]):
                path.append(steps[end].argval)
                end += 2
            else:
                break
        use: Literal["call", "choose", "other"] = "other"
        is_getattr = steps[start - 1].argval == "getattr"
        # The operation on an expression starts at the same place in the source.
        place = _place(steps[start - is_getattr])
        stop = next((at for at in range(end, len(steps)) if _place(steps[at]) == place), None)
        if stop is not None and (is_getattr or _is_subscript(steps[stop])):
            use = "choose" if any(variable.intersection(each) for each in self.loads[end:stop]) else "other"
        elif stop is not None and any(
            word in steps[stop].opname for word in ("CALL", "KW_NAMES", "PUSH_NULL")
        ):
            use = "call"
        others = [_Mention(name, (), self.lines[start], "other") for name in names[:-1]]
        return [*others, _Mention(names[-1], tuple(path), self.lines[start], use)]

    def _can_return(self, start: int) -> bool:
        return any(self.steps[index].opname.startswith("RETURN_") for index in self.reachable(start))


def _variables(step: dis.Instruction, kind: str) -> list[str]:
    """The variables that an instruction loads or stores. An attribute counts as one, with a dot in front."""
    if step.opname == f"{kind}_ATTR":
        return [f".{step.argval}"]
    if step.opcode not in (*dis.haslocal, *dis.hasfree):
        return []
    names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
    verbs = [word for word in step.opname.split("_") if word in ("LOAD", "STORE")]
    return [name for name, verb in zip(names, verbs, strict=False) if verb == kind]


def _is_subscript(step: dis.Instruction) -> bool:
    return step.opname in ("BINARY_SUBSCR", "BINARY_SLICE") or step.argrepr == "[]"


def _is_constant_key(key: dis.Instruction, after: dis.Instruction) -> bool:
    return (
        key.opname in ("LOAD_CONST", "LOAD_SMALL_INT")
        and _is_subscript(after)
        and "SLICE" not in after.opname
    )


def _place(step: dis.Instruction) -> tuple[int | None, int | None] | None:
    return step.positions and (step.positions.lineno, step.positions.col_offset)
