"""Take the cells that were read to values that can be ordered."""

import numpy as np
from anndata import AnnData

import timeflow as tf
from timeflow import keys
from timeflow.data.space import n_with_signal
from timeflow.recipe._recipe import Recipe

_PAST_COMPENSATION = {"compensate", "transform", "scale", "align", "align_genes", "cell_sizes"}
_FEWEST_CELLS, _VARIABLE_GENES, _Z_LIMIT = 3, 2_000, 10
_STEPS_TO_LOGS = 4


def is_prepared(adata: AnnData) -> bool:
    """Tell whether this is an h5ad file that its owner has prepared, whose values are used as they are."""
    return (
        keys.FILES not in adata.uns
        or tf.get.files(adata).query("format != 'h5ad' or scale != 'transformed'").empty
    )


def _done(adata: AnnData) -> set[str]:
    return set(adata.uns.get(keys.PREPROCESSING, {}).get("order", []))


def preprocess(adata: AnnData, recipe: Recipe, *, prepared: bool) -> None:
    """Take each step that the cells still lack. Values that are `prepared` are only chosen and aligned."""
    done, is_course = _done(adata), bool(recipe.capture_key)
    if not prepared:
        if recipe.spillover or (recipe.compensation and not done & _PAST_COMPENSATION):
            tf.pp.compensate(adata, recipe.spillover)
        if "clean" not in done:
            tf.pp.clean(adata, remove=recipe.cleaning, checks=recipe.cleaning_checks, cuts=recipe.cuts)
        if recipe.given("transform", "cofactor") or not done & {"transform", "scale"}:
            tf.pp.transform(adata, recipe.transform, cofactor=recipe.cofactor)
    keeps_last = _drops_anchors(adata, recipe)
    if recipe.keep and not keeps_last:
        tf.pp.gate(adata, keep=recipe.keep)
    # Without anchors, an alignment would also remove the time that lies between a course's batches.
    aligned_by = adata.uns.get(keys.PREPROCESSING, {}).get("align", {}).get("batch_key")
    if recipe.batch_key and (recipe.asks_for_alignment or not (is_course or aligned_by == recipe.batch_key)):
        settings = recipe.given("anchors", "protect")
        settings["remove_anchors"] = not recipe.keep_anchors
        tf.pp.align(adata, recipe.batch_key, target=recipe.target_batch, **settings)
        if recipe.keep_anchors and keys.ANCHOR in adata.obs:
            del adata.obs[keys.ANCHOR]
    if keeps_last:
        tf.pp.gate(adata, keep=recipe.keep)
    if not (is_course or prepared or "scale" in done):
        tf.pp.scale(adata)


def _drops_anchors(adata: AnnData, recipe: Recipe) -> bool:
    """Tell whether `keep` would leave the anchors out before they have aligned the batches."""
    column, _, label = (part.strip() for part in (recipe.anchors or "").partition("="))
    if not recipe.keep or column not in adata.obs:
        return False
    kept = tf.pp.gate(adata, keep=recipe.keep, copy=True)
    return kept is not None and label.lstrip("= ") not in set(kept.obs[column].astype(str))


def form(adata: AnnData) -> str | None:
    """Tell what ``X`` holds. Cells that are ordered by an embedding may have none."""
    return None if adata.X is None else tf.get.form(adata)


def preprocess_genes(adata: AnnData, recipe: Recipe) -> list[str]:
    """Take scanpy's standard steps, and word each. The cells of an earlier run only get new components."""
    if recipe.asks_for_alignment:
        raise ValueError("Anchors, protected columns and a target are for cytometry. Leave them out for RNA.")
    if recipe.keep:
        tf.pp.gate(adata, keep=recipe.keep)
    is_logged = form(adata) not in ("counts", "unlogged")
    steps = list(adata.uns[keys.SCANPY_STEPS][:_STEPS_TO_LOGS]) if is_logged else _to_logs(adata)
    return steps if recipe.use_rep or recipe.markers else steps + _add_components(adata, recipe)


def _to_logs(adata: AnnData) -> list[str]:
    """Normalise and log the counts, which stay in a layer."""
    import scanpy as sc

    n_cells, n_genes = adata.shape
    adata.var_names_make_unique()
    # Beside normalised values, the owner's layer has the true counts.
    if form(adata) == "counts" or keys.COUNTS not in adata.layers:
        adata.layers[keys.COUNTS] = adata.X.copy()
    sc.pp.filter_genes(adata, min_cells=_FEWEST_CELLS)
    sc.pp.filter_cells(adata, min_counts=1)
    adata.uns.pop("log1p", None)
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    return [
        f"sc.pp.filter_genes: kept {adata.n_vars:,} of {n_genes:,} genes, each in {_FEWEST_CELLS}+ cells",
        f"sc.pp.filter_cells: kept the {adata.n_obs:,} of {n_cells:,} cells that have counts",
        "sc.pp.normalize_total: scaled each cell to the median number of counts",
        f"sc.pp.log1p: the counts stay in layers[{keys.COUNTS!r}]",
    ]


def _add_components(adata: AnnData, recipe: Recipe) -> list[str]:
    """Scale a copy of the variable genes, so that ``X`` stays sparse, and keep its components."""
    import scanpy as sc

    sc.pp.highly_variable_genes(adata, n_top_genes=min(_VARIABLE_GENES, adata.n_vars))
    chosen = adata.var["highly_variable"].to_numpy()
    steps = [f"sc.pp.highly_variable_genes: chose {chosen.sum():,} genes"]
    if recipe.ignore and not recipe.batch_key:
        return steps  # The ordering makes its own components, without the ignored genes.
    variable = sc.AnnData(adata[:, chosen].to_df().astype("float32"), adata.obs.copy())
    if batch_key := recipe.batch_key:
        tf.pp.align_genes(variable, batch_key)
        steps.append(
            f"tf.pp.align_genes: removed the differences between the batches in {batch_key!r}, for the "
            "ordering only"
        )
    sc.pp.scale(variable, max_value=_Z_LIMIT)
    sc.pp.pca(variable)
    adata.obsm[keys.PCA], adata.uns["pca"] = variable.obsm[keys.PCA], variable.uns["pca"]
    if recipe.ignore:  # New components of X would bring the batches back.
        adata.obsm[keys.ALIGNED_PCA] = variable.obsm[keys.PCA][:, : n_with_signal(variable)]
    n_components = variable.varm["PCs"].shape[1]
    adata.varm["PCs"] = np.zeros((adata.n_vars, n_components))
    adata.varm["PCs"][chosen] = variable.varm["PCs"]
    return [
        *steps,
        f"sc.pp.scale: to z-scores of at most {_Z_LIMIT}, for the ordering only",
        f"sc.pp.pca: computed {n_components} components",
    ]
