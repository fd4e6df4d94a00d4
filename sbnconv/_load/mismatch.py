"""How a file's weights differ from a model's, and what to do about it."""

from collections import Counter
from dataclasses import dataclass, field

from sbnconv._architectures import Shape
from sbnconv._errors import SbnconvError
from sbnconv._text import count, join_path, listing, shell_word

FOLDED = (
    "These weights were already folded: their BatchNorm layers have gone into the kernels and biases. Use "
    "the checkpoint from before that, or name a --model that builds the folded form."
)
_REPARAMETRISED = ("weight_orig", "weight_g", "weight.original", "weight.original0")


@dataclass(frozen=True)
class Mismatch:
    """`missing` has the model's keys, the others the file's. A misshapen key gives (file's, model's)."""

    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    misshapen: dict[str, tuple[Shape, Shape]] = field(default_factory=dict)
    # Where the weights are in the file.
    path: str = ""
    # The model's BatchNorm layers are gone from the file, and its kernels have biases.
    is_folded: bool = False
    # The flags for a model that has the file's keys and shapes.
    fitting_flags: str = ""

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
        if self.is_folded:
            return FOLDED
        if extra := _common_prefix(self.unexpected, self.missing):
            key = join_path(self.path, extra[:-1])
            return f"The file's keys have the extra prefix `{extra}`: pass --key {shell_word(key)}."
        if lacking := _common_prefix(self.missing, self.unexpected):
            return (
                f"The file's keys lack the prefix `{lacking}`: build only the model's `{lacking[:-1]}` part."
            )
        if any(key.endswith(_REPARAMETRISED) for key in self.unexpected):
            return (
                "It was saved with pruning or a weight norm in place: apply the same when building the model."
            )
        if self.fitting_flags:
            return f"Their keys and shapes are those of {self.fitting_flags}."
        rows = {has[:1] for has, _ in self.misshapen.values()}
        only_rows = all(has and has[1:] == wants[1:] for has, wants in self.misshapen.values())
        if len(rows) == 1 and only_rows and not (self.missing or self.unexpected):
            return f"If that is the classifier, try --model-arg num_classes={rows.pop()[0]}."
        return "Check that this is the architecture that was trained, with the same --model-arg settings."

    def raise_if_any(self, model_name: str) -> None:
        if self:
            raise SbnconvError(f"the weights do not fit {model_name}: {self.summary}. {self.remedy}")


def _common_prefix(longer: list[str], shorter: list[str]) -> str | None:
    """The prefix whose removal turns most of one list of keys into the other."""
    wanted = set(shorter)
    prefixes: Counter[str] = Counter()
    for key in longer:
        for dot, char in enumerate(key):
            if char == "." and key[dot + 1 :] in wanted:
                prefixes[key[: dot + 1]] += 1
    if not prefixes:
        return None
    prefix, hits = prefixes.most_common(1)[0]
    return prefix if hits > min(len(longer), len(shorter)) / 2 else None
