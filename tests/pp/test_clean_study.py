"""A study's files are cleaned alike, as the user chooses, and what that may bias is doubted."""

import anndata
import junk
import numpy as np
import pandas as pd
import pytest
from fcs_files import write_fcs

import timeflow as tf

QC = "timeflow_qc"
CELLS, _, DETECTORS = junk.simulated_cells(2_000)
ROOT = {"CD34": "high", "CD38": "low"}


@pytest.fixture
def study(tmp_path):
    def read(*files, folder="study"):
        (tmp_path / folder).mkdir()
        for i, simulated in enumerate(files):
            simulated.write(tmp_path / folder / f"{folder}{i}.fcs")
        adata = tf.read(tmp_path / folder)
        adata.obs["kind"] = np.concatenate([simulated.kind for simulated in files])
        return adata

    return read


@pytest.fixture
def table(tmp_path):
    def read(columns, keywords=None, **options):
        names = dict(name.partition("|")[::2] for name in columns)
        values = np.column_stack(list(columns.values()))
        return tf.read(write_fcs(tmp_path / "a.fcs", values, names, keywords or {}), **options)

    return read


def flow(seed, gain=1.0, **options):
    simulated = junk.as_flow(CELLS, seed=seed, **options)
    simulated.values[["FSC-A", "FSC-H"]] *= gain
    return simulated


def flagged(adata, **options):
    return tf.pp.clean(adata, remove=False, copy=True, **options)


def gone(adata, kind, sample):
    obs = adata.obs
    return np.mean(obs[QC][(obs["kind"] == kind) & (obs["sample"] == sample)] != "pass")


def doubts(adata):
    return tf.get.doubts(adata).groupby("kind")["message"].agg(" ".join).to_dict()


def ordered(adata):
    for step in (tf.pp.clean, tf.pp.compensate, tf.pp.transform, tf.pp.scale):
        step(adata)
    tf.tl.pseudotime(adata, ROOT, weights="euclidean")
    return adata


def test_files_of_one_run_share_their_cuts_and_the_smallest_borrows_them(study):
    adata = flagged(study(flow(0), flow(1), junk.as_flow(CELLS[:36], seed=2)))
    cuts = tf.get.cuts(adata)
    assert cuts.groupby("reason")["cut"].nunique().to_dict() == {"dead": 1, "debris": 1}
    assert set(cuts["source"]) == {"shared"}
    assert gone(adata, "dead", "study2") == gone(adata, "debris", "study2") == 1
    assert "number of events" in doubts(adata)["unlike the rest"]


def test_a_file_of_another_gain_gets_its_own_cut_and_is_named(study):
    adata = flagged(study(flow(0), flow(1), flow(2), flow(3, gain=0.4)))
    assert tf.get.cuts(adata).query("source == 'own'")["file"].tolist() == ["study3"]
    assert gone(adata, "cell", "study3") < 0.02
    assert gone(adata, "debris", "study3") > 0.85
    assert all("study3" in doubts(adata)[kind] for kind in ("own cut", "unlike the rest"))


def test_small_cells_that_only_one_file_has_stay(study):
    small = flow(9, diameter=np.where(np.arange(len(CELLS)) % 3, 8, 4.6))
    assert gone(flagged(study(*map(flow, range(5)), small)), "cell", "study5") < 0.02


@pytest.mark.parametrize("strength", [0.1, 20])
def test_a_tube_with_another_strength_of_dye_loses_its_dead_cells_and_no_others(study, strength):
    files = [junk.as_mass(junk.with_mass_channels(CELLS, seed), DETECTORS, seed=seed) for seed in range(4)]
    rng, dead = np.random.default_rng(0), files[3].kind == "dead"
    dye = rng.lognormal(1, 0.8, len(dead)) + dead * rng.lognormal(6.5, 0.6, len(dead))
    files[3].values["Viability"] = rng.poisson(strength * dye)
    adata = flagged(study(*files))
    assert gone(adata, "dead", "study3") > 0.9
    assert gone(adata, "cell", "study3") < 0.01


def test_a_small_peak_of_dead_cells_just_beyond_the_live_ones_goes(table):
    rng, dead = np.random.default_rng(0), np.arange(10_000) % 20 == 0
    dye = rng.lognormal(np.where(dead, 5, 2.8), np.where(dead, 0.25, 0.7))
    means = {
        "Nd148Di|CD34": np.full(10_000, 30),
        "Ir191Di|DNA1": np.full(10_000, 400),
        "Pt195Di|Viability": dye,
    }
    adata = table({name: rng.poisson(mean) for name, mean in means.items()}, {"$CYT": "CyTOF"})
    found = (flagged(adata).obs[QC] == "dead").to_numpy()
    assert found[dead].mean() > 0.85
    assert found[~dead].mean() < 0.01


