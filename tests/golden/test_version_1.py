"""What the first release stored opens whole, and projects and plots as it did."""

import shutil
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
from golden.figures import PLOTS, drawn

import timeflow as tf

FILES = Path(__file__).parent / "version_1"
TIME = "timeflow_pseudotime"
SHEET = pd.DataFrame({"file": [f"S{n}" for n in range(1, 7)], "group": ["well", "ill"] * 3})


def stored(name):
    return anndata.read_h5ad(FILES / f"{name}.h5ad")


def assert_projected_as_before(adata):
    before = stored("projected").obs
    assert (adata.obs[TIME] - before[TIME]).abs().median() <= 0.02
    assert abs(adata.obs[TIME].median() - before[TIME].median()) <= 0.02
    assert (adata.obs["timeflow_lineage"].astype(str) == before["timeflow_lineage"].astype(str)).mean() > 0.9


@pytest.mark.parametrize("saved_again", [False, True])
def test_the_reference_projects_as_it_did(saved_again, tmp_path):
    reference = tf.Reference.load(FILES / "reference.tfref")
    if saved_again:
        reference.save(tmp_path / "again.tfref")
        reference = tf.Reference.load(tmp_path / "again.tfref")
    ordered, projected = stored("ordered"), stored("projected")
    assert reference.identity == projected.uns["timeflow_projection"]["reference"]
    assert reference.markers == list(ordered.var_names)
    assert reference.samples == list(ordered.obs["sample"].cat.categories)
    assert reference.lineages == list(reference.trends) == list(ordered.obsm["timeflow_fate_probabilities"])
    patients = tf.read(FILES / "patients")
    assert_projected_as_before(tf.tl.project(patients, reference, copy=True))
    tf.tl.density(patients, reference=reference)
    np.testing.assert_allclose(
        patients.obs["timeflow_log_density"], projected.obs["transferred_log_density"], atol=0.01
    )


def test_ordered_cells_still_make_a_reference_and_lineages():
    ordered = stored("ordered")
    patients = tf.read(FILES / "patients")
    assert_projected_as_before(tf.tl.project(patients, tf.Reference.from_adata(ordered), copy=True))
    tf.tl.lineages(ordered, key_added="paper")
    assert {"paper_lineage", "timeflow_lineage"} <= set(ordered.obs)


@pytest.mark.parametrize("key", ["timeflow", "maf", "nsf"])
def test_each_flow_gives_its_densities(key):
    ordered = stored("ordered")
    again = tf.tl.density(ordered, reference=stored("ordered"), key_added=key, copy=True)
    np.testing.assert_allclose(again.obs[f"{key}_log_density"], ordered.obs[f"{key}_log_density"], atol=0.01)


def test_the_preprocessing_is_replayed():
    replayed = tf.pp.replay(tf.read(FILES / "patients"), stored("ordered"))
    np.testing.assert_allclose(replayed.X, stored("projected").layers["timeflow_markers"], atol=1e-5)


def test_the_summaries_hold_what_they_did_and_compare():
    samples, before = tf.io.read_summaries(FILES / "results", sample_sheet=SHEET), stored("compared")
    for name, sums in before.obsm.items():
        now = samples.obsm[name]
        if name.endswith("scatter"):  # It is now kept for each bin of time.
            now = (
                now.reshape(6, -1, 100, len(before.uns["timeflow_summary"]["markers"]))
                .sum(axis=2)
                .reshape(6, -1)
            )
        np.testing.assert_allclose(now, sums)
    for name, column in before.obs.items():
        assert samples.obs[name].astype(str).tolist() == column.astype(str).tolist()
    for adata in (samples, before, stored("projected")):
        tf.tl.compare(adata, reference=FILES / "reference.tfref", markers="CD34")
        assert len(adata.uns["timeflow_compare"]["contrasts"]) == 6


def test_a_folder_of_summaries_is_projected_anew_and_never_mixed(tmp_path):
    shutil.copytree(FILES / "results", out := tmp_path / "results")
    shutil.copy(FILES / "reference.tfref", out)
    assert (
        tf.tl.project_files(FILES / "patients" / "S1.fcs", FILES / "reference.tfref", out)["status"][0]
        == "projected"
    )
    with pytest.raises(ValueError, match="releases"):
        tf.io.read_summaries(out)
    tf.tl.project_files(FILES / "patients", FILES / "reference.tfref", out)
    samples = tf.io.read_summaries(out)
    tf.tl.compare(samples, reference=FILES / "reference.tfref")
    assert "no pseudotime" not in set(tf.get.compare(samples).query("direction == 'down'")["lineage"])


def test_the_time_course_keeps_its_draws():
    course = stored("course")
    assert tf.tl.delorean_to_arviz(course)["tau"].shape == (2, 40, 40)
    assert len(tf.metrics.precocity(course, min_probability=0, key="variational")) == 40


@pytest.mark.parametrize("name", PLOTS)
def test_plots_show_what_they_did(name):
    file, function, arguments = PLOTS[name]
    shown = drawn(getattr(tf.pl, function)(stored(file), **arguments, show=False))
    with np.load(FILES / "plots.npz") as plots:
        expected = [plots[key] for key in plots if key.startswith(f"{name}: ")]
    assert expected
    for array in expected:
        assert any(a.shape == array.shape and np.allclose(a, array, atol=1e-3, equal_nan=True) for a in shown)
