"""Show an ordering: of a snapshot by TimeFlow, or of a time course by DeLorean."""

from collections.abc import Sequence
from contextlib import suppress

import pandas as pd
from anndata import AnnData

import timeflow as tf
from timeflow import keys
from timeflow.report._inputs import study_sections
from timeflow.report._page import Section, doubt_section, listed, spaced

_MOST_LABELS, _MOST_RANKED, _MOST_DRIVERS = 40, 100, 15
_FALSE_DISCOVERY_RATE = 0.05  # Of the drivers that are listed.
_CELLS_GLANCED_AT = 5_000
_SLOTS, _COURSE = keys.Keys(), keys.DeLoreanKeys()


def ordering_sections(
    adata: AnnData,
    stage_key: str | None = None,
    stages: Sequence[str] | None = None,
    *,
    markers: Sequence[str] | None = None,
    root_markers: Sequence[str] = (),
) -> list[Section]:
    """Show the result and what to doubt, then its evidence, and then how the cells were prepared.

    `markers` are those to draw along pseudotime, and `root_markers` those on which to show the root.
    """
    doubts = doubt_section(
        tf.get.doubts(adata, key=keys.TIMEFLOW)["message"],
        "All else hangs on the root and on the markers. Check below that the root lies among your earliest "
        "cells, and that each lineage has the markers of one cell type.",
    )
    sections = [_result(adata, stage_key), doubts, _root(adata, root_markers), _steering(adata)]
    if _SLOTS.lineages in adata.uns:
        sections.append(_lineages(adata))
    sections.append(_markers(adata, stage_key, markers))
    if _SLOTS.drivers in adata.uns:
        sections.append(_drivers(adata))
    if _SLOTS.modules in adata.uns:
        sections.append(Section("Modules").plot("Groups of genes with like curves.", tf.pl.modules, adata))
    if stage_key is not None:
        sections.append(_stages(adata, stage_key, stages))
    if stage_key != keys.SAMPLE and keys.SAMPLE in adata.obs and adata.obs[keys.SAMPLE].nunique() > 1:
        sections.append(_samples(adata))
    return [*sections, *study_sections(adata), _method(adata, stage_key)]


def _spread(adata: AnnData, key: str, pseudotime_key: str = keys.PSEUDOTIME) -> pd.DataFrame:
    """Give each label's number of cells, and the quartiles of their pseudotime."""
    groups = adata.obs.groupby(key, observed=True)[pseudotime_key]
    table = groups.describe()[["25%", "50%", "75%"]]
    table.columns = ["lower quartile", "median pseudotime", "upper quartile"]
    table.insert(0, "cells", groups.size())
    return table.rename(index=str).reset_index(allow_duplicates=True)


def _with_tree(section: Section, adata: AnnData, key: str, color: str | None = None) -> Section:
    section.plot(
        "The tree along pseudotime. Widths show cell numbers.", tf.pl.lineages, adata, color=color, key=key
    )
    tree = tf.get.tree(adata, key=key)
    for names in tree["lineages"][~tree["resolved"]] if "resolved" in tree else []:
        section.text(f"The data do not settle in which order these lineages part: {listed(list(names))}.")
    table = tf.get.lineages(adata, key=key).rename(columns={"n_cells": "cells", "pseudotime": "ends at"})
    return section.table(
        spaced(table).filter(["lineage", "cells", "ends at", "support", "weakly attached"]), "Lineages"
    )


def _result(adata: AnnData, stage_key: str | None) -> Section:
    section = Section("Result").text(_finding(adata))
    section.text("Pseudotime runs from 0 at the root to 1. It orders the cells, and is no measure of hours.")
    return _with_tree(section, adata, keys.TIMEFLOW, stage_key) if _SLOTS.lineages in adata.uns else section


def _finding(adata: AnnData) -> str:
    if not adata.uns[keys.TIMEFLOW].get("has_trajectory", True):
        return "These cells show no trajectory. Their pseudotime is only a distance from the root."
    if _SLOTS.lineages not in adata.uns:
        return "The cells were ordered, and not split into lineages."
    lineages = tf.get.lineages(adata).sort_values("n_cells", ascending=False)
    if len(lineages) == 1:
        return f"The cells form one lineage, {lineages['lineage'].item()}."
    shares = [f"{row.lineage} ({row.n_cells / adata.n_obs:.1%})" for row in lineages.itertuples()]
    return f"The cells form {len(lineages)} lineages: {listed(shares)}."


