import numpy as np
import pytest
from anndata import AnnData
from scipy import sparse
from sklearn.neighbors import KNeighborsClassifier

import timeflow as tf


@pytest.mark.parametrize("container", [np.array, sparse.csr_matrix])
def test_each_population_shows_its_own_markers_however_rare(container):
    group = np.repeat(["common", "rare"], [5_000, 10])
    values = np.c_[group == "rare", np.arange(5_010) % 7 / 6, group == "common"].astype(np.float32)
    adata = AnnData(container(values), obs={"group": group}, var={"var_names": ["148-CD34", "CD45", "CD3"]})
    panel = tf.pl.populations(adata, "group", show=False)
    levels = dict(
        zip([name.get_text() for name in panel.get_xticklabels()], panel.images[0].get_array().T, strict=True)
    )
    assert [name.get_text() for name in panel.get_yticklabels()] == ["common (5,000)", "rare (10)"]
    np.testing.assert_allclose(
        [levels["CD3"], levels["CD34"], levels["CD45"]], [[1, 0], [0, 1], [0.5, 0.5]], atol=0.1
    )


def test_the_map_keeps_stages_apart_and_is_the_default_plane():
    adata = tf.datasets.simulated_marrow(1_500, n_lineages=3)
    tf.tl.pseudotime(adata, adata.uns["root"], weights="euclidean")
    tf.tl.embed(adata)
    places, stages = adata.obsm["timeflow_map"], adata.obs["stage"]
    assert KNeighborsClassifier().fit(places[::2], stages[::2]).score(places[1::2], stages[1::2]) > 0.85
    assert tf.pl.paths(adata, show=False).get_xlabel() == "MAP 1"
