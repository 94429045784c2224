import anndata
import numpy as np
import pandas as pd
import pytest
from cohorts import BLOCKED, TIME, cohort, healthy, patient, projected, reference

import timeflow as tf
from timeflow import report


def simple(levels, sizes=None, times=None):
    """Samples with two markers that rise along time. The first has a level of its own in each sample."""
    rng = np.random.default_rng(0)
    sample = np.repeat(np.arange(len(levels)), sizes or 1_000)
    time = rng.random(len(sample))
    if times is not None:
        time = times(time, sample)
    values = time[:, None] + rng.normal(0, 0.05, (len(time), 2))
    values[:, 0] += np.asarray(levels)[sample]
    half = len(levels) // 2
    obs = {
        "sample": sample,
        "group": np.where(sample < half, "a", "b"),
        "donor": sample % half,
        "timeflow_ordering": "simulated",
        TIME: time,
    }
    obs = pd.DataFrame(obs, index=np.arange(len(time)).astype(str))
    return anndata.AnnData(values.astype(np.float32), obs, pd.DataFrame(index=["CD80", "pERK1/2"]))


def compare(adata, *arguments, **options):
    return tf.tl.compare(adata, "sample", *arguments, copy=True, **options).uns["timeflow_compare"]


def test_a_block_is_found_and_located():
    findings = compare(projected(), "group", control="well")["findings"]
    stage = healthy().obs.loc[healthy().obs["stage"] == BLOCKED, TIME]
    best = findings.query(
        "measure == 'abundance' and direction == 'up' and lineage == 'Neutrophil mature'"
    ).iloc[0]
    assert stage.quantile(0.02) < best["time"] < stage.quantile(0.98)
    assert best["start"] <= stage.median() <= best["end"]
    assert findings.query("lineage == 'Erythroid mature' and measure != 'share'").empty


def test_one_patient_is_scored_against_the_reference():
    result = compare(projected(), reference=reference())
    assert result["contrasts"][["cases", "controls"]].to_numpy().tolist() == [[1, 5]] * 12
    flagged = set(result["contrasts"].query("p_adjusted <= 0.05")["contrast"])
    assert result["contrasts"]["outside"][:6].mean() == pytest.approx(0.05, abs=0.03)
    assert len(flagged & {f"P{i}" for i in range(6, 12)}) >= 4
    assert len(flagged & {f"P{i}" for i in range(6)}) <= 1
    alone = compare(projected()[projected().obs["sample"] == "P7"], reference=reference())["tests"]
    np.testing.assert_allclose(alone["p_adjusted"], result["tests"].query("contrast == 'P7'")["p_adjusted"])


def test_each_sample_can_be_scored_against_the_controls():
    result = compare(simple([0, 0.01, -0.01, 0.005, 0, 0, 0, 0.3, 0, 0]), "group", each_sample=True)
    assert result["contrasts"]["contrast"].tolist() == list("56789")
    assert set(result["findings"]["contrast"]) == {"7"}


def test_a_sample_without_any_placed_cell_is_a_finding(caplog):
    adata = projected()[projected().obs["sample"] == "P0"].copy()
    adata.X[:] = 0.8 + 0.1 * adata.X
    tf.tl.project(adata, reference())
    findings = compare(adata, reference=reference())["findings"]
    assert findings.query("direction == 'up'")["lineage"].tolist() == ["no pseudotime"]
    assert "too few cells" in caplog.text


def test_shares_that_cannot_differ_do_not_though_one_group_has_fewer_cells():
    adata = simple([0] * 12, [1_000] * 6 + [800] * 6)
    shares = compare(adata, "group")["tests"].query("measure == 'share'")
    assert shares["lineage"].tolist() == ["no pseudotime"]
    assert (shares[["p_value", "p_adjusted"]] > 0.9).all(axis=None)


def test_one_large_odd_sample_does_not_drive_the_test():
    adata = simple([0] * 11 + [0.5], [500] * 11 + [50_000], lambda t, sample: np.where(sample == 11, t**3, t))
    assert compare(adata, "group")["findings"].empty


def test_a_marker_effect_has_the_right_size_and_band():
    result = compare(simple([0, 0.01, -0.01, 0, 0.01, -0.01, 0.1, 0.11, 0.09, 0.1, 0.11, 0.09]), "group")
    assert result["findings"][["marker", "direction"]].to_numpy().tolist() == [["CD80", "up"]]
    curve = result["curves"].query("marker == 'CD80'")
    np.testing.assert_allclose(curve["effect"], 0.1, atol=0.015)
    assert ((curve["lower"] < 0.1) & (curve["upper"] > 0.1)).mean() > 0.9


