"""Read cytometry files into an AnnData."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.cytometry.files.combine import combine
from timeflow.cytometry.files.events import Choices, Events, PanelTable
from timeflow.cytometry.files.fcs_events import read_fcs
from timeflow.cytometry.files.h5ad import read_h5ads
from timeflow.cytometry.files.panel_table import PanelSource, read_panel_table
from timeflow.cytometry.files.sample_sheet import describe_samples
from timeflow.cytometry.files.sources import FCS, H5AD, AnyPath, blaming, file_format, list_files
from timeflow.cytometry.files.table_events import read_export
from timeflow.data.provenance import stated
from timeflow.data.slots import column_names
from timeflow.progress import logged, progress_bar


def read(
    paths: AnyPath | Iterable[AnyPath],
    *,
    markers: str | Iterable[str] | None = None,
    labels: str | Iterable[str] = (),
    sample_sheet: AnyPath | pd.DataFrame | None = None,
    panel: PanelSource | None = None,
    scale: Literal["linear", "transformed"] | None = None,
    decimal: Literal[".", ","] | None = None,
    data_set: int | None = None,
    layer: str | None = None,
) -> AnnData:
    r"""Read FCS, LMD, CSV, TSV, xlsx or h5ad files, or the counts of 10x Genomics.

    Files are matched by marker, whatever its detector or column. Log amplification and gain
    are undone as the FCS standard says. Nothing is compensated or transformed yet.

    Parameters
    ----------
    paths
        A file, a folder, or a list of either. See :func:`timeflow.io.list_files`.
    markers
        The channels to put in ``X``, by stain or detector; scatter is allowed. By default, all stained
        channels but DNA and viability. Only these need to be the same in all files.
    labels
        Numeric columns that are no markers, and belong in ``obs``. Text, codes, counters, and usual names
        such as ``cluster`` or ``day`` go there anyway.
    sample_sheet
        A table, or its file, with a row for each file. One column holds the files' names, with or without
        the suffix, and the others are added to ``obs``.
    panel
        A table, or its file, with a row for each channel to use, and the columns ``channel``, ``marker``,
        ``role`` and ``cofactor``. It overrules what is inferred. See :func:`timeflow.io.panel_table`.
    scale
        Whether the values are ``"linear"`` or already ``"transformed"``. By default this is judged for
        each channel from its file's keywords and its values.
    decimal
        The decimal mark of tables. It is needed only if all numbers look like ``1,234``.
    data_set
        Which data set to read from FCS files that hold several, counting from 0. By default the first.
    layer
        The layer of h5ad files that is to be ``X``. A file without ``X`` that has one layer needs none.

    Returns
    -------
    Events × markers as float32. Markers are named by stain, and cells ``sample:row``.

    ``var["channel"]``, ``var["marker"]``, ``var["short_name"]``
        Each marker's detector, its stain, and its stain without the dye or metal.
    ``var["role"]``
        ``"type"`` for the markers that steer the ordering. ``"state"`` and ``"copy"`` only get trends.
    ``obs["sample"]``
        The file's name, unless the file or the sample sheet has a column ``sample`` of its own.
    ``obs["timeflow_file"]``
        The file's name, always.
    ``obs``
        Also every channel that is not in ``X``. Time is in seconds. A slash in a name becomes ``_``.
    ``uns["timeflow_files"]``
        The table ``files``, with each file's instrument, spillover, scale and the evidence for that,
        and the table ``channels``, with each channel's kind and the evidence for that.
    ``uns["timeflow_pp"]["panel"]``
        What `panel` made of each channel, which references replay.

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
    markers, labels = None if markers is None else column_names(markers), column_names(labels)
    if markers == []:
        raise ValueError("markers is empty. Name at least one, or leave it out.")
    with logged("read") as written:
        tables = [table for table in (sample_sheet, panel) if isinstance(table, str | os.PathLike)]
        files = list_files(paths, exclude=tables)
        sheet = None if sample_sheet is None else describe_samples(sample_sheet, files, decimal)
        choices = Choices(markers, labels, None if panel is None else read_panel_table(panel))
        is_h5ad = {file_format(path) == H5AD for path in files.values()}
        if len(is_h5ad) > 1:
            raise ValueError(
                "h5ad and 10x files cannot be read together with other formats. Read them apart."
            )
        if is_h5ad.pop():
            adata, sizes = read_h5ads(files, choices, scale, layer)
        elif layer is not None:
            raise ValueError("Only h5ad files have layers. Leave out layer=.")
        else:
            events = _read_events(files, choices, scale, decimal, data_set)
            adata = combine(events, all_steer=markers is not None)
            if panel is not None:
                PanelTable.of([part.selection for part in events.values()]).note(adata)
            sizes = [len(part.values) for part in events.values()]
        if sheet is not None:
            _add_sheet(adata, sheet, list(files), sizes)
        written.append(f"{adata.n_obs:,} cells × {adata.n_vars} markers")
    return adata


def _read_events(
    files: Mapping[str, Path], choices: Choices, scale: str | None, decimal: str | None, data_set: int | None
) -> dict[str, Events]:
    read: dict[str, Events] = {}
    with progress_bar("Reading", len(files)) as bar:
        for sample, path in files.items():
            with blaming(path):
                is_fcs = file_format(path) == FCS
                events = read_fcs(path, choices, data_set) if is_fcs else read_export(path, choices, decimal)
            if scale is not None:
                markers = [replace(channel, scale="") for channel in events.markers]
                others = {replace(channel, scale=""): values for channel, values in events.others.items()}
                events = replace(events, markers=markers, others=others)
            read[sample] = replace(events, record=replace(stated(events.record, scale), path=str(path)))
            bar.update()
    return read


def _add_sheet(adata: AnnData, sheet: pd.DataFrame, samples: list[str], sizes: list[int]) -> None:
    if taken := [name for name in sheet if name in adata.obs and name != keys.SAMPLE]:
        raise ValueError(f"The files and the sample sheet both have {taken}. Rename it in the sheet.")
    file_of_cell = np.repeat(np.arange(len(sizes)), sizes)
    for name, column in sheet.items():
        if name == keys.SAMPLE:  # A file that the sheet gives no sample is one of its own.
            column = column.astype(str).where(column.notna(), samples).astype("category")
        adata.obs[name] = column.iloc[file_of_cell].set_axis(adata.obs_names)
