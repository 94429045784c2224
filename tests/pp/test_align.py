import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.stats import mannwhitneyu, spearmanr, wasserstein_distance
from staining import blood, error, failed_stain, joined, line, marrow, stained

import timeflow as tf

UNALIGNED = "timeflow_unaligned"


def two_batches():
    return joined({"a": marrow(0), "b": stained(marrow(1))})


def left(adata, cells=slice(None)):
    return error(adata[cells].X, adata[cells].layers["truth"])


def without(adata, lineage):
    return adata[adata.obs["lineage"] != lineage].copy()


def test_batches_meet_at_their_average_and_the_measured_values_are_kept():
    adata = two_batches()
    measured = adata.X.copy()
    assert tf.pp.align(adata) is None
    halfway = (stained(anndata.AnnData(adata.layers["truth"])).X + adata.layers["truth"]) / 2
    assert error(adata.X, halfway) < 0.005
    np.testing.assert_array_equal(adata.layers[UNALIGNED], measured)


def test_a_target_stays_as_it_is_and_so_do_other_markers():
    adata = two_batches()
    aligned = tf.pp.align(adata, target="a", markers=adata.var_names[:0:-1], copy=True)
    np.testing.assert_array_equal(aligned.X[:2_000], adata.X[:2_000])
    np.testing.assert_array_equal(aligned.X[:, 0], adata.X[:, 0])
    assert left(aligned[:, 1:]) < 0.005 < 0.04 < left(adata[:, 1:])


def test_batches_that_each_lack_a_lineage_are_aligned():
    parts = {
        name: stained(without(marrow(i), name), i) for i, name in enumerate(["Neutrophil", "Erythroid"], 1)
    }
    adata = joined({"a": without(marrow(0), "Monocyte"), **parts})
    tf.pp.align(adata, target="a")
    assert left(adata) < 0.008


def test_the_order_of_cells_and_a_sparse_matrix_change_nothing():
    adata = two_batches()
    other = adata[::-1].copy()
    other.X = sparse.csr_matrix(other.X)
    np.testing.assert_array_equal(tf.pp.align(other, copy=True).X[::-1], tf.pp.align(adata, copy=True).X)


def ill(adata):
    adata.X[:, 0] += 0.15
    adata.layers["truth"] = adata.X.copy()
    adata.obs["diagnosis"] = "ill"
    return adata


def test_a_protected_condition_stays_even_in_a_chain_of_batches():
    healthy = {"diagnosis": "healthy"}
    mixed = joined([marrow(1, 1_000, **healthy), ill(marrow(2))], "part")
    adata = joined({"a": marrow(0, **healthy), "b": stained(mixed, 1), "c": stained(ill(marrow(3)), 2)})
    assert left(tf.pp.align(adata, protect="diagnosis", target="a", copy=True)) < 0.01
    assert left(tf.pp.align(adata, target="a", copy=True)[:, 0]) > 0.08


def test_batches_within_conditions_are_aligned_within_them(caplog):
    parts = [marrow(0, diagnosis="healthy"), marrow(1, diagnosis="healthy"), ill(marrow(2)), ill(marrow(3))]
    for part, shift in zip(parts, [0.05, -0.05, 0.05, -0.05], strict=True):
        part.X += shift
    adata = joined(parts)
    tf.pp.align(adata, protect=["diagnosis"])
    assert left(adata) < 0.005
    assert "2 sets that share no condition" in caplog.text
    with pytest.raises(ValueError, match=r"cannot be told from the condition.*anchors="):
        tf.pp.align(joined(parts[1:3]), protect="diagnosis")


def anchored():
    """In the second batch, only the erythroid cells have lost some CD34, and the patient is ill."""
    first = joined([marrow(0, 4_000, kind="control"), marrow(1, kind="patient")], "part")
    second = joined([marrow(2, 4_000, kind="control"), ill(marrow(3, kind="patient"))], "part")
    second.X[:, 1] -= 0.1 * (second.obs["stage"] == "Erythroid mature").to_numpy()
    return joined({"a": first, "b": stained(second)})


