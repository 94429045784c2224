"""Compare conditions, or single patients with a healthy range, along pseudotime."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import zip_longest
from typing import Literal, get_args

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.cytometry.cleaning.lost import junk_shares
from timeflow.data.design import Design, TrendScale, are_anchors, read_labels
from timeflow.data.doubts import Doubt
from timeflow.data.pseudotimes import own_pseudotime
from timeflow.data.records import Result, store
from timeflow.data.slots import column_names, require_cells
from timeflow.numerics.arrays import Ints, Seed
from timeflow.panel.markers import short_names
from timeflow.panel.matching import listed, suggest
from timeflow.progress import logged, logger
from timeflow.reference.caveats import file_caveats, projection_caveats
from timeflow.reference.summaries import Samples, stored_summaries, summarise_cells
from timeflow.stats.cohorts.contrasts import Contrast, dependent_groupings, most_precise, strata
from timeflow.stats.cohorts.inference import shared_within
from timeflow.stats.cohorts.losses import unequal_losses
from timeflow.stats.cohorts.questions import Condition, Question, only_a_trend
from timeflow.stats.cohorts.tables import Plan, compare_summaries
from timeflow.tl.reference import Reference, as_reference
from timeflow.trajectory.lineages import LineageChoice
from timeflow.trajectory.summary import Summary


def compare(
    adata: AnnData,
    sample_key: str = keys.SAMPLE,
    condition_key: str | Sequence[str] | None = None,
    *,
    control: str | Sequence[str] | None = None,
    trend: bool | TrendScale | None = None,
    subject_key: str | None = None,
    pair_key: str | None = None,
    covariates: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    reference: Reference | str | os.PathLike[str] | None = None,
    each_sample: bool = False,
    pseudotime_key: str | None = None,
    lineages: LineageChoice = None,
    fate_key: str | None = None,
    markers: str | Iterable[str] | None = None,
    layer: str | None = None,
    alpha: float = 0.05,
    correction: Literal["fwer", "fdr"] = "fwer",
    key_added: str = keys.TIMEFLOW,
    rng: Seed = 0,
    copy: bool = False,
) -> AnnData | None:
    """Test where along pseudotime cells accumulate or are missing, and which markers' curves differ.

    The sample, or else its subject, is the unit of replication. Each counts for less only if it has so few
    cells that they add noise. All cells and each lineage are tested. The adjusted p-values allow for all
    times, markers, lineages and conditions, so the chance of any false finding is at most `alpha`. A test
    needs 3 units on one side, or 3 pairs. With fewer, there is a warning, and effects without p-values.

    Parameters
    ----------
    adata
        Samples on one pseudotime scale, ordered together or projected. Or their summaries,
        from :func:`timeflow.io.read_summaries`.
    sample_key
        The ``obs`` column of specimens.
    condition_key
        The ``obs`` column of conditions. Each is compared with the control. With two columns, such as
        ``["group", "visit"]``, their interaction is tested: whether the change with the second differs
        between the groups of the first.
    control
        The control condition, or one for each column. By default one with a name such as ``healthy``,
        ``mock`` or ``WT``, or else the first category.
    trend
        Test for a steady change with the condition, or with the second of two. It holds numbers, times such
        as ``24h``, or ordered categories. An effect is per unit (``"linear"``), per tenfold rise (``"log"``),
        or per step from one value to the next (``"rank"``). ``True`` is ``"log"`` for values that span a
        decade and are more evenly spaced on that scale, and else ``"linear"``. By default there is a trend
        only if no control is named, and no number in the column has samples enough to be a group.
    subject_key
        The ``obs`` column of patients or animals, if some gave several samples. The condition may differ
        between them, or within them. If it does both, the more precise of the two comparisons is made.
    pair_key
        Like `subject_key`, but donors are only ever compared with themselves.
    covariates
        ``obs`` columns to allow for, such as batch, sex or age. Numbered batches are read as labels, and ages
        and doses as numbers, by their names and values. Categories are always labels.
        A covariate that coincides with the condition is refused. After :func:`timeflow.pp.align` without
        anchors, the measured values are tested, and its batches are added if they cross the conditions.
    exclude
        The names of samples to leave out. The anchors of :func:`timeflow.pp.align` always are.
    reference
        The reference on which `adata` was projected. Its samples are then the controls.
    each_sample
        Score each sample by itself against the range of the controls. `alpha` then holds for each sample.
        This is what happens with a `reference` and no `condition_key`.
    pseudotime_key, lineages, fate_key
        As in :func:`trends`.
    markers
        The markers to test. By default all, or none if there are over 2,000.
    layer
        The layer with their values. By default those that :func:`trends` reads for groups.
    alpha
        The adjusted p-value up to which a difference is a finding.
    correction
        What the adjusted p-values bound: the chance of any false finding (``"fwer"``), or the share of false
        ones among the markers' curves that differ (``"fdr"``), which finds more among many genes.
    key_added
        The prefix of the slot written.
    rng
        A seed or generator for the null distribution.
    copy
        Return a changed copy, instead of changing `adata`.

    Returns
    -------
    ``None``, or the copy, with these tables in ``uns["timeflow_compare"]``. Their ``measure`` is
    ``"abundance"`` (the spread of a lineage's cells along time), ``"share"`` (of a lineage, or of the
    cells without a time) or ``"marker"``. An ``effect`` is case minus control: a log₂ ratio for
    the first two, and in the marker's units for the last. ``lower`` and ``upper`` are its 95% band. In
    a trend it is a slope, and in an interaction a difference between two changes.

    ``"effects"``
        Each distinct effect once, by one of its findings, with all the ``lineages`` that show it.
    ``"findings"``
        Each stretch of time that differs, from ``start`` to ``end``, with its clearest ``time``.
        ``staining`` marks those that a difference in staining between the groups would explain as well.
    ``"tests"``
        Each curve at its clearest time, with ``p_value`` and ``p_adjusted``.
    ``"curves"``
        Each curve at each time that has enough cells, with the mean and spread of both sides. ``smoothing``
        is the width of its window, which is larger for an abundance that differs only broadly.
    ``"contrasts"``
        The ``meaning`` of each comparison's effects, its numbers of subjects, whether it was made
        ``within_subjects``, its test and its least ``p_adjusted``. ``outside`` is the share of
        all curves' points whose band excludes 0: for one sample, the share outside the healthy range.
    ``"samples"``
        The samples' labels, covariates and sizes, and what their projection noticed.

    Examples
    --------
    >>> import anndata
    >>> parts = {f"P{i}": tf.datasets.simulated_marrow(2_000, patient=i, rng=i) for i in range(1, 9)}
    >>> adata = anndata.concat(parts, label="sample", index_unique=":")
    >>> ill = adata.obs["sample"].isin(["P1", "P2", "P3", "P4"]).to_numpy()
    >>> adata.obs["diagnosis"] = ["ill" if flag else "healthy" for flag in ill]
    >>> adata.X[ill, 0] += 0.2
    >>> tf.tl.compare(adata, "sample", "diagnosis", control="healthy", pseudotime_key="true_time")
    >>> list(adata.uns["timeflow_compare"]["findings"]["marker"].unique())
    ['CD34']
    """
    columns, allowed = column_names(condition_key), list(dict.fromkeys(column_names(covariates)))
    controls = list(control) if isinstance(control, list | tuple) else [control] * (control is not None)
    each_sample, donor_key = each_sample or not columns, subject_key or pair_key
    _check_design(
        columns, controls, trend, [subject_key, pair_key], allowed, reference is not None, each_sample
    )
    if not 0 < alpha < 1:
        raise ValueError(f"alpha must lie between 0 and 1, not {alpha}.")
    if correction not in ("fwer", "fdr"):
        raise ValueError(f'correction must be "fwer" or "fdr", not {correction!r}.')
    with logged("compare"):
        require_cells(adata)
        pseudotime_key = pseudotime_key or own_pseudotime(adata, key_added)
        cells, excluded = _without(adata, sample_key, exclude)
        samples = Design(cells).samples(sample_key)
        design, healthy = Design(cells, samples), None if reference is None else as_reference(reference)
        if trend is None and len(controls) < len(columns) and healthy is None and not each_sample:
            trend = only_a_trend(design, columns[-1])
        conditions = _conditions(design, columns, controls, trend, healthy, each_sample)
        questions = conditions[0].crossed(conditions[1]) if len(columns) > 1 else conditions[0].questions
        named = zip(["condition", "second_condition"][: len(columns)], conditions, strict=False)
        labels, subjects = {name: own.labels for name, own in named}, np.arange(len(samples.categories))
        if donor_key is not None:
            labels["pair" if pair_key else "subject"] = donors = design.subjects(donor_key)
            subjects = donors.codes.astype(np.intp)
        if keys.SUMMARY in adata.uns:
            read = stored_summaries(cells, samples, markers, lineages)
        else:
            read = summarise_cells(cells, samples, pseudotime_key, markers, lineages, fate_key, layer)

        doubts: list[Doubt] = []
        summary, paired = read.summary, pair_key is not None
        if healthy is not None:
            summary = _with_healthy(read, healthy)
            subjects = np.r_[subjects, len(subjects) + np.arange(len(healthy.samples))]
            doubts += _own_samples(list(samples.categories), read.summary, healthy)
        elif read.batch_key:
            allowed = _with_batches(design, allowed, read.batch_key, questions, subjects, paired)
        known = design.covariates(allowed, [read.batch_key])
        contrasts = [most_precise(strata(own, known, subjects, paired), summary) for own in questions]
        junk = junk_shares(cells, samples)
        junk = junk if healthy is None else np.r_[junk, healthy.panel.junk_shares(healthy.samples)]
        doubts += [*_overlap(contrasts, allowed), *unequal_losses(contrasts, junk, alpha), *read.doubts]
        _name_the_unused(contrasts, labels.get("subject", labels.get("pair")))
        if not each_sample:
            doubts += _dependence(
                design, [sample_key, *columns, *allowed, *read.checks], contrasts, summary, alpha
            )
        table = _sample_table(samples, labels, known, read)
        if not read.checks.empty:
            doubts += [*projection_caveats(table, read.aligned), *file_caveats(table)]
        n_joint = 1 if each_sample else len(contrasts)
        plan = Plan(contrasts, n_joint, alpha, correction == "fdr", read.may_be_staining, read.aligned)
        content, of_tests = compare_summaries(summary, plan, np.random.default_rng(rng))
        content |= {"samples": table, "units": read.units}
        doubts += _staining(content["effects"], allowed, read.aligned)

        used = [sample_key, *columns, *filter(None, [donor_key]), *allowed]
        inputs = replace(read.inputs, obs=[*read.inputs.obs, *used])
        params = {
            "sample_key": sample_key,
            "condition_key": columns if len(columns) > 1 else next(iter(columns), None),
            "control": [own.control for own in conditions] if len(columns) > 1 else conditions[0].control,
            "trend": trend or None,
            "subject_key": subject_key,
            "pair_key": pair_key,
            "paired": paired,
            "covariates": allowed or None,
            "exclude": excluded or None,
            "alpha": alpha,
            "correction": correction,
            "pseudotime_key": pseudotime_key,
            "span": summary.span,
            "aligned": read.aligned,
        }
        result = Result(
            "compare", keys.Keys(key_added).compare, inputs, {}, content, params, doubts + of_tests
        )
        adata = store(adata, result, copy=copy)
    return adata if copy else None


def _without(
    adata: AnnData, sample_key: str, exclude: str | Iterable[str] | None
) -> tuple[AnnData, list[str]]:
    """Give a view of the other samples, without anchors, and the names of those that are left out."""
    anchors = are_anchors(adata)
    if exclude is None:
        return adata[~anchors] if anchors.any() else adata, []
    names = list(map(str, [exclude] if np.isscalar(exclude) else exclude))
    samples = read_labels(adata, sample_key)
    for name in names:
        if name not in samples.categories:
            raise KeyError(f"obs[{sample_key!r}] has no sample {name!r}. {suggest(name, samples.categories)}")
    if (left_out := samples.isin(names) | anchors).all():
        raise ValueError("exclude= names every sample. Leave some in.")
    return adata[~left_out], names


def _conditions(
    design: Design,
    columns: list[str],
    controls: Sequence[object],
    trend: bool | TrendScale | None,
    healthy: Reference | None,
    each_sample: bool,
) -> list[Condition]:
    if healthy is not None:
        return [Condition.of_reference(design, next(iter(columns), None), len(healthy.samples), each_sample)]
    return [
        Condition.of_amounts(design, key, control, trend if isinstance(trend, str) else None)
        if trend and key == columns[-1]
        else Condition.of_groups(design, key, control, each_sample)
        for key, control in zip_longest(columns, controls)
    ]


def _with_batches(
    design: Design,
    covariates: list[str],
    batch_key: str,
    questions: list[Question],
    subjects: Ints,
    paired: bool,
) -> list[str]:
    """Add the batches that were aligned to the covariates, if a test can tell them from the conditions."""
    with suppress(KeyError, ValueError):
        wider = design.covariates(names := list(dict.fromkeys([*covariates, batch_key])), [batch_key])
        if all(strata(own, wider, subjects, paired)[0].layout.design.testable for own in questions):
            return names
    return covariates


def _overlap(contrasts: list[Contrast], covariates: list[str]) -> Iterator[Doubt]:
    """Tell if the covariates cost as much power as half of the samples would."""
    if (contrast := min(contrasts, key=lambda own: own.tolerance)).tolerance < 0.5:
        yield Doubt(
            "confounded",
            f"The covariates {covariates} explain {1 - contrast.tolerance:.0%} of how the samples differ in "
            f"{contrast.name!r}, so true differences can go unfound.",
        )


def _name_the_unused(contrasts: list[Contrast], subjects: pd.Categorical | None) -> None:
    for contrast in contrasts:
        if contrast.within and subjects is not None:
            unused = subjects[contrast.question.terms.index.difference(pd.Index(contrast.rows))]
            if lone := list(unused.dropna().unique()):
                logger.warning(
                    "%s lack a partner, and are left out of the comparison of %r.", lone[:10], contrast.name
                )


def _dependence(
    design: Design, known: list[str], contrasts: list[Contrast], summary: Summary, alpha: float
) -> Iterator[Doubt]:
    """Tell of a column, such as the patient, whose samples are too alike to count as independent."""
    donors = np.full(len(summary.cells), -1)  # Those of a reference have no labels.
    columns = [
        (name, np.r_[labels.codes, donors[len(labels) :]])
        for name, labels in design.groupings().items()
        if name not in known
    ]
    tests = []
    for contrast in contrasts:
        if contrast.layout.design.testable and (found := dependent_groupings(contrast, columns)):
            shared = shared_within(summary.of_samples(contrast.rows), contrast.layout, list(found.values()))
            tests += [(p, share, name) for name, (share, p) in zip(found, shared, strict=True)]
    if tests and min(tests)[0] * len(tests) <= alpha:
        _, share, name = min(tests)
        yield Doubt(
            "repeated samples",
            f"Samples that share obs[{name!r}] are alike: it explains {share:.0%} of the differences "
            "within the groups. They were counted as independent, which makes false findings. If it names "
            f"patients, animals or cages, pass subject_key={name!r}. If it crosses the groups, as a batch "
            f"may, pass covariates={name!r}.",
        )


def _staining(effects: pd.DataFrame, covariates: list[str], aligned: bool) -> Iterator[Doubt]:
    """Tell which effects brighter or dimmer staining would explain."""
    if (marked := effects[effects["staining"]]).empty:
        return
    named = (
        listed(short_names(list(marked.query("measure == 'marker'")["marker"].unique()))) or "some markers"
    )
    moved = "Such a shift also moves cells along pseudotime, and may have caused the other findings. "
    verdict = (
        f"If the runs of staining are among the covariates ({', '.join(covariates)}), and the instrument's "
        "settings were the same for all files of a run, it is biology."
        if covariates
        else "If the groups were stained and measured alike, it is biology. If not, give the batch as a "
        "covariate, or align the batches with anchor samples."
    )
    yield Doubt(
        "staining",
        f"Another gain and offset in staining would explain the change in {named} as well. From these "
        f"values alone, a shift and biology cannot be told apart. {moved * (not aligned)}{verdict}",
    )


def _own_samples(samples: list[str], summary: Summary, reference: Reference) -> Iterator[Doubt]:
    donors = set(zip(reference.samples, reference.healthy.cells, strict=True))
    if own := [name for name, size in zip(samples, summary.cells, strict=True) if (name, size) in donors]:
        message = f"{own[:20]} are among the reference's samples, so they are compared with themselves."
        yield Doubt("own reference", message)


def _sample_table(
    samples: pd.Categorical, labels: dict[str, pd.Categorical], covariates: pd.DataFrame, read: Samples
) -> pd.DataFrame:
    """List the samples, with what their projection noticed."""
    table = pd.DataFrame({"sample": samples.categories, **labels, "cells": read.summary.cells.astype(int)})
    own = covariates.reset_index(drop=True).rename(columns=keys.storable)
    table = table.join(read.checks)
    own = own.rename(columns=lambda name: f"{name} (covariate)" if name in table else name)
    return table.join(own).rename(index=str)


def _check_design(
    columns: list[str],
    controls: Sequence[object],
    trend: bool | str | None,
    donor_keys: list[str | None],
    covariates: list[str],
    has_reference: bool,
    each_sample: bool,
) -> None:
    if not (columns or has_reference):
        raise ValueError("There is nothing to compare with. Pass condition_key= or reference=.")
    if len(columns) > 2 or len(set(columns)) < len(columns):
        raise ValueError(
            f"An interaction is of two different columns, not of {columns}. Pass any others as covariates=."
        )
    if has_reference and controls:
        raise ValueError("The reference's samples are the controls, so leave out control=.")
    if len(controls) > len(columns):
        raise ValueError(f"Name at most one control for each of {columns}, not {list(controls)}.")
    if trend not in (None, True, False, *get_args(TrendScale)):
        raise ValueError(f'trend must be True, False, "linear", "log" or "rank", not {trend!r}.')
    if (trend or len(columns) > 1) and (has_reference or each_sample):
        raise ValueError(
            "A trend or an interaction is tested among the samples themselves, so leave out reference= and "
            "each_sample=."
        )
    if has_reference and covariates:
        raise ValueError(
            "The reference knows no covariates of its samples. Leave out covariates=, or project those "
            "samples too and name them with control=."
        )
    subject_key, pair_key = donor_keys
    if pair_key is not None and (has_reference or each_sample or subject_key is not None):
        raise ValueError(
            "Pairs do not go with reference=, each_sample= or subject_key=, so leave out pair_key=."
        )
    if subject_key is not None and each_sample:
        raise ValueError(
            "Each sample is scored by itself, so leave out subject_key=. To score each subject's cells "
            f"together, pass sample_key={subject_key!r}."
        )


def _with_healthy(read: Samples, reference: Reference) -> Summary:
    """Add the reference's samples after the others."""
    if read.ordering != reference.identity:
        raise ValueError("These cells were not projected on this reference. Run tf.tl.project with it first.")
    summary = read.summary
    healthy = reference.healthy
    if foreign := [name for name in summary.lineages if name not in healthy.lineages]:
        raise ValueError(f"The reference has no lineages {foreign}. Use its own, under their names.")
    # To fit the reference better than its own samples do is no finding.
    timed, usual = summary.counts[:, 0].sum(axis=1), healthy.counts[:, 0].sum() / healthy.cells.sum()
    summary = replace(summary, cells=np.maximum(summary.cells, timed / usual))
    markers = [name for name in summary.markers if name in healthy.markers]
    return Summary.stack([part.narrowed(summary.lineages, markers) for part in (summary, healthy)])
