import flowutils
import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from fcs_files import FLOW_PANEL, flow_events, write_fcs
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import timeflow as tf


@pytest.fixture
def adata(tmp_path):
    return tf.read(write_fcs(tmp_path / "a.fcs", flow_events(), FLOW_PANEL), markers=["CD3", "LIVE/DEAD"])


def test_flow_gets_logicle_as_flowutils_computes_it(adata):
    result = tf.pp.transform(adata, copy=True)
    recorded = result.uns["timeflow_pp"]["transform"]
    for linear, transformed, w in zip(adata.X.T, result.X.T, recorded["w"], strict=True):
        assert w == pytest.approx((4.5 - np.log10(262144 / -np.percentile(linear[linear < 0], 5))) / 2)
        np.testing.assert_allclose(transformed, flowutils.transforms.logicle(linear, None, w=w), atol=1e-6)


@given(st.floats(3, 7.5), st.floats(3, 7), st.floats(0, 0.5), st.floats(0, 1))
def test_logicle_agrees_with_flowutils_for_any_parameters(log_top, m, width, negative):
    settings = {"t": 10**log_top, "m": m, "w": width * m, "a": negative * (m - 2 * width * m)}
    values = np.sinh(np.linspace(-21, 21, 999), dtype=np.float32)
    adata = AnnData(np.append(values, np.nan)[:, None])
    tf.pp.transform(adata, scale="linear", **settings)
    expected = flowutils.transforms.logicle(values, None, **settings)
    np.testing.assert_allclose(adata.X[:, 0], [*expected, np.nan], atol=1e-6)


def test_logicle_gives_the_values_of_the_gating_ml_standard():
    adata = AnnData(np.array([[-10.0], [-5], [-1], [0], [0.3], [1], [3], [10], [100], [1000]]))
    tf.pp.transform(adata, t=1000, w=1, m=4, a=0)
    expected = [0.067574, 0.147986, 0.228752, 0.25, 0.256384, 0.271248, 0.312897, 0.432426, 0.739548, 1]
    np.testing.assert_allclose(adata.X[:, 0], expected, atol=1e-6)


def test_mass_cytometry_gets_arcsinh_with_five(tmp_path):
    counts = np.abs(flow_events()[:, :2])
    adata = tf.read(write_fcs(tmp_path / "a.fcs", counts, {"Nd142Di": "CD19", "Sm147Di": "CD20"}))
    tf.pp.transform(adata)
    np.testing.assert_allclose(adata.X, np.arcsinh(counts / 5), rtol=1e-6)


def test_cofactors_per_channel_are_recorded(adata):
    result = tf.pp.transform(adata, cofactor={"live/dead": 600}, copy=True)
    assert list(result.uns["timeflow_pp"]["transform"]["cofactor"]) == [150, 600]
    np.testing.assert_allclose(result.X, np.arcsinh(adata.X / [150, 600]), rtol=1e-6)


def test_no_step_is_applied_twice(adata):
    for step in (tf.pp.transform, tf.pp.scale):
        step(adata)
        assert np.array_equal(step(adata, copy=True).X, adata.X)
    with pytest.raises(ValueError, match="transformed already"):
        tf.pp.transform(adata, cofactor=5)
    assert adata.uns["timeflow_pp"]["order"] == ["transform", "scale"]


def test_another_tools_transform_is_noticed(adata):
    adata.X = np.arcsinh(adata.X / 150)
    with pytest.raises(ValueError, match="far smaller than when it was read"):
        tf.pp.transform(adata)
    tf.pp.scale(adata)
    assert adata.X.max() == 1


def test_a_doubtful_scale_is_asked_for(tmp_path):
    values = np.random.default_rng(0).normal(500, 100, (50, 2))
    pd.DataFrame(values, columns=["CD3", "CD4"]).to_csv(tmp_path / "a.csv")
    with pytest.raises(ValueError, match=r"not clear whether a was transformed.*scale="):
        tf.pp.transform(tf.read(tmp_path))
    assert tf.pp.transform(tf.read(tmp_path, scale="linear"), copy=True).X.max() < 1
    assert tf.pp.transform(tf.read(tmp_path), scale="transformed", copy=True).X.max() > 500


