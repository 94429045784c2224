"""Remove the spillover between fluorescence channels."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow.cytometry.compensation import Compensate, current_files
from timeflow.cytometry.gating.workspace import read_matrices
from timeflow.cytometry.spillover import Spillover
from timeflow.data.provenance import (
    steps_done,
)
from timeflow.data.steps import Draft, skip
from timeflow.io import read_spillover
from timeflow.panel.channels import split_header, without_compensation_mark
from timeflow.progress import logged


def compensate(
    adata: AnnData, matrix: pd.DataFrame | str | os.PathLike[str] | None = None, *, copy: bool = False
) -> AnnData | None:
    """Remove the spillover between fluorescence channels.

    Channels in ``obs``, such as a viability dye, take part too. Nothing is compensated twice: files that
    were exported compensated or transformed are left as they are, and so is `adata` on a second call.
    Giving a `matrix` for those is an error.

    Parameters
    ----------
    adata
        Linear intensities, from :func:`timeflow.read`, readfcs or pytometry.
    matrix
        A spillover matrix for all files, as a table or a CSV file: dyes in rows, and detectors in columns
        that are named by detector or stain. FlowJo's ``.mtx`` files serve too, and a workspace gives each
        file the matrix of its sample. By default each file gets the matrix of the workspace that :func:`gate`
        has applied, or else its own, if it has one.
    copy
        Return a changed copy, and leave `adata` as it is.

    Returns
    -------
    Replaces ``X`` and the matrix's channels in ``obs``, and writes ``uns["timeflow_pp"]["compensate"]``.

    Examples
    --------
    >>> import anndata, pandas
    >>> adata = anndata.AnnData(pandas.DataFrame({"CD3": [9000.0], "CD4": [900.0]}, index=["cell"]))
    >>> tf.pp.compensate(adata, pandas.DataFrame([[1, 0.1], [0, 1]], columns=["CD3", "CD4"]))
    >>> adata.X.round().tolist()
    [[9000.0, 0.0]]
    """
    if len(steps_done(adata).get("compensate", {}).get("files", [])) and matrix is None:
        return skip(adata, "The values are compensated already.", copy)
    with logged("compensate"):
        draft = Draft(adata)
        if (
            isinstance(matrix, str | os.PathLike)
            and (path := Path(matrix).expanduser()).suffix.lower() == ".wsp"
        ):
            step = Compensate.by_workspace(draft, path.name, read_matrices(path, current_files(draft)))
        else:
            step = Compensate.fit(draft, None if matrix is None else _given_spillover(matrix))
        return draft.apply(step).commit(copy)


def _given_spillover(matrix: pd.DataFrame | str | os.PathLike[str]) -> Spillover:
    if isinstance(matrix, str | os.PathLike):
        matrix = read_spillover(Path(matrix))
    if not isinstance(matrix, pd.DataFrame):
        raise TypeError("matrix must be a file, or a DataFrame whose columns name the detectors.")
    rows, columns = (
        [without_compensation_mark(split_header(str(name))[0]) for name in names] for names in matrix.axes
    )
    order = [rows.index(name) for name in columns] if sorted(rows) == sorted(columns) else slice(None)
    try:
        return Spillover.of(columns, matrix.to_numpy(np.float64)[order])
    except ValueError as error:
        raise ValueError(f"The spillover matrix is unusable: {error}.") from None
