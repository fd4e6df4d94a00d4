"""Pairs up the rows of results that are sorted by score, where rounding may swap near-equal ones.

Rows are paired only if both results are sorted, and the scores are compared with the rest of each row.
So a row that passes can have moved only among scores that are within the tolerance of its own.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from sbnconv._data import Array, Arrays
from sbnconv._verify.case import Case
from sbnconv._verify.parts import finite

_MOST_ROWS = 3000
_WIDEST_TABLE = 128  # Anything wider is a picture or a vector in each row, and holds no score.
_MOST_WORK = 2**25
_NO_PARTNER = -1


@dataclass(frozen=True)
class Ranking:
    """Outputs that have one row for each result along `axis`, and the column that sorts them all."""

    outputs: tuple[int, ...]
    axis: int
    score_output: int
    score_column: int


def find_rankings(case: Case) -> list[Ranking]:
    """In the case's expected outputs. No output is in two."""
    outputs = case.expected
    groups: dict[tuple[int, ...], list[int]] = defaultdict(list)  # by the shape up to the axis of rows
    for index, array in enumerate(outputs):
        for axis in range(min(array.ndim, 2)):
            is_batch = axis == 0 and len(array) == case.batch_size
            if (
                array.size
                and array.dtype.kind in "biuf"
                and 1 < array.shape[axis] <= _MOST_ROWS
                and not is_batch
            ):
                groups[array.shape[: axis + 1]].append(index)
    rankings: list[Ranking] = []
    for shape in sorted(groups, key=lambda shape: -shape[-1]):
        taken = {index for ranking in rankings for index in ranking.outputs}
        rankings += _rankings_among([i for i in groups[shape] if i not in taken], outputs, len(shape) - 1)
    return rankings


def in_expected_order(
    ranking: Ranking, expected: Arrays, actual: Arrays, most_change: float
) -> tuple[dict[int, Array], Array] | None:
    """`actual`'s outputs with their rows rearranged to match, and which expected rows found no partner.

    Args:
        ranking: Which outputs to rearrange.
        expected: All outputs of the original.
        actual: All outputs of another run, which may have more rows or fewer.
        most_change: A row is no partner if a column differs by more than this share of its magnitude.

    Returns:
        None if `actual` is not sorted, or does not have the same columns.
    """
    axis, first = ranking.axis, actual[ranking.score_output]
    for index in ranking.outputs:
        wanted = expected[index].shape
        if first.ndim <= axis or actual[index].shape != (
            *wanted[:axis],
            first.shape[axis],
            *wanted[axis + 1 :],
        ):
            return None
    if not 0 < first.shape[axis] <= 2 * _MOST_ROWS:
        return None
    if not _is_descending(_table(first, axis))[ranking.score_column]:
        return None
    wanted_rows, found_rows = _features(ranking, expected, actual)
    partners = np.stack([_pair(*rows) for rows in zip(wanted_rows, found_rows, strict=True)])
    order = partners[..., None]
    change = np.abs(np.take_along_axis(found_rows, order, 1) - wanted_rows).max(2)
    rearranged = {
        index: np.take_along_axis(_table(actual[index], axis), order, 1).reshape(expected[index].shape)
        for index in ranking.outputs
    }
    is_lost = (partners == _NO_PARTNER) | (change > most_change)
    return rearranged, is_lost.reshape(expected[ranking.score_output].shape[: axis + 1])


def _rankings_among(group: list[int], outputs: Arrays, axis: int) -> list[Ranking]:
    columns = {index: _score_column(outputs[index], axis) for index in group}
    scores = [(index, column) for index, column in columns.items() if column is not None]
    if not scores:
        return []
    # Boxes, labels and scores for one image after another, with equally many rows by chance or by limit.
    width = len(group) // len(scores)
    runs = [tuple(group[start : start + width]) for start in range(0, len(group), width)]
    if len(runs) == len(scores) and all(index in run for (index, _), run in zip(scores, runs, strict=True)):
        return [Ranking(run, axis, *score) for run, score in zip(runs, scores, strict=True)]
    return [Ranking(tuple(group), axis, *scores[0])]


def _score_column(array: Array, axis: int) -> int | None:
    if array.dtype.kind != "f" or math.prod(array.shape[axis + 1 :]) > _WIDEST_TABLE:
        return None
    table = _table(array, axis)
    is_constant = (table == table[:, :1]).all((0, 1))
    is_whole = (table == np.round(table)).all((0, 1))
    candidates = np.flatnonzero(_is_descending(table) & ~is_constant & ~is_whole)
    return int(candidates[0]) if candidates.size else None


def _is_descending(table: Array) -> Array:
    return np.asarray((table[:, :-1] >= table[:, 1:]).all((0, 1)))


def _table(array: Array, axis: int) -> Array:
    """As (samples, rows, columns)."""
    return array.reshape(math.prod(array.shape[:axis]), array.shape[axis], math.prod(array.shape[axis + 1 :]))


def _features(ranking: Ranking, expected: Arrays, actual: Arrays) -> tuple[Array, Array]:
    """Both results as single tables, with every column scaled to a magnitude of about 1."""
    wanted, found = [], []
    for index in ranking.outputs:
        one, other = _table(expected[index], ranking.axis), _table(actual[index], ranking.axis)
        stride = math.ceil(one.shape[2] / _WIDEST_TABLE)
        one, other = (finite(table[..., ::stride].astype(float)) for table in (one, other))
        scale = np.abs(one).max((0, 1) if stride == 1 else None)
        if expected[index].dtype.kind != "f":
            scale = np.ones_like(scale)  # Any other label is far away.
        scale = np.where(scale > 0, scale, 1)
        wanted.append(one / scale)
        found.append(other / scale)
    return np.concatenate(wanted, 2), np.concatenate(found, 2)


def _pair(wanted: Array, found: Array) -> Array:
    """For each wanted row, the nearest found row that no nearer pair has taken."""
    rows, others = np.arange(len(wanted)), np.arange(len(found))
    distances = 1e-14 * np.abs(rows[:, None] - others)  # Equal rows stay in place.
    stride = math.ceil(wanted.shape[1] / max(_MOST_WORK // distances.size, 8))
    for column in range(0, wanted.shape[1], stride):
        distances += np.abs(wanted[:, column, None] - found[:, column])
    partners = np.full(len(wanted), _NO_PARTNER)
    for row in np.argsort(distances.min(1))[: len(found)]:
        partners[row] = distances[row].argmin()
        distances[:, partners[row]] = np.inf
    return partners
