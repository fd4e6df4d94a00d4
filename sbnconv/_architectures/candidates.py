"""A model with its arguments, as a command line would name it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from sbnconv._architectures.index import LibraryModel
from sbnconv._architectures.matching import Match
from sbnconv._report import Architecture
from sbnconv._text import shell_word


@dataclass(frozen=True)
class Candidate:
    """`spec` is what `--model` takes, and `arguments` are those that differ from its defaults."""

    spec: str
    arguments: Mapping[str, object] = field(default_factory=dict)

    def __str__(self) -> str:
        return str(Architecture(self.spec, dict(self.arguments)))

    @property
    def library(self) -> str:
        return self.spec.partition(":")[0]

    @property
    def name(self) -> str:
        return self.spec.rpartition(":")[2]

    @property
    def flags(self) -> str:
        """`--model timm:resnet18 --model-arg num_classes=10`, quoted for a shell."""
        words = ["--model", self.spec]
        for name, value in self.arguments.items():
            words += ["--model-arg", f"{name}={value!r}"]
        return " ".join(shell_word(word) for word in words)

    @property
    def is_headless(self) -> bool:
        return self.arguments.get("num_classes") == 0 or "classifier" in self.arguments

    @property
    def is_altered(self) -> bool:
        """Whether layers are replaced after building, since torchvision has no such argument."""
        altered = {"in_chans", "aux_classes"} & self.arguments.keys()
        return self.library == "torchvision" and (bool(altered) or self.is_headless)


def variants_of(match: Match) -> list[list[Candidate]]:
    """The models that have these keys and shapes, in groups that compute the same, the likeliest first."""
    groups = [[_candidate(model, match.values) for model in twins] for twins in match.layout.variants]
    return [sorted(twins, key=lambda candidate: candidate.is_altered) for twins in groups]


def _candidate(model: LibraryModel, values: Mapping[str, int]) -> Candidate:
    defaults = dict(model.defaults)
    if "num_classes" in values:  # auxiliary heads follow the main one
        defaults["aux_classes"] = values["num_classes"]
    changed = {name: value for name, value in values.items() if value != defaults.get(name)}
    return Candidate(model.spec, dict(sorted((changed | model.arguments).items(), reverse=True)))
