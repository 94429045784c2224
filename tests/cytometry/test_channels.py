import pytest
from hypothesis import given
from hypothesis import strategies as st

from timeflow.cytometry.channels import describe_channels

KINDS = {
    "marker": "CD3|B220|HLA-A|IL-17A|Granzyme A|DNAM-1|TIM-3|Ki67|GFP-A|BV421 CD117|Cd14|Apc|148-CD34|CD366",
    "scatter": "FSC-A|SSC-B-H|FS Lin|FSC.PMT.A|VSSC-A|Violet SSC-A",
    "time": "Time|TIME|Time (10.24 sec.)",
    "event counter": "EventNum|Event #|cell_id|FileNo",
    "pulse shape": "Event_length|Center|Residual|Width",
    "DNA": "191Ir_DNA1|193-DNA|Hoechst 33342",
    "viability": "LIVE/DEAD|LiveDead.Blue|Zombie NIR-A|7-AAD|195Pt_Cisplatin|L/D",
    "beads or barcode": "140Ce_EQ|BCKG190Di|102Pd_BC1",
    "unstained": "PE-Cy7-A|Qdot525-A|Comp.V.750.A|FL3-H|Nd142Di|142Nd|YG582-A|B1-A",
    "label": "cluster|FlowSOM_metacluster|UMAP_1|tSNE2|sample_id|timeflow_pseudotime|day",
}


@pytest.mark.parametrize("kind", KINDS)
def test_kinds(kind):
    names = KINDS[kind].split("|")
    found = {name: describe_channels([name, "CD45"], ["", ""])[0].kind for name in names}
    assert found == dict.fromkeys(names, kind)


def test_without_stains_the_detectors_are_the_markers():
    panel = describe_channels(["FSC-A", "FITC-A", "FITC-H", "PE-A"], [""] * 4)
    assert [channel.name for channel in panel if channel.kind == "marker"] == ["FITC-A", "PE-A"]


def test_a_repeated_stain_is_told_apart_by_detector():
    panel = describe_channels(["FITC-A", "PE-A", "APC-A", "APC-H"], ["CD3", "CD3", "CD4", "CD4"])
    assert [channel.name for channel in panel] == ["CD3 (FITC-A)", "CD3 (PE-A)", "CD4", "APC-H"]


@given(
    st.lists(
        st.tuples(st.sampled_from(["PE-A", "Comp-PE-A", "PE-H", "x"]), st.sampled_from(["", "x", "CD3"]))
    )
)
def test_names_are_always_unique(pairs):
    panel = describe_channels([pair[0] for pair in pairs], [pair[1] for pair in pairs])
    assert len({c.name for c in panel}) == len({c.detector for c in panel}) == len(pairs)
