"""The step that labels cells with the gates of a workspace or a Gating-ML file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
from anndata import AnnData
from typing_extensions import override

from timeflow import keys
from timeflow.cytometry.compensation import current_files, given_matrix, record_matrices, workspace_record
from timeflow.cytometry.gating.signals import GATE_FIRST, GateEvents, GateSignals
from timeflow.cytometry.gating.tree import GatePath, GateTree, deepest_gates, gate_titles
from timeflow.cytometry.gating.workspace import SampleGates, keyword_of, read_gates
from timeflow.cytometry.spillover import as_keyword, same_spillover
from timeflow.data.doubts import Doubt
from timeflow.data.provenance import FileRecord, read_files, steps_done
from timeflow.data.steps import Draft, Step
from timeflow.numerics.arrays import Ints, Mask
from timeflow.panel.matching import listed
from timeflow.progress import progress_bar

UNGATED = "ungated"
# FlowJo bins events on a grid, so a few at the edge of each gate fall on the other side.
_TOLERATED_SHARE, _TOLERATED_EVENTS = 0.02, 10
# By chance, so many may lie within the rounding error of an edge.
_UNSURE_SHARE, _UNSURE_EVENTS = 1e-4, 2


@dataclass
class _Found:
    """What the gates of all files hold."""

    members: dict[GatePath, Mask] = field(default_factory=dict)
    counts: list[tuple[str, GatePath, int, float]] = field(default_factory=list)
    """Rows of a file, a gate, its events, and FlowJo's count."""
    skipped: dict[GatePath, str] = field(default_factory=dict)
    on_clock: set[GatePath] = field(default_factory=set)
    files: list[FileRecord] = field(default_factory=list)
    """With the workspace's matrices."""
    spectral: bool = False
    """Whether a matrix is one that compensation cannot use."""


@dataclass(frozen=True)
class Gate(Step):
    """Apply the file of ``gates``. New files get the ``xml`` of the first file's gates as a template.

    Files that are not yet compensated take the matrices of a ``workspace`` for their own.
    """

    name = "gate"
    found: _Found = field(default_factory=_Found)

    @classmethod
    def fit(cls, draft: Draft, path: Path, template: str | None, text: str | None = None) -> Self:
        """Find each gate's cells. The `text` of a template takes the place of the file."""
        found, first = _Found(), None
        # In a replay, the values that no step has rounded decide each gate exactly.
        cells = (Draft(draft.adata) if text else draft).current()
        for file, rows, own, tree in _trees_by_file(cells, path, template, text):
            first, matrix = first or own, keyword_of(own.matrix)
            found.files.append(file.with_matrix(matrix, path.name) if matrix or not file.workspace else file)
            found.spectral |= own.matrix is not None and not matrix
            found.skipped = tree.skipped | found.skipped
            found.on_clock |= tree.on_clock
            # FlowJo's counts are of whole files.
            theirs = own.counts if len(rows) == file.events else {}
            for gate, inside in tree.members.items():
                if gate not in found.members:
                    found.members[gate] = np.zeros(draft.adata.n_obs, bool)
                found.members[gate][rows] = inside
                n_inside = int(np.count_nonzero(inside))
                found.counts.append((file.name, gate, n_inside, theirs.get(gate, np.nan)))
        assert first is not None
        record = workspace_record(found.files)
        with_matrix = found.spectral or bool(record and record["workspace"]["spillover"])
        parameters = {"gates": path.name, "template": template or ""}
        parameters["xml"] = text or first.as_template(with_matrix=with_matrix)
        return cls(parameters | ({} if _is_treated(draft) else record), found)

    @override
    def adapted(self, draft: Draft) -> Self | None:
        if keys.GATES in draft.adata.obsm or self.name in steps_done(draft.adata):
            return None
        try:
            return self.fit(draft, Path(self.parameters["gates"]), None, str(self.parameters["xml"]))
        except (ImportError, ValueError) as error:
            message = f"The gates of {self.parameters['gates']} were not applied to the new cells. {error}"
            draft.doubts.append(Doubt("not replayed", message))
            return None

    @override
    def apply(self, draft: Draft) -> None:
        found, workspace = self.found, self.parameters["gates"]
        titles = gate_titles([*found.members, *found.skipped], keys.storable)
        # A gate that was skipped in one file would be empty there.
        members = {gate: inside for gate, inside in found.members.items() if gate not in found.skipped}
        table = pd.DataFrame(
            [
                (file, titles[gate], titles.get(gate[:-1], ""), *numbers)
                for file, gate, *numbers in found.counts
                if gate in members
            ],
            columns=["file", "gate", "parent", "events", "flowjo_events"],
        ).rename(index=str)
        reasons = [(titles[gate], reason) for gate, reason in found.skipped.items()]
        skipped = pd.DataFrame(reasons, columns=["gate", "reason"]).rename(index=str)
        if not members:
            raise ValueError(f"No gate of {workspace} can be applied.{_explained(reasons)}")
        draft.doubts += [*_doubts(table, reasons, workspace), *_matrix_doubts(draft, found, workspace)]
        if "workspace" in self.parameters:
            record_matrices(draft, found.files)
        columns = {titles[gate]: inside for gate, inside in members.items()}
        labels, codes = list(dict.fromkeys([*columns, UNGATED])), deepest_gates(members, draft.adata.n_obs)
        deepest = pd.Categorical.from_codes(np.where(codes < 0, labels.index(UNGATED), codes), labels)
        draft.obs[keys.GATE] = deepest.remove_unused_categories()
        draft.obsm[keys.GATES] = pd.DataFrame(columns, draft.adata.obs_names)
        on_clock = sorted(titles[gate] for gate in found.on_clock)
        notes = {"skipped": skipped, "on_clock": on_clock}
        draft.uns[keys.GATING] = {"counts": table} | {name: own for name, own in notes.items() if len(own)}


