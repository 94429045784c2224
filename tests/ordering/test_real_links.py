"""Real cells that mislead a tree: it must be right, or doubted."""

import anndata
import numpy as np

import timeflow as tf

TIME, DOUBTED, MASKS = "timeflow_pseudotime", "timeflow_doubted", "timeflow_branch_masks"


def fitted(adata, root, **guides):
    tf.tl.pseudotime(adata, root, **guides)
    tf.tl.lineages(adata)
    return tf.get.doubts(adata)


def test_an_impure_gate_between_stem_cells_and_b_cells_is_a_rival_route_that_one_milestone_settles(data_dir):
    task = anndata.read_h5ad(data_dir / "ordering" / "marrow_b.h5ad")
    extra = anndata.concat([task[task.obs["stage"] == "Immature B"]] * 3, index_unique="-")
    extra.X += np.random.default_rng(0).normal(0, 0.05, extra.shape).astype(np.float32)
    adata = anndata.concat([task, extra])
    stage = adata.obs["stage"]

    assert "rival route" in set(fitted(adata, task.uns["root"])["kind"])
    assert (adata.obs[DOUBTED].groupby(stage, observed=True).mean()[["Immature B", "Pre-B I"]] > 0.5).all()

    fitted(adata, task.uns["root"], milestones=[{"stage": "Pre-B II"}, {"stage": "Mature CD38lo B"}])
    time = adata.obs[TIME]
    assert time[stage == "Pre-B II"].quantile(0.75) < time[stage == "Mature CD38lo B"].quantile(0.25)


def test_cd8_cells_do_not_turn_into_cd4_cells_without_a_doubt(data_dir):
    folder = data_dir / "activation"
    adata = tf.read(sorted(folder.glob("*.fcs")), panel=folder / "panel.csv")
    tf.pp.compensate(adata)
    tf.pp.clean(adata)
    tf.pp.gate(adata, keep="Va2 > 3300")
    cd4, cd8 = map(adata.to_df().eval, ["CD4 > 1000 and CD8 < 500", "CD8 > 1000 and CD4 < 500"])
    tf.pp.transform(adata)
    tf.pp.scale(adata)
    doubts = fitted(adata, "CD69 low, CD44 low")
    assert doubts.query("kind == 'sister fates'")["message"].str.contains("more CD4").any()
    assert adata.obs[DOUBTED][cd4].mean() > 0.9
    assert adata.obs[DOUBTED][cd8].mean() < 0.1


def test_epsilon_cells_are_parted_from_alpha_cells(pancreas):
    assert {"Alpha", "Epsilon"} <= set(pancreas.obs["clusters"][tf.get.lineages(pancreas)["cell"]])


def test_a_named_end_that_takes_in_its_sister_is_doubted(pancreas):
    adata = tf.tl.lineages(pancreas, {"clusters": ["Epsilon"]}, copy=True)
    (message,) = tf.get.doubts(adata).query("kind == 'sister fates'")["message"]
    assert "Gcg" in message
    assert adata.obs[DOUBTED].groupby(adata.obs["clusters"], observed=True).mean()["Ductal"] == 0


def test_naming_all_fates_parts_them(pancreas):
    fates = ["Alpha", "Beta", "Delta", "Epsilon"]
    adata = tf.tl.lineages(pancreas, {"clusters": fates}, copy=True)
    shares = adata.obsm["timeflow_branch_masks"].groupby(adata.obs["clusters"], observed=True).mean()
    np.testing.assert_array_equal(shares.loc[fates] > 0.5, np.eye(4))
    assert (tf.get.lineages(adata)["support"][:3] > 0.5).all()


def test_one_named_lineage_leaves_the_other_sure_ones(pancreas):
    milestones = {"Epsilon": [{"clusters": "Ngn3 high EP"}, {"clusters": "Epsilon"}]}
    adata = tf.tl.pseudotime(pancreas, {"clusters": "Ductal"}, milestones=milestones, copy=True)
    tf.tl.lineages(adata)
    assert {"Alpha", "Beta", "Delta", "Epsilon"} <= set(adata.obs["clusters"][tf.get.lineages(adata)["cell"]])


def test_the_mesoderm_of_day_6_is_no_fate_beside_heart_muscle(data_dir):
    adata = anndata.read_h5ad(data_dir / "courses" / "cardiomyocyte.h5ad")
    doubts = fitted(adata, "time == 0").query("kind == 'transient state'")
    lineages = adata.obs["timeflow_lineage"].groupby(adata.obs["time"]).agg(lambda own: own.mode()[0])
    assert lineages[6] in {"shared", *doubts["lineage"]}
    assert lineages[60] not in set(doubts["lineage"])
