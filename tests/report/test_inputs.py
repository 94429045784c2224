import pytest

import timeflow as tf
from timeflow import report


@pytest.mark.parametrize(
    ("header", "instrument"), [("SOX2,NANOG,GATA4", "unknown"), ("FSC-A,CD3,CD4", "flow")]
)
def test_a_table_is_called_cytometry_only_on_evidence(tmp_path, header, instrument):
    (tmp_path / "cells.csv").write_text(f"{header}\n1.5,2.5,3.5\n2.5,0.5,1.5\n")
    assert report.file_table(tf.read(tmp_path))["instrument"].tolist() == [instrument]