def _is_treated(draft: Draft) -> bool:
    """Tell whether it is too late for another matrix."""
    return bool(
        len(draft.steps.get("compensate", {}).get("files", [])) or draft.steps.keys() & {"transform", "scale"}
    )


def _trees_by_file(
    adata: AnnData, path: Path, template: str | None, text: str | None
) -> Iterator[tuple[FileRecord, Ints, SampleGates, GateTree]]:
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
            if not own.gates:
                raise ValueError(f"{path.name} has no gates for {file.name}. Draw some, or pass template=.")
            signals = GateSignals(measurements, file, rows, own.clock_rate)
            tree = partial(
                GateTree, own.gates, n_events=len(rows), is_clock=signals.is_clock, is_open=bool(text)
            )
            found = tree(signals)
            for error in () if signals.is_exact else (-1, 1):
                _require_decided(found.members, tree(partial(signals, error=error)).members, file)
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


def _explained(skipped: Sequence[tuple[str, str]]) -> str:
    gates: dict[str, list[str]] = {}
    for gate, reason in skipped:
        gates.setdefault(reason, []).append(repr(gate))
    return listed([f"\n{listed(names)}: {reason}" for reason, names in gates.items()]).replace(", \n", "\n")


def _matrix_doubts(draft: Draft, found: _Found, workspace: str) -> Iterator[Doubt]:
    """Say where the values will not be those that the gates were drawn on."""
    if found.spectral and not all(file.compensated for file in found.files):
        yield Doubt(
            "workspace's matrix",
            f"{workspace} has a spectral matrix, which tf.pp.compensate cannot use. To order the values that "
            "you saw in FlowJo, export the unmixed files.",
        )
    if _is_treated(draft):
        given = given_matrix(draft.steps.get("compensate", {}))
        used = {
            f.name: as_keyword(given.detectors, given.matrix) if given else f.spillover
            for f in current_files(draft)
        }
        if other := [
            f.name
            for f in found.files
            if f.workspace and not (f.compensated or same_spillover(f.spillover, used[f.name]))
        ]:
            yield Doubt(
                "workspace's matrix",
                f"The values of {listed(other)} were not compensated with the matrix of {workspace}, "
                f"which the gates use. {GATE_FIRST}",
            )


def _doubts(table: pd.DataFrame, skipped: Sequence[tuple[str, str]], workspace: str) -> Iterator[Doubt]:
    """Say where the result is not what the user saw in FlowJo."""
    if skipped:
        yield Doubt("skipped gates", f"These gates of {workspace} were skipped.{_explained(skipped)}")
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
