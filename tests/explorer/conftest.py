import numpy as np
import pytest
from fcs_files import write_fcs

import timeflow as tf


@pytest.fixture(scope="session")
def tubes(tmp_path_factory):
    """Two raw files of a simulated marrow with two lineages, a tenth of whose events are debris."""
    folder, cells = tmp_path_factory.mktemp("tubes"), tf.datasets.simulated_marrow(1_600, n_lineages=2)
    random = np.random.default_rng(0)
    scatter = np.where(random.random(cells.n_obs) < 0.1, 8_000, 70_000) * random.lognormal(
        0, 0.1, cells.n_obs
    )
    events = np.c_[scatter, 150 * np.sinh(6 * cells.X) + random.normal(0, 20, cells.shape)]
    panel = {"FSC-A": ""} | {f"FL{n}-A": name for n, name in enumerate(cells.var_names)}
    for name, part in zip("ab", np.split(events, 2), strict=True):
        write_fcs(folder / f"{name}.fcs", part, panel)
    return folder
