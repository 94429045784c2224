import anndata
import numpy as np
import pandas as pd
import pytest
from anndata import AnnData

import timeflow as tf

DOUBTED = "timeflow_doubted"
MARKERS = [f"M{index}" for index in range(10)]


def at(*switched_on):
    return np.isin(np.arange(len(MARKERS)), switched_on).astype(float)


def along(stages, n_cells):
    """Spread cells evenly along the straight lines between some stages."""
    position = np.linspace(0, len(stages) - 1, n_cells)
    return np.column_stack([np.interp(position, range(len(stages)), own) for own in np.transpose(stages)])


def fitted(noise=0.1, root=0, **parts):
    values = np.vstack(list(parts.values()))
    adata = AnnData(values + np.random.default_rng(0).normal(0, noise, values.shape))
    adata.var_names = MARKERS
    adata.obs["part"] = np.repeat(list(parts), [len(part) for part in parts.values()])
    tf.tl.pseudotime(adata, root)
    tf.tl.lineages(adata)
    return adata


def kinds(adata):
    return set(tf.get.doubts(adata)["kind"])


def flagged(adata, part):
    return adata.obs[DOUBTED][adata.obs["part"] == part].mean()


@pytest.fixture(scope="module")
def fork():
    trunk = along([at(0), at(1)], 600)
    return fitted(trunk=trunk, left=along([at(1), at(1, 2, 3)], 600), right=along([at(1), at(4)], 600))


@pytest.fixture(scope="module")
def short_cut():
    early, late = along([at(), at(0), at(0, 1), at(0, 1, 2)], 1_200), [at(0, 1, 2), at(1, 2), at(2), at(2, 3)]
    return fitted(early=early, late=along(late, 1_200), impure=along([at(), at(2)], 105))


def test_a_fork_is_not_doubted_and_its_links_are_bridged_as_a_continuous_stretch_is(fork):
    assert not kinds(fork)
    assert not fork.obs[DOUBTED].any()
    table = tf.get.links(fork)
    assert set(table["lineage"]) == set(fork.obsm["timeflow_branch_masks"])
    assert (table["start"] < table["end"]).all()
    assert (table["n_bridging"] / table["n_expected"]).between(0.4, 1).all()
    assert not table["n_rival"].any()
    trunk = table[table["end"] < fork.obs["timeflow_pseudotime"][:600].max()]
    assert (trunk["rising"].mode()[0], trunk["falling"].mode()[0]) == ("M1", "M0")


def test_a_ring_is_doubted_as_a_loop():
    angle = np.linspace(0, 2 * np.pi, 1_500)
    ring = np.outer(np.cos(angle), at(0)) + np.outer(np.sin(angle), at(1))
    adata = fitted(out=ring[:750], back=ring[750:])
    assert flagged(adata, "back") > 0.7
    messages = tf.get.doubts(adata).query("kind == 'loop'")["message"]
    assert len(messages)
    assert messages.str.contains("loop=True").all()
    assert tf.get.links(adata)["n_rival"].any()

    tf.tl.pseudotime(adata, 0, loop=True, milestones=[list(range(300, 310))])
    tf.tl.lineages(adata)
    assert not kinds(adata)
    assert np.corrcoef(adata.obs["timeflow_pseudotime"][50:-50], angle[50:-50])[0, 1] > 0.97


def test_a_ring_far_thinner_than_it_is_long_is_a_loop_too():
    angle = np.linspace(0, 2 * np.pi, 2_000)
    assert "loop" in kinds(fitted(0.03, ring=np.outer(np.cos(angle), at(0)) + np.outer(np.sin(angle), at(1))))


def test_a_horseshoe_is_no_loop():
    assert not kinds(fitted(path=along([at(), at(0), at(0, 1), at(0, 1, 2), at(1, 2), at(2)], 1_500)))


def test_an_impure_bridge_is_a_rival_route_and_a_gate_mends_it(short_cut):
    assert np.corrcoef(short_cut.obs["timeflow_pseudotime"][:2_400], range(2_400))[0, 1] > 0.95
    assert flagged(short_cut, "late") > 0.5
    messages = tf.get.doubts(short_cut).query("kind == 'rival route'")["message"]
    assert len(messages)
    assert messages.str.contains("milestones=.*tf.pp.gate").all()

    clean = short_cut[short_cut.obs["part"] != "impure"].copy()
    tf.tl.pseudotime(clean, 0)
    tf.tl.lineages(clean)
    assert not kinds(clean)
    assert np.corrcoef(clean.obs["timeflow_pseudotime"], range(2_400))[0, 1] > 0.95


def test_a_lineage_that_takes_a_thin_short_cut_is_doubted():
    early, late = [at(), at(0), at(0, 1), at(0, 1, 2)], [at(0, 1, 2), at(1, 2), at(2), at(2, 3)]
    adata = fitted(early=along(early, 1_200), late=along(late, 1_200), impure=along([at(), at(2)], 145))
    assert "rival route" in kinds(adata)


def test_a_stage_on_the_way_settles_a_rival_route(short_cut):
    end, middle = {"End": list(range(2_350, 2_400))}, {"End": list(range(700, 800))}
    assert not kinds(tf.tl.lineages(short_cut, end, via=middle, copy=True)) & {"rival route", "loop"}


