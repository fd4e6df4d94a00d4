"""Reads what a function names and calls from its bytecode, so that a model without source files works too."""

import dis
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import takewhile
from types import CodeType
from typing import Any, NamedTuple

# The instructions of Python 3.11 to 3.14, by what they do. Any other keeps its own name.
_KINDS = {
    "skip": "NOP|NOT_TAKEN|EXTENDED_ARG|PRECALL|PUSH_NULL|KW_NAMES|TO_BOOL|UNPACK_SEQUENCE|.*_AND_CLEAR",
    "variable": "LOAD_(FAST|DEREF).*",
    "global": "LOAD_GLOBAL",
    "attribute": "LOAD_(ATTR|METHOD)",
    "constant": "LOAD_(CONST|SMALL_INT)",
    "store": "STORE_(FAST|DEREF)",
    "call": "CALL(_KW|_FUNCTION_EX)?",
    "index": "BINARY_SUBSCR",
    "loop": "GET_ITER|FOR_ITER",
    "branch": ".*JUMP.*_IF_.*|PUSH_EXC_INFO",
    "return": "RETURN_VALUE|YIELD_VALUE",
}
_ENDS_A_STATEMENT = re.compile("store|return|loop|POP_TOP|(STORE|JUMP|RETURN|RAISE)_.*")
_LOOK_UPS = ("getattr", "get", "pop")
_CALL_NOTHING = ("len", "setattr", "delattr")
_COMPREHENDED = ".0"  # the argument of a comprehension that is compiled as a function
_APPLIES_WEIGHTS = re.compile(r"conv(_transpose)?\dd|linear|_conv_forward")
_REACH_WEIGHTS = ("weight", "bias", "super")
_GIVE_EVERY_ITEM = ("enumerate", "zip", "reversed")
_HAS_A_LAYER = re.compile(r"((use|with|has|apply|do)_?)?(bn|(batch_?)?norm(alization)?)\d*", re.IGNORECASE)


class Index(NamedTuple):
    key: object  # a constant, a variable's name, or something unique
    is_constant: bool = False


@dataclass(frozen=True)
class Mention:
    """An expression such as `self.blocks[i].conv`, and what is done with it."""

    variable: str
    path: tuple[str | Index, ...]
    call: object  # identifies its call, or is None
    feeds: object  # the call that takes this call's result, if nothing else can read that
    has_more_arguments: bool  # Its call has two or more.
    is_iterated: bool
    stored_in: tuple[str, ...]  # the variables that its statement assigns
    passed_to: str  # the name of the function among whose arguments it stands, or "slice", or ""
    alias: tuple[str, tuple[Index, ...]] | None  # the variable that becomes it, or that item of it


@dataclass(frozen=True)
class Function:
    mentions: tuple[Mention, ...]  # with those of the functions inside it
    decides: bool  # It has a branch, an `except`, a look-up, or a loop that may leave items out.
    returns_a_value: bool
    ends_with_weights: bool  # It reaches its own weights only after its last branch, and has one `return`.


class _Step(NamedTuple):
    kind: str
    argument: Any
    line: int | None
    place: object  # where its expression starts in the source
    offset: int
    is_jump_target: bool


@lru_cache(maxsize=4096)
def read_function(code: CodeType) -> Function:
    steps = list(_steps(code))
    loops = {step.line: index for index, step in enumerate(steps) if step.kind == "loop"}
    inner = [read_function(each) for each in code.co_consts if isinstance(each, CodeType)]
    mentions: list[Mention] = []
    decides, returns_a_value = any(function.decides for function in inner), False
    for index, (kind, argument, line, place, *_) in enumerate(steps):
        if kind == "variable":
            is_iterated = index < loops.get(line, 0) and argument != _COMPREHENDED
            mentions += _mention(code, steps, index, is_iterated=is_iterated)
        elif kind in ("index", "BINARY_SLICE"):
            container = max((at for at in range(index) if steps[at].place == place), default=0)
            decides |= any(step.kind in ("variable", "global") for step in steps[container + 1 : index])
        decides |= kind == "branch" and not _only_raises(steps, index)
        decides |= kind in ("attribute", "global") and argument in _LOOK_UPS
        decides |= kind == "global" and line in loops and argument not in _GIVE_EVERY_ITEM
        before = steps[index - 1]
        returns_a_value |= kind == "return" and before.kind != "constant" and before.argument != "self"
    mentions = _without_aliases(mentions, code, steps)
    mentions += (mention for function in inner for mention in function.mentions)
    last_join = max((at for at, step in enumerate(steps) if step.is_jump_target), default=0)
    ends_with_weights = sum(step.kind == "return" for step in steps) == 1
    ends_with_weights &= not any(step.argument in _REACH_WEIGHTS for step in steps[:last_join])
    return Function(tuple(mentions), decides, returns_a_value, ends_with_weights)


