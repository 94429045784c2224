"""Repeated samples of a subject, trends, interactions, and false discovery rates."""

import anndata
import numpy as np
import pandas as pd
import pytest
from cohorts import TIME, projected, reference, study
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.collections import LineCollection
from scipy import stats

import timeflow as tf
from timeflow import report
from timeflow.data.design import Design
from timeflow.reference.summaries import summaries_to_adata, summarise_cells
from timeflow.stats.cohorts.contrasts import strata
from timeflow.stats.cohorts.inference import difference, discovery_rates
from timeflow.stats.cohorts.profiles import Profiles
from timeflow.stats.cohorts.questions import Question


def compare(adata, conditions, **options):
    tf.tl.compare(adata, "sample", conditions, pseudotime_key="time", **options)
    return adata.uns["timeflow_compare"]


def effect(result):
    return result["curves"].query("marker == 'CD69'")["effect"].mean()


def found(result):
    return result["effects"][["marker", "direction"]].to_numpy().tolist()


def visits(seed, n_visits=4):
    """Three patients in each of two groups that do not differ."""
    patient = np.repeat(np.arange(6), n_visits)
    level = np.random.default_rng(seed).normal(0, 0.05, 6)[patient]
    return study(level, seed=seed, n_cells=200, patient=patient, group=np.where(patient < 3, "A", "B"))


def test_repeated_visits_are_no_replicates_and_are_doubted_until_their_patient_is_named():
    plain, named = (
        [compare(visits(seed), "group", **options) for seed in range(12)]
        for options in ({}, {"subject_key": "patient"})
    )
    assert sum(bool(found(result)) for result in plain) >= 3
    assert sum(bool(found(result)) for result in named) <= 1
    assert all("subject_key='patient'" in " ".join(result["doubts"]["message"]) for result in plain)
    assert not any("repeated samples" in list(result.get("doubts", {"kind": []})["kind"]) for result in named)
    assert named[0]["contrasts"][["cases", "controls", "within_subjects"]].to_numpy().tolist() == [
        [3, 3, False]
    ]


def test_a_column_that_explains_nothing_or_crosses_the_groups_is_not_doubted(caplog):
    batch = np.arange(12) % 2
    compare(study(0.2 * batch, group=list("AAAAAABBBBBB"), batch=batch, cage=np.arange(12) // 2), "group")
    assert "are alike" not in caplog.text


def one_value(values, terms, subjects):
    question = Question("", "", pd.DataFrame(terms))
    layout = strata(question, pd.DataFrame(), subjects)[-1].layout
    noise = np.full((len(values), 1, 1), 1e-10)
    curves = Profiles(values[:, None, None], noise, noise, noise, np.ones((1, 1), bool))
    curves = curves.averaged(layout.units, layout.weights)
    return difference(curves, layout.design, 1, np.random.default_rng(0)).statistic.item()


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 1_000), st.lists(st.integers(0, 50), min_size=2, max_size=5).filter(np.ptp))
def test_each_subject_counts_once_by_its_slope(seed, doses):
    values = np.random.default_rng(seed).normal(size=(5, len(doses)))
    slopes = np.polyfit(doses, values.T, 1)[0]
    statistic = one_value(values.ravel(), np.tile(doses, 5) * 1.0, np.repeat(np.arange(5), len(doses)))
    assert statistic == pytest.approx(stats.ttest_1samp(slopes, 0).statistic, abs=1e-3)


def test_two_conditions_within_each_subject_give_it_one_difference_of_differences():
    values, terms = np.random.default_rng(0).normal(size=(5, 4)), np.array([[0.0, 0], [0, 1], [1, 0], [1, 1]])
    statistic = one_value(values.ravel(), np.tile(terms, (5, 1)), np.repeat(np.arange(5), 4))
    assert statistic == pytest.approx(stats.ttest_1samp(values @ [1, -1, -1, 1], 0).statistic, abs=1e-3)


