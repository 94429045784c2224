import anndata
import numpy as np
import pytest

import timeflow as tf

TIME = "delorean_pseudotime"


@pytest.fixture(scope="module")
def course():
    course = tf.datasets.simulated_time_course(60, 12)
    course.obs["hour"] = course.obs["hour"].map("{:g}h".format).astype("category")
    tf.tl.delorean(course, "hour", n_genes=8, n_sweeps=50)
    return course


def test_profiles_show_the_cells_the_mean_and_the_ribbon(course):
    panel = tf.pl.profiles(course, "gene_2", show=False)
    mean, sd = course.varm["delorean_profile"][2], course.varm["delorean_profile_sd"][2]
    dots, ribbon = panel.collections
    np.testing.assert_allclose(np.sort(dots.get_offsets()[:, 0]), np.sort(course.obs[TIME]))
    np.testing.assert_allclose(panel.lines[0].get_ydata(), mean)
    assert ribbon.get_paths()[0].vertices[:, 1].max() == pytest.approx((mean + 2 * sd).max())
    assert [text.get_text() for text in panel.figure.legends[0].texts] == ["0h", "12h", "24h", "36h", "48h"]


def test_a_cycle_wraps_the_cells():
    cycle = tf.datasets.simulated_time_course(90, 8, hours=[0, 8, 16], period=24)
    tf.tl.delorean(cycle, "hour", period=24, inference="variational")
    cycle.obs.loc["cell_0", TIME] = 23.125
    panel = tf.pl.profiles(cycle, "gene_0", show=False)
    assert panel.get_xlim() == (-4, 20)
    assert -0.875 in panel.collections[0].get_offsets()[:, 0]
    assert len(tf.pl.convergence(cycle, show=False).lines[0].get_ydata()) > 3


def test_capture_times_show_each_interval_in_its_row(course):
    segments = np.array(tf.pl.capture_times(course, show=False).collections[1].get_segments())
    cells = course.obs.sort_values(["delorean_capture", TIME])
    np.testing.assert_allclose(segments[:, :, 0], cells[[f"{TIME}_lower", f"{TIME}_upper"]])
    np.testing.assert_array_equal(segments[:, 0, 1].round(), cells["delorean_capture"] / 12)


def test_roughness_marks_the_statistic(course):
    test = tf.metrics.roughness(course, n_permutations=20)
    panel = tf.pl.roughness(test, show=False)
    assert panel.lines[0].get_xdata()[0] == test.summary["roughness"]
    assert panel.get_xlabel() == "mean roughness of 4 genes"


def test_convergence_shows_every_chain_and_every_rhat(course):
    traces, worst, rhat = tf.pl.convergence(course, show=False)
    assert len(traces.lines) == len(worst.lines) == 4
    assert course.obs["delorean_rhat"].idxmax() in worst.get_title()
    assert len(rhat.collections[0].get_offsets()) == 60 + 2 * 8


@pytest.mark.filterwarnings("ignore:.*[Zz]arr")
@pytest.mark.parametrize("store", ["h5ad", "zarr"])
def test_plots_work_on_a_subset_of_a_file_read_back(course, tmp_path, store):
    getattr(course, f"write_{store}")(tmp_path / f"course.{store}")
    back = getattr(anndata, f"read_{store}")(tmp_path / f"course.{store}")[20:]
    assert len(tf.pl.profiles(back, show=False)) == 8
    assert len(tf.pl.convergence(back, show=False)) == 3
    assert tf.pl.capture_times(back, color="gene_1", show=False).get_xlabel() == "pseudotime (h)"
    assert "permutation p" in tf.pl.roughness(back, show=False).get_title()
