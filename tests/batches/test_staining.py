from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from staining import error, marrow, stained

from timeflow.batches.staining import MIN_CELLS, NOTABLE_SHIFT, StainedPopulations


@cache
def reference():
    return StainedPopulations.of(marrow(0, 6_000).X)


def blasts(n_cells):
    rng = np.random.default_rng(0)
    return rng.normal(np.resize([0.9, 0.1, 0.9], 12), 0.05, (n_cells, 12)).astype(np.float32)


def test_gains_and_offsets_are_found():
    truth = marrow(1).X
    cells = truth.copy()
    cells[:, 1], cells[:, 2] = 0.7 * cells[:, 1], cells[:, 2] + 0.15
    staining = reference().match(cells)
    assert error(staining.apply(cells), truth) < 0.005
    assert staining.gain[1:3] == pytest.approx([1 / 0.7, 1], abs=0.04)
    assert staining.offset[1:3] == pytest.approx([0, -0.15], abs=0.02)
    assert np.sign(staining.shift.round(1)).tolist() == [0, -1, 1, *[0] * 9]


def test_a_gain_before_an_arcsinh_is_undone_and_zero_stays_zero():
    known, linear = (np.sinh(6 * (marrow(seed, 4_000).X - 0.15).clip(0)) for seed in (0, 1))
    cells = np.arcsinh(linear * np.geomspace(0.5, 2, 12))
    aligned = StainedPopulations.of(np.arcsinh(known)).match(cells).apply(cells)
    assert error(aligned, np.arcsinh(linear)) < error(cells, np.arcsinh(linear)) / 6
    floored = (linear == 0).mean(axis=0) > 0.01
    assert floored.sum() > 6
    np.testing.assert_array_equal(aligned[:, floored] == 0, linear[:, floored] == 0)


@pytest.mark.parametrize(
    "change", ["none", "few cells", "no neutrophils", "early", "blasts", "one population"]
)
def test_biology_is_no_shift(change):
    adata = marrow(1, 4_000)
    cells, lineage = adata.X, adata.obs["lineage"].to_numpy()
    cells = {
        "none": cells,
        "few cells": cells[:400],
        "no neutrophils": cells[lineage != "Neutrophil"],
        "early": cells[adata.obs["true_time"] < 0.7],
        "blasts": np.r_[cells, blasts(6_000)],
        "one population": cells + 0.2 * np.outer(lineage == "B", np.arange(12) == 0),
    }[change]
    staining = reference().match(cells)
    assert np.abs(staining.shift).max() < NOTABLE_SHIFT / 3
    assert error(staining.apply(cells[:400]), cells[:400]) < 0.01


def test_cells_without_their_like_and_small_samples_stay():
    for cells in (blasts(1_000), stained(marrow(1, MIN_CELLS - 1)).X):
        staining = reference().match(cells)
        assert np.isnan(staining.shift).all()
        np.testing.assert_array_equal(staining.apply(cells), cells)


def test_the_order_of_the_cells_does_not_matter():
    cells = stained(marrow(1, 4_000)).X
    np.testing.assert_array_equal(
        reference().match(cells).curves.source, reference().match(cells[::-1]).curves.source
    )


@given(st.integers(0, 1_000), st.integers(1, 4), st.sampled_from(["constant", "whole", "wild", "tiny"]))
def test_curves_rise_whatever_the_values(seed, n_markers, kind):
    rng = np.random.default_rng(seed)
    known, cells = rng.gamma(1, rng.uniform(0.5, 3, (2, 1, n_markers)), (2, 300, n_markers)).astype(
        np.float32
    )
    if kind == "constant":
        [known, cells][seed % 2][:, 0] = 1
    elif kind == "whole":
        known, cells = known.round(), cells.round()
    elif kind == "wild":
        [known, cells][seed % 2][0] = 1e30
    else:
        known, cells = 1e-6 * known, 1e-6 * cells
    staining = StainedPopulations.of(known).match(cells)
    assert (np.diff(staining.curves.source) > 0).all()
    assert np.isfinite(staining.apply(cells)).all()