def test_checks_and_cuts_can_be_chosen(study):
    adata = study(flow(0), flow(1))
    chosen = flagged(adata, checks=["debris", "bead"], cuts={"fsc-a": 40_000})
    assert set(chosen.obs[QC]) == {"pass", "debris", "bead"}
    others = chosen.obs[chosen.obs[QC] != "bead"]
    np.testing.assert_array_equal(others[QC] == "debris", others["FSC-A"] < 40_000)
    assert tf.get.cuts(chosen)[["cut", "source"]].to_numpy().tolist() == [[40_000, "given"]] * 2
    tf.pp.clean(chosen, checks="dead")
    assert chosen.n_obs == np.sum(flagged(adata, checks=["dead"]).obs[QC] == "pass")
    with pytest.raises(ValueError, match="Read the files again"):
        tf.pp.clean(chosen, checks="bead")


def test_a_cut_is_in_the_instruments_units_also_after_a_transform(study):
    adata = study(flow(0))
    before = flagged(adata, checks="dead", cuts={"Live/Dead": 2_000}).obs[QC]
    tf.pp.compensate(adata)
    np.testing.assert_array_equal(before == "dead", adata.obs["Live_Dead"] > 2_000)
    tf.pp.transform(adata)
    assert np.mean(flagged(adata, checks="dead", cuts={"Live/Dead": 2_000}).obs[QC] == before) > 0.999


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"checks": ["doublets"]}, "no check 'doublets'.*'doublet'"),
        ({"cuts": {"CD34": 5}}, r"'FSC-A' for 'debris'.*tf\.pp\.gate"),
        ({"cuts": {"FSC-A": "30k"}}, "must be a number"),
        ({"cuts": {"FSC-A": np.nan}}, "must be a number"),
        ({"cuts": {"FSC-A": 1e9}}, "Every event is junk"),
        ({"cuts": {"FSC-A": 5}, "checks": ["dead"]}, "add that to the checks"),
    ],
)
def test_bad_choices_are_refused_and_change_nothing(study, options, message):
    adata = study(junk.as_flow(CELLS[:200]))
    with pytest.raises(ValueError, match=message):
        tf.pp.clean(adata, **options)
    assert QC not in adata.obs


def test_a_reference_brings_its_cuts_and_choices_through_every_format(study, tmp_path):
    source = study(flow(0), flow(1))
    tf.pp.clean(source, checks=["dead", "debris", "doublet"], cuts={"Live/Dead": 3_000})
    ordered(source).write_h5ad(tmp_path / "source.h5ad")
    source = anndata.read_h5ad(tmp_path / "source.h5ad")
    tf.Reference.from_adata(source).save(tmp_path / "healthy.tfref")
    new = study(flow(2), flow(3, gain=0.4), folder="new")
    replayed = tf.pp.replay(new, source)
    cuts = tf.get.cuts(replayed).set_index(["file", "reason"])
    pd.testing.assert_frame_equal(
        cuts.loc["new0"], tf.get.cuts(source).set_index(["file", "reason"]).loc["study0"]
    )
    assert cuts.loc[("new1", "debris"), "source"] == "own"
    tf.tl.project(new, tmp_path / "healthy.tfref")
    assert list(new.obs_names[new.obs[QC] == "pass"]) == list(replayed.obs_names)
    assert "reference's cut for 'debris' does not fit new1" in doubts(new)["own cut"]


def maturing(n=6_000):
    """Simulate cells that grow and brighten, until the largest run off the axis of side scatter."""
    rng, time = np.random.default_rng(0), np.linspace(0, 1, n)
    size = (6e4 + 2.4e5 * time) * rng.lognormal(0, 0.15, n)
    scatter = {"FSC-A": 0.7 * size, "SSC-A": size * rng.lognormal(0, 0.1, n)}
    markers = {"FITC-A|CD11b": 2 + 2 * time, "PE-A|CD34": 4 - 2 * time}
    return {name: values.clip(max=junk.TOP) for name, values in scatter.items()} | {
        name: 10 ** rng.normal(mean, 0.15) for name, mean in markers.items()
    }


def test_cells_that_are_off_scale_in_scatter_stay_unless_it_steers(table):
    assert set(flagged(table(maturing())).obs[QC]) == {"pass"}
    steering = table(maturing(), markers=["CD11b", "CD34", "SSC-A"])
    np.testing.assert_array_equal(flagged(steering).obs[QC] == "margin", maturing()["SSC-A"] == junk.TOP)


