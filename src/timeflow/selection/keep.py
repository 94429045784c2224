"""The step that keeps the cells that meet some conditions."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from anndata import AnnData
from typing_extensions import override

from timeflow import keys
from timeflow.cytometry.gating.stored import is_on_clock
from timeflow.cytometry.units import as_compensated, read_channel
from timeflow.data.doubts import Doubt
from timeflow.data.provenance import obs_channels, steps_done, var_channels
from timeflow.data.steps import Draft, Step
from timeflow.numerics.arrays import Mask
from timeflow.panel import channels
from timeflow.panel.matching import MAX_PANEL
from timeflow.panel.roles import measured_kind
from timeflow.progress import logger
from timeflow.selection.cells import (
    Cells,
    is_gate,
    is_measured,
    is_polygon,
    meeting,
    needs_values,
    select_subset,
    worded,
)
from timeflow.selection.conditions import GATE, NOT, POLYGON, Conditions, plain_conditions, read_limits
from timeflow.selection.shapes import read_polygon

_EVENTS_DRAWN, _MOST_DRAWN = 10_000, 12
_PER_ACQUISITION = (channels.TIME, channels.COUNTER, channels.INSTRUMENT, channels.LABEL)


@dataclass(frozen=True)
class Keep(Step):
    """Keep the cells that meet the ``conditions``.

    Those that are ``replayed``, a JSON list of pairs, are gates, polygons and thresholds on a cytometer's
    channels, negated or not. Names of cells, masks, labels, clocks and genes, whose units have no record, say
    nothing of other cells.
    """

    name = "keep"
    kept: Any = None
    cuts: tuple[dict[str, Any], ...] = ()

    @classmethod
    def fit(cls, draft: Draft, keep: Cells) -> Self:
        """Choose the cells, as if the values were compensated."""
        cells = draft.current()
        if needs_values(cells, keep):
            cells = as_compensated(cells)
        kept, conditions = select_subset(cells, keep, "subset to keep")
        general = _general(cells, conditions)
        parameters = {"conditions": worded(conditions) or "listed cells", "replayed": json.dumps(general)}
        return cls(parameters, kept, tuple(_cuts(cells, conditions, kept)))

    @property
    def needs_gates(self) -> bool:
        """Whether a replay keeps the cells of some gates."""
        return any(key == GATE for key, _ in plain_conditions(json.loads(self.parameters["replayed"])))

    @override
    def adapted(self, draft: Draft) -> Self | None:
        general = json.loads(self.parameters["replayed"])
        if worded(general) != self.parameters["conditions"]:
            logger.info(
                "Of keep=%r, only gates and thresholds on channels are replayed.",
                self.parameters["conditions"],
            )
        # The new cells' own choice replaces the source's.
        if not general or keys.KEPT in draft.adata.uns or self.name in steps_done(draft.adata):
            return None
        cells, kept, met = draft.current(), np.ones(draft.adata.n_obs, bool), []
        if any(key != GATE for key, _ in plain_conditions(general)):
            cells = as_compensated(cells)
        for key, wanted in general:
            try:
                # A sample that lacks the channel has NaN for it, and loses no cells by that.
                unknown = key not in (GATE, NOT, POLYGON) and np.isnan(read_channel(cells, key).values)
                kept &= meeting(cells, key, wanted, None) | unknown
                met.append((key, wanted))
            except (KeyError, ValueError) as error:
                message = (
                    f"The source kept only cells with {worded([(key, wanted)])}, but the new cells cannot be "
                    f"chosen so. Choose them with tf.pp.gate or --keep. {error.args[0]}"
                )
                draft.doubts.append(Doubt("not replayed", message))
        return type(self)({"conditions": worded(met) or "all cells", "replayed": json.dumps(met)}, kept)

    @override
    def apply(self, draft: Draft) -> None:
        text, before = self.parameters["conditions"], draft.kept.sum()
        draft.kept &= self.kept
        logger.info("%s of %s cells meet %s.", f"{draft.kept.sum():,}", f"{before:,}", text)
        row = pd.DataFrame({"conditions": [text], "cells_before": before, "cells_after": draft.kept.sum()})
        earlier = {**draft.adata.uns, **draft.uns}.get(keys.KEPT, {})
        steps = pd.concat([earlier.get("steps"), row], ignore_index=True).rename(index=str)
        cuts = [*earlier.get("cuts", {}).values(), *self.cuts]
        draft.uns[keys.KEPT] = {"steps": steps, "cuts": {f"{i:03}": cut for i, cut in enumerate(cuts)}}


def _cuts(adata: AnnData, conditions: Conditions, kept: Mask) -> Iterator[dict[str, Any]]:
    """Describe each threshold and polygon, with some events to draw: those that go cannot be read later."""
    rows = slice(None, None, 1 + adata.n_obs // _EVENTS_DRAWN)
    sides: dict[tuple[str, ...], list[Any]] = {}
    for number, (key, wanted) in enumerate(plain_conditions(conditions)):
        if is_polygon(adata, key):
            x, y = read_polygon(wanted)
            sides[x.name, y.name, str(number)] = list(np.c_[x.corners, y.corners])
        elif is_measured(adata, key, wanted):
            sides.setdefault((key,), []).extend([limit.number] for limit in read_limits(wanted))
    for names, marks in list(sides.items())[:_MOST_DRAWN]:
        read = [read_channel(adata, name) for name in names[:2]]
        yield {
            "channels": [own.name for own in read],
            "is_intensity": [own.is_intensity for own in read],
            "events": np.column_stack([own.measured(own.values[rows]) for own in read]).astype(np.float32),
            "kept": kept[rows],
            "marks": np.array(marks),
        }


def _general(adata: AnnData, conditions: Conditions) -> Conditions:
    """Pick the conditions that mean the same for other cells."""
    general: Conditions = []
    for key, wanted in conditions:
        if key == NOT:
            # With a part of its conditions, it would leave out cells that the source kept.
            inner = _general(adata, wanted)
            gates = [name for own, names in plain_conditions(inner) if own == GATE for name in names]
            # In new files a gate on the clock holds all events.
            if len(inner) == len(wanted) and not any(is_on_clock(adata, name) for name in gates):
                general.append((NOT, inner))
        elif is_gate(adata, key, wanted):
            general.append((GATE, list(map(str, np.atleast_1d(wanted)))))
        elif is_polygon(adata, key):
            general += [(key, wanted)] * all(_is_channel(adata, side.name) for side in read_polygon(wanted))
        elif is_measured(adata, key, wanted) and _is_channel(adata, key):
            general.append((key, wanted))
    return general


def _is_channel(adata: AnnData, key: str) -> bool:
    """Tell whether a threshold is on something that a cytometer measures alike in every file."""
    if adata.n_vars > MAX_PANEL:
        return False
    name = read_channel(adata, key).name
    kinds = {channel.name: channel.kind for channel in [*obs_channels(adata), *var_channels(adata)]}
    return kinds.get(name, measured_kind(name)) not in (None, *_PER_ACQUISITION)