def test_anchors_correct_each_population_and_keep_the_condition():
    adata = anchored()
    tf.pp.align(adata, anchors={"kind": "control"}, target="a")
    patient = (adata.obs["batch"] == "b") & (adata.obs["kind"] == "patient")
    erythroid = patient & (adata.obs["stage"] == "Erythroid mature")
    assert left(adata, patient) < 0.012
    assert (
        abs(np.mean(adata.X - adata.layers["truth"], axis=0, where=erythroid.to_numpy()[:, None])[1]) < 0.03
    )
    np.testing.assert_array_equal(adata.X[:6_000], adata.layers["truth"][:6_000])


def test_anchors_are_set_aside_but_still_drawn_and_choose_no_new_cells():
    raw = anchored()
    adata = tf.pp.align(raw, anchors={"kind": "control"}, remove_anchors=True, copy=True)
    kept = tf.pp.align(raw, anchors={"kind": "control"}, copy=True)
    np.testing.assert_array_equal(kept.obs["timeflow_anchor"], raw.obs["kind"] == "control")
    assert set(adata.obs["kind"]) == {"patient"}
    np.testing.assert_array_equal(adata.X, kept[adata.obs_names].X)
    np.testing.assert_array_equal(tf.pp.align(adata, anchors={"kind": "control"}, copy=True).X, adata.X)
    np.testing.assert_allclose(tf.pp.replay(raw, adata).X, kept.X, atol=1e-6)
    before, after = (
        np.abs(np.subtract(*(line.get_ydata() for line in panel.lines if line.get_ydata().min() < 0))).sum()
        for panel in tf.pl.batches(adata[:, 1:], "CD38", show=False)
    )
    assert after < before / 2


def test_anchors_that_are_all_the_cells_stay():
    adata = two_batches()
    tf.pp.align(adata, anchors=np.ones(4_000, bool), remove_anchors=True)
    assert adata.n_obs == 4_000


