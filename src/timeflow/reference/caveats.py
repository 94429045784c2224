"""What a projection noticed about samples, as its own doubts and as those of a comparison."""

import re

import pandas as pd

from timeflow.data.doubts import Doubt
from timeflow.trajectory.placement import USUAL_SHARE

_NOTABLY_NOVEL = 5 * (1 - USUAL_SHARE)
_NOTABLY_FOREIGN = 0.002  # Healthy samples have about a tenth of this.
_FEWEST_CELLS = 10  # Fewer are strays, however small the sample.
_MOST_NAMED = 8


def projection_caveats(samples: pd.DataFrame, aligned: bool) -> list[Doubt]:
    """Give a doubt for each kind of oddity in the table of samples that a projection made."""
    kept = samples["novel_share"] - samples["foreign_share"]
    foreign = samples.assign(share=samples["foreign_share"], markers=samples["foreign_markers"])
    novel = samples.assign(share=kept, markers=samples["novel_markers"])
    remedy = (
        "They were aligned to place their cells, and are tested as they were measured."
        if aligned
        else "If the staining is the cause, and not the biology, align them."
    )
    sentences = {
        "A population that the reference lacks has no pseudotime, in {}.": _populations(
            foreign, _NOTABLY_FOREIGN
        ),
        "Many cells are unlike the reference's, but keep their pseudotime, in {}.": _populations(
            novel, _NOTABLY_NOVEL
        ),
        "Markers have shifted in {}. " + remedy: _markers(samples, "shifted_markers"),
        "Some of the reference's markers are missing in {}. The other markers placed their cells, less "
        "precisely, and the missing ones are tested in the other samples.": _markers(
            samples, "lacking_markers"
        ),
    }
    kinds = "foreign cells", "novel cells", "shifted markers", "missing markers"
    return [
        Doubt(kind, sentence.format(_named(items)))
        for kind, (sentence, items) in zip(kinds, sentences.items(), strict=True)
        if items
    ]


def file_caveats(samples: pd.DataFrame) -> list[Doubt]:
    """Repeat the warnings about the samples' files. Those that differ only in names and numbers come once."""
    alike: dict[str, dict[str, str]] = {}
    for name, warnings in zip(samples["sample"], samples.get("warnings", []), strict=False):
        for warning in filter(None, warnings.split("\n")):
            alike.setdefault(re.sub(r"[\d.,]+", "", warning.replace(name, "")), {}).setdefault(name, warning)
    caveats = []
    for warnings in alike.values():
        first, *others = warnings
        caveats.append(f"{first}: {warnings[first]}" + (f" Likewise in {_named(others)}." if others else ""))
    return [Doubt("file", caveat) for caveat in caveats]


def _named(items: list[str]) -> str:
    """Count samples, and list the first."""
    more = f"; and {len(items) - _MOST_NAMED:,} more" if len(items) > _MOST_NAMED else ""
    return f"{len(items):,} sample{'s' * (len(items) > 1)}: {'; '.join(items[:_MOST_NAMED])}{more}"


def _populations(samples: pd.DataFrame, notable: float) -> list[str]:
    return [
        f"{row.sample} ({row.share * row.cells:,.0f} cells, {row.share:.1%}"
        + (f": {row.markers})" if row.markers else ")")
        for row in samples.sort_values("share", ascending=False).itertuples()
        if row.share > notable and round(row.share * row.cells) >= _FEWEST_CELLS
    ]


def _markers(samples: pd.DataFrame, column: str) -> list[str]:
    return [
        f"{name} ({markers})"
        for name, markers in zip(samples["sample"], samples[column], strict=True)
        if markers
    ]