def test_cells_that_pile_up_are_no_change_in_a_marker():
    adata = simple([0] * 12, 5_000, lambda time, sample: np.where(sample < 6, time, time**3))
    assert set(compare(adata, "group")["findings"]["measure"]) == {"abundance"}


def test_pairs_take_out_the_donors(caplog):
    donors = np.linspace(0, 0.6, 7)
    adata = simple([*donors, *(donors + 0.04)])
    adata = adata[np.random.default_rng(0).permutation(np.flatnonzero(adata.obs["sample"] != 0))]
    assert compare(adata, "group")["findings"].empty
    result = compare(adata, "group", pair_key="donor")
    assert set(result["findings"]["marker"]) == {"CD80"}
    assert result["contrasts"]["cases"].tolist() == [6]
    assert "['0'] lack a partner" in caplog.text


def test_pairs_are_a_covariate():
    donors = np.linspace(0, 0.6, 4)
    adata = simple([*donors, *(donors + 0.04)])
    paired, adjusted = (compare(adata, "group", **{option: "donor"}) for option in ("pair_key", "covariates"))
    pd.testing.assert_frame_equal(paired["curves"], adjusted["curves"])


def test_covariates_take_out_what_they_explain():
    age, batch = np.array([21, 25, 30, 38, 41, 56, 47, 59, 62, 70, 74, 81]), np.array([1, 2, 3] * 4)
    adata = simple(0.01 * age + np.array([0, 0.2, 0.05])[batch - 1] + 0.03 * (np.arange(12) >= 6))
    adata.obs["age"], adata.obs["batch"] = age[adata.obs["sample"]], batch[adata.obs["sample"]]
    result = compare(adata, "group", covariates=["age", "batch"])
    assert result["samples"][["age", "batch"]].dtypes.astype(str).tolist() == ["float64", "category"]
    assert result["effects"][["marker", "direction"]].to_numpy().tolist() == [["CD80", "up"]]
    assert result["curves"].query("marker == 'CD80'")["effect"].mean() == pytest.approx(0.03, abs=0.005)

    adata.obs["rest"] = adata.obs["age"] + 10.0 * (adata.obs["group"] == "a")
    with pytest.raises(ValueError, match=r"combination of \['age', 'rest'\] coincides"):
        compare(adata, "group", covariates=["age", "rest"])
    adata.obs["age"] = adata.obs["age"].where(adata.obs["sample"] != 3)
    with pytest.raises(ValueError, match=r"\['3'\] have no value for the covariate 'age'"):
        compare(adata, "group", covariates="age")


def test_each_effect_is_given_once_and_staining_is_marked():
    adata = projected().copy()
    blocked, values = (adata.obs["group"] == "blocked").to_numpy(), adata.layers["timeflow_markers"]
    values[blocked, 6] += 0.1
    values[blocked & (adata.obs["stage"] == "Neutrophil mature"), 8] += 0.2
    result = compare(adata, "group", control="well")
    everywhere, local = adata.var_names[[6, 8]]
    assert result["findings"].query("marker == @everywhere")["lineage"].nunique() == 3
    effects = result["effects"].query("measure == 'marker'").set_index("marker").sort_index()
    assert effects.loc[[everywhere, local], "lineage"].tolist() == ["all cells", "Neutrophil mature"]
    assert effects.loc[[everywhere, local], "staining"].tolist() == [True, False]
    piled = result["effects"].query("measure == 'abundance' and direction == 'up'")
    assert piled[["lineage", "staining"]].to_numpy().tolist() == [["Neutrophil mature", False]]