def _only_raises(steps: Sequence[_Step], branch: int) -> bool:
    """Recognise a branch of an `assert`, or of an `if` that holds only a `raise`."""
    target = steps[branch].argument or 0
    skipped = list(takewhile(lambda step: step.offset < target, steps[branch + 1 :]))
    ending = (step.kind for step in steps[branch + 1 :] if _ENDS_A_STATEMENT.fullmatch(step.kind))
    is_all_skipped = not any(_ENDS_A_STATEMENT.fullmatch(step.kind) for step in skipped[:-1])
    return target > steps[branch].offset and next(ending, None) == "RAISE_VARARGS" and is_all_skipped


def _steps(code: CodeType) -> Iterator[_Step]:
    instructions, is_target = list(dis.get_instructions(code)), False
    for index, each in enumerate(instructions):
        is_target |= each.is_jump_target
        parts: list[tuple[str, Any, dis.Instruction | None]]  # The last starts where the part does.
        parts = [("BINARY_SUBSCR" if each.argrepr == "[]" else each.opname, each.argval, each)]
        if "FAST" in each.opname and isinstance(each.argval, tuple):  # two in one, from Python 3.13 on
            names = re.findall("(?:LOAD|STORE)_FAST", each.opname)
            second = _applied_next(instructions[index + 1 :]) if names[1] == "LOAD_FAST" else None
            parts = list(zip(names, each.argval, (each, second), strict=True))
        elif each.opname == "LOAD_CONST" and instructions[index + 1].opname == "CALL_KW":
            continue  # the names of the keywords
        for name, argument, source in parts:
            kind = next((kind for kind, names in _KINDS.items() if re.fullmatch(names, name)), name)
            is_for_a_closure = "LOAD_FAST" in name and argument in (*code.co_cellvars, *code.co_freevars)
            if kind != "skip" and not is_for_a_closure:
                yield _Step(kind, argument, _start(each)[0], _start(source), each.offset, is_target)
                is_target = False


def _start(instruction: dis.Instruction | None) -> tuple[int | None, object]:
    """Give the line and column at which its expression starts. An unknown column equals no other."""
    line, _, column, _ = (instruction and instruction.positions) or (None,) * 4
    return line, object() if column is None else column


def _applied_next(instructions: Sequence[dis.Instruction]) -> dis.Instruction | None:
    """Find the call or the like that is applied to the top of the stack, and so starts where that does."""
    above = resumes_at = 0
    for each in instructions:
        if each.offset < resumes_at:
            continue
        above += dis.stack_effect(each.opcode, each.arg, jump=False)
        if each.opname == "JUMP_FORWARD":  # past the other half of `a if b else c`
            resumes_at = each.argval
        elif above <= 0 and not (above == 0 and re.match("POP_|NOT_TAKEN|EXTENDED_ARG", each.opname)):
            return each if above == 0 else None
    return None


def _mention(code: CodeType, steps: Sequence[_Step], start: int, *, is_iterated: bool) -> Iterator[Mention]:
    """Yield the expression that starts at a variable, unless it is only tested or given an attribute."""
    before, following = steps[start - 1], [step.kind for step in steps[start + 1 : start + 3]]
    if following[0] == "LOAD_SUPER_ATTR" or following == ["COPY", "attribute"]:  # `self.count += 1`
        return
    path: list[str | Index] = []
    end = start
    while (user := _user_of(steps, end)) and steps[user].kind in ("attribute", "index"):
        key = steps[user - 1]
        if steps[user].kind == "attribute":
            path.append(steps[user].argument)
        elif key.kind == "BUILD_SLICE" or isinstance(key.argument, slice):
            break
        else:
            path.append(Index(key.argument, key.kind == "constant") if user == end + 2 else Index(user))
        end = user
    constants = list(takewhile(lambda step: step.kind == "constant", steps[end + 1 :]))
    is_name_fixed = constants and steps[end + len(constants) + 1].kind == "call"
    if before.argument in ("getattr", "hasattr") and is_name_fixed:
        path.append(str(constants[0].argument))
    call = user if user and steps[user].kind == "call" else None
    passed_to, arguments = around = _call_around(steps, start, end)
    if user and steps[user].kind in ("index", "BINARY_SLICE"):
        passed_to = "slice"
    elif _APPLIES_WEIGHTS.fullmatch(passed_to) and path in (["weight"], ["bias"]):
        call = arguments.stop if any(steps[at].argument == "bias" for at in arguments) else None
    feeds = call and _fed_call(steps, call, code.co_cellvars)
    is_idle = steps[end + 1].kind in ("branch", "STORE_ATTR") or before.argument in _CALL_NOTHING
    if call or not (is_idle or passed_to == "super"):
        # A call with a branch among its arguments may be fed by anything.
        is_fixed = all(step.kind != "branch" for step in steps[end:call])
        calls = (call and (code, call, is_fixed), feeds and (code, feeds, True))
        stored_in = _assigned(steps[end + 1 :])
        alias = _alias(steps, start, end, stored_in, *around)
        has_more = bool(call and (steps[call].argument or 0) > 1)
        yield Mention(
            steps[start].argument, tuple(path), *calls, has_more, is_iterated, stored_in, passed_to, alias
        )


