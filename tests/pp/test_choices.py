"""The panel table, the gates and keep= as steps: their records, their doubts and their replay."""

import sys
from importlib.util import find_spec

import junk
import numpy as np
import pandas as pd
import pytest
from fcs_files import DYES, FLOW_PANEL, flow_events, write_fcs, write_spilled
from workspaces import dimension, population, sample, spillover, write_gating_ml, write_workspace

import timeflow as tf

needs_flowkit = pytest.mark.skipif(not find_spec("flowkit"), reason="needs FlowKit, the extra 'gates'")
STEPS = (tf.pp.compensate, tf.pp.transform, tf.pp.scale)
T_CELLS = population("T", {"Comp-FITC-A": (1_000, None)})


@pytest.fixture
def files(tmp_path):
    """A source and new cells with another spillover, the source's matrix, and the new cells' true values."""
    (_, matrix), (true, _) = (write_spilled(tmp_path / f"{name}.fcs", seed=n) for n, name in enumerate("ab"))
    return tf.read(tmp_path / "a.fcs"), tf.read(tmp_path / "b.fcs"), spillover(DYES, matrix), true


def saved(adata, tmp_path):
    adata.write_h5ad(tmp_path / "source.h5ad")
    return tf.read(tmp_path / "source.h5ad")


def reference_of(source, tmp_path):
    tf.pp.clean(source, remove=False)
    tf.pp.transform(source)
    tf.tl.pseudotime(source, root=0)
    tf.Reference.from_adata(source).save(tmp_path / "a.tfref")
    return tmp_path / "a.tfref"


@pytest.mark.parametrize("position", range(4))
def test_thresholds_are_replayed_wherever_they_stood(files, tmp_path, position):
    source, new, _, true = files
    for step in [*STEPS[:position], lambda adata: tf.pp.gate(adata, keep="CD3 > 1000"), *STEPS[position:]]:
        step(source)
    tf.pp.gate(source, keep="LIVE/DEAD < 1000")
    order = list(source.uns["timeflow_pp"]["order"])
    assert (order[position], order[-1]) == ("keep", "keep_2")
    once = tf.pp.replay(new, saved(source, tmp_path))
    assert once.obs_names.equals(new.obs_names[(true[:, 2] > 1_000) & (true[:, 4] < 1_000)])
    assert list(tf.pp.replay(once, source).uns["timeflow_pp"]["order"]) == order


def test_what_is_about_the_sources_own_cells_drops_no_new_ones(files):
    source, new, _, true = files
    source.obs["score"] = np.arange(source.n_obs)
    for keep in (
        np.arange(300) > 5,
        list(source.obs_names[10:]),
        "Time > 20, score > 30",
        "sample=a, CD3 > 1K",
    ):
        tf.pp.gate(source, keep=keep)
    assert tf.pp.replay(new, source).n_obs == np.sum(true[:, 2] > 1_000)


def test_what_is_left_out_is_replayed_whole_or_not_at_all(files, tmp_path):
    source, new, _, true = files
    tf.pp.gate(source, keep="not CD3 > 1000, not (CD4 > 1000, Time > 100)")
    assert tf.pp.replay(new, saved(source, tmp_path)).obs_names.equals(new.obs_names[true[:, 2] <= 1_000])


@needs_flowkit
def test_a_reference_leaves_out_a_gate(files, tmp_path):
    source, new, matrix, true = files
    path = write_workspace(tmp_path / "a.wsp", sample("a.fcs", T_CELLS, matrix=matrix))
    tf.pp.gate(source, path, keep="not T")
    tf.pp.compensate(source)
    tf.tl.project(new, reference_of(source, tmp_path), max_novelty=np.inf)
    assert np.array_equal(new.obs["timeflow_pseudotime"].notna(), true[:, 2] < 1_000)


def test_the_new_cells_own_choice_replaces_the_sources(files):
    source, new, _, _ = files
    tf.pp.gate(source, keep="CD3 > 1000")
    tf.pp.gate(new, keep="CD3 < 1000")
    assert tf.pp.replay(new, source).n_obs == new.n_obs


def test_a_threshold_on_a_missing_channel_is_a_doubt(files):
    source, new, _, _ = files
    tf.pp.gate(source, keep="FSC-A > 100")
    del new.obs["FSC-A"]
    replayed = tf.pp.replay(new, source)
    assert replayed.n_obs == new.n_obs
    assert tf.get.doubts(replayed)[["kind", "tool"]].to_numpy().tolist() == [["not replayed", "keep"]]