def test_pairs_are_subjects_with_both_conditions_however_many_samples_they_gave():
    donor, treated = np.array([0, 0, 0, 1, 1, 2, 2, 2, 2, 3, 3, 4, 4]), np.array([0, 1, 1, *[0, 1] * 5])
    adata = study(0.1 * donor + 0.05 * treated, donor=donor, treated=treated)
    subjects, pairs = (compare(adata, "treated", **{key: "donor"}) for key in ("subject_key", "pair_key"))
    pd.testing.assert_frame_equal(subjects["curves"], pairs["curves"])
    assert found(subjects) == [["CD69", "up"]]
    assert effect(subjects) == pytest.approx(0.05, abs=0.005)


@pytest.mark.parametrize(("n_pairs", "spread", "within"), [(5, 0.2, True), (3, 0, False), (1, 0, False)])
def test_where_only_some_subjects_have_both_conditions_the_more_precise_way_is_taken(n_pairs, spread, within):
    donor, treated = (
        np.r_[np.repeat(np.arange(n_pairs), 2), n_pairs + np.arange(14)],
        np.arange(2 * n_pairs + 14) % 2,
    )
    level = spread * np.random.default_rng(0).normal(size=len(donor))[donor] + 0.05 * treated
    result = compare(study(level, donor=donor, treated=treated), "treated", subject_key="donor")
    assert result["contrasts"]["within_subjects"].item() == within
    assert found(result) == [["CD69", "up"]]


def test_a_visit_with_few_cells_does_not_spoil_its_patient():
    adata = visits(0)
    adata.X[:, 1] += 0.05 * (adata.obs["group"] == "B")
    adata = adata[~adata.obs["sample"].isin(["S0", "S4", "S13"]) | (np.arange(adata.n_obs) % 200 < 3)].copy()
    curve = compare(adata, "group", subject_key="patient")["curves"].query("marker == 'CD4'")
    np.testing.assert_allclose(curve["effect"], 0.05, atol=0.025)


def test_a_covariate_may_differ_between_the_visits_of_a_patient():
    patient, late = (
        np.repeat(np.arange(8), 3),
        np.array([0, 0, 1] * 3 + [0, 1, 1] * 2 + [1, 1, 1] * 2 + [0, 0, 0]),
    )
    adata = study(0.3 * late + 0.05 * (patient > 3), patient=patient, ill=patient > 3, batch=late)
    result = compare(adata, "ill", subject_key="patient", covariates="batch")
    assert effect(result) == pytest.approx(0.05, abs=0.005)


def test_subjects_can_be_compared_with_a_reference():
    adata = projected()[::4].copy()
    adata.obs["patient"] = adata.obs["sample"].cat.codes // 2
    tf.tl.compare(adata, "sample", "group", subject_key="patient", reference=reference(), markers=[])
    assert tf.get.compare(adata, "contrasts")[["cases", "controls"]].to_numpy().tolist() == [[3, 5]] * 2


@pytest.mark.parametrize(
    ("doses", "trend", "steps", "meaning"),
    [
        ([0, 1, 10, 100], True, [0, 1, 2, 3], "per tenfold rise in dose"),
        (["0", "0.5 nM", "5 nM", "50 nM"], True, [0, 1, 2, 3], "per tenfold rise in dose"),
        (["DMSO", "10 nM", "0.1 uM", "1 µM"], "linear", [0, 10, 100, 1_000], "per nM of dose"),
        ([0, 1, 2, 4], True, [0, 1, 2, 4], "per unit of dose"),
        ([0, 1, 2, 4], "rank", [0, 1, 2, 3], "per step of dose"),
        ([0, 1, 10, 100], "linear", [0, 1, 10, 100], "per unit of dose"),
        ([1e-9, 2e-9, 3e-9, 4e-9], None, [0, 1e-9, 2e-9, 3e-9], "per unit of dose"),
        (["0h", "6h", "12h", "1d"], True, [0, 6, 12, 24], "per h of dose"),
        (pd.Categorical(list("zyxw"), list("zyxw"), ordered=True), True, [0, 1, 2, 3], "per step of dose"),
    ],
)
def test_a_trend_says_what_its_effect_is_per(doses, trend, steps, meaning):
    twice, slope = [0, 1, 2, 3] * 2, 0.15 / steps[-1]
    result = compare(
        study(slope * np.take(steps, twice), dose=pd.Series(doses).array[twice]), "dose", trend=trend
    )
    assert result["contrasts"][["contrast", "meaning", "cases"]].to_numpy().tolist() == [
        ["dose", f"change {meaning}", 8]
    ]
    assert found(result) == [["CD69", "up"]]
    assert effect(result) == pytest.approx(slope, rel=0.06)
    assert result["curves"].query("marker == 'CD69'").eval("control - time").mean() == pytest.approx(
        0, abs=0.01
    )


