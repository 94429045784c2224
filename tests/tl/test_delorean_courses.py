"""DeLorean's defaults on real courses, and on simulated counts that do not follow its model."""

import tracemalloc

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from scipy.stats import spearmanr
from sklearn.decomposition import PCA
from sklearn.linear_model import RidgeCV

import timeflow as tf
from timeflow.numerics.counts import log_normalised, totals

TIME = "delorean_pseudotime"


def counts(n_cells=1_000, n_genes=800, **options):
    return tf.datasets.simulated_count_course(n_cells, n_genes, **{"depth": 3_000} | options)


def fitted(course, capture_key="hour", **options):
    return tf.tl.delorean(course, capture_key, copy=True, **options)


def rmse(estimate, truth):
    return np.sqrt(np.mean((estimate - truth) ** 2))


def covered(obs, truth="true_time"):
    return obs[truth].between(obs[f"{TIME}_lower"], obs[f"{TIME}_upper"]).mean()


def kinds(course):
    return set(tf.get.doubts(course)["kind"])


def switches(progress, hour, **columns):
    """Sixty genes that switch on or off as `progress` runs from 0 to 1."""
    rng = np.random.default_rng(0)
    values = 2 * expit(10 * (progress[:, None] - rng.random(60))) * rng.choice([-1, 1], 60)
    obs = pd.DataFrame({"hour": hour, **columns}, list(map(str, range(len(hour)))))
    return anndata.AnnData((values + rng.normal(3, 0.6, values.shape)).astype(np.float32), obs)


def f1_scores(truth, found):
    table = pd.crosstab(truth, found).to_numpy()
    return (2 * table / (table.sum(axis=0) + table.sum(axis=1)[:, None])).max(axis=1)


@pytest.mark.parametrize(
    ("design", "options"),
    [
        ({}, {}),
        ({"depth": 1_000}, {}),
        ({"n_batches": 3}, {"batch_key": "batch"}),
        ({"n_batches": 3, "cell_cycle": 1}, {}),
        ({"n_lineages": 2}, {}),
    ],
    ids=["deep", "shallow", "named batches", "hidden batches and cycle", "branches"],
)
def test_counts_are_ordered_better_than_by_ridge_with_honest_intervals(design, options):
    course = fitted(counts(**design), **options)
    obs = course.obs
    components = PCA(20, random_state=0).fit_transform(log_normalised(course.X, totals(course.X)).toarray())
    ridge = RidgeCV().fit(components, obs["hour"]).predict(components)
    rivals = rmse(ridge, obs["true_time"]), rmse(obs["hour"], obs["true_time"])
    assert rmse(obs[TIME], obs["true_time"]) < min(rivals)
    assert 0.82 <= covered(obs) <= 0.95  # One course's errors are correlated. The benchmark pools several.
    assert ("delorean_lineage" in obs) == ("n_lineages" in design)
    np.testing.assert_allclose(course.uns["delorean"]["captures"]["sigma_tau"].mean(), 5, rtol=0.25)


def test_few_cells_get_honest_intervals_and_no_warning(caplog):
    courses = [fitted(counts(24, 2_000, depth=4_000, rng=seed)) for seed in range(6)]
    assert 0.85 <= np.mean([covered(course.obs) for course in courses]) <= 0.95
    assert "narrow" not in caplog.text


def test_captures_that_overlap_widely_get_honest_intervals():
    assert 0.85 <= covered(fitted(counts(600, 500, spread=10)).obs) <= 0.95


def test_stalled_cells_are_placed_by_their_genes_and_called_lagging():
    hour = np.repeat([0, 24, 48, 72, 96], 100)
    stalled = np.arange(500) >= 480
    time = np.where(stalled, 24, hour) + np.random.default_rng(1).normal(0, 5, 500)
    course = fitted(switches(time / 96, hour, true_time=time))
    assert covered(course.obs[stalled]) >= 0.75
    assert (tf.metrics.precocity(course)["status"][course.obs_names[stalled]] == "lagging").all()
    assert course.uns["delorean"]["captures"]["strays"].iloc[-1] == pytest.approx(0.2, abs=0.05)
    again = tf.tl.project(course, tf.Reference.from_adata(course, key="delorean"), key_added="new", copy=True)
    np.testing.assert_allclose(again.obs["new_pseudotime"][stalled], course.obs[TIME][stalled], atol=1)


