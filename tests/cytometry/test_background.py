import logging

import anndata
import numpy as np
import pandas as pd
import pregated
import pytest
from pregated import BACKGROUND, ROOT

import timeflow as tf
from timeflow import report
from timeflow.cytometry.background import judge_markers
from timeflow.cytometry.noise import noise_floor, predicted_share
from timeflow.report._ordering import _steering

SIGNALS = ["Ly6G", "CD43", "CD11b", "Ly6C", "CD45"]
each_instrument = pytest.mark.parametrize("kind", ["gated", "spreading"])


def background(adata):
    return list(judge_markers(adata).query("background").index)


def ordered(kind, **options):
    adata = tf.pp.scale(pregated.transformed(kind, 2_000), copy=True)
    tf.tl.pseudotime(adata, ROOT, **options)
    return adata


def test_the_predicted_share_is_that_of_a_regression_for_each_marker():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(300, 4)) + np.outer(rng.normal(size=300), [0, 1, 2, 0])
    values[:, 3] += values[:, 1] ** 2
    expected = []
    for column, own in enumerate(values.T):
        others = np.delete(values, column, axis=1)
        residual = np.linalg.lstsq(np.c_[np.ones(300), others, others**2], own, rcond=None)[1][0]
        expected.append(max(1 - residual / (300 - 7) / own.var(ddof=1), 0))
    np.testing.assert_allclose(predicted_share(values), expected, atol=1e-4)


@pytest.mark.parametrize("mean", [0, 50, 150])
def test_the_negative_values_give_the_spread_of_the_noise(mean):
    values = np.random.default_rng(0).normal(mean, 100, 20_000)
    assert noise_floor(values) == pytest.approx(233, rel=0.1)


@pytest.mark.parametrize("kind", [*pregated.MASS, *pregated.FLOW])
def test_background_is_found_before_and_after_scaling_and_in_any_order(kind):
    adata = pregated.transformed(kind, 2_000)
    assert background(adata) == background(tf.pp.scale(adata, copy=True)[::-1]) == BACKGROUND


@pytest.mark.parametrize(("kind", "cofactor"), [("a few counts", 5), ("round zero", 150)])
def test_background_is_found_after_an_arcsinh_elsewhere(kind, cofactor):
    adata = anndata.AnnData(np.arcsinh(pregated.measured(kind, 2_000).to_df() / cofactor))
    assert background(adata) == background(tf.pp.scale(adata, copy=True)) == BACKGROUND
    # Other features, and values without the instrument's zero, are left alone.
    assert background(anndata.AnnData(adata.X)) == []
    adata.X = (adata.X - adata.X.mean(axis=0)) / adata.X.std(axis=0)
    assert background(adata) == []


@pytest.mark.parametrize("kind", ["sparse", "round zero"])
@pytest.mark.parametrize(
    "positive",
    [
        pytest.param(lambda rng, time: 30 * (rng.random(len(time)) < 0.005), id="rare"),
        pytest.param(lambda rng, time: 12 * (rng.random(len(time)) < 0.3), id="unrelated"),
        pytest.param(lambda rng, time: 8 * (time > 0.5) * (rng.random(len(time)) < 0.5), id="dim fate"),
    ],
)
def test_a_positive_population_is_no_background(kind, positive):
    assert background(pregated.transformed(kind, 4_000, positive=positive)) == BACKGROUND[1:]


def test_scaling_does_not_stretch_background_unless_asked():
    adata = pregated.transformed("gated", 1_000)
    scaled, stretched = (tf.pp.scale(adata, stretch_background=asked, copy=True) for asked in (False, True))
    assert scaled[:, BACKGROUND].X.max() < 0.25
    assert (stretched.X.max(axis=0) == 1).all()
    np.testing.assert_array_equal(scaled[:, SIGNALS].X, stretched[:, SIGNALS].X)
    replayed = tf.pp.replay(pregated.measured("gated", 1_000), scaled)
    np.testing.assert_allclose(replayed[:, BACKGROUND].X, scaled[:, BACKGROUND].X, atol=1e-6)


