import numpy as np

from timeflow.trajectory.lineages import branch_cells


def test_a_small_branch_has_the_trunk_but_not_the_large_branch():
    rng = np.random.default_rng(0)
    time = rng.random(20_000)
    small = (rng.random(len(time)) < 0.03) & (time < 0.8)
    probability = np.where(time < 0.2, 0.03, np.where(small, 0.98, 0.02))
    time[0] = np.inf
    cells = branch_cells(time, probability)
    clear = np.abs(time - 0.2) > 0.03
    np.testing.assert_array_equal(cells[clear], (((time < 0.2) | small) & np.isfinite(time))[clear])