def test_progenitors_that_persist_keep_their_order():
    day = np.repeat([1, 2, 3, 4], 150)
    time = np.random.default_rng(1).random(600) * day
    course = fitted(switches(time / 4, day, true_time=time))
    assert spearmanr(course.obs[TIME], time).statistic > 0.95
    assert covered(course.obs) >= 0.85
    assert "overlap" in kinds(course)


def test_cells_of_another_kind_are_flagged():
    course = tf.datasets.simulated_time_course(300, 40)
    course.X[100:110] = np.random.default_rng(0).uniform(3, 8, (10, 40))
    course = fitted(course)
    assert course.obs["delorean_misfit"].iloc[100:110].all()
    assert course.obs["delorean_misfit"].sum() <= 12
    assert "misfit" in kinds(course)


def test_a_faint_fork_is_not_taken_for_time():
    obs = fitted(counts(900, 600, n_lineages=2, rng=7)).obs
    last = obs[obs["hour"] == 48]
    assert f1_scores(last["fate"], last["delorean_lineage"]).min() > 0.9
    assert abs(last[TIME].corr(last["fate"] == "fate_1")) < 0.2
    assert 0.85 <= covered(obs) <= 0.95


def test_a_named_batch_leaves_the_times_and_the_profiles():
    course = tf.datasets.simulated_time_course(600, 20)
    course.obs["plate"] = plate = np.arange(600) % 2
    clean = fitted(course, batch_key="plate")
    course.X = course.X + np.outer(plate - 0.5, np.random.default_rng(1).normal(0, 3, 20))
    shifted = fitted(course, batch_key="plate")
    np.testing.assert_allclose(shifted.obs[TIME], clean.obs[TIME], atol=0.1)
    np.testing.assert_allclose(shifted.varm["delorean_profile"], clean.varm["delorean_profile"], atol=0.1)


def test_batches_that_are_whole_captures_change_nothing():
    course = tf.datasets.simulated_time_course(200, 12)
    np.testing.assert_allclose(
        fitted(course, batch_key="hour").obs[TIME], fitted(course).obs[TIME], atol=0.05
    )


def test_cell_sizes_are_inferred_and_not_taken_for_time():
    obs = fitted(tf.datasets.simulated_time_course(600, 40, cell_size=0.7)).obs
    assert obs["delorean_cell_size"].corr(obs["true_size"]) > 0.9
    assert rmse(obs[TIME], obs["true_time"]) < 2


def test_synchronous_cells_get_next_to_no_spread():
    course = fitted(counts(spread=0))
    assert course.obs.groupby("hour")[TIME].std().max() < 1.2
    assert len(tf.metrics.precocity(course)) < 10


def test_shuffled_capture_times_get_a_warning(caplog):
    course = counts(300, 300)
    fitted(course)
    assert "by chance" not in caplog.text
    course.obs["hour"] = np.random.default_rng(1).permutation(course.obs["hour"])
    fitted(course)
    assert "by chance" in caplog.text


def test_a_far_last_capture_keeps_the_order():
    course = tf.datasets.simulated_time_course(400, 30, hours=[0, 1, 2, 3])
    even = fitted(course).obs[TIME]
    course.obs["hour"] = course.obs["hour"].replace(3, 1_000)
    far = fitted(course).obs[TIME]
    assert spearmanr(even, far).statistic > 0.999
    assert far.min() > -3


