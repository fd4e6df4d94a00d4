"""Where the tensors are."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from sbnconv._audit.facts import Entry, Facts, OptimizerFacts, TensorGroup, WeightFacts
from sbnconv._audit.options import AuditOptions
from sbnconv._audit.rules.registry import Results, Violation, by_device, names, rule, verb, within
from sbnconv._audit.rules.remedies import Remedy, rewrite_command
from sbnconv._checkpoint import HOST_SCALARS, belongs_on_cpu, parse_device
from sbnconv._errors import SbnconvError
from sbnconv._layers import ROLES
from sbnconv._report import Note
from sbnconv._text import count

_COPIED_ON_LOAD = "load_state_dict hides this by copying, so look at the script that saved it."


@rule("error")
def mixed_devices(facts: Facts, _: AuditOptions) -> Results:
    """One set of weights on both the CPU and an accelerator, or one layer split.

    Forward fails with "Expected all tensors to be on the same device". The usual cause is a layer added after
    `.to(device)`. Whole layers on several accelerators may be meant, and are only a warning. An EMA copy may
    be on the CPU.
    """
    for weights in facts.weights:
        # Nothing says that a bare collection of tensors is ever used together.
        together = weights.kind != "tensors" or all(entry.tensor.is_parameter for entry in weights.entries)
        for group in weights.groups if together and len(weights.devices) > 1 else ():
            everywhere = _minority(group.entries, _device)
            if not everywhere:
                continue
            strays = _split_apart(group)
            whole_layers, strays = not strays, strays or everywhere
            apart = set(strays)
            rest = [entry for entry in group.entries if entry not in apart]
            home = Counter(map(_device, rest)).most_common(1)[0][0]
            consequence = (
                "Unless forward moves its activations between them, it fails."
                if whole_layers
                else "The model fails in forward, and under DataParallel or DDP."
            )
            yield Violation(
                names(strays),
                f"The weights{within(weights)} are split: {by_device(strays)}, against {by_device(rest)}. "
                + (consequence if weights.kind == "model" else f"{consequence} {_COPIED_ON_LOAD}"),
                _move(facts, home, "after the last layer is added or replaced"),
                severity="warning" if whole_layers else None,
            )


@rule("error")
def unexpected_device(facts: Facts, options: AuditOptions) -> Results:
    """Weights that are not on `--expect-device`, or not on their DataParallel's first device.

    `--expect-device cuda` accepts any CUDA device, and `cuda:1` only that one. An EMA copy may be on the CPU,
    unless `--key` picks it. safetensors and ONNX files record no device.
    """
    expected = options.expected_device
    if expected and not facts.records_devices:
        yield Note("no-devices", "The format records no device, so --expect-device had nothing to check.")
    for weights in facts.weights if facts.records_devices else ():
        strays = [
            entry
            for group in (weights.groups if expected else ())
            for entry in group.entries
            if expected not in (_device(entry), _device_type(entry))
            and not (group.is_copy and _device(entry) == "cpu")
        ]
        if expected and strays:
            yield Violation(
                names(strays),
                f"The weights{within(weights)} should be on {expected}, but have {by_device(strays)}.",
                _move(facts, expected, "before saving"),
            )
        reported = set(strays)
        if weights.home_devices and options.applies("mixed-devices"):
            reported.update(entry for group in weights.groups for entry in _split_apart(group))
        for home, strays in _away_from_their_wrappers(weights).items():
            if reported.issuperset(strays):
                continue
            yield Violation(
                names(strays),
                f"DataParallel needs its module on {home}, but it has {by_device(strays)}. Forward fails "
                f'with "found one of them on device: {_device(strays[0])}".',
                _move(facts, home, "before wrapping it"),
            )


@rule("error")
def meta_tensor(facts: Facts, _: AuditOptions) -> Results:
    """Weights that have a shape but no data.

    The model was built on the meta device or partly offloaded, so these values are not in the file. Loading
    fails with "Cannot copy out of meta tensor".
    """
    for weights in facts.weights:
        if empty := [entry for entry in weights.entries if _device(entry) == "meta"]:
            yield Violation(
                names(empty),
                f"{count(len(empty), 'tensor')}{within(weights)} {verb(empty, 'is', 'are')} on the meta "
                'device, with no data. Loading or moving them fails with "Cannot copy out of meta tensor".',
                Remedy(
                    "Give the model real weights before saving it. "
                    "Without assign, loading leaves them empty:",
                    "model.load_state_dict(real_weights, assign=True)",
                ),
            )


@rule("info")
def saved_on_accelerator(facts: Facts, _: AuditOptions) -> Results:
    """A file that needs `map_location` on a machine without that device.

    `torch.load` puts each tensor back on the device that it was saved from. This is normal.
    """
    entries = [entry for entry in facts.tensors if entry.tensor.device != "cpu" and entry.is_placed]
    if facts.format is None or not entries:
        return
    loader = facts.format.loader
    takes_map_location = loader not in ("pickle.load", "torch.export.load")
    if loader == "torch.jit.load" and facts.format.is_gzipped:
        remedy = Remedy("Pass map_location='cpu' to torch.jit.load.")
    elif loader == "torch.jit.load":
        remedy = Remedy("Load it onto the CPU:", f"torch.jit.load({str(facts.path)!r}, map_location='cpu')")
    elif command := rewrite_command(facts, ".cpu", "--device", "cpu"):
        other_way = ", or pass map_location='cpu' to torch.load" if takes_map_location else ""
        remedy = Remedy(f"Save a copy that loads anywhere{other_way}:", command)
    elif takes_map_location:
        remedy = Remedy(f"Pass map_location='cpu' to {loader or 'whatever loads it'}.")
    else:
        remedy = Remedy("Move the model to the CPU, and save it again.")
    need = "needs map_location" if takes_map_location else "cannot be loaded"
    yield Violation(names(entries), f"With {by_device(entries)}, it {need} on a CPU-only machine.", remedy)


@rule("warning")
def optimizer_placement(facts: Facts, _: AuditOptions) -> Results:
    """Optimizer state that is apart from its parameters, or split between devices.

    `optimizer.step()` fails. The usual cause is a model that was moved after the optimizer made or loaded its
    state. Tensors count at any depth, and in `param_groups`. Scalars such as Adam's `step` belong on the CPU.
    A run that offloads its optimizer can ignore this rule.
    """
    if not facts.optimizers:
        return
    homes: dict[tuple[int, ...] | None, set[str]] = {}
    for weights in facts.weights:
        for entry in (entry for group in weights.groups if not group.is_copy for entry in group.entries):
            for shape in (entry.tensor.shape, None):
                homes.setdefault(shape, set()).add(_device(entry))
    for optimizer in facts.optimizers:
        if strays := _misplaced_state(optimizer, homes):
            yield Violation(
                names(strays),
                f"{optimizer.name or 'The optimizer'} has {by_device(strays)}, apart from the parameters or "
                "the rest of the state. Used like that, step() fails.",
                Remedy("Move the model before making the optimizer. Loading moves only what is in `state`.")
                if set(strays) & set(optimizer.extras)
                else Remedy(
                    "Move the model first. Loading the state then puts it beside the parameters:",
                    "optimizer.load_state_dict(optimizer.state_dict())",
                ),
            )


def _move(facts: Facts, device: str, when: str) -> Remedy:
    call = f"model.to({device!r})"
    with suppress(SbnconvError):  # A file may name a device that convert does not know.
        if command := rewrite_command(facts, ".moved", "--device", parse_device(device)):
            return Remedy(f"Call {call} {when}. To repair this file:", command)
    return Remedy(f"Move the model {when}:", call)


def _misplaced_state(optimizer: OptimizerFacts, homes: dict[tuple[int, ...] | None, set[str]]) -> list[Entry]:
    strays: list[Entry] = []
    unmatched: list[Entry] = []
    for state, parameter_device in (*optimizer.states, (optimizer.extras, None)):
        entries = [entry for entry in state if _must_follow_parameters(entry)]
        away = []
        for entry in entries:
            home = {parameter_device} if parameter_device else homes.get(entry.tensor.shape, homes.get(None))
            # Scripts copy the weights to the CPU for saving and leave the state. Loading reunites them.
            if home is None or (home == {"cpu"} and not parameter_device):
                unmatched.append(entry)
            elif _device(entry) not in home:
                away.append(entry)
        strays += away or _minority(entries, _device)
    return _minority(unmatched, _device_type) or strays


def _must_follow_parameters(entry: Entry) -> bool:
    is_number = not entry.tensor.shape or not HOST_SCALARS.isdisjoint(entry.name.split(".")[-2:])
    return entry.is_placed and not (is_number or belongs_on_cpu(entry.name, entry.tensor))


def _device(entry: Entry) -> str:
    return entry.tensor.device


def _device_type(entry: Entry) -> str:
    return entry.tensor.device.partition(":")[0]


def _minority(entries: list[Entry], place_of: Callable[[Entry], str]) -> list[Entry]:
    """Those that are not where most are. In a tie, the CPU is where something was left behind."""
    counts = Counter(map(place_of, entries))
    home = max(counts, key=lambda place: (counts[place], place != "cpu"), default=None)
    return [entry for entry in entries if place_of(entry) != home]


def _split_apart(group: TensorGroup) -> list[Entry]:
    """Those that no forward could be meant for: on another type of device, or away from their own layer."""
    return _minority(group.entries, _device_type) or _split_from_their_layers(group.entries)


def _split_from_their_layers(entries: list[Entry]) -> list[Entry]:
    layers: dict[str, list[Entry]] = {}
    for entry in entries:
        if entry.leaf in ROLES:
            layers.setdefault(entry.owner, []).append(entry)
    return [stray for members in layers.values() for stray in _minority(members, _device)]


def _away_from_their_wrappers(weights: WeightFacts) -> dict[str, list[Entry]]:
    strays: dict[str, list[Entry]] = {}
    for entry in weights.entries if weights.home_devices else ():
        # The innermost wrapper, which calls what it holds `module`.
        path, home = f".{entry.name}", None
        while home is None and ".module." in path:
            path = path.rpartition(".module.")[0] + "."
            home = weights.home_devices.get(path[1:-1])
        if home and entry.is_placed and _device(entry) != home:
            strays.setdefault(home, []).append(entry)
    return strays