@pytest.mark.parametrize(
    ("alignment", "n_batches", "found"),
    [
        ({"batch_key": "sample"}, 1, {"CD13"}),
        ({"batch_key": "batch"}, 2, {"CD13"}),
        ({"batch_key": "batch", "anchors": {"group": "anchor"}}, 0, set()),
    ],
)
def test_aligned_values_are_tested_only_if_anchors_made_them(alignment, n_batches, found):
    adata = cohort({f"P{i}": patient(0, 600) if i >= 8 else patient(i + 1, 600) for i in range(10)})
    number = adata.obs["sample"].cat.codes.to_numpy()
    adata.obs["group"] = np.array(["well"] * 4 + ["ill"] * 4 + ["anchor"] * 2)[number]
    # With anchors, the batches coincide with the groups, and the shift is that of the batch.
    adata.obs["batch"] = (
        np.array([0, 0, 0, 0, 1, 1, 1, 1, 0, 1])[number] if not n_batches else number % n_batches
    )
    adata.X[:, 8] += 0.2 * adata.obs["batch"].to_numpy() + 0.1 * bool(n_batches) * (
        adata.obs["group"] == "ill"
    )
    tf.pp.align(adata, **alignment)
    tf.pp.scale(adata)
    result = compare(adata[number < 8], "group", control="well", pseudotime_key="true_time")
    assert set(result["findings"]["marker"]) == found
    assert list(result["params"].get("covariates", [])) == ["batch"] * (n_batches == 2)
    if found:
        scale = adata.uns["timeflow_pp"]["scale"]
        effect = (
            result["curves"].query("marker == 'CD13'")["effect"].mean() * (scale["high"] - scale["low"])[8]
        )
        assert effect == pytest.approx(0.1, abs=0.02)


def test_too_few_samples_give_effects_but_no_test(caplog):
    tf.tl.compare(adata := simple([0, 0, 0.3, 0.3]), "sample", "group")
    result, methods = (
        adata.uns["timeflow_compare"],
        report.Page("", "", [report.methods_section(adata)]).html(),
    )
    assert "too few samples to test b (2 against 2)" in caplog.text
    assert ("too few to test" in methods, "error rate" in methods) == (True, False)
    assert result["findings"].empty
    assert result["tests"]["p_adjusted"].isna().all()
    assert result["tests"].set_index("marker").loc["CD80", "effect"] == pytest.approx(0.3, abs=0.03)
    assert set(compare(simple([0, 0, 0, 0.3, 0.3, 0.3]), "group")["findings"]["marker"]) == {"CD80"}


def test_samples_fitted_apart_are_refused():
    adata = simple([0] * 6)
    adata.obs[TIME] /= adata.obs.groupby("sample")[TIME].transform("max")
    with pytest.raises(ValueError, match="ordered apart"):
        compare(adata, "group")


def ordered_apart(adata, group):
    return tf.tl.pseudotime(adata[adata.obs["group"] == group], 0, weights="euclidean", copy=True)


@pytest.mark.parametrize("options", [{}, {"uns_merge": "first"}, {"join": "outer", "uns_merge": "same"}])
@pytest.mark.parametrize("how", ["ordered", "projected", "one of each"])
def test_times_of_two_orderings_or_references_are_refused(how, options):
    adata = projected()[::30]
    blocked = adata[adata.obs["group"] == "blocked"]
    if how == "projected":
        other = tf.tl.project(blocked, tf.Reference.from_adata(healthy(), max_cells=1_000), copy=True)
    else:
        other = ordered_apart(adata, "blocked")
    well = ordered_apart(adata, "well") if how == "ordered" else adata[adata.obs["group"] == "well"]
    joined = anndata.concat([well, other], **options)
    joined.obs["copied"] = joined.obs[TIME]
    for key in (TIME, "copied"):
        with pytest.raises(ValueError, match="2 different orderings or references"):
            compare(joined, "group", pseudotime_key=key)


def test_the_bare_times_of_two_orderings_are_refused():
    adata = simple([0] * 6, 100)
    adata.obs[TIME] = pd.concat([ordered_apart(adata, group).obs[TIME] for group in "ab"])
    with pytest.raises(ValueError, match="ordered apart"):
        compare(adata, "group")


def test_a_marker_that_a_sample_lacks_is_tested_in_the_others(caplog):
    parts = {f"P{i}": patient(i + 1, 500) for i in range(8)}
    for name in ("P4", "P5", "P6", "P7"):
        parts[name].X[:, 8] += 0.2
    parts["P0"] = parts["P0"][:, parts["P0"].var_names != "CD13"]
    adata = tf.tl.project(
        anndata.concat(parts, label="sample", index_unique=":", join="outer"), reference(), copy=True
    )
    adata.obs["late"] = adata.obs["sample"].cat.codes >= 4
    result = compare(adata, "late")
    assert result["samples"]["lacking_markers"].tolist() == ["CD13"] + [""] * 7
    assert result["effects"].query("direction == 'up'")["marker"].tolist() == ["CD13"]
    assert "missing in 1 sample: P0 (CD13)" in caplog.text


