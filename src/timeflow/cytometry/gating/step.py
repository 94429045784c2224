"""The step that labels cells with the gates of a workspace or a Gating-ML file."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from anndata import AnnData
from typing_extensions import override

from timeflow import keys
from timeflow.cytometry.gating.signals import GATE_FIRST, GateEvents, GateSignals
from timeflow.cytometry.gating.tree import GatePath, GateTree, deepest_gates, gate_titles
from timeflow.cytometry.gating.workspace import TEMPLATE, SampleGates, as_template, read_gates
from timeflow.data.doubts import Doubt
from timeflow.data.provenance import FileRecord, read_files, steps_done
from timeflow.data.steps import Draft, Step
from timeflow.numerics.arrays import Ints, Mask
from timeflow.progress import progress_bar

UNGATED = "ungated"
# FlowJo bins events on a grid, so a few at the edge of each gate fall on the other side.
_TOLERATED_SHARE, _TOLERATED_EVENTS = 0.02, 10
# By chance, so many may lie within the rounding error of an edge.
_UNSURE_SHARE, _UNSURE_EVENTS = 1e-4, 2


@dataclass(frozen=True)
class Gate(Step):
    """Apply the file of ``gates``. New files get the ``xml`` of the first file's gates as a template.

    A gate on the clock was drawn around one acquisition's faults, so in new files it holds all events.
    """

    name = "gate"
    members: Any = None
    """Each gate's cells, by its path."""
    counts: Any = None
    """Rows of a file, a gate's path, its events, and FlowJo's count."""

    @classmethod
    def fit(cls, draft: Draft, path: Path, template: str | None, text: str | None = None) -> Self:
        """Find each gate's cells. The `text` of a template takes the place of the file."""
        members: dict[GatePath, Mask] = {}
        counts, xml = [], text
        for file, rows, own, found in _members_by_file(draft.current(), path, template, text):
            xml = xml or as_template(own, file)
            # FlowJo's counts are of whole files.
            theirs = own.counts if len(rows) == file.events else {}
            for gate, inside in found.items():
                titled = tuple(own.titles.get(name, name) for name in gate)
                if titled not in members:
                    members[titled] = np.zeros(draft.adata.n_obs, bool)
                members[titled][rows] = inside
                counts.append((file.name, titled, np.count_nonzero(inside), theirs.get(gate, np.nan)))
        return cls({"gates": path.name, "xml": xml}, members, counts)

    @override
    def adapted(self, draft: Draft) -> Self | None:
        if keys.GATES in draft.adata.obsm or self.name in steps_done(draft.adata):
            return None
        try:
            # Values that no step has rounded decide each gate exactly.
            untouched = Draft(draft.adata)
            return self.fit(untouched, Path(self.parameters["gates"]), TEMPLATE, str(self.parameters["xml"]))
        except (ImportError, ValueError) as error:
            message = f"The gates of {self.parameters['gates']} were not applied to the new cells. {error}"
            draft.doubts.append(Doubt("not replayed", message))
            return None

    @override
    def apply(self, draft: Draft) -> None:
        titles = gate_titles(self.members, keys.storable)
        table = pd.DataFrame(
            [
                (file, titles[gate], titles.get(gate[:-1], ""), *numbers)
                for file, gate, *numbers in self.counts
            ],
            columns=["file", "gate", "parent", "events", "flowjo_events"],
        ).rename(index=str)
        draft.doubts += _doubts(table, self.parameters["gates"])
        labels = list(dict.fromkeys([*titles.values(), UNGATED]))
        codes = deepest_gates(self.members, draft.adata.n_obs)
        deepest = pd.Categorical.from_codes(np.where(codes < 0, labels.index(UNGATED), codes), labels)
        draft.obs[keys.GATE] = deepest.remove_unused_categories()
        columns = {titles[gate]: inside for gate, inside in self.members.items()}
        draft.obsm[keys.GATES] = pd.DataFrame(columns, draft.adata.obs_names)
        draft.uns[keys.GATING] = {"counts": table}


def _members_by_file(
    adata: AnnData, path: Path, template: str | None, text: str | None
) -> Iterator[tuple[FileRecord, Ints, SampleGates, dict[GatePath, Mask]]]:
    files = read_files(adata)
    if keys.FILE in adata.obs:
        rows_of = adata.obs.groupby(keys.FILE, observed=True).indices
    else:
        rows_of = {files[0].name: np.arange(adata.n_obs)}
    if rows_of.keys() != {file.name for file in files}:
        raise ValueError(
            "It is no longer known which file each cell is from, as after anndata.concat. Read the files "
            "together, as in tf.read([first, second]), or gate them before joining them."
        )
    measurements = GateEvents(adata, files)
    with progress_bar("Gating", len(files)) as bar:
        for file, own in zip(files, read_gates(path, text, files, template), strict=True):
            rows = rows_of[file.name]
            signals = GateSignals(measurements, file, rows, own.clock_rate)
            is_open = signals.is_clock if text else lambda name: False
            tree = partial(GateTree, own.strategy, n_events=len(rows), is_open=is_open)
            if not (found := tree(signals).members()):
                raise ValueError(f"{path.name} has no gates for {file.name}. Draw some, or pass template=.")
            for error in () if signals.is_exact else (-1, 1):
                _require_decided(found, tree(partial(signals, error=error)).members(), file)
            yield file, rows, own, found
            bar.update()


def _require_decided(found: dict[GatePath, Mask], erring: dict[GatePath, Mask], file: FileRecord) -> None:
    """Refuse a gate whose edge runs through events that the steps have rounded or clipped."""
    for gate, inside in erring.items():
        if (unsure := np.count_nonzero(inside != found[gate])) > max(
            _UNSURE_EVENTS, _UNSURE_SHARE * len(inside)
        ):
            raise ValueError(
                f"The gate {gate[-1]!r} cannot be decided for {unsure:,} events of {file.name}, "
                f"which tf.pp.transform or tf.pp.scale has rounded or clipped. {GATE_FIRST}"
            )


def _doubts(table: pd.DataFrame, workspace: str) -> Iterator[Doubt]:
    """Say where the result is not what the user saw in FlowJo."""
    tolerated = np.maximum(_TOLERATED_SHARE * table["flowjo_events"], _TOLERATED_EVENTS)
    if len(off := table[(table["events"] - table["flowjo_events"]).abs() > tolerated]):
        yield Doubt(
            "gate counts",
            f"{len(off)} counts differ from those in {workspace}. Check that these are the files that were "
            f"gated.\n{off.head().to_string(index=False)}",
        )
    files = table.groupby("gate", sort=False)["file"].nunique()
    if lacking := list(files.index[files < table["file"].nunique()]):
        yield Doubt(
            "lacking gates", f"Some files lack the gates {lacking}, so none of their cells is in them."
        )
