"""Show a reference, a projected cohort, and a comparison: what differs in words, and then each effect."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

import timeflow as tf
from timeflow import keys
from timeflow.report._page import Section, doubt_section, listed

_MOST_DRAWN, _MOST_IN_FULL, _MOST_TOLD, _MOST_NAMED = 12, 2, 3, 3
_BROAD = 0.05  # of the range of pseudotime, which lies between the narrow window and the wider ones
# For effects that are up, and down.
_SENTENCES = {
    "marker": ("Expression is higher for {}.", "Expression is lower for {}."),
    "share": ("There is a larger share of {}.", "There is a smaller share of {}."),
    "abundance": ("Cells accumulate {}.", "Cells are scarcer {}."),
}


def comparison_sections(adata: AnnData) -> list[Section]:
    """Open with what differs, and go on to the contrasts that have the most effects and to the design."""
    contrasts = tf.get.compare(adata, "contrasts")
    effects = tf.get.compare(adata, "effects", units="instrument")
    params = adata.uns[keys.Keys().compare]["params"]
    effects["broad"] = effects.reindex(columns=["smoothing"])["smoothing"] > _BROAD * np.ptp(params["span"])
    of = {name: effects[effects["contrast"] == name] for name in contrasts["contrast"]}
    contrasts["effects"] = list(map(len, of.values()))
    drawn = contrasts.sort_values("effects", ascending=False, kind="stable").head(_MOST_DRAWN)

    opening = Section("What differs")
    if len(contrasts) > _MOST_TOLD:
        opening.text(_overview(contrasts, params))
    for row in drawn.head(_MOST_TOLD).itertuples():
        if row.effects or len(contrasts) <= _MOST_TOLD:
            for paragraph in _paragraphs(row, of[row.contrast], params):
                opening.text(paragraph)
    rows = tf.get.doubts(adata, key=keys.TIMEFLOW)
    qualifies_effects = (rows["tool"] == "compare") & (rows["kind"] == "staining")
    for message in rows["message"][qualifies_effects]:
        opening.warning(message)
    details = [
        _contrast(adata, row, of[row.contrast], len(contrasts) > _MOST_IN_FULL) for row in drawn.itertuples()
    ]
    doubts = doubt_section(rows["message"][~qualifies_effects])
    return [opening, doubts, *details, _design(adata, contrasts, params)]


def _overview(contrasts: pd.DataFrame, params: Mapping[str, Any]) -> str:
    verdict = f"differ from {params['control']}" if _has_two_sides(params) else "interactions have an effect"
    text = f"{(contrasts['effects'] > 0).sum():,} of {len(contrasts):,} {verdict}."
    if (contrasts["cases"] == 1).all():
        text += (
            f" Each is scored by itself, so up to {params['alpha'] * len(contrasts):.1f} may do so by chance."
        )
    return text + f" Up to {_MOST_DRAWN} are drawn below, and the CSV files hold them all."


def _has_two_sides(params: Mapping[str, Any]) -> bool:
    return not (params.get("trend") or np.ndim(params["control"]))


def _wording(contrast: Any, params: Mapping[str, Any]) -> tuple[str, str, str]:
    """Give a contrast's heading, what its differences are between, and the words that lead to its effects."""
    unit, name = "subject" if "subject_key" in params else "sample", contrast.contrast
    cases, controls = (f"{n:,} {unit}{'s' * (n > 1)}" for n in (contrast.cases, contrast.controls))
    if _has_two_sides(params):
        control = params["control"]
        return (
            f"{name} against {control}",
            f"between {name} ({cases}) and {control} ({controls})",
            f"In {name}:",
        )
    if not contrast.controls:
        return (
            f"Trend with {name}",
            f"with {name} ({cases})",
            f"Each size is the {contrast.meaning}. As it rises:",
        )
    first, second = params["condition_key"]
    return (
        f"Interaction {name}",
        f"in how {first} bears on the change with {second} ({name}, {cases} against {contrast.controls:,})",
        f"Each size is the {contrast.meaning}. Beyond the change in {params['control'][0]}:",
    )


