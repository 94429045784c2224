import numpy as np
import pytest
from scipy.signal import lfilter

from timeflow.course.convergence import diagnose


def autoregressive(correlation, shape):
    return lfilter([1], [1, -correlation], np.random.default_rng(0).standard_normal(shape))


@pytest.mark.parametrize("correlation", [0, 0.5, 0.9])
def test_the_effective_size_of_an_autoregression_is_known(correlation):
    rhat, ess = diagnose(autoregressive(correlation, (20, 4, 2_000)))
    assert ess.mean() == pytest.approx(8_000 * (1 - correlation) / (1 + correlation), rel=0.1)
    assert rhat.max() < 1.05


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_it_agrees_with_arviz_on_shifted_and_stretched_chains():
    arviz = pytest.importorskip("arviz")
    draws = autoregressive(0.6, (3, 4, 301))
    draws[1, 0] += 1
    draws[2, 0] *= 4
    rhat, ess = diagnose(draws)
    np.testing.assert_allclose(rhat, [arviz.rhat(chains) for chains in draws], atol=2e-3)
    np.testing.assert_allclose(ess, [arviz.ess(chains) for chains in draws], rtol=0.1)
    assert rhat[0] < 1.05 < rhat[1:].min()