def test_files_on_different_scales_are_refused(tmp_path):
    write_fcs(tmp_path / "raw.fcs", flow_events(), FLOW_PANEL)
    write_fcs(tmp_path / "done.fcs", np.arcsinh(flow_events() / 150), FLOW_PANEL, {"$CYT": "LSRII"})
    with pytest.raises(ValueError, match=r"raw is linear .* done is transformed"):
        tf.pp.transform(tf.read(tmp_path))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "log"}, "method must be"),
        ({"cofactor": 0}, "above zero"),
        ({"cofactor": 5, "w": 1}, "Choose one"),
        ({"w": 3}, "w from 0"),
        ({"scale": "raw"}, "scale must be"),
    ],
)
def test_bad_settings_change_nothing(adata, settings, message):
    before = adata.X.copy()
    with pytest.raises(ValueError, match=message):
        tf.pp.transform(adata, **settings)
    assert np.array_equal(adata.X, before)


def test_views_and_sparse_integers():
    counts = np.random.default_rng(0).poisson(1, (60, 2)) ** 4
    adata = AnnData(sparse.csr_matrix(counts))
    view = adata[:30]
    tf.pp.transform(view)
    np.testing.assert_allclose(view.X, np.arcsinh(counts[:30] / 5), rtol=1e-6)
    assert np.array_equal(adata.X.toarray(), counts)


def test_scaling_refuses_linear_values(adata):
    with pytest.raises(ValueError, match=r"linear values.*tf\.pp\.transform"):
        tf.pp.scale(adata)


@given(st.integers(0, 99), st.integers(1, 5), st.floats(2, 1e4))
def test_a_few_extreme_events_do_not_throw_the_scale(seed, n_extreme, size):
    clean = np.random.default_rng(seed).random((2000, 2))
    extreme = np.concatenate([clean, np.tile([size, -size], (n_extreme, 1))])
    scaled, thrown = (AnnData(values) for values in (clean, extreme))
    for each in (scaled, thrown):
        tf.pp.transform(each, scale="transformed")
        tf.pp.scale(each)
    assert np.array_equal(thrown.X[:2000], scaled.X)
    assert thrown.X[-1].tolist() == [1, 0]


def test_constant_and_almost_constant_markers():
    values = np.zeros((5000, 2))
    values[:3, 1] = 2.5
    scaled = tf.pp.scale(AnnData(values), copy=True)
    assert scaled.X.sum(axis=0).tolist() == [0, 3]


@pytest.mark.parametrize(
    ("noise", "method"),
    [
        (lambda rng, amount: rng.poisson(amount), "arcsinh"),
        (lambda rng, amount: rng.poisson(amount) - rng.random(amount.shape), "arcsinh"),
        (lambda rng, amount: rng.poisson(amount) + rng.normal(0, 1, amount.shape), "arcsinh"),
        (lambda rng, amount: rng.normal(20 * amount, 50), "logicle"),
        (lambda rng, amount: rng.normal(20 * amount, 50).clip(0), "logicle"),
    ],
)
def test_a_table_of_ion_counts_with_few_zeros_gets_arcsinh(tmp_path, noise, method):
    rng = np.random.default_rng(0)
    time = rng.random((2_000, 1))
    amount = [60, 1, 40, 1] * np.array([0.02, 100, 40, 300]) ** time * rng.lognormal(0, 0.6, (2_000, 4))
    pd.DataFrame(noise(rng, amount), columns=["CD34", "CD19", "CD38", "CD20"]).to_csv(tmp_path / "a.csv")
    adata = tf.pp.transform(tf.read(tmp_path / "a.csv"), copy=True)
    assert adata.uns["timeflow_pp"]["transform"]["method"] == method
