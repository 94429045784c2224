import pandas as pd
from anndata import AnnData

from timeflow.cytometry.files.fcs_writer import lineage_channels


def test_a_cell_without_a_lineage_gets_the_number_zero():
    obs = pd.DataFrame({"timeflow_lineage": pd.Categorical(["T/NK", None, "shared", "B"])}, list("abcd"))
    fates = pd.DataFrame(0.5, obs.index, ["B", "T_NK"])
    channels = lineage_channels(AnnData(obs=obs, obsm={"timeflow_fate_probabilities": fates}))
    assert list(channels["timeflow_lineage"]) == [2, 0, 0, 1]
