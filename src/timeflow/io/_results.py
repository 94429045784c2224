"""Write the files that carry results, and label the cells of such a file later."""

import os
from collections.abc import Iterable
from pathlib import Path

import anndata
import h5py
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.atomic import replacing, spare_inputs
from timeflow.cytometry.files.fcs_writer import lineage_channels, write_results
from timeflow.cytometry.files.sources import FCS, AnyPath, file_format, list_files
from timeflow.data.provenance import forget_folders, read_files
from timeflow.data.slots import entry
from timeflow.reference.summaries import with_sample_sheet


def write_h5ad(adata: AnnData, path: AnyPath, *, overwrite: bool = False) -> None:
    """Write cells as an h5ad file to share. A full disk gives an error, and leaves no part of a file.

    The record of the files that were read loses their folders, whose names may be those of patients, and
    columns of text become categories. Both also happen to `adata`.

    Parameters
    ----------
    adata
        The cells.
    path
        The file to write.
    overwrite
        Whether to replace a file that exists.

    Examples
    --------
    >>> tf.io.write_h5ad(adata, "marrow.h5ad")  # doctest: +SKIP
    """
    # HDF5 holds small arrays in its sieve buffer until they are closed, and crashes if that write fails.
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    access.set_sieve_buf_size(0)
    access.set_libver_bounds(h5py.h5f.LIBVER_EARLIEST, h5py.h5f.LIBVER_LATEST)  # As h5py.File sets them.
    with (
        replacing(Path(path).expanduser(), overwrite) as draft,
        h5py.File(h5py.h5f.create(os.fsencode(draft), fapl=access)) as file,
    ):
        forget_folders(adata)
        adata.strings_to_categoricals()
        anndata.io.write_elem(file, "/", adata)
        if adata.raw is None:
            file.pop("raw", None)  # Older readers know no empty element.


def write_fcs(
    adata: AnnData,
    paths: AnyPath | Iterable[AnyPath],
    folder: AnyPath,
    *,
    key: str = keys.TIMEFLOW,
    data_set: int | None = None,
    overwrite: bool = False,
) -> None:
    """Copy each FCS file with its cells' pseudotime, lineage and fates as channels, as the commands do.

    Events that were removed have a pseudotime of 1.2 and the lineage 0. For other channels, use
    :func:`extend_fcs`.

    Parameters
    ----------
    adata
        Cells from :func:`timeflow.read` that were ordered.
    paths
        The files that were read. Those of other formats get no copy.
    folder
        An existing folder, which gets a ``NAME.fcs`` for each.
    key
        The ``key_added`` of the ordering. The times of ``"delorean"`` are scaled to run from 0 to 1.
    data_set
        As in :func:`timeflow.read`.
    overwrite
        Whether to replace files that exist. Those that were read are never replaced.

    Examples
    --------
    >>> tf.io.write_fcs(adata, "marrow/", "ordered/")  # doctest: +SKIP
    """
    sources = {name: path for name, path in list_files(paths).items() if is_fcs(path)}
    targets = {name: Path(folder, f"{name}.fcs").expanduser() for name in sources}
    spare_inputs(sources.values(), targets.values())
    times, lineages = entry(adata.obs, keys.Keys(key).pseudotime, "obs").to_frame(), lineage_channels(adata)
    if key == keys.DELOREAN:  # Its times can be negative, and pass the mark for events without one.
        times = (times - times.min()) / (times.max() - times.min())
    rows = adata.obs.groupby(keys.FILE, observed=False).indices if sources else {}
    for name, source in sources.items():
        own = rows.get(name, [])
        with replacing(targets[name], overwrite) as draft:
            write_results(source, draft, times.iloc[own], lineages.iloc[own], data_set)


def is_fcs(path: AnyPath) -> bool:
    """Tell whether a file is read as FCS, by its suffix or else by its first bytes.

    Parameters
    ----------
    path
        The file.

    Examples
    --------
    >>> tf.io.is_fcs("tube.LMD"), tf.io.is_fcs("tube.csv")
    (True, False)
    """
    return file_format(Path(path).expanduser()) == FCS


def add_sample_sheet(adata: AnnData, sample_sheet: AnyPath | pd.DataFrame) -> None:
    """Label cells that were read without their sample sheet. Its columns replace those of the same name.

    Parameters
    ----------
    adata
        Cells from :func:`timeflow.read`, also after they were saved in one file.
    sample_sheet
        A row for each of the files that they first came from, as in :func:`timeflow.read`.

    Examples
    --------
    >>> adata = tf.read("results/result.h5ad")  # doctest: +SKIP
    >>> tf.io.add_sample_sheet(adata, "samples.csv")  # doctest: +SKIP
    """
    recorded = {file.name: file.path for file in read_files(adata)}
    files = {name: recorded.get(name, name) for name in entry(adata.obs, keys.FILE, "obs").unique()}
    adata.obs = with_sample_sheet(adata.obs, sample_sheet, files)
