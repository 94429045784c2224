"""What a preprocessing step is: parameters that were fitted to some cells, and apply to any."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.data.checksums import Slot, X, has_slot
from timeflow.data.doubts import Doubt, log_doubts
from timeflow.data.provenance import CHOICES, kind_of, steps_done, steps_to_uns
from timeflow.data.records import Slots, _holds, all_records, find_record, outdate, writable, write
from timeflow.data.slots import dense, require_cells, stored_matrix
from timeflow.numerics.arrays import Floats, Ints, Mask
from timeflow.progress import logger

COMPONENTS: set[Slot] = {("obsm", keys.PCA), ("varm", "PCs"), ("uns", "pca")}
"""What ``sc.pp.pca`` writes. Tools use it for genes unasked, and it has no record by which to outdate it."""


class Draft:
    """Cells on their way through some steps. Nothing reaches `adata` before :meth:`commit`."""

    def __init__(self, adata: AnnData, *, reads_x: bool = True) -> None:
        require_cells(adata)
        if reads_x and adata.X is None:
            raise ValueError(
                f"adata.X is empty, and the values may be in the layers {list(adata.layers)}. Name one as in "
                "tf.read(path, layer=...), or with --layer."
            )
        self.adata = adata
        self.names = list(map(str, adata.var_names))
        """The markers under the names that the steps know."""
        self.steps = steps_done(adata)
        self.obs: dict[str, Any] = {}
        """What steps have replaced or added, here and in the places below."""
        self.obsm: dict[str, Any] = {}
        self.var: dict[str, Any] = {}
        self.layers: dict[str, Any] = {}
        self.uns: dict[str, Any] = {}
        self.obsolete: set[Slot] = set()
        """Other tools' slots that no longer follow from the values."""
        self.doubts: list[Doubt] = []
        """What the steps noticed. Those since the last step was applied belong to the next one."""
        self._noted = 0
        self.kept: Mask = np.ones(adata.n_obs, bool)
        """The cells that no step has removed. All else here still has a row for every cell."""

    @cached_property
    def values(self) -> Floats:
        """A copy of ``X`` that steps change in place. Asking for it counts as a change."""
        matrix = stored_matrix(self.adata)
        values = dense(matrix)
        return (
            values.copy() if isinstance(matrix, np.ndarray) and np.shares_memory(values, matrix) else values
        )

    @property
    def is_changed(self) -> bool:
        """Whether a step has asked for the values."""
        return "values" in vars(self)

    def columns(self, markers: Any) -> Ints:
        """Find markers among the values."""
        same = list(markers) == self.names
        return np.arange(len(self.names)) if same else pd.Index(self.names).get_indexer_for(markers)

    def apply(self, step: "Step") -> Self:
        """Apply a step, and note it. A choice that is made again is noted as ``keep_2``, and so on."""
        step.apply(self)
        earlier = sum(kind_of(name) == step.name for name in self.steps) if step.name in CHOICES else 0
        name = f"{step.name}_{earlier + 1}" if earlier else step.name
        self.steps[name] = {key: value for key, value in step.parameters.items() if key != "doubts"}
        if new := self.doubts[self._noted :]:
            self.steps[name]["doubts"] = {"kind": [d.kind for d in new], "message": [d.message for d in new]}
        self._noted = len(self.doubts)
        return self

    def current(self) -> AnnData:
        """Give all the cells as the steps have left them, without any results, for the next step to read."""
        adata = self.adata
        uns = {name: entry for name, entry in adata.uns.items() if find_record(adata, name) is None}
        values = self.values if self.is_changed else stored_matrix(adata)
        cells = AnnData(values, adata.obs.copy(deep=False), adata.var.set_axis(self.names), uns)
        flags = [key for key in adata.obsm if key == keys.GATES or keys.is_branch_masks(key)]
        write(cells, {"obsm": {key: adata.obsm[key] for key in flags}})
        write(cells, self._slots)
        return cells

    @property
    def _slots(self) -> Slots:
        uns = self.uns | {keys.PREPROCESSING: steps_to_uns(self.steps)}
        return {"obs": self.obs, "obsm": self.obsm, "var": self.var, "layers": self.layers, "uns": uns}

    def commit(self, copy: bool) -> AnnData | None:
        """Write all to the cells or to a copy of them, and remove the results that this outdates."""
        if self.adata.isbacked and not copy and (self.is_changed or not self.kept.all()):
            raise ValueError(
                "The values of a backed file cannot be replaced, nor its cells removed. "
                "Pass copy=True, or use to_memory()."
            )
        records, adata, slots = all_records(self.adata), writable(self.adata, copy), self._slots
        written = {(place, key) for place, values in slots.items() for key in values}
        same = {slot for slot in written if _holds(adata, slot, slots[slot[0]][slot[1]])}
        changed = written - same
        if self.is_changed:
            adata.X = self.values
            changed.add(X)
        outdate(adata, records, changed | self.obsolete, same)
        if gone := sorted(slot for slot in self.obsolete if has_slot(adata, slot)):
            names = ", ".join(f"{place}[{key!r}]" for place, key in gone)
            logger.warning("Removed what was computed from the old values: %s.", names)
        for place, key in gone:
            del getattr(adata, place)[key]
        if ("obs", keys.GATE) in changed:
            adata.uns.pop(keys.colors(keys.GATE), None)
        write(adata, slots)
        log_doubts(self.doubts)
        if not self.kept.all():
            _keep_rows(adata, self.kept)
        return adata if copy else None


