"""Every tool reads samples, batches, conditions and covariates alike."""

import logging

import anndata
import numpy as np
import pandas as pd
import pytest

import timeflow as tf
from timeflow.data.design import Design, control_condition


def of_samples(**columns):
    obs = pd.DataFrame(columns).rename_axis("sample").reset_index().astype({"sample": str})
    return anndata.AnnData(obs=obs.loc[obs.index.repeat(5)].reset_index(drop=True).rename(index=str))


@pytest.mark.parametrize("by_sample", [False, True])
@pytest.mark.parametrize(
    ("name", "values", "are_labels"),
    [
        ("run", [1, 3, 2, 1, 3, 2], True),
        ("batch", [240105, 240105, 240219, 240219, 240219, 240320], True),
        ("StainingBatch", [1.0, 2.0, 3.0, 1.0, 2.0, 3.0], True),
        ("cage", [7, 7, 12, 12, 30, 30], True),
        ("cage", [1, 2, 2, 3, 4, 4], True),
        ("age", [30, 30, 45, 45, 61, 61], False),
        ("donor_age", [1, 2, 2, 3, 4, 4], False),
        ("dose", [0, 0, 10, 10, 100, 100], False),
        ("Dose (nM)", [0, 1, 2, 0, 1, 2], False),
        ("height", [161, 175, 175, 180, 158, 191], False),
        ("cage", [7.0, 7.0, 12.0, 12.0, 30.0, 30.0], False),
        ("batch_score", [0.5, 0.5, 1.5, 1.5, 2.0, 2.0], False),
        ("age", list("aabbcc"), True),
    ],
)
def test_numbered_batches_are_labels_and_amounts_are_numbers(name, values, are_labels, by_sample, caplog):
    adata = of_samples(**{name: values})
    design = Design(adata, Design(adata).samples(None) if by_sample else None)
    with caplog.at_level(logging.INFO, "timeflow"):
        column = design.covariates([name])[name]
    assert column.dtype == ("category" if are_labels else float)
    assert len(column) == (6 if by_sample else 30)
    assert f"obs[{name!r}] is read as {'labels' if are_labels else 'numbers'}" in caplog.text


@pytest.mark.parametrize("tool", ["trends", "drivers"])
def test_numbered_batches_give_the_discoveries_of_named_ones(tool):
    adata = tf.datasets.simulated_counts(600, 200, n_batches=3)
    adata.obs["run"] = np.array([1, 3, 2])[adata.obs["batch"].cat.codes]
    tables = []
    for covariate in ("batch", "run"):
        getattr(tf.tl, tool)(
            adata, pseudotime_key="true_time", fate_key="true_branch_masks", covariates=covariate
        )
        tables.append(adata.uns[f"timeflow_{tool}"]["ranking"].set_index(["lineage", "marker"]).sort_index())
    np.testing.assert_allclose(tables[0]["p_value"], tables[1]["p_value"], atol=1e-3)


def test_a_number_and_its_text_are_one_label():
    adata = tf.datasets.simulated_marrow(400)
    adata.obs["batch"] = [1, "1"] * 200
    tf.tl.pseudotime(adata, adata.uns["root"])
    assert list(Design(adata).batches("batch").categories) == ["1"]


def test_a_course_refuses_two_spellings_of_a_condition():
    course = tf.datasets.simulated_time_course(60, 8)
    course.obs["genotype"] = ["WT", "wt", "KO"] * 20
    with pytest.raises(ValueError, match="differ only in case"):
        tf.tl.delorean(course, "hour", condition_key="genotype")


@pytest.mark.parametrize("control", [0, "0", 0.0, "0.0"])
@pytest.mark.parametrize("doses", [[0, 5], [0.0, 0.5]])
def test_a_number_names_its_control_however_it_is_spelled(doses, control):
    conditions = Design(of_samples(dose=doses)).conditions("dose")
    assert control_condition(conditions, control, "dose") == conditions[0]


@pytest.mark.parametrize("kind", ["dates", "timestamps", "categories", "its own category"])
def test_a_new_capture_is_counted_on_the_courses_clock(kind):
    cells = tf.datasets.simulated_time_course(180, 30, hours=(0, 24, 48, 72, 96, 120))
    hours = cells.obs["hour"].astype(float)
    when, unit = pd.Timestamp("2025-05-02") + pd.to_timedelta(hours, "h"), 1
    if kind == "dates":
        when = when.dt.strftime("%Y-%m-%d")
    elif kind != "timestamps":
        when, unit = pd.cut(hours, 6, labels=["egg", "larva", "nymph", "pupa", "imago", "old"]), 24
    old, new = cells[hours != 96].copy(), cells[hours == 96].copy()
    old.obs["when"], new.obs["when"] = when, when
    if kind == "its own category":
        new.obs["when"] = new.obs["when"].cat.remove_unused_categories()
    tf.tl.delorean(old, "when", inference="variational", n_lineages=1)
    tf.tl.project(new, tf.Reference.from_adata(old, key="delorean"))
    assert unit * new.obs["delorean_pseudotime"].median() == pytest.approx(
        new.obs["true_time"].median(), abs=12
    )
