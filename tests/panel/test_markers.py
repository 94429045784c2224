import pytest
from hypothesis import given
from hypothesis import strategies as st

from timeflow.panel import dyes
from timeflow.panel.markers import default_roles, short_name, short_names

SHORT = {
    "CD34": "148-CD34|148Nd_CD34|CD34(Nd148)Di|X148Nd_CD34|CD34_Nd148|BUV395.CD34|CD34 APC-Fire 750-A|CD34",
    "CD3": "110_114-CD3|CD3 : FITC - Area|CD3-AREA|FITC CD3-A|CD3 (PE-Cy7-A)|PerCP-Cy55 - CD3|CD3-BV421",
    "CD21": "CD21;FITC;530/30@488/B|CD21 Alexa Fluor 647|CD21 PC5.5-A|Spark Blue 550 CD21|CD21-VioBlue-A",
    "B220": "B220;V500;510/50@405/E|BV785 B220|B220",
    "BrdU": "APC.BrdU",
    "CD16.32": "PECy7.CD16.32",
    "HLA-DR": "174Yb_HLA-DR|HLA-DR PE-Texas Red",
    "pERK1/2": "151-pERK1/2",
    "TCR Va7": "PE - TCR Va7",
    "HLA-A": "HLA-A|HLA-A PE",
    "Granzyme A": "Granzyme A|Granzyme A AF700-A",
}


@pytest.mark.parametrize("short", SHORT)
def test_short_names_lose_the_dye(short):
    names = SHORT[short].split("|")
    assert {name: short_name(name) for name in names} == dict.fromkeys(names, short)


@pytest.mark.parametrize(
    "name",
    [
        "PE-A",
        "Nd142Di",
        "FL1-H",
        "Cd114",
        "Apc",
        "PECAM1",
        "IL-17A",
        "CD235-61-66b",
        "SOX2-OT",
        "4-1BB",
        "PC1",
    ],
)
def test_other_names_stay(name):
    assert short_name(name) == name


def test_names_that_would_clash_stay_long():
    assert short_names(["110-CD3", "111-CD3", "145-CD4"]) == ["110-CD3", "111-CD3", "CD4"]


@given(st.text(max_size=30))
def test_any_name_has_a_short_one(name):
    assert bool(short_name(name)) == bool(name)


@pytest.mark.parametrize(
    ("name", "mass"),
    [("Eu(150.919)-Dual", 151), ("Eu151Di", 151), ("89Y_CD45", 89), ("Cd(110,111)", None), ("Cd114", None)],
)
def test_isotopes(name, mass):
    assert dyes.isotope_mass(name) == mass


def roles_of(names):
    return [role for role, _ in default_roles(names, range(len(names)))]


def test_state_markers_do_not_steer_if_there_are_enough_others():
    of_type = [
        "CD3",
        "CD4",
        "CD8",
        "CD19",
        "CD20",
        "HLA-DR",
        "Pax5",
        "perforin",
        "pDCA-1",
        "IL-7Ra",
        "pan-CK",
    ]
    of_state = ["150-pSTAT5", "pp38", "p-ERK", "Ki-67", "cPARP", "IkBalpha", "IFNg", "IL2", "APC.BrdU"]
    assert roles_of(of_type + of_state) == ["type"] * len(of_type) + ["state"] * len(of_state)
    assert set(roles_of(of_type + of_state + [f"Gene{n}" for n in range(50)])) == {"type"}
    assert set(roles_of(of_type[:3] + of_state)) == {"type"}


def test_the_brightest_copy_of_an_antibody_counts():
    names = ["110-CD3", "CD3-2", "110_114-CD3", "CD45-1", "CD45-2", "IgM-i", "IgM-s"]
    assert roles_of(names) == ["copy", "copy"] + ["type"] * 5
