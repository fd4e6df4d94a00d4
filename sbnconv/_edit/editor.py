"""The edits that a checkpoint can take: classes, devices, prefixes and values."""

from pathlib import Path
from typing import TYPE_CHECKING

from sbnconv._checkpoint import (
    Global,
    Object,
    Tensor,
    move_tensors,
    output_format,
    replace_values,
    walk,
    write_checkpoint,
)
from sbnconv._edit.destination import Destination
from sbnconv._errors import SbnconvError, naming
from sbnconv._layers import (
    Contents,
    Kind,
    clear_device_ids,
    has_device_ids,
    removable_wrappers,
    replace_foreign_classes,
    strip_prefixes,
)
from sbnconv._output import default_output
from sbnconv._report import Report
from sbnconv._text import count, listing

if TYPE_CHECKING:
    from sbnconv._data import Array


class Editor:
    """Changes the tree of `contents` in memory, and says what it did in the notes of `report`.

    A layer's own class is changed by `apply_changes`, which serves live models too.
    """

    def __init__(self, contents: Contents, report: Report) -> None:
        self._contents = contents
        self._checkpoint = contents.checkpoint
        self._report = report
        # Nodes to be written as other nodes: a wrapper as its child, or a class as another.
        self._substitutes: dict[Object | Global, Object | Global] = {}

    def is_removed(self, module: Object) -> bool:
        return module in self._substitutes

    def remove_wrappers(self) -> None:
        """In a whole model a prefix is a wrapper. Its child takes its place."""
        self._substitutes.update(removable_wrappers(self._contents.models.values(), self._contents.modules))

    def strip_prefixes(self) -> None:
        """Take `module.` and `_orig_mod.` off every state_dict's keys. It follows `remove_wrappers`."""
        renamed = sum(strip_prefixes(each) for each in self._contents.sets if each.kind == "state_dict")
        removed = sum(isinstance(node, Object) for node in self._substitutes)
        if renamed:
            self._note(f"Took the wrapper prefix off {count(renamed, 'key')}.")
        if removed:
            self._note(f"Removed {count(removed, 'wrapper')}, leaving the model inside.")
        if not (renamed or removed):
            self._note("There was no prefix to strip: `module.` is a wrapper's only if every key has it.")

    def replace_foreign_classes(self, to: Kind) -> None:
        """For third-party classes that the models name only as values, such as a `norm_layer`."""
        if not self._contents.models:
            return
        if packages := replace_foreign_classes(self._checkpoint.root, to, self._substitutes):
            self._note(f"Loading the file still needs {listing(packages)}, for what was kept.")

    def move_to(self, device: str) -> None:
        """Save the tensors as being on `device`, which is as `parse_device` gives it."""
        if self._checkpoint.format.is_safetensors and device != "cpu":
            raise SbnconvError(
                "safetensors files record no device. Leave --device out, and choose it on loading."
            )
        if self._checkpoint.arrays and device != "cpu":
            raise SbnconvError("its weights are numpy arrays, which have no device. Leave --device out.")
        moved, left = move_tensors(self._checkpoint.root, device)
        self._note(f"The tensors {'are now' if moved else 'were already'} saved on {device}.")
        if left:
            self._note(f"Left on the CPU, where torch needs them: {listing(left)}.")
        for _, node in walk(self._checkpoint.root, lambda node: not isinstance(node, Tensor)):
            if not has_device_ids(node) or self.is_removed(node):
                continue
            if device == "cpu":
                clear_device_ids(node)
                self._note(
                    "The parallel wrapper's device_ids were cleared, so that the model runs on the CPU."
                )
            elif moved:
                self._note("The parallel wrapper still has its old device_ids. --strip-prefix removes it.")

    def replace_values(self, name: str, tensor: Tensor, values: "Array") -> None:
        """Give `tensor` new values. It keeps its dtype, device and place. `name` is for errors."""
        with naming(name):
            if tensor in self._checkpoint.arrays:
                raise SbnconvError(
                    "a numpy array cannot be given new values. Save the weights with torch first."
                )
            replace_values(tensor, values)

    def destination(
        self, output: Path | None, tag: str, *, force: bool, dry_run: bool = False
    ) -> Destination:
        """Where the file will go: `output`, or beside the input with `tag` in its name."""
        if reason := self._checkpoint.unwritable:
            raise SbnconvError(
                f"the file cannot be rewritten, because {reason}. "
                "Pass --model to `sbnconv convert` to build a whole model from its weights."
            )
        source, written = self._contents.path, output_format(self._checkpoint)
        suffix = None
        if source.is_dir():
            suffix = ".safetensors" if written.is_safetensors else ".pt"
        return Destination(output or default_output(source, tag, suffix), written, force, dry_run)

    def write(self, destination: Destination) -> None:
        if self._checkpoint.format.loader == "pickle.load":
            self._note("The result is a torch file: open it with torch.load, not pickle.load.")
        if destination.format.is_safetensors and destination.path.suffix != ".safetensors":
            self._note("The result is a safetensors file, whatever its name: torch.load may not open it.")
        destination.write(
            lambda path: write_checkpoint(self._checkpoint, path, self._substitutes), self._report
        )

    def _note(self, note: str) -> None:
        if note not in self._report.notes:
            self._report.notes.append(note)
