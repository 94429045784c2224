import timeflow as tf


def test_steps_that_did_not_run_have_empty_tables():
    adata = tf.datasets.simulated_marrow(100)
    assert tf.get.batches(adata).empty
    assert tf.get.cleaning(adata).empty
    assert list(tf.get.cleaning(adata))[:2] == ["events", "pass"]
