import numpy as np
import pandas as pd
import pytest
from fcs_files import FLOW_PANEL, flow_events, with_stains, write_fcs

import timeflow as tf

CATALYST = "fcs_colname,antigen,marker_class\nFITC-A,CD3e,type\nBV421-A,pS6,state\nAPC-A,NA,none\n"


@pytest.fixture
def file(tmp_path):
    return write_fcs(tmp_path / "a.fcs", flow_events(), FLOW_PANEL)


def read(file, text):
    (file.parent / "panel.csv").write_text(text)
    return tf.read(file.parent, panel=file.parent / "panel.csv")


def test_a_catalyst_panel_names_and_chooses_the_markers(file):
    adata = read(file, CATALYST)
    assert adata.var["role"].to_dict() == {"CD3e": "type", "pS6": "state"}
    assert np.array_equal(adata.X, flow_events()[:, [2, 5]])
    kinds = adata.uns["timeflow_files"]["channels"].set_index("name")["kind"]
    assert list(kinds[["CD4", "LIVE_DEAD", "FSC-A"]]) == ["unused", "viability", "scatter"]


def test_the_inferred_table_changes_nothing_until_it_is_edited(tmp_path):
    stains = ["CD3", "CD3", "CD4", "CD8", "CD19", "CD20", "+CD34", "pSTAT5", "Live/Dead", ""]
    file = with_stains(tmp_path / "a.fcs", np.random.default_rng(0).lognormal(6, 2, (50, 10)), stains)
    inferred = tf.read(file)
    table = tf.io.panel_table(inferred)
    assert sorted(table["role"]) == ["copy", "state", *["type"] * 6, "unstained", "viability"]
    tf.io.write_table(table.set_index("channel"), tmp_path / "panel.csv")
    again = tf.read(file, panel=tmp_path / "panel.csv")
    assert again.var.equals(inferred.var)
    assert again.obs.equals(inferred.obs)
    table.loc[table["marker"] == "pSTAT5", "role"] = "type"
    assert tf.read(file, panel=table).var.loc["pSTAT5", "role"] == "type"


def test_cofactors_choose_arcsinh(file):
    adata = read(file, "channel;cofactor\nFITC-A;2,5\nPE-A;\n")
    np.testing.assert_allclose(
        tf.pp.transform(adata, copy=True).X, np.arcsinh(adata.X / [2.5, 150]), rtol=1e-5
    )
    assert tf.pp.transform(adata, "logicle", copy=True).uns["timeflow_pp"]["transform"]["method"] == "logicle"
    assert list(
        tf.pp.transform(adata, cofactor={"CD4": 9}, copy=True).uns["timeflow_pp"]["transform"]["cofactor"]
    ) == [2.5, 9]


def test_a_panel_gives_no_marker_anothers_name(file):
    write_fcs(file.parent / "b.fcs", flow_events(), FLOW_PANEL | {"FITC-A": "CD4", "PE-A": "CD3"})
    with pytest.raises(ValueError, match=r"'CD3' is 'CD3' in a\.fcs, but 'CD4' in b\.fcs"):
        read(file, "channel,marker\nFITC-A,CD3\n")
    table = tf.io.panel_table(tf.read(file.parent))
    assert np.array_equal(tf.read(file.parent, panel=table).X[300:], flow_events()[:, [3, 2]])


def test_a_panel_can_correct_swapped_stains(file, caplog):
    adata = read(file, "channel,marker\nFITC-A,CD4\nPE-A,CD3\n")
    assert adata.var["channel"].to_dict() == {"CD4": "FITC-A", "CD3": "PE-A"}
    assert "renames 'CD3' on FITC-A to 'CD4'" in caplog.text


def test_a_panel_applies_to_h5ad_files(file):
    tf.read(file).write_h5ad(file.parent / "a.h5ad")
    panel = pd.DataFrame({"channel": ["FITC-A", "PE-A"], "marker": ["T", ""], "role": ["type", "state"]})
    assert tf.read(file.parent / "a.h5ad", panel=panel).var["role"].to_dict() == {"T": "type", "CD4": "state"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("metal,name\nFITC-A,CD3\n", "needs a column 'channel' or 'marker'"),
        (CATALYST.replace("state", "stat"), "Row 3 has the role 'stat'"),
        ("channel,cofactor\nFITC-A,-5\n", "cofactor '-5"),
        (CATALYST + "FITC-A,CD5,type\n", "two rows for 'FITC-A'"),
        (CATALYST + "FL9-A,CD5,type\n", r"a\.fcs: It lacks the panel table's CD5 on 'FL9-A'"),
        ("channel,marker\nFITC-A,CD3\nPE-X,CD5\n", "lacks the panel table's CD5"),
    ],
)
def test_bad_panels(file, text, message):
    with pytest.raises(ValueError, match=message):
        read(file, text)


@pytest.mark.parametrize(
    "text", ["marker\nCD3\nCD4\n", "marker;role\nCD3;\nCD4;\n", "marker,role\nCD3\nCD4,NA\n"]
)
def test_a_panel_may_have_one_cell_in_each_row(tmp_path, text):
    path = write_fcs(tmp_path / "b.fcs", flow_events(), FLOW_PANEL | {"BV421-A": "CD8"})
    assert list(read(path, text).var_names) == ["CD3", "CD4"]
