"""Finds what other inputs could make a model's code do, by reading the bytecode of the functions that ran.

A run shows one path. A branch whose condition depends on an argument can take another, on which a layer runs
without its neighbour, or the tensor between them is read. So can a branch on a switch, such as
`self.return_features`, a look-up by an argument, and an `except`. Any other condition is configuration, and
counts as fixed. Bytecode is read, not source, so that a model from a REPL works too.
"""

import dis
import inspect
import re
import sysconfig
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise, takewhile
from pathlib import Path
from types import CodeType, FrameType, FunctionType
from typing import Any, Literal

import onnx_ir
import torch
from torch.nn import Module

from sbnconv._torch_compat import pytree

# The recording itself runs in the last two packages.
_PACKAGES = (Path(torch.__file__).parent, Path(onnx_ir.__file__).parent, Path(__file__).parents[1])
_TRUSTED = (*(f"{folder}/" for folder in _PACKAGES), "<frozen ")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_STARRED = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_ENDS = ("RETURN_", "RAISE_", "RERAISE")
_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_CHECKPOINTING = re.compile(r"\..*(checkpoint|memory_efficient|with_cp)")  # as an attribute
_MAX_DEPTH = 4  # of methods that name methods

_Use = Literal["call", "choose", "store", "other"]


@dataclass(frozen=True)
class _Mention:
    """An expression such as `self.blocks[0].conv`. To choose is to index it by something from an argument."""

    name: str
    steps: tuple[object, ...]
    line: int
    use: _Use
    # None unless it, or what is picked from it, is called. Calls that feed only one another have the same.
    chain: int | None = None


@dataclass(frozen=True)
class _Branch:
    """A decision that depends on an argument or a switch."""

    arms: tuple[tuple[_Mention, ...], ...]  # what each outcome alone leads to
    variables: frozenset[str]  # those that may be read from here on
    is_loop: bool = False
    # Behind a switch each chain is an arm. This has the variable, its attribute, and the value that leads in.
    switch: tuple[str, str, bool] | None = None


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
    needs_a_run: bool = True  # to show that an arm which names both modules is harmless