def _paragraphs(contrast: Any, effects: pd.DataFrame, params: Mapping[str, Any]) -> list[str]:
    """Give a verdict, and then the clearest effects of each measure."""
    _, sides, lead = _wording(contrast, params)
    if contrast.test == "none":
        return [f"There are too few samples to test for a difference {sides}."]
    if effects.empty:
        return [f"Nothing differs clearly {sides}. A small difference could go unseen."]
    verdict = "is one difference" if len(effects) == 1 else f"are {len(effects)} differences"
    paragraphs = [f"There {verdict} {sides}. {lead}"]
    for measure, sentences in _SENTENCES.items():
        own = effects[effects["measure"] == measure]
        most = 1 if measure == "abundance" and len(own) > _MOST_NAMED else _MOST_NAMED
        items = ([_item(row) for row in own.itertuples() if row.direction == way] for way in ("up", "down"))
        told = [text.format(_first(them, most)) for text, them in zip(sentences, items, strict=True) if them]
        paragraphs += [" ".join(told)] if told else []
    return paragraphs


def _item(effect: Any) -> str:
    if effect.measure == "marker":
        return tf.get.short_names([effect.marker])[0] + (
            "" if effect.lineage == keys.ALL_CELLS else f" (in {effect.lineage})"
        )
    fold = f"{_fold(effect.effect)}-fold"
    if effect.measure == "share":
        return (
            f"{'cells without a pseudotime' if effect.lineage == keys.UNPLACED else effect.lineage} ({fold})"
        )
    if effect.broad:
        where = f"over a broad stretch around pseudotime {effect.time:.3g}"
        return f"in {effect.lineage} {where} ({fold} on average)"
    return f"in {effect.lineage} at pseudotime {_stretch(effect)} ({fold})"


def _stretch(effect: Any) -> str:
    if np.isnan(effect.start):
        return ""
    return " to ".join(dict.fromkeys(f"{time:.3g}" for time in (effect.start, effect.end)))


def _fold(log_ratio: float) -> str:
    """Give a ratio with digits enough to tell it from 1, as that for each hour of a trend needs."""
    zeros = np.floor(-np.log10(np.clip(abs(2**log_ratio - 1), 1e-6, 1)))
    return f"{2**log_ratio:.{2 + int(np.nan_to_num(zeros))}g}"


def _first(items: list[str], most: int) -> str:
    if len(items) > most + 1:
        return f"{', '.join(items[:most])}, and {len(items) - most} more"
    return listed(items)


def _contrast(adata: AnnData, contrast: Any, effects: pd.DataFrame, brief: bool) -> Section:
    name, params = contrast.contrast, adata.uns[keys.Keys().compare]["params"]
    section = Section(_wording(contrast, params)[0])
    if len(effects):
        section.table(_effect_table(effects), f"Effects: {len(effects):,}", folded=len(effects) > 15)
    tests = tf.get.compare(adata, "tests", units="instrument")
    tests = tests[tests.pop("contrast") == name]
    if (tests["measure"] == "share").all():
        return section.text("There are too few cells with a pseudotime for any curve.")
    lines = "Each thin line is a sample, and the stretches that differ are shaded."
    found = (effects["measure"] != "share").any()
    caption = f"{'The clearest effects' if found else 'The curves that come nearest to differing'}. {lines}"
    section.plot(
        caption, tf.pl.compare, adata, contrast=name, kind="summary", n_top=4 if brief or not found else 12
    )
    if not brief:
        caption = (
            f"Where each lineage's cells lie. An accumulation at one time lowers the curve elsewhere. {lines}"
        )
        section.plot(caption, tf.pl.compare, adata, [], contrast=name)
    if (tests["measure"] == "share").any() and (not brief or (effects["measure"] == "share").any()):
        caption = "The effect on each lineage's size, with its 95% interval."
        caption += " Each small dot is a sample." * _has_two_sides(params)
        section.plot(caption, tf.pl.compare, adata, contrast=name, kind="shares")
    if contrast.test != "none" and not brief:
        caption = "Every marker at every time. Dots are findings, and grey times have too few cells."
        section.plot(caption, tf.pl.compare, adata, contrast=name, kind="map")
    return section if brief else section.table(tests, "Every curve at its clearest time", folded=True)