def test_numbers_stay_groups_if_they_can_be_or_have_a_control():
    assert len(compare(study(dose=[0, 1, 10] * 3), "dose")["contrasts"]) == 2
    assert len(compare(study(dose=[0, 1, 10] * 2), "dose", control=0)["contrasts"]) == 2


@pytest.mark.parametrize("trend", [False, True])
@pytest.mark.parametrize("subject_key", ["patient", None])
def test_an_interaction_is_what_neither_condition_explains_alone(subject_key, trend):
    patient, day = np.repeat(np.arange(8), 3)[:-1], np.tile([0, 7, 14], 8)[:-1]
    ill, columns = (
        patient > 3,
        {"patient": patient, "group": np.where(patient > 3, "ill", "well"), "day": day},
    )
    apart = 0.2 * ill + 0.01 * day + 0.1 * patient * bool(subject_key)
    options = {"control": "well", "subject_key": subject_key, "trend": trend}
    assert not found(compare(study(apart, **columns), ["group", "day"], **options))
    result = compare(study(apart + 0.01 * day * ill, **columns), ["group", "day"], **options)
    effects = result["curves"].query("marker == 'CD69'").groupby("contrast", observed=True)["effect"].mean()
    expected = {"ill × day": 0.01} if trend else {"ill × 7": 0.07, "ill × 14": 0.14}
    assert effects.to_dict() == pytest.approx(expected, rel=0.1)
    assert found(result) == [["CD69", "up"]] * len(expected)


def test_each_condition_of_an_interaction_has_its_control(caplog):
    adata = study(group=list("AAABBB") * 2 + ["A"], visit=["late"] * 6 + ["screening"] * 6 + ["last"])
    contrasts = compare(adata, ["group", "visit"], control=["B", "screening"])["contrasts"]
    assert contrasts["meaning"].tolist() == ["difference late − screening in A, less that in B"]
    assert "['A × last'] lack samples" in caplog.text


def test_excluded_samples_are_as_good_as_gone():
    adata = study(group=list("AAAABBBB"))
    adata.X[0], adata.obs["time"] = np.nan, adata.obs["time"] * np.where(adata.obs["sample"] == "S0", 2, 1)
    result = compare(adata, "group", exclude=["S0", "S7"])
    expected = compare(adata[~adata.obs["sample"].isin(["S0", "S7"])].copy(), "group")
    pd.testing.assert_frame_equal(result["curves"], expected["curves"])
    assert tf.get.compare(adata, "samples")["sample"].tolist() == [f"S{number}" for number in range(1, 7)]


def test_summaries_give_what_their_cells_give():
    cells = projected()[::4].copy()
    number = cells.obs["sample"].cat.codes
    cells.obs["patient"], cells.obs["visit"] = number // 2, number % 2
    summary = summarise_cells(cells, Design(cells).samples(None), TIME).summary
    sheet = (
        cells.obs[["sample", "group", "patient", "visit"]]
        .drop_duplicates()
        .assign(novel_share=0, foreign_share=0)
    )
    results = [
        tf.tl.compare(own, "sample", ["group", "visit"], subject_key="patient", exclude="P0", copy=True)
        for own in (cells, summaries_to_adata(summary, sheet, reference().identity, aligned=True))
    ]
    pd.testing.assert_frame_equal(*(tf.get.compare(own, "curves") for own in results))


