import anndata
import numpy as np
import pytest
from scipy import sparse

import timeflow as tf


@pytest.mark.parametrize("layout", [np.array, sparse.csr_matrix])
def test_sizes_are_median_offsets_of_common_genes_and_are_removed_once(layout):
    course = tf.datasets.simulated_time_course(60, 9, cell_size=0.5)
    course.X[10:, 0] = 0
    before, table = course.X.copy(), course.to_df().iloc[:, 1:]
    expected = (table - table.groupby(course.obs["hour"]).transform("mean")).median(axis=1).to_numpy()
    course.X = layout(course.X)
    for adjust in (False, True, True):
        tf.pp.cell_sizes(course, "hour", adjust=adjust)
    np.testing.assert_allclose(course.obs["cell_size"], expected, atol=1e-5)
    np.testing.assert_allclose(course.X, before - expected[:, None], atol=1e-5)


def test_sizes_match_those_of_the_paper(data_dir):
    course = anndata.read_h5ad(data_dir / "timecourse/windram.h5ad")
    adjusted, course.X = course.X, course.layers["unadjusted"]
    np.testing.assert_allclose(tf.pp.cell_sizes(course, "capture", copy=True).X, adjusted, atol=1e-4)


def test_a_wide_sparse_matrix_is_not_made_dense():
    course = tf.datasets.simulated_time_course(10, 2_001)
    course.X = sparse.csr_matrix(course.X)
    with pytest.raises(ValueError, match="adjust=False"):
        tf.pp.cell_sizes(course, "hour")
    tf.pp.cell_sizes(course, "hour", adjust=False)
    assert sparse.issparse(course.X)


def test_too_few_common_genes_are_refused():
    with pytest.raises(ValueError, match="too few"):
        tf.pp.cell_sizes(tf.datasets.simulated_time_course(10, 2), "hour")


def test_only_adjusting_outdates_the_principal_components():
    course = tf.datasets.simulated_time_course(cell_size=1.0)
    course.obsm["X_pca"] = course.X[:, :2].copy()
    assert "X_pca" in tf.pp.cell_sizes(course, "hour", adjust=False, copy=True).obsm
    assert "X_pca" not in tf.pp.cell_sizes(course, "hour", adjust=True, copy=True).obsm
