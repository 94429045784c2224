"""Summaries of samples: of cells, in a small file for each, and in an AnnData with a row for each."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.batches.step import read_alignment
from timeflow.cytometry.cleaning.lost import lost_ends
from timeflow.cytometry.files.sample_sheet import describe_samples
from timeflow.cytometry.files.sources import AnyPath
from timeflow.cytometry.units import Units
from timeflow.data.checksums import Inputs
from timeflow.data.doubts import Doubt
from timeflow.data.formats.archive import read_archive, write_archive
from timeflow.data.formats.migrations import upgraded
from timeflow.data.formats.schemas import CHECKS, SUMMARY, SUMMARY_TABLE
from timeflow.data.pseudotimes import read_pseudotime, shared_span
from timeflow.data.records import one_ordering, require_fresh, writer_of
from timeflow.data.signals import read_projection
from timeflow.data.slots import column_names, dense
from timeflow.data.value_scale import require_one_scale
from timeflow.data.values import MAX_FEATURES, Values, aligned_batches, finite
from timeflow.keys import ALL_CELLS
from timeflow.numerics.arrays import Floats, Ints
from timeflow.panel.matching import find_markers, suggest
from timeflow.trajectory.lineages import LineageChoice, lineage_tables, projected_weights, read_lineages
from timeflow.trajectory.summary import N_BINS, SUMS, Summary, summarise

_MOST_SUMS = 100_000_000
_SHARES = ["novel_share", "foreign_share"]
_TEXTS = [name for name in CHECKS if name.endswith("_markers")]
FOLDER, SUFFIX = "summaries", ".tfsum"
OUTDATED = "outdated"  # A folder with a note for each summary whose input has changed since.


@dataclass(frozen=True)
class Samples:
    """A `summary` of each sample, the `inputs` that it came from, and how the cells got their times."""

    summary: Summary
    inputs: Inputs
    ordering: str | None  # the identity of the ordering or reference
    checks: pd.DataFrame  # what a projection noticed about each sample; without columns if there was none
    aligned: bool  # whether the staining was matched before the cells got their times
    may_be_staining: bool = True  # whether they are markers, and no anchor samples have corrected them
    batch_key: str | None = None  # the batches that were aligned without anchors, and are still in the values
    units: str = ""  # of the markers, as `Units.text`
    doubts: Sequence[Doubt] = ()  # of what cleaning did to the trajectory


def summarise_cells(
    adata: AnnData,
    samples: pd.Categorical,
    pseudotime_key: str,
    markers: str | Iterable[str] | None = None,
    lineages: LineageChoice = None,
    fate_key: str | None = None,
    layer: str | None = None,
) -> Samples:
    """Summarise each sample. Cells that a projection's cleaning or gates left out do not count."""
    slots, ordering = keys.Keys.of_pseudotime(pseudotime_key), one_ordering(adata, pseudotime_key)
    projection, codes = read_projection(adata, pseudotime_key, layer), samples.codes
    if projection and not (ordering := ordering or projection.get("reference")):
        raise ValueError("The cells were projected on different references. Project them all on one.")
    is_projected = bool(projection) or (pseudotime_key == slots.pseudotime and slots.foreign in adata.obs)
    is_ours = pseudotime_key == keys.PSEUDOTIME and pseudotime_key in adata.obs
    if is_ours and not (ordering or writer_of(adata, ("obs", pseudotime_key))):
        raise ValueError(
            f"obs[{slots.ordering!r}] is gone, so nothing tells whether all these times are on one scale. If "
            f"they are from one ordering or one reference, say so: adata.obs[{slots.ordering!r}] = 'one'."
        )
    if is_projected and fate_key is None:
        require_fresh(adata, ("obs", pseudotime_key))
        # A patient may lack a lineage, or have no cell that fits the reference at all.
        time, weights = adata.obs[pseudotime_key].to_numpy(np.float64), projected_weights(adata.obsm, slots)
        weights = {name: weights[name] for name in _chosen(lineages, list(weights))}
    else:
        time = read_pseudotime(adata, pseudotime_key)
        branches = read_lineages(adata, pseudotime_key, lineages, fate_key)
        weights = {branch.name: branch.probability * branch.cells for branch in branches if branch.name}
    span = [0.0, 1.0] if is_projected else shared_span(adata, time, codes, pseudotime_key)
    if is_projected and slots.novelty in adata.obs:
        codes = np.where(adata.obs[slots.novelty].isna(), -1, codes)

    most = _MOST_SUMS // (len(samples.categories) * (1 + len(weights)) * N_BINS)
    source, values, names, inputs = _read_values(adata, markers, layer, projection, is_projected, most)
    inputs = replace(
        inputs, obs=[pseudotime_key], obsm=lineage_tables(adata, pseudotime_key, lineages, fate_key)
    )
    summary = summarise(time, codes, weights, values, names, span, len(samples.categories))
    checks = _checks_of_cells(adata, samples, codes, projection, slots) if is_projected else pd.DataFrame()
    batch_key = aligned_batches(adata)
    aligned = bool(batch_key or read_alignment(adata) or projection.get("aligned"))
    corrected = source is not None and (source.are_genes or (source.is_aligned and batch_key is None))
    doubts = lost_ends(adata, time, weights)
    units = Units.of(source).renamed(dict(zip(inputs.var, names, strict=False))).text
    return Samples(summary, inputs, ordering, checks, aligned, not corrected, batch_key, units, doubts)


