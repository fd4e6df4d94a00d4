"""Says what a comparison that passed could not see."""

from collections.abc import Sequence

import numpy as np

from sbnconv._caller import option
from sbnconv._text import count, listing
from sbnconv._verify.reference import ExpectedOutput, Reference
from sbnconv._verify.signal import variation

_FLIPPED = 0.1  # as a share of the output's magnitude


def caveats(names: Sequence[str], references: Sequence[Reference]) -> tuple[list[str], list[str]]:
    """The names of the outputs that went unchecked, and notes for the user."""
    empty, constant, weak, notes = [], [], [], []
    for index, name in enumerate(names):
        outputs = [each.outputs[index] for each in references if each.outputs[index].values.size]
        sound = [output for output in outputs if not output.is_weak]
        cases = [each.case for each in references if not each.outputs[index].is_weak]
        if not outputs:
            empty.append(name)
        elif not sound:
            weak.append(name)
        elif variation(cases, index) <= min(output.tolerances[0] for output in sound):
            constant.append(name)
        elif ties := _count_ties(outputs):
            notes.append(
                f"Not compared: {count(ties, 'element')} of {name} so near a tie that rounding decides "
                "the outcome."
            )
    has_data = any(reference.case.real_samples for reference in references)
    advice = (
        f"Pass {option('--data', 'data=')} with {'other' if has_data else 'real'} inputs that bring it out."
    )
    for found, state in ((empty, "empty"), (constant, "the same")):
        if found:
            notes.append(f"Not checked: {listing(found, 8)}, {state} on every input that was tried. {advice}")
    if weak:
        notes.append(
            f"The check of {listing(weak, 8)} is weak: rounding alone changes much of it in the original "
            "model. That is usual only for untrained weights and for half precision."
        )
    return [name for name in names if name in (*empty, *constant, *weak)], notes


def _count_ties(outputs: Sequence[ExpectedOutput]) -> int:
    """Where rounding flipped a branch or changed the shape, every element of that case counts."""
    magnitude = max(output.magnitude for output in outputs)
    ties = 0
    for output in outputs:
        if not output.is_weak:
            ties += int(np.count_nonzero(output.ties))
        elif not output.is_compared or output.error > _FLIPPED * magnitude:
            ties += output.values.size
    return ties
