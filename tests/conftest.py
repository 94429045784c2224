import gc
import os
from pathlib import Path

import matplotlib
import pytest
from hypothesis import settings

import timeflow as tf

matplotlib.use("Agg")
gc.set_threshold(50_000, 20, 20)  # A full collection walks all of torch and JAX, for a tenth of the time.
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="module", autouse=True)
def quick_reports(request):
    """Most of a small run's time goes into pixels and the map. The fixture `results` has real pixels."""
    with pytest.MonkeyPatch.context() as patch:
        if {request.path.parent.name, request.path.stem} & {"cli", "explorer", "test_guides"}:
            patch.setattr("timeflow.report._page._png", lambda _: b"")
            patch.setattr("timeflow.trajectory.layout._LANDMARKS", 100)
        yield


@pytest.fixture(scope="session")
def data_dir():
    """The folder of real data."""
    if "TIMEFLOW_DATA" not in os.environ:
        pytest.skip("needs real data: set TIMEFLOW_DATA to its folder")
    return Path(os.environ["TIMEFLOW_DATA"])


@pytest.fixture(scope="session")
def pancreas(data_dir):
    """The lineages of the pancreas, by the steps of the guide to genes. Copy it to change it."""
    import scanpy as sc

    adata = sc.read_h5ad(data_dir / "counts" / "pancreas.h5ad")
    sc.pp.filter_genes(adata, min_cells=20)
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    adata.raw = adata
    sc.pp.highly_variable_genes(adata, n_top_genes=1_000)
    adata.X = sc.pp.scale(adata.X.toarray(), max_value=10)
    sc.pp.pca(adata)
    tf.tl.pseudotime(adata, {"clusters": "Ductal"})
    tf.tl.lineages(adata)
    return adata
