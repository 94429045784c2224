"""Measure tf.tl.compare. Name any of: nulls, designs, power, doses, healthy, replayed, mice.

Each sample is projected once, and a run draws its samples from those. `nulls` takes about a quarter of an
hour. With --cache FOLDER the projections are kept for the next call.
"""

import argparse
import pickle
from dataclasses import replace
from functools import cache, wraps
from itertools import product
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
from scipy import stats
from tasks import data_folder, ordering_tasks

import timeflow as tf
from timeflow.data.design import Design
from timeflow.reference.summaries import summaries_to_adata, summarise_cells
from timeflow.stats.cohorts.contrasts import most_precise, strata
from timeflow.stats.cohorts.inference import compare_measures
from timeflow.stats.cohorts.least_squares import DesignMatrix, Layout
from timeflow.stats.cohorts.questions import Question
from timeflow.trajectory.lineages import projected_weights
from timeflow.trajectory.summary import N_BINS, Summary, summarise

TIME, BLOCKED = "timeflow_pseudotime", "Neutrophil intermediate"
SIZES, N_PATIENTS = (400, 1_000, 2_500, 6_000, 16_000), 120
DESIGNS = ((6, 6), (3, 9), (3, 3), (1, 12))
GATES = {"marrow": "Mature CD38mid B", "simulated": BLOCKED}
BATCH_SHIFT = (
    0.04  # The standard deviation of a batch's shift of each marker: four times that of a patient's.
)


def kept(compute):
    @cache
    @wraps(compute)
    def cached(*arguments):
        path = options.cache and options.cache / f"{compute.__name__}{list(arguments)}.pickle"
        if path and path.exists():
            return pickle.loads(path.read_bytes())
        result = compute(*arguments)
        if path:
            path.write_bytes(pickle.dumps(result))
        return result

    return cached


def summary_of(cells, reference):
    tf.tl.project(cells, reference)
    return summarise_cells(cells, Design(cells).samples(None), TIME).summary


@kept
def ordered(source):
    """Give the cells of a reference, and for real marrow the others, to deal samples from."""
    if source == "marrow":
        ((_, marrow),) = ordering_tasks(["marrow"])
        first = (np.arange(marrow.n_obs) % 4 == 0) | (marrow.obs_names == marrow.uns["root"])
        cells, root, rest = marrow[first].copy(), marrow.uns["root"], marrow[~first].copy()
    else:
        donors = {f"H{i}": tf.datasets.simulated_marrow(3_000, patient=1_000 + i, rng=i) for i in range(8)}
        cells, root, rest = anndata.concat(donors, label="sample", index_unique=":"), {"stage": "HSC"}, None
    tf.tl.pseudotime(cells, root)
    tf.tl.lineages(cells)
    return cells, rest


@cache
def reference(source):
    return tf.Reference.from_adata(ordered(source)[0])


@kept
def pool(source, n_cells):
    """Project samples that differ in nothing but chance, or as simulated patients do."""
    rng, marrow = np.random.default_rng(n_cells), ordered(source)[1]

    def sample(number):
        if marrow is None:
            return tf.datasets.simulated_marrow(n_cells, patient=1 + number, rng=rng)
        values = marrow.X[rng.integers(marrow.n_obs, size=n_cells)]
        return anndata.AnnData(np.array(values), var=marrow.var[[]])

    return Summary.stack([summary_of(sample(number), reference(source)) for number in range(N_PATIENTS)])


def varied(summary, spread, shifts, rng, shared=slice(None)):
    """Add `spread` times a simulated patient's own staining and mix of stages, and the `shifts`.

    Samples with the same number in `shared` get the same.
    """
    shifts = shifts + 0.01 * spread[:, None] * rng.normal(size=(len(spread), len(summary.markers)))[shared]
    waves = np.cos(np.pi * np.outer(np.arange(1, 5), (np.arange(N_BINS) + 0.5) / N_BINS))
    factor = np.exp(0.1 * spread[:, None] * rng.normal(size=(len(spread), 4))[shared] @ waves)[:, None]
    factor /= np.average(factor, axis=2, weights=summary.counts[:, :1], keepdims=True)
    return replace(
        summary,
        counts=summary.counts * factor,
        squared_weights=summary.squared_weights * factor**2,
        totals=(summary.totals + summary.counts[..., None] * shifts[:, None, None]) * factor[..., None],
        scatter=summary.scatter * factor[..., None],
    )


