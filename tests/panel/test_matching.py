import pytest

from timeflow.panel.matching import find_markers, matching_markers

PANEL = [
    "148-CD34",
    "BV421.CD38",
    "CD45",
    "CD45RA",
    "cd4",
    "HLA-DR",
    "pERK1/2",
    "CD3",
    "110_114-CD3",
    "CD8 a",
    "CD8 b",
]


@pytest.mark.parametrize(
    ("wanted", "found"),
    [("cd34", 0), ("CD38", 1), ("CD45", 2), ("CD4", 4), ("hla dr", 5), ("perk1/2", 6), ("CD3", 7)],
)
def test_names_are_found_as_users_type_them(wanted, found):
    assert find_markers(wanted, PANEL).tolist() == [found]


def test_a_prefix_is_no_match():
    with pytest.raises(KeyError, match="CD45RA"):
        find_markers("CD4", ["CD45", "CD45RA"])


def test_several_matches_are_listed():
    with pytest.raises(ValueError, match=r"CD8 a.*CD8 b"):
        find_markers("CD8", PANEL)


def test_an_isoform_that_is_written_apart_is_another_marker():
    assert matching_markers("CD45", ["CD3", "CD45-RO PE"]) == []
    assert matching_markers("CD45", ["CD45 RA", "CD45 PE"]) == [1]


def test_separators_need_not_be_typed():
    panel = ["Ly-6C BV605", "Ly-6G/Ly6C", "HLA-DR", "NK1.1", "CD4-1"]
    assert find_markers(["Ly6C", "hladr", "NK11"], panel).tolist() == [0, 2, 3]
    assert matching_markers("CD41", panel) == []
