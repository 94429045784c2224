"""The genes behind the lineages."""

from anndata import AnnData

import timeflow as tf
from timeflow import keys
from timeflow.report._page import Section
from timeflow.trajectory.trends import FALSE_DISCOVERY_RATE

_DRIVERS_LISTED = 15


def gene_sections(adata: AnnData) -> list[Section]:
    """Show the drivers and the modules, if there are any."""
    slots, sections = keys.Keys(), []
    if slots.drivers in adata.uns:
        table = tf.get.drivers(adata)
        found = table[(table["p_adjusted"] <= FALSE_DISCOVERY_RATE) & (table["score"] > 0)]
        first = found.groupby("lineage", observed=True).head(_DRIVERS_LISTED)
        section = Section("Drivers").text(
            "These genes are higher in a lineage than in the cells that have left it, at a false discovery "
            f"rate of {FALSE_DISCOVERY_RATE:.0%}. The onset is the pseudotime from which they differ."
        )
        columns = ["lineage", "marker", "effect", "onset", "p_adjusted"]
        sections.append(section.table(first[columns], "The strongest drivers of each lineage"))
    if slots.modules in adata.uns:
        sections.append(Section("Modules").plot("Groups of genes with like curves.", tf.pl.modules, adata))
    return sections
