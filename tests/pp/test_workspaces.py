"""A workspace means what it means in FlowJo: its matrix, its charts' edges, its clocks and its folders."""

import unicodedata
from importlib.util import find_spec

import anndata
import numpy as np
import pandas as pd
import pytest
from fcs_files import DYES, FLOW_PANEL, flow_events, write_fcs, write_spilled
from hypothesis import given
from hypothesis import strategies as st
from workspaces import (
    axis,
    boolean,
    dimension,
    drawn,
    population,
    sample,
    spillover,
    vertices,
    write_gating_ml,
    write_workspace,
)

import timeflow as tf

pytestmark = pytest.mark.skipif(not find_spec("flowkit"), reason="needs FlowKit, the extra 'gates'")

ALL = population("Cells", {"FSC-A": (0, None)})
HELPERS = population("CD4+", {"Comp-PE-A": (1_000, None)})
TOP = 262_144


def gated(adata, folder, *samples, **options):
    return tf.pp.gate(adata, write_workspace(folder / "a.wsp", *samples), copy=True, **options)


def gates_of(*arguments, **options):
    return gated(*arguments, **options).obsm["timeflow_gates"]


def kinds(adata):
    return tf.get.doubts(adata)["kind"].tolist()


def write_miscompensated(path, share=0.4, seed=0):
    """Write a file whose own matrix is poor. Give the true CD3 and CD4, and the right matrix."""
    true = flow_events()[np.random.default_rng(seed).permutation(300)]
    measured = true.copy()
    measured[:, 3] += share * true[:, 2]
    write_fcs(path, measured, FLOW_PANEL, {"$SPILLOVER": "2,FITC-A,PE-A,1,0.05,0,1"})
    return true[:, 2:4], spillover(["FITC-A", "PE-A"], [[1, share], [0, 1]])


def assert_true_values(adata, true):
    np.testing.assert_allclose(adata[:, ["CD3", "CD4"]].X, true, atol=0.01, rtol=1e-5)


def test_compensation_and_thresholds_use_the_matrix_of_the_gates(tmp_path):
    true, matrix = write_miscompensated(tmp_path / "a.fcs")
    adata = gated(tf.read(tmp_path), tmp_path, sample("a.fcs", HELPERS, matrix=matrix))
    adata.write_h5ad(tmp_path / "gated.h5ad")
    adata, inside = tf.read(tmp_path / "gated.h5ad"), true[:, 1] >= 1_000
    assert tf.pp.gate(adata, keep="CD4 >= 1000", copy=True).n_obs == inside.sum()
    tf.pp.compensate(adata)
    assert_true_values(adata, true)
    tf.pp.gate(adata, tmp_path / "a.wsp")
    assert np.array_equal(adata.obsm["timeflow_gates"]["CD4+"], inside)
    assert not kinds(adata)


def test_cells_from_elsewhere_get_the_workspaces_matrix_too(tmp_path):
    true, matrix = write_miscompensated(tmp_path / "a.fcs")
    values = tf.read(tmp_path).to_df().set_axis(["FITC-A", "PE-A"], axis=1)
    adata = gated(anndata.AnnData(values), tmp_path, sample("a.fcs", HELPERS, matrix=matrix), template="a")
    for cells in (
        tf.pp.compensate(adata, copy=True),
        tf.pp.compensate(anndata.AnnData(values), tmp_path / "a.wsp", copy=True),
    ):
        np.testing.assert_allclose(cells.X[:, :2], true, atol=0.01, rtol=1e-5)


def test_values_that_were_compensated_otherwise_are_doubted(tmp_path):
    true, matrix = write_miscompensated(tmp_path / "a.fcs")
    adata = gated(
        tf.pp.compensate(tf.read(tmp_path), copy=True), tmp_path, sample("a.fcs", HELPERS, matrix=matrix)
    )
    assert kinds(adata) == ["workspace's matrix"]
    for cells in (adata, tf.pp.gate(adata, tmp_path / "a.wsp", copy=True)):
        assert np.array_equal(cells.obsm["timeflow_gates"]["CD4+"], true[:, 1] >= 1_000)


