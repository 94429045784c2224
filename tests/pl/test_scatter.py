import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.colors import to_hex

from timeflow.pl._scatter import Coloring, draw_cells


def color_at(image, x, y):
    pixels, (left, right, bottom, top) = np.asarray(image.get_array()), image.get_extent()
    row, column = (y - bottom) / (top - bottom) * len(pixels), (x - left) / (right - left) * pixels.shape[1]
    return pixels[int(row), int(column)] / 255


def test_many_cells_are_binned_and_a_rare_stage_stays_visible():
    x, y = np.random.default_rng(0).random((2, 400_000))
    y[x > 0.5] /= 2
    codes = np.zeros(len(x), dtype=int)
    x[:3], y[:3], codes[:3] = 0.251, 0.701, 1
    panel = plt.subplot()
    draw_cells(panel, x, y, Coloring(codes, ["#0000ff", "#ff0000"], ["common", "rare"]))
    (image,), (dots,) = panel.images, panel.collections
    assert to_hex(color_at(image, 0.251, 0.701)) == "#ff0000"
    assert to_hex(color_at(image, 0.75, 0.25)) == "#0000ff"
    assert color_at(image, 0.75, 0.75)[3] == 0
    np.testing.assert_array_equal(dots.get_offsets(), [[0.251, 0.701]] * 3)


def test_binned_numbers_take_their_colour_on_the_scale():
    x, y = np.random.default_rng(0).random((2, 400_000))
    coloring, panel = Coloring.of_numbers(10 * x, "x"), plt.subplot()
    draw_cells(panel, x, y, coloring)
    for place in (0.1, 0.5, 0.9):
        expected = coloring.scale.to_rgba(10 * place)[:3]
        assert color_at(panel.images[0], place, 0.5)[:3] == pytest.approx(expected, abs=0.04)


def test_cells_without_coordinates_are_left_out():
    panel = plt.subplot()
    draw_cells(panel, np.array([0, np.inf, 2, 3]), np.array([5, 6, np.nan, 8]))
    assert sorted(panel.collections[0].get_offsets().tolist()) == [[0, 5], [3, 8]]
