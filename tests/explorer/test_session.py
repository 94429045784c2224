"""What the buttons do to a recipe, and that a run repeats it."""

import numpy as np
import pandas as pd
import pytest

import timeflow as tf
from timeflow.explorer import _edits as edits
from timeflow.explorer._scene import MAP, Selection
from timeflow.ordering.paths import results
from timeflow.pl import views

TIME, ROOT = "timeflow_pseudotime", "CD34 high, CD38 low"


@pytest.fixture
def explore(tmp_path, request):
    def start(cells, **choices):
        explorer = tf.explore(cells, out=tmp_path / "out", browser=False, block=False, **choices)
        request.addfinalizer(explorer.close)
        explorer._session.settled()
        return explorer, explorer._session

    return start


def done(session, edit):
    session.change(edit)
    scene = session.settled()
    assert session.refusal == ""
    return scene


def test_each_change_is_repeated_by_a_run_and_repeats_no_work(explore, tubes, monkeypatch):
    calls = []
    for owner, name in ((results, "nearest_neighbors"), (tf.tl, "density")):
        work = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *a, n=name, work=work, **k: (calls.append(n), work(*a, **k))[1]
        )
    raw = tf.read(tubes)
    explorer, session = explore(raw)
    scene = session.settled()
    scene = done(session, edits.keep(scene.select("sample = a, FSC-A > 80000"), drop=True))
    scene = done(session, edits.root(scene.select("CD34 > 5000")))
    # On the map there are no units, so the root becomes a list of cells.
    axes, early = scene.axes(MAP, session.view), scene.adata.obs[TIME] < 0.05
    ranges = [np.quantile(own.values[early], [0.1, 0.9]) for own in axes]
    scene = done(session, edits.root(scene.in_box(axes, ranges, worded=False)))
    assert "kept as a list" in session.news
    first, second = scene.lineages
    # Nor can a run know a lineage before it has ordered the cells.
    late = scene.select(f"timeflow_lineage = {first}, {TIME} > 0.6")
    scene = done(session, edits.guide(late, first, is_end=False))
    scene = done(session, edits.rename(second, "Other"))
    assert scene.lineages == [first, "Other"]
    assert calls == ["density", "nearest_neighbors"]
    assert "timeflow_pp" not in raw.uns

    recipe = explorer.recipe
    assert recipe.keep == "not (sample = a, FSC-A > 80000)"
    assert list(recipe.picked) == [recipe.root, *recipe.milestones[first]]
    again = tf.run(raw, recipe)
    for column in (TIME, "timeflow_lineage"):
        pd.testing.assert_series_equal(again.obs[column], explorer.adata.obs[column], check_exact=True)
    with pytest.raises(ValueError, match="were picked in other files"):
        tf.run(raw[::-1], recipe)

    assert done(session, edits.drop_lineage("Other")).lineages == [first]
    session.go(-1)
    assert session.settled().lineages == [first, "Other"]


def test_saving_spares_what_is_not_its_own(explore, tmp_path):
    cells = tf.datasets.simulated_marrow(400, n_lineages=1)
    _, session = explore(cells)
    session.save(overwrite=False)
    session.settled()
    assert "no root yet" in session.refusal
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "cells.csv").write_text("mine")
    done(session, edits.root(session.settled().select(ROOT)))
    session.save(overwrite=True)
    session.settled()
    assert "cells.csv is in the way" in session.refusal
    assert session.has_unsaved_changes
    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == ["mine"]


def test_ordered_cells_show_as_they_are_and_keep_their_root(explore):
    cells = tf.datasets.simulated_marrow(600, n_lineages=1)
    tf.tl.pseudotime(cells, root=ROOT)
    tf.tl.lineages(cells)
    explorer, session = explore(cells)
    assert explorer.adata.obs[TIME].equals(cells.obs[TIME])
    scene = done(session, edits.guide(Selection(session.scene, "true_time > 0.9", None), "X", is_end=False))
    assert (scene.lineages, list(scene.adata.uns["timeflow"]["roots"])) == (
        ["X"],
        [*cells.uns["timeflow"]["roots"]],
    )


def test_a_time_course_opens(explore):
    course = tf.datasets.simulated_time_course()
    explorer, session = explore(course, capture_key="hour", inference="variational", n_lineages=1)
    scene = session.settled()
    profile = tf.get.profiles(explorer.adata, "gene_3")["mean"]
    np.testing.assert_allclose(scene.curves("gene_3")["mean"], profile)
    assert len(scene.samples.names) == course.obs["hour"].nunique()
    assert done(session, edits.keep(scene.select("hour > 0"))).adata.n_obs == (course.obs["hour"] > 0).sum()


def test_thinning_leaves_out_no_spot_and_favours_no_sample():
    x, y = np.random.default_rng(0).normal(size=(2, 100_000))
    x[0] = 9
    rows = views.thinned(x, y, ((-10, 10), (-10, 10)), np.arange(len(x)))
    spots = pd.Series(np.floor((x + 10) * 7) * 140 + np.floor((y + 10) * 7))
    assert sorted(spots[rows]) == sorted(spots.unique())
    assert (rows < 50_000).mean() == pytest.approx(0.5, abs=0.03)
