"""Doubts are rows of a result's record, and the log shows the same ones."""

import anndata
import numpy as np
import pytest
from cohorts import patient

import timeflow as tf


def test_noise_is_doubted_in_the_log_and_in_the_record(caplog, tmp_path):
    adata = anndata.AnnData(np.random.default_rng(0).normal(size=(600, 8)).astype(np.float32))
    tf.tl.pseudotime(adata, 0, key_added="noise")
    tf.tl.lineages(adata, key_added="noise")
    adata.write_h5ad(tmp_path / "a.h5ad")
    doubts = tf.get.doubts(anndata.read_h5ad(tmp_path / "a.h5ad"), key="noise")
    assert set(zip(doubts["tool"], doubts["kind"], strict=True)) == {
        ("pseudotime", "no trajectory"),
        ("lineages", "no trajectory"),
    }
    assert sorted(caplog.messages) == sorted(doubts["message"])
    assert tf.get.doubts(adata).empty
    with pytest.raises(KeyError, match="no results under 'other'"):
        tf.get.doubts(adata, key="other")


def test_a_doubt_follows_its_lineage_and_goes_with_it():
    adata = patient(1, 1_500)
    adata.obs["sample"] = np.where(adata.obs["stage"].str.startswith("Erythroid"), "sorted", "whole")
    tf.tl.pseudotime(adata, {"stage": "HSC"}, check_input=False)
    tf.tl.lineages(adata, {"N": {"stage": "Neutrophil mature"}, "E": {"stage": "Erythroid mature"}})
    tf.tl.rename_lineages(adata, {"E": "N", "N": "Other"})
    (doubt,) = tf.get.doubts(adata).query("kind == 'one sample' and lineage == 'N'").itertuples()
    assert "'N' comes almost wholly from one sample, sorted" in doubt.message
    tf.tl.pseudotime(adata, {"stage": "Erythroid mature"}, check_input=False)
    assert "lineages" not in set(tf.get.doubts(adata)["tool"])


def test_a_comparison_keeps_its_doubts():
    adata = tf.datasets.simulated_marrow(1_200, n_lineages=1)
    adata.obs["sample"], adata.obs["group"] = list("abcd") * 300, list("xxyy") * 300
    tf.tl.compare(adata, "sample", "group", control="x", pseudotime_key="true_time")
    assert tf.get.doubts(adata)[["kind", "tool"]].to_numpy().tolist() == [["few samples", "compare"]]


def test_modules_go_with_their_trends_and_drivers_hold_for_no_subset():
    adata = tf.datasets.simulated_counts(600, 150)
    along = {"pseudotime_key": "true_time", "fate_key": "true_branch_masks"}
    tf.tl.trends(adata, **along)
    tf.tl.drivers(adata, **along)
    tf.tl.modules(adata)
    for table in (tf.get.drivers, tf.get.modules):
        with pytest.raises(ValueError, match="stale"):
            table(adata[:300].copy())
    tf.tl.trends(adata, **along)
    assert len(tf.get.modules(adata))
    tf.tl.trends(adata, smoothness=100, **along)
    assert "timeflow_modules" not in adata.uns
    assert "timeflow_module" not in adata.var
