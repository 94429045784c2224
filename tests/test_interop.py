"""TimeFlow beside the real scanpy, Palantir and CellRank."""

import warnings
from contextlib import contextmanager

import anndata as ad
import joblib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from manual import run_printed

import timeflow as tf

TIME = "timeflow_pseudotime"


@contextmanager
def theirs():
    """Let other packages' warnings pass. Ours stay errors."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


@pytest.fixture(autouse=True)
def _close_figures(monkeypatch):
    monkeypatch.setattr(plt, "show", lambda: None)
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def palantir():
    with theirs():
        return pytest.importorskip("palantir", reason="needs Palantir, which is in the test extra")


@pytest.fixture(scope="module")
def shared(palantir):
    """One AnnData on which our tools, PAGA, DPT and Palantir have all run."""
    adata = tf.datasets.simulated_marrow(800, 10, n_lineages=2, shares=[1, 1])
    adata.var_names = [*adata.var_names[:-2], "CD14", "pERK1/2"]
    adata.obs["stage"] = adata.obs["stage"].cat.rename_categories({"HSC": "HSC/MPP"})
    adata.uns["lineages"] = {name: ["HSC/MPP", *path[1:]] for name, path in adata.uns["lineages"].items()}
    adata.obs["sample"] = pd.Categorical(["day 1/a", "day 1/b"] * 400)
    adata.obs["score"] = adata.X[:, :3].mean(axis=1)
    root = "cell_17"  # As in the guide.
    adata.obs = adata.obs.rename(index={adata.uns["root"]: root, root: adata.uns["root"]})
    adata.uns["root"] = root
    tf.tl.pseudotime(adata, root=root)
    tf.tl.lineages(adata)
    cd71 = adata.to_df()["CD71"].groupby(adata.obs["timeflow_lineage"], observed=True).mean().drop("shared")
    tf.tl.rename_lineages(adata, {cd71.idxmax(): "Erythroid", cd71.idxmin(): "Neutrophil"})
    adata.obs["hour"] = (adata.obs["true_time"] * 3).round() * 12
    tf.tl.delorean(adata, "hour", n_genes=7, n_sweeps=40, inference="mcmc")
    ends = adata.obs.groupby("lineage", observed=True)["true_time"].idxmax()
    with theirs():
        adata.uns["iroot"] = adata.obs_names.get_loc(root)
        sc.tl.paga(adata, "stage", neighbors_key="timeflow")
        sc.tl.diffmap(adata, neighbors_key="timeflow")
        sc.tl.dpt(adata, neighbors_key="timeflow")
        adata.obsm["X_pca"] = adata.X - adata.X.mean(axis=0)
        palantir.utils.run_diffusion_maps(adata)
        palantir.utils.determine_multiscale_space(adata)
        terminal = pd.Series(ends.index.astype(str), index=ends.to_numpy())
        palantir.core.run_palantir(adata, root, terminal_states=terminal, num_waypoints=100, n_jobs=1)
    tf.tl.trends(adata, [*adata.var_names, "score"], fate_key="palantir_fate_probabilities")
    tf.tl.trends(
        adata, groupby="sample", pseudotime_key="dpt_pseudotime", lineages=False, key_added="by_sample"
    )
    return adata


@pytest.fixture
def adata(shared):
    return shared.copy()


def concordance(adata, key):
    return tf.metrics.ordering(adata, "stage", stages=adata.uns["lineages"], pseudotime_key=key)[
        "concordance"
    ]


def fingerprints(adata):
    """Hash every entry that is not ours."""
    slots = {slot: getattr(adata, slot) for slot in ("obs", "obsm", "obsp", "varm", "uns")}
    return {
        (slot, key): joblib.hash(np.asarray(value) if isinstance(value, pd.Series) else value)
        for slot, entries in slots.items()
        for key, value in entries.items()
        if not key.startswith("timeflow")
    }


def draw_all(adata):
    """Draw every plot of these tools, and list what is in each panel."""
    stages = adata.uns["lineages"]["Erythroid"]
    plots = [
        tf.pl.trends(adata, ["pERK1/2", "score"], color="stage", show=False),
        tf.pl.trends(adata, "pERK1/2", key="by_sample", show=False),
        tf.pl.stages(adata, "stage", pseudotime_key="palantir_pseudotime", show=False),
        tf.pl.heatmap(adata, color="stage", show=False),
        tf.pl.distribution(adata, color="stage", pseudotime_key="dpt_pseudotime", show=False),
        tf.pl.methods(adata, markers="pERK1/2", stage_key="stage", stages=stages, show=False),
        tf.pl.paths(adata, basis="diffmap", color="stage", show=False),
        tf.pl.density(adata, markers=["CD34", "pERK1/2"], show=False),
        tf.pl.lineages(adata, color="stage", show=False),
        tf.pl.trends(adata, "CD71", fate_key="timeflow_fate_probabilities", show=False),
        tf.pl.profiles(adata, "pERK1/2", color="stage", show=False),
        tf.pl.capture_times(adata, show=False),
        tf.pl.convergence(adata, show=False),
        tf.pl.roughness(adata, show=False),
    ]
    pictures = []
    for axes in plots:
        figure = np.ravel(axes)[0].figure
        figure.set_dpi(40)
        figure.canvas.draw()
        pictures.append(np.array(figure.canvas.buffer_rgba()))
    plt.close("all")
    return pictures


def test_everything_survives_h5ad_and_zarr_and_is_drawn_alike(adata, tmp_path):
    adata.write_h5ad(tmp_path / "cells.h5ad")
    again = ad.read_h5ad(tmp_path / "cells.h5ad")
    for picture, original in zip(draw_all(again), draw_all(adata), strict=True):
        np.testing.assert_array_equal(picture, original)
    # zarr makes files for each of the 200 columns of each lineage's curves, so two tables stand for all.
    adata.varm = {key: adata.varm[key] for key in ("timeflow_trends_Erythroid", "by_sample_trends_day 1_a")}
    with theirs():
        adata.write_zarr(tmp_path / "cells.zarr")
    for read in (again, ad.read_zarr(tmp_path / "cells.zarr")):
        pd.testing.assert_frame_equal(read.obs, adata.obs)
        pd.testing.assert_frame_equal(*(a.uns["timeflow_trends"]["ranking"] for a in (read, adata)))
        np.testing.assert_array_equal(*(a.varm["by_sample_trends_day 1_a"] for a in (read, adata)))
        for key in ("timeflow_fate_probabilities", "timeflow_branch_masks"):
            pd.testing.assert_frame_equal(read.obsm[key], adata.obsm[key])
        assert "pERK1/2" in read.varm["timeflow_trends_Erythroid"].index
        assert "HSC/MPP" in read.obs["stage"].cat.categories


def test_paga_and_dpt_run_on_our_graph(adata):
    assert concordance(adata, "dpt_pseudotime") > 0.95
    names = adata.obs["stage"].cat.categories
    links = pd.DataFrame(adata.uns["paga"]["connectivities"].toarray(), names, names)
    assert links.loc["HSC/MPP", "MPP"] > 0.1
    assert links.loc["Neutrophil mature", "Erythroid mature"] == 0


@pytest.mark.slow
def test_umap_and_leiden_run_on_our_graph(adata):
    with theirs():
        run_printed("ecosystem", "sc.tl.leiden", adata=adata, sc=sc)
        run_printed("ecosystem", "paga_path", adata=adata, sc=sc)
    assert adata.obs.groupby("leiden", observed=True)["true_time"].std().mean() < 0.15
    cell, neighbour = adata.obsp["timeflow_distances"].nonzero()
    umap = adata.obsm["X_umap"]
    assert np.linalg.norm(umap[cell] - umap[neighbour], axis=1).mean() < 0.3 * umap.std(axis=0).max()
    assert tf.pl.paths(adata, show=False).get_xlabel() == "UMAP 1"


def test_we_run_on_scanpys_graph_and_leave_others_keys_alone(adata):
    with theirs():
        run_printed("ecosystem", "sc.pp.neighbors", adata=adata, sc=sc)
    before = fingerprints(adata)
    tf.tl.pseudotime(adata, neighbors_key="neighbors")
    tf.tl.trends(adata, pseudotime_key="palantir_pseudotime")
    assert concordance(adata, TIME) > 0.95
    assert fingerprints(adata) == before


def test_paga_path_takes_our_pseudotime(adata):
    adata.obs["dpt_pseudotime"] = adata.obs[TIME]
    panel = plt.subplot()
    with theirs():
        sc.pl.paga_path(adata, ["MPP"], ["CD34", "pERK1/2"], annotations=[], ax=panel, show=False)
    stage = adata[adata.obs["stage"] == "MPP"]
    np.testing.assert_allclose(panel.images[0].get_array()[0], stage.X[stage.obs[TIME].argsort(), 0])


def test_palantir_takes_our_pseudotime_and_trends(adata, palantir):
    with theirs():
        run_printed("ecosystem", "compute_gene_trends", adata=adata, palantir=palantir)
        figure = palantir.plot.plot_gene_trends(adata, ["pERK1/2"], gene_trend_key="timeflow_trends")
    for line, name in zip(figure.axes[0].lines, adata.obsm["branch_masks"], strict=True):
        ours, own = (adata.varm[f"{prefix}_trends_{name}"] for prefix in ("timeflow", "gene"))
        np.testing.assert_array_equal(line.get_ydata(), ours.loc["pERK1/2"])
        at_our_times = np.interp(ours.columns.astype(float), own.columns.astype(float), own.loc["CD34"])
        assert np.corrcoef(at_our_times, ours.loc["CD34"])[0, 1] > 0.9


def test_palantir_takes_our_fates_and_masks(adata, palantir):
    fates = adata.obsm["timeflow_fate_probabilities"]
    tf.tl.trends(adata)
    with theirs():
        palantir.presults.select_branch_cells(adata, TIME, fate_prob_key="timeflow_fate_probabilities")
        figure = palantir.plot.plot_gene_trends(adata, ["CD71"], "timeflow_trends", "timeflow_branch_masks")
    assert (
        list(adata.obsm["branch_masks"]) == [line.get_label() for line in figure.axes[0].lines] == list(fates)
    )


def test_we_take_palantirs_pseudotime_and_fates(adata):
    key = "palantir_pseudotime"
    assert concordance(adata, key) > 0.9
    run_printed("ecosystem", "tf.pl.methods", adata=adata, stages=adata.uns["lineages"]["Erythroid"])
    change = tf.get.ranking(adata).query("marker == 'CD71'").set_index("lineage")["change"]
    assert change["Erythroid"] > 3 * change["Neutrophil"]


def test_cellrank_takes_our_pseudotime_and_we_take_its_fates(adata):
    with theirs():
        cellrank = pytest.importorskip("cellrank", reason="needs CellRank, which needs Python 3.12 or later")
        mature = adata.obs[adata.obs["true_time"] > 0.9].groupby("lineage", observed=True).groups
        ends = {name: list(cells) for name, cells in mature.items()}
        names = run_printed("ecosystem", "GPCCA", adata=adata, cr=cellrank, terminal_cells=ends)
    time = adata.obs[TIME].to_numpy()
    assert np.mean(names["kernel"].transition_matrix @ time > time) > 0.8
    change = tf.get.ranking(adata).query("marker == 'CD71'").set_index("lineage")["change"]
    assert change["Erythroid"] > 3 * change["Neutrophil"]
