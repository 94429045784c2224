import os
from pathlib import Path

import matplotlib
import pytest
from hypothesis import settings

matplotlib.use("Agg")
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def data_dir():
    """The folder of real data."""
    if "TIMEFLOW_DATA" not in os.environ:
        pytest.skip("needs real data: set TIMEFLOW_DATA to its folder")
    return Path(os.environ["TIMEFLOW_DATA"])
