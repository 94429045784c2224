import anndata as ad

import timeflow as tf
from timeflow.cli import main


def test_raw_counts_go_to_a_report_that_names_each_step(tmp_path, capsys):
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
