"""Where the tensors are."""

from collections import Counter
from contextlib import suppress

from sbnconv._audit.facts import Entry, Facts, OptimizerFacts, TensorGroup, WeightFacts
from sbnconv._audit.rules.registry import Results, Violation, by_device, file_rule, rule, subject, within
from sbnconv._audit.rules.remedies import Remedy, convert_command
from sbnconv._checkpoint import HOST_SCALARS, belongs_on_cpu, parse_device
from sbnconv._errors import SbnconvError
from sbnconv._layers import ROLES, home_device
from sbnconv._report import Note


@rule("error", fatal=True)
def mixed_devices(weights: WeightFacts, facts: Facts) -> Results:
    """One set of weights on both the CPU and an accelerator, or one layer split.

    Forward fails with "Expected all tensors to be on the same device". The usual cause is a layer added after
    `.to(device)`. Whole layers on several accelerators may be meant, and are only a warning. An EMA copy may
    be on the CPU.
    """
    # Nothing says that a bare collection of tensors is ever used together.
    together = weights.kind != "tensors" or all(entry.tensor.is_parameter for entry in weights.entries)
    if not together or len({entry.device for entry in weights.entries}) < 2:
        return
    for group in weights.groups:
        broken = _split_apart(group)
        if not (strays := dict.fromkeys(broken or _minority(group.entries))):
            continue
        rest = [entry for entry in group.entries if entry not in strays]
        message = f"The weights{within(weights)} are split: {by_device(strays)}, against {by_device(rest)}."
        if broken:
            message += " The model fails in forward, and under DataParallel or DDP."
        else:
            message += " Unless forward moves its activations between them, it fails."
        if weights.kind != "model":
            message += " load_state_dict hides this by copying, so look at the script that saved it."
        home = Counter(entry.device for entry in rest).most_common(1)[0][0]
        remedy = _move(facts, home, "after the last layer is added or replaced")
        yield Violation(strays, message, *remedy, severity=None if broken else "warning")


@rule("error")
def unexpected_device(weights: WeightFacts, facts: Facts) -> Results:
    """Weights that are not on `--expect-device`, or not on their DataParallel's first device.

    `--expect-device cuda` accepts any CUDA device, and `cuda:1` only that one. An EMA copy may be on the CPU,
    unless `--key` picks it. safetensors and ONNX files record no device.
    """
    expected = facts.options.expected_device
    reported = []
    if expected and not facts.records_devices:
        yield Note("no-devices", "The format records no device, so --expect-device had nothing to check.")
    elif expected and (reported := _away_from(expected, weights)):
        message = f"The weights{within(weights)} should be on {expected}, but have {by_device(reported)}."
        yield Violation(reported, message, *_move(facts, expected, "before saving"))
    for home, strays in _away_from_their_wrappers(weights).items():
        unreported = set(strays).difference(reported)
        if "mixed-devices" not in facts.options.ignored_rules:
            unreported = unreported.difference(*map(_split_apart, weights.groups))
        if unreported:
            message = (
                f"DataParallel needs its module on {home}, but it has {by_device(strays)}. Forward fails "
                f'with "found one of them on device: {strays[0].device}".'
            )
            yield Violation(strays, message, *_move(facts, home, "before wrapping it"))


@rule("error", fatal=True)
def meta_tensor(weights: WeightFacts, _: Facts) -> Results:
    """Weights that have a shape but no data.

    The model was built on the meta device or partly offloaded, so these values are not in the file. Loading
    fails with "Cannot copy out of meta tensor".
    """
    if empty := [entry for entry in weights.entries if entry.device == "meta"]:
        yield Violation(
            empty,
            f"{subject(empty, weights, 'is', 'tensor')} on the meta device, with no data. Loading or moving "
            'them fails with "Cannot copy out of meta tensor".',
            "Give the model real weights before saving it. Without assign, loading leaves them empty:",
            "model.load_state_dict(real_weights, assign=True)",
        )


@file_rule("info")
def saved_on_accelerator(facts: Facts) -> Results:
    """A file that needs `map_location` on a machine without that device.

    `torch.load` puts each tensor back on the device that it was saved from. This is normal.
    """
    entries = [entry for entry in facts.tensors if entry.device != "cpu" and entry.is_placed]
    if facts.format is None or not entries:
        return
    loader = facts.format.loader or "whatever loads it"
    if loader in ("pickle.load", "torch.export.load"):
        need, advice = "cannot be loaded", "Load it where the device is, and move it to the CPU."
    else:
        need, advice = "needs map_location", f"Pass map_location='cpu' to {loader}."
    command = convert_command(facts, ".cpu", "--to", "same", "--device", "cpu")
    advice += " Or save a copy that loads anywhere:" if command else ""
    yield Violation(entries, f"With {by_device(entries)}, it {need} on a CPU-only machine.", advice, command)


