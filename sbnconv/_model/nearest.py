"""For weights that fit no library model: names the nearest, what differs, and a builder to start from."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

from sbnconv._caller import option
from sbnconv._checkpoint import MISSING_RANK
from sbnconv._errors import SbnconvError
from sbnconv._model.arguments import LoadContext
from sbnconv._model.libraries import library_model
from sbnconv._model.model import Mismatch
from sbnconv._model.recognition import Part
from sbnconv._model.recognition.index import Layout, similar_layouts
from sbnconv._model.recognition.keys import Shape, below, kernels_of, model_shapes, parents_of, shapes_of
from sbnconv._model.weights import FOLDED, key_option, looks_folded, shapes_in
from sbnconv._question import Question, Unknown
from sbnconv._text import count, listing, printable

_MAX_BUILT = 16
_MAX_MODULES = 12
# The nearest model has at least this share of the file's kernels, and the file of the model's.
_MIN_SHARED = 0.7

_RESIZE = """\
for name, shape in shapes.items():
    layer = model.get_submodule(name)
    for tensor in layer.state_dict(keep_vars=True).values():
        tensor.data = tensor.new_zeros(shape[: tensor.dim()] + tensor.shape[2:])
    if hasattr(layer, "num_features"):
        layer.num_features = shape[0]
    if getattr(layer, "groups", 1) > 1 and shape[1] == 1:
        layer.groups = shape[0]"""
_GROUP_NORM = """\
for name, layer in list(model.named_modules()):
    if isinstance(layer, torch.nn.BatchNorm2d):  # The weights do not show the groups, often 32.
        model.set_submodule(name, torch.nn.GroupNorm(..., layer.num_features))"""


@dataclass(frozen=True)
class Nearest:
    """A library's model, and how the `shapes` that a file has under `path` differ from its own."""

    spec: str
    arguments: Mapping[str, object]
    path: str
    shapes: Mapping[str, Shape]
    mismatch: Mismatch

    @property
    def distance(self) -> tuple[int, float, bool]:
        """How many parameters differ, and then by what factors the shapes do. torchvision wins a tie."""
        keys = [key for key in (*self.mismatch.missing, *self.mismatch.unexpected) if ".running_" not in key]
        pairs = (pair for shapes in self.mismatch.misshapen.values() for pair in zip(*shapes, strict=False))
        factors = sum(abs(math.log(max(saved, 1) / max(own, 1))) for saved, own in pairs)
        return len(keys), factors, self.spec.startswith("timm:")

    def changes(self) -> Iterator[tuple[str, list[str]]]:
        """Describe each change, and give the lines that make it."""
        mismatch, resized = self.mismatch, {}
        for key, (saved, own) in mismatch.misshapen.items():
            path, _, role = key.rpartition(".")
            if role == "weight" and saved[2:] != own[2:]:
                sizes, bias = f"{saved[1]}, {saved[0]}, {saved[2:]}", f"{path}.bias" in self.shapes
                conv = f"torch.nn.Conv{len(saved) - 2}d({sizes}, stride=..., padding=..., bias={bias})"
                pool = ["model.maxpool = ...  # for small images, usually torch.nn.Identity()"]
                lines = [_assignment("model", path, conv), *(pool if path == "conv1" else ())]
                yield f"{path} has a kernel of {list(saved[2:])}, not {list(own[2:])}", lines
            elif role == "weight":
                resized[path] = saved[:2]
        if resized:
            table = textwrap.wrap(f"shapes = {resized}", 100, subsequent_indent="  ", break_long_words=False)
            text = f"{count(len(resized), 'layer has', 'layers have')} other channels ({listing(resized)})"
            yield text, [*table, *_RESIZE.splitlines()]
        lost = {key.rpartition(".")[0] for key in mismatch.missing if key.endswith(".running_mean")}
        if lost := {path for path in lost if f"{path}.weight" in self.shapes}:
            text = f"{count(len(lost), 'norm has', 'norms have')} no statistics, like GroupNorm"
            yield text, _GROUP_NORM.splitlines()
        missing = [key for key in mismatch.missing if key.rpartition(".")[0] not in lost]
        if rest := Mismatch(missing, mismatch.unexpected):
            yield rest.summary, _blank_modules("model", rest.keys, self.shapes)

    def builder(self, shapes: Mapping[str, Shape]) -> str:
        """Write a file that builds a model of these `shapes`, with `...` where they say too little."""
        library, _, name = self.spec.partition(":")
        function = "timm.create_model" if library == "timm" else "torchvision.models.get_model"
        words = [f'"{name}"', *(f"{key}={value!r}" for key, value in self.arguments.items())]
        source = ["import torch", f"import {library}", "", ""]
        body = [f"model = {function}({', '.join(words)})", *(x for _, lines in self.changes() for x in lines)]
        if path := self.path:
            source += ["class Whole(torch.nn.Module):", "    def forward(self, x):", "        ...", "", ""]
            body += ["whole = Whole()"]
            body += [_assignment("whole", parent, "torch.nn.Module()") for parent in parents_of(path)]
            body += [_assignment("whole", path, "model")]
            body += _blank_modules("whole", [key for key in shapes if not key.startswith(f"{path}.")], shapes)
        body.append("return whole" if path else "return model")
        return "\n".join(map(printable, [*source, "def build():", *(f"    {line}" for line in body)]))


