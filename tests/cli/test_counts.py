import anndata as ad
import numpy as np
import pytest
import scanpy as sc
from simulated_rna import dividing

import timeflow as tf
from timeflow.cli import main


def test_raw_counts_go_to_a_report_that_names_each_step_and_to_a_zoom(tmp_path, capsys, caplog):
    cells = tf.datasets.simulated_counts(600, 400, n_lineages=2, changing=0.5, n_batches=2)
    cells.write_h5ad(tmp_path / "counts.h5ad")
    arguments = ["run", tmp_path / "counts.h5ad", "--root", cells.uns["root"], "--batch-key", "batch"]
    assert main([*map(str, arguments), "--out", str(tmp_path / "out")]) == 0
    said, page = capsys.readouterr().err, (tmp_path / "out/report.html").read_text(encoding="utf-8")
    for step in ("normalize_total", "log1p", "highly_variable_genes", "align_genes", "scale", "pca"):
        assert f".pp.{step}" in said
        assert f".pp.{step}" in page
    adata = ad.read_h5ad(*(tmp_path / "out").glob("*.h5ad"))
    assert adata.obs["timeflow_pseudotime"].corr(adata.obs["true_time"]) > 0.9
    assert (adata.layers["counts"] != cells[:, adata.var_names].X).nnz == 0
    top = tf.get.drivers(adata)["marker"].iloc[0]
    assert cells.var.loc[top, "kind"] in ("driver", "primed")
    assert top in page
    keep = f"lineage = {tf.get.lineages(adata)['lineage'][0]}"
    caplog.clear()
    assert len(tf.get.lineages(tf.run(tmp_path / "out", tf.Recipe(keep=keep)))) == 1
    assert "outdated" not in caplog.text


def fractional(cells):
    cells.X = cells.X.astype(np.float32)
    cells.X.data *= np.random.default_rng(0).uniform(0.9, 1, cells.X.nnz).astype(np.float32)


def normalised(cells):
    cells.layers["counts"] = cells.X.copy()
    sc.pp.normalize_total(cells)


@pytest.mark.parametrize("change", [fractional, normalised])
def test_other_unlogged_amounts_take_the_steps_of_counts(timeflow, tmp_path, change):
    cells = tf.datasets.simulated_counts(400, 200, n_lineages=1, changing=0.5)
    change(cells)
    cells.write_h5ad(tmp_path / "in.h5ad")
    status, _, messages = timeflow(
        "run", tmp_path / "in.h5ad", "--root", cells.uns["root"], "--out", tmp_path
    )
    assert status == 0, messages
    assert "sc.pp.log1p" in messages
    adata = ad.read_h5ad(tmp_path / "result.h5ad")
    assert adata.obs["timeflow_pseudotime"].corr(adata.obs["true_time"]) > 0.9
    given = cells[:, adata.var_names]
    assert (adata.layers["counts"] != given.layers.get("counts", given.X)).nnz == 0


def test_a_cell_without_a_batch_is_named_and_makes_no_batch_of_its_own(timeflow, tmp_path):
    cells = tf.datasets.simulated_counts(200, 150, n_batches=2)
    cells.obs.loc[cells.obs_names[:30], "batch"] = np.nan
    cells.write_h5ad(tmp_path / "in.h5ad")
    options = ["--root", cells.uns["root"], "--batch-key", "batch", "--out", tmp_path]
    status, _, messages = timeflow("run", tmp_path / "in.h5ad", *options)
    assert (status, "30 cells have no batch in the column 'batch'" in messages) == (1, True)


@pytest.mark.parametrize("batches", [[], ["--batch-key", "batch"]])
def test_the_cell_cycle_is_set_aside_and_the_recipe_says_so(timeflow, tmp_path, batches):
    cells, root = dividing()
    cells.obs["batch"] = np.tile(["a", "b"], 250)
    cells.X[::2, 160:] *= 8 if batches else 1
    cells.obs["first"] = np.where(np.arange(500) == root, "yes", "no")
    cells.write_h5ad(tmp_path / "in.h5ad")
    options = ["--root", "first=yes", "--ignore", "cell cycle", *batches, "--out", tmp_path]
    status, _, messages = timeflow("run", tmp_path / "in.h5ad", *options)
    assert status == 0, messages
    obs = ad.read_h5ad(tmp_path / "result.h5ad").obs
    assert obs["timeflow_pseudotime"].corr(obs["true_time"]) > 0.85
    assert 'ignore = ["cell cycle"]' in (tmp_path / "recipe.toml").read_text(encoding="utf-8")
    assert "(cell cycle) were kept from steering" in (tmp_path / "report.html").read_text(encoding="utf-8")