def test_workspaces_and_mtx_files_serve_as_a_matrix(tmp_path):
    (a, first), (b, second) = (
        write_miscompensated(tmp_path / f"{n}.fcs", s) for n, s in (("a", 0.4), ("b", 0.2))
    )
    path = write_workspace(tmp_path / "a.wsp", sample("b.fcs", matrix=second), sample("a.fcs", matrix=first))
    assert_true_values(tf.pp.compensate(tf.read(tmp_path), path, copy=True), np.r_[a, b])
    with pytest.raises(ValueError, match="several matrices"):
        tf.io.read_spillover(path)
    # FlowJo does not declare the prefixes in these files.
    (tmp_path / "b.mtx").write_text(f"<gating:gatingML>{second}</gating:gatingML>")
    for source in (tmp_path / "b.mtx", write_workspace(path, sample("other.fcs", matrix=second))):
        assert_true_values(tf.pp.compensate(tf.read(tmp_path / "b.fcs"), source, copy=True), b)
    with pytest.raises(ValueError, match="has no spillover matrix"):
        tf.pp.compensate(tf.read(tmp_path), write_workspace(path, sample("a.fcs")))
    (tmp_path / "b.mtx").write_text("%%MatrixMarket matrix coordinate integer general")
    with pytest.raises(ValueError, match=r"b\.mtx cannot be read as XML.*FlowJo 10"):
        tf.io.read_spillover(tmp_path / "b.mtx")


def test_flowjo_writes_the_slash_of_a_detector_as_an_underscore(tmp_path):
    write_fcs(tmp_path / "a.fcs", values := flow_events()[:, 2:4], {"B 530/30-A": "", "YG 586/15-A": ""})
    matrix = spillover(["B 530_30-A", "YG 586_15-A"], [[1, 0.4], [0, 1]])
    drawn_on = sample("a.fcs", population("CD4+", {"Comp-YG 586_15-A": (1_000, None)}), matrix=matrix)
    adata = tf.pp.compensate(gated(tf.read(tmp_path), tmp_path, drawn_on), copy=True)
    np.testing.assert_allclose(adata.X[:, 1], true := values @ [-0.4, 1], atol=0.01, rtol=1e-5)
    assert np.array_equal(adata.obsm["timeflow_gates"]["CD4+"], true >= 1_000)


def test_a_spectral_matrix_gates_but_does_not_compensate(tmp_path):
    write_fcs(tmp_path / "a.fcs", true := flow_events(), FLOW_PANEL)
    matrix = spillover(["FITC-A", "PE-A"], [[1, 1]]).replace(
        '<data-type:parameter data-type:name="PE-A"/>', ""
    )
    adata = gated(
        tf.read(tmp_path),
        tmp_path,
        sample("a.fcs", population("Dye", {"Comp-FITC-A": (900, None)}), matrix=matrix),
    )
    assert np.array_equal(adata.obsm["timeflow_gates"]["Dye"], true[:, 2:4].mean(axis=1) >= 900)
    assert kinds(adata) == ["workspace's matrix"]
    with pytest.raises(ValueError, match="spectral"):
        tf.pp.compensate(adata, tmp_path / "a.wsp")


@pytest.mark.parametrize("gate_first", [True, False])
def test_new_files_get_the_one_matrix_of_a_workspace_unless_they_have_their_own(tmp_path, gate_first):
    _, matrix = write_miscompensated(tmp_path / "a.fcs")
    path, source = (
        write_workspace(tmp_path / "a.wsp", sample("a.fcs", HELPERS, matrix=matrix)),
        tf.read(tmp_path),
    )
    if not gate_first:
        tf.pp.compensate(source, path)
    tf.pp.gate(source, path, keep="CD4+")
    tf.pp.compensate(source)
    source.write_h5ad(tmp_path / "source.h5ad")
    source, (true, _) = tf.read(tmp_path / "source.h5ad"), write_miscompensated(tmp_path / "b.fcs", seed=1)
    replayed = tf.pp.replay(tf.read(tmp_path / "b.fcs"), source)
    assert_true_values(replayed, true[true[:, 1] >= 1_000])
    assert not kinds(replayed)

    true, matrix = write_miscompensated(tmp_path / "c.fcs", 0.7)
    own = gated(tf.read(tmp_path / "c.fcs"), tmp_path, sample("c.fcs", HELPERS, matrix=matrix))
    for new in (own, tf.pp.compensate(own, copy=True)):
        assert_true_values(tf.pp.replay(new, source), true[true[:, 1] >= 1_000])


