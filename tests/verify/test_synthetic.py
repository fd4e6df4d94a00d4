"""Synthetic images and signals have the statistics of natural ones."""

import numpy as np
import pytest

from sbnconv import SbnconvError
from sbnconv._inputs.synthetic import natural, placeholder


@pytest.mark.parametrize("shape", [(2, 3, 40, 56), (1, 40, 101), (1, 1, 9, 10, 11), (3, 2, 1, 1)])
def test_any_layout_is_standardised_and_seeded(shape):
    values = natural(shape, np.random.default_rng(0))
    assert (values.shape, values.dtype) == (shape, np.float32)
    assert (values.mean(), values.std()) == pytest.approx((0, 1), abs=1e-4)
    assert np.array_equal(values, natural(shape, np.random.default_rng(0)))


def test_images_are_smooth_with_sharp_edges_and_related_colours():
    images = natural((4, 3, 224, 224), np.random.default_rng(0))
    steps = np.diff(images, axis=-1)
    assert steps.std() < 0.4  # Photographs of this size have about 0.25, and white noise 1.41.
    assert (steps**4).mean() / steps.var() ** 2 > 5  # Gaussian noise of any colour has 3.
    assert 0.7 < np.corrcoef(images[:, 0].ravel(), images[:, 1].ravel())[0, 1] < 0.98


def test_an_absurd_shape_is_refused_before_it_is_allocated():
    with pytest.raises(SbnconvError, match="1x3x100000x100000"):
        placeholder((1, 3, 100_000, 100_000), np.int64)
