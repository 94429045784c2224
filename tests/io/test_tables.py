import csv
import gzip
import io
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import timeflow as tf

CLEAN = "stage,CD3,CD4\nearly,1.5,-20.25\nlate,1300.5,4\nlate,0.125,7\n"
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
VALUES = [[1.5, -20.25], [1300.5, 4], [0.125, 7]]


def read(tmp_path, text, **options):
    path = tmp_path / "cells.csv"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return tf.read(path, **options)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        GERMAN,
        "\ufeff" + GERMAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        "Marrow, donor 3\n\n"
        + CLEAN.replace("stage,", "stage,FSC-A,").replace("y,", "y,9,").replace("te,", "te,9,"),
        "Marrow;;\n;;\n" + GERMAN + ";;\n\n",
        "sep=;\n" + GERMAN,
        CLEAN.replace("\n", "\n\n"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("-", "−"),
        CLEAN.encode("utf-16"),
        "$TOT,3\n$P1E,0,0\nSPILL,2,a,b,1,0,0,1\n\n" + CLEAN,
        "$TOT,3\r\n$P1E,0,0\r\n" + CLEAN,
        'stage,CD3,CD4\nearly,"1,5","-20,25"\nlate,"1300,5",4\nlate,"0,125",7',
    ],
)
def test_spreadsheet_spellings_give_the_same_result(tmp_path, text):
    adata = read(tmp_path, text)
    assert adata.X.tolist() == VALUES
    assert list(adata.var_names) == ["CD3", "CD4"]
    assert list(adata.obs["stage"]) == ["early", "late", "late"]
    assert list(adata.obs_names) == ["cells:0", "cells:1", "cells:2"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("1300.5", '"1,300.5"'), "Line 3 has '1,300.5' in the column 'CD3'"),
        (GERMAN.replace("1300,5", "1.300,5"), "Line 3 has '1.300,5'"),
        (CLEAN.replace("1300.5", "#DIV/0!"), "Line 3 has '#DIV/0!'"),
        ("\n" + CLEAN.replace("1300.5", ""), "Line 4 has nothing"),
        (CLEAN[:-3], "Line 4 has nothing in the column 'CD4'"),
        (CLEAN + "late,1,2,3\n", "Line 5 has a value in column 4"),
        (CLEAN + "Total,1302,-9\n", "Line 5 .'Total'. sums up"),
        (CLEAN + CLEAN, "Line 5 has 'CD3'"),
        (CLEAN.replace("CD4", "CD3"), "Several columns are named 'CD3'"),
        ("stage,CD3,CD4,\nearly,1,2,a\nlate,3,4,b\n", "column 4, which has no name in line 1"),
        ("early,1,2,a\nlate,3,4,b\n", "Add a header"),
        ("1,2\n3,4\n", "Add a header"),
        ("CD3,CD4\n", "no rows"),
        ("", "no table"),
        ("CD3;CD4\n1,234;5\n12;6,500\n", "'1,234' could be a fraction or thousands"),
        ("CD3;CD4\n1.234;5\n12;6.500\n", "'1.234' could be a fraction or thousands"),
        (b"PK\3\4\0\0,\0\n", "not text"),
        ("$TOT,3\n$PAR,3\n\n" + CLEAN.replace("1300.5", ""), "Line 6 has nothing"),
    ],
)
def test_doubtful_tables_are_refused_with_the_cause(tmp_path, text, message):
    with pytest.raises(ValueError, match=rf"cells\.csv: .*{message}"):
        read(tmp_path, text)


def test_gzip_and_xlsx(tmp_path):
    (tmp_path / "cells.csv.gz").write_bytes(gzip.compress(GERMAN.encode()))
    pd.read_csv(io.StringIO(CLEAN)).to_excel(tmp_path / "cells.xlsx", index=False, startrow=1)
    for path in (tmp_path / "cells.csv.gz", tmp_path / "cells.xlsx"):
        adata = tf.read(path)
        assert (adata.X.tolist(), adata.obs_names[0]) == (VALUES, "cells:0")
        path.write_bytes(path.read_bytes()[:-20])
        with pytest.raises(ValueError, match="truncated"):
            tf.read(path)


