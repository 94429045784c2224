"""Read a spillover matrix that other software exported."""

from pathlib import Path

import numpy as np
import pandas as pd

from timeflow.cytometry.files.sources import AnyPath, blaming
from timeflow.cytometry.files.table_events import require_numbers
from timeflow.cytometry.files.tables import read_table
from timeflow.cytometry.gating.workspace import read_matrices
from timeflow.cytometry.spillover import split_keyword


def read_spillover(path: AnyPath) -> pd.DataFrame:
    r"""Read a spillover matrix from a table or from FlowJo, for :func:`timeflow.pp.compensate`.

    Parameters
    ----------
    path
        A CSV, TSV or xlsx file whose header names the detectors. It may have a first column that names the
        rows. Or a matrix that FlowJo 10 has saved as ``.mtx``, or a workspace whose samples share one.

    Returns
    -------
    The matrix, dyes × detectors.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "spillover.csv")
    ...     _ = path.write_text(",FITC-A,PE-A\nFITC-A,1,0.2\nPE-A,0.01,1\n")
    ...     float(tf.io.read_spillover(path).loc["FITC-A", "PE-A"])
    0.2
    """
    path = Path(path).expanduser()
    if path.suffix.lower() in (".mtx", ".wsp"):
        detectors, fields = split_keyword(*read_matrices(path))
        return pd.DataFrame(np.array(fields, float).reshape(len(detectors), -1), detectors, detectors)
    with blaming(path):
        table = read_table(path, None, is_text=lambda position, name: not name, small_numbers=True)
        # Remarks may stand beside the matrix.
        remarks = [name for name in table.columns[1:] if _is_prose(table[name])]
        table = table.drop(columns=remarks) if table.shape[1] - len(remarks) >= len(table) else table
        named = _is_prose(table.iloc[:, 0]) or (table.columns[0] == "" and table.shape[1] > len(table))
        numbers = table.iloc[:, 1:] if named else table
        for name in numbers:
            require_numbers(numbers[name])
        if numbers.shape[0] != numbers.shape[1]:
            raise ValueError(f"A spillover matrix is square, but this has the shape {numbers.shape}.")
    has_names = named and table.iloc[:, 0].notna().all()
    return numbers.set_axis(list(table.iloc[:, 0] if has_names else numbers.columns)).astype(float)


def _is_prose(column: pd.Series) -> bool:
    return not column.dropna().astype(str).str.fullmatch(r"[-+−\d.,eE% ]+").any()
