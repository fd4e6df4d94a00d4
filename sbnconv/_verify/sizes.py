"""Other sizes to try for open axes such as height, width and length."""

from collections.abc import Iterator

from sbnconv._data import Sizes

# Many models take only multiples of their stride or patch. The smaller the step, the more awkward the size.
_STEPS = (1, 2, 4, 8, 16, 32, 64, 14)


def larger_sizes(own: Sizes) -> Iterator[Sizes]:
    """A little above `own`, from the most awkward to the most ordinary."""
    yield from _moved(own, 1 / 8)
    yield {name: 2 * size for name, size in own.items()}


def smaller_sizes(own: Sizes) -> Iterator[Sizes]:
    """Below `own`, from the most awkward to the most ordinary."""
    yield from _moved(own, -1 / 4)
    if all(size % 2 == 0 for size in own.values()):
        yield {name: size // 2 for name, size in own.items()}


def _moved(own: Sizes, share: float) -> Iterator[Sizes]:
    """Each size moved by about that share of itself, in an odd number of steps.

    Axes of one size are first moved apart, since a square hides a mix-up of height and width.
    """
    direction = 1 if share > 0 else -1
    seen = []
    for apart in (2, 0):
        for step in _STEPS:
            sizes = {
                name: size + direction * step * ((int(abs(share) * size / step) | 1) + apart * position)
                for position, (name, size) in enumerate(own.items())
            }
            if sizes not in seen and all(0 < sizes[name] <= 3 * own[name] + 8 for name in own):
                seen.append(sizes)
                yield sizes
