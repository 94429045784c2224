import numpy as np
import pytest

from timeflow.numerics.pca import principal_axes


@pytest.mark.parametrize("shape", [(200, 30), (30, 200), (50, 2)])
@pytest.mark.parametrize("power_steps", [0, 4])
def test_the_axes_span_those_of_a_full_decomposition(shape, power_steps):
    rng = np.random.default_rng(0)
    cells = rng.normal(size=(shape[0], 3)) @ rng.normal(size=(3, shape[1])) + 0.1 * rng.normal(size=shape)
    axes, expected = principal_axes(cells, 3, power_steps=power_steps), np.linalg.svd(cells).Vh[:3].T
    np.testing.assert_allclose(axes @ axes.T, expected @ expected.T, atol=1e-6)
