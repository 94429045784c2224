"""Files from real instruments, and files that were generated to show one quirk each."""

import re
from dataclasses import replace

import flowio
import numpy as np
import pandas as pd
import pytest
from fcs_files import all_channels

import timeflow as tf
from timeflow.cytometry.files import fcs_events

STAINS = ["CD3", "CD4", "CD8"]
FIRST_EVENT = [17.975, 25562.787, 16844.150]


def record(adata):
    return adata.uns["timeflow_files"]["files"].iloc[0]


def expected_files(data_dir):
    return pd.read_csv(data_dir / "instruments" / "expected.tsv", sep="\t").itertuples()


def test_every_instrument_reads_as_its_owner_expects(data_dir, caplog):
    for row in expected_files(data_dir):
        caplog.clear()
        adata = tf.read(data_dir / "instruments" / row.file)
        assert (record(adata).instrument, record(adata).scale) == (row.instrument, row.scale), row.file
        assert np.isnan(row.markers) or adata.n_vars == row.markers, row.file
        assert ("not unmixed" in caplog.text) == ("Not unmixed" in str(row.note)), row.file
        cells = adata[:500].copy()
        tf.pp.compensate(cells)
        tf.pp.transform(cells)
        assert np.abs(cells.X).max() < 12, row.file


@pytest.mark.parametrize(
    ("name", "detectors"),
    [
        ("accuri_c6.fcs", "FL1-A FL2-A FL3-A FL4-A"),
        ("calibur_0877408774.B08", "FL1-H FL2-H FL3-H FL4-H"),
        ("guava_easycyte.fcs", "GRN-B-HLin YEL-B-HLin RED-B-HLin RED-R-HLin"),
        ("icyt_b.fcs", "FL1 FL2 FL3 FL4 FL5"),
        ("moflo_xdp.fcs", "FL1-Area FL2-Area FL6-Area"),
    ],
)
def test_the_measure_that_is_kept(data_dir, name, detectors):
    assert list(tf.read(data_dir / "instruments" / name).var["channel"]) == detectors.split()


@pytest.mark.filterwarnings("ignore::UserWarning")  # FlowIO, of offsets and of further data sets
def test_values_agree_with_flowio(data_dir):
    # FlowIO cannot open the first two, and undoes $PnE on the third's floats, which the standard forbids.
    others = ("fc500.LMD", "cytek_xp3.fcs", "cytof2_cytobank.fcs", "levine32.csv")
    lenient = {"ignore_offset_error": True, "use_header_offsets": True, "nextdata_offset": 0}
    for row in expected_files(data_dir):
        if row.file not in others:
            path = data_dir / "instruments" / row.file
            theirs = flowio.FlowData(path, **lenient).as_array()
            np.testing.assert_allclose(all_channels(path), theirs, rtol=1e-6, err_msg=row.file)


def test_the_accuris_header_outranks_its_keywords(data_dir):
    adata = tf.read(data_dir / "instruments" / "accuri_c6.fcs")
    assert (adata.n_obs, adata.obs["FSC-A"].iloc[0]) == (60_661, 350_492)


def test_coulters_raw_events_are_compensated_by_the_first_data_sets_keywords(data_dir):
    adata = tf.read(data_dir / "instruments" / "coulter.lmd", data_set=1)
    expected = adata.X - 0.284 * np.outer(adata.X[:, 0], [0, 0, 1, 0, 0])
    np.testing.assert_allclose(tf.pp.compensate(adata, copy=True).X, expected, atol=0.1)


def test_that_gives_what_the_cytometer_showed(data_dir):
    shown, raw = (tf.read(data_dir / "instruments" / "fc500.LMD", data_set=index) for index in (0, 1))
    assert list(raw.var_names) == list(shown.var_names) == ["CD3-FITC", "CD4-PE"]
    assert np.array_equal(tf.pp.compensate(shown, copy=True).X, shown.X)
    # The first data set has 10 bits of the second's 20.
    before, after = (np.abs(a.X / 1024 / shown.X - 1).mean() for a in (raw, tf.pp.compensate(raw, copy=True)))
    assert after < before / 3


