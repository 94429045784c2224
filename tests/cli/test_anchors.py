import anndata
import numpy as np
import pandas as pd
import pytest

from timeflow.cli import main


@pytest.mark.parametrize("keep", [[], ["--keep", "kind=study"]])
def test_anchors_align_a_run_and_are_then_no_part_of_it(tmp_path, keep):
    rng = np.random.default_rng(0)
    time, number = rng.random(1_200), np.arange(1_200) % 4
    obs = {"batch": np.array(["A", "B"])[number % 2], "kind": np.array(["control", "study"])[number // 2]}
    values = np.c_[1 - time, time, time**2] + rng.normal(0, 0.03, (1_200, 3)) + 0.1 * (number % 2)[:, None]
    anndata.AnnData(
        values.astype(np.float32),
        pd.DataFrame(obs, list(map(str, range(1_200)))),
        pd.DataFrame(index=["CD34", "CD38", "CD19"]),
    ).write_h5ad(tmp_path / "cells.h5ad")
    batches = ["--batch-key", "batch", "--anchors", "kind=control", *keep]
    out = ["--out", str(tmp_path / "run")]
    assert not main(["run", str(tmp_path / "cells.h5ad"), "--root", "CD34 high", *batches, *out])
    result = anndata.read_h5ad(tmp_path / "run" / "result.h5ad")
    assert result.obs["kind"].tolist() == ["study"] * 600
    assert np.ptp(result.to_df()["CD38"].groupby(result.obs["batch"], observed=True).mean()) < 0.05