def _root(adata: AnnData, markers: Sequence[str]) -> Section:
    section, stored = Section("Root"), adata.uns[keys.TIMEFLOW]
    if chosen := stored.get("auto_root"):
        section.table(chosen["candidates"], f"The root and its runners-up, by {chosen['evidence']}")
    if len(pair := _root_markers(adata, markers)) == 2:
        caption = "The root (star) on two of its markers, and the end of each lineage (rings)."
        section.plot(caption, tf.pl.cells, adata, *pair, color=keys.PSEUDOTIME)
    caption = "Pseudotime on a map of the cells. Like cells lie together."
    return section.plot(caption, tf.pl.cells, adata, color=keys.PSEUDOTIME)


def _root_markers(adata: AnnData, named: Sequence[str]) -> list[str]:
    """Fill up the `named` markers with those in which the root stands out most."""
    stored, own = adata.uns[keys.TIMEFLOW], []
    for marker in named:
        with suppress(KeyError, ValueError):  # A root may also name what is not in X.
            own += tf.get.names(adata, [marker])
    used, roots = adata.var_names.isin(stored["features"]), adata.obs_names.isin(stored["roots"])
    if len(own) < 2 and used.any() and roots.any():
        usual = adata[:: 1 + adata.n_obs // _CELLS_GLANCED_AT, used].to_df()
        scores = (adata[roots, used].to_df().mean() - usual.median()) / usual.std()
        own += list(scores.nlargest(2).index)
    return list(dict.fromkeys(own))[:2]


def _steering(adata: AnnData) -> Section:
    table, section = tf.get.markers(adata), Section("What steered")
    if background := list(table.loc[table["reason"] == "background", "marker"]):
        section.text(f"These hold only background, and did not steer: {listed(background)}.")
    section.text(
        "A marker's weight is its share of the distances between cells, and its change is its share of what "
        "happens along the lineages. One with weight but hardly any change only adds noise. "
        "The ranges and the noise are as measured."
    )
    steers = table.pop("steers")
    table = table.dropna(axis=1, how="all")
    shown = table[steers].drop(columns="reason").round({"weight": 2, "change": 2})
    section.table(shown, "The markers that steered", folded=len(shown) > _MOST_LABELS)
    others = table[~steers].drop(columns=["weight", "change"])
    return section.table(others, "The others", folded=not background) if len(others) else section


def _lineages(adata: AnnData) -> Section:
    section = Section("Lineages").text(
        "Unless you named them, lineages go by the markers of their last cells."
    )
    section.plot(
        "Each cell's lineage, and the tree, on the map.", tf.pl.cells, adata, color=_SLOTS.lineage, tree=True
    )
    if len(tf.get.lineages(adata)) > 1:
        caption = "Each cell's probability of each fate. A high entropy means that its fate is still open."
        section.plot(caption, tf.pl.fates, adata)
    caption = "The markers of each lineage, and of the shared cells before the last branch point."
    return section.plot(caption, tf.pl.populations, adata)


def _markers(adata: AnnData, stage_key: str | None, markers: Sequence[str] | None) -> Section:
    section = Section("Markers")
    caption = "The markers that you chose" if markers else "The markers that change most"
    section.plot(f"{caption}, with 95% bands.", tf.pl.trends, adata, markers)
    section.plot(
        "Each marker's curve, in the order of the peaks.", tf.pl.heatmap, adata, color=stage_key, ncols=3
    )
    ranking = tf.get.ranking(adata).drop(columns=["smoothness", "p_value"])
    ranking = ranking.groupby(ranking.get("lineage", lambda _: 0), observed=True).head(_MOST_RANKED)
    return section.table(ranking, "Markers by how much their transformed values change", folded=True)


def _drivers(adata: AnnData) -> Section:
    table = tf.get.drivers(adata)
    found = table[(table["p_adjusted"] <= _FALSE_DISCOVERY_RATE) & (table["score"] > 0)]
    first = found.drop_duplicates(["fork", "marker"]).groupby("fork", observed=True).head(_MOST_DRIVERS)
    section = Section("Drivers").text(
        "These genes are higher on the first side of a fork than on the second, at a false discovery "
        f"rate of {_FALSE_DISCOVERY_RATE:.0%}. The onset is the pseudotime from which they differ."
    )
    if len(first):
        section.plot("The strongest drivers of each lineage's own last fork.", tf.pl.drivers, adata)
    columns = ["fork", "marker", "effect", "onset", "p_adjusted"]
    return section.table(first[columns], "The strongest drivers of each fork")


def _method(adata: AnnData, stage_key: str | None) -> Section:
    section = Section("Paths and density")
    section.plot("Shortest paths from the root (star) to some of the cells.", tf.pl.paths, adata)
    section.plot("The number of cells along pseudotime.", tf.pl.distribution, adata, color=stage_key)
    if _SLOTS.density in adata.uns:
        section.plot("The density model: its training, and each cell's log density.", tf.pl.density, adata)
    return section


def _stages(adata: AnnData, key: str, stages: Sequence[str] | None) -> Section:
    section = Section("Stages").text(
        "The labels were not used to order the cells, unless they named the root, milestones or ends."
    )
    if stages and len(stages) > 1:
        scores = tf.metrics.ordering(adata, key, stages=stages)
        section.facts({name.replace("_", " ").capitalize(): score for name, score in scores.items()})
    else:
        section.text("To score the ordering, name the stages from earliest to latest with --stages.")
    caption = (
        "Sorted cells, cut into bins as large as the stages. A perfect ordering gives each bar one colour."
    )
    section.plot(caption, tf.pl.stages, adata, key, stages=stages, lineages=False if stages else None)
    return section.table(_spread(adata, key).sort_values("median pseudotime"), "Pseudotime by stage")


def _samples(adata: AnnData) -> Section:
    section = Section("Samples").text(
        "All samples were ordered together, so they share one pseudotime scale."
    )
    if adata.obs[keys.SAMPLE].nunique() <= _MOST_LABELS:
        section.plot("Each sample's cells along pseudotime.", tf.pl.distribution, adata, color=keys.SAMPLE)
    return section.table(_spread(adata, keys.SAMPLE), "Pseudotime by sample")


def time_course_sections(adata: AnnData) -> list[Section]:
    """Show the pseudotimes against the capture times, the genes' profiles, and checks of the fit."""
    times = Section("Pseudotime").text("Pseudotime is in the units of the capture times.")
    times.plot("Each cell's pseudotime, by the time of its capture.", tf.pl.capture_times, adata)
    spread = _spread(adata, _COURSE.capture, _COURSE.pseudotime).rename(columns={_COURSE.capture: "capture"})
    times.table(spread, "Pseudotime by capture")

    table = tf.get.genes(adata)
    names = {"psi": "temporal variance", "omega": "noise", "peak": "peak time"}
    genes = Section("Genes").plot(
        "Profiles of genes along pseudotime, over their cells.", tf.pl.profiles, adata
    )
    genes.table(
        table.rename(columns=names), "Genes by their ratio of temporal variance to noise", folded=True
    )

    checks = Section("Checks").plot("Whether the inference settled.", tf.pl.convergence, adata)
    # Genes that were fitted would be smooth whatever the truth.
    if table.loc[~table["fitted"], "psi"].gt(0).any():
        caption = (
            "Genes that were not fitted should be smoother along pseudotime than along shuffled captures."
        )
        checks.plot(caption, tf.pl.roughness, adata)
    else:
        checks.text("All genes were fitted, so none can test the ordering. Hold some out with --n-genes.")
    return [_course_doubts(adata), times, *_conditions(adata), *_branches(adata), genes, checks]


def placed_sections(adata: AnnData) -> list[Section]:
    """Show where new cells lie on a fitted course."""
    slots = keys.Keys(keys.DELOREAN)
    times = Section("Pseudotime").text("Pseudotime is in the units of the course's capture times.")
    times.plot(
        "The number of cells along pseudotime.", tf.pl.distribution, adata, pseudotime_key=slots.pseudotime
    )
    if key := adata.uns[slots.projection]["params"].get(
        "capture_key", keys.SAMPLE * (keys.SAMPLE in adata.obs)
    ):
        times.table(_spread(adata, key, slots.pseudotime), f"Pseudotime by {key}")
    times.text(
        f"{adata.obs[slots.novel].mean():.1%} of the cells are novel, as about 1% of the course's own are. "
        "The pseudotime of a novel cell is only the nearest that the course has."
    )
    return [_course_doubts(adata), times, *_branches(adata)]


def _course_doubts(adata: AnnData) -> Section:
    return doubt_section(tf.get.doubts(adata, key=keys.DELOREAN)["message"])


def _conditions(adata: AnnData) -> list[Section]:
    if "conditions" not in adata.uns[keys.DELOREAN]:
        return []
    section = Section("Conditions").text(
        "A speed of 0.5 means that a condition takes twice as long as the control. The lag is how far it is "
        "behind at its first capture. The intervals are 95% ones."
    )
    section.plot("How far each sample has come, in the control's time.", tf.pl.conditions, adata)
    section.table(spaced(tf.get.conditions(adata)), "Speed and lag against the control")
    if "differences" in adata.uns[keys.DELOREAN]:
        caption = (
            "The genes that differ most clearly from the control at the same stage, whatever their p-value."
        )
        section.plot(caption, tf.pl.conditions, adata, genes=True)
        section.table(spaced(tf.get.conditions(adata, genes=True)), "Genes against the control", folded=True)
    return [section]


def _branches(adata: AnnData) -> list[Section]:
    if keys.Keys(keys.DELOREAN).lineages not in adata.uns:
        return []
    section = Section("Lineages").text("Unless you named them, lineages go by the genes of their last cells.")
    return [_with_tree(section, adata, keys.DELOREAN)]