def question(context: LoadContext) -> Question:
    """Ask for the model, saying what is known of it. Raises if the weights are a folded model's."""
    weights = context.contents.weights
    shapes, found = model_shapes(shapes_of(weights)), None
    if isinstance(context.recognition, Part):
        match = context.recognition.matches[0]
        found = _compare(match.layout, match.path, shapes, context)
        reason = f"The file holds {context.recognition.summary}. Keys cannot show what the rest does."
        if match.path:
            reason += f" For that part alone, pass {key_option(weights, match.path)}."
    elif context.may_be_incomplete:
        reason = f"The keys and shapes are not those of any library model. {MISSING_RANK}"
    else:
        compared = (_compare(*place, shapes, context) for place in similar_layouts(shapes)[:_MAX_BUILT])
        found = min(filter(None, compared), key=lambda each: each.distance, default=None)
        reason = "The file holds weights alone, and no torchvision or timm model with BatchNorm fits them."
        if found and looks_folded(found.mismatch, found.shapes):
            raise SbnconvError(f"it holds the kernels of {found.spec}. {FOLDED}")
        if found and (changes := "; ".join(text for text, _ in found.changes())):
            under = f" under {found.path}" if found.path else ""
            reason = f"No library model fits. The nearest is {found.spec}{under}, but {changes}."
    if not found:
        reason += f" Name the code that builds the model, as in {option('--model ', 'model=')}net.py."
        return Question([Unknown("--model", None, reason)])
    reason += " Complete the builder below, save it as FILE.py, and give FILE.py:build as the model."
    return Question([Unknown("--model", None, reason, found.builder(shapes))])


def _compare(layout: Layout, path: str, shapes: Mapping[str, Shape], context: LoadContext) -> Nearest | None:
    """Build a layout's model, and compare it with what the file has at `path`. None if it is far off."""
    saved = below(shapes, path)
    for model in layout.variants[0]:
        arguments = {k: v for k, v in model.arguments.items() if k not in ("num_classes", "classifier")}
        for key, template in layout.variable.items():
            if template[0] == [1, "num_classes"] and saved.get(key):
                arguments["num_classes"] = saved[key][0]
        with suppress(SbnconvError):  # Its library may be missing.
            own = shapes_in(library_model(model.spec, context.record).build(arguments))
            ours, theirs = kernels_of(saved).keys(), {k for k, shape in own.items() if shape and shape[1:]}
            if len(ours & theirs) >= _MIN_SHARED * max(len(ours), len(theirs)):
                return Nearest(model.spec, arguments, path, saved, Mismatch.between(saved, own))
            break
    return None


def _blank_modules(owner: str, differing: list[str], shapes: Mapping[str, Shape]) -> list[str]:
    """Write a line for each outermost module whose keys all differ. `shapes` has all of the file's."""
    kept = {path for key in shapes.keys() - set(differing) for path in parents_of(key)}
    modules: dict[str, list[str]] = defaultdict(list)
    for key in differing:
        path = next((path for path in parents_of(key) if path not in kept), key)
        modules[path] += [f"{key[len(path) + 1 :]} {list(shapes[key])}".strip()] if key in shapes else []
    lines = [
        f"{_assignment(owner, path, '...')}  # {listing(held, 8) or 'no weights, as torch.nn.Identity()'}"
        for path, held in list(modules.items())[:_MAX_MODULES]
    ]
    return lines + [f"...  # and {len(modules) - _MAX_MODULES} more"] * (len(modules) > _MAX_MODULES)


def _assignment(owner: str, path: str, value: str) -> str:
    if all(name.isidentifier() for name in path.split(".")):
        return f"{owner}.{path} = {value}"
    return f"{owner}.set_submodule({path!r}, {value})"