def test_one_type_does_not_turn_into_another_without_a_doubt():
    activation = [at(), at(2, 3)]
    one, other = along(activation, 1_000) + at(0), along(activation, 1_000) + at(1)
    adata = fitted(0.15, one=one, other=other, mixed=along([at(0, 2, 3), at(1, 2, 3)], 30))
    assert flagged(adata, "other") > 0.9
    assert kinds(adata) & {"guessed link", "sister fates"}


def test_sister_fates_in_series_are_doubted_until_both_are_named():
    path = along([at(0), at(1), at(1, 2, 3, 4, 5) - 0.4 * at(5)], 1_500)
    adata = fitted(0.12, path=path, sister=np.tile(at(1, 2, 3, 4, 6) - 0.4 * at(6), (400, 1)))
    assert len(tf.get.lineages(adata)) == 1
    assert flagged(adata, "sister") > 0.9
    assert flagged(adata, "path") < 0.3
    (message,) = tf.get.doubts(adata).query("kind == 'sister fates'")["message"]
    assert "more M6 and less M5" in message
    assert "terminals=" in message

    tf.tl.lineages(adata, {"One": list(range(1_450, 1_500)), "Other": {"part": "sister"}})
    assert "sister fates" not in kinds(adata)
    assert (adata.obs["timeflow_lineage"][1_500:] == "Other").mean() > 0.95


def test_a_series_of_islands_keeps_its_order_after_each_gap():
    adata = fitted(0.08, **{str(i): along([i * at(0, 1), (i + 0.2) * at(0, 1)], 150) for i in range(4)})
    assert kinds(adata) - {"bridged"} == {"guessed link"}
    assert adata.obs[DOUBTED].mean() < 0.1


def test_a_joint_of_three_branches_is_in_the_tree_and_the_log_but_is_no_doubt(caplog):
    with caplog.at_level("INFO", "timeflow"):
        arms = {str(i): along([at(1), at(1, i)], 400) for i in (2, 3, 4)}
        adata = fitted(0.05, trunk=along([at(0), at(1)], 400), **arms)
    assert not tf.get.tree(adata)["resolved"].all()
    assert "do not settle in which order" in caplog.text
    assert not kinds(adata)


def test_a_gap_that_leads_straight_on_is_a_guess_that_flags_few_cells():
    adata = fitted(early=along([at(), at(0) / 2], 500), late=along([2 * at(0), 2.5 * at(0)], 500))
    assert kinds(adata) - {"bridged"} == {"guessed link"}
    assert adata.obs[DOUBTED].mean() < 0.1
    assert (tf.get.links(adata)["n_bridging"] < 0.1).sum() == 1


def test_strands_from_two_roots_are_no_loop():
    one, other = along([at(0), at()], 600), along([at(1), at()], 600)
    adata = fitted(0.05, [0, 600], one=one, other=other, both=along([at(), at(2)], 600))
    assert not kinds(adata) & {"loop", "rival route", "sister fates"}


def test_an_order_by_brightness_is_doubted():
    adata = fitted(cells=np.outer(np.linspace(0, 1, 1_000), np.linspace(0.4, 1, 10)))
    assert kinds(adata) == {"brightness"}
    assert adata.obs[DOUBTED].all()


def test_an_order_by_sequencing_depth_is_doubted():
    rng = np.random.default_rng(0)
    depth = np.sort(rng.lognormal(0, 0.8, 600))
    adata = AnnData(rng.poisson(np.outer(depth, rng.lognormal(0, 1.3, 600))).astype(np.float32))
    tf.tl.pseudotime(adata, 0)
    tf.tl.lineages(adata)
    assert "brightness" in kinds(adata)


def test_an_end_that_was_left_out_is_listed(fork):
    adata = tf.tl.lineages(fork, {"Left": list(range(1_150, 1_200))}, copy=True)
    first = tf.get.links(adata, rejected_ends=True).iloc[0]
    assert "M4" in first["higher"]
    assert first["prominence"] > 0.75
    assert not kinds(adata)


def test_the_evidence_follows_a_new_name_and_survives_a_file(fork, tmp_path):
    adata = fork.copy()
    old = tf.get.links(adata)["lineage"][0]
    tf.tl.rename_lineages(adata, {old: "Renamed"})
    adata.write_h5ad(tmp_path / "cells.h5ad")
    read = anndata.read_h5ad(tmp_path / "cells.h5ad")
    pd.testing.assert_frame_equal(
        tf.get.links(read), tf.get.links(fork).replace(old, "Renamed"), check_dtype=False
    )
    assert list(tf.get.links(read, rejected_ends=True)) == list(tf.get.links(fork, rejected_ends=True))


def test_lineages_without_evidence_name_the_cure(fork):
    adata = fork.copy()
    del adata.uns["timeflow_lineages"]["links"]
    with pytest.raises(KeyError, match=r"Run tf\.tl\.lineages"):
        tf.get.links(adata)


def test_a_branch_that_is_gone_by_the_last_capture_is_a_transient_state(fork):
    adata, is_right = fork.copy(), fork.obs["part"] == "right"
    adata.obs["day"] = np.select([is_right, fork.obs["part"] == "left"], [1, 2], 0)
    tf.tl.lineages(adata)
    assert kinds(adata) == {"transient state"}
    assert flagged(adata, "right") > 0.7 > 0.2 > flagged(adata, "left")
    adata.obs["day"] = np.digitize(adata.obs["timeflow_pseudotime"], [0.3, 0.7])
    assert not kinds(tf.tl.lineages(adata, copy=True))
