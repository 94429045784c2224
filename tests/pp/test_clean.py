import logging

import anndata
import junk
import numpy as np
import pandas as pd
import pytest
from fcs_files import write_fcs
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import timeflow as tf

QC = "timeflow_qc"
CELLS, STAGES, DETECTORS = junk.simulated_cells(4_000)
RARE = np.arange(len(CELLS)) < 60
each_instrument = pytest.mark.parametrize("instrument", ["mass", "flow"])


def simulate(instrument, share=0.25, seed=0):
    if instrument == "flow":
        return junk.as_flow(CELLS, junk=share, seed=seed)
    return junk.as_mass(junk.with_mass_channels(CELLS), DETECTORS, share, seed)


@pytest.fixture
def read(tmp_path):
    return lambda simulated, **options: tf.read(simulated.write(tmp_path / "run.fcs"), **options)


def reasons(adata):
    return tf.pp.clean(adata, remove=False, copy=True).obs[QC].to_numpy(str)


def prepare(adata):
    for step in (tf.pp.compensate, tf.pp.transform, tf.pp.scale):
        step(adata)
    return adata


@each_instrument
def test_each_kind_of_junk_gets_its_name(instrument, read):
    simulated = simulate(instrument)
    found = reasons(read(simulated))
    for kind in set(simulated.kind) - {junk.CELL}:
        assert np.mean(found[simulated.kind == kind] == kind) > (0.7 if kind == "doublet" else 0.85), kind
    assert np.mean(found[simulated.kind == junk.CELL] != "pass") < 0.01


@each_instrument
def test_a_clean_file_stays_whole(instrument, read):
    assert np.mean(reasons(read(simulate(instrument, share=0))) != "pass") < 0.001


def test_removal_is_counted_for_each_file_and_survives_h5ad(tmp_path):
    simulate("flow").write(tmp_path / "dirty.fcs")
    simulate("flow", share=0.05, seed=1).write(tmp_path / "fair.fcs")
    adata = tf.read(tmp_path)
    flagged = tf.pp.clean(adata, remove=False, copy=True)
    assert QC not in adata.obs

    tf.pp.clean(adata)
    passed = flagged[flagged.obs[QC] == "pass"]
    assert list(adata.obs_names) == list(passed.obs_names)
    np.testing.assert_array_equal(adata.X, passed.X)
    adata.write_h5ad(tmp_path / "cleaned.h5ad")
    counts = tf.get.cleaning(anndata.read_h5ad(tmp_path / "cleaned.h5ad"))
    expected = pd.crosstab(flagged.obs["sample"], flagged.obs[QC])
    np.testing.assert_array_equal(counts.loc[expected.index, expected.columns], expected)


def test_flags_can_be_acted_on_later_and_nothing_is_cleaned_twice(read):
    adata = read(simulate("mass"))
    tf.pp.clean(adata, remove=False)
    passed = list(adata.obs_names[adata.obs[QC] == "pass"])
    for _ in range(2):
        tf.pp.clean(adata)
        assert list(adata.obs_names) == passed


@each_instrument
def test_the_other_steps_and_the_choice_of_markers_hardly_matter(instrument, read):
    simulated = simulate(instrument)
    adata = read(simulated)
    raw = reasons(adata)
    assert np.mean(reasons(tf.pp.compensate(adata, copy=True)) == raw) > 0.999
    assert np.mean(reasons(read(simulated, markers=["CD38", "CD34"])) == raw) > 0.995
    assert np.mean(reasons(prepare(adata)) == raw) > 0.98


def spilled(matrix_in_file):
    """Simulate live cells whose last marker shines brightly into the viability detector."""
    simulated = simulate("flow", share=0)
    values, names = simulated.values, list(simulated.detectors)
    matrix = np.array(simulated.keywords["$SPILLOVER"].split(",")[1 + len(names) :], float).reshape(
        len(names), -1
    )
    true = values[names].to_numpy() @ np.linalg.inv(matrix)
    true[:, 0] = np.where(np.arange(len(true)) % 5, true[:, 0] / 100, 40_000)
    matrix[0, -1] = 0.4
    values[names] = true @ matrix
    simulated.keywords["$SPILLOVER"] = matrix_in_file(simulated.detectors.values(), matrix)
    return simulated, pd.DataFrame(matrix, columns=list(simulated.detectors.values()))


@pytest.mark.parametrize("stored", [junk.spillover_keyword, lambda *_: None])
def test_spillover_into_the_viability_detector_is_not_death(stored, read):
    assert np.mean(reasons(read(spilled(stored)[0])) == "dead") < 0.002


