"""Tables of a DeLorean fit."""

from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.course.convergence import GOOD_RHAT
from timeflow.course.moments import supported
from timeflow.course.stored import fitted_captures, read_fit
from timeflow.data.pseudotimes import read_numbers
from timeflow.data.records import read_record
from timeflow.data.slots import entry
from timeflow.data.values import Values
from timeflow.get.columns import Readings, in_units
from timeflow.get.descriptions import described
from timeflow.get.records import cell_table, doubts_along
from timeflow.numerics.arrays import Floats, Mask
from timeflow.panel.matching import find_markers


@described
def delorean(adata: AnnData, *, key: str = keys.DELOREAN) -> pd.DataFrame:
    """Get each cell's pseudotime in a time course.

    Parameters
    ----------
    adata
        Cells on which :func:`timeflow.tl.delorean` has run, or that were projected on a time course.
    {key}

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
    placed = keys.Keys(key).projection
    record = (
        read_record(adata, placed, "project") if placed in adata.uns else read_record(adata, key, "delorean")
    )
    return cell_table(adata, record, key)


@described
def genes(adata: AnnData, *, key: str = keys.DELOREAN) -> pd.DataFrame:
    """Get what a time course showed of each gene.

    Parameters
    ----------
    {course_input}
    {key}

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


@described
def profiles(
    adata: AnnData, genes: str | Iterable[str] | None = None, *, key: str = keys.DELOREAN
) -> pd.DataFrame:
    """Get the genes' profiles along a time course.

    Parameters
    ----------
    {course_input}
    genes
        The genes, fitted or not. By default all.
    {key}

    Returns
    -------
    A row for each ``gene`` and ``pseudotime`` of a grid, with the posterior ``mean`` and ``sd``.
    A course that branches has these for each ``lineage``.

    Examples
    --------
    >>> course = tf.datasets.simulated_time_course()
    >>> tf.tl.delorean(course, "hour", inference="variational")
    >>> tf.get.profiles(course, "gene_3").shape
    (200, 4)
    """
    grid, slots = read_record(adata, key, "delorean")["grid"], keys.DeLoreanKeys(key)
    rows = np.arange(adata.n_vars) if genes is None else find_markers(genes, adata.var_names)
    branched = slots.lineage_profiles in adata.varm
    tables = (
        (slots.lineage_profiles, slots.lineage_profiles_sd) if branched else (slots.profile, slots.profile_sd)
    )
    mean, sd = (np.atleast_3d(entry(adata.varm, slot, "varm")[rows]).swapaxes(1, 2) for slot in tables)
    gene, lineage, time = np.indices(mean.shape).reshape(3, -1)
    table = pd.DataFrame({"gene": pd.Categorical(adata.var_names[rows])[gene], "pseudotime": grid[time]})
    if branched:
        names = read_record(adata, keys.Keys(key).lineages, "lineages")["terminals"].index
        table.insert(1, "lineage", pd.Categorical.from_codes(lineage, names))
    return table.assign(mean=mean.ravel(), sd=sd.ravel())


@described
def conditions(
    adata: AnnData, *, samples: bool = False, genes: bool = False, key: str = keys.DELOREAN
) -> pd.DataFrame:
    """Get each condition's speed and lag against the control of a time course, or the genes that differ.

    Parameters
    ----------
    adata
        Cells on which :func:`timeflow.tl.delorean` has run with `condition_key`.
    samples
        Give instead the ``stage`` of each sample: the time at which the control looks like it, and
        whether it ``overlaps`` the control's course. Speed and lag rest on those that do.
    genes
        Give instead, for each ``condition`` and ``gene``, a test of whether it differs from the control at
        the same stage: the ``difference`` on the log scale at the ``capture`` where it is clearest, a
        ``p_value`` over all captures, and ``p_adjusted``, the false discovery rate among the condition's
        genes. Captures before or beyond the control's course are not tested.
    {key}

    Returns
    -------
    A row for each ``condition``, with its ``speed`` as a multiple of the control's, and its ``lag``: how far
    it is behind at its first capture. Each has a 95% interval and a p-value for no difference.
    ``errors_from`` tells what these rest on: ``"replicates"`` that were followed through time, the scatter
    of the ``"samples"``, or, with only two samples a side, the ``"cells"``, a lower bound.
    Speed and lag are NaN unless two captures of the condition overlap the control's course.

    Examples
    --------
    >>> course = tf.datasets.simulated_count_course(n_genes=500, speeds={"WT": 1, "KO": 0.5})
    >>> tf.tl.delorean(course, "hour", condition_key="condition", control="WT")
    >>> round(float(tf.get.conditions(course)["speed"].iloc[0]), 1)
    0.5
    """
    record = read_record(adata, key, "delorean")
    if "conditions" not in record.entry:
        raise KeyError("This course was fitted without conditions. Run tf.tl.delorean with condition_key=.")
    if samples and genes:
        raise ValueError("samples= and genes= give different tables. Ask for one at a time.")
    if genes and "differences" not in record.entry:
        raise KeyError("This course is from a release that tested no genes. Run tf.tl.delorean again.")
    return record["stages" if samples else "differences" if genes else "conditions"].reset_index(drop=True)