def test_numeric_labels_are_known_by_name_or_by_their_values(tmp_path):
    rng = np.random.default_rng(0)
    labels = {
        "leiden": rng.geometric(0.2, 600),
        "Mouse": rng.integers(1, 4, 600),
        "Well": rng.integers(1, 97, 600),
        "Age": np.repeat([31.5, 64, 47], 200),
        "Orig_Row_Number": rng.choice(5000, 600, replace=False),
    }
    markers = {name: rng.normal(2, 1, 600) for name in ("CD3", "Foo", "Lineage")}
    for table in (
        labels,
        {f"zq{letter}": column for letter, column in zip("klmno", labels.values(), strict=True)},
    ):
        adata = read(tmp_path, pd.DataFrame(table | markers).to_csv(index=False))
        assert list(adata.var_names) == list(markers)
        assert np.array_equal(adata.obs[list(table)], pd.DataFrame(table))


GENES = [f"{a}{b}x{len(a + b)}" for a in ("Ab", "Kl", "Sl", "Tm", "Zf") for b in "cdfhp"]


def test_rna_counts_are_not_transformed_as_cytometry(tmp_path, caplog):
    counts = pd.DataFrame(np.random.default_rng(0).poisson(0.8, (200, len(GENES))), columns=GENES)
    counts.iloc[:, 0], counts.iloc[:, 1] = 0, counts.iloc[:, 1].clip(0, 1)
    adata = read(tmp_path, counts.to_csv())
    assert "RNA counts" in caplog.text
    assert list(adata.var_names) == GENES
    with pytest.raises(ValueError, match=r"RNA counts.*sc\.pp\.normalize_total"):
        tf.pp.transform(adata)
    assert tf.pp.transform(adata, cofactor=5, copy=True).X.max() < adata.X.max()


@pytest.mark.parametrize(
    ("corner", "rows", "columns"),
    [
        ("", GENES, ["s1", "s2"]),
        ("gene", ["a", "b"], ["s1", "s2"]),
        ("", ["a", "b"], ["AAACCTGAGC-1", "AAACGGGTCA-1"]),
        ("", ["ENSG00000141510", "ENSG00000012048"], ["s1", "s2"]),
    ],
)
def test_genes_in_rows_are_refused(tmp_path, corner, rows, columns):
    table = pd.DataFrame(1.5, pd.Index(rows, name=corner), columns)
    with pytest.raises(ValueError, match=r"genes or markers in its rows.*Transpose"):
        read(tmp_path, table.to_csv())
    assert read(tmp_path, table.T.to_csv()).shape == table.T.shape


def test_a_line_may_be_very_long(tmp_path):
    names = [f"{'x' * 999}{n}" for n in range(200)]
    assert read(tmp_path, f"{','.join(names)}\n{','.join(['1.5'] * 200)}\n").shape == (1, 200)


def test_the_decimal_mark_can_be_stated(tmp_path):
    assert read(tmp_path, "CD3;CD4\n1,250;5\n", decimal=",").X.tolist() == [[1.25, 5]]


@pytest.mark.parametrize("header", ['"","CD3","CD4"', '"CD3","CD4"', "cell_id,CD3,CD4"])
def test_row_names_are_no_marker(tmp_path, header):
    adata = read(tmp_path, f'{header}\n"007",1,2\n"12",3,4\n')
    assert list(adata.obs_names) == ["007", "12"]
    assert adata.X.tolist() == [[1, 2], [3, 4]]


def test_labels_and_counters_go_to_obs(tmp_path):
    table = pd.DataFrame({"n": range(12), "CD3": 1.5, "cluster": 3, "dose": 0.5, "note": "NA", "ok": True})
    adata = read(tmp_path, table.to_csv(index=False), labels="dose")
    assert list(adata.var_names) == ["CD3"]
    assert list(adata.obs.iloc[0][["n", "cluster", "dose", "note", "ok"]]) == [0, 3, 0.5, "NA", "True"]


def test_flowjo_headers(tmp_path):
    adata = read(tmp_path, "FSC-A,PE-A :: CD14,Comp-PE-A :: CD14,Comp-APC-A :: CD16,Comp-FITC-A\n1,2,3,4,5\n")
    assert adata.var["channel"].to_dict() == {"CD14": "PE-A", "CD16": "APC-A"}
    assert adata.X.tolist() == [[3, 4]]
    assert adata.uns["timeflow_files"]["files"]["compensated"].item()


