import anndata
import flowio
import numpy as np
import pandas as pd
import pytest
from fcs_files import FLOW_PANEL, flow_events, with_stains, write_fcs, write_spilled

import timeflow as tf
from timeflow.cli import main

STAINS = ["CD34 PE", "CD38", "CD3", "CD4", "CD8", "CD19", "pSTAT5", "CD3"]


def run(*arguments):
    assert main(list(map(str, arguments))) == 0


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Write simulated marrow as two raw files, with a state marker and a dim copy of CD3."""
    folder = tmp_path_factory.mktemp("study")
    cells = tf.datasets.simulated_marrow(1_200, 6, n_lineages=2)
    values = 150 * np.sinh(5 * cells.X / cells.X.max())
    noise = np.random.default_rng(0).lognormal(6, 1, len(values))
    values = np.column_stack([values, noise, values[:, 2] / 3 + noise / 100])
    values[0, 0] = 10_000
    with_stains(folder / "a.001", values[:600], STAINS)
    with_stains(folder / "b.fcs", values[600:], STAINS)
    row = cells.obs_names.get_loc(cells.uns["root"])
    return folder, f"a.001:{row}" if row < 600 else f"b:{row - 600}"


def test_inspect_gives_the_evidence_and_a_panel_to_edit(study, tmp_path, capsys):
    run("inspect", study[0], "--write-panel", tmp_path / "panel.csv")
    line = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("pSTAT5"))
    assert all(words in line for words in ("state marker", "plotted only", "it marks signalling"))
    panel = pd.read_csv(tmp_path / "panel.csv").assign(cofactor=200)
    panel["role"] = panel["role"].replace("state", "none")
    panel.to_csv(tmp_path / "panel.csv", index=False)
    run("inspect", study[0], "--panel", tmp_path / "panel.csv")
    shown = capsys.readouterr().out
    assert "7 markers" in shown
    assert "arcsinh, cofactor 200" in shown


def test_a_run_is_steered_by_type_markers_and_writes_its_lineages_to_fcs(study, tmp_path):
    run("run", study[0], "--root", study[1], "--out", tmp_path)
    adata = anndata.read_h5ad(tmp_path / "result.h5ad")
    assert list(adata.uns["timeflow"]["features"]) == [*STAINS[:2], "CD3 (FL3-A)", *STAINS[3:6]]
    assert len(set(tf.get.ranking(adata)["marker"])) == len(STAINS)
    drawn = {panel.get_ylabel() for panel in np.ravel(tf.pl.trends(adata, lineages=False, show=False))}
    assert {"CD34", "CD3", "pSTAT5"} < drawn
    assert len(drawn) == len(STAINS) - 1

    fates = adata.obsm["timeflow_fate_probabilities"]
    copies = [flowio.FlowData(tmp_path / "fcs" / name) for name in ("a.001.fcs", "b.fcs")]
    added = np.concatenate([copy.as_array(preprocess=False) for copy in copies])[:, len(STAINS) :]
    np.testing.assert_allclose(added[:, 0], adata.obs["timeflow_pseudotime"], rtol=1e-6)
    assert list(np.array(["shared", *fates])[added[:, 1].astype(int)]) == list(adata.obs["timeflow_lineage"])
    np.testing.assert_allclose(added[:, 2:], fates, rtol=1e-6)
    assert copies[0].pnr_values == copies[1].pnr_values
    assert list(tf.read(tmp_path / "fcs").var_names) == list(adata.var_names)


def test_a_matrix_that_is_to_be_ignored_may_be_broken(data_dir, capsys):
    run("inspect", data_dir / "ungated" / "Bcells3.fcs", "--no-compensation")
    assert "Transform: logicle" in capsys.readouterr().out


def test_raw_spectral_data_are_named_as_such(data_dir, capsys):
    run("inspect", data_dir / "instruments" / "aurora_raw.fcs")
    assert "raw detector, not unmixed" in capsys.readouterr().out


def test_projection_takes_a_panel_and_refuses_a_file_without_its_matrix(tmp_path):
    panel = pd.DataFrame({"channel": ["FITC-A", "PE-A", "APC-A"], "marker": ["T", "helper", ""]})
    panel["role"] = ["type", "type", "unused"]
    (tmp_path / "new").mkdir()
    write_spilled(tmp_path / "new" / "a.fcs")
    write_fcs(tmp_path / "new" / "b.fcs", flow_events(), FLOW_PANEL)
    healthy = tf.read(tmp_path / "new" / "a.fcs", panel=panel)
    for step in (tf.pp.compensate, tf.pp.transform, tf.pp.scale):
        step(healthy)
    tf.tl.pseudotime(healthy, "a:0", weights="euclidean")
    reference = tf.Reference.from_adata(healthy)
    table = tf.tl.project_files(tmp_path / "new", reference, tmp_path / "out", panel=panel)
    assert list(table["status"]) == ["projected", "failed"]
    assert "no spillover matrix" in table["error"][1]
    for files in (tmp_path / "new", tmp_path / "new" / "b.fcs"):
        with pytest.raises(ValueError, match="no spillover matrix"):
            tf.tl.project(tf.read(files, panel=panel), reference)


def test_the_layer_of_an_h5ad_file_can_be_named(timeflow, tmp_path):
    cells = tf.datasets.simulated_marrow(600, 6, n_lineages=1)
    noise = np.random.default_rng(0).permutation(cells.X)
    layered = anndata.AnnData(obs=cells.obs, var=cells.var, layers={"other": noise, "normalised": cells.X})
    layered.write_h5ad(tmp_path / "in.h5ad")
    command = ["run", tmp_path / "in.h5ad", "--root", "CD34 high", "--out", tmp_path]
    status, _, messages = timeflow(*command)
    assert (status, "--layer" in messages) == (1, True)
    run(*command, "--layer", "normalised")
    obs = tf.read(tmp_path / "result.h5ad").obs
    assert obs["timeflow_pseudotime"].corr(obs["true_time"]) > 0.9