@pytest.mark.parametrize("data_set", [0, 1])
def test_the_gallios_has_nothing_to_compensate(data_dir, data_set):
    adata = tf.read(data_dir / "instruments" / "gallios_ploidy.LMD", data_set=data_set)
    assert np.array_equal(tf.pp.compensate(adata, copy=True).X, adata.X)


def renaming(monkeypatch, new_name):
    """Let the reader see other names in the keywords than the file has."""
    own = fcs_events._columns

    def columns(*arguments):
        return [new_name(n, column) for n, column in enumerate(own(*arguments))]

    monkeypatch.setattr(fcs_events, "_columns", columns)


def nonsense(n):
    return "Zq" + "".join("jkmnqvxyzu"[int(digit)] for digit in f"{n:02}")


def fcs_files(data_dir):
    folder = data_dir / "instruments"
    return [path for path in sorted(folder.iterdir()) if path.suffix not in (".csv", ".tsv")]


def test_bookkeeping_stays_out_under_any_name(data_dir, monkeypatch):
    # Pulse widths, and the distances that normalisers add, are measured: only their names give them away.
    measured = re.compile("^Width$|^beadDist$|-W$|Width$")
    for path in fcs_files(data_dir):
        adata = tf.read(path)
        panel = adata.uns["timeflow_files"]["channels"]
        kinds = ["time", "event counter", "instrument data", "label"]
        named = panel["name"].str.contains("^HDR|^DOUBLET|^Unused|_length$")
        hidden = {
            name for name in panel["detector"][panel["kind"].isin(kinds) | named] if not measured.search(name)
        }
        with monkeypatch.context() as patch:
            renaming(
                patch,
                lambda n, c, hidden=hidden: (
                    replace(c, detector=nonsense(n), stain="", type="") if c.detector in hidden else c
                ),
            )
            assert list(tf.read(path).var["channel"]) == list(adata.var["channel"]), path.name


@pytest.mark.parametrize("step", [1, 3])
def test_no_detector_is_lost_under_any_name(data_dir, monkeypatch, step):
    for path in fcs_files(data_dir):
        adata = tf.read(path)
        hidden = set(adata.var["channel"][::step])

        def new_name(n, column, hidden=hidden):
            if column.bare not in hidden:
                return column
            detector = column.detector.replace(
                column.bare, nonsense(len(column.bare)) + nonsense(sorted(hidden).index(column.bare))
            )
            return replace(column, detector=detector, stain=column.stain if column.is_stained else "")

        with monkeypatch.context() as patch:
            renaming(patch, new_name)
            found = {column.tobytes() for column in tf.read(path).X.T}
        assert all(column.tobytes() in found for column in adata.X.T), path.name


@pytest.fixture
def cases(data_dir):
    return data_dir.parent / "cases"


@pytest.mark.parametrize(
    "name",
    [
        "fcs32_mixed_types.fcs",
        "offsets_end_equals_start.fcs",
        "offsets_start_one_early.fcs",
        "offsets_text_too_early.fcs",
        "range_is_NA.fcs",
        "beads500v",
        "stains_without_dollar.fcs",
        "spill_by_channel_number.fcs",
        "spill_accuri_decimal_commas.fcs",
    ],
)
def test_harmless_quirks(cases, name):
    adata = tf.pp.compensate(tf.read(cases / name), copy=True)
    assert list(adata.var_names) == STAINS
    np.testing.assert_allclose(adata.X[0], FIRST_EVENT, atol=0.01)


def test_a_matrix_that_reads_two_ways_is_refused(cases):
    adata = tf.read(cases / "spill_diva_decimal_commas.fcs")
    with pytest.raises(ValueError, match="decimal commas"):
        tf.pp.compensate(adata)


