"""What each release stored opens whole, and projects and plots as it did."""

import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
from golden.figures import PLOTS, PLOTS_2, TABLES, drawn, table

import timeflow as tf

FIRST, SECOND = (Path(__file__).parent / f"version_{n}" for n in (1, 2))
TIME = "timeflow_pseudotime"
SHEET = pd.DataFrame({"file": [f"S{n}" for n in range(1, 7)], "group": ["well", "ill"] * 3})
read_once = cache(anndata.read_h5ad)


@pytest.fixture(params=[FIRST, SECOND], ids=["version 1", "version 2"])
def files(request):
    return request.param


def stored(files, name):
    return read_once(files / f"{name}.h5ad").copy()


def loaded(path, saved_again, tmp_path):
    reference = tf.Reference.load(path)
    if saved_again:
        reference.save(tmp_path / "again.tfref")
        reference = tf.Reference.load(tmp_path / "again.tfref")
    return reference


def assert_projected_as_before(files, adata):
    before = stored(files, "projected").obs
    assert (adata.obs[TIME] - before[TIME]).abs().median() <= 0.02
    assert abs(adata.obs[TIME].median() - before[TIME].median()) <= 0.02
    assert (adata.obs["timeflow_lineage"].astype(str) == before["timeflow_lineage"].astype(str)).mean() > 0.9


@pytest.mark.parametrize("saved_again", [False, True])
def test_the_reference_projects_as_it_did(files, saved_again, tmp_path):
    reference = loaded(files / "reference.tfref", saved_again, tmp_path)
    ordered, projected = stored(files, "ordered"), stored(files, "projected")
    assert reference.identity == projected.uns["timeflow_projection"]["reference"]
    assert reference.markers == list(ordered.var_names)
    assert reference.samples == list(ordered.obs["sample"].cat.categories)
    assert reference.lineages == list(reference.trends) == list(ordered.obsm["timeflow_fate_probabilities"])
    patients = tf.read(files / "patients")
    assert_projected_as_before(files, tf.tl.project(patients, reference, copy=True))
    tf.tl.density(patients, reference=reference)
    np.testing.assert_allclose(
        patients.obs["timeflow_log_density"], projected.obs["transferred_log_density"], atol=0.01
    )


def test_ordered_cells_still_make_a_reference_and_lineages(files):
    ordered = stored(files, "ordered")
    patients = tf.read(files / "patients")
    assert_projected_as_before(files, tf.tl.project(patients, tf.Reference.from_adata(ordered), copy=True))
    tf.tl.lineages(ordered, key_added="paper")
    assert {"paper_lineage", "timeflow_lineage"} <= set(ordered.obs)


@pytest.mark.parametrize(
    ("files", "name", "key"),
    [
        *((files, "ordered", key) for files in (FIRST, SECOND) for key in ("timeflow", "maf", "nsf")),
        (SECOND, "genes", "wide"),
    ],
)
def test_each_flow_gives_its_densities(files, name, key):
    ordered = stored(files, name)
    again = tf.tl.density(ordered, reference=stored(files, name), key_added=key, copy=True)
    np.testing.assert_allclose(again.obs[f"{key}_log_density"], ordered.obs[f"{key}_log_density"], atol=0.01)


def test_the_preprocessing_is_replayed():
    replayed = tf.pp.replay(tf.read(FIRST / "patients"), stored(FIRST, "ordered"))
    np.testing.assert_allclose(replayed.X, stored(FIRST, "projected").layers["timeflow_markers"], atol=1e-5)


def test_the_projection_prepares_cells_as_it_did():
    patients, before = tf.read(SECOND / "patients"), stored(SECOND, "projected")
    tf.tl.project(patients, SECOND / "reference.tfref")
    np.testing.assert_allclose(
        patients.layers["timeflow_markers"], before.layers["timeflow_markers"], atol=1e-5
    )


@pytest.mark.parametrize("source", ["file", "saved again", "cells"])
def test_the_course_places_cells_as_it_did(source, tmp_path):
    reference = loaded(SECOND / "course.tfref", source == "saved again", tmp_path)
    if source == "cells":
        reference = tf.Reference.from_adata(stored(SECOND, "branching"), key="delorean")
    before = stored(SECOND, "placed")
    now = anndata.AnnData(before.X, before.obs[["hour", "batch", "condition"]], before.var)
    tf.tl.project(now, reference)
    time = before.obs["delorean_pseudotime"]
    assert (now.obs["delorean_pseudotime"] - time).abs().median() <= 0.02 * np.ptp(time)
    assert len(reference.lineages) == 2
    assert (
        now.obs["delorean_lineage"].astype(str) == before.obs["delorean_lineage"].astype(str)
    ).mean() > 0.9


def test_placing_cells_on_a_course_does_not_wait_for_torch():
    script = "import sys, anndata, timeflow as tf; cells = anndata.read_h5ad(sys.argv[1]); "
    script += "tf.tl.project(cells, sys.argv[2]); assert 'torch' not in sys.modules"
    subprocess.run(
        [sys.executable, "-c", script, SECOND / "placed.h5ad", SECOND / "course.tfref"], check=True
    )