@needs_flowkit
def test_a_reference_gates_new_files_with_their_own_spillover(files, tmp_path, monkeypatch, caplog):
    source, new, matrix, true = files
    early = population("Early", {"Time": (0, 250)}, T_CELLS)
    drawn = sample("a.fcs", early, matrix=matrix, keywords={"PATIENT": "Jane"})
    tf.pp.gate(source, write_workspace(tmp_path / "a.wsp", drawn), keep="T")
    tf.pp.compensate(source)
    path = reference_of(source := saved(source, tmp_path), tmp_path)
    assert not any(
        secret in path.read_bytes() for secret in (b"Jane", b"study", b"Comp-PE-A", b"spilloverMatrix")
    )
    projected = tf.tl.project(new, path, max_novelty=np.inf, copy=True)
    assert np.array_equal(projected.obs["timeflow_pseudotime"].notna(), true[:, 2] >= 1_000)
    assert tf.pp.replay(new, source).obsm["timeflow_gates"].all(axis=None)

    monkeypatch.setitem(sys.modules, "flowkit", None)
    tf.tl.project(new, path, max_novelty=np.inf)
    assert new.obs["timeflow_pseudotime"].notna().all()
    assert "The source kept only cells with gate=T" in caplog.text


@needs_flowkit
def test_gating_ml_is_replayed(files, tmp_path):
    source, new, _, true = files
    side = dimension("APC-A", high=1_000, extra='gating:compensation-ref="FCS"')
    notes = "Jane<cytobank><name>Live</name><file>Jane</file></cytobank>"
    info = f"<data-type:custom_info>{notes}</data-type:custom_info>"
    gate = f'<gating:RectangleGate gating:id="Gate_1">{info}{side}</gating:RectangleGate>'
    tf.pp.gate(source, write_gating_ml(tmp_path / "a.xml", gate), keep="Live")
    assert "Jane" not in source.uns["timeflow_pp"]["gate"]["xml"]
    assert tf.pp.replay(new, source).n_obs == np.sum(true[:, 4] < 1_000)


@needs_flowkit
def test_gates_and_a_missing_compensation_are_doubted(files, tmp_path):
    other = population("Other", {"FSC-A": (0, None)}, count=5)
    adata = tf.read([tmp_path / "a.fcs", tmp_path / "b.fcs"])
    path = write_workspace(tmp_path / "a.wsp", sample("a.fcs", T_CELLS, other), sample("b.fcs", T_CELLS))
    tf.pp.gate(adata, path)
    tf.pp.transform(adata)
    assert tf.get.doubts(saved(adata, tmp_path))["kind"].tolist() == [
        "gate counts",
        "lacking gates",
        "not compensated",
    ]


def test_a_panel_is_replayed_only_on_channels_with_the_same_stain(tmp_path):
    path = write_fcs(tmp_path / "a.fcs", flow_events(), FLOW_PANEL | {"FITC-A": "Ab1", "PE-A": "Ab2"})
    panel = pd.DataFrame({"channel": ["FITC-A", "PE-A"], "marker": ["CD3", "CD4"], "role": ["type", "state"]})
    source = tf.read(path, panel=panel)
    reference = reference_of(source, tmp_path)
    assert list(source.uns["timeflow_pp"]["order"]) == ["panel", "clean", "transform"]
    replayed = tf.pp.replay(tf.read(path), saved(source, tmp_path))
    assert np.array_equal(replayed.X, source.X)
    assert replayed.var["role"].to_dict() == {"CD3": "type", "CD4": "state"}
    projected = tf.tl.project(tf.read(path), reference, copy=True)
    assert list(projected.uns["timeflow_projection"]["reference_markers"]) == ["CD3", "CD4"]

    other = write_fcs(tmp_path / "b.fcs", flow_events(), FLOW_PANEL | {"FITC-A": "CD8"})
    with pytest.raises(KeyError, match=r"lack the markers \['CD3'\]"):
        tf.pp.replay(tf.read(other), source)


