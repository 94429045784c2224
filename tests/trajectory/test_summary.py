import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from timeflow.trajectory.summary import N_BINS, summarise


@given(st.integers(0, 1_000), st.integers(1, 300), st.integers(0, 3))
def test_sums_are_those_of_a_loop_over_cells(seed, n_cells, n_markers):
    rng = np.random.default_rng(seed)
    time, samples = rng.choice([2, 2.5, 3.01, 4, np.nan, np.inf], n_cells), rng.integers(3, size=n_cells)
    weights, values = rng.random(n_cells), rng.normal(size=(n_cells, n_markers))
    summary = summarise(
        time, samples.astype(np.int8), {"B": weights}, values, list("xyz")[:n_markers], [2, 4], 3
    )

    counts, squares, totals, scatter = (
        np.zeros_like(a[:, 1]) for a in (summary.counts, summary.counts, summary.totals, summary.scatter)
    )
    cells = [
        (i, (samples[i], min(int((time[i] - 2) / 2 * N_BINS), N_BINS - 1))) for i in np.flatnonzero(time < 5)
    ]
    for i, place in cells:
        counts[place] += weights[i]
        squares[place] += weights[i] ** 2
        totals[place] += weights[i] * values[i]
    for i, place in cells:
        scatter[place] += weights[i] * (values[i] - totals[place] / counts[place]) ** 2
    np.testing.assert_allclose(summary.counts[:, 1], counts)
    np.testing.assert_allclose(summary.squared_weights[:, 1], squares)
    np.testing.assert_allclose(summary.totals[:, 1], totals)
    np.testing.assert_allclose(summary.scatter[:, 1], scatter, atol=1e-9)
    assert summary.cells.sum() == n_cells
    assert summary.counts[:, 0].sum() == len(cells)
