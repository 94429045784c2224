"""Take the files that a command was given to cells that can be ordered, and find those that it names."""

from __future__ import annotations

import re
from argparse import Namespace
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import timeflow as tf
from timeflow import keys
from timeflow.cli._journal import Journal
from timeflow.cli._options import ROOT_FORMS, given

if TYPE_CHECKING:
    from anndata import AnnData

READING = ("panel", "scale", "decimal", "data_set")
_PAST_COMPENSATION = {"compensate", "transform", "scale", "align", "align_genes", "cell_sizes"}
_FEWEST_CELLS, _VARIABLE_GENES, _Z_LIMIT = 3, 2_000, 10

_NEXT_STAGE = re.compile(r">(?!=|\s*[-+]?[\d.^]+(?:[eE][-+]?\d+|[kKM])?\s*(?:[,>]|$))")


def input_files(options: Namespace) -> dict[str, Path]:
    """List the files by sample."""
    return tf.io.list_files(options.inputs, exclude=side_tables(options))


def side_tables(options: Namespace) -> list[Path]:
    """List the files that options name. They hold no cells, even if they lie among the inputs."""
    named = given(options, "sample_sheet", "panel", "spillover", "gates", "reference", "write_panel")
    return list(map(Path, named.values()))


def read(
    files: list[Path], options: Namespace, markers: list[str] | None = None, labels: Iterable[str] = ()
) -> AnnData:
    """Read files. The columns that the options name are labels, and so are these `labels`."""
    import numpy as np  # Here, to keep --help quick.

    named = given(options, "stage_key", "groups", "capture_key", "condition_key", "sample_key", "batch_key")
    labels = [*labels, *named.values(), *(options.labels or []), *(options.protect or [])]
    if options.anchors:
        labels.append(options.anchors.partition("=")[0].strip())
    read_files = partial(tf.read, files, labels=labels, **given(options, "sample_sheet", "layer", *READING))
    if not markers or files[0].suffix.lower() == ".h5ad":
        return read_files()
    # The other markers come along for their trends, unless the panels differ or some cannot be used.
    with suppress(ValueError, KeyError):
        adata = read_files()
        if tf.get.names(adata, markers) and np.isfinite(adata.X).all():
            return adata
    return read_files(markers=markers)


def load(
    files: dict[str, Path],
    options: Namespace,
    journal: Journal,
    markers: list[str] | None = None,
    labels: Iterable[str] = (),
) -> AnnData:
    """Read files as a step of a run."""
    with journal.step("Reading"):
        adata = read(list(files.values()), options, markers, labels)
    journal.say(f"  {adata.n_obs:,} cells and {adata.n_vars:,} markers in {len(files):,} file(s)")
    return adata


def named_cells(adata: AnnData, text: str, what: str = "--root") -> str | list[str]:
    """Check the text of a root or of a lineage's cells, and give it as the tools take it."""
    text, cells = text.strip(), [name.strip() for name in text.split(",")]
    if text == "auto" or text in adata.obs_names:
        return text
    if all(name in adata.obs_names for name in cells):
        return cells
    if not tf.io.read_conditions(text, adata):
        raise ValueError(
            f"{what} {text!r} is not understood. Give {ROOT_FORMS}, like {adata.obs_names[0]!r}."
        )
    return text


def named_stages(adata: AnnData, text: str, what: str) -> list[str | list[str]]:
    """Read a sequence such as ``CD10 > 500 > CD20 high``. A ``>`` before a bare number is a threshold."""
    return [named_cells(adata, stage, what) for stage in _NEXT_STAGE.split(text)]


def lineage_cells(
    adata: AnnData,
    pairs: list[tuple[str, str]] | None,
    read: Callable[[AnnData, str, str], Any] = named_cells,
) -> dict[str, Any] | None:
    """Find the cells that an option names for each lineage."""
    if not pairs:
        return None
    if len(dict(pairs)) < len(pairs):
        raise ValueError(f"A name occurs twice in {[name for name, _ in pairs]}. Give each lineage its own.")
    return {name: read(adata, text, f"The lineage {name!r}:") for name, text in pairs}


def asks_for_preprocessing(options: Namespace) -> bool:
    """Tell whether the options call for a transform."""
    return options.scale == "linear" or bool(given(options, "spillover", "transform", "cofactor"))


def asks_for_alignment(options: Namespace) -> bool:
    """Tell whether the options say how to align the staining."""
    return bool(given(options, "anchors", "protect", "target_batch"))


