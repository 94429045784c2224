import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from timeflow.panel.roles import Column, describe_channels

KINDS = {
    "marker": "CD3|B220|HLA-A|IL-17A|Granzyme A|DNAM-1|TIM-3|Ki67|GFP-A|BV421 CD117|Cd14|Apc|148-CD34|CD366"
    "|Lineage|Lin|p53|CD25 BC96|pDNA-PK|Siglec-H|Id2|Sort1|CD4 T|CD11b M1/70|Intensity_MC_Ch02"
    "|GL7|BP-1|B7-1|45-FITC|117 PC7|DNA-PK|MHC class II|Tissue factor|CD303|F480|F4/80-A",
    "scatter": "FSC-A|SSC-B-H|FS Lin|FSC.PMT.A|VSSC-A|Violet SSC-A|FSCW|405LALS(Peak)|LightLoss (Violet)-A",
    "time": "Time|TIME|Time (10.24 sec.)|TLSW",
    "event counter": "EventNum|Event #|cell_id|FileNo|Original_ID|EventNumber0",
    "pulse shape": "Event_length|Center|Residual|Width|PE-W|Trigger Pulse Width",
    "DNA": "191Ir_DNA1|191Ir|Ir193Di|193-DNA|Hoechst 33342",
    "viability": "LIVE/DEAD|LiveDead.Blue|Zombie NIR-A|7-AAD|195Pt_Cisplatin|L/D",
    "beads or barcode": "140Ce_EQ|BCKG190Di|102Pd_BC1|CD45BC3|BC102|BC_113|Pd104_BC104|105BC",
    "unstained": "PE-Cy7-A|Qdot525-A|Comp.V.750.A|FL3-H|Nd142Di|142Nd|YG582-A|B1-A|ArAr80Di|530/30 Blue|AF-A",
    "label": "cluster|FlowSOM_metacluster|UMAP_1|tSNE2|sample_id|timeflow_pseudotime|day|Mouse|timepoint",
    "instrument data": "Sort Result Bits|PlateLocationX|Event Info|Drop Phase",
    "image feature": "Size (FSC)|X_centroid|Area_M02|MajorAxisLength|Nucleus: Area",
}


def kinds(*columns, sample=None):
    columns = [Column(column) if isinstance(column, str) else column for column in columns]
    return [channel.kind for channel in describe_channels(columns, sample)]


def markers(*columns):
    described = describe_channels([Column(c) if isinstance(c, str) else c for c in columns])
    return [channel.detector for channel in described if channel.kind == "marker"]


@pytest.mark.parametrize("kind", KINDS)
def test_kinds(kind):
    names = KINDS[kind].split("|")
    assert {name: kinds(name, "CD45")[0] for name in names} == dict.fromkeys(names, kind)


@pytest.mark.parametrize(
    ("detectors", "kept"),
    [
        ("FSC-A|FITC-A|FITC-H|PE-A", "FITC-A|PE-A"),
        ("FL1|FL1-Peak-Lin|FL2 PEAK LIN|FL2 INT LIN", "FL1|FL2 INT LIN"),
        ("488Grn(Peak)|488Grn(Area)|B2-T|B2-H", "488Grn(Area)|B2-H"),
        ("GRN-HLog|GRN-HLin|GRN-A|GRN-W|YEL-HLin|RED-HLin", "GRN-HLin|YEL-HLin|RED-HLin"),
        ("PE-A|PE-H|PE-A-Compensated", "PE-A"),
        ("FL2-H CD4|FL2-A CD4|FL4-H APC-H|FL4-A APC-A|FL5-A CD8", "FL2-A CD4|FL5-A CD8"),
        ("Ly49-A|Ly49-H", "Ly49-A|Ly49-H"),
    ],
)
def test_one_measure_of_each_detector_is_kept(detectors, kept):
    assert markers(*detectors.split("|")) == kept.split("|")


def pulses(seed, n=500):
    """Give one detector's width, height and area."""
    rng = np.random.default_rng(seed)
    area = rng.normal(0, 50, n) + (rng.random(n) < 0.3) * rng.lognormal(9, 0.6, n)
    width = rng.normal(70_000, 4_000, n)
    return [width, 45_000 * area / width + rng.normal(40, 20, n), area]


@pytest.mark.parametrize("form", ["FL{}-{}", "FL{}{}", "CD{}_{}", "Zq{} ({})"])
@pytest.mark.parametrize("measures", [(0, 1, 2), (2, 1), (0, 2)])
def test_measures_under_unknown_suffixes_are_told_by_their_values(form, measures):
    names = [form.format(n, ["Dur", "Top", "Tot"][m]) for n in (3, 4, 8) for m in measures]
    sample = np.column_stack([pulses(n)[m] for n in (3, 4, 8) for m in measures])
    found = [name for name, kind in zip(names, kinds(*names, sample=sample), strict=True) if kind == "marker"]
    assert found == [form.format(n, "Tot") for n in (3, 4, 8)]


