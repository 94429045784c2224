"""The values that thresholds and the axes of plots mean."""

from anndata import AnnData

from timeflow.access.files import read_files
from timeflow.access.inputs import expression
from timeflow.access.records import find_record
from timeflow.access.steps import steps_done
from timeflow.pp._compensate import compensate, own_spillover


def without_results(adata: AnnData) -> AnnData:
    """Give the same cells in an object to which steps can be applied without changing `adata`."""
    uns = {name: entry for name, entry in adata.uns.items() if find_record(adata, name) is None}
    return AnnData(expression(adata), adata.obs.copy(deep=False), adata.var, uns)


def awaits_compensation(adata: AnnData) -> bool:
    """Tell whether the values are still as they were read, from files with a spillover matrix."""
    untouched = not steps_done(adata).keys() & {"compensate", "transform", "scale"}
    return untouched and any(map(own_spillover, read_files(adata)))


def as_compensated(adata: AnnData) -> AnnData:
    """Give the cells as a cytometry program shows them, and leave `adata` as it is."""
    if awaits_compensation(adata):
        compensate(adata := without_results(adata))
    return adata
