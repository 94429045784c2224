"""Tables of projections and comparisons."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import stats

from timeflow import keys
from timeflow.cytometry.units import Units
from timeflow.data.records import Record, read_current, read_record, stale
from timeflow.data.slots import column_names
from timeflow.get._units import UnitChoice, measured_effects, wants_instrument
from timeflow.get.descriptions import described
from timeflow.get.records import doubts_along
from timeflow.keys import ALL_CELLS
from timeflow.numerics.arrays import Floats
from timeflow.panel.matching import find_markers, suggest
from timeflow.stats.cohorts.profiles import GRID, WIDTHS
from timeflow.stats.cohorts.tables import CURVE

_MOST_LINEAGES, _MOST_LEVELS = 12, 6


@described
def projection(
    adata: AnnData, table: Literal["samples", "staining"] = "samples", *, key: str = keys.TIMEFLOW
) -> pd.DataFrame:
    """Get what a projection noticed about each sample. :func:`pseudotime` gives its cells.

    Parameters
    ----------
    adata
        Cells on which :func:`timeflow.tl.project` has run.
    table
        One of the tables that :func:`timeflow.tl.project` describes.
    {key}

    Returns
    -------
    The table, which describes the samples as they were projected.

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(1_000, n_lineages=1)
    >>> tf.tl.pseudotime(adata, root=adata.uns["root"])
    >>> patient = tf.datasets.simulated_marrow(500, n_lineages=1, rng=1)
    >>> tf.tl.project(patient, tf.Reference.from_adata(adata))
    >>> tf.get.projection(patient)["cells"].tolist()
    [500]
    """
    record = read_record(adata, keys.Keys(key).projection, "project")
    if (record.n_cells or 0) < adata.n_obs:  # A join keeps the tables of one part at most.
        raise stale(record)
    return _table(record, table)


@described
def compare(
    adata: AnnData,
    table: Literal["effects", "findings", "tests", "curves", "contrasts", "samples"] = "findings",
    *,
    units: UnitChoice = "transformed",
    key: str = keys.TIMEFLOW,
) -> pd.DataFrame:
    """Get a table of a comparison.

    Parameters
    ----------
    adata
        The cells or summaries on which :func:`timeflow.tl.compare` has run, all of them.
    table
        One of the tables that :func:`timeflow.tl.compare` describes.
    units
        ``"instrument"`` undoes the scaling and the transform. The four tables of curves then hold each side's
        typical intensity as ``control`` and ``case``, their difference as ``effect``, and their ``ratio``,
        unless a side is as dim as the noise. A slope or an interaction is taken at the controls' level.
    {key}

    Returns
    -------
    The table.

    Examples
    --------
    >>> import numpy
    >>> adata = tf.datasets.simulated_marrow(3_000)
    >>> adata.obs["sample"] = numpy.arange(3_000) % 6
    >>> adata.obs["treated"] = adata.obs["sample"] < 3
    >>> tf.tl.compare(adata, "sample", "treated", pseudotime_key="true_time")
    >>> tf.get.compare(adata, "contrasts")["cases"].tolist()
    [3]
    """
    record = read_current(adata, keys.Keys(key).compare, "compare")
    stored = _table(record, table)
    if not wants_instrument(units) or "effect" not in stored:
        return stored
    if "control" not in stored:
        point = [*CURVE, "time"]
        stored = stored.merge(record["curves"][[*point, "control"]], "left", point)
    return measured_effects(stored, Units.from_text(record.entry.get("units")))


def _table(record: Record, name: str) -> pd.DataFrame:
    tables = [own for own, value in record.entry.items() if isinstance(value, pd.DataFrame)]
    if name not in tables:
        raise KeyError(f"uns[{record.name!r}] has no table {name!r}. {suggest(name, tables)}")
    return record[name].reset_index(drop=True)


def is_broad(table: pd.DataFrame, params: Mapping[str, Any]) -> pd.Series:
    """Flag the rows of abundance that were tested over a wider window than the samples' curves have."""
    return table.reindex(columns=["smoothing"])["smoothing"] > 2 * WIDTHS[0] * np.ptp(params["span"])


