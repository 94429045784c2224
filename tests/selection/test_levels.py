import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import timeflow as tf
from timeflow.selection.cells import select_cells
from timeflow.selection.levels import boundary, match_signature, population_levels

SURFACE = ["CD45", "CD45RA", "CD19", "CD11b", "CD4", "CD8", "CD34", "CD20", "CD33", "CD123", "CD38", "CD90"]
PROGENITORS = ["HSC", "MPP", "CMP", "GMP", "MEP"]
STEM_CELLS = {"CD34": "high", "CD38": "low"}


def match(points, high, low=()):
    chosen = [*high, *low]
    wanted, everyone = np.isin(chosen, high), np.ones(len(points), bool)
    return match_signature(points[:, chosen], wanted, np.zeros(len(chosen)), points, everyone)


def two_types(seed, n_cells=6_000):
    """Cells that have either marker 1 or marker 2. The others are noise with a long tail."""
    rng = np.random.default_rng(seed)
    points = rng.gamma(2, 0.04, (n_cells, 8)).astype(np.float32)
    points[np.arange(n_cells), rng.integers(1, 3, n_cells)] += 0.8
    return points


@settings(max_examples=10)
@given(st.integers(0, 99), st.integers(15, 600), st.booleans())
def test_a_population_is_found_however_rare_and_whatever_the_order(seed, size, differs_otherwise):
    points = two_types(seed)
    points[:size, 0] += 1
    points[:size, 3] += 0.5 * differs_otherwise
    points[-3:, 0] = [2, 3, 4]  # debris
    found = match(points, [0])
    assert found.cell < size
    assert not (found.absent | found.missed).any()
    assert match(points[::-1], [0]).cell == len(points) - 1 - found.cell


@pytest.mark.parametrize("seed", range(3))
def test_noise_and_combinations_that_no_cell_has_do_not_match(seed):
    points = two_types(seed)
    assert match(points, [0]).absent.all()
    assert match(points, [1, 2]).missed.any()
    assert match(points, [], [1, 2]).missed.any()
    assert not match(points, [1], [0, 2]).missed.any()


@given(st.integers(0, 99), st.floats(0.01, 0.99))
def test_the_boundary_lies_between_negative_and_positive_cells(seed, share):
    rng = np.random.default_rng(seed)
    positive = rng.random(3_000) < share
    values = rng.normal(0, 0.3, 3_000) + 4 * positive
    levels = population_levels(values, 0, lambda: np.empty((3_000, 0)))
    assert np.array_equal(values > boundary(values, levels), positive)


@pytest.fixture(scope="module")
def marrow(data_dir):
    adata = tf.read(data_dir / "marrow_fcs", markers=[*SURFACE, "110_114-CD3"])
    tf.pp.transform(adata)
    return adata


def thinned(marrow, share, gates=PROGENITORS):
    progenitors = np.random.default_rng(0).permutation(np.flatnonzero(marrow.obs["sample"].isin(gates)))
    return tf.pp.scale(
        marrow[~np.isin(range(marrow.n_obs), progenitors[int(share * marrow.n_obs) :])], copy=True
    )


@pytest.mark.parametrize(
    ("share", "gates"),
    [(1, PROGENITORS), (0.005, PROGENITORS), (0.001, PROGENITORS), (0.001, [*PROGENITORS, "Pre-B I"])],
)
def test_the_root_of_raw_marrow_is_a_stem_cell_however_few_there_are(marrow, share, gates):
    adata = thinned(marrow, share, gates)
    (root,) = select_cells(adata, STEM_CELLS, adata.X, None, "root")
    assert adata.obs["sample"].iloc[root] in ("HSC", "MPP")
    assert adata[adata.obs["sample"].isin(gates), "148-CD34"].X.max() < 1


def test_raw_marrow_has_no_root_without_progenitors_or_with_a_wrong_signature(marrow):
    adata = thinned(marrow, 0, [*PROGENITORS, "Pre-B I"])
    with pytest.raises(ValueError, match=r"No cells match.*no population is positive for 148-CD34"):
        tf.tl.pseudotime(adata, STEM_CELLS)
    with pytest.raises(ValueError, match=r"No cells match the root 'CD4 high, CD19 high'.*not high in"):
        tf.tl.pseudotime(adata, "CD4+CD19+")


@pytest.mark.parametrize("root", [STEM_CELLS, "auto"], ids=["signature", "auto"])
def test_stem_cells_come_first_in_raw_marrow(marrow, root):
    adata = tf.pp.scale(marrow[::5], copy=True)
    tf.tl.pseudotime(adata, root, weights="euclidean")
    times = adata.obs.groupby("sample", observed=True)["timeflow_pseudotime"].median()
    assert adata.obs["sample"][adata.uns["timeflow"]["roots"][0]] in ("HSC", "MPP")
    # In this panel CMP and MEP differ from stem cells in little but CD38, and lie level with them.
    assert times[["HSC", "MPP"]].max() < times.drop(["HSC", "MPP", "CMP", "MEP"]).min()
