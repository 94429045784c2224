import shutil

import anndata
import numpy as np
import pooch
import pytest

import timeflow as tf


@pytest.fixture
def no_network(tmp_path, monkeypatch):
    def refuse(*arguments, **options):
        raise ConnectionError("no network")

    monkeypatch.setenv("TIMEFLOW_CACHE", str(tmp_path))
    monkeypatch.setattr(pooch.HTTPDownloader, "__call__", refuse)


@pytest.fixture
def cache(data_dir, tmp_path, no_network):
    shutil.copytree(data_dir / "originals", tmp_path, dirs_exist_ok=True, copy_function=shutil.copyfile)
    tmp_path.chmod(0o700)
    return tmp_path


def test_thymus(cache):
    adata = tf.datasets.thymus()
    assert adata.shape == (25_000, 13)
    assert adata.X.mean() == pytest.approx(1.713, abs=1e-3)
    assert "Setty" in adata.uns["source"]["paper"]


def test_arabidopsis(cache, data_dir):
    adata, known = tf.datasets.arabidopsis(), anndata.read_h5ad(data_dir / "timecourse/windram.h5ad")
    np.testing.assert_allclose(adata.X, known.layers["unadjusted"], rtol=1e-6)
    assert adata.obs[["true_hour", "capture"]].equals(known.obs[["true_hour", "capture"]])
    assert tf.datasets.arabidopsis(include_mock=True).n_obs == 48
    adata.write_h5ad(cache / "saved.h5ad")


def test_mouse_embryo(cache, data_dir):
    adata, known = tf.datasets.mouse_embryo(), anndata.read_h5ad(data_dir / "timecourse/guo.h5ad")
    np.testing.assert_allclose(adata.X, known.X, rtol=1e-6)
    assert np.array_equal(adata.obs["stage"].cat.codes, known.obs["capture"])
    adata.write_h5ad(cache / "saved.h5ad")


def test_worm_embryo(cache, data_dir):
    adata, known = tf.datasets.worm_embryo(), anndata.read_h5ad(data_dir / "counts/worm.h5ad")
    assert adata.shape == (1_805, 10_000)
    timed = adata[adata.obs["capture"].notna(), known.var_names]
    assert (timed.X != known.X).nnz == 0
    assert timed.obs["capture"].tolist() == known.obs["time"].tolist()
    assert timed.obs["cell_type"].tolist() == known.obs["cell_type"].tolist()
    adata.write_h5ad(cache / "saved.h5ad")


def test_a_damaged_copy_is_fetched_again_and_a_failure_names_the_cure(tmp_path, no_network):
    (tmp_path / "sample_masscyt.fcs").write_bytes(b"damaged")
    with pytest.raises(OSError, match=r"Could not download https://.*Put the file in"):
        tf.datasets.thymus()