def test_a_capture_that_could_run_either_way_has_wide_intervals():
    # The middle capture varies along a gene of its own, whose two ends are mirror images.
    rng = np.random.default_rng(0)
    hour = np.repeat([0.0, 12, 24], 100)
    values = 0.3 * rng.standard_normal((300, 8)) + 6 * np.eye(8)[(hour / 12).astype(int)]
    values[100:150, 7] = rng.uniform(0, 4, 50)
    values[150:200] = values[100:150] * np.r_[np.ones(7), -1]
    names = list(map(str, range(300)))
    course = fitted(anndata.AnnData(values, pd.DataFrame({"hour": hour}, names)), n_lineages=1)
    ends = course.obs[np.abs(values[:, 7]) > 3]
    assert ((ends[f"{TIME}_lower"] < 12) & (ends[f"{TIME}_upper"] > 12)).mean() > 0.9


def test_many_fitted_genes_take_a_small_multiple_of_the_data():
    course = tf.datasets.simulated_time_course(3_000, 2_000)
    tracemalloc.start()
    tf.tl.delorean(course, "hour", genes=course.var_names, inference="variational")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * course.X.nbytes


@pytest.fixture(scope="module")
def branched():
    return fitted(counts(900, 1_500, n_lineages=3))


def test_branches_are_found_with_their_fates_and_profiles(branched):
    late = branched.obs[branched.obs["hour"] == 48]
    assert f1_scores(late["fate"], late["delorean_lineage"]).min() > 0.9
    assert (branched.obs["delorean_lineage"][branched.obs["hour"] == 0] == "shared").mean() > 0.9
    np.testing.assert_allclose(branched.obsm["delorean_fate_probabilities"].sum(axis=1), 1, atol=1e-5)
    curves = tf.get.profiles(branched).pivot(index=["pseudotime", "gene"], columns="lineage", values="mean")
    apart = curves.std(axis=1).groupby("pseudotime").max()
    assert apart.iloc[0] < 0.01 < 0.3 < apart.iloc[-1]


def test_open_fates_have_equal_shares_however_rare_a_lineage_is():
    cells = counts(1_800, 1_500, depth=8_000, n_lineages=2)
    course = cells[(cells.obs["fate"] != "fate_2") | (np.arange(1_800) % 9 == 0)].copy()
    course.obs["type"] = course.obs["fate"].where(course.obs["hour"] == 48)
    course = fitted(course, terminals={"type": ["fate_1", "fate_2"]})
    assert course.uns["delorean"]["course"]["shares"].min() < 0.2
    placed = tf.tl.project(
        course, tf.Reference.from_adata(course, key="delorean"), key_added="new", copy=True
    )
    for key in ("delorean", "new"):
        fates = placed.obsm[f"{key}_fate_probabilities"]
        np.testing.assert_allclose(fates[course.obs["hour"] == 0].median(), 0.5, atol=0.01)
        assert fates.loc[course.obs["type"] == "fate_2", "fate_2"].median() > 0.95


def test_terminals_name_the_lineages_and_one_lineage_removes_them(branched):
    course = branched.copy()
    course.obs["type"] = course.obs["fate"].where(course.obs["hour"] == 48)
    course = fitted(course, terminals={"type": ["fate_1", "fate_2", "fate_3"]})
    late = course.obs[course.obs["hour"] == 48]
    assert (late["delorean_lineage"].astype(str) == late["fate"].astype(str)).mean() > 0.9
    course = fitted(course, n_lineages=1)
    assert "delorean_lineage" not in course.obs
    assert "delorean_lineage_profiles" not in course.varm


def test_trends_drivers_and_plots_follow_the_branches(branched):
    course = branched.copy()
    tf.tl.rename_lineages(
        course,
        dict(zip(tf.get.lineages(course, key="delorean")["lineage"], "ABC", strict=True)),
        key="delorean",
    )
    tf.tl.trends(course, course.var_names[:5], pseudotime_key=TIME)
    tf.tl.drivers(course, pseudotime_key=TIME)
    assert set(tf.get.trends(course)["lineage"]) == set(tf.get.drivers(course)["lineage"]) == set("ABC")
    assert len(tf.pl.profiles(course, "gene_0", show=False).lines) == 3
    assert "40" in [
        tick.get_text() for tick in tf.pl.lineages(course, key="delorean", show=False).get_xticklabels()
    ]