def test_matrices_that_differ_by_file_are_not_replayed(tmp_path):
    samples = [
        sample(f"{n}.fcs", HELPERS, matrix=write_miscompensated(tmp_path / f"{n}.fcs", s)[1])
        for n, s in (("a", 0.4), ("b", 0.2))
    ]
    source = tf.pp.compensate(gated(tf.read(tmp_path), tmp_path, *samples), copy=True)
    true, _ = write_miscompensated(tmp_path / "c.fcs", 0.05)
    replayed = tf.pp.replay(tf.read(tmp_path / "c.fcs"), source)
    assert_true_values(replayed, true)
    assert np.array_equal(replayed.obsm["timeflow_gates"]["CD4+"], true[:, 1] >= 1_000)
    assert kinds(replayed) == ["not replayed"]


def test_a_template_does_not_spread_one_files_own_matrix(tmp_path):
    (a, matrix), (b, _) = (write_spilled(tmp_path / f"{name}.fcs", seed=n) for n, name in enumerate("ab"))
    adata = gated(
        tf.read(tmp_path), tmp_path, sample("a.fcs", HELPERS, matrix=spillover(DYES, matrix)), template="a"
    )
    assert_true_values(tf.pp.compensate(adata, copy=True), np.r_[a, b][:, 2:4])


@pytest.mark.parametrize("kind", ["linear", "log", "biex", "logicle", "fasinh"])
@pytest.mark.parametrize("template", [None, "a"])
def test_a_gate_that_reaches_the_edge_holds_the_events_off_the_chart(tmp_path, kind, template):
    values = flow_events()
    values[:30, 3], values[30:50, 3] = np.linspace(TOP, 9e5, 30), -5e4
    write_fcs(tmp_path / "a.fcs", values, FLOW_PANEL)
    bottom = {"linear": 0, "log": 1}.get(kind, -2e4)
    corners = vertices((0, 1_000), (TOP, 1_000), (TOP, TOP), (0, TOP))
    gates = [
        population("Bright", {"PE-A": (1_000, TOP)}),
        population("Short", {"PE-A": (1_000, 250_000)}),
        population("Dim", {"PE-A": (bottom, 1_000)}),
        drawn("Polygon", "PolygonGate", ["FSC-A", "PE-A"], corners),
    ]
    drawn_on = sample("a.fcs", *gates, axes=axis("PE-A", kind) + axis("FSC-A"))
    found, bright = gates_of(tf.read(tmp_path), tmp_path, drawn_on, template=template), values[:, 3] >= 1_000
    assert np.array_equal(found, np.transpose([bright, bright & (values[:, 3] < TOP), ~bright, bright]))


@given(st.integers(-50_000, 50_000), st.floats(0, np.pi))
def test_the_same_picture_of_an_ellipse_gives_the_same_count(tmp_path_factory, start, angle):
    places = np.random.default_rng(0).uniform(0, 256, (500, 2))
    along, across = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    adata = anndata.AnnData(pd.DataFrame(start + 500 * places, columns=["FITC-A", "PE-A"]).rename(index=str))
    foci, edge = (
        128 + np.array([80 * along, -80 * along]),
        128 + np.array([100 * along, -100 * along, 60 * across, -60 * across]),
    )
    outline = f"<gating:foci>{vertices(*foci)}</gating:foci><gating:edge>{vertices(*edge)}</gating:edge>"
    axes = "".join(axis(name, minRange=start, maxRange=start + 128_000) for name in adata.var_names)
    drawn_on = sample("a", drawn("Oval", "EllipsoidGate", adata.var_names, outline), axes=axes)
    found = gates_of(adata, tmp_path_factory.getbasetemp(), drawn_on, template="a")["Oval"]
    assert np.array_equal(found, np.hypot((places - 128) @ along / 100, (places - 128) @ across / 60) <= 1)


