"""Finds the code that could use a layer without its neighbour, on a path that the runs did not take.

A run shows all that straight code does. Code that decides something, or that never ran, could do anything
with the modules that it names. So it may name the two only to call one directly on the other's result, or
name a module that holds both. The tensor between them may enter or leave only a straight `forward`.
"""

import inspect
import re
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from sbnconv._fold_torch.bytecode import Index, Mention, read_function
from sbnconv._torch_compat import pytree

WEIGHTED_MODULES = (nn.Linear, nn.modules.conv._ConvNd)

_OWN_FOLDERS = (Path(torch.__file__).parent, Path(__file__).parents[1])
# Library code that the rule would doubt, but that parts no layers unless its caller asks for one by name.
_KNOWN_FILES = re.compile(
    r"^<frozen |-packages/(onnx_ir/|(pytorch_)?lightning/|huggingface_hub/"
    r"|torchvision/models/(_utils|densenet)|timm/models/(_features|densenet|res2net)"
    r"|mmcv/cnn/bricks/wrappers|transformers/(?!models/)|transformers/models/mobilenet_v)"
)
_GIVES_CHILDREN = re.compile("(named_)?(children|modules)|values|items|get|get_submodule")
_CALLS_IT_WHOLE = re.compile("checkpoint(_seq|_sequential)?|_gradient_checkpointing_func|data_parallel")
_SAME_AFTER_A_FOLD = ("dtype", "device", "shape", "size")  # of a weight

Picks = tuple[tuple[Index, int], ...]  # the position that each variable index chose


@dataclass(frozen=True)
class _Use:
    """One place that may run or read `module`. `call` and `feeds` are as in a `Mention`."""

    code: CodeType
    module: nn.Module
    call: tuple[object, Picks] | None = None
    feeds: tuple[object, Picks] | None = None


@dataclass(frozen=True)
class _Contents:
    """Something of the module's that a fold changes: a weight, or any attribute of a layer."""

    module: nn.Module