def null_run(source, n_cases, n_controls, cells, trouble, rng):
    is_case = np.arange(n_cases + n_controls) < n_cases
    sizes = {
        "equal": np.full(len(is_case), 6_000),
        "mixed": rng.choice(SIZES, len(is_case)),
        "few in cases": np.where(is_case, SIZES[0], SIZES[-1]),
        "many in cases": np.where(is_case, SIZES[-1], SIZES[0]),
    }[cells]
    patients = rng.permutation(N_PATIENTS)
    summary = Summary.stack([pool(source, int(n)).of_samples(patients[[i]]) for i, n in enumerate(sizes)])
    batches, shifts = [], 0
    if trouble:
        # Simulated patients have a spread of 1 already, and dealt cells have none.
        spread = np.where(is_case & (trouble == "twice the spread"), 2, 1)
        if trouble == "batch":
            batches = [np.r_[np.arange(n_cases) < n_cases * 2 / 3, np.arange(n_controls) < n_controls / 3]]
            shifts = np.outer(batches[0], rng.normal(0, BATCH_SHIFT, len(summary.markers)))
        summary = varied(summary, np.sqrt(spread**2 - (source == "simulated")), shifts, rng)
    return finds_anything(summary, Layout.of_samples(DesignMatrix.of(is_case, batches, [])), rng)


def finds_anything(summary, layout, rng, fdr=False):
    results = compare_measures(summary, layout, 0.05, 1, rng, fdr)
    return any((result.difference.p_adjusted <= 0.05).any() for result in results.values())


def nulls():
    """Count the runs with any finding where the groups do not differ. The cases are the smaller group."""
    settings = [(*design, "mixed", "") for design in DESIGNS]
    settings += [
        (*design, "mixed", trouble) for trouble in ("twice the spread", "batch") for design in DESIGNS[:3]
    ]
    settings += [(*design, cells, "") for cells in ("few in cases", "many in cases") for design in DESIGNS]
    settings += [(*design, "equal", "twice the spread") for design in DESIGNS[:3]]
    rates = []
    for number, setting in enumerate(settings):
        rng = np.random.default_rng(number)
        rates.append(
            [
                np.mean([null_run(s, *setting, rng) for _ in range(options.runs)])
                for s in ("marrow", "simulated")
            ]
        )
        print(
            "{} against {}, {}, {}: marrow {:.1%}, simulated {:.1%}".format(*setting, *rates[-1]), flush=True
        )
    print(f"Overall {np.mean(rates):.1%}, and at most {np.max(rates):.1%}, of {options.runs} runs each")


STEPS = [0, 1, 2, 3]
# Each subject is a list of its samples' conditions.
STUDIES = {
    "3 against 3 subjects, 4 samples each": [[0] * 4] * 3 + [[1] * 4] * 3,
    "3 subjects of 1 sample against 6 of 2 to 5": [[1]] * 3 + [[0] * n for n in (2, 3, 3, 4, 5, 5)],
    "5 subjects with both conditions, some twice": [[0, 1], [0, 1, 1], [0, 0, 1], [0, 0, 1, 1], [0, 1]],
    "4 subjects with both, and 5 and 5 with one": [[0, 1]] * 4 + [[0], [1]] * 5,
    "Trend, 4 doses in duplicate": [[step] for step in STEPS * 2],
    "Trend within 4 subjects, one with 2 doses": [STEPS] * 3 + [STEPS[:2]],
    "Interaction, 3 samples of each combination": [[(g, v)] for g in (0, 1) for v in (0, 1)] * 3,
    "Interaction, 4 and 4 subjects at 2 visits": [[(g, 0), (g, 1)] for g in (0, 1)] * 4,
    "Interaction with a trend, 3 and 6 subjects who drop out": [
        [(g, step) for step in STEPS[:n]]
        for g, n in zip([1] * 3 + [0] * 6, [4, 4, 3, 4, 4, 4, 3, 2, 1], strict=True)
    ],
    "6 against 6, false discovery rate": [[0], [1]] * 6,
}


