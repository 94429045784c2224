import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from fcs_files import FLOW_PANEL, flow_events, write_fcs
from hypothesis import given
from hypothesis import strategies as st

import timeflow as tf
from timeflow.selection.cells import select_cells, select_subset, select_terminals, worded
from timeflow.selection.conditions import Names, parse_conditions, read_limits


def select(adata, cells):
    return select_cells(adata, cells, adata.X, None, "root")


@pytest.fixture(scope="module")
def stages(tmp_path_factory):
    """Whole-numbered flow events: as they were read, and after each way of transforming and scaling them."""
    raw = tf.read(write_fcs(tmp_path_factory.mktemp("a") / "a.fcs", flow_events().round(), FLOW_PANEL))
    transformed = [tf.pp.transform(raw, method, copy=True) for method in ("logicle", "arcsinh")]
    return [raw, *transformed, *(tf.pp.scale(adata, copy=True) for adata in transformed)]


@pytest.mark.parametrize(
    ("text", "conditions"),
    [
        ("CD45 > 1000, CD3 low", [("CD45", "> 1000"), ("CD3", "low")]),
        ("FSC-A≥50K,HLA-DR<=−1e3", [("FSC-A", ">=50K"), ("HLA-DR", "<=-1e3")]),
        ("10^2 < CD4 <= 500", [("CD4", "> 10^2, <= 500")]),
        ("CD34+, CD38-", [("gate", "CD34+"), ("CD38", "low")]),
        ("Q1: CD4- , CD8+, day=3", [("gate", "Q1: CD4- , CD8+"), ("day", "3")]),
        ("gate = T/NK or CD34+", [("gate", ["T/NK", "CD34+"])]),
        ("day\xa0=\xa01\xa0or\xa02", [("day", ["1", "2"])]),
        ("clusters == Ductal, day=='1' or '2'", [("clusters", "Ductal"), ("day", ["1", "2"])]),
        ("not CD3 high, day != 3", [("not", [("CD3", "high")]), ("not", [("day", "3")])]),
        ("NOT Q1: CD4- , CD8+, CD38-", [("not", [("gate", "Q1: CD4- , CD8+")]), ("CD38", "low")]),
        ("gate ≠ T/NK or CD34+", [("not", [("gate", ["T/NK", "CD34+"])])]),
        (
            "not (CD3+, CD4 > 5), not (day=1)",
            [("not", [("CD3", "high"), ("CD4", "> 5")]), ("not", [("day", "1")])],
        ),
        ("not debris, not not debris", [("gate", "not debris"), ("not", [("gate", "not debris")])]),
        ("day = not known, lineage = CD4+", [("day", "not known"), ("lineage", "CD4+")]),
        ("NOTCH1 high, not doublet", [("NOTCH1", "high"), ("not", [("doublet", True)])]),
        ("not", []),
        ("day != ", []),
        ("not day != 3", []),
        ("CD45 > 1,000", []),
        ("CD45 > bright", []),
        ("CD45 >= ", []),
    ],
)
def test_text_is_read_as_conditions(text, conditions):
    names = Names(["CD38"], ["day"], ["CD34+", "Q1: CD4- , CD8+", "T_NK", "not debris"], ["doublet"])
    assert parse_conditions(text, names) == conditions


def test_numbers_are_read_as_on_a_cytometers_axes():
    assert [limit.number for limit in read_limits("> 1.5k, < 2M, ≥ −10^3, <.5")] == [1_500, 2e6, -1_000, 0.5]


@given(st.integers(0, 299), st.sampled_from([">=", "<="]), st.sampled_from(["CD3", "PE-A", "LIVE/DEAD"]))
def test_a_threshold_means_the_same_after_every_step_even_on_a_tie(stages, cell, comparison, channel):
    values = flow_events().round()[:, {"CD3": 2, "PE-A": 3, "LIVE/DEAD": 4}[channel]]
    expected = np.flatnonzero(values >= values[cell] if comparison == ">=" else values <= values[cell])
    for adata in stages:
        assert np.array_equal(select(adata, {channel: f"{comparison} {values[cell]}"}), expected)


def test_a_signature_finds_the_same_kind_of_cell_after_every_step(stages):
    for adata in stages[1:]:
        (cell,) = select(adata, "CD3 high, CD4 < 500, LIVE/DEAD low")
        cd3, cd4, dead = flow_events()[cell, 2:5]
        assert max(cd4, dead) < 500 < cd3


def test_thresholds_that_the_values_cannot_answer_are_refused():
    values = np.r_[np.random.default_rng(0).random((500, 1)), [[30]]].astype(np.float32)
    adata = tf.pp.scale(tf.pp.transform(AnnData(values), scale="transformed", copy=True), copy=True)
    assert len(select(adata, {"0": "< 35"})) == 501
    with pytest.raises(ValueError, match=r"cannot be decided.*tf\.pp\.scale"):
        select(adata, {"0": "> 10"})
    with pytest.raises(ValueError, match="transformed elsewhere"):
        select(adata, {"0": "< 500"})


def test_labels_may_look_like_levels_and_thresholds():
    obs = pd.DataFrame({"dose": ["low", "< 5", "low"], "day": [1, 2, 3], "gate": list("abb")}, list("xyz"))
    adata = AnnData(np.eye(3, dtype=np.float32), obs)
    assert select(adata, {"dose": "< 5"}).tolist() == [1]
    assert select(adata, "dose=low, day > 1").tolist() == [2]
    assert select(adata, {"gate": "b"}).tolist() == [1, 2]
    names, groups = select_terminals(adata, {"day": "> 1"}, adata.X, None)
    assert (names, groups[0].tolist()) == (None, [1, 2])
    names, groups = select_terminals(adata, {"Late": "day > 2", "Early": "x"}, adata.X, None)
    assert (names, np.ravel(groups).tolist()) == (["Late", "Early"], [2, 0])