@pytest.mark.parametrize(
    ("names", "seeds"),
    [
        ("PE|PE-Dazzle|APC|APC-Cy7", (0, 0, 1, 1)),
        ("HLA-DR|HLA-DP|CD45RA|CD45RO", (0, 0, 1, 1)),
        ("Zq-x|Zq-y|Zr-x|Zr-y", (0, 1, 2, 3)),
        ("Zq-x|Zq-y|Zr|Zs", (0, 0, 2, 3)),
    ],
)
def test_tandems_families_and_unrelated_values_are_no_measures(names, seeds):
    noise = np.random.default_rng(0).normal(0, 100, (500, 4))
    sample = np.column_stack([pulses(seed)[2] for seed in seeds]) + noise
    assert "duplicate" not in kinds(*names.split("|"), sample=sample)


def test_a_stain_that_only_repeats_the_mass_is_none():
    assert kinds(Column("(Pd102)Di", "102"), Column("(Sm154)Di", "CD3")) == ["unstained", "marker"]


def test_keywords_outrank_names():
    columns = [
        Column("a", type="Side Scatter"),
        Column("Sort", in_matrix=True),
        Column("b", type="Index"),
        Column("c", device="D1", feature="Height"),
        Column("d", device="D1", feature="Area"),
        Column("e", feature="Eccentricity"),
    ]
    assert kinds(*columns) == ["scatter", "marker", "event counter", "pulse shape", "marker", "image feature"]


def test_a_stain_outranks_its_detectors_name():
    columns = [Column("DAPI-A", "CD4"), Column("PE-A", "Class II"), Column("7-AAD-A"), Column("APC-A")]
    assert kinds(*columns) == ["marker", "marker", "viability", "unstained"]


def test_raw_spectral_detectors_give_way_to_unmixed_dyes():
    raw = [f"V{n}-A" for n in range(1, 17)]
    assert markers(*raw) == raw
    assert markers(*raw, "BV421-A", "PE-A") == ["BV421-A", "PE-A"]


RNG = np.random.default_rng(0)
BOOKKEEPING = {
    "constant": np.full(2000, 7),
    "counter": np.arange(2000),
    "clock that overflows": np.cumsum(RNG.integers(1, 900, 2000)) % 65536,
    "flag": RNG.random(2000) < 0.05,
    "bit field": RNG.choice([0, 4, 16, 20, 84], 2000, p=[0.8, 0.1, 0.05, 0.04, 0.01]),
    "well": RNG.integers(1, 13, 2000),
    "joined files": np.repeat([3, 1, 2], [1500, 450, 50]),
    "shuffled rows": RNG.choice(50_000, 2000, replace=False),
}


@pytest.mark.parametrize("digitised", [False, True])
@pytest.mark.parametrize("name", BOOKKEEPING)
def test_values_give_bookkeeping_away_and_keep_dim_detectors(name, digitised):
    rng = np.random.default_rng(1)
    measured = [
        rng.lognormal(6, 1, 2000),
        rng.normal(7, 1.2, 2000),
        rng.exponential(1, 2000) * (rng.random(2000) < 0.2),
    ]
    sample = np.column_stack([BOOKKEEPING[name], *(np.round(measured) if digitised else measured)])
    assert [kind == "marker" for kind in kinds("qa", "qb", "qc", "qd", sample=sample)] == [False] + [True] * 3


def test_a_logarithm_of_another_channel_is_a_duplicate():
    values = np.random.default_rng(0).lognormal(6, 1, (200, 2))
    sample = np.column_stack([values, np.log10(values[:, 0])])
    assert kinds("qa", "qb", "qc", sample=sample) == ["marker", "marker", "duplicate"]


NAMES = sorted({name for names in KINDS.values() for name in names.split("|")})


@given(
    st.lists(st.sampled_from(NAMES), unique=True, max_size=8),
    st.from_regex(r"Zq[j-z]{2,6}(-A)?", fullmatch=True),
)
def test_an_unknown_name_changes_no_other_channel(names, unknown):
    assert kinds(*names, unknown) == [*kinds(*names), "marker"]


def test_a_repeated_stain_is_told_apart_by_detector():
    columns = map(Column, ["FITC-A", "PE-A", "APC-A", "APC-H"], ["CD3", "CD3", "CD4", "CD4"])
    names = [channel.name for channel in describe_channels(list(columns))]
    assert names == ["CD3 (FITC-A)", "CD3 (PE-A)", "CD4", "APC-H"]


@given(
    st.lists(
        st.tuples(st.sampled_from(["PE-A", "Comp-PE-A", "PE-H", "x"]), st.sampled_from(["", "x", "CD3"]))
    )
)
def test_names_are_always_unique(pairs):
    panel = describe_channels([Column(*pair) for pair in pairs])
    assert len({c.name for c in panel}) == len({c.detector for c in panel}) == len(pairs)
