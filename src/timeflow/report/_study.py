"""Say which events became the cells, and how their staining was aligned."""

from anndata import AnnData

from timeflow import keys
from timeflow.report._batches import batch_sections
from timeflow.report._cleaning import cleaning_sections
from timeflow.report._page import Section


def study_sections(adata: AnnData) -> list[Section]:
    """Describe the cleaning, the gates and the batches, as far as there are any."""
    gates = Section("Gates")
    if keys.KEPT in adata.uns:
        gates.table(adata.uns[keys.KEPT]["steps"].rename(columns=_spaced), "The cells that were kept")
    if keys.GATING in adata.uns:
        counts = adata.uns[keys.GATING]["counts"].rename(columns={"flowjo_events": "in FlowJo"})
        gates.table(counts, "Each file's events in each gate, before cleaning", folded=True)
    return [*cleaning_sections(adata), *([gates] if gates.blocks else []), *batch_sections(adata)]


def _spaced(name: str) -> str:
    return name.replace("_", " ")
