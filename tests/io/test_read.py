import gzip

import anndata
import h5py
import numpy as np
import openpyxl
import pandas as pd
import pytest
import readfcs
from fcs_files import DYES, FLOW_PANEL, flow_events, spillover_keyword, write_fcs, write_spilled

import timeflow as tf
from timeflow.data.provenance import read_files
from timeflow.keys import Keys


@pytest.fixture
def folder(tmp_path):
    write_fcs(tmp_path / "day 10.fcs", flow_events(30, 1)[:, ::-1], dict(reversed(FLOW_PANEL.items())))
    write_fcs(tmp_path / "day 2.fcs", flow_events(20, 0), FLOW_PANEL)
    (tmp_path / "._day 2.fcs").write_bytes(b"left by macOS")
    return tmp_path


def test_a_folder_is_matched_by_channel(folder):
    adata = tf.read(folder)
    expected = np.concatenate([flow_events(20, 0), flow_events(30, 1)])
    assert adata.var["channel"].to_dict() == {"CD3": "FITC-A", "CD4": "PE-A"}
    assert np.array_equal(adata.X, expected[:, 2:4])
    assert np.array_equal(
        adata.obs[["FSC-A", "SSC-A", "LIVE_DEAD", "BV421-A", "Time"]], expected[:, [0, 1, 4, 5, 6]]
    )
    assert list(adata.obs["sample"]) == ["day 2"] * 20 + ["day 10"] * 30
    assert adata.obs_names.is_unique


def test_cells_are_numbered_by_row(tmp_path):
    adata = tf.read(write_fcs(tmp_path / "a.fcs", flow_events(2001), FLOW_PANEL))
    assert list(adata.obs_names) == [f"a:{row}" for row in range(2001)]


def test_markers_choose_any_channel_by_stain_or_detector(folder):
    adata = tf.read(folder / "day 2.fcs", markers=["ssc-a", "PE-A"])
    assert list(adata.var_names) == ["SSC-A", "CD4"]
    assert "CD3" in adata.obs
    with pytest.raises(KeyError, match=r"day 2\.fcs: There is no marker 'CD8'"):
        tf.read(folder, markers="CD8")


def test_different_panels_show_the_difference(folder):
    write_fcs(folder / "other.fcs", flow_events(), FLOW_PANEL | {"PE-A": "CD8", "FITC-A": "cd3"})
    with pytest.raises(
        ValueError, match=r"Only day 2\.fcs has CD4 on PE-A\. Only other\.fcs has CD8 on PE-A\."
    ):
        tf.read(folder)
    assert tf.read(folder, markers="CD3").shape == (350, 1)


def test_a_marker_that_was_not_asked_for_keeps_its_own_name(folder):
    write_fcs(folder / "other.fcs", flow_events(), FLOW_PANEL | {"PE-A": "CD8"})
    obs = tf.read(folder, markers="CD3").obs
    assert obs.groupby("sample", observed=True)[["CD4", "CD8"]].count().to_numpy().tolist() == [
        [20, 0],
        [30, 0],
        [0, 300],
    ]
    assert np.array_equal(obs["CD8"][50:], flow_events()[:, 3])


def test_a_marker_is_followed_to_another_detector(tmp_path, caplog):
    true, matrix = write_spilled(tmp_path / "a.fcs")
    measured = true.copy()
    measured[:, 2:6] = true[:, [3, 5, 4, 2]] @ matrix
    moved = FLOW_PANEL | {"FITC-A": "CD4 FITC", "PE-A": "", "BV421-A": "CD3 BV421"}
    write_fcs(tmp_path / "b.fcs", measured, moved, {"$SPILLOVER": spillover_keyword(DYES, matrix)})
    adata = tf.read(tmp_path)
    assert "other detectors" in caplog.text
    adata.write_h5ad(tmp_path / "both.h5ad")
    for each in (adata, tf.read(tmp_path / "both.h5ad")):
        tf.pp.compensate(each)
        np.testing.assert_allclose(each.X, np.tile(true[:, 2:4], (2, 1)), atol=0.05)
    tf.pp.transform(adata)
    np.testing.assert_allclose(tf.pp.replay(tf.read(tmp_path / "b.fcs"), adata).X, adata.X[300:], atol=1e-5)


