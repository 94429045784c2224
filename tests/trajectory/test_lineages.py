import numpy as np
import pandas as pd
import pytest
from forks import fork

from timeflow.trajectory.lineages import read_lineages

TIME = "timeflow_pseudotime"


def test_a_pseudotime_takes_the_fates_of_its_own_tool():
    adata = fork(300)
    adata.obs["palantir_pseudotime"] = adata.obs["dpt_pseudotime"] = adata.obs[TIME]
    adata.obsm["palantir_fate_probabilities"] = adata.obsm["timeflow_fate_probabilities"].to_numpy()
    adata.uns["palantir_fate_probabilities_columns"] = ["a", "b"]
    theirs, ours = read_lineages(adata, "palantir_pseudotime"), read_lineages(adata, "dpt_pseudotime")
    assert [lineage.name for lineage in theirs + ours] == ["a", "b", "Mono", "Ery"]
    late = adata.obs[TIME] > 0.35
    np.testing.assert_array_equal(theirs[1].cells[late], ours[1].cells[late])


def test_cellranks_fates_keep_their_names_in_a_file():
    adata = fork(300)
    adata.obsm["lineages_fwd"] = adata.obsm["timeflow_fate_probabilities"].to_numpy()
    adata.obs["term_states_fwd"] = pd.Categorical(
        adata.obs["stage"].map({"Mono": "b", "Ery": "a"}), ["b", "a"]
    )
    assert [lineage.name for lineage in read_lineages(adata, TIME, fate_key="lineages_fwd")] == ["b", "a"]


def test_masks_can_stand_for_fates():
    adata = fork(300)
    (lineage,) = read_lineages(adata, TIME, "Ery", "timeflow_branch_masks")
    np.testing.assert_array_equal(lineage.cells, adata.obs["stage"] != "Mono")


def test_missing_or_wrong_fates_are_refused():
    adata = fork(300, fates=False)
    with pytest.raises(KeyError, match="has no lineages"):
        read_lineages(adata, TIME, "Ery")
    adata.obsm["X_pca"] = 10 * adata.X
    with pytest.raises(ValueError, match="outside"):
        read_lineages(adata, TIME, fate_key="X_pca")