def test_anchors_give_no_root_no_healthy_range_and_no_samples():
    adata = tf.datasets.simulated_marrow(3_000, n_lineages=1)
    sample = np.arange(3_000) % 6
    adata.obs["sample"], adata.obs["batch"] = sample.astype(str), (sample % 2).astype(str)
    adata.obs["group"] = np.array(["anchor", "healthy", "ill"])[sample // 2]
    tf.pp.align(adata, anchors={"group": "anchor"})
    tf.tl.pseudotime(adata, root={"stage": "HSC"})
    assert set(adata.obs["group"].loc[adata.uns["timeflow"]["roots"]]) == {"healthy", "ill"}
    assert tf.Reference.from_adata(adata).samples == ["2", "3", "4", "5"]
    tf.tl.compare(adata, "sample", "group")
    assert tf.get.compare(adata, "contrasts")["contrast"].tolist() == ["ill"]


@pytest.mark.parametrize("options", [{}, {"anchors": {"kind": "control"}}, {"target": "2"}])
@pytest.mark.parametrize("gain", [0, 0.01])
def test_a_failed_stain_is_named_and_drags_no_other_batch(gain, options):
    adata = blood(3, 2_000)
    adata.X[adata.obs["batch"] == "0", 2] *= 1.15
    adata.X[adata.obs["batch"] == "2", 0] *= 1.15
    failed = (adata.obs["batch"] == "2").to_numpy()
    adata.X[failed, 2] = failed_stain(adata.X[failed, 2], gain)
    adata.obs["kind"] = np.resize(["control", "case"], adata.n_obs)
    aligned = tf.pp.align(adata, copy=True, **options)
    (doubt,) = tf.get.doubts(aligned).itertuples()
    assert "'CD8' seems to have failed in batch '2'" in doubt.message
    levels = aligned.to_df()[aligned.obs["type"] == 1].groupby(aligned.obs["batch"], observed=True).median()
    np.testing.assert_allclose(levels["CD8"][:2], 3.88 * 1.075, atol=0.1)
    others = tf.pp.align(adata[:, adata.var_names != "CD8"].copy(), copy=True, **options)
    np.testing.assert_allclose(aligned[:, others.var_names].X, others.X, atol=0.05)
    own = aligned[aligned.obs["batch"] == "2", "CD8"]
    np.testing.assert_array_equal(own.X, own.layers[UNALIGNED])
    assert list(aligned.var.query("role != 'type'").index) == ["CD8"]


def test_a_batch_that_lacks_the_positive_cells_has_no_failed_stain():
    adata = blood(3, 2_000)
    adata = adata[(adata.obs["batch"] != "2") | (adata.obs["type"] != 1)].copy()
    assert tf.get.doubts(tf.pp.align(adata, copy=True)).empty


@pytest.mark.parametrize("scale_first", [False, True])
def test_the_step_is_replayed_after_a_round_trip(tmp_path, scale_first):
    raw = anchored()
    adata = tf.pp.scale(raw, copy=True) if scale_first else raw.copy()
    tf.pp.align(adata, anchors={"kind": "control"})
    tf.pp.scale(adata)
    adata.write_h5ad(tmp_path / "cells.h5ad")
    source = anndata.read_h5ad(tmp_path / "cells.h5ad")
    np.testing.assert_allclose(tf.pp.replay(raw[::3, ::-1], source).X, adata.X[::3], atol=1e-6)
    np.testing.assert_array_equal(tf.pp.replay(adata, source).X, adata.X)
    assert error(tf.pp.replay(raw, source, markers=raw.var_names[2:]).X, adata.X[:, 2:]) < 0.01


def test_a_reference_of_aligned_cells_places_known_and_new_batches(tmp_path):
    adata = two_batches()
    tf.pp.align(adata)
    tf.pp.scale(adata)
    tf.tl.pseudotime(adata, {"stage": "HSC"}, weights="euclidean")
    tf.Reference.from_adata(adata).save(tmp_path / "cells.tfref")
    reference = tf.Reference.load(tmp_path / "cells.tfref")
    known, new = stained(marrow(2, batch="b")), stained(marrow(3), 1)
    for cells in (known, new):
        tf.tl.project(cells, reference)
        assert cells.obs["timeflow_novel"].mean() < 0.05
        assert cells.obs["timeflow_pseudotime"].corr(cells.obs["true_time"]) > 0.9


def test_nothing_happens_twice_or_to_one_batch(caplog):
    adata = tf.pp.align(two_batches(), copy=True)
    np.testing.assert_array_equal(tf.pp.align(adata, copy=True).X, adata.X)
    for other in ({"protect": "lineage"}, {"target": "a"}, {"markers": "CD34"}):
        with pytest.raises(ValueError, match="aligned already"):
            tf.pp.align(adata, **other)
    single = marrow(0, batch=1)
    assert not tf.pp.align(single, copy=True).uns.get("timeflow_pp")
    assert "only one batch" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_key": "bach"}, "no 'bach'.*batch"),
        ({"batch_key": "lineage"}, "cells have no batch"),
        ({"batch_key": "true_time"}, "the limit is 500"),
        ({"batch_key": "stage"}, "cells, and aligning takes 200"),
        ({"protect": "true_time"}, "more than 100 conditions"),
        ({"target": "c"}, "no batch 'c'"),
        ({"anchors": {"batch": "a"}}, "Batch 'b' has 0 anchor cells"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(options, message):
    adata = two_batches()
    with pytest.raises((ValueError, KeyError), match=message):
        tf.pp.align(adata, **options)
    np.testing.assert_array_equal(adata.X, two_batches().X)
    assert UNALIGNED not in adata.layers


def test_a_marker_that_one_batch_lacks_is_refused_and_one_that_all_lack_stays():
    adata = two_batches()
    adata.X[2_000:, 0] = 0
    with pytest.raises(ValueError, match="'CD34' is the same in all cells of batch 'b'"):
        tf.pp.align(adata)
    adata.X[:, 0] = 0
    assert not tf.pp.align(adata, copy=True).X[:, 0].any()


def test_different_populations_are_not_moved_on_to_each_other():
    adata = marrow(0, 6_000)
    adata = adata[adata.obs["stage"].isin(["Neutrophil mature", "Erythroid mature"])].copy()
    with pytest.raises(ValueError, match="too few like cells"):
        tf.pp.align(adata, "stage")


def test_a_shifted_line_becomes_one_lineage():
    adata = joined([line(0), line(1, shift=0.12)], "sample")
    tf.pp.align(adata, "sample")
    tf.tl.pseudotime(adata, {"A": "low", "B": "high"}, weights="euclidean")
    tf.tl.lineages(adata)
    assert adata.obsm["timeflow_fate_probabilities"].shape[1] == 1
    for _, cells in adata.obs.groupby("sample", observed=True):
        assert spearmanr(cells["timeflow_pseudotime"], cells["true_time"])[0] > 0.95


@pytest.mark.parametrize("lacking", [None, "Monocyte"])
def test_pseudotime_cannot_tell_the_halves_of_real_marrow(data_dir, lacking):
    markers = ["CD45", "CD45RA", "CD19", "CD11b", "CD4", "CD8", "CD34", "CD20", "CD33", "CD123", "CD38"]
    markers += ["CD90", "110_114-CD3"]
    files = [path for path in (data_dir / "marrow_fcs").iterdir() if not path.stem.endswith(" T")]
    adata = tf.read(sorted(files), markers=markers)[::3].copy()
    adata.obs["batch"] = second = np.arange(adata.n_obs) % 2 == 1
    adata.X[second] *= np.array([2, 2, 2, 0.5, 1, 1, 1, 2, 0.5, 1, 1, 1, 1], np.float32)
    if lacking:
        adata = adata[~(second & adata.obs["sample"].str.contains(lacking).to_numpy())].copy()
    tf.pp.transform(adata)

    def auc(cells):
        tf.pp.scale(cells)
        tf.tl.pseudotime(cells, {"sample": "HSC"}, weights="euclidean", check_input=False)
        mature = cells.obs[cells.obs["sample"] == "Mature CD38lo B"]
        one, other = (times for _, times in mature.groupby("batch")["timeflow_pseudotime"])
        return 0.5 + abs(mannwhitneyu(one, other).statistic / (len(one) * len(other)) - 0.5)

    assert auc(tf.pp.align(adata, copy=True)) < 0.55
    assert auc(adata) > 0.7


def test_real_batches_come_together_and_volunteers_stay_apart(data_dir):
    adata = tf.pp.transform(tf.read(data_dir / "batches"), copy=True)
    names = adata.obs["sample"].astype(str)
    adata.obs["batch"], adata.obs["volunteer"] = names.str.split("_").str[1], names.str[-1]

    def distances(values):
        files = [values[names == name] for name in sorted(set(names))]
        between = [
            np.mean([wasserstein_distance(*pair) for pair in zip(files[i].T, files[j].T, strict=True)])
            for i, j in [(1, 3), (1, 5), (3, 5), (0, 1), (2, 3), (4, 5)]
        ]
        return np.mean(between[:3]), np.mean(between[3:])

    batches, volunteers = distances(adata.X)
    for options in ({"anchors": {"volunteer": "1"}}, {"protect": "volunteer"}):
        after = distances(tf.pp.align(adata, copy=True, **options).X)
        assert after[0] < 0.65 * batches
        assert after[1] == pytest.approx(volunteers, rel=0.03)


def test_a_real_infection_survives_batches_that_it_partly_coincides_with(data_dir):
    adata = tf.read(data_dir / "cohort")[::4].copy()
    adata.obs["infected"] = adata.obs["sample"].str.contains("WNV")
    adata.obs["batch"] = adata.obs["sample"].str.contains("Mock [12]|PBS [1-4]")
    effects = {"true": adata.to_df().groupby(adata.obs["infected"]).mean().diff().iloc[1]}
    adata.X[adata.obs["batch"].to_numpy()] += 60
    tf.pp.align(adata, protect="infected")
    effects["found"] = adata.to_df().groupby(adata.obs["infected"]).mean().diff().iloc[1]
    table = pd.DataFrame(effects).loc[["PECy7.CD80", "BV711.SCA.1"]]
    np.testing.assert_allclose(table["found"], table["true"], rtol=0.1)


def test_new_cells_may_have_had_their_own_alignment():
    source = tf.pp.scale(tf.pp.align(two_batches(), copy=True), copy=True)
    new = tf.pp.align(joined({"c": marrow(2), "d": stained(marrow(3), 1)}), copy=True)
    only_scaled = tf.pp.replay(anndata.AnnData(new.X, var=new.var), source)
    np.testing.assert_array_equal(tf.pp.replay(new, source).X, only_scaled.X)
    assert tf.pp.replay(new, tf.pp.scale(marrow(0), copy=True)).uns["timeflow_pp"]["order"] == [
        "align",
        "scale",
    ]
    only_scaled.obs["batch"] = "a"
    with pytest.raises(ValueError, match="scaled without the source's alignment"):
        tf.pp.replay(only_scaled, source)