def test_a_small_file_follows_the_others_in_what_is_a_marker(tmp_path):
    rng = np.random.default_rng(0)
    large = pd.DataFrame({"CD3": rng.random(200), "Foo": rng.random(200), "zq": rng.integers(0, 2, 200)})
    large.to_csv(tmp_path / "b.csv", index=False)
    large[:20].assign(Foo=0).to_csv(tmp_path / "a.csv", index=False)
    large[:5].to_csv(tmp_path / "c.csv", index=False)
    adata = tf.read(tmp_path)
    assert list(adata.var_names) == ["CD3", "Foo"]
    assert np.array_equal(adata.obs["zq"][-5:], large["zq"][:5])
    np.testing.assert_allclose(adata.X[:220, 1], [0] * 20 + list(large["Foo"]), rtol=1e-6)


def test_one_line_says_what_was_set_aside(folder, caplog):
    with caplog.at_level("INFO", "timeflow"):
        tf.read(folder)
    assert "FSC-A, SSC-A (scatter); LIVE_DEAD (viability); BV421-A (unstained); Time (time)." in caplog.text


def test_no_file_of_a_folder_is_skipped_without_a_word(folder, caplog):
    write_fcs(folder / "data.001", flow_events(5), FLOW_PANEL)
    (folder / "notes.docx").write_text("FCS files of May")
    (folder / "more").mkdir()
    assert list(tf.read(folder).obs["sample"].unique()) == ["data.001", "day 2", "day 10"]
    assert "['more/', 'notes.docx']" in caplog.text


def test_namesakes_get_their_folders_names(tmp_path):
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        write_fcs(tmp_path / name / "tube.fcs", flow_events(2), FLOW_PANEL)
    adata = tf.read([tmp_path / "a", tmp_path / "b"])
    assert list(adata.obs_names) == ["a_tube:0", "a_tube:1", "b_tube:0", "b_tube:1"]


def test_names_that_differ_in_case_alone_stay_apart_on_any_disk(tmp_path):
    files = [tmp_path / "day1" / "a.fcs", tmp_path / "day2" / "A.fcs"]
    for file in files:
        file.parent.mkdir()
        file.touch()
    assert list(tf.io.list_files(files)) == ["day1_a", "day2_A"]


def test_10x_folders_and_files_are_read(tmp_path, caplog):
    counts = np.arange(6).reshape(3, 2)
    files = {
        "matrix.mtx.gz": "%%MatrixMarket matrix coordinate integer general\n3 2 6\n"
        + "".join(f"{i + 1} {j + 1} {count}\n" for (i, j), count in np.ndenumerate(counts)),
        "barcodes.tsv.gz": "AA-1\nAC-1\n",
        "features.tsv.gz": "".join(f"E{i}\t{gene}\tGene Expression\n" for i, gene in enumerate("XYY")),
    }
    for start in ("donor/", "geo/GSM1_", "geo/GSM2_"):
        for name, text in files.items():
            (path := tmp_path / (start + name)).parent.mkdir(exist_ok=True)
            path.write_bytes(gzip.compress(text.encode()))
    adata = tf.read([tmp_path / "donor", tmp_path / "geo"])
    assert list(adata.obs["sample"].unique()) == ["donor", "GSM1", "GSM2"]
    assert list(adata.var_names) == ["X", "Y", "Y-1"]
    np.testing.assert_array_equal(adata.to_df(), np.tile(counts.T, (3, 1)))
    assert not caplog.messages
    h5py.File(tmp_path / "other.h5", "w").close()
    with pytest.raises(ValueError, match=r"other\.h5: It is truncated, or no 10x file"):
        tf.read(tmp_path / "other.h5")


def test_a_real_10x_file_is_read(data_dir):
    assert tf.read(data_dir / "reported" / "filtered_feature_bc_matrix.h5").shape == (1_107, 507)


def test_an_empty_tube_does_not_stop_the_others(folder):
    write_fcs(folder / "empty.fcs", [], FLOW_PANEL)
    adata = tf.read(folder)
    tf.pp.transform(adata)
    assert adata.n_obs == 50


