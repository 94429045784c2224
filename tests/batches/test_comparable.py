import anndata
import numpy as np
import pytest
from staining import SLOPES, blood, failed_stain, joined, line, marrow, stained

import timeflow as tf
from timeflow.batches.comparable import require_comparable
from timeflow.data.values import Features

ROOT = {"A": "low", "B": "high"}


def check(adata):
    return require_comparable(adata, Features(adata.X, list(adata.var_names)))


@pytest.mark.parametrize("key", ["sample", "batch", "timeflow_file"])
def test_a_shifted_sample_stops_the_ordering(key):
    adata = joined({"Monday": line(0), "Friday": line(1, shift=0.12)}, key)
    with pytest.raises(ValueError, match=rf"'Friday'.*'Monday'.*tf.pp.align\(adata, batch_key='{key}'\)"):
        tf.tl.pseudotime(adata, ROOT)
    assert "timeflow_pseudotime" not in adata.obs


def test_a_line_along_one_marker_is_checked_too():
    parts = [line(0), line(1)]
    for part, shift in zip(parts, [0, 0.12], strict=True):
        part.X[:, 1:] -= np.outer(part.obs["true_time"] - 0.5, SLOPES[1:])
        part.X += shift
    with pytest.raises(ValueError, match=r"pp\.align"):
        check(joined(parts, "sample"))


@pytest.mark.parametrize("task", ["marrow_b", "flow_mono", "mouse_marrow"])
def test_a_shifted_half_of_real_cells_is_found(data_dir, task):
    adata = anndata.read_h5ad(data_dir / "ordering" / f"{task}.h5ad")
    adata.obs["sample"] = np.arange(adata.n_obs) % 2
    adata.X[::2] += np.resize([0.15, -0.15, 0.15], adata.n_vars)
    with pytest.raises(ValueError, match=r"pp\.align"):
        check(adata)


def test_the_check_can_be_left_out():
    adata = joined([line(0, 300), line(1, 300, shift=0.12)], "sample")
    with pytest.raises(ValueError, match="check_input=False"):
        check(adata)
    tf.tl.pseudotime(adata, ROOT, weights="euclidean", check_input=False)
    assert adata.obs["timeflow_pseudotime"].notna().all()


def test_batches_are_found_among_many_small_samples_of_other_mixes():
    parts = [marrow(i, 150) for i in range(20)]
    for part in parts[12:]:
        part.X += 0.15 * np.resize([1, -1, 1], 12)
    parts[12:] = [part[part.obs["lineage"] != "B"] for part in parts[12:]]
    with pytest.raises(ValueError, match="'12', '13', '14' and 5 more are like those of '0'"):
        check(joined(parts, "sample"))


def test_a_shift_that_does_not_split_the_cells_is_a_doubt():
    (doubt,) = check(joined([line(0), line(1, shift=0.04)], "sample"))
    assert "tf.pp.align" in doubt.message


def samples_of_blood(n_samples):
    adata = blood(n_samples)
    adata.obs = adata.obs.rename(columns={"batch": "sample"})
    return adata


@pytest.mark.parametrize(
    ("change", "finding"),
    [
        (failed_stain, "'CD8' has lost its signal in '3'."),
        (lambda values: np.arcsinh(np.sinh(values) / 5), "'CD8' is dimmer in '3'."),
        (lambda values: values + 1, "'CD8' is brighter in '3'."),
    ],
)
def test_one_files_odd_stain_is_named_without_an_alignment(change, finding):
    adata = samples_of_blood(6)
    assert not check(adata)
    odd = (adata.obs["sample"] == "3").to_numpy()
    adata.X[odd, 2] = change(adata.X[odd, 2])
    (doubt,) = check(adata)
    assert finding in doubt.message


@pytest.mark.parametrize("n_stimulated", [1, 3])
def test_a_stimulated_group_is_not_refused(n_stimulated):
    adata = samples_of_blood(6)
    adata.X[: 600 * n_stimulated, 5] += 3
    assert all("'CD56'" in doubt.message for doubt in check(adata))


def test_a_real_failed_stain_is_named(data_dir):
    adata = tf.pp.transform(tf.read(data_dir / "cohort"), copy=True)
    column = adata.var_names.get_loc("DL800.SA.Bio.Ly6G")
    adata.X[:10_000, column] = np.random.default_rng(0).choice(np.sort(adata.X[:, column])[:30_000], 10_000)
    (doubt,) = check(adata)
    assert "Ly6G' has lost its signal in 'Bone marrow_Mock 1" in doubt.message


def test_aligned_cells_pass():
    adata = joined([marrow(0), stained(stained(marrow(1)))])
    with pytest.raises(ValueError, match=r"pp\.align"):
        check(adata)
    check(tf.pp.align(adata, copy=True))


@pytest.mark.parametrize("n_times", [2, 5])
def test_times_stages_and_patients_pass(n_times):
    for adata in (line(0, 3_000), tf.datasets.simulated_marrow(3_000, n_lineages=1), marrow(0, 3_000)):
        adata.obs["sample"] = (n_times * adata.obs["true_time"]).astype(int)
        adata.obs["batch"] = adata.obs.get("stage", 0)
        assert not check(adata)
    assert not check(
        joined([tf.datasets.simulated_marrow(500, patient=i + 1, rng=i) for i in range(n_times)], "sample")
    )


@pytest.mark.parametrize("folder", ["marrow_fcs", "cohort"])
def test_real_gates_and_conditions_pass(data_dir, folder):
    adata = tf.pp.transform(tf.read(data_dir / folder), copy=True)
    assert not check(adata)
    assert not check(tf.pp.scale(adata, copy=True))


@pytest.mark.parametrize("task", ["marrow_mono", "mouse_b", "hesc_flow", "myeloid_rna", "semrau_rna"])
def test_real_stages_and_times_pass_as_samples(data_dir, task):
    adata = anndata.read_h5ad(data_dir / "ordering" / f"{task}.h5ad")
    adata.obs["sample"] = adata.obs["stage"]
    assert not check(adata)


@pytest.mark.parametrize("wide", [["C"], ["C", "F"]])
def test_markers_on_another_scale_stop_the_ordering(wide):
    adata = line(0)
    adata.X[:, adata.var_names.isin(wide)] *= 1_000
    with pytest.raises(ValueError, match=r"values of 'C'.*tf.pp.scale"):
        tf.tl.pseudotime(adata, ROOT)
    assert not check(tf.pp.scale(adata, copy=True))


def test_components_dim_markers_and_wild_values_pass():
    rng = np.random.default_rng(0)
    components = rng.normal(0, [200, 5, 3, 1], (1_000, 4))
    one_bright = line(0).X * [8, *[0.2] * 7]
    channel_numbers = line(0).X * [*[1_000] * 5, 1, 1, 0]
    wild = line(0).X
    wild[0, 0] = 1e6
    for values in (components, one_bright, channel_numbers, wild):
        assert not check(anndata.AnnData(values.astype(np.float32)))
