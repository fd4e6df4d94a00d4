"""Why weights alone gave no model, and what to do instead."""

from collections.abc import Sequence

from sbnconv._architectures import Candidate, Holding, Part, tensors_of
from sbnconv._caller import option
from sbnconv._checkpoint import WeightSet
from sbnconv._errors import SbnconvError
from sbnconv._layers import prefix_remover
from sbnconv._load.mismatch import FOLDED
from sbnconv._load.witness import Contradiction
from sbnconv._text import join_path, shell_word

# A Python caller has no `--model`, and needs none.
_PASS_THE_MODEL = "Load the weights into your model, and pass that in place of the path."


def unknown(weights: WeightSet) -> SbnconvError:
    if any(key.endswith("running_mean") for key in tensors_of(weights)):
        cause = "their keys and shapes are not those of any torchvision or timm model"
    else:
        cause = "only models with BatchNorm are recognised (these have none, or were already folded)"
    remedy = option(
        "Say how to build it: --model my_models.py for your own code, or a name like "
        "--model torchvision:resnet50.",
        _PASS_THE_MODEL,
    )
    return SbnconvError(f"it holds weights but not the model that they belong to, and {cause}. {remedy}")


def only_a_part(part: Part, weights: WeightSet) -> SbnconvError:
    """The error carries the builder as a note."""
    if part.match.is_folded:
        return SbnconvError(f"it holds {part.summary}. {FOLDED}")
    use = option("in a file, and pass --model FILE.py.", "and load the weights into it.")
    message = f"it holds {part.summary}. Keys cannot show what the rest does, so complete this builder {use}"
    if part.match.holding is Holding.ITSELF and (key := _key_of(part.match.path, weights)):
        message += f" For that part alone, pass {option(f'--key {shell_word(key)}', f'key={key!r}')}."
    error = SbnconvError(message)
    error.add_note(part.builder)
    return error


def undecided(choices: Sequence[Candidate], *, had_data: bool) -> SbnconvError:
    flags = " or ".join(f"`{Candidate(each.spec).flags}`" for each in choices)
    names = " or ".join(each.spec for each in choices)
    remedy = option(f"Run the command again with {flags}.", f"It is {names}. {_PASS_THE_MODEL}")
    if not had_data:
        remedy += f" With {option('--data', 'data=')}, the running statistics may tell them apart."
    return SbnconvError(
        f"the weights fit {len(choices)} models that compute different things, and nothing shows which was "
        f"trained. {remedy}"
    )


def contradicted(candidate: Candidate, contradiction: Contradiction) -> SbnconvError:
    remedy = option(
        "Name the model that was trained with --model (most of timm's take --model-arg act_layer=NAME), or "
        f"go on all the same with {candidate.flags}.",
        _PASS_THE_MODEL,
    )
    return SbnconvError(
        f"it has the keys and shapes of {candidate}, but the running statistics contradict that model: "
        f"{contradiction}. {remedy}"
    )


def _key_of(path: str, weights: WeightSet) -> str | None:
    """The `--key` for the module at `path`, with the prefixes of wrappers that the file has."""
    keys = tensors_of(weights)
    unwrap = prefix_remover(keys)
    for key in keys:
        inside = unwrap(key).removeprefix(path)
        if path and inside.startswith(".") and key.endswith(inside):
            return join_path(weights.name, key.removesuffix(inside))
    return None