@pytest.mark.parametrize(
    "scale", ['flin transforms:T="1000" transforms:A="0"', 'flog transforms:T="1000" transforms:M="2"']
)
def test_gating_ml_moves_events_to_the_bounds_of_a_scale(tmp_path, scale):
    write_fcs(tmp_path / "a.fcs", values := flow_events(), FLOW_PANEL)
    bounds = 'transforms:id="s" transforms:boundMin="0" transforms:boundMax="1"'
    side = dimension("PE-A", 0, 1.01, 'gating:compensation-ref="uncompensated" gating:transformation-ref="s"')
    path = write_gating_ml(
        tmp_path / "a.xml",
        f"<transforms:transformation {bounds}><transforms:{scale}/></transforms:transformation>",
        f'<gating:RectangleGate gating:id="All">{side}</gating:RectangleGate>',
    )
    assert values[:, 3].min() < 0 < 2_000 < values[:, 3].max()
    assert tf.pp.gate(tf.read(tmp_path), path, copy=True).obsm["timeflow_gates"]["All"].all()


def test_a_template_keeps_flowjos_clock(tmp_path):
    ticks = {"$TIMESTEP": "0.1"}
    write_fcs(tmp_path / "a.fcs", flow_events(), FLOW_PANEL, ticks)
    write_fcs(tmp_path / "b.fcs", flow_events(), FLOW_PANEL, ticks)
    write_fcs(
        tmp_path / "c.fcs", flow_events(), FLOW_PANEL, ticks | {"$BTIM": "23:59:00", "$ETIM": "00:01:00.5"}
    )
    gates = population("Early", {"Time": (0, 19.9)}), population("To the end", {"Time": (19.9, 59)})
    drawn_on = sample("a.fcs", *gates, axes=axis("Time", gain=0.2, maxRange=59), keywords=ticks)
    adata = gated(tf.read(tmp_path), tmp_path, drawn_on, template="a")
    assert adata.uns["timeflow_gating"]["counts"]["events"].tolist() == [100, 200, 100, 195, 50, 98]


def test_a_files_own_clock_is_stretched_as_flowjo_did(data_dir):
    files = tf.read(data_dir / "gates" / "68983.fcs").uns["timeflow_files"]["files"]
    assert files["clock_rate"].item() == pytest.approx(1.01614699)


def test_in_new_files_gates_on_the_clock_remove_nothing(tmp_path):
    write_fcs(tmp_path / "a.fcs", values := flow_events(), FLOW_PANEL)
    clog, steady = (
        population("Clog", {"Time": (10, 20)}),
        population("T", {"Time": (5, 250), "FITC-A": (1_000, None)}),
    )
    drawn_on = sample("a.fcs", clog, steady, boolean("Not", "Flowing", "Clog"))
    source = gated(tf.read(tmp_path), tmp_path, drawn_on, keep="T, Flowing, not Clog")
    assert source.n_obs < tf.pp.replay(tf.read(tmp_path), source).n_obs == np.sum(values[:, 2] >= 1_000)


@pytest.mark.parametrize(
    ("odd", "axes", "reason"),
    [
        (drawn("CD4+", "CurlyQuad", ["FITC-A", "PE-A"], ""), "", "It is a CurlyQuad"),
        (population("CD4+", {"Ratio": (2, 50)}), axis("Ratio", "log"), "need the channel 'Ratio'"),
        (population("CD4+", {"PE-A": (2, 50)}), axis("PE-A", "miltenyi"), "on a miltenyi axis"),
        (population("CD4+", {"PE-A": (2, 50)}), axis("PE-A", "biex", width=0), "cannot be read"),
        (population("CD4+", {"PE-A": ("two", 50)}), "", "cannot be read.*'two'"),
        (drawn("CD4+", "PolygonGate", ["FITC-A", "PE-A"], vertices((1, 2))), "", "three corners"),
        (boolean("And", "CD4+", "Cells", "CD4+"), "", "depends on itself"),
        (boolean("And", "CD4+", "Cells", "Deleted"), "", "needs the gate 'Deleted'"),
    ],
)
def test_an_odd_gate_is_skipped_by_name_unless_it_is_needed(tmp_path, odd, axes, reason):
    for name in "ab":
        write_fcs(tmp_path / f"{name}.fcs", flow_events(), FLOW_PANEL)
    after = boolean("Not", "Others", "CD4+")
    samples = (
        sample("a.fcs", ALL, HELPERS.replace("Comp-", ""), after),
        sample("b.fcs", ALL, odd, after, axes=axes),
    )
    adata = gated(tf.read(tmp_path), tmp_path, *samples, keep="Cells")
    assert list(adata.obsm["timeflow_gates"]) == ["Cells"]
    assert tf.get.doubts(adata)["message"].str.contains(r"(?s)skipped.*'CD4\+'.*'Others'").tolist() == [True]
    with pytest.raises(ValueError, match=f"'CD4\\+' was skipped.*{reason}"):
        tf.pp.gate(adata, keep="not CD4+")