def test_new_cells_are_placed_with_and_without_capture_times(tmp_path):
    cells = counts(1_200, 600, n_lineages=2, n_batches=2)
    course, new = fitted(cells[np.arange(1_200) % 4 > 0], batch_key="batch"), cells[::4, ::-1].copy()
    course.write_h5ad(tmp_path / "course.h5ad")
    tf.Reference.from_adata(tf.read(tmp_path / "course.h5ad"), key="delorean").save(tmp_path / "course.tfref")
    timed = tf.tl.project(new, tmp_path / "course.tfref", copy=True).obs
    blind = tf.tl.project(new, tmp_path / "course.tfref", capture_key=False, copy=True).obs
    assert rmse(timed[TIME], timed["true_time"]) < min(4, rmse(blind[TIME], blind["true_time"]))
    assert blind[TIME].corr(blind["true_time"]) > 0.95
    assert min(covered(timed), covered(blind)) > 0.8
    assert tf.get.delorean(tf.tl.project(new, tmp_path / "course.tfref", copy=True))["novel"].mean() < 0.05
    late = timed[timed["hour"] == 48]
    assert f1_scores(late["fate"], late["delorean_lineage"]).min() > 0.9

    own = tf.tl.project(
        course, tf.Reference.load(tmp_path / "course.tfref"), key_added="again", copy=True
    ).obs
    np.testing.assert_allclose(own["again_pseudotime"], own[TIME], atol=0.05)
    new.obs["hour"] *= 60
    with pytest.raises(ValueError, match="outside the course"):
        tf.tl.project(new, tmp_path / "course.tfref")
    new.X = new.X.log1p()
    with pytest.raises(ValueError, match="raw counts"):
        tf.tl.project(new, tmp_path / "course.tfref")


def test_a_knockout_at_half_speed_is_measured_and_the_control_stays():
    course = counts(1_500, speeds={"KO": 0.5, "WT": 1, "het": 1})
    course.obs["sample"] = np.arange(1_500) % 3
    course = fitted(course, condition_key="condition")
    table = tf.get.conditions(course).set_index("condition")
    np.testing.assert_allclose(table["speed"], [0.5, 1], rtol=0.1)
    assert table.loc["KO", "speed_p_value"] < 0.001 < table.loc["het", "speed_p_value"]
    assert (table["control"] == "WT").all()
    assert (table["errors_from"] == "replicates").all()
    stages = course.obs[course.obs["condition"] == "WT"].groupby("hour")[TIME].mean()
    np.testing.assert_allclose(stages, stages.index, atol=2)
    assert len(tf.pl.conditions(course, show=False).lines) == 3


def test_genes_that_a_knockout_lacks_at_all_times_are_no_lag():
    course = counts(1_000, 500, speeds={"WT": 1, "KO": 0.5}, depth=4_000, rng=1)
    values = course.X.toarray()
    values[np.ix_(course.obs["condition"] == "KO", np.argsort(-values.mean(axis=0))[10:15])] = 0
    course.X = values
    found = tf.get.conditions(fitted(course, condition_key="condition")).iloc[0]
    assert found["speed"] == pytest.approx(0.5, rel=0.15)
    assert abs(found["lag"]) < 3


def test_abundant_genes_that_a_knockout_lacks_leave_its_speed_and_are_found():
    course = counts(800, 400, speeds={"WT": 1, "KO": 0.5})
    values = course.X.toarray()
    lacking = np.argsort(-values.mean(axis=0))[:10]
    values[np.ix_(course.obs["condition"] == "KO", lacking)] = 0
    course.X = values
    course = fitted(course, condition_key="condition")
    assert tf.get.conditions(course).loc[0, "speed"] == pytest.approx(0.5, rel=0.15)
    found = tf.get.conditions(course, genes=True).query("p_adjusted < 0.05")
    assert set(found["gene"][:10]) == set(course.var_names[lacking])
    assert (found["difference"][:10] < 0).all()
    assert len(found) <= 13