@pytest.fixture(scope="module")
def fork():
    """A trunk, the stretch that only NK and T share, three branches, and a cell on no lineage."""
    masks = pd.DataFrame([[1, 1, 1], [1, 1, 0], *np.eye(3), [0, 0, 0]], list("abcdef"), ["NK", "T", "B"])
    obs = pd.DataFrame(
        {
            "timeflow_lineage": pd.Categorical(["shared", "shared", "NK", "T", "B", None]),
            "day": [0, 1, 1, 2, np.nan, 3],
            "doublet": np.arange(6) == 3,
        },
        masks.index,
    )
    values = np.array([[0, 1, 2, 3, 4, np.nan]], np.float32).T
    return AnnData(values, obs, pd.DataFrame(index=["Ly-6C"]), obsm={"timeflow_branch_masks": masks > 0})


@pytest.mark.parametrize(
    ("keep", "kept"),
    [
        ("lineage = NK", "abc"),
        ("lineage == NK or B", "abce"),
        ({"timeflow_branch_masks": "B"}, "ae"),
        ("timeflow_lineage = NK", "c"),
        ("timeflow_lineage != NK", "abdef"),
        ("lineage != NK", "abdef"),
        ("not lineage = NK or T", "aef"),
        ("day != 1", "adef"),
        ("not doublet, day != 0 or 3", "bce"),
        ("not Ly6C > 1.5", "abf"),
        ({"not": {"day": 1, "Ly6C": "> 1.5"}}, "abdef"),
        ({"lineage": "T", "not": "day == 0"}, "bd"),
    ],
)
def test_leaving_out_spares_shared_trunks_and_missing_values(fork, keep, kept):
    assert "".join(tf.pp.gate(fork, keep=keep, copy=True).obs_names) == kept
    assert "".join(fork.obs_names[select(fork, keep)]) == kept


@pytest.mark.parametrize(
    ("keep", "message"),
    [
        ("timeflow_lineage != NKK", "has no stage 'NKK'"),
        ("day != x", "has no stage 'x'"),
        ("lineage != NKK", r"no lineage 'NKK'. Choose from \['NK'"),
        ({"not": ["a", "b"]}, "give a mask of the others"),
        ("day = 1, day != 1", "4 meet 'not day=1'"),
    ],
)
def test_what_cannot_be_left_out_is_named(fork, keep, message):
    with pytest.raises((KeyError, ValueError), match=message):
        tf.pp.gate(fork, keep=keep, copy=True)


def test_the_users_own_lineage_column_comes_first(fork, caplog):
    adata = fork.copy()
    adata.obs["lineage"] = list("xxxxBB")
    assert select(adata, "lineage = NK").tolist() == [0, 1, 2]
    assert select(adata, "lineage = B").tolist() == [4, 5]
    assert "write 'timeflow_branch_masks'" in caplog.text
    assert select_terminals(fork, {"lineage": ["NK", "B"]}, fork.X, None)[0] == ["NK", "B"]
    assert select_terminals(fork, {"not": "day = 1"}, fork.X, None)[0] is None


@given(
    st.sampled_from(["CD3 high", "CD3+CD4-", "100 < CD4 < 900", "(CD3 > 500, FSC-A > 9)"]), st.integers(0, 4)
)
def test_not_keeps_the_other_cells_and_its_record_reads_back(stages, text, stage):
    adata = stages[stage]
    left, conditions = select_subset(adata, f"not {text}", "subset")
    assert np.array_equal(left, ~select_subset(adata, text.strip("()"), "subset")[0])
    assert np.array_equal(left, select_subset(adata, worded(conditions), "subset")[0])


def test_a_negated_level_narrows_a_signature(stages):
    (cell,) = select(stages[-1], "CD3 high, not CD4 high")
    assert flow_events()[cell, 3] < 500 < flow_events()[cell, 2]


def test_a_level_of_a_marker_that_nobody_has_parts_no_cells():
    adata = tf.datasets.simulated_marrow(2_000)
    adata.X[:, 0] = np.random.default_rng(0).normal(0, 0.1, 2_000)
    with pytest.raises(ValueError, match=r"'CD34 low' parts no cells.*threshold"):
        tf.pp.gate(adata, keep="CD34 low")


def test_in_a_partly_transformed_file_each_threshold_is_in_the_stored_units(data_dir):
    raw = tf.read(data_dir.parent / "cases" / "partly_transformed.fcs")
    adata = tf.pp.scale(tf.pp.transform(raw, copy=True), copy=True)
    for name, values in raw.to_df().items():
        middle = values.quantile(0.6, interpolation="lower")
        assert np.array_equal(select(adata, {name: f"> {middle}"}), np.flatnonzero(values > middle))


def test_a_root_of_low_markers_is_no_tail_of_the_noise(tmp_path):
    rng = np.random.default_rng(0)
    time = rng.random(3_000)
    signals = np.column_stack([5_000 * (time - 0.4).clip(0), 100 + 5_000 * time]) + rng.normal(
        0, 60, (3_000, 2)
    )
    adata = tf.read(write_fcs(tmp_path / "cells.fcs", signals, {"B530-A": "CD69", "R670-A": "CD44"}))
    tf.pp.transform(adata)
    tf.tl.pseudotime(adata, "CD69 low", check_input=False)
    root = adata.obs_names.get_loc(adata.uns["timeflow"]["roots"][0])
    assert time[root] < 0.4
    assert signals[root, 0] > -90