def test_any_pseudotime_will_do_and_the_result_survives_a_file(tmp_path):
    adata = simple([0, 0, 0, 0.3, 0.3, 0.3])
    adata.obs["hours"] = np.where(np.arange(adata.n_obs) % 50, 24 + 48 * adata.obs[TIME], np.inf)
    tf.tl.compare(adata, "sample", "group", pseudotime_key="hours")
    adata.write_h5ad(tmp_path / "compared.h5ad")
    findings = anndata.read_h5ad(tmp_path / "compared.h5ad").uns["timeflow_compare"]["findings"]
    assert findings[["start", "end"]].to_numpy().tolist() == [pytest.approx([24.5, 71.5], abs=0.1)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "nothing to compare with"),
        ({"condition_key": "group", "control": "c"}, "no condition 'c'"),
        ({"condition_key": "group", "sample_key": "donor"}, "several values"),
        ({"condition_key": "group", "pair_key": "group"}, "has a partner"),
        ({"condition_key": "group", "pair_key": "sample"}, "has a partner"),
        ({"condition_key": "group", "covariates": ["donor", "group"]}, "covariate 'group' coincides"),
        ({"condition_key": "group", "covariates": TIME}, "several values"),
        ({"condition_key": "group", "covariates": "age"}, "no 'age'"),
        ({"condition_key": "group", "alpha": 5}, "alpha"),
    ],
)
def test_bad_designs_are_named(options, message):
    adata = simple([0] * 6)
    with pytest.raises((ValueError, KeyError), match=message):
        tf.tl.compare(adata, **options)
    assert not adata.uns


def test_a_covariate_may_have_the_name_of_a_column_of_the_table_of_samples():
    adata = simple([0] * 12, 200)
    adata.obs["cells"] = adata.obs["sample"].astype(int) % 3 / 10
    samples = compare(adata, "group", covariates="cells")["samples"]
    assert set(samples["cells"]) == {200}
    assert set(samples["cells (covariate)"]) == {0, 0.1, 0.2}


def test_a_covariate_that_nearly_coincides_with_the_condition_is_named(caplog):
    adata = simple([0] * 12, 200)
    odd, case = adata.obs["sample"].astype(int) % 3 / 10, adata.obs["group"] == "a"
    adata.obs["weight"], adata.obs["age"] = odd, odd + case
    compare(adata, "group", covariates="weight")
    assert "explain" not in caplog.text
    compare(adata, "group", covariates="age")
    assert "['age'] explain 97%" in caplog.text


def test_a_level_that_cannot_be_reached_is_named(caplog):
    compare(simple([0] * 12, 200), "group", alpha=0.0001)
    assert "cannot reach an adjusted p-value below 0.00016" in caplog.text


def test_a_reference_needs_its_own_projection():
    ordered_again = tf.tl.pseudotime(projected()[::40], 0, weights="euclidean", copy=True)
    with pytest.raises(ValueError, match="not projected on this reference"):
        compare(ordered_again, reference=reference())


def test_a_condition_with_a_controls_name_is_the_default_control():
    adata = simple([0.3] * 3 + [0] * 3)
    adata.obs["group"] = adata.obs["group"].map({"a": "WNV", "b": "mock"})
    assert compare(adata, "group")["params"]["control"] == "mock"


def test_projected_cells_that_lost_their_record_are_refused():
    halves = [projected()[::2], projected()[1::2]]
    with pytest.raises(ValueError, match="uns_merge"):
        compare(anndata.concat(halves), "group")
    assert len(compare(anndata.concat(halves, uns_merge="same"), "group", control="well")["findings"])


def test_times_that_lost_the_name_of_their_scale_are_refused():
    cells = projected()[::30]
    bare = anndata.AnnData(cells.X, cells.obs[["sample", "group", TIME]].copy(), cells.var)
    with pytest.raises(ValueError, match="on one scale"):
        compare(bare, "group")
    bare.obs["timeflow_ordering"] = "one"
    assert len(compare(bare, "group", control="well")["tests"])


def test_a_condition_that_is_spelled_two_ways_is_refused():
    adata = simple([0] * 6)
    adata.obs.loc[adata.obs["sample"] == 0, "group"] = "A "
    with pytest.raises(ValueError, match="differ only in case or spaces"):
        compare(adata, "group")


def test_the_references_own_donors_are_pointed_out(caplog):
    compare(tf.tl.project(healthy(), reference(), copy=True), reference=reference())
    assert "compared with themselves" in caplog.text