def test_the_panels_name_decides_whether_a_detector_shows_dead_cells(table):
    rng, on = np.random.default_rng(0), np.arange(2_000) % 4 == 0
    columns = {"FSC-A": rng.normal(7e4, 8e3, 2_000), "FITC-A": rng.lognormal(9, 0.3, 2_000)}
    columns["7-AAD-A"] = 10 ** rng.normal(2 + 2 * on, 0.15)

    def reasons(name):
        panel = pd.DataFrame({"channel": ["FITC-A", "7-AAD-A"], "marker": ["CD8", name]})
        return flagged(table(columns, panel=panel)).obs[QC]

    assert set(reasons("CD69")) == {"pass"}
    np.testing.assert_array_equal(reasons("Live/Dead") == "dead", on)


def test_aggregates_that_unmixing_cannot_explain_go(table):
    rng, bad = np.random.default_rng(0), np.arange(4_000) % 100 == 0
    values = rng.normal(0, 900, (4_000, 8)) + (rng.random((4_000, 8)) < 0.3) * rng.lognormal(
        10.5, 0.4, (4_000, 8)
    )
    values[bad] += rng.permuted(rng.uniform(0.5, 1, (40, 8)) * [4e6, 2e6, -1e6, 0, 0, 0, 0, 0], axis=1)
    columns = {f"FJComp-D{i}-A|CD{i + 1}": column for i, column in enumerate(values.T)}
    ranges = {f"$P{i}R": "4194304" for i in range(1, 10)}
    adata = table(columns | {"FSC-A": rng.normal(1.5e6, 2e5, 4_000)}, ranges | {"$CYT": "Aurora"})
    np.testing.assert_array_equal(flagged(adata).obs[QC] == "margin", bad)


def test_a_few_huge_events_do_not_crush_the_plot(table):
    columns = {name: values[:1_500] for name, values in maturing().items()}
    largest = columns["FSC-A"].max()
    columns["FSC-A"][::200] *= 150
    adata = flagged(table(columns, {f"$P{i}R": "16777216" for i in range(1, 5)}))
    (panel,) = [own for own in tf.pl.qc(adata, show=False) if own.get_title().startswith("Size")]
    assert largest < panel.get_xlim()[1] < 3 * largest


@pytest.mark.parametrize("width", [None, 80_000])
def test_a_loss_at_one_end_is_a_doubt_of_the_comparison(table, width):
    columns = maturing()
    columns["FSC-W"] = np.linspace(6e4, 8e4, 6_000) * np.random.default_rng(1).lognormal(0, 0.03, 6_000)
    columns["FSC-W"][::7] = 2e5
    adata = table(columns)
    tube = np.arange(6_000) % 6
    adata.obs = adata.obs.assign(tube=tube.astype(str), group=(tube < 3).astype(str), time=np.arange(6_000.0))
    tf.pp.clean(adata, cuts={"FSC-W": width or 150_000})
    tf.pp.transform(adata)
    tf.tl.compare(adata, "tube", "group", pseudotime_key="time")
    assert ("last tenth" in doubts(adata).get("lost end", "")) == bool(width)
    assert "first tenth" not in doubts(adata).get("lost end", "")


def test_a_loss_that_differs_between_groups_is_a_doubt_however_the_cells_got_their_times(study, tmp_path):
    files = [junk.as_flow(CELLS[i::3], seed=i, junk=0.1 + 0.3 * (i > 2) + 0.01 * i) for i in range(6)]
    raw = study(*files)
    sheet = pd.DataFrame(
        {"sample": raw.obs["sample"].cat.categories, "dirty": [*"aaabbb"], "day": [*"ababab"]}
    )
    adata = ordered(raw.copy())
    reference = tf.Reference.from_adata(adata[adata.obs["sample"].isin(sheet["sample"][:3])].copy())
    tf.tl.project(raw, reference)
    tf.tl.project_files(tmp_path / "study", reference, tmp_path / "out")
    for cells in (adata, raw, tf.io.read_summaries(tmp_path / "out")):
        for name in ("day", "dirty"):
            cells.obs[name] = cells.obs["sample"].astype(str).map(sheet.set_index("sample")[name])
            tf.tl.compare(cells, "sample", name, markers="CD34")
            assert ("unequal loss" in doubts(cells)) == (name == "dirty")
    tf.tl.compare(raw, "sample", "dirty", reference=reference, markers="CD34")
    assert "in 'b' (4" in doubts(raw)["unequal loss"]
