import anndata
import flowutils
import numpy as np
import pandas as pd
import pytest
import readfcs
from fcs_files import DYES, FLOW_PANEL, flow_events, spillover_keyword, write_fcs, write_spilled

import timeflow as tf
from timeflow.cytometry.files.fcs import open_data_set


def dyes(adata):
    return np.column_stack([adata.X, adata.obs[["LIVE_DEAD", "BV421-A"]]])


def test_each_file_gets_its_own_matrix_once(tmp_path):
    true = [write_spilled(tmp_path / f"{seed}.fcs", seed=seed)[0] for seed in range(2)]
    order = np.random.default_rng(0).permutation(600)
    adata = tf.read(tmp_path)[order]
    for _ in range(2):
        tf.pp.compensate(adata)
        np.testing.assert_allclose(dyes(adata), np.concatenate(true)[order, 2:6], atol=0.02)
    with pytest.raises(ValueError, match="compensated already"):
        tf.pp.compensate(adata, pd.DataFrame(np.eye(4), columns=DYES))


@pytest.mark.parametrize("keyword", ["$SPILLOVER", "SPILL"])
@pytest.mark.filterwarnings("ignore:Transforming to str index")  # readfcs
def test_readfcs_works_with_a_slash_in_a_name(tmp_path, keyword):
    true, matrix = write_spilled(tmp_path / "a.fcs")
    measured = open_data_set(tmp_path / "a.fcs").stored_values()
    write_fcs(tmp_path / "b.fcs", measured, FLOW_PANEL, {keyword: spillover_keyword(DYES, matrix)})
    adata = readfcs.read(tmp_path / "b.fcs")
    tf.pp.compensate(adata)
    np.testing.assert_allclose(adata.X, true, atol=0.02)
    tf.pp.transform(adata)
    assert np.array_equal(adata[:, "FSC-A"].X[:, 0], true[:, 0])
    assert adata[:, "LIVE/DEAD"].X.max() < 1


@pytest.mark.filterwarnings("ignore:Transforming to str index")  # readfcs
def test_what_pytometry_compensated_is_left_alone(tmp_path):
    write_spilled(tmp_path / "a.fcs")
    adata = readfcs.read(tmp_path / "a.fcs")
    adata.layers["original"] = adata.X.copy()
    assert np.array_equal(tf.pp.compensate(adata, copy=True).X, adata.X)


@pytest.mark.parametrize(
    "name",
    ["B01 KC-A-W---91-US.fcs", "FCS_3.0_Fortessa_PBS_Specimen_001_A1_A01.fcs", "test_comp_example.fcs"],
)
def test_real_files_agree_with_flowutils(data_dir, name):
    path = data_dir / "instruments" / name
    data = open_data_set(path)
    matrix, detectors = flowutils.compensate.get_spill(
        data.keywords.get("SPILL") or data.keywords["$SPILLOVER"]
    )
    all_detectors = data.channel_keywords("N")
    columns = [all_detectors.index(detector) for detector in detectors]
    theirs = flowutils.compensate.compensate(data.stored_values().astype(float), matrix, columns)
    adata = tf.pp.compensate(tf.read(path), copy=True)
    markers = [all_detectors.index(detector) for detector in adata.var["channel"]]
    np.testing.assert_allclose(adata.X, theirs[:, markers], rtol=1e-6, atol=1e-3)


def test_a_given_matrix_may_be_in_percent_in_any_order_and_by_stain(tmp_path):
    true, matrix = write_spilled(tmp_path / "a.fcs")
    names = ["FITC-A :: CD3", "CD4", "LIVE/DEAD", "BV421-A"]
    pd.DataFrame(100 * matrix, names, names).iloc[[2, 0, 3, 1], ::-1].to_csv(tmp_path / "spill.csv")
    adata = tf.pp.compensate(tf.read(tmp_path / "a.fcs"), tmp_path / "spill.csv", copy=True)
    np.testing.assert_allclose(dyes(adata), true[:, 2:6], atol=0.02)