def test_the_summaries_hold_what_they_did_and_compare(files):
    samples, before = tf.io.read_summaries(files / "results", sample_sheet=SHEET), stored(files, "compared")
    for name, sums in before.obsm.items():
        now = samples.obsm[name]
        if name.endswith("scatter") and files == FIRST:  # It is now kept for each bin of time.
            now = (
                now.reshape(6, -1, 100, len(before.uns["timeflow_summary"]["markers"]))
                .sum(axis=2)
                .reshape(6, -1)
            )
        np.testing.assert_allclose(now, sums)
    for name, column in before.obs.items():
        assert samples.obs[name].astype(str).tolist() == column.astype(str).tolist()
    for adata in (samples, before, stored(files, "projected")):
        tf.tl.compare(adata, reference=files / "reference.tfref", markers="CD34")
        assert len(adata.uns["timeflow_compare"]["contrasts"]) == 6


def test_a_folder_of_summaries_is_projected_anew_and_never_mixed(tmp_path):
    shutil.copytree(FIRST / "results", out := tmp_path / "results")
    shutil.copy(FIRST / "reference.tfref", out)
    assert (
        tf.tl.project_files(FIRST / "patients" / "S1.fcs", FIRST / "reference.tfref", out)["status"][0]
        == "projected"
    )
    with pytest.raises(ValueError, match="releases"):
        tf.io.read_summaries(out)
    tf.tl.project_files(FIRST / "patients", FIRST / "reference.tfref", out)
    samples = tf.io.read_summaries(out)
    tf.tl.compare(samples, reference=FIRST / "reference.tfref")
    assert "no pseudotime" not in set(tf.get.compare(samples).query("direction == 'down'")["lineage"])


def test_the_time_course_keeps_its_draws(files):
    assert tf.tl.delorean_to_arviz(stored(files, "course"))["tau"].shape == (2, 40, 40)


def test_a_variational_course_keeps_its_draws():
    assert len(tf.metrics.precocity(stored(FIRST, "course"), min_probability=0, key="variational")) == 40


def test_results_without_doubts_say_that_none_were_kept(files):
    doubts = tf.get.doubts(stored(files, "ordered"))
    assert set(doubts["kind"]) == {"unrecorded"}
    assert set(doubts["tool"]) == {"pseudotime", "lineages", "compare"}


def test_stored_modules_go_with_their_trends():
    genes = stored(SECOND, "genes")
    tf.tl.trends(genes, genes.var_names[:5])
    assert "timeflow_modules" not in genes.uns


def test_curves_that_were_stored_under_a_backslash_are_found():
    ordered = stored(SECOND, "ordered")
    record, before = ordered.uns["grouped_trends"], tf.get.trends(ordered, key="grouped")

    def renamed(names):
        return [name.replace("well", "a\\b") for name in names]

    for old, new in zip(keys := list(record["outputs"]["varm"]), renamed(keys), strict=True):
        ordered.varm[new] = ordered.varm.pop(old)
    record["outputs"]["varm"], record["groups"], record["fingerprint"] = (
        renamed(keys),
        renamed(record["groups"]),
        "",
    )
    record["ranking"]["group"] = renamed(record["ranking"]["group"])
    ordered.obs["group"] = renamed(ordered.obs["group"])
    np.testing.assert_array_equal(tf.get.trends(ordered, key="grouped")["mean"], before["mean"])


def test_gates_and_steps_stay_readable():
    ordered = stored(SECOND, "ordered")
    large = tf.pp.gate(ordered, keep="Large", copy=True)
    assert list(large.obs_names) == list(ordered.obs_names[ordered.obs["FSC-A"] >= 53_000])
    assert list(ordered.uns["timeflow_pp"]["order"]) == ["compensate", "clean", "transform", "align", "scale"]


@pytest.mark.parametrize("name", TABLES)
def test_tables_hold_what_they_did(name):
    file, function, arguments = TABLES[name]
    now = table(getattr(tf.get, function)(stored(SECOND, file), **arguments))
    with np.load(SECOND / "tables.npz") as tables:
        expected = {key.partition(": ")[2]: tables[key] for key in tables if key.startswith(f"{name}: ")}
    assert expected
    for column, values in expected.items():
        np.testing.assert_array_equal(now[column], values)


@pytest.mark.parametrize(
    ("files", "name"), [*((FIRST, name) for name in PLOTS), *((SECOND, name) for name in PLOTS_2)]
)
def test_plots_show_what_they_did(files, name):
    file, function, arguments = (PLOTS_2 if files == SECOND else PLOTS)[name]
    shown = drawn(getattr(tf.pl, function)(stored(files, file), **arguments, show=False))
    with np.load(files / "plots.npz") as plots:
        expected = [plots[key] for key in plots if key.startswith(f"{name}: ")]
    assert expected
    for array in expected:
        assert any(a.shape == array.shape and np.allclose(a, array, atol=1e-3, equal_nan=True) for a in shown)
