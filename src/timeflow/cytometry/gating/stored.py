"""Read the gates that ``pp.gate`` stored."""

import re
from collections.abc import Collection, Iterable

import numpy as np
from anndata import AnnData

from timeflow import keys
from timeflow.numerics.arrays import Mask
from timeflow.panel.matching import suggest


def gate_names(adata: AnnData) -> list[str]:
    """List the gates, and then the skipped ones, whose names must not pass for levels of markers."""
    return [*adata.obsm[keys.GATES].columns, *_skipped(adata)] if keys.GATES in adata.obsm else []


def _skipped(adata: AnnData) -> dict[str, str]:
    table = adata.uns.get(keys.GATING, {}).get("skipped", {"gate": [], "reason": []})
    return dict(zip(table["gate"], table["reason"], strict=True))


def is_on_clock(adata: AnnData, name: str) -> bool:
    """Tell whether a gate was drawn on the time of acquisition."""
    return find_gate(name, gate_names(adata)) in list(adata.uns.get(keys.GATING, {}).get("on_clock", []))


def find_gate(name: str, known: Collection[str]) -> str | None:
    """Find a gate by its name. Programs write the dot of ``NK1.1+`` as a slash or an underscore."""
    if (stored := keys.storable(name)) in known:
        return stored
    alike = [own for own in known if re.sub(r"[./]", "_", own) == re.sub(r"[./]", "_", name)]
    return alike[0] if len(alike) == 1 else None


def in_gates(adata: AnnData, wanted: Iterable[str]) -> Mask:
    """Flag the cells that are in any of these gates."""
    known = gate_names(adata)
    if not known:
        raise KeyError("adata has no gates, and obs has no column 'gate'. Run tf.pp.gate first.")
    inside = np.zeros(adata.n_obs, bool)
    for name in map(str, wanted):
        if (column := find_gate(name, known)) is None:
            alike = [own for own in known if own.endswith(keys.storable(f"/{name}"))]
            raise KeyError(f"There is no gate {name!r}. {suggest(name, alike or known)}")
        if column not in adata.obsm[keys.GATES]:
            raise ValueError(f"The gate {name!r} was skipped. {_skipped(adata)[column]}")
        inside |= adata.obsm[keys.GATES][column].to_numpy(bool, na_value=False)
    return inside