class Paths:
    """A trace function for `sys.settrace`, and what it found.

    Args:
        expose: Called with each tensor that other code could read, and that code's name.
        is_read: Whether an operation has read the tensor so far.
        is_exempt: Whether the code that is now starting is known to be sound.
    """

    def __init__(
        self,
        expose: Callable[[torch.Tensor, str], None],
        is_read: Callable[[torch.Tensor], bool],
        is_exempt: Callable[[], bool],
    ) -> None:
        self.ran: set[Module] = set()
        self._expose, self._is_read, self._is_exempt = expose, is_read, is_exempt
        self._lines: set[tuple[CodeType, int]] = set()
        self._parents: dict[Module, set[Module]] = defaultdict(set)
        self._functions: set[CodeType] = set()
        self._callbacks: set[CodeType] = set()
        self._reaches: dict[Module, dict[_Choice, set[tuple[int, _Reach]]]] = defaultdict(
            lambda: defaultdict(set)
        )

    def __call__(self, frame: FrameType, event: str, result: object) -> Any:
        code = frame.f_code
        if event == "call":
            self._functions.add(code)
            self._watch_callbacks(frame)
            return self if _is_users(code) and not self._is_exempt() else None
        if event == "line":
            self._lines.add((code, frame.f_lineno))
            for branch in _read(code)[1].get(frame.f_lineno, ()):
                self._meet(branch, frame)
        elif event == "return":  # Another caller may use the results that this one drops.
            for tensor in tensors_in(result):
                if self._is_read(tensor) or code.co_flags & inspect.CO_GENERATOR:
                    self._expose(tensor, f"the caller of {code.co_qualname}")
        return self

    def separation(self, first: Module, second: Module) -> str | None:
        """Name the code, if any, that may use one of the two modules without the other."""
        ones, others = self._reaches[first], self._reaches[second]
        parents = (self._parents[first], self._parents[second])
        is_shared_with_idle_module = any(len(each) > 1 and each - self.ran for each in parents)
        for choice in {**ones, **others}:
            one, other = ones.get(choice, set()), others.get(choice, set())
            is_even = {arm for arm, _ in one - other} == {arm for arm, _ in other - one}
            # The runs vouch for an arm that names both if it ran, and for a module that holds both.
            have_run = all(reach.line in self._lines for _, reach in one ^ other)
            have_run = have_run and not (one & other and is_shared_with_idle_module)
            if not (is_even and (have_run or not choice.needs_a_run)):
                return choice.name
        return None

    def add_module(self, owner: Module) -> None:
        """Note its children, and what its methods that never ran would call."""
        for child in Module.children(owner):
            self._parents[child].add(owner)
        members = {name: each for cls in reversed(type(owner).__mro__) for name, each in vars(cls).items()}
        for name, method in members.items():
            # `forward_fuse` and its like expect a fold, and checkpointing only repeats a part of `forward`.
            is_candidate = isinstance(method, FunctionType) and not re.search("__|fuse|checkpoint", name)
            if is_candidate and _is_users(code := method.__code__) and code not in self._functions:
                arms = tuple(_arms_of_method(code, owner))
                self._add(_Choice(f"the method {type(owner).__name__}.{name}", arms, needs_a_run=False))

    def _watch_callbacks(self, frame: FrameType) -> None:
        """A function that was passed to `forward` may be another next time, which reads what it is given."""
        code = frame.f_code
        if code in self._callbacks:
            for tensor in tensors_in(list(frame.f_locals.values())):
                self._expose(tensor, f"the function {code.co_qualname}")
        elif code.co_name == "forward" and _is_users(code):
            given = map(frame.f_locals.get, code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
            self._callbacks.update(each.__code__ for each in given if isinstance(each, FunctionType))

    def _add(self, choice: _Choice) -> None:
        for arm, reaches in enumerate(choice.arms):
            for reach in reaches:
                for module in Module.modules(reach.module) if reach.is_whole else [reach.module]:
                    self._reaches[module][choice].add((arm, reach))

    def _meet(self, branch: _Branch, frame: FrameType) -> None:
        code, scope = frame.f_code, frame.f_locals
        if branch.switch is not None:
            owner, attribute, value = branch.switch
            if getattr(scope.get(owner), "__dict__", {}).get(attribute) is not (not value):
                return
        name = f"the branch at {Path(code.co_filename).name}:{frame.f_lineno}"
        values = [scope.get(variable) for variable in (*branch.variables, *code.co_cellvars)]
        holders = [getattr(value, "__dict__", {}) for value in values]
        values += [each.get(read[1:]) for each in holders for read in branch.variables if read[0] == "."]
        for tensor in tensors_in(values):
            self._expose(tensor, name)
        # The branch's own line runs whichever way it goes.
        unproven = None if branch.is_loop else frame.f_lineno
        arms = tuple(tuple(_reaches(arm, scope, code, unproven)) for arm in branch.arms)
        self._add(_Choice(name, arms, needs_a_run=branch.switch is None))


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _arms_of_method(code: CodeType, owner: Module) -> Iterator[tuple[_Reach, ...]]:
    """Group the modules that a method which never ran uses together."""
    scope = dict.fromkeys(code.co_varnames[:1], owner)
    chains: dict[int | None, list[_Reach]] = defaultdict(list)
    for mention in _read(code)[0]:
        if mention.use == "call":
            found = _reaches([mention], scope, code)
            chains[mention.chain] += [each for each in found if each.is_whole and each.module is not owner]
        calls_a_part = mention.steps and mention.use != "call" and mention.chain is not None
        if (calls_a_part or "weight" in mention.steps) and _computes(code):
            yield from ((each,) for each in _reaches([mention], scope, code))
    yield from map(tuple, chains.values())


@lru_cache(maxsize=4096)
def _computes(method: CodeType) -> bool:
    """Whether it takes an argument and returns a result, unlike one that initialises or freezes weights."""
    pairs = pairwise(each.opname for each in dis.get_instructions(method))
    return method.co_argcount > 1 and any(b == "RETURN_VALUE" and a not in _CONSTANTS for a, b in pairs)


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
        value, use = scope.get(mention.name), mention.use
        for step in mention.steps:
            if (member := _member(value, step)) is not None:
                value = member
                continue
            use, method = "choose", getattr(type(value), str(step), None)
            method = method.fget if isinstance(method, property) else method
            if not isinstance(value, Module):
                break
            if isinstance(method, FunctionType) and _is_users(inner := method.__code__):
                if depth < _MAX_DEPTH:
                    yield from _reaches(_read(inner)[0], {"self": value}, inner, depth=depth + 1)
                value = None
            elif not callable(method) or step == "forward":
                # A fold leaves a convolution's settings, but nothing of a layer.
                if step not in vars(value) or "running_var" in value._buffers:
                    yield _Reach(value, step == "forward", line)
                value = None
            break
        if isinstance(value, Module):
            # Code that does not simply call a module, or hand a block on, may call any of its children.
            is_own = any(value is scope.get(name) for name in ("self", *code.co_varnames[:1]))
            is_block = use == "other" and not is_own and not hasattr(type(value), "__iter__")
            parts = [value] if use == "call" or is_block else list(Module.children(value)) or [value]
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
    if inspect.ismethod(member) and member.__name__ == "forward":
        member = member.__self__
    return member if isinstance(member, Module | list | tuple | dict) else None


@lru_cache(maxsize=4096)
def _read(code: CodeType) -> tuple[tuple[_Mention, ...], dict[int, list[_Branch]]]:
    """Return all of a function's mentions, and its branches by line."""
    function = _Function(code)
    steps, (dependent, decisions) = function.steps, function.decisions()
    mentions = [function.mentions_at(index, dependent) for index in range(len(steps))]
    lines, branches = [step.line for step in steps], defaultdict(list)
    for index in decisions | set({lines[at]: at for at in function.tried}.values()):
        arms = [*function.arms(index), function.handlers] if index in function.forks else []
        arms += [function.tried, function.handlers] if index in function.tried else []
        later = function.reachable(lines.index(lines[index])) | function.handlers
        branches[lines[index]].append(
            _Branch(
                tuple(tuple(each for at in sorted(arm) for each in mentions[at]) for arm in arms),
                frozenset(filter(None, (steps[at].loads for at in later))),
                steps[index].name == "FOR_ITER",
            )
        )
    for index in function.forks - decisions:
        for arm, switch in function.switched_arms(index):
            named = [each for at in arm for each in mentions[at]]
            chains = tuple(tuple(each for each in named if each.chain == n) for n in {m.chain for m in named})
            read = frozenset(filter(None, (steps[at].loads for at in arm)))
            branches[lines[index]].append(_Branch(chains, read, switch=switch))
    everything = tuple(mention for each in mentions for mention in each)
    look_ups = {lines[index] for index in decisions - function.forks}
    # As in `for layer in islice(self.layers, depth)`. Two containers on one line run in step.
    for line in {lines[index] for index in decisions if steps[index].name == "FOR_ITER"}:
        if len(sources := [each for each in everything if each.line == line and each.steps]) == 1:
            branches[line].append(_Branch(((replace(sources[0], use="choose"),),), frozenset()))
    for mention in everything:
        if mention.use == "choose" or (mention.steps[-1:] == ("children",) and mention.line in look_ups):
            branches[mention.line].append(_Branch(((mention,),), frozenset()))
    return everything, branches


@dataclass(frozen=True)
class _Step:
    """An instruction, or half of a double one. An attribute is a variable with a dot in front."""

    name: str
    argument: Any
    offset: int
    line: int
    column: int | None
    jumps: bool = False
    loads: str | None = None
    stores: str | None = None

    @property
    def is_subscript(self) -> bool:
        return self.name in ("BINARY_SUBSCR", "BINARY_SLICE")

    @property
    def is_call(self) -> bool:
        return self.name.startswith(("CALL", "PRECALL", "KW_NAMES", "PUSH_NULL"))


def _steps(code: CodeType) -> Iterator[_Step]:
    """Opcodes change between versions of Python, so they go by the parts of their names."""
    for each in dis.get_instructions(code):
        line, _, column, _ = each.positions or (None,) * 4
        name = "BINARY_SUBSCR" if (each.opname, each.argrepr) == ("BINARY_OP", "[]") else each.opname
        step = _Step(name, each.argval, each.offset, line or 0, column, each.opcode in dis.hasjrel)
        variables = []
        if name in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
            variables = [f".{each.argval}"]
        elif each.opcode in (*dis.haslocal, *dis.hasfree):
            variables = list(each.argval) if isinstance(each.argval, tuple) else [each.argval]
        verbs = [word for word in name.split("_") if word in ("LOAD", "STORE")]
        if not (variables and verbs) and name != "EXTENDED_ARG":
            yield step
        for verb, variable in zip(verbs, variables, strict=False):
            loads, stores = (variable, None) if verb == "LOAD" else (None, variable)
            yield replace(step, name=verb, loads=loads, stores=stores)
            step = replace(step, column=None)


class _Function:
    """A function's instructions, and the jumps between them."""

    def __init__(self, code: CodeType) -> None:
        self.steps = list(_steps(code))
        count = code.co_argcount + code.co_kwonlyargcount + (code.co_flags & _STARRED).bit_count()
        self._arguments = {*code.co_varnames[:count], *code.co_freevars} - {"self", "__class__"}
        offsets = [step.offset for step in self.steps]
        self._next = [
            ([] if step.name.startswith(_ENDS + _JUMPS) else [index + 1])
            + ([bisect_left(offsets, step.argument)] if step.jumps else [])
            for index, step in enumerate(self.steps)
        ]
        # A check that can only raise decides nothing, and checkpointing changes no result.
        idle = {step.line for step in self.steps if _CHECKPOINTING.match(step.loads or "")}
        idle -= {step.line for step in self.steps if step.stores or step.name.startswith("RETURN_")}
        self.forks = {
            index
            for index, targets in enumerate(self._next)
            if len(targets) == 2
            and self.steps[index].line not in idle
            and all(map(self._can_return, targets))
        }
        self.handlers = set(range(len(self.steps))) - self.reachable(0)
        self.tried: set[int] = set()  # what an `except` may cut short, and go on from
        starts = (at + 1 for at in self.handlers if self.steps[at].name == "PUSH_EXC_INFO")
        if any(self.steps[at].name != "WITH_EXCEPT_START" and self._can_return(at) for at in starts):
            for entry in vars(dis.Bytecode(code))["exception_entries"]:
                self.tried.update(range(bisect_left(offsets, entry.start), bisect_left(offsets, entry.end)))
            self.tried -= self.handlers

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

    def switched_arms(self, fork: int) -> list[tuple[set[int], tuple[str, str, bool]]]:
        """Return the arms of `if self.flag`, each with its switch."""
        *_, owner, flag, jump = (step for step in self.steps[: fork + 1] if step.name != "TO_BOOL")
        is_attribute = owner.loads and (flag.loads or "").startswith(".")
        if not is_attribute or not jump.name.endswith(("TRUE", "FALSE")):
            return []
        values = (False, True) if jump.name.endswith("TRUE") else (True, False)
        arms = zip(self.arms(fork), values, strict=True)
        return [(arm, (str(owner.loads), flag.argument, value)) for arm, value in arms]

    def decisions(self) -> tuple[set[str], set[int]]:
        """Return the variables that depend on an argument, and the forks and look-ups that do.

        What a statement stores or decides depends on all that it has loaded.
        """
        attributes = (step.stores for step in self.steps if step.stores and step.stores.startswith("."))
        dependent, decisions, governed = {*self._arguments, *attributes}, set[int](), set[int]()
        size = -1
        while size < (size := len(dependent) + len(decisions)):
            loaded, builds, has_ended = set[str](), False, False
            for index, step in enumerate(self.steps):
                if has_ended and step.name.startswith(("LOAD", "BUILD")):
                    loaded, builds, has_ended = set(), False, False
                builds |= step.name.startswith(("BUILD", "CALL"))
                # A new container may be filled from an argument later.
                is_new = builds and all(name.startswith(".") for name in loaded)
                if step.stores and (loaded & dependent or index in governed or is_new):
                    dependent.add(step.stores)
                if index in self.forks and loaded & dependent:
                    decisions.add(index)
                    governed.update(*self.arms(index))
                elif self._key_variables(index) & dependent:
                    decisions.add(index)
                has_ended |= step.name.startswith(("STORE", "POP_TOP", *_ENDS))
                loaded.update([step.loads] if step.loads else [])
        return dependent, decisions

    def mentions_at(self, start: int, dependent: set[str]) -> list[_Mention]:
        steps, first = self.steps, self.steps[start]
        if isinstance(first.argument, CodeType):  # a lambda or a comprehension
            return list(_read(first.argument)[0])
        if (first.name, first.argument) == ("LOAD_GLOBAL", "super"):
            return [_Mention("self", (), first.line, "other")]
        if first.loads is None or first.loads.startswith("."):
            return []
        end, path = start + 1, []
        while end + 1 < len(steps):
            is_key = steps[end].name in _CONSTANTS and isinstance(steps[end].argument, int | str)
            is_key = is_key and steps[end + 1].name == "BINARY_SUBSCR"
            if not (is_key or (steps[end].loads or "").startswith(".")):
                break
            path.append(steps[end].argument)
            end += 2 if is_key else 1
        # What is done to an expression starts at the same place in the source.
        is_getattr = steps[start - 1].argument == "getattr"
        head = steps[start - 1] if is_getattr else steps[end - 1]
        stops = (
            at
            for at in range(end, len(steps))
            if (steps[at].line, steps[at].column) == (head.line, head.column)
        )
        stop = next(stops, end) if head.column is not None else min(end + 1, len(steps) - 1)
        use: _Use = "store" if steps[end].stores else "other"
        if is_getattr or steps[stop].is_subscript:
            use = "choose" if any(step.loads in dependent for step in steps[end:stop]) else "other"
        elif head.column is not None and steps[stop].column == head.column and steps[stop].is_call:
            use = "call"
        # From Python 3.13 on, a NULL comes before the arguments.
        calls = (at for at in (stop, *stops) if steps[at].is_call and steps[at].name != "PUSH_NULL")
        chain = next(map(self._chain, calls), None)
        return [_Mention(first.loads, tuple(path), first.line, use, chain)]

    def _key_variables(self, index: int) -> set[str | None]:
        """The variables in the key, if the step picks from a container. A tuple indexes an array."""
        step, before = self.steps[index], self.steps[index - 1]
        if step.loads in (".get", ".pop"):
            return {each.loads for each in takewhile(lambda each: not each.is_call, self.steps[index + 1 :])}
        if not step.is_subscript or before.name == "BUILD_TUPLE":
            return set()
        start, earlier = (step.line, step.column or 0), reversed(self.steps[:index])
        key = takewhile(lambda each: each.column is None or (each.line, each.column) > start, earlier)
        return {each.loads for each in key}

    def _chain(self, call: int) -> int:
        """Follow a call's argument back, through `f(g(x))` and `x = g(x); x = f(x)`, to the first call."""
        steps = self.steps
        while steps[call].is_call and steps[call - 1].name in ("PRECALL", "KW_NAMES"):
            call -= 1
        if steps[call - 1].name == "CALL":
            return self._chain(call - 1)
        store = call - 1
        while store > 0 and steps[store].name.startswith(("LOAD", "PUSH_NULL")):
            store -= 1
        if (name := steps[store].stores) and steps[call - 1].loads == name and steps[store - 1].is_call:
            alive = takewhile(lambda step: step.stores != name, steps[store + 1 :])
            if sum(step.loads == name for step in alive) == 1:
                return self._chain(store - 1)
        return call

    def _can_return(self, start: int) -> bool:
        return any(self.steps[index].name.startswith("RETURN_") for index in self.reachable(start))
