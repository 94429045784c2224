import junk
import pytest
from staining import joined, marrow

import timeflow as tf
from timeflow import report


@pytest.mark.parametrize(
    ("header", "instrument"), [("SOX2,NANOG,GATA4", "unknown"), ("FSC-A,CD3,CD4", "flow")]
)
def test_a_table_is_called_cytometry_only_on_evidence(tmp_path, header, instrument):
    (tmp_path / "cells.csv").write_text(f"{header}\n1.5,2.5,3.5\n2.5,0.5,1.5\n")
    assert tf.get.files(tf.read(tmp_path))["instrument"].tolist() == [instrument]


def test_each_batch_is_named_with_its_shift():
    adata = joined({"<b>$a$": marrow(0), "b": marrow(1)})
    adata.X[2_000:, 1] += 0.2
    assert report.study_sections(adata) == []
    tf.pp.align(adata)
    (section,) = report.study_sections(tf.pp.scale(adata, copy=True))
    assert [block["kind"] for block in section.blocks] == ["text", "figure", "table"]
    assert [row[2][:6] for row in section.blocks[2]["rows"]] == ["CD38 -", "CD38 +"]
    assert "&lt;b&gt;$a$" in report.Page("", "", [section]).html()


def test_cells_that_show_no_junk_say_so():
    adata = tf.pp.clean(tf.datasets.simulated_marrow(100), copy=True)
    assert "no channel that shows junk" in report.study_sections(adata)[0].blocks[0]["text"]


def test_the_losses_of_cleaning_are_counted(tmp_path):
    cells = junk.simulated_cells(1_500)[0]
    junk.as_flow(cells, junk=0).write(tmp_path / "good.fcs")
    junk.as_flow(cells, junk=0.6).write(tmp_path / "bad.fcs")
    cleaned = tf.pp.clean(tf.read(tmp_path), copy=True)
    (section,) = report.study_sections(cleaned)
    assert [block["kind"] for block in section.blocks] == ["text", "figure", "table", "table"]
    assert f"Of 5,250 events, {5_250 - cleaned.n_obs:,} " in section.blocks[0]["text"]