@file_rule("warning")
def optimizer_placement(facts: Facts) -> Results:
    """Optimizer state that is apart from its parameters, or split between devices.

    `optimizer.step()` fails. The usual cause is a model that was moved after the optimizer made or loaded its
    state. Tensors count at any depth, and in `param_groups`. Scalars such as Adam's `step` belong on the CPU.
    A run that offloads its optimizer can ignore this rule.
    """
    if not facts.optimizers:
        return
    # The devices of the weights of each shape, and under None those of all.
    homes: dict[tuple[int, ...] | None, set[str]] = {}
    for weights in facts.weights:
        for entry in (entry for group in weights.groups if not group.is_copy for entry in group.entries):
            for shape in (entry.tensor.shape, None):
                homes.setdefault(shape, set()).add(entry.device)
    for optimizer in facts.optimizers:
        if not (strays := _misplaced_state(optimizer, homes)):
            continue
        message = (
            f"{optimizer.name or 'The optimizer'} has {by_device(strays)}, apart from the parameters or "
            "the rest of the state. Used like that, step() fails."
        )
        if set(strays) & set(optimizer.extras):
            advice = "Move the model before making the optimizer. Loading moves only what is in `state`."
            yield Violation(strays, message, advice)
        else:
            advice = "Move the model first. Loading the state then puts it beside the parameters:"
            yield Violation(strays, message, advice, "optimizer.load_state_dict(optimizer.state_dict())")


def _move(facts: Facts, device: str, when: str) -> Remedy:
    call = f"model.to({device!r})"
    with suppress(SbnconvError):  # A file may name a device that convert does not know.
        if command := convert_command(facts, ".moved", "--to", "same", "--device", parse_device(device)):
            return f"Call {call} {when}. To repair this file:", command
    return f"Move the model {when}:", call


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
            elif entry.device not in home:
                away.append(entry)
        strays += away or _minority(entries)
    return _minority(unmatched, by_type=True) or strays


def _must_follow_parameters(entry: Entry) -> bool:
    is_number = not entry.tensor.shape or not HOST_SCALARS.isdisjoint(entry.name.split(".")[-2:])
    return entry.is_placed and not (is_number or belongs_on_cpu(entry.name, entry.tensor))


def _minority(entries: list[Entry], *, by_type: bool = False) -> list[Entry]:
    """Find those that are not where most are. In a tie, the CPU is where something was left behind."""
    places = [entry.device.partition(":")[0] if by_type else entry.device for entry in entries]
    counts = Counter(places)
    home = max(counts, key=lambda place: (counts[place], place != "cpu"), default=None)
    return [entry for entry, place in zip(entries, places, strict=True) if place != home]


def _split_apart(group: TensorGroup) -> list[Entry]:
    """Find those that no forward could be meant for: on another type of device, or away from their layer."""
    layers: dict[str, list[Entry]] = {}
    for entry in group.entries:
        if entry.leaf in ROLES:
            layers.setdefault(entry.owner, []).append(entry)
    within_layers = (stray for members in layers.values() for stray in _minority(members))
    return _minority(group.entries, by_type=True) or list(within_layers)


def _away_from(device: str, weights: WeightFacts) -> list[Entry]:
    return [
        entry
        for group in weights.groups
        for entry in group.entries
        if device not in (entry.device, entry.device.partition(":")[0])
        and not (group.is_copy and entry.device == "cpu")
    ]


def _away_from_their_wrappers(weights: WeightFacts) -> dict[str, list[Entry]]:
    """Find the tensors that are not on their DataParallel's first device, by that device."""
    homes = {each.name: home for each in weights.modules if (home := home_device(each.module))}
    strays: dict[str, list[Entry]] = {}
    for entry in weights.entries if homes else ():
        # The innermost wrapper, which calls what it holds `module`.
        path, home = f".{entry.name}", None
        while home is None and ".module." in path:
            path = path.rpartition(".module.")[0] + "."
            home = homes.get(path[1:-1])
        if home and entry.is_placed and entry.device != home:
            strays.setdefault(home, []).append(entry)
    return strays
