import numpy as np

from timeflow.panel.markers import marker_names


def test_names_have_no_dyes():
    levels = np.array([[1, 0.9, 0], [0, 0, 1]])
    assert marker_names(levels, np.zeros(3), ["APC.BrdU", "148-CD34", "CD3 FITC-A"]) == [
        "BrdU+ CD34+",
        "CD3+",
    ]


def test_a_lineage_is_named_by_what_it_has_even_if_others_have_it_too():
    levels = np.array([[0, 0, 0.5], [1, 0, 0.6], [0, 1, 0]])
    assert marker_names(levels, np.zeros(3), ["Ngp", "Pf4", "Lyz2"]) == ["Lyz2+", "Ngp+", "Pf4+"]


def test_components_and_lineages_without_markers_are_numbered():
    assert marker_names(np.eye(2), np.zeros(2), ["PC1", "PC_2"]) == ["Lineage 1", "Lineage 2"]
    assert marker_names(np.zeros((1, 2)), np.ones(2), ["CD34", "CD38"]) == ["Lineage 1"]


def test_a_level_within_the_noise_names_nothing_but_a_marker_that_fell_into_it_does():
    level, naive, markers = np.array([[0.15, 0.81, 0.1]]), np.array([0, 0.8, 0.9]), ["CD33", "CD4", "CD45RA"]
    assert marker_names(level, naive, markers) == ["CD33+"]
    assert marker_names(level, naive, markers, np.full(3, 0.2)) == ["CD45RA-"]