class Course:
    """A fit's `captures`, each cell's `labels` among them, and its `time`, wrapped into any cycle."""

    good_rhat = GOOD_RHAT

    def __init__(self, adata: AnnData, key: str) -> None:
        self._adata, self._key, self._slots = adata, key, keys.DeLoreanKeys(key)
        self._fit = read_fit(adata, key)
        self.params, self.grid = self._fit["params"], self._fit["grid"]
        self.captures, self.labels = fitted_captures(adata, key)
        self.branched = self._slots.lineage_profiles in adata.varm
        self.axis = f"pseudotime ({self.params['unit'] or self.params['capture_key']})"
        self.time = read_numbers(adata, self._slots.pseudotime)
        self.doubts = doubts_along(adata, self._slots.pseudotime, self._masks)
        if period := self.params.get("period"):
            self.time = self.grid[0] + (self.time - self.grid[0]) % period

    def expression(self, genes: str | Iterable[str] | None, n_top: int) -> list[Readings]:
        """Read some genes, or the `n_top` whose profiles vary most against their noise."""
        adata, slots = self._adata, self._slots
        if genes is None:
            means = entry(adata.varm, slots.lineage_profiles if self.branched else slots.profile, "varm")
            signal = means[:, supported(self.grid, self.time, self.params.get("period"))]
            ratio = signal.reshape(adata.n_vars, -1).var(axis=1) / adata.var[slots.omega].replace(0, np.nan)
            genes = ratio.dropna().nlargest(n_top).index
        return in_units(Values.stored(adata, self.params.get("layer")), genes)

    def curves(self, gene: str) -> dict[str, pd.DataFrame]:
        """Give a gene's :func:`profiles` in each lineage, as far as that has cells."""
        table = profiles(self._adata, gene, key=self._key)
        if not self.branched:
            return {"": table}
        ends = {name: self.time[cells].max(initial=-np.inf) for name, cells in self._masks.items()}
        return {
            name: table[(table["lineage"] == name) & (table["pseudotime"] <= end)]
            for name, end in ends.items()
        }

    def ranked(self, most: int) -> pd.DataFrame:
        """Take up to `most` evenly spaced cells, with the row of their ``capture`` and their ``rank``."""
        cells = delorean(self._adata, key=self._key).reset_index().assign(capture=self.labels.codes)
        parts = []
        for _, own in cells.sort_values("pseudotime").groupby("capture"):
            n = min(len(own), most // len(self.captures))
            parts.append(
                own.iloc[np.linspace(0, len(own) - 1, n).round().astype(int)].assign(
                    rank=(np.arange(n) + 0.5) / n
                )
            )
        return pd.concat(parts)

    def gains(self) -> Floats | None:
        """Give the evidence bound after each step of a variational fit, per cell and less the first."""
        if "chains" in self._fit:
            return None
        bounds = self._fit["diagnostics"]["bounds"]
        return (bounds - bounds[0]) / self.captures["n_cells"].sum()

    def diagnostics(self) -> pd.DataFrame:
        """Give the ``rhat`` and ``ess`` of each ``parameter``: the pseudotimes, and each gene's ψ and ω."""
        cells, genes = delorean(self._adata, key=self._key), self._fit["diagnostics"]["genes"]
        table = {
            name: np.r_[cells[name], genes[f"{name}_psi"], genes[f"{name}_omega"]] for name in ("rhat", "ess")
        }
        kinds = np.repeat([0, 1, 2], [len(cells), len(genes), len(genes)])
        return pd.DataFrame(table).assign(parameter=kinds)

    def traces(self) -> tuple[Floats, str, Floats]:
        """Give the log posterior as chains × draws, and the name and draws of the cell of largest R-hat."""
        worst = read_numbers(self._adata, self._slots.rhat).argmax()
        log_posterior, draws = self._fit["chains"]["log_posterior"], self._adata.obsm[self._slots.draws]
        return log_posterior, self._adata.obs_names[worst], draws[worst].reshape(log_posterior.shape)

    @property
    def _masks(self) -> Mapping[str, Mask]:
        return self._adata.obsm.get(keys.Keys(self._key).branch_masks, {})
