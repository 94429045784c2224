"""Run the code of the README and the manual as it is printed, on small simulated files.

A page's blocks run in their order, in one folder and one namespace. Where the text says in words what
`adata` is, `GIVEN` makes it so. To save time, simulations are smaller than printed, and figures are not
rendered. Commands leave theirs out, which the tests of the reports draw.
"""

import re
import shlex
import shutil
from functools import cache, partial
from itertools import zip_longest
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from fcs_files import spillover_keyword, write_fcs
from manual import PAGES
from matplotlib.figure import Figure
from workspaces import population, sample, write_workspace

import timeflow as tf
from timeflow import report
from timeflow.cli import main
from timeflow.cli._main import _parser

# These wait for a person or need a cluster, so only their syntax and their options are checked.
# The lines for the pancreas run in test_pancreas.py.
NOT_RUN = re.compile(r"timeflow explore|tf\.explore\(|SLURMCluster|Ductal")
N_CELLS = 120
SMALLER = {"simulated_marrow": [800], "simulated_time_course": [60], "simulated_count_course": [200, 100]}


def marrow(n_cells=800, patient=0, n_lineages=4):
    """Simulate cells, with the markers that the manual names."""
    adata = tf.datasets.simulated_marrow(n_cells, n_lineages=n_lineages, patient=patient, rng=patient)
    adata.var = adata.var.rename(index={"CD235a": "CD3", "CD105": "CD4", "CD36": "CD8"})
    cd3 = adata.var_names == "CD3"
    adata.X[:, cd3] += 0.3 * (adata.X[:, cd3] > 0.4)  # It gets a peak of its own.
    adata.obs_names = [f"cell_{i}" for i in adata.obs["true_time"].rank().astype(int)]
    return adata


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Raw files of four donors and four patients, in all the places where the manual has some."""
    folder, dyes = tmp_path_factory.mktemp("files"), [f"B{500 + 10 * n}-A" for n in range(20)]
    matrix = np.eye(len(dyes)) + 0.05 * np.eye(len(dyes), k=1)
    names = [f"{who}{number}.fcs" for who in ("donor", "patient") for number in (1, 2, 3, 4)]
    for number, name in enumerate(names):
        cells, scatter = marrow(N_CELLS, number), np.random.default_rng(number).lognormal(11, 0.1, N_CELLS)
        signals = 150 * np.sinh(6 * cells.X) + 2_000 * (cells.var_names == "CD45")
        events = np.column_stack([scatter, signals @ matrix])
        panel = {"FSC-A": ""} | dict(zip(dyes, cells.var_names, strict=True))
        homes = [
            "study",
            "healthy" if "donor" in name else "patients",
            *["marrow", "next_month"] * (number < 2),
        ]
        for home in homes:
            (folder / home).mkdir(exist_ok=True)
            write_fcs(folder / home / name, events, panel, {"$SPILLOVER": spillover_keyword(dyes, matrix)})
    sheet = pd.DataFrame({"file": names, "diagnosis": np.repeat(["healthy", "MDS"], 4), "batch": [1, 2] * 4})
    sheet.to_csv(folder / "samples.csv", index=False)
    sheet[:2].to_csv(folder / "next_month.csv", index=False)
    gates = population("Singlets", {"FSC-A": (10_000, None)}, population("HSC", {dyes[0]: (4_000, None)}))
    write_workspace(folder / "analysis.wsp", *(sample(name, gates, events=N_CELLS) for name in names))
    return folder


def ordered(adata=None, terminals=None):
    adata = marrow() if adata is None else adata
    tf.tl.pseudotime(adata, "cell_1")
    tf.tl.lineages(adata, terminals=terminals)
    return adata


def ends(*names):
    return {name: {"stage": f"{fate} mature"} for name, fate in zip(names, ("B", "Monocyte"), strict=True)}


def trial(control="healthy"):
    adata = marrow(1_600, n_lineages=1)
    tf.tl.pseudotime(adata, "cell_1")
    sample = np.arange(adata.n_obs) % 16
    columns = {"sample": sample, "patient": sample // 2, "dose": sample // 4}
    for name, (level, labels) in {
        "diagnosis": (sample // 8, ["healthy", "MDS"]),
        "group": (sample // 8, [control, "drug"]),
        "visit": (sample % 2, ["week 0", "week 4"]),
    }.items():
        columns[name] = np.take(labels, level)
    adata.obs = adata.obs.assign(**columns)
    return adata


def cycle():
    angle, rng = np.linspace(0, 2 * np.pi, 400), np.random.default_rng(0)
    adata = sc.AnnData(np.cos(angle[:, None] + np.arange(4)) + rng.normal(0, 0.05, (400, 4)))
    adata.obs_names, adata.obs["phase"] = "cell_" + adata.obs_names, np.where(abs(angle - 2) < 0.5, "S", "G")
    return adata


def staged():
    adata, stages = (
        ordered(),
        ["HSC", "MPP", "CMP", "GMP", *(f"CD11b{own} Monocyte" for own in ("-", "mid", "hi"))],
    )
    adata.obs["stage"] = pd.qcut(adata.obs["true_time"], len(stages), stages)
    return adata


@cache
def worm(whole=tf.datasets.worm_embryo):
    """Keep a tenth of the genes, and those that the page names."""
    adata = whole()
    named = adata.var_names.isin(re.findall(r"\w+-\d+", str(PAGES["genes"])))
    return adata[:, named | (np.arange(adata.n_vars) % 10 == 0)].copy()


def with_trends():
    return tf.tl.trends(ordered(), copy=True)


# For each page, the cells of the blocks that hold some words.
GIVEN = {
    "cli": {"report.Section": with_trends},
    "cohorts": {"sample_key=": trial, '["group", "visit"]': lambda: trial("placebo")},
    "gallery": {"savefig": with_trends},
    "gating": {"!= NK": lambda: ordered(terminals=ends("NK", "T"))},
    "lineages": {
        "tf.pl.populations": ordered,
        "rename_lineages": lambda: ordered(terminals=ends("CD19+ CD20+", "CD33+ CD11b+")),
    },
    "milestones": {"loop=True": cycle},
    "trends": {"tf.tl.trends": ordered},
    "trust": {"stages =": staged},
}


def run(kind, code, names):
    if kind == "python":
        compiled = compile(code, "<the page>", "exec")
        if not NOT_RUN.search(code):
            exec(compiled, names)
    for line in re.findall(r"^\$ (timeflow .*)", code, re.MULTILINE):
        arguments = shlex.split(line, comments=True)[1:]
        assert _parser().parse_args(arguments) if NOT_RUN.search(line) else main(arguments) == 0
    plt.close("all")


def smaller(simulate, sizes, *asked, **options):
    return simulate(*map(min, zip_longest(sizes, asked, fillvalue=np.inf)), **options)


# The page on other packages runs in test_interop.py.
@pytest.mark.filterwarnings("ignore:zero-centering a sparse")
@pytest.mark.parametrize("page", [page for page in PAGES if page != "ecosystem"])
def test_the_code_runs(page, files, tmp_path, monkeypatch, request):
    blocks, names = PAGES[page], {"tf": tf}
    if re.search("thymus|_embryo", str(blocks)):
        request.getfixturevalue("data_dir")
    if ".wsp" in str(blocks):
        pytest.importorskip("flowkit", reason="needs FlowKit, the extra 'gates'")
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work"))
    monkeypatch.setattr(plt, "show", lambda: None)
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)
    monkeypatch.setattr(tf.datasets, "worm_embryo", lambda: worm().copy())
    for name, sizes in SMALLER.items():
        monkeypatch.setattr(tf.datasets, name, partial(smaller, getattr(tf.datasets, name), sizes))
    if page != "cli":  # It adds a figure to a report.
        monkeypatch.setattr(report.Section, "plot", lambda section, *_, **__: section)
    if page == "recipes":
        Path("printed.toml").write_text(dict(blocks)["toml"], encoding="utf-8")
        tf.Recipe.load("printed.toml").replace(rename={}).save("own.toml")  # These lineages have other names.
        assert main(["run", "study", "--recipe", "own.toml", "--out", "results"]) == 0
    elif page == "explorer":
        Path("results").mkdir()
        tf.Recipe(root="CD34 high, CD38 low").save("results/recipe.toml")
    for kind, code in blocks:
        for words, make in GIVEN.get(page, {}).items():
            if words in code:
                names["adata"] = make()
        if "counts.h5ad" in code:
            worm()[::4, ::3].copy().write_h5ad("counts.h5ad")
        run(kind, code, names)