def test_a_condition_that_passes_the_control_is_measured_where_they_overlap():
    # Its last two captures look most like the control at about 45 h.
    course = counts(1_000, 500, speeds={"WT": 1, "KO": 2}, depth=4_000, rng=100)
    course = fitted(course, condition_key="condition")
    found = tf.get.conditions(course).iloc[0]
    assert found["speed_lower"] < 2 < found["speed_upper"]
    stages = tf.get.conditions(course, samples=True).query("condition == 'KO'")
    assert stages["overlaps"].tolist() == [True, True, True, False, False]
    assert "off course" in kinds(course)


def test_a_condition_that_meets_the_control_once_gets_no_speed():
    day, drug = np.tile(np.repeat([1, 2], 100), 2), np.repeat([False, True], 200)
    time = day * np.where(drug, 0.6, 1) + np.random.default_rng(1).normal(0, 0.2, 400)
    course = switches(time / 2.6, day, group=np.where(drug, "drug", "control"))
    course = fitted(course, condition_key="group")
    assert tf.get.conditions(course)[["speed", "lag"]].isna().all(axis=None)
    assert len(tf.pl.conditions(course, show=False).collections) == 2


def test_a_second_stimulus_leaves_the_first_as_it_is_and_sustains_tnf(data_dir):
    both = anndata.read_h5ad(data_dir / "courses/dendritic_stimuli.h5ad")
    alone = fitted(both[both.obs["condition"] == "LPS"], "time")
    both = fitted(both, "time", condition_key="condition", control="LPS")
    np.testing.assert_allclose(both.var["delorean_peak"], alone.var["delorean_peak"], atol=0.1)
    np.testing.assert_allclose(both.varm["delorean_profile"], alone.varm["delorean_profile"], atol=0.1)
    tnf = tf.get.conditions(both, genes=True).set_index("gene").loc["TNF"]
    assert tnf["p_adjusted"] < 0.05
    assert tnf["difference"] > 1
    assert tf.pl.conditions(both, genes="TNF", show=False).get_title() == "TNF"
    with pytest.raises(ValueError, match="one at a time"):
        tf.get.conditions(both, genes=True, samples=True)


def test_myoblasts_mature_within_each_capture(data_dir):
    course = tf.tl.delorean(anndata.read_h5ad(data_dir / "timecourse/myoblast.h5ad"), "time", copy=True)
    values = course.to_df()[["MYOG", "MEF2C", "CDK1"]]
    within = (
        values.groupby(course.obs["time"])
        .apply(lambda own: own.corrwith(course.obs[TIME], method="spearman"))
        .drop(0)
    )
    assert (within[["MYOG", "MEF2C"]] > 0.1).all(axis=None)
    # Few cells have any CDK1 before 72 h.
    assert within["CDK1"].max() < 0.1
    assert within.loc[72, "CDK1"] < -0.1


def test_the_blastocyst_has_three_lineages_whose_captures_stay_in_order(data_dir):
    obs = fitted(anndata.read_h5ad(data_dir / "timecourse/guo.h5ad"), "capture").obs
    last = obs[obs["capture"] == 6]
    assert f1_scores(last["cell_type"].astype(str), last["delorean_lineage"]).min() >= 0.9
    for _, cells in obs.groupby("delorean_lineage", observed=True):
        assert cells.groupby("capture")[TIME].median().is_monotonic_increasing


def test_worm_embryos_follow_their_estimated_age(data_dir):
    obs = fitted(anndata.read_h5ad(data_dir / "counts/worm.h5ad"), "time").obs
    assert spearmanr(obs[TIME], obs["estimated_embryo_time"]).statistic >= 0.9


def test_leaves_are_timed_better_than_by_their_captures(data_dir):
    obs = tf.tl.delorean(anndata.read_h5ad(data_dir / "timecourse/windram.h5ad"), "capture", copy=True).obs
    assert rmse(obs[TIME], obs["true_hour"]) < rmse(obs["capture"], obs["true_hour"])
    assert covered(obs, "true_hour") >= 0.7