@pytest.mark.parametrize(
    ("paths", "message"),
    [(["missing.fcs"], "no file or folder"), ([".", "day 2.fcs"], "given twice"), ([], "no files")],
)
def test_bad_paths(folder, paths, message):
    with pytest.raises((FileNotFoundError, ValueError), match=message):
        tf.read([folder / path for path in paths])


SHEET = "file,mouse,dose,diet\nday 10.fcs,007,1.5,fat\nDay 2,012,2,\nunused,013,3,lean\n"


@pytest.mark.parametrize(
    "text", [SHEET, "\ufeffMice;;;\r\n\r\n" + SHEET.replace(",", ";").replace("1.5", "1,5")]
)
def test_a_sample_sheet_adds_columns(folder, text):
    (folder / "sheet.csv").write_bytes(text.encode())
    obs = tf.read(folder, sample_sheet=folder / "sheet.csv").obs
    assert obs.iloc[[0, -1]][["mouse", "dose"]].to_numpy().tolist() == [["012", 2], ["007", 1.5]]
    assert obs["diet"].value_counts().to_dict() == {"fat": 30}


def test_a_file_that_the_sheet_gives_no_sample_keeps_its_name(folder):
    (folder / "sheet.csv").write_text("file,sample\nday 10.fcs,late\nday 2.fcs,\n")
    obs = tf.read(folder, sample_sheet=folder / "sheet.csv").obs
    assert list(obs["sample"]) == ["day 2"] * 20 + ["late"] * 30


@pytest.mark.parametrize("saved_as", ["xlsx", "cp1252", "utf-16", "gz"])
def test_sheets_as_people_save_them_find_files_as_macos_names_them(tmp_path, saved_as):
    write_fcs(tmp_path / "Mu\u0308ller.fcs", flow_events(2), FLOW_PANEL)
    sheet = pd.DataFrame({"file": ["Müller.fcs"], "dose": ["5 µg – früh"], "mouse": ["007"], "age": [1.5]})
    path = tmp_path / {"xlsx": "sheet.xlsx", "gz": "sheet.csv.gz"}.get(saved_as, "sheet.csv")
    if saved_as == "xlsx":
        sheet.to_excel(path, index=False)
    else:
        sheet.to_csv(path, index=False, encoding=saved_as.replace("gz", "utf-8"))
    obs = tf.read(tmp_path, sample_sheet=path).obs
    assert list(obs.iloc[0][["sample", "dose", "mouse", "age"]]) == ["Müller", "5 µg – früh", "007", 1.5]


def test_a_number_that_is_not_plain_keeps_its_column_text_and_is_named(folder, caplog):
    (folder / "sheet.csv").write_text(SHEET.replace("1.5", '"1,250.5"'))
    assert set(tf.read(folder, sample_sheet=folder / "sheet.csv").obs["dose"]) == {"1,250.5", "2"}
    assert "'dose' is read as text, since it holds '1,250.5'" in caplog.text


