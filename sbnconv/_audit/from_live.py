"""Facts from a live model. Its tensors get the stand-ins that a file's have, so the rules see one thing."""

from collections.abc import Iterable, Iterator

import torch

from sbnconv._audit.facts import Facts
from sbnconv._audit.from_modules import gather_models
from sbnconv._checkpoint import CHUNK, Data, Form, Tensor, dense_tensor, dtypes, span_of
from sbnconv._layers import class_path, find_modules
from sbnconv._report import Note
from sbnconv._torch_compat import private


def gather_live(model: torch.nn.Module) -> Facts:
    # Each tensor is held beside its stand-in, so that its id cannot be given to another.
    known: dict[int, tuple[torch.Tensor, Tensor]] = {}

    def stand_in(value: object) -> Tensor | None:
        if not isinstance(value, torch.Tensor):
            return None
        if id(value) not in known:
            known[id(value)] = value, _describe(value)
            known[id(value)][1].is_parameter = isinstance(value, torch.nn.Parameter)
        return known[id(value)][1]

    weights = gather_models([""], find_modules({"": model}), stand_in)[""]
    once = {entry.tensor: entry for entry in weights.all_entries}
    facts = Facts(None, None, [weights], list(once.values()))
    packed = [
        name
        for name, module in model.named_modules()
        if isinstance(vars(module).get("_packed_params"), torch.ScriptObject)
    ]
    if packed:
        text = f"Weights that are quantized and packed were not checked: {', '.join(packed)}"
        facts.notes.append(Note("unchecked-values", text))
    return facts


def _describe(value: torch.Tensor) -> Tensor:
    dtype, device = str(value.dtype).removeprefix("torch."), str(value.device)
    readable = dtype in dtypes.BY_NAME

    def without_values(form: Form, shape: Iterable[int]) -> Tensor:
        plain = type(value) in (torch.Tensor, torch.nn.Parameter)
        return Tensor(
            None,
            form=form,
            dtype=dtype if readable else "bits8",
            shape=tuple(shape),
            device=device,
            subclass=None if plain else class_path(type(value)),
        )

    if torch.nn.parameter.is_lazy(value):
        return without_values("uninitialised", (0,))
    if value.is_nested:
        return without_values("nested", (value.size(0),))
    if value.is_meta or value.is_quantized:
        return without_values("meta" if value.is_meta else "quantized", value.shape)
    # A subclass that intercepts operators, such as DTensor, may have no storage or may talk to other ranks.
    if not readable or type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return without_values("opaque", value.shape)
    try:
        with private(torch, "_C.DisableTorchFunctionSubclass")():
            return _with_values(value.detach(), dtype, device)
    except (RuntimeError, NotImplementedError):
        return without_values("opaque", value.shape)


def _with_values(value: torch.Tensor, dtype: str, device: str) -> Tensor:
    sparse = value.layout != torch.strided
    stored = _stored_values(value)
    offset, size = int(stored.storage_offset()), stored.element_size()
    span = span_of(stored.shape, stored.stride())
    whole = torch.empty(0, dtype=torch.uint8, device=stored.device).set_(stored.untyped_storage())
    # FSDP frees the storage of parameters that it is not using, and then this raises.
    data = _Resident(whole.narrow(0, offset * size if span else 0, span * size))
    tensor = dense_tensor(data, dtype, tuple(stored.shape), stored.stride(), device=device)
    tensor.form, tensor.shape = "sparse" if sparse else "dense", tuple(value.shape)
    tensor.negated, tensor.conjugated = stored.is_neg(), stored.is_conj()
    return tensor


def _stored_values(value: torch.Tensor) -> torch.Tensor:
    if value.is_sparse:  # `values()` refuses one that is not coalesced
        values: torch.Tensor = private(value, "_values")()
        return values
    return value if value.layout == torch.strided else value.values()


class _Resident(Data):
    """The bytes of a live tensor, copied to the CPU a piece at a time."""

    def __init__(self, content: torch.Tensor) -> None:
        self._content = content
        self.size = content.numel()

    def chunks(self, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
        stop = self.size if stop is None else stop
        for at in range(start, stop, CHUNK):
            # Always a copy: `numpy()` pins a storage for good, and FSDP and observers must resize theirs.
            yield self._content[at : min(at + CHUNK, stop)].to("cpu", copy=True).numpy().tobytes()
