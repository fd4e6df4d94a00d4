"""What stands between the file and a loaded model."""

import re

from sbnconv._audit.facts import Facts, WeightFacts
from sbnconv._audit.rules.registry import Results, Violation, file_rule, rule
from sbnconv._audit.rules.remedies import convert_command
from sbnconv._checkpoint import COMPILED_CHILD, REBUILDER_NAMES, dtypes
from sbnconv._layers import class_name, wrapper_of
from sbnconv._report import Note
from sbnconv._source import AUTO
from sbnconv._text import count

_NOT_IN_TORCHS_LIST = re.compile(
    r"^torch\.tensor\.|Uninitialized|_rebuild_(from_type|sparse_csr_tensor|xla_tensor)$"
)
# What `torch.load` allows with `weights_only=True`.
_DATA_NAMES = frozenset(
    {
        *(name for name in REBUILDER_NAMES if not _NOT_IN_TORCHS_LIST.search(name)),
        *(f"torch.{name}" for name in (*dtypes.BY_NAME, "Size", "Tensor", "device")),
        *(f"torch.per_{what}_{how}" for what in ("tensor", "channel") for how in ("affine", "symmetric")),
        *(f"builtins.{name}" for name in ("set", "bytearray", "complex")),
        *("collections.OrderedDict", "collections.Counter", "_codecs.encode"),
        *("torch.per_channel_affine_float_qparams", "torch.serialization._get_layout"),
    }
)


@file_rule("error", needs="model", fatal=True)
def model_mismatch(facts: Facts) -> Results:
    """With `--model`: missing, unexpected and misshapen keys.

    The model is built and the weights are really loaded into it, so its own migrations of old keys apply.
    A strict load would fail, and `strict=False` would leave the missing weights at their random start. If
    a prefix would make the keys fit, the remedy names it. Wrapper prefixes are set aside: `wrapper-prefix`
    reports those.
    """
    spec, model = facts.source.model, facts.model
    if spec is None or model is None:
        return
    yield from model.notes
    key = model.contents and model.contents.key
    weights = f"The weights in {key}" if key else "The weights"
    name = model.architecture or ("their model" if spec == AUTO else spec)
    if mismatch := model.mismatch:
        message = f"{weights} do not fit {name}, so a strict load fails: {mismatch.summary}."
        yield Violation(mismatch.keys, message, mismatch.remedy)
    else:
        yield Note("weights-fit", f"{weights} fit {name}.")


@rule("info")
def wrapper_prefix(weights: WeightFacts, facts: Facts) -> Results:
    """Keys that start with `module.` or hold `_orig_mod.`.

    The model was saved inside DataParallel, DDP or `torch.compile`. A strict load into the bare model fails,
    and `strict=False` loads nothing without a word. `--model` sets these prefixes aside by itself.

    `module.` counts only if every key has it. Otherwise it is a real child.
    """
    if not any("module." in entry.name or COMPILED_CHILD in entry.name for entry in weights.entries):
        return
    has_wrapper = any(wrapper_of(class_name(each.module)) for each in weights.modules)
    if not (has_wrapper or weights.kind == "state_dict"):
        return
    keys = weights.bare_keys(weights.entries)
    if wrapped := [entry for entry, key in keys.items() if key != weights.key(entry.name)]:
        message = f"With a wrapper's prefix, {count(len(wrapped), 'key')} will not load into the bare model."
        command = convert_command(facts, ".bare", "--to", "same", "--strip-prefix")
        advice = "Take it off:" if command else "Save the state_dict of the model inside the wrapper."
        yield Violation(wrapped, message, advice, command)


@file_rule("info")
def needs_trust(facts: Facts) -> Results:
    """The names that loading the file would import.

    Unpickling can run any code, so `torch.load` refuses these names unless it has `weights_only=False` or
    is told that they are safe. `audit` and `convert` run none of them. `export` accepts the module classes
    of torch.nn, sbnconv, torchvision and timm, and needs `--trust` for anything else.

    The list is for you to read. A short one does not prove that a file is safe.
    """
    if facts.contents is None:
        return
    checkpoint, advice = facts.contents.checkpoint, "Load it only if you trust its source."
    if checkpoint.format.program:
        message = "It is a program, and loading it runs the code inside."
        yield Violation([""], message, f"{advice} `sbnconv export` needs --trust for it.")
    elif imports := checkpoint.inventory.imports.keys() - _DATA_NAMES:
        # The least familiar first, since a terminal shows only the start.
        ordered = sorted(imports, key=lambda name: (name.startswith("torch.nn."), name))
        message = f"Loading it imports {count(len(ordered), 'name')} beyond plain data: {', '.join(ordered)}."
        if checkpoint.format.loader == "torch.load":
            advice += " torch.load needs weights_only=False."
        yield Violation([checkpoint.inventory.imports[name] for name in ordered], message, advice)