def test_axes_that_no_gate_uses_do_not_matter_and_a_dot_is_a_name(tmp_path):
    write_fcs(tmp_path / "a.fcs", values := flow_events(), FLOW_PANEL)
    axes = axis("APC-A", "hyperlog") + axis("FITC-A", "biex", width=0)
    adata = gated(
        tf.read(tmp_path),
        tmp_path,
        sample("a.fcs", population(".", {"PE-A": (1_000, None)}), axes=axes),
        keep=".",
    )
    adata.write_h5ad(tmp_path / "a.h5ad")
    assert tf.read(tmp_path / "a.h5ad").n_obs == np.sum(values[:, 3] >= 1_000)
    assert not kinds(adata)


def test_a_real_workspace_with_a_gate_named_dot_opens(data_dir, tmp_path):
    path = data_dir / "reported" / "8_color_ICS_dot_gate_name.wsp"
    detectors = ["FSC-A", "FSC-H", "FSC-W", "SSC-A", *tf.io.read_spillover(path), "Time"]
    values = np.random.default_rng(0).uniform(0, 100_000, (100, len(detectors)))
    adata = tf.read(write_fcs(tmp_path / "a.fcs", values, dict.fromkeys(detectors, "")))
    tf.pp.gate(adata, path, template="101_DEN084Y5_15_E03_009_clean.fcs")
    assert adata.obsm["timeflow_gates"].shape == (100, 14)
    assert not kinds(adata)


@pytest.mark.parametrize(
    "names", [("day1/A1", "day2/A1"), ("x/day1/A1", "y/day1/A1"), ("Zoë", "Rémi"), ("été/A1", "thé/A1")]
)
@pytest.mark.parametrize("forms", [("NFC", "NFD"), ("NFD", "NFC")])
def test_files_are_matched_by_their_folders_and_with_any_accents(tmp_path, names, forms):
    on_disk, listed = ([unicodedata.normalize(form, f"{name}.fcs") for name in names] for form in forms)
    for name in on_disk:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        write_fcs(tmp_path / name, flow_events(), FLOW_PANEL)
    samples = [
        sample(name, population("Early", {"Time": (0, end)}))
        for name, end in zip(listed, (10, 20), strict=True)
    ]
    adata = tf.read([tmp_path / name for name in on_disk])
    for template, counts in ((None, [10, 20]), (on_disk[1], [20, 20])):
        found = gated(adata, tmp_path, *samples[::-1], template=template).uns["timeflow_gating"]["counts"]
        assert found["events"].tolist() == counts
    with pytest.raises(ValueError, match="has no sample for"):
        gated(adata, tmp_path, samples[0])


def test_a_renamed_file_is_known_by_its_first_name(tmp_path):
    adata = tf.read(write_fcs(tmp_path / "donor 7.fcs", flow_events(), FLOW_PANEL, {"$FIL": "Jane.fcs"}))
    samples = [
        sample(f"{name}.fcs", population(name, {"Time": (0, 9)}), keywords={"$FIL": f"{name}.fcs"})
        for name in ("Jane", "Joe")
    ]
    assert list(gates_of(adata, tmp_path, *samples)) == ["Jane"]
    assert "Jane" not in adata.uns["timeflow_files"]["files"].to_csv()


def test_thousands_of_gates_are_applied_and_more_are_refused(tmp_path):
    adata = tf.read(write_fcs(tmp_path / "a.fcs", flow_events(), FLOW_PANEL))
    gates = [population(f"G{n}", {"Time": (0, n)}) for n in range(10_001)]
    assert gates_of(adata, tmp_path, sample("a.fcs", *gates[:2_000])).sum().tolist() == [
        min(n, 300) for n in range(2_000)
    ]
    nested = ALL
    for _ in range(100):
        nested = population("Cells", {"FSC-A": (0, None)}, nested)
    for too_many in (gates, [nested]):
        with pytest.raises(ValueError, match="10,000 gates, nested 100 deep"):
            gated(adata, tmp_path, sample("a.fcs", *too_many))
