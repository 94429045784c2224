import anndata
import numpy as np
import pytest
from fcs_files import FLOW_PANEL, flow_events, write_fcs

import timeflow as tf
from timeflow.access.inputs import Source, read_features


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