def test_an_unusable_matrix_stops_only_the_search_for_dead_cells(read, caplog):
    simulated = simulate("flow")
    names = list(simulated.detectors.values())
    matrix = np.array(simulated.keywords["$SPILLOVER"].split(",")[1 + len(names) :], float).reshape(
        len(names), -1
    )
    simulated.keywords["$SPILLOVER"] = junk.spillover_keyword(names, 0.5 * matrix)
    adata = read(simulated)
    with caplog.at_level(logging.WARNING, "timeflow"):
        cleaned = tf.pp.clean(adata, copy=True)
    assert "tf.pp.compensate with a matrix=" in caplog.text
    assert tf.get.cleaning(cleaned)["unchecked"].item() == "dead"
    tf.pp.compensate(adata, pd.DataFrame(matrix, columns=names))
    assert np.mean(reasons(adata)[simulated.kind == "dead"] == "dead") > 0.9


def lost(simulated, read):
    rare = (simulated.kind == junk.CELL) & RARE[simulated.source]
    # The edges of the clog take cells of every type.
    return np.mean(~np.isin(reasons(read(simulated))[rare], ["pass", "unstable flow"]))


@pytest.mark.parametrize(
    "traits",
    [
        {"diameter": 13.0},
        {"granularity": 5.0, "autofluorescence": 6.0},
        {"diameter": 5.5},
    ],
    ids=["large", "granular", "small"],
)
def test_rare_cells_of_unusual_scatter_stay(traits, read):
    usual = {"diameter": 8.0, "granularity": 1.0, "autofluorescence": 1.0}
    shapes = {name: np.where(RARE, value, usual[name]) for name, value in traits.items()}
    assert lost(junk.as_flow(CELLS, **shapes), read) < 0.05


def test_a_rare_population_that_is_off_scale_stays(read):
    simulated = simulate("flow", share=0)
    rare = RARE[simulated.source]
    simulated.values.loc[rare, ["CD38", "CD14"]] = junk.TOP, 30_000
    simulated.values.loc[rare, "CD20"] += 30_000
    assert lost(simulated, read) < 0.05


@pytest.mark.parametrize(
    "changed",
    [{"DNA1": 2, "DNA2": 2}, dict.fromkeys(["CD16", "CD235a", "CD19", "CD20"], 1)],
    ids=["cycling", "bright in the beads' channels"],
)
def test_rare_cells_that_resemble_junk_stay(changed, read):
    cells = junk.with_mass_channels(CELLS)
    for name, factor in changed.items():
        cells.loc[RARE, name] = factor * cells[name] if factor > 1 else np.linspace(300, 900, RARE.sum())
    assert lost(junk.as_mass(cells, DETECTORS), read) < 0.1


def test_beads_are_found_without_dna_and_in_transformed_files(read):
    simulated = simulate("mass")
    beads = simulated.kind == "bead"
    ions = simulated.values.columns.difference(["Time", "Event_length"])
    simulated.values[ions] = np.arcsinh(simulated.values[ions] / 5)
    assert np.mean((reasons(read(simulated)) == "bead") == beads) > 0.995
    simulated.values = simulated.values.drop(columns=["DNA1", "DNA2"])
    assert np.mean((reasons(read(simulated)) == "bead") == beads) > 0.99


@each_instrument
def test_a_file_is_judged_on_its_own_detectors(instrument, tmp_path):
    simulate(instrument).write(tmp_path / "first.fcs")
    second = simulate(instrument, seed=1)
    moved = {"CD34": "CD20", "CD20": "CD34", "CD38": "Live/Dead", "Live/Dead": "CD38"}
    if instrument == "flow":
        second.detectors = {name: second.detectors[moved.get(name, name)] for name in second.detectors}
        matrix = second.keywords["$SPILLOVER"].split(",")[1 + len(second.detectors) :]
        second.keywords["$SPILLOVER"] = junk.spillover_keyword(second.detectors.values(), matrix)
    else:
        swapped = DETECTORS | {"CD34": DETECTORS["CD20"], "CD20": DETECTORS["CD34"]}
        second = junk.as_mass(junk.with_mass_channels(CELLS), swapped, seed=1)
    second.write(tmp_path / "second.fcs")
    found = reasons(tf.read(tmp_path))
    simulate(instrument, seed=1).write(tmp_path / "second.fcs")
    assert np.mean(reasons(tf.read(tmp_path)) == found) > 0.995


