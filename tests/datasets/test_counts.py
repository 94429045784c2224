import numpy as np
import pytest

import timeflow as tf


def test_genes_change_as_their_truth_says(tmp_path):
    adata = tf.datasets.simulated_counts(1_500, 300, depth=5_000)
    counts, time, genes = adata.X.toarray(), adata.obs["true_time"], adata.var
    flat = (genes["kind"] == "flat").to_numpy()
    assert flat.mean() == pytest.approx(0.7, abs=0.08)
    for name, changes in adata.varm["true_changes"].items():
        early, late = (
            counts[(adata.obs["fate"] == name) & own].sum(axis=0) for own in (time < 0.3, time > 0.9)
        )
        ratio = np.log2((late + 1) / late[flat].sum() * early[flat].sum() / (early + 1))
        assert np.abs(ratio[~changes & (early > 200)]).max() < 0.7
        drivers = changes & (genes["kind"] == "driver")
        # Some drivers are transient, and others have not finished rising.
        assert np.median(ratio[drivers] / genes["log2_fold_change"][drivers]) == pytest.approx(0.85, abs=0.2)
    adata.write_h5ad(tmp_path / "saved.h5ad")


def test_depth_batches_and_seeds():
    adata, again = (tf.datasets.simulated_counts(400, 100, depth=800, n_batches=2, rng=3) for _ in range(2))
    assert (adata.X != again.X).nnz == 0
    assert np.median(adata.X.sum(axis=1).A1) == pytest.approx(800, rel=0.2)
    assert adata.obs.groupby("batch", observed=True)["true_time"].mean().is_monotonic_increasing
    assert adata.obsm["true_branch_masks"].loc[adata.uns["root"]].all()


@pytest.mark.parametrize("bad", [{"n_genes": 0}, {"n_lineages": 5}, {"changing": 2}, {"depth": 0}])
def test_bad_settings_are_refused(bad):
    with pytest.raises(ValueError, match=r"at least|must be"):
        tf.datasets.simulated_counts(**bad)
