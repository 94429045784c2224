"""Read the design of a time course: its captures, batches, conditions and replicates."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.course.pilot import Groups
from timeflow.data.captures import Captures, read_captures
from timeflow.data.design import Design, control_condition
from timeflow.numerics.arrays import Ints


@dataclass(frozen=True)
class Study:
    """Each cell's labels, and the `groups` of cells with one condition and one capture.

    The first of the `conditions` is the control. `capture_of_group` holds places in `captures`.
    """

    captures: Captures
    batches: pd.Categorical | None
    conditions: pd.Categorical | None
    replicates: pd.Categorical | None
    groups: Groups
    capture_of_group: Ints
    columns: list[str]  # in `obs`


def read_study(
    adata: AnnData,
    capture_key: str,
    batch_key: str | None,
    condition_key: str | None,
    control: object,
    sample_key: str | None,
) -> Study:
    """Read the labels, and refuse a design from which no course can be fitted."""
    captures = read_captures(adata, capture_key)
    if len(captures.times) < 2:
        raise ValueError(
            f"All cells have the same capture time, {captures.labels[0]}, and DeLorean needs two. "
            "For a single snapshot, use tf.tl.pseudotime."
        )
    design = Design(adata)
    batches = None if batch_key is None else design.batches(batch_key)
    if condition_key is None:
        if control is not None or sample_key is not None:
            raise ValueError("control= and sample_key= compare conditions. Name those with condition_key=.")
        everyone = np.arange(len(captures.times))
        groups = Groups(captures.codes, captures.times, 0 * everyone)
        return Study(
            captures, batches, None, None, groups, everyone, [*filter(None, [capture_key, batch_key])]
        )

    conditions = design.conditions(condition_key)
    name = control_condition(conditions, control, condition_key)
    conditions = conditions.reorder_categories([name, *conditions.categories.drop(name)])
    pairs, of_cell = np.unique(
        conditions.codes * np.intp(len(captures.times)) + captures.codes, return_inverse=True
    )
    condition, capture = np.divmod(pairs, len(captures.times))
    if len(lacking := conditions.categories[np.bincount(condition) < 2]):
        raise ValueError(
            f"The conditions {list(lacking)} were captured only once, and a speed needs two captures. Leave "
            "them out, or fit without condition_key=."
        )
    sample_key = sample_key or (keys.SAMPLE if keys.SAMPLE in adata.obs else None)
    replicates = None if sample_key is None else design.samples(sample_key)
    groups = Groups(of_cell, captures.times[capture], condition)
    columns = [*dict.fromkeys(filter(None, [capture_key, batch_key, condition_key, sample_key]))]
    return Study(captures, batches, conditions, replicates, groups, capture, columns)