def null_study(source, subjects, fdr, rng):
    """Let subjects differ in level and in response, and samples from day to day.

    In an interaction, each condition also has an effect of its own, of three times a patient's spread.
    """
    owner = np.repeat(np.arange(len(subjects)), list(map(len, subjects)))
    terms, ones = pd.DataFrame([row for own in subjects for row in own], dtype=float), np.ones(len(owner))
    # A simulated patient's samples of different sizes have different cells.
    sizes = np.concatenate([rng.choice(SIZES, len(own), replace=False) for own in subjects])
    drawn = zip(sizes.tolist(), rng.permutation(N_PATIENTS)[owner], strict=True)
    summary = Summary.stack([pool(source, n).of_samples([patient]) for n, patient in drawn])
    scaled = (terms / terms.max()).to_numpy().T
    if len(subjects) < len(owner):
        summary = varied(summary, 2 * ones, 0, rng, owner)
        summary = varied(summary, scaled[-1] - 0.5, 0, rng, owner)
    summary = varied(summary, ones, 0, rng)
    for term in scaled if len(scaled) > 1 else []:
        summary = varied(summary, 3 * term, 0, rng, 0 * owner)
    contrast = most_precise(strata(Question("", "", terms), pd.DataFrame(), owner), summary)
    return finds_anything(summary.of_samples(contrast.rows), contrast.layout, rng, fdr)


def designs():
    """Count the runs with any finding where subjects repeat, and in trends and interactions that are not."""
    for number, (name, subjects) in enumerate(STUDIES.items()):
        rng, fdr = np.random.default_rng(number), "false discovery" in name
        rates = [
            np.mean([null_study(source, subjects, fdr, rng) for _ in range(options.runs)])
            for source in ("marrow", "simulated")
        ]
        print("{}: marrow {:.1%}, simulated {:.1%}".format(name, *rates), flush=True)


