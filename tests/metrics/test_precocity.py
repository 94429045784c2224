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
    assert table.loc["cell_50", ["capture", "p_precocious", "p_lagging"]].tolist() == ["12", 1, 0]
    assert len(table) < 25
    assert len(tf.metrics.precocity(course, min_probability=0)) == 200
    assert list(tf.metrics.precocity(course[49:51]).index) == ["cell_50"]
