"""Tables of a DeLorean fit."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.access.inputs import entry
from timeflow.access.markers import find_markers
from timeflow.access.records import read_record
from timeflow.get._cells import cell_table


def delorean(adata: AnnData, *, key: str = keys.DELOREAN) -> pd.DataFrame:
    """Get each cell's pseudotime in a time course.

    Parameters
    ----------
    adata
        Cells on which :func:`timeflow.tl.delorean` has run.
    key
        The ``key_added`` of that tool.

    Returns
    -------
    A row for each cell, with the columns that the tool wrote to ``obs``, without their prefix.

    Examples
    --------
    >>> course = tf.datasets.simulated_time_course()
    >>> tf.tl.delorean(course, "hour", inference="variational")
    >>> list(tf.get.delorean(course))[:4]
    ['pseudotime', 'pseudotime_sd', 'pseudotime_lower', 'pseudotime_upper']
    """
    return cell_table(adata, read_record(adata, key, "delorean"), key)


def genes(adata: AnnData, *, key: str = keys.DELOREAN) -> pd.DataFrame:
    """Get what a time course showed of each gene.

    Parameters
    ----------
    adata
        Cells on which :func:`timeflow.tl.delorean` has run.
    key
        The ``key_added`` of that tool.

    Returns
    -------
    A row for each ``gene``, from the most temporal on: whether it was ``fitted``, its temporal variance
    ``psi``, its noise ``omega`` and its ``peak`` time.

    Examples
    --------
    >>> course = tf.datasets.simulated_time_course()
    >>> tf.tl.delorean(course, "hour", inference="variational")
    >>> list(tf.get.genes(course))
    ['gene', 'fitted', 'psi', 'omega', 'peak']
    """
    record = read_record(adata, key, "delorean")
    table = adata.var[[name for name in adata.var if ("var", name) in record.outputs]]
    table = table.rename(columns=lambda name: name.removeprefix(f"{key}_")).reset_index(names="gene")
    order = np.argsort((-table["psi"] / table["omega"]).fillna(0).to_numpy(), kind="stable")
    return table.iloc[order].reset_index(drop=True)


def profiles(
    adata: AnnData, genes: str | Iterable[str] | None = None, *, key: str = keys.DELOREAN
) -> pd.DataFrame:
    """Get the genes' profiles along a time course.

    Parameters
    ----------
    adata
        Cells on which :func:`timeflow.tl.delorean` has run.
    genes
        The genes, fitted or not. By default all.
    key
        The ``key_added`` of that tool.

    Returns
    -------
    A row for each ``gene`` and ``pseudotime`` of a grid, with the posterior ``mean`` and ``sd``.

    Examples
    --------
    >>> course = tf.datasets.simulated_time_course()
    >>> tf.tl.delorean(course, "hour", inference="variational")
    >>> tf.get.profiles(course, "gene_3").shape
    (200, 4)
    """
    grid, slots = read_record(adata, key, "delorean")["grid"], keys.DeLoreanKeys(key)
    rows = np.arange(adata.n_vars) if genes is None else find_markers(genes, adata.var_names)
    mean, sd = (entry(adata.varm, slot, "varm")[rows].ravel() for slot in (slots.profile, slots.profile_sd))
    names = pd.Categorical(adata.var_names[rows]).repeat(len(grid))
    return pd.DataFrame({"gene": names, "pseudotime": np.tile(grid, len(rows)), "mean": mean, "sd": sd})