@kept
def patients(blocked, shifted):
    """Project patients of 5,000 cells. A block doubles one stage's share of the cells."""
    rng, parts = np.random.default_rng([blocked, shifted]), []
    shift = np.random.default_rng(0).normal(0, BATCH_SHIFT, 20).astype(np.float32)
    for number in range(N_PATIENTS // 2):
        cells = tf.datasets.simulated_marrow(
            15_000, patient=1 + number + 200 * blocked + 400 * shifted, rng=rng
        )
        inside = (cells.obs["stage"] == BLOCKED).to_numpy()
        n_inside = rng.binomial(5_000, inside.mean() * (1 + blocked))
        cells = cells[
            [*np.flatnonzero(inside)[:n_inside], *np.flatnonzero(~inside)[: 5_000 - n_inside]]
        ].copy()
        cells.X += shifted * shift
        parts.append(summary_of(cells, reference("simulated")))
    return Summary.stack(parts)


def as_rows(summary, identity="", **obs):
    names = [f"P{i}" for i in range(len(summary.cells))]
    table = pd.DataFrame({"sample": names, "novel_share": 0.0, "foreign_share": 0.0, **obs}, index=names)
    return summaries_to_adata(summary, table, identity, aligned=True)


def power():
    """Count the runs in which the clearest accumulation lies in the block, and score healthy patients."""
    stage = ordered("simulated")[0].obs.query("stage == @BLOCKED")
    start, end = stage[TIME].quantile([0.025, 0.975])
    lineages, rng = ["all cells", stage["timeflow_lineage"].mode()[0]], np.random.default_rng(0)
    for n_cases, n_controls, batches in [
        (6, 6, 1),
        (6, 6, 2),
        (4, 4, 1),
        (4, 4, 2),
        (3, 3, 1),
        (3, 9, 1),
        (1, 12, 1),
    ]:
        blocked, located = np.arange(n_cases + n_controls) < n_cases, []
        batch = np.arange(len(blocked)) % batches
        for seed in range(options.runs):
            drawn = zip(blocked.tolist(), batch.tolist(), rng.permutation(N_PATIENTS // 2), strict=False)
            summary = Summary.stack([patients(*kind).of_samples([row]) for *kind, row in drawn])
            samples = as_rows(summary, blocked=blocked, batch=batch)
            tf.tl.compare(
                samples, "sample", "blocked", control="False", covariates="batch", markers=[], rng=seed
            )
            best = tf.get.compare(samples).query("measure == 'abundance' and direction == 'up'").head(1)
            # Without markers the test has more of alpha, so ask for what it would have had with them.
            found = best["time"].between(start, end) & best["lineage"].isin(lineages)
            located.append((found & (best["p_adjusted"] <= 0.05 * 5 / 8)).any())
        print(f"{n_cases} against {n_controls}, {batches} batch(es): {np.mean(located):.1%}", flush=True)
    for n_cells in SIZES[::2]:
        samples = as_rows(pool("simulated", n_cells), reference("simulated").identity)
        tf.tl.compare(samples, reference=reference("simulated"))
        flagged = (tf.get.compare(samples, "contrasts")["p_adjusted"] <= 0.05).mean()
        print(
            f"Healthy patients of {n_cells:,} cells against the reference's 8 donors: {flagged:.1%} flagged"
        )


@kept
def gated(source):
    """Order or project many cells, and tell which are in a known gate."""
    if source == "T cells":
        cells = t_cells()
        inside = cells.obs.pop("CD69+").to_numpy()
        tf.tl.pseudotime(cells, "CD69 low, CD44 low", markers=["CD69", "CD44", "Va2"])
        tf.tl.lineages(cells)
    else:
        cells = ordered(source)[1] or tf.datasets.simulated_marrow(60_000, patient=1, rng=1)
        inside = (cells.obs["stage"] == GATES[source]).to_numpy()
        tf.tl.project(cells, reference(source))
    weights = projected_weights(cells.obsm, tf.keys.Keys())
    return cells.obs[TIME].to_numpy(), weights, np.array(cells.X), list(cells.var_names), inside


def t_cells():
    """Read activated CD4 T cells of mice."""
    folder = data_folder() / "activation"
    cells = tf.read(sorted(folder.glob("*.fcs")), panel=folder / "panel.csv")
    tf.pp.compensate(cells)
    tf.pp.clean(cells)
    tf.pp.gate(cells, keep="CD4 > 1000, Va2 > 3000")
    cells.obs["CD69+"] = cells.obs_vector("CD69") > 1_000
    tf.pp.transform(cells)
    tf.pp.scale(cells)
    return cells


def dose_run(source, rise, spread, rng):
    """Multiply the odds of a gate by `rise` from the lowest dose to the highest, in duplicate."""
    time, weights, values, markers, inside = gated(source)
    steps, n_cells = np.array(STEPS * 2), 5_000
    odds = inside.sum() / (~inside).sum() * rise ** (steps / 3) * np.exp(rng.normal(0, spread, len(steps)))
    counts = rng.binomial(n_cells, odds / (1 + odds))
    own, others = np.flatnonzero(inside), np.flatnonzero(~inside)
    rows = np.concatenate([np.r_[rng.choice(own, n), rng.choice(others, n_cells - n)] for n in counts])
    samples, weights = np.arange(len(rows)) // n_cells, {name: w[rows] for name, w in weights.items()}
    summary = summarise(time[rows], samples, weights, values[rows], markers, [0, 1], len(steps))
    doses = np.array([0, 1, 10, 100])[steps]
    table = tf.get.compare(
        tf.tl.compare(as_rows(summary, dose=doses), "sample", "dose", trend=True, copy=True)
    )
    return [len(table) > 0, *(stats.linregress(x, counts / n_cells).pvalue <= 0.05 for x in (doses, steps))]


def doses():
    """Count the runs in which a rise is found, beside regressions of the very gate's share."""
    for source, spread, rise in product(["T cells", *GATES], (0, 0.1), (1.25, 1.5, 2, 3)):
        rng = np.random.default_rng(0)
        rates = np.mean([dose_run(source, rise, spread, rng) for _ in range(options.runs // 4)], axis=0)
        print(
            f"{source}, spread {spread}, {rise}-fold: "
            "found in {:.0%}; by regression on the dose {:.0%}, on its logarithm {:.0%}".format(*rates),
            flush=True,
        )


def healthy():
    """Deal real cells into four donors and ten new samples, and count those that leave the donors' range."""
    rng, flagged = np.random.default_rng(0), []
    for source, cells, root in (
        ("T cells", t_cells(), "CD69 low, CD44 low"),
        ("marrow", ordered("marrow")[1], "CD34 high"),
    ):
        for _ in range(options.runs // 20):
            samples = np.arange(min(cells.n_obs, 20_000)) % 14
            dealt = anndata.AnnData(cells.X[rng.permutation(cells.n_obs)[: len(samples)]], var=cells.var[[]])
            dealt.obs["sample"] = pd.Categorical(samples)
            donors, new = dealt[samples < 4].copy(), dealt[samples >= 4].copy()
            tf.tl.density(donors, steps=1)  # A reference needs a flow, which a comparison does not use.
            tf.tl.pseudotime(donors, root)
            tf.tl.project(new, own := tf.Reference.from_adata(donors))
            tf.tl.compare(new, reference=own)
            flagged += list(tf.get.compare(new, "contrasts")["p_adjusted"] <= 0.05)
        print(
            f"{source}: {np.mean(flagged):.1%} of {len(flagged)} samples of {len(samples) // 14} cells differ"
        )
        flagged.clear()


def plain_differences(cells, marker, weights):
    """Compare the groups' weighted means within bins of time, and regardless of time."""
    sums = pd.DataFrame({"cells": weights, "total": weights * cells.to_df("timeflow_markers")[marker]})
    sums = sums.groupby([cells.obs["group"].astype(str), cells.obs[TIME] * 50 // 1]).sum()
    infected, mock = sums.loc["infected"].align(sums.loc["mock"], join="inner")
    gaps = (infected["total"] / infected["cells"] - mock["total"] / mock["cells"]).dropna()
    overall = [own["total"].sum() / own["cells"].sum() for own in (infected, mock)]
    return np.average(gaps, weights=infected["cells"][gaps.index]), overall[0] - overall[1]


def replayed():
    """Deal raw events into four donors and ten new samples, which get the donors' panel, cuts and gate."""
    folder, rng, flagged = data_folder() / "activation", np.random.default_rng(0), []
    paths = [folder / f"Activation_{n}.fcs" for n in (11, 12)]
    named, raw = tf.read(paths, panel=folder / "panel.csv"), tf.read(paths)
    for _ in range(options.runs // 20):
        tube = rng.integers(14, size=raw.n_obs)
        named.obs["sample"] = raw.obs["sample"] = pd.Categorical(tube)
        donors, new = named[tube < 4].copy(), raw[tube >= 4].copy()
        for step in (tf.pp.compensate, tf.pp.clean, tf.pp.transform):
            step(donors)
        tf.pp.gate(donors, keep="Va2 high, CD8 high")
        tf.pp.scale(donors)
        tf.tl.density(donors, steps=1)
        tf.tl.pseudotime(donors, "CD69 low, CD44 low")
        tf.tl.project(new, own := tf.Reference.from_adata(donors))
        tf.tl.compare(new, reference=own)
        flagged += list(tf.get.compare(new, "contrasts")["p_adjusted"] <= 0.05)
    print(f"{np.mean(flagged):.1%} of {len(flagged)} samples of about {donors.n_obs // 4} gated cells differ")


def mice():
    """Project all mice on the mock-infected ones, and compare what is found with what was measured."""
    adata = tf.read(data_folder() / "cohort")
    adata.obs["group"] = np.where(adata.obs["sample"].str.contains("Mock"), "mock", "infected")
    mock = tf.pp.scale(adata[adata.obs["group"] == "mock"], copy=True)
    tf.tl.pseudotime(mock, {"CD117": "high"})
    tf.tl.lineages(mock)
    monocytes = mock.obs["timeflow_lineage"][mock[:, "PE.CD115"].X.ravel() > 0.6].mode()[0]
    late = mock.obs.loc[mock.obs["timeflow_lineage"] == monocytes, TIME].quantile(0.8)
    healthy = tf.Reference.from_adata(mock)
    for name, settings in {
        "By default": {},
        "All cells, unaligned": {"align": False, "max_novelty": np.inf},
    }.items():
        cells = tf.tl.project(adata, healthy, copy=True, **settings)
        tf.tl.compare(cells, "sample", "group", control="mock")
        curves = tf.get.compare(cells, "curves").query("lineage == @monocytes")
        effect = curves.loc[(curves["measure"] == "abundance") & (curves["time"] >= late), "effect"].mean()
        print(f"{name}: late monocytes, log₂ {effect:.2f}")
        weights = (cells.obsm["timeflow_fate_probabilities"] * cells.obsm["timeflow_branch_masks"])[monocytes]
        cells_at = 2 ** curves.query("measure == 'abundance'").set_index("time")["case"]
        for marker in ("PECy7.CD80", "BV711.SCA.1"):
            curve = curves[curves["marker"] == marker].set_index("time")
            found = np.average(curve["effect"], weights=cells_at.reindex(curve.index, fill_value=0))
            alike, overall = plain_differences(cells, marker, weights)
            print(
                f"  {marker}: {found:.3f}, p {curve['p_adjusted'].min():.3f}. "
                f"The cells differ by {alike:.3f} at equal times, and by {overall:.3f} overall."
            )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (nulls, designs, power, doses, healthy, replayed, mice)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--runs", type=int, default=400)
    parser.add_argument("--cache", type=Path)
    options = parser.parse_args()
    for part in options.parts:
        parts[part]()