def _alias(
    steps: Sequence[_Step], start: int, end: int, names: Sequence[str], function: str, arguments: range
) -> tuple[str, tuple[Index, ...]] | None:
    """Recognise `bn = self.bns[i]`, and the lists in a loop over a plain `zip` or `enumerate`."""
    if steps[end + 1].kind == "store":
        return (names[0], ()) if len(names) == 1 and not steps[end + 1].is_jump_target else None
    kinds = {steps[at].kind for at in arguments if not isinstance(steps[at].argument, bool)}
    if not kinds <= {"variable", "attribute"} or steps[arguments.stop + 1].kind != "loop":
        return None
    lists = [at for at in arguments if steps[at].kind == "variable"]
    if function == "zip" and len(names) == len(lists):
        return names[lists.index(start)], (Index(arguments.stop),)
    is_counted = function == "enumerate" and (len(lists), len(names)) == (1, 2)
    return (names[1], (Index(names[0]),)) if is_counted else None


def _without_aliases(mentions: list[Mention], code: CodeType, steps: Sequence[_Step]) -> list[Mention]:
    """Spell out which attribute a variable stands for, if it is assigned once and then only called."""
    given = (*code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], *code.co_cellvars)
    for source in list(mentions):
        name, index = source.alias or ("", ())
        uses = [each for each in mentions if each.variable == name]
        is_fixed = name not in given and sum(step[:2] == ("store", name) for step in steps) == 1
        if is_fixed and source.path and uses and all(each.call and not each.path for each in uses):
            spelled = {
                each: replace(each, variable=source.variable, path=source.path + index) for each in uses
            }
            mentions = [spelled.get(each, each) for each in mentions if each is not source]
    return mentions


def _call_around(steps: Sequence[_Step], start: int, end: int) -> tuple[str, range]:
    """Find the innermost call that has the expression among its arguments: the name, and their steps."""
    for call in takewhile(lambda at: steps[at].kind not in ("store", "return"), range(end, len(steps))):
        same = [
            at for at in range(call) if steps[call].kind == "call" and steps[at].place == steps[call].place
        ]
        if same and same[-1] < start:
            return str(steps[same[-1]].argument), range(same[-1] + 1, call)
    return "", range(0)


def _assigned(steps: Sequence[_Step]) -> tuple[str, ...]:
    """Return the variables that the statement, or the loop, assigns next."""
    for index, step in enumerate(steps):
        if step.kind == "loop" and steps[index + 1].kind == "call":
            return (_COMPREHENDED,)
        if step.kind in ("store", "return", "POP_TOP"):
            stores = takewhile(lambda each: each.kind == "store", steps[index:])
            return tuple(store.argument for store in stores)
    return ()


def _user_of(steps: Sequence[_Step], index: int) -> int | None:
    """Find the step that is applied to an expression. It starts at the same place in the source."""
    if steps[index + 1].kind == "attribute":
        return index + 1
    later = (at for at in range(index + 1, len(steps)) if steps[at].kind != "constant")
    return next((at for at in later if steps[at].place == steps[index].place), None)


def _fed_call(steps: Sequence[_Step], call: int, shared: Sequence[str]) -> int | None:
    """Find the call of `g` in `g(f(x))` or in `y = f(x); z = g(y)`, if nothing else can read `y`.

    An inner function can read the variables in `shared`.
    """
    kind, name, *_, is_jump_target = steps[call + 1]
    if is_jump_target or kind not in ("call", "store") or name in shared:
        return None
    if kind == "call":
        return call + 1
    start = call + 5 if _asks_for_the_layer(steps[call + 2 : call + 7]) else call + 2
    block = list(takewhile(lambda step: not step.is_jump_target and step.kind != "branch", steps[start:]))
    loads = list(takewhile(lambda step: step.kind in ("variable", "global", "attribute"), block))
    if [step[:2] for step in block[len(loads) - 1 :][:2]] != [("variable", name), ("call", 1)]:
        return None
    # The variable lives until this block assigns it again or returns. Otherwise any step may read it.
    ends = (at for at, step in enumerate(block) if step.kind == "return" or step[:2] == ("store", name))
    life = steps if (end := next(ends, None)) is None else block[:end]
    return start + len(loads) if sum(step[:2] == ("variable", name) for step in life) == 1 else None


def _asks_for_the_layer(steps: Sequence[_Step]) -> bool:
    """Recognise the start of `if self.bn is not None: x = self.bn(x)`, or the same after `if self.use_bn`."""
    if [step.kind for step in steps] != ["variable", "attribute", "branch", "variable", "attribute"]:
        return False
    is_named = steps[1].argument == steps[4].argument or _HAS_A_LAYER.fullmatch(steps[1].argument)
    return bool(is_named) and not steps[0].is_jump_target
