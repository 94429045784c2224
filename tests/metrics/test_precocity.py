import pytest

import timeflow as tf


def test_planted_cells_head_the_table():
    course = tf.datasets.simulated_time_course(200, 30, sigma_tau=3, noise=0.3)
    for cell, time in ((50, 24), (130, 24)):
        course.X[cell] = course.X[(course.obs["true_time"] - time).abs().argmin()]
    with pytest.raises(KeyError, match=r"Run tf\.tl\.delorean"):
        tf.metrics.precocity(course)
    tf.tl.delorean(course, "hour", inference="variational", sigma_tau=5)

    table = tf.metrics.precocity(course)
    assert table["status"].iloc[:2].to_dict() == {"cell_50": "precocious", "cell_130": "lagging"}
    planted = table.loc["cell_50", ["capture", "p_precocious", "p_lagging"]]
    assert planted.tolist() == ["12", pytest.approx(1, abs=0.005), 0]  # The draws hold the axis's error too.
    assert len(table) < 25
    assert len(tf.metrics.precocity(course, min_probability=0)) == 200
    assert list(tf.metrics.precocity(course[49:51]).index) == ["cell_50"]