class Paths:
    """A trace function for `sys.settrace`, and what it found.

    Args:
        modules: All those of the model.
        layers: Its BatchNorm layers, whose own code is known to be sound.
        running: The modules that are running at any moment, the innermost last.
        expose: Called with each tensor that other code could read, and that code's name.
    """

    def __init__(
        self,
        modules: Sequence[nn.Module],
        layers: Sequence[nn.Module],
        running: Sequence[nn.Module],
        expose: Callable[[torch.Tensor, str], None],
    ) -> None:
        self._modules, self._layers = set(modules), set(layers)
        self._running, self._expose = running, expose
        self._ran: set[object] = set()  # modules and code
        self._doubtful: dict[object, tuple[CodeType, Mapping[str, Any]]] = {}  # code, with its arguments
        self._helpers = _functions_near(set(map(type, modules)))
        self._followed: set[tuple[CodeType, nn.Module]] = set()
        self._uses: dict[nn.Module, set[_Use]] = defaultdict(set)

    def __call__(self, frame: FrameType, event: str, result: object) -> Any:
        code, innermost = frame.f_code, self._running[-1] if self._running else None
        self._ran.update((code, innermost))
        if innermost is None or innermost in self._layers or not _is_users(code):
            return None
        if _is_alias(innermost, code.co_name):
            return None
        # Any other function may have other callers, or be replaced, unless it is a convolution's own helper.
        is_private = code.co_name == "forward" or isinstance(innermost, WEIGHTED_MODULES)
        exposed: object = None
        if event == "call":
            frame.f_trace_lines = False
            scope = {name: value for name, value in frame.f_locals.items() if name != "__class__"}
            is_straight, function = self._is_straight(code, scope), read_function(code)
            is_own = isinstance(innermost, WEIGHTED_MODULES) and scope.get("self") is innermost
            # A convolution may decide how to pad its input. What `super()` gives it could go anywhere.
            if not is_straight and not (is_own and function.ends_with_weights and not innermost._modules):
                self._doubt(code, scope)
                if is_own and "super" in code.co_names:
                    self._uses[innermost].add(_Use(code, innermost))
            exposed = None if is_straight and is_private else scope
        elif event == "return" and not (is_private and isinstance(result, torch.Tensor)):
            exposed = result  # Of several results, another caller may use those that this one drops.
        for leaf in pytree.tree_leaves(exposed):
            if isinstance(leaf, torch.Tensor):
                self._expose(leaf, _name(code))
            elif isinstance(leaf, nn.Module) and event == "return":
                self._add(_Use(code, leaf))
        return self

    def finish(self) -> None:
        """Examine the code that decides, and the methods that never ran. Call it after the last run."""
        idle = [
            (code, each)
            for each in self._modules
            for code in _methods(type(each))
            if code not in self._ran and not _is_alias(each, code.co_name)
        ]
        computing = [(code, module) for code, module in idle if _computes(code, module)]
        # Any other, such as a property, matters only if such code names it.
        named = {name for code, _ in (*computing, *self._doubtful.values()) for name in code.co_names}
        getters = [
            each for each in idle if each[0].co_name in named and read_function(each[0]).returns_a_value
        ]
        for code, module in (*computing, *getters):
            self._doubt(code, dict.fromkeys(code.co_varnames[:1], module))
        for code, scope in self._doubtful.values():
            self._examine(code, scope)

    def separation(self, first: nn.Module, second: nn.Module) -> str | None:
        """Name the code, if any, that may use one module other than to pass `first`'s result to `second`."""
        ones, others = self._uses[first] - self._uses[second], self._uses[second] - self._uses[first]
        chained = ({use.feeds for use in ones} & {use.call for use in others}) - {None}
        apart = [use for use in ones if use.feeds not in chained]
        apart += [use for use in others if use.call not in chained]
        return min((_name(use.code) for use in apart), default=None)

    def _is_straight(self, code: CodeType, scope: Mapping[str, Any]) -> bool:
        """Say whether every call does the same. It may loop over a whole container, but take no callback."""
        function, callables = read_function(code), filter(callable, pytree.tree_leaves(scope))
        if function.decides or any(not isinstance(f, nn.Module) or f not in self._modules for f in callables):
            return False
        for mention in function.mentions:
            found = (value for value, _ in _follow(scope.get(mention.variable), mention.path))
            gives_modules = any(_is_container(each) and not _is_called(each, mention) for each in found)
            if (mention.path or mention.is_iterated) and gives_modules != mention.is_iterated:
                return False
        return True

    def _doubt(self, code: CodeType, scope: Mapping[str, Any]) -> None:
        scope = {name: value for name, value in scope.items() if _modules_in(value)}
        self._doubtful[code, *_modules_in(scope)] = code, scope

    def _examine(self, code: CodeType, scope: Mapping[str, Any]) -> None:
        """Note each use of a module in the code. A variable may hold any module that its statement named."""
        held = defaultdict(list, {name: [value] for name, value in scope.items()})
        for mention in read_function(code).mentions:
            found = [each for start in held[mention.variable] for each in _follow(start, mention.path)]
            for value, picks in found:
                if isinstance(value, _Contents):
                    calls = (mention.call, picks), (mention.feeds, picks)
                    is_applied = mention.call and len(mention.path) == 1  # `F.conv2d(x, self.weight, ...)`
                    self._uses[value.module].add(_Use(code, value.module, *(calls if is_applied else ())))
                elif type(value) is nn.Conv2d and mention.has_more_arguments:
                    continue  # That would fail, so Darknet's `module[0](x, size)` means another item.
                elif _is_called(value, mention):
                    self._add(_Use(code, value, (mention.call, picks), (mention.feeds, picks)))
                elif isinstance(value, nn.Module) and _CALLS_IT_WHOLE.fullmatch(mention.passed_to):
                    self._add(_Use(code, value))
                else:
                    self._hand_over(value, mention.passed_to)
                    for part in _parts(value, mention, code, is_argument=mention.variable in scope):
                        self._add(_Use(code, part))
                        for name in mention.stored_in:
                            held[name] += [] if part in held[name] else [part]

    def _hand_over(self, value: Any, name: str) -> None:
        """Examine the functions of that name. Any of their arguments may be the module."""
        for code in self._helpers.get(name, ()) if isinstance(value, nn.Module) else ():
            if (code, value) not in self._followed:
                self._followed.add((code, value))
                names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
                self._examine(code, {each: value for each in names if each != "self"})

    def _add(self, use: _Use) -> None:
        """Note the use for all that is inside the module. One that never ran may call each child alone."""
        if use.module in self._ran:
            for module in nn.Module.modules(use.module):
                self._uses[module].add(use)
        else:
            for child in nn.Module.children(use.module):
                self._add(_Use(use.code, child))


def _name(code: CodeType) -> str:
    return f"{code.co_qualname} ({Path(code.co_filename).name}:{code.co_firstlineno})"


@lru_cache(maxsize=4096)
def _is_users_file(name: str) -> bool:
    path = Path(name)
    if any(map(path.is_relative_to, _OWN_FOLDERS)) or _KNOWN_FILES.search(path.as_posix()):
        return False
    return "-packages" in name or not path.is_relative_to(sysconfig.get_path("stdlib"))


def _is_users(code: CodeType) -> bool:
    return code.co_name != "<module>" and _is_users_file(code.co_filename)


