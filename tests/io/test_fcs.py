import contextlib
import struct
import tracemalloc

import flowio
import numpy as np
import pytest
from fcs_files import (
    FLOW_PANEL,
    all_channels,
    fcs_bytes,
    flow_events,
    spillover_keyword,
    with_stains,
    write_fcs,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import timeflow as tf
from timeflow.cytometry.files.fcs import open_data_set

REAL_FILES = {
    "instruments/B01 KC-A-W---91-US.fcs": (1589, 14, 25658.112),
    "instruments/Cytek_xP5.fcs": (23126, 8, 1315.963),
    "instruments/EY_2013-07-19_PBS_FCS_3.1_Well_A1.001.fcs": (10000, 19, 31.208),
    "instruments/FCS_3.0_Fortessa_PBS_Specimen_001_A1_A01.fcs": (11585, 11, 16542.600),
    "instruments/G11.fcs": (5785, 12, 93134.076),
    "instruments/Sample_Well_A02.fcs": (37395, 8, 92.392),
    "instruments/coulter.lmd": (18110, 8, 249.921),
    "instruments/cyflow_cube_8.fcs": (725, 10, 2743.057),
    "instruments/test_comp_example.fcs": (10703, 18, 13847.052),
    "originals/sample_masscyt.fcs": (25000, 13, 1.713),
}
FLOWIO_FAILS = ("instruments/Cytek_xP5.fcs", "originals/sample_masscyt.fcs")
TWO = {"FL1-H": "CD3", "FL2-H": "CD4"}


@pytest.mark.parametrize("name", REAL_FILES)
def test_real_files_have_the_known_shape_and_mean(data_dir, name):
    *shape, mean = REAL_FILES[name]
    assert all_channels(data_dir / name).shape == tuple(shape)
    stored = open_data_set(data_dir / name).stored_values()
    assert stored.mean(dtype=float) == pytest.approx(mean, abs=1e-3)


@pytest.mark.filterwarnings("ignore::UserWarning:flowio", "ignore::UserWarning:.*test_fcs")
@pytest.mark.parametrize("name", [name for name in REAL_FILES if name not in FLOWIO_FAILS])
def test_real_files_agree_with_flowio(data_dir, name):
    theirs = flowio.FlowData(data_dir / name, ignore_offset_error=True, nextdata_offset=0)
    np.testing.assert_allclose(all_channels(data_dir / name), theirs.as_array(), rtol=1e-6)


@given(
    st.lists(st.sampled_from([8, 16, 24, 32, 64]), min_size=1, max_size=5), st.booleans(), st.integers(0, 9)
)
def test_integers_of_any_width_and_byte_order(tmp_path_factory, bits, big_endian, seed):
    values = np.random.default_rng(seed).integers(0, [2 ** min(n, 24) for n in bits], (7, len(bits)))
    panel = {f"CD{n}": "" for n in range(len(bits))}
    path = tmp_path_factory.getbasetemp() / "integers.fcs"
    write_fcs(path, values, panel, kind="I", bits=bits, big_endian=big_endian)
    assert np.array_equal(tf.read(path).X, values)


@given(st.lists(st.integers(1, 24), min_size=1, max_size=4), st.booleans(), st.integers(0, 9))
def test_values_that_are_packed_without_regard_to_bytes(tmp_path_factory, bits, big_endian, seed):
    values = np.random.default_rng(seed).integers(0, [2**n for n in bits], (16, len(bits)))
    words = [f"{value:0{n}b}" for row in values for value, n in zip(row, bits, strict=True)]
    stream = int("".join(words if big_endian else words[::-1]), 2)
    data = stream.to_bytes(2 * sum(bits), "big" if big_endian else "little")
    path = tmp_path_factory.getbasetemp() / "packed.fcs"
    panel = {f"CD{n}": "" for n in range(len(bits))}
    write_fcs(path, values, panel, kind="I", bits=bits, big_endian=big_endian, data=data)
    assert np.array_equal(tf.read(path).X, values)


@pytest.mark.parametrize("order", "<>")
def test_each_channel_may_have_its_own_type(tmp_path, order):
    keywords = {"$P2DATATYPE": "I", "$P2R": 2**32, "$P3DATATYPE": "D"}
    data = struct.pack(f"{order}fId", -1.5, 2**31 + 1, 0.1)
    options = {"bits": [32, 32, 64], "big_endian": order == ">", "version": "3.2", "data": data}
    adata = tf.read(
        write_fcs(tmp_path / "a.fcs", [0] * 3, {"CD3": "", "Index": "", "SSC": ""}, keywords, **options)
    )
    assert (adata.X.item(), adata.obs["Index"].item(), adata.obs["SSC"].item()) == (-1.5, 2**31 + 1, 0.1)


def test_keywords_with_decimal_commas(tmp_path):
    keywords = {"$P1E": "4,00,1,00", "$P1R": 1024, "$P2G": "2,5", "$TIMESTEP": "0,01"}
    adata = tf.read(write_fcs(tmp_path / "a.fcs", [512, 100, 250], TWO | {"Time": ""}, keywords, kind="I"))
    assert [*adata.X[0], adata.obs["Time"].item()] == [100, 40, 2.5]


def test_amplifiers_follow_the_standard(tmp_path):
    panel = TWO | {"FL3-H": "CD8", "FL4-H": "CD19", "Time": ""}
    keywords = {"$P1E": "4,0", "$P1R": 1024, "$P2E": "3,0.5", "$P2R": 256, "$P3G": 8, "$P4R": 1000}
    keywords |= {"$TIMESTEP": 0.01, "$P5G": 0.01}
    flagged = 0x8000 + 999
    path = write_fcs(tmp_path / "a.fcs", [512, 128, 100, flagged, 250], panel, keywords, kind="I")
    adata = tf.read(path)
    np.testing.assert_allclose(adata.X[0], [100, 0.5 * 10**1.5, 12.5, 999], rtol=1e-6)
    assert adata.obs["Time"].item() == 2.5


def test_floats_are_linear_whatever_their_exponent_says(tmp_path):
    path = write_fcs(tmp_path / "a.fcs", [5000, 2], TWO, {"$P1E": "4,1", "$P1R": 1024})
    assert tf.read(path).X.tolist() == [[5000, 2]]


def test_blank_values_escaped_delimiters_and_a_missing_count(tmp_path):
    keywords = {"$COM": "", "$P2S": "pERK1/2 µ", "$TOT": None, "$BEGINDATA": None, "$ENDDATA": None}
    adata = tf.read(write_fcs(tmp_path / "a.fcs", [1, 2, 3, 4], TWO, keywords, version="2.0"))
    assert list(adata.var_names) == ["CD3", "pERK1/2 µ"]
    assert adata.X.tolist() == [[1, 2], [3, 4]]


def test_a_later_data_set_can_be_chosen(tmp_path, caplog):
    length = len(fcs_bytes([1, 2], TWO))
    path = tmp_path / "plate.fcs"
    path.write_bytes(fcs_bytes([1, 2], TWO, {"$NEXTDATA": length}) + fcs_bytes([3, 4], TWO))
    assert tf.read(path).X.tolist() == [[1, 2]]
    assert "several data sets" in caplog.text
    assert tf.read(path, data_set=1).X.tolist() == [[3, 4]]
    with pytest.raises(ValueError, match="has 2 data set"):
        tf.read(path, data_set=2)


def test_a_file_with_no_end_offset_is_still_known_to_be_truncated(tmp_path):
    content = fcs_bytes(flow_events(), FLOW_PANEL, {"$ENDDATA": 8192})
    (tmp_path / "cut.fcs").write_bytes(content[:34] + b"    8192" + content[42:-40])
    with pytest.raises(ValueError, match="claims 300 events"):
        tf.read(tmp_path / "cut.fcs")


@given(st.integers(-200, 200).filter(bool), st.booleans(), st.sampled_from("FI"))
def test_of_two_starts_that_whose_values_fit_is_read(tmp_path_factory, error, in_header, kind):
    events, wrong = np.abs(flow_events()).round(), (8192 + error, 8191 + error + 28 * 300)
    keywords = {f"$P{n}R": 262144 for n in range(1, 8)}
    keywords |= {} if in_header else dict(zip(["$BEGINDATA", "$ENDDATA"], wrong, strict=True))
    content = fcs_bytes(events, FLOW_PANEL, keywords, kind=kind) + b"0" * 100
    if in_header:
        content = content[:26] + b"%8d%8d" % wrong + content[42:]
    (path := tmp_path_factory.mktemp("starts") / "a.fcs").write_bytes(content)
    np.testing.assert_array_equal(tf.read(path).X, events[:, 2:4])


def test_two_starts_that_fit_alike_or_a_cut_file_are_refused(tmp_path):
    content = fcs_bytes(np.ones(600), TWO, {"$BEGINDATA": 8200, "$ENDDATA": 8199 + 2400})
    (tmp_path / "alike.fcs").write_bytes(content + content[-8:])
    with pytest.raises(ValueError, match=r"two places.*equally well"):
        tf.read(tmp_path / "alike.fcs")
    content = fcs_bytes(flow_events(), FLOW_PANEL, {"$BEGINDATA": 8000, "$ENDDATA": 7999 + 28 * 300})
    (tmp_path / "cut.fcs").write_bytes(content[:-100])
    with pytest.raises(ValueError, match="truncated"):
        tf.read(tmp_path / "cut.fcs")


@pytest.mark.parametrize("length", [0, 5, 30, 100, 8192, -1, -29])
def test_truncated_files_are_refused_by_name(tmp_path, length):
    (tmp_path / "cut.fcs").write_bytes(fcs_bytes(flow_events(), FLOW_PANEL)[:length])
    with pytest.raises(ValueError, match=r"cut\.fcs: .*(truncated|does not begin)"):
        tf.read(tmp_path / "cut.fcs")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"$TOT": 10**12}, "claims 1,000,000,000,000 events"),
        ({"$TOT": 10**7, "$ENDDATA": 8191 + 28 * 10**7}, "truncated: it claims 10,000,000 events"),
        ({"$TOT": 3}, "has room for 300"),
        ({"$PAR": 10**9}, "limit"),
        ({"$DATATYPE": "A"}, "export it as FCS 3"),
        ({"$BYTEORD": "3,4,1,2"}, "byte order"),
        ({"$MODE": "U"}, "list mode"),
        ({"$P3G": "high"}, r"\$PnG is 'high'"),
    ],
)
def test_false_claims_are_refused_without_allocating(tmp_path, keywords, message):
    path = write_fcs(tmp_path / "liar.fcs", flow_events(), FLOW_PANEL, keywords)
    read = tf.read
    tracemalloc.start()
    with pytest.raises(ValueError, match=rf"liar\.fcs: .*{message}"):
        read(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2_000_000


@settings(max_examples=300)
@given(
    st.lists(st.tuples(st.integers(0, 620), st.sampled_from(b"0189/ -.,AI\0\xff")), max_size=4), st.booleans()
)
def test_a_damaged_file_is_read_or_refused_but_never_crashes(tmp_path_factory, changes, integers):
    values = np.abs(flow_events(5)) % 1024
    keywords = {"$P3E": "4,1", "$P3R": 1024, "$P4G": "2.0"}
    content = bytearray(fcs_bytes(values, FLOW_PANEL, keywords, kind="I" if integers else "F"))
    for position, byte in changes:
        content[position] = byte
    path = tmp_path_factory.getbasetemp() / "fuzzed.fcs"
    path.write_bytes(content)
    with contextlib.suppress(ValueError):
        assert tf.read(path).n_obs * 4 < len(content)


@pytest.mark.parametrize(
    ("cytometer", "method"),
    [
        ("CytoFLEX LX", "logicle"),
        ("Cytoflex S", "logicle"),
        ("Cytofluorograf", "logicle"),
        ("CyTOF2", "arcsinh"),
        ("DVSSCIENCES-FLUIDIGM-CYTOF-6.7.1014", "arcsinh"),
    ],
)
def test_only_a_mass_cytometer_gets_its_transform(tmp_path, cytometer, method):
    adata = tf.read(write_fcs(tmp_path / "a.fcs", flow_events(), FLOW_PANEL, {"$CYT": cytometer}))
    tf.pp.transform(adata)
    assert adata.uns["timeflow_pp"]["transform"]["method"] == method


def test_compensation_of_a_partly_transformed_file_depends_on_its_matrixs_channels(tmp_path):
    values = flow_events()[:, :3]
    values[:, 2] = np.arcsinh(values[:, 2] / 150)

    def compensated(*detectors):
        keywords = {"$SPILLOVER": spillover_keyword(detectors, [[1, 0.5], [0, 1]])}
        path = with_stains(tmp_path / "a.fcs", values, ["CD3", "CD4", "CD8"], keywords)
        return tf.pp.compensate(tf.read(path), copy=True).X

    np.testing.assert_allclose(
        compensated("FL1-A", "FL2-A")[:, 1], values[:, 1] - values[:, 0] / 2, atol=0.01
    )
    with pytest.raises(ValueError, match="only FL1-A look linear"):
        compensated("FL1-A", "FL3-A")
