"""Compare conditions, or single patients with a healthy range, along pseudotime."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.data.design import MAX_CONDITIONS, MAX_SAMPLES, Design, control_condition
from timeflow.data.doubts import Doubt
from timeflow.data.pseudotimes import own_pseudotime
from timeflow.data.records import Result, store
from timeflow.data.slots import require_cells
from timeflow.numerics.arrays import Seed
from timeflow.panel.markers import short_names
from timeflow.panel.matching import listed
from timeflow.progress import logged
from timeflow.reference.caveats import file_caveats, projection_caveats
from timeflow.reference.summaries import Samples, stored_summaries, summarise_cells
from timeflow.stats.cohorts.contrasts import Contrast, design_matrix, group_contrasts
from timeflow.stats.cohorts.least_squares import DesignMatrix
from timeflow.stats.cohorts.tables import Plan, compare_summaries
from timeflow.tl.reference import Reference, as_reference
from timeflow.trajectory.lineages import LineageChoice
from timeflow.trajectory.summary import Summary


def compare(
    adata: AnnData,
    sample_key: str = keys.SAMPLE,
    condition_key: str | None = None,
    *,
    control: str | None = None,
    covariates: str | Iterable[str] | None = None,
    pair_key: str | None = None,
    reference: Reference | str | os.PathLike[str] | None = None,
    each_sample: bool = False,
    pseudotime_key: str | None = None,
    lineages: LineageChoice = None,
    fate_key: str | None = None,
    markers: str | Iterable[str] | None = None,
    layer: str | None = None,
    alpha: float = 0.05,
    key_added: str = keys.TIMEFLOW,
    rng: Seed = 0,
    copy: bool = False,
) -> AnnData | None:
    """Test where along pseudotime cells accumulate or are missing, and which markers' curves differ.

    The sample is the unit of replication. Each gives one curve, and counts for less only if it has so few
    cells that they add noise. All cells and each lineage are tested. The adjusted p-values allow for all
    times, markers, lineages and conditions, so the chance of any false finding is at most `alpha`. A test
    needs 3 samples on one side, or 3 pairs. With fewer, there is a warning, and effects without p-values.

    Parameters
    ----------
    adata
        Samples on one pseudotime scale, ordered together or projected. Or their summaries,
        from :func:`timeflow.io.read_summaries`.
    sample_key
        The ``obs`` column of independent specimens.
    condition_key
        The ``obs`` column of conditions. Each is compared with the control.
    control
        The control condition. By default one with a name such as ``healthy``, ``mock`` or ``WT``, or else
        the first category.
    covariates
        ``obs`` columns to allow for, such as batch, sex or age. Numbered batches are read as labels, and ages
        and doses as numbers, by their names and values. Categories are always labels.
        A covariate that coincides with the condition is refused. After :func:`timeflow.pp.align` without
        anchors, the measured values are tested, and its batches are added if they cross the conditions.
    pair_key
        For a paired design, the ``obs`` column of donors. It is a covariate, for which each donor must have
        one sample in each condition.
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
    the first two, and in the marker's units for the last. ``lower`` and ``upper`` are its 95% band.

    ``"effects"``
        Each distinct effect once, by one of its findings, with all the ``lineages`` that show it.
    ``"findings"``
        Each stretch of time that differs, from ``start`` to ``end``, with its clearest ``time``.
        ``staining`` marks those that a difference in staining between the groups would explain as well.
    ``"tests"``
        Each curve at its clearest time, with ``p_value`` and ``p_adjusted``.
    ``"curves"``
        Each curve at each time that has enough cells, with the mean and spread of both sides.
    ``"contrasts"``
        Each comparison's numbers of samples, its test and its least ``p_adjusted``. ``outside`` is the share
        of all curves' points whose band excludes 0: for one sample, the share outside the healthy range.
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
    allowed = [covariates] if isinstance(covariates, str) else list(dict.fromkeys(covariates or []))
    _check_settings(condition_key, control, pair_key, allowed, reference is not None, each_sample, alpha)
    each_sample = each_sample or condition_key is None
    with logged("compare"):
        require_cells(adata)
        pseudotime_key = pseudotime_key or own_pseudotime(adata, key_added)
        samples = Design(adata).samples(sample_key)
        design, labels = Design(adata, samples), {}
        if condition_key is not None:
            labels["condition"] = design.conditions(
                condition_key, MAX_SAMPLES if each_sample else MAX_CONDITIONS
            )
        if pair_key is not None:
            labels["pair"] = design.subjects(pair_key)
        if keys.SUMMARY in adata.uns:
            read = stored_summaries(adata, samples, markers, lineages)
        else:
            read = summarise_cells(adata, samples, pseudotime_key, markers, lineages, fate_key, layer)

        doubts: list[Doubt] = []
        summary, groups = read.summary, labels.get("condition", pd.Categorical(samples.categories))
        if reference is None:
            control = control_condition(groups, control, str(condition_key))
            controls, groups = np.flatnonzero(groups == control), groups.remove_categories(control)
        else:
            summary = _with_healthy(read, healthy := as_reference(reference))
            doubts += _own_samples(list(samples.categories), read.summary, healthy)
            control, controls = keys.REFERENCE, np.arange(len(samples.categories), len(summary.cells))
        if each_sample:
            groups = pd.Categorical(samples.categories).set_categories(samples.categories[groups.codes >= 0])
        contrasts = group_contrasts(groups, controls, labels.get("pair"))
        if read.batch_key and reference is None:
            allowed = _with_batches(design, allowed, read.batch_key, contrasts)
        known = design.covariates(allowed, [read.batch_key])
        adjusted = known if pair_key is None else known.assign(**{pair_key: labels["pair"]})
        designs = [design_matrix(adjusted, contrast) for contrast in contrasts]
        doubts += _overlap(contrasts, designs, allowed)
        table = _sample_table(samples, labels, known, read)
        if not read.checks.empty:
            doubts += [*projection_caveats(table, read.aligned), *file_caveats(table)]
        n_joint = 1 if each_sample else len(contrasts)
        plan = Plan(contrasts, designs, n_joint, alpha, read.may_be_staining, read.aligned)
        content, of_tests = compare_summaries(summary, plan, np.random.default_rng(rng))
        content["samples"] = table
        doubts += _staining(content["effects"], allowed, read.aligned)

        params = {"sample_key": sample_key, "condition_key": condition_key, "pair_key": pair_key}
        inputs = replace(read.inputs, obs=[*read.inputs.obs, *filter(None, params.values()), *allowed])
        settings = {
            "control": control,
            "alpha": alpha,
            "pseudotime_key": pseudotime_key,
            "span": summary.span,
        }
        settings |= {"paired": pair_key is not None, "covariates": allowed or None, "aligned": read.aligned}
        result = Result(
            "compare", keys.Keys(key_added).compare, inputs, {}, content, params | settings, doubts + of_tests
        )
        adata = store(adata, result, copy=copy)
    return adata if copy else None


