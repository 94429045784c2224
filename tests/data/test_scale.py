import anndata
import numpy as np
import pytest
from fcs_files import FLOW_PANEL, flow_events, write_fcs

import timeflow as tf
from timeflow.data.values import Source, read_features


def test_data_recorded_as_linear_is_refused_until_it_is_transformed(tmp_path):
    # Spread evenly, these values are not raw to the eye.
    values = np.random.default_rng(0).uniform(0, 20_000, (100, len(FLOW_PANEL)))
    adata = tf.read(write_fcs(tmp_path / "tube.fcs", values, FLOW_PANEL))
    adata.layers["own"] = np.arcsinh(adata.X / 150)
    with pytest.raises(ValueError, match=r"tube holds linear values.*tf\.pp\.transform"):
        read_features(adata, Source())
    for allowed, source in [(adata, Source(layer="own")), (tf.pp.transform(adata, copy=True), Source())]:
        assert read_features(allowed, source).values.max() < 10


@pytest.mark.parametrize(
    ("values", "message"),
    [(flow_events(), "linear intensities"), (np.random.default_rng(0).poisson(1, (99, 9)), "raw counts")],
)
def test_unmistakably_raw_values_are_refused(values, message):
    with pytest.raises(ValueError, match=message):
        read_features(anndata.AnnData(values), Source())


@pytest.mark.parametrize("folder", ["ordering", "timecourse"])
def test_no_prepared_data_set_is_refused(data_dir, folder):
    paths = sorted((data_dir / folder).glob("*.h5ad"))
    assert paths
    for adata in map(tf.read, paths):
        assert read_features(adata, Source()).values.shape == adata.shape


def test_files_that_were_scaled_apart_are_refused(tmp_path):
    values = tf.datasets.simulated_marrow(400).to_df()
    for name, part in {"a": values[:200], "b": values[200:]}.items():
        part.to_csv(tmp_path / f"{name}.csv")
    apart = [tf.pp.scale(tf.read(path), copy=True) for path in tmp_path.iterdir()]
    with pytest.raises(ValueError, match="scaled one by one"):
        read_features(anndata.concat(apart), Source())
    joint = tf.pp.scale(tf.read(tmp_path), copy=True)
    assert len(read_features(anndata.concat([joint[:200], joint[200:]]), Source()).values) == 400
