import sys
from importlib.util import find_spec

import anndata
import numpy as np
import pandas as pd
import pytest
from fcs_files import DYES, FLOW_PANEL, flow_events, write_fcs, write_spilled
from workspaces import boolean, dimension, population, sample, spillover, write_gating_ml, write_workspace

import timeflow as tf

needs_flowkit = pytest.mark.skipif(not find_spec("flowkit"), reason="needs FlowKit, the extra 'gates'")

STEPS = (tf.pp.compensate, tf.pp.transform, tf.pp.scale)
BRIGHT = (1_000, None)
HELPERS = population("CD4+", {"Comp-PE-A": BRIGHT})
TREE = (
    population("T/NK", {"Comp-FITC-A": BRIGHT}, HELPERS),
    population("Others", {"Comp-FITC-A": (None, 1_000)}, HELPERS),
)


def gates_of(adata, path, **options):
    return tf.pp.gate(adata, path, copy=True, **options).obsm["timeflow_gates"]


@pytest.fixture
def study(tmp_path):
    """Two files with their own spillover, their workspace, and the true CD3, CD4 and viability."""
    written = [write_spilled(tmp_path / f"{name}.fcs", seed=seed) for seed, name in enumerate("ab")]
    samples = [
        sample(f"{name}.fcs", *TREE, matrix=spillover(DYES, matrix))
        for name, (_, matrix) in zip("ab", written, strict=True)
    ]
    path = write_workspace(tmp_path / "study.wsp", *reversed(samples))
    return tf.read(tmp_path), path, np.concatenate([true[:, 2:5] for true, _ in written]).T


@needs_flowkit
def test_counts_are_flowjos_before_and_after_every_step(data_dir):
    adata, path = tf.read(data_dir / "gates" / "68983.fcs"), data_dir / "gates" / "gating.wsp"
    gated = tf.pp.gate(adata, path, copy=True)
    counts = gated.uns["timeflow_gating"]["counts"].set_index("gate")
    assert counts["flowjo_events"][["B cells", "NK cells", "CD4 T cells"]].tolist() == [2_459, 312, 7_480]
    np.testing.assert_allclose(counts["events"], counts["flowjo_events"], rtol=0.005)
    labels = pd.read_csv(data_dir / "gates" / "gatingResult.csv", header=None)[0].to_numpy()
    labelled = np.isin(labels, counts.index)
    assert np.mean(gated.obs["timeflow_gate"][labelled] == labels[labelled]) > 0.995
    for step in STEPS:
        step(adata)
        assert gates_of(adata, path).equals(gated.obsm["timeflow_gates"])


@needs_flowkit
def test_the_gating_ml_reference_cases_match_event_for_event(data_dir):
    adata, path = tf.read(data_dir / "gates" / "data1.fcs"), data_dir / "gates" / "gml_all_gates.xml"
    found = gates_of(adata, path)
    truth = pd.read_csv(data_dir / "gates" / "gml_truth.csv.gz")
    assert found.shape[1] == 49
    assert np.array_equal(found, truth[found.columns])
    # Some edges lie within a ten-millionth of a value that many events have.
    tf.pp.transform(adata)
    with pytest.raises(ValueError, match=r"cannot be decided.*run tf\.pp\.gate first"):
        tf.pp.gate(adata, path)


@needs_flowkit
def test_each_file_gets_its_own_gates_and_compensation(study, tmp_path):
    adata, path, (cd3, cd4, _) = study
    tf.pp.gate(adata, path)
    gates = adata.obsm["timeflow_gates"]
    assert list(gates) == ["T_NK", "T_NK_CD4+", "Others", "Others_CD4+"]
    assert np.array_equal(gates["T_NK_CD4+"], (cd3 >= 1_000) & (cd4 >= 1_000))
    deepest = np.char.add(np.where(cd3 >= 1_000, "T_NK", "Others"), np.where(cd4 >= 1_000, "_CD4+", ""))
    assert adata.obs["timeflow_gate"].tolist() == deepest.tolist()
    adata.write_h5ad(tmp_path / "gated.h5ad")
    assert tf.read(tmp_path / "gated.h5ad").obsm["timeflow_gates"].equals(gates)


