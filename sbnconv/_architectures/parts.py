"""A known model inside an unknown one, and the start of a builder for the whole."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from sbnconv._architectures.candidates import Candidate, variants_of
from sbnconv._architectures.keys import Shape
from sbnconv._architectures.matching import Holding, Match
from sbnconv._text import count, listing, printable

_MOST_MODULES = 12


@dataclass(frozen=True)
class Part:
    """Weights that are in part those of a library's model, or that were its weights before folding.

    Attributes:
        matches: Each place where the model is. The first is described.
        shapes: All of the file's, by key.
    """

    matches: list[Match]
    shapes: Mapping[str, Shape]

    @property
    def match(self) -> Match:
        return self.matches[0]

    @property
    def candidate(self) -> Candidate:
        twins = variants_of(self.match)[0]
        # Most people take a backbone from torchvision, which cannot give it other input channels.
        plain = (each for each in twins if each.library == "torchvision" and "in_chans" not in each.arguments)
        return next(plain, twins[0])

    @property
    def summary(self) -> str:
        """`the body of torchvision:resnet18 under backbone, beside 2 other tensors (head.weight, ...)`."""
        text = f"the body of {self.candidate.spec}" if self.candidate.is_headless else self.candidate.spec
        others = [twins[0].spec for twins in variants_of(self.match)[1:]]
        if others and not self.match.layout.has_usual:
            text += f" (or {listing(others)})"
        if self.match.is_folded:
            text += " with its BatchNorm folded in"
        if self.match.holding is Holding.NUMBERED:
            text += " in a Sequential"
        if paths := list(dict.fromkeys(match.path for match in self.matches if match.path)):
            text += f" under {listing(paths)}"
        if self.match.rest and len(paths) < 2:
            text += f", beside {count(len(self.match.rest), 'other tensor')} ({listing(self.match.rest, 2)})"
        return text

    @property
    def builder(self) -> str:
        """Python for `--model file.py`, with `...` wherever the keys do not say what was there."""
        imports = ["import torch", f"import {self.candidate.library}", "", ""]
        path = self.match.path
        if not path:
            body = [*self._known("model"), *self._unknown("model"), "return model"]
            lines = ["def build():", *(f"    {line}" for line in body)]
        else:
            body = ["super().__init__()", *self._known("part"), *_attach(path), *self._unknown("self")]
            lines = [
                "class Model(torch.nn.Module):",
                "    def __init__(self):",
                *(f"        {line}" for line in body),
                "",
                "    def forward(self, x):",
                "        ...",
            ]
        return "\n".join(printable(line) for line in (*imports, *lines))

    def _known(self, variable: str) -> Iterator[str]:
        candidate, layout = self.candidate, self.match.layout
        arguments = dict(candidate.arguments)
        if candidate.library == "timm":
            yield f"{variable} = {_call('timm.create_model', candidate.name, arguments)}"
        else:
            by_hand = {name: arguments.pop(name) for name in ("in_chans", "aux_classes") if name in arguments}
            if candidate.is_headless:
                arguments = {k: v for k, v in arguments.items() if k not in ("num_classes", "classifier")}
            yield f"{variable} = {_call('torchvision.models.get_model', candidate.name, arguments)}"
            if candidate.is_headless and self.match.holding is Holding.ITSELF:
                head = layout.children[-1]
                yield f"{variable}.{head}{'[-1]' if head in layout.holders else ''} = torch.nn.Identity()"
            yield from (
                f"...  # replace a layer, so that {name} is {value}" for name, value in by_hand.items()
            )
        if self.match.holding is Holding.CHILD:
            yield f"{variable} = {variable}.{layout.anchor}"
        elif self.match.holding is Holding.NUMBERED:
            number = max(map(layout.children.index, layout.holders)) + 1
            children = f"list({variable}.children())[:{number}]"
            yield f"{variable} = torch.nn.Sequential(*{children})  # or more, if yours pooled here"

    def _unknown(self, owner: str) -> Iterator[str]:
        """A line for each module that holds the other keys."""
        modules: dict[str, dict[str, Shape]] = defaultdict(dict)
        known = self.match.path.split(".")
        for key in self.match.rest:
            parts = key.split(".")
            depth = 0
            while depth < min(len(known), len(parts) - 1) and parts[depth] == known[depth]:
                depth += 1
            modules[".".join(parts[: depth + 1])][".".join(parts[depth + 1 :])] = self.shapes.get(key, ())
        for path, shapes in list(modules.items())[:_MOST_MODULES]:
            weight = shapes.get("weight", ())
            if len(weight) == 2 and shapes.keys() == {"weight", "bias"}:
                yield _assignment(owner, path, f"torch.nn.Linear({weight[1]}, {weight[0]})")
            else:
                held = listing((f"{key} {list(shape)}".strip() for key, shape in shapes.items()), 6)
                yield f"{_assignment(owner, path, '...')}  # {held}"
        if len(modules) > _MOST_MODULES:
            yield f"...  # and {count(len(modules) - _MOST_MODULES, 'more module')}"


def _attach(path: str) -> Iterator[str]:
    parts = path.split(".")
    for depth in range(1, len(parts)):
        yield f"{_assignment('self', '.'.join(parts[:depth]), 'torch.nn.Module()')}  # your own class"
    yield _assignment("self", path, "part")


def _assignment(owner: str, path: str, value: str) -> str:
    if all(name.isidentifier() for name in path.split(".")):
        return f"{owner}.{path} = {value}"
    return f"{owner}.set_submodule({path!r}, {value})"


def _call(function: str, name: str, arguments: Mapping[str, object]) -> str:
    words = [f'"{name}"', *(f"{key}={value!r}" for key, value in arguments.items())]
    return f"{function}({', '.join(words)})"
