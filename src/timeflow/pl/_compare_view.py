"""Look up the curves of one contrast in a stored comparison."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.data.records import read_current
from timeflow.numerics.arrays import Floats
from timeflow.panel.matching import find_markers, suggest
from timeflow.pl._colors import PALETTE, palette
from timeflow.pl._figure import time_label
from timeflow.stats.cohorts.profiles import GRID

_MOST_LINEAGES = 12


class View:
    """One contrast of a stored comparison. Abundance goes by the marker name ``""``."""

    def __init__(self, adata: AnnData, key: str, contrast: str | None) -> None:
        stored = read_current(adata, keys.Keys(key).compare, "compare")
        sizes = stored["contrasts"].set_index("contrast")
        self.name = str(sizes.index[0] if contrast is None and len(sizes) == 1 else contrast)
        if self.name not in sizes.index:
            raise KeyError(f"Name one of the comparisons with contrast=. {suggest(self.name, sizes.index)}")
        self.params, self.sizes = stored["params"], sizes.loc[self.name]
        self.tests, self.curves = (stored[t][stored[t]["contrast"] == self.name] for t in ("tests", "curves"))
        self.shares = self.curves[self.curves["measure"] == "share"].set_index("lineage")
        self._effects = stored.entry.get("effects", stored["findings"]).query("contrast == @self.name")
        self._samples, self._number = stored.entry.get("sample_curves"), sizes.index.get_loc(self.name)
        self.curves = self.curves[self.curves["measure"] != "share"]
        self.grid = np.interp(GRID, [0, 1], self.params["span"])
        self.time_label = time_label(self.params["pseudotime_key"])
        sides = [str(self.params["control"]), self.name]
        chosen = keys.colors(self.params.get("condition_key", "")) in adata.uns and sides[0] != sides[1]
        self.colors = (
            list(palette(adata, self.params["condition_key"], sides).values())
            if chosen
            else [PALETTE[0], PALETTE[5]]
        )

    def lineages(self, wanted: str | Iterable[str] | None) -> list[str]:
        tested = list(self.curves["lineage"].unique())
        if not tested:
            raise ValueError(f"{self.name} has too few cells with a pseudotime for any curve.")
        if wanted is None:
            clearest = list(self.tests.loc[self.tests["measure"] != "share", "lineage"].unique())
            return [name for name in tested if name in clearest[:_MOST_LINEAGES]]
        names = [keys.storable(name) for name in ([wanted] if isinstance(wanted, str) else wanted)]
        if missing := [name for name in names if name not in tested]:
            raise KeyError(f"The lineage {missing[0]!r} has no tested curves. {suggest(missing[0], tested)}")
        return names

    def markers(self, lineage: str, wanted: str | Iterable[str] | None, n_top: int) -> list[str]:
        tests = self.tests[self.tests["measure"] == "marker"]
        if wanted is None:
            return list(tests.loc[tests["lineage"] == lineage, "marker"].head(n_top))
        tested = list(tests["marker"].unique())
        return [tested[i] for i in find_markers(wanted, tested)]

    def curve(self, lineage: str, marker: str) -> pd.DataFrame:
        """Give a row for each time of the grid, empty where there were too few cells."""
        rows = self.curves[(self.curves["lineage"] == lineage) & (self.curves["marker"] == marker)]
        return rows.set_index("time").reindex(self.grid)

    def clearest(self, n_top: int) -> list[tuple[str, str]]:
        """List the lineages and markers of the effects, or if there are none of the clearest tests."""
        self.lineages(None)
        tables = (table[table["measure"] != "share"] for table in (self._effects, self.tests))
        table = next(table for table in tables if len(table))
        return list(dict.fromkeys(zip(table["lineage"], table["marker"], strict=True)))[:n_top]

    def samples(self, lineage: str, measure: str, marker: str) -> list[Floats]:
        """Give the controls' own curves, and the cases', as samples × times."""
        if self._samples is None:
            return [np.empty((0, len(GRID)))] * 2
        row = int((self._samples["curves"].astype(str) == [lineage, measure, marker]).all(axis=1).argmax())
        return [
            self._samples["values"][self._samples["sides"][self._number] == side, row] for side in (-1, 1)
        ]

    def differs(self, table: pd.DataFrame) -> np.ndarray:
        """Tell which rows are findings."""
        return (table["p_adjusted"] <= self.params["alpha"]).to_numpy()
