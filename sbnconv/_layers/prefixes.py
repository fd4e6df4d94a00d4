"""The `module.` and `_orig_mod.` that DataParallel, DDP and `torch.compile` put into keys."""

from collections.abc import Callable, Collection

from sbnconv._checkpoint import COMPILED_CHILD, WeightSet, entries_of
from sbnconv._errors import SbnconvError
from sbnconv._layers.wrappers import PARALLEL_CHILD

_PARALLEL = f"{PARALLEL_CHILD}."


def without_compiled(key: str) -> str:
    """`_orig_mod` is never a real child's name, and may stand anywhere: any submodule can be compiled."""
    if COMPILED_CHILD not in key:
        return key
    return ".".join(part for part in key.split(".") if part != COMPILED_CHILD)


def prefix_remover(keys: Collection[str]) -> Callable[[str], str]:
    """What takes the wrappers out of these keys, and out of the module paths that go with them.

    `module.` is a wrapper's only while every key has it. Otherwise it is a real child.
    """
    plain = [without_compiled(key) for key in keys]
    prefix = ""
    while plain and all(key.startswith(_PARALLEL, len(prefix)) for key in plain):
        prefix += _PARALLEL

    def remove(key: str) -> str:
        key = without_compiled(key)
        return "" if prefix.startswith(f"{key}.") else key.removeprefix(prefix)

    return remove


def renamed_keys(keys: Collection[str], remove: Callable[[str], str]) -> dict[str, str]:
    """Each key's new name. Refuses to give two keys one name."""
    owners: dict[str, str] = {}
    for key in keys:
        if owners.setdefault(remove(key), key) != key:
            raise _collision(owners[remove(key)], key)
    return {key: name for name, key in owners.items()}


def strip_prefixes(weights: WeightSet) -> int:
    """Rename a state_dict's keys and `_metadata` in place. Returns how many keys changed."""
    remove = prefix_remover(weights.tensors)
    names = renamed_keys(weights.entries, remove)
    changed = {weights.prefix + old: weights.prefix + new for old, new in names.items() if old != new}
    if not changed:
        # Wrapped and unwrapped copies side by side: saying "nothing to strip" would mislead.
        for key in names:
            if _PARALLEL + key in names:
                raise _collision(_PARALLEL + key, key)
        return 0
    _rename(entries_of(weights.node) or {}, lambda key: changed.get(key, key))

    def rename_module(path: str) -> str:
        if not path.startswith(weights.prefix):
            return path
        return (weights.prefix + remove(path.removeprefix(weights.prefix))).rstrip(".")

    # A wrapper's entry comes before its child's, and so is overwritten by it.
    _rename(weights.metadata or {}, rename_module)
    return len(changed)


def _rename(mapping: dict[object, object], rename: Callable[[str], str]) -> None:
    items = list(mapping.items())
    mapping.clear()
    mapping.update((rename(key) if isinstance(key, str) else key, value) for key, value in items)


def _collision(first: str, second: str) -> SbnconvError:
    return SbnconvError(
        f"without their prefixes the keys {first} and {second} would collide, and one would be lost. "
        "Remove one of them, or pick one model's keys with --key."
    )