def _effect_table(effects: pd.DataFrame) -> pd.DataFrame:
    def size(row: Any) -> str:
        numbers = np.array([row.effect, row.lower, row.upper])
        if row.measure == "marker":
            change = "{:+,g} ({:+,g} to {:+,g})".format(*(float(f"{number:.2g}") for number in numbers))
            return change if np.isnan(row.ratio) else f"{change}, {_fold(np.log2(row.ratio))}-fold"
        return "{}-fold ({} to {})".format(*map(_fold, numbers))

    rows = [
        {
            "what": row.marker or row.measure,
            "clearest in": row.lineage,
            "pseudotime": _stretch(row),
            "size at its clearest (95% interval)": size(row),
            "adjusted p": float(f"{row.p_adjusted:.2g}"),
            "lineages": len(row.lineages.split(", ")) if row.lineages else 0,
            "could be staining": "yes" if row.staining else "",
        }
        for row in effects.itertuples()
    ]
    return pd.DataFrame(rows)


def _design(adata: AnnData, contrasts: pd.DataFrame, params: Mapping[str, Any]) -> Section:
    samples = tf.get.compare(adata, "samples")
    bound = "a false discovery rate" if params.get("correction") == "fdr" else "an adjusted p-value"
    section = Section("Design").text(
        "Each sample gives one curve, and counts for less only if its few cells add noise. A finding is a "
        f"stretch of pseudotime with {bound} of at most {params['alpha']:g}, which allows for "
        "all times, markers and lineages. A marker's effect is a difference of typical values in the "
        "files' units, and is tested after the transform. findings.csv lists every lineage's findings."
    )
    if "subject_key" in params:
        section.text(
            f"Each {params['subject_key']} counts once: by the change among its samples where the table says "
            "within_subjects, and else by their mean."
        )
    numbers = samples.select_dtypes(float)
    kinds = [
        f"{name} ({'a number' if name in numbers else 'labels'})" for name in params.get("covariates", [])
    ]
    pairs = [f"{params['pair_key']} (pairs)"] if "pair_key" in params else []
    section.facts({"Allowed for": [*kinds, *pairs] or "nothing but the condition"})
    if "exclude" in params:
        section.facts({"Left out": list(params["exclude"])})
    section.table(contrasts, "Comparisons")
    return section.table(_readable(samples), "Samples", folded=len(samples) > 24)


def _readable(samples: pd.DataFrame) -> pd.DataFrame:
    """Word the columns of a table of samples for a page, and leave out those that say nothing."""
    shares = [name for name in ("novel_share", "foreign_share") if name in samples]
    names = {name: name.replace("_share", " cells, %") for name in shares}
    names |= {name: name.replace("_", " ") for name in samples.filter(regex="_markers$")}
    table = samples.assign(**{name: (100 * samples[name]).round(2) for name in shares}).rename(columns=names)
    return table.loc[:, (table.astype(str) != "").any()]


def reference_section(reference: tf.Reference) -> Section:
    """List what a reference holds."""
    section = Section("Reference").facts(
        {
            "Cells": f"{reference.n_cells:,}, of which {len(reference.atlas.points):,} are kept",
            "Samples": reference.samples,
            "Markers that place new cells": reference.markers,
            "Lineages": reference.lineages or "none",
            "Identity": reference.identity,
        }
    )
    for doubt in reference.doubts:
        section.text(doubt)
    return section


def projection_sections(files: pd.DataFrame) -> list[Section]:
    """Show the table that :func:`timeflow.tl.project_files` returns."""
    failed = files["status"] == "failed"
    sections = []
    if failed.any():
        sections.append(Section("Files that failed").table(files.loc[failed, ["file", "error"]]))
    if not failed.all():
        done = files[~failed].drop(columns="error")
        if (done["file"] == done["sample"]).all():
            done = done.drop(columns="sample")
        section = Section("Samples").text(
            "Novel cells are unlike any in the reference, and a healthy sample has about 1% of them. Those "
            "that form a population far from the reference are foreign, and have no pseudotime. Their "
            "markers are those in which they differ from the nearest healthy cells. The shift is that of the "
            "marker that moved most, as a share of its range. If a marker is named as shifted, its "
            "staining or its biology has changed."
        )
        sections.append(section.table(_readable(done)))
    return sections
