import anndata
import numpy as np
import pytest
from cohorts import TIME, cohort, healthy, patient, projected, reference, write_raw

import timeflow as tf
from timeflow.stats.scores import auc


def place(adata, **options):
    return tf.tl.project(adata, reference(), copy=True, **options)


def test_cells_get_the_mean_of_their_nearest_reference_cells():
    placed, cells = place(patient(1, 200), max_novelty=np.inf, align=False), healthy()
    placed = placed[placed.obs["timeflow_novelty"] <= 1]  # The others may be placed with a marker dimmed.
    distances = np.linalg.norm(placed.layers["timeflow_markers"][:, None] - cells.X, axis=2)
    nearest = distances.argsort(axis=1)[:, :10]
    np.testing.assert_allclose(placed.obs[TIME], cells.obs[TIME].to_numpy()[nearest].mean(axis=1))
    fates = cells.obsm["timeflow_fate_probabilities"].to_numpy()[nearest].mean(axis=1)
    np.testing.assert_allclose(placed.obsm["timeflow_fate_probabilities"], fates, atol=1e-5)
    mature = placed.obs[placed.obs["stage"].str.endswith("mature")]
    assert (mature["timeflow_lineage"].astype(str) == mature["stage"].astype(str)).mean() > 0.95


def test_blasts_stand_out_and_get_no_time(caplog):
    adata = patient(1)
    adata.X[:400, adata.var_names.get_indexer(["CD34", "CD16", "CD235a"])] = 0.8
    placed = place(adata)
    blasts, rest = placed.obs[:400], placed.obs[400:]
    assert blasts[TIME].isna().all()
    assert blasts["timeflow_lineage"].isna().all()
    assert not placed.obsm["timeflow_branch_masks"][:400].any(axis=None)
    assert placed.obs["timeflow_fate_entropy"].isna().equals(placed.obs[TIME].isna())
    assert rest["timeflow_novel"].mean() < 0.04
    sample = tf.get.projection(placed).iloc[0]
    assert sample["foreign_share"] == placed.obs["timeflow_foreign"].mean() == pytest.approx(0.2, abs=0.002)
    assert {"CD34 high", "CD16 high", "CD235a high"} <= set(sample["foreign_markers"].split(", "))
    assert "has no pseudotime, in 1 sample: sample (400 cells, 20.0%: CD" in caplog.text
    assert "shifted" not in caplog.text


@pytest.mark.parametrize(("marker", "rise"), [("CD16", 0.5), ("CD16", 1), ("CD13", 0.6), ("CD71", 1)])
def test_cells_that_are_only_brighter_are_flagged_and_keep_their_place(marker, rise):
    adata = patient(1)
    before = place(adata).obs[:400]
    adata.X[:400, adata.var_names.get_loc(marker)] += rise
    placed = place(adata)
    after = placed.obs[:400]
    assert after["timeflow_novel"].mean() > 0.9
    assert after[TIME].notna().mean() > 0.95
    assert (after[TIME] - before[TIME]).abs().median() < 0.02
    assert (after["timeflow_lineage"] == before["timeflow_lineage"]).mean() > 0.85
    assert tf.get.projection(placed)["novel_markers"].tolist() == [f"{marker} high"]


def test_a_sample_that_lacks_a_few_markers_is_placed_less_surely(caplog):
    whole, short = place(patient(1)), place(patient(1)[:, 2:].copy())
    assert short.obs[TIME].corr(whole.obs[TIME]) > 0.9
    assert short.obs["timeflow_novel"].mean() < 0.04
    early = whole.obs["true_time"] < 0.3
    assert (
        short.obs["timeflow_pseudotime_sd"][early].mean()
        > 1.3 * whole.obs["timeflow_pseudotime_sd"][early].mean()
    )
    assert "missing in 1 sample: sample (CD34, CD38)" in caplog.text
    holes = patient(1)
    holes.X[:5, 0] = np.nan
    with pytest.raises(ValueError, match="5 cells have NaN"):
        place(holes)


def test_raw_files_are_preprocessed_exactly_once(tmp_path):
    known = tf.read(write_raw(tmp_path / "healthy.fcs", patient(1)))
    for step in (tf.pp.compensate, tf.pp.transform, tf.pp.scale):
        step(known)
    tf.tl.pseudotime(known, {"CD34": "high", "CD38": "low"}, weights="euclidean")
    made = tf.Reference.from_adata(known)
    raw = tf.read(write_raw(tmp_path / "patient.fcs", patient(2), spill=0.3))
    values = raw.X.copy()
    tf.tl.project(raw, made)
    assert (values == raw.X).all()
    assert raw.obs["timeflow_novel"].mean() < 0.05
    for again in (raw, tf.pp.compensate(raw, copy=True), tf.pp.replay(raw, known)):
        np.testing.assert_array_equal(tf.tl.project(again, made, copy=True).obs[TIME], raw.obs[TIME])
    with pytest.raises(ValueError, match="other parameters"):
        tf.tl.project(tf.pp.transform(raw, "arcsinh", cofactor=100, copy=True), made)


