"""Which labels fit which outputs, and what counts as a loss."""

import math

import numpy as np
import pytest

from sbnconv._statistics.effect import Answers, Comparison, Pair, compare

RANDOM = np.random.default_rng(0)
CLASSES = np.arange(100) % 4
SCORES = np.eye(4)[CLASSES] + RANDOM.normal(0, 0.01, (100, 4))
MASKS = RANDOM.integers(4, size=(100, 5, 6))
FLAGS = RANDOM.integers(2, size=(100, 3))


def judged(right, labels, *, wrong=20, before=None, classes=0):
    """Compare the right outputs with ones whose first samples are wrong."""
    after = np.concatenate([-right[:wrong], right[wrong:]])
    old, new = ([Answers.of({**(before or {}), "out": each}, labels, 100)] for each in (right, after))
    return compare(old, new, classes)


@pytest.mark.parametrize(
    ("outputs", "labels"),
    [
        (SCORES, CLASSES),
        (SCORES, CLASSES[:, None].astype(float)),
        (SCORES, np.eye(4)[CLASSES]),
        (FLAGS[:, 0] * 6.0 - 3, FLAGS[:, 0]),
        (FLAGS[:, :1] * 6.0 - 3, FLAGS[:, 0].astype(bool)),
        (FLAGS * 6.0 - 3, FLAGS),
        (np.eye(4)[MASKS].transpose(0, 3, 1, 2), MASKS),
        (np.eye(4)[MASKS].transpose(0, 3, 1, 2), np.where(np.arange(6) == 0, 255, MASKS)[:, None]),
        (np.eye(4)[MASKS[:, 0]], np.where(np.arange(6) == 0, -100, MASKS[:, 0])),
    ],
    ids=["classes", "column", "one-hot", "logit", "logit column", "multi-label", "masks", "255", "tokens"],
)
def test_labels_that_fit(outputs, labels):
    result = judged(outputs, labels)
    assert (*result.accuracy, result.changed) == pytest.approx((1, 0.8, 0.2))
    assert (result.gain, result.verdict) == (pytest.approx(-math.sqrt(20)), "worse")


@pytest.mark.parametrize(
    ("labels", "classes"),
    [(CLASSES + 1, 0), (CLASSES / 3, 0), (np.zeros((100, 2)), 0), (CLASSES.astype(str), 0), (CLASSES % 2, 2)],
    ids=["from 1", "fractions", "boxes", "names", "two folders"],
)
def test_labels_that_do_not(labels, classes):
    result = judged(SCORES, labels, classes=classes)
    assert (result.accuracy, result.is_judged, result.changed) == (None, False, 0.2)


def test_labels_of_another_task_judge_nothing():
    assert not judged(SCORES, (CLASSES + 1) % 4).is_judged


def test_the_output_that_the_labels_fit_is_taken():
    assert judged(SCORES, CLASSES, before={"features": RANDOM.normal(size=(100, 32))}).accuracy == (1, 0.8)


def test_targets_that_are_numbers():
    targets = RANDOM.normal(size=(100, 2))
    result = judged(targets, targets)
    assert result.error == pytest.approx((0, 4 * np.square(targets[:20]).sum() / 200))
    assert (result.verdict, result.changed, result.accuracy) == ("worse", None, None)
    assert not judged(targets, targets * 100 + 500).is_judged


@pytest.mark.parametrize(("wrong", "verdict"), [(0, "unknown"), (3, "unknown"), (4, "worse")])
def test_a_few_samples_are_chance(wrong, verdict):
    assert judged(SCORES, CLASSES, wrong=wrong).verdict == verdict


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        (0.9, 0.895, "unknown"),
        (0.9, 0.85, "worse"),
        (-2, -3, "worse"),
        (0, 0.1, "better"),
        (0.9, math.nan, "worse"),
        (math.nan, 0.1, "better"),
    ],
)
def test_a_metric(before, after, verdict):
    assert Comparison(samples=1, metric=Pair(before, after)).verdict == verdict


def test_a_loss_by_the_labels_outweighs_the_metric():
    assert Comparison(samples=99, gain=-3, metric=Pair(1, 2)).verdict == "worse"


def test_a_detector_s_boxes_cannot_be_compared():
    old, new = ([Answers.of({"boxes": np.ones((boxes, 4))}, None, 1)] for boxes in (3, 5))
    assert compare(old, new).effect.changed_predictions is None