def test_samples_that_were_merged_into_one_file_are_judged_apart(read):
    simulated = simulate("mass", share=0)
    second = np.arange(len(CELLS)) >= 3_200
    simulated.values.loc[second, [*CELLS, "DNA1"]] *= 0.4
    simulated.values["SampleID"] = second
    assert np.mean(reasons(read(simulated)) != "pass") < 0.002
    simulated.values.loc[second, "Time"] -= simulated.values["Time"][3_200]
    simulated.values = simulated.values.drop(columns="SampleID")
    assert np.mean(reasons(read(simulated)) != "pass") < 0.002


def test_data_that_no_cytometer_made_stay_whole():
    adata = tf.datasets.simulated_marrow(2_000)
    adata.obs["time"] = adata.obs["true_time"]
    tf.pp.scale(adata)
    tf.pp.clean(adata)
    assert adata.n_obs == 2_000
    assert tf.get.cleaning(adata).empty


def test_sorted_rows_with_a_made_up_clock_stay(tmp_path):
    cells = CELLS.sort_values(CELLS.columns[0]).assign(Time=0.01 * np.arange(len(CELLS)), **{"FSC-A": 5e4})
    cells.iloc[: len(cells) // 10, :-2] *= 4
    cells.to_csv(tmp_path / "sorted.csv", index=False)
    assert "unstable flow" not in set(
        tf.pp.clean(tf.read(tmp_path / "sorted.csv"), remove=False, copy=True).obs[QC]
    )


def test_a_table_of_a_time_course_stays_whole(tmp_path):
    hours = np.repeat([0, 24, 48], [1_800, 1_800, 400])
    CELLS.mul(np.where(hours == 48, 3, 1), axis=0).assign(Time=hours, **{"FSC-A": 5e4}).to_csv(
        tmp_path / "t.csv", index=False
    )
    assert set(reasons(tf.read(tmp_path / "t.csv"))) == {"pass"}


FLOW = dict.fromkeys(["FSC-A", "FSC-H", "SSC-A", "Time"], "") | {f"FL{i}-A": f"CD{i}" for i in range(1, 6)}
MASS = {
    "Event_length": "",
    "Time": "",
    "Ir191Di": "DNA1",
    "Ce140Di": "Beads",
    "Eu151Di": "CD3",
    "Nd142Di": "CD4",
}


@pytest.mark.parametrize("panel", [FLOW | {"FL6-A": "Live/Dead"}, MASS | {"Pt195Di": "Viability"}])
@given(data=st.data())
def test_no_values_break_it(panel, tmp_path_factory, data):
    odd = st.sampled_from([0.0, -1.0, 1.0, 262_143.0, 1e30, -1e30, np.nan, np.inf])
    shape = data.draw(st.sampled_from([1, 60, 600])), len(panel)
    values = np.random.default_rng(0).lognormal(8, 1, shape)
    share = data.draw(
        arrays(float, len(panel), elements=st.sampled_from([0, 0.02, 0.6, 1]), fill=st.nothing())
    )
    replaced = np.random.default_rng(1).random(shape) < share
    values = np.where(replaced, data.draw(arrays(float, len(panel), elements=odd, fill=st.nothing())), values)
    adata = tf.read(write_fcs(tmp_path_factory.mktemp("odd") / "odd.fcs", values, panel), scale="linear")
    tf.pp.clean(adata, remove=False)
    assert tf.get.cleaning(adata)["pass"].item() == np.sum(adata.obs[QC] == "pass")


@each_instrument
def test_ordering_refuses_beads_and_dead_cells_until_they_are_flagged(instrument, read):
    adata = prepare(read(simulate(instrument)))
    with pytest.raises(ValueError, match=r"% beads and .*% dead cells.*tf\.pp\.clean"):
        tf.tl.pseudotime(adata, 0)
    tf.pp.clean(adata, remove=False)
    tf.tl.pseudotime(adata, 0, weights="euclidean")
    assert adata.obs["timeflow_pseudotime"].notna().all()


def test_a_reference_cleans_new_files(read, tmp_path):
    adata = prepare(tf.pp.clean(read(simulate("flow")), copy=True))
    tf.tl.pseudotime(adata, {"CD34": "high", "CD38": "low"}, weights="euclidean")
    tf.Reference.from_adata(adata).save(tmp_path / "healthy.tfref")
    new = read(simulate("flow", seed=1))
    is_junk = reasons(new) != "pass"
    assert list(tf.pp.replay(new, adata).obs_names) == list(new.obs_names[~is_junk])
    query = tf.Reference.load(tmp_path / "healthy.tfref").panel.prepare(new)
    np.testing.assert_array_equal(query.kept, ~is_junk)
    np.testing.assert_array_equal(query.obs[QC] != "pass", is_junk)