def test_markers_are_matched_by_name():
    adata = patient(1, 300)
    other = anndata.concat([adata[:, ::-1], anndata.AnnData(adata.X[:, :1], adata.obs)], axis=1)
    other.var_names = [f"BV421-{name}" if name == "CD34" else name.lower() for name in other.var_names]
    placed = place(other)
    np.testing.assert_array_equal(placed.obs[TIME], place(adata).obs[TIME])
    assert np.isnan(placed.layers["timeflow_markers"]).any(axis=0).tolist() == [False] * 10 + [True]
    lacking = adata[:, 4:].copy()
    with pytest.raises(KeyError, match=r"lack the markers \['CD34', 'CD38', 'CD15', 'CD71'\], and at most 3"):
        tf.tl.project(lacking, reference())
    assert TIME not in lacking.obs


def test_a_marker_that_does_not_place_the_cells_is_found_on_another_dye():
    known, new = patient(1, 300), patient(2, 50)
    for adata, dye in ((known, "PE"), (new, "APC")):
        adata.var_names = [*adata.var_names[:-1], f"{dye}-CD11b"]
    tf.tl.pseudotime(known, 0, markers=known.var_names[:-1], weights="euclidean", method="paper")
    tf.tl.project(new, tf.Reference.from_adata(known))
    record = new.uns["timeflow_projection"]
    assert (record["markers"][-1], record["reference_markers"][-1]) == ("APC-CD11b", "PE-CD11b")


def test_a_shifted_sample_is_named_and_aligned_to_place_it_only(caplog):
    clean, shifted = patient(1), patient(1)
    shifted.X[:, 1] += 0.12
    shifted.X[:, 2] *= 0.75
    both = cohort({"clean": clean, "shifted": shifted, "blocked": patient(2, blocked=True)})
    plain, aligned = place(both, align=False), place(both)
    assert tf.get.projection(aligned)["shifted_markers"].tolist() == ["", "CD38, CD15", ""]
    assert "shifted (CD38, CD15)" in caplog.text
    np.testing.assert_array_equal(aligned.obs[TIME][2_000:4_000], place(shifted).obs[TIME])
    np.testing.assert_array_equal(aligned.layers["timeflow_markers"], plain.layers["timeflow_markers"])

    def error(adata):
        times = adata.obs[TIME].to_numpy()
        return np.nanmean(np.abs(times[2_000:4_000] - times[:2_000]))

    assert error(aligned) < error(plain) / 3
    assert aligned.obs["timeflow_novel"].mean() < 0.03


def test_results_survive_a_file_and_can_be_drawn(tmp_path):
    projected().copy().write_h5ad(tmp_path / "cells.h5ad")
    adata = anndata.read_h5ad(tmp_path / "cells.h5ad")
    tf.tl.trends(adata, layer="timeflow_markers")
    curve = adata.varm["timeflow_trends_Erythroid mature"].loc["CD235a"]
    assert curve.iloc[-1] - curve.iloc[0] > 0.4
    sizes = adata.uns["timeflow_lineages"]["terminals"]["n_cells"]
    assert sizes["Erythroid mature"] == (adata.obs["timeflow_lineage"] == "Erythroid mature").sum()


def test_an_earlier_ordering_is_replaced_whole():
    placed = place(healthy(), align=False)
    assert placed.obs[TIME].corr(healthy().obs[TIME]) > 0.99
    assert placed.obs["timeflow_novel"].mean() == pytest.approx(0.01, abs=0.001)
    assert "timeflow" not in placed.uns
    assert not placed.obsp


def test_an_embedding_must_be_vouched_for():
    known, new = patient(1, 500), patient(2, 1)
    for adata in (known, new):
        adata.obsm["X_joint"] = adata.X[:, :6]
    tf.tl.pseudotime(known, {"stage": "HSC"}, use_rep="X_joint", method="paper", weights="euclidean")
    made = tf.Reference.from_adata(known)
    with pytest.raises(ValueError, match="same space"):
        tf.tl.project(new, made)
    tf.tl.project(new, made, use_rep="X_joint", max_novelty=np.inf)
    assert np.isfinite(new.obs[[TIME, "timeflow_pseudotime_sd"]]).all(axis=None)


def test_a_population_left_out_of_real_marrow_is_novel(data_dir):
    marrow = anndata.read_h5ad(data_dir / "ordering" / "marrow.h5ad")
    known, new = marrow[::8], marrow[1::8].copy()
    known = known[known.obs["stage"] != "NK"].copy()
    tf.tl.pseudotime(known, {"stage": "HSC"}, method="paper", weights="euclidean")
    tf.tl.project(new, tf.Reference.from_adata(known))
    novelty, absent = new.obs["timeflow_novelty"], new.obs["stage"] == "NK"
    assert auc(novelty[~absent], novelty[absent]) > 0.95


def test_trends_follow_the_values_that_were_placed():
    adata = place(patient(1))
    along = {"markers": "CD16", "lineages": False, "copy": True}
    default, placed = (tf.tl.trends(adata, **along, layer=layer) for layer in (None, "timeflow_markers"))
    assert not np.allclose(adata.X, adata.layers["timeflow_markers"])
    assert default.varm["timeflow_trends"].equals(placed.varm["timeflow_trends"])
