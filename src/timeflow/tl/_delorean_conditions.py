"""Tabulate how far the conditions of a time course have come, and at what speed."""

import numpy as np
import pandas as pd

from timeflow.access.study import Study
from timeflow.core.gp.conditions import interval_and_p, pace
from timeflow.core.gp.fit import Fit

_LEVEL = 0.95


def condition_tables(fit: Fit, study: Study) -> dict[str, pd.DataFrame]:
    """Give the ``stages`` of the samples and the pace of the ``conditions``, if there are any."""
    if study.conditions is None:
        return {}
    groups, prior, clock = study.groups, fit.model.priors.times, fit.pilot.clock
    replicates = study.replicates
    if replicates is None:
        replicates = pd.Categorical.from_codes(np.zeros_like(groups.of_cell), [""])
    n_replicates = len(replicates.categories)
    pairs, sample = np.unique(groups.of_cell * n_replicates + replicates.codes, return_inverse=True)
    (group, replicate), (offsets, informed) = np.divmod(pairs, n_replicates), fit.evidence
    usual = (np.bincount(groups.of_cell, informed) / np.bincount(groups.of_cell))[group]
    counts = usual * np.bincount(sample)
    readings = prior.centres[group] + np.bincount(sample, offsets) / counts
    stages, errors = clock.time(readings), clock.spread(readings, prior.sigma[group] / counts**0.5)
    condition, captures = groups.conditions[group], groups.captures[group]

    rows = []
    for code, name in enumerate(study.conditions.categories[1:], start=1):
        own = np.isin(condition, [0, code])
        found = pace(stages[own], errors[own], captures[own], replicate[own], condition[own] == code)
        row = {"condition": name, "control": study.conditions.categories[0]}
        for measure, value, half, p in zip(
            ["speed", "lag"], found.estimate, *interval_and_p(found, _LEVEL), strict=True
        ):
            row |= {measure: value, f"{measure}_lower": value - half, f"{measure}_upper": value + half}
            row[f"{measure}_p_value"] = p
        rows.append(row | {"errors_from": found.unit})
    table = {
        "condition": study.conditions.categories[condition],
        "sample": replicates.categories[replicate],
        "capture": captures,
        "stage": stages,
        "n_cells": np.bincount(sample),
    }
    return {"conditions": pd.DataFrame(rows), "stages": pd.DataFrame(table)}