@pytest.mark.parametrize("matrix", [None, pd.DataFrame(np.eye(4) + 0.05 * np.tri(4, k=-1), columns=DYES)])
@needs_flowkit
def test_our_own_steps_and_a_subset_change_nothing(study, matrix):
    adata, path, _ = study
    expected = gates_of(adata, path)
    tf.pp.compensate(adata, matrix)
    for step in STEPS[1:]:
        step(adata)
    rows = np.random.default_rng(0).permutation(600)[:200]
    assert gates_of(adata[rows, ::-1], path).equals(expected.iloc[rows])


@needs_flowkit
def test_an_axis_without_the_prefix_is_not_compensated(tmp_path):
    true, matrix = write_spilled(tmp_path / "a.fcs")
    mixed = population("Mixed", {"Comp-FITC-A": (None, 500), "PE-A": BRIGHT})
    path = write_workspace(tmp_path / "a.wsp", sample("a.fcs", mixed, matrix=spillover(DYES, matrix)))
    adata = tf.read(tmp_path)
    expected = (true[:, 2] < 500) & (adata.X[:, 1] >= 1_000)
    assert not np.array_equal(expected, (true[:, 2] < 500) & (true[:, 3] >= 1_000))
    for cells in (adata, tf.pp.compensate(adata, copy=True)):
        assert np.array_equal(gates_of(cells, path)["Mixed"], expected)


@needs_flowkit
def test_a_compensated_export_is_not_compensated_again(tmp_path):
    true = flow_events()
    panel = {f"Comp-{name}" if name in DYES else name: stain for name, stain in FLOW_PANEL.items()}
    write_fcs(tmp_path / "a.fcs", true, panel)
    for matrix in ("", spillover(DYES, np.eye(4) + 0.3 * np.tri(4, k=-1))):
        path = write_workspace(tmp_path / "a.wsp", sample("a.fcs", *TREE, matrix=matrix))
        assert np.array_equal(gates_of(tf.read(tmp_path), path)["T_NK"], true[:, 2] >= 1_000)


@needs_flowkit
def test_time_runs_on_flowjos_stretched_clock(tmp_path):
    write_fcs(tmp_path / "a.fcs", flow_events(), FLOW_PANEL, {"$TIMESTEP": "0.1"})
    clock = (
        '<transforms:linear transforms:minRange="0" transforms:maxRange="60" gain="0.2">'
        '<data-type:parameter data-type:name="Time"/></transforms:linear>'
    )
    early = sample("a.fcs", population("Early", {"Time": (0, 19.9)}), axes=clock, keywords={"$TIMESTEP": 0.1})
    assert gates_of(tf.read(tmp_path), write_workspace(tmp_path / "a.wsp", early))["Early"].sum() == 100


@needs_flowkit
def test_boolean_and_empty_gates(study):
    adata, path, (cd3, cd4, _) = study
    nothing = population("Nothing", {"FSC-A": (1e9, None)}, population("Less", {"FSC-A": BRIGHT}))
    booleans = boolean("Or", "Any CD4", "T/NK/CD4+", "Others/CD4+"), boolean("Not", "No T", "T/NK")
    write_workspace(path, sample("a.fcs", *TREE, nothing, *booleans))
    gates = gates_of(adata, path, template="a")
    assert np.array_equal(gates["Any CD4"], cd4 >= 1_000)
    assert np.array_equal(gates["No T"], cd3 < 1_000)
    assert not gates["Less"].any()


@needs_flowkit
def test_gating_ml_uses_each_files_own_matrix_and_cytobanks_names(study, tmp_path):
    adata, _, (_, _, dead) = study
    title = "<data-type:custom_info><cytobank><name>Live cells</name></cytobank></data-type:custom_info>"
    side = dimension("APC-A", high=1_000, extra='gating:compensation-ref="FCS"')
    gate = f'<gating:RectangleGate gating:id="Gate_1">{title}{side}</gating:RectangleGate>'
    assert np.array_equal(
        gates_of(adata, write_gating_ml(tmp_path / "a.xml", gate))["Live cells"], dead < 1_000
    )