def _methods(cls: type) -> Iterator[CodeType]:
    """Yield a class's methods, but not overrides such as `train`."""
    for base in set(cls.__mro__) - {nn.Module, object}:
        for name, member in vars(base).items():
            method = member.fget if isinstance(member, property) else member
            if isinstance(method, FunctionType) and (name == "forward" or not hasattr(nn.Module, name)):
                yield from filter(_is_users, [getattr(inspect.unwrap(method), "__code__", method.__code__)])


def _functions_near(classes: set[type]) -> dict[str, set[CodeType]]:
    """Collect by name the methods of these classes, and the functions that their files define or import."""
    bases = {base for cls in classes for base in cls.__mro__}
    functions = defaultdict(set)
    for home in {*bases, *filter(None, (sys.modules.get(base.__module__) for base in bases))}:
        for name, member in vars(home).items():
            if type(member) in (FunctionType, staticmethod, classmethod):
                code = getattr(inspect.unwrap(member), "__code__", None)
                if code and _is_users(code) and name not in ("forward", "__init__"):
                    functions[name].add(code)
    return functions


def _is_alias(module: nn.Module, name: str) -> bool:
    """Recognise OpenMMLab's properties: `norm1` gives the child that `norm1_name` names."""
    child = vars(module).get(f"{name}_name")
    return "norm" in name and isinstance(child, str) and child in module._modules


def _computes(method: CodeType, module: nn.Module) -> bool:
    """Tell a method that takes data from one that initialises, freezes or hands out parts of the model."""
    if "fuse" in method.co_name:  # `forward_fuse` and its like expect a fold.
        return False
    function = read_function(method)
    called = (_follow(module, mention.path) for mention in function.mentions if mention.call)
    calls_a_module = any(isinstance(value, nn.Module) for found in called for value, _ in found)
    return calls_a_module or (method.co_argcount > 1 and function.returns_a_value)


def _follow(value: Any, path: Sequence[str | Index], picks: Picks = ()) -> Iterator[tuple[Any, Picks]]:
    """Yield all that a path of attributes and indices can lead to, without running the model's code."""
    if isinstance(value, MethodType) and value.__name__ == "forward":
        value = value.__self__
    if isinstance(value, _Contents) or not path:
        if not path or path[0] not in _SAME_AFTER_A_FOLD:
            yield value, picks
    elif isinstance(path[0], str):
        yield from _follow(_attribute(value, path[0]), path[1:], picks)
    elif path[0].is_constant:
        yield from _follow(_item(value, path[0].key), path[1:], picks)
    else:
        for position, item in enumerate(_items(value)):
            yield from _follow(item, path[1:], (*picks, (path[0], position)))


def _attribute(value: Any, name: str) -> Any:
    if isinstance(value, nn.Module):
        members = {"forward": value, **vars(value), **value._modules}
        is_tensor = name in value._parameters or name in value._buffers
        if is_tensor or ("running_var" in value._buffers and name in vars(value)):
            return _Contents(value)
        if _is_alias(value, name):
            return members[members[f"{name}_name"]]
        if name.startswith("register_forward"):  # A hook sees what a call would.
            return value
        if name in members:
            return members[name]
    return _items(value) if _GIVES_CHILDREN.fullmatch(name) else None


def _parts(value: Any, mention: Mention, code: CodeType, *, is_argument: bool) -> list[nn.Module]:
    """Return the modules that code may call, given something that it does not simply call."""
    if not isinstance(value, nn.Module):
        return _modules_in(value)
    children = _modules_in(_items(value))
    if not mention.path and mention.variable in ("self", *code.co_varnames[:1]):
        # As in `for name in ("layer1", "layer2"): x = getattr(self, name)(x)`.
        tuples = (each for each in code.co_consts if isinstance(each, tuple) and "getattr" in code.co_names)
        names = [name for each in tuples if {*each} <= value._modules.keys() for name in each]
        return _modules_in([value._modules[name] for name in names]) or children or [value]
    is_opened = _is_container(value) and (is_argument or mention.is_iterated)
    return (children or [value]) if is_opened or mention.passed_to in ("getattr", "slice") else [value]


def _item(value: Any, key: Any) -> Any:
    if isinstance(key, int) and not isinstance(value, dict):
        return next(iter(_items(value)[key:]), None)
    value = value._modules if isinstance(value, nn.Module) else value
    return value.get(key) if isinstance(value, dict) else None


def _items(value: Any) -> list[Any]:
    value = value._modules if isinstance(value, nn.Module) else value
    if isinstance(value, dict):
        return list(value.values())
    return list(value) if isinstance(value, list | tuple) else []


def _modules_in(tree: Any) -> list[nn.Module]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, nn.Module)]


def _is_container(value: Any) -> bool:
    return hasattr(type(value), "__iter__") and bool(_modules_in(value))


def _is_called(value: Any, mention: Mention) -> bool:
    return mention.call is not None and isinstance(value, nn.Module)
