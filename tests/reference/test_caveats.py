import pandas as pd

from timeflow.reference.caveats import projection_caveats


def test_two_stray_cells_are_no_foreign_population():
    samples = pd.DataFrame({"sample": ["small", "large"], "cells": [200, 20_000]})
    samples[["novel_share", "foreign_share"]] = 0.01
    samples[["novel_markers", "foreign_markers", "shifted_markers", "lacking_markers"]] = ""
    (caveat,) = projection_caveats(samples, aligned=True)
    assert "in 1 sample: large (200 cells" in caveat.message