@needs_flowkit
def test_keep_takes_gates_and_thresholds_and_is_recorded(study):
    adata, path, (cd3, cd4, dead) = study
    names, measured = adata.obs_names, adata.X.copy()
    tf.pp.gate(adata, path, keep="T/NK, LIVE/DEAD < 1K")
    kept = (cd3 >= 1_000) & (dead < 1_000)
    assert adata.obs_names.equals(names[kept])
    assert np.array_equal(adata.X, measured[kept])
    tf.pp.gate(adata, keep=["T/NK/CD4+"])
    assert adata.obsm["timeflow_gates"].index.equals(names[kept & (cd4 >= 1_000)])
    assert adata.uns["timeflow_kept"]["steps"]["cells_before"].tolist() == [600, kept.sum()]


def test_high_and_low_part_the_same_cells_after_every_step(study):
    adata, _, (cd3, cd4, _) = study
    expected = adata.obs_names[(cd3 > 500) & (cd4 < 500)]
    for step in (lambda adata: None, *STEPS):
        step(adata)
        kept = tf.pp.gate(adata, keep="CD3+CD4-", copy=True)
        assert kept.obs_names.equals(expected)
    (conditions,) = kept.uns["timeflow_kept"]["steps"]["conditions"]
    assert tf.pp.gate(adata, keep=conditions, copy=True).obs_names.equals(expected)


@needs_flowkit
def test_a_gate_is_found_however_its_dot_is_written(study):
    adata, path, (cd3, _, _) = study
    tf.pp.gate(adata, path)
    assert tf.pp.gate(adata, keep="T.NK", copy=True).n_obs == np.sum(cd3 >= 1_000)


def test_a_viability_dye_is_not_cut_between_two_kinds_of_live_cells(tmp_path):
    rng, values = np.random.default_rng(0), flow_events(3_000)
    values[:, :2] = rng.normal(50_000, 5_000, (3_000, 2))
    values[:, 4] = rng.lognormal(np.log(np.repeat([200, 600, 20_000], [2_000, 940, 60])), 0.15)
    write_fcs(tmp_path / "a.fcs", values, FLOW_PANEL)
    kept = tf.pp.gate(tf.read(tmp_path / "a.fcs"), keep={list(FLOW_PANEL.values())[4]: "low"}, copy=True)
    assert kept.n_obs == pytest.approx(2_940, abs=5)


@pytest.mark.parametrize("n_saturated", [0, 100])
def test_one_peak_is_not_parted(n_saturated):
    values = np.random.default_rng(0).normal(5, 0.7, (3_000, 2))
    values[:n_saturated] = 7
    with pytest.raises(ValueError, match="one peak"):
        tf.pp.gate(anndata.AnnData(values, var=pd.DataFrame(index=["CD19", "CD3"])), keep="CD19 high")


@needs_flowkit
def test_gates_are_roots_stages_and_terminals(tmp_path):
    adata = tf.datasets.simulated_marrow(600, n_lineages=2)
    marks = {"HSC": ("CD34", 0.7), "Red": ("CD235a", 0.5), "White": ("CD16", 0.6)}
    gates = [population(name, {marker: (low, None)}) for name, (marker, low) in marks.items()]
    tf.pp.gate(adata, write_workspace(tmp_path / "a.wsp", sample("a.fcs", *gates)), template="a.fcs")
    tf.tl.pseudotime(adata, {"gate": "HSC"}, weights="euclidean")
    assert set(adata.uns["timeflow"]["roots"]) == set(adata.obs_names[adata.X[:, 0] >= 0.7])
    tf.tl.lineages(adata, terminals={"gate": ["Red", "White"]})
    assert list(adata.obsm["timeflow_fate_probabilities"]) == ["Red", "White"]
    times = adata.obs.groupby("timeflow_gate", observed=True)["timeflow_pseudotime"].median()
    assert times["HSC"] < times["ungated"] < times["White"]