def test_a_false_discovery_rate_finds_more_among_many_genes():
    rng, sample = np.random.default_rng(0), np.repeat(np.arange(10), 150)
    levels = rng.normal(0, 0.1, (10, 200))
    levels[5:, :40] += 0.3
    obs = pd.DataFrame({"sample": sample, "ill": sample > 4, "time": rng.random(1_500)}).rename(index=str)
    adata = anndata.AnnData((levels[sample] + rng.normal(0, 0.05, (1_500, 200))).astype(np.float32), obs)
    strict, loose = (
        set(compare(adata, "ill", correction=name)["findings"]["marker"].astype(str).astype(int))
        for name in ("fwer", "fdr")
    )
    assert strict < loose
    assert len(loose) > 2 * len(strict)
    assert sum(gene >= 40 for gene in loose) <= 0.1 * len(loose)


def test_the_false_discovery_rate_is_benjamini_and_hochbergs():
    rng = np.random.default_rng(0)
    statistic, null = rng.normal(0, 3, (30, 1)), rng.exponential(size=(30, 99))
    p = (1 + (null.ravel() >= np.abs(statistic)).sum(axis=1)) / (1 + null.size)
    expected = stats.false_discovery_control(np.maximum(p, 2 * stats.norm.sf(np.abs(statistic[:, 0]))))
    np.testing.assert_allclose(discovery_rates(statistic, null)[:, 0], expected)


@pytest.mark.parametrize(
    ("conditions", "options", "message"),
    [
        ("group", {"trend": True}, "not times"),
        ("dose", {"trend": "square"}, "trend must be"),
        ("dose", {"trend": "log"}, "two amounts above 0"),
        ("dose", {"trend": True, "control": 1}, "starts from '0'"),
        ("dose", {"trend": True, "each_sample": True}, "among the samples themselves"),
        ("one", {"trend": True}, "two or more"),
        (["group", "group"], {}, "two different columns"),
        (["group", "dose", "one"], {}, "others as covariates="),
        (["group", "twin"], {}, "Compare by one condition"),
        ("group", {"control": ["A", "B"]}, "at most one control"),
        ("group", {"subject_key": "dose", "each_sample": True}, "sample_key='dose'"),
        ("group", {"subject_key": "twin", "covariates": "twin"}, "coincides"),
        ("group", {"exclude": "S9"}, "no sample 'S9'"),
        ("group", {"exclude": [f"S{number}" for number in range(6)]}, "every sample"),
        ("group", {"correction": "bh"}, '"fwer" or "fdr"'),
    ],
)
def test_bad_designs_are_named(conditions, options, message):
    adata = study(n_cells=20, group=list("AAABBB"), twin=list("xxxyyy"), dose=[0, 1] * 3, one=1)
    with pytest.raises((ValueError, KeyError), match=message):
        compare(adata, conditions, **options)
    assert not adata.uns


def test_a_slight_shift_of_all_cells_is_found_over_a_wide_window_and_a_sharp_block_over_a_narrow_one():
    adata = study(n_cells=1_000, dose=[0, 1, 10, 100] * 2)
    steps, time = np.log10(10 * adata.obs["dose"].clip(lower=0.1)), adata.obs["time"]
    blocked = time.mask((steps > 1) & (np.arange(adata.n_obs) % 8 == 0), 0.3)
    for changed, is_wide in (time + 0.11 * steps * time * (1 - time), True), (blocked, False):
        adata.obs["time"] = changed
        curve = compare(adata, "dose", trend=True, markers=[])["curves"].query("measure == 'abundance'")
        assert curve["p_adjusted"].min() <= 0.05
        assert (curve["smoothing"].unique().item() > 0.05) == is_wide


def test_a_broad_shift_is_called_so_and_drawn_among_its_samples():
    adata = study(n_cells=1_000, group=["a", "b"] * 4)
    time = adata.obs["time"]
    adata.obs["time"] = time + 0.25 * (adata.obs["group"] == "b") * time * (1 - time)
    assert compare(adata, "group", markers=[])["effects"]["smoothing"].min() > 0.05
    assert "over a broad stretch" in report.Page("", "", report.comparison_sections(adata)[:1]).html()
    panel = tf.pl.compare(adata, [], show=False)
    samples = [own.get_segments() for own in panel.collections if isinstance(own, LineCollection)]
    for mean, own in zip(panel.lines, samples, strict=True):
        np.testing.assert_allclose(mean.get_ydata(), stats.gmean(np.array(own)[..., 1]), rtol=1e-4)
