"""Every choice of a run, each described once, for recipes and for the command line."""

# ruff: noqa: RUF009  (_choice and _record make fields)

import os
import re
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal, Self

from timeflow import keys
from timeflow.atomic import replacing

Row = dict[str, str | bool | int | float]


def _choice(heading: str, meaning: str, example: object, default: object = None) -> Any:
    return field(default=default, metadata={"heading": heading, "meaning": meaning, "example": example})


def _record(meaning: str, default: object = None) -> Any:
    return field(default=default, repr=False, metadata={"heading": "record", "meaning": meaning})


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """All the choices of a run, from the panel to the lineages' names, for :func:`timeflow.run`.

    Each is a keyword with the name of its option of ``timeflow run`` or ``timeflow delorean``. What a run
    learns from its cells, such as the cuts of cleaning, is learned again from new files. To hold that fixed
    as well, make a :class:`Reference`.

    Examples
    --------
    >>> recipe = tf.Recipe(root="CD34 high, CD38 low", milestones={"B": ["CD10 high", "CD20 high"]})
    >>> list(recipe.replace(keep="CD45 > 1000").choices)
    ['keep', 'root', 'milestones']
    """

    panel: Path | list[Row] | None = _choice(
        "reading",
        "each channel's marker, role and cofactor",
        [{"channel": "PE-A", "marker": "CD14", "role": "type"}],
    )
    scale: Literal["linear", "transformed"] | None = _choice(
        "reading", "what the values are (default: judged for each channel)", "linear"
    )
    decimal: Literal[".", ","] | None = _choice("reading", "the decimal mark of tables", ",")
    data_set: int | None = _choice("reading", "which of an FCS file's data sets, from 0", 1)
    labels: list[str] | None = _choice("columns", "numeric columns that are no markers", ["well"])
    layer: str | None = _choice("columns", "the layer of an h5ad file that holds the values", "counts")

    cleaning: bool = _choice("cells", "whether to remove debris, doublets and the like", False, True)
    cleaning_checks: list[str] | None = _choice(
        "cells", "the kinds of junk (default: all)", ["dead", "doublet"]
    )
    cuts: dict[str, float] | None = _choice(
        "cells", "levels for junk, instead of learned ones", {"FSC-A": 30000}
    )
    gates: Path | None = _choice("cells", "a FlowJo workspace or a Gating-ML file", "analysis.wsp")
    gate_template: str | None = _choice("cells", "give all files the gates of this sample", "donor1")
    keep: str | None = _choice(
        "cells", "a gate, or conditions that cells must all meet", "CD45 > 1000, not CD3 high"
    )

    spillover: Path | None = _choice(
        "unmixing", "a table, .mtx or .wsp file whose matrix to use", "matrix.csv"
    )
    compensation: bool = _choice("unmixing", "whether to remove the spillover", False, True)
    transform: Literal["logicle", "arcsinh"] | None = _choice(
        "transformation", "default: logicle for flow cytometry, arcsinh for mass cytometry", "arcsinh"
    )
    cofactor: float | dict[str, float] | None = _choice(
        "transformation", "for arcsinh: one number, or one for each marker", {"CD3": 500, "CD4": 1200}
    )

    batch_key: str | None = _choice("batches", "align the staining of the batches in this column", "batch")
    anchors: str | None = _choice("batches", "the control in every batch", "kind=control")
    keep_anchors: bool = _choice("batches", "whether they are samples of the study too", True, False)
    protect: list[str] | None = _choice(
        "batches", "columns of conditions, whose differences are to stay", ["diagnosis"]
    )
    target_batch: str | None = _choice(
        "batches", "bring the others to it (default: to their average)", "day1"
    )

    root: str | None = _choice(
        "ordering",
        'the earliest cells: markers, a gate, a label ("stage=HSC"), "auto", or the names of cells',
        "CD34 high, CD38 < 500",
    )
    milestones: dict[str, list[str]] | None = _choice(
        "ordering", "stages that a lineage passes in order", {"B": ["CD10 high", "CD20 high"]}
    )
    loop: bool = _choice("ordering", "whether to go once round a cycle", True, False)
    markers: list[str] | None = _choice(
        "ordering", "the channels to order the cells by (default: the markers of cell type)", ["CD34", "CD38"]
    )
    ignore: list[str] | None = _choice(
        "ordering", 'genes that must not steer: "cell cycle", or those of any programme', ["cell cycle"]
    )
    use_rep: str | None = _choice("ordering", "an obsm entry of an h5ad file to order by", "X_pca")
    method: Literal["consensus", "paper"] = _choice("ordering", "default: consensus", "paper", "consensus")
    checks: bool = _choice("ordering", "whether to stop if samples or markers are unlike", False, True)

    terminals: dict[str, str] | None = _choice("lineages", "their ends", {"B": "CD20 high"})
    n_lineages: int | None = _choice("lineages", "default: as many as the data support", 3)
    rename: dict[str, str] | None = _choice("lineages", "new names for them", {"CD19+ CD20+": "B cells"})
    via: dict[str, str] | None = _choice("guides", "cells that a named lineage must pass", {"B": "CD10 high"})
    avoid: dict[str, str] | None = _choice("guides", "cells that it must not pass", {"B": "CD3 high"})
    groups: str | None = _choice("guides", "a column of clusters for the tree to join", "leiden")

    stage_key: str | None = _choice("report", 'a label to show; "sample" is the file', "stage")
    stages: list[str] | None = _choice(
        "report", "those labels from earliest to latest, to score the ordering", ["HSC", "GMP"]
    )
    plot_markers: list[str] | None = _choice(
        "report", "the markers to draw (default: those that change most)", ["CD34", "CD14"]
    )

    capture_key: str | None = _choice("design", 'the column of capture times, such as 24 or "24h"', "hour")
    condition_key: str | None = _choice(
        "design", "the column of conditions, each of which is compared with the control", "treatment"
    )
    control: str | None = _choice(
        "design", "the control condition (default: one with a name such as healthy, or the first)", "mock"
    )
    sample_key: str | None = _choice(
        "design", 'the column of specimens, if some have several files (default: "sample")', "specimen"
    )

    genes: list[str] | None = _choice("model", "the genes or markers to fit", ["Sox2", "Gata6"])
    n_genes: int | None = _choice("model", "else fit those that differ most (default: half)", 50)
    cell_sizes: bool = _choice("model", "whether to adjust the values for cell size first", True, False)
    sigma_tau: float | None = _choice("model", "how far cells stray from their capture, in its units", 8)
    length_scale: float | None = _choice("model", "the time over which profiles change", 24)
    period: float | None = _choice("model", "the time after which they repeat", 24)
    noise: Literal["auto", "shared", "independent"] | None = _choice(
        "model", "whether genes share noise", "shared"
    )
    inference: Literal["auto", "mcmc", "variational"] | None = _choice("model", "default: auto", "mcmc")

    seed: int = _choice("randomness", "for all that is random (default: 0)", 1, 0)

    picked: dict[str, str] | None = _record(
        "cells that were picked in the explorer, and are in no other files"
    )
    timeflow: str | None = _record("the version that ran it")
    panel_inferred: bool = _record("the panel above was inferred from the files, and not given", False)
    checksums: dict[str, str] | None = _record("SHA-256 of the files that it ran on, to know them again")
    samples: dict[str, Row] | None = _record("their rows of the sample sheet, which no other files get")

    def __post_init__(self) -> None:
        for name in ("panel", "gates", "spillover"):
            if isinstance(path := getattr(self, name), str | os.PathLike):
                object.__setattr__(self, name, Path(path).expanduser())
        if self.spillover and not self.compensation:
            raise ValueError("A spillover= matrix is given, but compensation is off. Choose one of the two.")
        if self.asks_for_alignment and not self.batch_key:
            raise ValueError(
                "Anchors, protected columns and a target need batch_key=, the column of batches."
            )
        if self.stages and not self.stage_key:
            raise ValueError("The stages= need stage_key=, the column that holds them.")
        if self.seed < 0:
            raise ValueError(f"The seed= is {self.seed}. Give a whole number of 0 or more.")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a ``recipe.toml``, or that of a folder of results. It is data, and runs no code."""
        from timeflow.recipe._text import read_toml  # Here, to keep --help quick.

        file = Path(path).expanduser()
        return read_toml(file / keys.RECIPE_FILE if file.is_dir() else file, cls)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the recipe as a TOML file."""
        file = Path(path).expanduser()
        with replacing(file, overwrite) as draft:
            draft.write_text(self.text(file.parent), encoding="utf-8")

    def text(self, folder: str | os.PathLike[str] = ".") -> str:
        """Spell the recipe as TOML, naming its gates and its matrix as seen from `folder`."""
        from timeflow.recipe._text import to_toml

        return to_toml(self, Path(folder))

    def replace(self, **choices: Any) -> Self:
        """Give a recipe with some other choices."""
        if "panel" in choices:
            choices = {"panel_inferred": False} | choices
        return replace(self, **choices)

    def given(self, *names: str) -> dict[str, Any]:
        """Get those of some choices that are made, as the arguments of the same names."""
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def names(self, column: str) -> bool:
        """Tell whether a choice of cells names a column."""
        cells = self.given("keep", "root", "milestones", "terminals", "via", "avoid")
        return bool(re.search(rf"\b{re.escape(column)}\b", str(cells)))

    @property
    def choices(self) -> dict[str, Any]:
        """The choices that are not at their defaults."""
        stated = {own.name: own.default for own in fields(self) if own.metadata["heading"] != "record"}
        return {name: value for name, usual in stated.items() if (value := getattr(self, name)) != usual}

    @property
    def key(self) -> str:
        """The prefix of its results."""
        return keys.DELOREAN if self.capture_key else keys.TIMEFLOW

    @property
    def asks_for_transform(self) -> bool:
        """Whether the values are said to be raw."""
        return self.scale == "linear" or bool(self.given("spillover", "transform", "cofactor"))

    @property
    def asks_for_alignment(self) -> bool:
        """Whether the choices say how to align the staining."""
        return bool(self.given("anchors", "protect", "target_batch"))

    @property
    def columns(self) -> list[str]:
        """The columns of labels that the choices name."""
        named = self.given("stage_key", "groups", "capture_key", "condition_key", "sample_key", "batch_key")
        anchors = [self.anchors.partition("=")[0].strip()] if self.anchors else []
        return [*named.values(), *(self.labels or []), *(self.protect or []), *anchors]
