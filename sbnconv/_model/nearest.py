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
from sbnconv._layers import Contents
from sbnconv._model.libraries import library_model
from sbnconv._model.mismatch import FOLDED, Mismatch
from sbnconv._model.recognition import Candidate, Part, Recognition
from sbnconv._model.recognition.index import Layout, similar_layouts
from sbnconv._model.recognition.keys import Shape, model_shapes, parents_of, shapes_of
from sbnconv._model.recognition.record import Record
from sbnconv._model.weights import key_option, shapes_in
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
    """A library's model, how the `shapes` that a file has under `path` differ from its own, and how much."""

    candidate: Candidate
    path: str
    shapes: Mapping[str, Shape]
    mismatch: Mismatch

    @property
    def distance(self) -> tuple[int, float, bool]:
        """How many parameters differ, and then by what factors the shapes do. torchvision wins a tie."""
        keys = [key for key in (*self.mismatch.missing, *self.mismatch.unexpected) if ".running_" not in key]
        pairs = (pair for shapes in self.mismatch.misshapen.values() for pair in zip(*shapes, strict=False))
        factors = sum(abs(math.log(max(saved, 1) / max(own, 1))) for saved, own in pairs)
        return len(keys), factors, self.candidate.library != "torchvision"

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
        if rest := Mismatch(
            [k for k in mismatch.missing if k.rpartition(".")[0] not in lost], mismatch.unexpected
        ):
            yield rest.summary, _modules("model", rest.keys, self.shapes)

    def builder(self, shapes: Mapping[str, Shape]) -> str:
        """Write a file that builds a model of these `shapes`, with `...` where they say too little."""
        library, name, path = self.candidate.library, self.candidate.name, self.path
        function = "timm.create_model" if library == "timm" else "torchvision.models.get_model"
        words = [f'"{name}"', *(f"{key}={value!r}" for key, value in self.candidate.arguments.items())]
        body = [f"model = {function}({', '.join(words)})", *(x for _, lines in self.changes() for x in lines)]
        source = ["import torch", f"import {library}", "", ""]
        if path:
            lines = [
                "super().__init__()",
                *(_assignment("self", each, "torch.nn.Module()") for each in parents_of(path)),
            ]
            lines += [_assignment("self", path, "model")]
            lines += _modules("self", [key for key in shapes if not key.startswith(f"{path}.")], shapes)
            source += ["class Whole(torch.nn.Module):", "    def __init__(self, model):"]
            source += [
                *(f"        {line}" for line in lines),
                "",
                "    def forward(self, x):",
                "        ...",
                "",
                "",
            ]
        body.append("return Whole(model)" if path else "return model")
        return "\n".join(map(printable, [*source, "def build():", *(f"    {line}" for line in body)]))


def question(contents: Contents, record: Record, part: Recognition | Part | None) -> SbnconvError:
    """Ask for the model, saying what is known of it."""
    shapes, found = model_shapes(shapes_of(contents.weights)), None
    if isinstance(part, Part):
        reason = f"The file holds {part.summary}. Keys cannot show what the rest does."
        if not part.match.is_renamed:
            found = _compare(part.match.layout, part.match.path, shapes, record)
            if part.match.path:
                reason += f" For that part alone, pass {key_option(contents.weights, part.match.path)}."
    elif contents.checkpoint.may_be_incomplete:
        reason = f"The keys and shapes are not those of any library model. {MISSING_RANK}"
    else:
        compared = (_compare(*place, shapes, record) for place in similar_layouts(shapes)[:_MAX_BUILT])
        found = min(filter(None, compared), key=lambda each: each.distance, default=None)
        reason = "The file holds weights alone, and no torchvision or timm model with BatchNorm fits them."
        if found and found.mismatch.looks_folded(found.shapes):
            return SbnconvError(f"it holds the kernels of {found.candidate.spec}. {FOLDED}")
        if found and (changes := "; ".join(text for text, _ in found.changes())):
            under = f" under {found.path}" if found.path else ""
            reason = f"No library model fits. The nearest is {found.candidate.spec}{under}, but {changes}."
    if not found:
        reason += f" Name the code that builds the model, as in {option('--model ', 'model=')}net.py."
        return Question([Unknown("--model", None, reason)])
    reason += " Complete the builder below, save it as FILE.py, and give FILE.py:build as the model."
    return Question([Unknown("--model", None, reason, found.builder(shapes))])


def _compare(layout: Layout, path: str, shapes: Mapping[str, Shape], record: Record) -> Nearest | None:
    """Build a layout's model, and compare it with what the file has at `path`. None if it is far off."""
    prefix = f"{path}." if path else ""
    saved = {key.removeprefix(prefix): shape for key, shape in shapes.items() if key.startswith(prefix)}
    for model in layout.variants[0]:
        arguments = {k: v for k, v in model.arguments.items() if k not in ("num_classes", "classifier")}
        for key, template in layout.variable.items():
            if template[0] == [1, "num_classes"] and saved.get(key):
                arguments["num_classes"] = saved[key][0]
        candidate = Candidate(model.spec, arguments)
        with suppress(SbnconvError):  # Its library may be missing.
            own = shapes_in(library_model(candidate.library, candidate.name, record).build(arguments))
            ours, theirs = (
                {key for key, shape in each.items() if shape and shape[1:]} for each in (saved, own)
            )
            is_near = len(ours & theirs) >= _MIN_SHARED * max(len(ours), len(theirs))
            wrong = {
                key: (saved[key], each) for key, each in own.items() if each and saved.get(key, each) != each
            }
            mismatch = Mismatch([k for k in own if k not in saved], [k for k in saved if k not in own], wrong)
            return Nearest(candidate, path, saved, mismatch) if is_near else None
    return None


def _modules(owner: str, differing: list[str], shapes: Mapping[str, Shape]) -> list[str]:
    """Write a line for each outermost module whose keys all differ. `shapes` has all of the file's."""
    kept = {path for key in shapes.keys() - set(differing) for path in parents_of(key)}
    modules: dict[str, dict[str, Shape]] = defaultdict(dict)
    for key in differing:
        path = next((path for path in parents_of(key) if path not in kept), key)
        modules[path] |= {key[len(path) + 1 :]: shapes[key]} if key in shapes else {}
    lines = []
    for path, own in list(modules.items())[:_MAX_MODULES]:
        held = listing((f"{key} {list(shape)}".strip() for key, shape in own.items()), 6)
        lines.append(
            f"{_assignment(owner, path, _head(own))}  # {held or 'no weights, as torch.nn.Identity()'}"
        )
    return lines + [f"...  # and {len(modules) - _MAX_MODULES} more"] * (len(modules) > _MAX_MODULES)


def _head(shapes: Mapping[str, Shape]) -> str:
    """Write the Linear, or the Sequential with Linear layers, that has these keys. Otherwise `...`."""
    linear = {
        key[:-7]: f"torch.nn.Linear({shape[1]}, {shape[0]}, bias={f'{key[:-6]}bias' in shapes})"
        for key, shape in shapes.items()
        if key.endswith("weight") and len(shape) == 2
    }
    if linear and linear.keys() <= set(map(str, range(_MAX_MODULES))):
        layers = (linear.get(str(index), "...") for index in range(max(map(int, linear)) + 1))
        return f"torch.nn.Sequential({', '.join(layers)})"
    return linear.get("", "...")


def _assignment(owner: str, path: str, value: str) -> str:
    if all(name.isidentifier() for name in path.split(".")):
        return f"{owner}.{path} = {value}"
    return f"{owner}.set_submodule({path!r}, {value})"