def test_a_marker_that_only_the_panel_makes_one_is_replayed(tmp_path):
    detectors = {"FSC-A": "", "SSC-A": "", "FITC-A": "", "PE-A": "", "7-AAD-A": "", "APC-A": "", "Time": ""}
    path = write_fcs(tmp_path / "a.fcs", flow_events(), detectors)
    panel = pd.DataFrame({"channel": ["FITC-A", "PE-A", "7-AAD-A"], "marker": ["CD3", "CD4", "CD69"]})
    source = tf.read(path, panel=panel)
    reference = reference_of(source, tmp_path)
    assert "7-AAD-A" in tf.read(path).obs
    assert np.array_equal(tf.pp.replay(tf.read(path), source).X, source.X)

    expected = tf.tl.project(tf.read(path, panel=panel), reference, copy=True)
    tf.tl.project(projected := tf.read(path), reference)
    assert np.array_equal(projected[:, ["CD3", "CD4", "CD69"]].layers["timeflow_markers"], source.X)
    pd.testing.assert_series_equal(projected.obs["timeflow_pseudotime"], expected.obs["timeflow_pseudotime"])

    table = tf.tl.project_files(path, reference, tmp_path / "out", keep="CD69 > 1000", clean=False)
    assert table[["cells", "lacking_markers"]].to_numpy().tolist() == [
        [(flow_events()[:, 4] > 1000).sum(), ""]
    ]


def test_files_that_were_gated_apart_can_be_read_together(files, tmp_path):
    source, new, _, _ = files
    tf.pp.gate(source, keep="CD3 > 1000")
    paths = [tmp_path / "a.h5ad", tmp_path / "b.h5ad"]
    for adata, path in zip((source, new), paths, strict=True):
        adata.write_h5ad(path)
    joined = tf.read(paths)
    assert joined.n_obs == source.n_obs + new.n_obs
    assert "timeflow_pp" not in joined.uns


def test_cleaning_doubts_heavy_loss_and_a_check_that_one_file_missed(tmp_path):
    junk.as_flow(junk.simulated_cells(1_500)[0], junk=0.6).write(tmp_path / "bad.fcs")
    values = flow_events(1_000)
    values[:, :2] = np.random.default_rng(0).normal(50_000, 5_000, (1_000, 2))
    write_fcs(tmp_path / "dyed.fcs", values, FLOW_PANEL)
    panel = {detector: stain for detector, stain in FLOW_PANEL.items() if detector != "APC-A"}
    write_fcs(tmp_path / "undyed.fcs", np.delete(values, 4, axis=1), panel)
    doubts = tf.get.doubts(tf.pp.clean(tf.read([tmp_path / "dyed.fcs", tmp_path / "undyed.fcs"]), copy=True))
    assert doubts["kind"].tolist() == ["unchecked"]
    assert "'dead' was made in the other files, but not in undyed" in doubts["message"][0]
    adata = tf.pp.clean(tf.read(tmp_path / "bad.fcs"), remove=False, copy=True)
    tf.pp.clean(adata)
    (message,) = tf.get.doubts(adata)["message"]
    assert "junk in bad (" in message


def test_files_get_the_references_gate_unless_they_are_given_one(files, tmp_path, caplog):
    source, _, _, true = files
    tf.pp.compensate(source)
    tf.pp.gate(source, keep="CD3 > 1000")
    path = reference_of(source, tmp_path)
    for out, keep, chosen in (("as is", None, true[:, 2] > 1_000), ("own", "CD3 < 1000", true[:, 2] < 1_000)):
        table = tf.tl.project_files(tmp_path / "b.fcs", path, tmp_path / out, keep=keep)
        assert table["cells"].tolist() == [chosen.sum()]
    assert "junk" not in caplog.text


def test_healthy_files_do_not_differ_from_a_gated_reference_of_their_like():
    def donors(seed):
        cells = tf.datasets.simulated_marrow(4_000, n_lineages=2, rng=seed)
        cells.obs["sample"] = pd.Categorical([f"{seed}-{n % 4}" for n in range(cells.n_obs)])
        return cells

    tf.pp.gate(source := donors(0), keep="CD34 > 0.3")
    tf.tl.density(source, steps=1)
    tf.tl.pseudotime(source, root={"stage": "HSC"})
    tf.tl.project(new := donors(1), reference := tf.Reference.from_adata(source))
    tf.tl.compare(new, reference=reference)
    assert new.obs["timeflow_pseudotime"].notna().mean() < 0.7
    assert tf.get.compare(new, "contrasts")["p_adjusted"].gt(0.05).tolist() == [True] * 4


def test_samples_that_were_gated_apart_make_one_reference():
    parts = [tf.datasets.simulated_marrow(600, rng=seed) for seed in range(2)]
    tf.pp.gate(parts[0], keep="CD71 < 0.9")
    for part in parts:
        tf.tl.pseudotime(part, root={"stage": "HSC"})
    assert tf.Reference.from_adata(parts).n_cells == sum(part.n_obs for part in parts)
