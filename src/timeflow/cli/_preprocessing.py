"""The options and steps that take events as they were read to cells that can be ordered."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

import timeflow as tf
from timeflow import keys
from timeflow.cli._inputs import add_names

if TYPE_CHECKING:
    from anndata import AnnData


def add_preprocessing(
    parser: argparse.ArgumentParser, batches: str = "align the staining of the batches in this column"
) -> None:
    """Add the options of ``tf.pp``. `batches` explains ``--batch-key``."""
    group = parser.add_argument_group("preprocessing")
    compensation = group.add_mutually_exclusive_group()
    compensation.add_argument("--spillover", metavar="CSV", help="a matrix to use instead of each file's own")
    compensation.add_argument("--no-compensation", action="store_true", help="ignore the files' matrices")
    group.add_argument(
        "--transform",
        choices=["logicle", "arcsinh"],
        help="default: logicle for flow cytometry, arcsinh for mass cytometry",
    )
    group.add_argument(
        "--cofactor", type=_cofactors, metavar="C", help='for arcsinh: a number, or "CD3=500, CD4=1200"'
    )
    add_selection(parser)
    group = parser.add_argument_group("batches")
    group.add_argument("--batch-key", metavar="KEY", help=batches)
    group.add_argument(
        "--anchors", metavar="LABEL", help='the control in every batch, such as "kind=control"'
    )
    add_names(group, "--protect", "columns of conditions, whose differences are to stay")
    group.add_argument(
        "--target-batch", metavar="NAME", help="bring the others to it (default: to their average)"
    )


def add_selection(parser: argparse.ArgumentParser) -> None:
    """Add the options that choose the events."""
    group = parser.add_argument_group("choosing the cells")
    group.add_argument(
        "--no-cleaning", action="store_true", help="keep debris, doublets, dead cells and the like"
    )
    group.add_argument("--gates", metavar="FILE", help="a FlowJo workspace or a Gating-ML file")
    group.add_argument("--gate-template", metavar="SAMPLE", help="give all files the gates of this sample")
    conditions = 'a gate, or conditions such as "CD45 > 1000, CD3 low"; cells must meet all'
    group.add_argument("--keep", action=_AllOf, metavar="CELLS", help=conditions)


class _AllOf(argparse.Action):
    """Join the conditions of an option that is given several times."""

    def __call__(self, _: object, options: argparse.Namespace, text: object, flag: str | None = None) -> None:
        earlier = getattr(options, self.dest)
        setattr(options, self.dest, f"{earlier}, {text}" if earlier else text)


def asks_for_preprocessing(options: argparse.Namespace) -> bool:
    """Tell whether the options call for a transform."""
    given = (options.spillover, options.transform, options.cofactor)
    return options.scale == "linear" or any(option is not None for option in given)


def is_prepared(adata: AnnData, options: argparse.Namespace) -> bool:
    """Tell whether this is an h5ad file that its owner has prepared, whose values are used as they are."""
    if asks_for_preprocessing(options):
        return False
    if keys.FILES not in adata.uns:
        return True
    files = adata.uns[keys.FILES]["files"]
    return bool(((files["format"] == "h5ad") & (files["scale"] == "transformed")).all())


def label_columns(options: argparse.Namespace) -> list[str | None]:
    """Name the columns that these steps need as labels."""
    return [options.batch_key, *(options.protect or []), (options.anchors or "").partition("=")[0].strip()]


def preprocess(adata: AnnData, options: argparse.Namespace, *, prepared: bool, scale: bool = True) -> None:
    """Take each step that the cells still lack. Values that are `prepared` are only chosen and aligned."""
    if not options.batch_key and (options.anchors or options.protect or options.target_batch):
        raise ValueError("--anchors, --protect and --target-batch need --batch-key, the column of batches.")
    done = set(adata.uns.get(keys.PREPROCESSING, {}).get("order", []))
    # FlowJo's counts are those of whole files, and junk is judged against all of a file's events.
    if options.gates or options.gate_template:
        tf.pp.gate(adata, options.gates, template=options.gate_template)
    if not prepared:
        if options.spillover or not (options.no_compensation or done - {"clean"}):
            tf.pp.compensate(adata, options.spillover)
        if "clean" not in done:
            tf.pp.clean(adata, remove=not options.no_cleaning)
        if options.transform or options.cofactor is not None or not done & {"transform", "scale"}:
            tf.pp.transform(adata, options.transform, cofactor=options.cofactor)
    if options.keep:
        tf.pp.gate(adata, keep=options.keep)
    if options.batch_key:
        design = {"anchors": options.anchors, "protect": options.protect, "target": options.target_batch}
        tf.pp.align(adata, options.batch_key, **design)
    if scale and not prepared and "scale" not in done:
        tf.pp.scale(adata)


def _cofactors(text: str) -> float | dict[str, float]:
    try:
        if "=" not in text:
            return float(text)
        return {
            name.strip(): float(value) for name, value in (term.rsplit("=", 1) for term in text.split(","))
        }
    except ValueError:
        raise argparse.ArgumentTypeError(
            f'{text!r} is neither a number nor like "CD3=500, CD4=1200"'
        ) from None