@needs_flowkit
def test_counts_that_are_not_flowjos_are_pointed_out(study, caplog):
    adata, path, _ = study
    write_workspace(path, sample("a.fcs", population("T", {"Comp-FITC-A": BRIGHT}, count=5)))
    tf.pp.gate(adata[:100].copy(), path)
    assert not caplog.records
    tf.pp.gate(adata[:300].copy(), path)
    assert "1 counts differ from those in study.wsp" in caplog.text


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        ([sample("a.fcs", *TREE)], {}, r"no sample for b\.fcs.*template=.*\['a\.fcs'\]"),
        ([sample("a.fcs", *TREE, events=299)], {}, "has 300 events, but the sample of that name"),
        ([sample("a.fcs", *TREE)] * 2, {}, "2 samples for a.fcs"),
        ([sample("a.fcs")], {"template": "a"}, "has no gates for a"),
        ([sample("a.fcs", population("X", {"UV-A": BRIGHT}))], {"template": "a"}, "need the channel 'UV-A'"),
        ([sample("a.fcs", "<Population/>")], {"template": "a"}, "cannot be read.*FlowJo 10"),
        (["<"], {}, "cannot be read"),
        (
            [sample("a.fcs", *TREE)],
            {"template": "a", "keep": "Others, CD3 > 5000"},
            "no cells.*meet 'CD3 > 5000'",
        ),
    ],
)
@needs_flowkit
def test_what_does_not_fit_is_refused_and_changes_nothing(study, samples, options, message):
    adata, path, _ = study
    with pytest.raises(ValueError, match=message):
        tf.pp.gate(adata, write_workspace(path, *samples), **options)
    assert (adata.n_obs, list(adata.obsm), list(adata.uns)) == (600, [], ["timeflow_files"])


@needs_flowkit
def test_values_that_cannot_be_traced_back_are_refused(study):
    adata, path, _ = study
    with pytest.raises(ValueError, match="need the channel 'PE-A'"):
        tf.pp.gate(adata[:, :1], path)
    with pytest.raises(ValueError, match=r"anndata\.concat"):
        tf.pp.gate(anndata.concat([adata[:300], adata[300:]]), path)
    adata.X = np.arcsinh(adata.X / 150)
    with pytest.raises(ValueError, match="still has the values that were gated"):
        tf.pp.gate(adata, path)


@needs_flowkit
def test_a_mistyped_gate_and_conditions_in_place_of_a_file_get_the_cure(study):
    adata, path, _ = study
    with pytest.raises(KeyError, match=r"no gate.*'Others'"):
        tf.pp.gate(adata, path, keep="Other")
    with pytest.raises(FileNotFoundError, match="as keep="):
        tf.pp.gate(adata, "CD3 > 1000")


def test_only_files_of_gates_need_the_extra(study, monkeypatch):
    adata, path, (cd3, _, _) = study
    monkeypatch.setitem(sys.modules, "flowkit", None)
    with pytest.raises(ImportError, match=r"\.\[gates\]"):
        tf.pp.gate(adata, path)
    assert tf.pp.gate(adata, keep="CD3 > 1000", copy=True).n_obs == np.sum(cd3 > 1_000)


@needs_flowkit
def test_gates_follow_a_marker_that_moved_to_another_detector(tmp_path):
    true, swapped = flow_events(), FLOW_PANEL | {"FITC-A": "CD4", "PE-A": "CD3"}
    write_fcs(tmp_path / "a.fcs", true, FLOW_PANEL)
    write_fcs(tmp_path / "b.fcs", true, swapped)
    samples = [sample(name, population("Green", {"FITC-A": BRIGHT})) for name in ("a.fcs", "b.fcs")]
    gates = gates_of(tf.read(tmp_path), write_workspace(tmp_path / "a.wsp", *samples))
    assert np.array_equal(gates["Green"], np.tile(true[:, 2] >= 1_000, 2))


@needs_flowkit
def test_cleaning_first_changes_no_gate_and_aligning_first_is_refused(study):
    adata, path, _ = study
    expected = gates_of(adata, path)
    for step in (tf.pp.clean, *STEPS):
        step(adata)
    assert gates_of(adata, path).equals(expected.loc[adata.obs_names])
    adata.uns["timeflow_pp"] |= {"order": ["align"], "align": {}}
    with pytest.raises(ValueError, match=r"before tf\.pp\.align, which cannot be undone"):
        tf.pp.gate(adata, path)