def _with_batches(
    design: Design, covariates: list[str], batch_key: str, contrasts: list[Contrast]
) -> list[str]:
    """Add the batches that were aligned to the covariates, if a test can tell them from the conditions."""
    with suppress(KeyError, ValueError):
        wider = design.covariates(names := list(dict.fromkeys([*covariates, batch_key])), [batch_key])
        if all(design_matrix(wider, contrast).testable for contrast in contrasts):
            return names
    return covariates


def _overlap(
    contrasts: list[Contrast], designs: list[DesignMatrix], covariates: list[str]
) -> Iterator[Doubt]:
    """Tell if the covariates cost as much power as half of the samples would."""
    contrast, design = min(zip(contrasts, designs, strict=True), key=lambda pair: pair[1].tolerance)
    if design.tolerance < 0.5:
        yield Doubt(
            "confounded",
            f"The covariates {covariates} explain {1 - design.tolerance:.0%} of which samples are "
            f"{contrast.name!r}, so true differences can go unfound.",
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


def _check_settings(
    condition_key: str | None,
    control: str | None,
    pair_key: str | None,
    covariates: list[str],
    has_reference: bool,
    each_sample: bool,
    alpha: float,
) -> None:
    if not 0 < alpha < 1:
        raise ValueError(f"alpha must lie between 0 and 1, not {alpha}.")
    if condition_key is None and not has_reference:
        raise ValueError("There is nothing to compare with. Pass condition_key= or reference=.")
    if has_reference and control is not None:
        raise ValueError("The reference's samples are the controls, so leave out control=.")
    if has_reference and covariates:
        raise ValueError(
            "The reference knows no covariates of its samples. Leave out covariates=, or project those "
            "samples too and name them with control=."
        )
    if pair_key is not None and (has_reference or each_sample):
        raise ValueError("Only conditions can be compared in pairs, so leave out pair_key=.")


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