def test_a_sample_sheet_can_be_a_table_and_rename_samples(folder):
    sheet = pd.DataFrame({"sample": ["x", "x"]}, index=["day 2", "day 10"])
    obs = tf.read(folder, sample_sheet=sheet).obs
    assert set(obs["sample"]) == {"x"}
    assert obs["timeflow_file"].nunique() == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SHEET.replace("Day 2", "day 3"), r"no row for \['day 2'\]"),
        (SHEET.replace("unused", "day 2"), "several rows for 'day 2'"),
        (SHEET.replace("diet", "Time"), "both have"),
    ],
)
def test_bad_sample_sheets(folder, text, message):
    (folder / "sheet.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        tf.read(folder, sample_sheet=folder / "sheet.csv")


def test_all_records_survive_h5ad(tmp_path):
    write_spilled(tmp_path / "a.fcs")
    adata = tf.read(tmp_path / "a.fcs")
    adata.write_h5ad(tmp_path / "a.h5ad")
    again = tf.read(tmp_path / "a.h5ad")
    for each in (adata, again):
        tf.pp.compensate(each)
        tf.pp.transform(each)
    assert np.array_equal(again.X, adata.X)


def test_several_h5ad_files_are_stacked_unless_preprocessed_apart(tmp_path):
    first, second = (tf.datasets.simulated_marrow(50, 4, rng=seed) for seed in (0, 1))
    first.write_h5ad(tmp_path / "a.h5ad")
    second[:, ::-1].copy().write_h5ad(tmp_path / "b.h5ad")
    adata = tf.read(tmp_path)
    assert np.array_equal(adata.X, np.concatenate([first.X, second.X]))
    assert (adata.obs_names[50], adata.obs["sample"].iloc[50]) == ("b:cell_0", "b")
    tf.pp.scale(second, copy=True).write_h5ad(tmp_path / "b.h5ad")
    with pytest.raises(ValueError, match="preprocessed apart"):
        tf.read(tmp_path)
    (tmp_path / "a.h5ad").write_bytes((tmp_path / "a.h5ad").read_bytes()[:2000])
    with pytest.raises(ValueError, match=r"a\.h5ad: It is truncated"):
        tf.read(tmp_path)


@pytest.mark.filterwarnings("ignore:Transforming to str index")  # readfcs
def test_an_h5ad_from_readfcs_is_split_like_its_fcs_file(tmp_path):
    write_spilled(tmp_path / "a.fcs")
    readfcs.read(tmp_path / "a.fcs").write_h5ad(tmp_path / "a.h5ad")
    ours, theirs = (tf.pp.compensate(tf.read(tmp_path / name), copy=True) for name in ("a.fcs", "a.h5ad"))
    assert list(theirs.var_names) == ["CD3", "CD4"]
    np.testing.assert_allclose(theirs.X, ours.X, atol=0.01)


@pytest.mark.parametrize(
    ("name", "instrument", "scale"),
    [
        ("marrow_fcs", "mass", "linear"),
        ("instruments/CNS_Mock_06.csv", "flow", "linear"),
        ("instruments/EY_2013-07-19_PBS_FCS_3.1_Well_A1.001.fcs", "flow", "linear"),
        ("instruments/coulter.lmd", "flow", "linear"),
        ("cohort", "flow", "transformed"),
        ("instruments/BM_Mock 1 CD45+_Monoblast SCA1+.csv", "flow", "transformed"),
        ("originals/sample_masscyt.fcs", "mass", "transformed"),
    ],
)
def test_the_scale_of_real_files(data_dir, name, instrument, scale):
    adata = tf.read(data_dir / name)
    files = adata.uns["timeflow_files"]["files"]
    assert (set(files["instrument"]), set(files["scale"])) == ({instrument}, {scale})
    assert adata.obs_names.is_unique
    assert np.array_equal(tf.pp.transform(adata, copy=True).X, adata.X) == (scale == "transformed")


@pytest.mark.parametrize(
    ("numbers", "suffix", "is_clear"),
    [("", ".csv", True), ("", "", True), ("mouse", ".csv", True), ("mouse", "", False)],
)
def test_a_sample_sheet_is_not_joined_on_its_row_numbers(tmp_path, numbers, suffix, is_clear):
    (tmp_path / "files").mkdir()
    for n in (1, 2, 3):
        (tmp_path / "files" / f"{n}.csv").write_text(f"CD3,CD4\n0.{n},1.5\n")
    rows = [f'"{row}","{n}{suffix}","of {n}"' for row, n in enumerate([3, 1, 2], 1)]
    (tmp_path / "sheet.csv").write_text("\n".join([f'"{numbers}","file","diagnosis"', *rows]))
    if is_clear:
        adata = tf.read(tmp_path / "files", sample_sheet=tmp_path / "sheet.csv")
        assert adata.obs["diagnosis"].tolist() == ["of 1", "of 2", "of 3"]
    else:
        with pytest.raises(ValueError, match="'mouse' and 'file' both hold"):
            tf.read(tmp_path / "files", sample_sheet=tmp_path / "sheet.csv")


def test_a_label_that_is_merged_over_rows_holds_for_each(folder):
    book = openpyxl.Workbook()
    for row in (["file", "diet"], ["day 2", "fat"], ["day 10", None]):
        book.active.append(row)
    book.active.merge_cells("B2:B3")
    book.save(folder / "sheet.xlsx")
    assert set(tf.read(folder, sample_sheet=folder / "sheet.xlsx").obs["diet"]) == {"fat"}


def test_contaminants_and_dyes_are_set_aside_and_antibodies_on_bead_metals_are_not(tmp_path):
    stains = ["138Ba_Environ", "131Xe_Xenon", "151Eu_CD14_EQ", "165Ho_CD19 (EQ)", "140Ce_EQ", "89Y_CD45_BC1"]
    stains += ["Helix NP", "Fixable Blue", "LDNIR", "FMO"]
    panel = {f"P{n}": stain for n, stain in enumerate(stains)}
    adata = tf.read(write_fcs(tmp_path / "a.fcs", np.random.default_rng(0).lognormal(5, 2, (300, 10)), panel))
    assert list(adata.var_names) == stains[2:4]


def read_sheet(folder, text):
    (folder / "sheet.csv").write_text(text)
    return tf.read(folder, sample_sheet=folder / "sheet.csv").obs.iloc[[0, -1]]


def test_names_that_look_like_one_number_stay_apart(folder):
    obs = read_sheet(folder, "file,sample,mouse,dose\nday 2,1.1,2.1,1.0\nday 10,1.20,2.10,1\n")
    assert obs[["sample", "mouse", "dose"]].to_numpy().tolist() == [["1.1", "2.1", 1], ["1.20", "2.10", 1]]


def test_rs_missing_values_are_missing(folder):
    obs = read_sheet(folder, '"file","diet","age"\n"day 2","fat",30\n"day 10",NA,NA\n')
    assert list(obs["diet"].cat.categories) == ["fat"]
    np.testing.assert_array_equal(obs["age"], [30, np.nan])


def test_scatter_alone_is_transformed_and_gated_as_markers_are(tmp_path):
    values = flow_events()
    write_fcs(tmp_path / "a.fcs", values, FLOW_PANEL)
    adata = tf.read(tmp_path, markers=["FSC-A", "SSC-A"], scale="linear")
    assert read_files(adata)[0].scale == "linear"
    tf.pp.transform(adata, cofactor=150)
    np.testing.assert_allclose(adata.X, np.arcsinh(values[:, :2] / 150), rtol=1e-5)
    cut = np.median(values[:, 0])
    assert tf.pp.gate(adata, keep=f"FSC-A > {cut}", copy=True).n_obs == np.sum(values[:, 0] > cut)


@pytest.mark.parametrize("layers", [["compensated"], ["normalized", "compensated"]])
def test_an_h5ad_file_may_have_its_values_in_a_layer(tmp_path, layers):
    counts = np.random.default_rng(0).poisson(np.random.default_rng(1).lognormal(3, 2, (500, 4))).astype("f")
    var = pd.DataFrame({"pns": ["", "CD3", "CD4", "DNA1"]}, index=["Time", "Er170Di", "Nd145Di", "Ir191Di"])
    values = {name: counts * (name == "compensated") for name in layers}
    anndata.AnnData(obs=pd.DataFrame(index=map(str, range(500))), var=var, layers=values).write_h5ad(
        tmp_path / "a.h5ad"
    )
    if len(layers) > 1:
        with pytest.raises(ValueError, match=r"'compensated'.*tf\.read\(path, layer="):
            tf.pp.transform(tf.read(tmp_path))
    adata = tf.read(tmp_path, layer="compensated" if len(layers) > 1 else None)
    tf.pp.transform(adata)
    assert list(adata.var_names) == ["CD3", "CD4"]
    np.testing.assert_allclose(adata.X, np.arcsinh(counts[:, 1:3] / 5), rtol=1e-5)


@pytest.mark.filterwarnings("ignore:.*zarr", "ignore:.*Zarr")
def test_a_name_with_a_backslash_survives_zarr(tmp_path):
    adata = tf.read(write_fcs(tmp_path / "a.fcs", flow_events(), FLOW_PANEL | {"APC-A": "LIVE\\DEAD"}))
    adata.varm[Keys().curves("T\\NK", "")] = np.ones((2, 3))
    adata.write_zarr(tmp_path / "a.zarr")
    again = anndata.read_zarr(tmp_path / "a.zarr")
    assert (list(again.obs), list(again.varm)) == (list(adata.obs), list(adata.varm))