def _read_values(
    adata: AnnData,
    markers: str | Iterable[str] | None,
    layer: str | None,
    projection: Mapping[str, Any],
    is_projected: bool,
    most: int,
) -> tuple[Values | None, Floats, list[str], Inputs]:
    """Read the measured values, under the reference's names. Projected samples may lack some."""
    their_names = dict(
        zip(projection.get("markers", []), projection.get("reference_markers", []), strict=False)
    )
    if markers is None:
        wide = adata.n_vars > MAX_FEATURES or adata.X is None
        markers = list(their_names) if their_names else [] if wide else adata.var_names
    if not (wanted := column_names(markers)):
        return None, np.empty((adata.n_obs, 0)), [], Inputs()
    if len(wanted) > min(most, MAX_FEATURES):
        raise ValueError("There are too many samples, lineages and markers. Choose some with markers=.")
    source = Values.read(adata, layer or projection.get("layer"), measured=True)
    columns = source.find(wanted)
    values, names = dense(source.logs(columns)), list(source.var.index[columns])
    if not is_projected:
        source.require_log_scale(columns)
        require_one_scale(adata, finite(values, names).values)
    return source, values, [str(their_names.get(name, name)) for name in names], source.inputs(names)


def _checks_of_cells(
    adata: AnnData, samples: pd.Categorical, codes: Ints, projection: Mapping[str, Any], slots: keys.Keys
) -> pd.DataFrame:
    """Count the flagged cells. The words come from the projection's table, for the samples that it has."""
    table = projection.get("samples", pd.DataFrame(columns=list(CHECKS)))
    table = (
        table.astype({"sample": str}).set_index("sample")[_TEXTS].astype(object).reindex(samples.categories)
    )
    timeless = adata.obs[slots.pseudotime].isna()
    flags = pd.DataFrame(dict(zip(_SHARES, (adata.obs.get(slots.novel, timeless), timeless), strict=True)))
    shares = flags.astype(float).groupby(codes).mean().reindex(range(len(table)))
    return shares.join(table.reset_index(drop=True).map(lambda text: "" if pd.isna(text) else text))


def summaries_to_adata(
    summary: Summary, obs: pd.DataFrame, reference: str, aligned: bool, units: str = ""
) -> AnnData:
    """Store each sample's sums in its row, so that samples can be dropped or labelled as cells are."""
    sums = {f"{keys.SUMMARY}_{name}": getattr(summary, name).reshape(len(obs), -1) for name in SUMS}
    layout = {"lineages": summary.lineages, "markers": summary.markers, "reference": reference}
    layout_entry = layout | {"aligned": aligned, "units": units, "version": SUMMARY_TABLE.version}
    obs = obs.assign(**{keys.Keys().ordering: pd.Categorical([reference] * len(obs))})
    return AnnData(obs=obs, obsm=sums, uns={keys.SUMMARY: layout_entry})


