"""Every private name of torch's that sbnconv relies on. One that has gone raises, and is never skipped.

The registries of a Module (`_modules`, `_parameters`, `_buffers`) are not here: pickles fix those.
"""

import copy
import functools
import gc
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils import _python_dispatch, _pytree

from sbnconv._errors import SbnconvError

pytree = _pytree
DispatchMode = _python_dispatch.TorchDispatchMode


def private(owner: object, name: str) -> Any:
    """The attribute `name` of `owner`, which may be dotted."""
    try:
        return functools.reduce(getattr, name.split("."), owner)
    except AttributeError as error:
        raise SbnconvError(
            f"torch {torch.__version__} has no {name}, which sbnconv relies on. "
            "Upgrade sbnconv, or use an earlier torch."
        ) from error


def version_of(tensor: torch.Tensor) -> int | None:
    """How often the tensor's memory was written in place. Inference mode does not count that."""
    return None if tensor.is_inference() else int(private(tensor, "_version"))


def typed_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.storage.TypedStorage:
    """What the functions that rebuild a pickled tensor take."""
    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def validate_loaded_sparse_tensors() -> None:
    private(torch, "_utils._validate_loaded_sparse_tensors")()


def input_guards(program: "torch.export.ExportedProgram") -> Callable[..., None] | None:
    """A function of a program's flat inputs that raises where the code behind it would take another path.

    Ranges that the program's author declared are left out. None means that torch withholds the function,
    so nothing is known: it does for a program without example inputs, and under some callers' file names.
    """
    private(program, "_range_constraints")
    unbounded = copy.copy(program)
    unbounded._range_constraints = {}
    module = unbounded.module()
    # torch 2.9 does not say when it withholds the function, so there its absence raises.
    is_offered = getattr(private(torch.export, "_unlift"), "_ok_to_generate_guards_fn", lambda: True)
    if not program.example_inputs or not is_offered():
        return None
    guards: Callable[..., None] = private(module, "_guards_fn")
    return guards


def size_symbol(size: torch.SymInt) -> str:
    """The symbol that torch.export first gave an input's size, before any was replaced by its equal."""
    return str(private(size, "node._expr"))


def recorded_conditions(sizes: Sequence[torch.SymInt]) -> list[str]:
    """As Python expressions, the tests that torch.export recorded while it traced with these input sizes.

    Left out are those by which torch chooses a convolution's kernel, which is nothing to an ONNX graph.
    """
    conditions = [
        guard.expr
        for guard in private(sizes[0], "node.shape_env.guards")
        if not str(guard.sloc).endswith(" in conv)") or "fake_impls.py" not in str(guard.sloc)
    ]
    for group in private(sizes[0], "node.shape_env.deferred_runtime_asserts").values():
        conditions += [each.expr for each in group]
    as_python = private(torch, "utils._sympy.printers.PythonPrinter")().doprint
    # It records that two sizes are equal only by replacing one's symbol with the other's.
    equalities = [f"{size_symbol(size)} == {as_python(private(size, 'node.expr'))}" for size in sizes]
    return [*map(as_python, conditions), *equalities]


def no_special_sizes() -> AbstractContextManager[object]:
    """Keeps torch.export from assuming that no size is 0 or 1, as its ONNX exporter does."""
    context: AbstractContextManager[object] = private(torch.fx, "experimental._config.patch")(
        backed_size_oblivious=True
    )
    return context


def run_under_tracer(module: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
    """Runs `module` as the TorchScript exporter does, with sizes that are tensors."""
    private(torch.jit, "_get_trace_graph")(module, inputs, strict=False)


def traced_value(tensor: torch.Tensor) -> torch.Value:
    """What stands for `tensor` in the graph that the TorchScript tracer is recording."""
    value: torch.Value = private(torch, "_C._get_value_trace")(tensor)
    return value


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that this one is a view of."""
    base: torch.Tensor | None = private(tensor, "_base")
    return base


def argument_names(operator: object) -> list[str]:
    """Of an ATen operator, such as the target of a node in an exported program."""
    return [argument.name for argument in private(operator, "_schema").arguments]


def bound(owner: object, name: str) -> Callable[..., Any]:
    """The function `name` of `owner`, looked up once. If it has gone, calling it raises."""
    try:
        function: Callable[..., Any] = private(owner, name)
    except SbnconvError:
        return lambda *_, **__: private(owner, name)
    return function


# What the layers call in every training step.
current_graph_task_id: Callable[[], int] = bound(torch, "_C._current_graph_task_id")
in_func_transform: Callable[[], bool] = bound(torch, "_C._are_functorch_transforms_active")
profiler_enabled: Callable[[], bool] = bound(torch, "autograd._profiler_enabled")
verify_batch_size: Callable[[torch.Size], None] = bound(torch, "nn.functional._verify_batch_size")


def disable_dispatch_modes() -> AbstractContextManager[object]:
    context: AbstractContextManager[object] = private(
        torch, "utils._python_dispatch._disable_current_modes"
    )()
    return context


def is_exporting() -> bool:
    """In torch 2.11, `torch.compiler.is_exporting()` says so under a plain torch.compile too."""
    return torch.compiler._is_exporting_flag


def has_values(tensor: torch.Tensor) -> bool:
    """False for the meta and fake tensors with which tools trace a model or estimate its memory."""
    return not (tensor.is_meta or isinstance(tensor, torch._subclasses.FakeTensor))


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling `module` runs any hook, of its own or of all modules."""
    everywhere = torch.nn.modules.module
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or everywhere._global_forward_hooks
        or everywhere._global_forward_pre_hooks
        or everywhere._global_backward_hooks
        or everywhere._global_backward_pre_hooks
    )


