"""Show a DeLorean fit."""

from anndata import AnnData

import timeflow as tf
from timeflow import keys
from timeflow.report._ordering import spread_table
from timeflow.report._page import Section


def time_course_sections(adata: AnnData) -> list[Section]:
    """Show the pseudotimes against the capture times, the genes' profiles, and checks of the fit."""
    slots = keys.DeLoreanKeys()
    times = Section("Pseudotime").text("Pseudotime is in the units of the capture times.")
    times.plot("Each cell's pseudotime, by the time of its capture.", tf.pl.capture_times, adata)
    spread = spread_table(adata, slots.capture, slots.pseudotime).rename(columns={slots.capture: "capture"})
    times.table(spread, "Pseudotime by capture")

    table = tf.get.genes(adata)
    names = {"psi": "temporal variance", "omega": "noise", "peak": "peak time"}
    genes = Section("Genes").plot(
        "Profiles of genes along pseudotime, over their cells.", tf.pl.profiles, adata
    )
    genes.table(
        table.rename(columns=names), "Genes by their ratio of temporal variance to noise", folded=True
    )

    checks = Section("Checks").plot("Whether the inference settled.", tf.pl.convergence, adata)
    # Genes that were fitted would be smooth whatever the truth.
    if table.loc[~table["fitted"], "psi"].gt(0).any():
        caption = (
            "Genes that were not fitted should be smoother along pseudotime than along shuffled captures."
        )
        checks.plot(caption, tf.pl.roughness, adata)
    else:
        checks.text("All genes were fitted, so none can test the ordering. Hold some out with --n-genes.")
    return [times, genes, checks]