def stored_summaries(
    adata: AnnData, samples: pd.Categorical, markers: str | Iterable[str] | None, lineages: LineageChoice
) -> Samples:
    """Read what :func:`summaries_to_adata` wrote, and pool the rows of each sample."""
    layout, ordering = adata.uns[keys.SUMMARY], one_ordering(adata, keys.PSEUDOTIME)
    if "reference" not in layout:
        raise ValueError("The summaries come from different references. Project all files on one.")
    branches, panel = list(map(str, layout["lineages"])), list(map(str, layout["markers"]))
    rows = {
        name: np.asarray(adata.obsm[key]) for name in SUMS if (key := f"{keys.SUMMARY}_{name}") in adata.obsm
    }
    stored = {"layout": layout, "sums": rows, "checks": adata.obs}
    stored = dict(upgraded(stored, SUMMARY_TABLE, int(layout.get("version", 1)), f"uns[{keys.SUMMARY!r}]"))
    bins, marked = (len(branches), N_BINS), (len(branches), N_BINS, len(panel))
    shapes = zip(SUMS, [(), bins, bins, marked, marked], strict=True)
    sums = {name: stored["sums"][name].reshape(adata.n_obs, *shape) for name, shape in shapes}
    summary = Summary(branches, panel, [0.0, 1.0], **sums).pooled(samples.codes)

    measured = list(np.array(panel, object)[summary.measured.any(axis=0)])
    chosen = measured if markers is None else [measured[i] for i in find_markers(markers, measured)]
    return Samples(
        summary.narrowed([ALL_CELLS, *_chosen(lineages, branches[1:])], chosen),
        Inputs(obsm=[f"{keys.SUMMARY}_counts"]),
        ordering or str(layout["reference"]),
        _pooled_checks(stored["checks"], sums["cells"], samples.codes),
        bool(stored["layout"]["aligned"]),
        units=str(layout.get("units", "")),
    )


def _pooled_checks(rows: pd.DataFrame, cells: Floats, samples: Ints) -> pd.DataFrame:
    """Join what was noticed in the files of each sample."""
    rows = rows.reindex(columns=[*_SHARES, *_TEXTS, "warnings"])
    shares = {
        name: np.bincount(samples, rows[name] * cells) / np.bincount(samples, cells) for name in _SHARES
    }

    def joined(name: str, mark: str) -> pd.Series:
        parts = rows[name].astype(object).groupby(samples)
        return parts.agg(
            lambda own: mark.join(dict.fromkeys(filter(None, mark.join(own.dropna()).split(mark))))
        )

    texts = {name: joined(name, ", ") for name in _TEXTS} | {"warnings": joined("warnings", "\n")}
    return pd.DataFrame(shares | {name: text.to_numpy() for name, text in texts.items()})


def _chosen(lineages: LineageChoice, available: list[str]) -> list[str]:
    if lineages is None or isinstance(lineages, bool):
        return [] if lineages is False else available
    names = [keys.storable(str(name)) for name in ([lineages] if isinstance(lineages, str) else lineages)]
    for name in names:
        if name not in available:
            raise KeyError(f"There is no lineage {name!r}. {suggest(name, available)}")
    return list(dict.fromkeys(names))


