"""Each result follows from the present values, or is removed, or is refused."""

import anndata
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import timeflow as tf
from timeflow.data.checksums import Inputs

TIME = "timeflow_pseudotime"


@pytest.fixture(scope="module")
def analysed():
    adata = tf.datasets.simulated_marrow(600, 8, n_lineages=2, shares=[1, 1])
    adata.obsm["X_umap"] = np.random.default_rng(0).random((600, 2))
    tf.tl.pseudotime(adata, adata.uns["root"])
    tf.tl.lineages(adata)
    tf.tl.trends(adata)
    return adata


@pytest.fixture
def adata(analysed):
    return analysed.copy()


@pytest.mark.parametrize("first", [{"use_rep": "X_umap"}, {"markers": ["CD34", "CD38"]}])
@pytest.mark.parametrize(("second", "key"), [({"use_rep": "X"}, "timeflow"), ({}, "timeflow"), ({}, "new")])
def test_an_earlier_input_does_not_stick(adata, analysed, first, second, key):
    tf.tl.pseudotime(adata, adata.uns["root"], **first)
    tf.tl.pseudotime(adata, adata.uns["root"], key_added=key, **second)
    np.testing.assert_array_equal(adata.obs[f"{key}_pseudotime"], analysed.obs[TIME])


def test_only_a_density_that_the_user_fitted_sets_the_default(adata):
    tf.tl.density(adata, markers=["CD34", "CD38"], steps=5)
    tf.tl.pseudotime(adata, 0, key_added="default")
    tf.tl.pseudotime(adata, 0, use_rep="X", key_added="named")
    assert list(adata.uns["default"]["features"]) == ["CD34", "CD38"]
    assert list(adata.uns["named"]["features"]) == list(adata.var_names)


def test_a_subset_makes_a_reference_only_with_its_old_values(adata):
    assert tf.Reference.from_adata(adata[1:]).n_cells == 599
    adata.X[300, 2] += 0.01
    with pytest.raises(ValueError, match="stale"):
        tf.Reference.from_adata(adata[1:])


@pytest.mark.parametrize(
    "use", [tf.tl.trends, tf.tl.lineages, tf.metrics.entropy, tf.get.fates, tf.pl.lineages, tf.pl.paths]
)
@pytest.mark.parametrize("change", [lambda values: 2 * values, lambda values: values[::-1].copy()])
def test_values_changed_by_other_means_are_noticed(adata, use, change):
    adata.X = change(adata.X)
    with pytest.raises(ValueError, match=r"stale.*tf\.tl\.(pseudotime|lineages)"):
        use(adata)


def test_a_step_removes_what_came_from_the_former_values(adata, caplog):
    tf.tl.pseudotime(adata, 0, weights="euclidean", key_added="other")
    tf.tl.pseudotime(adata, 0, weights="euclidean", use_rep="X_umap", key_added="embedded")
    tf.pp.scale(adata)
    assert [key for key in adata.obs if key.endswith("pseudotime")] == ["embedded_pseudotime"]
    slots = [*adata.obs, *adata.obsm, *adata.obsp, *adata.varm, *adata.uns]
    assert [key for key in slots if key.startswith(("timeflow", "other"))] == ["timeflow_pp"]
    assert "Run tf.tl.pseudotime again" in caplog.text


def test_a_step_removes_a_time_courses_fit():
    course = tf.datasets.simulated_time_course(n_cells=60, n_genes=8)
    tf.tl.delorean(course, "hour", inference="variational", key_added="mine")
    tf.pp.cell_sizes(course, "hour", adjust=False)
    assert len(tf.get.profiles(course, key="mine")) == 8 * 200
    tf.pp.cell_sizes(course, "hour")
    with pytest.raises(KeyError, match=r"Run tf\.tl\.delorean"):
        tf.pl.profiles(course, key="mine")
    assert not course.varm


def test_curves_go_with_their_lineages_along_any_pseudotime(adata):
    tf.tl.trends(adata, pseudotime_key="true_time", key_added="true")
    tf.tl.lineages(adata, {"only": {"stage": "Neutrophil mature"}})
    assert not adata.varm
    assert "true_trends" not in adata.uns


def test_the_same_result_again_outdates_nothing(adata, analysed, caplog):
    tf.tl.pseudotime(adata, adata.uns["root"])
    tf.tl.lineages(adata)
    assert (adata.uns.keys(), adata.varm.keys()) == (analysed.uns.keys(), analysed.varm.keys())
    assert "outdated" not in caplog.text


