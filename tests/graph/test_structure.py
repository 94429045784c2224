import numpy as np
import pytest

from timeflow.graph.structure import has_structure


@pytest.mark.parametrize("shape", [(30, 5), (200, 100), (2_000, 2), (2_000, 25)])
@pytest.mark.parametrize("law", ["normal", "uniform", "gumbel"])
def test_independent_features_have_none(shape, law):
    rng = np.random.default_rng(0)
    assert not has_structure(getattr(rng, law)(size=shape) * rng.uniform(0.8, 1.2, shape[1]))


def test_a_line_a_ring_and_a_rare_trail_have_some():
    rng = np.random.default_rng(0)
    noise, time = rng.normal(0, 0.1, (2_000, 10)), rng.random(2_000)
    assert has_structure(noise + np.outer(time, np.eye(10)[0]))
    assert has_structure(noise[:, :2] + np.column_stack([np.cos(6.3 * time), np.sin(6.3 * time)]))
    assert has_structure(noise + 0.3 * (time * (np.arange(2_000) < 20))[:, None])
