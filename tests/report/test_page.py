import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import timeflow as tf
from timeflow import report

TAG = '"><script>'


def test_every_text_is_escaped():
    section = report.Section(TAG).text(TAG).warning(TAG).facts({TAG: [TAG]})
    section.table(pd.DataFrame({TAG: [TAG]}), TAG).plot(TAG, lambda show: plt.subplots()[1])
    html = report.Page(TAG, TAG, [section]).html()
    assert "<script>" not in html
    assert html.count("&#34;&gt;&lt;script&gt;") == 14
    assert plt.get_fignums() == []


def test_a_figure_that_the_data_do_not_allow_is_explained():
    adata = tf.datasets.simulated_marrow(50)
    adata.obs["time"] = np.nan
    section = report.Section("").plot("", tf.pl.distribution, adata, pseudotime_key="time")
    assert "has no finite values" in report.Page("", "", [section]).html()


def test_numbers_are_readable_and_long_tables_are_cut():
    table = pd.DataFrame({"n": 1234567, "x": [0.123456, np.nan] * 1500})
    html = report.Page("", "", [report.Section("").table(table, "Genes")]).html()
    assert '>1,234,567</td><td class="number">0.123<' in html
    assert "Genes (the first 2,000 of 3,000 rows)" in html
    assert "nan" not in html


def test_sections_of_doubts_become_one_with_each_message_once():
    first, second = report.doubt_section(["a", "b", "a"]), report.doubt_section(["b", "c"])
    page = report.Page("", "", [first, report.Section("Result").text("x"), second])
    assert [[block["text"] for block in own.blocks] for own in page.sections] == [["a", "b", "c"], ["x"]]
    assert len(first.blocks) == 2
    assert report.Page("", "", [report.doubt_section([])]).sections == []