def is_replica(module: object) -> bool:
    """Whether DataParallel made `module`. Only its copies have the flag."""
    return "_is_replica" in module.__dict__


def process_group_ranks() -> Mapping[object, Iterable[int]]:
    """The global ranks in each of this process's groups. There is no public list of them."""
    ranks: Mapping[object, Iterable[int]] = private(
        torch, "distributed.distributed_c10d._world.pg_group_ranks"
    )
    return ranks


def copy_default_group(name: str, store: "torch.distributed.Store") -> "torch.distributed.ProcessGroup":
    """Make a group with the ranks, backends and timeout of the default one.

    `new_group` would name it by a count of the groups so far, on which the ranks need not agree.
    """
    c10d: Any = private(torch, "distributed.distributed_c10d")
    world = c10d.GroupMember.WORLD
    backend = private(world, "_get_backend")(private(world, "_device_types")[0])
    timeout = private(getattr(backend, "wrapped_pg", backend), "options._timeout")
    private(torch, "_C._distributed_c10d._unregister_process_group")(name)
    ranks = list(range(world.size()))
    arguments = (world.size(), world.rank(), ranks, c10d.get_backend(world), store, name)
    group: torch.distributed.ProcessGroup = private(c10d, "_new_process_group_helper")(
        *arguments, timeout=timeout, device_id=world.bound_device_id, group_desc=name
    )[0]
    private(c10d, "_world.pg_group_ranks")[group] = dict(zip(ranks, ranks, strict=True))
    return group


def name_group(name: str, group: "torch.distributed.ProcessGroup") -> None:
    """Make `name` stand for `group` in the collectives of a compiled graph."""
    private(torch, "_C._distributed_c10d._unregister_process_group")(name)
    private(torch, "_C._distributed_c10d._register_process_group")(name, group)


def outputs_of_running_node() -> int:
    """How many outputs the forward pass had, of the autograd node whose backward pass is running."""
    node = private(torch, "_C._current_autograd_node")()
    return 0 if node is None else len(private(node, "_input_metadata"))


def copies(tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Copy several tensors in one launch."""
    return torch._foreach_mul(tensors, 1)


def traceable_all_gather(tensor: torch.Tensor, size: int, group_name: str) -> torch.Tensor:
    """An all-gather that torch.compile can hold in its graph."""
    collectives = torch.ops._c10d_functional
    result: torch.Tensor = collectives.wait_tensor(
        collectives.all_gather_into_tensor(tensor, size, group_name)
    )
    return result


def traceable_all_reduce(tensor: torch.Tensor, group_name: str) -> torch.Tensor:
    """A sum over ranks that torch.compile can hold in its graph."""
    collectives = torch.ops._c10d_functional
    result: torch.Tensor = collectives.wait_tensor(collectives.all_reduce(tensor, "sum", group_name))
    return result


def all_gather(group: "torch.distributed.ProcessGroup", output: torch.Tensor, tensor: torch.Tensor) -> None:
    """What torch.distributed's function does after its checks, which take as long as the call itself."""
    gather = getattr(group, "all_gather_single", None) or private(group, "_allgather_base")  # before 2.14
    work = gather(output, tensor, _blocking_options("AllgatherOptions"))
    if work is not None:
        work.wait()


def all_reduce(group: "torch.distributed.ProcessGroup", tensor: torch.Tensor) -> None:
    """As `all_gather`, for a sum in place."""
    work = group.allreduce([tensor], _blocking_options("AllreduceOptions"))
    if work is not None:
        work.wait()


@functools.cache
def _blocking_options(kind: str) -> Any:
    """With these NCCL works on the current stream, and the host does not wait for it."""
    options = private(torch, f"_C._distributed_c10d.{kind}")()
    options.asyncOp = False
    return options


def running_ddp() -> torch.nn.parallel.DistributedDataParallel | None:
    """The DDP wrapper whose forward pass is under way."""
    return torch.nn.parallel.DistributedDataParallel._active_ddp_module


def silent_join_settings(ddp: torch.nn.parallel.DistributedDataParallel) -> object | None:
    """The settings of the latest `join()` over `ddp`, if they let a rank finish early without an error."""
    settings = ddp._join_config
    return settings if settings.enable and not settings.throw_on_early_termination else None


def make_join_throw(ddp: torch.nn.parallel.DistributedDataParallel) -> bool:
    """Set `throw_on_early_termination` on the `join()` over `ddp`, and say whether there still is one.

    `ddp` does not point to it, so this is a slow search.
    """
    join_class = private(torch, "distributed.algorithms.join.Join")
    for join in gc.get_objects():
        if issubclass(type(join), join_class) and any(each is ddp for each in private(join, "_joinables")):
            private(join, "_throw_on_early_termination")
            join._throw_on_early_termination = True
            private(join, "_set_joinable_configs")()
            return True
    return False