class Contrast:
    """The rows of one contrast in the tables of a comparison. Abundance goes by the marker name ``""``."""

    def __init__(self, adata: AnnData, key: str, contrast: str | None, units: UnitChoice) -> None:
        stored = read_current(adata, keys.Keys(key).compare, "compare")
        sizes = stored["contrasts"].set_index("contrast")
        self.name = str(sizes.index[0] if contrast is None and len(sizes) == 1 else contrast)
        if self.name not in sizes.index:
            raise KeyError(f"Name one of the comparisons with contrast=. {suggest(self.name, sizes.index)}")
        self.params, self.sizes = stored.params, sizes.loc[self.name]
        self.units = Units.from_text(wants_instrument(units) and stored.entry.get("units"))
        self.control = str(np.ravel(self.params["control"])[0])
        self.meaning = self.sizes.get("meaning", f"{self.name} − {self.control}")
        self.conditions = column_names(self.params.get("condition_key"))
        self.has_two_sides = not self.params.get("trend") and len(self.conditions) < 2
        self.grid = np.interp(GRID, [0, 1], self.params["span"])
        self._stored, self._number = stored, sizes.index.get_loc(self.name)
        self._tests, self._curves = self._rows("tests"), self._rows("curves")
        self.doubts = doubts_along(
            adata, self.params["pseudotime_key"], stored["curves"]["lineage"].unique(), stored.name
        )

    def lineages(self, wanted: str | Iterable[str] | Literal[False] | None) -> list[str]:
        """Check some lineages' names, or list those that differ most clearly."""
        tested = list(self._curves["lineage"].unique())
        if not tested:
            raise ValueError(f"{self.name} has too few cells with a pseudotime for any curve.")
        if wanted is None:
            return [name for name in tested if name in self._tests["lineage"].unique()[:_MOST_LINEAGES]]
        names = [ALL_CELLS] if wanted is False else list(map(keys.storable, column_names(wanted)))
        if missing := [name for name in names if name not in tested]:
            raise KeyError(f"The lineage {missing[0]!r} has no tested curves. {suggest(missing[0], tested)}")
        return names

    def markers(self, lineage: str, wanted: str | Iterable[str] | None, n_top: int) -> list[str]:
        """Find some markers, or list those that differ most clearly in a lineage."""
        tests = self._tests[self._tests["measure"] == "marker"]
        if wanted is None:
            return list(tests.loc[tests["lineage"] == lineage, "marker"].head(n_top))
        tested = list(tests["marker"].unique())
        return [tested[i] for i in find_markers(wanted, tested)]

    def clearest(self, n_top: int) -> list[tuple[str, str]]:
        """List the lineages and markers of the effects, or if there are none of the clearest tests."""
        self.lineages(None)
        effects = self._rows("effects" if "effects" in self._stored.entry else "findings")
        table = effects if len(effects) else self._tests
        return list(dict.fromkeys(zip(table["lineage"], table["marker"], strict=True)))[:n_top]

    def curve(self, lineage: str, marker: str) -> pd.DataFrame:
        """Give a row for each time of the grid, empty where there were too few cells."""
        rows = self._curves[(self._curves["lineage"] == lineage) & (self._curves["marker"] == marker)]
        return self._judged(rows.set_index("time").reindex(self.grid))

    def effect(self, lineage: str, marker: str) -> list[Floats]:
        """Give the effect at each time in the chosen units, and the ends of its band."""
        curve = measured_effects(self.curve(lineage, marker), self.units)
        return [curve[name].to_numpy() for name in ("effect", "lower", "upper")]

    def sides(self, lineage: str, marker: str) -> Iterator[tuple[Floats, Floats]]:
        """Give each arm's mean with the ends of its band, and its samples' curves. Controls come first."""
        curve, measure = self.curve(lineage, marker), "marker" if marker else "abundance"
        if self.has_two_sides and not is_broad(curve, self.params).any():
            sides = zip(self._bands(curve), self._samples(lineage, measure, marker), strict=True)
        else:
            # Bands would say nothing of a test in which arms share subjects, or that smoothed more widely.
            of_cell = lineage, measure, marker
            arms = self._samples(*of_cell) if self.has_two_sides else list(self.of_arms(*of_cell).values())
            sides = zip(([pd.DataFrame(own).mean()] * 3 for own in arms), arms, strict=True)
        for band, own in sides:
            lines = np.where(curve["effect"].notna(), np.vstack([*band, own]), np.nan)
            lines = lines if marker else 2**lines
            yield lines[:3], lines[3:]

    def _bands(self, curve: pd.DataFrame) -> Iterator[list[pd.Series]]:
        for side in ("control", "case"):
            n, mean = self.sizes[f"{side}s"], curve[side]
            margin = stats.t.ppf(0.975, n - 1) * curve[f"{side}_sd"] / np.sqrt(n)
            if self.sizes["cases"] == 1 and side == "control":
                # The band is where one more control would fall, had it as many cells as this sample.
                margin = curve["upper"] - curve["effect"]
            yield [mean, mean - margin, mean + margin]

    def arms(self) -> pd.DataFrame:
        """Give the ``name`` of each drawn sample's arm, its ``side``, and the ``level`` of its dose or visit.

        Levels run from 0 to 1, and many doses are joined into ranges. The index is that of the samples.
        """
        sides, samples = self._stored["sample_curves"]["sides"][self._number], self._stored["samples"]
        samples = samples.reset_index(drop=True)[sides != 0]
        labels = samples.get("second_condition", samples["condition"]).cat.remove_unused_categories()
        level = labels.cat.codes.astype(int)
        if not self.params.get("trend"):
            level = (labels != self.params["control"][1]).astype(int)
        elif level.max() >= _MOST_LEVELS:
            level = level * (_MOST_LEVELS // 2) // (level.max() + 1)
        ends = labels.sort_values().astype(str).groupby(level).agg(["first", "last"])
        ranges = ends["first"].where(ends["first"] == ends["last"], ends["first"] + " to " + ends["last"])
        name = f"{self.conditions[-1]} " + level.map(ranges)
        if len(self.conditions) > 1:
            name = samples["condition"].astype(str) + ", " + name
        arms = pd.DataFrame({"name": name, "side": sides[sides != 0] > 0, "level": level / level.max()})
        return arms.sort_values(["side", "level"], kind="stable")

    def of_arms(self, lineage: str, measure: str, marker: str) -> dict[str, Floats]:
        """Give each arm's samples × times."""
        values = self._values(lineage, measure, marker)
        return {str(name): values[own.index] for name, own in self.arms().groupby("name", sort=False)}

    def shares(self) -> pd.DataFrame:
        """Give the test of each lineage's size, with any two sides' ``samples`` less the controls' mean."""
        tests = self._judged(self._rows("tests", shares=True)).sort_values("effect")
        if tests.empty:
            raise ValueError("There are no lineages whose sizes could be drawn. Run tf.tl.lineages first.")
        control = self._rows("curves", shares=True).set_index("lineage")["control"]
        return tests.assign(
            samples=[
                [own[:, 0] - control[name] for own in self._samples(name, "share", "")] * self.has_two_sides
                for name in tests["lineage"]
            ]
        )

    def _rows(self, name: str, shares: bool = False) -> pd.DataFrame:
        table = self._stored[name]
        return table[(table["contrast"] == self.name) & ((table["measure"] == "share") == shares)]

    def _judged(self, table: pd.DataFrame) -> pd.DataFrame:
        return table.assign(differs=table["p_adjusted"] <= self.params["alpha"])

    def _samples(self, lineage: str, measure: str, marker: str) -> list[Floats]:
        """Give the controls' own curves, and the cases', as samples × times."""
        if (samples := self._stored.entry.get("sample_curves")) is None:
            return [np.empty((0, len(GRID)))] * 2
        values = self._values(lineage, measure, marker)
        return [values[samples["sides"][self._number] == side] for side in (-1, 1)]

    def _values(self, lineage: str, measure: str, marker: str) -> Floats:
        samples = self._stored["sample_curves"]
        row = (samples["curves"].astype(str) == [lineage, measure, marker]).all(axis=1).argmax()
        return samples["values"][:, row]
