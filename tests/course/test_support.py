import numpy as np
import pytest

from timeflow.course.moments import supported


@pytest.mark.parametrize(
    ("n_cells", "period", "span"), [(200, None, [5, 95]), (5_000, None, [1, 99]), (200, 100, [0, 100])]
)
def test_the_outermost_cells_support_no_peak(n_cells, period, span):
    grid = np.arange(101.0)
    assert grid[supported(grid, np.linspace(0, 100, n_cells), period)][[0, -1]].tolist() == span
