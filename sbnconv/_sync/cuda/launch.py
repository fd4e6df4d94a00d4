"""Launching a kernel without Triton's look-up of its compiled form, which takes five times as long.

This is the only use of what Triton keeps private. Versions that it has not been tried on, a profiler's hooks,
and any surprise get the public `kernel[grid](...)` instead. So does ROCm, where Triton also picks a compiled
form by whether each tensor is under 2 GiB.
"""

import logging
from collections.abc import Callable
from typing import Any

import torch
import triton

logger = logging.getLogger(__name__)

_TRIED_VERSIONS = ("3.5.", "3.6.", "3.7.", "3.8.", "3.9.")


class Launch:
    """One compiled form of a kernel, on one device.

    Nothing checks that later arguments fit the form that the first ones selected, and a misaligned load ends
    the process's use of the GPU. So every call must pass the same types, and activations that are aligned.
    """

    # Takes the number of programs, and the kernel's arguments up to its constants.
    run: Callable[..., None]

    def __init__(self, kernel: Any, device: torch.device, warps: int, constants: tuple[object, ...]) -> None:
        self._kernel, self._constants = kernel, constants
        self._device = device.index if device.type == "cuda" else -1  # for which torch.cuda.device is idle
        self._options = {"num_warps": warps, "enable_fp_fusion": False}
        is_tried = isinstance(kernel, triton.JITFunction) and triton.__version__.startswith(_TRIED_VERSIONS)
        self.run = self._run_first if is_tried and not torch.version.hip else self._run_publicly

    def _run_publicly(self, programs: int, *args: object) -> None:
        with torch.cuda.device(self._device):
            self._kernel[(programs,)](*args, *self._constants, **self._options)

    def _run_first(self, programs: int, *args: object) -> None:
        """Compiles the kernel, and already launches it as later calls will, for the self-check to see."""
        try:
            with torch.cuda.device(self._device):
                options = {"grid": (programs,), "warmup": True, **self._options}
                run = self._bind(self._kernel.run(*args, *self._constants, **options))
                run(programs, *args)
        except (AttributeError, TypeError):  # both are raised before anything is launched
            logger.debug("%s cannot be launched directly", self._kernel, exc_info=True)
            run = self._run_publicly
            run(programs, *args)
        self.run = run

    def _bind(self, compiled: Any) -> Callable[..., None]:
        self._compiled = compiled  # Triton unloads the code once nothing holds this
        launch, fixed = _launch_function(compiled)
        driver, runtime, constants = triton.runtime.driver.active, triton.knobs.runtime, self._constants
        current_device, current_stream = driver.get_current_device, driver.get_current_stream
        device = current_device()

        def run_directly(programs: int, *args: object) -> None:
            hooks = runtime.launch_enter_hook  # a chain of functions, unless one was assigned
            if current_device() != device or getattr(hooks, "calls", hooks):
                self._run_publicly(programs, *args)
            else:
                launch(programs, 1, 1, current_stream(device), *fixed, args + constants)

        return run_directly


def _launch_function(compiled: Any) -> tuple[Callable[..., None], tuple[object, ...]]:
    """A function of the grid, the stream, some fixed values and a tuple of arguments; and those values."""
    launcher = compiled.run  # first, as it loads the code and so sets `function`
    metadata, no_profiler = compiled.metadata, (None, None, None)
    if hasattr(launcher, "kernel_signature") and not (  # from Triton 3.7 on
        metadata.global_scratch_size or metadata.profile_scratch_size or metadata.instrumentation_mode
    ):
        # With no scratch memory to allocate, the launcher would only pass these on to its C function.
        code = (compiled.function, launcher.launch_cooperative_grid, launcher.launch_pdl)
        layout = (launcher.arg_annotations, launcher.kernel_signature)
        return launcher.launch, (*code, compiled.packed_metadata, *no_profiler, None, None, *layout)

    def launch(*values: Any) -> None:
        launcher(*values[:-1], *values[-1])

    return launch, (compiled.function, compiled.packed_metadata, *no_profiler)
