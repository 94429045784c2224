import numpy as np
import pandas as pd
import pytest
from fcs_files import DYES, FLOW_PANEL, flow_events, write_fcs, write_spilled

import timeflow as tf

STEPS = [tf.pp.compensate, tf.pp.transform, tf.pp.scale]


@pytest.fixture
def source(tmp_path):
    for seed in range(2):
        write_spilled(tmp_path / f"{seed}.fcs", seed=seed)
    adata = tf.read(tmp_path)
    for step in STEPS:
        step(adata)
    (tmp_path / "saved").mkdir()
    adata.write_h5ad(tmp_path / "saved" / "source.h5ad")
    return tf.read(tmp_path / "saved")


def test_a_file_alone_gets_the_values_that_it_had_among_the_others(tmp_path, source):
    alone = tf.read(tmp_path / "1.fcs")[:, ::-1]
    before = alone.X.copy()
    once = tf.pp.replay(alone, source.uns["timeflow_pp"])
    assert np.array_equal(once.X, source.X[300:])
    assert np.array_equal(alone.X, before)
    assert once.uns["timeflow_pp"]["order"] == ["compensate", "transform", "scale"]
    for partly_done in (once, tf.pp.compensate(alone, copy=True)):
        assert np.array_equal(tf.pp.replay(partly_done, source).X, once.X)


def test_replayed_files_can_be_read_together(tmp_path, source):
    paths = [tmp_path / f"{seed}.h5ad" for seed in range(2)]
    for path in paths:
        tf.pp.replay(tf.read(path.with_suffix(".fcs")), source).write_h5ad(path)
    assert np.array_equal(tf.read(paths).X, source.X)


def test_cell_sizes_are_estimated_anew_for_new_cells():
    source, new = (tf.datasets.simulated_time_course(cell_size=1.0, rng=seed) for seed in range(2))
    tf.pp.cell_sizes(source, "hour")
    np.testing.assert_array_equal(tf.pp.replay(new, source).X, tf.pp.cell_sizes(new, "hour", copy=True).X)


def test_a_step_of_a_later_release_is_refused(source):
    with pytest.raises(ValueError, match="Upgrade timeflow"):
        tf.pp.replay(source, {"version": 1, "order": ["unmix"], "unmix": {}})


def test_a_given_matrix_is_replayed(tmp_path):
    _, matrix = write_spilled(tmp_path / "a.fcs")
    source = tf.pp.compensate(tf.read(tmp_path), pd.DataFrame(matrix.T, columns=DYES), copy=True)
    assert np.array_equal(tf.pp.replay(tf.read(tmp_path), source).X, source.X)


def test_markers_are_matched_by_name_and_missing_ones_named(tmp_path, source):
    panel = FLOW_PANEL | {"FITC-A": "FITC cd3", "PE-A": "CD45"}
    path = write_fcs(tmp_path / "new.fcs", flow_events(), panel, {"$SPILLOVER": "1,PE-A,1"})
    with pytest.raises(KeyError, match=r"lack the markers \['CD4'\]"):
        tf.pp.replay(tf.read(path), source)
    assert list(tf.pp.replay(tf.read(path), source, markers=["CD3"]).var_names) == ["CD3"]


def test_markers_renamed_after_preprocessing_are_refused(tmp_path, source):
    source.var_names = ["T", "CD4"]
    with pytest.raises(ValueError, match="names after preprocessing"):
        tf.pp.replay(tf.read(tmp_path / "1.fcs"), source)


def test_other_preprocessing_is_refused(tmp_path, source):
    own = tf.pp.transform(tf.read(tmp_path / "1.fcs"), cofactor=5, copy=True)
    with pytest.raises(ValueError, match=r"tf\.pp\.transform with other parameters"):
        tf.pp.replay(own, source)
    exported = tf.read(write_fcs(tmp_path / "done.fcs", np.arcsinh(flow_events() / 150), FLOW_PANEL))
    with pytest.raises(ValueError, match="were linear, but done is transformed"):
        tf.pp.replay(exported, source)
    with pytest.raises(ValueError, match="were transformed, but 1 is linear"):
        tf.pp.replay(tf.read(tmp_path / "1.fcs"), tf.pp.scale(exported, copy=True))


def test_a_record_from_a_newer_version_is_refused(source):
    with pytest.raises(ValueError, match="Upgrade timeflow"):
        tf.pp.replay(source, source.uns["timeflow_pp"] | {"version": 2})