@pytest.mark.parametrize("exported", ["compensated", "transformed"])
def test_exports_are_not_compensated_again(tmp_path, exported):
    panel = {f"Comp-{d}" if d in DYES and exported == "compensated" else d: s for d, s in FLOW_PANEL.items()}
    values = flow_events() if exported == "compensated" else np.arcsinh(flow_events() / 150)
    keywords = {"SPILL": spillover_keyword(DYES, np.eye(4) + np.eye(4, k=1) / 4)}
    adata = tf.read(write_fcs(tmp_path / "a.fcs", values, panel, keywords))
    tf.pp.compensate(adata)
    assert np.array_equal(adata.X, values[:, 2:4])
    with pytest.raises(ValueError, match=f"{exported} already"):
        tf.pp.compensate(adata, pd.DataFrame(np.eye(4), columns=DYES))


@pytest.mark.parametrize(
    ("keyword", "message"),
    [
        ("2,FITC-A, ,1,0.1,0,1", "names '', which is not one of the channels"),
        ("2,FITC-A,PE-A,1,1,1,1", "cannot be inverted"),
        ("2,FITC-A,PE-A,1,0.1,0", "has 5 entries"),
        ("2,FITC-A,PE-A,1.1,-0.1,-0.2,1.1", "diagonal"),
        ("2,FITC-A,CD3,1,0.1,0,1", "names a channel twice"),
        (None, r"\['bad'\] have no spillover matrix"),
    ],
)
def test_a_bad_matrix_changes_nothing(tmp_path, keyword, message):
    write_spilled(tmp_path / "a.fcs")
    write_fcs(tmp_path / "bad.fcs", flow_events(), FLOW_PANEL, {"SPILL": keyword})
    adata = tf.read(tmp_path)
    with pytest.raises(ValueError, match=message):
        tf.pp.compensate(adata)
    assert np.array_equal(dyes(adata), dyes(tf.read(tmp_path)))
    assert "timeflow_pp" not in adata.uns


def test_compensation_comes_first(tmp_path, caplog):
    write_spilled(tmp_path / "a.fcs")
    adata = tf.pp.transform(tf.read(tmp_path), copy=True)
    assert "tf.pp.compensate was not run" in caplog.text
    with pytest.raises(ValueError, match="comes before"):
        tf.pp.compensate(adata)


@pytest.mark.parametrize("uns_merge", [None, "same", "first"])
def test_concatenated_files_are_not_left_uncompensated(tmp_path, uns_merge):
    for seed in range(2):
        write_spilled(tmp_path / f"{seed}.fcs", seed=seed)
    joined = anndata.concat([tf.read(path) for path in sorted(tmp_path.iterdir())], uns_merge=uns_merge)
    joined.write_h5ad(tmp_path / "joined.h5ad")
    for adata in (joined, tf.read(tmp_path / "joined.h5ad")):
        for step in (tf.pp.compensate, tf.pp.transform):
            with pytest.raises(ValueError, match=r"concat drops it\. Read the files together"):
                step(adata)
    tf.pp.transform(joined, "logicle")
    assert joined.X.max() < 1.1


def test_concatenated_mass_cytometry_is_treated_as_if_read_together(data_dir):
    paths = [data_dir / f"marrow_fcs/{name}.fcs" for name in ("HSC", "MPP")]
    joined, together = anndata.concat([tf.read(path) for path in paths]), tf.read(paths)
    for adata in (joined, together):
        tf.pp.compensate(adata)
        tf.pp.transform(adata)
    np.testing.assert_array_equal(joined.X, together.X)


def test_h5ad_files_that_never_had_a_record_have_not_lost_one(tmp_path):
    values = np.random.default_rng(0).lognormal(7, 2, (200, 3))
    for name in "ab":
        anndata.AnnData(values).write_h5ad(tmp_path / f"{name}.h5ad")
    adata = tf.read(tmp_path)
    tf.pp.compensate(adata)
    tf.pp.transform(adata)
    assert adata.uns["timeflow_pp"]["transform"]["method"] == "logicle"
