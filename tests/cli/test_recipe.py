"""Recipes repeat a run: on the same files, on new ones, and after a person has edited them."""

import dataclasses
import shutil
import tomllib

import numba
import numpy as np
import pandas as pd
import pytest
from fcs_files import write_fcs
from hypothesis import given, settings
from hypothesis import strategies as st
from workspaces import population, sample, write_workspace

import timeflow as tf
from timeflow.cli import main

TIME, LINEAGE = "timeflow_pseudotime", "timeflow_lineage"
ROOT = "CD34 high, CD38 low"


def write_study(folder, seed):
    """Two raw files of a simulated marrow with two lineages, whose stains have no names."""
    cells = tf.datasets.simulated_marrow(1_500 + 2 * seed, n_lineages=2, rng=seed)
    detectors = [f"FL{n}-A" for n in range(1, cells.n_vars + 1)]
    folder.mkdir()
    for name, part in zip("ab", np.split(150 * np.sinh(6 * cells.X), 2), strict=True):
        write_fcs(folder / f"{name}.fcs", part, dict.fromkeys(detectors, ""))
    return pd.DataFrame({"channel": detectors, "marker": cells.var_names})


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A folder with the files, and with the results of a run that made many choices."""
    folder = tmp_path_factory.mktemp("study")
    write_study(folder / "files", 0).to_csv(folder / "panel.csv", index=False)
    (folder / "sheet.csv").write_text("file,day,dose\na,1.10,0.5\nb,1.1,\n")
    choices = ["--root", ROOT, "--keep", "CD34 < 10^6", "--seed", "3", "--cofactor", "150"]
    named = ["--panel", folder / "panel.csv", "--sample-sheet", folder / "sheet.csv", "--stage-key", "day"]
    arguments = ["run", folder / "files", *choices, *named, "--figures", "svg", "--out", folder / "out"]
    assert main(list(map(str, arguments))) == 0
    for name in ("panel.csv", "sheet.csv"):
        (folder / name).unlink()  # The recipe holds them.
    return folder


@pytest.fixture(scope="module")
def first(study):
    return tf.read(study / "out" / "result.h5ad")


def test_python_repeats_a_run_bit_for_bit_on_one_thread(study, first):
    threads = numba.get_num_threads()
    numba.set_num_threads(1)
    try:
        again = tf.run(study / "files", study / "out")
    finally:
        numba.set_num_threads(threads)
    np.testing.assert_array_equal(again.X, first.X)
    pd.testing.assert_frame_equal(again.obs, first.obs, check_exact=True, check_categorical=False)
    pd.testing.assert_frame_equal(tf.get.trends(again), tf.get.trends(first), check_exact=True)


def test_the_command_repeats_a_run_and_its_recipe(timeflow, study, tmp_path):
    status, _, said = timeflow("run", study / "files", "--recipe", study / "out", "--out", tmp_path / "again")
    assert status == 0, said
    for name in ("cells.csv", "lineage_counts.csv", "recipe.toml", "fcs/a.fcs"):
        assert (tmp_path / "again" / name).read_bytes() == (study / "out" / name).read_bytes()


def test_edits_of_the_text_are_followed(study, first, tmp_path):
    old = tf.get.lineages(first)["lineage"][0]
    text = (study / "out" / "recipe.toml").read_text()
    text = text.replace(f'= "{old}"', '= "Mine"').replace('marker = "CD71"', 'marker = "TFRC"')
    (tmp_path / "recipe.toml").write_text(text)
    edited = tf.run(study / "files", tmp_path / "recipe.toml")
    assert "TFRC" in edited.var_names
    assert (edited.obs[LINEAGE] == "Mine").equals(first.obs[LINEAGE] == old)


def test_new_files_get_the_panel_and_the_names_but_not_the_labels(study, first, tmp_path, caplog):
    write_study(tmp_path / "new", 1)  # They have the names of the old ones.
    recipe = tf.Recipe.load(study / "out")
    with pytest.raises(ValueError, match="not the files of the recipe, which needs their day"):
        tf.run(tmp_path / "new", recipe)
    names = dict(zip(recipe.rename, ["One", "Two"], strict=True))
    new = tf.run(tmp_path / "new", recipe.replace(stage_key=None, rename=names))
    assert "do not get its labels" in caplog.text
    assert "day" not in new.obs
    assert list(new.var_names) == list(first.var_names)
    assert set(tf.get.lineages(new)["lineage"]) == {"One", "Two"}
    with pytest.raises(ValueError, match="names cells, but these are not the files"):
        tf.run(tmp_path / "new", recipe.replace(stage_key=None, root="a:5"))


def test_a_lineage_under_other_markers_inherits_its_name(study, first):
    recipe = tf.Recipe.load(study / "out")
    old = next(iter(recipe.rename))
    renamed = tf.run(study / "files", recipe.replace(rename={old.split()[0]: "Mine"}))
    assert (renamed.obs[LINEAGE] == "Mine").equals(first.obs[LINEAGE] == old)
    named = tf.run(study / "files", recipe.replace(rename={old.split()[0]: "Mine"}, terminals={"Own": old}))
    assert list(tf.get.lineages(named)["lineage"]) == ["Own"]


def test_gates_move_with_their_recipe_and_serve_new_files(study, tmp_path, caplog):
    pytest.importorskip("flowkit")
    gate = population("Dim", {"FL3-A": (None, 5_000)})
    (tmp_path / "here").mkdir()
    gates = write_workspace(tmp_path / "here" / "own.wsp", sample("a.fcs", gate, events=750))
    recipe = tf.Recipe.load(study / "out").replace(gates=gates, keep="Dim", stage_key=None, checksums=None)
    analysis = tf.recipe.Analysis(study / "files" / "a.fcs", recipe)
    analysis.read()
    analysis.prepare()
    analysis.completed.save(tmp_path / "here" / "recipe.toml")
    moved = shutil.move(tmp_path / "here", tmp_path / "there")

    write_study(tmp_path / "new", 1)
    (tmp_path / "new" / "a.fcs").unlink()
    later = tf.recipe.Analysis(tmp_path / "new", tf.Recipe.load(moved))
    later.read()
    n_dim = (later.adata.X[:, 2] < 5_000).sum()
    later.prepare()
    assert 0 < later.adata.n_obs == n_dim < 750
    assert "get the gates of a" in caplog.text


def test_one_command_zooms_into_a_lineage(timeflow, study, first, tmp_path):
    name = tf.get.lineages(first)["lineage"][0]
    status, _, said = timeflow("run", study / "out", "--keep", f"lineage = {name}", "--out", tmp_path / "one")
    assert (status, "outdated" in said) == (0, False), said
    zoomed, on_it = tf.read(tmp_path / "one" / "result.h5ad"), first.obsm["timeflow_branch_masks"][name]
    assert list(zoomed.obs_names) == list(first.obs_names[on_it])
    assert zoomed.obs[TIME].corr(first.obs[TIME], method="spearman") > 0.95
    copy = tf.read(tmp_path / "one" / "fcs" / "a.fcs")
    assert copy.n_obs == 750
    times = copy.obs.filter(like="pseudotime").iloc[:, -1]
    np.testing.assert_allclose(times[times <= 1], zoomed.obs[TIME][zoomed.obs["sample"] == "a"], atol=1e-6)


def test_counts_figures_and_methods(study, first):
    counts = pd.read_csv(study / "out" / "lineage_counts.csv", index_col="sample")
    plain = pd.crosstab(first.obs["sample"], first.obs[LINEAGE])
    assert counts[list(plain)].to_numpy().tolist() == plain.to_numpy().tolist()
    assert counts.pop("cells").equals(counts.sum(axis=1))
    page, figures = (study / "out" / "report.html").read_text(), list(study.glob("out/figures/*.svg"))
    assert len(figures) == page.count("<img")
    assert any(">CD34<" in path.read_text() for path in figures)
    for fact in (
        "1,500 events from 2 files",
        "a cofactor of 150",
        f"chosen as “{ROOT}”",
        f"sc-timeflow {tf.__version__}",
    ):
        assert fact in page


def test_a_time_course_has_a_recipe_too(timeflow, tmp_path):
    tf.io.write_h5ad(tf.datasets.simulated_time_course(), tmp_path / "course.h5ad")
    choices = ["--capture-key", "hour", "--inference", "variational", "--n-lineages", "1"]
    assert timeflow("delorean", tmp_path / "course.h5ad", *choices, "--out", tmp_path / "out")[0] == 0
    times = tf.read(tmp_path / "out" / "result.h5ad").obs["delorean_pseudotime"]
    assert tf.run(tmp_path / "course.h5ad", tmp_path / "out").obs["delorean_pseudotime"].equals(times)
    status, _, said = timeflow("run", tmp_path / "course.h5ad", "--recipe", tmp_path / "out", "--out", "x")
    assert (status, "timeflow delorean" in said) == (1, True)


TEXT = st.text(st.characters(codec="utf-8"))


@settings(derandomize=True, max_examples=40, deadline=None)
@given(TEXT, st.dictionaries(TEXT, st.lists(TEXT)), st.floats(allow_nan=False))
def test_any_text_stays_text(tmp_path_factory, root, milestones, cofactor):
    recipe = tf.Recipe(root=root, milestones=milestones, cofactor={root: cofactor}, panel=[{root: root}])
    recipe.save(path := tmp_path_factory.getbasetemp() / "any.toml", overwrite=True)
    assert tf.Recipe.load(path) == recipe


def test_each_example_in_the_text_is_a_valid_choice(tmp_path):
    names = {choice.name for choice in dataclasses.fields(tf.Recipe)}
    lines = (tf.Recipe().text() + tf.Recipe(capture_key="hour").text()).splitlines()
    examples = {line[2:] for line in lines if line[2:].partition(" = ")[0] in names}
    assert len(examples) > 35
    for example in examples:
        needed = {"batch_key": "day", "stage_key": "stage"}.items()
        others = [f'{key} = "{value}"' for key, value in needed if key not in tomllib.loads(example)]
        (tmp_path / "recipe.toml").write_text("\n".join(["version = 1", example, *others]))
        assert tomllib.loads(example).keys() <= tf.Recipe.load(tmp_path).choices.keys()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('root = "HSC"', "version is missing"),
        ("version = 2", "Upgrade timeflow"),
        ("version = 1\nroot = “HSC”", "straight quotes"),
        ('version = 1\nroots = "HSC"', "no choice 'roots'.*'root'"),
        ('version = 1\nseed = "three"', "seed is not understood.*seed = 1"),
        ('version = 1\nmilestones = ["CD10 high"]', r"milestones = \{B = \["),
        ('version = 1\nroot = "a"\n[ordering]\nRoot = "b"', "root twice"),
        ('version = 1\nanchors = "kind=control"', "need batch_key"),
        ("version = 1\nroot = " + "[" * 5_000, "not TOML"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_recipe_is_explained(tmp_path, text, message):
    (tmp_path / "recipe.toml").write_text(text, encoding="utf-8")
    with pytest.raises(ValueError, match=f"recipe.toml.*{message}"):
        tf.Recipe.load(tmp_path)
