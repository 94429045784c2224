"""Remove results that a new one contradicts, so that nothing goes by them unnoticed."""

from anndata import AnnData

from timeflow import keys
from timeflow.progress import logger


def drop_lineages(adata: AnnData, slots: keys.Keys) -> None:
    """Remove the lineages of the pseudotime in `slots`."""
    if adata.uns.pop(slots.lineages, None) is not None:
        adata.obs = adata.obs.drop(columns=[slots.lineage, slots.weakly_attached], errors="ignore")
        for key in (slots.fate_probabilities, slots.branch_masks):
            adata.obsm.pop(key, None)
        logger.warning("The lineages belonged to the former pseudotime. Run tf.tl.lineages again.")


def drop_trends(adata: AnnData, slots: keys.Keys) -> None:
    """Remove the trends along the pseudotime in `slots`."""
    for key in {slots.trends, keys.Keys().trends} & adata.uns.keys():
        if adata.uns[key]["params"]["pseudotime_key"] == slots.pseudotime:
            for curves in adata.uns.pop(key)["varm_keys"]:
                adata.varm.pop(curves, None)
            logger.warning("The trends belonged to the former results. Run tf.tl.trends again.")
