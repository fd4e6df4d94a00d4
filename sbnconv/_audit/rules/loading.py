"""What stands between the file and a loaded model."""

from sbnconv._audit.facts import Facts
from sbnconv._audit.options import AuditOptions
from sbnconv._audit.rules.registry import Results, Violation, names, rule
from sbnconv._audit.rules.remedies import Remedy, rewrite_command
from sbnconv._checkpoint import COMPILED_CHILD, REBUILDER_NAMES, dtypes
from sbnconv._layers import prefix_remover
from sbnconv._model import UnloadableWeights
from sbnconv._report import Note
from sbnconv._source import AUTO
from sbnconv._text import count

_NOT_IN_TORCHS_LIST = (
    "torch.tensor.",
    "torch.nn.parameter.Uninitialized",
    "._rebuild_from_type",
    "._rebuild_sparse_csr_tensor",
    "._rebuild_xla_tensor",
)
# What `torch.load` allows with `weights_only=True`.
_DATA_NAMES = frozenset(
    {
        *(
            n
            for n in REBUILDER_NAMES
            if not n.startswith(_NOT_IN_TORCHS_LIST) and not n.endswith(_NOT_IN_TORCHS_LIST)
        ),
        *(f"torch.{name}" for name in (*dtypes.BY_NAME, "Size", "Tensor", "device")),
        *(f"torch.per_{what}_{how}" for what in ("tensor", "channel") for how in ("affine", "symmetric")),
        *(f"builtins.{name}" for name in ("set", "bytearray", "complex")),
        *("collections.OrderedDict", "collections.Counter", "_codecs.encode"),
        *("torch.per_channel_affine_float_qparams", "torch.serialization._get_layout"),
    }
)
_UNSAFE_LOADERS: dict[str | None, str] = {
    "pickle.load": "pickle.load",
    "torch.load": "torch.load with weights_only=False",
}


@rule("error")
def model_mismatch(facts: Facts, _: AuditOptions) -> Results:
    """With `--model`: missing, unexpected and misshapen keys.

    The model is built and the weights are really loaded into it, so its own migrations of old keys apply.
    A strict load would fail, and `strict=False` would leave the missing weights at their random start. If
    a prefix would make the keys fit, the remedy names it. Wrapper prefixes are set aside: `wrapper-prefix`
    reports those.
    """
    spec, model = facts.source.model, facts.model
    if spec is None:
        return
    is_damaged = facts.scan.damaged or any(entry.tensor.device == "meta" for entry in facts.tensors)
    if model is None and isinstance(facts.run_failure, UnloadableWeights) and is_damaged:
        reason = str(facts.run_failure).removeprefix(f"{facts.path}: ")
        message = f"The weights cannot be loaded into {spec}: {reason}"
        yield Violation([facts.weights[0].name], message, Remedy("Repair the file first."))
    if model is None:
        return
    yield from model.notes
    key = model.contents and model.contents.key
    weights = f"The weights in {key}" if key else "The weights"
    name = model.architecture or ("their model" if spec == AUTO else spec)
    if mismatch := model.mismatch:
        message = f"{weights} do not fit {name}, so a strict load fails: {mismatch.summary}."
        yield Violation(list(mismatch.keys), message, Remedy(mismatch.remedy))
    else:
        yield Note("weights-fit", f"{weights} fit {name}.")


@rule("info")
def wrapper_prefix(facts: Facts, _: AuditOptions) -> Results:
    """Keys that start with `module.` or hold `_orig_mod.`.

    The model was saved inside DataParallel, DDP or `torch.compile`. A strict load into the bare model fails,
    and `strict=False` loads nothing without a word. `--model` sets these prefixes aside by itself.

    `module.` counts only if every key has it. Otherwise it is a real child.
    """
    for weights in facts.weights:
        if not (weights.kind == "state_dict" or weights.wrappers):
            continue
        if not any("module." in entry.name or COMPILED_CHILD in entry.name for entry in weights.entries):
            continue
        keys = {entry: weights.key(entry.name) for entry in weights.entries}
        unwrapped = prefix_remover(keys.values())
        wrapped = [entry for entry, key in keys.items() if unwrapped(key) != key]
        if not wrapped:
            continue
        command = rewrite_command(facts, ".bare", "--strip-prefix")
        yield Violation(
            names(wrapped),
            f"With a wrapper's prefix, {count(len(wrapped), 'key')} will not load into the bare model.",
            Remedy(
                "Take it off:" if command else "Save the state_dict of the model inside the wrapper.", command
            ),
        )


@rule("info")
def needs_trust(facts: Facts, _: AuditOptions) -> Results:
    """The names that loading the file would import.

    Unpickling can run any code, so `torch.load` refuses these names unless it has `weights_only=False` or
    is told that they are safe. `audit` and `convert` run none of them. `export` accepts the module classes
    of torch.nn, sbnconv, torchvision and timm, and needs `--trust` for anything else.

    The list is for you to read. A short one does not prove that a file is safe.
    """
    if facts.format is None:
        return
    if facts.format.program:
        message = "It is a program, and loading it runs the code inside."
        yield Violation(
            [""],
            message,
            Remedy("Load it only if you trust its source. `sbnconv export` needs --trust for it."),
        )
        return
    imports = {name: where for name, where in facts.imports.items() if name not in _DATA_NAMES}
    if imports:
        # The least familiar first, since a terminal shows only the start.
        ordered = sorted(imports, key=lambda name: (name.startswith("torch.nn."), name))
        if loader := _UNSAFE_LOADERS.get(facts.format.loader):
            advice = f"Only if you trust its source, use {loader}."
        else:
            advice = "Load it only if you trust its source."
        yield Violation(
            list(dict.fromkeys(imports[name] for name in ordered)),
            f"Loading it imports {count(len(ordered), 'name')} beyond plain data: {', '.join(ordered)}.",
            Remedy(advice),
        )