@each_instrument
def test_background_neither_steers_nor_names_a_lineage(kind, caplog, tmp_path):
    with caplog.at_level(logging.INFO, "timeflow"):
        adata = ordered(kind)
    assert "As background, these do not steer: CD19, CD3, NK1.1." in caplog.text
    tf.tl.lineages(adata)
    assert adata.obs["timeflow_pseudotime"].corr(adata.obs["true_time"], method="spearman") > 0.89
    assert set(tf.get.lineages(adata)["lineage"].item().split()) == {"Ly6G+", "CD11b+"}

    adata.write_h5ad(tmp_path / "ordered.h5ad")
    table = tf.get.markers(anndata.read_h5ad(tmp_path / "ordered.h5ad")).set_index("marker")
    assert list(table.query("background and not steers and reason == 'background'").index) == BACKGROUND
    measured = pregated.measured(kind, 2_000).to_df().quantile([0, 0.5, 1]).T
    np.testing.assert_allclose(table.loc[measured.index, ["low", "median", "high"]], measured, 1e-3, 0.05)
    variances = adata[:, SIGNALS].to_df().var()
    np.testing.assert_allclose(table.loc[SIGNALS, "weight"], variances / variances.sum(), rtol=1e-4)
    assert table.loc["CD45", "change"] < 0.02 < table.loc["CD45", "weight"]


def test_named_markers_steer_with_a_doubt_but_name_no_lineage():
    adata = tf.pp.scale(pregated.transformed("gated", 2_000), stretch_background=True, copy=True)
    tf.tl.pseudotime(adata, ROOT, markers=[*SIGNALS, "CD19", "CD3"])
    tf.tl.lineages(adata)
    table = tf.get.markers(adata).set_index("marker")
    assert table.loc[BACKGROUND, "background"].all()
    assert table.loc[BACKGROUND, "reason"].tolist() == ["", "", "not chosen"]
    assert "CD19, CD3" in tf.get.doubts(adata).set_index("kind").loc["background", "message"]
    links = tf.get.links(adata)
    words = pd.concat([links["lineage"], links["rising"], links["falling"]])
    assert not words.str.contains("CD19|CD3").any()


@each_instrument
def test_cells_that_are_positive_for_the_references_background_are_novel(kind, tmp_path):
    healthy = pregated.transformed(kind, 2_000)
    tf.pp.scale(healthy)
    tf.tl.density(healthy, steps=20)
    tf.tl.pseudotime(healthy, ROOT)
    assert list(healthy.uns["timeflow"]["features"]) == SIGNALS
    assert "background" not in set(tf.get.doubts(healthy)["kind"])
    tf.Reference.from_adata(healthy).save(path := tmp_path / "healthy.tfref")

    patient = pregated.measured(kind, 1_000, 1, lambda rng, time: 100 * (np.arange(len(time)) < 100))
    tf.tl.project(patient, path)
    positive, obs = patient.obs_names.astype(int) < 100, patient.obs
    assert obs["timeflow_novel"][positive].all()
    assert obs["timeflow_novel"][~positive].mean() < 0.05
    assert obs["timeflow_pseudotime"].corr(obs["true_time"]) > 0.88
    assert patient.uns["timeflow_projection"]["samples"]["novel_markers"].item() == "CD19 high"
    with pytest.raises(KeyError, match="were projected"):
        tf.get.markers(patient)

    again = pregated.measured(kind, 2_000)
    tf.tl.density(again, reference=path)
    assert again.obs["timeflow_log_density"].corr(healthy.obs["timeflow_log_density"]) > 0.99


def test_samples_that_differ_in_their_background_make_one_reference():
    healthy = ordered("sparse")
    other = tf.pp.replay(pregated.measured("sparse", 1_000, 1, lambda rng, time: 50 * time), healthy)
    tf.tl.pseudotime(other, ROOT)
    assert tf.Reference.from_adata([healthy, other]).markers == [*SIGNALS, *BACKGROUND]


def test_genes_are_listed_by_their_components():
    adata = tf.datasets.simulated_counts(200, 150)
    tf.tl.pseudotime(adata, 0, n_pcs=3)
    table = tf.get.markers(adata)
    assert sorted(table["marker"]) == ["X_pca[0]", "X_pca[1]", "X_pca[2]"]
    assert table["steers"].all()
    assert not table["background"].any()


def test_the_report_shows_what_steered():
    adata = ordered("gated")
    facts = report.preprocessing_steps(adata)
    assert facts["Scaling"] == "each marker to [0, 1], except the background: CD19, CD3 and NK1.1"
    text, _, steering, others = _steering(adata).blocks
    assert text["text"].endswith("CD19, CD3 and NK1.1.")
    assert sorted(row[0] for row in steering["rows"]) == sorted(SIGNALS)
    assert [row[:2] for row in others["rows"]] == [[name, "background"] for name in BACKGROUND]