def _keep_rows(adata: AnnData, kept: Mask) -> None:
    """Subset in place, as scanpy's filters do, but spare AnnData its two slow checks of the names."""
    names = adata.obs_names
    adata.obs_names = pd.Index(pd.array([None], dtype="string").repeat(len(names)))
    try:
        adata._inplace_subset_obs(kept)
    finally:
        adata.obs_names = names[kept] if adata.n_obs < len(names) else names


@dataclass(frozen=True)
class Step(ABC):
    """A fitted step. Its `parameters` are what ``uns["timeflow_pp"][name]`` holds.

    Each kind is listed in ``replay.STEPS``, and learns its parameters in a class method ``fit``. Of these,
    ``"markers"`` names the rows of those that are `per_marker`, and ``"files"`` is about the cells at hand.
    Only those that are `shared` put values on a common scale. The others, such as a batch's correction,
    belong to the cells, and new cells may have had their own.
    """

    name: ClassVar[str]
    per_marker: ClassVar[tuple[str, ...]] = ()
    shared: ClassVar[tuple[str, ...]] = ()
    parameters: dict[str, Any]

    @abstractmethod
    def apply(self, draft: Draft) -> None:
        """Change the draft's values or columns."""

    def adapted(self, draft: Draft) -> Self | None:
        """Give the step as it applies to new cells, or None if they need none. Raise if it cannot."""
        return self

    @property
    def effect(self) -> dict[str, Any]:
        """The parameters that new cells must share with the source, if both have had this step."""
        return {key: self.parameters[key] for key in self.shared if key in self.parameters}

    def for_markers(self, names: list[str]) -> Self:
        """Keep the parameters of these markers, in this order."""
        if "markers" not in self.parameters:
            return self
        markers = pd.Index(self.parameters["markers"])
        rows = markers.get_indexer_for(names)  # Genes may share a name.
        rows = rows[rows >= 0]
        kept = {
            key: np.asarray(self.parameters[key])[rows] for key in self.per_marker if key in self.parameters
        }
        return type(self)(self.parameters | kept | {"markers": list(map(str, markers[rows]))})


def step_doubts(adata: AnnData) -> list[tuple[str, Doubt]]:
    """List the doubts of the steps that the cells have had, each with its step's name."""
    noted = [(kind_of(name), step["doubts"]) for name, step in steps_done(adata).items() if "doubts" in step]
    return [(name, doubt) for name, own in noted for doubt in map(Doubt, own["kind"], own["message"])]


def require_one_alignment(adata: AnnData, other: str) -> None:
    """Refuse a second kind of alignment: tests must be able to undo what was done."""
    if other in steps_done(adata):
        raise ValueError(
            f"The cells are aligned already, by tf.pp.{other}. Read them again to align them otherwise."
        )


def skip(adata: AnnData, reason: str, copy: bool) -> AnnData | None:
    """End a step that has nothing to do."""
    logger.warning("%s Nothing was changed.", reason)
    return writable(adata, copy) if copy else None
