"""How a file's weights differ from a model's, and what to do about it."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from sbnconv._errors import SbnconvError
from sbnconv._model.recognition.keys import Shape, parents_of
from sbnconv._question import Unknown
from sbnconv._text import count, join_path, listing

FOLDED = (
    "These weights were already folded: their BatchNorm layers have gone into the kernels and biases. Use "
    "the checkpoint from before that, or name a model that is built in the folded form."
)


class UnloadableWeights(SbnconvError):
    """The file's tensors cannot be read, or the model raised an error on being given them."""


@dataclass
class Mismatch:
    """The keys that do not fit. It is false if there are none.

    Attributes:
        missing: The model's keys that the file lacks.
        unexpected: The file's keys that the model lacks.
        misshapen: The file's shape and the model's, by the file's key.
        path: Where the weights are in the file.
        cause: Why they differ and what to do, if that is known.
        suspects: The arguments that could be the cause.
    """

    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    misshapen: dict[str, tuple[Shape, Shape]] = field(default_factory=dict)
    path: str = ""
    cause: str = ""
    suspects: list[Unknown] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.missing or self.unexpected or self.misshapen)

    @property
    def keys(self) -> list[str]:
        """Every key that does not fit, as a path in the file."""
        return [join_path(self.path, key) for key in (*self.missing, *self.unexpected, *self.misshapen)]

    @property
    def summary(self) -> str:
        shapes = [f"{key} is {list(has)}, not {list(wants)}" for key, (has, wants) in self.misshapen.items()]
        groups = {"missing": self.missing, "unexpected": self.unexpected, "misshapen": shapes}
        return "; ".join(
            f"{count(len(keys), f'{label} key')} ({listing(keys, 2)})"
            for label, keys in groups.items()
            if keys
        )

    @property
    def remedy(self) -> str:
        return self.cause or "Check that this is the model that was trained, with the same arguments."

    def looks_folded(self, saved: Mapping[str, Shape]) -> bool:
        """Whether whole BatchNorm layers are absent, and the `saved` kernels have the biases of folding."""
        layers = [key.removesuffix("running_mean") for key in self.missing if key.endswith("running_mean")]
        are_renamed = any(key.endswith("running_mean") for key in self.unexpected)
        if not layers or are_renamed or any(f"{layer}weight" in saved for layer in layers):
            return False
        kernels = [key.removesuffix("weight") for key, shape in saved.items() if len(shape) > 2]
        return sum(f"{kernel}bias" in saved for kernel in kernels) > len(kernels) / 2


def extra_prefix(longer: Collection[str], shorter: Collection[str]) -> str | None:
    """Find the prefix whose removal turns most of the `longer` keys into `shorter` ones."""
    wanted = set(shorter)
    hits = Counter(path for key in longer for path in parents_of(key) if key[len(path) + 1 :] in wanted)
    return next((path for path, number in hits.most_common(1) if number > len(longer) / 2), None)