MARKERS = {
    "analyte32.fcs": "CD3|CD4",
    "area_height_width.fcs": "CD3-AREA|CD4-AREA",
    "flowjo_keyword_block.csv": "CD3|CD4|CD8",
    "helios_extras.fcs": "89Y_CD45|142Nd_CD19",
    "imc_cell_table.fcs": "MPO|Podoplanin|EPCAM",
    "latin1_stains.fcs": "TCRß|Igµ|CD8",
    "moflo_layout.fcs": "CD3",
    "odd_name_hides_detectors.fcs": "FL1|FL2|FL3",
    "omiq_scaled_export.csv": "CD3|CD4|CD8",
    "one_named_dye_hides_the_rest.fcs": "GFP-A|PE-A|APC-A|BV421-A",
    "pad.fcs": "CD3|CD4",
    "s3_layout.fcs": "FL3-AREA|FL4-AREA",
    "s8_layout.fcs": "CD3 FITC-A|CD4 PE-A|CD8 APC-A",
    "s8_layout_floats_only.fcs": "CD3 FITC-A|CD4 PE-A|CD8 APC-A",
    "sony.fcs": "CD3 : FITC - Area|CD4 : PE - Area",
    "spectral_dyes_without_stains.fcs": "APC-A|APC-Fire 750-A|BUV395-A|Spark Blue 550-A|Super Bright 436-A",
    "stain_named_lineage.fcs": "Lineage|CD34|Sca-1|CD25 BC96|pDNA-PK|Lin|Dump|CD117",
    "ze5_layout.fcs": "FITC CD3-A|PE CD4-A",
}


@pytest.mark.parametrize("name", MARKERS)
def test_layouts(cases, name):
    assert list(tf.read(cases / name).var_names) == MARKERS[name].split("|")


def test_the_influx_gives_its_starred_copy(cases):
    adata = tf.read(cases / "influx_layout.fcs")
    assert list(adata.var_names) == ["CD3"]
    assert np.array_equal(adata.X[:, 0], flowio.FlowData(cases / "influx_layout.fcs").as_array()[:, 7])


@pytest.mark.parametrize(
    ("name", "instrument", "scale"),
    [
        ("cytoflex_is_not_cytof.fcs", "flow", "linear"),
        ("cytof_table_called_ambiguous.csv", "mass", "linear"),
        ("dim_negative_values_called_ambiguous.fcs", "flow", "linear"),
        ("omiq_scaled_export.csv", "flow", "transformed"),
        ("partly_transformed.fcs", "flow", "mixed"),
    ],
)
def test_scales(cases, name, instrument, scale):
    found = record(tf.read(cases / name))
    assert (found.instrument, found.scale) == (instrument, scale)


@pytest.mark.parametrize(
    ("name", "n_transformed"),
    [("../cases/partly_transformed.fcs", 2), ("instruments/lsr2_comp_trans.fcs", 13)],
)
def test_only_the_channels_that_are_still_linear_are_transformed(data_dir, name, n_transformed):
    raw = tf.read(data_dir / name)
    adata = tf.pp.transform(tf.pp.compensate(raw, copy=True), copy=True)
    assert (adata.X == raw.X).all(axis=0).sum() == n_transformed
    assert adata.X.max() < 7
    assert np.array_equal(tf.pp.replay(raw, adata).X, adata.X)


def test_raw_marrow_is_steered_by_its_surface_markers(data_dir):
    var = tf.read(data_dir / "marrow_fcs").var
    assert list(var["short_name"][var["role"] == "type"]) == [
        *["CD45", "CD45RA", "CD19", "CD11b", "CD4", "CD8", "CD34", "CD20", "CD33", "CD123", "CD38", "CD90"],
        "110_114-CD3",
    ]


def test_a_partly_transformed_source_refuses_files_that_are_all_raw(data_dir):
    source = tf.pp.transform(tf.read(data_dir / "instruments" / "lsr2_comp_trans.fcs"), copy=True)
    with pytest.raises(ValueError, match=r"only one had B515-A, .* transformed already"):
        tf.pp.replay(tf.read(data_dir / "ungated" / "111.fcs"), source)


def test_real_barcodes_that_are_named_by_mass_are_set_aside(data_dir):
    adata = tf.read(data_dir / "reported" / "cytof_barcodes_by_mass.fcs")
    assert adata.n_vars == 40
    assert (tf.get.channels(adata)["kind"] == "beads or barcode").sum() == 6