def is_prepared(adata: AnnData, options: Namespace) -> bool:
    """Tell whether this is an h5ad file that its owner has prepared, whose values are used as they are."""
    if asks_for_preprocessing(options):
        return False
    return (
        keys.FILES not in adata.uns
        or tf.get.files(adata).query("format != 'h5ad' or scale != 'transformed'").empty
    )


def preprocess(
    adata: AnnData, options: Namespace, *, prepared: bool, align: bool = True, scale: bool = True
) -> None:
    """Take each step that the cells still lack. Values that are `prepared` are only chosen and aligned."""
    if not options.batch_key and asks_for_alignment(options):
        raise ValueError("--anchors, --protect and --target-batch need --batch-key, the column of batches.")
    done = set(adata.uns.get(keys.PREPROCESSING, {}).get("order", []))
    # FlowJo's counts are those of whole files, and junk is judged against all of a file's events.
    if options.gates or options.gate_template:
        tf.pp.gate(adata, options.gates, template=options.gate_template)
    if not prepared:
        if options.spillover or not (options.no_compensation or done & _PAST_COMPENSATION):
            tf.pp.compensate(adata, options.spillover)
        if "clean" not in done:
            tf.pp.clean(adata, remove=not options.no_cleaning)
        if given(options, "transform", "cofactor") or not done & {"transform", "scale"}:
            tf.pp.transform(adata, options.transform, cofactor=options.cofactor)
    if options.keep:
        tf.pp.gate(adata, keep=options.keep)
    if align and options.batch_key:
        tf.pp.align(
            adata, options.batch_key, target=options.target_batch, **given(options, "anchors", "protect")
        )
    if scale and not prepared and "scale" not in done:
        tf.pp.scale(adata)


def form(adata: AnnData) -> str | None:
    """Tell what ``X`` holds. Cells that are ordered by an embedding may have none."""
    return None if adata.X is None else tf.get.form(adata)


def preprocess_genes(adata: AnnData, options: Namespace) -> list[str]:
    """Take scanpy's standard steps, and word each. The counts stay in a layer."""
    import scanpy as sc

    if asks_for_alignment(options):
        raise ValueError("--anchors, --protect and --target-batch are for cytometry. Leave them out for RNA.")
    if options.keep:
        tf.pp.gate(adata, keep=options.keep)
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
    steps = [
        f"sc.pp.filter_genes: kept {adata.n_vars:,} of {n_genes:,} genes, each in {_FEWEST_CELLS}+ cells",
        f"sc.pp.filter_cells: kept the {adata.n_obs:,} of {n_cells:,} cells that have counts",
        "sc.pp.normalize_total: scaled each cell to the median number of counts",
        f"sc.pp.log1p: the counts stay in layers[{keys.COUNTS!r}]",
    ]
    return steps if options.use_rep or options.markers else steps + _add_components(adata, options.batch_key)


def _add_components(adata: AnnData, batch_key: str | None) -> list[str]:
    """Scale a copy of the variable genes, so that ``X`` stays sparse, and keep its components."""
    import numpy as np
    import scanpy as sc

    sc.pp.highly_variable_genes(adata, n_top_genes=min(_VARIABLE_GENES, adata.n_vars))
    chosen = adata.var["highly_variable"].to_numpy()
    variable = sc.AnnData(adata[:, chosen].to_df().astype("float32"), adata.obs.copy())
    steps = [f"sc.pp.highly_variable_genes: chose {variable.n_vars:,} genes"]
    if batch_key:
        tf.pp.align_genes(variable, batch_key)
        steps.append(
            f"tf.pp.align_genes: removed the differences between the batches in {batch_key!r}, for the "
            "ordering only"
        )
    sc.pp.scale(variable, max_value=_Z_LIMIT)
    sc.pp.pca(variable)
    adata.obsm[keys.PCA], adata.uns["pca"] = variable.obsm[keys.PCA], variable.uns["pca"]
    n_components = variable.varm["PCs"].shape[1]
    adata.varm["PCs"] = np.zeros((adata.n_vars, n_components))
    adata.varm["PCs"][chosen] = variable.varm["PCs"]
    return [
        *steps,
        f"sc.pp.scale: to z-scores of at most {_Z_LIMIT}, for the ordering only",
        f"sc.pp.pca: computed {n_components} components",
    ]