@given(st.integers(0, 99), st.sampled_from([(",", "."), (";", ","), (";", "."), ("\t", ","), ("\t", ".")]))
def test_any_numbers_survive_any_dialect(tmp_path_factory, seed, dialect):
    rng = np.random.default_rng(seed)
    values = (rng.normal(size=(20, 3)) * 10.0 ** rng.integers(-8, 8, (20, 3))).astype(np.float32)
    text = pd.DataFrame(values, columns=["CD3", "CD4", "CD8"]).to_csv(sep=dialect[0], decimal=dialect[1])
    assert np.array_equal(read(tmp_path_factory.getbasetemp(), text).X, values)


def test_written_text_is_never_a_formula(tmp_path):
    names = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1"]
    table = pd.DataFrame({"=x": pd.Categorical(names), "number": -1.5}, index=names)
    tf.io.write_table(table, tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    assert header[1] == "'=x"
    assert rows == [[f"'{name}", f"'{name}", "-1.5"] for name in names]


@pytest.mark.parametrize(
    "text",
    [
        ",A,B\nA,1,0.25\nB,0,1\n",
        "A;B\n1,000;0,250\n0;1,000\n",
        "dye,A,B\nA,1,.25\nB,0,1",
        ",A,B,remarks\nA,1,0.25,new lot\nB,0,1,\n",
        "A,B,remarks\n1,0.25,\n0,1,dim\n",
    ],
)
def test_spillover_tables(tmp_path, text):
    (tmp_path / "spill.csv").write_text(text)
    expected = {"A": {"A": 1, "B": 0}, "B": {"A": 0.25, "B": 1}}
    assert tf.io.read_spillover(tmp_path / "spill.csv").to_dict() == expected


@given(
    st.lists(st.tuples(st.floats(), st.floats(width=32), st.integers(-9, 9), st.text('a,;"\n é')), min_size=1)
)
def test_written_tables_read_back_as_they_were(tmp_path_factory, rows):
    path = tmp_path_factory.mktemp("tables") / "table.csv"
    table = pd.DataFrame(rows, columns=["double", "single", "whole", "text"]).astype({"single": np.float32})
    table = table.assign(
        text="x" + table["text"],
        flag=table["whole"] > 0,
        gaps=table["whole"].astype("Int64").where(table["whole"] > 0),
    )
    tf.io.write_table(table.rename_axis("row"), path)
    exactly = {"double": lambda text: float(text or "nan")}  # pandas 2 may miss the last digit.
    read = pd.read_csv(path, index_col=0, dtype=table.dtypes.drop("double").to_dict(), converters=exactly)
    pd.testing.assert_frame_equal(read, table.rename_axis("row"), check_exact=True, check_index_type=False)


def test_an_empty_column_of_cell_names_is_no_marker(tmp_path):
    adata = read(tmp_path, "cell,CD3,CD4\n,0.5,1.5\n,2.5,0.5\n")
    assert (list(adata.var_names), list(adata.obs_names)) == (["CD3", "CD4"], ["cells:0", "cells:1"])


@pytest.fixture
def book():
    book = openpyxl.Workbook()
    for row in (["CD3", "CD4"], [0.5, 1.5], [2.5, 1]):
        book.active.append(row)
    return book


def test_a_formatted_cell_far_below_a_table_is_passed_over(tmp_path, book):
    book.active["XFD1048576"].font = openpyxl.styles.Font(bold=True)
    book.save(tmp_path / "a.xlsx")
    assert tf.read(tmp_path).X.tolist() == [[0.5, 1.5], [2.5, 1]]


@pytest.mark.parametrize(
    ("cell", "value", "message"),
    [
        ("B3", "=1+1", "formulas in B3 were saved without their values"),
        ("B3", "#DIV/0!", "Line 3 has '#DIV/0!'"),
        ("XFD1048576", "note", "Copy the table alone"),
    ],
)
def test_a_workbook_without_plain_values_is_refused(tmp_path, book, cell, value, message):
    book.active[cell] = value
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(ValueError, match=message):
        tf.read(tmp_path)


def test_a_small_workbook_that_unpacks_to_a_huge_one_is_refused(tmp_path, book):
    book.save(tmp_path / "a.xlsx")
    with zipfile.ZipFile(tmp_path / "a.xlsx", "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/worksheets/sheet2.xml", b"<row/>" * 5_000_000)
    with pytest.raises(ValueError, match="unpacks to 30 MB"):
        tf.read(tmp_path)