@pytest.mark.parametrize("joined", [False, True])
def test_an_ordering_replaces_all_of_a_projection(adata, analysed, joined):
    tf.tl.project(adata, tf.Reference.from_adata(analysed))
    if joined:
        adata = anndata.concat([adata[:300], adata[300:]])
    tf.tl.pseudotime(adata, 0, weights="euclidean")
    assert not {"timeflow_novel", "timeflow_novelty", "timeflow_lineage"} & set(adata.obs)
    assert "timeflow_projection" not in adata.uns
    assert "timeflow_fate_probabilities" not in adata.obsm


def test_a_plot_shows_what_the_tables_hold(adata):
    tf.tl.pseudotime(adata, 0, weights="euclidean")
    tf.tl.trends(adata)
    tf.tl.lineages(adata)
    adata.varm["timeflow_trends"].iloc[0] += 1  # A plot that fitted again would not show this.
    (line,) = tf.pl.trends(adata, "CD34", show=False).lines
    np.testing.assert_array_equal(line.get_ydata(), adata.varm["timeflow_trends"].iloc[0])
    np.testing.assert_array_equal(line.get_ydata(), tf.get.trends(adata, "CD34")["mean"])


def test_stored_curves_make_the_same_tables_as_new_ones(adata):
    adata.obs["half"] = np.arange(600) % 2
    settings = {"markers": ["CD38", "true_time", "CD34"], "groupby": "half"}
    before = adata.copy()
    fitted = tf.get.trends(adata, **settings), tf.get.ranking(adata, **settings)
    assert (adata.uns.keys(), adata.varm.keys()) == (before.uns.keys(), before.varm.keys())
    tf.tl.trends(adata, **settings)
    pd.testing.assert_frame_equal(tf.get.trends(adata, settings["markers"]), fitted[0], atol=1e-6)
    pd.testing.assert_frame_equal(tf.get.ranking(adata, settings["markers"]), fitted[1])


@pytest.mark.parametrize("adjust", [False, True])
def test_cell_sizes_do_not_bar_a_reference(adjust):
    course = tf.datasets.simulated_time_course(n_cells=200, n_genes=10, cell_size=0.5)
    tf.pp.cell_sizes(course, "hour", adjust=adjust)
    tf.tl.pseudotime(course, int(course.obs["true_time"].argmin()), weights="euclidean")
    new = tf.datasets.simulated_time_course(n_cells=200, n_genes=10, cell_size=0.5)
    tf.tl.project(new, tf.Reference.from_adata(course))
    assert new.obs[TIME].corr(course.obs[TIME]) > 0.9


def test_a_result_of_a_later_release_is_refused(adata):
    adata.uns["timeflow"] = adata.uns["timeflow"] | {"version": 99}
    with pytest.raises(ValueError, match="Upgrade timeflow"):
        tf.tl.trends(adata)


@given(st.integers(0, 99), st.sampled_from([np.asfortranarray, sparse.csr_matrix, sparse.csc_array]))
def test_checksums_go_by_values_and_names_alone(seed, container):
    rng = np.random.default_rng(seed)
    values = (rng.normal(size=(30, 5)) * (rng.random((30, 5)) < 0.5)).astype(np.float32)
    adata = anndata.AnnData(values, obs={"group": rng.choice(["a", "b"], 30)})
    inputs, rows = Inputs("", list(adata.var_names), ["group"]), rng.permutation(30)
    other = adata[rows][:, rng.permutation(5)].copy()
    other.X, other.obs["group"] = container(other.X.astype(float)), other.obs["group"].astype("category")
    before = inputs.checksums(adata)
    np.testing.assert_array_equal(inputs.checksums(other), before[rows])
    adata.X[3] = np.where(values[3] == 0, 1, -values[3])
    assert np.flatnonzero(inputs.checksums(adata) != before).tolist() == [3]


def test_joined_cells_are_refused_in_words_and_can_be_ordered_again(adata):
    halves = anndata.concat([adata[:300], adata[300:]], uns_merge="same")
    pd.testing.assert_frame_equal(tf.get.ranking(halves), tf.get.ranking(adata))
    parts = [adata[start::2].copy() for start in range(2)]
    for part in parts:
        tf.tl.pseudotime(part, int(part.obs["true_time"].argmin()))
        tf.tl.lineages(part)
    for merge in ("same", "first"):
        joined = anndata.concat(parts, uns_merge=merge)
        with pytest.raises(ValueError, match="2 different orderings"):
            tf.get.lineages(joined)
    tf.tl.pseudotime(joined, adata.uns["root"])
    assert joined.obs[TIME].corr(adata.obs[TIME]) > 0.99


def test_a_key_that_belongs_to_another_tool_is_refused(adata):
    with pytest.raises(ValueError, match="another key_added"):
        tf.tl.pseudotime(adata, 0, weights="euclidean", key_added="timeflow_lineages")


def test_the_order_of_the_markers_does_not_bar_a_reference(adata):
    assert tf.Reference.from_adata(adata[:, ::-1].copy()).markers == list(adata.var_names)
