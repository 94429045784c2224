"""Cleaning on real files, and on real cells among simulated junk."""

import anndata
import junk
import numpy as np
import pytest

import timeflow as tf


def flagged(adata):
    return tf.pp.clean(adata, remove=False, copy=True).obs["timeflow_qc"].to_numpy(str)


@pytest.mark.parametrize(("name", "stretch"), junk.DISTURBED.items())
def test_known_disturbances_go_and_the_rest_stays(data_dir, name, stretch):
    unstable = flagged(tf.read(data_dir / "ungated" / f"{name}.fcs")) == "unstable flow"
    inside = junk.within(stretch, len(unstable))
    assert not inside.any() or unstable[inside].mean() > 0.9
    assert unstable[~inside].mean() < (0.05 if inside.any() else 0.02)


def test_autofluorescent_monocytes_are_not_dead(data_dir):
    adata = tf.read(data_dir / "ungated" / "Donor2.fcs")
    reason, size = flagged(adata), adata.obs["FSC-A"]
    assert 0.01 < np.mean(reason == "dead") < 0.02
    # The 4% that are off scale in scatter alone are cells too.
    assert np.mean(reason == "margin") < 0.005
    assert np.mean(reason[size > 150_000] == "dead") < 0.005


def test_real_mass_doublets_hold_the_markers_of_two_cells(data_dir):
    adata = tf.read(data_dir / "batches")
    reason, both = flagged(adata), (adata.to_df()[["CD3", "CD66"]] > 30).all(axis=1)
    assert both[reason == "doublet"].mean() > 0.4
    assert both[reason == "pass"].mean() < 0.01
    files = adata.obs["sample"].to_numpy(str)
    assert min(np.mean(reason[both & (files == name)] == "doublet") for name in set(files)) > 1 / 3


@pytest.mark.parametrize("name", ["originals/sample_masscyt.fcs", "cohort", "marrow_fcs", "gates/68983.fcs"])
def test_gated_files_stay_whole(data_dir, name):
    assert np.mean(flagged(tf.read(data_dir / name)) != "pass") < 0.01


@pytest.mark.parametrize("instrument", ["mass", "flow"])
def test_junk_goes_from_real_marrow(data_dir, tmp_path, instrument):
    simulated, stage = junk.real_marrow(data_dir, instrument, step=2)
    gone, kind = flagged(tf.read(simulated.write(tmp_path / "marrow.fcs"))) != "pass", simulated.kind
    assert gone[~np.isin(kind, [junk.CELL, "doublet"])].mean() > 0.9
    assert gone[kind == "doublet"].mean() > 0.7
    assert gone[kind == junk.CELL].mean() < 0.02
    assert gone[(kind == junk.CELL) & np.isin(stage[simulated.source], ["HSC", "MPP"])].mean() < 0.04


@pytest.fixture(scope="module")
def cleaned_marrow(data_dir, tmp_path_factory):
    """Give the concordance without junk and after cleaning, and each lineage's share of junk and support."""
    tmp_path = tmp_path_factory.mktemp("marrow")
    stages = anndata.read_h5ad(data_dir / "ordering" / "marrow.h5ad", backed="r").uns["lineages"]
    simulated, stage = junk.real_marrow(data_dir, "mass", step=5)
    events = tf.read(simulated.write(tmp_path / "marrow.fcs"), markers=junk.SURFACE)
    events.obs["stage"] = np.where(simulated.kind == junk.CELL, stage[simulated.source], "junk")
    concordance = []
    for adata in (events[simulated.kind == junk.CELL].copy(), events):
        for step in (tf.pp.clean, tf.pp.transform, tf.pp.scale):
            step(adata)
        tf.tl.pseudotime(adata, {"CD34": "high", "CD38": "low"})
        concordance.append(tf.metrics.ordering(adata, "stage", stages=stages)["concordance"])
    tf.tl.lineages(adata)
    shares = (adata.obs["stage"] == "junk").groupby(adata.obs["timeflow_lineage"], observed=True).mean()
    return concordance, shares, tf.get.lineages(adata).set_index("lineage")["support"]


def test_cleaned_marrow_is_ordered_like_the_clean_file(cleaned_marrow):
    (without_junk, cleaned), shares, support = cleaned_marrow
    assert cleaned > without_junk - 0.02
    assert shares.drop(support.index[support < 0.8]).max() < 0.15


@pytest.mark.xfail(
    strict=True, reason="Debris that stays is 18% of a doubted lineage of 144 CD45-low B cells."
)
def test_junk_gathers_in_no_doubted_lineage_either(cleaned_marrow):
    assert cleaned_marrow[1].max() < 0.15


def test_files_of_one_run_all_lose_their_debris(data_dir):
    folder = data_dir / "activation"
    events = tf.read(sorted(folder.glob("*.fcs")), panel=folder / "panel.csv")
    for adata in (events, events[events.obs["sample"] == "Activation_13"].copy()):
        reason, size = flagged(adata), adata.obs["FSC-A"]
        assert (size < 28_000)[reason == "pass"].groupby(
            adata.obs["sample"], observed=True
        ).mean().max() < 0.01
        assert "debris" not in reason[size > 35_000]


@pytest.mark.parametrize("name", ["ungated/Bcells1.fcs", "instruments/influx.fcs"])
def test_tubes_that_share_one_files_events_share_its_cuts(data_dir, name):
    adata = tf.read(data_dir / name)[:24_000].copy()
    adata.obs["timeflow_file"] = adata.obs["sample"] = (np.arange(adata.n_obs) % 4).astype(str)
    assert set(tf.get.cuts(tf.pp.clean(adata, copy=True))["source"]) == {"shared"}


def test_yeast_that_is_off_scale_in_scatter_stays(data_dir):
    assert np.sum(flagged(tf.read(data_dir / "reported" / "attune_yeast.fcs")) == "margin") < 10