@dataclass(frozen=True)
class FileSummary:
    """A file's samples, what was noticed about each, and all that the result depends on."""

    source: str
    checksum: str
    reference: str
    settings: dict[str, Any]
    checks: dict[str, Any]  # columns, with a row for each sample
    warnings: list[str]
    summary: Summary
    units: str | None = None

    def save(self, path: Path) -> None:
        """Write the file whole or not at all."""
        write_archive(path, SUMMARY, self, overwrite=True)

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read what :meth:`save` wrote."""
        content = read_archive(path, SUMMARY)
        return cls(summary=Summary(**content.pop("summary")), **content)


def list_summaries(folder: AnyPath) -> dict[str, Path]:
    """List the summaries in a folder of results, by the names of their files."""
    paths = sorted(Path(folder, FOLDER).expanduser().glob(f"*{SUFFIX}"))
    # macOS leaves such companions on other systems' disks.
    return {path.stem: path for path in paths if not path.name.startswith("._")}


def with_sample_sheet(
    obs: pd.DataFrame, sheet: AnyPath | pd.DataFrame, files: Mapping[str, str]
) -> pd.DataFrame:
    """Add a sheet's columns to rows that name their file. `files` has each one's name on the disk."""
    # Where files shared a name, theirs begins with the folder that told them apart.
    sources = {name: Path(name.removesuffix(Path(own).stem).rstrip("_"), own) for name, own in files.items()}
    rows = describe_samples(sheet, sources, None, expect_all=True)
    file_of_row = pd.Index(list(files)).get_indexer(obs[keys.FILE])
    return obs.assign(**{name: column.array[file_of_row] for name, column in rows.items()})


def read_summaries(folder: AnyPath, *, sample_sheet: AnyPath | pd.DataFrame | None = None) -> AnnData:
    """Read the summaries that :func:`timeflow.tl.project_files` wrote, for :func:`timeflow.tl.compare`.

    Parameters
    ----------
    folder
        The folder of the projection's results.
    sample_sheet
        A row for each of the projected files, as in :func:`timeflow.read`. Files to which its column
        ``sample`` gives the same name are pooled in a comparison.

    Returns
    -------
    An AnnData with a row for each sample of each file, and no cells. ``obs`` has the sample sheet's columns,
    ``timeflow_file``, the columns of the projection's table of samples, and each file's ``warnings``.

    Examples
    --------
    >>> samples = tf.io.read_summaries("projected", sample_sheet="samples.csv")  # doctest: +SKIP
    >>> tf.tl.compare(samples, condition_key="diagnosis", control="healthy")  # doctest: +SKIP
    """
    files = {name: FileSummary.load(path) for name, path in list_summaries(folder).items()}
    if not files:
        raise FileNotFoundError(f"{folder} has no summaries. Name the folder that a projection wrote.")
    if outdated := [name for name in files if Path(folder, OUTDATED, f"{name}.txt").expanduser().exists()]:
        raise ValueError(
            f"{outdated[:20]} changed after they were projected, so their summaries are outdated. "
            "Project them again with overwrite=True."
        )
    (first_name, first), *_ = files.items()
    name_of: dict[str, str] = {}
    for name, file in files.items():
        if (twin := name_of.setdefault(file.checksum, name)) != name:
            raise ValueError(
                f"{twin!r} and {name!r} come from identical files, and would count as two samples. "
                f"Delete the summary of one from {Path(folder, FOLDER)}."
            )
        if (file.reference, file.settings["projection"]) != (first.reference, first.settings["projection"]):
            raise ValueError(
                f"{first_name!r} and {name!r} were projected with different references, settings or "
                "releases. Project all files alike, into one new folder."
            )
    obs = pd.DataFrame(
        [
            dict(zip(file.checks, row, strict=True)) | {keys.FILE: name, "warnings": "\n".join(file.warnings)}
            for name, file in files.items()
            for row in zip(*file.checks.values(), strict=True)
        ]
    )
    if sample_sheet is not None:
        obs = with_sample_sheet(obs, sample_sheet, {name: file.source for name, file in files.items()})
    obs.index = pd.Index(np.arange(len(obs)).astype(str))
    summary = Summary.stack([file.summary for file in files.values()])
    units = next((file.units for file in files.values() if file.units), "")
    return summaries_to_adata(summary, obs, first.reference, first.settings["projection"]["align"], units)
