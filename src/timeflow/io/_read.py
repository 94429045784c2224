"""Read cytometry files into an AnnData."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.access.files import stated
from timeflow.core.arrays import inspected_rows
from timeflow.cytometry import value_scale
from timeflow.io._combine import combine, require_same_panel
from timeflow.io._events import Events
from timeflow.io._fcs_events import read_fcs
from timeflow.io._h5ad import read_h5ads
from timeflow.io._sample_sheet import describe_samples
from timeflow.io._table_events import read_export
from timeflow.io.sources import FCS_SUFFIXES, H5AD_SUFFIXES, AnyPath, blaming, list_files
from timeflow.progress import logged, progress_bar


def read(
    paths: AnyPath | Iterable[AnyPath],
    *,
    markers: str | Iterable[str] | None = None,
    labels: str | Iterable[str] = (),
    sample_sheet: AnyPath | pd.DataFrame | None = None,
    scale: Literal["linear", "transformed"] | None = None,
    decimal: Literal[".", ","] | None = None,
    data_set: int | None = None,
) -> AnnData:
    r"""Read FCS, LMD, CSV, TSV or h5ad files.

    Files are matched by channel, whatever the order of their columns. Log amplification and gain
    are undone as the FCS standard says. Nothing is compensated or transformed yet.

    Parameters
    ----------
    paths
        A file, a folder, or a list of either. See :func:`timeflow.io.list_files`.
    markers
        The channels to put in ``X``, by stain or detector; scatter is allowed. By default, all stained
        channels but DNA and viability. Only these need to be the same in all files.
    labels
        Numeric columns that are no markers, and belong in ``obs``. Text, and usual names such
        as ``cluster`` or ``day``, go there anyway.
    sample_sheet
        A CSV file or a table with a row for each file. One column holds the files' names, with or without
        the suffix, and the others are added to ``obs``.
    scale
        Whether the values are ``"linear"`` or already ``"transformed"``. By default this is judged for
        each file from its keywords and values.
    decimal
        The decimal mark of tables. It is needed only if all numbers look like ``1,234``.
    data_set
        Which data set to read from FCS files that hold several, counting from 0. By default the first.

    Returns
    -------
    Events × markers as float32. Markers are named by stain, and cells ``sample:row``.

    ``var["channel"]``, ``var["marker"]``
        Each marker's detector and stain.
    ``obs["sample"]``
        The file's name, unless the file or the sample sheet has a column ``sample`` of its own.
    ``obs["timeflow_file"]``
        The file's name, always.
    ``obs``
        Also every channel that is not in ``X``. Time is in seconds. A slash in a name becomes ``_``.
    ``uns["timeflow_files"]``
        The table ``files``, with each file's instrument, spillover, scale and the evidence for that,
        and the table ``channels``, with each channel's kind.

    An h5ad file keeps its slots and its cells' names.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "donor 1.csv")
    ...     _ = path.write_text("FSC-A;Comp-PE-A :: CD14;Comp-APC-A :: CD16\n51000;8120,5;-12,5\n")
    ...     adata = tf.read(path)
    >>> list(adata.var_names), list(adata.obs_names), adata.X.tolist()
    (['CD14', 'CD16'], ['donor 1:0'], [[8120.5, -12.5]])
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f'decimal must be "." or ",", not {decimal!r}.')
    markers, labels = None if markers is None else _names(markers), _names(labels)
    if markers == []:
        raise ValueError("markers is empty. Name at least one, or leave it out.")
    with logged("read") as written:
        on_disk = sample_sheet is not None and not isinstance(sample_sheet, pd.DataFrame)
        files = list_files(paths, exclude=[sample_sheet] if on_disk else [])  # type: ignore[list-item]
        sheet = None if sample_sheet is None else describe_samples(sample_sheet, files, decimal)
        is_h5ad = {path.suffix.lower() in H5AD_SUFFIXES for path in files.values()}
        if len(is_h5ad) > 1:
            raise ValueError("h5ad files cannot be read together with other formats. Read them apart.")
        if is_h5ad.pop():
            adata, sizes = read_h5ads(files, markers, labels, scale)
        else:
            events = _read_events(files, markers, labels, scale, decimal, data_set)
            adata, sizes = combine(events), [len(part.values) for part in events.values()]
        if sheet is not None:
            _add_sheet(adata, sheet, sizes)
        written.append(f"{adata.n_obs:,} cells × {adata.n_vars} markers")
    return adata


def _names(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(map(str, names))


def _read_events(
    files: Mapping[str, Path],
    markers: Sequence[str] | None,
    labels: Sequence[str],
    scale: str | None,
    decimal: str | None,
    data_set: int | None,
) -> dict[str, Events]:
    read: dict[str, Events] = {}
    with progress_bar("Reading", len(files)) as bar:
        for sample, path in files.items():
            with blaming(path):
                if path.suffix.lower() in FCS_SUFFIXES:
                    events = read_fcs(path, markers, labels, data_set)
                else:
                    events = read_export(path, markers, labels, decimal)
            reach = value_scale.reach(events.values[inspected_rows(len(events.values))])
            record = replace(stated(events.record, scale), path=str(path), reach=reach)
            read[sample] = replace(events, record=record)
            require_same_panel(next(iter(read.values())), events)
            bar.update()
    return read


def _add_sheet(adata: AnnData, sheet: pd.DataFrame, sizes: list[int]) -> None:
    if taken := [name for name in sheet if name in adata.obs and name != keys.SAMPLE]:
        raise ValueError(f"The files and the sample sheet both have {taken}. Rename it in the sheet.")
    file_of_cell = np.repeat(np.arange(len(sizes)), sizes)
    for name in sheet:
        column = sheet[name].astype(str).astype("category") if name == keys.SAMPLE else sheet[name]
        adata.obs[name] = column.iloc[file_of_cell].set_axis(adata.obs_names)
