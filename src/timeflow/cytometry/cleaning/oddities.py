"""Name the files that cleaning treated otherwise than the rest, or found to be unlike them."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from timeflow.cytometry.cleaning.junk import PASS, REASONS
from timeflow.cytometry.cleaning.modes import OUTLIER_SDS, robust_sd
from timeflow.data.doubts import Doubt
from timeflow.panel.matching import listed

CUT_COLUMNS = ["file", "reason", "channel", "cut", "source"]
SHARED, OWN, GIVEN = "shared", "own", "given"
SCATTER = ["forward scatter", "side scatter"]
# A file that loses this much was badly prepared or badly run, and what is left of it may be biased.
_HEAVY_LOSS = 0.5
# However alike the other files are, a file is unlike them only beyond these factors.
_UNLIKE = {"share that passed": 1.2, "number of events": 4} | dict.fromkeys(SCATTER, 1.3)
_FEWEST_FILES = 3


def file_doubts(files: pd.DataFrame, cuts: pd.DataFrame, reference: pd.DataFrame) -> list[Doubt]:
    """Go through the tables of the `files` and their `cuts`. A `reference`'s files count among the rest."""
    doubts, lost = (
        [],
        (1 - files[PASS] / files["events"]).set_axis(files["file"]).sort_values(ascending=False),
    )
    if heavy := [f"{file} ({share:.0%})" for file, share in lost[lost > _HEAVY_LOSS].items()]:
        message = f"Most events were junk in {listed(heavy)}. The cells that remain may not be typical."
        doubts.append(Doubt("heavy loss", message))
    for reason in REASONS:
        unchecked = [
            file for file, own in zip(files["file"], files["unchecked"], strict=True) if reason in own
        ]
        if 0 < len(unchecked) < len(files):
            message = (
                f"The check for {reason!r} was made in the other files, but not in {listed(unchecked)}, "
                "for lack of a channel or of events. Look for such junk there, and gate it out."
            )
            doubts.append(Doubt("unchecked", message))
    return [*doubts, *_own_cuts(cuts, len(reference) > 0), *_unlike(files, reference)]


def _own_cuts(cuts: pd.DataFrame, has_reference: bool) -> Iterator[Doubt]:
    for reason, own in cuts[cuts["source"] == OWN].drop_duplicates(["file", "reason"]).groupby("reason"):
        named = [
            f"{file} ({channel} at {cut:,.0f})" if np.isfinite(cut) else file
            for file, channel, cut in zip(own["file"], own["channel"], own["cut"], strict=True)
        ]
        yield Doubt(
            "own cut",
            f"The {'reference' if has_reference else 'study'}'s cut for {reason!r} does not fit "
            f"{listed(named)}, where another was learned. If the instrument's settings or the staining "
            "differed, that is right. Look at tf.pl.qc, and if not, give one cut for all files with cuts=.",
        )


def _unlike(files: pd.DataFrame, reference: pd.DataFrame) -> Iterator[Doubt]:
    """Find the outliers among the files, by the median and the median absolute deviation of logarithms."""
    table = pd.concat([files, reference], ignore_index=True) if len(reference) else files
    table = table.assign(
        **{"share that passed": table[PASS] / table["events"], "number of events": table["events"]}
    )
    for name, factor in _UNLIKE.items():
        values = table[name].to_numpy(float)
        logs = np.log(np.where(np.isfinite(values) & (values > 0), values, np.nan))
        if len(known := logs[np.isfinite(logs)]) < _FEWEST_FILES:
            continue
        odd = np.abs(logs - np.median(known)) > max(np.log(factor), OUTLIER_SDS * robust_sd(known))
        style = ".0%" if name == "share that passed" else ",.0f"
        if named := [f"{table['file'][i]} ({values[i]:{style}})" for i in np.flatnonzero(odd[: len(files)])]:
            yield Doubt(
                "unlike the rest",
                f"The {name} is unlike the other files' {np.exp(np.median(known)):{style}} in "
                f"{listed(named)}. Check how they were prepared and run, and if a finding rests on them.",
            )
